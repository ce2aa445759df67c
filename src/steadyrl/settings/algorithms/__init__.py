"""The hyperparameters of each algorithm."""

from steadyrl.settings.algorithms.actor_critic import A2C, PPO, ActorCriticSettings
from steadyrl.settings.algorithms.base import (
    AlgorithmSettings,
    DefaultsContext,
    Search,
    TaskShape,
    is_enabled,
    should_use_cnn,
)
from steadyrl.settings.algorithms.replay import DQN, SAC, ReplaySettings

__all__ = [
    "A2C",
    "ALGORITHMS",
    "DQN",
    "PPO",
    "SAC",
    "ActorCriticSettings",
    "AlgorithmSettings",
    "DefaultsContext",
    "ReplaySettings",
    "Search",
    "TaskShape",
    "is_enabled",
    "should_use_cnn",
]

ALGORITHMS: dict[str, type[AlgorithmSettings]] = {cls.name: cls for cls in (A2C, PPO, DQN, SAC)}
