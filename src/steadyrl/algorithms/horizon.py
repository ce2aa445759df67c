"""The reward stage that fits the value function's horizon to the episodes' lengths.

It schedules the discount factor, and detects a time limit that the env reports as `terminated`.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from steadyrl.algorithms.reward_stage import (
    Collectives,
    RewardBatch,
    RewardStage,
    StageState,
    TimeLimitCut,
)
from steadyrl.numerics.statistics import zeros
from steadyrl.rollout import MetricDict, Rollout
from steadyrl.settings import ActorCriticSettings
from steadyrl.settings.algorithms import is_enabled

INITIAL_HORIZON_FRACTION = 1 / 3  # of the longest episode
MIN_HORIZON = 8.0  # in steps; a shorter one would ignore most of a short episode
MIN_TIME_LIMIT_COUNT = 4  # fewer episodes can share the maximum length by chance


class HorizonState(NamedTuple):
    """Each field is a float32 scalar."""

    max_length: Array  # of any episode, including those in progress
    min_terminated_length: Array
    # The numbers of episodes that ended at `max_length`.
    terminated_count: Array
    truncated_count: Array
    gamma: Array  # of the latest update

    @property
    def time_limit(self) -> Array:
        """The length at which every episode that reaches it terminates, or inf if there is none."""
        is_limit = (self.terminated_count >= MIN_TIME_LIMIT_COUNT) & (self.truncated_count == 0)
        return jnp.where(is_limit, self.max_length, jnp.inf)

    @property
    def can_terminate_early(self) -> Array:
        """Whether an episode has terminated sooner than another, so the policy sets the length."""
        return self.min_terminated_length < self.max_length

    def add_episodes(self, rollout: Rollout, length: Array) -> HorizonState:
        """Count the episodes of `rollout`. `length` is each one's length after a step, [T, N]."""
        is_valid = True if rollout.valid is None else rollout.valid
        terminated = rollout.terminated & is_valid
        truncated = rollout.truncated & ~rollout.terminated
        max_length = length.max(initial=self.max_length)
        is_same_maximum, is_longest = max_length == self.max_length, length == max_length
        return HorizonState(
            max_length,
            length.min(where=terminated, initial=self.min_terminated_length),
            self.terminated_count * is_same_maximum + (terminated & is_longest).sum(),
            self.truncated_count * is_same_maximum + (truncated & is_longest).sum(),
            self.gamma,
        )


class Horizon(RewardStage):
    """Sets the batch's `gamma` and, for a time-aware critic, its `time_limit_cut`."""

    name, metric_names, uses_global_state = "horizon", ("gamma",), True

    def __init__(self, settings: ActorCriticSettings, collectives: Collectives) -> None:
        self.settings, self.collectives = settings, collectives

    def init(self, num_envs: int) -> StageState:
        gamma = zeros() + self.settings.gamma
        horizon = HorizonState(zeros(), zeros() + jnp.inf, zeros(), zeros(), gamma)
        return StageState(horizon, zeros(num_envs))

    def update(
        self, state: StageState, batch: RewardBatch
    ) -> tuple[StageState, RewardBatch, MetricDict]:
        settings, rollout = self.settings, batch.global_rollout
        length = count_episode_steps(rollout.done, state.per_env)
        horizon: HorizonState = state.replicated.add_episodes(rollout, length)
        gamma = zeros() + settings.gamma
        ends_centering = horizon.can_terminate_early
        if not settings.time_aware:
            ends_centering = horizon.min_terminated_length < jnp.inf
        if is_enabled(settings.horizon_warm_up):
            progress = (1 - batch.progress_remaining) / settings.horizon_warm_up
            is_early = length < horizon.max_length
            ends_centering &= (progress >= 1) | ~has_only_failures(rollout, is_early)
            # A horizon that followed the policy's own episode length would reward ending sooner.
            progress = jnp.where(horizon.can_terminate_early, 1.0, progress)
            gamma = schedule_gamma(gamma, horizon.max_length, progress)
            # Extending a run lowers its progress, but must not shorten its horizon again.
            gamma = jnp.maximum(gamma, horizon.gamma * (state.replicated.max_length > 0))
        batch = batch._replace(gamma=gamma, ends_centering=ends_centering)
        if settings.time_aware:
            local_length = self.collectives.get_local_shard(length, 1)
            cuts = (
                compute_cut_fraction(elapsed, horizon.time_limit, gamma)
                for elapsed in (local_length - 1, local_length)
            )
            batch = batch._replace(time_limit_cut=TimeLimitCut(*cuts))
        elapsed = jnp.where(rollout.done[-1], 0.0, length[-1])
        return StageState(horizon._replace(gamma=gamma), elapsed), batch, {"gamma": gamma}


def count_episode_steps(done: Array, initial_length: Array) -> Array:
    """Return each episode's length after each step, [T, N], given its [N] length before them."""
    step = jnp.arange(1.0, len(done) + 1, dtype=jnp.float32)[:, None]
    starts = jnp.concatenate([-initial_length[None], jnp.where(done, step, -jnp.inf)[:-1]])
    return step - lax.cummax(starts)


def has_only_failures(rollout: Rollout, is_early: Array) -> Array:
    """Return whether all rewards are costs, and each early termination costs more than any step.

    A policy that has yet to lower those costs does best by failing at once, and then sees no state
    in which it could learn to. Centered rewards make survival free, so they stay on in the warm-up.

    Args:
        is_early: Whether an episode is shorter than the longest one after each step, [T, N].
    """
    reward, is_valid = rollout.reward, True if rollout.valid is None else rollout.valid
    min_continuing = reward.min(where=~rollout.terminated, initial=0.0)
    max_terminal = reward.max(where=rollout.terminated & is_early & is_valid, initial=-jnp.inf)
    return jnp.logical_and(reward.max() <= 0, max_terminal < min_continuing)


def schedule_gamma(final_gamma: Array, episode_length: Array, progress: Array) -> Array:
    """Hold a short horizon, 1 / (1 - gamma), until `progress` is 0.5, then grow it until 1.

    A short horizon has low variance and a critic that converges fast, so early learning is faster.
    It is also biased against late rewards, so the policy is then trained at `final_gamma`.
    """
    initial_rate = 1 / jnp.maximum(INITIAL_HORIZON_FRACTION * episode_length, MIN_HORIZON)
    final_rate = jnp.maximum(1 - final_gamma, 1e-6)
    rate = initial_rate * (final_rate / initial_rate) ** (2 * progress - 1).clip(0, 1)
    return jnp.where(progress < 1, jnp.minimum(1 - rate, final_gamma), final_gamma)


def compute_cut_fraction(elapsed: Array, time_limit: Array, gamma: Array) -> Array:
    """Return the fraction of an episode's initial discounted horizon that is gone after `elapsed`.

    It rises from 0 at the first step to 1 at `time_limit`, and is 0 if that is infinite. The value
    of a constant reward is linear in it.
    """
    log_gamma = jnp.log(gamma).clip(-20, -1e-9)
    remaining = jnp.expm1((time_limit - elapsed) * log_gamma)
    return jnp.where(time_limit < jnp.inf, 1 - remaining / jnp.expm1(time_limit * log_gamma), 0.0)
