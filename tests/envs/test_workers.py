import contextlib
import os
import signal
import socket
import time
from dataclasses import replace
from functools import partial
from pathlib import Path

import pytest
from helpers import FAST_COMPILE_SETTINGS, assert_same_weights, get_env_properties, train_small
from simulators import CueEnv, SharedStateEnv, UnevenEnv
from toy_envs import MaskedEnv, ToyEnv

from steadyrl import EnvError, Interrupted, Trainer
from steadyrl.envs.host.subprocess_batch import SubprocessEnvBatch
from steadyrl.envs.host.worker import HEARTBEAT, _Heartbeat
from steadyrl.envs.manager import open_envs
from steadyrl.settings import merge_settings
from steadyrl.training.plan import count_workers, estimate_best_worker_count, plan_job

TRAINER_SETTINGS = FAST_COMPILE_SETTINGS | {"progress": False, "eval_episodes": 2}


def assert_same_logs(first, second):
    for name in ("metrics.csv", "episodes.csv"):
        assert (first.path / name).read_text() == (second.path / name).read_text()


@pytest.mark.parametrize(
    ("env", "settings"),
    [
        (partial(MaskedEnv, mask_source="info"), {}),
        (UnevenEnv, {"memory": "gru"}),
        (UnevenEnv, {"env_restarts": 1}),  # restarts force synchronization at every step
    ],
)
def test_worker_count_does_not_change_params_or_logs(env, settings):
    serial, parallel = (
        train_small(env, workers=worker_count, **settings) for worker_count in (1, 3)
    )
    assert_same_weights(serial, parallel)
    assert_same_logs(serial, parallel)


def test_worker_completes_rollout_without_per_step_synchronization():
    class BlockingEnv(CueEnv):
        """Blocks the main process in its first step until the worker reaches its last step."""

        parent_pid = os.getpid()

        def step(self, action):
            if os.getpid() != self.parent_pid and self.t == FAST_COMPILE_SETTINGS["rollout"] - 1:
                Path("worker_finished").touch()
            deadline = time.monotonic() + 20
            while os.getpid() == self.parent_pid and Path("blocking_enabled").exists():
                assert time.monotonic() < deadline
                if Path("worker_finished").exists():
                    break
            return super().step(action)

    with Trainer(BlockingEnv, workers=2, **TRAINER_SETTINGS) as trainer:
        Path("blocking_enabled").touch()
        assert trainer.advance(1).step == 32


def test_unread_heartbeats_do_not_block_worker(monkeypatch):
    monkeypatch.setattr("steadyrl.envs.host.worker.HEARTBEAT_SECONDS", -1)
    parent_socket, worker_socket = socket.socketpair()
    with parent_socket, worker_socket:
        worker_socket.setblocking(False)  # so that a blocking write raises
        heartbeat = _Heartbeat(worker_socket.fileno())
        heartbeat.next_time = 0
        for _ in range(5000):
            with heartbeat:
                pass
        assert parent_socket.recv(2) == 2 * HEARTBEAT


def test_long_worker_rollout_is_not_a_hang_and_is_interruptible(monkeypatch, capsys):
    class SlowEnv(SharedStateEnv):
        def step(self, action):
            if Path("slow").exists():
                time.sleep(0.1)
                with contextlib.suppress(FileNotFoundError):
                    if self.steps == 45:
                        Path("interrupt").unlink()
                        os.kill(os.getppid(), signal.SIGINT)
            return super().step(action)

    monkeypatch.setattr("steadyrl.envs.watchdog.HANG_SECONDS", 2)
    with Trainer(SlowEnv, **TRAINER_SETTINGS | {"num_envs": 2, "rollout": 40}) as trainer:
        Path("slow").touch()
        Path("interrupt").touch()
        assert trainer.advance(1).step == 80
        start_time = time.monotonic()
        with pytest.raises(Interrupted):
            trainer.advance(1)
        assert time.monotonic() - start_time < 3 and trainer.steps == 80
        Path("slow").unlink()
        assert trainer.advance(1).step == 160
    assert "has not responded" not in capsys.readouterr().err


def test_invalid_value_in_worker_reports_env_index_and_step():
    class WorkerNanEnv(CueEnv):
        parent_pid = os.getpid()

        def get_observation(self):
            return self.x * float(
                "nan" if os.getpid() != self.parent_pid and self.steps == 11 else 1
            )

    with pytest.raises(EnvError, match=r"Env 2, at step 11: observation\[0\] is nan"):
        train_small(WorkerNanEnv, workers=2)


def test_worker_count_does_not_change_evaluation(monkeypatch):
    monkeypatch.setattr("steadyrl.training.evaluator.estimate_best_worker_count", lambda *_: 3)
    results = []
    for worker_count in (1, 3):
        with Trainer(UnevenEnv, workers=worker_count, **TRAINER_SETTINGS) as trainer:
            trainer.advance(320)
            results.append([trainer.evaluate(13, deterministic=x) for x in (True, False)])
            assert isinstance(trainer.envs.eval_batch, SubprocessEnvBatch) == (worker_count > 1)
    assert results[0] == results[1] and len(set(results[0][0].lengths)) > 3


def test_automatic_workers_fall_back_to_main_process_on_start_failure(monkeypatch, capsys):
    class MainProcessOnlyEnv(CueEnv):
        def __init__(self, parent_pid):
            if os.getpid() != parent_pid:
                os._exit(3)

    for module in ("plan", "evaluator"):
        monkeypatch.setattr(f"steadyrl.training.{module}.estimate_best_worker_count", lambda *_: 2)
    env = partial(MainProcessOnlyEnv, os.getpid())
    assert_same_weights(train_small(env), train_small(env, workers=1))
    assert "every env runs in this process" in capsys.readouterr().err
    with pytest.raises(EnvError, match="exited with code 3"):
        train_small(env, workers=2)


def test_worker_count_depends_on_step_time(monkeypatch):
    monkeypatch.setattr("steadyrl.runtime.resources.count_cores", lambda: 2)

    def get_delayed_reward(delay, action):
        if delay:
            time.sleep(delay)
        return 0

    for delay, expected in ((None, 1), (0.002, 2)):
        with open_envs(partial(ToyEnv, get_reward=partial(get_delayed_reward, delay))) as envs:
            job = plan_job(merge_settings(), envs.factory, envs.properties)
            assert count_workers(job, envs, 8) == (expected, "")


@pytest.mark.parametrize(
    ("core_count", "step_seconds", "steps", "expected"),
    [(64, 1e-3, 1e6, 8), (7, 1e-3, 1e6, 4), (64, 1e-5, 1e7, 2), (64, 1e-3, 1e3, 1)],
)
def test_worker_count_accounts_for_cores_and_overhead(
    monkeypatch, core_count, step_seconds, steps, expected
):
    monkeypatch.setattr("steadyrl.runtime.resources.count_cores", lambda: core_count)
    properties = replace(get_env_properties(ToyEnv), step_seconds=step_seconds)
    assert estimate_best_worker_count(properties, 8, steps) == expected
