import errno
import json
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import fixture_envs
import numpy as np
import psutil
import pytest
from helpers import (
    CLI_COMMAND,
    FAST_COMPILE_SETTINGS,
    ROOT,
    SIMULATORS_FILE,
    SMALL_SETTINGS,
    assert_same_weights,
    read_files,
    read_tensors,
    to_flags,
    train,
    train_small,
)
from simulators import CueEnv
from toy_envs import Catalogue, Corner, SignEnv

import steadyrl
from steadyrl import SettingsError, StorageError
from steadyrl.runs import directory
from steadyrl.storage import load_tensors

FIXTURES = ROOT / "tests/fixtures"


def is_halfway(metrics):
    return metrics.step >= 1500


@pytest.mark.parametrize(
    "settings",
    [
        {},
        SMALL_SETTINGS | {"algo": "ppo", "memory": "gru"},
        SMALL_SETTINGS | {"algo": "dqn"},
    ],
)
def test_resumed_jax_env_run_equals_uninterrupted_run(settings):
    expected = train("CartPole-v1", 3200, **settings)
    interrupted = train("CartPole-v1", 3200, callback=is_halfway, **settings)
    assert interrupted.steps < expected.steps
    with (interrupted.path / "metrics.csv").open("a") as log:
        log.write("9999,a row from after the checkpoint")
    steadyrl.resume(interrupted, progress=False)
    assert_same_weights(expected, interrupted)
    for name in ("metrics.csv", "episodes.csv"):
        assert (interrupted.path / name).read_bytes() == (expected.path / name).read_bytes()


def test_resumed_host_env_run_keeps_learner_state_and_restarts_episodes(capsys):
    expected, interrupted = (
        train_small(SignEnv, 3200, max_kl="inf", callback=callback)
        for callback in (None, is_halfway)
    )
    steadyrl.resume(interrupted)
    assert "episodes restart with new seeds" in capsys.readouterr().err
    for column in ("step", "step_size"):
        np.testing.assert_array_equal(interrupted.metrics()[column], expected.metrics()[column])
    assert read_tensors(interrupted)["observation_moments/count"] == 100


def test_extending_finished_run_reschedules_step_size():
    run = train_small("CartPole-v1", 640, max_kl="inf", log_every=1, learning_rate=0.01)
    steadyrl.resume(run, steps=2560)
    remaining = np.concatenate([1 - np.arange(20) / 20, 1 - np.arange(20, 80) / 80])
    np.testing.assert_allclose(
        run.metrics()["step_size"], 0.01 * np.minimum(remaining / 0.3, 1), rtol=1e-4
    )
    assert run.steps == run.config.run.steps == 2560
    with pytest.raises(SettingsError, match=r"new total.*set steps=2660"):
        steadyrl.resume(run, steps=100)
    with pytest.raises(SettingsError, match="gamma cannot change"):
        steadyrl.resume(run, gamma=0.5)


def test_resume_rejects_locked_run_directory():
    run = train_small("CartPole-v1")
    with directory.lock_directory(run.path), pytest.raises(StorageError, match="Another process"):
        steadyrl.resume(run, steps=999)
    assert run.config.run.steps == 256


def test_full_disk_keeps_previous_checkpoint(monkeypatch):
    def fsync(descriptor):
        if os.fstat(descriptor).st_size > 4000:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    run = train_small("CartPole-v1")
    before = (run.path / "checkpoint.safetensors").read_bytes()
    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", fsync)
        with pytest.raises(StorageError, match="No space left on device"):
            steadyrl.resume(run, steps=512)
    assert (run.path / "checkpoint.safetensors").read_bytes() == before
    assert steadyrl.resume(run).steps == 512


def test_resume_rejects_mismatched_or_truncated_checkpoint():
    run = train_small("CartPole-v1")
    config, checkpoint = run.path / "config.toml", run.path / "checkpoint.safetensors"
    config.write_text(config.read_text().replace("num_envs = 4", "num_envs = 2"))
    with pytest.raises(StorageError, match="does not fit the settings"):
        steadyrl.resume(run)
    checkpoint.write_bytes(checkpoint.read_bytes()[:500])
    with pytest.raises(StorageError, match="truncated"):
        steadyrl.resume(run)
    assert run.finished
    with pytest.raises(StorageError, match="not a run directory"):
        steadyrl.resume("nowhere")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("signal_number", "seeds"), [(signal.SIGINT, 1), (signal.SIGTERM, 1), (signal.SIGINT, 2)]
)
def test_signal_saves_checkpoint_and_prints_resume_command(signal_number, seeds):
    arguments = [
        "train",
        "CartPole-v1",
        "--out",
        "my run",
        *to_flags(steps="1e9", seeds=seeds, **FAST_COMPILE_SETTINGS),
    ]
    seed_directory = Path("my run/seed-0" if seeds > 1 else "my run")
    with subprocess.Popen([*CLI_COMMAND, *arguments], stderr=subprocess.PIPE, text=True) as process:
        deadline = time.monotonic() + 90
        while (
            not (seed_directory / "checkpoint.safetensors").exists() and time.monotonic() < deadline
        ):
            time.sleep(0.05)
        children = psutil.Process(process.pid).children()
        process.send_signal(signal_number)
        assert "steadyrl resume 'my run'" in process.communicate(timeout=60)[1]
    assert process.returncode == 128 + signal_number
    checkpoint = read_tensors(seed_directory, "checkpoint.safetensors")
    assert checkpoint["learner/replicated/update_count"] > 0
    assert not any(child.is_running() for child in children)


