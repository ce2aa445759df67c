"""Calls a goal env's `compute_reward` and `compute_terminated`, and verifies their results."""

from collections.abc import Callable
from enum import Enum, auto
from typing import Any, NamedTuple

import numpy as np

from steadyrl.console import print_status
from steadyrl.envs.batch import get_env_attribute
from steadyrl.envs.registry import get_signature
from steadyrl.envs.wrapper_chain import list_env_and_first_sub_env
from steadyrl.rollout import AnyArray, RelabeledGoals, Rollout
from steadyrl.spaces import Goals
from steadyrl.spaces.info import InfoLayout

FUNCTION_NAMES = ("compute_reward", "compute_terminated")
REWARD_TOLERANCE = 1e-4  # relative
# Goals are stored as float32, which can move a step across a success threshold. A reward is
# accepted if a shift by these fractions of the goal's distance and magnitude explains it.
DISTANCE_TOLERANCE, MAGNITUDE_TOLERANCE = 1e-3, 1e-6


class CallingConvention(Enum):
    BATCH = auto()  # [B, ...] goals and an array of B dicts, as Stable-Baselines3 passes them
    PAIR = auto()  # one pair of goals and one dict
    TRACED = auto()  # like PAIR, under `jax.vmap`


class GoalSteps(NamedTuple):
    """B env steps, as observed before relabeling. Goals are flattened to [B, G]."""

    achieved: AnyArray
    desired: AnyArray  # before the step
    next_desired: AnyArray  # an env may sample a new goal before or after computing the reward
    info: AnyArray  # [B, I], or None
    reward: AnyArray
    terminated: AnyArray
    valid: AnyArray  # False for an invalid step, or if its final observation is not finite

    @classmethod
    def from_rollout(cls, goals: Goals, rollout: Rollout) -> GoalSteps:
        def flatten(values: AnyArray) -> AnyArray:
            return None if values is None else values.reshape(-1, *values.shape[2:])

        achieved, next_desired = (field.read(rollout.next_observation) for field in goals)
        valid = (abs(achieved) < np.inf).all(-1) & (abs(next_desired) < np.inf).all(-1)
        valid = valid if rollout.valid is None else valid & rollout.valid
        desired = goals.desired.read(rollout.observation)
        parts = (desired, next_desired, rollout.info, rollout.reward, rollout.terminated, valid)
        return cls(*map(flatten, (achieved, *parts)))


def find_goal_function(env: Any, name: str) -> Callable[..., Any] | None:
    """Find method `name` on the env, a wrapper, or the first env of a `SyncVectorEnv`.

    The result takes `(achieved_goal, desired_goal, info)`, even if the method takes no `info`.
    """
    candidates = list_env_and_first_sub_env(env)
    method = next(
        filter(None, (get_env_attribute(candidate, name) for candidate in candidates)), None
    )
    if method is None:
        return None
    try:
        get_signature(method).bind(None, None, None)
    except TypeError:
        return lambda achieved, desired, info: method(achieved, desired)
    return method  # type: ignore[no-any-return]


