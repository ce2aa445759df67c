"""Info metrics in logs, evaluations, reports and policy selection."""

import csv
import json
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from helpers import FAST_COMPILE_SETTINGS, train_small
from simulators import CueEnv
from toy_envs import DeepSeaJaxEnv

import steadyrl
from steadyrl import SettingsError
from steadyrl.cli import main
from steadyrl.storage import load_tensors


class InfoEnv(CueEnv):
    """Reports `is_success` only after at least 4 correct actions out of 5."""

    length = 5

    def step(self, action):
        *results, _ = super().step(action)
        self.correct = results[1] + (self.correct if self.t > 1 else 0)
        info = {
            "correct": self.correct,
            "deep": {"t": np.array([self.t])},
            "name": "x",
            "row": self.x,
        }
        return *results, info | ({"is_success": True} if self.correct >= 4 else {})


class MalformedInfoEnv(CueEnv):
    length = 2

    def step(self, action):
        info = {1: 2, "a\nb": 1, '=1,"x"': 2, "nan": np.nan, "huge": 10**400, "none": None}
        info |= {"complex": np.complex64(1j), "text": np.array("x"), f"new{self.steps}": 1.0}
        info["self"] = info
        return *super().step(action)[:4], info | dict.fromkeys(range(5000), 0) | {"success": 1}


def make_vector_env(mode):
    return SyncVectorEnv([InfoEnv] * 4, autoreset_mode=mode)


@pytest.mark.parametrize(
    ("env", "settings"),
    [
        (InfoEnv, {}),
        (f"{__file__}:InfoEnv", {"workers": 2}),
        *((partial(make_vector_env, mode), {}) for mode in AutoresetMode),
    ],
)
def test_final_info_values_are_logged_and_evaluated(env, settings):
    run = train_small(env, 640, log_every=160, eval_episodes=20, **settings)
    rows, episodes = run.metrics(), run.episodes()
    assert {x for x in rows if x.startswith("info.")} == {
        "info.correct",
        "info.deep.t",
        "info.is_success",
    }
    np.testing.assert_allclose(rows["info.correct"], rows["episode_return"])
    assert set(rows["info.deep.t"]) == {5}
    successes = np.nansum(rows["success_rate"] * rows["episodes"])
    assert successes == pytest.approx((episodes["return"] >= 4).sum())
    result = steadyrl.evaluate(run, env, episodes=20)
    assert result.info["correct"] == result.mean
    assert result.success_rate == np.mean(np.array(result.returns) >= 4)
    assert rows["eval_info.correct"][-1] == pytest.approx(run.eval_return)


def test_jax_env_reports_same_info_metrics_on_both_backends():
    runs = [
        train_small(DeepSeaJaxEnv(3), 640, backend=backend, optimizer="sgd")
        for backend in ("compiled", "gymnasium")
    ]
    jax_metrics, host_metrics = (run.metrics() for run in runs)
    assert "info.state" not in jax_metrics and 0 < np.nanmean(jax_metrics["success_rate"]) < 1
    np.testing.assert_array_equal(jax_metrics["success_rate"], jax_metrics["episode_return"])
    np.testing.assert_array_equal(jax_metrics["info.column"], host_metrics["info.column"])


def test_malformed_and_excess_info_keys_are_ignored():
    run = train_small(MalformedInfoEnv, 1280)
    with (run.path / "metrics.csv").open() as file:
        names = [name for name in next(csv.reader(file)) if name.startswith("info.")]
    assert len(names) == 64 and 'info.=1,"x"' in names and "info.nan" not in names
    assert run.summary["success_rate"] == 1
    assert steadyrl.resume(run, env=MalformedInfoEnv, steps=1400, progress=False).steps > 1280


def test_info_metrics_do_not_depend_on_advance_size():
    expected = train_small(InfoEnv, 640, log_every=100)
    settings = FAST_COMPILE_SETTINGS | {
        "steps": 640,
        "log_every": 100,
        "eval_episodes": 2,
        "progress": False,
    }
    with steadyrl.Trainer(InfoEnv, out="run", **settings) as trainer:
        while not trainer.finished:
            metrics = trainer.advance(32)
            assert metrics.info["correct"] == metrics.episode_return
    assert Path("run/metrics.csv").read_text() == (expected.path / "metrics.csv").read_text()


def test_stop_at_and_best_policy_use_score_by(capsys):
    arguments = f"{__file__}:InfoEnv --score-by success_rate --stop-at 0.9 --steps 50k"
    arguments += " --out run --json"
    assert main(["train", *arguments.split(), "--optimizer", "adam", "--tensorboard"]) == 0
    stdout, stderr = capsys.readouterr()
    summary = json.loads(stdout)
    assert summary["stopped_by"] == "stop_at" and summary["score"] == summary["success_rate"] > 0.8
    assert "% succeeded" in stderr and "success 9" in stderr.replace("100%", "99%")
    events = next(Path("run/tensorboard").iterdir()).read_bytes()
    assert b"rollout/success_rate" in events
    assert b"info/correct" in events
    page = steadyrl.report("run").read_text()
    assert "info.correct" in page and "Success rate" in page

    run = train_small(InfoEnv, 2000, score_by="-info.correct", eval_every=200, eval_episodes=20)
    best = load_tensors(run.path / "best.safetensors", "policy")[1]
    assert best["score"] == pytest.approx(-np.nanmin(run.metrics()["eval_info.correct"]))


def test_unknown_score_by_is_rejected_before_training():
    with pytest.raises(SettingsError, match=r"Did you mean 'info\.correct'"):
        train_small(InfoEnv, 10**7, score_by="info.corrcet", out="run")
    with pytest.raises(SettingsError, match=r"info\.NAME"):
        train_small(InfoEnv, score_by="correct")
    assert train_small(InfoEnv, out="run").finished


@pytest.mark.slow
def test_compare_and_tune_use_score_by():
    settings = FAST_COMPILE_SETTINGS | {
        "steps": 320,
        "score_by": "-info.correct",
        "progress": False,
        "seeds": 1,
    }
    env = f"{__file__}:InfoEnv"
    result = steadyrl.compare(env, ["a2c"], rate_factors=(), env_counts=(), **settings)
    assert result.rows[0]["score"] == -result.rows[0]["info.correct"]
    assert "success_rate" in str(result)
    assert -3.5 < result.random_return < -1.5
    tuning = steadyrl.tune(env, trials=1, confirm_seeds=1, **settings)
    assert tuning.default.value < 0 and 'score_by = "-info.correct"' in tuning.config.read_text()
