"""Env changes, error recovery and resource cleanup in `Trainer`."""

import gc
import os
import signal
import sys
import threading
from functools import partial
from pathlib import Path

import numpy as np
import psutil
import pytest
from helpers import FAST_COMPILE_SETTINGS, assert_same_weights, read_update_count, train_small
from simulators import CueEnv, FailingOnceEnv, LevelEnv

import steadyrl
from steadyrl import SettingsError, Trainer
from steadyrl.envs.host.modified_globals import find_modified_globals
from steadyrl.runtime.file_import import import_file

QUIET_SETTINGS = FAST_COMPILE_SETTINGS | {"progress": False, "eval_episodes": 2}


def test_resume_restores_env_changes():
    with Trainer(LevelEnv, steps=960, out="run", **QUIET_SETTINGS) as trainer:
        trainer.envs.set("bonus", np.float32(100))
        trainer.advance(160)
        trainer.envs.call("raise_level", amount=1)
    with Trainer.resume("run", workers=2, progress=False) as trainer:
        assert trainer.steps == 160 and trainer.envs.get("bonus") == [101] * 4
        trainer.envs.call("raise_level", 2)
        assert trainer.advance(160).episode_return == 20 * 103
    assert steadyrl.resume("run", progress=False).episodes()["return"][-1] == 20 * 103


@pytest.mark.parametrize("is_other_user", [False, True])
def test_unrestorable_env_change_requires_trainer_resume(is_other_user, monkeypatch, capsys):
    with Trainer(LevelEnv, steps=960, out="run", **QUIET_SETTINGS) as trainer:
        trainer.envs.set("bonus", 1 if is_other_user else np.ones(()))
        trainer.advance(160)
    if is_other_user:
        monkeypatch.setenv("XDG_STATE_HOME", str(Path("another user").resolve()))
    with pytest.raises(SettingsError, match=r"'bonus'.*Trainer\.resume"):
        steadyrl.resume("run", env=LevelEnv)
    with Trainer.resume("run", env=LevelEnv, progress=False) as trainer:
        assert "Repeat them" in capsys.readouterr().err and trainer.envs.get("bonus") == [0] * 4


@pytest.mark.parametrize(("workers", "fatal"), [(1, False), (2, False), (2, True)])
def test_env_restart_restores_env_changes(workers, fatal):
    def make_env(parent_pid=os.getpid()):  # noqa: B008
        return LevelEnv(
            at=-1 if fatal and os.getpid() == parent_pid else 60,
            fatal=parent_pid if fatal else False,
        )

    with Trainer(make_env, workers=workers, env_restarts=20, **QUIET_SETTINGS) as trainer:
        trainer.envs.call("raise_level", 3)
        trainer.advance(320)
        assert trainer.envs.restarts.count > 0 and trainer.envs.get("bonus") == [3] * 4


def test_trainer_with_workers_continues_after_an_env_error(monkeypatch):
    monkeypatch.setattr("steadyrl.training.evaluator.estimate_best_worker_count", lambda *_: 2)
    with Trainer(FailingOnceEnv, workers=2, **QUIET_SETTINGS) as trainer:
        trainer.evaluate()
        for call in (partial(trainer.advance, 160), trainer.evaluate):
            for method in ("step", "reset"):
                for in_worker in (True, False):
                    Path(method).write_text(str(in_worker))
                    with pytest.raises(ConnectionError, match=method):
                        call()
                    assert trainer.advance(160).episode_length == 20
                    assert trainer.evaluate().lengths == (20, 20)


def test_garbage_collected_trainer_saves_and_releases_resources():
    def count_resources():
        gc.collect()
        process = psutil.Process()
        return process.num_fds(), len(process.children())

    train_small(CueEnv, workers=2)  # the first run opens process-wide resources
    before = count_resources()
    trainer = Trainer(CueEnv, workers=2, out="run", **QUIET_SETTINGS)
    trainer.advance(320)
    del trainer
    assert count_resources() == before and read_update_count("run") == 10


def test_trainers_closed_in_opening_order_restore_the_signal_handlers():
    if threading.current_thread() is not threading.main_thread():
        pytest.skip("only the main thread has signal handlers")
    before = signal.getsignal(signal.SIGTERM)
    first, second = (Trainer(CueEnv, **QUIET_SETTINGS).__enter__() for _ in range(2))
    first.close()
    assert signal.getsignal(signal.SIGTERM) is not before
    second.close()
    assert signal.getsignal(signal.SIGTERM) is before


