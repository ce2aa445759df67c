"""Prints the tables of docs/controllers.md. Finished runs are reused.

    pip install ".[box2d,mujoco]" or-gym-inventory scipy
    python benchmarks/controllers.py TABLE [--only TEXT] [--seeds N]

FetchPush needs envpool, and `cloning` needs torch.
"""

import argparse
import resource
import subprocess
import sys
import time
from pathlib import Path

import controller_tasks
import gymnasium as gym
import numpy as np
import pandas as pd
from scores import FIRST_SEED, RESULTS, load_or_train, print_header, print_row

import steadyrl
from steadyrl.console import format_number
from steadyrl.intervals import compute_t_quantile

TASKS = Path(controller_tasks.__file__)
BACKLOG = f"{TASKS.with_name('applied_tasks.py')}:make_backlog"
LANDER = f"{TASKS}:land"
BASE_STOCK = f"{TASKS.parent.parent}/examples/inventory_from_rule.py:BaseStock"
FIRST_LOG_SEED = 1000


def write_log(name, make_env, act, episode_count):
    """Return the path of a CSV file of a controller's episodes."""
    if not (path := RESULTS / f"{name}.csv").exists():
        env, rows = make_env(), []
        for episode in range(episode_count):
            observation, is_done = env.reset(seed=FIRST_LOG_SEED + episode)[0], False
            while not is_done:
                parts = (
                    observation if isinstance(observation, dict) else {"observation": observation}
                )
                parts = parts | {"action": (action := act(observation))}
                row = {f"{k}_{i}": x for k, v in parts.items() for i, x in enumerate(np.ravel(v))}
                observation, reward, terminated, truncated, _ = env.step(action)
                rows.append(row | {"reward": reward, "terminated": terminated, "episode": episode})
                is_done = terminated or truncated
        RESULTS.mkdir(exist_ok=True)
        pd.DataFrame(rows).to_csv(path, index=False)
    return path


def get_lander_log():
    return write_log("lander", lambda: gym.make("LunarLander-v3"), controller_tasks.land, 50)


def get_hopper_log():
    """Log a policy that was stopped at a return of about 1,000."""
    run = load_or_train("weak hopper", "Hopper-v5", steps="120k", stop_at=600)
    return write_log("hopper", lambda: gym.make("Hopper-v5"), run.policy.act, 50)


def get_push_log():
    return write_log("push", controller_tasks.SinglePushEnv, controller_tasks.push, 100)


# Rows are (name, env, steps, demonstrations, other settings).
IMITATION = [
    ("LunarLander, heuristic", "LunarLander-v3", "30k", LANDER, {"baseline": LANDER}),
    ("LunarLander, heuristic", "LunarLander-v3", "200k", LANDER, {"baseline": LANDER}),
    ("LunarLander, CSV", "LunarLander-v3", "0", get_lander_log, {"baseline": LANDER}),
    ("LunarLander, CSV", "LunarLander-v3", "100k", get_lander_log, {"baseline": LANDER}),
    ("Inventory, base stock", BACKLOG, "50k", BASE_STOCK, {"baseline": BASE_STOCK}),
    ("Hopper, weak log", "Hopper-v5", "300k", get_hopper_log, {"eval_episodes": 20}),
    ("Hopper, from scratch", "Hopper-v5", "300k", "", {"eval_episodes": 20}),
    (
        "FetchPush, scripted log",
        "envpool:FetchPush-v4",
        "100k",
        get_push_log,
        {"algo": "sac", "score_by": "success_rate"},
    ),
]


def format_values(values):
    return ", ".join(map(format_number, values))


def print_imitation_table(only, seed_count):
    print_header("Task", "Steps", "Mean", "Each seed", "Baseline", "Paired difference")
    for name, env, steps, demonstrations, settings in IMITATION:
        if only not in f"{name} {steps}":
            continue
        source = demonstrations() if callable(demonstrations) else demonstrations
        settings = {"seeds": seed_count, "eval_every": "1B"} | settings
        run = load_or_train(f"{name} {steps}", env, steps=steps, demonstrations=source, **settings)
        summaries = [seed.summary for seed in run.seeds]
        scores, cells = [summary["score"] for summary in summaries], ["", ""]
        if "baseline" in settings:
            differences = np.array([summary["baseline_difference"] for summary in summaries])
            margin = (
                compute_t_quantile(len(scores) - 1) * differences.std(ddof=1) / len(scores) ** 0.5
            )
            difference = f"{format_number(differences.mean())} ± {format_number(margin)}"
            cells = [np.mean(scores) - differences.mean(), difference]
        print_row(name, steps, np.mean(scores), format_values(scores), *cells)


