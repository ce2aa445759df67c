"""Gives a controller an env's own observations and actions, while a batch steps that env.

A batch packs observations as float32, without ignored keys, and decodes actions from the policy's
scale. A controller written for the env must see neither.
"""

from collections.abc import Sequence
from typing import Any

from gymnasium.vector.utils import concatenate, create_empty_array

from steadyrl.envs.host.vector_batch import get_row


class EnvTap:
    """Wraps one env. It records each observation, and can replace the next action."""

    def __init__(self, env: Any) -> None:
        self.env = env
        self.observation: Any = None
        self.action: Any = None

    def __getattr__(self, name: str) -> Any:
        return getattr(self.env, name)

    def reset(self, **options: Any) -> Any:
        results = self.env.reset(**options)
        self.observation = results[0]
        return results

    def step(self, action: Any) -> Any:
        results = self.env.step(action if self.action is None else self.action)
        self.observation, self.action = results[0], None
        return results

    def get_observation(self, env_index: int) -> Any:
        return self.observation

    def replace_actions(self, actions: Sequence[Any]) -> None:
        """Make the next step take these actions, one per env."""
        (self.action,) = actions


class VectorEnvTap(EnvTap):
    def get_observation(self, env_index: int) -> Any:
        return get_row(self.observation, env_index)

    def replace_actions(self, actions: Sequence[Any]) -> None:
        space = self.env.single_action_space
        empty_batch: Any = create_empty_array(space, len(actions))
        self.action = concatenate(space, actions, empty_batch)
