"""The directory of runs that `compare` or `tune` writes. A finished run is never trained again."""

import json
import re
import statistics
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from steadyrl.console import encode_json, print_status, quote_argument
from steadyrl.diagnostics.history import RunHistory
from steadyrl.envs.factory import EnvFactory
from steadyrl.envs.manager import EnvProperties, open_envs
from steadyrl.errors import Interrupted, SettingsError, StorageError
from steadyrl.evaluation import MAX_EVAL_ENVS, evaluate_random_policy
from steadyrl.migrations import (
    clip_buffer_size,
    restore_defaults_3,
    select_recorded_settings,
    upgrade_summary,
)
from steadyrl.policy.network import Architecture
from steadyrl.runs import directory
from steadyrl.runs.metrics import INFO_PREFIX
from steadyrl.runs.stored import StoredRun
from steadyrl.runtime.compiler import configure_jax
from steadyrl.runtime.signals import handle_signals
from steadyrl.settings import Config, UnresolvedConfig
from steadyrl.settings.config import is_auto
from steadyrl.storage import handle_read_errors, load_tensors
from steadyrl.training.evaluator import Evaluator
from steadyrl.training.metrics_logger import RECENT_EPISODES
from steadyrl.training.plan import Job, plan_job, resolve_devices
from steadyrl.training.process_pool import run_jobs
from steadyrl.training.progress import ProgressDisplay
from steadyrl.training.sources import Sources

CURVE_POINTS = 200
# The random baseline runs as many episodes as fit in this fraction of one run's steps, within
# these limits.
RANDOM_FRACTION = 0.1
MIN_RANDOM_EPISODES, MAX_RANDOM_EPISODES = 20, 1000
# Settings that do not affect what a run learns. `env` may be a path that moved with the directory.
_NON_LEARNING_SETTINGS = (
    "env",
    "workers",
    "device",
    "devices",
    "checkpoint_seconds",
    "tensorboard",
    "save_every",
    "env_restarts",
)


