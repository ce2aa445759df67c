"""Probes an env with random steps to decide whether HER can use its goal functions."""

import contextlib
import copy
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np

from steadyrl.envs.action_masks import get_observation_space
from steadyrl.envs.batch import EnvBatch
from steadyrl.envs.goals import CallingConvention, GoalFunctions, GoalSteps, find_goal_function
from steadyrl.envs.wrapper_chain import list_layers
from steadyrl.spaces import Goals, Spaces
from steadyrl.spaces.info import InfoLayout

PROBE_STEPS = 16
GOAL_KEYS = {"achieved_goal", "desired_goal"}
_WRAPPER_FIX = "Remove the wrapper, or give it a compute_reward that matches its output."

# Takes spaces and a step count, and returns a batch that steps the probed env.
type BatchFactory = Callable[[Spaces, int], EnvBatch]


class GoalProbeResult(NamedTuple):
    functions: GoalFunctions | None = None
    reason: str = ""  # why `functions` is None


class _ProbeError(Exception):
    """Hindsight relabeling cannot use the env's goal functions. The message gives the reason."""


def has_goal_keys(env: Any) -> bool:
    """Return whether any layer of `env` observes `achieved_goal` and `desired_goal`."""
    spaces = (get_observation_space(layer) for layer in list_layers(env))
    return any(isinstance(space, gym.spaces.Dict) and space.keys() >= GOAL_KEYS for space in spaces)


def probe_goal_functions(
    env: Any,
    get_env: Callable[[], Any],
    spaces: Spaces,
    create_batch: BatchFactory,
    conventions: Sequence[CallingConvention],
    store_info: bool,
) -> GoalProbeResult:
    """Take random steps, and find the calling conventions that reproduce the env's rewards.

    Args:
        env: The instance to probe.
        get_env: Returns the instance whose functions training will call.
        create_batch: Creates a batch that steps `env`.
        conventions: The calling conventions to try, in order.
        store_info: Whether the functions may receive each step's `info`.
    """
    try:
        if (goals := spaces.goals) is None:
            raise _ProbeError(
                "the observation needs the keys achieved_goal and desired_goal, with the same "
                "shape and dtype, after all wrappers."
            )
        if find_goal_function(env, "compute_reward") is None:
            raise _ProbeError(
                "the env has no compute_reward(achieved_goal, desired_goal, info) in this "
                "process. To add one, see docs/environments.md."
            )
        steps, infos = _sample_steps(create_batch, spaces)
        functions = _find_conventions(env, goals, steps, infos if store_info else [], conventions)
        with _force_successes(env, functions) as forcer:
            if forcer is not None:
                _check_wrappers(functions, forcer, *_sample_steps(create_batch, spaces))
    except _ProbeError as error:
        return GoalProbeResult(reason=str(error))
    return GoalProbeResult(
        GoalFunctions(get_env, goals, functions.conventions, functions.info_layout)
    )


class _InfoCollector(list[Any]):
    """A substitute for `InfoLayout` that stores each complete `info` and packs its index."""

    width, scalar_keys = 1, ()

    def pack(self, info: Any) -> int:
        self.append(copy.copy(info))
        return len(self) - 1


def _sample_steps(create_batch: BatchFactory, spaces: Spaces) -> tuple[GoalSteps, list[Any]]:
    """Take random steps, and return the valid steps of env 0 with the `info` of each."""
    assert spaces.goals
    collector, rng = _InfoCollector(), np.random.default_rng(0)
    batch = create_batch(spaces.replace(info_layout=collector), PROBE_STEPS)
    batch.reset([0] * batch.size)
    for t in range(PROBE_STEPS):
        batch.arrays.action[t] = spaces.actions.sample_uniform(
            rng, batch.observations[t].mask, batch.size
        )
        batch.step(t)
    steps = GoalSteps.from_rollout(spaces.goals, batch.get_rollout())
    rows = steps.valid & (np.arange(len(steps.valid)) % batch.size == 0)
    steps = GoalSteps(*(values[rows] for values in steps))
    return steps, [collector[int(index)] for index in steps.info[:, 0]]


def _pack_infos(steps: GoalSteps, infos: list[Any], layout: InfoLayout | None) -> GoalSteps:
    rows = None if layout is None else np.array([layout.pack(info) for info in infos])
    return steps._replace(info=rows)


class _KeyTracker(GoalFunctions):
    """Records which keys of `info` the functions read, so that only those are stored."""

    keys: set[str]

    def unpack_info(self, row: Any) -> dict[str, Any]:
        keys = self.keys

        class TrackedInfo(dict[str, Any]):
            def __getitem__(self, key: str) -> Any:
                keys.add(key)
                return super().__getitem__(key)

            def __contains__(self, key: Any) -> bool:
                keys.add(key)
                return super().__contains__(key)

            def get(self, key: str, default: Any = None) -> Any:
                return self[key] if key in self else default

        return TrackedInfo(super().unpack_info(row))


