"""Prints the tables of learning results in docs/results.md. Finished runs are reused.

    python benchmarks/scores.py TABLE [--only TEXT]
    python benchmarks/scores.py sb3 --sb3 PYTHON    # with stable-baselines3, envpool and minatar

A score is the mean over seeds of the final policy's greedy return in the original env.
`breadth`, `mission` and `sac` need envpool, gymnax, minigrid, popgym and gymnasium-robotics.
The last of those needs mujoco<3.12. `ablations` needs or-gym-inventory too.
"""

import argparse
import json
import shlex
import subprocess
from functools import partial
from pathlib import Path

import gymnasium as gym
import numpy as np

import steadyrl
from steadyrl.console import format_number
from steadyrl.envs.manager import open_envs
from steadyrl.evaluation import evaluate_random_policy
from steadyrl.intervals import compute_t_quantile

RESULTS = Path(__file__).parent / "results"
FIRST_SEED = 70_000  # reserved for reporting; tune defaults on seeds below 1,000
# Rows are (env, steps, seed count).
TABLES = {
    "a2c": [
        ("CartPole-v1", "100k", 10),
        ("Acrobot-v1", "200k", 10),
        ("Pendulum-v1", "100k", 10),
        ("MountainCar-v0", "500k", 10),
        ("MountainCarContinuous-v0", "200k", 10),
        ("FrozenLake-v1", "100k", 40),
        ("Taxi-v4", "500k", 4),
        ("LunarLander-v3", "500k", 10),
        ("LunarLanderContinuous-v3", "500k", 10),
        ("Hopper-v5", "1M", 5),
        ("Walker2d-v5", "1M", 5),
        ("HalfCheetah-v5", "1M", 3),
        ("Ant-v5", "1M", 3),
    ],
    "short": [("LunarLander-v3", "150k", 10), ("Hopper-v5", "120k", 10)],
    "held-out": [
        ("InvertedDoublePendulum-v5", "300k", 3),
        ("Reacher-v5", "300k", 3),
        ("Pusher-v5", "300k", 3),
        ("Swimmer-v5", "500k", 2),
    ],
    "ppo": [("CartPole-v1", "100k", 5), ("Pendulum-v1", "200k", 5), ("LunarLander-v3", "1M", 5)],
    "dqn": [
        ("CartPole-v1", "200k", 5),
        ("Acrobot-v1", "200k", 5),
        ("MountainCar-v0", "500k", 5),
        ("LunarLander-v3", "300k", 5),
    ],
    "sac": [
        ("Pendulum-v1", "10k", 5),
        ("Hopper-v5", "100k", 3),
        ("Walker2d-v5", "100k", 3),
        ("HalfCheetah-v5", "100k", 3),
        ("Ant-v5", "100k", 3),
        ("gymnasium_robotics:FetchReach-v4", "15k", 5),
        ("gymnasium_robotics:FetchPush-v4", "300k", 1),
    ],
}
SEA, GRID = f"{Path(__file__).parent}/deep_sea.py:make", "envpool:MiniGrid-"
MODELING = Path(__file__).with_name("modeling_tasks.py")
# Values are (name in modeling_tasks.py, steps, optimal return).
MODELING_TASKS = {
    "Reacher-v5, its time limit reported as `terminated`": ("make_terminated_reacher", "60k", ""),
    "Bounds 100 times wider than the useful actions": ("WideBoundsEnv", "100k", 20),
    "Actions in [0, inf), the best near 50": ("HalfBoundedEnv", "100k", 20),
    "An integer `Box` action": ("IntegerActionEnv", "100k", 20),
    "Fine-tuning after a sensor's offset changed": ("make_shifted_sensor", "100k", 20),
    "An early cost that pays at the episode's end": ("InvestmentEnv", "100k", 22.5),
}
# Tasks on which some default was tuned, and held-out tasks.
# Rows are (name, env, steps, seed count, evaluation episodes, settings).
BREADTH = {
    "Tuned on": [
        ("DoorKey-5x5", f"{GRID}DoorKey-5x5-v0", "40k", 5, 100, {}),
        ("KeyCorridorS3R3", f"{GRID}KeyCorridorS3R3-v0", "300k", 15, 100, {}),
        ("Deep sea 40, one way right", SEA, "300k", 5, 1, {"env_kwargs": "size=40,shuffled=false"}),
        ("Deep sea 40, shuffled", SEA, "300k", 5, 1, {"env_kwargs": "size=40"}),
        ("Atari Pong", "PongNoFrameskip-v4", "400k", 1, 4, {}),
        ("Atari Breakout", "BreakoutNoFrameskip-v4", "1M", 2, 10, {}),
        ("MinAtar Asterix", "gymnax:Asterix-MinAtar", "1M", 3, 50, {}),
        ("MinAtar SpaceInvaders", "gymnax:SpaceInvaders-MinAtar", "1M", 3, 30, {}),
        ("RepeatFirstEasy", "popgym:popgym-RepeatFirstEasy-v0", "500k", 5, 100, {"memory": "gru"}),
    ],
    "Not tuned on": [
        ("DoorKey-8x8", f"{GRID}DoorKey-8x8-v0", "200k", 5, 100, {}),
        ("MultiRoom-N6", f"{GRID}MultiRoom-N6-v0", "2M", 2, 100, {}),
        ("ObstructedMaze-2Dlh", f"{GRID}ObstructedMaze-2Dlh-v0", "2M", 2, 100, {}),
        (
            "Deep sea 16, with its cost",
            "gymnax:DeepSea-bsuite",
            "300k",
            5,
            1,
            {"env_kwargs": "size=16"},
        ),
        ("Atari Qbert", "QbertNoFrameskip-v4", "200k", 1, 10, {}),
        ("Atari Seaquest", "SeaquestNoFrameskip-v4", "200k", 1, 10, {}),
        ("MinAtar Breakout", "gymnax:Breakout-MinAtar", "1M", 9, 50, {}),
        ("MinAtar Freeway", "gymnax:Freeway-MinAtar", "1M", 3, 10, {}),
        ("CheetahRun", "envpool:CheetahRun-v1", "500k", 3, 10, {}),
        ("CartpoleSwingupSparse", "envpool:CartpoleSwingupSparse-v1", "500k", 3, 10, {}),
        ("Jumanji 2048", "envpool:Jumanji/Game2048-v1", "300k", 2, 50, {}),
        (
            "RepeatPreviousEasy",
            "popgym:popgym-RepeatPreviousEasy-v0",
            "300k",
            2,
            100,
            {"memory": "gru"},
        ),
    ],
}
# Tasks for Stable-Baselines3. Rows are (name, env, steps, seed count, evaluation episodes).
PEER_TASKS = [
    ("DoorKey-5x5", f"{GRID}DoorKey-5x5-v0", 40_000, 2, 100),
    ("DoorKey-8x8", f"{GRID}DoorKey-8x8-v0", 200_000, 1, 32),
    ("KeyCorridorS3R3", f"{GRID}KeyCorridorS3R3-v0", 300_000, 1, 32),
    ("MinAtar Breakout", "breakout", 1_000_000, 1, 50),
    ("CheetahRun", "envpool:CheetahRun-v1", 500_000, 1, 10),
]
PEER_SETTINGS = {"A2C": {}, "PPO": {"n_steps": 128, "batch_size": 256, "learning_rate": 2.5e-4}}
RELIABILITY = [("Hopper-v5", "120k"), (f"{GRID}KeyCorridorS3R3-v0", "300k")]
SMALL_TASKS = ("CartPole-v1", "Acrobot-v1", "Pendulum-v1")
BACKLOG = f"{Path(__file__).with_name('applied_tasks.py')}:make_backlog"
# Each component is ablated on a task where it matters.
# Values are (changed settings, env, steps, seed count, base settings).
ABLATIONS = {
    "Adam for SOAP": ({"optimizer": "adam"}, "Pendulum-v1", "100k", 10, {}),
    "no level tracking": ({"level_rate": 0}, "FrozenLake-v1", "100k", 20, {}),
    "no KL limit": ({"max_kl": "inf"}, "Pendulum-v1", "100k", 10, {"learning_rate": 0.3}),
    "no growth": ({"kl_aim": 0}, "Pendulum-v1", "100k", 10, {"learning_rate": 1e-4}),
    "no choice floor": ({"choice_floor": 0}, "LunarLander-v3", "300k", 6, {}),
    "full credit for noise": (
        {"noise_credit": 1},
        "Pendulum-v1",
        "100k",
        30,
        {"learning_rate": 0.03},
    ),
    "no credit for noise": ({"noise_credit": 0}, "LunarLanderContinuous-v3", "300k", 4, {}),
    "no bound penalty": ({"bound_coef": 0}, "MountainCarContinuous-v0", "200k", 6, {}),
    "no curiosity": ({"curiosity": 0}, f"{GRID}DoorKey-8x8-v0", "200k", 3, {}),
    "no rehearsal": ({"rehearsal": 0}, f"{GRID}KeyCorridorS3R3-v0", "300k", 3, {}),
    "images as they come": ({"images": "nature"}, f"{GRID}DoorKey-5x5-v0", "40k", 3, {}),
    "linear decay": ({"decay_fraction": 1}, "Pendulum-v1", "25k", 10, {}),
    "constant gamma": ({"horizon_warm_up": 0}, BACKLOG, "100k", 4, {}),
    "fixed reward offset": ({"centering_rate": 0}, BACKLOG, "100k", 4, {}),
    "time-blind critic": (
        {"time_aware": False},
        f"{MODELING}:make_terminated_reacher",
        "60k",
        4,
        {},
    ),
    "fixed action scale": ({"adaptive_scale": False}, f"{MODELING}:WideBoundsEnv", "100k", 4, {}),
    "no noise rate": ({"noise_rate": 1}, f"{MODELING}:WideBoundsEnv", "40k", 4, {}),
    "textbook": ({"preset": "textbook"}, "Pendulum-v1", "100k", 10, {}),
}
# These ablations affect how fast and how stably CartPole is solved, not its final score.
STABILITY = {"default": {}, "no quiet steps": {"quiet_error": 0}, "no warm-up": {"warm_up": 0}}


