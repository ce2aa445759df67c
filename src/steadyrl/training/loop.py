"""The in-memory training loop of one seed.

It runs a chunk of updates, evaluates if an evaluation is due, and notifies its observers.
"""

import contextlib
import math
import re
import time
from collections.abc import Iterator, Sequence
from enum import Enum, auto
from typing import Any, Self

import jax

from steadyrl.console import format_command, print_status, use_pipe_safe_streams
from steadyrl.costs import name_cost_columns
from steadyrl.engine.checkpoint import Checkpoint
from steadyrl.envs.manager import EnvManager
from steadyrl.envs.watchdog import EnvCallCancelled
from steadyrl.errors import DivergedError, Interrupted, SettingsError, SteadyError, StorageError
from steadyrl.evaluation import Evaluation, format_clone
from steadyrl.policy.policy import Policy
from steadyrl.policy.serialization import Parameters
from steadyrl.rollout import AnyArray
from steadyrl.runs.env_changes import encode_env_changes
from steadyrl.runs.metrics import COLUMNS, INFO_PREFIX, Metrics
from steadyrl.runtime.compiler import create_lapack_limiter
from steadyrl.runtime.signals import handle_signals
from steadyrl.settings.config import MAX_UPDATES
from steadyrl.settings.run import parse_episode_count
from steadyrl.settings.schema import SettingSpec, convert
from steadyrl.training.auto_steps import AutoSteps
from steadyrl.training.evaluator import Evaluator
from steadyrl.training.interrupts import InterruptHandler
from steadyrl.training.metrics_logger import (
    RECENT_EPISODES,
    ColumnSums,
    MetricsLogger,
    find_next_multiple,
)
from steadyrl.training.pretraining import pretrain
from steadyrl.training.runner_builder import RunnerBuilder
from steadyrl.training.summary import NO_RANK, Rank, summarize_results

# The target duration of a chunk. It is short because Ctrl-C cannot interrupt compiled code.
CHUNK_SECONDS = 0.25
# In ascending priority. The processes of a distributed run all use the highest.
STOP_REASONS = ("", "stop_at", "callback", "max_seconds", "signal")


class LoopState(Enum):
    CREATED = auto()
    STARTED = auto()  # by the first `advance`
    CLOSED = auto()  # by `close`, or by an unrecoverable error


class Observer:
    """Receives a loop's events. In a distributed run, every process must receive every event."""

    needs_every_row = False  # whether each metrics row must be delivered before training continues

    def on_train_start(self, loop: Loop) -> None:
        """Called at the first `advance`."""

    def on_chunk_end(self, loop: Loop, rows: Sequence[Metrics]) -> bool:
        """Called after each chunk, with the rows that it completed. Returns whether to stop."""
        return False

    def on_metrics_update(self, loop: Loop, row: Metrics) -> None:
        """Called when `log` has added columns to the latest row."""

    def on_budget_review(self, loop: Loop, has_grown: bool) -> None:
        """Called when `steps="auto"` has raised `loop.config.run.steps`, or made it final."""

    def on_new_best(self, loop: Loop) -> None:
        """Called when the current policy has the best score so far."""

    def on_checkpoint(self, loop: Loop) -> None:
        """Called when the state must be saved, because training may not continue."""

    def on_train_end(self, loop: Loop) -> None:
        """Called when `loop.summary` is available."""

    def close(self) -> None:
        pass


