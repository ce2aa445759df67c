import json
import shutil
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from helpers import FAST_COMPILE_SETTINGS, TOY_ENVS_FILE, to_flags, train_small
from toy_envs import SignEnv, ToyEnv

import steadyrl
from steadyrl import EnvError, Evaluation, SettingsError
from steadyrl.cli import main

CONTROLLERS = """
def predict_sign(observation):
    return int(observation[0] > 0)

def predict_wrongly(observation):
    return int(observation[0] <= 0)
"""


def predict_sign(observation):
    return int(observation[0] > 0)


class EchoEnv(ToyEnv):
    """Rewards an action that equals a float64 observation exactly."""

    observation_space = Dict({"x": Box(-1, 2, (1,), np.float64), "id": Discrete(2)})
    action_space, length = Box(-1, 2, (1,), np.float64), 3

    def get_observation(self):
        self.x = self.np_random.uniform(-1, 2, 1)
        return {"x": self.x, "id": 0}

    def get_reward(self, action):
        return float(action[0] == self.x[0])


class Counter:
    """Takes action 1 in the first two steps of each episode."""

    def reset(self):
        self.count = 0

    def act(self, observation):
        self.count += 1
        return self.count <= 2


class RandomLengthEnv(ToyEnv):
    def reset(self, **options):
        results = super().reset(**options)
        self.length = self.np_random.integers(3, 9)
        return results

    def get_reward(self, action):
        return float(action)


class OneLegalEnv(ToyEnv):
    action_space, length = Discrete(3, start=5), 4

    def action_masks(self):
        return np.arange(3) == self.t % 3

    def get_reward(self, action):
        return float(action)


@pytest.fixture
def controller_file(tmp_path):
    (path := tmp_path / "controllers.py").write_text(CONTROLLERS)
    return path


@pytest.mark.parametrize("env", [EchoEnv, lambda: SyncVectorEnv([EchoEnv] * 3)])
def test_controller_gets_exact_observations_and_env_gets_exact_actions(env):
    assert steadyrl.evaluate(lambda observation: observation["x"], env).returns == (3,) * 10


@pytest.mark.parametrize("controller", [Counter, Counter()])
@pytest.mark.parametrize("mode", [None, *AutoresetMode])
def test_stateful_controller_is_reset_for_each_episode_and_not_shared(controller, mode):
    def make_env():
        return (
            SyncVectorEnv([RandomLengthEnv] * 3, autoreset_mode=mode) if mode else RandomLengthEnv()
        )

    result = steadyrl.evaluate(controller, make_env, episodes=7)
    assert result.returns == (2,) * 7 and len(set(result.lengths)) > 1


def test_controller_gets_the_mask_if_it_has_that_parameter():
    result = steadyrl.evaluate(lambda observation, mask: 5 + mask.argmax(), OneLegalEnv)
    assert result.mean == 5 + 6 + 7 + 5


def test_action_of_a_box_is_clipped_and_converted():
    env = ToyEnv(action_space=Box(0, 9, (2,), np.int32), get_reward=lambda x: x.sum() * x.itemsize)
    assert steadyrl.evaluate(lambda _: [2.6, 50], env).mean == (3 + 9) * 4


@pytest.mark.parametrize(
    ("controller", "env", "error", "message"),
    [
        (lambda _: 2, SignEnv, EnvError, r"returned 2, but action must be in Discrete\(2\)"),
        (lambda _: None, EchoEnv, EnvError, "returned None, but action must be in"),
        (lambda _: [1, 2], EchoEnv, EnvError, r"needs shape \(1,\)"),
        (lambda _: 5, OneLegalEnv, EnvError, "returned 5, which the action mask forbids"),
        (lambda env, observation: 0, SignEnv, SettingsError, "function of one observation"),
        (3, SignEnv, SettingsError, "or a controller, not 3"),
        (predict_sign, None, EnvError, "Specify --env"),
        ("plant.py", SignEnv, EnvError, "Add the controller's name"),
    ],
)
def test_invalid_controller_is_rejected(controller, env, error, message):
    with pytest.raises(error, match=message):
        steadyrl.evaluate(controller, env)