def load_or_train(name, env, **settings):
    path = RESULTS / name.replace(" ", "-").replace("/", "over")
    if not (path / "config.toml").exists():
        defaults = {"eval_every": settings["steps"], "eval_episodes": 50, "progress": False}
        return steadyrl.train(env, out=path, **defaults | {"seed": FIRST_SEED} | settings)
    run = steadyrl.Run(path)
    return run if run.finished else steadyrl.resume(run, env=env, progress=False)


def get_seed_scores(run):
    return np.array([seed.summary["score"] for seed in run.seeds])


def print_row(*cells):
    print("|", " | ".join(format_number(c) if isinstance(c, float) else str(c) for c in cells), "|")


def print_header(*titles):
    print_row(*titles)
    print_row(*["---"] * len(titles))


def format_interval(seed_scores):
    """Format Student's 95% confidence interval for the mean over seeds."""
    if (count := len(seed_scores)) < 2:
        return ""
    margin = compute_t_quantile(count - 1) * seed_scores.std(ddof=1) / count**0.5
    return " to ".join(format_number(seed_scores.mean() + x) for x in (-margin, margin))


def get_table_settings(env, steps, seeds):
    episodes = 20 if env.endswith("-v5") else 100  # MuJoCo is slow
    metric = "success_rate" if "Fetch" in env else "return"
    return {"steps": steps, "seeds": seeds, "eval_episodes": episodes, "score_by": metric}


