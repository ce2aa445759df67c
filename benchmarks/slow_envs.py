"""Benchmarks for slow envs: the SAC tables in docs/performance.md and docs/which-algorithm.md.

    python benchmarks/slow_envs.py peers --peers PYTHON [--only TEXT] [--settings zoo equal]
    python benchmarks/slow_envs.py costs [--only TEXT]

PYTHON is an interpreter with stable-baselines3, sbx-rl and MuJoCo. A score is reached when the
last 20 training episodes average it.
"""

import argparse
import json
import statistics
import subprocess
import time
from datetime import timedelta
from functools import partial

import gymnasium as gym
from scores import FIRST_SEED, print_header, print_row
from speed import PEERS, train

from steadyrl.envs.manager import open_envs

# env: (steadyrl's steps, target score, seed count, RL Baselines3 Zoo's settings)
PEER_TASKS = {
    "Pendulum-v1": (15_000, -200, 1, {"learning_rate": 1e-3}),
    "Walker2d-v5": (100_000, 2000, 1, {"learning_starts": 10_000}),
}
# steadyrl's SAC defaults, under Stable-Baselines3's names.
EQUAL_SETTINGS = {
    "num_envs": 8,
    "gradient_steps": 4,
    "batch_size": 128,
    "n_steps": 2,
    "tau": 0.03,
    "learning_rate": 1e-3,
    "learning_starts": 1000,
    "policy_kwargs": {"net_arch": {"pi": [64, 64], "qf": [128, 128]}},
}
# A peer's timeout is its factor times steadyrl's time, and at least MIN_TIMEOUT_SECONDS.
TIMEOUT_FACTORS, MIN_TIMEOUT_SECONDS = {"stable_baselines3": 8, "sbx": 3}, 120
# env: (target score, steps by algorithm)
STEP_COST_TASKS = {
    "CartPole-v1": (475, {"a2c": "100k", "ppo": "100k", "dqn": "200k"}),
    "Pendulum-v1": (-200, {"a2c": "100k", "ppo": "100k", "sac": "15k"}),
    "Walker2d-v5": (2000, {"a2c": "1M", "ppo": "1M", "sac": "100k"}),
}
STEP_SECONDS = (1e-5, 1e-3, 0.1)


def train_to_score(env, algo, steps, score, seed):
    """Return the run's summary, with the end-to-end time under "seconds"."""
    start_time = time.perf_counter()
    options = {"eval_every": steps, "eval_episodes": 1, "workers": 1, "backend": "gymnasium"}
    summary = train(env, algo=algo, steps=steps, stop_at=score, seed=FIRST_SEED + seed, **options)
    assert summary["stopped_by"] == "stop_at", f"{algo} did not reach {score} on {env}"
    return summary | {"seconds": time.perf_counter() - start_time}


def time_peer(timeout=None, **job):
    """Return the end-to-end seconds and the steps per second, or (inf, None) after a timeout."""
    start_time = time.perf_counter()
    command = [ARGUMENTS.peers, PEERS / "run_sb3.py", "time_sac", json.dumps(job)]
    try:
        steps, seconds = json.loads(subprocess.check_output(command, timeout=timeout))
    except subprocess.TimeoutExpired:
        return float("inf"), None
    return time.perf_counter() - start_time, steps / seconds


def compare_with_peers(env):
    steps, score, seeds, zoo_settings = PEER_TASKS[env]
    train(env, algo="sac", steps=steps, max_seconds=1, backend="gymnasium")  # warms the cache
    runs = [train_to_score(env, "sac", steps, score, seed) for seed in range(seeds)]
    steadyrl_seconds, rate = (
        statistics.median(x[key] for x in runs) for key in ("seconds", "steps_per_second")
    )
    print_row(env, "steadyrl", "default", steadyrl_seconds, "", rate)
    for library, timeout_factor in TIMEOUT_FACTORS.items():
        timeout = max(timeout_factor * steadyrl_seconds, MIN_TIMEOUT_SECONDS)
        for name in ARGUMENTS.settings:
            settings = EQUAL_SETTINGS if name == "equal" else zoo_settings
            job = {"library": library, "env": env} | settings
            peer_seconds = statistics.median(
                time_peer(timeout, steps=10**7, target=score, seed=seed, **job)[0]
                for seed in range(seeds)
            )
            prefix = "over " if peer_seconds > timeout else ""
            peer_seconds = min(peer_seconds, timeout)
            rate = time_peer(steps=4000, **job)[1] if name == "equal" else ""
            print_row(
                env,
                library,
                name,
                f"{prefix}{peer_seconds:.0f}",
                f"{prefix}{peer_seconds / steadyrl_seconds:.1f}x",
                rate,
            )


def extrapolate_step_costs(env):
    """Print the training time if each env step took each of `STEP_SECONDS` instead."""
    with open_envs(partial(gym.make, env)) as envs:
        step_seconds = envs.properties.step_seconds
    score, steps_by_algo = STEP_COST_TASKS[env]
    for algo, max_steps in steps_by_algo.items():
        runs = [
            train_to_score(env, algo, max_steps, score, seed)
            for seed in range(1 if "-v5" in env else 5)
        ]
        steps, seconds = (statistics.median(x[k] for x in runs) for k in ("steps", "train_seconds"))
        times = (
            timedelta(seconds=round(seconds + steps * (x - step_seconds))) for x in STEP_SECONDS
        )
        print_row(f"{env}, to {score:,}", algo, f"{steps:,.0f}", *times)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", choices=("peers", "costs"))
    parser.add_argument("--peers", metavar="PYTHON", default="python")
    parser.add_argument(
        "--only", default="", help="run only the tasks whose name contains this text"
    )
    parser.add_argument("--settings", nargs="+", choices=("zoo", "equal"), default=["zoo", "equal"])
    ARGUMENTS = parser.parse_args()
    if ARGUMENTS.table == "peers":
        print_header("Task", "Library", "Settings", "Seconds", "Ratio", "Steps/s")
        envs, print_rows = PEER_TASKS, compare_with_peers
    else:
        print_header("Task", "Algorithm", "Steps", "At 10 µs", "At 1 ms", "At 100 ms")
        envs, print_rows = STEP_COST_TASKS, extrapolate_step_costs
    for env in envs:
        if ARGUMENTS.only in env:
            print_rows(env)
