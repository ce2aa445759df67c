"""Base class for batches of host envs that write directly into preallocated rollout arrays."""

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from copy import deepcopy
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from steadyrl.envs.info_metrics import extract_info_metrics
from steadyrl.envs.watchdog import Watchdog
from steadyrl.errors import EnvError, format_suggestion
from steadyrl.rollout import AnyArray, PackedObservation, Rollout
from steadyrl.spaces import Spaces
from steadyrl.spaces.observations import is_surely_finite

# `act(floats, bytes, mask, noise, hidden_state)` returns flat actions and the next hidden state.
type Act = Callable[..., Sequence[AnyArray]]


def index_observation(observation: PackedObservation, index: Any) -> PackedObservation:
    return PackedObservation(*(None if part is None else part[index] for part in observation))


def copy_into(
    target: PackedObservation, index: Any, source: PackedObservation, source_index: Any
) -> None:
    for target_part, source_part in zip(target, source, strict=True):
        if target_part is not None:
            target_part[index] = source_part[source_index]


def allocate_rollout(
    spaces: Spaces,
    steps: int,
    num_envs: int,
    has_invalid_steps: bool = False,
    zeros: Callable[..., AnyArray] = np.zeros,
) -> Rollout:
    """Allocate [T, N, ...] arrays. `observation` has an extra row to start the next rollout."""
    layout = spaces.info_layout
    return Rollout(
        observation=spaces.observations.allocate(steps + 1, num_envs, zeros=zeros),
        action=zeros((steps, num_envs, spaces.actions.width), np.float32),
        reward=zeros((steps, num_envs), np.float32),
        terminated=zeros((steps, num_envs), np.bool_),
        truncated=zeros((steps, num_envs), np.bool_),
        next_observation=spaces.observations.allocate(steps, num_envs, zeros=zeros),
        valid=zeros((steps, num_envs), np.bool_) if has_invalid_steps else None,
        info=None if layout is None else zeros((steps, num_envs, layout.width), np.float32),
    )


def _find_outermost_layer(env: Any, name: str) -> Any:
    """Return the outermost wrapper that has attribute `name`, or else the innermost env."""
    while not hasattr(env, name) and hasattr(env, "env"):
        env = env.env
    return env


def get_env_attribute(env: Any, name: str) -> Any:
    """Return attribute `name` of the env or one of its wrappers, or None."""
    return getattr(_find_outermost_layer(env, name), name, None)


def find_attribute_owner(env: Any, name: str) -> Any:
    if not hasattr(env := _find_outermost_layer(env, name), name):
        raise EnvError(
            f"Neither the env nor its wrappers have the attribute {name!r}. "
            f"{format_suggestion(name, dir(env))}"
        )
    return env


class EnvContractError(EnvError):
    """One env violated the API contract. `EnvBatch` re-raises this with the step number."""

    def __init__(self, env_index: int, message: str) -> None:
        super().__init__(env_index, message)
        self.env_index, self.message = env_index, message


def create_contract_error(env_index: int, step: int, message: str) -> EnvError:
    location = f"at step {step:,}" if step else "at reset"
    return EnvError(
        f"Env {env_index}, {location}: {message}. Nothing was learned from this data. Fix the env; "
        "`steadyrl check ENV` helps to find the cause."
    )