@pytest.mark.slow
def test_runs_survive_sigkill():
    command = [
        sys.executable,
        ROOT / "benchmarks/kills.py",
        "--kills",
        "4",
        *to_flags(**FAST_COMPILE_SETTINGS),
    ]
    result = subprocess.run(command, capture_output=True, text=True, timeout=240)
    assert result.returncode == 0, result.stdout + result.stderr


FINISHED_RUNS = sorted(summary.parent for summary in FIXTURES.glob("format-*/*/summary.json"))


@pytest.mark.parametrize(
    "fixture_path", FINISHED_RUNS, ids=lambda path: f"{path.parent.name}-{path.name}"
)
def test_every_stored_format_can_be_evaluated_and_resumed(fixture_path):
    stored_run = steadyrl.Run(shutil.copytree(fixture_path, "run"))
    recorded_env = stored_run.config.run.env
    env = recorded_env if ":" in recorded_env else None  # untrusted code must be passed explicitly
    for run in stored_run.seeds:
        score = steadyrl.evaluate(run, env, episodes=2, seed=run.config.run.seed).mean
        assert score == pytest.approx(run.eval_return, rel=0.01)
        assert steadyrl.load(run.path / "best.safetensors").action_space == run.policy.action_space
    steps, row_count = run.steps, len(run.metrics()["step"])
    assert steadyrl.resume(stored_run, steps=2 * steps).steps == 2 * steps
    assert len(run.metrics()["step"]) > row_count
    holds_step_size = fixture_path.parent.name >= "format-4"
    assert run.config.algorithm.decay_fraction == (0.3 if holds_step_size else 1)


@pytest.mark.parametrize(
    ("name", "make_env"),
    [
        ("format-1/image", Corner),
        ("format-1/catalogue", Catalogue),
        ("format-2/channel-first-stack", fixture_envs.make_channel_first_stack),
        ("format-2/frame-buffer", fixture_envs.make_grayscale_stack),
        ("format-2/gru", fixture_envs.SignalEnv),
        ("format-2/hindsight", fixture_envs.GoalEnv),
        ("format-2/masked-integer-box", fixture_envs.MaskedIntegerEnv),
        ("format-2/text", fixture_envs.TextEnv),
        ("format-3/half-bounded", fixture_envs.HalfBoundedEnv),
        ("format-4/half-bounded", fixture_envs.HalfBoundedEnv),
        ("format-5/queue", fixture_envs.CostlyQueueEnv),
    ],
)
def test_stored_policy_reproduces_recorded_predictions(name, make_env):
    path, env = FIXTURES / name, make_env()
    expected = json.loads((path.parent / "predictions.json").read_text())[path.name]
    policy = steadyrl.load(path)
    predictions = [policy.predict(env.reset(seed=seed)[0]) for seed in range(4)]
    for field, values in expected.items():
        np.testing.assert_allclose([getattr(x, field) for x in predictions], values, atol=1e-5)


@pytest.mark.parametrize(
    ("name", "warning"), [("clipped-reward", "ClipReward"), ("masked-integer-box", "action mask")]
)
def test_stored_run_warns_about_env_that_new_runs_reject(name, warning, capsys):
    run = steadyrl.Run(FIXTURES / "format-2" / name)
    steadyrl.evaluate(run, run.config.run.env, episodes=1)
    assert warning in capsys.readouterr().err


STORED_STUDY = {"algo": "dqn", "hidden": (8,), "num_envs": 2, "rollout": 8, "optimizer": "adam"}
STORED_STUDY |= {"steps": 256, "eval_episodes": 2, "search": {"learning_rate": [0.001, 0.01]}}
STORED_STUDY |= {"seeds": 1, "confirm_seeds": 1}


def test_stored_tune_study_resumes():
    path = shutil.copytree(FIXTURES / "format-2/tune", "tune")
    stored_files = read_files("tune/trial-0")
    assert steadyrl.tune("fixture_envs:SignalEnv", out=path, trials=3, **STORED_STUDY).trials == 3
    assert read_files("tune/trial-0") == stored_files and Path("tune/trial-2").exists()