def print_score_table(table, only):
    print_header("Task", "Steps", "Seeds", "Mean", "95% interval", "Worst seed")
    algo = table if table in ("ppo", "dqn", "sac") else "a2c"
    for env, steps, seeds in TABLES[table]:
        if only in env:
            settings = get_table_settings(env, steps, seeds) | {"algo": algo}
            seed_scores = get_seed_scores(load_or_train(f"{algo}-{env}-{steps}", env, **settings))
            interval = format_interval(seed_scores)
            print_row(env, steps, seeds, seed_scores.mean(), interval, seed_scores.min())


def print_modeling_table(only):
    print_header("Task", "Steps", "Seeds", "Mean", "95% interval", "Worst seed", "Optimum")
    for label, (name, steps, optimum) in MODELING_TASKS.items():
        if only in label:
            settings = {"steps": steps, "seeds": 10}
            if name == "make_shifted_sensor":
                pretrained = load_or_train("pretrained", f"{MODELING}:SensorEnv", steps="20k")
                settings["start_from"] = pretrained
            scores = get_seed_scores(load_or_train(name, f"{MODELING}:{name}", **settings))
            cells = (scores.mean(), format_interval(scores), scores.min(), optimum)
            print_row(label, steps, len(scores), *cells)


def print_auto_table(only):
    """Compare `--steps auto` with the fixed budgets of the A2C table."""
    print_header("Task", "Fixed steps", "Automatic steps", "Mean", "Fraction of the fixed gain")
    for env, steps, seeds in TABLES["a2c"]:
        if only in env:
            fixed = load_or_train(
                f"a2c-{env}-{steps}", env, **get_table_settings(env, steps, seeds)
            )
            settings = get_table_settings(env, "auto", 3) | {"eval_every": "1B"}
            run = load_or_train(f"auto-{env}", env, **settings)
            score, random_return = get_seed_scores(run).mean(), fixed.summary["random_return"]
            fraction = (score - random_return) / (get_seed_scores(fixed).mean() - random_return)
            budgets = ", ".join(f"{seed.steps // 1000}k" for seed in run.seeds)
            print_row(env, steps, budgets, score, f"{fraction:.0%}")