GLOBAL_LEVEL_SOURCE = """
from simulators import CueEnv

LEVEL = 1

class Env(CueEnv):
    def get_reward(self, action):
        return LEVEL
"""


@pytest.fixture
def level_module(tmp_path, monkeypatch):
    """A module whose env reads a global variable. The estimated best worker count is always 2."""
    (tmp_path / "global_level.py").write_text(GLOBAL_LEVEL_SOURCE)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr("steadyrl.training.plan.estimate_best_worker_count", lambda *_: 2)
    monkeypatch.setattr("steadyrl.training.process_pool.count_cores", lambda: 2)
    yield __import__("global_level")
    del sys.modules["global_level"]


def test_global_changed_during_a_run_reaches_every_env(level_module, capsys):
    with Trainer(level_module.Env, **FAST_COMPILE_SETTINGS) as trainer:
        level_module.LEVEL = 5
        assert trainer.advance(160).episode_return == 100
    assert "workers=2 would step the envs" in capsys.readouterr().err
    level_module.LEVEL = 1
    run = train_small(level_module.Env, 640, callback=lambda _: setattr(level_module, "LEVEL", 5))
    assert set(run.episodes()["return"][-8:]) == {100}


@pytest.mark.parametrize("seeds", [1, 2])
def test_global_changed_before_a_run_reaches_every_env(level_module, seeds, capsys):
    level_module.LEVEL = 5
    run = train_small(level_module.Env, seeds=seeds, progress=True)
    assert {value for seed in run.seeds for value in seed.episodes()["return"]} == {100}
    assert "would not see the current value of global_level.LEVEL" in capsys.readouterr().err


UNMODIFIED_SOURCES = {
    "library": "import steadyrl.algorithms\n",
    "named_tuple": "from typing import NamedTuple\nclass Params(NamedTuple):\n    mass: int = 1\n",
    "slots": "from dataclasses import dataclass\n@dataclass(slots=True)\n"
    "class Params:\n    mass: int = 1\n",
}


@pytest.mark.parametrize("name", UNMODIFIED_SOURCES)
def test_only_assigned_globals_count_as_modified(name, tmp_path):
    path = tmp_path / f"{name}.py"
    path.write_text(UNMODIFIED_SOURCES[name] + "class Env:\n    level = 1\n")
    env_class = import_file(path).Env
    assert find_modified_globals(env_class(), env_class) == ()
    env_class.level = 2
    assert find_modified_globals(env_class(), env_class) == (f"{name}.Env.level",)


def test_stateful_env_gives_same_params_for_any_worker_count():
    class CountingEnv(CueEnv):
        episode_count = 0

        def reset(self, **options):
            self.reward_scale = self.episode_count = self.episode_count + 1
            return super().reset(**options)

    single, parallel = (train_small(CountingEnv, workers=count) for count in (1, 3))
    assert_same_weights(single, parallel)
    assert single.eval_return == parallel.eval_return


def test_env_with_unresolvable_annotations_runs_in_workers():
    class AnnotatedEnv(CueEnv):
        table: Absent  # noqa: F821

        def get_reward(self, action: Absent, *, scale: Absent = 1) -> Absent:  # noqa: F821
            return scale * super().get_reward(action)

    assert_same_weights(train_small(AnnotatedEnv, workers=2), train_small(CueEnv))


def test_log_appends_without_rewriting_the_file():
    with Trainer(CueEnv, log_every=32, out="run", **QUIET_SETTINGS) as trainer:
        inode_matches = set()
        for level in (1.234567, 2, 3.5):
            trainer.advance(32)
            trainer.log(level=100 + level / 7)
            trainer.log(level=level)
            with Path("run/metrics.csv").open() as file:  # prevents reuse of the inode
                trainer.log(level=level)
                inode_matches.add(
                    os.fstat(file.fileno()).st_ino == Path("run/metrics.csv").stat().st_ino
                )
    assert inode_matches == {True}
    assert steadyrl.Run("run").metrics()["level"].tolist() == [1.234567, 2, 3.5]
