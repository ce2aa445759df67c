"""Combines the loop with the observers that write a run directory."""

from typing import Any

from steadyrl.envs.manager import EnvManager, open_envs
from steadyrl.runtime.signals import handle_signals
from steadyrl.training.events import Reporter
from steadyrl.training.loop import Loop, Observer
from steadyrl.training.plan import Job
from steadyrl.training.run_writer import RunWriter
from steadyrl.training.runner_builder import RunnerBuilder
from steadyrl.training.tensorboard import TensorBoard


def create_loop(
    builder: RunnerBuilder,
    envs: EnvManager,
    reporter: Reporter,
    *extra_observers: Observer,
    is_new_run: bool = False,
) -> Loop:
    """Create a loop that writes the job's directory, which must be empty if `is_new_run`."""
    job, observers = builder.job, [reporter, *extra_observers]
    if job.path is None:
        return Loop(builder, envs, observers)
    writer = RunWriter(job.path, builder, is_new_run, has_callback=reporter.needs_every_row)
    if job.config.run.tensorboard and writer.is_primary:
        observers.insert(0, TensorBoard(job.path))
    state = writer.resume_state
    try:
        with writer.allow_resume(job.config):
            return Loop(builder, envs, [writer, *observers], state.checkpoint, state.best_rank)
    except BaseException:
        writer.close()
        raise


def run_job(
    job: Job, reporter: Reporter, envs: EnvManager | None = None, is_new_run: bool = False
) -> dict[str, Any]:
    """Train `job` to completion and return its summary. Opens the envs if `envs` is None."""
    with handle_signals(), envs or open_envs(job.factory, again=True) as job_envs:
        builder = RunnerBuilder(job, job_envs.properties)
        with create_loop(builder, job_envs, reporter, is_new_run=is_new_run) as loop:
            loop.advance()
        return loop.summary