class Loop:
    """The training loop behind `Trainer`, which documents the methods that they share.

    Closing the loop closes its observers. The caller owns `envs`.

    Args:
        checkpoint: The checkpoint to resume from, if any.
        best_rank: The rank of the best saved policy.
    """

    def __init__(
        self,
        builder: RunnerBuilder,
        envs: EnvManager,
        observers: Sequence[Observer] = (),
        checkpoint: Checkpoint | None = None,
        best_rank: Rank = NO_RANK,
    ) -> None:
        start_time, job = time.perf_counter(), builder.job
        self.job, self.envs, self.observers, self.best_rank = job, envs, observers, best_rank
        self.config, self.learner, self.mesh = job.config, builder.learner, builder.mesh
        header = checkpoint.header if checkpoint else {}
        self.logger = MetricsLogger(job.config, self.learner.metric_names, header.get("log", {}))
        self._auto_steps: AutoSteps | None = None
        if job.config.has_auto_steps:
            stored = header.get("auto_steps", {})
            self._auto_steps = AutoSteps.from_config(job.config, self.logger.update_count, stored)
        self.train_seconds: float = header.get("train_seconds", 0.0)
        self.eval_seconds = 0.0  # in scheduled evaluations; not restored on resume
        self.summary: dict[str, Any] = {}
        self._previous_restarts: int = header.get("env_restarts", 0)
        self._clone: dict[str, Any] | None = header.get("clone")  # see `pretrain`
        self._chunk_size = 1  # in updates
        self._state = LoopState.CREATED
        self._needs_env_reset = False
        self._is_relabeling = "hindsight" in self.learner.metric_names
        # Each is cached with the step at which it was computed.
        self._policy: tuple[int, Policy] | None = None
        self._evaluation: tuple[int, Evaluation] | None = None
        self._interrupts = InterruptHandler(
            envs.watchdog,
            job.config.run.max_seconds,
            is_single_process=self.mesh.process_count == 1,
            save_checkpoint=self._request_checkpoint,
            describe_saved_state=self._format_stop_message,
        )
        with contextlib.ExitStack() as stack, self.use_device():
            self.runner, self.description = builder.start_runner(envs, checkpoint)
            self._apply_auto_steps()
            self.compile_seconds = time.perf_counter() - start_time
            spaces = self.learner.network.spaces
            self._evaluator = Evaluator(job, envs, spaces, self._interrupts.deadline)
            stack.callback(self._evaluator.close)
            self.baseline_return = self._evaluator.validate_settings()
            if job.config.run.demonstrations and not checkpoint:
                self._pretrain()
            self._exit_stack = stack.pop_all()
        self._limit_lapack_threads = create_lapack_limiter()
        for observer in observers:
            self._exit_stack.callback(observer.close)

    def _pretrain(self) -> None:
        state, evaluator = self.runner.get_snapshot()[0], self._evaluator
        state, self._clone = pretrain(
            self.job, self.learner, state, evaluator.open_demonstrator, evaluator.deadline
        )
        self.runner.restart(state)
        self.description += f"; cloned {format_clone(self._clone)}"

    @property
    def steps(self) -> int:
        return self.logger.steps

    @property
    def steps_per_second(self) -> float:
        return self.steps / self.train_seconds if self.train_seconds else 0.0

    @property
    def is_finished(self) -> bool:
        return bool(self.summary)

    @property
    def policy(self) -> Policy:
        if self._policy is None or self._policy[0] != self.steps:
            self._policy = self.steps, self._create_policy()
        return self._policy[1]

    def advance(self, steps: int | str | None = None) -> Metrics:
        logger, requested_updates = self.logger, MAX_UPDATES
        if steps is not None:
            updates = math.ceil(
                convert("steps", steps, int, SettingSpec("", low=1))
                / self.config.algorithm.batch_size
            )
            requested_updates = logger.update_count + updates
        if self.is_finished:
            raise SteadyError(
                "This run has finished. Check `trainer.finished` before calling advance, or "
                "increase steps."
            )
        logger.advance_sums, previous_evaluation = ColumnSums(), self._evaluation
        with self._save_on_error(), self._limit_lapack_threads():
            if self._state is LoopState.CREATED:
                for observer in self.observers:
                    observer.on_train_start(self)
                self._state = LoopState.STARTED
            stop_reason = self._finish_chunk() if logger.is_evaluation_pending else ""
            while not stop_reason:
                self._update_auto_steps()
                target_updates = min(requested_updates, self.config.total_updates)
                if logger.update_count >= target_updates:
                    break
                self._train_chunk(target_updates)
                stop_reason = self._finish_chunk()
            if stop_reason == "signal":
                raise EnvCallCancelled
            if logger.update_count >= self.config.total_updates:
                self._finish_run("steps")
            elif stop_reason:
                self._finish_run(stop_reason)
        eval_columns = {}
        if self._evaluation and self._evaluation is not previous_evaluation:
            eval_columns = self._evaluation[1].as_column_values()
        return logger.build_metrics(logger.advance_sums, **eval_columns)

    def evaluate(
        self,
        episodes: int | None = None,
        *,
        seed: int | None = None,
        deterministic: bool = True,
        max_steps: int | None = None,
    ) -> Evaluation:
        arguments = {"seed": seed, "eval_max_steps": max_steps}
        arguments["eval_episodes"] = None if episodes is None else parse_episode_count(episodes)
        overrides = {name: value for name, value in arguments.items() if value is not None}
        run = self.config.replace_run(**overrides).run
        with self._save_on_error():
            return self._evaluator.evaluate(self._create_policy(), run, deterministic)

    def log(self, /, **columns: float) -> None:
        for name, value in columns.items():
            if (
                name in COLUMNS
                or name.startswith((INFO_PREFIX, "eval_info."))
                or not re.fullmatch(r"[^\W\d][\w./ -]*", name)
            ):
                raise SettingsError(
                    f"The column name {name!r} is reserved or invalid. Use a name that is not "
                    "built in, starts with a letter, and has only letters, digits, spaces and _./-"
                )
            try:
                columns[name] = float(value)
            except TypeError, ValueError:
                raise SettingsError(f"{name} must be a number, not {value!r:.80}.") from None
        logger = self.logger
        if logger.latest_row is None or logger.latest_row.step != self.steps:
            logger.user_columns |= columns
            return
        logger.latest_row = Metrics.from_columns(logger.latest_row.cells() | columns)
        for observer in self.observers:
            observer.on_metrics_update(self, logger.latest_row)

    def get_chunk_size(self, target_updates: int) -> int:
        """Return the number of updates in the next chunk, which ends by `target_updates`."""
        logger, run = self.logger, self.config.run
        if math.isfinite(run.stop_at) or any(x.needs_every_row for x in self.observers):
            boundary = logger.find_next_row()
        else:
            boundary = logger.find_next_evaluation(logger.update_count)
        if run.save_every:
            batch_size = self.config.algorithm.batch_size
            next_save = find_next_multiple(logger.update_count, run.save_every, batch_size)
            boundary = min(boundary, next_save)
        if self._auto_steps:
            boundary = min([boundary, *self._auto_steps.window_ends])
        return min(self._chunk_size, min(boundary, target_updates) - logger.update_count)

    def fetch_parameters(self) -> Parameters:
        with jax.default_device(self.mesh.local_device):
            return self.learner.fetch_parameters(
                self.runner.get_replicated_state(), self.config.algorithm.gamma
            )

    def create_checkpoint(self) -> Checkpoint:
        header = {
            "log": self.logger.get_state(),
            "train_seconds": self.train_seconds,
            "env_changes": encode_env_changes(self.envs.changes),
            "env_restarts": self._env_restarts,
        }
        if self._clone:
            header["clone"] = self._clone
        if self._auto_steps:
            header["auto_steps"] = self._auto_steps.get_state()
        return Checkpoint(*self.runner.get_snapshot(), header)

    def add_cleanup(self, stack: contextlib.ExitStack) -> None:
        """Close `stack` when this loop closes."""
        self._exit_stack.push(stack)

    def close(self) -> None:
        """Save an unfinished run, then close the evaluator, the observers and any cleanups."""
        with self._exit_stack:
            if not self.is_finished and self._state is LoopState.STARTED:
                self._request_checkpoint()
            self._state = LoopState.CLOSED

    def __enter__(self) -> Self:
        self._exit_stack.enter_context(handle_signals())
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        self.close()
        if isinstance(error, Interrupted) and not self._interrupts.signal:
            raise Interrupted(self._format_stop_message(), error.signal_number) from None

    @property
    def _env_restarts(self) -> int:
        return self._previous_restarts + self.envs.restarts.count

    @contextlib.contextmanager
    def use_device(self) -> Iterator[None]:
        """Default to the run's device, and convert out-of-memory errors to `SettingsError`."""
        try:
            with jax.default_device(self.mesh.local_device):
                yield
        except (MemoryError, jax.errors.JaxRuntimeError) as error:
            self._state = LoopState.CLOSED
            if not re.search("RESOURCE_EXHAUSTED|Out of memory|MemoryError", repr(error)):
                raise
            raise SettingsError(
                "Training ran out of memory. Lower num_envs, rollout, hidden or buffer, or raise "
                "the memory limit of this process."
            ) from error

    @contextlib.contextmanager
    def _save_on_error(self) -> Iterator[None]:
        """Defer signals, and save the completed updates on a signal or a recoverable error."""
        if self._state is LoopState.CLOSED:
            raise SteadyError(
                "This Trainer is closed or has failed. Create a new Trainer, or resume the run."
            )
        interrupts = self._interrupts
        with interrupts.defer_signals(), use_pipe_safe_streams():
            try:
                with self.use_device():
                    yield
            except EnvCallCancelled:
                self._needs_env_reset = True
                self._request_checkpoint(is_synchronized=not interrupts.hang)
                raise interrupts.create_error() from None
            except DivergedError, StorageError, KeyboardInterrupt:
                self._state = LoopState.CLOSED
                raise
            except Exception:  # raised by the env or a callback, so the learner state is valid
                self._needs_env_reset = True
                self._request_checkpoint()
                raise
        # The signal arrived after the last check for it.
        if interrupts.signal and self.mesh.process_count == 1:
            raise interrupts.create_error()

    def _train_chunk(self, target_updates: int) -> None:
        update_count = self.get_chunk_size(target_updates)
        if self.mesh.all_reduce_max(self._needs_env_reset or self._evaluator.used_train_batch)[0]:
            self.runner.restart_episodes()
            self._needs_env_reset = self._evaluator.used_train_batch = False
        update_count = self.runner.reserve_capacity(update_count)
        start_time = time.perf_counter()
        try:
            self.runner.advance(update_count)
        finally:
            self._collect_metrics()
            seconds = time.perf_counter() - start_time + self.runner.shared_seconds
            self.train_seconds += seconds
        chunk_size = max(min(int(update_count * CHUNK_SECONDS / seconds), 16 * self._chunk_size), 1)
        self._chunk_size = min(chunk_size, self.runner.max_updates)

    def _collect_metrics(self) -> None:
        if (results := self.runner.pop_metrics()) is not None:
            metrics, episode_infos = results
            self.logger.add_updates(metrics, episode_infos)
            self._report_disabled_hindsight(metrics.values)
            if self._auto_steps:
                self._auto_steps.add_updates(metrics)

    def _update_auto_steps(self) -> None:
        auto_steps = self._auto_steps
        while auto_steps and auto_steps.window_ends[:1] == [self.logger.update_count]:
            if auto_steps.random_return is None:
                auto_steps.random_return = self._evaluator.random_baseline.mean
            if auto_steps.close_window():
                has_grown = auto_steps.update_budget(self.config.algorithm.batch_size)
                self._apply_auto_steps()
                for observer in self.observers:
                    observer.on_budget_review(self, has_grown)

    def _apply_auto_steps(self) -> None:
        if self._auto_steps and self._auto_steps.steps != self.config.run.steps:
            self.config = self.config.extend_auto_steps(self._auto_steps.steps)
            self.logger.config = self.config
            self.runner.replace_hyperparams(self.learner.pack_hyperparams(self.config))

    def _report_disabled_hindsight(self, values: AnyArray) -> None:
        """Warn once if the metric `values` of the latest updates, [U, M], show hindsight off."""
        if self._is_relabeling and not values[-1, self.learner.metric_names.index("hindsight")]:
            self._is_relabeling = False
            print_status(
                f"Hindsight is off by step {self.steps:,}, because compute_reward or "
                "compute_terminated did not reproduce a transition of the env. They must compute "
                "the full reward, after all wrappers, from the two goals and the numeric values "
                "in info."
            )

    def _finish_chunk(self) -> str:
        """Run a pending evaluation and notify the observers. Returns one of `STOP_REASONS`."""
        logger, interrupts, run = self.logger, self._interrupts, self.config.run
        if logger.is_evaluation_pending:
            is_final = logger.update_count == self.config.total_updates
            if is_final or not self._evaluator.evaluates_only_at_end:
                logger.close_row(**self._run_scheduled_evaluation(is_final).as_column_values())
            else:
                logger.close_row()
        rows, is_stop_requested = self._notify_chunk_end()
        recent_score = None
        if rows and len(logger.recent_returns) == RECENT_EPISODES:
            recent_score = logger.get_recent_mean(run.score_by)
        has_reached_stop_at = (
            recent_score is not None and recent_score >= run.stop_at and self._is_feasible(rows[-1])
        )
        conditions = (  # one for each of STOP_REASONS
            True,
            has_reached_stop_at,
            is_stop_requested,
            interrupts.is_timed_out,
            interrupts.signal,
        )
        priority = max(index for index, condition in enumerate(conditions) if condition)
        priority, self._chunk_size = self.mesh.all_reduce_max(priority, self._chunk_size)
        return STOP_REASONS[priority]

    def _is_feasible(self, row: Metrics) -> bool:
        """Return whether the training episodes of `row` are within every cost limit."""
        limits = [*self.config.algorithm.cost_limits.items()]
        if not limits:
            return True
        columns = name_cost_columns("episode_cost", [key for key, _ in limits])
        return all(row.extra.get(x, math.inf) <= limits[index][1] for x, index in columns.items())

    def _notify_chunk_end(self) -> tuple[list[Metrics], bool]:
        """Deliver the pending rows. Returns them, and whether an observer requested a stop."""
        rows, self.logger.pending_rows = self.logger.pending_rows, []
        stop_requests = [observer.on_chunk_end(self, rows) for observer in self.observers]
        self.logger.pending_episodes.clear()
        return rows, any(stop_requests)

    def _request_checkpoint(self, is_synchronized: bool = False) -> None:
        """Notify the observers to save.

        Args:
            is_synchronized: Whether every process makes this call. A distributed run can save
                only then.
        """
        can_save = is_synchronized or self.mesh.process_count == 1
        if can_save and self._state is not LoopState.CLOSED:
            self._collect_metrics()
            for observer in self.observers:
                observer.on_checkpoint(self)

    def _format_stop_message(self) -> str:
        if self.job.path is None:
            return f"Stopped at {self.steps:,} steps."
        command = format_command("resume", self.job.path)
        return f"Stopped at {self.steps:,} steps and saved a checkpoint. Continue with: {command}"

    def _create_policy(self) -> Policy:
        device = self.mesh.local_device
        return Policy(self.learner.network, self.fetch_parameters(), self.envs.name, device)

    def _run_scheduled_evaluation(self, is_final: bool) -> Evaluation:
        """Evaluate at most once per step, and update the best score."""
        if self._evaluation is None or self._evaluation[0] != self.steps:
            # Evaluating `self.policy` would reset the hidden state of an object that the user has.
            policy = self._create_policy()
            start_time = time.perf_counter()
            result = self._evaluator.evaluate_for_run(policy, self.steps if is_final else None)
            self.eval_seconds += time.perf_counter() - start_time
            self._evaluation = self.steps, result
            score = result.get_metric(self.config.run.score_by)
            rank = None if score is None else Rank(-result.violation, score, result.mean)
            if rank and not result.timed_out and rank >= self.best_rank:
                self.best_rank = rank
                for observer in self.observers:
                    observer.on_new_best(self)
        return self._evaluation[1]

    def _finish_run(self, stop_reason: str) -> None:
        self.logger.close_row()
        self._notify_chunk_end()
        self.mesh.all_reduce_max(0)  # a barrier
        self._request_checkpoint(is_synchronized=True)
        run = self.config.run
        result = self._run_scheduled_evaluation(is_final=True)
        results = summarize_results(
            result,
            self._evaluator.random_baseline,
            run.score_by,
            self.best_rank,
            self.logger.latest_row,
        )
        self.summary = {
            "path": str(self.job.path) if self.job.path else None,
            "env": run.env or self.job.factory.label,
            "env_name": self.envs.name,
            "algo": run.algo,
            "seed": run.seed,
            "backend": run.backend,
            "steps": self.steps,
            "stopped_by": "max_seconds" if result.timed_out else stop_reason,
            "steps_per_second": self.steps_per_second,
            "train_seconds": self.train_seconds,
            "compile_seconds": self.compile_seconds,
            "eval_seconds": self.eval_seconds,
            "recent_return": self.logger.recent_return,
            "reward_threshold": self._evaluator.envs.properties.reward_threshold,
            **results,
            "clone": self._clone,
            "env_restarts": self._env_restarts,
        }
        for observer in self.observers:
            observer.on_train_end(self)
        # Without a barrier, the first process to exit would wait only 20 s for the others.
        self.mesh.all_reduce_max(0)
