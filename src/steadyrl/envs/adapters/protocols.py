"""Envs that already implement one of the runners' interfaces."""

from typing import Any

import gymnasium as gym

from steadyrl.envs.adapters.base import EnvAdapter, EnvKind
from steadyrl.envs.registry import get_signature


def _is_unbatched_env(env: Any) -> bool:
    return hasattr(env, "step") and hasattr(env, "reset") and not hasattr(env, "num_envs")


def _is_single_env(env: Any) -> bool:
    """A JAX env's `step` takes a key and a state as well as the action."""
    return _is_unbatched_env(env) and (
        isinstance(env, gym.Env) or len(get_signature(env.step).parameters) < 3
    )


def _is_jax_env(env: Any) -> bool:
    has_spaces = hasattr(env, "observation_space") and hasattr(env, "action_space")
    return _is_unbatched_env(env) and has_spaces


def _is_vector_env(env: Any) -> bool:
    return isinstance(env, gym.vector.VectorEnv)


VECTOR_ENV = EnvAdapter(EnvKind.VECTOR, _is_vector_env)
SINGLE_ENV = EnvAdapter(EnvKind.SINGLE, _is_single_env)
JAX_ENV = EnvAdapter(EnvKind.JAX, _is_jax_env)
