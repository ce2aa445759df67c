"""Env managers, one per env interface. A manager owns the lifetime of every env instance."""

from steadyrl.envs.manager.base import EnvManager
from steadyrl.envs.manager.dispatch import open_envs
from steadyrl.envs.manager.gym_manager import GymEnvManager
from steadyrl.envs.manager.properties import EnvProperties

__all__ = ["EnvManager", "EnvProperties", "GymEnvManager", "open_envs"]
