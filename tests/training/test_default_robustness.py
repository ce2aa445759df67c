"""The default settings on envs with unnormalized observations, rewards and actions."""

import shlex
from functools import partial

import numpy as np
import onnxruntime
import pytest
from gymnasium.spaces import Box, Discrete
from gymnasium.vector import SyncVectorEnv
from helpers import train, train_small
from simulators import CueEnv

import steadyrl
from steadyrl.cli import main
from steadyrl.numerics.reward_normalization import OutlierPenalty

pytestmark = pytest.mark.slow


class BoardEnv(CueEnv):
    observation_space = Box(0, 255, (8, 8, 1), np.uint8)

    def get_observation(self):
        board = np.zeros((8, 8, 1), np.uint8)
        board[tuple((4 + 3.99 * self.x).astype(int))] = 1
        return board


class TimestampEnv(CueEnv):
    observation_space, seed_offset = Box(0, np.inf, (1,), np.float64), 0

    def get_observation(self):
        return np.array([1.7e9 + 30 * float(self.x[0])])

    def reset(self, *, seed=None, options=None):
        return super().reset(seed=seed + self.seed_offset if seed else seed)


class PenaltyEnv(CueEnv):
    action_space, penalty_size = Discrete(3), 1000

    def get_reward(self, action):
        return -self.penalty_size if action == 2 else super().get_reward(action)


class OffsetActionEnv(CueEnv):
    action_space, length = Box(10, 20, (1,)), 1

    def get_reward(self, action):
        return -(float(action[0] - 17) ** 2)


class LongEpisodeEnv(CueEnv):
    """The correct action is inverted halfway through a long episode."""

    length = 2000

    def get_observation(self):
        return np.array([self.x[0], self.t >= 1000], np.float32)

    def get_reward(self, action):
        return float(action == ((self.x[0] > 0) != (self.t >= 1000)))


@pytest.mark.learning
def test_uint8_observations_are_normalized_by_variance_not_by_bounds():
    assert train(BoardEnv, 10_000, eval_episodes=10).eval_return > 19.5


@pytest.mark.parametrize("env", [TimestampEnv, lambda: SyncVectorEnv([TimestampEnv] * 4)])
def test_large_observation_offset_keeps_precision_after_load_export_and_resume(env):
    run = train_small(env, 6000, learning_rate=0.02, eval_episodes=10)
    assert run.eval_return > 19
    timestamps = 1.7e9 + np.array([[-8.0], [8.0]])
    assert steadyrl.load(run).act(timestamps).tolist() == [0, 1]
    session = onnxruntime.InferenceSession(steadyrl.export(run, "policy.onnx"))
    assert session.run(None, {"observation": timestamps})[0].tolist() == [0, 1]

    class ShiftedStartEnv(TimestampEnv):
        """Has a different first observation, which must not replace the stored origin."""

        def reset(self, *, seed=None, options=None):
            return super().reset(seed=4 if seed == 0 else seed)

    origin = run.policy.network.spaces.origin
    assert steadyrl.evaluate(run, ShiftedStartEnv).mean > 19
    assert train_small(ShiftedStartEnv, start_from=run).policy.network.spaces.origin == origin
    resumed = steadyrl.resume(run, env=ShiftedStartEnv, steps=6100, progress=False)
    assert resumed.eval_return > 19 and resumed.policy.network.spaces.origin == origin


@pytest.mark.learning
@pytest.mark.parametrize("penalty_size", [1000, 1e6])
def test_outlier_penalty_does_not_prevent_learning_from_small_rewards(penalty_size):
    assert (
        train(partial(PenaltyEnv, penalty_size=penalty_size), 50_000, eval_episodes=20).eval_return
        > 19.5
    )


def test_only_frequent_outlier_penalties_are_clipped():
    def clip_penalties(first_rewards, later_rewards):
        penalty = OutlierPenalty(*np.zeros(3)).update(np.array(first_rewards, "f"), True)
        rewards = np.array(later_rewards, "f")
        return penalty.update(rewards, False).clip(rewards).tolist()

    assert clip_penalties([-1000, 1, 0, 0], [-1000, 1]) == pytest.approx([-12, 1])
    assert clip_penalties([-1000, *[1] * 999], [-1000, 1]) == [-1000, 1]  # rare in the first batch
    assert clip_penalties([0, 1], [-1000, 1]) == [-1000, 1]  # absent from the first batch
    assert clip_penalties([-1000, 1], [-1000, -50]) == [-1000, -50]  # not an outlier


@pytest.mark.learning
def test_short_run_finds_optimal_action_inside_bounds():
    assert train(OffsetActionEnv, 10_000).policy.act([0.0, 0.0])[0] == pytest.approx(17, abs=0.5)


@pytest.mark.learning
def test_suggested_command_fixes_run_without_completed_episodes():
    run = train(f"{__file__}:LongEpisodeEnv", 6400)
    (finding,) = steadyrl.diagnose(run)
    assert finding.cause == "no episode ended" and run.eval_return < 1700
    assert main(shlex.split(finding.command)[1:]) == 0
    assert run.eval_return > 1900


def test_diagnose_reports_horizon_shorter_than_episode(write_synthetic_run):
    long_episodes = {"episode_length": 1000, "episode_return": 30, "noise": 2, "continuous": True}
    finding, *_ = steadyrl.diagnose(
        write_synthetic_run("early-reward", late_reward=0.002, **long_episodes)
    )
    assert finding.cause == "horizon too short" and "--gamma 0.9999" in finding.command
    findings = steadyrl.diagnose(
        write_synthetic_run("uniform-reward", late_reward=0.03, **long_episodes)
    )
    assert "horizon too short" not in [finding.cause for finding in findings]


def test_late_reward_averages_steps_beyond_the_horizon():
    class DecreasingRewardEnv(CueEnv):
        def get_reward(self, action):
            return 5.0 if self.t < 8 else 2.0

    late_reward = train_small(DecreasingRewardEnv, 640, gamma=0.875).metrics()["late_reward"]
    assert set(late_reward[np.isfinite(late_reward)]) == {2}
