"""DQN (Mnih et al., 2015), with double Q-learning, a dueling head and n-step returns."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from steadyrl.algorithms.base import TrainState, UpdateContext
from steadyrl.algorithms.imitation import compute_replay_imitation_loss
from steadyrl.algorithms.off_policy import OffPolicyAlgorithm
from steadyrl.algorithms.replay_buffer import Transitions
from steadyrl.numerics.distributions import ILLEGAL_LOGIT, Distribution, group_logits
from steadyrl.numerics.optimizers import apply_updates, clip_by_norm, compute_global_norm
from steadyrl.numerics.statistics import compute_masked_mean, compute_masked_variance
from steadyrl.policy.heads import Params
from steadyrl.rollout import MetricDict, PackedObservation, Rollout
from steadyrl.settings import DQN
from steadyrl.settings.algorithms import is_enabled
from steadyrl.spaces.actions import ActionLayout

# Large enough to dominate any Q-value, but too small to make an illegal action the argmax.
EXPLORATION_NOISE_SCALE = 1e20


class DQNState(NamedTuple):
    optimizer: Any
    target: Params  # the target network


class DQNAlgorithm(OffPolicyAlgorithm[DQN]):
    settings_class = DQN
    metric_names = (
        "value_loss",
        "q_value",
        "epsilon",
        "step_size",
        "critic_grad_norm",
        "residual_variance",
        "target_variance",
    )

    @classmethod
    def validate_action_space(cls, actions: ActionLayout) -> str | None:
        if not actions.continuous_count and len(actions.category_counts) == 1:
            return None
        return (
            f"DQN needs one discrete action, but the env's action space is {actions.space}. "
            f"Use --algo a2c or --algo {'ppo' if actions.category_counts else 'sac'}."
        )

    def init_state(self, params: Params) -> DQNState:
        return DQNState(self.optimizer.init(params), params)

    def compute_epsilon(self, progress_remaining: Array) -> Array:
        progress = jnp.minimum((1 - progress_remaining) / self.settings.epsilon_fraction, 1)
        return 1 + progress * (self.settings.epsilon_final - 1)

    @property
    def uniform_count(self) -> int:
        return self.network.noise_width + 1

    def explore(self, uniform: Array, progress_remaining: Array, env_index: Array) -> Array:
        return jnp.where(
            uniform[..., :1] < self.compute_epsilon(progress_remaining),
            EXPLORATION_NOISE_SCALE * uniform[..., 1:],
            0,
        )

    def compute_q_values(
        self, params: Params, observation: PackedObservation, context: UpdateContext
    ) -> Array:
        """Return the Q-values, [B, actions]."""
        fields = self.network.encode(context.normalizer, observation)
        return self.head.compute_value(params, self.network.torso(params["actor"], fields))

    def compute_targets(
        self, train_state: TrainState, batch: Transitions, context: UpdateContext
    ) -> Array:
        """Return [B] TD targets: the reward plus the target network's best legal next Q-value."""
        next_observation = batch.next_observation
        target_q = self.compute_q_values(train_state.state.target, next_observation, context)
        selection_q = (
            self.compute_q_values(train_state.params, next_observation, context)
            if self.settings.double
            else target_q
        )
        if next_observation.mask is not None:
            selection_q = jnp.where(next_observation.mask, selection_q, ILLEGAL_LOGIT)
        # The value of a terminal observation may be NaN, so a zero discount is not enough.
        next_value = jnp.where(
            batch.discount > 0, _select_q_values(target_q, selection_q.argmax(-1)), 0.0
        )
        return batch.reward + batch.discount * next_value

    def update(
        self, train_state: TrainState, rollout: Rollout, context: UpdateContext
    ) -> tuple[TrainState, MetricDict]:
        (params, state, buffer), metrics = super().update(train_state, rollout, context)
        sync_interval = max(round(self.settings.target_every / self.settings.batch_size), 1)
        target = lax.cond(
            (context.update_count + 1) % sync_interval == 0, lambda: params, lambda: state.target
        )
        metrics["epsilon"] = self.compute_epsilon(context.progress_remaining)
        return TrainState(params, state._replace(target=target), buffer), metrics

    def apply_gradient_step(
        self, train_state: TrainState, batch: Transitions, context: UpdateContext
    ) -> tuple[TrainState, MetricDict]:
        settings, target = self.settings, self.compute_targets(train_state, batch, context)

        def compute_huber_loss(params: Params) -> tuple[Array, Array]:
            q = self.compute_q_values(params, batch.observation, context)
            value = _select_q_values(q, batch.action[:, 0])
            abs_error = abs(value - target)
            quadratic_part = jnp.minimum(abs_error, 1.0)
            loss = compute_masked_mean(
                quadratic_part * (abs_error - quadratic_part / 2), batch.valid
            )
            if reference := context.reference:
                logits = group_logits(q, q.shape[1:], batch.observation.mask)
                policy = Distribution(q[:, :0], q[:, :0], logits)
                loss += compute_replay_imitation_loss(
                    self.network, reference, policy, batch.observation, batch.valid
                )
            return loss, value

        (value_loss, value), gradients = jax.value_and_grad(compute_huber_loss, has_aux=True)(
            train_state.params
        )
        # Clipped like the Huber gradient, or the value bias update and the loss would have
        # different fixed points.
        td_error = compute_masked_mean((target - value).clip(-1, 1), batch.valid)
        gradients, td_error = self.all_reduce_mean((gradients, td_error))
        grad_norm = compute_global_norm(gradients)
        step_size = settings.learning_rate * context.decay
        updates, optimizer = self.optimizer.update(
            clip_by_norm(gradients, grad_norm, settings.max_grad_norm), train_state.state.optimizer
        )
        params = apply_updates(train_state.params, updates, step_size)
        if is_enabled(settings.level_rate):
            params = self.head.shift_value_bias(
                params, settings.level_rate * context.decay * td_error
            )
        scale, offset = context.reward_transform.get_value_transform(context.gamma)
        return TrainState(params, train_state.state._replace(optimizer=optimizer), None), {
            "value_loss": value_loss,
            "q_value": compute_masked_mean(value, batch.valid) * scale + offset,
            "step_size": step_size,
            "critic_grad_norm": grad_norm,
            "residual_variance": compute_masked_variance(target - value, batch.valid),
            "target_variance": compute_masked_variance(target, batch.valid),
        }


def _select_q_values(q: Array, action: Array) -> Array:
    """Return `q[b, action[b]]`. A mask is cheaper than a gather, especially in the gradient."""
    return jnp.where(action[:, None] == jnp.arange(q.shape[1])[None], q, 0.0).sum(-1)
