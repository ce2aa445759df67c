"""A2C, advantage actor-critic (Mnih et al., 2016).

Each update takes one gradient step on one rollout, then discards the rollout:

1. `estimate_advantages` computes advantages and value targets with GAE.
2. `loss` sums the policy gradient loss, the value loss and the regularizers.
3. `apply_gradient_step` steps the optimizer, keeping the policy within a KL trust region.

T is the rollout length, N the number of envs and H the size of the recurrent hidden state.
"""

from functools import partial
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from steadyrl.algorithms.action_scale import adapt_actor_updates
from steadyrl.algorithms.auxiliary_losses import (
    AuxiliaryLoss,
    CriticInputs,
    LossInputs,
    compute_bound_loss,
    compute_imitation_loss,
    compute_min_probability_loss,
    compute_time_estimate_loss,
)
from steadyrl.algorithms.base import Algorithm, TrainState, UpdateContext
from steadyrl.algorithms.constraints import Constraints
from steadyrl.algorithms.greedy_rollouts import find_greedy_envs
from steadyrl.algorithms.horizon import Horizon
from steadyrl.algorithms.intrinsic_reward import CountBonus
from steadyrl.algorithms.reward_scaling import NormalizationOptions
from steadyrl.algorithms.reward_stage import Collectives, RewardStage
from steadyrl.algorithms.trust_region import (
    BatchStatistics,
    TrustRegionState,
    compute_warm_up_progress,
)
from steadyrl.numerics.advantages import compute_gae, compute_next_values
from steadyrl.numerics.distributions import Distribution, correlate_noise, decorrelate_actions
from steadyrl.numerics.microbatch import map_microbatches
from steadyrl.numerics.optimizers import apply_updates, clip_by_norm, compute_global_norm
from steadyrl.numerics.statistics import TINY, compute_masked_mean, compute_masked_variance, zeros
from steadyrl.policy.heads import Params, TimeAwareHead
from steadyrl.policy.network import Sequences, reset_hidden_state
from steadyrl.policy.torso import Layers
from steadyrl.rollout import MetricDict, Rollout
from steadyrl.settings import A2C, ActorCriticSettings
from steadyrl.settings.algorithms import is_enabled

MEAN_SQUARE_DECAY = 0.99  # per update, of the advantages' running mean square


class A2CState(NamedTuple):
    optimizer: Any
    advantage_mean_square: Array  # running estimate, which scales the advantages
    trust_region: TrustRegionState


class TrainBatch(NamedTuple):
    """The inputs of the loss. Arrays are [T, N, ...] unless noted."""

    inputs: Sequences
    hidden_state: dict[str, Any]  # of each network before the first step, [1, N, H]
    action: Array  # after `decorrelate_actions`
    behavior_policy: Distribution  # the policy that chose the actions
    reward: Array  # normalized, in the same units as the values
    advantage: Array
    target: Array  # the critic's regression target, the lambda-return
    valid: Array | None
    extras: dict[str, Any] | None = None  # as in `Rollout`


