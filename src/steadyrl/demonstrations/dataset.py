"""Demonstrated steps, from a log or a controller."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from numpy.typing import NDArray

from steadyrl.rollout import Rollout

HELD_OUT_INTERVAL = 10  # every tenth episode is held out


class Demonstrations(NamedTuple):
    """S steps, in which each episode is contiguous.

    Attributes:
        steps: [S, ...] arrays. Without rewards, `reward` and `next_observation` are None. `valid`
            flags the complete transitions, which a replay buffer can store.
        labels: The demonstrator's actions, [S, A]. In DAgger, `steps.action` is the learner's.
    """

    steps: Rollout
    labels: NDArray[np.float32]

    @classmethod
    def concatenate(cls, parts: Sequence[Demonstrations]) -> Demonstrations:
        result: Demonstrations = jax.tree.map(lambda *x: np.concatenate(x), *parts)
        return result

    @property
    def transition_count(self) -> int:
        return int(self.steps.valid.sum())

    def split_indices(self) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
        """Return the indices of the training steps and of the held-out steps.

        Adjacent steps are nearly equal, so whole episodes are held out or, if there are few, the
        last steps.
        """
        done = self.steps.done
        segments = np.cumsum(done) - done
        if segments[-1] < HELD_OUT_INTERVAL - 1:
            segments = np.arange(len(done)) * HELD_OUT_INTERVAL // len(done)
        is_held_out = segments % HELD_OUT_INTERVAL == HELD_OUT_INTERVAL - 1
        return np.flatnonzero(~is_held_out), np.flatnonzero(is_held_out)

    def to_rollouts(self, count: int, length: int, num_envs: int) -> Rollout:
        """Arrange transitions as [count, length, num_envs, ...], repeating them if too few."""
        indices = np.resize(np.flatnonzero(self.steps.valid), (num_envs, count * length))
        is_cut = np.diff(indices, append=-1) != 1  # where the next transition is not the successor
        steps = jax.tree.map(lambda x: x[indices], self.steps._replace(valid=None, life_lost=None))
        steps = steps._replace(truncated=steps.truncated | is_cut)

        def split_rollouts(x: Any) -> Any:
            return np.moveaxis(x.reshape(num_envs, count, length, *x.shape[2:]), 0, 2)

        rollouts: Rollout = jax.tree.map(split_rollouts, steps)
        return rollouts
