"""Improves on a cloned policy without first unlearning it (Schmitt et al., 2018).

An untrained critic gives advantages that are only noise. So the actor first ignores rewards, and
then follows them while a KL penalty toward the initial policy fades to 0. After that, a poor
demonstrator has no effect. The fade accelerates once the policy is far better than the clone.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from steadyrl.algorithms.reward_stage import (
    AdvantageMix,
    Reference,
    RewardBatch,
    RewardStage,
    StageState,
)
from steadyrl.numerics.distributions import Distribution
from steadyrl.numerics.statistics import RunningMoments, compute_masked_mean, zeros
from steadyrl.policy.encoding import Normalizer
from steadyrl.policy.network import ActorParams, Network, reset_hidden_state
from steadyrl.rollout import MetricDict, PackedObservation
from steadyrl.settings import AlgorithmSettings

CRITIC_WARM_UP_FRACTION = 0.1  # of `imitation_steps`
# The policy has surpassed the clone if its mean return is higher by the standard deviation of the
# clone's returns. The imitation loss then fades this many times faster.
SURPASSED_SPEEDUP = 10.0
RECENT_EPISODES = 20
# Multiplies `max_kl` for discrete actions. A clone's noisy updates on the few states in which it is
# unsure would use up the whole limit. A Gaussian clone's small deviation has this effect already.
DISCRETE_KL_SCALE = 0.1
REFERENCE_KEY = "reference policy"  # in `Rollout.extras`


class ImitationState(NamedTuple):
    actor: ActorParams  # as it was before the first update
    # The fraction of `imitation_steps` that has passed. It is a sum, so that extending a run,
    # which raises `imitation_steps`, cannot bring the imitation loss back.
    progress: Array
    clone_returns: RunningMoments  # [1], of the episodes that end during the critic's warm-up
    recent_return: Array


class Imitation(RewardStage):
    """Provides the reference policy, so that training needs the demonstrations no longer."""

    name, metric_names = "imitation", ("imitation_coef",)

    def __init__(self, network: Network, settings: AlgorithmSettings) -> None:
        self.network, self.settings = network, settings

    def init(self, num_envs: int) -> StageState:
        network = self.network
        layers = {name: zeros(*shape) for name, shape in network.shapes["actor"].items()}
        normalizer = Normalizer(*zeros(2, network.encoder.size)) if network.normalized else None
        state = ImitationState(
            ActorParams(layers, normalizer), zeros(), RunningMoments.create(1), zeros()
        )
        return StageState(state, network.init_hidden_state(num_envs))

    def update(
        self, state: StageState, batch: RewardBatch
    ) -> tuple[StageState, RewardBatch, MetricDict]:
        network, settings, rollout = self.network, self.settings, batch.rollout
        stored_actor, progress, *_ = state.replicated
        actor: ActorParams = lax.cond(progress > 0, lambda: stored_actor, lambda: batch.actor)
        # An off-policy algorithm does not read this policy, so XLA does not compute it.
        inputs = network.encode_sequences(actor.normalizer, rollout.observation, rollout.done)
        features, hidden_states = network.unroll(actor.layers, inputs, state.per_env)
        policy = network.head.compute_distribution(actor.layers, features, inputs.mask)
        hidden_state = jax.tree.map(
            lambda x: reset_hidden_state(x[-1], rollout.done[-1]), hidden_states
        )
        coefficient = settings.imitation_coef * jnp.maximum(1 - progress, 0.0) ** 3
        reward_weight = (4 * (progress / CRITIC_WARM_UP_FRACTION - 1)).clip(0, 1)
        is_limited = (progress < 1) & (network.spaces.actions.continuous_count == 0)
        kl_scale = jnp.where(is_limited, DISCRETE_KL_SCALE, 1.0)
        batch = batch._replace(
            rollout=rollout._replace(extras=(rollout.extras or {}) | {REFERENCE_KEY: policy}),
            advantage_mix=(batch.advantage_mix or AdvantageMix()).scale(reward_weight),
            reference=Reference(actor, coefficient, reward_weight, kl_scale),
        )
        replicated = self._update_progress(state.replicated._replace(actor=actor), batch)
        return StageState(replicated, hidden_state), batch, {"imitation_coef": coefficient}

    def _update_progress(self, state: ImitationState, batch: RewardBatch) -> ImitationState:
        assert batch.episodes
        returns, is_end = batch.episodes.total, batch.global_rollout.episode_completed
        is_warming_up = state.progress < CRITIC_WARM_UP_FRACTION
        clone = state.clone_returns.merge(returns.reshape(-1, 1), is_end.ravel() & is_warming_up)
        rate = jnp.minimum(is_end.sum() / RECENT_EPISODES, 1.0)
        recent = state.recent_return + rate * (
            compute_masked_mean(returns, is_end) - state.recent_return
        )
        recent = jnp.where(is_warming_up, clone.mean[0], recent)
        has_surpassed = (clone.count > 0) & (recent > clone.mean[0] + jnp.sqrt(clone.variance[0]))
        has_surpassed |= ~is_warming_up & batch.has_binding_costs  # the clone is not feasible
        step = self.settings.batch_size / self.settings.imitation_steps
        progress = state.progress + step * jnp.where(has_surpassed, SURPASSED_SPEEDUP, 1.0)
        return ImitationState(state.actor, progress, clone, recent)


def compute_replay_imitation_loss(
    network: Network,
    reference: Reference,
    policy: Distribution,
    observation: PackedObservation,
    valid: Array | None,
) -> Array:
    """Return the weighted imitation loss of `policy` on [B] observations from a replay buffer."""
    layers, normalizer = reference.actor
    features = network.torso(layers, network.encode(normalizer, observation))
    target = network.head.compute_distribution(layers, features, observation.mask)
    target, policy = (x.scale_logits(network.head.logit_scale) for x in (target, policy))
    return reference.coefficient * compute_masked_mean(target.kl(policy), valid)
