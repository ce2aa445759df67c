"""Soft actor-critic (Haarnoja et al., 2018), with n-step returns and a learned temperature."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from steadyrl.algorithms.base import TrainState, UpdateContext
from steadyrl.algorithms.imitation import compute_replay_imitation_loss
from steadyrl.algorithms.off_policy import OffPolicyAlgorithm
from steadyrl.algorithms.replay_buffer import Transitions
from steadyrl.numerics.distributions import SquashedGaussian
from steadyrl.numerics.optimizers import apply_updates, clip_by_norm, compute_global_norm
from steadyrl.numerics.statistics import compute_masked_mean, compute_masked_variance, zeros
from steadyrl.policy.heads import Params, SACHead
from steadyrl.policy.torso import Layers
from steadyrl.rollout import MetricDict
from steadyrl.settings import SAC
from steadyrl.settings.algorithms import is_enabled
from steadyrl.spaces.actions import ActionLayout

INITIAL_TEMPERATURE = 0.005
TEMPERATURE_RATE = 0.01  # log temperature step per nat of entropy error per action dimension
FINAL_LR_SCALE = 0.1


class SACState(NamedTuple):
    optimizer: Any
    target: Layers  # the target critics, updated by Polyak averaging
    log_temperature: Array


class SACAlgorithm(OffPolicyAlgorithm[SAC]):
    settings_class = SAC
    head: SACHead
    metric_names = (
        *("policy_loss", "value_loss", "q_value", "entropy", "temperature", "step_size"),
        *("actor_grad_norm", "critic_grad_norm", "residual_variance", "target_variance"),
    )

    @classmethod
    def validate_action_space(cls, actions: ActionLayout) -> str | None:
        if actions.category_counts:
            alternative = (
                "a2c" if actions.continuous_count or len(actions.category_counts) > 1 else "dqn"
            )
            return f"SAC needs continuous actions, not {actions.space}. Use --algo {alternative}."
        if not actions.bounded.all():
            return (
                f"SAC needs bounds on every action, but the env's action space is {actions.space}. "
                "Give it finite low and high values."
            )
        return None

    def init_state(self, params: Params) -> SACState:
        log_temperature = zeros() + math.log(INITIAL_TEMPERATURE)
        return SACState(self.optimizer.init(params), params["critic"], log_temperature)

    def compute_policy(self, actor: Layers, fields: list[Array]) -> SquashedGaussian:
        return self.head.compute_distribution(actor, self.network.torso(actor, fields), None)

    def compute_q_values(self, critic: Layers, fields: list[Array], action: Array) -> Array:
        """Return the Q-values of both critics, [B, 2]."""
        features = self.network.torsos["critic"](critic, fields)
        return self.head.compute_q_values(critic, features, action)

    def compute_targets(
        self, train_state: TrainState, batch: Transitions, context: UpdateContext, noise: Array
    ) -> Array:
        """Return [B] TD targets: the reward plus the minimum target critic's soft next value.

        Entropy is measured relative to the target entropy. Otherwise its sum over an episode would
        reward or penalize survival.
        """
        fields = self.network.encode(context.normalizer, batch.next_observation)
        policy = self.compute_policy(train_state.params["actor"], fields)
        action, log_prob = policy.sample_with_log_prob(noise)
        excess_entropy = -log_prob - self.settings.entropy_aim * noise.shape[1]
        next_value = self.compute_q_values(train_state.state.target, fields, action).min(-1)
        next_value += jnp.exp(train_state.state.log_temperature) * excess_entropy
        return batch.reward + batch.discount * jnp.where(batch.discount > 0, next_value, 0.0)

    def apply_gradient_step(
        self, train_state: TrainState, batch: Transitions, context: UpdateContext
    ) -> tuple[TrainState, MetricDict]:
        settings, (params, state, _), valid = self.settings, train_state, batch.valid
        noise = jax.random.normal(context.key, (2, *batch.action.shape))
        target = self.compute_targets(train_state, batch, context, noise[0])
        fields = self.network.encode(context.normalizer, batch.observation)
        temperature = jnp.exp(state.log_temperature)

        def compute_critic_loss(critic: Layers) -> tuple[Array, Array]:
            values = self.compute_q_values(critic, fields, batch.action)
            squared_error = ((values - target[:, None]) ** 2).mean(-1)
            return compute_masked_mean(squared_error, valid), values.mean(-1)

        def compute_actor_loss(actor: Layers) -> tuple[Array, Array]:
            # The critics' action gradient is smooth, so half of the batch suffices.
            half_observation, half_fields, half_valid, half_noise = jax.tree.map(
                lambda x: x[::2], (batch.observation, fields, valid, noise[1])
            )
            policy = self.compute_policy(actor, half_fields)
            action, log_prob = policy.sample_with_log_prob(half_noise)
            soft_value = (
                self.compute_q_values(params["critic"], half_fields, action).mean(-1)
                - temperature * log_prob
            )
            loss = -compute_masked_mean(soft_value, half_valid)
            if reference := context.reference:
                loss = reference.reward_weight * loss + compute_replay_imitation_loss(
                    self.network, reference, policy, half_observation, half_valid
                )
            return loss, -compute_masked_mean(log_prob, half_valid)

        (value_loss, value), critic_gradients = jax.value_and_grad(
            compute_critic_loss, has_aux=True
        )(params["critic"])
        (policy_loss, entropy), actor_gradients = jax.value_and_grad(
            compute_actor_loss, has_aux=True
        )(params["actor"])
        gradients, entropy, td_error = self.all_reduce_mean(
            (
                {"actor": actor_gradients, "critic": critic_gradients},
                entropy,
                compute_masked_mean(target - value, valid),
            )
        )
        norms = {name: compute_global_norm(gradients[name]) for name in gradients}
        gradients = {x: clip_by_norm(gradients[x], norms[x], settings.max_grad_norm) for x in norms}
        updates, optimizer = self.optimizer.update(gradients, state.optimizer)

        lr_scale = jnp.where(
            context.decay > 0, FINAL_LR_SCALE + (1 - FINAL_LR_SCALE) * context.decay, 0.0
        )
        learning_rates = {"actor": settings.learning_rate, "critic": settings.critic_learning_rate}
        params = {
            x: apply_updates(params[x], updates[x], learning_rates[x] * lr_scale) for x in params
        }
        if is_enabled(settings.level_rate):
            params = self.head.shift_value_bias(params, settings.level_rate * lr_scale * td_error)
        target_critic = jax.tree.map(
            lambda old, new: old + settings.target_rate * (new - old),
            state.target,
            params["critic"],
        )
        entropy_error = (settings.entropy_aim - entropy / noise.shape[-1]).clip(-1, 1)
        if reference := context.reference:  # the temperature would wind up against the imitation
            entropy_error *= (1 - reference.coefficient / settings.imitation_coef) ** 4
        log_temperature = state.log_temperature + TEMPERATURE_RATE * (lr_scale > 0) * entropy_error

        scale, offset = context.reward_transform.get_value_transform(context.gamma)
        state = SACState(optimizer, target_critic, log_temperature.clip(*np.log([1e-6, 10])))
        return TrainState(params, state, None), {
            "policy_loss": policy_loss,
            "value_loss": value_loss,
            "q_value": compute_masked_mean(value, valid) * scale + offset,
            "entropy": entropy,
            "temperature": temperature,
            "step_size": settings.learning_rate * lr_scale,
            "residual_variance": compute_masked_variance(target - value, valid),
            "target_variance": compute_masked_variance(target, valid),
            **{f"{name}_grad_norm": norm for name, norm in norms.items()},
        }
