"""Constraints on the mean episode cost, by a Lagrangian with a cost critic.

The actor maximizes (A - sum(multiplier * cost advantage)) / (1 + sum(multiplier)). Each advantage
has unit scale, so the multipliers do not depend on the units of rewards or costs. Costs bypass the
reward stages, whose centering and clipping would weaken them.

K is the number of costs.
"""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from steadyrl.algorithms.base import compute_decay
from steadyrl.algorithms.greedy_rollouts import find_greedy_envs
from steadyrl.algorithms.multiplier import CostSums, MultiplierState
from steadyrl.algorithms.reward_stage import (
    AdvantageMix,
    Collectives,
    RewardBatch,
    RewardStage,
    StageState,
)
from steadyrl.costs import name_cost_columns
from steadyrl.numerics.advantages import compute_gae, compute_next_values
from steadyrl.numerics.optimizers import (
    apply_updates,
    clip_by_norm,
    compute_global_norm,
    make_optimizer,
)
from steadyrl.numerics.statistics import TINY, zeros
from steadyrl.policy.heads import apply_head
from steadyrl.policy.network import Network, reset_hidden_state
from steadyrl.policy.torso import Layers
from steadyrl.rollout import MetricDict, Rollout
from steadyrl.settings import ActorCriticSettings

MEAN_SQUARE_RATE = 0.01  # per update, of the cost advantages' running mean square


class ConstraintState(NamedTuple):
    critic: Layers
    optimizer: Any
    update_count: Array
    return_mean_square: Array  # [K], of the discounted cost; its root is the critic's unit
    advantage_mean_square: Array  # [K]
    multiplier: MultiplierState


class EpisodeCosts(NamedTuple):
    """The state of N episodes in progress."""

    sums: Array  # [N, 2, K], undiscounted and discounted
    hidden_state: Array | None  # the cost critic's


