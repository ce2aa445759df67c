"""The learner's state, and the random values and metrics of one update."""

from collections.abc import Callable
from typing import Any, NamedTuple

from jax import Array

from steadyrl.algorithms.base import TrainState
from steadyrl.algorithms.reward_scaling import RewardNormalization
from steadyrl.algorithms.reward_stage import StageState
from steadyrl.engine.sharding import DeviceMesh
from steadyrl.numerics.reward_normalization import RewardStatistics
from steadyrl.numerics.statistics import RunningMoments
from steadyrl.policy.heads import Params
from steadyrl.rollout import AnyArray


class ReplicatedState(NamedTuple):
    """The part of the state that is the same on every device."""

    params: Params
    algorithm: Any
    observation_moments: RunningMoments | None
    stages: dict[str, Any]  # each reward stage's `StageState.replicated`, by its name
    update_count: AnyArray  # [] int32
    hyperparams: AnyArray = None  # [K] float32, from `Learner.pack_hyperparams`; not checkpointed

    @property
    def reward_statistics(self) -> RewardStatistics | None:
        statistics: RewardStatistics | None = self.stages[RewardNormalization.name]
        return statistics

    def replace_reward_statistics(self, statistics: RewardStatistics) -> ReplicatedState:
        return self._replace(stages=self.stages | {RewardNormalization.name: statistics})


class PerEnvState(NamedTuple):
    """The part of the state whose first axis is the env index."""

    key: Array  # [N, 2] uint32; with `update_count`, it determines every random draw
    algorithm: Any
    stages: dict[str, Any]  # each reward stage's `StageState.per_env`, by its name


class LearnerState(NamedTuple):
    replicated: ReplicatedState
    per_env: PerEnvState

    @property
    def train_state(self) -> TrainState:
        return TrainState(self.replicated.params, self.replicated.algorithm, self.per_env.algorithm)

    def replace_train_state(self, train_state: TrainState) -> LearnerState:
        params, algorithm, per_env = train_state
        return LearnerState(
            self.replicated._replace(params=params, algorithm=algorithm),
            self.per_env._replace(algorithm=per_env),
        )

    def replace_stage_states(self, states: dict[str, StageState]) -> LearnerState:
        return LearnerState(
            self.replicated._replace(stages={name: x.replicated for name, x in states.items()}),
            self.per_env._replace(stages={name: x.per_env for name, x in states.items()}),
        )

    def replace_hyperparams(self, hyperparams: AnyArray) -> LearnerState:
        return self._replace(replicated=self.replicated._replace(hyperparams=hyperparams))

    def map_algorithm_state(self, function: Callable[[Any, int], Any]) -> LearnerState:
        """Apply `function(state, update_count)` to the algorithm's per-env state, on the host."""
        per_env = function(self.per_env.algorithm, int(self.replicated.update_count))
        return self._replace(per_env=self.per_env._replace(algorithm=per_env))


class UpdateRandomness(NamedTuple):
    """All random values of one update."""

    noise: Array  # [T, N, noise width], for `Network.act`
    reset_keys: Array  # [T, N], for JAX envs
    step_keys: Array  # [T, N]
    update_key: Array  # for the algorithm


class UpdateMetrics(NamedTuple):
    """The metrics of one update. Runners stack those of U updates."""

    is_finite: AnyArray  # [] float32, 1 if the parameters are finite on every device
    values: AnyArray  # [M], in the order of `Learner.metric_names`; packed for a single transfer
    returns: AnyArray  # [T, N] over the envs of all devices; meaningful where an episode ended
    lengths: AnyArray  # [T, N] where an episode ended, else 0

    def reduce_over_devices(self, mesh: DeviceMesh) -> UpdateMetrics:
        is_finite, metrics = mesh.all_reduce_mean((self.is_finite, self.values))
        return self._replace(is_finite=is_finite, values=metrics)
