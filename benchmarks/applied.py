"""Prints the table of applied tasks in docs/results.md. Finished runs are reused.

    pip install or-gym-inventory pcgym gym-electric-motor
    python benchmarks/applied.py TASK [TASK ...] [--steps 100k] [--seeds 3]

Each controller's parameters are tuned on other episodes than those on which it is compared with
the policies. The controller and the policies are then scored on the same episode seeds.
"""

import argparse
import json
from pathlib import Path

import numpy as np
import scipy.optimize
from applied_tasks import TASKS
from scores import RESULTS, format_interval, load_or_train, print_header, print_row

TEST_SEEDS, FIRST_TUNING_SEED = range(50), 1000
EVALUATIONS_PER_PARAMETER = 40


def compute_mean_return(env, create_act, seeds):
    total = 0.0
    for seed in seeds:
        (observation, _), is_done = env.reset(seed=int(seed)), False
        act = create_act()
        while not is_done:
            observation, reward, terminated, truncated, _ = env.step(act(observation))
            total, is_done = total + float(reward), terminated or truncated
    return total / len(seeds)


def load_or_score_controller(name):
    """Return the controller's tuned parameters and its mean test return."""
    path, task = RESULTS / f"controller-{name}.json", TASKS[name]
    if path.exists():
        return json.loads(path.read_text())
    env, parameters = task.make_env(), np.zeros(0)

    def score(parameters, seeds):
        return compute_mean_return(env, lambda: task.create_controller(env, parameters), seeds)

    if initial := task.initial_parameters:
        parameters = scipy.optimize.minimize(
            lambda x: -score(x, FIRST_TUNING_SEED + np.arange(task.tuning_episodes)),
            initial,
            method="Nelder-Mead",
            options={"maxfev": EVALUATIONS_PER_PARAMETER * len(initial)},
        ).x
    result = {"parameters": parameters.tolist(), "score": score(parameters, TEST_SEEDS)}
    RESULTS.mkdir(exist_ok=True)
    path.write_text(json.dumps(result))
    return result


def print_task_row(name, steps, seed_count):
    task = TASKS[name]
    env_name = f"{Path(__file__).with_name('applied_tasks.py')}:{task.make_env.__name__}"
    run = load_or_train(f"{name}-{steps}", env_name, steps=steps, seeds=seed_count)
    env = task.make_env()
    policies = (seed.policy for seed in run.seeds)
    scores = np.array([compute_mean_return(env, lambda p=x: p.act, TEST_SEEDS) for x in policies])
    controller_cells = (task.controller_name, load_or_score_controller(name)["score"])
    policy_cells = (scores.mean(), format_interval(scores), scores.min())
    print_row(name, steps, seed_count, *policy_cells, *controller_cells)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tasks", nargs="+", choices=TASKS)
    parser.add_argument("--steps", default="100k")
    parser.add_argument("--seeds", type=int, default=3)
    arguments = parser.parse_args()
    titles = ("Mean", "95% interval", "Worst seed", "Controller", "Its score")
    print_header("Task", "Steps", "Seeds", *titles)
    for task_name in arguments.tasks:
        print_task_row(task_name, arguments.steps, arguments.seeds)
