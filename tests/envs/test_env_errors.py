import os
import subprocess
import sys
import threading
from functools import partial
from pathlib import Path

import numpy as np
import psutil
import pytest
from helpers import (
    FAST_COMPILE_SETTINGS,
    TOY_ENVS_FILE,
    read_tensors,
    run_cli,
    to_flags,
    train_small,
)
from toy_envs import FaultyEnv, ToyEnv, WalkJaxEnv, WorkerFailureEnv

import steadyrl
from steadyrl import EnvError, SettingsError


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("nan", r"observation\[1\] is nan"),
        ("inf", "reward is inf"),
        ("shape", r"observation has shape \(1,\), but its space says \(3,\)"),
    ],
)
def test_invalid_value_stops_run_before_params_update(fault, message):
    with pytest.raises(EnvError, match=f"Env 2, at step 37: {message}"):
        train_small(partial(FaultyEnv, fault=fault, seeded_envs=[]), 3200, out="run")
    tensors = read_tensors("run", "checkpoint.safetensors")
    assert tensors["learner/replicated/update_count"] == 4
    assert all(np.isfinite(tensor).all() for tensor in tensors.values())
    fixed_env = partial(FaultyEnv, fault=None, seeded_envs=[])
    assert steadyrl.resume("run", env=fixed_env, progress=False).finished


def test_invalid_value_in_jax_env_is_reported():
    with pytest.raises(EnvError, match=r"Env \d, at step 4: observation\[1\] is nan"):
        train_small(WalkJaxEnv(nan_at=4), out="run")
    assert all(np.isfinite(tensor).all() for tensor in read_tensors("run").values())


def test_cli_prints_traceback_only_for_env_exceptions():
    arguments = [
        "train",
        f"{TOY_ENVS_FILE}:FaultyEnv",
        "--steps",
        "1k",
        *to_flags(**FAST_COMPILE_SETTINGS),
        "--env-kwargs",
        "seeded_envs=[]",
    ]
    invalid_value_result, exception_result = (
        run_cli(*arguments),
        run_cli(*arguments, "--env-kwargs", "fault=raise"),
    )
    assert invalid_value_result.returncode == exception_result.returncode == 1
    assert "error: Env 2," in invalid_value_result.stderr
    assert "Traceback" not in invalid_value_result.stderr
    assert 'raise KeyError("raised by the env")' in exception_result.stderr


def test_divergence_raises_and_is_not_saved():
    unstable_settings = {
        "optimizer": "sgd",
        "max_grad_norm": "inf",
        "max_kl": "inf",
        "activation": "relu",
    }
    with pytest.raises(steadyrl.DivergedError, match="Lower learning_rate"):
        train_small(
            WalkJaxEnv(), 10_000, out="run", learning_rate=1000, shared=True, **unstable_settings
        )
    assert all(np.isfinite(tensor).all() for tensor in read_tensors("run").values())


@pytest.mark.parametrize(
    ("failure_mode", "error", "message"),
    [
        ("constructor", EnvError, "Only 2 env instances .* raised KeyError.*raised by the env"),
        ("raise", KeyError, "raised by the env"),
        ("exit", EnvError, "exited with code 3"),
        ("kill", EnvError, "was killed by SIGKILL"),
    ],
)
def test_worker_failure_ends_run_and_reports_cause(failure_mode, error, message):
    with pytest.raises(error, match=message) as raised:
        train_small(partial(WorkerFailureEnv, os.getpid(), failure_mode), 10**6, workers=2)
    assert error is EnvError or "toy_envs.py" in str(raised.value.__cause__)
    assert not psutil.pid_exists(int(Path("worker.pid").read_text()))


def test_script_with_workers_needs_no_main_guard():
    Path("script.py").write_text(
        "import gymnasium as gym, gymnasium.envs.classic_control, steadyrl\n"
        "print('top of the script')\n"
        "class CustomEnv(gym.envs.classic_control.CartPoleEnv): pass\n"
        "gym.register('Custom-v0', '__main__:CustomEnv', max_episode_steps=20)\n"
        f"run = steadyrl.train('Custom-v0', steps=64, workers=2, **{FAST_COMPILE_SETTINGS})\n"
        "print(run.steps)\n"
    )
    result = subprocess.run(
        [sys.executable, "script.py"], capture_output=True, text=True, timeout=90
    )
    assert result.stdout.splitlines() == ["top of the script", "64"], result.stderr


def test_unpicklable_env_error_suggests_fix():
    lock = threading.Lock()
    with pytest.raises(SettingsError, match="inside the factory, or set workers to 1"):
        train_small(lambda: ToyEnv(lock=lock), workers=2)