def print_velocity_table(only, seed_count):
    print_header("Task", "Steps", "Return of each seed", "Cost of each seed (limit 25)")
    for env in controller_tasks.SPEED_LIMITS:
        if only in env:
            settings = {"steps": "1M", "seeds": seed_count, "eval_episodes": 20, "cost_limit": 25}
            run = load_or_train(f"speed-{env}", env, wrappers=f"{TASKS}:SpeedCost", **settings)
            columns = ([x.summary[key] for x in run.seeds] for key in ("eval_return", "eval_cost"))
            print_row(env, "1M", *map(format_values, columns))


def print_optimum_table(only, seed_count):
    """Score each final policy exactly, on an instance that no constant was tuned on."""
    print_header("Cost scale", "Return, of the optimum", "Cost, of the limit")
    for scale in (1e-3, 1.0, 1e3):
        task = controller_tasks.TabularTask(scale, instance=2)
        settings = {"steps": "200k", "seeds": seed_count, "cost_limit": task.limit}
        run = load_or_train(f"tabular-{scale:g}", task, **settings)
        policies = (seed.policy.act(np.arange(task.state_count)) for seed in run.seeds)
        fractions = np.array([*map(task.evaluate_exactly, policies)]) / [task.solve(), task.limit]
        print_row(scale, *(", ".join(f"{x:.1%}" for x in column) for column in fractions.T))


def print_cost_table(only, seed_count):
    """Measure the throughput with and without a constraint, alternately."""
    print_header("Env", "Steps/s", "With a cost limit")
    tasks = {
        "Tabular, compiled": (controller_tasks.TabularTask(), 100_000, {}),
        "Hopper-v5": ("Hopper-v5", 10_000, {"wrappers": controller_tasks.SpeedCost}),
    }
    for name, (env, steps, settings) in tasks.items():
        settings |= {"steps": "1B", "progress": False, "workers": 1}
        trainers = [steadyrl.Trainer(env, **settings | x) for x in ({}, {"cost_limit": 12})]
        seconds = np.zeros((3, 2))
        for index in np.ndindex(seconds.shape):
            start_time = time.perf_counter()
            trainers[index[1]].advance(steps)
            seconds[index] = time.perf_counter() - start_time
        print_row(name, *steps / np.median(seconds, 0))


def print_cloning_table(only, seed_count):
    """Clone a CSV file of 1M steps as a whole command, and beside a plain PyTorch loop."""
    if not (path := RESULTS / "million.csv").exists():
        rng, frame = np.random.default_rng(0), pd.read_csv(get_lander_log())
        states = frame.filter(like="observation").sample(10**6, replace=True, random_state=rng)
        states.iloc[:, :6] += rng.normal(0, 0.2, (10**6, 6)) * states.std().to_numpy()[:6]
        actions = [controller_tasks.land(row) for row in states.to_numpy()]
        states.assign(action=actions).to_csv(path, index=False, float_format="%.6g")
    print_header("Tool", "Seconds", "Held-out accuracy", "Peak memory")
    directory = RESULTS / f"million-{time.time_ns()}"
    flags = [
        "--steps",
        "0",
        "--demonstrations",
        path,
        "--seed",
        str(FIRST_SEED),
        "--out",
        directory,
    ]
    start_time = time.perf_counter()
    subprocess.run(
        [sys.executable, "-m", "steadyrl", "train", "LunarLander-v3", *flags], check=True
    )
    seconds = time.perf_counter() - start_time
    accuracy = steadyrl.Run(directory).summary["clone"]["accuracy"]
    memory = f"{resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 1e6:.2f} GB"
    print_row("steadyrl", seconds, f"{accuracy:.2%}", memory)
    command = [arguments.torch, TASKS.parent / "peers/clone_with_torch.py", path]
    start_time = time.perf_counter()
    reached = subprocess.check_output([*command, str(accuracy), str(3 * seconds)])
    print_row("PyTorch", time.perf_counter() - start_time, f"{float(reached):.2%}", "")


if __name__ == "__main__":
    commands = {
        "imitation": print_imitation_table,
        "velocity": print_velocity_table,
        "optimum": print_optimum_table,
        "throughput": print_cost_table,
        "cloning": print_cloning_table,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", choices=commands)
    parser.add_argument("--only", default="", help="run only the rows that contain this text")
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--torch", metavar="PYTHON", default="python")
    arguments = parser.parse_args()
    commands[arguments.table](arguments.only, arguments.seeds)
