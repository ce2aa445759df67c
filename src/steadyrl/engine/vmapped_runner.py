"""Batches several runs of one jitted program with `vmap`, to saturate an accelerator."""

import time
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from steadyrl.engine.jax_runner import EnvCarry, JaxRunner
from steadyrl.engine.runner import EpisodeInfos, Runner
from steadyrl.engine.state import LearnerState, ReplicatedState, UpdateMetrics
from steadyrl.runtime.compiler import jit


class VmappedRuns:
    """A batch of `size` runs that differ only in seeds, total steps and traced settings."""

    def __init__(self, single_runner: JaxRunner, size: int) -> None:
        self.single_runner, self.size = single_runner, size
        self._loop = jit(self._run_vmapped_updates)
        self._runners: list[VmappedRunner] = []
        # The scheduled runners' state after the last `_run`.
        self._stacked: tuple[LearnerState, EnvCarry] | None = None
        self._cached_result: tuple[Any, ...] | None = None

    def schedule(self, runners: Sequence[VmappedRunner]) -> None:
        """Set the runners that advance next, each by the same number of updates.

        The first one to call `get_result` runs the updates for all of them.
        """
        if self._runners != [*runners]:
            self._runners, self._stacked = [*runners], None
        self._cached_result = None

    def get_result(self, runner: VmappedRunner, update_count: int) -> tuple[Any, ...]:
        """Return the runner's row, the stacked state and envs, the metrics, and a duration.

        The duration is the seconds that another runner's call spent on these updates, or 0.
        """
        if self._cached_result is not None:
            return self._runners.index(runner), *self._cached_result
        start_time = time.perf_counter()
        state, envs, *results = self._run(update_count)
        self._stacked, results = (state, envs), jax.device_get(results)
        self._cached_result = self._stacked, results, time.perf_counter() - start_time
        return self._runners.index(runner), self._stacked, results, 0.0

    def compile(self) -> None:
        jax.block_until_ready(self._run(0))

    def _run(self, update_count: int) -> Any:
        # Duplicates of the first row pad the rows of finished or unscheduled runs.
        if self._stacked is None:
            rows = [runner.get_snapshot() for runner in self._runners]
            rows += rows[:1] * (self.size - len(rows))
            stacked = jax.tree.map(lambda *leaves: np.stack(leaves), *rows)
            self._stacked = jax.device_put(stacked, self.single_runner.learner.mesh.local_device)
        state, envs = self._stacked
        return self._loop(state, envs, _find_shared_counters(state.replicated), update_count)

    def _run_vmapped_updates(
        self,
        state: LearnerState,
        envs: EnvCarry,
        shared_counters: dict[int, Any],
        update_count: Any,
    ) -> Any:
        def run_single(state: LearnerState, envs: EnvCarry) -> Any:
            leaves, treedef = jax.tree.flatten(state.replicated)
            replicated = jax.tree.unflatten(
                treedef, [shared_counters.get(*x) for x in enumerate(leaves)]
            )
            return self.single_runner.run_updates(
                state._replace(replicated=replicated), envs, update_count
            )

        return jax.vmap(run_single)(state, envs)


def _find_shared_counters(replicated: ReplicatedState) -> dict[int, Any]:
    """Return the integer counters that are equal in all runs, by leaf index.

    They stay unbatched, because under `vmap` a `lax.cond` on a batched predicate runs both
    branches.
    """
    leaves = enumerate(jax.tree.leaves(replicated))
    counters = jax.device_get({i: x for i, x in leaves if x.ndim == 1 and x.dtype.kind == "i"})
    return {index: x[0] for index, x in counters.items() if (x == x[0]).all()}


class VmappedRunner(Runner):
    """The runner of one run in a `VmappedRuns`. Its state is one row of the stacked arrays."""

    def __init__(self, runs: VmappedRuns) -> None:
        self.runs, self.single_runner = runs, runs.single_runner
        self.learner, self.max_updates = self.single_runner.learner, self.single_runner.max_updates
        self._pending_metrics: tuple[UpdateMetrics, EpisodeInfos] | None = None

    def start(self, state: LearnerState, envs: Any) -> None:
        envs = self.single_runner.reset_envs(state) if envs is None else envs
        self._row_index, self._stacked = (
            0,
            jax.tree.map(lambda x: np.asarray(x)[None], (state, envs)),
        )

    def advance(self, update_count: int) -> None:
        row, stacked, results, self.shared_seconds = self.runs.get_result(self, update_count)
        run_results = jax.tree.map(lambda x: x[row], results)
        self._pending_metrics = self.single_runner.validate_results(
            run_results, update_count, self.get_snapshot
        )
        self._row_index, self._stacked = row, stacked

    def pop_metrics(self) -> tuple[UpdateMetrics, EpisodeInfos] | None:
        pending_metrics, self._pending_metrics = self._pending_metrics, None
        return pending_metrics

    def get_replicated_state(self) -> ReplicatedState:
        replicated: ReplicatedState = self._get_row(self._stacked[0].replicated)
        return replicated

    def get_snapshot(self) -> tuple[LearnerState, Any]:
        state, envs = self._get_row(self._stacked)
        return state, envs

    def _get_row(self, stacked: Any) -> Any:
        """Return this run's row. JAX caches the host copy, so other runners need no transfer."""
        return jax.tree.map(lambda x: np.asarray(x)[self._row_index, ...], stacked)
