"""Hindsight experience replay, HER (Andrychowicz et al., 2017), with the "future" strategy.

A stored step is relabeled with a goal achieved later in its episode. Only the env can compute the
new reward, so the algorithm samples steps before a rollout, the runner evaluates the env's goal
functions on them, and the next update trains on the result.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from steadyrl.algorithms import replay_buffer
from steadyrl.algorithms.reward_stage import RewardBatch, RewardStage, StageState
from steadyrl.numerics.reward_normalization import RewardTransform
from steadyrl.rollout import MetricDict, PackedObservation, RelabeledGoals, Rollout
from steadyrl.spaces.observations import Field

MAX_GOAL_HORIZON = 100  # in steps


class HindsightState(NamedTuple):
    """Statistics of the env's observed steps. All fields are float32 scalars."""

    enabled: Array  # 0 from the first step that the env's goal functions did not reproduce
    min_continuing: Array  # the lowest reward of a step that did not terminate
    max_continuing: Array
    max_terminal: Array  # the highest reward of a step that terminated

    @classmethod
    def init(cls) -> HindsightState:
        return cls(*jnp.array([1, jnp.inf, -jnp.inf, -jnp.inf], jnp.float32))

    def update(self, rollout: Rollout) -> HindsightState:
        """Update the statistics from `rollout`, which has the raw rewards of all devices."""
        assert rollout.hindsight
        valid, reward = True if rollout.valid is None else rollout.valid, rollout.reward
        continuing, terminal = ~rollout.terminated & valid, rollout.terminated & valid
        return HindsightState(
            self.enabled * rollout.hindsight.valid.all(),
            jnp.minimum(self.min_continuing, reward.min(where=continuing, initial=jnp.inf)),
            jnp.maximum(self.max_continuing, reward.max(where=continuing, initial=-jnp.inf)),
            jnp.maximum(self.max_terminal, reward.max(where=terminal, initial=-jnp.inf)),
        )

    def resolve_flags(self, relabeled: RelabeledGoals) -> RelabeledGoals:
        """Set the `valid` and `terminated` flags of relabeled steps.

        Without `compute_terminated`, a step terminates if its reward exceeds that of every observed
        non-terminal step. Until an observed step has terminated with such a reward, it must also
        exceed them by their whole range, as a success reward does and the maximum of a dense reward
        does not.
        """
        terminated = relabeled.terminated
        if terminated is None:
            reward_range = self.max_continuing - self.min_continuing
            margin = jnp.where(self.max_terminal > self.max_continuing, 0.0, abs(reward_range))
            terminated = relabeled.reward > self.max_continuing + margin
        valid = jnp.broadcast_to(self.enabled > 0, relabeled.time_index.shape)
        reward = jnp.where(valid, relabeled.reward, 0.0)
        return relabeled._replace(reward=reward, terminated=terminated & valid, valid=valid)


class HindsightRewards(RewardStage):
    """Decides which relabeled steps are used and which terminate. It needs the raw rewards."""

    name, metric_names = "hindsight", ("hindsight",)

    def init(self, num_envs: int) -> StageState:
        return StageState(HindsightState.init())

    def update(
        self, state: StageState, batch: RewardBatch
    ) -> tuple[StageState, RewardBatch, MetricDict]:
        statistics = state.replicated.update(batch.global_rollout)
        batch = batch.map_rollouts(
            lambda rollout: rollout._replace(hindsight=statistics.resolve_flags(rollout.hindsight))
        )
        return StageState(statistics), batch, {"hindsight": statistics.enabled}


def sample_relabeling(
    buffer: replay_buffer.ReplayBuffer,
    achieved: Field,
    uniform: Array,
    newest_index: Array,
    usable_count: Array,
) -> RelabeledGoals:
    """Sample stored steps, each with a goal achieved later in the same episode.

    Args:
        achieved: The observation field that holds the achieved goal.
        uniform: [Q, N, 2] samples, which select the step and the goal.
        newest_index: Time index of the newest step.
        usable_count: Number of most recent steps to sample from.
    """
    batch_shape = uniform.shape[:2]
    env_index, uniform = _tile_env_indices(*batch_shape), uniform.reshape(-1, 2)
    age = replay_buffer.to_index(uniform[:, 0], usable_count)
    time_indices, stop = replay_buffer.get_windows(
        buffer, env_index, age, newest_index, MAX_GOAL_HORIZON
    )
    goal_offset = replay_buffer.to_index(uniform[:, 1], stop.at[:, -1].set(True).argmax(1) + 1)

    def get_achieved_goal(time_index: Array) -> Array:
        rows = (
            buffer.next_observation.bytes if achieved.in_bytes else buffer.next_observation.floats
        )
        return jnp.asarray(rows[env_index, time_index][:, achieved.columns]).reshape(
            *batch_shape, -1
        )

    step_index, goal_index = (
        time_indices[:, 0],
        (time_indices[:, 0] + goal_offset) % buffer.reward.shape[1],
    )
    info = (
        None
        if buffer.info is None
        else buffer.info[env_index, step_index].reshape(*batch_shape, -1)
    )
    valid = (
        None if buffer.valid is None else buffer.valid[env_index, step_index].reshape(batch_shape)
    )
    return RelabeledGoals(
        step_index.reshape(batch_shape),
        get_achieved_goal(step_index),
        get_achieved_goal(goal_index),
        info,
        valid=valid,
    )


def build_transitions(
    buffer: replay_buffer.ReplayBuffer,
    desired: Field,
    relabeled: RelabeledGoals,
    gamma: Array | float,
    reward_transform: RewardTransform,
) -> replay_buffer.Transitions:
    """Build 1-step transitions; n-step returns would include actions aimed at another goal.

    A step that is not `valid` keeps its original goal and reward.
    """
    time_index, valid = relabeled.time_index.ravel(), relabeled.valid.ravel()
    env_index = _tile_env_indices(*relabeled.time_index.shape)
    reward = reward_transform.apply(
        jnp.where(valid, relabeled.reward.ravel(), buffer.reward[env_index, time_index])
    )
    # An episode's last step can only get the goal it achieved, so its stored termination holds.
    terminated = relabeled.terminated.ravel() | buffer.terminated[env_index, time_index]
    batch = replay_buffer.gather_transitions(
        buffer, env_index, time_index, time_index, reward, jnp.where(terminated, 0.0, gamma)
    )

    def replace_goal(observation: PackedObservation) -> PackedObservation:
        goal = relabeled.goal.reshape(len(time_index), -1)
        return replace_desired_goal(
            observation, desired, jnp.where(valid[:, None], goal, desired.read(observation))
        )

    return batch._replace(
        observation=replace_goal(batch.observation),
        next_observation=replace_goal(batch.next_observation),
    )


def replace_desired_goal(
    observation: PackedObservation, desired: Field, goal: Array
) -> PackedObservation:
    """Return the [B, ...] observations with the `desired` field set to `goal`."""
    array_name = "bytes" if desired.in_bytes else "floats"
    rows = jnp.asarray(getattr(observation, array_name))
    return observation._replace(**{array_name: rows.at[:, desired.columns].set(goal)})


def _tile_env_indices(row_count: int, num_envs: int) -> Array:
    return jnp.tile(jnp.arange(num_envs), row_count)
