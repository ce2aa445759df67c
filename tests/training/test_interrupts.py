"""Signals, hung envs and closed pipes, tested with real subprocesses."""

import linecache
import os
import re
import signal
import subprocess
import time
from pathlib import Path

import pytest
from helpers import (
    CLI_COMMAND,
    FAST_COMPILE_SETTINGS,
    SIMULATORS_FILE,
    read_update_count,
    run_cli,
    start_cli,
    to_flags,
    wait_for_file,
)

import steadyrl

pytestmark = pytest.mark.slow


def start_training(env, *arguments, **options):
    return start_cli(
        "train",
        f"{SIMULATORS_FILE}:{env}",
        "--out",
        "run",
        *to_flags(**FAST_COMPILE_SETTINGS),
        *arguments,
        **options,
    )


def has_hang_location(text):
    location = re.search(r"has not responded for \d+ s. It is at (.*), line (\d+), in step", text)
    return "# the line" in linecache.getline(location[1], int(location[2]))


@pytest.mark.parametrize("hang_mode", ["python", "c", "worker"])
def test_sigterm_saves_run_with_hung_env_and_reports_location(hang_mode):
    worker_count = 2 if hang_mode == "worker" else 1
    arguments = ["--env-kwargs", f"how={hang_mode}", "--workers", worker_count]
    with start_training("HangingEnv", *arguments) as process:
        wait_for_file("stuck")
        process.terminate()
        stderr = process.communicate(timeout=30)[1]
    assert process.returncode == 128 + signal.SIGTERM
    assert (
        has_hang_location(stderr) and "steadyrl resume run" in stderr and "Traceback" not in stderr
    )
    assert read_update_count("run") == (400 if hang_mode == "worker" else 400 - 32) // 8


def test_hang_is_reported_and_checkpointed_while_process_runs():
    with start_training("HangingEnv") as process:
        assert has_hang_location(
            next(line for line in process.stderr if "has not responded for" in line)
        )
        time.sleep(1)
        assert process.poll() is None
    assert read_update_count("run") == (400 - 32) // 8


def test_max_seconds_stops_run_with_hung_env():
    # The env hangs in the first rollout, which starts regardless of the compilation time.
    with start_training("HangingEnv", "--env-kwargs", "at=36", "--max-seconds", 1) as process:
        stderr = process.communicate(timeout=90)[1]
    assert (
        process.returncode == 1
        and "max_seconds has elapsed" in stderr
        and has_hang_location(stderr)
    )


@pytest.mark.parametrize(
    ("signal_number", "arguments"),
    [
        (signal.SIGTERM, ["--steps", 640, "--eval-every", 320]),
        (signal.SIGHUP, ["--steps", 320]),
        (signal.SIGTERM, ["--steps", 320, "--seeds", 2]),
    ],
)
def test_signal_during_evaluation_stops_without_losing_updates(signal_number, arguments):
    Path("slow").touch()
    # On one core, the seeds run sequentially in one process.
    single_core_prefix = [
        "env",
        "--default-signal=HUP",
        "taskset",
        "-c",
        str(min(os.sched_getaffinity(0))),
    ]
    with start_training("SlowEvalEnv", *arguments, under=single_core_prefix) as process:
        wait_for_file("stuck")
        process.send_signal(signal_number)
        assert "steadyrl resume run" in process.communicate(timeout=8)[1]
    assert process.returncode == 128 + signal_number and not Path("run/seed-1").exists()
    first_seed = steadyrl.Run("run").seeds[0]
    assert read_update_count(first_seed) == 10
    Path("slow").unlink()
    steadyrl.resume("run", progress=False)
    rows = first_seed.metrics()
    assert rows["eval_return"][rows["step"] == 320].item() > 0


def test_sighup_is_ignored_under_nohup():
    with start_training("CueEnv", "--steps", "30k", under=["nohup"]) as process:
        wait_for_file("run/checkpoint.safetensors")
        process.send_signal(signal.SIGHUP)
        assert process.wait(60) == 0


def test_closed_pipes_do_not_stop_training():
    with start_training("PrintingEnv", "--steps", 640, "--workers", 2) as process:
        process.stdout.close()
        process.stderr.close()
        assert process.wait(90) == 0
    assert steadyrl.Run("run").steps == 640
    result = subprocess.run(
        f"{' '.join(CLI_COMMAND)} doctor run | true", shell=True, capture_output=True
    )
    assert result.stderr == b""


@pytest.mark.parametrize("package", ["argparse", "numpy", "jaxlib"])
def test_sigint_during_startup_prints_no_traceback(package):
    environment = os.environ | {"PYTHONPROFILEIMPORTTIME": "1"}
    with start_cli("train", "CartPole-v1", "--steps", "1B", env=environment) as process:
        next(line for line in process.stderr if package in line)
        process.send_signal(signal.SIGINT)
        assert "Traceback" not in process.stderr.read()
        assert process.wait() == 128 + signal.SIGINT


def test_checkpoint_has_progress_after_env_kills_process():
    arguments = [
        "--env-kwargs",
        "at=75,fatal=1,delay=0.03",
        "--steps",
        "1M",
        "--workers",
        1,
        *to_flags(**FAST_COMPILE_SETTINGS),
    ]
    assert (
        run_cli("train", f"{SIMULATORS_FILE}:FlakyEnv", "--out", "run", *arguments).returncode
        == -signal.SIGKILL
    )
    assert read_update_count("run") > 0


def test_sigterm_stops_check_command_with_env_hung_in_native_code():
    with start_cli("check", f"{SIMULATORS_FILE}:HangingEnv", "--env-kwargs", "how=c") as process:
        wait_for_file("stuck")
        process.terminate()
        assert has_hang_location(process.communicate(timeout=30)[1])
    assert process.returncode == 128 + signal.SIGTERM