def print_breadth_table(only):
    for title, tasks in BREADTH.items():
        print_header(title, "Steps", "Greedy", "Each seed", "Sampled", "Random")
        for name, env, steps, seeds, episodes, settings in tasks:
            if only in name:
                run = load_or_train(
                    name, env, steps=steps, seeds=seeds, eval_episodes=episodes, **settings
                )
                scores_text = ", ".join(map(format_number, get_seed_scores(run)))
                sampled = [
                    steadyrl.evaluate(x, episodes=episodes, deterministic=False).mean
                    for x in run.seeds
                ]
                print_row(
                    name,
                    steps,
                    get_seed_scores(run).mean(),
                    scores_text,
                    np.mean(sampled),
                    run.summary["random_return"],
                )


def print_sb3_table(only):
    print_header("Task", "Steps", "Seeds", *PEER_SETTINGS)
    script = Path(__file__).parent / "peers" / "run_sb3.py"

    def run_sb3(**job):
        return json.loads(
            subprocess.check_output([arguments.sb3, script, "train_and_evaluate", json.dumps(job)])
        )

    for name, env, steps, seeds, episodes in PEER_TASKS:
        if only in name:
            run_task = partial(run_sb3, env=env, steps=steps, episodes=episodes)
            means = (
                np.mean([run_task(algo=algo, seed=seed, **settings) for seed in range(seeds)])
                for algo, settings in PEER_SETTINGS.items()
            )
            print_row(name, f"{steps:,}", seeds, *means)


def print_mission_table(only):
    """GoToDoor has four doors, and only the mission text identifies the correct one."""
    print_header("GoToDoor-5x5, 300k", "Greedy", "Each seed")
    run_settings = {"steps": "300k", "seeds": 2, "eval_episodes": 200}
    for label, overrides in (("As it comes", {}), ("Without its mission", {"ignore": "mission"})):
        seed_scores = get_seed_scores(
            load_or_train(label, "minigrid:MiniGrid-GoToDoor-5x5-v0", **run_settings | overrides)
        )
        print_row(label, seed_scores.mean(), ", ".join(map(format_number, seed_scores)))


def print_horizon_table(only):
    """Train Swimmer with the defaults, then with the fix that `steadyrl doctor` suggests."""
    print_header("Swimmer-v5, 500k", "Mean", "Each seed")
    run_settings = {"steps": "500k", "seeds": 5, "eval_episodes": 10}
    run = load_or_train("horizon", "Swimmer-v5", **run_settings)
    (finding,) = (x for x in steadyrl.diagnose(run) if x.cause == "horizon too short")
    flags = shlex.split(finding.command)[4:]
    fix_settings = {
        flag[2:].replace("-", "_"): x for flag, x in zip(flags[::2], flags[1::2], strict=True)
    }
    fixed_run = load_or_train("horizon cured", "Swimmer-v5", **run_settings | fix_settings)
    default_label = f"The defaults (named in {len(finding.seeds)} seeds)"
    for label, seed_scores in (
        (default_label, get_seed_scores(run)),
        (shlex.join(flags), get_seed_scores(fixed_run)),
    ):
        print_row(label, seed_scores.mean(), ", ".join(map(format_number, seed_scores)))


def format_mean_and_error(seed_scores, seed_count):
    standard_error = float(f"{seed_scores.std(ddof=1) / seed_count**0.5:.2g}")
    return f"{format_number(seed_scores.mean())} ± {format_number(standard_error)}"


def print_ablation_table(only):
    print_header("Change", "Task", "Steps", "Seeds", "Default", "Changed")
    for label, (change, env, steps, seeds, base) in ABLATIONS.items():
        if only in label:
            task = " ".join(
                [env.rpartition(".py:")[2], *(f"at {name} {value}" for name, value in base.items())]
            )
            variants = (
                get_seed_scores(
                    load_or_train(
                        f"{name}-{task}-{steps}", env, steps=steps, seeds=seeds, **base | overrides
                    )
                )
                for name, overrides in (("with all", {}), (label, change))
            )
            cells = (format_mean_and_error(seed_scores, seeds) for seed_scores in variants)
            print_row(label, task, steps, seeds, *cells)


def compute_random_score(env):
    with open_envs(env) as envs:
        return evaluate_random_policy(envs.open_eval_batch(10), 100, 0, 1000).mean