class A2CAlgorithm[S: ActorCriticSettings](Algorithm[S]):
    settings_class: ClassVar[type[ActorCriticSettings]] = A2C
    metric_names: tuple[str, ...] = (
        *("policy_loss", "value_loss", "entropy", "saturation"),
        *("kl", "shrunk", "step_size", "actor_grad_norm", "critic_grad_norm"),
        *("advantage_mean_square", "residual_variance", "target_variance"),
    )

    def update(
        self, train_state: TrainState, rollout: Rollout, context: UpdateContext
    ) -> tuple[TrainState, MetricDict]:
        # Advantage estimation and the loss run the same forward pass; XLA computes it once.
        train_state, batch, advantage_metrics = self.estimate_advantages(
            train_state, rollout, context
        )
        batch = batch._replace(advantage=self.standardize_advantages(batch.advantage, batch.valid))
        train_state, step_metrics = self.apply_gradient_step(train_state, batch, context)
        return train_state, advantage_metrics | step_metrics

    # 1. Advantages

    def estimate_advantages(
        self, train_state: TrainState, rollout: Rollout, context: UpdateContext
    ) -> tuple[TrainState, TrainBatch, MetricDict]:
        """Compute GAE advantages and value targets, and advance the recurrent hidden states."""
        network, settings = self.network, self.settings
        params, valid = train_state.params, rollout.valid
        inputs = network.encode_sequences(context.normalizer, rollout.observation, rollout.done)
        cut, next_cut = context.time_limit_cut or (None, None)
        inputs = inputs._replace(time_limit_cut=cut)
        initial_hidden_state = jax.tree.map(lambda x: x[None], train_state.per_env)
        (policy, value, hidden_states, _), _ = map_microbatches(
            lambda microbatch: (self.predict(params, *microbatch), None),
            (inputs, initial_hidden_state),
        )

        def compute_bootstrap_value(time_index: Array) -> Array:
            """Return the [N] values of `next_observation` at one time index per env."""
            value_network = network.network_names[-1]
            observation, hidden_state, cut = jax.tree.map(
                lambda x: x[time_index, jnp.arange(len(time_index))],
                (rollout.next_observation, hidden_states[value_network], next_cut),
            )
            fields = network.encode(context.normalizer, observation)
            features, _ = network.step(params[value_network], fields, hidden_state, value_network)
            return self.head.compute_value(params, features, cut)

        terminated, done = rollout.terminated, rollout.done
        reward = context.reward_transform.apply(rollout.reward)
        if context.bonus is not None:
            reward += context.bonus
        next_value = compute_next_values(
            value, terminated, rollout.truncated, compute_bootstrap_value
        )
        advantage = compute_gae(
            reward, value, next_value, terminated, done, context.gamma, settings.gae_lambda, valid
        )
        target = advantage + value
        mean = compute_masked_mean(advantage, valid)
        mean_square = compute_masked_mean(advantage**2, valid)
        metrics = {
            "advantage_mean_square": mean_square,
            "residual_variance": jnp.maximum(mean_square - mean**2, 0.0),
            "target_variance": compute_masked_variance(target, valid),
        }
        state = train_state.state
        if settings.normalize_advantages == "running":
            # Per-batch scaling would amplify the noise in a batch of near-zero advantages.
            mean, mean_square = self.all_reduce_mean((mean, mean_square))
            smoothed = (
                MEAN_SQUARE_DECAY * state.advantage_mean_square
                + (1 - MEAN_SQUARE_DECAY) * mean_square
            )
            state = state._replace(
                advantage_mean_square=jnp.where(context.update_count == 0, mean_square, smoothed)
            )
            advantage = (advantage - mean) * lax.rsqrt(state.advantage_mean_square + TINY)
        if mix := context.advantage_mix:
            is_scaled = settings.normalize_advantages == "running"
            scale = 1.0 if is_scaled else jnp.sqrt(self.all_reduce_mean(mean_square))
            advantage = mix.weight * advantage + mix.offset * scale

        final_hidden_state = jax.tree.map(
            lambda x: reset_hidden_state(x[-1], rollout.done[-1]), hidden_states
        )
        action = decorrelate_actions(
            policy, rollout.action, settings.noise_correlation, settings.noise_credit
        )
        batch = TrainBatch(
            inputs, initial_hidden_state, action, policy, reward, advantage, target, valid
        )._replace(extras=rollout.extras)
        return TrainState(params, state, final_hidden_state), batch, metrics

    # 2. Loss

    def loss(
        self, params: Params, batch: TrainBatch, context: UpdateContext
    ) -> tuple[Array, tuple[Distribution, Array, MetricDict]]:
        """Return the total loss and, as auxiliary outputs, the policy, TD errors and metrics.

        The TD errors, [T, N], are the lambda-return targets minus the values.
        """
        settings, valid, advantage = self.settings, batch.valid, batch.advantage
        policy, value, _, features = self.predict(params, batch.inputs, batch.hidden_state)
        ratio = jnp.exp(
            policy.log_prob(batch.action) - batch.behavior_policy.log_prob(batch.action)
        )
        assert ratio.shape == value.shape == advantage.shape == batch.target.shape
        td_error = batch.target - value
        bound_violation = self.network.spaces.actions.measure_bound_violation(policy.mean)
        objective, metrics = self.compute_objective(ratio, advantage)
        metrics |= {
            "policy_loss": -compute_masked_mean(objective, valid),
            "value_loss": compute_masked_mean(td_error**2, valid),
            "entropy": compute_masked_mean(policy.entropy(), valid),
            # NaN without continuous actions.
            "saturation": compute_masked_mean((bound_violation > 0).mean(-1), valid),
        }
        total_loss = (
            metrics["policy_loss"]
            + settings.value_coef * metrics["value_loss"]
            - settings.entropy_coef * context.decay * metrics["entropy"]
        )
        critic = CriticInputs(params, features, batch.inputs.time_limit_cut)
        loss_inputs = LossInputs(policy, batch.extras, valid, context, critic)
        for compute_loss in self.auxiliary_losses:
            total_loss += compute_loss(loss_inputs)
        return total_loss, (policy, td_error, metrics)

    def compute_objective(self, ratio: Array, advantage: Array) -> tuple[Array, MetricDict]:
        """Return the per-step surrogate objective that the policy maximizes, and its metrics."""
        return ratio * advantage, {}

    @property
    def auxiliary_losses(self) -> list[AuxiliaryLoss]:
        settings, actions = self.settings, self.network.spaces.actions
        losses: list[AuxiliaryLoss] = [partial(compute_bound_loss, actions, settings.bound_coef)]
        if is_enabled(settings.choice_floor):
            losses.append(partial(compute_min_probability_loss, settings.choice_floor))
        if is_enabled(settings.imitation_coef):
            losses.append(compute_imitation_loss)
        if isinstance(self.head, TimeAwareHead):
            losses.append(partial(compute_time_estimate_loss, self.head))
        return losses

    # 3. Gradient step

    def apply_gradient_step(
        self, train_state: TrainState, batch: TrainBatch, context: UpdateContext
    ) -> tuple[TrainState, MetricDict]:
        """Take one gradient step, with a line search that keeps the policy's KL within `max_kl`."""
        settings, params = self.settings, train_state.params
        trust_region = train_state.state.trust_region

        def compute_gradients(microbatch: TrainBatch) -> tuple[Any, Any]:
            gradients, (*per_step_outputs, mean_metrics) = jax.grad(self.loss, has_aux=True)(
                params, microbatch, context
            )
            return per_step_outputs, (gradients, mean_metrics)

        (policy, td_error), (gradients, metrics) = map_microbatches(
            compute_gradients, batch, batch.valid
        )
        gradients, statistics = self.all_reduce_mean(
            (gradients, BatchStatistics.from_batch(batch.reward, td_error, batch.valid))
        )
        clipped_gradients, norm_metrics = self.clip_gradients(gradients)
        updates, optimizer = self.optimizer.update(clipped_gradients, train_state.state.optimizer)
        if "log_std" in updates["actor"]:
            if settings.adaptive_scale:
                is_warming_up = compute_warm_up_progress(settings, context) < 1
                updates["actor"] = adapt_actor_updates(
                    updates["actor"], gradients["actor"], params["actor"], is_warming_up
                )
            updates["actor"]["log_std"] *= settings.noise_rate

        def compute_step_kl(step_size: Array) -> Array:
            actor = apply_updates(params["actor"], updates["actor"], step_size)
            return jnp.asarray(self.all_reduce_mean(self.compute_kl(policy, actor, batch)))

        lr_scale = trust_region.compute_lr_scale(settings, context, statistics)
        trust_region, line_search = trust_region.choose_step_size(
            settings, context, lr_scale, compute_step_kl
        )
        critic_lr = (
            settings.learning_rate if self.has_joint_update else settings.critic_learning_rate
        )
        step_sizes = {"actor": line_search.size, "critic": critic_lr * lr_scale}
        params = {
            name: apply_updates(params[name], updates[name], step_sizes[name]) for name in params
        }
        if is_enabled(settings.level_rate):
            params = self.head.shift_value_bias(
                params, settings.level_rate * lr_scale * statistics.td_error
            )
        metrics |= norm_metrics | {
            "kl": line_search.kl,
            "shrunk": line_search.attempt_count > 1,
            "step_size": line_search.size,
        }
        state = train_state.state._replace(optimizer=optimizer, trust_region=trust_region)
        return TrainState(params, state, train_state.per_env), metrics

    @property
    def has_joint_update(self) -> bool:
        """Whether the actor and critic share one learning rate and one gradient norm clip."""
        return self.settings.shared or not is_enabled(self.settings.critic_learning_rate)

    def standardize_advantages(self, advantage: Array, valid: Array | None) -> Array:
        """Standardize within one gradient step's batch if `normalize_advantages` is "batch"."""
        if self.settings.normalize_advantages != "batch":
            return advantage
        centered = advantage - self.all_reduce_mean(compute_masked_mean(advantage, valid))
        variance = compute_masked_mean(centered**2, valid)
        variance += 1e-12 * compute_masked_mean(advantage**2, valid)
        return jnp.asarray(centered * lax.rsqrt(self.all_reduce_mean(variance) + TINY))

    def clip_gradients(self, gradients: Params) -> tuple[Params, MetricDict]:
        norms = {name: compute_global_norm(gradients[name]) for name in gradients}
        clip_norms = (
            dict.fromkeys(norms, jnp.hypot(*norms.values())) if self.has_joint_update else norms
        )
        clipped = {
            x: clip_by_norm(gradients[x], clip_norms[x], self.settings.max_grad_norm) for x in norms
        }
        return clipped, {f"{name}_grad_norm": norm for name, norm in norms.items()}

    # Forward passes, initialization, reward stages and exploration

    def predict(
        self, params: Params, inputs: Sequences, hidden_state: dict[str, Any]
    ) -> tuple[Distribution, Array, dict[str, Any], Array]:
        """Return the policy, the values, each network's hidden states and the critic's features."""
        network = self.network
        hidden_state = jax.tree.map(lambda x: x[0], hidden_state)
        outputs = {
            name: network.unroll(params[name], inputs, hidden_state[name], name)
            for name in network.network_names
        }
        policy = self.head.compute_distribution(params["actor"], outputs["actor"][0], inputs.mask)
        features = outputs[network.network_names[-1]][0]
        value = self.head.compute_value(params, features, inputs.time_limit_cut)
        return policy, value, {name: output[1] for name, output in outputs.items()}, features

    def compute_policy(self, actor: Layers, batch: TrainBatch) -> Distribution:
        hidden_state = jax.tree.map(lambda x: x[0], batch.hidden_state["actor"])
        features, _ = self.network.unroll(actor, batch.inputs, hidden_state)
        return self.head.compute_distribution(actor, features, batch.inputs.mask)

    def compute_kl(self, old_policy: Distribution, actor: Layers, batch: TrainBatch) -> Array:
        """Return the batch mean of KL(`old_policy` || the policy of `actor`)."""

        def compute_microbatch_kl(inputs: tuple[TrainBatch, Distribution]) -> tuple[None, Array]:
            microbatch, policy = inputs
            kl = policy.kl(self.compute_policy(actor, microbatch))
            return None, compute_masked_mean(kl, microbatch.valid)

        return map_microbatches(compute_microbatch_kl, (batch, old_policy), batch.valid)[1]

    def init(self, params: Params, template: Rollout) -> TrainState:
        num_envs = template.reward.shape[1]
        hidden_state = {
            name: self.network.init_hidden_state(num_envs) for name in self.network.network_names
        }
        state = A2CState(
            self.optimizer.init(params), zeros(), TrustRegionState(lr_multiplier=zeros() + 1)
        )
        return TrainState(params, state, hidden_state)

    def create_reward_stages(self, collectives: Collectives) -> list[RewardStage]:
        settings, stages = self.settings, super().create_reward_stages(collectives)
        if settings.time_aware or is_enabled(settings.horizon_warm_up):
            stages.insert(0, Horizon(settings, collectives))
        if is_enabled(coefficient := settings.curiosity) and self.network.encoder.shapes:
            stages.append(CountBonus(self.network.encoder, collectives, coefficient))
        if settings.cost_limit:
            stages.append(Constraints(self.network, settings, collectives))
        return stages

    @classmethod
    def get_info_keys(cls, settings: S) -> tuple[str, ...]:
        return tuple(settings.cost_limit)

    @property
    def normalization_options(self) -> NormalizationOptions:
        return NormalizationOptions(self.settings.centering_rate, self.settings.soft_start)

    def explore(self, uniform: Array, progress_remaining: Array, env_index: Array) -> Array:
        noise = super().explore(uniform, progress_remaining, env_index)
        continuous_count = self.network.spaces.actions.continuous_count
        if continuous_count and (correlation := self.settings.noise_correlation):
            noise = noise.at[..., :continuous_count].set(
                correlate_noise(noise[..., :continuous_count], correlation)
            )
        if is_enabled(self.settings.rehearsal):
            is_greedy = find_greedy_envs(self.settings, progress_remaining, env_index)
            # Continuous actions need their noise to learn, and lose it only to measure costs.
            first_column = 0 if self.settings.cost_limit else continuous_count
            noise = noise.at[..., first_column:].multiply(~is_greedy[None, :, None])
        return noise