@pytest.mark.parametrize(("name", "algo"), [("format-2/tune", "dqn"), ("format-3/tune", "a2c")])
def test_stored_tune_study_finishes_interrupted_run_with_its_own_defaults(name, algo):
    path = shutil.copytree(FIXTURES / name, "tune")
    (run_directory := Path("tune/confirm/default/seed-1")).joinpath("summary.json").unlink()
    settings = STORED_STUDY | {"algo": algo}
    assert steadyrl.tune("fixture_envs:SignalEnv", out=path, trials=2, **settings).trials == 2
    run = steadyrl.Run(run_directory)
    assert run.finished and run.config.algorithm.decay_fraction == 1


def test_stored_run_resumes_partial_metrics_row():
    run = steadyrl.resume(shutil.copytree(FIXTURES / "format-1/halted", "run"))
    rows = run.metrics()
    assert rows["step"].tolist() == [112, 208, 304, 400, 512]
    assert rows["entropy"][2] == pytest.approx(1.4, abs=0.02)  # the sums keep their columns


@pytest.mark.parametrize(
    "env",
    [CueEnv, f"{SIMULATORS_FILE}:CueEnv", lambda reward_scale: CueEnv(reward_scale=reward_scale)],
)
def test_recorded_env_kwargs_apply_when_env_is_passed_again(env):
    run = train_small(CueEnv, env_kwargs={"reward_scale": 100})
    steadyrl.resume(run, env=env, steps=512, progress=False)
    new_run = train_small(f"{SIMULATORS_FILE}:CueEnv", config=run.path / "config.toml")
    for result in (run, new_run):
        assert result.config.run.env_kwargs == {"reward_scale": 100} and result.eval_return > 100
    assert steadyrl.evaluate(run, CueEnv).mean == steadyrl.evaluate(run).mean > 100


@pytest.mark.parametrize("seeds", [1, 2])
@pytest.mark.parametrize(
    ("name", "contents", "message"),
    [
        ("checkpoint.safetensors", None, "--start-from"),
        ("best.safetensors", b"bad", "not a valid steadyrl policy"),
        ("episodes.csv", b"step;return;length\n1;2,5;3\n", "commas between"),
    ],
)
def test_resume_validates_all_files_before_writing(seeds, name, contents, message):
    run = steadyrl.Run(shutil.copytree(FIXTURES / "format-1" / ("dqn", "seeds")[seeds - 1], "run"))
    file = run.seeds[-1].path / name
    if contents:
        file.write_bytes(contents)
    else:
        file.unlink()
    before = read_files("run")
    with pytest.raises(StorageError, match=message):
        steadyrl.resume(run, steps=60_000)
    assert read_files("run") == before


def test_immediate_env_error_on_resume_leaves_files_unchanged():
    run = train_small(CueEnv)
    before = read_files(run.path)
    with pytest.raises(steadyrl.EnvError, match="is nan"):
        steadyrl.resume(run, env=lambda: CueEnv(get_observation=lambda: [np.nan, 0]), steps=999)
    assert read_files(run.path) == before


@pytest.mark.parametrize(
    "reformat",
    [
        lambda text: text.replace("\n", "\r\n"),
        lambda text: "\ufeff" + text,
        lambda text: text + ",,,\n\n",
        lambda text: text.rstrip("\n"),
        lambda text: text.replace("\n", ",,\n"),
    ],
)
def test_logs_reformatted_by_spreadsheet_give_same_results(reformat):
    original = train_small("CartPole-v1", 3200, callback=is_halfway, log_every=100, out="original")
    reformatted = steadyrl.Run(shutil.copytree("original", "reformatted"))
    for name in ("metrics.csv", "episodes.csv"):
        (reformatted.path / name).write_bytes(
            reformat((reformatted.path / name).read_text()).encode()
        )
    np.testing.assert_equal(reformatted.metrics(), original.metrics())
    assert [f.evidence for f in steadyrl.diagnose(reformatted)] == [
        f.evidence for f in steadyrl.diagnose(original)
    ]
    for run in (original, reformatted):
        steadyrl.resume(run, progress=False)
    for name in ("metrics.csv", "episodes.csv"):
        assert (reformatted.path / name).read_bytes() == (original.path / name).read_bytes()


def test_policy_is_current_in_callback_and_after_resume():
    lags = []

    def record_policy_lag(metrics):
        header = load_tensors(Path("run/policy.safetensors"), "policy")[1]
        lags.append(header["step"] - metrics.step)

    run = train_small(SignEnv, 640, out="run", log_every=64, callback=record_policy_lag)
    assert lags == [0] * 10
    before = run.policy
    assert run.policy is before
    steadyrl.resume(run, steps=3200, progress=False)
    assert run.policy.predict([1.0]).value == steadyrl.load("run").predict([1.0]).value
    assert run.policy.predict([1.0]).value != before.predict([1.0]).value
