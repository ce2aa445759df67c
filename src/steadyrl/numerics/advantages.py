"""Returns and advantages over [T, N] arrays: T steps of N envs."""

from collections.abc import Callable

import jax.numpy as jnp
from jax import Array, lax


def compute_gae(
    reward: Array,
    value: Array,
    next_value: Array,
    terminated: Array,
    done: Array,
    gamma: Array | float,
    gae_lambda: float,
    valid: Array | None = None,
) -> Array:
    """Compute GAE (Schulman et al., 2016). Every array and the result have shape [T, N].

        delta[t] = reward[t] + gamma * next_value[t] - value[t]
        A[t] = delta[t] + gamma * lambda * A[t + 1]

    Only `terminated` zeroes `next_value`, so a truncated step bootstraps. `done` ends the sum.
    """
    assert reward.shape == value.shape == next_value.shape == terminated.shape == done.shape
    delta = reward + gamma * jnp.where(terminated, 0.0, next_value) - value
    if valid is not None:  # the step before an invalid one then bootstraps, as if truncated
        delta = jnp.where(valid, delta, 0.0)

    def accumulate_advantage(
        next_advantage: Array, step: tuple[Array, Array]
    ) -> tuple[Array, Array]:
        step_delta, step_done = step
        advantage = step_delta + gamma * gae_lambda * jnp.where(step_done, 0.0, next_advantage)
        return advantage, advantage

    return lax.scan(accumulate_advantage, jnp.zeros_like(delta[0]), (delta, done), reverse=True)[1]


def compute_next_values(
    value: Array,
    terminated: Array,
    truncated: Array,
    compute_bootstrap_value: Callable[[Array], Array],
) -> Array:
    """Return each step's next value, [T, N, ...], without a second forward pass over the rollout.

    The next value is `value[t + 1]`, except for a truncated step and the last step.

    Args:
        compute_bootstrap_value: Maps one time index per env, [N], to the values of those steps'
            next observations, [N]. It is called until no such step is left.
    """
    time_index = jnp.arange(len(value))[:, None]

    def fill_last_pending(carry: tuple[Array, Array]) -> tuple[Array, Array]:
        result, pending = carry
        step = jnp.where(pending, time_index, 0).max(0)
        selected = pending & (time_index == step)
        is_replaced = jnp.expand_dims(selected, range(2, value.ndim))
        result = jnp.where(is_replaced, compute_bootstrap_value(step)[None], result)
        return result, pending & ~selected

    pending = (truncated | (time_index == len(value) - 1)) & ~terminated
    return lax.while_loop(
        lambda carry: carry[1].any(), fill_last_pending, (jnp.roll(value, -1, 0), pending)
    )[0]


def compute_n_step_return(reward: Array, stop: Array, gamma: Array | float) -> tuple[Array, Array]:
    """Return the discounted sums of [B, n] rewards through the first `stop`, and their lengths."""
    stopped_before = jnp.cumsum(stop, 1) - stop > 0
    discounts = gamma ** jnp.arange(reward.shape[1])[None]
    return jnp.where(stopped_before, 0.0, discounts * reward).sum(1), (~stopped_before).sum(1)
