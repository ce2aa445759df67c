"""Terms that A2C and PPO add to their loss. An algorithm lists them in `auxiliary_losses`."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from steadyrl.algorithms.base import UpdateContext
from steadyrl.algorithms.imitation import REFERENCE_KEY
from steadyrl.numerics.distributions import Distribution
from steadyrl.numerics.statistics import compute_masked_mean
from steadyrl.policy.heads import Params, TimeAwareHead
from steadyrl.spaces.actions import ActionLayout

MIN_PROBABILITY_COEF = 0.04  # weight of the penalty on probabilities below `choice_floor`
TIME_ESTIMATE_COEF = 0.05  # small, so that it rarely triggers gradient clipping


class CriticInputs(NamedTuple):
    """The arguments of `Head.compute_value`."""

    params: Params  # those that are being differentiated
    features: Array  # [T, N, width]
    time_limit_cut: Array | None  # [T, N]


class LossInputs(NamedTuple):
    """Arrays are [T, N, ...]."""

    policy: Distribution  # under the parameters that are being differentiated
    extras: dict[str, Any] | None  # as in `Rollout`
    valid: Array | None
    context: UpdateContext
    critic: CriticInputs


type AuxiliaryLoss = Callable[[LossInputs], Array]  # returns a weighted scalar


def compute_bound_loss(actions: ActionLayout, coefficient: float, inputs: LossInputs) -> Array:
    """Penalize a mean beyond the action bounds.

    All samples beyond a bound are clipped to the same action, so no other term moves it back.
    """
    violation = actions.measure_bound_violation(inputs.policy.mean)
    return coefficient * compute_masked_mean((violation**2).sum(-1), inputs.valid)


def compute_imitation_loss(inputs: LossInputs) -> Array:
    """Penalize the KL divergence from the policy that the `Imitation` stage has frozen."""
    assert inputs.extras and inputs.context.reference
    kl = inputs.extras[REFERENCE_KEY].kl(inputs.policy)
    return inputs.context.reference.coefficient * compute_masked_mean(kl, inputs.valid)


def compute_time_estimate_loss(head: TimeAwareHead, inputs: LossInputs) -> Array:
    """Fit the head's estimate of the time, which is noise to the features if time is unobserved."""
    params, features, cut = inputs.critic
    assert cut is not None
    estimate = head.estimate_cut(params, lax.stop_gradient(features))
    return TIME_ESTIMATE_COEF * compute_masked_mean((estimate - cut) ** 2, inputs.valid)


def compute_min_probability_loss(floor: float, inputs: LossInputs) -> Array:
    """Penalize the probabilities of discrete actions below an annealed `floor`.

    The entropy gradient vanishes as a probability goes to 0, whereas this gradient grows. The
    floor is off if there is an outlier penalty: it would keep the penalized action in the rollouts,
    and each such sample dominates its update.
    """
    context = inputs.context
    penalty = inputs.policy.compute_min_probability_penalty(floor * context.decay**2)
    coefficient = jnp.where(context.has_outlier_penalty, 0.0, MIN_PROBABILITY_COEF)
    return coefficient * compute_masked_mean(penalty, inputs.valid)
