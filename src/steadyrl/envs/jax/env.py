"""Envs written in JAX: the protocol, its batched form, and an adapter to Gymnasium."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any, Protocol, runtime_checkable

import gymnasium as gym
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from steadyrl.envs.cost_step import move_cost_to_info
from steadyrl.envs.host.sync_batch import SCALARIZE_HINT
from steadyrl.envs.info_metrics import MAX_INFO_METRICS, iterate_entries
from steadyrl.errors import EnvError
from steadyrl.numerics.distributions import split_by_category
from steadyrl.rollout import PackedObservation, Rollout
from steadyrl.runtime.compiler import jit
from steadyrl.runtime.cpu_client import get_low_latency_cpu
from steadyrl.spaces import MASK_KEY, Spaces
from steadyrl.spaces.masks import LATE_MASK_MESSAGE
from steadyrl.spaces.tree import get_leaf, list_leaves


@runtime_checkable
class CompiledEnv(Protocol):
    """A single env as pure JAX functions. steadyrl batches it and resets it automatically.

    The state is any pytree of arrays. Observations and actions have the shapes and nesting of the
    Gymnasium spaces. An `action_mask` key in a Dict observation masks actions.

    Attributes:
        observation_space: The Gymnasium space of one observation.
        action_space: The Gymnasium space of one action.
    """

    observation_space: gym.Space[Any]
    action_space: gym.Space[Any]

    def reset(self, key: Array) -> tuple[Any, Any]:
        """Start an episode.

        Args:
            key: A JAX PRNG key.

        Returns:
            `(state, observation)`.
        """

    def step(self, key: Array, state: Any, action: Any) -> tuple[Any, ...]:
        """Advance the env by one step.

        Args:
            key: A JAX PRNG key.
            state: The state from `reset` or the previous `step`.
            action: An element of `action_space`.

        Returns:
            `(state, observation, reward, terminated, truncated)`, optionally followed by an `info`
            dict of arrays.
        """


def pack_observation(spaces: Spaces, observation: Any) -> PackedObservation:
    """Convert one traced observation to a `PackedObservation` with no batch axis."""
    leaves = [
        jnp.asarray(get_leaf(observation, field.path)) for field in spaces.observations.fields
    ]
    for field, leaf in zip(spaces.observations.fields, leaves, strict=True):
        if leaf.shape != field.shape:
            raise EnvError(
                f"{field.name} has shape {leaf.shape}, but its space says {field.shape}. "
                "Change one of them."
            )
    fields = zip(spaces.observations.fields, leaves, strict=True)
    rows = [(x if field.origin is None else x - field.origin)[None] for field, x in fields]
    mask = None
    if spaces.mask_in_observation and spaces.entities.pointers:  # then it is not a field
        paths = (path for path, _ in list_leaves(spaces.observations.space[MASK_KEY], ""))  # type: ignore[index]
        parts = [jnp.ravel(get_leaf(observation[MASK_KEY], path)) for path in paths]
        mask = jnp.concatenate(parts).astype(bool)[None]
    packed: PackedObservation = jax.tree.map(lambda x: x[0], spaces.pack(rows, mask))
    return packed


class PackedJaxEnv:
    """Adapts a JAX env to packed observations, flat actions and states of plain arrays."""

    def __init__(self, env: CompiledEnv, spaces: Spaces) -> None:
        self.env, self.spaces = env, spaces

    def reset(self, key: Array) -> tuple[Any, PackedObservation]:
        """Reset a single env. Callers apply `jax.vmap`."""
        state, observation = self.env.reset(key)
        self._key_impls = jax.tree.map(
            lambda x: jax.random.key_impl(x) if _is_key(x) else False, state
        )
        return jax.tree.map(_to_plain_array, state), pack_observation(self.spaces, observation)

    def step(self, keys: Array, states: Any, actions: Array) -> tuple[Any, ...]:
        """Step N envs.

        Returns:
            States, observations, rewards, terminated, truncated, info metrics and info rows.
        """
        decoded = self.spaces.actions.decode(actions, jax.dtypes.canonicalize_dtype)
        return jax.vmap(self._step)(keys, states, decoded)

    def _step(self, key: Array, state: Any, action: Any) -> tuple[Any, ...]:
        env_state = jax.tree.map(_restore_key, state, self._key_impls)
        next_state, *results = self.env.step(key, env_state, action)
        observation, reward, terminated, truncated, info = _add_info(results)
        if self.spaces.rejects_mask and MASK_KEY in info:
            raise EnvError(f"{LATE_MASK_MESSAGE}.")
        if jnp.size(reward) != 1:
            raise EnvError(f"reward has shape {jnp.shape(reward)}, not (). {SCALARIZE_HINT}.")
        next_state = jax.tree.map(
            lambda new, old: _to_plain_array(new).astype(old.dtype), next_state, state
        )
        flags = (jnp.asarray(flag, bool).reshape(()) for flag in (terminated, truncated))
        reward = jnp.asarray(reward, jnp.float32).reshape(())
        scalars = {name: x for name, x in iterate_entries(info) if getattr(x, "size", 0) == 1}
        retained = itertools.islice(scalars.items(), MAX_INFO_METRICS)
        info_metrics = {name: jnp.asarray(x, jnp.float32).reshape(()) for name, x in retained}
        layout = self.spaces.info_layout
        info_row = None if layout is None else layout.pack(info, jnp)
        packed = pack_observation(self.spaces, observation)
        return next_state, packed, reward, *flags, info_metrics, info_row


def _add_info(results: Sequence[Any]) -> tuple[Any, ...]:
    """Convert the values that `step` returned after its state to Gymnasium's five."""
    results = (*results, {}) if len(results) == 4 else results
    if len(results) not in (5, 6) or not isinstance(results[-1], Mapping):
        raise EnvError(
            "A JAX env's step() must return (state, observation, reward, terminated, truncated), "
            "and then at most a dict. Put any other value, such as a cost, in that dict."
        )
    return move_cost_to_info(results)


