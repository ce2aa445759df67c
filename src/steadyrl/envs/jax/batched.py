"""The interface between the JAX runner and N envs, and its implementation by `jax.vmap`."""

from functools import partial
from typing import Any, NamedTuple, Protocol

import jax
from jax import Array

from steadyrl.envs.jax.env import CompiledEnv, PackedJaxEnv, select_rows
from steadyrl.rollout import PackedObservation
from steadyrl.spaces import Spaces


class BatchedStep(NamedTuple):
    """The result of one step. Arrays are [N, ...]."""

    state: Any  # after any reset
    observation: PackedObservation  # after any reset
    final_observation: PackedObservation  # before any reset
    reward: Array
    terminated: Array
    truncated: Array
    info_metrics: dict[str, Array]
    info: Array | None  # [N, I], packed by `Spaces.info_layout`


class BatchedJaxEnv(Protocol):
    """N envs as pure functions. An env is reset within the step that ends its episode."""

    def reset(self, keys: Array) -> tuple[Any, PackedObservation]:
        """Return the initial state and observation of each of the [N] keys."""

    def prepare_resets(self, keys: Array) -> Any:
        """Return [T, ...] arrays from a rollout's [T, N] keys. Each `step` receives one row."""

    def step(self, keys: Array, state: Any, action: Array, resets: Any) -> BatchedStep:
        """Apply [N, A] flat actions."""


class AutoresetEnv:
    """A `CompiledEnv` as a `BatchedJaxEnv`."""

    def __init__(self, env: CompiledEnv, spaces: Spaces) -> None:
        self.env = PackedJaxEnv(env, spaces)

    def reset(self, keys: Array) -> tuple[Any, PackedObservation]:
        return jax.vmap(self.env.reset)(keys)

    def prepare_resets(self, keys: Array) -> Any:
        """One batched reset for all T steps is cheaper than a reset in each step."""
        return jax.vmap(self.reset)(keys)

    def step(self, keys: Array, state: Any, action: Array, resets: Any) -> BatchedStep:
        state, final_observation, reward, terminated, truncated, *infos = self.env.step(
            keys, state, action
        )
        select_reset = partial(select_rows, terminated | truncated)
        state, observation = jax.tree.map(select_reset, resets, (state, final_observation))
        return BatchedStep(
            state, observation, final_observation, reward, terminated, truncated, *infos
        )
