"""Measures steadyrl's own time and memory overhead, and prints tables for docs/performance.md.

    python benchmarks/costs.py [exchanges | info | replay | whole]

An argument selects one group of rows.
"""

import argparse
import json
import os
import socket
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

STEADYRL = [sys.executable, "-m", "steadyrl"]
WIDE_OBSERVATION_ENV = """
import gymnasium as gym, numpy as np
def make():
    env, space = gym.make("Pendulum-v1"), gym.spaces.Box(-9, 9, (100,))
    return gym.wrappers.TransformObservation(env, lambda x: np.resize(x, 100), space)
"""


def run_command(*arguments):
    """Run steadyrl, and return its wall-clock seconds, peak memory in MB and last output line."""
    start_time = time.perf_counter()
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL, "text": True}
    process = subprocess.Popen([*STEADYRL, *map(str, arguments)], **pipes)
    output, usage = process.stdout.read(), os.wait4(process.pid, 0)[2]
    return time.perf_counter() - start_time, usage.ru_maxrss / 1024, output.strip().split("\n")[-1]


def train(run_directory, *flags):
    _, megabytes, line = run_command(
        "train", "CartPole-v1", "--json", "--out", run_directory, *flags
    )
    return json.loads(line) | {"megabytes": megabytes}


def train_in_two_processes(run_directory, *flags):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        cluster_flags = ["--coordinator", f"127.0.0.1:{probe.getsockname()[1]}", "--processes", "2"]
    second_process = [
        *STEADYRL,
        "train",
        "CartPole-v1",
        "--out",
        run_directory,
        *flags,
        *cluster_flags,
        "--process-id",
        "1",
    ]
    with subprocess.Popen(second_process, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL):
        return train(run_directory, *flags, *cluster_flags, "--process-id", "0")


def print_row(label, value):
    print(f"| {label} | {value} |", flush=True)


def measure_info_logging(temp_directory):
    """Interleave two runs with the same seed, of which only one logs `info`."""
    import gymnasium as gym

    import steadyrl

    class ManyInfoKeys(gym.Wrapper):
        def step(self, action):
            return *self.env.step(action)[:4], {f"key{index}": 0.5 for index in range(20)}

    for label, wrappers in (("CartPole's `info`", []), ("20 keys at every step", [ManyInfoKeys])):
        settings = {"steps": "200k", "eval_every": "200k", "backend": "gymnasium", "workers": 1}
        create_trainer = partial(
            steadyrl.Trainer, "CartPole-v1", wrappers=wrappers, progress=False, **settings
        )
        with create_trainer() as with_info, create_trainer() as without_info:
            without_info.envs.train_batch.record_episode_info = lambda *_: None
            for _ in range(150):
                for trainer in (with_info, without_info):
                    trainer.advance(1280)
            # `Trainer.summary` has the training time only once a run has finished.
            overhead = with_info._loop.train_seconds / without_info._loop.train_seconds - 1
            print_row(f"Logging {label}", f"{overhead:.1%} more time")


def measure_replay_memory(temp_directory):
    env, run_directory = Path(temp_directory, "wide.py"), Path(temp_directory, "replay")
    env.write_text(WIDE_OBSERVATION_ENV)
    flags = ["--algo", "sac", "--steps", "1M", "--max-seconds", 60, "--json"]
    _, megabytes, _ = run_command("train", f"{env}:make", *flags, "--out", run_directory)
    size = (run_directory / "checkpoint.safetensors").stat().st_size / 1e6
    print_row(
        "SAC, 1M steps of 100 numbers", f"{size:.0f} MB of replay, {megabytes:,.0f} MB at the peak"
    )


