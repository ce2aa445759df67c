"""The interface between the engine and an algorithm."""

from abc import ABC, abstractmethod
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from steadyrl.algorithms.imitation import Imitation
from steadyrl.algorithms.reward_scaling import (
    NormalizationOptions,
    RewardClipping,
    RewardNormalization,
)
from steadyrl.algorithms.reward_stage import (
    AdvantageMix,
    Collectives,
    Reference,
    RewardStage,
    TimeLimitCut,
)
from steadyrl.numerics.distributions import to_action_noise
from steadyrl.numerics.optimizers import make_optimizer
from steadyrl.numerics.reward_normalization import RewardTransform
from steadyrl.numerics.statistics import AllReduceMean
from steadyrl.policy.encoding import Normalizer
from steadyrl.policy.heads import Head, Params
from steadyrl.policy.network import Network
from steadyrl.rollout import MetricDict, RelabeledGoals, Rollout
from steadyrl.settings import AlgorithmSettings
from steadyrl.settings.algorithms import is_enabled
from steadyrl.spaces.actions import ActionLayout


class TrainState(NamedTuple):
    """The state that an algorithm's update reads and replaces."""

    params: Params
    state: Any  # replicated on all devices: optimizer state, running scales, target network
    per_env: Any  # [N, ...] arrays, sharded by env: hidden states, replay buffer


class UpdateContext(NamedTuple):
    """Inputs that are constant during one update."""

    update_count: Array  # number of completed updates
    progress_remaining: Array  # fraction of the total steps that remains, from 1 down to 0
    decay: Array  # step size multiplier: 1, then down to 0 over the final `decay_fraction`
    gamma: Array | float  # `settings.gamma`, unless a reward stage schedules it
    normalizer: Normalizer | None
    reward_transform: RewardTransform
    key: Array
    bonus: Array | None = None  # [T, N] from the reward stages, in normalized reward units
    has_outlier_penalty: Array | bool = False  # see `OutlierPenalty`
    time_limit_cut: TimeLimitCut | None = None
    advantage_mix: AdvantageMix | None = None
    reference: Reference | None = None


def compute_decay(settings: AlgorithmSettings, progress_remaining: Array) -> Array:
    """Return `UpdateContext.decay`."""
    return jnp.minimum(progress_remaining / settings.decay_fraction if settings.decay else 1.0, 1.0)


class Algorithm[S: AlgorithmSettings](ABC):
    """Base class of all algorithms.

    Under `jit`, the numeric fields of `settings` are tracers. Branch on them with `is_enabled`.
    """

    settings_class: ClassVar[type[AlgorithmSettings]]
    new_heads: ClassVar[tuple[type[Head], ...]] = ()
    metric_names: tuple[str, ...]  # the metrics that `update` returns; columns of metrics.csv

    def __init__(self, network: Network, settings: S, all_reduce_mean: AllReduceMean) -> None:
        self.network, self.head = network, network.head
        self.settings, self.all_reduce_mean = settings, all_reduce_mean
        self.optimizer = make_optimizer(settings.optimizer)

    @classmethod
    def validate_action_space(cls, actions: ActionLayout) -> str | None:
        """Return an error message that names the fix if `actions` is unsupported, else None."""
        return None

    @classmethod
    def get_info_keys(cls, settings: S) -> tuple[str, ...]:
        """Return the keys of each step's `info` that `Rollout.extras` must hold, as scalars."""
        return ()

    def create_reward_stages(self, collectives: Collectives) -> list[RewardStage]:
        """Return the stages in the order that they run. Exactly one must be the normalization."""
        clipping = [RewardClipping()] if self.settings.clip_rewards else []
        return [*clipping, RewardNormalization(self.settings, self.normalization_options)]

    def list_reward_stages(self, collectives: Collectives) -> list[RewardStage]:
        """Return the algorithm's own stages, then imitation, which can scale what they add."""
        stages = self.create_reward_stages(collectives)
        if is_enabled(self.settings.imitation_coef):
            stages.append(Imitation(self.network, self.settings))
        return stages

    @property
    def normalization_options(self) -> NormalizationOptions:
        return NormalizationOptions()

    def estimate_memory(self, row_bytes: int) -> dict[str, int]:
        """Estimate the bytes needed beyond the parameters and the rollout.

        Each key names the settings that reduce that amount. `row_bytes` is the size of one packed
        observation.
        """
        activation_count = self.network.torso.activations * len(self.network.network_names)
        return {"num_envs or rollout": 4 * activation_count * self.settings.gradient_batch_size}

    @abstractmethod
    def init(self, params: Params, template: Rollout) -> TrainState:
        """Create the initial state. `template` has the shapes and dtypes of a rollout."""

    @property
    def uniform_count(self) -> int:
        """The number of uniform samples that `explore` needs per action."""
        return self.network.noise_width

    def explore(self, uniform: Array, progress_remaining: Array, env_index: Array) -> Array:
        """Transform uniform samples into the exploration noise for `Network.act`.

        Args:
            uniform: Samples in (0, 1), [T, N, uniform_count].
            progress_remaining: Fraction of the total steps that remains.
            env_index: Global index of each env, [N].
        """
        return to_action_noise(uniform, self.network.spaces.actions.continuous_count)

    def sample_relabeling(
        self, train_state: TrainState, update_count: Array, key: Array
    ) -> RelabeledGoals | None:
        """Sample stored steps and new goals for HER. The next rollout carries their rewards."""
        return None

    @abstractmethod
    def update(
        self, train_state: TrainState, rollout: Rollout, context: UpdateContext
    ) -> tuple[TrainState, MetricDict]:
        """Learn from one rollout."""

    def prefill(self, per_env: Any, rollouts: Rollout) -> Any:
        """Store demonstrations, [U, T, N, ...], in the initial `TrainState.per_env`."""
        raise NotImplementedError

    def restore(self, per_env: Any, update_count: int) -> Any:
        """Resize a checkpoint's `TrainState.per_env` to the configured capacity, on the host.

        Raises:
            ValueError: If the stored state cannot be resized to that capacity.
        """
        return per_env

    def count_storable_updates(self, per_env: Any) -> Array | None:
        """Return a lower bound on the updates that fit in `per_env`, or None if unlimited."""
        return None

    def grow(self, per_env: Any, update_count: int) -> Any:
        """Increase the capacity of `per_env`, on the host, once no update is guaranteed to fit."""
        return per_env

    def truncate_episodes(self, train_state: TrainState, update_count: Array) -> TrainState:
        """Truncate the episodes in progress, because the envs are about to be reset."""
        return train_state._replace(per_env=jax.tree.map(jnp.zeros_like, train_state.per_env))
