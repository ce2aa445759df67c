"""Measures end-to-end wall-clock time to a target score, for a table in docs/performance.md.

    python benchmarks/race.py --sb3 PYTHON --rejax PYTHON [--only TEXT]

SB3 and SBX use RL Baselines3 Zoo 2.9.2's settings, and rejax those of its own repository. All
compilation caches are warm. A score is reached when the last 20 episodes average it.
"""

import argparse
import json
import math
import os
import statistics
import tempfile
import time

from scores import FIRST_SEED, print_header, print_row
from speed import PEERS, run_json_command, time_call, train

# A peer's timeout is TIMEOUT_FACTOR times steadyrl's time, and at least MIN_TIMEOUT_SECONDS.
TIMEOUT_FACTOR, MIN_TIMEOUT_SECONDS = 2.5, 30
MAX_RUN_SECONDS = 60  # per steadyrl run, in tasks with several seeds
ATARI_PPO = {"num_envs": 8, "steps": 10**7, "n_steps": 128, "n_epochs": 4, "batch_size": 256}
ATARI_PPO |= {"learning_rate": 2.5e-4, "clip_range": 0.1, "ent_coef": 0.01}
ATARI_PPO |= {"annealed": ["learning_rate", "clip_range"]}
GRID_PPO = {
    "num_envs": 8,
    "steps": 10**6,
    "normalize": True,
    "n_steps": 128,
    "learning_rate": 2.5e-4,
}

# "task" is (steadyrl's env, steps, target score, seed count, SB3's env).
# The other keys hold each peer's settings.
TASKS = {
    "CartPole": {
        "task": ("CartPole-v1", "100k", 475, 3, "CartPole-v1"),
        "PPO": {"num_envs": 8, "steps": 10**5, "n_steps": 32, "batch_size": 256, "n_epochs": 20}
        | {"gae_lambda": 0.8, "gamma": 0.98, "learning_rate": 1e-3, "clip_range": 0.2}
        | {"annealed": ["learning_rate", "clip_range"]},
        "A2C": {"num_envs": 8, "steps": 500_000},
        "rejax": {"env": "CartPole-v1", "num_envs": 5, "num_steps": 100, "num_epochs": 5}
        | {"num_minibatches": 5, "learning_rate": 7.5e-4, "max_grad_norm": 0.5, "eval_freq": 5000},
    },
    "LunarLander": {
        "task": ("LunarLander-v3", "500k", 200, 3, "LunarLander-v3"),
        "PPO": {"num_envs": 16, "steps": 10**6, "n_steps": 1024, "n_epochs": 4, "ent_coef": 0.01}
        | {"gae_lambda": 0.98, "gamma": 0.999},
        "A2C": {"num_envs": 8, "steps": 200_000, "gamma": 0.995, "ent_coef": 1e-5}
        | {"learning_rate": 8.3e-4, "annealed": ["learning_rate"]},
    },
    "Hopper": {
        "task": ("Hopper-v5", "1M", 2000, 3, "Hopper-v5"),
        "PPO": {"num_envs": 1, "steps": 10**6, "normalize": True, "n_steps": 512, "batch_size": 32}
        | {"n_epochs": 5, "gamma": 0.999, "gae_lambda": 0.99, "learning_rate": 9.80828e-5}
        | {"ent_coef": 0.00229519, "max_grad_norm": 0.7, "vf_coef": 0.835671}
        | {
            "policy_kwargs": {"log_std_init": -2, "ortho_init": False, "relu": True}
            | {"net_arch": [256, 256]}
        },
    },
    "DoorKey-5x5": {
        "task": (grid := "minigrid:MiniGrid-DoorKey-5x5-v0", "40k", 0.9, 3, grid),
        "PPO": GRID_PPO,
    },
    "MinAtar Breakout": {
        "task": ("gymnax:Breakout-MinAtar", "1M", 10, 3, "minatar:breakout"),
        "PPO": GRID_PPO,  # the Zoo has none for MinAtar
        "rejax": {"env": "Breakout-MinAtar", "num_envs": 32, "num_steps": 32, "num_epochs": 4}
        | {"num_minibatches": 4, "learning_rate": 2.567e-4, "max_grad_norm": 1, "gamma": 0.995}
        | {"eval_freq": 50_000},
    },
    "Pong": {
        "task": ("PongNoFrameskip-v4", "1M", -15, 1, "ale_py:PongNoFrameskip-v4"),
        "PPO": ATARI_PPO,
    },
}