def measure_time_breakdown(temp_directory):
    """Break down a command's time with an empty cache, then with a warm one and another gamma."""
    os.environ["XDG_CACHE_HOME"] = f"{temp_directory}/cache"
    for index, command in enumerate(
        ("gymnax:CartPole-v1 --steps 1M", "CartPole-v1", "Taxi-v4", "Hopper-v5 --steps 50k")
    ):
        for cache_state, extra_flags in (
            ("first run", []),
            ("again, new `gamma`", ["--gamma", 0.98]),
        ):
            out = ["--json", "--out", f"{temp_directory}/{index}{cache_state}"]
            seconds, _, line = run_command("train", *command.split(), *extra_flags, *out)
            parts = [json.loads(line)[f"{x}_seconds"] for x in ("train", "compile", "eval")]
            times = (f"{x:.1f}" for x in (seconds, *parts, seconds - sum(parts)))
            print_row(
                f"`{command}`, {cache_state}", " | ".join([*times, f"{parts[0] / seconds:.0%}"])
            )


def measure_collectives(temp_directory):
    for label, train_function, flags in (
        ("one device", train, []),
        ("two CPU devices", train, ["--devices", "2"]),
        ("two processes over loopback", train_in_two_processes, []),
    ):
        summary = train_function(f"{temp_directory}/{label}", "--steps", "128k", *flags)
        rate = summary["steps_per_second"]
        print_row(f"One default update on {label}", f"{128_000 / rate:.2f} ms")


def main(temp_directory):
    directories = (f"{temp_directory}/{index}" for index in range(100))
    print_row("Measure", "Result")
    print_row("---", "---")
    print_row("`--help`", f"{run_command('train', '--help')[0]:.2f} s")
    print_row("A settings error", f"{run_command('train', 'CartPole-v1', '--gamma', 2)[0]:.2f} s")
    os.environ["XDG_CACHE_HOME"] = next(directories)
    peaks = [
        train(run_directory := next(directories))["megabytes"] for _ in ("compiling", "cached")
    ]
    print_row(
        "Peak memory, 100k steps: compiling, then cached", "{:.0f} MB, {:.0f} MB".format(*peaks)
    )
    for arguments in (
        ["eval"],
        ["export", "--out", f"{temp_directory}/a.onnx"],
        ["doctor"],
        ["report", "--out", f"{temp_directory}/a.html"],
    ):
        print_row(
            f"`{arguments[0]}` on that run",
            f"{run_command(arguments[0], run_directory, *arguments[1:])[0]:.1f} s",
        )
    sb3_flags = ["--preset", "sb3", "--num-envs", 256, "--steps"]
    for steps in ("1M", "10M", "100M"):  # the first run only warms the cache
        result = train(run_directory := next(directories), *sb3_flags, steps)
        logs = sum(path.stat().st_size for path in Path(run_directory).glob("*.csv"))
        if steps != "1M":
            sizes = f"{result['megabytes']:.0f} MB of memory, {logs / 1e6:.1f} MB of logs"
            print_row(
                f"{steps} steps, `sb3` preset, 256 envs",
                f"{result['train_seconds']:.1f} s, {sizes}",
            )
    for flags in (
        "--num-envs 1 --steps 100k",
        "--num-envs 8 --steps 500k",
        "--hidden 512,512 --steps 40k",
        "--memory gru --steps 100k",
        "--algo ppo --steps 200k",
        "--algo dqn --steps 100k",
        "--backend gymnasium --steps 200k",
    ):
        rate = train(next(directories), *flags.split())["steps_per_second"]
        print_row(f"Defaults with `{flags.split(' --steps')[0]}`", f"{rate:,.0f} steps/s")
    measure_collectives(temp_directory)
    measure_info_logging(temp_directory)
    measure_replay_memory(temp_directory)


if __name__ == "__main__":
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    groups = {
        "exchanges": measure_collectives,
        "info": measure_info_logging,
        "replay": measure_replay_memory,
        "whole": measure_time_breakdown,
    }
    parser = argparse.ArgumentParser(description=__doc__.split("\n")[0])
    parser.add_argument("group", nargs="?", choices=groups, help="print only these rows")
    measure = groups.get(parser.parse_args().group, main)
    with tempfile.TemporaryDirectory() as temp_directory:
        measure(temp_directory)