@dataclass(frozen=True)
class RunResult:
    """A finished or diverged run. From the step at which it diverged, it scores `random_return`."""

    run: StoredRun
    random_return: float

    @property
    def has_diverged(self) -> bool:
        return not self.run.finished

    @property
    def score(self) -> float:
        """The final value of the `score_by` metric, which `random_return` and `curve` also use.

        A policy that exceeds a cost limit scores at most `random_return`.
        """
        summary = {} if self.has_diverged else upgrade_summary(self.run.summary)
        score = self.random_return if summary.get("score") is None else float(summary["score"])
        return min(score, self.random_return) if summary.get("feasible") is False else score

    def get_info_metrics(self) -> dict[str, float]:
        """Return the success rate and the `info` metrics of the last evaluation."""
        if self.has_diverged:
            return {}
        summary = upgrade_summary(self.run.summary)
        success_rate = summary["success_rate"]
        metrics = {} if success_rate is None else {"success_rate": success_rate}
        return metrics | {INFO_PREFIX + name: value for name, value in summary["info"].items()}

    @property
    def has_collapsed(self) -> bool:
        return self.has_diverged or RunHistory(self.run).collapse is not None

    @cached_property
    def curve(self) -> NDArray[np.float64]:
        """The learning curve at `get_curve_steps`: the mean of the last 20 training returns.

        If `score_by` names another metric, it is that column, negated for a leading "-".
        """
        table, steps = self.run.metrics(), get_curve_steps(self.run.config.run.steps)
        # The first rows are skipped: a mean of few episodes could reach a threshold by chance.
        episode_counts = table["episodes"].cumsum()
        min_episodes = max(min(RECENT_EPISODES, episode_counts.max(initial=0) // 2), 1)
        metric = self.run.config.run.score_by
        column = "recent_return" if metric == "return" else metric.lstrip("-")
        values = table.get(column, episode_counts * np.nan)
        valid = (episode_counts >= min_episodes) & np.isfinite(values)
        if not valid.any():
            return np.full(len(steps), self.random_return)
        sign = -1 if metric[0] == "-" else 1
        curve = np.interp(
            steps,
            table["step"][valid],
            values[valid] * sign,
            left=self.random_return,
            right=self.random_return if self.has_diverged else None,
        )
        return np.asarray(curve)

    @property
    def area(self) -> float:
        """The area under the learning curve, divided by the total steps."""
        return float(self.curve.mean())


def to_directory_name(name: str) -> str:
    return re.sub(r"[^\w=]+", "-", name.casefold())[:100].strip("-") or "contender"


def get_curve_steps(total_steps: int) -> NDArray[np.float64]:
    return np.linspace(0, total_steps, CURVE_POINTS + 1)[1:]


def reject_early_stopping(settings: dict[str, Any]) -> None:
    for name in settings.keys() & {"stop_at", "max_seconds"}:
        raise SettingsError(
            f"{name}={settings[name]} would give the runs unequal numbers of steps. "
            "Set steps instead."
        )
    if is_auto(settings.get("steps")):
        raise SettingsError(
            "steps=auto would give the runs unequal numbers of steps. Set steps to a number."
        )


@dataclass(frozen=True)
class ExperimentEnv:
    """The env that every run of an experiment trains on."""

    factory: EnvFactory
    properties: EnvProperties
    random_return: float  # the mean score of uniformly random legal actions
    name: str
    sources: Sources

    @classmethod
    def from_factory(
        cls, factory: EnvFactory, requested: UnresolvedConfig, sources: Sources
    ) -> ExperimentEnv:
        """Inspect the env, evaluate a random policy, and close it: each run opens its own."""
        configure_jax()
        with handle_signals(), open_envs(factory) as envs, ExitStack() as stack:
            properties = envs.properties
            if properties.probe_goals:
                properties.probe_goals()  # caches its result, for planning after the env is closed
            job = plan_job(requested, factory, properties, sources=sources)
            run, num_envs = job.config.run, min(MAX_EVAL_ENVS, job.config.algorithm.num_envs)
            evaluator = stack.enter_context(closing(Evaluator(job, envs, properties.spaces)))
            batch = evaluator.envs.open_eval_batch(num_envs)
            initial = evaluate_random_policy(
                batch, MIN_RANDOM_EPISODES, run.seed, run.eval_max_steps
            )
            mean_length = statistics.fmean(initial.lengths)
            episode_count = int(min(RANDOM_FRACTION * run.steps / mean_length, MAX_RANDOM_EPISODES))
            additional = evaluate_random_policy(
                batch, max(episode_count - MIN_RANDOM_EPISODES, 0), run.seed + 1, run.eval_max_steps
            )
        random_return = initial.concatenate(additional).require_metric(run.score_by)
        return cls(factory, envs.properties, random_return, envs.name, job.sources)

    def create_job(self, requested: UnresolvedConfig) -> Job:
        """Plan a run on one device, which leaves cores for other runs and keeps timings fair."""
        job = plan_job(
            requested.merge(devices=1), self.factory, self.properties, sources=self.sources
        )
        return resolve_devices(job, self.properties)


@contextmanager
def open_workspace(
    path: Path | None, command: str, factory: EnvFactory, request: dict[str, Any], result_file: str
) -> Iterator[Path]:
    """Lock the output directory of an experiment, and yield its path.

    Args:
        path: The directory. If None, it is an unfinished directory under `runs/` with the same
            `request`, or else a new one.
        command: "compare" or "tune".
        request: The experiment's settings, which are stored in the manifest, `<command>.json`.
        result_file: The name of the file that marks the experiment as finished.
    """
    manifest_name = f"{command}.json"
    manifest = json.loads(encode_json({"env": factory.label, **request}))
    if path is None:
        unfinished = (
            file.parent
            for file in sorted(Path("runs").glob(f"*/{manifest_name}"))
            if _read_manifest(file) == manifest and not (file.parent / result_file).exists()
        )
        path = next(unfinished, None) or directory.create_numbered_directory(
            f"{factory.label}-{command}"
        )
    manifest_path = path / manifest_name
    if not manifest_path.is_file():
        directory.check_unused(path)
    elif (stored_env := _read_manifest(manifest_path).get("env")) != factory.label:
        raise StorageError(
            f"{path} contains runs on {stored_env}, not {factory.label}. "
            "Choose another output directory."
        )
    with directory.lock_directory(path):
        if not manifest_path.exists():
            directory.write_json(manifest_path, manifest)
        try:
            with handle_signals():
                yield path
        except KeyboardInterrupt as interrupt:
            hint = f"Repeat the command with --out {quote_argument(path)} to continue."
            signal_args = [interrupt.signal_number] if isinstance(interrupt, Interrupted) else []
            raise Interrupted(f"Stopped, and saved. {hint}", *signal_args) from None


def _read_manifest(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes()))
    except OSError, ValueError, TypeError:
        return {"env": "an unknown env"}


def get_learning_settings(config: Config) -> dict[str, Any]:
    """Return the settings that affect what a run learns, as they would be read back from JSON."""
    settings = {
        name: value
        for name, value in config.as_dict().items()
        if name not in _NON_LEARNING_SETTINGS
    }
    return clip_buffer_size(json.loads(json.dumps(settings, default=str)))


def run_pending_jobs(jobs: Sequence[Job], title: str, show_progress: bool) -> None:
    """Train each job that has not finished, in the order of `jobs`."""
    jobs = [_restore_stored_defaults(job) for job in jobs]
    pending = list({job.path: job for job in jobs if not _is_finished(job)}.values())
    total_steps = sum(job.config.total_updates * job.config.algorithm.batch_size for job in pending)
    for warning in dict.fromkeys(warning for job in pending for warning in job.warnings):
        print_status(warning)
    if pending:
        heading = f"{title}, {len(pending)} runs to train"
        with ProgressDisplay(heading, total_steps, not show_progress) as display:
            run_jobs(pending, display)


def _restore_stored_defaults(job: Job) -> Job:
    """Return `job` with the earlier defaults, if its run was started before format 4."""
    if not (job.path and (path := job.path / directory.CHECKPOINT).exists()):
        return job
    with handle_read_errors(path, "checkpoint"):
        stored = load_tensors(path, "checkpoint", header_only=True)[1]["architecture"]
        # The action encoding identifies such a run even after this release has saved it again.
        if stored["sinh_actions"] == job.architecture.sinh_actions:
            return job
        algorithm = job.config.algorithm
        algorithm = replace(algorithm, **restore_defaults_3(algorithm.as_dict()))
        architecture = Architecture.from_settings(algorithm).replace_encoding(stored)
    return replace(job, config=replace(job.config, algorithm=algorithm), architecture=architecture)


def _is_finished(job: Job) -> bool:
    """Raises `StorageError` if the job's directory contains a run with other settings."""
    if not (job.path and (job.path / directory.CONFIG).exists()):
        return False
    run, expected = StoredRun(job.path), get_learning_settings(job.config)
    config = run.config
    recorded_names = config.run.get_explicit().keys() | config.algorithm.get_explicit().keys()
    stored = select_recorded_settings(get_learning_settings(config), recorded_names)
    for name, value in stored.items():
        if expected.get(name) != value:
            raise StorageError(
                f"{job.path} was trained with {name} = {value}, not {expected.get(name)}, and is "
                "never overwritten. Choose another output directory."
            )
    return run.finished
