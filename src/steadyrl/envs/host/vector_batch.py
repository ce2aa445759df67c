"""Converts a vector env in any autoreset mode to the rollout's same-step reset layout."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode

from steadyrl.console import print_status
from steadyrl.costs import COST_KEY
from steadyrl.envs.batch import (
    EnvBatch,
    EnvChange,
    EnvContractError,
    allocate_rollout,
    copy_into,
    get_env_attribute,
)
from steadyrl.envs.cost_step import move_cost_to_info
from steadyrl.envs.host import autoreset
from steadyrl.envs.host.sync_batch import SCALARIZE_HINT, reject_wrong_api
from steadyrl.envs.info_metrics import get_env_info
from steadyrl.envs.watchdog import Watchdog
from steadyrl.errors import EnvError
from steadyrl.rollout import AnyArray, Rollout
from steadyrl.spaces import MASK_KEY, Spaces
from steadyrl.spaces.masks import LATE_MASK_MESSAGE, MISSING_MASK_MESSAGE


def get_autoreset_mode(envs: Any) -> AutoresetMode:
    """Return the declared mode, or Gymnasium's default, which only older runs may rely on."""
    return autoreset.find_autoreset_mode(envs) or AutoresetMode.NEXT_STEP


def find_mask_method(envs: Any) -> Callable[[], Any] | None:
    """Find `action_masks()` on the vector env itself or on each of its sub-envs."""
    if callable(method := get_env_attribute(envs, "action_masks")):
        return method  # type: ignore[no-any-return]
    call = getattr(envs.unwrapped, "call", None)
    if call and all(call("has_wrapper_attr", "action_masks")):
        return lambda: list(call("action_masks"))
    return None


def check_info(info: Any) -> None:
    if not isinstance(info, Mapping):
        raise EnvError(
            f"A vector env's info must be a dict of arrays, not a {type(info).__name__}. If it "
            "has the wrapper DictInfoToList, remove that."
        )


def get_row(batched: Any, index: int) -> Any:
    """Return one env's part of a batched observation or mask."""
    if isinstance(batched, Mapping):
        flag_keys = {f"_{key}" for key in batched}  # Gymnasium's masks of the envs that set `key`
        return {key: get_row(part, index) for key, part in batched.items() if key not in flag_keys}
    if isinstance(batched, tuple):
        return tuple(get_row(part, index) for part in batched)
    return batched[index]


def allocate_for_vector_env(envs: Any, spaces: Spaces, steps: int, num_envs: int) -> Rollout:
    has_invalid_steps = get_autoreset_mode(envs) == AutoresetMode.NEXT_STEP
    arrays = allocate_rollout(spaces, steps, num_envs, has_invalid_steps)
    if get_env_attribute(envs, "lives_end_episodes"):
        return arrays._replace(life_lost=np.zeros_like(arrays.terminated))
    return arrays


