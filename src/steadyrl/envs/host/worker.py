"""A worker process that steps a slice of the envs: its command loop, and the parent's handle."""

import contextlib
import faulthandler
import math
import os
import select
import signal
import time
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

import numpy as np

from steadyrl.envs.batch import allocate_rollout
from steadyrl.envs.host.sync_batch import RestartCounter, SyncEnvBatch
from steadyrl.envs.instance_pool import InstancePool
from steadyrl.envs.watchdog import Watchdog
from steadyrl.rollout import AnyArray
from steadyrl.runtime.numpy_program import NumpyProgram
from steadyrl.runtime.processes import ChildProcess, RemoteException, serialize
from steadyrl.runtime.shared_memory import Allocator, create_shared_allocator
from steadyrl.spaces import Spaces

# Waking a sleeping process takes as long as a physics step, so a reader first spins this long.
SPIN_SECONDS = 0.003
CLOSE_SECONDS = 30  # per env
HUNG_CLOSE_SECONDS = 10  # for a whole worker that had to be interrupted
HEARTBEAT_SECONDS = 0.1
# A command is a step index t >= 0, or one of these. All of these but COLLECT carry a message.
# Every command but DEACTIVATE gets a reply.
COLLECT, RESET, DEACTIVATE, APPLY, LOAD_PROGRAM = range(-1, -6, -1)
# Replies. All but DONE and HEARTBEAT carry a message. HEARTBEAT reports a rollout in progress.
DONE, HEARTBEAT, RESULT, CRASHED, FAILED = b".", b",", b"=", b"?", b"!"


def _create_reader(connection: Connection, spin_seconds: float) -> Callable[[int], bytes]:
    """Create `read(size)`, which polls for `spin_seconds` before it blocks."""
    descriptor, poller = connection.fileno(), select.poll()
    poller.register(descriptor, select.POLLIN)

    def read(size: int) -> bytes:
        deadline = time.perf_counter() + spin_seconds
        while not poller.poll(0) and time.perf_counter() < deadline:
            os.sched_yield()
        return os.read(descriptor, size)

    return read


class WorkerConfig(NamedTuple):
    make: Callable[[], Any]
    spaces: Spaces
    shape: tuple[int, int, bool]  # (steps, num_envs, has_invalid_steps), for `allocate_rollout`
    memory_descriptor: int  # file descriptor of the shared memory
    spin_seconds: float


class SharedRolloutInputs(NamedTuple):
    """The inputs of `collect`, in shared memory."""

    params: list[AnyArray]
    noise: AnyArray
    hidden_state: AnyArray
    steps_before: AnyArray  # [1]

    @classmethod
    def allocate(
        cls, zeros: Allocator, program: NumpyProgram, noise: AnyArray, hidden_state: AnyArray
    ) -> SharedRolloutInputs:
        def allocate_like(array: AnyArray) -> AnyArray:
            return None if array is None else zeros(array.shape, array.dtype)

        return cls(
            [*map(allocate_like, program.params)],
            allocate_like(noise),
            allocate_like(hidden_state),
            zeros((1,), np.int64),
        )


class _Heartbeat(Watchdog):
    """Replaces the watchdog in a worker. It reports progress to the parent's watchdog."""

    def __init__(self, descriptor: int) -> None:
        self.descriptor, self.next_time, self.write_poller = descriptor, math.inf, select.poll()
        self.write_poller.register(descriptor, select.POLLOUT)

    def __enter__(self) -> None:
        if (now := time.monotonic()) > self.next_time:
            self.next_time = now + HEARTBEAT_SECONDS
            if self.write_poller.poll(0):  # unread heartbeats must not block the worker
                os.write(self.descriptor, HEARTBEAT)

    def __exit__(self, *_: object) -> None:
        pass


