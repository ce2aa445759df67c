"""Compares the throughput of steadyrl and peer libraries, for a table in docs/performance.md.

    python benchmarks/speed.py --sb3 PYTHON --rejax PYTHON [--only TEXT] [--repeats N]

Each PYTHON is an interpreter with that peer installed; rltools uses the --sb3 one. Every
measurement runs in a new process. The two sides alternate, and each reports its best repeat.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from functools import cache, partial
from pathlib import Path

PEERS = Path(__file__).parent / "peers"
CARTPOLE = "CartPole-v1"


def run_json_command(*command, **options):
    """Run `command`, and parse the last line of its output as JSON."""
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    if result.returncode:
        sys.exit(result.stderr)
    return json.loads(result.stdout.splitlines()[-1])


def train(env, cache_directory=None, **settings):
    flags = [flag for name, value in settings.items() for flag in (f"--{name}", value)]
    variables = os.environ | ({"XDG_CACHE_HOME": cache_directory} if cache_directory else {})
    with tempfile.TemporaryDirectory() as out:
        command = [sys.executable, "-m", "steadyrl", "train", env, "--json", "--out", out, *flags]
        return run_json_command(*command, env=variables)


def measure_steadyrl(env, steps, **settings):
    options = {"steps": steps, "eval_every": steps, "eval_episodes": 1} | settings
    return train(env, **options)["steps_per_second"]


def run_peer(name, function, **arguments):
    python = ARGUMENTS.rejax if name == "rejax" else ARGUMENTS.sb3
    return run_json_command(python, PEERS / f"run_{name}.py", function, json.dumps(arguments))


def measure_sb3(algo, env, num_envs, steps, **settings):
    return run_peer(
        "sb3", "measure_throughput", algo=algo, env=env, num_envs=num_envs, steps=steps, **settings
    )


@cache
def find_best_sb3_options(*job):
    """Return SB3's fastest combination of vector env class and PyTorch thread count."""
    candidates = [
        {"subprocesses": subprocesses, "threads": n}
        for subprocesses in (False, True)
        for n in (1, 2)
    ]
    return max(candidates, key=lambda options: measure_sb3(*job, **options))


def measure_best_sb3(*job):
    options = find_best_sb3_options(*job)
    vec_env_name = "SubprocVecEnv" if options["subprocesses"] else "DummyVecEnv"
    thread_note = ", 2 threads" if options["threads"] > 1 else ""
    return f"SB3 ({vec_env_name}{thread_note})", measure_sb3(*job, **options)


def measure_rejax(algo, steps, **settings):
    return "rejax", run_peer("rejax", "measure_throughput", algo=algo, steps=steps, **settings)


def measure_rejax_ppo(steps, num_envs, rollout, epochs=1, minibatches=1, seeds=1):
    """rejax has no A2C. Its PPO with one epoch and one minibatch does the same work."""
    return measure_rejax(
        "PPO",
        steps,
        seeds=seeds,
        num_envs=num_envs,
        num_steps=rollout,
        num_epochs=epochs,
        num_minibatches=minibatches,
        max_grad_norm=0.5,
        agent_kwargs={"activation": "tanh"},
    )


def time_call(function, *arguments, **options):
    start_time = time.perf_counter()
    function(*arguments, **options)
    return time.perf_counter() - start_time


def time_pendulum():
    options = {"backend": "gymnasium", "stop_at": -200, "steps": "100k", "eval_every": "100k"}
    runs = [train("Pendulum-v1", seed=seed, **options) for seed in range(3)]
    return statistics.median(
        r["train_seconds"] if r["stopped_by"] == "stop_at" else 1e9 for r in runs
    )


def time_rltools_pendulum():
    """Return RLtools' time with the faster of its defaults and settings tuned for Pendulum."""
    tuned = {"N_ENVIRONMENTS": 4, "ON_POLICY_RUNNER_STEPS_PER_ENV": 1024, "BATCH_SIZE": 256}
    tuned |= {"N_EPOCHS": 2, "GAMMA": 0.9, "ACTION_ENTROPY_COEFFICIENT": 0.0}
    tuned |= {"INITIAL_ACTION_STD": 2.0, "interface_name": "tuned"}
    measure = partial(run_peer, "rltools", "measure_seconds_to_target")
    medians = [
        statistics.median(measure(seed=s, **options) for s in range(3)) for options in ({}, tuned)
    ]
    return "RLtools", min(medians)


def run_in_subprocess(function):
    return run_json_command(sys.executable, __file__, "--measure", function.__name__)


