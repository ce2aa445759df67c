"""Probes a host env with random steps for its spaces, step time and shared global state."""

import contextlib
import random
import time
from typing import Any, NamedTuple

import numpy as np

from steadyrl.envs.batch import get_env_attribute
from steadyrl.envs.factory import EnvFactory
from steadyrl.envs.host.sync_batch import (
    OLD_GYM_API_MESSAGE,
    Env,
    create_mask_reader,
    reject_wrong_api,
)
from steadyrl.envs.space_inference import get_entity_keys, infer_spaces
from steadyrl.envs.watchdog import Watchdog
from steadyrl.errors import EnvError
from steadyrl.spaces import MASK_KEY, Spaces
from steadyrl.spaces.actions import MaskLayout
from steadyrl.spaces.entities import list_option_counts
from steadyrl.spaces.entity_inference import SequenceSample, infer_entities
from steadyrl.spaces.tree import remove_keys

PROBE_STEPS = 16  # a count, not a duration, so that the env's later state does not depend on timing
SEQUENCE_PROBE_STEPS = 500  # enough to see a Sequence at its usual lengths


class ProbeResult(NamedTuple):
    spaces: Spaces
    outcomes: list[Any]  # the observation and reward of each step
    step_seconds: float


def _reset_env(env: Env) -> tuple[Any, dict[str, Any]]:
    result: Any = env.reset(seed=0)
    if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], dict)):
        raise EnvError(OLD_GYM_API_MESSAGE)
    return result


class _RandomStepper:
    """Takes random actions in one env, starting from `reset_result`."""

    def __init__(self, env: Env, spaces: Spaces, seed: int, reset_result: Any) -> None:
        self.env, self.spaces, self.observation_and_info = env, spaces, reset_result
        self.rng, self.step_seconds = np.random.default_rng(seed), [0.0]

    def step(self) -> Any:
        """Return the step's outcome, or None for an invalid mask, which training will report."""
        spaces, packed = self.spaces, self.spaces.observations.allocate(1)
        try:
            mask = None
            if spaces.masked:
                read_mask = create_mask_reader(self.env, spaces)
                mask = spaces.actions.flatten_mask(read_mask(*self.observation_and_info))
            if mask is not None and not spaces.actions.has_legal_action(mask):
                return None
        except EnvError, LookupError:
            return None
        action = spaces.actions.decode_each(spaces.actions.sample_uniform(self.rng, mask))[0]
        start_time = time.perf_counter()
        observation, reward, terminated, truncated, info = self.env.step(action)
        self.step_seconds.append(time.perf_counter() - start_time)
        with contextlib.suppress(EnvError):
            spaces.observations.create_writer(packed)(0, observation)
        self.observation_and_info = (
            self.env.reset() if terminated or truncated else (observation, info)
        )
        return [part.tobytes() for part in packed if part is not None], repr(reward)


def probe_env(env: Env, watchdog: Watchdog, factory: EnvFactory) -> ProbeResult:
    """Find the env's spaces from its first `reset`, then take random steps."""
    if not hasattr(env, "observation_space") or not hasattr(env, "action_space"):
        raise EnvError("The env has no observation_space or no action_space. Set both in __init__.")
    # Reject unsupported spaces before calling the env.
    Spaces(remove_keys(env.observation_space, set(factory.ignored) - {MASK_KEY}), env.action_space)
    try:
        with watchdog:
            observation, info = reset_result = _reset_env(env)
            method = get_env_attribute(env, "action_masks")
            mask = method() if callable(method) else info.get(MASK_KEY, method)
        spaces = infer_spaces(env, env.observation_space, env.action_space, mask, factory)
        if spaces.observations.sequence_paths and not spaces.max_entities:
            sample = _sample_sequences(env, spaces, reset_result, watchdog)
            entities = infer_entities(spaces, get_entity_keys(env, factory), sample)
            spaces, reset_result = spaces.replace(entities=entities), _reset_env(env)
        spaces = spaces.replace(origin=spaces.observations.estimate_origin(observation))
        stepper = _RandomStepper(env, spaces, 0, reset_result)
        return ProbeResult(
            spaces, _collect_outcomes(stepper, watchdog), float(np.median(stepper.step_seconds))
        )
    except (TypeError, ValueError) as error:
        reject_wrong_api(error)
        raise