def test_difference_is_paired():
    returns = tuple(np.random.default_rng(0).normal(0, 100, 20).tolist())
    baseline = Evaluation(returns, (1,) * 20, True, 0, 10)
    improved = tuple(x + 1 + index % 3 / 10 for index, x in enumerate(returns))
    result = Evaluation(improved, (1,) * 20, True, 0, 10).pair_with(baseline)
    low, high = result.baseline_difference_interval
    assert 1 < low < result.baseline_difference < high < 1.2
    assert "the policy is better: +1.095" in str(result)
    assert "the policy is worse" in str(baseline.pair_with(result))
    assert "no clear difference" in str(baseline.pair_with(baseline))


@pytest.mark.parametrize(
    "env", ["Pendulum-v1", lambda: gym.make_vec("Pendulum-v1", 3, vectorization_mode="sync")]
)
def test_baseline_gets_the_episodes_of_the_policy(env):
    policy = steadyrl.load(Path(__file__).parent.parent / "fixtures/format-4/a2c")
    result = steadyrl.evaluate(policy, env, baseline=policy, episodes=13)
    assert result.baseline.returns == pytest.approx(result.returns, rel=1e-3)
    assert len(set(result.returns)) > 1


def test_eval_command_scores_a_controller_against_a_baseline(controller_file, capsys):
    names = [f"{controller_file}:{name}" for name in ("predict_sign", "predict_wrongly")]
    env = f"{TOY_ENVS_FILE}:SignEnv"
    assert main(["eval", names[0], "--env", env, "--baseline", names[1], "--json"]) == 0
    output = capsys.readouterr()
    result = json.loads(output.out)
    assert (result["eval_return"], result["baseline_return"]) == (4, 0)
    assert result["baseline_difference"] == 4 and "the policy is better" in output.err


def test_unbeaten_baseline_is_reported_everywhere(controller_file, capsys):
    flags = to_flags(**FAST_COMPILE_SETTINGS, steps=32, baseline=f"{controller_file}:predict_sign")
    flags += ["--learning-rate", "1e-12", "--eval-episodes", "40"]
    assert main(["train", f"{TOY_ENVS_FILE}:SignEnv", "--out", "run", *flags]) == 0
    output = capsys.readouterr()
    assert "Baseline 4 on the same seeds; the policy is worse" in output.out
    assert "baseline 4" in output.err
    run = steadyrl.Run("run")
    assert run.summary["baseline_difference"] == pytest.approx(run.eval_return - 4)
    finding = steadyrl.diagnose(run)[-1]
    assert finding.cause == "baseline not beaten" and "--demonstrations" in finding.command
    assert "the policy is worse" in steadyrl.report([run], "report.html").read_text()


def test_recorded_controller_runs_only_if_trusted(controller_file, tmp_path, monkeypatch):
    name = f"{controller_file}:predict_sign"
    run = train_small(SignEnv, 32, baseline=name)
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "another user"))
    controller_file.write_text(CONTROLLERS)
    with pytest.raises(EnvError, match=r"would run the controller .* add --baseline"):
        steadyrl.resume(run, env=SignEnv, steps=64)
    with pytest.raises(EnvError, match="would run the controller"):
        steadyrl.train(SignEnv, config=shutil.copy(run.path / "config.toml", "shared.toml"))
    assert (
        steadyrl.resume(run, env=SignEnv, steps=64, baseline=name).summary["baseline_return"] == 4
    )


def test_baseline_object_must_be_passed_again_on_resume():
    run = train_small(SignEnv, 32, baseline=lambda _: 0)
    with pytest.raises(EnvError, match="Pass it again: baseline="):
        steadyrl.resume(run, steps=64)
    assert steadyrl.resume(run, steps=64, baseline="").summary["baseline_return"] is None


def test_comparison_has_the_baseline(monkeypatch):
    monkeypatch.setattr("steadyrl.training.process_pool.count_cores", lambda: 1)
    comparison = steadyrl.compare(
        SignEnv,
        {"small": steadyrl.A2C(**FAST_COMPILE_SETTINGS)},
        seeds=2,
        steps=32,
        rate_factors="none",
        env_counts="none",
        baseline=predict_sign,
    )
    (row,) = comparison.rows
    assert row["baseline_difference"] == pytest.approx(row["score"] - 4)
    assert "small. Baseline: 4 on the same seeds" in str(comparison)