def _run_worker(
    connection: Connection, config: WorkerConfig, local_indices: range, stack_pipe: int
) -> None:
    read, descriptor = _create_reader(connection, config.spin_seconds), connection.fileno()
    faulthandler.register(signal.SIGUSR1, stack_pipe, all_threads=False)

    def send_reply(kind: bytes, message: Any) -> None:
        payload = serialize(message)  # before any write, since it may fail
        os.write(descriptor, kind)
        connection.send_bytes(payload)

    def on_crash(env_index: int, error: BaseException) -> None:
        send_reply(CRASHED, (env_index, RemoteException.from_error(error)))
        if not connection.recv():  # whether the parent allows a restart
            raise error

    with contextlib.closing(InstancePool(config.make)) as pool:
        try:
            zeros = create_shared_allocator(config.memory_descriptor)
            heartbeat = _Heartbeat(descriptor)
            arrays = allocate_rollout(config.spaces, *config.shape, zeros=zeros)
            batch = SyncEnvBatch(pool, config.spaces, arrays, heartbeat, on_crash, local_indices)
        except Exception as error:
            return send_reply(FAILED, RemoteException.from_error(error))
        os.write(descriptor, DONE)
        while command_bytes := read(4):
            try:
                if (command := int.from_bytes(command_bytes, signed=True)) == APPLY:
                    function, env_index = connection.recv()
                    if env_index is None:
                        send_reply(RESULT, batch.apply(function))
                    else:
                        send_reply(RESULT, function(batch.envs[env_index - local_indices.start]))
                    continue
                if command == DEACTIVATE:
                    batch.inactive.add(connection.recv())
                    continue
                if command == LOAD_PROGRAM:
                    graph, noise, hidden_state = connection.recv()
                    program = NumpyProgram(graph)
                    inputs = SharedRolloutInputs.allocate(zeros, program, noise, hidden_state)
                elif command == COLLECT:
                    program.load(inputs.params)
                    batch.steps_before = inputs.steps_before.item()
                    heartbeat.next_time = time.monotonic() + HEARTBEAT_SECONDS
                    batch.collect(program, inputs.noise, inputs.hidden_state)
                elif command == RESET:
                    batch._reset(*connection.recv())
                else:
                    batch._step(command)
                if batch.episode_infos:
                    send_reply(RESULT, batch.episode_infos)
                else:
                    os.write(descriptor, DONE)
                batch.episode_infos.clear()
            except Exception as error:
                batch.episode_infos.clear()
                send_reply(FAILED, RemoteException.from_error(error))


class Worker:
    """The parent's handle to one worker process."""

    def __init__(self, config: WorkerConfig, local_indices: range) -> None:
        self.local_indices, self.is_busy = local_indices, True
        self.stack_pipe, worker_stack_pipe = os.pipe()
        os.set_blocking(self.stack_pipe, False)
        self.child = ChildProcess(
            _run_worker,
            config,
            local_indices,
            worker_stack_pipe,
            files=(config.memory_descriptor, worker_stack_pipe),
        )
        os.close(worker_stack_pipe)
        self.read = _create_reader(self.child.connection, config.spin_seconds)

    def send(self, command: int, message: Any = None) -> None:
        assert not self.is_busy, "the pending reply would be mistaken for this command's reply"
        payload = serialize(message) if command < COLLECT else b""
        self.is_busy = command != DEACTIVATE
        try:
            os.write(self.child.connection.fileno(), command.to_bytes(4, signed=True))
            if payload:
                self.child.connection.send_bytes(payload)
        except ConnectionError:
            return  # `wait` reports the cause

    def wait(self, on_crash: RestartCounter) -> Any:
        """Wait for one reply and return its message. Raise ChildProcessError if the worker died."""
        while True:
            try:
                kind = self.read(1)
                message: Any = None if kind in (DONE, HEARTBEAT) else self.child.connection.recv()
            except ConnectionError, EOFError:
                raise ChildProcessError(self.child.describe_exit()) from None
            self.is_busy = kind in (CRASHED, HEARTBEAT)
            if kind == FAILED:
                message.raise_error()
            if kind != CRASHED:
                return message
            may_restart = False
            try:
                on_crash(message[0], message[1].to_exception())
                may_restart = True
            finally:
                self.child.send(may_restart)

    def read_stack(self) -> str:
        self.child.process.send_signal(signal.SIGUSR1)
        time.sleep(0.05)
        with contextlib.suppress(BlockingIOError):
            return os.read(self.stack_pipe, 2**16).decode(errors="replace")
        return ""

    def close(self, step_seconds: float = 0) -> None:
        """Stop the worker. If it is still in a step, it may be hung, so it is terminated."""
        if self.is_busy and not self.child.wait_for_exit(1 + step_seconds):
            self.child.process.terminate()
            self.child.close(HUNG_CLOSE_SECONDS)
        self.child.close(CLOSE_SECONDS * len(self.local_indices))
        os.close(self.stack_pipe)
