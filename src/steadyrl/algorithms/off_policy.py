"""The base of DQN and SAC: insert each rollout into a replay buffer, then train on samples."""

import math
from abc import abstractmethod
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from steadyrl.algorithms import frame_buffer, hindsight, replay_buffer
from steadyrl.algorithms.base import Algorithm, TrainState, UpdateContext
from steadyrl.algorithms.reward_stage import Collectives, RewardStage
from steadyrl.policy.heads import Params
from steadyrl.rollout import MetricDict, RelabeledGoals, Rollout
from steadyrl.settings.algorithms import ReplaySettings


class OffPolicyAlgorithm[S: ReplaySettings](Algorithm[S]):
    @abstractmethod
    def init_state(self, params: Params) -> Any: ...

    @abstractmethod
    def apply_gradient_step(
        self, train_state: TrainState, batch: replay_buffer.Transitions, context: UpdateContext
    ) -> tuple[TrainState, MetricDict]:
        """Take one gradient step. `context.decay` is 0 until `learning_starts`."""

    def estimate_memory(self, row_bytes: int) -> dict[str, int]:
        """Add the replay buffer three times: the current state, the next state and a checkpoint."""
        step_bytes, image_bytes = 2 * row_bytes, self.network.spaces.observations.widths[1]
        if frames := self.settings.frames:
            step_bytes += (
                int(image_bytes * (1 + frame_buffer.EXTRA_CAPACITY) / frames) - 2 * image_bytes
            )
        return super().estimate_memory(row_bytes) | {
            "buffer": 3 * self.settings.buffer * step_bytes
        }

    def init(self, params: Params, template: Rollout) -> TrainState:
        buffer = replay_buffer.create(
            template, self._capacity // self.settings.rollout, self.settings.frames
        )
        return TrainState(params, self.init_state(params), buffer)

    @property
    def _capacity(self) -> int:
        """The replay buffer's capacity in steps per env."""
        return math.ceil(self.settings.buffer / self.settings.batch_size) * self.settings.rollout

    def prefill(
        self, per_env: replay_buffer.ReplayBuffer, rollouts: Rollout
    ) -> replay_buffer.ReplayBuffer:
        return lax.scan(
            lambda buffer, inputs: (replay_buffer.insert(buffer, *inputs), None),
            per_env,
            (rollouts, jnp.arange(self.settings.prefilled_update_count)),
        )[0]

    @property
    def _max_frames_per_update(self) -> int:
        return 2 * self.settings.rollout * self.settings.frames

    def restore(
        self, per_env: replay_buffer.ReplayBuffer, update_count: int
    ) -> replay_buffer.ReplayBuffer:
        settings, stored_capacity = self.settings, per_env.reward.shape[1]
        step_count = (update_count + self.settings.prefilled_update_count) * settings.rollout
        if stored_capacity != self._capacity and step_count > min(stored_capacity, self._capacity):
            stored_size = stored_capacity * settings.num_envs
            raise ValueError(
                f"its replay buffer holds {stored_size:,} steps, not {settings.buffer:,}"
            )
        frame_capacity = frame_buffer.get_initial_capacity(
            self._capacity, settings.rollout, settings.frames
        )
        return replay_buffer.resize(per_env, self._capacity, frame_capacity)

    def count_storable_updates(self, per_env: replay_buffer.ReplayBuffer) -> Array | None:
        if per_env.frame_buffer is None:
            return None
        free_frames = per_env.frame_buffer.frames.shape[1] - per_env.frame_buffer.count_used(
            per_env.observation.bytes
        )
        return free_frames // self._max_frames_per_update

    def grow(
        self, per_env: replay_buffer.ReplayBuffer, update_count: int
    ) -> replay_buffer.ReplayBuffer:
        """Grow to the extrapolated frame count of a full buffer, since each resize recompiles."""
        assert per_env.frame_buffer
        used_frames = int(per_env.frame_buffer.count_used(per_env.observation.bytes))
        step_count = min(max(update_count, 1) * self.settings.rollout, self._capacity)
        frame_capacity = int(
            used_frames * self._capacity / step_count * (1 + frame_buffer.EXTRA_CAPACITY)
        )
        return replay_buffer.resize(
            per_env, self._capacity, frame_capacity + self._max_frames_per_update
        )

    def truncate_episodes(self, train_state: TrainState, update_count: Array) -> TrainState:
        buffer = train_state.per_env
        inserted_count = update_count + self.settings.prefilled_update_count
        newest_index, _ = replay_buffer.get_cursor(buffer, self.settings.rollout, inserted_count)
        truncated = buffer.truncated.at[:, newest_index].set(True)
        return train_state._replace(per_env=buffer._replace(truncated=truncated))

    def create_reward_stages(self, collectives: Collectives) -> list[RewardStage]:
        stages = super().create_reward_stages(collectives)
        return [hindsight.HindsightRewards(), *stages] if self.settings.hindsight else stages

    def sample_relabeling(
        self, train_state: TrainState, update_count: Array, key: Array
    ) -> RelabeledGoals | None:
        settings, buffer, goals = self.settings, train_state.per_env, self.network.spaces.goals
        if not (settings.hindsight and goals):
            return None
        newest_index, filled_count = replay_buffer.get_cursor(
            buffer, settings.rollout, update_count + self.settings.prefilled_update_count
        )
        # Exclude the oldest steps, which the next rollout overwrites.
        usable_count = jnp.minimum(filled_count, buffer.reward.shape[1] - settings.rollout)
        samples_per_env = math.ceil(settings.hindsight * settings.minibatch / settings.num_envs)
        uniform = jax.random.uniform(
            key, (settings.gradient_steps * samples_per_env, len(buffer.reward), 2)
        )
        return hindsight.sample_relabeling(
            buffer, goals.achieved, uniform, newest_index, usable_count
        )

    def update(
        self, train_state: TrainState, rollout: Rollout, context: UpdateContext
    ) -> tuple[TrainState, MetricDict]:
        settings, goals = self.settings, self.network.spaces.goals
        inserted_count = context.update_count + self.settings.prefilled_update_count + 1
        assert context.bonus is None, "a replay buffer does not store a reward stage's bonus"
        buffer = replay_buffer.insert(train_state.per_env, rollout, inserted_count - 1)
        newest_index, filled_count = replay_buffer.get_cursor(
            buffer, settings.rollout, inserted_count
        )
        has_started = inserted_count >= math.ceil(settings.learning_starts / settings.batch_size)
        context = context._replace(decay=context.decay * has_started)
        # Each device samples its shard of the minibatch from its own envs.
        sample_size = math.ceil(settings.minibatch * len(buffer.reward) / settings.num_envs)
        gradient_steps, gamma = settings.gradient_steps, context.gamma
        reward_transform = context.reward_transform
        relabeled_batches = jax.tree.map(
            lambda x: x.reshape(gradient_steps, len(x) // gradient_steps, *x.shape[1:]),
            rollout.hindsight,
        )
        sample_size = max(
            sample_size - (relabeled_batches.time_index[0].size if relabeled_batches else 0), 1
        )

        def train_on_minibatch(
            train_state: TrainState, inputs: tuple[Array, Array, Any]
        ) -> tuple[TrainState, MetricDict]:
            uniform, key, relabeled = inputs
            batch = replay_buffer.sample(
                buffer,
                uniform,
                newest_index,
                filled_count,
                settings.n_step,
                gamma,
                reward_transform,
            )
            if relabeled and goals:
                relabeled_transitions = hindsight.build_transitions(
                    buffer, goals.desired, relabeled, gamma, reward_transform
                )
                batch = jax.tree.map(
                    lambda *parts: jnp.concatenate(parts), batch, relabeled_transitions
                )
            return self.apply_gradient_step(train_state, batch, context._replace(key=key))

        uniform = jax.random.uniform(context.key, (gradient_steps, sample_size, 2))
        inputs = (
            uniform,
            jax.random.split(jax.random.fold_in(context.key, 1), gradient_steps),
            relabeled_batches,
        )
        train_state, step_metrics = lax.scan(
            train_on_minibatch, train_state._replace(per_env=None), inputs
        )
        return train_state._replace(per_env=buffer), {
            name: jnp.mean(x) for name, x in step_metrics.items()
        }
