"""The tasks of benchmarks/doctor.py, and how each fault is injected into them."""

from functools import partial
from pathlib import Path
from typing import NamedTuple

from steadyrl.diagnostics import Cause


def create_task(name, steps, file="doctor_tasks.py", **env_kwargs):
    env = f"{Path(__file__).with_name(file).resolve()}:{name}"
    return {"env": env, "steps": steps, "env_kwargs": env_kwargs, "eval_episodes": 30}


class Suite(NamedTuple):
    """Tasks by category. Unless noted, the default settings converge within each task's steps."""

    learnable: list  # any fault can be injected
    discrete: list
    continuous: list
    sparse: list  # too few steps to find the reward
    partially_observable: list  # different states give the same observation
    slow: list  # too few steps to approach the default's final score
    other_healthy: list


UNBOUNDED_UPDATES = {"learning_rate": 1.0, "max_kl": float("inf"), "decay": False}
# Each cause, the `Suite` category that it is injected into, and the settings that inject it.
FAULTS = {
    Cause.COLLAPSE: ("learnable", {}),  # see `RunCache.inject_fault`
    Cause.LARGE_UPDATES: ("learnable", UNBOUNDED_UPDATES),
    Cause.SMALL_UPDATES: ("learnable", {"learning_rate": 1e-6}),
    Cause.DIVERGED_CRITIC: ("learnable", {"critic_learning_rate": 30.0}),
    Cause.WEAK_CRITIC: ("learnable", {"critic_learning_rate": 1e-7}),
    Cause.LOST_ENTROPY: ("continuous", {"log_std": -6.0}),
    Cause.SATURATED: ("continuous", {"log_std": 2.0, "entropy_coef": 1.0}),
    Cause.NO_REWARD: ("sparse", {}),
    Cause.RANDOM: ("discrete", {"entropy_coef": 1e4}),
    Cause.GREEDY_GAP: ("partially_observable", {}),
    Cause.IMPROVING: ("slow", {}),
}

# The default interval. Other tasks evaluate only once, to save time.
PERIODIC_EVAL = {"eval_every": 50_000}
CARTPOLE = {"env": "CartPole-v1", "steps": 60_000}
PENDULUM = {"env": "Pendulum-v1", "steps": 150_000}
ACROBOT = {"env": "Acrobot-v1", "steps": 100_000}
LAKE = {"env": "FrozenLake-v1", "steps": 150_000, "eval_episodes": 30}
BLACKJACK = {"env": "Blackjack-v1", "steps": 20_000, "eval_episodes": 500}
BALANCE = {"env": "InvertedPendulum-v5", "steps": 30_000, "eval_episodes": 5}
CATCH, THERMOSTAT = create_task("Catch", 25_000), create_task("Thermostat", 40_000)
STEER, FLAP = create_task("Steer", 50_000), create_task("Flap", 80_000) | PERIODIC_EVAL
CALIBRATION = Suite(
    learnable=[
        CARTPOLE,
        PENDULUM,
        ACROBOT,
        CATCH,
        THERMOSTAT,
        STEER,
        FLAP,
        *(create_task(name, 80_000) for name in ("Lift", "Valve")),
    ],
    discrete=[
        *(CARTPOLE, LAKE, CATCH, BLACKJACK, FLAP),
        create_task("Grid", 20_000),
        create_task("Hanoi", 30_000, discs=3, time_limit=100),
        create_task("Queues", 60_000),
        create_task("Fishery", 80_000),
    ],
    continuous=[
        PENDULUM,
        create_task("PointMass", 60_000),
        THERMOSTAT,
        BALANCE,
        STEER,
        create_task("Crane", 80_000),
        create_task("Dose", 250_000) | PERIODIC_EVAL,
    ],
    sparse=[
        {"env": "MountainCar-v0", "steps": 5_000},
        {"env": "FrozenLake8x8-v1", "steps": 5_000, "env_kwargs": {"is_slippery": False}},
        create_task("Grid", 5_000, size=9, time_limit=40),
        create_task("Grid", 5_000, size=12, time_limit=80, cost=1),
        create_task("Lock", 5_000, length=13),
        create_task("Hanoi", 5_000, discs=3, time_limit=15),
        create_task("Corridor", 5_000, length=20),
        create_task("Island", 5_000, distance=22),
        create_task("Errand", 5_000, length=14),
    ],
    partially_observable=[
        create_task("Blind", 10_000, path="001"),
        create_task("Blind", 10_000, path="1010", reward="cost"),
        create_task("Blind", 10_000, path="0120", reward="goal"),
        create_task("Blind", 10_000, path="110011", reward="progress"),
        *(create_task(name, 20_000) for name in ("Aliased", "Rival", "Forage")),
    ],
    slow=[
        PENDULUM | {"steps": 25_000},
        ACROBOT | {"steps": 12_000},
        {"env": "MountainCar-v0", "steps": 40_000},
        {"env": "LunarLander-v3", "steps": 80_000},
        {"env": "HalfCheetah-v5", "steps": 100_000, "eval_episodes": 3},
        {"env": "Reacher-v5", "steps": 25_000, "eval_episodes": 30},
        {"env": "Pusher-v5", "steps": 50_000},
    ],
    other_healthy=[
        {"env": "MountainCar-v0", "steps": 500_000},
        {"env": "MountainCarContinuous-v0", "steps": 200_000},
        create_task("Chase", 120_000),
        create_task("Machine", 30_000),
        create_task("Dodge", 100_000) | PERIODIC_EVAL,
        *(create_task("Pick", 60_000) | {"algo": algo} for algo in ("a2c", "ppo", "dqn")),
        *(task | {"algo": "ppo"} for task in (CARTPOLE, PENDULUM, ACROBOT, THERMOSTAT)),
        CARTPOLE | {"algo": "dqn", "steps": 200_000},
        CATCH | {"algo": "dqn"},
    ],
)

# No rule was calibrated on these. Their sizes and steps were chosen by score, on other seeds.
create_held_out_task = partial(create_task, file="doctor_held_out_tasks.py")
BEAM, ROVER, JUNCTION, SUBMARINE, GARDEN = (
    create_held_out_task(name, 80_000) | PERIODIC_EVAL
    for name in ("Beam", "Rover", "Junction", "Submarine", "Garden")
)
HELD_OUT = Suite(
    learnable=[BEAM, ROVER, SUBMARINE],
    discrete=[JUNCTION, SUBMARINE, GARDEN],
    continuous=[BEAM, ROVER, create_held_out_task("Shower", 300_000) | PERIODIC_EVAL],
    sparse=[
        create_held_out_task("Cube", 5_000, size=7),
        create_held_out_task("Stack", 5_000, height=14),
        create_held_out_task("Upstream", 5_000, distance=13),
    ],
    partially_observable=[
        create_held_out_task(name, 20_000) for name in ("Bakery", "Stamps", "Penalties")
    ],
    slow=[
        {"env": "Hopper-v5", "steps": 20_000},
        create_held_out_task("Shower", 8_000),
        create_held_out_task("Rover", 8_000),
    ],
    other_healthy=[
        *(task | {"algo": "ppo"} for task in (BEAM, ROVER, JUNCTION, SUBMARINE, GARDEN)),
        *(task | {"algo": "dqn"} for task in (JUNCTION, SUBMARINE, GARDEN)),
    ],
)