def measure_acts_per_second():
    import numpy as np

    import steadyrl

    with tempfile.TemporaryDirectory() as out:
        act = steadyrl.train(CARTPOLE, steps=1, out=out, progress=False).policy.act
    observation = np.zeros(4, np.float32)
    act(observation)
    return 50_000 / time_call(lambda: [act(observation) for _ in range(50_000)])


def measure_env_throughput(envs, num_envs):
    import numpy as np

    envs.reset(seed=0)
    actions = np.random.default_rng(0).uniform(
        -1, 1, (20_000 // num_envs, *envs.action_space.shape)
    )

    def step_all():
        for action in actions:
            if np.any(envs.step(action)[2]) and num_envs == 1:
                envs.reset()

    return 20_000 / time_call(step_all)


def measure_bare_hopper():
    import gymnasium as gym

    return measure_env_throughput(gym.make("Hopper-v5"), 1)


def measure_async_hopper():
    import gymnasium as gym

    return measure_env_throughput(gym.make_vec("Hopper-v5", 8, vectorization_mode="async"), 8)


def measure_peak_flops():
    """Return floating-point operations per second, on all cores."""
    import jax

    matrix, square = jax.numpy.ones((2048, 2048)), jax.jit(lambda x: x @ x)
    fastest = min(time_call(lambda: square(matrix).block_until_ready()) for _ in range(20))
    return 2 * 2048**3 / fastest


def measure_large_batch_flops():
    # Counts only the 512 x 512 layer: one matmul to act, and three in each network to learn.
    rate = measure_steadyrl(CARTPOLE, "1M", preset="sb3", num_envs=1024, hidden="512,512")
    return rate * 7 * 2 * 512**2


PPO = {"algo": "ppo", "preset": "sb3", "rollout": 128, "epochs": 4, "minibatch": 256}
DQN = {"algo": "dqn", "preset": "sb3", "num_envs": 4, "rollout": 1, "buffer": "100k"}
HOST = {"backend": "gymnasium"}
measure_a2c = partial(measure_steadyrl, CARTPOLE, preset="sb3")
measure_ppo = partial(measure_steadyrl, CARTPOLE, **PPO)
measure_dqn = partial(measure_steadyrl, CARTPOLE, **DQN)


def measure_sb3_cartpole(algo):
    num_envs, steps, settings = {
        "A2C": (8, 20_000, {}),
        "PPO": (8, 20_480, {"n_steps": 128, "n_epochs": 4, "batch_size": 256}),
        "DQN": (4, 8000, {"train_freq": 1, "buffer_size": 100_000}),
    }[algo]
    return "SB3", measure_sb3(algo, CARTPOLE, num_envs, steps, **settings)


def measure_rejax_dqn():
    settings = {"num_envs": 4, "batch_size": 32, "buffer_size": 100_000, "fill_buffer": 100}
    settings |= {"ddqn": False, "target_update_freq": 10_000, "polyak": 0.0, "max_grad_norm": 10.0}
    return measure_rejax("DQN", 12_000, agent_kwargs={"activation": "relu"}, **settings)


def measure_hopper():
    return measure_steadyrl("Hopper-v5", "40k", preset="sb3")


# label: (unit, function that measures steadyrl, function that returns a peer's name and result)
# Trailing spaces keep repeated labels distinct.
ROWS = {
    "A2C, compiled, 8 x 5": (
        "steps/s",
        partial(measure_a2c, "1500k"),
        partial(measure_sb3_cartpole, "A2C"),
    ),
    "A2C, compiled, 8 x 5 ": (
        "steps/s",
        partial(measure_a2c, "1500k"),
        partial(measure_rejax_ppo, 10**6, 8, 5),
    ),
    "A2C, compiled, 256 x 5": (
        "steps/s",
        partial(measure_a2c, "3M", num_envs=256),
        partial(measure_rejax_ppo, 2_512_000, 256, 5),
    ),
    "A2C, compiled, 4,096 envs": (
        "steps/s",
        partial(measure_steadyrl, CARTPOLE, "3M", num_envs=4096),
        lambda: ("256 envs", measure_steadyrl(CARTPOLE, "3M", num_envs=256)),
    ),
    "A2C, compiled, 8 seeds": (
        "steps/s",
        partial(measure_a2c, "400k", seeds=8),
        partial(measure_rejax_ppo, 150_000, 8, 5, seeds=8),
    ),
    "A2C, compiled, default recipe": (
        "steps/s",
        partial(measure_steadyrl, CARTPOLE, "500k"),
        lambda: ("the same with Adam", measure_steadyrl(CARTPOLE, "500k", optimizer="adam")),
    ),
    "A2C, Gymnasium CartPole": (
        "steps/s",
        partial(measure_a2c, "120k", **HOST),
        partial(measure_sb3_cartpole, "A2C"),
    ),
    "PPO, compiled": (
        "steps/s",
        partial(measure_ppo, "600k"),
        partial(measure_sb3_cartpole, "PPO"),
    ),
    "PPO, compiled ": (
        "steps/s",
        partial(measure_ppo, "600k"),
        partial(measure_rejax_ppo, 512_000, 8, 128, 4, 4),
    ),
    "PPO, compiled, `--devices 2`": (
        "steps/s",
        partial(measure_ppo, "600k", devices=2),
        partial(measure_rejax_ppo, 512_000, 8, 128, 4, 4),
    ),
    "PPO, compiled, 8 seeds": (
        "steps/s",
        partial(measure_ppo, "150k", seeds=8),
        partial(measure_rejax_ppo, 128_000, 8, 128, 4, 4, 8),
    ),
    "PPO, Gymnasium CartPole": (
        "steps/s",
        partial(measure_ppo, "120k", **HOST),
        partial(measure_sb3_cartpole, "PPO"),
    ),
    "DQN, compiled": (
        "steps/s",
        partial(measure_dqn, "300k"),
        partial(measure_sb3_cartpole, "DQN"),
    ),
    "DQN, compiled ": ("steps/s", partial(measure_dqn, "300k"), measure_rejax_dqn),
    "DQN, Gymnasium CartPole": (
        "steps/s",
        partial(measure_dqn, "30k", **HOST),
        partial(measure_sb3_cartpole, "DQN"),
    ),
    "A2C, Hopper": (
        "steps/s",
        measure_hopper,
        partial(measure_best_sb3, "A2C", "Hopper-v5", 8, 12_000),
    ),
    "A2C, Hopper ": (
        "steps/s",
        measure_hopper,
        lambda: ("one bare env, no learning", run_in_subprocess(measure_bare_hopper)),
    ),
    "A2C, Hopper  ": (
        "steps/s",
        measure_hopper,
        lambda: ("AsyncVectorEnv, no learning", run_in_subprocess(measure_async_hopper)),
    ),
    "A2C, Pong, 16 x 5": (
        "steps/s",
        partial(
            measure_steadyrl, "ALE/Pong-v5", "4k", preset="sb3", num_envs=16, eval_max_steps=10
        ),
        partial(measure_best_sb3, "A2C", "ale_py:PongNoFrameskip-v4", 16, 2400),
    ),
    "Gymnasium Pendulum, time to -200": ("s", time_pendulum, time_rltools_pendulum),
    "Policy.act, one observation": (
        "calls/s",
        partial(run_in_subprocess, measure_acts_per_second),
        lambda: ("SB3 predict", run_peer("sb3", "measure_predictions_per_second")),
    ),
    "A2C, 1,024 envs, 512-wide": (
        "GFLOP/s",
        lambda: measure_large_batch_flops() / 1e9,
        lambda: ("one large matmul", run_in_subprocess(measure_peak_flops) / 1e9),
    ),
}


def main():
    print("| Measure | Unit | steadyrl | Against | Theirs | Ratio |\n" + "| --- " * 6 + "|")
    for label, (unit, measure, measure_peer) in ROWS.items():
        if ARGUMENTS.only in label:
            repeats = [(measure(), *measure_peer()) for _ in range(ARGUMENTS.repeats)]
            best, name = min if unit == "s" else max, repeats[0][1]
            our_result, peer_result = (best(repeat[side] for repeat in repeats) for side in (0, 2))
            ratio = peer_result / our_result if unit == "s" else our_result / peer_result
            our_text, peer_text = (
                f"{x:.2f}" if unit == "s" else f"{x:,.0f}" for x in (our_result, peer_result)
            )
            cells = (label.strip(), unit, our_text, name, peer_text, f"{ratio:.3g}x")
            print(f"| {' | '.join(cells)} |")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sb3", metavar="PYTHON", default=sys.executable)
    parser.add_argument("--rejax", metavar="PYTHON", default=sys.executable)
    parser.add_argument(
        "--only", default="", help="run only the rows whose label contains this text"
    )
    parser.add_argument("--repeats", type=int, default=2)
    parser.add_argument("--measure", help=argparse.SUPPRESS)
    ARGUMENTS = parser.parse_args()
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # use the bytecode cache, as users do
    if ARGUMENTS.measure:
        print(json.dumps(globals()[ARGUMENTS.measure]()))
    else:
        main()
