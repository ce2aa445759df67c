"""Env instance lifetimes: opening, instance limits, restarts and closing."""

import os
import threading
from functools import partial

import numpy as np
import pytest
from helpers import assert_same_weights, collect_rollout, read_update_count, train_small
from simulators import (
    CueEnv,
    FlakyEnv,
    LicensedEnv,
    SharedStateEnv,
    WindowedEnv,
    count_max_open,
    read_event_log,
)

import steadyrl
from steadyrl import EnvError, SettingsError
from steadyrl.envs.manager import open_envs

LEARNING_SETTINGS = {"steps": 6000, "learning_rate": 0.03, "eval_every": 2000, "eval_episodes": 5}


def is_every_instance_closed():
    return read_event_log().count("open") == read_event_log().count("close") > 0


@pytest.mark.parametrize("license_count", [1, 100])
def test_single_env_run_opens_one_instance(license_count):
    env_kwargs = {"seats": license_count}
    run = train_small(
        LicensedEnv, num_envs=1, rollout=32, env_kwargs=env_kwargs, **LEARNING_SETTINGS
    )
    assert run.eval_return > 19
    assert np.isfinite(run.metrics()["eval_return"]).sum() == 3
    assert set(run.episodes()["length"]) == {20}
    assert read_event_log() == ["open", "close"]


def test_every_command_works_with_one_license():
    run = train_small(LicensedEnv, num_envs=1, rollout=32)
    steadyrl.resume(run, steps=512, progress=False)
    assert len(steadyrl.evaluate(run).returns) == len(
        steadyrl.evaluate(run.policy, LicensedEnv).returns
    )
    assert steadyrl.record(run, "a.gif").frames == 21
    messages = steadyrl.check(LicensedEnv, steps=100).remarks
    assert any("set num_envs to 1" in message.text for message in messages)
    assert count_max_open() == 1 and is_every_instance_closed()


@pytest.mark.slow
def test_seeds_and_comparisons_run_sequentially_with_one_license():
    assert len(train_small(LicensedEnv, num_envs=1, rollout=32, seeds=2).seeds) == 2
    settings = {"rate_factors": "none", "optimizer": "adam", "progress": False}
    steadyrl.compare(LicensedEnv, ["a2c"], seeds=1, num_envs=1, steps=64, **settings)
    assert count_max_open() == 1 and is_every_instance_closed()


def test_uncopyable_instance_trains_as_single_env_and_stays_open():
    env = LicensedEnv(lock=threading.Lock())
    settings = {"optimizer": "adam", "layer_norm": False, "hidden": (16,), "rollout": 32}
    assert steadyrl.train(env, progress=False, **settings | LEARNING_SETTINGS).eval_return > 19
    assert read_event_log() == ["open"]
    with pytest.raises(SettingsError, match="Pass a factory"):
        train_small(env, num_envs=4)


@pytest.mark.parametrize("workers", [1, 2])
def test_instance_limit_error_suggests_working_num_envs(workers):
    with pytest.raises(
        EnvError, match=r"Only 3 env instances .*no license left.*set num_envs to 3"
    ):
        train_small(partial(LicensedEnv, seats=3), workers=workers, out="run")
    assert is_every_instance_closed()
    assert train_small(
        partial(LicensedEnv, seats=3), workers=workers, num_envs=3, out="run"
    ).finished
    assert is_every_instance_closed()


def test_evaluation_on_separate_instances_does_not_change_params():
    frequently_evaluated = train_small(partial(LicensedEnv, seats=5), 640, eval_every=100)
    assert_same_weights(frequently_evaluated, train_small(CueEnv, 640))


@pytest.mark.parametrize("close_options", [{"close_raises": True}, {"close_seconds": 0.7}])
def test_every_instance_is_closed_once_if_close_is_slow_or_raises(close_options, capsys):
    env = partial(LicensedEnv, seats=8, **close_options)
    assert train_small(env, num_envs=8, rollout=4, workers=2).finished
    assert read_event_log().count("close") == 8 and is_every_instance_closed()
    assert ("license server is unreachable" in capsys.readouterr().err) == (
        "close_raises" in close_options
    )


def test_no_instance_is_closed_before_run_ends(monkeypatch):
    monkeypatch.setattr(WindowedEnv, "is_shut_down", False)
    assert train_small(WindowedEnv, 640, eval_every=100).finished
    assert WindowedEnv.is_shut_down


@pytest.mark.parametrize("num_envs", [1, 4])
def test_instances_with_shared_state_run_in_separate_processes(num_envs, capsys):
    run = train_small(
        SharedStateEnv,
        num_envs=num_envs,
        rollout=32 // num_envs,
        progress=True,
        **LEARNING_SETTINGS,
    )
    assert run.eval_return > 19 and steadyrl.evaluate(run).mean > 19
    assert ("share global state" in capsys.readouterr().err) == (num_envs > 1)


def test_check_detects_shared_state_but_ignores_global_rng():
    class GlobalRngEnv(CueEnv):
        def reset(self, *, seed=None, options=None):
            np.random.seed(seed)
            return super().reset(seed=seed)

        def sample_state(self):
            self.x = np.random.uniform(-1, 1, 2).astype(np.float32)

    assert "Stepping one env instance changes another" in str(
        steadyrl.check(SharedStateEnv, steps=100)
    )
    with open_envs(GlobalRngEnv) as envs:
        assert not envs.has_shared_state


@pytest.mark.parametrize("algo", ["a2c", "dqn"])
def test_crash_ends_run_by_default_and_saves_completed_updates(algo):
    with pytest.raises(ConnectionError):
        train_small(FlakyEnv, 3200, out="run", algo=algo)
    assert read_update_count("run") == (150 - 32) // 8  # env 0 takes 32 probe steps first
    resumed = steadyrl.resume("run", env_restarts=100, progress=False)
    assert resumed.steps == 3200 and resumed.summary["env_restarts"] >= 4


@pytest.mark.parametrize(
    ("env", "settings"),
    [
        (FlakyEnv, {}),
        (FlakyEnv, {"workers": 2, "algo": "dqn", "gamma": 0, "learning_starts": 0}),
        (partial(FlakyEnv, at=900, fatal=os.getpid()), {"workers": 2}),
    ],
)
def test_restart_rebuilds_env_and_discards_interrupted_episode(env, settings):
    run = train_small(env, env_restarts=100, **LEARNING_SETTINGS | settings)
    assert run.eval_return > 18 and run.summary["env_restarts"] > 0
    assert set(run.episodes()["length"]) == {20} and run.summary["eval_length"] == 20


def test_crash_beyond_restart_limit_raises_env_exception():
    with pytest.raises(ConnectionError, match="dropped the connection"):
        train_small(FlakyEnv, 3200, env_restarts=2, workers=2)


def test_crashed_step_is_marked_invalid():
    with open_envs(partial(FlakyEnv, at=20)) as envs:
        envs.restarts.max_restarts = 1
        batch = envs.open_train_batch(8, 1)
        batch.reset([1])
        for t in range(8):
            batch.step(t)
        assert batch.get_rollout().valid[:, 0].tolist() == [True] * 4 + [False] + [True] * 3
    assert collect_rollout(CueEnv, 8).valid is None
