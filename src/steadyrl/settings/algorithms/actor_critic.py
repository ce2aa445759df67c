"""The settings of A2C and PPO."""

import math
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

SHORT_RUN_STEPS = 100_000
LONG_RUN_STEPS = 2_000_000  # enough updates remain with a larger, lower-variance batch


@dataclass(frozen=True, kw_only=True)
class ActorCriticSettings(AlgorithmSettings):
    """The settings common to A2C and PPO."""

    heads: ClassVar = {"policy": {"time_aware": False}, "time-aware": {"time_aware": True}}
    step_dependent: ClassVar[tuple[str, ...]] = ("imitation_steps", "warm_up", "noise_rate")
    search: ClassVar[Search] = AlgorithmSettings.search | {
        "gae_lambda": [0.8, 0.9, 0.95, 0.98],
        "entropy_coef": [0.0, 0.001, 0.01, 0.03],
    }

    cost_limit: dict[str, float] = setting(
        {},
        'constraint: limit on the mean episode sum of info["cost"], or name=limit,... for other '
        "keys of info",
        group=SettingGroup.CONTROLLER,
        low=-1e15,
        default_key="cost",
    )
    gae_lambda: float = setting(
        0.92,
        "lambda of generalized advantage estimation (GAE): 0 has the most bias, 1 the most "
        "variance",
        group=SettingGroup.VALUE_ESTIMATION,
        high=1,
        traced=True,
    )
    horizon_warm_up: float = setting(
        0.7,
        "discount schedule: initial fraction of the run in which the discount factor rises to "
        "gamma, from a horizon of a third of an episode; 0 disables it",
        group=SettingGroup.VALUE_ESTIMATION,
        high=1,
        traced=True,
    )
    time_aware: bool = setting(
        True,
        "time-aware critic: it reads the remaining time if the env reports a time limit as "
        "terminated",
        group=SettingGroup.VALUE_ESTIMATION,
    )
    centering_rate: float = setting(
        0.02,
        "reward centering: rate per update at which the subtracted offset follows the mean "
        "reward; 0 keeps the first rollout's offset",
        group=SettingGroup.NORMALIZATION,
        high=1,
        traced=True,
    )
    entropy_coef: float = setting(
        0.003,
        "initial coefficient of the entropy bonus",
        group=SettingGroup.EXPLORATION,
        traced=True,
    )
    choice_floor: float = setting(
        0.04,
        "initial minimum probability of a discrete action, as a fraction of the uniform "
        "probability; a penalty enforces it",
        group=SettingGroup.EXPLORATION,
        high=1,
        traced=True,
    )
    rehearsal: float = setting(
        0.5,
        "greedy rollout fraction: final fraction of the run in which every second env takes "
        "greedy discrete actions; 0 disables it",
        group=SettingGroup.EXPLORATION,
        high=1,
        traced=True,
    )
    curiosity: float = setting(
        0.5,
        "intrinsic reward coefficient of a count-based exploration bonus, active while the "
        "reward is uninformative; 0 disables it",
        group=SettingGroup.EXPLORATION,
        traced=True,
    )
    soft_start: float = setting(
        0.9,
        "penalty clipping fraction: initial fraction of the run in which a frequent, outlying "
        "negative reward is clipped",
        group=SettingGroup.NORMALIZATION,
        high=1,
        traced=True,
    )
    value_coef: float = setting(
        0.5, "value loss coefficient", group=SettingGroup.VALUE_ESTIMATION, traced=True
    )
    critic_learning_rate: float = setting(
        5e-3,
        "initial learning rate of a separate critic; 0 updates actor and critic jointly",
        group=SettingGroup.OPTIMIZATION,
        high=1e3,
        traced=True,
    )
    max_kl: float = setting(
        0.01,
        "trust region size: maximum KL divergence of the policy per gradient step; inf disables it",
        group=SettingGroup.TRUST_REGION,
        low=1e-12,
        high=math.inf,
        traced=True,
    )
    kl_aim: float = setting(
        0.4,
        "target KL ratio: the learning rate grows until steps reach this fraction of max_kl; 0 "
        "disables it",
        group=SettingGroup.TRUST_REGION,
        high=1,
        traced=True,
    )
    warm_up: int = setting(
        25_000,
        "KL warm-up: env steps over which the KL limit rises linearly to max_kl; 0 disables it",
        group=SettingGroup.TRUST_REGION,
        traced=True,
    )
    quiet_error: float = setting(
        0.003,
        "convergence threshold: under a constant positive reward, learning rates shrink once "
        "the critic's relative error is below it; 0 disables it",
        group=SettingGroup.OPTIMIZATION,
        high=1,
        traced=True,
    )
    normalize_advantages: str = setting(
        "running",
        "advantage normalization: center and divide by a running scale or by each batch's own, "
        "or neither",
        group=SettingGroup.NORMALIZATION,
        choices=("running", "batch", "none"),
    )
    shared: bool = setting(
        False,
        "share the feature extractor (trunk) between actor and critic",
        group=SettingGroup.NETWORK,
    )
    log_std: float = setting(0.0, LOG_STD_HELP, group=SettingGroup.EXPLORATION, low=-10, high=2)
    adaptive_scale: bool = setting(
        True,
        "adaptive action scale: natural gradient steps for the standard deviation of continuous "
        "actions, and steps of the mean that shrink with it",
        group=SettingGroup.EXPLORATION,
    )
    noise_rate: float = setting(
        1.0,
        "learning rate multiplier of the log standard deviation",
        group=SettingGroup.EXPLORATION,
        traced=True,
    )
    noise_correlation: float = setting(
        0.7,
        "temporal correlation (AR(1) coefficient) of the noise on continuous actions",
        group=SettingGroup.EXPLORATION,
        high=0.999,
    )
    noise_credit: float = setting(
        0.5,
        "credit assignment for correlated noise: fraction of the carried-over noise that the "
        "loss attributes to the next action",
        group=SettingGroup.EXPLORATION,
        high=1,
    )
    bound_coef: float = setting(
        0.1,
        "bounds loss coefficient: penalizes action means outside the action bounds",
        group=SettingGroup.EXPLORATION,
        traced=True,
    )
    memory: str = setting(
        "none",
        "recurrent layer (RNN), for partially observable envs",
        group=SettingGroup.NETWORK,
        choices=("none", "gru"),
    )

    @property
    def cost_limits(self) -> dict[str, float]:
        return self.cost_limit

    @classmethod
    def get_task_defaults(cls, shape: TaskShape, context: DefaultsContext) -> dict[str, Any]:
        defaults = super().get_task_defaults(shape, context)
        if shape.has_entities:  # random instances make every state novel
            defaults["curiosity"] = 0.0
        if context.has_constraints:  # a constant reward does not show that the costs are low
            defaults["quiet_error"] = 0.0
        defaults["warm_up"] = min(cls.warm_up, context.steps // 4)
        if context.is_fine_tuning:  # the pretrained critic has the full horizon
            defaults["horizon_warm_up"] = 0.0
        if dimensions := shape.continuous_actions:
            defaults["log_std"] = shape.log_std
            defaults["noise_correlation"] = round(min(dimensions**-0.5, 0.7), 2)
            defaults["kl_aim"] = 0.1  # large early steps tend to converge to standing still
            # Let the standard deviation shrink even in a short run.
            defaults["noise_rate"] = round(
                min(max(SHORT_RUN_STEPS / max(context.steps, 1), 1.0), 10.0), 2
            )
        if context.memory != "none":  # backpropagation through time is truncated at `rollout`
            defaults |= {"num_envs": 4, "rollout": 64}
        if shape.image_side and context.images == "nature":
            defaults |= {"shared": True, "learning_rate": 5e-4}
        elif shape.image_side:
            defaults |= {"gamma": 0.99, "entropy_coef": 0.01}
        return defaults

    @classmethod
    def get_imitation_defaults(cls, context: DefaultsContext) -> dict[str, Any]:
        """A short horizon would unlearn whatever the demonstrator does for a late reward."""
        return super().get_imitation_defaults(context) | {"horizon_warm_up": 0.0}

    def get_long_horizon_settings(self, episode_length: float) -> dict[str, Any]:
        """Switch to PPO: long rollouts are few, so several gradient steps on each pay off."""
        step_sizes = {
            name: getattr(PPO, name) for name in ("learning_rate", "critic_learning_rate", "max_kl")
        }
        long_rollouts = {"gae_lambda": 0.98, "rollout": 512, "num_envs": min(self.num_envs, 4)}
        return (
            {"algo": PPO.name, "preset": "default"}
            | super().get_long_horizon_settings(episode_length)
            | {"horizon_warm_up": 0.0}
            | long_rollouts
            | step_sizes
        )


@dataclass(frozen=True, kw_only=True)
class A2C(ActorCriticSettings):
    """Settings of advantage actor-critic (A2C), which takes one gradient step per rollout.

    Pass an instance as `algo`. Keyword arguments are the settings that docs/settings.md lists for
    all algorithms and for A2C. Only those that are passed override a preset or a task default.

    Raises:
        SettingsError: If a setting is unknown or its value is invalid.
    """

    name: ClassVar[str] = "a2c"
    search: ClassVar[Search] = ActorCriticSettings.search | {
        "rollout": [8, 16, 32, 64],
        "max_kl": [0.002, 0.01, 0.03],
    }
    shards_exactly: ClassVar[bool] = True
    # `rollout` is derived together with `num_envs`, since `memory` changes both.
    step_dependent: ClassVar = (*ActorCriticSettings.step_dependent, "num_envs", "rollout")

    @classmethod
    def get_task_defaults(cls, shape: TaskShape, context: DefaultsContext) -> dict[str, Any]:
        defaults = super().get_task_defaults(shape, context)
        if shape.continuous_actions:
            defaults["max_kl"] = 0.02
        if context.is_default_preset and context.expected_steps >= LONG_RUN_STEPS:
            defaults["num_envs"] = 16
        return defaults


@dataclass(frozen=True, kw_only=True)
class PPO(ActorCriticSettings):
    """Settings of proximal policy optimization (PPO): several epochs with a clipped objective.

    Pass an instance as `algo`. Keyword arguments are those of `A2C`, plus `epochs`, `minibatch`
    and `clip`. Only those that are passed override a preset or a task default.

    Raises:
        SettingsError: If a setting is unknown or its value is invalid.
    """

    name: ClassVar[str] = "ppo"
    search: ClassVar[Search] = ActorCriticSettings.search | {
        "rollout": [32, 64, 128, 256],
        "epochs": [2, 4, 8],
    }
    large_kl: ClassVar[float] = 0.5  # spans all gradient steps of an update

    rollout: int = 64
    learning_rate: float = 1e-3
    critic_learning_rate: float = 2e-3
    max_kl: float = math.inf
    epochs: int = setting(
        4, "number of optimization epochs per rollout", group=SettingGroup.OPTIMIZATION, low=1
    )
    minibatch: int = setting(
        128, "minibatch size: transitions per gradient step", group=SettingGroup.OPTIMIZATION, low=1
    )
    clip: float = setting(
        0.2,
        "clip range (epsilon) of the probability ratio",
        group=SettingGroup.TRUST_REGION,
        low=1e-12,
        traced=True,
    )

    @property
    def gradient_batch_size(self) -> int:
        return min(self.minibatch, self.batch_size)
