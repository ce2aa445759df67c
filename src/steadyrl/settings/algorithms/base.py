"""The settings common to all algorithms, and the inputs of task-dependent defaults."""

import copy
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, Self

from steadyrl.settings.schema import SettingGroup, Settings, setting

MAX_FLAT_GRID_SIZE = 256
LOG_STD_HELP = "initial log standard deviation of continuous actions, which are scaled to [-1, 1]"
# The values that `tune` samples for each setting. None is a logarithmic range around the default.
Search = dict[str, list[Any] | None]


class TaskShape(NamedTuple):
    """The properties of an env that defaults may depend on. They exclude the env's name."""

    features: int  # observation size, excluding images and categorical fields
    image_side: int  # the shorter side of the largest image, or 0
    continuous_actions: int  # number of continuous action dimensions
    image_size: int = 0  # number of elements in the largest image
    can_relabel: bool = False  # whether the env can compute rewards for relabeled goals (HER)
    frames: int = 0  # frame stack size of the only uint8 image; 1 if unknown, 0 if there is none
    has_entities: bool = False

    def has_cnn(self, images: str) -> bool:
        return self.image_side > 0 and should_use_cnn(images, self.image_size)

    @property
    def log_std(self) -> float:
        """The default `log_std`: lower in many dimensions, whose summed noise hides each effect."""
        return math.log(1 / max(self.continuous_actions.bit_length(), 1))


class DefaultsContext(NamedTuple):
    """The other settings that defaults may depend on."""

    steps: int
    expected_steps: int  # may be less than `steps`, which is only a cap if `stop_at` is set
    is_default_preset: bool
    has_auto_steps: bool  # if so, `steps` is only the initial budget
    is_fine_tuning: bool
    has_constraints: bool
    prefill: int
    images: str
    memory: str


