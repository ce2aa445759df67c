"""RL algorithms. Each updates parameters from a `Rollout` and never accesses an env."""

from typing import Any

from steadyrl.algorithms.a2c import A2CAlgorithm
from steadyrl.algorithms.base import Algorithm
from steadyrl.algorithms.dqn import DQNAlgorithm
from steadyrl.algorithms.ppo import PPOAlgorithm
from steadyrl.algorithms.sac import SACAlgorithm
from steadyrl.policy.heads import HEADS
from steadyrl.settings import ALGORITHMS, PRESETS

ALGORITHM_CLASSES: dict[str, type[Algorithm[Any]]] = {}


def register(*algorithms: type[Algorithm[Any]]) -> None:
    """Register each algorithm and its heads in this process, under `settings_class.name`."""
    for algorithm in algorithms:
        name = algorithm.settings_class.name
        ALGORITHM_CLASSES[name], ALGORITHMS[name] = algorithm, algorithm.settings_class
        PRESETS["default"].setdefault(name, {})
        HEADS.update({head.name: head for head in algorithm.new_heads})


register(A2CAlgorithm, PPOAlgorithm, DQNAlgorithm, SACAlgorithm)