def select_rows(condition: Array, if_true: Array, if_false: Array) -> Array:
    """Select rows of `if_true` where the [N] `condition` holds, and of `if_false` elsewhere."""
    return jnp.where(condition.reshape(-1, *[1] * (if_false.ndim - 1)), if_true, if_false)


def is_rollout_valid(spaces: Spaces, rollout: Rollout) -> Array:
    """A traceable `check_rollout`. The loss is not enough, since clipping hides invalid values."""
    mask, is_valid = rollout.observation.mask, jnp.isfinite(rollout.reward).all()
    for observation, is_used in (
        (rollout.observation, True),
        (rollout.next_observation, ~rollout.terminated[..., None]),
    ):
        for _, is_invalid in spaces.observations.find_invalid_values(observation):
            is_valid &= ~(is_invalid & is_used).any()
    if spaces.info_keys and rollout.info is not None:
        is_valid &= jnp.isfinite(spaces.get_info_values(rollout.info)).all()
    if mask is not None:
        for category_mask in split_by_category(mask, spaces.actions.category_counts):
            is_valid &= category_mask.any(-1).all()
    return is_valid


def _is_key(leaf: Any) -> bool:
    return isinstance(leaf, Array) and jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def _to_plain_array(leaf: Any) -> Array:
    """Unwrap PRNG keys, which cannot be saved, and drop weak types, which break a loop carry."""
    array = jax.random.key_data(leaf) if _is_key(leaf) else jnp.asarray(leaf)
    return array.astype(array.dtype)


def _restore_key(leaf: Array, key_impl: Any) -> Any:
    return jax.random.wrap_key_data(leaf, impl=key_impl) if key_impl else leaf


class JittedEnv:
    """A JAX env's functions, jitted once and shared by all the instances that `make` returns."""

    def __init__(self, env: CompiledEnv) -> None:
        def reset(seed: Array) -> Any:
            key, subkey = jax.random.split(jax.random.key(seed))
            state, observation = env.reset(subkey)
            return (key, state), observation

        def step(carry: Any, action: Any) -> Any:
            key, subkey = jax.random.split(carry[0])
            state, *results = env.step(subkey, carry[1], action)
            return (key, state), results

        self.env, self.reset, self.step = env, jit(reset), jit(step)

    def make(self) -> JaxToGymnasium:
        return JaxToGymnasium(self)


class JaxToGymnasium(gym.Env[Any, Any]):
    """Exposes a JAX env through the Gymnasium API, for `--backend gymnasium`."""

    def __init__(self, jitted_env: JittedEnv) -> None:
        env, self._reset, self._step = jitted_env.env, jitted_env.reset, jitted_env.step
        self.observation_space, self.action_space = env.observation_space, env.action_space

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        # A single small step is fastest on the CPU, and the resulting state stays on that device.
        reset_seed = np.uint32(self.np_random.integers(2**31))
        self._carry, observation = self._reset(jax.device_put(reset_seed, get_low_latency_cpu()))
        return jax.tree.map(np.asarray, observation), {}

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        self._carry, results = self._step(self._carry, action)
        *outcome, info = _add_info(results)
        observation, reward, terminated, truncated = jax.tree.map(np.asarray, outcome)
        return observation, reward, bool(terminated), bool(truncated), info
