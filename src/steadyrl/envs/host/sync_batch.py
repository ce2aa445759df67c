"""Gymnasium envs stepped sequentially on the calling thread, where debuggers work."""

from collections.abc import Callable, Sequence
from typing import Any

import gymnasium as gym
import numpy as np

from steadyrl.console import print_status
from steadyrl.envs.batch import (
    EnvBatch,
    EnvChange,
    EnvContractError,
    copy_into,
    get_env_attribute,
    record_change,
)
from steadyrl.envs.cost_step import TOO_MANY_VALUES_MESSAGE, CostStepError
from steadyrl.envs.instance_pool import InstancePool
from steadyrl.envs.watchdog import Watchdog
from steadyrl.errors import EnvError
from steadyrl.rollout import Rollout
from steadyrl.spaces import MASK_KEY, Spaces
from steadyrl.spaces.masks import LATE_MASK_MESSAGE, MISSING_MASK_MESSAGE

type Env = gym.Env[Any, Any]
type MaskReader = Callable[[Any, dict[str, Any]], Any]

NUMBER_TYPES = (float, int, np.floating, np.integer)
OLD_GYM_API_MESSAGE = (
    "This env uses the old Gym API. Make reset(seed=..., options=...) return (observation, "
    "info), and every step(), including an episode's last, return (observation, reward, "
    "terminated, truncated, info)."
)
SCALARIZE_HINT = "For multiple objectives, return their weighted sum"


def create_mask_reader(env: Any, spaces: Spaces) -> MaskReader:
    """Create `read(observation, info)`, which returns the current action mask, or None."""
    read_env_mask, layout = _create_env_mask_reader(env, spaces), spaces.observations
    if not (layout.sequence_paths and spaces.entities.pointers):
        return read_env_mask

    def read_mask(observation: Any, info: dict[str, Any]) -> Any:
        mask = None
        if spaces.has_env_mask:
            if (mask := read_env_mask(observation, info)) is None:
                return None
            mask = spaces.actions.flatten_mask(mask)
        counts = [layout.measure_set(observation, i) for i in range(len(layout.capacities))]
        return spaces.mask_absent_entities(mask, counts)

    return read_mask


def _create_env_mask_reader(env: Any, spaces: Spaces) -> MaskReader:
    if spaces.mask_in_observation:
        return lambda observation, _: observation[MASK_KEY]
    if method := get_env_attribute(env, "action_masks"):
        return lambda *_: method()
    return lambda _, info: info.get(MASK_KEY)


class RestartCounter:
    """Counts env crashes, and re-raises the first one beyond `max_restarts`."""

    def __init__(self, max_restarts: int) -> None:
        self.max_restarts, self.count = max_restarts, 0

    def __call__(self, env_index: int, error: BaseException) -> None:
        if self.count >= self.max_restarts:
            raise error
        self.count += 1
        print_status(
            f"Env {env_index} crashed with {error!r}. Restart {self.count} of {self.max_restarts}."
        )


