"""Runs groups of jobs on an accelerator as one vmapped program. Each job has its own loop."""

import itertools
import time
from collections import defaultdict
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

from steadyrl.engine.vmapped_runner import VmappedRunner, VmappedRuns
from steadyrl.envs.manager import EnvManager, open_envs
from steadyrl.errors import DivergedError
from steadyrl.runtime.signals import handle_signals
from steadyrl.training.events import Listener, Reporter
from steadyrl.training.launch import create_loop
from steadyrl.training.loop import Loop
from steadyrl.training.plan import Job, estimate_memory
from steadyrl.training.runner_builder import RunnerBuilder

type JobResult = dict[str, Any] | DivergedError

VMAPPED_PLATFORMS = ("gpu", "tpu")  # on a CPU, one core per job is twice as fast
# Each run keeps files open, and is evaluated and saved on the host.
MAX_VMAPPED_RUNS = 64
# The fraction of device memory for run state. A call holds its inputs, outputs and temporaries.
MEMORY_FRACTION = 0.25


def can_vmap(job: Job) -> bool:
    run = job.config.run
    return (
        run.backend == "compiled"
        and run.devices == 1
        and not job.config.has_auto_steps  # each run would end at its own step
        and not (run.demonstrations or run.baseline)  # these run on the host
        and job.factory.eval_factory is None  # each run would keep its own evaluation envs open
        and not job.config.algorithm.stored_frame_count  # a frame buffer can grow in one run
        and run.device in VMAPPED_PLATFORMS
    )


def run_vmapped(jobs: Sequence[Job], listener: Listener, needs_every_row: bool) -> list[JobResult]:
    """Return the result of each job, in order. Jobs with the same program run as one group."""
    indices_by_program: dict[Any, list[int]] = defaultdict(list)
    for index, job in enumerate(jobs):
        static_settings = job.config.algorithm.remove_hyperparams()
        program_key = id(job.factory), job.architecture, static_settings, job.torso
        indices_by_program[program_key].append(index)
    results: dict[int, JobResult] = {}
    for indices in indices_by_program.values():
        with handle_signals(), open_envs(jobs[indices[0]].factory, again=True) as envs:
            builder = RunnerBuilder(jobs[indices[0]], envs.properties)
            for group in itertools.batched(indices, _get_max_group_size(builder), strict=False):
                reporter = Reporter(listener, needs_every_row)
                group_results = _run_group([jobs[i] for i in group], builder, envs, reporter)
                results |= zip(group, group_results, strict=True)
    return [results[index] for index in range(len(jobs))]


def _get_max_group_size(builder: RunnerBuilder) -> int:
    device_bytes = (builder.mesh.local_device.memory_stats() or {}).get("bytes_limit")
    run_bytes = estimate_memory(builder.job.config, builder.learner.network).total()
    if device_bytes is None:
        return MAX_VMAPPED_RUNS
    return max(min(int(MEMORY_FRACTION * device_bytes / run_bytes), MAX_VMAPPED_RUNS), 1)


def _run_group(
    jobs: list[Job], builder: RunnerBuilder, envs: EnvManager, reporter: Reporter
) -> list[JobResult]:
    runs = VmappedRuns(builder.programs, len(jobs))
    with ExitStack() as stack:
        runners: dict[Loop, VmappedRunner] = {}
        for job in jobs:
            runner = VmappedRunner(runs)
            loop = stack.enter_context(create_loop(builder.bind_job(job, runner), envs, reporter))
            runners[loop] = runner
        failures: dict[Loop, JobResult] = {}

        def schedule_loops() -> tuple[list[Loop], list[int]]:
            """Schedule the active loops with the lowest update count, which differs on resume.

            Returns those loops, and the number of updates by which each other loop is ahead.
            """
            active = [loop for loop in runners if not (loop.is_finished or loop in failures)]
            min_count = min((loop.logger.update_count for loop in active), default=0)
            offsets = {loop: loop.logger.update_count - min_count for loop in active}
            scheduled = [loop for loop, offset in offsets.items() if not offset]
            if scheduled:
                runs.schedule([runners[loop] for loop in scheduled])
            return scheduled, [offset for offset in offsets.values() if offset]

        scheduled, offsets = schedule_loops()
        start_time = time.perf_counter()
        with scheduled[0].use_device():
            runs.compile()
        for loop in runners:
            loop.compile_seconds += time.perf_counter() - start_time
        while scheduled:
            chunk_sizes = [loop.get_chunk_size(loop.config.total_updates) for loop in scheduled]
            update_count = min([size for size in chunk_sizes if size > 0] + offsets, default=1)
            for loop in scheduled:
                try:
                    loop.advance(update_count * loop.config.algorithm.batch_size)
                except DivergedError as error:
                    failures[loop] = error
            scheduled, offsets = schedule_loops()
        group_size = {"runs_at_once": len(jobs)}
        return [failures.get(loop) or loop.summary | group_size for loop in runners]
