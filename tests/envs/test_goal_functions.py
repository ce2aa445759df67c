"""Hindsight relabeling uses only the env's own reward function, and reports when it cannot."""

import gymnasium as gym
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium.vector import SyncVectorEnv
from helpers import SMALL_SETTINGS, assert_same_weights, train
from toy_envs import BitFlipEnv, EffortEnv, Reach

import steadyrl
from steadyrl import SettingsError

SAC_SETTINGS = SMALL_SETTINGS | {
    "algo": "sac",
    "rollout": 2,
    "minibatch": 16,
    "learning_starts": 0,
}


def train_sac(env, steps=64, **settings):
    return train(env, steps, **SAC_SETTINGS | settings)


def get_relabeled_fraction(run):
    """Return the `hindsight` column of the metrics, or [0] for a run without relabeling."""
    return run.metrics().get("hindsight", np.zeros(1))


class SuccessBonus(gym.Wrapper):
    def step(self, action):
        observation, reward, *rest = self.env.step(action)
        return observation, reward or 10.0, *rest


class ScaleGoals(gym.ObservationWrapper):
    def observation(self, observation):
        return {key: value * 0.9 for key, value in observation.items()}


@pytest.mark.parametrize(
    ("env", "cause"),
    [
        (lambda: SuccessBonus(Reach()), "changes the reward for a success"),
        (lambda: SyncVectorEnv([lambda: SuccessBonus(Reach())] * 4), "reward for a success"),
        (lambda: ScaleGoals(Reach()), "changes the goals"),
        (lambda: gym.wrappers.FlattenObservation(Reach()), "needs the keys achieved_goal"),
        (
            lambda: gym.wrappers.TransformReward(Reach(), lambda x: 2 * x),
            "returns -1 for .* was -2",
        ),
    ],
)
def test_wrapper_that_changes_rewards_or_goals_disables_hindsight(env, cause, capsys):
    with pytest.raises(SettingsError, match=cause):
        train_sac(env, hindsight=0.5)
    with steadyrl.Trainer(env, progress=False, **SAC_SETTINGS):
        assert "Hindsight is off, because" in capsys.readouterr().err
    messages = steadyrl.check(env, steps=50).remarks
    (message,) = (message for message in messages if message.topic == "hindsight")
    assert message.level == "warning"


def test_compute_reward_receives_per_step_info_in_workers_and_after_resume():
    class CheckingEnv(EffortEnv):
        def compute_reward(self, achieved, desired, infos):
            efforts = [info["cost"]["effort"] for info in infos]
            np.testing.assert_allclose(efforts, achieved[:, 0], atol=0.01)
            return super().compute_reward(achieved, desired, infos)

    single, parallel = (
        train_sac(CheckingEnv, 160, workers=worker_count) for worker_count in (1, 2)
    )
    assert_same_weights(single, parallel)
    resumed = steadyrl.resume(parallel, env=CheckingEnv, steps=320, progress=False)
    assert (get_relabeled_fraction(resumed) == 1).all()
    assert (get_relabeled_fraction(train_sac(SyncVectorEnv([CheckingEnv] * 4), 160)) == 1).all()


class EffortJaxEnv:
    observation_space, action_space = Reach.observation_space, Reach.action_space
    hidden_penalty = 0.0

    def reset(self, key):
        return jnp.zeros(3), {"achieved_goal": jnp.zeros(2), "desired_goal": jnp.ones(2)}

    def compute_reward(self, achieved, desired, info):
        return -1.0 * (abs(achieved - desired).max() > 0.1) - info["effort"]

    def step(self, key, state, action):
        state, info = state + jnp.append(0.2 * action, 1), {"effort": abs(action).sum()}
        reward = self.compute_reward(state[:2], jnp.ones(2), info)
        reward -= self.hidden_penalty * (state[2] == 25)
        observation = {"achieved_goal": state[:2], "desired_goal": jnp.ones(2)}
        return state, observation, reward, False, state[2] == 30, info


class RarePenaltyJaxEnv(EffortJaxEnv):
    hidden_penalty = 5.0


class RarePenaltyEnv(Reach):
    """Step 25, which the probe does not reach, has a penalty that `compute_reward` omits."""

    def step(self, action):
        observation, reward, _, _, info = super().step(action)
        return observation, reward - 5 * (self.t == 25), False, self.t == 30, info


@pytest.mark.parametrize("env", [RarePenaltyEnv, RarePenaltyJaxEnv])
def test_reward_mismatch_disables_hindsight_permanently(env, capsys):
    run = train_sac(env, 160, log_every=8)
    assert get_relabeled_fraction(run).tolist() == [1] * 12 + [0] * 8
    assert capsys.readouterr().err.count("Hindsight is off by step") == 1
    assert not get_relabeled_fraction(steadyrl.resume(run, steps=200))[20:].any()