@dataclass(frozen=True, kw_only=True)
class AlgorithmSettings(Settings):
    """The settings common to all algorithms, and the traits that other modules query."""

    name: ClassVar[str]
    # The name of each head that the algorithm can train, and the setting values that select it.
    heads: ClassVar[dict[str, dict[str, Any]]]
    search: ClassVar[Search] = {
        "learning_rate": None,
        "gamma": [0.9, 0.95, 0.98, 0.99, 0.995, 0.999],
    }
    large_kl: ClassVar[float] = 0.1  # per update; the diagnostics' threshold for large updates
    shards_exactly: ClassVar[bool] = False  # whether any number of devices gives the same update
    # Settings whose defaults depend on `steps`, and are recomputed when it changes.
    step_dependent: ClassVar[tuple[str, ...]] = ("imitation_steps",)

    num_envs: int = setting(8, "number of parallel env instances", group=SettingGroup.COMMON, low=1)
    rollout: int = setting(
        16, "rollout length: steps per env between updates", group=SettingGroup.OPTIMIZATION, low=1
    )
    gamma: float = setting(0.995, "discount factor", group=SettingGroup.COMMON, high=1, traced=True)
    learning_rate: float = setting(
        3e-3,
        "initial learning rate of the policy",
        group=SettingGroup.COMMON,
        low=1e-12,
        high=1e3,
        traced=True,
    )
    decay: bool = setting(
        True,
        "linear annealing of the learning rates and the entropy bonus to 0 at the end of the run",
        group=SettingGroup.OPTIMIZATION,
    )
    decay_fraction: float = setting(
        0.3,
        "final fraction of the run over which they are annealed; they are constant before it",
        group=SettingGroup.OPTIMIZATION,
        low=1e-6,
        high=1,
        traced=True,
    )
    optimizer: str = setting(
        "soap",
        "gradient-based optimizer",
        group=SettingGroup.OPTIMIZATION,
        choices=("soap", "adam", "rmsprop", "sgd"),
    )
    max_grad_norm: float = setting(
        0.5,
        "gradient clipping threshold for the norm; inf disables it",
        group=SettingGroup.OPTIMIZATION,
        low=1e-12,
        high=math.inf,
        traced=True,
    )
    hidden: tuple[int, ...] = setting(
        (64, 64), "hidden layer sizes", group=SettingGroup.COMMON, low=1
    )
    activation: str = setting(
        "tanh",
        "activation function of the hidden layers",
        group=SettingGroup.NETWORK,
        choices=("tanh", "relu", "silu"),
    )
    layer_norm: bool = setting(
        True, "layer normalization before each hidden activation", group=SettingGroup.NETWORK
    )
    images: str = setting(
        "pooled",
        "image encoder: pooled standardizes and pools images for a small CNN, plain does so "
        "without a CNN, and nature is the Nature CNN (Mnih et al., 2015)",
        group=SettingGroup.NETWORK,
        choices=("pooled", "plain", "nature"),
    )
    normalize_observations: bool = setting(
        True,
        "standardize observations by their running mean and standard deviation",
        group=SettingGroup.NORMALIZATION,
    )
    normalize_rewards: bool = setting(
        True,
        "divide rewards by the running standard deviation of the discounted return",
        group=SettingGroup.NORMALIZATION,
    )
    level_rate: float = setting(
        0.3,
        "value bias rate, akin to reward centering: fraction of the mean TD error added to the "
        "value output's bias per gradient step",
        group=SettingGroup.VALUE_ESTIMATION,
        high=1,
        traced=True,
    )
    clip_rewards: bool = setting(
        False,
        "clip rewards to [-1, 1] for learning; logged returns are unclipped",
        group=SettingGroup.NORMALIZATION,
    )

    imitation_coef: float = setting(
        0.0,
        "initial coefficient of the imitation loss: the KL divergence from the policy that "
        "training starts with",
        group=SettingGroup.IMITATION,
        traced=True,
    )
    imitation_steps: int = setting(
        200_000,
        "env steps over which the imitation loss fades to 0; in their first tenth, the actor "
        "ignores rewards while the critic is fitted",
        group=SettingGroup.IMITATION,
        low=1,
        traced=True,
    )

    @property
    def cost_limits(self) -> dict[str, float]:
        """The limit on the mean episode sum of each constrained `info` key."""
        return {}

    @property
    def batch_size(self) -> int:
        """Environment steps per update."""
        return self.num_envs * self.rollout

    @property
    def gradient_batch_size(self) -> int:
        """Transitions per gradient step."""
        return self.batch_size

    @property
    def uses_hindsight(self) -> bool:
        """Whether the runner must evaluate the env's goal functions on relabeled steps."""
        return False

    @property
    def prefilled_update_count(self) -> int:
        """The number of rollouts of demonstrations that a replay buffer starts with."""
        return 0

    @property
    def stored_frame_count(self) -> int:
        """The stack size of observations that a frame buffer stores, or 0 if there is none."""
        return 0

    @property
    def head(self) -> str:
        """The name of the head that these settings select."""
        values = self.as_dict().items()
        return next(name for name, required in self.heads.items() if required.items() <= values)

    @classmethod
    def get_task_defaults(cls, shape: TaskShape, context: DefaultsContext) -> dict[str, Any]:
        """Return overrides of the class defaults. Presets and explicit settings override these."""
        if shape.has_cnn(context.images):
            is_full_size = context.images == "nature" and shape.image_side >= 36
            return {"hidden": (512 if is_full_size else 128,), "activation": "relu"}
        if context.is_default_preset and shape.features + shape.image_size > max(cls.hidden):
            return {"hidden": (128, 128)}  # otherwise the first layer would be a bottleneck
        return {}

    @classmethod
    def get_imitation_defaults(cls, context: DefaultsContext) -> dict[str, Any]:
        """Return further overrides for a run that starts by cloning demonstrations."""
        steps = min(max(context.expected_steps, 1), cls.imitation_steps)
        return {"imitation_coef": 1.0, "imitation_steps": steps}

    def get_long_horizon_settings(self, episode_length: float) -> dict[str, Any]:
        """Return settings whose effective horizon covers an episode of `episode_length` steps."""
        return {"gamma": round(1 - 0.1 / episode_length, 6)}

    def get_hyperparams(self) -> dict[str, float]:
        """Return the enabled traced settings, whose values can change without recompilation."""
        traced = {
            name: getattr(self, name) for name, spec in self.get_specs().items() if spec.traced
        }
        return {name: value for name, value in traced.items() if is_enabled(value)}

    def replace_hyperparams(self, hyperparams: Mapping[str, Any]) -> Self:
        """Return a copy that holds `hyperparams`, unvalidated: JAX tracers or placeholders."""
        changed = copy.copy(self)
        vars(changed).update(hyperparams, _unset=frozenset())
        return changed

    def remove_hyperparams(self) -> Self:
        """Return a cache key that is equal for all settings that compile to the same program."""
        return self.replace_hyperparams(dict.fromkeys(self.get_hyperparams()))


def should_use_cnn(images: str, size: int) -> bool:
    """Return whether an image of `size` elements is encoded by a CNN.

    A small grid is learned faster when flattened, since SOAP can then precondition all its inputs.
    """
    return images == "nature" or (images == "pooled" and size > MAX_FLAT_GRID_SIZE)


def is_enabled(value: Any) -> bool:
    """Return whether a setting enables its feature. 0 and inf disable it, and are never traced."""
    return not isinstance(value, int | float) or 0 < value < math.inf
