"""Third-party envs for real problems, each with the rule or controller that its field would use.

A controller factory takes an env and the controller's parameters. It returns a function of one
observation, which is used for one episode.
"""

from collections.abc import Callable
from typing import NamedTuple

import gymnasium as gym
import numpy as np
import scipy.stats

MOTOR_ID, MOTOR_EPISODE_STEPS = "Cont-CC-PermExDc-v0", 200


class Task(NamedTuple):
    make_env: Callable
    controller_name: str
    create_controller: Callable
    initial_parameters: tuple = ()  # where the search for the best ones starts
    tuning_episodes: int = 8  # per set of parameters


def make_backlog():
    from or_gym_inventory.inventory_management import InvManagementBacklogEnv

    return InvManagementBacklogEnv()


def make_lost_sales():
    from or_gym_inventory.inventory_management import InvManagementLostSalesEnv

    return InvManagementLostSalesEnv()


def create_echelon_base_stock(env, levels):
    """Order up to a level of echelon inventory position at each stage (Clark and Scarf, 1960)."""

    def act(observation):
        t, orders = env.period, env.action_log  # the observation holds the same recent orders
        on_order = [orders[max(t - lead, 0) : t, i].sum() for i, lead in enumerate(env.lead_time)]
        position = np.cumsum(env.I[t] + on_order)
        return np.clip(np.round(levels - position), 0, env.supply_capacity).astype(np.int64)

    return act


def make_newsvendor():
    from or_gym_inventory.newsvendor import NewsvendorEnv

    return NewsvendorEnv()


def create_critical_ratio_rule(env, parameters):
    """Order the newsvendor quantile of one period's demand, since unsold stock is lost."""

    def act(observation):
        price, cost, holding, shortage, mean_demand = observation[:5]
        ratio = (price - cost + shortage) / (price + shortage + holding)
        return np.float32([max(scipy.stats.poisson.ppf(ratio, mean_demand), 0)])

    return act


def make_network():
    from or_gym_inventory.network_management import NetInvMgmtBacklogEnv

    return NetInvMgmtBacklogEnv()


def create_local_base_stock(env, levels):
    """Each node orders up to a level of its own inventory position, from its cheapest supplier."""
    links = env.reorder_links
    lead_times = [env.lead_times[link] for link in links]

    def act(observation):
        backlog, inventory, *pipelines = np.split(observation, np.cumsum([1, 6, *lead_times[:-1]]))
        orders = np.zeros(len(links), np.float32)
        for node, level, on_hand in zip(env.main_nodes, levels, inventory, strict=True):
            inbound = [index for index, (_, buyer) in enumerate(links) if buyer == node]
            position = on_hand + sum(pipelines[index].sum() for index in inbound)
            position -= backlog[0] if node in env.retail else 0
            cheapest = min(inbound, key=lambda index: env.graph.edges[links[index]]["p"])
            orders[cheapest] = max(level - position, 0)
        return orders

    return act


def make_reactor():
    """The stirred tank reactor of pcgym's README, with a step in the concentration setpoint."""
    import pcgym

    return pcgym.make_env(
        {
            "model": "cstr",
            "N": 100,
            "tsim": 25,
            "SP": {"Ca": [0.85] * 50 + [0.9] * 50},
            "o_space": {"low": np.array([0.7, 300, 0.8]), "high": np.array([1, 350, 0.9])},
            "a_space": {"low": np.array([295]), "high": np.array([302])},
            "x0": np.array([0.8, 330, 0.8]),
        }
    )


def create_pid(env, gains):
    """A PID controller in velocity form, which cannot wind up."""
    errors, output = [0.0, 0.0], 0.0

    def act(observation):
        nonlocal output
        concentration, _, setpoint = (observation + 1) / 2 * [0.3, 50, 0.1] + [0.7, 300, 0.8]
        errors.append(concentration - setpoint)
        before_last, last, error = errors[-3:]
        output = np.clip(
            output + gains @ [error - last, error, error - 2 * last + before_last], -1, 1
        )
        return np.float32([output])

    return act


def make_motor():
    """Current control of a permanently excited DC motor."""
    import gym_electric_motor

    env = gym_electric_motor.make(MOTOR_ID, visualization=())
    return gym.wrappers.TimeLimit(env, MOTOR_EPISODE_STEPS)


def create_motor_pi(env, gains):
    """A PI controller with a feedforward term for the back EMF, and a clamped integral."""
    speed_index, current_index = map(env.unwrapped.state_names.index, ("omega", "i"))
    integral = 0.0

    def act(observation):
        nonlocal integral
        state, (reference,) = observation
        error = reference - state[current_index]
        integral = np.clip(integral + gains[1] * error, -1, 1)
        return np.float32([gains[0] * error + integral + gains[2] * state[speed_index]]).clip(-1, 1)

    return act


ECHELON_RULE = ("Echelon base stock", create_echelon_base_stock, (80, 175, 380))
TASKS = {
    "backlog": Task(make_backlog, *ECHELON_RULE),
    "lost-sales": Task(make_lost_sales, *ECHELON_RULE),
    "newsvendor": Task(make_newsvendor, "Critical ratio", create_critical_ratio_rule),
    "network": Task(
        make_network, "Local base stock", create_local_base_stock, (120, 200, 10, 10, 60, 10), 2
    ),
    "reactor": Task(make_reactor, "PID", create_pid, (100, 25, 50), 1),  # it is deterministic
    "motor": Task(make_motor, "PI", create_motor_pi, (0.3, 0.05, 1), 4),
}