def test_goal_on_success_threshold_does_not_disable_hindsight():
    class ThresholdEnv(Reach):
        """Every step succeeds by a margin of 1e-12 in float64, which float32 cannot resolve."""

        point = gym.spaces.Box(-2, 2, (2,), np.float64)
        observation_space = gym.spaces.Dict(achieved_goal=point, desired_goal=point)

        def step(self, action):
            self.t, self.goal = self.t + 1, self.np_random.uniform(-1, 1, 2)
            self.position = self.goal + np.array([self.radius - 1e-12, 0])
            observation = self.get_observation()
            reward = self.compute_reward(self.position, self.goal, {})
            return observation, reward, False, self.t == 10, {}

    assert (get_relabeled_fraction(train_sac(ThresholdEnv)) == 1).all()


class AssertingEnv(Reach):
    def compute_reward(self, achieved, desired, info):
        assert achieved.shape == (2,)
        return super().compute_reward(achieved, desired, info)


class InfoGetEnv(Reach):
    def compute_reward(self, achieved, desired, info):
        return super().compute_reward(achieved, desired, info) - info.get("penalty", 0.0)


class TwoParameterEnv(Reach):
    def compute_reward(self, achieved, desired):
        raise AssertionError("only hindsight may call this")

    def step(self, action):
        self.t, self.position = self.t + 1, (self.position + 0.4 * action).clip(-2, 2)
        reward = Reach.compute_reward(self, self.position, self.goal, {})
        return self.get_observation(), reward, False, self.t == 10, {}


class WorkingTwoParameterEnv(TwoParameterEnv):
    def compute_reward(self, achieved, desired):
        return Reach.compute_reward(self, achieved, desired, {})


@pytest.mark.parametrize("env", [AssertingEnv, InfoGetEnv, WorkingTwoParameterEnv])
def test_all_compute_reward_signatures_give_identical_params(env):
    assert_same_weights(train_sac(env), train_sac(Reach), 1e-6)


def test_algorithm_without_hindsight_warns_and_never_calls_compute_reward(capsys):
    with steadyrl.Trainer(TwoParameterEnv, **SMALL_SETTINGS):
        assert "without hindsight, which a2c lacks. --algo sac" in capsys.readouterr().err


def test_relabeled_success_terminates_like_observed_success():
    class PositiveBitFlipEnv(BitFlipEnv):
        size, compute_terminated = 4, None
        observation_space = gym.spaces.Dict(
            dict.fromkeys(("achieved_goal", "desired_goal"), gym.spaces.MultiBinary(4))
        )
        action_space = gym.spaces.Discrete(4)

        def compute_reward(self, achieved, desired, info):
            return 1.0 * (achieved == desired).all(-1)

        def step(self, action):
            observation, reward, _, truncated, info = super().step(action)
            return observation, reward, reward == 1, truncated, info

    settings = {"algo": "dqn", "rollout": 1, "target_every": 50, "learning_rate": 0.01}
    policy = train(
        PositiveBitFlipEnv, 8000, **SMALL_SETTINGS | settings | {"learning_starts": 0}
    ).policy
    values = [policy.predict(PositiveBitFlipEnv().reset(seed=seed)[0]).value for seed in range(30)]
    assert np.mean(values) > 0.3 and max(values) < 1.3  # the best return is 1


@pytest.mark.parametrize(
    ("continuing", "terminal", "relabeled", "expected"),
    [
        ([0, 0], [], [0, 1], [False, True]),  # a sparse reward, before any observed success
        ([0, 1], [], [0, 1], [False, False]),  # an observed success did not terminate
        ([0.1, 0.9], [], [0.5, 1], [False, False]),  # a dense reward
        ([-9, -1], [-0.5], [-2, -0.6], [False, True]),  # a dense reward that ends near the goal
        ([-1, 0], [-100], [-1, 0], [False, False]),  # only a crash terminates
    ],
)
def test_termination_of_relabeled_steps_is_inferred_from_observed_steps(
    continuing, terminal, relabeled, expected
):
    from steadyrl.algorithms.hindsight import HindsightState
    from steadyrl.rollout import RelabeledGoals, Rollout

    proposal = RelabeledGoals(
        np.zeros(2), None, None, None, jnp.float32(relabeled), None, jnp.ones(2)
    )
    terminated = jnp.array([False] * len(continuing) + [True] * len(terminal))
    rollout = Rollout(None, None, jnp.float32(continuing + terminal), terminated, None, None)
    state = HindsightState.init().update(rollout._replace(hindsight=proposal))
    assert state.resolve_flags(proposal).terminated.tolist() == expected
