"""Helpers that the tests share. Their envs are in toy_envs.py."""

import contextlib
import subprocess
import sys
import time
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from safetensors.numpy import load_file

import steadyrl
from steadyrl.algorithms.base import UpdateContext
from steadyrl.envs.manager import open_envs
from steadyrl.numerics.reward_normalization import RewardTransform

ROOT = Path(__file__).parent.parent
TOY_ENVS_FILE = Path(__file__).with_name("toy_envs.py")
SIMULATORS_FILE = Path(__file__).with_name("simulators.py")
CLI_COMMAND = [sys.executable, "-m", "steadyrl"]
# Any algorithm, with all of its components, in a third of the default's compile time.
SMALL_SETTINGS = {
    "optimizer": "adam",
    "layer_norm": False,
    "hidden": (16,),
    "num_envs": 4,
    "rollout": 8,
}
# A2C or PPO without the optional components, for tests of everything around the algorithm.
FAST_COMPILE_SETTINGS = SMALL_SETTINGS | {
    "curiosity": 0.0,
    "time_aware": False,
    "horizon_warm_up": 0.0,
    "choice_floor": 0.0,
    "rehearsal": 0.0,
    "soft_start": 0.0,
    "quiet_error": 0.0,
}
# Adam and SOAP would hide a gradient that is summed where it should be averaged.
SGD_SETTINGS = SMALL_SETTINGS | {
    "optimizer": "sgd",
    "learning_rate": 0.1,
    "max_grad_norm": "inf",
}


def train(env, steps=256, **settings):
    defaults = {"steps": steps, "progress": False, "eval_episodes": 2}
    return steadyrl.train(env, **defaults | settings)


def train_small(env, steps=256, **settings):
    is_actor_critic = settings.get("algo", "a2c") in ("a2c", "ppo")
    base = FAST_COMPILE_SETTINGS if is_actor_critic else SMALL_SETTINGS
    return train(env, steps, **base | settings)


def to_flags(**settings):
    arguments = []
    for name, value in settings.items():
        if isinstance(value, bool):
            arguments.append(f"--{name}" if value else f"--no-{name}")
        else:
            arguments += [
                f"--{name}",
                ",".join(map(str, value)) if name == "hidden" else str(value),
            ]
    return arguments


def run_cli(*arguments, timeout=120, under=(), **options):
    command = [*under, *CLI_COMMAND, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=timeout, **options)


@contextlib.contextmanager
def start_cli(*arguments, under=(), **options):
    """Run the command in the background, with its output in pipes."""
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(
        [*under, *CLI_COMMAND, *map(str, arguments)], **pipes | options
    ) as process:
        try:
            yield process
        finally:
            process.kill()


def wait_for_file(path):
    deadline = time.monotonic() + 90
    while not Path(path).exists():
        assert time.monotonic() < deadline, f"{path} never appeared"
        time.sleep(0.02)


def read_files(path):
    return {x: x.read_bytes() for x in Path(path).rglob("[!.]*") if x.is_file()}


def read_update_count(path):
    return int(read_tensors(path, "checkpoint.safetensors")["learner/replicated/update_count"])


def read_tensors(run, name="policy.safetensors"):
    return load_file(Path(getattr(run, "path", run)) / name)


def assert_same_weights(first, second, tolerance=0):
    np.testing.assert_equal(sorted(read_tensors(first)), sorted(read_tensors(second)))
    for name, tensor in read_tensors(first).items():
        np.testing.assert_allclose(
            read_tensors(second)[name], tensor, tolerance, tolerance, err_msg=name
        )


def has_same_weights(first, second):
    first_tensors, second_tensors = read_tensors(first), read_tensors(second)
    return all(
        np.array_equal(first_tensors[name], second_tensors.get(name))
        for name in first_tensors
        if "params" in name
    )


def get_env_properties(env, kwargs=None):
    with open_envs(env, kwargs) as envs:
        return envs.properties


def collect_rollout(env, steps, num_envs=1, workers=1):
    """Collect one rollout of action 0, as a runner passes it to the learner."""
    with open_envs(env) as envs:
        batch = envs.open_train_batch(steps, num_envs, workers)
        batch.reset(list(range(num_envs)))
        for t in range(steps):
            batch.step(t)
        return jax.tree.map(np.array, batch.get_rollout())


def create_context(**changes):
    one = jnp.ones(())
    context = UpdateContext(
        jnp.int32(0), one, one, 0.9, None, RewardTransform.create_identity(), jax.random.key(0)
    )
    return context._replace(**changes)


def count_life_losses(name):
    """Count the terminations in one game of Breakout, for a policy that only serves."""
    with open_envs(name, {"episodic_life": True}) as envs:
        batch = envs.open_train_batch(300, 1)
        batch.reset([0])
        batch.arrays.action[:] = 1
        for t in range(300):
            batch.step(t)
        rollout = batch.get_rollout()
    return rollout.terminated[: np.flatnonzero(rollout.episode_done)[0] + 1].sum()
