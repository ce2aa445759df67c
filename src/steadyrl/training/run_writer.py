"""The observer that writes a run directory: logs, checkpoints, policies and the summary."""

import contextlib
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from steadyrl import storage
from steadyrl.console import quote_argument
from steadyrl.engine.checkpoint import Checkpoint
from steadyrl.errors import StorageError
from steadyrl.policy.serialization import write_policy
from steadyrl.runs import directory
from steadyrl.runs.metrics import COLUMNS, Metrics
from steadyrl.runs.tables import EPISODE_COLUMNS, TableWriter
from steadyrl.settings import Config, RunSettings
from steadyrl.training.loop import Loop, Observer
from steadyrl.training.runner_builder import RunnerBuilder
from steadyrl.training.summary import NO_RANK, Rank

# The default checkpoint interval grows until saving takes at most this fraction of the run time.
MAX_CHECKPOINT_FRACTION = 0.02
# A host env can crash the process, so the interval shrinks until saving takes this fraction.
EAGER_CHECKPOINT_FRACTION = 0.01


class ResumeState(NamedTuple):
    """The existing contents of a run directory. Reading them validates what training will use."""

    checkpoint: Checkpoint | None
    best_rank: Rank
    metrics: TableWriter
    episodes: TableWriter

    @classmethod
    def from_directory(cls, path: Path, builder: RunnerBuilder) -> ResumeState:
        checkpoint, best_rank, steps, is_row_open = None, NO_RANK, 0, False
        if (path / directory.CHECKPOINT).exists():
            checkpoint = builder.read_checkpoint(path / directory.CHECKPOINT)
            update_count = int(checkpoint.state.replicated.update_count)
            steps = update_count * builder.job.config.algorithm.batch_size
            is_row_open = bool(checkpoint.header["log"]["sums"])
        last_row_step = steps - 1 if is_row_open else steps
        metrics = TableWriter(path / directory.METRICS, COLUMNS, last_row_step)
        result_files = (directory.POLICY, directory.BEST, directory.SUMMARY)
        if not checkpoint and (
            metrics.dropped_row_count or any((path / x).exists() for x in result_files)
        ):
            raise StorageError(
                f"{path} has no {directory.CHECKPOINT}, so resuming would restart training and "
                "overwrite its results. Restore that file, or start a new run from its policy "
                f"with --start-from {quote_argument(path)}."
            )
        if (path / directory.BEST).exists():  # it may be newer than the checkpoint
            header = storage.load_tensors(path / directory.BEST, "policy")[1]
            best_rank = Rank.from_header(header)
        episodes = TableWriter(path / directory.EPISODES, EPISODE_COLUMNS, steps)
        return cls(checkpoint, best_rank, metrics, episodes)