def check_rollout(
    spaces: Spaces, rollout: Rollout, steps_before: int, first_env_index: int = 0
) -> None:
    """Raise an `EnvError` for the earliest invalid reward, observation or action mask.

    Args:
        steps_before: Steps that each env took before this rollout, for the error message.
        first_env_index: Global index of the env in column 0, for the error message.
    """
    errors: list[tuple[int, int, str]] = []  # (step, env_index, message)
    if (
        not is_surely_finite(rollout.reward)
        and not (is_finite := np.isfinite(rollout.reward)).all()
    ):
        step, env_index = np.argwhere(~is_finite)[0].tolist()
        errors.append((step + 1, env_index, f"reward is {rollout.reward[step, env_index]}"))
    for observation, offset, ignored_rows in (
        (rollout.next_observation, 1, rollout.terminated),
        (rollout.observation, 0, None),
    ):
        if invalid := spaces.observations.find_validation_error(observation, ignored_rows):
            (step, env_index), message = invalid
            errors.append((step + offset, env_index, message))
    if (
        spaces.masked
        and not (
            has_legal_action := spaces.actions.has_legal_action(rollout.observation.mask)
        ).all()
    ):
        step, env_index = np.argwhere(~has_legal_action)[0].tolist()
        errors.append(
            (
                step,
                env_index,
                "the action mask leaves no legal action, but the episode has not ended",
            )
        )
    if spaces.info_keys and rollout.info is not None:
        is_missing = ~np.isfinite(spaces.get_info_values(rollout.info))
        if rollout.valid is not None:
            is_missing &= rollout.valid[..., None]
        for step, env_index, column in np.argwhere(is_missing)[:1].tolist():
            key = spaces.info_keys[column]
            errors.append((step + 1, env_index, f"info[{key!r}] is missing or not a finite number"))
    if errors:
        step, env_index, message = min(errors)
        raise create_contract_error(first_env_index + env_index, steps_before + step, message)


@dataclass(frozen=True, eq=False)
class EnvChange:
    """A recorded `Trainer.envs.call` or `set`, which is replayed on restarted or resumed envs."""

    name: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any] | None  # None to set the attribute to `args[0]`

    def __call__(self, env: Any) -> Any:
        owner = find_attribute_owner(env, self.name)
        if self.kwargs is None:
            return setattr(owner, self.name, self.args[0])
        return getattr(owner, self.name)(*self.args, **self.kwargs)


def record_change(changes: list[EnvChange], change: EnvChange) -> None:
    """Append a copy of `change`, and drop an assignment that it makes redundant."""
    if change.kwargs is None:
        for index in reversed(range(len(changes))):
            if changes[index].kwargs is not None:  # that call may have read the attribute
                break
            if changes[index].name == change.name:
                del changes[index]
    with contextlib.suppress(Exception):  # an argument may hold a lock or a socket
        change = deepcopy(change)  # the caller may modify its arguments later
    changes.append(change)


class EpisodeResults(NamedTuple):
    """The results of one episode in each of N envs."""

    returns: AnyArray  # [N] undiscounted return
    length: AnyArray  # [N]
    # [N] True if the env ended the episode, False if a step or time limit cut it off
    done: AnyArray
    infos: list[dict[str, float]]
    info_sums: AnyArray  # [N, K], of `Spaces.info_keys`; NaN if a step lacked the key

    @classmethod
    def create(cls, num_envs: int, spaces: Spaces) -> EpisodeResults:
        arrays = (np.zeros(num_envs, dtype) for dtype in (float, int, bool))
        info_sums = np.zeros((num_envs, len(spaces.info_keys)))
        return cls._make([*arrays, [{} for _ in range(num_envs)], info_sums])


