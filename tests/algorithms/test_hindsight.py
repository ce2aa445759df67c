import gymnasium as gym
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium.vector import SyncVectorEnv
from helpers import (
    SMALL_SETTINGS,
    assert_same_weights,
    collect_rollout,
    create_context,
    get_env_properties,
    train,
)
from toy_envs import BitFlipEnv, Reach

import steadyrl
from steadyrl import SettingsError
from steadyrl.algorithms import hindsight, replay_buffer

FAST_SAC_SETTINGS = SMALL_SETTINGS | {
    "algo": "sac",
    "rollout": 2,
    "minibatch": 16,
    "learning_starts": 0,
}


class StepIndexEnv(Reach):
    """The position is 100 * episode + step, so a goal identifies the step that achieved it."""

    episode = 0

    def reset(self, *, seed=None, options=None):
        self.episode = self.episode + 1 if seed is None else 0
        return super().reset(seed=seed)

    def get_observation(self):
        self.position = np.full(2, 100 * self.episode + self.t, "f")
        return super().get_observation()

    def step(self, action):
        observation, _, *rest = super().step(action)
        return observation, self.compute_reward(self.position, self.goal, {}), *rest


def test_goals_come_from_later_in_same_episode_across_buffer_wraparound():
    env_properties, full_rollout = (
        get_env_properties(StepIndexEnv),
        collect_rollout(StepIndexEnv, 36),
    )
    rollouts = [jax.tree.map(lambda x, t=t: x[t : t + 4], full_rollout) for t in range(0, 36, 4)]
    buffer = replay_buffer.create(rollouts[0], 6)
    # Steps 12 to 35 remain, and step 35 is adjacent to step 12 in the ring buffer.
    for inserted_count, rollout in enumerate(rollouts):
        buffer = replay_buffer.insert(buffer, rollout, inserted_count)
    newest_index, filled_count = replay_buffer.get_cursor(buffer, 4, 9)
    uniform = np.random.default_rng(0).random((4000, 1, 2), "f")
    goals = env_properties.spaces.goals
    proposal = jax.device_get(
        hindsight.sample_relabeling(buffer, goals.achieved, uniform, newest_index, filled_count)
    )
    pairs = set(zip(proposal.achieved[:, 0, 0], proposal.goal[:, 0, 0], strict=True))
    episodes = (range(103, 111), range(201, 211), range(301, 307))
    assert pairs == {(a, b) for stored in episodes for a in stored for b in stored if a <= b}

    relabeled = env_properties.probe_goals().functions.relabel(proposal, full_rollout)
    relabeled = relabeled._replace(terminated=np.zeros_like(relabeled.valid))
    batch = hindsight.build_transitions(
        buffer, goals.desired, relabeled, 0.9, create_context().reward_transform
    )
    achieved, goal = (field.read(batch.next_observation) for field in goals)
    np.testing.assert_array_equal(batch.reward, StepIndexEnv().compute_reward(achieved, goal, {}))
    np.testing.assert_array_equal(goals.desired.read(batch.observation), goal)
    assert set(batch.reward.tolist()) == {0, -1} and (batch.discount == np.float32(0.9)).all()


def test_her_is_enabled_only_if_compute_reward_matches_env_rewards():
    def get_relabeling_ratio(env, **settings):
        return train(env, 16, **FAST_SAC_SETTINGS | settings).config.algorithm.hindsight

    def make_vector_env():
        envs = SyncVectorEnv([Reach] * 4)
        envs.compute_reward = lambda *arguments: (
            reward_calls.append(1) or Reach().compute_reward(*arguments)
        )
        return envs

    def make_scaled_reward_env():
        return gym.wrappers.TransformReward(Reach(), lambda reward: 2 * reward)

    reward_calls = []
    assert (
        get_relabeling_ratio(lambda: gym.wrappers.TimeLimit(Reach(), 5))
        == get_relabeling_ratio(make_vector_env)
        == 0.75
        and reward_calls
    )
    assert get_relabeling_ratio(make_scaled_reward_env) == 0
    with pytest.raises(SettingsError, match="compute_reward"):
        get_relabeling_ratio(make_scaled_reward_env, hindsight=0.5)


@pytest.mark.learning
@pytest.mark.parametrize(
    ("env", "algo", "steps"), [(Reach, "sac", 4000), (BitFlipEnv, "dqn", 30_000)]
)
@pytest.mark.usefixtures("enable_optimizations")
def test_her_solves_tasks_that_plain_replay_does_not(env, algo, steps):
    settings = {"algo": algo, "gamma": 0.9, "eval_episodes": 50, "minibatch": 64}
    with_her, without_her = (
        train(env, steps, **settings | x).summary for x in ({}, {"hindsight": 0})
    )
    assert with_her["success_rate"] > 0.85 > 0.5 > without_her["success_rate"]


class ReachJaxEnv:
    observation_space, action_space = Reach.observation_space, Reach.action_space

    def reset(self, key):
        return (start := jnp.array([[0.0, 0], [1, 1]])), self.get_observation(start)

    def get_observation(self, state):
        return {"achieved_goal": state[0], "desired_goal": state[1]}

    def compute_reward(self, achieved, desired, info):
        return -1.0 * (abs(achieved - desired).max(-1) > 0.1)

    def step(self, key, state, action):
        state = state.at[0].add(0.2 * action)
        return (
            state,
            self.get_observation(state),
            self.compute_reward(*state, {}),
            False,
            abs(state[0, 0]) > 0.5,
        )


def test_her_matches_across_runners_and_resumes_exactly():
    settings = FAST_SAC_SETTINGS | {"optimizer": "sgd", "learning_rate": 0.01, "steps": 160}
    reference_run = train(ReachJaxEnv(), **settings)
    assert reference_run.config.algorithm.hindsight == 0.75
    assert_same_weights(reference_run, train(ReachJaxEnv(), backend="gymnasium", **settings), 1e-4)
    with steadyrl.Trainer(ReachJaxEnv(), out="run", progress=False, **settings) as trainer:
        trainer.advance(80)
    assert_same_weights(reference_run, steadyrl.resume("run", env=ReachJaxEnv(), progress=False))
    assert train(Reach, devices=2, **settings).steps == 160
