"""The interface of a reward stage: one stateful step from an env's rewards to the learned ones.

An algorithm lists its stages in `create_reward_stages`. The learner runs them in that order before
each update, and checkpoints their states.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple, Protocol

from jax import Array

from steadyrl.numerics.reward_normalization import RewardStatistics
from steadyrl.policy.network import ActorParams
from steadyrl.rollout import MetricDict, Rollout


class Collectives(Protocol):
    """How a stage exchanges arrays between the devices that share a run."""

    def all_gather(self, tree: Any, /) -> Any:
        """Stack every device's `tree` along a new first axis."""

    def all_reduce_mean(self, tree: Any, /) -> Any:
        """Average `tree` over the devices."""

    def get_env_indices(self, num_envs: int, /) -> Any:
        """Return the global indices of this device's `num_envs` envs."""

    def get_local_shard(self, tree: Any, axis: int, /) -> Any:
        """Select this device's envs, where `axis` indexes the envs of all devices."""


class EpisodeTotals(NamedTuple):
    """Running totals of the episodes in progress."""

    discounted: Array  # [..., 3], discounted sums of `RewardStatistics.stack_signals`
    total: Array  # undiscounted sum of raw rewards
    length: Array


class TimeLimitCut(NamedTuple):
    """The time-aware critic's input, [T, N]. See `horizon.compute_cut_fraction`."""

    before_step: Array
    after_step: Array


class AdvantageMix(NamedTuple):
    """Replaces an advantage A of unit scale by `weight * A + offset`. Each is [T, N] or []."""

    weight: Array | float = 1.0
    offset: Array | float = 0.0

    def scale(self, factor: Array) -> AdvantageMix:
        return AdvantageMix(factor * self.weight, factor * self.offset)


class Reference(NamedTuple):
    """The frozen policy that an imitation loss pulls toward."""

    actor: ActorParams
    coefficient: Array  # of the imitation loss
    reward_weight: Array  # of the actor's own objective, from 0 to 1
    kl_scale: Array  # multiplies the trust region's limit


class RewardBatch(NamedTuple):
    """What one stage passes to the next. Arrays are [T, N, ...]."""

    rollout: Rollout  # of this device's envs; the algorithm learns from it
    global_rollout: Rollout  # of all devices' envs, without observations and actions
    raw_reward: Array  # of all devices' envs, as they returned it
    progress_remaining: Array
    gamma: Array | float  # the discount factor of this update
    actor: ActorParams | None = None  # the current one, with this update's normalizer
    time_limit_cut: TimeLimitCut | None = None  # of this device's envs
    # Whether a reward offset would now change the optimal policy. If None, any termination does.
    ends_centering: Array | None = None
    # `RewardNormalization` sets these two for the stages that follow it.
    statistics: RewardStatistics | None = None
    episodes: EpisodeTotals | None = None  # of all devices' envs, after each step
    bonus: Array | None = None  # of this device's envs; added to the normalized reward
    advantage_mix: AdvantageMix | None = None  # of this device's envs
    has_binding_costs: Array | bool = False  # whether the costs outweigh the reward for the actor
    reference: Reference | None = None

    def map_rollouts(self, function: Callable[[Rollout], Rollout]) -> RewardBatch:
        """Apply `function` to the local and the global rollout, which must stay consistent."""
        return self._replace(
            rollout=function(self.rollout), global_rollout=function(self.global_rollout)
        )


class StageState(NamedTuple):
    replicated: Any = None  # must be equal on all devices: derive it from `global_rollout`
    per_env: Any = None  # [N, ...] arrays; zeroed when the episodes in progress are truncated


class RewardStage(ABC):
    name: ClassVar[str]  # the key of its state in a checkpoint
    metric_names: tuple[str, ...] = ()  # returned by `update`; columns of metrics.csv
    # If True, `update` receives and returns the per-env state of all devices' envs.
    uses_global_state: ClassVar[bool] = False

    def init(self, num_envs: int) -> StageState:
        return StageState()

    @abstractmethod
    def update(
        self, state: StageState, batch: RewardBatch
    ) -> tuple[StageState, RewardBatch, MetricDict]:
        """Process one rollout."""
