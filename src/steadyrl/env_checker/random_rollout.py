"""Collects rollouts of a random policy, with the same code that steps envs in training."""

import time
import zlib
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from steadyrl.envs.batch import EnvBatch
from steadyrl.rollout import Rollout
from steadyrl.spaces.observations import Field

ROLLOUT_LENGTH = 16  # the timeout is checked once per rollout


@dataclass
class RolloutSummary:
    """Statistics of random rollouts. Observations are not stored, because images are large."""

    # The elementwise minimum and maximum of each observation field.
    low: dict[Field, NDArray[Any]] = field(default_factory=dict)
    high: dict[Field, NDArray[Any]] = field(default_factory=dict)
    rewards: list[float] = field(default_factory=list)
    step_seconds: list[float] = field(default_factory=list)
    checksums: list[int] = field(default_factory=list)  # one per rollout
    # One item per finished episode.
    returns: list[float] = field(default_factory=list)
    lengths: list[int] = field(default_factory=list)
    truncated: list[bool] = field(default_factory=list)


def collect_random_steps(
    batch: EnvBatch, steps: int, seed: int, timeout: float, constant_action: bool = False
) -> RolloutSummary:
    """Take at least `steps` steps with random legal actions, or stop after `timeout` seconds.

    Args:
        constant_action: Repeat one action for each whole episode, as far as action masks allow.
    """
    summary, rng, spaces = RolloutSummary(), np.random.default_rng(seed), batch.spaces
    batch.steps_before = 0
    batch.reset(range(seed, seed + batch.size))
    episode_totals = np.zeros((batch.size, 2))  # the return and length of each current episode
    deadline, episode_seed = time.perf_counter() + timeout, seed
    while True:
        for t in range(ROLLOUT_LENGTH):
            action_rng = np.random.default_rng(episode_seed) if constant_action else rng
            mask = batch.observations[t].mask
            batch.arrays.action[t] = spaces.actions.sample_uniform(action_rng, mask, batch.size)
            start_time = time.perf_counter()
            batch.step(t)
            summary.step_seconds.append((time.perf_counter() - start_time) / batch.size)
            if batch.arrays.done[t].any():
                episode_seed += 1
        rollout = batch.get_rollout()
        _update_ranges_and_checksum(summary, spaces.observations.fields, rollout)
        _record_episodes(summary, rollout, episode_totals)
        batch.start_next_rollout(ROLLOUT_LENGTH)
        if len(summary.rewards) >= steps or time.perf_counter() >= deadline:
            return summary


def _update_ranges_and_checksum(
    summary: RolloutSummary, fields: list[Field], rollout: Rollout
) -> None:
    checksum = zlib.crc32(rollout.reward.tobytes())
    for leaf in fields:
        next_values = leaf.read(rollout.next_observation)[~rollout.terminated]
        values = np.vstack([*leaf.read(rollout.observation), next_values])
        low, high = values.min(0), values.max(0)
        summary.low[leaf] = np.minimum(summary.low.get(leaf, low), low)
        summary.high[leaf] = np.maximum(summary.high.get(leaf, high), high)
        checksum = zlib.crc32(values.tobytes(), checksum)
    summary.checksums.append(checksum)


def _record_episodes(
    summary: RolloutSummary, rollout: Rollout, episode_totals: NDArray[np.float64]
) -> None:
    done = rollout.episode_done
    for t, env_index in np.ndindex(done.shape):
        if rollout.valid is not None and not rollout.valid[t, env_index]:
            continue
        summary.rewards.append(reward := float(rollout.reward[t, env_index]))
        episode_totals[env_index] += reward, 1
        if done[t, env_index]:
            summary.returns.append(float(episode_totals[env_index, 0]))
            summary.lengths.append(int(episode_totals[env_index, 1]))
            summary.truncated.append(bool(rollout.truncated[t, env_index]))
            episode_totals[env_index] = 0
