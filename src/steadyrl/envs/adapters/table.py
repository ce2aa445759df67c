"""The adapters, in the order in which they are tried."""

from collections.abc import Sequence
from typing import Any

from steadyrl.envs.adapters import ale, envpool, gymnax, jumanji, protocols, unsupported
from steadyrl.envs.adapters.base import EnvAdapter
from steadyrl.errors import EnvError

# Libraries come before protocols, since their envs often implement a protocol only in part.
ADAPTERS = [
    unsupported.MULTI_AGENT,
    unsupported.SB3_VEC_ENV,
    ale.ADAPTER,
    envpool.ADAPTER,
    gymnax.ADAPTER,
    jumanji.ADAPTER,
    protocols.VECTOR_ENV,
    protocols.SINGLE_ENV,
    protocols.JAX_ENV,
]


def register_adapter(adapter: EnvAdapter) -> None:
    """Try `adapter` before all others, in every command of this process."""
    ADAPTERS.insert(0, adapter)


def find_adapter(env: Any, adapters: Sequence[EnvAdapter] = ADAPTERS) -> EnvAdapter:
    for adapter in adapters:
        if adapter.matches(env):
            return adapter
    raise EnvError(
        f"Cannot train on {env!r:.80}. Pass a Gymnasium id, an env or a function that "
        "returns one, a Gymnasium vector env, or a steadyrl.CompiledEnv."
    )