def _find_conventions(
    env: Any,
    goals: Goals,
    steps: GoalSteps,
    infos: list[Any],
    candidates: Sequence[CallingConvention],
) -> GoalFunctions:
    keys: set[str] = set()
    # The placeholder keeps the layout from being empty, so that reads are always tracked.
    layout = InfoLayout.from_infos(infos, [""]) if infos else None
    steps = _pack_infos(steps, infos, layout)

    def find_next_convention(
        name: str, conventions_found: tuple[CallingConvention, ...]
    ) -> tuple[CallingConvention, ...]:
        """Append the convention of function `name`, or raise the last candidate's failure.

        That failure is the most informative one.
        """
        for candidate in candidates:
            functions = _KeyTracker(lambda: env, goals, (*conventions_found, candidate), layout)
            functions.keys = keys
            try:
                if np.all(functions.verify(steps)):
                    return functions.conventions
                problem = _describe_mismatch(name, functions, steps)
            except NotImplementedError:
                if (
                    conventions_found
                ):  # `GoalEnv` declares `compute_terminated` without implementing it
                    return conventions_found
                problem = f"{name} is not implemented."
            except Exception as error:  # user code may not support this calling convention
                problem = f"{name} raised {error!r:.200}."
        raise _ProbeError(problem)

    conventions = find_next_convention("compute_reward", ())
    if find_goal_function(env, "compute_terminated"):
        conventions = find_next_convention("compute_terminated", conventions)
    layout = InfoLayout.from_infos(infos, keys) if keys else None
    return GoalFunctions(lambda: env, goals, conventions, layout)


def _describe_mismatch(name: str, functions: GoalFunctions, steps: GoalSteps) -> str:
    if name != "compute_reward":
        return f"{name} is true for a step that did not terminate."
    index = np.argmin(functions.verify(steps))
    computed_reward = functions.evaluate(steps.achieved, steps.desired, steps.info)[0][index]
    return (
        f"compute_reward returns {computed_reward:.6g} for a step whose reward was "
        f"{steps.reward[index]:.6g}. It must compute the full reward, after all wrappers, from the "
        "two goals and the numeric values in info."
    )


class _SuccessForcer(gym.Wrapper[Any, Any, Any, Any]):
    """Reports every step as a success, to reveal how the outer wrappers transform one."""

    def __init__(self, env: gym.Env[Any, Any], functions: GoalFunctions) -> None:
        super().__init__(env)
        self.functions, self.achieved_goals = functions, list[Any]()

    def step(self, action: Any) -> Any:
        observation, _, terminated, truncated, info = self.env.step(action)
        goal, layout = np.array(observation["achieved_goal"]), self.functions.info_layout
        self.achieved_goals.append(rows := goal.reshape(1, -1))
        info_rows = None if layout is None else layout.pack(info)[None]
        reward, *terminations = self.functions.evaluate(rows, rows, info_rows)
        terminated = terminated or any(flags[0] for flags in terminations)
        return {**observation, "desired_goal": goal}, float(reward[0]), terminated, truncated, info


@contextlib.contextmanager
def _force_successes(env: Any, functions: GoalFunctions) -> Iterator[_SuccessForcer | None]:
    """Insert a `_SuccessForcer` around the layer that has `compute_reward`, if it is wrapped."""
    layers = list_layers(env)
    sub_envs: Any = getattr(layers[-1], "envs", None)
    if isinstance(layers[-1], gym.vector.SyncVectorEnv):
        layers += list_layers(sub_envs[0])
    index = next((i for i, layer in enumerate(layers) if hasattr(layer, "compute_reward")), 0)
    outer, inner = layers[index - 1], layers[index]
    is_wrapped = index > 0 and isinstance(outer, gym.Wrapper | gym.vector.SyncVectorEnv)
    if not (is_wrapped and isinstance(inner, gym.Env)):
        yield None
        return
    container, key = (sub_envs, 0) if hasattr(outer, "envs") else (vars(outer), "env")
    container[key] = forcer = _SuccessForcer(inner, functions)
    try:
        yield forcer
    finally:
        container[key] = inner


def _check_wrappers(
    functions: GoalFunctions, forcer: _SuccessForcer, steps: GoalSteps, infos: list[Any]
) -> None:
    inner_goals = np.concatenate(forcer.achieved_goals)
    is_unchanged = inner_goals.shape[1:] == steps.achieved.shape[1:] and all(
        np.isclose(inner_goals, goal, atol=0).all(-1).any() for goal in steps.achieved
    )
    if not is_unchanged:
        raise _ProbeError(
            f"a wrapper changes the goals, and compute_reward takes the originals. {_WRAPPER_FIX}"
        )
    steps = _pack_infos(steps, infos, functions.info_layout)
    if not np.all(functions.verify(steps._replace(desired=steps.next_desired))):
        raise _ProbeError(f"a wrapper changes the reward for a success. {_WRAPPER_FIX}")
