"""Prints the tables of docs/entities.md. Finished runs are reused.

    pip install ".[jumanji]" scipy
    python benchmarks/entities.py TABLE [--seeds N] [--steps N]

Policies and references are scored on the same instances.
"""

import argparse
import itertools
import time
from pathlib import Path

import jax
import jumanji
import numpy as np
import scipy.optimize
import scipy.sparse.csgraph
from gymnasium.spaces import Box, Discrete
from jumanji.environments.routing.tsp.generator import UniformGenerator
from scores import RESULTS, load_or_train, print_header, print_row

import steadyrl
from steadyrl.console import format_number
from steadyrl.envs.adapters.jumanji import JumanjiEnv

JOB_SHOP = Path(__file__).parent.parent / "examples/job_shop.py"
INSTANCE_COUNT = 1000


def run_instances(env, act):
    """Return the first observations and the return of each instance. `act` takes a batch."""
    keys = jax.random.split(jax.random.key(0), INSTANCE_COUNT)
    state, first_observation = jax.vmap(env.reset)(keys)
    step, observation = jax.jit(jax.vmap(env.step)), first_observation
    returns, is_active = np.zeros(INSTANCE_COUNT), np.ones(INSTANCE_COUNT, bool)
    while is_active.any():
        observation = jax.tree.map(np.array, observation)
        observation["action_mask"][~is_active] = True
        state, observation, reward, terminated, truncated, _ = step(keys, state, act(observation))
        returns += np.where(is_active, reward, 0)
        is_active &= ~np.asarray(terminated | truncated)
    return jax.device_get(first_observation), returns


def solve_tsp(coordinates):
    """Return the optimal tour length, by integer programming with subtour elimination."""
    count = len(coordinates)
    first, second = np.array([*itertools.combinations(range(count), 2)]).T
    lengths = np.linalg.norm(coordinates[first] - coordinates[second], axis=1)
    incidence = (first == np.arange(count)[:, None]) | (second == np.arange(count)[:, None])
    constraints = [scipy.optimize.LinearConstraint(incidence, 2, 2)]
    while True:
        result = scipy.optimize.milp(lengths, constraints=constraints, integrality=1, bounds=(0, 1))
        adjacency = np.zeros((count, count))
        adjacency[first, second] = result.x > 0.5
        tour_count, tours = scipy.sparse.csgraph.connected_components(adjacency, directed=False)
        if tour_count == 1:
            return result.fun
        members = tours == np.arange(tour_count)[:, None]
        inner_edges = members[:, first] & members[:, second]
        constraints.append(scipy.optimize.LinearConstraint(inner_edges, ub=members.sum(1) - 1))


def solve_knapsack(weights, values, budget):
    constraint = scipy.optimize.LinearConstraint(weights, ub=budget)
    return -scipy.optimize.milp(-values, constraints=constraint, integrality=1, bounds=(0, 1)).fun


def load_or_solve(name, solve, *instances):
    if not (path := RESULTS / f"optimum-{name}.npy").exists():
        np.save(path, [*map(solve, *instances, strict=True)])
    return np.load(path).mean()


def visit_nearest(observation):
    offsets = observation["cities"]["coordinates"] - observation["position"][:, None]
    return np.where(observation["action_mask"], (offsets**2).sum(-1), np.inf).argmin(1)


def pack_densest(observation):
    density = observation["items"]["values"] / observation["items"]["weights"]
    return np.where(observation["action_mask"], density, -1).argmax(1)


def train_seeds(name, env, default_steps, **settings):
    steps = arguments.steps or default_steps
    run = load_or_train(f"{name}-{steps}", env, steps=steps, seeds=arguments.seeds, **settings)
    return steps, run.seeds


def format_scores(env, seeds):
    scores = [abs(run_instances(env, seed.policy.act)[1].mean()) for seed in seeds]
    return np.mean(scores), ", ".join(map(format_number, scores))


def print_tsp_table():
    steps, seeds = train_seeds("tsp", "jumanji:TSP-v1", "500k")
    print_header("Cities", "Steps", "Tour length", "Each seed", "Nearest neighbor", "Optimum")
    for count in (20, 50):
        env = JumanjiEnv(jumanji.make("TSP-v1", generator=UniformGenerator(count)))
        observation, returns = run_instances(env, visit_nearest)
        coordinates = observation["cities"]["coordinates"]
        optimum = load_or_solve("tsp", solve_tsp, coordinates) if count == 20 else ""
        print_row(count, steps, *format_scores(env, seeds), -returns.mean(), optimum)


def print_knapsack_table():
    steps, seeds = train_seeds("knapsack", "jumanji:Knapsack-v1", "300k")
    print_header("Steps", "Value", "Each seed", "By value per weight", "Optimum")
    env = JumanjiEnv(jumanji.make("Knapsack-v1"))
    observation, returns = run_instances(env, pack_densest)
    items, budgets = observation["items"], [env.env.total_budget] * INSTANCE_COUNT
    optimum = load_or_solve("knapsack", solve_knapsack, items["weights"], items["values"], budgets)
    print_row(steps, *format_scores(env, seeds), returns.mean(), optimum)


def print_job_shop_table():
    env = f"{JOB_SHOP}:JobShop"
    steps, seeds = train_seeds("job-shop", env, "300k")
    print_header("Controller", "Weighted tardiness")
    controllers = {name: f"{JOB_SHOP}:{name}" for name in ("wspt", "edd", "min_slack")}
    controllers |= {f"A2C, {steps}, {x.summary['train_seconds']:.0f} s": x for x in seeds}
    for name, controller in controllers.items():
        print_row(name, -steadyrl.evaluate(controller, env, episodes=INSTANCE_COUNT).mean)


class RandomRows:
    def __init__(self, count):
        self.observation_space, self.action_space = Box(0, 1, (count, 4)), Discrete(count)

    def reset(self, key):
        rows = jax.random.uniform(key, self.observation_space.shape)
        return rows, rows

    def step(self, key, rows, action):
        return rows, rows, rows[action, 0], True, False


def print_scaling_table():
    print_header("Entities", "Milliseconds per step", "Megabytes of temporary arrays")
    for count in (100, 300, 1000):
        settings = {"entities": "observation", "steps": "1B", "devices": 1, "progress": False}
        with steadyrl.Trainer(RandomRows(count), **settings) as trainer:
            start_time = time.perf_counter()
            trainer.advance(1280)
            milliseconds = (time.perf_counter() - start_time) / 1.28
            runner = trainer._loop.runner
            memory = runner._loop.lower(runner.state, runner.envs, 0).compile().memory_analysis()
        print_row(count, milliseconds, memory.temp_size_in_bytes / 1e6)


if __name__ == "__main__":
    commands = {
        "tsp": print_tsp_table,
        "knapsack": print_knapsack_table,
        "job-shop": print_job_shop_table,
        "scaling": print_scaling_table,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", choices=commands)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--steps")
    arguments = parser.parse_args()
    commands[arguments.table]()