class RescaledEnv:
    """A built-in JAX env whose rewards and observations are multiplied by constants."""

    def __init__(self, env, reward=1.0, observation=1.0):
        with open_envs(env) as envs:
            self.base_env = envs.properties.jax_env
        self.reward_scale, self.observation_scale = reward, observation
        self.action_space = self.base_env.action_space
        self.observation_space = gym.spaces.Box(
            -np.inf, np.inf, self.base_env.observation_space.shape
        )

    def reset(self, key):
        state, observation = self.base_env.reset(key)
        return state, observation * self.observation_scale

    def step(self, key, state, action):
        state, observation, reward, *done_flags = self.base_env.step(key, state, action)
        return state, observation * self.observation_scale, reward * self.reward_scale, *done_flags


def print_robustness_table(only):
    """Each cell is the retained fraction of the default's gain over a random policy."""
    rate = steadyrl.A2C.learning_rate
    changes = {f"rate x{x:.3g}": ({}, {"learning_rate": rate * x}) for x in (1 / 30, 0.1, 10, 100)}
    for quantity in ("reward", "observation"):
        changes |= {f"{quantity}s x{x:g}": ({quantity: x}, {}) for x in (1e-6, 1e6)}
    print_header("Change", *SMALL_TASKS)
    run_settings = {"steps": "100k", "seeds": 20}  # so that one failed seed costs 5%
    random_scores = {env: compute_random_score(env) for env in SMALL_TASKS}
    for label, (scales, settings) in changes.items():
        fractions = []
        for env in SMALL_TASKS if only in label else ():
            default = get_seed_scores(load_or_train(f"unchanged-{env}", env, **run_settings)).mean()
            task = RescaledEnv(env, **scales) if scales else env
            run = load_or_train(f"{label}-{env}", task, **run_settings, **settings)
            score = get_seed_scores(run).mean() / scales.get("reward", 1)
            fractions.append((score - random_scores[env]) / (default - random_scores[env]))
        print_row(label, *(f"{fraction:.0%}" for fraction in fractions))


def print_reliability_table(only):
    """Count the seeds that gain less than half as much as the median seed, out of 20."""
    print_header("Task", "Steps", "Median", "Failed seeds", "Lowest three")
    for env, steps in RELIABILITY:
        if only in env:
            settings = get_table_settings(env, steps, 10)
            name = f"a2c-{env.rpartition(':')[2]}-{steps}"
            runs = [
                load_or_train(name, env, **settings),
                load_or_train(f"{name}-more", env, seed=FIRST_SEED + 10, **settings),
            ]
            scores = np.sort(np.concatenate([get_seed_scores(run) for run in runs]))
            gains = scores - runs[0].summary["random_return"]
            lowest = ", ".join(map(format_number, scores[:3]))
            print_row(env, steps, np.median(scores), sum(gains < np.median(gains) / 2), lowest)


def print_stability_table(only):
    print_header("Change", "Median steps to 475", "Later under 460", "Later under 400", "Lowest")
    for label, change in STABILITY.items():
        if only not in label:
            continue
        run_settings = {"steps": "100k", "seeds": 100, "eval_episodes": 1}
        steps_to_solve, lowest = [], []
        run = load_or_train(f"stability-{label}", "CartPole-v1", **run_settings | change)
        for seed in run.seeds:
            episodes = seed.episodes()
            recent = np.convolve(episodes["return"], np.ones(20) / 20, "valid")
            first_index = np.flatnonzero(recent >= 475)[0]
            steps_to_solve.append(episodes["step"][first_index + 19])
            lowest.append(recent[first_index:].min())
        drop_counts = (sum(x < threshold for x in lowest) for threshold in (460, 400))
        print_row(label, np.median(steps_to_solve), *drop_counts, min(lowest))


if __name__ == "__main__":
    commands = {name: partial(print_score_table, name) for name in TABLES}
    commands |= {
        "modeling": print_modeling_table,
        "auto": print_auto_table,
        "breadth": print_breadth_table,
        "sb3": print_sb3_table,
        "mission": print_mission_table,
        "horizon": print_horizon_table,
        "ablations": print_ablation_table,
        "robustness": print_robustness_table,
        "reliability": print_reliability_table,
        "stability": print_stability_table,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", choices=commands)
    parser.add_argument(
        "--only", default="", help="run only the rows whose name contains this text"
    )
    parser.add_argument("--sb3", metavar="PYTHON", default="python")
    arguments = parser.parse_args()
    commands[arguments.table](arguments.only)
