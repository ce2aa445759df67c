"""The settings of DQN and SAC."""

from dataclasses import dataclass
from typing import Any, ClassVar

from steadyrl.settings.algorithms.base import (
    LOG_STD_HELP,
    AlgorithmSettings,
    DefaultsContext,
    Search,
    TaskShape,
)
from steadyrl.settings.schema import SettingGroup, setting


@dataclass(frozen=True, kw_only=True)
class ReplaySettings(AlgorithmSettings):
    """The settings common to the off-policy algorithms, DQN and SAC."""

    step_dependent: ClassVar[tuple[str, ...]] = ("imitation_steps", "buffer")

    gamma: float = 0.99
    learning_rate: float = 1e-3
    max_grad_norm: float = 10.0
    activation: str = "relu"
    buffer: int = setting(
        100_000, "replay buffer capacity, in transitions", group=SettingGroup.REPLAY, low=1
    )
    prefill: int = setting(
        0,
        "number of demonstrated transitions that the replay buffer starts with",
        group=SettingGroup.IMITATION,
    )
    frames: int = setting(
        0,
        "frame stack size, with which the replay buffer stores each frame once; 0 stores whole "
        "observations",
        group=SettingGroup.REPLAY,
    )
    minibatch: int = setting(
        128, "minibatch size: transitions per gradient step", group=SettingGroup.OPTIMIZATION, low=1
    )
    gradient_steps: int = setting(
        1, "number of gradient steps per rollout", group=SettingGroup.REPLAY, low=1
    )
    learning_starts: int = setting(
        1000, "env steps to collect before the first gradient step", group=SettingGroup.REPLAY
    )
    n_step: int = setting(
        3,
        "length of n-step returns: rewards summed before bootstrapping",
        group=SettingGroup.VALUE_ESTIMATION,
        low=1,
        high=1000,
    )
    hindsight: float = setting(
        0.0,
        "hindsight experience replay (HER) relabeling ratio: fraction of each minibatch whose "
        "goals are replaced by goals achieved later",
        group=SettingGroup.REPLAY,
        high=1,
    )

    @property
    def gradient_batch_size(self) -> int:
        return self.minibatch

    @property
    def uses_hindsight(self) -> bool:
        return self.hindsight > 0

    @property
    def prefilled_update_count(self) -> int:
        return self.prefill // self.batch_size

    @property
    def stored_frame_count(self) -> int:
        return self.frames

    @classmethod
    def get_task_defaults(cls, shape: TaskShape, context: DefaultsContext) -> dict[str, Any]:
        defaults = super().get_task_defaults(shape, context)
        defaults["hindsight"] = 0.75 if shape.can_relabel else 0.0
        if shape.has_cnn(context.images):
            defaults |= {"minibatch": 32, "buffer": 50_000, "learning_rate": 3e-4}
            defaults["frames"] = 0 if shape.can_relabel or context.prefill else shape.frames
        if not context.has_auto_steps:
            total_steps = context.steps + context.prefill
            defaults["buffer"] = min(defaults.get("buffer", cls.buffer), max(total_steps, 1))
        return defaults


@dataclass(frozen=True, kw_only=True)
class DQN(ReplaySettings):
    """Settings of deep Q-learning (DQN), an off-policy algorithm for discrete actions.

    Pass an instance as `algo`. Keyword arguments are the settings that docs/settings.md lists for
    all algorithms and for DQN. Only those that are passed override a preset or a task default.

    Raises:
        SettingsError: If a setting is unknown or its value is invalid.
    """

    name: ClassVar[str] = "dqn"
    step_dependent: ClassVar = (*ReplaySettings.step_dependent, "epsilon_fraction")
    heads: ClassVar = {"q": {"dueling": False}, "dueling": {"dueling": True}}
    search: ClassVar[Search] = AlgorithmSettings.search | {
        "n_step": [1, 3, 5],
        "target_every": [250, 1000, 4000],
        "epsilon_fraction": [0.05, 0.2, 0.5],
        "gradient_steps": [1, 2],
    }

    rollout: int = 2
    target_every: int = setting(
        500,
        "target network update interval, in env steps",
        group=SettingGroup.VALUE_ESTIMATION,
        low=1,
    )
    double: bool = setting(
        True,
        "Double DQN: select the next action with the online network",
        group=SettingGroup.VALUE_ESTIMATION,
    )
    dueling: bool = setting(
        True,
        "dueling architecture: separate state value and advantage outputs",
        group=SettingGroup.NETWORK,
    )
    epsilon_final: float = setting(
        0.02,
        "final epsilon of epsilon-greedy exploration; the initial epsilon is 1",
        group=SettingGroup.EXPLORATION,
        high=1,
        traced=True,
    )
    epsilon_fraction: float = setting(
        0.05,
        "fraction of the run over which epsilon is annealed",
        group=SettingGroup.EXPLORATION,
        low=1e-12,
        high=1,
        traced=True,
    )

    @classmethod
    def get_task_defaults(cls, shape: TaskShape, context: DefaultsContext) -> dict[str, Any]:
        fraction = cls.epsilon_fraction * (max(context.expected_steps, 1) / max(context.steps, 1))
        return super().get_task_defaults(shape, context) | {"epsilon_fraction": fraction}

    @classmethod
    def get_imitation_defaults(cls, context: DefaultsContext) -> dict[str, Any]:
        """Random actions would only lead away from the demonstrated states."""
        defaults = super().get_imitation_defaults(context)
        return defaults | {"imitation_coef": 0.1, "epsilon_fraction": 1e-6}


@dataclass(frozen=True, kw_only=True)
class SAC(ReplaySettings):
    """Settings of soft actor-critic (SAC), an off-policy algorithm for continuous actions.

    Pass an instance as `algo`. Keyword arguments are the settings that docs/settings.md lists for
    all algorithms and for SAC. Only those that are passed override a preset or a task default.

    Raises:
        SettingsError: If a setting is unknown or its value is invalid.
    """

    name: ClassVar[str] = "sac"
    heads: ClassVar = {"twins": {}}
    search: ClassVar[Search] = AlgorithmSettings.search | {
        "n_step": [1, 2, 4],
        "entropy_aim": [-1.5, -1.0, -0.5, 0.0],
        "gradient_steps": [2, 4, 8],
    }

    rollout: int = 1
    buffer: int = 1_000_000
    gradient_steps: int = 4
    n_step: int = 2
    critic_learning_rate: float = setting(
        2e-3,
        "initial learning rate of the critics",
        group=SettingGroup.OPTIMIZATION,
        low=1e-12,
        high=1e3,
        traced=True,
    )
    log_std: float = setting(0.0, LOG_STD_HELP, group=SettingGroup.EXPLORATION, low=-10, high=2)
    target_rate: float = setting(
        0.03,
        "Polyak averaging coefficient (tau) of the target critics",
        group=SettingGroup.VALUE_ESTIMATION,
        low=1e-12,
        high=1,
        traced=True,
    )
    entropy_aim: float = setting(
        -0.5,
        "target entropy per action dimension, in nats, for automatic temperature tuning",
        group=SettingGroup.EXPLORATION,
        low=-10,
        high=0.69,
    )

    @classmethod
    def get_task_defaults(cls, shape: TaskShape, context: DefaultsContext) -> dict[str, Any]:
        return super().get_task_defaults(shape, context) | {"log_std": shape.log_std}

    @classmethod
    def get_imitation_defaults(cls, context: DefaultsContext) -> dict[str, Any]:
        """Unlike advantages, Q-values are not scaled to unit differences between actions."""
        return super().get_imitation_defaults(context) | {"imitation_coef": 0.1}