class VectorEnvBatch(EnvBatch):
    def __init__(self, envs: Any, spaces: Spaces, steps: int, watchdog: Watchdog) -> None:
        self.envs, self.mode = envs, get_autoreset_mode(envs)
        arrays = allocate_for_vector_env(envs, spaces, steps, envs.num_envs)
        super().__init__(spaces, arrays, watchdog)
        self.write_observations = spaces.observations.create_writer(
            arrays.observation, (self.size,)
        )
        self.write_final_observation = spaces.observations.create_writer(arrays.next_observation)
        self.mask_method = find_mask_method(envs) if spaces.masked else None
        self.should_verify_mode = autoreset.should_verify_mode(envs)
        self.resetting = np.zeros(self.size, np.bool_)  # envs whose next step only resets them
        self.lives = np.zeros(self.size, int)
        self._warned_of_final_observation = False

    def apply_change(self, change: EnvChange) -> list[Any]:
        if change.kwargs is None:
            return self._call_sub_envs("set_wrapper_attr", change.name, *change.args)
        return self._call_sub_envs(change.name, *change.args, **change.kwargs)

    def get(self, name: str) -> list[Any]:
        return self._call_sub_envs("get_wrapper_attr", name)

    def _call_sub_envs(self, name: str, /, *args: Any, **kwargs: Any) -> list[Any]:
        if not hasattr(self.envs.unwrapped, "call"):
            return self.apply(lambda env: None)  # raises an `EnvError` with the reason
        return list(self.envs.unwrapped.call(name, *args, **kwargs))

    def _reset(self, seeds: Sequence[int]) -> None:
        self.resetting[:], self.lives[:] = False, 0
        self._write_observation(0, *self.envs.reset(seed=seeds[0] // 2))  # env i adds i to the seed

    def _write_observation(
        self, t: int, observation: Any, info: dict[str, Any], rows: Any = ...
    ) -> None:
        try:
            self.write_observations(t, observation)
            if self.spaces.mask_in_observation:
                mask = observation[MASK_KEY]
            else:
                mask = self.mask_method() if self.mask_method else self._get_info_masks(info)
            if mask is not None:
                flat_mask = self.spaces.actions.flatten_mask(mask, (self.size,))
                self.arrays.observation.mask[t, rows] = flat_mask[rows]
            elif self.spaces.rejects_mask and MASK_KEY in info:
                raise EnvError(LATE_MASK_MESSAGE)
            elif self.spaces.masked:
                self._handle_missing_mask(t, rows)
        except EnvError as error:
            raise EnvContractError(0, str(error)) from None

    def _handle_missing_mask(self, t: int, rows: Any) -> None:
        """Allow a missing mask only if all episodes have just ended and no env has been reset."""
        is_all_done = t > 0 and rows is ... and self.arrays.done[t - 1].all()
        if not is_all_done or self.mode == AutoresetMode.SAME_STEP:
            raise EnvError(MISSING_MASK_MESSAGE)
        self.arrays.observation.mask[t] = True

    def _step(self, t: int) -> None:
        arrays = self.arrays
        actions = self.spaces.actions.decode(arrays.action[t])
        try:
            results = move_cost_to_info(self.envs.step(actions))
            observation, reward, terminated, truncated, info = results
        except ValueError as error:
            reject_wrong_api(error)
            raise
        self._write_outcomes(t, reward=reward, terminated=terminated, truncated=truncated)
        done = arrays.terminated[t] | arrays.truncated[t]
        self._write_observation(t + 1, observation, info)
        copy_into(arrays.next_observation, t, arrays.observation, t + 1)
        self._read_infos(t, info, done)
        is_valid = ~self.resetting
        if self.mode == AutoresetMode.NEXT_STEP:
            self._skip_reset_steps(t, done)
        elif self.mode == AutoresetMode.SAME_STEP:
            for env_index in np.flatnonzero(done).tolist():
                self._write_final_observation(t, env_index, info)
        elif done.any():
            self._reset_done_envs(t, done)
        if arrays.life_lost is not None:
            arrays.life_lost[t] = (info["lives"] < self.lives) & is_valid & ~done
            arrays.terminated[t] |= arrays.life_lost[t]
            self.lives[:] = info["lives"]

    def _write_outcomes(self, t: int, **outcomes: Any) -> None:
        for name, values in outcomes.items():
            try:  # plain assignment would broadcast one value to every env
                getattr(self.arrays, name)[t] = np.asarray(values).reshape(self.size)
            except TypeError, ValueError:
                hint = f". {SCALARIZE_HINT}" if name == "reward" else ""
                shape = np.shape(values) if hasattr(values, "shape") else type(values).__name__
                message = f"{name} has shape {shape}, but {self.size} envs need one scalar each"
                raise EnvContractError(0, message + hint) from None

    def _read_infos(self, t: int, info: dict[str, Any], done: AnyArray) -> None:
        final_info = info
        if self.mode == AutoresetMode.SAME_STEP and _get_final_observations(info) is not None:
            final_info = info.get("final_info", {})
            if COST_KEY in info and f"_{COST_KEY}" not in info:  # it is that of the final step
                final_info = {COST_KEY: info[COST_KEY]} | final_info
        if final_info:
            for env_index in np.flatnonzero(done & ~self.resetting).tolist():
                self.record_episode_info(t, env_index, get_env_info(final_info, env_index))
        if (layout := self.spaces.info_layout) is not None:
            for env_index in range(self.size):
                env_info = get_env_info(final_info if done[env_index] else info, env_index)
                self.arrays.info[t, env_index] = layout.pack(env_info)

    def _skip_reset_steps(self, t: int, done: AnyArray) -> None:
        arrays = self.arrays
        if self.should_verify_mode:
            is_mismatch = self.resetting & (done | (arrays.reward[t] != 0))
            if is_mismatch.any():
                raise EnvContractError(
                    int(is_mismatch.argmax()), autoreset.NEXT_STEP_MISMATCH_MESSAGE
                )
        arrays.valid[t] = ~self.resetting
        arrays.terminated[t] |= self.resetting
        arrays.reward[t, self.resetting] = 0
        self.resetting = done & ~self.resetting
        # The env ignores the next action, but the policy still needs a valid input.
        if (is_terminal := self.resetting & arrays.terminated[t]).any():
            copy_into(
                arrays.observation, (t + 1, is_terminal), arrays.observation, (t, is_terminal)
            )
        if self.spaces.masked:
            arrays.observation.mask[t + 1, self.resetting] = True

    def _reset_done_envs(self, t: int, done: AnyArray) -> None:
        observation, info = self.envs.reset(options={"reset_mask": done.copy()})
        self._write_observation(t + 1, observation, info, done)
        if not self.should_verify_mode:
            return
        parts = zip(self.arrays.observation[:2], self.arrays.next_observation[:2], strict=True)
        rows = ((new[t + 1, ~done], old[t, ~done]) for new, old in parts if new is not None)
        if not all(np.array_equal(new, old, equal_nan=True) for new, old in rows):
            raise EnvContractError(int(done.argmin()), autoreset.DISABLED_MISMATCH_MESSAGE)

    def _get_info_masks(self, info: dict[str, Any]) -> Any:
        """Return the batched masks in `info`, allowing every action for an env that set none.

        Gymnasium stores None for an env that returned no list or tuple, as after its last step.
        """
        masks: Any = info.get(MASK_KEY) if self.spaces.masked else None
        if isinstance(masks, dict):
            masks = [get_row(masks, env_index) for env_index in range(self.size)]
        elif getattr(masks, "dtype", None) != "O":
            return masks
        full_mask = np.ones(sum(self.spaces.actions.category_counts), np.bool_)
        is_present = info.get(f"_{MASK_KEY}", [True] * self.size)
        return [
            mask if has_mask else full_mask
            for mask, has_mask in zip(masks, is_present, strict=True)
        ]

    def _write_final_observation(self, t: int, env_index: int, info: dict[str, Any]) -> None:
        arrays = self.arrays
        if (observations := _get_final_observations(info)) is None:
            copy_into(arrays.next_observation, (t, env_index), arrays.observation, (t, env_index))
            if not (arrays.terminated[t, env_index] or self._warned_of_final_observation):
                self._warned_of_final_observation = True
                print_status(
                    'The env returns no info["final_obs"], so a truncated step bootstraps from its '
                    "own value."
                )
            return
        final_observation = get_row(observations, env_index)
        try:
            self.write_final_observation((t, env_index), final_observation)
        except EnvError as error:
            raise EnvContractError(env_index, f'in info["final_obs"], {error}') from None
        if self.spaces.masked:
            masks = self._get_info_masks(info.get("final_info", {}))
            mask = final_observation[MASK_KEY] if self.spaces.mask_in_observation else None
            mask = masks[env_index] if mask is None and masks is not None else mask
            flat_mask = True if mask is None else self.spaces.actions.flatten_mask(mask)
            arrays.next_observation.mask[t, env_index] = flat_mask


def _get_final_observations(info: dict[str, Any]) -> Any:
    """Also accepts Gymnasium 0.x's key, which many simulators still use."""
    return info.get("final_obs", info.get("final_observation"))
