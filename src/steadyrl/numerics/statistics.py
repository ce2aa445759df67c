"""Running means and variances. No absolute epsilon, so results do not depend on units."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

# Averages a pytree over the devices of a run. On one device it is the identity.
type AllReduceMean = Callable[[Any], Any]
TINY = 1e-30


def zeros(*shape: int) -> Array:
    """Create float32 zeros, even if the user has enabled JAX's 64-bit mode."""
    return jnp.zeros(shape, jnp.float32)


class RunningMoments(NamedTuple):
    count: Array  # type: ignore[assignment]  # [], float32 because an int32 would overflow
    mean: Array  # [F]
    variance: Array  # [F]

    @classmethod
    def create(cls, *shape: int) -> RunningMoments:
        return cls(zeros(), zeros(*shape), zeros(*shape))

    def summarize(self, batch: Array, valid: Array | None = None) -> RunningMoments:
        """Return the moments of the `valid` rows of a [B, F] batch. A full batch has count 1."""
        count = jnp.ones((), jnp.float32) if valid is None else valid.mean(dtype=jnp.float32)
        weight = 1.0 if valid is None else valid[:, None] / jnp.maximum(count, TINY)
        # Shift by a nearby value, so that rounding cannot give a constant a nonzero variance.
        reference = jnp.where(self.count > 0, self.mean, batch[0])
        mean = reference + (weight * (batch - reference[None])).mean(0)
        return RunningMoments(count, mean, (weight * (batch - mean[None]) ** 2).mean(0))

    def combine(self, other: RunningMoments) -> RunningMoments:
        """Combine two sets of moments with the parallel algorithm of Chan et al. (1979)."""
        count, delta = self.count + other.count, other.mean - self.mean
        fraction = other.count / jnp.maximum(count, TINY)
        variance_delta = other.variance - self.variance + (1 - fraction) * delta**2
        return RunningMoments(
            count, self.mean + fraction * delta, self.variance + fraction * variance_delta
        )

    def merge(self, batch: Array, valid: Array | None = None) -> RunningMoments:
        return self.combine(self.summarize(batch, valid))

    def reduce_stacked(self) -> RunningMoments:
        """Reduce the stacked `summarize` results of D devices to the moments of one batch."""
        if len(self.count) == 1:
            return RunningMoments(*(x[0] for x in self))
        fraction = (self.count / jnp.maximum(self.count.sum(), TINY))[:, None]
        mean = self.mean[0] + (fraction * (self.mean - self.mean[:1])).sum(0)
        variance = (fraction * (self.variance + (self.mean - mean[None]) ** 2)).sum(0)
        return RunningMoments(self.count.mean(), mean, variance)

    def compute_inverse_std(self, relative_floor: float) -> Array:
        """Return 1 / std, where std is at least `relative_floor` times the mean; 0 without data."""
        variance = self.variance + (relative_floor * self.mean) ** 2 + TINY
        return jnp.where(self.count > 0, lax.rsqrt(variance), 0.0)


def compute_masked_mean(values: Array, valid: Array | None) -> Array:
    """Return the mean of the `valid` entries, or of all entries if `valid` is None."""
    values = values.astype(jnp.float32)
    if valid is None:
        return values.mean()
    assert values.shape == valid.shape
    return jnp.where(valid, values, 0.0).sum() / jnp.maximum(valid.sum(), 1)


def compute_masked_variance(values: Array, valid: Array | None) -> Array:
    return compute_masked_mean((values - compute_masked_mean(values, valid)) ** 2, valid)
