"""Gymnasium wrappers, specified by the names that a run records."""

import re
from collections.abc import Callable
from typing import Any, NamedTuple

import gymnasium as gym

from steadyrl.envs import registry
from steadyrl.errors import EnvError, format_suggestion
from steadyrl.settings import RunSettings
from steadyrl.settings.schema import UNNAMED

# Groups: the name, the arguments with their parentheses, and the arguments alone.
_WRAPPER_PATTERN = re.compile(r"(.*?\w)\s*(\(([^:]*=.*|)\))?\s*")


class WrapperSpec(NamedTuple):
    name: str  # a Gymnasium wrapper's name, module:Name, file.py:Name or UNNAMED
    kwargs: dict[str, Any]
    arguments: str = ""  # `kwargs` as the user wrote them, including the parentheses
    function: Callable[..., Any] | None = None

    @classmethod
    def from_argument(cls, wrapper: Any) -> WrapperSpec:
        """Parse a class, a function, `"Name"` or `"Name(key=value, ...)"`."""
        if callable(wrapper):
            return cls(registry.get_qualified_name(wrapper) or UNNAMED, {}, function=wrapper)
        match = _WRAPPER_PATTERN.fullmatch(wrapper) if isinstance(wrapper, str) else None
        if match is None:
            raise EnvError(
                f"A wrapper must be a class, a function or Name(key=value), not {wrapper!r}."
            )
        kwargs = RunSettings.convert("env_kwargs", match[3] or "")
        return cls(registry.to_absolute_name(match[1].strip()), kwargs, match[2] or "")

    def __str__(self) -> str:
        return self.name + self.arguments

    def __call__(self, env: Any) -> Any:
        is_vector = isinstance(env, gym.vector.VectorEnv)
        if not (is_vector or isinstance(env, gym.Env)):
            raise EnvError(f"Wrappers require a Gymnasium env, but the env is {env!r:.60}.")
        library = gym.wrappers.vector if is_vector else gym.wrappers
        wrapper = self.function or self._find_wrapper(library)
        if is_vector and isinstance(wrapper, type) and issubclass(wrapper, gym.Wrapper):
            raise EnvError(
                f"{self.name} wraps a single env, but this is a vector env. Use a VectorWrapper."
            )
        registry.check_arguments(wrapper, self.kwargs, env)
        try:
            return wrapper(env, **self.kwargs)
        except (AssertionError, TypeError, ValueError, gym.error.Error) as error:
            if not getattr(wrapper, "__module__", "").startswith("gymnasium."):
                raise  # user code: preserve its traceback
            spaces = (
                (env.single_observation_space, env.single_action_space)
                if is_vector
                else (env.observation_space, env.action_space)
            )
            raise EnvError(
                f"{self.name} cannot wrap an env with the observation space {spaces[0]!s:.100} "
                f"and the action space {spaces[1]!s:.100}: {error!r}. Remove that wrapper."
            ) from None

    def _find_wrapper(self, library: Any) -> Any:
        if ":" in self.name:
            return registry.resolve_name(self.name, "wrapper")
        if self.name not in library.__all__:
            raise EnvError(
                f"{library.__name__} has no {self.name!r}. "
                f"{format_suggestion(self.name, library.__all__)} "
                "Specify a custom wrapper as module:Name or file.py:Name."
            )
        return getattr(library, self.name)
