"""Lagrange multipliers from a PI controller on the cost (Stooke et al., 2020).

Gradient ascent on a multiplier is only the integral term. It winds up while an untrained policy is
far above the limit, and then oscillates. Here the error is relative and bounded, the integral is
bounded, and the proportional term damps the rest.

K is the number of costs.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from steadyrl.costs import MAX_MULTIPLIER
from steadyrl.numerics.statistics import TINY, zeros
from steadyrl.rollout import AnyArray, Rollout

PROPORTIONAL_GAIN = 2.0
INTEGRAL_GAIN = 1e-4  # per env step
MAX_ERROR = 2.0  # as a multiple of the limit
EPISODE_WINDOW = 20  # episodes in the running moments of their cost and length
MAX_COST_RATE_STEP = 0.1  # per update
# The target is below the limit by this many standard deviations of an episode's cost, which is two
# standard errors of the final evaluation, and by at least MIN_MARGIN of the limit, since a greedy
# policy's cost jumps whenever one of its actions changes.
MARGIN_STDS, MIN_MARGIN = 0.2, 0.06


class CostSums(NamedTuple):
    """Sums over the measured steps of a rollout, divided by the number of all its steps."""

    step_count: Array
    cost: Array  # [K]
    running_length: Array  # of the episodes so far, after each step
    # Of the episodes that ended:
    episode_count: Array
    length: Array
    total: Array  # [K]
    squared_total: Array  # [K]

    @classmethod
    def from_rollout(
        cls, rollout: Rollout, cost: Array, totals: Array, length: Array, is_measured: Array
    ) -> CostSums:
        """`cost` and its running `totals` are [T, N, K], `length` [T, N] and `is_measured` [N]."""
        is_valid = jnp.ones_like(length, bool) if rollout.valid is None else rollout.valid
        is_step, is_end = is_valid & is_measured, rollout.episode_completed & is_measured

        def compute_mean(flags: Array, values: Array | float) -> Array:
            flags = flags[..., None] if jnp.ndim(values) == 3 else flags
            return jnp.where(flags, values, 0.0).mean((0, 1))

        return cls(
            *(compute_mean(is_step, x) for x in (1.0, cost, length)),
            *(compute_mean(is_end, x) for x in (1.0, length, totals, totals**2)),
        )


class EpisodeMoments(NamedTuple):
    length: Array
    cost: Array  # [K]
    squared_cost: Array  # [K]


class MultiplierState(NamedTuple):
    episode_count: Array
    episodes: EpisodeMoments
    cost_rate: Array  # [K], the running mean cost per step
    integral: Array  # [K]

    @classmethod
    def create(cls, count: int) -> MultiplierState:
        return cls(zeros(), EpisodeMoments(zeros(), *zeros(2, count)), *zeros(2, count))

    def update(
        self, sums: CostSums, limits: AnyArray, batch_size: int
    ) -> tuple[MultiplierState, Array]:
        """Return the new state and the [K] multipliers."""
        new_count = sums.episode_count * batch_size
        episode_count = jnp.minimum(self.episode_count + new_count, EPISODE_WINDOW)
        episode_weight = jnp.minimum(new_count / jnp.maximum(episode_count, 1), 1.0)
        episodes: EpisodeMoments = jax.tree.map(
            lambda old, new: old + episode_weight * (new / (sums.episode_count + TINY) - old),
            self.episodes,
            EpisodeMoments(sums.length, sums.total, sums.squared_total),
        )
        step_count = sums.step_count + TINY
        length = jnp.where(episode_count > 0, episodes.length, sums.running_length / step_count)
        variance = jnp.maximum(episodes.squared_cost - episodes.cost**2, 0.0)
        # Finished episodes lag behind the policy, so the cost is estimated from its rate per step.
        # The rate is averaged over enough episodes for a standard error of half the cost.
        scale = jnp.maximum(abs(limits), abs(episodes.cost))
        window_steps = length * jnp.maximum(4 * variance / (scale**2 + TINY), 4.0)
        rate_step = jnp.fmin(step_count * batch_size / window_steps, MAX_COST_RATE_STEP)
        cost_rate = self.cost_rate + rate_step * (sums.cost / step_count - self.cost_rate)
        margin = (MARGIN_STDS * jnp.sqrt(variance)).clip(MIN_MARGIN * abs(limits), abs(limits) / 2)
        unit = jnp.where(limits == 0, abs(cost_rate * length), abs(limits)) + TINY
        error = ((cost_rate * length - limits + margin) / unit).clip(-MAX_ERROR, MAX_ERROR)
        # sinh is linear near 0 and exponential beyond, so one gain suits any multiplier.
        max_control = jnp.arcsinh(MAX_MULTIPLIER)
        integral = (self.integral + INTEGRAL_GAIN * batch_size * error).clip(0, max_control)
        multiplier = jnp.sinh((integral + PROPORTIONAL_GAIN * error).clip(0, max_control))
        return MultiplierState(episode_count, episodes, cost_rate, integral), multiplier
