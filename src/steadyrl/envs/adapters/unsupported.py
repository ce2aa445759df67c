"""Unsupported env types, which are recognized only to raise a specific error."""

from typing import Any, NoReturn

import gymnasium as gym

from steadyrl.envs.adapters.base import EnvAdapter, EnvKind
from steadyrl.errors import EnvError


def _is_multi_agent(env: Any) -> bool:
    is_parallel_env = hasattr(env, "possible_agents") and not isinstance(env, gym.Env)
    return is_parallel_env or type(env).__module__.startswith("supersuit.vector")


def reject_multi_agent(env: Any) -> NoReturn:
    raise EnvError(
        "This is a multi-agent env, and steadyrl trains one agent. Write a gymnasium.Env that "
        "exposes one agent and controls the others: see docs/environments.md."
    )


def _is_sb3_vec_env(env: Any) -> bool:
    return hasattr(env, "step_wait") and not isinstance(env, gym.vector.VectorEnv)


def _reject_sb3_vec_env(env: Any) -> NoReturn:
    raise EnvError(
        "This is a Stable-Baselines3 VecEnv. Pass the id or factory that you passed to "
        "make_vec_env, with num_envs=N: steadyrl creates and normalizes the envs itself."
    )


MULTI_AGENT = EnvAdapter(EnvKind.VECTOR, _is_multi_agent, reject_multi_agent)
SB3_VEC_ENV = EnvAdapter(EnvKind.VECTOR, _is_sb3_vec_env, _reject_sb3_vec_env)
