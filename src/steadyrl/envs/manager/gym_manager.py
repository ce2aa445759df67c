"""The manager of a Gymnasium env, which assigns its instances to processes."""

import contextlib
import itertools
from functools import cached_property, partial
from typing import Any, ClassVar

import numpy as np

from steadyrl.envs import probe
from steadyrl.envs.batch import EnvBatch, allocate_rollout
from steadyrl.envs.factory import EnvFactory
from steadyrl.envs.host.subprocess_batch import SubprocessEnvBatch
from steadyrl.envs.host.sync_batch import RestartCounter, SyncEnvBatch
from steadyrl.envs.instance_pool import InstanceLimitError, InstancePool
from steadyrl.envs.manager.base import EnvManager
from steadyrl.envs.manager.properties import get_stack_size
from steadyrl.envs.watchdog import Watchdog
from steadyrl.errors import EnvError
from steadyrl.runtime.processes import find_pickling_error
from steadyrl.spaces import Spaces

MAX_ISOLATED_ENVS = 64  # each needs its own process


class GymEnvManager(EnvManager):
    """Manages instances of a Gymnasium env, in this process and in workers."""

    supports_sequences: ClassVar = True

    def __init__(self, factory: EnvFactory, pool: InstancePool, watchdog: Watchdog) -> None:
        super().__init__(factory, pool, watchdog)
        self.probe_result = probe.probe_env(self.first_env, watchdog, factory)
        spec, jax_env = getattr(self.first_env, "spec", None), None
        if factory.spec is not None and not factory.wrappers:
            # Imported lazily, because it loads JAX, which workers never need.
            from steadyrl.envs.jax.classic_control import find_jax_implementation

            jax_env = find_jax_implementation(factory.spec, self.first_env)
        self._second_env: Any = None  # the second instance that `has_shared_state` probed
        self.properties = self._create_properties(
            self.probe_result.spaces,
            num_envs=1 if factory.is_user_owned else None,
            jax_env=jax_env,
            time_limit=spec.max_episode_steps if spec else None,
            reward_threshold=spec.reward_threshold if spec else None,
            step_seconds=self.probe_result.step_seconds,
            stack_size=get_stack_size(self.first_env),
        )

    def _get_local_env(self) -> Any:
        batch = getattr(self.train_batch, "local_batch", self.train_batch)
        return next(iter(getattr(batch, "envs", ())), self.first_env)

    def _create_probe_batch(self, spaces: Spaces, steps: int) -> EnvBatch:
        arrays, pool = allocate_rollout(spaces, steps, 1), InstancePool(lambda: self.first_env)
        return SyncEnvBatch(pool, spaces, arrays, self.watchdog, RestartCounter(0), range(1))

    @cached_property
    def has_shared_state(self) -> bool:
        """Whether instances in one process share global state. Read before opening any batch."""
        if self.factory.is_user_owned:
            return False
        first_env, self._second_env = self.pool.acquire_many(2)
        self.pool.idle[:0] = first_env, self._second_env
        return probe.has_shared_state(self.probe_result, first_env, self._second_env, self.watchdog)

    def open_eval_batch(self, num_envs: int, workers: int = 1) -> EnvBatch:
        # Instances with shared state need a process each, so evaluate on just one.
        if num_envs > 1 and not (self.train_batch and self.train_batch.size == 1):
            with contextlib.suppress(InstanceLimitError):
                num_envs = 1 if self.has_shared_state else num_envs
        return super().open_eval_batch(num_envs, workers)

    def _open_batch(self, steps: int, num_envs: int, workers: int) -> EnvBatch:
        if self.factory.is_user_owned:
            num_envs = 1
        if (num_envs > 1 or self.train_batch) and self.has_shared_state:
            return self._open_isolated_batch(steps, num_envs)
        bounds = np.linspace(0, num_envs, workers + 1).astype(int).tolist()
        if workers > 1 and bounds[1] == 1 and self.pool.idle[1:2] == [self._second_env]:
            return self._open_batch_with_repeated_probe(steps, bounds)
        return self._open_batch_within_limit(steps, bounds)

    def _open_batch_with_repeated_probe(self, steps: int, bounds: list[int]) -> EnvBatch:
        """Open a batch in which env 1, which was probed in this process, runs in a worker.

        An env may count its episodes, so the worker repeats the probe on its own instance, and
        the local instance is used last. Results are then independent of the number of workers.
        """
        batch = self._open_batch_within_limit(steps, bounds)
        assert isinstance(batch, SubprocessEnvBatch)
        self.pool.reserve, self.pool.idle = self.pool.idle, []
        batch.apply_to_env(1, partial(probe.repeat_second_probe, self.probe_result.spaces))
        return batch

    def _open_batch_within_limit(self, steps: int, bounds: list[int]) -> EnvBatch:
        try:
            return self._open_sharded_batch(steps, bounds)
        except InstanceLimitError as error:
            has_surplus = len(bounds) > 2 and len(self.pool.idle) > bounds[1]
            if not has_surplus or error.open_count < bounds[-1]:
                raise
        # Unused instances in this process count toward the env's limit. Close them and retry.
        for env in self.pool.idle[bounds[1] :]:
            self.pool.discard(env)
        return self._open_sharded_batch(steps, bounds)

    def _open_isolated_batch(self, steps: int, num_envs: int) -> EnvBatch:
        """Open one env per worker. The local instances have corrupted each other's state."""
        pickling_error = find_pickling_error(self.factory.open)
        if pickling_error or num_envs > MAX_ISOLATED_ENVS:
            if pickling_error:
                reason = f"its factory cannot be pickled ({pickling_error})"
            else:
                reason = f"num_envs={num_envs} exceeds the limit of {MAX_ISOLATED_ENVS}"
            raise EnvError(
                "Instances of this env share global state, so each needs its own process, but "
                f"{reason}. Give each instance its own simulation, or lower num_envs; num_envs=1 "
                "always works."
            )
        return self._open_sharded_batch(steps, [0, *range(num_envs + 1)])

    def _open_sharded_batch(self, steps: int, bounds: list[int]) -> EnvBatch:
        """Give process i the envs from `bounds[i]` to `bounds[i + 1]`. Process 0 is this one."""
        spaces = self.properties.spaces
        slices = [range(start, stop) for start, stop in itertools.pairwise(bounds)]
        if len(slices) > 1:
            return SubprocessEnvBatch(
                self.pool, spaces, steps, self.watchdog, self.restarts, slices
            )
        arrays = self.allocate_template(steps, bounds[1])
        return SyncEnvBatch(self.pool, spaces, arrays, self.watchdog, self.restarts, slices[0])