class GoalFunctions:
    """Evaluates the env's goal functions on rows of goals, in NumPy or in traced code.

    Args:
        get_env: Returns the env whose methods to call, which a restart can replace.
        goals: The observation's two goal fields.
        conventions: The calling convention of `compute_reward`, then that of
            `compute_terminated` if the env implements it.
        info_layout: The entries of `info` that the methods read, or None if they read none.
    """

    def __init__(
        self,
        get_env: Callable[[], Any],
        goals: Goals,
        conventions: tuple[CallingConvention, ...],
        info_layout: InfoLayout | None,
    ) -> None:
        self.get_env, self.goals = get_env, goals
        self.conventions, self.info_layout = conventions, info_layout
        self._env: Any = None
        self._functions: list[Any] = []

    def unpack_info(self, row: AnyArray) -> dict[str, Any]:
        return {} if self.info_layout is None else self.info_layout.unpack(row)

    def evaluate(
        self, achieved: AnyArray, desired: AnyArray, info: AnyArray, valid: AnyArray = None
    ) -> list[AnyArray]:
        """Return each function's [B] float32 results, for [B, G] goals and [B, I] info rows.

        A row that is not `valid`, such as an autoreset step, has no `info` for a function to read.
        Its results are arbitrary.
        """
        is_traced = CallingConvention.TRACED in self.conventions
        if valid is not None and not is_traced and not (valid := np.asarray(valid).ravel()).all():
            outputs = np.zeros((len(self.conventions), len(valid)), np.float32)
            if valid.any():
                rows = (None if x is None else x[valid] for x in (achieved, desired, info))
                outputs[:, valid] = self.evaluate(*rows)
            return list(outputs)
        if (env := self.get_env()) is not self._env:
            self._env = env
            self._functions = [
                self._vectorize(find_goal_function(env, name), convention)
                for name, convention in zip(FUNCTION_NAMES, self.conventions, strict=False)
            ]
        field, row_count = self.goals.achieved, len(achieved)
        goals = [rows.reshape(-1, *field.shape) for rows in (achieved, desired)]
        if not is_traced:
            goals = [rows.astype(field.space.dtype) for rows in goals]
            info = (
                np.full(row_count, {}) if info is None else np.array([*map(self.unpack_info, info)])
            )
        results = (function(*goals, info) for function in self._functions)
        return [result.reshape(row_count).astype(np.float32) for result in results]

    def _vectorize(self, function: Any, convention: CallingConvention) -> Callable[..., AnyArray]:
        def call_batch(*batches: AnyArray) -> AnyArray:
            return np.asarray(function(*batches))

        def call_pairs(*batches: AnyArray) -> AnyArray:
            return np.array([function(*row) for row in zip(*batches, strict=True)])

        if convention != CallingConvention.TRACED:
            return call_batch if convention == CallingConvention.BATCH else call_pairs
        import jax  # workers import this module, and never need JAX

        def call_traced(achieved: AnyArray, desired: AnyArray, info: AnyArray) -> AnyArray:
            return jax.numpy.asarray(function(achieved, desired, self.unpack_info(info)))

        return jax.jit(jax.vmap(call_traced))

    def verify(self, steps: GoalSteps) -> AnyArray:
        """Return a [B] mask of the steps whose observed outcome the functions reproduce.

        A step fails if its reward differs, or if `compute_terminated` is true although the episode
        continued.
        """
        verified, margin = ~steps.valid, REWARD_TOLERANCE * abs(steps.reward)
        for desired in (steps.desired, steps.next_desired):
            has_lower = has_higher = has_valid_termination = np.False_
            for achieved in _list_rounding_variants(steps.achieved, desired, self.goals):
                reward, *terminated = self.evaluate(achieved, desired, steps.info, steps.valid)
                has_lower = (reward <= steps.reward + margin) | has_lower
                has_higher = (reward >= steps.reward - margin) | has_higher
                may_continue = terminated[0] == 0 if terminated else True
                has_valid_termination = steps.terminated | may_continue | has_valid_termination
                verified = (has_lower & has_higher & has_valid_termination) | verified
                if isinstance(verified, np.ndarray) and verified.all():
                    return verified
        return verified

    def relabel(self, proposal: RelabeledGoals, rollout: Rollout) -> RelabeledGoals:
        """Fill in the proposal's rewards, and verify the functions on the rollout's steps."""
        shape = proposal.time_index.shape
        parts = (proposal.achieved, proposal.goal, proposal.info, proposal.valid)
        rows = (None if x is None else x.reshape(proposal.time_index.size, -1) for x in parts)
        reward, *terminated = (result.reshape(shape) for result in self.evaluate(*rows))
        verified = self.verify(GoalSteps.from_rollout(self.goals, rollout)).all()
        return proposal._replace(
            reward=reward,
            terminated=terminated[0] != 0 if terminated else None,
            valid=(abs(reward) < np.inf) & verified,
        )


def relabel_proposal(
    functions: GoalFunctions | None, proposal: RelabeledGoals, rollout: Rollout
) -> RelabeledGoals:
    """Call `functions.relabel`. If `functions` is None or raises, mark every step invalid."""
    if functions is not None:
        try:
            return functions.relabel(proposal, rollout)
        except Exception as error:  # user code may fail on unfamiliar goals and infos
            print_status(f"The env's compute_reward or compute_terminated raised {error!r:.200}.")
    return create_invalid_relabeling(functions, proposal)


def create_invalid_relabeling(
    functions: GoalFunctions | None, proposal: RelabeledGoals
) -> RelabeledGoals:
    """Return a relabeling with no valid step, in the shapes that `functions` would produce."""
    flags = np.zeros(proposal.time_index.shape, np.bool_)
    terminated = flags if functions and len(functions.conventions) > 1 else None
    return proposal._replace(reward=flags.astype(np.float32), terminated=terminated, valid=flags)


def _list_rounding_variants(achieved: AnyArray, desired: AnyArray, goals: Goals) -> list[AnyArray]:
    """Return `achieved`, and variants slightly nearer to and farther from `desired`."""
    if np.dtype(goals.achieved.space.dtype).kind != "f":
        return [achieved]
    offset = achieved - desired
    sign = (offset > 0).astype(np.float32) - (offset < 0)
    shift = DISTANCE_TOLERANCE * offset + MAGNITUDE_TOLERANCE * sign * abs(achieved)
    return [achieved, achieved - shift, achieved + shift]