class EnvBatch(ABC):
    """N envs that step together and fill a rollout of T steps.

    After `reset`, either call `collect`, or write `arrays.action[t]` and call `step(t)` for each
    t. Then call `get_rollout` and `start_next_rollout`, and repeat.
    """

    description = ""  # how the envs are stepped, for the status line at the start of a run

    def __init__(
        self,
        spaces: Spaces,
        arrays: Rollout,
        watchdog: Watchdog,
        local_indices: range | None = None,
    ) -> None:
        """Step only the envs in `local_indices`. Other processes may write the other columns."""
        self.spaces, self.arrays, self.watchdog = spaces, arrays, watchdog
        self.length, self.size = arrays.reward.shape
        self.local_indices = range(self.size) if local_indices is None else local_indices
        self.columns = slice(self.local_indices.start, self.local_indices.stop)
        self.observations = [
            index_observation(arrays.observation, t) for t in range(self.length + 1)
        ]
        self._local_observations = [
            index_observation(row, self.columns) for row in self.observations
        ]
        self.local_actions = [*arrays.action[:, self.columns]]
        self.steps_before = 0  # steps per env before this rollout
        # (t, env_index, info metrics) of each episode that has ended in this rollout.
        self.episode_infos: list[tuple[int, int, dict[str, float]]] = []

    @abstractmethod
    def _reset(self, seeds: Sequence[int]) -> None:
        """Write `observation[0]`."""

    @abstractmethod
    def _step(self, t: int) -> None:
        """Write row t of the other arrays, and `observation[t + 1]`."""

    def apply(self, function: Callable[[Any], Any]) -> list[Any]:
        """Return `function(env)` for each env, called in the process that owns it."""
        raise EnvError(
            "This vector env gives no access to its sub-envs. Pass a factory for a single env."
        )

    def apply_change(self, change: EnvChange) -> list[Any]:
        return self.apply(change)

    def get(self, name: str) -> list[Any]:
        return self.apply(lambda env: getattr(find_attribute_owner(env, name), name))

    def close(self) -> None:  # noqa: B027
        """Stop any worker processes. The `InstancePool` closes the envs in this process."""

    def deactivate(self, env_index: int) -> None:  # noqa: B027
        """Allow the steps of env `env_index` to be skipped until the next reset."""

    def run_episodes(
        self,
        policy: Any,
        deterministic: bool,
        seeds: Sequence[int],
        max_steps: int,
        deadline: float,
    ) -> EpisodeResults | None:
        """Run one episode per env, or return None if the caller must use `step` instead.

        Args:
            policy: A `Policy`, or None for uniformly random actions.
            deadline: The `time.perf_counter()` value at which to stop.
        """
        return None

    def record_episode_info(self, t: int, env_index: int, info: Any) -> None:
        if info_metrics := extract_info_metrics(info):
            self.episode_infos.append((t, env_index, info_metrics))

    def reset(self, seeds: Sequence[int]) -> None:
        self.episode_infos.clear()
        try:
            with self.watchdog:
                self._reset(seeds)
        except EnvContractError as error:
            raise create_contract_error(error.env_index, 0, error.message) from None
        self.check(0)

    def collect(self, act: Act, noise: AnyArray, hidden_state: AnyArray) -> None:
        """Collect one rollout.

        Args:
            noise: Action sampling noise, [T, N, ...].
            hidden_state: [N, H], updated in place, or None for a feedforward policy.
        """
        arrays, columns = self.arrays, self.columns
        for t in range(self.length):
            # Act on all N rows, because a matmul of another shape might round differently.
            action, next_hidden_state = act(*self.observations[t], noise[t], hidden_state)
            self.local_actions[t][...] = np.asarray(action)[columns]
            self.step(t)
            if hidden_state is not None:
                done = arrays.terminated[t, columns, None] | arrays.truncated[t, columns, None]
                hidden_state[columns] = np.where(done, 0, np.asarray(next_hidden_state)[columns])

    def step(self, t: int) -> None:
        try:
            with self.watchdog:
                self._step(t)
        except EnvContractError as error:
            raise create_contract_error(
                error.env_index, self.steps_before + t + 1, error.message
            ) from None
        except SystemExit as error:
            raise EnvError(
                f"The env called exit({error.code!r}). Make it raise an exception instead."
            ) from error
        # Validate before the rollout's end only if an env would otherwise get an invalid action.
        floats, _, mask = self._local_observations[t + 1]
        if not is_surely_finite(floats) or (
            mask is not None and not self.spaces.actions.has_legal_action(mask).all()
        ):
            self.check(t + 1)

    def get_rollout(self) -> Rollout:
        """Return the validated rollout: a view of `arrays`, valid until `start_next_rollout`."""
        check_rollout(self.spaces, self.arrays, self.steps_before)
        return self.arrays._replace(
            observation=index_observation(self.arrays.observation, slice(self.length))
        )

    def start_next_rollout(self, steps: int) -> None:
        """Start the next rollout from the observation after `steps` steps of this one."""
        copy_into(self.arrays.observation, 0, self.arrays.observation, steps)
        self.steps_before += steps
        self.episode_infos.clear()

    def check(self, steps: int) -> None:
        """Validate the first `steps` steps of the local envs."""
        arrays, columns = self.arrays, self.columns
        partial_rollout = arrays._replace(
            observation=index_observation(arrays.observation, (slice(steps + 1), columns)),
            next_observation=index_observation(arrays.next_observation, (slice(steps), columns)),
            reward=arrays.reward[:steps, columns],
            terminated=arrays.terminated[:steps, columns],
            info=None,
        )
        check_rollout(self.spaces, partial_rollout, self.steps_before, columns.start)
