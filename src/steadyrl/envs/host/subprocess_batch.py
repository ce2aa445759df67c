"""Envs sharded over worker processes, which write into one rollout in shared memory.

Gymnasium's AsyncVectorEnv needs one process per env and pickles every step's result;
`benchmarks/speed.py` measures the difference. Here the training process also steps a slice. If the
policy runs as a `NumpyProgram`, each process runs inference for its own envs, and the processes
synchronize once per rollout.
"""

from collections.abc import Callable, Sequence
from operator import itemgetter
from typing import Any

from steadyrl.envs.batch import Act, EnvBatch, allocate_rollout
from steadyrl.envs.host.sync_batch import (
    RestartCounter,
    SyncEnvBatch,
    derive_restart_seed,
    invalidate_step,
)
from steadyrl.envs.host.worker import (
    APPLY,
    COLLECT,
    DEACTIVATE,
    LOAD_PROGRAM,
    RESET,
    SPIN_SECONDS,
    SharedRolloutInputs,
    Worker,
    WorkerConfig,
)
from steadyrl.envs.instance_pool import InstanceLimitError, InstancePool
from steadyrl.envs.watchdog import Watchdog
from steadyrl.errors import EnvError
from steadyrl.rollout import AnyArray
from steadyrl.runtime.numpy_program import NumpyProgram
from steadyrl.runtime.resources import count_cores
from steadyrl.runtime.shared_memory import create_memory_file, create_shared_allocator
from steadyrl.spaces import Spaces


class WorkerStartError(EnvError):
    """A worker died before it opened its envs, for example because it cannot import the env."""


