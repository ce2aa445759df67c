"""A third-party algorithm for tests: regression on the reward of each action."""

from dataclasses import dataclass
from typing import ClassVar

import jax
import jax.numpy as jnp

from steadyrl.algorithms.base import Algorithm, TrainState
from steadyrl.numerics.optimizers import apply_updates
from steadyrl.policy.heads import Head
from steadyrl.settings import AlgorithmSettings
from steadyrl.settings.schema import setting


class CostHead(Head):
    """A head whose outputs are costs, so the lowest output is the most probable action."""

    name = "costs"

    def compute_distribution(self, actor, features, mask):
        policy = super().compute_distribution(actor, features, mask)
        return policy._replace(logits=-policy.logits)


@dataclass(frozen=True, kw_only=True)
class Bandit(AlgorithmSettings):
    name: ClassVar = "bandit"
    heads: ClassVar = {"costs": {}}
    search: ClassVar = {"temperature": [0.5, 2.0]}

    temperature: float = setting(1.0, "scales the exploration noise", traced=True)


class BanditAlgorithm(Algorithm):
    settings_class, new_heads, metric_names = Bandit, (CostHead,), ("reward_loss",)

    def init(self, params, template):
        return TrainState(params, self.optimizer.init(params), None)

    def explore(self, *inputs):
        return self.settings.temperature * super().explore(*inputs)

    def update(self, train_state, rollout, context):
        inputs = self.network.encode_sequences(
            context.normalizer, rollout.observation, rollout.done
        )

        def compute_loss(params):
            features, _ = self.network.unroll(params["actor"], inputs, None)
            policy = self.head.compute_distribution(params["actor"], features, None)
            predicted_reward = policy.gather_selected(policy.logits, rollout.action)
            return jnp.mean(
                (predicted_reward - context.reward_transform.apply(rollout.reward)) ** 2
            )

        reward_loss, gradients = jax.value_and_grad(compute_loss)(train_state.params)
        updates, state = self.optimizer.update(self.all_reduce_mean(gradients), train_state.state)
        params = apply_updates(train_state.params, updates, self.settings.learning_rate)
        return TrainState(params, state, None), {"reward_loss": reward_loss}
