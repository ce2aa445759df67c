"""Trains all seeds of a run, with a progress display and callbacks, and aggregates the results."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from steadyrl.console import format_command
from steadyrl.envs.manager import EnvManager
from steadyrl.errors import DivergedError, Interrupted
from steadyrl.runs import aggregate, directory
from steadyrl.storage import write_atomically
from steadyrl.training.events import Callback, Reporter, attach_callbacks
from steadyrl.training.launch import run_job
from steadyrl.training.plan import Job
from steadyrl.training.process_pool import count_processes, run_jobs
from steadyrl.training.progress import ProgressDisplay
from steadyrl.training.run_writer import ResumeState
from steadyrl.training.runner_builder import RunnerBuilder
from steadyrl.training.vmapped_jobs import can_vmap


def run_seeds(
    job: Job, envs: EnvManager, callbacks: list[Callback], progress: bool, is_new_run: bool
) -> None:
    """Train every seed of `job`. If `is_new_run`, the run directory must be empty."""
    job = replace(job, runs_user_code=bool(callbacks))
    path, run = job.path, job.config.run
    assert path
    with ProgressDisplay.from_job(job, envs, progress) as display:
        listener = attach_callbacks(display, callbacks, progress)
        if run.seeds == 1:
            run_job(job, Reporter(listener, bool(callbacks)), envs, is_new_run)
            return
        seeds = range(run.seed, run.seed + run.seeds)
        seed_jobs = [job.derive_seed_job(seed, path) for seed in seeds]
        with directory.lock_directory(path):
            if is_new_run:
                directory.check_unused(path)
            else:
                for seed_job in seed_jobs:  # validate every seed before modifying any
                    ResumeState.from_directory(
                        directory.get_seed_directory(path, seed_job.config.run.seed),
                        RunnerBuilder(seed_job, envs.properties),
                    )
            envs.close()  # each seed opens its own envs, and may need the full instance limit
            write_atomically(path / directory.CONFIG, job.config.as_toml().encode())
            (path / directory.SUMMARY).unlink(missing_ok=True)
            try:
                results = run_jobs(seed_jobs, listener, bool(callbacks))
            except Interrupted as error:
                command = format_command("resume", path)
                message = f"Stopped and saved checkpoints. Continue with: {command}"
                raise Interrupted(message, error.signal_number) from None
            process_count = 1 if can_vmap(job) else count_processes(seed_jobs)
            summary = _combine_summaries(path, results, process_count)
            directory.write_json(path / directory.SUMMARY, summary)


def _combine_summaries(path: Path, results: list[Any], process_count: int) -> dict[str, Any]:
    # Estimate the wall-clock time by assigning each seed to the process that is idle first.
    busy_seconds = [0.0] * process_count
    for result in results:
        if isinstance(result, DivergedError):
            raise result
        seconds = result["train_seconds"] / result.pop("runs_at_once", 1)
        busy_seconds[busy_seconds.index(min(busy_seconds))] += seconds
    total_steps = sum(result["steps"] for result in results)
    return {
        "path": str(path),
        **{key: results[0][key] for key in ("env", "env_name", "algo", "backend")},
        "steps": max(result["steps"] for result in results),
        "steps_per_second": total_steps / max(busy_seconds) if total_steps else 0.0,
        "train_seconds": max(busy_seconds),
        "compile_seconds": max(result["compile_seconds"] for result in results),
        "eval_seconds": max(result["eval_seconds"] for result in results),
        **aggregate.aggregate_seeds(results),
    }
