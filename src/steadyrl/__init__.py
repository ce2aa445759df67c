"""Fast A2C that does not collapse and needs no tuning.

Public names are imported lazily, so that `import steadyrl` does not import JAX.
"""

import importlib
from typing import TYPE_CHECKING, Any

from steadyrl.errors import (
    DivergedError,
    EnvError,
    Interrupted,
    SettingsError,
    SteadyError,
    StorageError,
)
from steadyrl.version import __version__

if TYPE_CHECKING:
    from steadyrl.api import evaluate, resume, train
    from steadyrl.diagnostics import diagnose
    from steadyrl.env_checker import check
    from steadyrl.envs.jax.env import CompiledEnv
    from steadyrl.evaluation import Evaluation
    from steadyrl.experiments.compare import compare
    from steadyrl.experiments.tune import tune
    from steadyrl.exporting import export
    from steadyrl.policy.policy import Policy, Prediction, load
    from steadyrl.reporting import report
    from steadyrl.run import Run
    from steadyrl.runs.metrics import Metrics
    from steadyrl.settings import A2C, DQN, PPO, SAC
    from steadyrl.trainer import Trainer
    from steadyrl.video import record

_MODULE_BY_NAME = {
    "A2C": "settings",
    "DQN": "settings",
    "PPO": "settings",
    "SAC": "settings",
    "CompiledEnv": "envs.jax.env",
    "Evaluation": "evaluation",
    "Metrics": "runs.metrics",
    "Policy": "policy.policy",
    "Prediction": "policy.policy",
    "Run": "run",
    "Trainer": "trainer",
    "check": "env_checker",
    "compare": "experiments.compare",
    "diagnose": "diagnostics",
    "evaluate": "api",
    "export": "exporting",
    "load": "policy.policy",
    "record": "video",
    "report": "reporting",
    "resume": "api",
    "train": "api",
    "tune": "experiments.tune",
}

__all__ = [
    "A2C",
    "DQN",
    "PPO",
    "SAC",
    "CompiledEnv",
    "DivergedError",
    "EnvError",
    "Evaluation",
    "Interrupted",
    "Metrics",
    "Policy",
    "Prediction",
    "Run",
    "SettingsError",
    "SteadyError",
    "StorageError",
    "Trainer",
    "__version__",
    "check",
    "compare",
    "diagnose",
    "evaluate",
    "export",
    "load",
    "record",
    "report",
    "resume",
    "train",
    "tune",
]


def __getattr__(name: str) -> Any:
    if name not in _MODULE_BY_NAME:
        raise AttributeError(f"module 'steadyrl' has no attribute {name!r}")
    return getattr(importlib.import_module(f"steadyrl.{_MODULE_BY_NAME[name]}"), name)


def __dir__() -> list[str]:
    return __all__