def _sample_sequences(
    env: Env, spaces: Spaces, reset_result: Any, watchdog: Watchdog
) -> SequenceSample | None:
    """Record the Sequences' lengths, with actions that are valid even if they are pointers."""
    layout, actions, rng = spaces.observations, spaces.actions, np.random.default_rng(0)
    option_counts = list_option_counts(actions.space)
    is_joint = actions.mask_layout == MaskLayout.JOINT
    if not option_counts or actions.mask_layout == MaskLayout.INTEGER:
        return None
    (observation, info), counts, masks = reset_result, [], []
    for _ in range(SEQUENCE_PROBE_STEPS):
        counts.append(
            [layout.measure_set(observation, i) for i in range(len(layout.sequence_paths))]
        )
        if spaces.has_env_mask:
            mask = actions.flatten_mask(create_mask_reader(env, spaces)(observation, info))
        else:
            count = min(counts[-1])
            mask = np.concatenate(
                [np.arange(n) < count if count else np.arange(n) == n - 1 for n in option_counts]
            )
        masks.append(mask)
        with watchdog:
            action = actions.decode_each(actions.sample_uniform(rng, mask))[0]
            observation, _, terminated, truncated, info = env.step(action)
            if terminated or truncated:
                observation, info = env.reset()
    element_masks = np.split(np.array(masks), np.cumsum(option_counts)[:-1], 1)
    if is_joint:
        joint_masks = np.reshape(masks, (-1, *option_counts))
        axes = range(1, joint_masks.ndim)
        element_masks = [joint_masks.any(tuple(x for x in axes if x != axis)) for axis in axes]
    return SequenceSample(np.array(counts), element_masks if spaces.has_env_mask else None)


def _collect_outcomes(
    stepper: _RandomStepper, watchdog: Watchdog, other_env: Env | None = None
) -> list[Any]:
    """Return the outcomes of `stepper`, interleaved with steps of `other_env` if it is given."""
    outcomes, other_stepper = [], None
    for _ in range(PROBE_STEPS):
        with watchdog:
            if other_env is not None:
                # Restore the global RNGs: sharing only those between envs is harmless.
                rng_states = random.getstate(), np.random.get_state()
                if other_stepper is None:
                    other_stepper = _create_second_stepper(other_env, stepper.spaces)
                other_stepper.step()
                random.setstate(rng_states[0])
                np.random.set_state(rng_states[1])
            outcomes.append(stepper.step())
    return outcomes


def _create_second_stepper(env: Env, spaces: Spaces) -> _RandomStepper:
    return _RandomStepper(env, spaces, 1, _reset_env(env))


def has_shared_state(baseline: ProbeResult, env: Env, other_env: Env, watchdog: Watchdog) -> bool:
    """Return whether stepping `other_env` changes `env`. False if `env` is not deterministic.

    Args:
        baseline: The result of probing `env` alone.
    """

    def is_reproduced(other_env: Env | None) -> bool:
        with watchdog:
            stepper = _RandomStepper(env, baseline.spaces, 0, _reset_env(env))
        return _collect_outcomes(stepper, watchdog, other_env) == baseline.outcomes

    return not is_reproduced(other_env) and is_reproduced(None)


def repeat_second_probe(spaces: Spaces, env: Env) -> None:
    """Make the same calls on `env` that `has_shared_state` made on its `other_env`."""
    stepper = _create_second_stepper(env, spaces)
    for _ in range(PROBE_STEPS):
        stepper.step()
