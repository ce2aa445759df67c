"""Runs many jobs, with one process per core. Each result equals that of the job run alone."""

import signal
from collections import deque
from collections.abc import Sequence
from dataclasses import replace
from itertools import compress
from multiprocessing.connection import Connection, wait
from typing import Any

from steadyrl.algorithms import ALGORITHM_CLASSES, register
from steadyrl.console import print_status
from steadyrl.envs.instance_pool import InstanceLimitError
from steadyrl.errors import DivergedError, Interrupted, SteadyError
from steadyrl.runtime.cpu_client import THREADS_VARIABLE
from steadyrl.runtime.processes import ChildProcess, RemoteException, find_pickling_error
from steadyrl.runtime.resources import count_cores
from steadyrl.runtime.signals import handle_signals
from steadyrl.training.events import Listener, Progress, Reporter
from steadyrl.training.launch import run_job
from steadyrl.training.plan import Job, describe_modified_globals
from steadyrl.training.vmapped_jobs import JobResult, can_vmap, run_vmapped

CLOSE_TIMEOUT_SECONDS = 60  # for a child process to save its checkpoint and exit


def count_processes(jobs: Sequence[Job]) -> int:
    """Return how many of `jobs` run concurrently."""
    return 1 if _find_subprocess_blocker(jobs[0]) else _get_max_concurrency(jobs)


def _find_subprocess_blocker(job: Job) -> str:
    """Return why `job` cannot run in a child process, or an empty string if it can."""
    if reason := find_pickling_error(job):
        return f"the env cannot be sent to another process ({reason})"
    return describe_modified_globals(job.modified_globals) if job.modified_globals else ""


def _get_max_concurrency(jobs: Sequence[Job]) -> int:
    if any(job.config.run.device != "cpu" or job.uses_user_instance for job in jobs):
        return 1
    cores_per_job = max(job.config.run.devices for job in jobs)
    return max(min(count_cores() // cores_per_job, len(jobs)), 1)


def run_jobs(
    jobs: Sequence[Job], listener: Listener, needs_every_row: bool = False
) -> list[JobResult]:
    """Return the result of each job, in order. A job that diverges does not stop the others."""
    is_vmapped = [can_vmap(job) for job in jobs]
    if sum(is_vmapped) > 1:
        vmapped_results = run_vmapped([*compress(jobs, is_vmapped)], listener, needs_every_row)
        other_results = run_jobs([x for x in jobs if not can_vmap(x)], listener, needs_every_row)
        return [(vmapped_results if flag else other_results).pop(0) for flag in is_vmapped]
    if not jobs or (process_count := count_processes(jobs)) == 1:
        if jobs and _get_max_concurrency(jobs) > 1:
            reason = _find_subprocess_blocker(jobs[0])
            print_status(f"The runs train sequentially, because {reason}.")
        return [_try_job(job, listener, needs_every_row) for job in jobs]
    threads_per_process = str(count_cores() // process_count)
    variables = dict.fromkeys((THREADS_VARIABLE, "OPENBLAS_NUM_THREADS"), threads_per_process)
    variables["JAX_PLATFORMS"] = "cpu"
    algorithms = [*ALGORITHM_CLASSES.values()]
    children = [
        ChildProcess(_serve_jobs, needs_every_row, algorithms, variables=variables)
        for _ in range(process_count)
    ]
    try:
        return _Supervisor(children, jobs, listener, needs_every_row).run()
    except BaseException:
        _terminate_children(children)
        raise
    finally:
        for child in children:
            child.connection.close()
        for child in children:
            child.close(CLOSE_TIMEOUT_SECONDS)


def _try_job(job: Job, listener: Listener, needs_every_row: bool) -> JobResult:
    """Return the job's summary, or its `DivergedError`."""
    try:
        return run_job(job, Reporter(listener, needs_every_row))
    except DivergedError as error:
        return error


def _serve_jobs(connection: Connection, needs_every_row: bool, algorithms: list[Any]) -> None:
    """Run each job that arrives on `connection`. This is the main function of a child process."""
    register(*algorithms)

    def send_progress(progress: Progress) -> bool:
        connection.send(progress)
        return connection.recv() if needs_every_row else False

    while True:
        job = replace(connection.recv(), can_start_workers=False)
        try:
            result: JobResult | RemoteException = _try_job(job, send_progress, needs_every_row)
        except (Exception, KeyboardInterrupt) as error:
            result = RemoteException.from_error(error)
        connection.send(result)


def _terminate_children(children: list[ChildProcess]) -> None:
    for child in children:
        child.process.terminate()


class _Supervisor:
    """Assigns jobs to idle child processes, and forwards their progress events to `listener`."""

    def __init__(
        self,
        children: list[ChildProcess],
        jobs: Sequence[Job],
        listener: Listener,
        needs_every_row: bool,
    ) -> None:
        self.children, self.jobs = children, jobs
        self.listener, self.needs_every_row = listener, needs_every_row
        self.pending_indices, self.idle = deque(range(len(jobs))), list(children)
        self.busy: dict[Any, tuple[ChildProcess, int]] = {}  # connection -> (child, job index)
        self.results: dict[int, JobResult] = {}
        self.signal = 0

    def run(self) -> list[JobResult]:
        with handle_signals(self._forward_signal):
            while True:
                while self.pending_indices and self.idle and not self.signal:
                    child, index = self.idle.pop(), self.pending_indices.popleft()
                    child.send(self.jobs[index])
                    self.busy[child.connection] = (child, index)
                if not self.busy:
                    break
                for connection in wait(list(self.busy)):
                    self._receive_message(*self.busy[connection])
        if self.signal:
            raise Interrupted("Stopped and saved checkpoints.", self.signal)
        return [self.results[index] for index in range(len(self.jobs))]

    def _forward_signal(self, signal_number: int) -> None:
        if not self.signal:
            self.signal = signal_number
            _terminate_children(self.children)
        elif signal_number != signal.SIGHUP:
            raise KeyboardInterrupt

    def _receive_message(self, child: ChildProcess, job_index: int) -> None:
        try:
            message = child.connection.recv()
        except EOFError, ConnectionError:
            cause = f"The process training {self.jobs[job_index].path} {child.describe_exit()}."
            message = RemoteException(SteadyError(f"{cause} Resume the run to continue."), "")
        if isinstance(message, Progress):
            should_stop = self.listener(message)
            if self.needs_every_row:
                child.send(should_stop)
            return
        del self.busy[child.connection]
        if not isinstance(message, RemoteException):
            self.results[job_index] = message
            self.idle.append(child)
        elif isinstance(message.error, InstanceLimitError) and (self.busy or self.idle):
            # The other processes hold every allowed env instance. Requeue the job, and assign no
            # more jobs to this child.
            self.pending_indices.appendleft(job_index)
        elif not self.signal:
            message.raise_error()