class RunWriter(Observer):
    """Writes the run directory. All processes take part in a checkpoint, but only rank 0 writes.

    Args:
        is_new_run: Whether `path` must be empty.
        has_callback: Whether to rewrite the policy file at every row, for a callback to read.
    """

    def __init__(
        self, path: Path, builder: RunnerBuilder, is_new_run: bool, has_callback: bool
    ) -> None:
        self.path, self.has_callback, self.is_primary = path, has_callback, builder.mesh.rank == 0
        with contextlib.ExitStack() as stack:
            if self.is_primary:
                stack.enter_context(directory.lock_directory(path))
                if is_new_run:
                    directory.check_unused(path)
            self.resume_state = ResumeState.from_directory(path, builder)
            self.lock = stack.pop_all()
        self.has_opened_logs = False
        self.last_written_step = -1
        self.saved_version: object = None  # identifies the loop state in the last checkpoint
        self.last_save_time = self.last_chunk_time = time.perf_counter()
        self.save_seconds = 0.0

    @contextlib.contextmanager
    def allow_resume(self, config: Config) -> Iterator[None]:
        """Let a new run be resumed if it is killed while cloning, before its first checkpoint."""
        path = self.path / directory.CONFIG
        is_needed = bool(config.run.demonstrations) and not path.exists()
        if is_needed:
            storage.write_atomically(path, config.as_toml().encode())
        try:
            yield
        except Exception:  # the corrected command needs an empty directory
            if is_needed:
                path.unlink()
            raise

    def on_train_start(self, loop: Loop) -> None:
        if self.resume_state.checkpoint is None:
            self.on_checkpoint(loop)
        # Release the loaded checkpoint, which can occupy gigabytes.
        self.resume_state = self.resume_state._replace(checkpoint=None)

    def on_chunk_end(self, loop: Loop, rows: Sequence[Metrics]) -> bool:
        self._write_logs(loop, rows)
        interval, batch_size = loop.config.run.save_every, loop.config.algorithm.batch_size
        if interval and self.is_primary and loop.steps % interval < batch_size <= loop.steps:
            policies_directory = self.path / directory.POLICIES
            with storage.handle_write_errors(policies_directory):
                if policies_directory.is_symlink():  # in an untrusted run, it could point anywhere
                    policies_directory.unlink()
                policies_directory.mkdir(exist_ok=True)
            self._write_policy(loop, f"{directory.POLICIES}/step-{loop.steps}.safetensors")
        if loop.mesh.all_reduce_max(self._is_checkpoint_due(loop))[0]:
            self.on_checkpoint(loop)
        elif rows and self.has_callback:
            self._write_policy(loop, directory.POLICY)
        return False

    def on_metrics_update(self, loop: Loop, row: Metrics) -> None:
        if self.is_primary:
            self.resume_state.metrics.add_records([row.cells()], replacing=True)

    def on_budget_review(self, loop: Loop, has_grown: bool) -> None:
        # The checkpoint comes first: a larger budget in config.toml would start a new review.
        self.saved_version = None
        self.on_checkpoint(loop)
        self._write_config(loop)

    def on_new_best(self, loop: Loop) -> None:
        self._write_policy(loop, directory.BEST, **loop.best_rank._asdict())

    def on_checkpoint(self, loop: Loop) -> None:
        logger, start_time = loop.logger, time.perf_counter()
        version = (
            logger.update_count,
            bool(logger.row_sums),
            dict(logger.user_columns),
            loop.envs.change_count,
        )
        if self.saved_version == version:
            return
        checkpoint = loop.create_checkpoint()
        self._write_logs(loop, logger.pending_rows)
        if self.is_primary:
            for table in (self.resume_state.metrics, self.resume_state.episodes):
                table.sync()
            checkpoint.write(self.path / directory.CHECKPOINT, loop.learner.network)
        # The policy is not timed, because its first write includes compilation.
        self.save_seconds = time.perf_counter() - start_time
        self._write_policy(loop, directory.POLICY)
        self.saved_version, self.last_save_time = version, time.perf_counter()

    def on_train_end(self, loop: Loop) -> None:
        if self.is_primary:
            directory.write_json(self.path / directory.SUMMARY, loop.summary)

    def close(self) -> None:
        self.lock.close()

    def _write_logs(self, loop: Loop, rows: Sequence[Metrics]) -> None:
        """Append `rows` and the pending episodes.

        The first call is the first change to a resumed run's directory, so a resume that fails
        during validation or startup leaves the directory intact.
        """
        metrics, episodes = self.resume_state.metrics, self.resume_state.episodes
        if not self.is_primary:
            return
        if not self.has_opened_logs:
            self._write_config(loop)
            (self.path / directory.SUMMARY).unlink(missing_ok=True)
            metrics.start()
            episodes.start()
            self.has_opened_logs = True
        metrics.add_records([row.cells() for row in rows if row.step > self.last_written_step])
        self.last_written_step = max([self.last_written_step, *(row.step for row in rows)])
        episodes.append_rows(loop.logger.pending_episodes)
        loop.logger.pending_episodes.clear()

    def _write_config(self, loop: Loop) -> None:
        if self.is_primary:
            storage.write_atomically(self.path / directory.CONFIG, loop.config.as_toml().encode())

    def _write_policy(self, loop: Loop, name: str, **header: float) -> None:
        if self.is_primary:
            network, parameters = loop.learner.network, loop.fetch_parameters()
            write_policy(
                self.path / name, network, parameters, loop.envs.name, step=loop.steps, **header
            )

    def _is_checkpoint_due(self, loop: Loop) -> bool:
        """Return whether the interval would elapse before another chunk and checkpoint complete."""
        run, now = loop.config.run, time.perf_counter()
        chunk_seconds, self.last_chunk_time = now - self.last_chunk_time, now
        interval = run.checkpoint_seconds
        if interval == RunSettings.checkpoint_seconds:  # only the default interval adapts
            if run.backend == "gymnasium":
                interval = min(interval, self.save_seconds / EAGER_CHECKPOINT_FRACTION)
            interval = max(interval, self.save_seconds / MAX_CHECKPOINT_FRACTION)
        return now - self.last_save_time + chunk_seconds + self.save_seconds >= interval