def time_steadyrl(env, steps, score, seeds, cache):
    """Return the median seconds and steps, and the seconds that an empty cache adds."""
    warm_up_settings = {"steps": steps, "stop_at": score, "max_seconds": 0.001, "eval_max_steps": 1}
    cold, warm = (time_call(train, env, cache, **warm_up_settings) for _ in range(2))
    runs = []
    for seed in range(FIRST_SEED, FIRST_SEED + seeds):
        start_time = time.perf_counter()
        timeout = MAX_RUN_SECONDS if seeds > 1 else math.inf
        summary = train(env, cache, steps=steps, stop_at=score, seed=seed, max_seconds=timeout)
        reached = summary["stopped_by"] == "stop_at"
        runs.append((time.perf_counter() - start_time if reached else math.inf, summary["steps"]))
    return *map(statistics.median, zip(*runs, strict=True)), cold - warm


def iterate_peers(task, env):
    """Yield each peer's name, interpreter, script and keyword arguments."""
    if "rejax" in task:
        job = {"algo": "PPO", "agent_kwargs": {"activation": "tanh"}} | task["rejax"]
        yield "rejax PPO", ARGUMENTS.rejax, "run_rejax.py", job
    for name, library in (("SBX", "sbx"), ("SB3", "stable_baselines3")):
        for algo in ("PPO", "A2C") if name == "SB3" else ("PPO",):
            if algo in task:
                job = {"library": library, "algo": algo, "env": env} | task[algo]
                yield f"{name} {algo}", ARGUMENTS.sb3, "run_sb3.py", job


def time_peer(name, python, script, job, seeds, timeout, cache):
    """Return the median run's seconds (inf after a timeout), score and steps."""
    variables = os.environ | {"JAX_COMPILATION_CACHE_DIR": cache}
    variables["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0"

    def run(seed, timeout, **changes):
        start_time = time.time()
        arguments = json.dumps(job | {"seed": seed, "deadline": start_time + timeout} | changes)
        reached, *score_and_steps = run_json_command(
            python, PEERS / script, "train_to_target", arguments, env=variables
        )
        return time.time() - start_time if reached else math.inf, *score_and_steps

    # One update warms the compilation cache. SB3 compiles nothing.
    if name.startswith("rejax"):
        run(0, 0)
    elif name.startswith("SBX"):
        run(0, math.inf, steps=1)
    runs = []
    while len(runs) < seeds and sum(math.isinf(x[0]) for x in runs) <= seeds // 2:
        runs.append(run(FIRST_SEED + len(runs), timeout))
    return sorted(runs, key=lambda x: x[0])[seeds // 2]


def compare_on_task(label, task, cache):
    env, max_steps, score, seeds, sb3_env = task["task"]
    steadyrl_seconds, steps, cold_cache_seconds = time_steadyrl(env, max_steps, score, seeds, cache)
    time_text = f"{steadyrl_seconds:.1f} (first run: {steadyrl_seconds + cold_cache_seconds:.1f})"
    print_row(f"{label}, to {score:,}", "steadyrl", time_text, f"{steps:,.0f}", "")
    timeout = max(TIMEOUT_FACTOR * steadyrl_seconds, MIN_TIMEOUT_SECONDS)
    if math.isinf(timeout):  # steadyrl did not reach the score
        return
    for name, python, script, job in iterate_peers(task, sb3_env):
        peer_seconds, last_score, steps = time_peer(
            name, python, script, job | {"target": score}, seeds, timeout, cache
        )
        time_text, ratio = f"{peer_seconds:.1f}", f"{peer_seconds / steadyrl_seconds:.1f}x"
        if math.isinf(peer_seconds):
            time_text = f"not within {timeout:.0f}"
            if last_score is not None:
                time_text += f"; at {last_score:.3g}"
            ratio = f"over {timeout / steadyrl_seconds:.1f}x"
        print_row("", name, time_text, f"{steps:,}", ratio)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--sb3", metavar="PYTHON", required=True, help="interpreter with SB3 and SBX installed"
    )
    parser.add_argument("--rejax", metavar="PYTHON", required=True)
    parser.add_argument(
        "--only", default="", help="run only the tasks whose name contains this text"
    )
    ARGUMENTS = parser.parse_args()
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    print_header("Task", "Library", "Seconds", "Steps", "Against ours")
    for label, task in TASKS.items():
        if ARGUMENTS.only in label:
            with tempfile.TemporaryDirectory() as cache:
                compare_on_task(label, task, cache)