class SubprocessEnvBatch(EnvBatch):
    """`slices` holds each process's env indices. The first is this process's, and may be empty."""

    def __init__(
        self,
        pool: InstancePool,
        spaces: Spaces,
        steps: int,
        watchdog: Watchdog,
        on_crash: RestartCounter,
        slices: list[range],
    ) -> None:
        self.on_crash = on_crash
        if slices[0]:
            self.description = f", {len(slices)} workers"
        else:
            self.description = ", one process per env because instances share global state"
        self.workers: list[Worker] = []
        self.watchdog, self.memory_file = watchdog, create_memory_file()
        self._zeros = create_shared_allocator(self.memory_file.fileno())
        self._inputs: SharedRolloutInputs | None = None
        self._setup_commands: list[tuple[int, Any]] = []  # replayed on a restarted worker
        self._is_collecting = False
        shape = (steps, slices[-1].stop, on_crash.max_restarts > 0)
        spin_seconds = SPIN_SECONDS if len(slices) <= count_cores() else 0.0
        self.worker_config = WorkerConfig(
            pool.make, spaces, shape, self.memory_file.fileno(), spin_seconds
        )
        try:
            arrays = allocate_rollout(spaces, *shape, zeros=self._zeros)
            super().__init__(spaces, arrays, watchdog)
            self.workers.extend(
                Worker(self.worker_config, local_indices) for local_indices in slices[1:]
            )
            self._open_envs(pool, slices[0])
        except BaseException:
            self.close()
            raise

    def _open_envs(self, pool: InstancePool, local_indices: range) -> None:
        """Open all envs. Wait for every process, so that an error has the total open count."""
        limit_error, open_count, local_envs = None, 0, []
        for worker in [None, *self.workers]:
            try:
                if worker is None:
                    self.local_batch = SyncEnvBatch(
                        pool, self.spaces, self.arrays, self.watchdog, self.on_crash, local_indices
                    )
                    self.local_batch.episode_infos = self.episode_infos
                    local_envs = self.local_batch.envs
                else:
                    worker.wait(self.on_crash)
                    open_count += len(worker.local_indices)
            except InstanceLimitError as error:
                limit_error = error
                if worker is not None:  # this process's instances are counted below
                    open_count += error.open_count
            except ChildProcessError as error:
                pool.idle += local_envs
                raise WorkerStartError(*_create_exit_error(error).args) from None
        if limit_error:
            pool.idle += local_envs
            raise InstanceLimitError(
                open_count + len(pool.instances), limit_error.reason
            ) from limit_error.__cause__

    def collect(self, act: Act, noise: AnyArray, hidden_state: AnyArray) -> None:
        # Restarting a worker requires its current step, so such runs synchronize at every step.
        if not isinstance(act, NumpyProgram) or self.on_crash.max_restarts:
            return super().collect(act, noise, hidden_state)
        if self._inputs is None:
            self._inputs = self._send_program(act, noise, hidden_state)
        inputs = self._inputs
        for shared_param, param in zip(inputs.params, act.params, strict=True):
            shared_param[...] = param
        inputs.noise[...], inputs.steps_before[0] = noise, self.steps_before
        if hidden_state is not None:
            inputs.hidden_state[...] = hidden_state
        self._is_collecting = True
        for worker in self.workers:
            worker.send(COLLECT)
        if self.local_batch.local_indices:
            self.local_batch.steps_before = self.steps_before
            self.local_batch.collect(act, noise, inputs.hidden_state)
        while any(worker.is_busy for worker in self.workers):
            with self.watchdog:
                self._wait_for_replies(None)
        self._is_collecting = False
        self.episode_infos.sort(key=itemgetter(0, 1))
        if hidden_state is not None:
            hidden_state[...] = inputs.hidden_state

    def _send_program(
        self, program: NumpyProgram, noise: AnyArray, hidden_state: AnyArray
    ) -> SharedRolloutInputs:
        inputs = SharedRolloutInputs.allocate(self._zeros, program, noise, hidden_state)
        self._setup_commands = [(LOAD_PROGRAM, (program.graph, noise, hidden_state))]
        for worker in self.workers:
            worker.send(*self._setup_commands[0])
        self._wait_for_replies(None)
        return inputs

    def _discard_pending_replies(self) -> None:
        """Discard the replies to a command that an error or a signal interrupted."""
        for worker_index, worker in enumerate(self.workers):
            self.watchdog.read_worker_stack = worker.read_stack
            try:
                while worker.is_busy:
                    try:
                        worker.wait(RestartCounter(0))
                    except ChildProcessError:
                        self._restart_worker(worker_index, None)
                        break
                    except Exception:  # an env's error in the discarded steps
                        continue
            finally:
                self.watchdog.read_worker_stack = None

    def _reset(self, seeds: Sequence[int]) -> None:
        self._discard_pending_replies()
        self.seeds = list(seeds)
        for worker in self.workers:
            worker.send(RESET, (self.seeds, 0))
        self.local_batch._reset(seeds)
        self._wait_for_replies(None)

    def _step(self, t: int) -> None:
        for worker in self.workers:
            worker.send(t)
        if self.local_batch.local_indices:
            self.local_batch._step(t)
        self._wait_for_replies(t)

    def deactivate(self, env_index: int) -> None:
        # This updates the shared arrays, even if a worker owns the env.
        self.local_batch.deactivate(env_index)
        for worker in self.workers:
            if env_index in worker.local_indices:
                worker.send(DEACTIVATE, env_index)

    def apply(self, function: Callable[[Any], Any]) -> list[Any]:
        self._discard_pending_replies()
        results = self.local_batch.apply(function)
        for worker in self.workers:  # sequentially, so that an error leaves no reply unread
            worker.send(APPLY, (function, None))
            results += worker.wait(self.on_crash)
        return results

    def apply_to_env(self, env_index: int, function: Callable[[Any], Any]) -> None:
        """Call `function(env)` in the worker that owns env `env_index`."""
        worker = next(worker for worker in self.workers if env_index in worker.local_indices)
        worker.send(APPLY, (function, env_index))
        with self.watchdog:
            worker.wait(self.on_crash)

    def _wait_for_replies(self, t: int | None) -> None:
        """Wait for one reply from each busy worker. `t` is the step in progress, if any."""
        for worker_index, worker in enumerate(self.workers):
            if not worker.is_busy:
                continue
            self.watchdog.read_worker_stack = worker.read_stack
            try:
                self.episode_infos += worker.wait(self.on_crash) or ()
            except ChildProcessError as error:
                self._handle_worker_exit(worker_index, t, error)
            finally:
                self.watchdog.read_worker_stack = None

    def _handle_worker_exit(self, worker_index: int, t: int | None, error: Exception) -> None:
        self.on_crash(self.workers[worker_index].local_indices.start, _create_exit_error(error))
        self._restart_worker(worker_index, t)

    def _restart_worker(self, worker_index: int, t: int | None) -> None:
        """Replace a dead worker. Step `t` becomes invalid for all of its envs."""
        local_indices = self.workers[worker_index].local_indices
        self.workers[worker_index].close()
        self.workers[worker_index] = worker = Worker(self.worker_config, local_indices)
        columns = slice(local_indices.start, local_indices.stop)
        self.seeds[columns] = map(derive_restart_seed, self.seeds[columns])
        if t is not None:
            invalidate_step(self.arrays, t, columns)
        reset_command = (RESET, (self.seeds, 0 if t is None else t + 1))
        change_commands = [(APPLY, (change, None)) for change in self.local_batch.changes]
        commands = [
            *self._setup_commands,
            *([reset_command, *change_commands] if change_commands else []),
            reset_command,
        ]
        try:
            worker.wait(self.on_crash)
            for command in commands:
                worker.send(*command)
                worker.wait(self.on_crash)
        except ChildProcessError as error:
            self._handle_worker_exit(worker_index, t, error)

    def close(self) -> None:
        for worker in self.workers:
            worker.child.connection.close()
        while self.workers:
            step_seconds = self.watchdog.max_call_seconds if self._is_collecting else 0.0
            self.workers.pop().close(step_seconds)
        self.memory_file.close()


def _create_exit_error(cause: Exception) -> EnvError:
    return EnvError(
        f"An env worker {cause}. Use --workers 1 to run all envs in this process, where a "
        "debugger can find the cause, or --env-restarts N to restart crashed workers."
    )
