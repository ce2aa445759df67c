"""PPO (Schulman et al., 2017): A2C's gradient step on minibatches, with a clipped objective."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from steadyrl.algorithms.a2c import A2CAlgorithm
from steadyrl.algorithms.base import TrainState, UpdateContext
from steadyrl.rollout import MetricDict, Rollout
from steadyrl.settings import PPO


class PPOAlgorithm(A2CAlgorithm[PPO]):
    settings_class = PPO
    metric_names = (*A2CAlgorithm.metric_names, "clip_fraction")

    def estimate_memory(self, row_bytes: int) -> dict[str, int]:
        """Add the forward pass over the whole rollout, which stores no activations for backprop."""
        multiplier = 1 + self.settings.batch_size // 2 // self.settings.gradient_batch_size
        return {
            name: size * multiplier for name, size in super().estimate_memory(row_bytes).items()
        }

    def compute_objective(self, ratio: Array, advantage: Array) -> tuple[Array, MetricDict]:
        clipped_ratio = ratio.clip(1 - self.settings.clip, 1 + self.settings.clip)
        objective = jnp.minimum(ratio * advantage, clipped_ratio * advantage)
        return objective, {"clip_fraction": (clipped_ratio != ratio).mean()}

    def update(
        self, train_state: TrainState, rollout: Rollout, context: UpdateContext
    ) -> tuple[TrainState, MetricDict]:
        settings = self.settings
        train_state, batch, advantage_metrics = self.estimate_advantages(
            train_state, rollout, context
        )
        # Recurrent networks need whole sequences; otherwise single steps are shuffled.
        if not self.network.recurrent:
            batch = jax.tree.map(lambda x: x.reshape(1, batch.target.size, *x.shape[2:]), batch)
        sequence_count = batch.target.shape[1]
        minibatch_count = min(max(settings.batch_size // settings.minibatch, 1), sequence_count)

        def sample_minibatch_indices(key: Array) -> Array:
            """Return [minibatch_count, size] shuffled indices. Each epoch drops its remainder."""
            used_count = sequence_count - sequence_count % minibatch_count
            permutation = jax.random.permutation(key, sequence_count)
            return permutation[:used_count].reshape(minibatch_count, -1)

        def select_minibatch(tree: Any, indices: Array) -> Any:
            return jax.tree.map(lambda x: x[:, indices], tree)

        def train_on_minibatch(
            train_state: TrainState, minibatch: tuple[Array, Array]
        ) -> tuple[TrainState, MetricDict]:
            indices, advantage = minibatch
            return self.apply_gradient_step(
                train_state, select_minibatch(batch, indices)._replace(advantage=advantage), context
            )

        minibatch_indices = jax.vmap(sample_minibatch_indices)(
            jax.random.split(context.key, settings.epochs)
        )
        minibatch_indices = minibatch_indices.reshape(settings.epochs * minibatch_count, -1)
        # Standardize all minibatches at once, so that each gradient step needs one collective
        # instead of three.
        advantages = jax.vmap(
            lambda indices: self.standardize_advantages(
                *select_minibatch((batch.advantage, batch.valid), indices)
            )
        )(minibatch_indices)
        train_state, step_metrics = lax.scan(
            train_on_minibatch, train_state, (minibatch_indices, advantages)
        )
        # Report the KL divergence of the whole update, not of each gradient step.
        kl = self.compute_kl(batch.behavior_policy, train_state.params["actor"], batch)
        mean_metrics = {name: jnp.mean(values) for name, values in step_metrics.items()}
        return train_state, advantage_metrics | mean_metrics | {"kl": kl}