class SyncEnvBatch(EnvBatch):
    """Steps the envs in `local_indices`. A crashed env is rebuilt, unless `on_crash` raises."""

    def __init__(
        self,
        pool: InstancePool,
        spaces: Spaces,
        arrays: Rollout,
        watchdog: Watchdog,
        on_crash: Callable[[int, BaseException], None],
        local_indices: range,
    ) -> None:
        super().__init__(spaces, arrays, watchdog, local_indices)
        self.pool, self.on_crash = pool, on_crash
        self.envs: list[Env] = pool.acquire_many(len(local_indices))
        self.mask_readers = {
            env_index: create_mask_reader(env, spaces)
            for env_index, env in zip(local_indices, self.envs, strict=True)
        }
        self.write_observation = spaces.observations.create_writer(arrays.observation)
        self.write_next_observation = spaces.observations.create_writer(arrays.next_observation)
        # Per observation part, views of `observation[t + 1]` and `next_observation[t]` for each t.
        self.carried_rows = [
            ([*target[1:, self.columns]], [*source[:, self.columns]])
            for target, source in zip(arrays.observation, arrays.next_observation, strict=True)
            if target is not None
        ]
        self.inactive: set[int] = set()
        self.changes: list[EnvChange] = []  # replayed on rebuilt envs

    def apply(self, function: Callable[[Any], Any]) -> list[Any]:
        results = [function(env) for env in self.envs]
        if isinstance(function, EnvChange):
            record_change(self.changes, function)
        return results

    def deactivate(self, env_index: int) -> None:
        self.inactive.add(env_index)
        # Its rows are still carried forward, so they must hold a valid policy input.
        copy_into(
            self.arrays.next_observation, (0, env_index), self.arrays.observation, (0, env_index)
        )

    def _reset(self, seeds: Sequence[int], t: int = 0) -> None:
        self.inactive.clear()
        self._clear_flags(t)
        self.seeds = list(seeds)
        for env_index in self.local_indices:
            self._start_episode(t, env_index, seeds[env_index])

    def _clear_flags(self, t: int) -> None:
        """Reset the flags from step `t` on, so that `_step` writes only non-default values."""
        arrays, rows = self.arrays, (slice(t, None), self.columns)
        arrays.terminated[rows] = arrays.truncated[rows] = False
        if arrays.valid is not None:
            arrays.valid[rows] = True

    def _start_episode(
        self, t: int, env_index: int, seed: int | None = None, crash_error: Exception | None = None
    ) -> None:
        """Reset an env and write `observation[t]`. Rebuild it first if `crash_error` is set."""
        local_index = env_index - self.local_indices.start
        while True:
            if crash_error:
                self.on_crash(env_index, crash_error)
                seed = self.seeds[env_index] = derive_restart_seed(self.seeds[env_index])
            try:
                if crash_error:
                    self._rebuild_env(env_index, seed)
                observation, info = self.envs[local_index].reset(seed=seed)
                break
            except Exception as error:
                crash_error = error
        try:
            self.write_observation((t, env_index), observation)
            if self.spaces.masked:
                mask = self._read_mask(env_index, observation, info, done=False)
                self.arrays.observation.mask[t, env_index] = mask
        except EnvError as error:
            raise EnvContractError(env_index, str(error)) from None

    def _rebuild_env(self, env_index: int, seed: int | None) -> None:
        local_index = env_index - self.local_indices.start
        if any(env is self.envs[local_index] for env in self.pool.instances):
            self.pool.discard(self.envs[local_index])
        self.envs[local_index] = self.pool.acquire()
        self.mask_readers[env_index] = create_mask_reader(self.envs[local_index], self.spaces)
        if self.changes:
            self.envs[local_index].reset(
                seed=seed
            )  # the changes were originally applied after a reset
        for change in self.changes:
            change(self.envs[local_index])

    def _read_mask(self, env_index: int, observation: Any, info: dict[str, Any], done: bool) -> Any:
        mask = self.mask_readers[env_index](observation, info)
        if mask is not None:
            return self.spaces.actions.flatten_mask(mask)
        if not done:
            raise EnvError(MISSING_MASK_MESSAGE)
        return True

    def _step(self, t: int) -> None:
        arrays, write, masked = self.arrays, self.write_next_observation, self.spaces.masked
        if t == 0:
            self._clear_flags(0)
        rewards, inactive = arrays.reward[t], self.inactive
        info_layout, rejects_mask = self.spaces.info_layout, self.spaces.rejects_mask
        actions = self.spaces.actions.decode_each(self.local_actions[t])
        # Maps the index of each finished env to the exception that ended its episode, if any.
        finished: dict[int, Exception | None] = {}
        for env_index, env, action in zip(self.local_indices, self.envs, actions, strict=True):
            if env_index in inactive:
                continue
            try:
                observation, reward, terminated, truncated, info = env.step(action)
            except Exception as error:
                reject_wrong_api(error)
                if arrays.valid is None:
                    raise
                invalidate_step(arrays, t, env_index)
                finished[env_index] = error
                continue
            try:
                write((t, env_index), observation)
                rewards[env_index] = (
                    reward if isinstance(reward, NUMBER_TYPES) else _convert_reward(reward)
                )
                if masked:
                    mask = self._read_mask(env_index, observation, info, terminated or truncated)
                    arrays.next_observation.mask[t, env_index] = mask
                if rejects_mask and info and MASK_KEY in info:
                    raise EnvError(LATE_MASK_MESSAGE)
                if info_layout is not None:
                    arrays.info[t, env_index] = info_layout.pack(info)
            except EnvError as error:
                raise EnvContractError(env_index, str(error)) from None
            if terminated or truncated:
                arrays.terminated[t, env_index] = bool(terminated)
                arrays.truncated[t, env_index] = bool(truncated)
                finished[env_index] = None
                self.record_episode_info(t, env_index, info)
        for target, source in self.carried_rows:
            target[t][...] = source[t]
        for env_index, crash_error in finished.items():
            self._start_episode(t + 1, env_index, crash_error=crash_error)


def invalidate_step(arrays: Rollout, t: int, env_indices: int | slice) -> None:
    """Mark a step that a crash interrupted as invalid, so that the learner ignores it."""
    index = (t, env_indices)
    arrays.valid[index], arrays.terminated[index], arrays.reward[index] = False, True, 0
    copy_into(arrays.next_observation, index, arrays.observation, index)


def derive_restart_seed(seed: int) -> int:
    """Derive a seed for a rebuilt env, so that it does not repeat the crashed env's episodes."""
    return int(np.random.SeedSequence(seed).generate_state(1)[0] // 2)


def reject_wrong_api(error: Exception) -> None:
    """Raise an `EnvError` if `error` shows that `step` or `reset` has the wrong signature.

    Wrappers also unpack a step's result, so only the error message identifies the cause.
    """
    if "expected 5, got 4" in str(error) or "reset() got an unexpected keyword" in str(error):
        raise EnvError(OLD_GYM_API_MESSAGE) from None
    if "too many values to unpack (expected 5" in str(error):
        raise CostStepError(TOO_MANY_VALUES_MESSAGE) from error


def _convert_reward(reward: Any) -> float:
    try:
        return float(np.asarray(reward).item())
    except TypeError, ValueError:
        raise EnvError(f"reward is {reward!r:.80}, not a scalar. {SCALARIZE_HINT}") from None
