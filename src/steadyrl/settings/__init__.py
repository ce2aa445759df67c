"""Declarations of all settings. CLI flags, help, TOML keys and validation derive from them.

This package imports neither NumPy nor JAX, so that `--help` and validation errors are fast.
"""

from steadyrl.settings.algorithms import (
    A2C,
    ALGORITHMS,
    DQN,
    PPO,
    SAC,
    ActorCriticSettings,
    AlgorithmSettings,
    TaskShape,
)
from steadyrl.settings.config import Config, UnresolvedConfig, merge_settings, read_config
from steadyrl.settings.presets import PRESETS
from steadyrl.settings.run import RESUMABLE, RunSettings

__all__ = [
    "A2C",
    "ALGORITHMS",
    "DQN",
    "PPO",
    "PRESETS",
    "RESUMABLE",
    "SAC",
    "ActorCriticSettings",
    "AlgorithmSettings",
    "Config",
    "RunSettings",
    "TaskShape",
    "UnresolvedConfig",
    "merge_settings",
    "read_config",
]
