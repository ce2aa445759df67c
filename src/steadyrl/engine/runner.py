"""The interface between the training loop and a runner."""

from abc import ABC, abstractmethod
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from steadyrl.engine.learner import Learner
from steadyrl.engine.sharding import REPLICATED, shard_along
from steadyrl.engine.state import LearnerState, ReplicatedState, UpdateMetrics
from steadyrl.errors import DivergedError

STATE_SPECS: Any = LearnerState(REPLICATED, shard_along(0))  # type: ignore[arg-type]


class EpisodeInfos(NamedTuple):
    """The env's info metrics for E episodes, in order of completion."""

    indices: NDArray[np.intp]  # [E], flat indices into the [U, T, N] arrays of `UpdateMetrics`
    names: list[str]
    values: NDArray[np.float64]  # [E, len(names)], NaN where an episode lacks the metric


class Runner(ABC):
    """Owns the state on the devices. After an env error, it holds the state before the error."""

    learner: Learner
    max_updates: int  # per call of `advance`
    shared_seconds = 0.0  # time of the last `advance` that was spent in another runner's call

    @abstractmethod
    def start(self, state: LearnerState, envs: Any) -> None:
        """Compile, and load a host state. `envs` is from `get_snapshot`, or None to reset."""

    @abstractmethod
    def advance(self, update_count: int) -> None:
        """Run `update_count` updates."""

    @abstractmethod
    def pop_metrics(self) -> tuple[UpdateMetrics, EpisodeInfos] | None:
        """Return the stacked metrics of the updates completed since the last call, if any."""

    @abstractmethod
    def get_replicated_state(self) -> ReplicatedState:
        """Return this process's replica, without synchronizing with other processes."""

    @abstractmethod
    def get_snapshot(self) -> tuple[LearnerState, Any]:
        """Return host copies of the learner state and of the env state, if that is restorable."""

    def reserve_capacity(self, update_count: int) -> int:
        """Return how many of `update_count` updates fit in the replay buffer, at least one.

        The buffer grows before it would lose a step, so growing does not change results.
        """
        learner = self.learner
        while learner.settings.stored_frame_count:
            storable_count = int(learner.count_storable_updates(self._get_algorithm_state()))
            if storable_count > 0:
                return min(update_count, storable_count)
            state, envs = self.get_snapshot()
            self._replace_state(state.map_algorithm_state(learner.untraced.grow), envs)
        return update_count

    def replace_hyperparams(self, hyperparams: NDArray[np.float32]) -> None:
        """Continue with other values from `Learner.pack_hyperparams`."""
        state, envs = self.get_snapshot()
        self._replace_state(state.replace_hyperparams(hyperparams), envs)

    def _get_algorithm_state(self) -> Any:
        """Return the algorithm's per-env state, on the devices."""
        raise NotImplementedError

    def _replace_state(self, state: LearnerState, envs: Any) -> None:
        """Continue from a modified snapshot, whose arrays may have different shapes."""
        raise NotImplementedError

    def restart(self, state: LearnerState) -> None:
        """Continue from another host state of the same shapes, with new episodes."""
        self.start(state, None)

    def restart_episodes(self) -> None:  # noqa: B027
        """Reset the envs after other code stepped them, or an error interrupted a rollout."""

    def create_diverged_error(self, update_count: int) -> DivergedError:
        step_count = update_count * self.learner.settings.batch_size
        return DivergedError(
            f"The weights stopped being finite after {step_count:,} steps. "
            "Lower learning_rate, or re-enable normalization and max_grad_norm."
        )
