"""Reward normalization, which makes training independent of the env's reward scale and offset.

Rewards are divided by the standard deviation of the discounted return. An offset changes the
optimal policy only if episodes can terminate before a time limit, so until one does, rewards are
shifted. Varying rewards are centered on their running mean (Naik et al., 2024). A constant reward,
which is uninformative, becomes a small cost, so that unvisited states have the highest estimated
value.
"""

from functools import partial
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array, lax

from steadyrl.numerics.statistics import RunningMoments, compute_masked_mean, zeros
from steadyrl.rollout import Rollout

# A nearly constant return is scaled by its mean instead, which keeps values within about 10.
MIN_RELATIVE_RETURN_STD = 0.1
# The first rewards of a sparse task barely change the std, and would be scaled to hundreds.
MAX_SCALED_REWARD = 10.0
OUTLIER_RATIO = 100.0  # a penalty is an outlier above this multiple of every other reward
CLIPPED_PENALTY_RATIO = 3.0  # a clipped penalty's mean per step, over the largest other reward


class RewardTransform(NamedTuple):
    """The affine map from env rewards to normalized rewards."""

    offset: Array
    gain: Array
    cost: Array

    @classmethod
    def create_identity(cls) -> RewardTransform:
        return cls(zeros(), zeros() + 1, zeros())

    def apply(self, reward: Array) -> Array:
        return (reward - self.offset) * self.gain - self.cost

    def get_value_transform(self, gamma: Array | float) -> tuple[Array, Array]:
        """Return `(scale, shift)` such that `value * scale + shift` is in the env's units."""
        return 1 / self.gain, (self.cost / self.gain + self.offset) / jnp.maximum(1 - gamma, 1e-9)


class RewardOffset(NamedTuple):
    """The offset `max_reward + residual`. The first two fields come from the first rollout."""

    max_reward: Array
    max_fraction: Array  # the fraction of rewards that equal `max_reward`
    residual: Array  # stored separately, so that it is not lost to rounding in a large `max_reward`

    @classmethod
    def from_rollout(cls, rollout: Rollout) -> Self:
        max_reward = rollout.reward.max(where=rollout.valid, initial=-1e30)
        max_fraction = compute_masked_mean(rollout.reward == max_reward, rollout.valid)
        return cls(max_reward, max_fraction, zeros()).update_residual(rollout, 1.0)

    def update_residual(self, rollout: Rollout, rate: float) -> Self:
        """Move `residual` toward its value for `rollout`, by the fraction `rate`."""
        mean_deficit = compute_masked_mean(rollout.reward - self.max_reward, rollout.valid)
        error = (1 - self.max_fraction) * mean_deficit - self.residual
        return self._replace(residual=self.residual + rate * error)


class OutlierPenalty(NamedTuple):
    """The largest penalty of the first, random rollout, which may far exceed every other reward.

    Exploration keeps incurring it, and its variance would dominate the gradient. It is therefore
    clipped, but still outweighs all that a random policy could earn. A rare penalty is not clipped.
    """

    magnitude: Array
    frequency: Array  # the fraction of that rollout's steps with about this penalty
    max_other: Array  # the largest magnitude of any other reward so far

    @property
    def is_outlier(self) -> Array:
        return (self.max_other > 0) & (self.magnitude > OUTLIER_RATIO * self.max_other)

    def is_penalty(self, reward: Array) -> Array:
        return abs(reward + self.magnitude) < 0.1 * self.magnitude

    def update(self, reward: Array, is_first_rollout: Array) -> OutlierPenalty:
        updated = self._replace(
            magnitude=jnp.where(is_first_rollout, -reward.min(), self.magnitude)
        )
        is_penalty = updated.is_penalty(reward)
        frequency = jnp.where(is_first_rollout, is_penalty.mean(dtype=float), self.frequency)
        max_other = abs(reward).max(where=~is_penalty, initial=0.0)
        return OutlierPenalty(updated.magnitude, frequency, jnp.maximum(self.max_other, max_other))

    def clip(self, reward: Array) -> Array:
        clipped = jnp.minimum(
            CLIPPED_PENALTY_RATIO * self.max_other / self.frequency, self.magnitude
        )
        return jnp.where(
            self.is_outlier & self.is_penalty(reward), reward * (clipped / self.magnitude), reward
        )


class RewardStatistics(NamedTuple):
    returns: RunningMoments  # [3]: discounted sums of each of `stack_signals`
    max_abs: Array  # [3]: the largest magnitude of each signal
    penalty: OutlierPenalty
    offset: RewardOffset
    has_terminated: Array  # [], 1 once centering has ended, as an early termination does

    @classmethod
    def create(cls) -> Self:
        return cls(
            RunningMoments.create(3),
            zeros(3),
            OutlierPenalty(*zeros(3)),
            RewardOffset(zeros(), zeros(), zeros()),
            zeros(),
        )

    def update_offset(self, rollout: Rollout, ends_centering: Array, rate: float) -> Self:
        """Set `offset` from the first rollout, then update it at `rate` until centering ends."""

        def compute_update() -> RewardStatistics:
            offset = jax.tree.map(
                partial(jnp.where, self.returns.count == 0),
                RewardOffset.from_rollout(rollout),
                self.offset.update_residual(rollout, rate),
            )
            return self._replace(offset=offset, has_terminated=ends_centering.astype(jnp.float32))

        updated: Self = lax.cond(self.has_terminated > 0, lambda: self, compute_update)
        return updated

    def stack_signals(self, reward: Array) -> Array:
        """Stack the reward, the reward minus the offset, and 1, [..., 3]."""
        centered = reward - self.offset.max_reward - self.offset.residual
        return jnp.stack([reward, centered, jnp.ones_like(reward)], -1)

    @property
    def transform(self) -> RewardTransform:
        inverse_std, offset = self.returns.compute_inverse_std(MIN_RELATIVE_RETURN_STD), self.offset
        raw_gain, gain, cost = jnp.minimum(inverse_std, MAX_SCALED_REWARD / self.max_abs)
        centered = RewardTransform(
            offset.max_reward, gain, offset.max_fraction * cost + offset.residual * gain
        )
        uncentered = RewardTransform(
            zeros(), jnp.where(self.returns.count > 0, raw_gain, 1.0), zeros()
        )
        is_uncentered = (self.has_terminated > 0) | (self.returns.count == 0)
        return RewardTransform(
            *(jnp.where(is_uncentered, x, y) for x, y in zip(uncentered, centered, strict=True))
        )
