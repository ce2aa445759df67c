"""gymnax envs and wrappers as `CompiledEnv`s. Workers load this, so JAX is imported lazily."""

from collections.abc import Callable
from functools import partial
from typing import Any

import gymnasium as gym
import numpy as np

from steadyrl.envs import registry
from steadyrl.envs.adapters.base import EnvAdapter, EnvKind
from steadyrl.envs.wrapper_chain import list_layers
from steadyrl.errors import EnvError, format_suggestion

_PLOTTING_MODULES = ("matplotlib.pyplot", "seaborn")  # gymnax spends two seconds importing them
_BOOKKEEPING_KEYS = ("discount", "terminated", "truncated", "final_observation")


class GymnaxEnv:
    """Calls `step_env`, which unlike `step` does not compute a reset at every step."""

    def __init__(self, env: Any, params: Any = None) -> None:
        self.env, self.params = env, env.default_params if params is None else params
        self.observation_space = _convert_space(env.observation_space(self.params))
        self.action_space = _convert_space(env.action_space(self.params))

    @property
    def unwrapped(self) -> Any:
        return list_layers(self.env)[-1]

    def reset(self, key: Any) -> tuple[Any, Any]:
        observation, state = self.env.reset_env(key, self.params)
        return state, self._reshape(observation)

    def step(self, key: Any, state: Any, action: Any) -> tuple[Any, ...]:
        observation, state, reward, terminated, info = self.env.step_env(
            key, state, action, self.params
        )
        truncated = self.env.is_truncated(state, self.params)
        return state, self._reshape(observation), reward, terminated, truncated, _filter_info(info)

    def _reshape(self, observation: Any) -> Any:
        import jax.numpy as jnp

        shape = self.observation_space.shape
        return observation if shape is None else jnp.reshape(observation, shape)


class WrappedGymnaxEnv(GymnaxEnv):
    """Calls `reset` and `step`, which are the methods that wrappers override.

    A wrapper may transform observations but not `info["final_observation"]`. That entry is used
    only if it equaled the observation at the previous step. Otherwise the previous observation
    replaces it, so that a truncated step bootstraps from its own value.
    """

    def reset(self, key: Any) -> tuple[Any, Any]:
        observation, state = self.env.reset(key, self.params)
        observation = self._reshape(observation)
        return (state, observation, False), observation

    def step(self, key: Any, state: Any, action: Any) -> tuple[Any, ...]:
        import jax
        import jax.numpy as jnp

        env_state, previous_observation, is_final_verified = state
        observation, env_state, reward, *flags, info = self.env.step(
            key, env_state, action, self.params
        )
        # The five-value API merges the two flags, and leaves them in `info`.
        terminated, truncated = flags if len(flags) == 2 else map(info.get, _BOOKKEEPING_KEYS[1:3])
        if terminated is None or truncated is None:
            raise EnvError(
                "This gymnax wrapper's step() merges terminated and truncated. Make it return "
                "(observation, state, reward, terminated, truncated, info)."
            )
        if len(flags) == 1:
            terminated = flags[0] & (terminated | ~truncated)
        final_observation, is_equal = info.get("final_observation"), jnp.array(False)
        if jax.tree.map(jnp.shape, final_observation) == jax.tree.map(jnp.shape, observation):
            is_equal = jnp.array(
                jax.tree.leaves(jax.tree.map(jnp.array_equal, final_observation, observation))
            )
            final_observation = jax.tree.map(
                partial(jnp.where, is_final_verified),
                self._reshape(final_observation),
                previous_observation,
            )
        else:
            final_observation = previous_observation
        done = jnp.logical_or(terminated, truncated).reshape(())
        observation = jax.tree.map(
            partial(jnp.where, done), final_observation, self._reshape(observation)
        )
        state = (env_state, observation, is_equal.all())
        return state, observation, reward, terminated, truncated, _filter_info(info)


def _filter_info(info: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in info.items() if key not in _BOOKKEEPING_KEYS}


def _convert_space(space: Any) -> gym.Space[Any]:
    if hasattr(space, "n"):
        return gym.spaces.Discrete(int(space.n))
    if isinstance(children := getattr(space, "spaces", None), dict):
        return gym.spaces.Dict({key: _convert_space(child) for key, child in children.items()})
    if children is not None:
        return gym.spaces.Tuple(map(_convert_space, children))
    low, high = (np.full(space.shape, bound, np.float32) for bound in (space.low, space.high))
    return gym.spaces.Box(low, high)


def _create_factory(task: str, kwargs: dict[str, Any]) -> Callable[[], Any]:
    with registry.defer_imports(*_PLOTTING_MODULES):
        gymnax = registry.import_library("gymnax")
    if task not in gymnax.registered_envs:
        raise EnvError(f"gymnax has no {task!r}. {format_suggestion(task, gymnax.registered_envs)}")
    return partial(gymnax.make, task, **kwargs)


def _unpack_env(env: Any) -> tuple[Any, ...]:
    """`gymnax.make` returns the env and its parameters."""
    return env if isinstance(env, tuple) and env else (env,)


def _is_gymnax_env(env: Any) -> bool:
    return hasattr(_unpack_env(env)[0], "step_env")


def _adapt_env(env_and_params: Any) -> GymnaxEnv:
    env, *params = _unpack_env(env_and_params)
    if not hasattr(env, "is_truncated"):
        raise EnvError("This env uses the API of gymnax before 1.0. Upgrade gymnax.")
    # The base class defines each method once. Any other definition is a wrapper or an override.
    definition_count = sum(
        name in vars(cls)
        for layer in list_layers(env)
        for cls in type(layer).__mro__
        for name in ("reset", "step")
    )
    return (WrappedGymnaxEnv if definition_count > 2 else GymnaxEnv)(env, *params)


ADAPTER = EnvAdapter(
    EnvKind.JAX, _is_gymnax_env, _adapt_env, prefix="gymnax", create_factory=_create_factory
)
