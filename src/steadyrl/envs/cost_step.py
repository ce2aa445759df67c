"""Safety-Gymnasium's `step`, which returns a cost after the reward: six values in all."""

from collections.abc import Sequence
from typing import Any

import gymnasium as gym

from steadyrl.costs import COST_KEY
from steadyrl.envs.wrapper_chain import list_layers
from steadyrl.errors import EnvError

TOO_MANY_VALUES_MESSAGE = (
    "step() returned more than five values. Return (observation, reward, terminated, truncated, "
    "info) or, from every step, (observation, reward, cost, terminated, truncated, info)."
)


class CostStepError(EnvError):
    """`step` returned too many values. `open_envs` then opens the env with `CostToInfo`."""


def move_cost_to_info(results: Sequence[Any]) -> tuple[Any, ...]:
    """Convert the six values of a step to Gymnasium's five. Other results are unchanged."""
    if len(results) != 6 or not isinstance(results[5], dict):
        return tuple(results)
    observation, reward, cost, terminated, truncated, info = results
    return observation, reward, terminated, truncated, info | {COST_KEY: cost}


class CostToInfo(gym.Wrapper[Any, Any, Any, Any]):
    def step(self, action: Any) -> Any:
        return move_cost_to_info(self.env.step(action))


def add_cost_wrapper(env: Any) -> Any:
    """Insert `CostToInfo` below Gymnasium's own wrappers, which expect five values."""
    outer = None
    for layer in list_layers(env):
        if not type(layer).__module__.startswith("gymnasium.wrappers"):
            break
        outer = layer
    if not isinstance(layer, gym.Env):
        raise EnvError(f"{TOO_MANY_VALUES_MESSAGE} The latter needs a subclass of gymnasium.Env.")
    if outer is None:
        return CostToInfo(env)
    outer.env = CostToInfo(layer)
    return env
