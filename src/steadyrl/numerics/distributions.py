"""The action distribution: C independent Gaussians and G independent categoricals."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from steadyrl.rollout import AnyArray

# Finite, so that an illegal category's 0 * log(0) is 0 and not NaN, in gradients too.
ILLEGAL_LOGIT = -1e30
_HALF_LOG_TAU = 0.5 * math.log(math.tau)


class Distribution(NamedTuple):
    """The joint distribution. K is the largest category count. Either C or G may be 0."""

    mean: Array  # [..., C]
    log_std: Array  # [..., C]
    logits: Array  # [..., G, K], ILLEGAL where masked or padded

    def sample(self, noise: Array | None) -> Array:
        """Return actions of shape [..., C + G].

        Args:
            noise: [..., C + G * K] from `to_action_noise`, or None for the mode.
        """
        mean, logits = self.mean, self.logits
        if noise is not None:
            continuous_count = mean.shape[-1]
            mean = mean + jnp.exp(self.log_std) * noise[..., :continuous_count]
            logits = logits + noise[..., continuous_count:].reshape(logits.shape)
        return jnp.concatenate([mean, logits.argmax(-1).astype(jnp.float32)], -1)

    def gather_selected(self, table: Array, action: Array) -> Array:
        """Sum over G the entries of a [..., G, K] `table` that `action` selects, [...]."""
        selected = action[..., self.mean.shape[-1] :, None] == _get_category_indices(table)
        return jnp.where(selected, table, 0.0).sum((-2, -1))

    def log_prob(self, action: Array) -> Array:
        z = (action[..., : self.mean.shape[-1]] - self.mean) * jnp.exp(-self.log_std)
        gaussian = (-0.5 * z**2 - self.log_std - _HALF_LOG_TAU).sum(-1)
        return gaussian + self.gather_selected(jax.nn.log_softmax(self.logits), action)

    def entropy(self) -> Array:
        log_p = jax.nn.log_softmax(self.logits)
        gaussian = (self.log_std + 0.5 + _HALF_LOG_TAU).sum(-1)
        return gaussian - (jnp.exp(log_p) * log_p).sum((-2, -1))

    def compute_min_probability_penalty(self, floor: Array) -> Array:
        """Penalize legal categories whose probability is below `floor` times uniform.

        Returns the mean squared log-probability deficit, in squared nats, summed over G, [...].
        """
        legal = self.logits > ILLEGAL_LOGIT
        count = jnp.maximum(legal.sum(-1, keepdims=True), 1)
        deficit = jnp.log(floor / count) - jax.nn.log_softmax(self.logits)
        return (jnp.where(legal & (deficit > 0), deficit, 0.0) ** 2 / count).sum((-2, -1))

    def scale_logits(self, factor: float) -> Distribution:
        return self._replace(logits=factor * self.logits)

    def kl(self, other: Distribution) -> Array:
        """Return the exact KL(self || other), [...]."""
        log_ratio = self.log_std - other.log_std
        shift = (self.mean - other.mean) * jnp.exp(-other.log_std)
        gaussian = (0.5 * (jnp.expm1(2 * log_ratio) + shift**2) - log_ratio).sum(-1)
        log_p, log_q = jax.nn.log_softmax(self.logits), jax.nn.log_softmax(other.logits)
        return gaussian + (jnp.exp(log_p) * (log_p - log_q)).sum((-2, -1))


class SquashedGaussian(Distribution):
    """Tanh-squashed Gaussians, whose samples lie between -1 and 1."""

    def sample(self, noise: Array | None) -> Array:
        return jnp.tanh(super().sample(noise))

    def sample_with_log_prob(self, noise: Array) -> tuple[Array, Array]:
        """Return a reparameterized [..., C] sample and its [...] log-density."""
        pre_tanh = super().sample(noise)
        # A numerically stable log(1 - tanh^2).
        log_jacobian = 2 * (math.log(2) - pre_tanh - jax.nn.softplus(-2 * pre_tanh))
        return jnp.tanh(pre_tanh), (
            -0.5 * noise**2 - self.log_std - _HALF_LOG_TAU - log_jacobian
        ).sum(-1)


def _get_category_indices(table: Array) -> Array:
    return jnp.arange(table.shape[-1], dtype=jnp.float32)


def split_by_category(flat: AnyArray, category_counts: tuple[int, ...]) -> list[Array]:
    """Split [..., sum(category_counts)] into one array per categorical."""
    return jnp.split(flat, np.cumsum(category_counts)[:-1], -1)


def group_logits(flat: Array, category_counts: tuple[int, ...], mask: Array | None) -> Array:
    """Mask and pad flat logits of shape [..., sum(category_counts)] to [..., G, K]."""
    if mask is not None:
        flat = jnp.where(mask, flat, ILLEGAL_LOGIT)
    max_count = max(category_counts, default=1)
    if len(set(category_counts)) > 1:
        unpadded = [(0, 0)] * (flat.ndim - 1)
        groups = zip(split_by_category(flat, category_counts), category_counts, strict=True)
        padded = [
            jnp.pad(group, [*unpadded, (0, max_count - count)], constant_values=ILLEGAL_LOGIT)
            for group, count in groups
        ]
        flat = jnp.concatenate(padded, -1)
    return flat.reshape(*flat.shape[:-1], len(category_counts), max_count)


def get_noise_width(continuous_count: int, category_counts: tuple[int, ...]) -> int:
    return continuous_count + len(category_counts) * max(category_counts, default=0)


def correlate_noise(noise: Array, correlation: float) -> Array:
    """Turn independent [T, ...] standard normals into an AR(1) process with unit variance."""

    def mix_noise(previous: Array, innovation: Array) -> tuple[Array, Array]:
        mixed = correlation * previous + math.sqrt(1 - correlation**2) * innovation
        return mixed, mixed

    return jnp.concatenate([noise[:1], jax.lax.scan(mix_noise, noise[0], noise[1:])[1]])


def decorrelate_actions(
    policy: Distribution, action: Array, correlation: float, retained_fraction: float
) -> Array:
    """Remove from [T, N, A] actions part of the noise that `correlate_noise` carried over.

    That noise has already affected the state, so keeping all of it biases the policy gradient,
    enough to unlearn a task that needs fast feedback. Keeping none discards much of the signal.

    Args:
        retained_fraction: The fraction of the previous step's noise that each action keeps.
    """
    continuous_count = policy.mean.shape[-1]
    if not (continuous_count and correlation):
        return action
    noise = action[..., :continuous_count] - policy.mean
    std = math.sqrt(1 - (1 - retained_fraction**2) * correlation**2)
    retained_noise = (noise[1:] - (1 - retained_fraction) * correlation * noise[:-1]) / std
    return action.at[1:, :, :continuous_count].set(policy.mean[1:] + retained_noise)


def to_action_noise(uniform: Array, continuous_count: int) -> Array:
    """Convert uniform samples to the noise of `Distribution.sample`: normal, then Gumbel."""
    uniform = uniform.clip(1e-7, 1 - 1e-7)
    normal = math.sqrt(2) * jax.lax.erf_inv(2 * uniform[..., :continuous_count] - 1)
    return jnp.concatenate([normal, -jnp.log(-jnp.log(uniform[..., continuous_count:]))], -1)