class Constraints(RewardStage):
    """Trains the cost critic, updates the multipliers, and sets the batch's `advantage_mix`."""

    name = "constraints"

    def __init__(
        self, network: Network, settings: ActorCriticSettings, collectives: Collectives
    ) -> None:
        self.network, self.settings, self.collectives = network, settings, collectives
        self.keys, self.optimizer = [*settings.cost_limit], make_optimizer(settings.optimizer)
        self.metric_names = tuple(self._name_metrics(np.zeros((2, len(self.keys)))))

    def init(self, num_envs: int) -> StageState:
        network, count = self.network, len(self.keys)
        # The head has each cost's value, then its slope in the time, as in `TimeAwareHead`.
        critic = network.init_trunk(np.random.default_rng(0), "critic")
        critic["head"] = zeros(network.get_feature_width("critic") + 1, 2 * count)
        state = ConstraintState(
            critic,
            self.optimizer.init(critic),
            zeros(),
            zeros(count),
            zeros(count),
            MultiplierState.create(count),
        )
        episodes = EpisodeCosts(zeros(num_envs, 2, count), network.init_hidden_state(num_envs))
        return StageState(state, episodes)

    def update(
        self, stage_state: StageState, batch: RewardBatch
    ) -> tuple[StageState, RewardBatch, MetricDict]:
        settings, rollout, collectives = self.settings, batch.rollout, self.collectives
        state: ConstraintState = stage_state.replicated
        assert rollout.extras and batch.episodes
        cost = jnp.stack([rollout.extras[key] for key in self.keys], -1)  # [T, N, K]
        sums, running_sums = _accumulate_costs(stage_state.per_env.sums, cost, rollout, batch.gamma)
        totals, discounted = jnp.unstack(running_sums, axis=-2)
        return_mean_square = collectives.all_reduce_mean((discounted**2).mean((0, 1)))
        return_mean_square += state.update_count * state.return_mean_square
        return_mean_square /= state.update_count + 1
        gradients, (advantage, hidden_state) = jax.grad(self._compute_critic_loss, has_aux=True)(
            state.critic,
            stage_state.per_env.hidden_state,
            cost * lax.rsqrt(return_mean_square + TINY),
            batch,
        )
        # The limits apply to the deployed policy, so greedy envs are measured once there are any.
        env_index = collectives.get_env_indices(cost.shape[1])
        is_greedy = find_greedy_envs(settings, batch.progress_remaining, env_index)
        all_envs = jnp.arange(settings.num_envs)
        is_measured = (
            is_greedy | ~find_greedy_envs(settings, batch.progress_remaining, all_envs).any()
        )
        length = collectives.get_local_shard(batch.episodes.length, 1)
        gradients, cost_sums, mean, mean_square, episode_cost = collectives.all_reduce_mean(
            (
                gradients,
                CostSums.from_rollout(rollout, cost, totals, length, is_measured),
                advantage.mean((0, 1)),
                (advantage**2).mean((0, 1)),
                jnp.where(rollout.episode_completed[..., None], totals, 0.0).mean((0, 1)),
            )
        )
        state = self._step_critic(state, gradients, mean, batch.progress_remaining)
        rate = jnp.maximum(MEAN_SQUARE_RATE, 1 / (state.update_count + 1))
        mean_square = (1 - rate) * state.advantage_mean_square + rate * mean_square
        limits = np.array([*settings.cost_limit.values()], np.float32)
        multiplier_state, multiplier = state.multiplier.update(
            cost_sums, limits, settings.batch_size
        )
        state = state._replace(
            update_count=state.update_count + 1,
            return_mean_square=return_mean_square,
            advantage_mean_square=mean_square,
            multiplier=multiplier_state,
        )
        penalty = ((advantage - mean) * lax.rsqrt(mean_square + TINY) * multiplier).sum(-1)
        mix = AdvantageMix(1.0, -penalty).scale(1 / (1 + multiplier.sum()))
        if self.network.spaces.actions.continuous_count:  # a mean action has no policy gradient
            mix = mix.scale(~is_greedy[None])
        metrics = self._name_metrics((episode_cost * settings.batch_size, multiplier))
        episodes = EpisodeCosts(sums, hidden_state)
        batch = batch._replace(advantage_mix=mix, has_binding_costs=multiplier.sum() > 1)
        return StageState(state, episodes), batch, metrics

    def _name_metrics(self, values: Any) -> MetricDict:
        """Name the [K] summed costs of the episodes that ended, and the [K] multipliers."""
        return {
            column: row[index]
            for name, row in zip(("episode_cost", "multiplier"), values, strict=True)
            for column, index in name_cost_columns(name, self.keys).items()
        }

    def _compute_critic_loss(
        self, critic: Layers, hidden_state: Array | None, cost: Array, batch: RewardBatch
    ) -> tuple[Array, tuple[Array, Array | None]]:
        """Return the loss and, as auxiliary outputs, [T, N, K] advantages and the hidden state."""
        network, rollout = self.network, batch.rollout
        assert batch.actor
        normalizer, frozen_critic = batch.actor.normalizer, lax.stop_gradient(critic)
        cut, next_cut = batch.time_limit_cut or zeros(2, *rollout.reward.shape)
        inputs = network.encode_sequences(normalizer, rollout.observation, rollout.done)
        features, hidden_states = network.unroll(critic, inputs, hidden_state, "critic")
        value = _compute_values(critic, features, cut)
        frozen_value, hidden_states = lax.stop_gradient((value, hidden_states))

        def compute_bootstrap_value(time_index: Array) -> Array:
            observation, hidden_state, cut = jax.tree.map(
                lambda x: x[time_index, jnp.arange(len(time_index))],
                (rollout.next_observation, hidden_states, next_cut),
            )
            fields = network.encode(normalizer, observation)
            features, _ = network.step(frozen_critic, fields, hidden_state, "critic")
            return _compute_values(frozen_critic, features, cut)

        next_value = compute_next_values(
            frozen_value, rollout.terminated, rollout.truncated, compute_bootstrap_value
        )
        compute_advantage = partial(
            compute_gae,
            terminated=rollout.terminated,
            done=rollout.done,
            gamma=batch.gamma,
            gae_lambda=self.settings.gae_lambda,
            valid=rollout.valid,
        )
        advantage = jax.vmap(compute_advantage, -1, -1)(cost, frozen_value, next_value)
        final_hidden_state = jax.tree.map(
            lambda x: reset_hidden_state(x[-1], rollout.done[-1]), hidden_states
        )
        # This has the gradient of half the squared error to the lambda-return.
        return -(advantage * value).mean(), (advantage, final_hidden_state)

    def _step_critic(
        self, state: ConstraintState, gradients: Layers, mean_error: Array, remaining: Array
    ) -> ConstraintState:
        settings = self.settings
        decay = compute_decay(settings, remaining)
        gradients = clip_by_norm(gradients, compute_global_norm(gradients), settings.max_grad_norm)
        updates, optimizer = self.optimizer.update(gradients, state.optimizer)
        critic = apply_updates(state.critic, updates, type(settings).critic_learning_rate * decay)
        bias_step = settings.level_rate * decay * mean_error
        critic["head"] = critic["head"].at[-1, : len(self.keys)].add(bias_step)
        return state._replace(critic=critic, optimizer=optimizer)


def _compute_values(critic: Layers, features: Array, cut: Array) -> Array:
    value, slope = jnp.split(apply_head(critic, features), 2, -1)
    return value + cut[..., None] * slope


def _accumulate_costs(
    sums: Array, cost: Array, rollout: Rollout, gamma: Array | float
) -> tuple[Array, Array]:
    """Return `EpisodeCosts.sums` after the rollout, and after each step, [T, N, 2, K]."""
    discounts = jnp.array([1.0, gamma])[:, None]

    def add_step(sums: Array, step: tuple[Array, Array]) -> tuple[Array, Array]:
        sums = discounts * sums + step[0][:, None]
        return jnp.where(step[1][:, None, None], 0.0, sums), sums

    return lax.scan(add_step, sums, (cost, rollout.episode_done))
