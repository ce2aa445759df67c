"""Base class of the managers, which own every instance of a user's env."""

import contextlib
import inspect
from abc import ABC, abstractmethod
from dataclasses import replace
from functools import cache, partial
from typing import Any, ClassVar, Self

from steadyrl.console import print_status
from steadyrl.envs.batch import EnvBatch, EnvChange, allocate_rollout, record_change
from steadyrl.envs.factory import EnvFactory
from steadyrl.envs.goal_probe import has_goal_keys, probe_goal_functions
from steadyrl.envs.goals import CallingConvention
from steadyrl.envs.host.modified_globals import find_modified_globals
from steadyrl.envs.host.subprocess_batch import WorkerStartError
from steadyrl.envs.host.sync_batch import RestartCounter, SyncEnvBatch
from steadyrl.envs.instance_pool import InstanceLimitError, InstancePool
from steadyrl.envs.manager.properties import EnvProperties
from steadyrl.envs.tap import EnvTap
from steadyrl.envs.watchdog import Watchdog
from steadyrl.envs.wrapper_chain import find_score_distortion
from steadyrl.errors import EnvError
from steadyrl.rollout import Rollout
from steadyrl.spaces import Spaces, check_spaces


class EnvManager(ABC):
    """Opens an env's instances, groups them into batches, and closes each exactly once.

    Instances stay open until `close`. Evaluation gets separate instances if the env allows more,
    and otherwise reuses the training batch. `call`, `get` and `set` apply to every training env.
    Create a manager with `open_envs`.
    """

    properties: EnvProperties
    exit_stack: contextlib.ExitStack
    goal_conventions: ClassVar = [CallingConvention.BATCH, CallingConvention.PAIR]
    supports_sequences: ClassVar = False

    def __init__(self, factory: EnvFactory, pool: InstancePool, watchdog: Watchdog) -> None:
        self.factory, self.pool, self.watchdog = factory, pool, watchdog
        self.first_env, self.restarts = pool.idle[0], RestartCounter(0)
        self.train_batch: EnvBatch | None = None
        self.eval_batch: EnvBatch | None = None
        self.changes: list[EnvChange] = []
        self.change_count = 0  # including assignments that a later one made redundant
        if distortion := find_score_distortion(self.first_env):
            self._reject_env(distortion)

    def _reject_env(self, problem: str) -> None:
        """Raise, or only warn for a run that predates the check and must still open."""
        if self.factory.strict:
            raise EnvError(problem)
        print_status(f"Warning: {problem}")

    def _create_properties(self, spaces: Spaces, **properties: Any) -> EnvProperties:
        if spaces.observations.sequence_paths and not self.supports_sequences:
            raise EnvError(
                "A vector env or a JAX env cannot have a Sequence observation. Pass a factory of "
                "single envs, or pad it to a Box and name that key in entities."
            )
        probe_goals = partial(
            probe_goal_functions,
            self.first_env,
            self._get_local_env,
            spaces,
            self._create_probe_batch,
            self.goal_conventions,
            store_info=self.factory.strict,
        )
        return EnvProperties(
            spaces,
            probe_goals=cache(probe_goals) if has_goal_keys(self.first_env) else None,
            modified_globals=find_modified_globals(self.first_env, self.factory.get_constructor()),
            **properties,
        )

    def _get_local_env(self) -> Any:
        """Return an instance in this process, preferring one that `call` and `set` apply to."""
        return self.first_env

    @abstractmethod
    def _create_probe_batch(self, spaces: Spaces, steps: int) -> EnvBatch:
        """Create a batch over `first_env`, which stays available for training."""

    @property
    def name(self) -> str:
        """The display name. For a factory function such as `make`, that of the env it returns."""
        if not inspect.isfunction(self.factory.get_constructor()) or self.factory.spec:
            return self.factory.label
        unwrapped = getattr(self.first_env, "unwrapped", self.first_env)
        return str(getattr(getattr(unwrapped, "spec", None), "id", type(unwrapped).__name__))

    @abstractmethod
    def _open_batch(self, steps: int, num_envs: int, workers: int) -> EnvBatch:
        """Open a batch. Raise `InstanceLimitError` if the env cannot open enough instances."""

    def bind_spaces(self, trained_spaces: Spaces) -> None:
        """Pack observations for a network trained with `trained_spaces`. Call before any batch."""
        check_spaces(trained_spaces, self.properties.spaces)
        spaces = self.properties.spaces.replace(
            origin=trained_spaces.origin,
            info_layout=trained_spaces.info_layout,
            sinh_actions=trained_spaces.sinh_actions,
            entities=trained_spaces.entities,
        )
        self.properties = replace(self.properties, spaces=spaces)

    def allocate_template(self, steps: int, num_envs: int) -> Rollout:
        """Allocate arrays with the shapes of a batch's rollout, without opening a batch."""
        return allocate_rollout(
            self.properties.spaces, steps, num_envs, self.restarts.max_restarts > 0
        )

    def open_train_batch(self, steps: int, num_envs: int, workers: int = 1) -> EnvBatch:
        self.train_batch = self._open_batch(steps, num_envs, workers)
        return self.train_batch

    def open_eval_batch(self, num_envs: int, workers: int = 1) -> EnvBatch:
        """Return the cached evaluation batch, or `train_batch`, whose episodes are then lost."""
        # With num_envs=1, the simulator may not support a second instance.
        if self.train_batch and (self.factory.is_user_owned or self.train_batch.size == 1):
            return self.train_batch
        if self.eval_batch is None and min(workers, num_envs) > 1:
            with contextlib.suppress(InstanceLimitError, WorkerStartError):
                self.eval_batch = self._open_batch(1, num_envs, min(workers, num_envs))
        while self.eval_batch is None:
            try:
                self.eval_batch = self._open_batch(1, num_envs, 1)
            except InstanceLimitError:
                if num_envs == 1 and self.train_batch is None:
                    raise
                self.eval_batch = self.train_batch if num_envs == 1 else None
                num_envs = min(max(len(self.pool.idle), 1), num_envs - 1)
        return self.eval_batch

    def open_tapped_batch(self, eval_batch: EnvBatch) -> tuple[EnvBatch, EnvTap]:
        """Return a batch for a controller, which reuses an instance of `eval_batch`.

        It has one env, since a controller may keep state that cannot be copied.
        """
        local_envs = getattr(getattr(eval_batch, "local_batch", eval_batch), "envs", ())
        tap, spaces = EnvTap(next(iter(local_envs), self.first_env)), self.properties.spaces
        pool, arrays = InstancePool(lambda: tap), allocate_rollout(spaces, 1, 1)
        return SyncEnvBatch(pool, spaces, arrays, self.watchdog, RestartCounter(0), range(1)), tap

    def call(self, name: str, *args: Any, **kwargs: Any) -> list[Any]:
        """Call method `name` on each training env, and return the results."""
        return self.apply_change(EnvChange(name, args, kwargs))

    def get(self, name: str) -> list[Any]:
        """Return attribute `name` of each training env."""
        return self._require_train_batch().get(name)

    def set(self, name: str, value: Any) -> None:
        """Set attribute `name` of each training env, on the env or wrapper that has it."""
        self.apply_change(EnvChange(name, (value,), None))

    def apply_change(self, change: EnvChange) -> list[Any]:
        results = self._require_train_batch().apply_change(change)
        record_change(self.changes, change)
        self.change_count += 1
        return results

    def _require_train_batch(self) -> EnvBatch:
        if self.train_batch is None:
            raise EnvError(
                "This run uses a JAX env, which Python calls cannot read or modify. For a built-in "
                'Gymnasium task, set backend="gymnasium".'
            )
        return self.train_batch

    def close(self) -> None:
        with self.exit_stack:
            for batch in filter(None, (self.train_batch, self.eval_batch)):
                self.exit_stack.callback(batch.close)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
