"""The interface of an env library adapter."""

from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any


class EnvKind(Enum):
    """The interfaces that the runners can step."""

    SINGLE = auto()  # gymnasium.Env
    VECTOR = auto()  # gymnasium.vector.VectorEnv
    JAX = auto()  # steadyrl.CompiledEnv


def _return_unchanged(env: Any) -> Any:
    return env


@dataclass(frozen=True)
class EnvAdapter:
    """Recognizes a library's envs, and converts them to one of the interfaces.

    Attributes:
        kind: The interface of what `adapt` returns.
        matches: Returns whether an object is one of this library's envs.
        adapt: Converts a matching object, or raises an `EnvError` with the reason.
        prefix: Names of the form `prefix:Task` go to `create_factory`.
        entry_point: Gymnasium ids whose entry point starts with this also go to `create_factory`.
        create_factory: Takes the task's name, or its `EnvSpec`, and `env_kwargs`. A vector env's
            factory takes `num_envs` and `is_wrapped`, and any other takes no arguments.
    """

    kind: EnvKind
    matches: Callable[[Any], bool]
    adapt: Callable[[Any], Any] = _return_unchanged
    prefix: str = ""
    entry_point: str = ""
    create_factory: Callable[[Any, dict[str, Any]], Callable[..., Any]] | None = None
