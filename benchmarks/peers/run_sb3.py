"""Runs one measurement of Stable-Baselines3 or SBX, and prints the result as JSON.

Usage, by the other benchmarks: python run_sb3.py FUNCTION JSON_KWARGS
"""

import importlib
import itertools
import json
import sys
import time
from functools import partial

import gymnasium as gym
import numpy as np
import stable_baselines3 as sb3
import torch
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.env_util import make_atari_env, make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import (
    DummyVecEnv,
    SubprocVecEnv,
    VecFrameStack,
    VecNormalize,
)


def measure_throughput(algo, env, num_envs, steps, subprocesses=False, threads=1, **settings):
    torch.set_num_threads(threads)
    vec_env_cls = SubprocVecEnv if subprocesses else DummyVecEnv
    if env.startswith("ale_py:"):
        envs = VecFrameStack(make_atari_env(env, num_envs, vec_env_cls=vec_env_cls), 4)
        policy = "CnnPolicy"
    else:
        envs, policy = make_vec_env(env, num_envs, vec_env_cls=vec_env_cls), "MlpPolicy"
    model = getattr(sb3, algo)(policy, envs, seed=0, **settings)
    start_time = time.perf_counter()
    model.learn(steps)
    return model.num_timesteps / (time.perf_counter() - start_time)


class StopOnTarget(BaseCallback):
    def __init__(self, target, deadline=np.inf):
        super().__init__()
        self.target, self.deadline = target, deadline
        self.last_episode, self.mean_return, self.solved = None, None, False

    def _on_step(self):
        if (episodes := self.model.ep_info_buffer) and episodes[-1] is not self.last_episode:
            self.last_episode = episodes[-1]
            recent = [episode["r"] for episode in episodes][-20:]
            self.mean_return = float(np.mean(recent))
            self.solved = len(recent) == 20 and self.mean_return >= self.target
        return not self.solved and time.time() < self.deadline


def train_to_target(
    library, algo, env, target, deadline, seed, num_envs, steps, normalize=False, **settings
):
    """Return whether the last 20 episodes averaged `target` in time, their mean, and the steps."""
    is_atari = env.startswith("ale_py:")
    torch.set_num_threads(2 if is_atari else 1)
    if is_atari:
        envs = VecFrameStack(make_atari_env(env, num_envs, seed, vec_env_cls=SubprocVecEnv), 4)
    else:
        envs = make_vec_env(partial(make_flat_env, env), num_envs, seed)
    envs = VecNormalize(envs, gamma=settings.get("gamma", 0.99)) if normalize else envs
    for name in settings.pop("annealed", ()):
        settings[name] = lambda remaining, initial=settings[name]: remaining * initial
    policy_kwargs = settings.setdefault("policy_kwargs", {})
    if policy_kwargs.pop("relu", False):
        policy_kwargs["activation_fn"] = (
            importlib.import_module("flax.linen").relu if library == "sbx" else torch.nn.ReLU
        )
    algorithm_class = getattr(importlib.import_module(library), algo)
    callback = StopOnTarget(target, deadline)
    model = algorithm_class("CnnPolicy" if is_atari else "MlpPolicy", envs, seed=seed, **settings)
    model.learn(steps, callback)
    return callback.solved, callback.mean_return, model.num_timesteps


def make_flat_env(env):
    """Create an env with a flat observation. For MiniGrid, it holds only the grid."""
    if env.startswith("minigrid:"):
        grid = importlib.import_module("minigrid.wrappers").ImgObsWrapper(gym.make(env))
        return flatten_to_float32(grid)
    if env.startswith("minatar:"):
        game = importlib.import_module("minatar.gym").BaseEnv(
            env.removeprefix("minatar:"), use_minimal_action_set=True, sticky_action_prob=0
        )
        return flatten_to_float32(gym.wrappers.TimeLimit(game, 1000))
    return gym.make(env)


def flatten_to_float32(env):
    """Flatten observations to float32: a uint8 or bool buffer would truncate normalized values."""
    flat = gym.wrappers.FlattenObservation(env)
    space = gym.spaces.Box(-np.inf, np.inf, flat.observation_space.shape)
    return gym.wrappers.TransformObservation(flat, np.float32, space)


def time_sac(library, env, steps, target=np.inf, seed=0, num_envs=1, **settings):
    """Return the steps and seconds of training until the last 20 episodes average `target`."""
    torch.set_num_threads(1)
    envs = make_vec_env(env, num_envs)
    model = importlib.import_module(library).SAC("MlpPolicy", envs, seed=seed, **settings)
    model.learn(model.learning_starts + 10 * num_envs)  # excludes compilation from the timing
    start_time, initial_steps = time.perf_counter(), model.num_timesteps
    model.learn(steps, StopOnTarget(target), reset_num_timesteps=False)
    return model.num_timesteps - initial_steps, time.perf_counter() - start_time


class EnvPoolEnv(gym.Env):
    """One EnvPool env with a flat observation. For MiniGrid, it holds only the grid."""

    def __init__(self, task, seeds):
        import envpool

        self.pool = envpool.make_gymnasium(task, seed=next(seeds))
        self.action_space = self.pool.action_space
        self.observation_space = gym.spaces.Box(-np.inf, np.inf, self.reset()[0].shape)

    def flatten(self, observation):
        parts = [observation["image"]] if "image" in observation else observation.values()
        return np.concatenate([np.ravel(part) for part in parts]).astype(np.float32)

    def reset(self, *, seed=None, options=None):
        return self.flatten(self.pool.reset()[0]), {}

    def step(self, action):
        observation, *rest, _ = self.pool.step(np.asarray(action, self.action_space.dtype)[None])
        return self.flatten(observation), *(x.item() for x in rest), {}


def train_and_evaluate(algo, env, steps, episodes, seed, **settings):
    """Return the final greedy mean return, with 8 envs and normalized observations and rewards."""
    torch.set_num_threads(1)
    seeds = itertools.count(seed * 100)

    def make_env():
        if env.startswith("envpool:"):
            return EnvPoolEnv(env.removeprefix("envpool:"), seeds)
        return make_flat_env(f"minatar:{env}")

    envs = VecNormalize(make_vec_env(make_env, 8))
    model = getattr(sb3, algo)("MlpPolicy", envs, seed=seed, **settings).learn(steps)
    envs.training = False
    return float(evaluate_policy(model, envs, episodes)[0])


def measure_predictions_per_second():
    torch.set_num_threads(1)
    model, observation = sb3.A2C("MlpPolicy", "CartPole-v1"), np.zeros(4, np.float32)
    start_time = time.perf_counter()
    for _ in range(10_000):
        model.predict(observation, deterministic=True)
    return 10_000 / (time.perf_counter() - start_time)


if __name__ == "__main__":
    print(json.dumps(globals()[sys.argv[1]](**json.loads(sys.argv[2]))))
