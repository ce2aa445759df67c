"""Kills and resumes a run repeatedly, then compares it with an uninterrupted run.

    python benchmarks/kills.py --kills 50 [flags for steadyrl train]

Every third SIGKILL is sent while a file is being written. The others are sent at random times.
"""

import argparse
import json
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file

STEADYRL = [sys.executable, "-m", "steadyrl"]
MAX_KILL_DELAY_SECONDS = 0.4  # the longest delay between a process's first checkpoint and its kill


def kill_after_checkpoint(
    process: subprocess.Popen[bytes], run: Path, delay: float, during_save: bool
) -> bool:
    """Kill `process` once it has saved a checkpoint. Return whether it left a partial file."""
    checkpoint = run / "checkpoint.safetensors"

    def get_checkpoint_mtime() -> int:
        return checkpoint.stat().st_mtime_ns if checkpoint.exists() else 0

    initial_mtime = get_checkpoint_mtime()
    while get_checkpoint_mtime() == initial_mtime and process.poll() is None:
        time.sleep(0.005)
    time.sleep(delay)
    while during_save and not any(run.glob(".*.partial")) and process.poll() is None:
        pass
    process.kill()
    errors = process.communicate()[1].decode()
    if process.returncode != -9:
        sys.exit(f"The run exited before the kill, with code {process.returncode}:\n{errors}")
    return any(run.glob(".*.partial"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--kills", type=int, default=50)
    arguments, flags = parser.parse_known_args()
    rng = random.Random(0)
    with tempfile.TemporaryDirectory() as temp_directory:
        reference_run = Path(temp_directory, "reference")
        interrupted_run = Path(temp_directory, "interrupted")
        train_command = [*STEADYRL, "train", "CartPole-v1", *flags]
        trial_flags = ["--steps", "100k", "--json", "--out", Path(temp_directory, "trial")]
        output = subprocess.check_output([*train_command, *trial_flags], stderr=subprocess.DEVNULL)
        rate = json.loads(output)["steps_per_second"]
        # Long enough to outlast every kill, even if the machine speeds up.
        steps = rate * (arguments.kills + 4) * MAX_KILL_DELAY_SECONDS * 2
        train_command += ["--steps", str(int(steps))]
        subprocess.run([*train_command, "--out", reference_run], check=True, capture_output=True)

        command = [*train_command, "--out", interrupted_run, "--checkpoint-seconds", "0.1"]
        kills_during_save = 0
        for kill_index in range(arguments.kills):
            process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE)
            delay = rng.uniform(0, MAX_KILL_DELAY_SECONDS)
            kills_during_save += kill_after_checkpoint(
                process, interrupted_run, delay, kill_index % 3 == 0
            )
            command = [*STEADYRL, "resume", interrupted_run]
        subprocess.run(command, check=True, capture_output=True)

        for name in ("policy.safetensors", "best.safetensors", "checkpoint.safetensors"):
            np.testing.assert_equal(
                load_file(interrupted_run / name), load_file(reference_run / name), name
            )
        for name in ("metrics.csv", "episodes.csv"):
            if (interrupted_run / name).read_bytes() != (reference_run / name).read_bytes():
                sys.exit(f"{name} differs between the interrupted and the reference run")
    print(
        f"{arguments.kills} kills, {kills_during_save} of them during a save: "
        "parameters and logs are identical"
    )


if __name__ == "__main__":
    main()
