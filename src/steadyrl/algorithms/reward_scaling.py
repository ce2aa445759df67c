"""The reward stages of every algorithm: clipping, and normalization by running statistics."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from steadyrl.algorithms.reward_stage import EpisodeTotals, RewardBatch, RewardStage, StageState
from steadyrl.numerics.reward_normalization import RewardStatistics
from steadyrl.numerics.statistics import compute_masked_mean, zeros
from steadyrl.rollout import MetricDict, Rollout
from steadyrl.settings import AlgorithmSettings
from steadyrl.settings.algorithms import is_enabled


class RewardClipping(RewardStage):
    """Clips rewards to [-1, 1], including those of relabeled goals."""

    name = "clipping"

    def update(
        self, state: StageState, batch: RewardBatch
    ) -> tuple[StageState, RewardBatch, MetricDict]:
        def clip_rewards(rollout: Rollout) -> Rollout:
            relabeled = rollout.hindsight
            if relabeled is not None:
                relabeled = relabeled._replace(reward=relabeled.reward.clip(-1, 1))
            return rollout._replace(reward=rollout.reward.clip(-1, 1), hindsight=relabeled)

        return state, batch.map_rollouts(clip_rewards), {}


class NormalizationOptions(NamedTuple):
    # The rate per update at which the reward offset follows the mean reward. None disables
    # centering, since a changing offset slows a critic that bootstraps from a target network.
    centering_rate: float | None = None
    clip_fraction: float = 0.0  # of the total steps, in which an `OutlierPenalty` is clipped


class RewardNormalization(RewardStage):
    """Updates the reward statistics and the episode totals, which share one scan.

    It does not scale the rollout's rewards: an algorithm applies `UpdateContext.reward_transform`
    when it reads one, so that replayed rewards get the current scale. With `normalize_rewards` off,
    it only keeps the totals.
    """

    name, uses_global_state = "normalization", True

    def __init__(self, settings: AlgorithmSettings, options: NormalizationOptions) -> None:
        self.settings, self.options = settings, options

    def init(self, num_envs: int) -> StageState:
        statistics = RewardStatistics.create() if self.settings.normalize_rewards else None
        totals = EpisodeTotals(zeros(num_envs, 3), zeros(num_envs), zeros(num_envs))
        return StageState(statistics, totals)

    def update(
        self, state: StageState, batch: RewardBatch
    ) -> tuple[StageState, RewardBatch, MetricDict]:
        statistics, totals = state
        if statistics and is_enabled(self.options.clip_fraction):
            statistics, batch = self._clip_outlier_penalty(statistics, batch)
        rollout = batch.global_rollout
        if statistics:
            statistics = self._update_centering(statistics, batch)
        signals = (statistics or RewardStatistics.create()).stack_signals(rollout.reward)
        totals, episodes = _accumulate_totals(
            totals, rollout, signals, batch.raw_reward, batch.gamma
        )
        if statistics:
            statistics = _update_scale(statistics, rollout, signals, episodes.discounted)
        batch = batch._replace(statistics=statistics, episodes=episodes)
        return StageState(statistics, totals), batch, {}

    def _update_centering(
        self, statistics: RewardStatistics, batch: RewardBatch
    ) -> RewardStatistics:
        """Center rewards for as long as an offset cannot change the optimal policy."""
        rollout, rate = batch.global_rollout, self.options.centering_rate
        if rate is None:
            return statistics._replace(has_terminated=zeros() + 1)
        is_ending = batch.ends_centering
        if is_ending is None:
            is_ending = compute_masked_mean(rollout.terminated, rollout.valid) > 0
        # With gamma = 1, an offset would make values unbounded.
        return statistics.update_offset(rollout, is_ending | (self.settings.gamma >= 1), rate)

    def _clip_outlier_penalty(
        self, statistics: RewardStatistics, batch: RewardBatch
    ) -> tuple[RewardStatistics, RewardBatch]:
        is_first_rollout = statistics.returns.count == 0
        penalty = statistics.penalty.update(batch.global_rollout.reward, is_first_rollout)
        is_clipping = 1 - batch.progress_remaining < self.options.clip_fraction

        def clip_penalty(rollout: Rollout) -> Rollout:
            reward = jnp.where(is_clipping, penalty.clip(rollout.reward), rollout.reward)
            return rollout._replace(reward=reward)

        return statistics._replace(penalty=penalty), batch.map_rollouts(clip_penalty)


def _update_scale(
    statistics: RewardStatistics, rollout: Rollout, signals: Array, discounted: Array
) -> RewardStatistics:
    """`signals` and their running `discounted` sums are [T, N, 3]."""
    valid = None if rollout.valid is None else rollout.valid.ravel()
    returns = statistics.returns.merge(discounted.reshape(-1, 3), valid)
    if rollout.hindsight:
        signals = jnp.concatenate([signals, statistics.stack_signals(rollout.hindsight.reward)])
    max_abs = jnp.maximum(abs(signals).max((0, 1)), statistics.max_abs)
    return statistics._replace(returns=returns, max_abs=max_abs)


def _accumulate_totals(
    episode: EpisodeTotals,
    rollout: Rollout,
    signals: Array,
    raw_reward: Array,
    gamma: Array | float,
) -> tuple[EpisodeTotals, EpisodeTotals]:
    """Return the totals after the rollout, and the [T, N] totals after each step."""

    # Packed into one array, so that each scan step is one kernel.
    def pack_totals(discounted: Array, total: Array, length: Array) -> Array:
        return jnp.concatenate([discounted, total[..., None], length[..., None]], -1)

    def accumulate_step(sums: Array, step: tuple[Array, Array]) -> tuple[Array, Array]:
        sums = discounts * sums + step[0]
        return jnp.where(step[1], 0.0, sums), sums

    discounts = pack_totals(jnp.full((1, 3), gamma), jnp.ones(1), jnp.ones(1))
    episode_done = rollout.episode_done
    increments = pack_totals(signals, raw_reward, jnp.ones_like(raw_reward))
    resets = pack_totals(
        jnp.broadcast_to(rollout.done[..., None], signals.shape), episode_done, episode_done
    )
    final, history = (
        EpisodeTotals(x[..., :3], x[..., 3], x[..., 4])
        for x in lax.scan(accumulate_step, pack_totals(*episode), (increments, resets))
    )
    return final, history
