"""The data that a runner passes to an algorithm.

T is the rollout length and N the number of envs.
"""

from typing import Any, NamedTuple

# A NumPy array on the env side of a runner, and a JAX array on the algorithm side.
type AnyArray = Any
type MetricDict = dict[str, AnyArray]  # scalars; NaN if not computed in this update


class PackedObservation(NamedTuple):
    """Observations of any space, packed into flat rows. Parts that a space lacks are None."""

    floats: AnyArray  # [..., F] float32
    bytes: AnyArray  # [..., B] uint8, so that images stay small
    mask: AnyArray  # [..., M] bool, True for each legal discrete action


class RelabeledGoals(NamedTuple):
    """Q replayed steps per env, with goals relabeled for HER."""

    time_index: AnyArray  # [Q, N], index into the replay buffer
    achieved: AnyArray  # [Q, N, G], the goal that the step achieved
    goal: AnyArray  # [Q, N, G], the new desired goal
    info: AnyArray  # [Q, N, I] as `InfoLayout` packs it, or None if `compute_reward` reads none
    # The runner fills in the rest.
    reward: AnyArray = None  # [Q, N]
    terminated: AnyArray = None  # [Q, N], or None if the env has no `compute_terminated`
    # [Q, N]. In a proposal, whether the stored step is valid. The runner replaces it with whether
    # the env's goal functions reproduced the observed steps.
    valid: AnyArray = None


class Rollout(NamedTuple):
    """T steps of N envs. An env resets within the step that ends its episode."""

    observation: PackedObservation  # [T, N, ...]
    action: AnyArray  # [T, N, A] float32: unclipped samples, then category indices
    reward: AnyArray  # [T, N] float32, in the env's units
    terminated: AnyArray  # [T, N] bool
    truncated: AnyArray  # [T, N] bool
    next_observation: PackedObservation  # [T, N, ...], before any autoreset
    # [T, N] bool, or None if all steps are valid. A vector env's autoreset step, or a step lost to
    # an env crash, is marked terminated and invalid, and is excluded from training.
    valid: AnyArray = None
    # [T, N] bool, or None. True where a lost life is terminal for training, but the episode and its
    # reported return continue.
    life_lost: AnyArray = None
    hindsight: RelabeledGoals | None = None  # the algorithm's proposal, with rewards filled in
    info: AnyArray = None  # [T, N, I] as `InfoLayout` packs it, or None
    # [T, N] for each of `Algorithm.get_info_keys`, or None. The learner unpacks them from `info`.
    extras: dict[str, AnyArray] | None = None

    @property
    def done(self) -> AnyArray:
        return self.terminated | self.truncated

    @property
    def episode_done(self) -> AnyArray:
        return self.done if self.life_lost is None else self.done & ~self.life_lost

    @property
    def episode_completed(self) -> AnyArray:
        """True where an episode ends on a valid step, so that its return is final."""
        return self.episode_done if self.valid is None else self.episode_done & self.valid
