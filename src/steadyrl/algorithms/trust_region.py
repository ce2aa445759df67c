"""Step size control: learning rate annealing, a KL trust region, and an adaptive multiplier."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from steadyrl.algorithms.base import UpdateContext
from steadyrl.numerics.statistics import TINY, compute_masked_mean, zeros
from steadyrl.settings import ActorCriticSettings
from steadyrl.settings.algorithms import is_enabled

MIN_KL = 1e-7  # float32 cannot measure a smaller KL
MAX_LR_MULTIPLIER = 30.0
MAX_LINE_SEARCH_ATTEMPTS = 8
BACKTRACKING_MARGIN = 0.95  # undershoot the limit, so that the first backtracking step is accepted
# Without `max_kl`, KL is only a diagnostic and not worth a forward pass in every update.
KL_LOG_INTERVAL = 8


class BatchStatistics(NamedTuple):
    """Batch means, which devices average in the same collective as their gradients."""

    reward: Array
    varied_fraction: Array  # fraction of rewards that differ from the maximum
    td_error: Array  # value target minus predicted value
    td_error_mean_square: Array

    @classmethod
    def from_batch(cls, reward: Array, td_error: Array, valid: Array | None) -> BatchStatistics:
        max_reward = reward.max(where=valid, initial=-jnp.inf)
        return cls(
            *(
                compute_masked_mean(x, valid)
                for x in (reward, reward != max_reward, td_error, td_error**2)
            )
        )


class LineSearchResult(NamedTuple):
    size: Array
    kl: Array
    first_kl: Array  # KL divergence at the initial step size
    attempt_count: Array


class TrustRegionState(NamedTuple):
    lr_multiplier: Array  # adaptive factor on the actor's learning rate

    @staticmethod
    def compute_lr_scale(
        settings: ActorCriticSettings, context: UpdateContext, statistics: BatchStatistics
    ) -> Array:
        """Return the learning rate scale of both networks: annealing, times a convergence factor.

        If all rewards are equal and positive and the critic predicts them, the task is solved. The
        advantages are then only noise, which the optimizer would rescale to full-size steps, so the
        scale falls with the squared TD error. A constant negative reward does not count: the policy
        has yet to find how to avoid it.
        """
        if not is_enabled(settings.quiet_error):
            return context.decay
        td_error_threshold = (
            settings.quiet_error * statistics.reward / jnp.maximum(1 - context.gamma, 1e-3)
        )
        is_solved = (statistics.varied_fraction == 0) & (statistics.reward > 0)
        convergence_scale = jnp.minimum(
            statistics.td_error_mean_square / (td_error_threshold**2 + TINY), 1.0
        )
        return context.decay * jnp.where(is_solved, convergence_scale, 1.0)

    def choose_step_size(
        self,
        settings: ActorCriticSettings,
        context: UpdateContext,
        lr_scale: Array,
        compute_step_kl: Callable[[Array], Array],
    ) -> tuple[TrustRegionState, LineSearchResult]:
        """Return the updated state and the actor's step size within the trust region.

        `compute_step_kl` maps a step size to the KL divergence that the step would cause.
        """
        size = settings.learning_rate * lr_scale * self.lr_multiplier
        if not is_enabled(settings.max_kl):
            should_measure = context.update_count % KL_LOG_INTERVAL == 1
            kl = lax.cond(should_measure, compute_step_kl, lambda _: jnp.nan * size, size)
            return self, LineSearchResult(size, kl, kl, zeros())
        limit = settings.max_kl * lr_scale**2  # KL is quadratic in a small step
        limit *= compute_warm_up_progress(settings, context)  # early advantages are inaccurate
        if context.reference:
            limit *= context.reference.kl_scale
        limit = jnp.maximum(limit, MIN_KL)
        result = run_line_search(compute_step_kl, size, limit)
        # Grow the multiplier while the KL is below its target, `kl_aim * limit`, which compensates
        # for a learning rate that is too low.
        kl_ratio = jnp.fmax(settings.kl_aim * limit / result.first_kl, 0.1).clip(max=10)
        lr_multiplier = (self.lr_multiplier * kl_ratio**0.1).clip(1, MAX_LR_MULTIPLIER)
        return TrustRegionState(lr_multiplier), result


def compute_warm_up_progress(settings: ActorCriticSettings, context: UpdateContext) -> Array:
    """Return the fraction of the `warm_up` steps that this update completes, at most 1."""
    if not is_enabled(settings.warm_up):
        return zeros() + 1
    return jnp.minimum((context.update_count + 1.0) * settings.batch_size / settings.warm_up, 1.0)


def run_line_search(
    compute_step_kl: Callable[[Array], Array], size: Array, limit: Array
) -> LineSearchResult:
    """Backtrack from `size` until `compute_step_kl(size) <= limit`. On failure the size is 0."""

    def exceeds_limit(result: LineSearchResult) -> Array:
        return ~(result.kl <= limit)  # true for NaN too

    def try_next_size(result: LineSearchResult) -> LineSearchResult:
        is_first = result.attempt_count == 0
        shrink_factor = jnp.fmax(BACKTRACKING_MARGIN * jnp.sqrt(limit / result.kl), 0.01)
        size = result.size * jnp.where(is_first, 1, shrink_factor)
        kl = jnp.maximum(compute_step_kl(size), 0.0)
        return LineSearchResult(
            size, kl, jnp.where(is_first, kl, result.first_kl), result.attempt_count + 1
        )

    initial = LineSearchResult(size, zeros() + jnp.inf, zeros() + jnp.inf, zeros())
    result = lax.while_loop(
        lambda result: exceeds_limit(result) & (result.attempt_count < MAX_LINE_SEARCH_ATTEMPTS),
        try_next_size,
        initial,
    )
    failed = exceeds_limit(result)
    return result._replace(
        size=jnp.where(failed, 0.0, result.size), kl=jnp.where(failed, 0.0, result.kl)
    )
