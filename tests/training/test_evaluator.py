import shlex
import shutil
from dataclasses import replace

import numpy as np
import pytest
import scipy.stats
from gymnasium.spaces import Box
from helpers import SIMULATORS_FILE, assert_same_weights, get_env_properties, train_small
from simulators import CueEnv

import steadyrl
from steadyrl import EnvError, Evaluation, SettingsError
from steadyrl.cli import main
from steadyrl.intervals import compute_t_quantile
from steadyrl.storage import load_tensors
from steadyrl.training.advice import format_cost_advice


class LeakyEnv(CueEnv):
    """Has one noisy, informative feature. In training only, two others leak the correct action."""

    observation_space, is_eval = Box(-np.inf, np.inf, (3,)), False

    def get_observation(self):
        answer, (noise, first, second) = np.sign(self.x[0]), self.np_random.normal(size=3)
        leak = np.sign(second) if self.is_eval else answer
        return np.array([answer + noise, first, first + 0.2 * leak], np.float32)


@pytest.mark.slow
def test_overfitted_run_keeps_best_policy_and_reports_overfitting(capsys):
    settings = {"eval_env_kwargs": {"is_eval": True}, "eval_episodes": 50, "gamma": 0}
    run = train_small(f"{__file__}:LeakyEnv", 45_000, learning_rate=0.003, max_kl="inf", **settings)
    best = load_tensors(run.path / "best.safetensors", "policy")[1]
    assert best["step"] < 15_000 and best["eval_return"] > run.eval_return + 2
    assert run.metrics()["episode_return"][-1] > 18
    (finding,) = steadyrl.diagnose(run)
    assert finding.cause == "overfitting" and "will not help" in finding.advice
    assert main([*shlex.split(finding.command)[1:], "--episodes", "50"]) == 0
    assert f"{best['eval_return']:.4g} ±" in capsys.readouterr().out


def test_eval_env_determines_scores_without_affecting_training():
    baseline = train_small(CueEnv, env_kwargs={"bonus": 1})
    same_env = train_small(CueEnv, env_kwargs={"bonus": 1}, eval_env_kwargs={"length": 100})
    other = train_small(
        CueEnv, env_kwargs={"bonus": 1}, eval_env=lambda: CueEnv(reward_scale=0, bonus=-1)
    )
    assert_same_weights(baseline, same_env)
    assert same_env.eval_return > 100 and steadyrl.evaluate(same_env).lengths[0] == 100
    assert other.eval_return == other.summary["random_return"] == -20
    with pytest.raises(EnvError, match="eval_env="):
        steadyrl.resume(other, steps=512)
    resumed = steadyrl.resume(
        other, steps=512, eval_env=lambda: CueEnv(reward_scale=0), progress=False
    )
    assert resumed.eval_return == 0


def test_eval_env_with_different_spaces_is_rejected_before_training():
    with pytest.raises(SettingsError, match="observation space"):
        train_small(CueEnv, 10**7, eval_env="CartPole-v1")


def test_untrusted_eval_env_and_wrappers_are_rejected(tmp_path, monkeypatch):
    wrapper = "gymnasium.wrappers:TimeLimit(max_episode_steps=5)"
    eval_env_run = train_small(
        f"{SIMULATORS_FILE}:CueEnv", eval_env=f"{SIMULATORS_FILE}:PrintingEnv"
    )
    wrapped_run = train_small("CartPole-v1", wrappers=[wrapper])
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "another user"))
    with pytest.raises(EnvError, match="--eval-env"):
        steadyrl.resume(eval_env_run, env=f"{SIMULATORS_FILE}:CueEnv", steps=512)
    with pytest.raises(EnvError, match="PrintingEnv"):
        steadyrl.evaluate(eval_env_run)
    for function in (steadyrl.evaluate, steadyrl.resume, lambda x: steadyrl.record(x, "a.gif")):
        with pytest.raises(EnvError, match="--wrapper"):
            function(wrapped_run)
    assert main(["eval", str(wrapped_run.path), "--wrapper", wrapper]) == 0
    assert steadyrl.evaluate(wrapped_run).mean == 5


def test_interval_of_small_sample_is_student_t_interval():
    result = Evaluation((1.0, 2.0, 6.0), (1, 1, 1), True, 0, 10)
    assert result.interval == pytest.approx((3 - 6.5724, 3 + 6.5724), abs=1e-3)
    assert "standard deviation" in str(result) and "-3.572 to 9.572" in str(result)
    assert Evaluation((1.0,), (1,), True, 0, 10).interval is None


@pytest.mark.parametrize("degrees", [1, 2, 9, 99, 10**6])
def test_t_quantile_matches_scipy(degrees):
    assert compute_t_quantile(degrees) == pytest.approx(scipy.stats.t.ppf(0.975, degrees), 1e-6)


def test_final_evaluation_adds_episodes_only_if_automatic_and_cheap():
    def count_final_episodes(steps, **kwargs):
        run = train_small(
            CueEnv, steps, env_kwargs=kwargs, eval_episodes="auto", learning_rate=1e-9
        )
        count = run.summary["eval_episodes"]
        assert steadyrl.evaluate(run, episodes=count).mean == run.eval_return
        return count

    assert [count_final_episodes(steps) for steps in (12_800, 3200, 640)] == [100, 32, 10]
    # Equal returns may hide a rare failure.
    assert count_final_episodes(12_800, reward_scale=0) == 100
    assert train_small(CueEnv, 12_800, eval_episodes=10).summary["eval_episodes"] == 10


def test_short_run_reports_env_name_and_random_baseline(capsys):
    def make_env():
        return CueEnv(length=100, reward_scale=0)

    run = train_small(make_env, 128, eval_episodes=10, progress=True)
    stderr = capsys.readouterr().err
    assert "A2C on CueEnv: compiling" in stderr and run.path.name.startswith("CueEnv")
    assert "No better than random" in stderr and run.summary["random_return"] == 0


def test_save_every_writes_policies_with_step_and_env_name():
    run = train_small("CartPole-v1", 320, save_every=100)
    file_names = sorted(path.name for path in (run.path / "policies").iterdir())
    assert file_names == [f"step-{step}.safetensors" for step in (128, 224, 320)]
    assert (
        steadyrl.evaluate(run.path / "policies" / file_names[-1], episodes=2).mean
        == run.eval_return
    )
    steadyrl.load(run.path / "policies" / file_names[0]).save("copy.safetensors")
    shutil.rmtree(run.path)
    header = load_tensors(run.path.parent.parent / "copy.safetensors", "policy")[1]
    assert (header["env"], header["version"]) == ("CartPole-v1", steadyrl.__version__)


def test_cost_advice_reports_env_time_and_off_policy_algorithm():
    properties = replace(get_env_properties("Pendulum-v1"), step_seconds=0.01)
    advice = format_cost_advice(properties, 100_000, "a2c")
    assert "0:16:40" in advice and "--algo sac" in advice
    assert "--algo" not in format_cost_advice(properties, 100_000, "sac")
    assert not format_cost_advice(properties, 100, "a2c")
