"""`tune`: a hyperparameter search whose best trial must then beat the default on held-out seeds."""

import math
import os
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from steadyrl.console import format_command, format_number, print_status
from steadyrl.errors import SettingsError, import_optional
from steadyrl.experiments import workspace
from steadyrl.experiments.candidates import MIN_SEEDS, Estimate, is_significantly_better
from steadyrl.experiments.workspace import RunResult
from steadyrl.runs import directory
from steadyrl.runs.stored import StoredRun
from steadyrl.settings import AlgorithmSettings, Config, UnresolvedConfig, merge_settings
from steadyrl.settings.algorithms import Search
from steadyrl.settings.config import format_toml
from steadyrl.settings.schema import SettingSpec, convert
from steadyrl.storage import write_atomically
from steadyrl.training.jobs import create_env_factory
from steadyrl.training.plan import Job
from steadyrl.training.sources import Sources

if TYPE_CHECKING:
    from steadyrl.experiments.study import Study

# Trials run in batches, to amortize process startup. The sampler sees only the results of earlier
# batches, so the batch size must not depend on the machine.
CONCURRENT_TRIALS = 4
# The run settings that the resulting config.toml contains, besides the algorithm's.
_SAVED_RUN_SETTINGS = (
    "env",
    "env_kwargs",
    "wrappers",
    "ignore",
    "eval_env",
    "eval_env_kwargs",
    "score_by",
    "algo",
    "preset",
    "steps",
    "start_from",
)


@dataclass(frozen=True)
class Tuning:
    """The result of `tune`. Both estimates come from seeds that the search did not use.

    Attributes:
        config: The path of config.toml. It has the best trial's settings if `improved`, and
            otherwise the default settings.
        trials: The number of finished trials, including the pruned ones.
        pruned: The number of pruned trials.
        changes: The hyperparameters in which the best trial differs from the default.
        winner: The objective with the best trial's settings.
        default: The objective with the default settings.
    """

    config: Path
    trials: int
    pruned: int
    changes: dict[str, Any]
    winner: Estimate
    default: Estimate

    @property
    def improved(self) -> bool:
        """Whether the best trial has a higher interquartile mean than the default."""
        return self.winner.value > self.default.value

    @property
    def confirmed(self) -> bool:
        """Whether the improvement is statistically significant."""
        return self.improved and is_significantly_better(self.winner, self.default)

    def as_dict(self) -> dict[str, Any]:
        """Return what `--json` prints."""
        estimates = {"winner": self.winner._asdict(), "default": self.default._asdict()}
        verdict = {"improved": self.improved, "confirmed": self.confirmed}
        return vars(self) | {"config": str(self.config)} | estimates | verdict

    def __str__(self) -> str:
        seed_count = len(self.default.seeds)
        if not self.changes:
            verdict = "No trial beat the default, so the default was saved."
        elif not self.improved:
            verdict = "The winner did no better on held-out seeds, so the default was saved."
        elif self.confirmed:
            verdict = "The winner is significantly better than the default, and was saved."
        else:
            verdict = "The winner was saved, but its improvement is not significant."
            if seed_count < MIN_SEEDS:
                verdict += f" The test needs confirm_seeds of at least {MIN_SEEDS}."
        lines = [f"Searched {self.trials} trials, {self.pruned} of them pruned"]
        if self.changes:
            lines += [f"Winner   {_format_settings(self.changes)}", f"Tuned    {self.winner}"]
        plural = "s" if seed_count > 1 else ""
        lines += [
            f"Default  {self.default}, on {seed_count} held-out seed{plural}",
            f"Verdict  {verdict}",
            f"Next     {format_command('train', '--config', self.config)}",
        ]
        return "\n".join(lines)


def tune(
    env: Any,
    *,
    trials: int = 30,
    seeds: int = 3,
    confirm_seeds: int = 5,
    objective: str = "final",
    search: Mapping[str, Sequence[Any]] | str | None = None,
    storage: str | os.PathLike[str] | None = None,
    study: str | None = None,
    config: str | os.PathLike[str] | None = None,
    out: str | os.PathLike[str] | None = None,
    progress: bool = True,
    **settings: Any,
) -> Tuning:
    """Search an algorithm's hyperparameters with Optuna, and write the result as a config.toml.

    Requires the `tune` extra.

    Args:
        env: Any env that `train` accepts.
        trials: The total number of trials in the study, including those of earlier calls and
            other machines.
        seeds: The number of runs per trial. A poor trial is pruned after its first run.
        confirm_seeds: The number of held-out seeds on which the best trial and the default are
            compared.
        objective: "final" for the final greedy score, or "area" for the area under the learning
            curve, which favors fast learning.
        search: The choices of each hyperparameter. Replaces the built-in search space.
        storage: A database URL or a journal file that several machines share.
        study: The study's name in `storage`. The default is `ENV-ALGO`.
        config: A TOML file with the default settings, which the search tries to improve.
        out: A new directory, or that of an earlier search, which then resumes. The default is a
            directory under `runs/`.
        progress: Whether to show progress on stderr.
        **settings: Settings such as `algo` or `steps`. A hyperparameter that is passed here is
            left out of the built-in search space.

    Returns:
        A `Tuning`, whose `config` is the path of the file to train with.

    Raises:
        SettingsError: An argument or a setting is invalid, or the search space is empty.
        StorageError: `storage` cannot be opened, or the study or `out` has other settings.
    """
    trials = convert("trials", trials, int, SettingSpec("", low=1))
    confirm_seeds = convert(
        "confirm_seeds", confirm_seeds, int, SettingSpec("", low=1, high=10_000)
    )
    objective = convert("objective", objective, str, SettingSpec("", choices=("final", "area")))
    workspace.reject_early_stopping(settings)
    no_early_stopping = {"stop_at": math.inf, "max_seconds": math.inf}  # overrides the config file
    requested = merge_settings(config, **settings | no_early_stopping, seeds=seeds)
    requested = requested.merge(steps=requested.run.steps)  # and the file's steps="auto"
    import_optional("optuna", "tune")
    from steadyrl.experiments.study import Study, open_study, suppress_optuna_logs

    factory = create_env_factory(env, config, settings)
    sources = Sources.from_settings(requested.run, Path(config or ""), settings)
    experiment_env = workspace.ExperimentEnv.from_factory(factory, requested, sources)
    base_config = experiment_env.create_job(requested).config
    run = base_config.run
    search_space, defaults = _build_search_space(base_config, search, settings)
    conditions = {"env": factory.label, "objective": objective, "search": repr(search_space)}
    conditions |= workspace.get_learning_settings(base_config)
    output_directory = None if out is None else Path(out)
    with (
        workspace.open_workspace(
            output_directory, "tune", factory, conditions, directory.CONFIG
        ) as path,
        suppress_optuna_logs(),
    ):
        study_name = study or f"{factory.label}-{run.algo}"
        optuna_study = open_study(os.fspath(storage or ""), path, study_name, conditions)
        active_study = Study(
            optuna_study, search_space, defaults, path, run.seed, is_shared=bool(storage)
        )
        runner = _TrialRunner(path, requested, experiment_env, objective, progress)
        search_seeds = range(run.seed, run.seed + run.seeds)
        while (remaining := trials - len(active_study.finished_trials)) > 0:
            _run_trial_batch(active_study, runner, search_seeds, min(remaining, CONCURRENT_TRIALS))
        held_out_seeds = range(search_seeds.stop, search_seeds.stop + confirm_seeds)
        return _confirm_best_trial(active_study, runner, held_out_seeds)


def _build_search_space(
    config: Config, search: Mapping[str, Sequence[Any]] | str | None, settings: dict[str, Any]
) -> tuple[Search, dict[str, Any]]:
    """Return the choices and the default value of each hyperparameter to search."""
    settings_class, fixed_names = type(config.algorithm), set(settings)
    if isinstance(settings.get("algo"), AlgorithmSettings):
        fixed_names |= settings["algo"].get_explicit().keys()
    requested = (
        settings_class.search
        if search is None
        else convert("search", search, dict, SettingSpec(""))
    )
    search_space: Search = {}
    defaults = {}
    for name, choices in requested.items():
        if search is None and name in fixed_names:
            continue
        if search is not None:
            if not (choices and isinstance(choices, list | tuple)):
                raise SettingsError(
                    f"search needs a list of choices for {name}, not {choices!r}. "
                    f"Write {name}=[A,B]."
                )
            for choice in choices:
                settings_class(**{name: choice})  # rejects an invalid name or value before training
        defaults[name] = _to_optuna_value(getattr(config.algorithm, name))
        if choices is None:
            search_space[name] = None
        else:
            values = (_to_optuna_value(settings_class.convert(name, choice)) for choice in choices)
            search_space[name] = sorted({defaults[name], *values})
    if all(choices and len(choices) == 1 for choices in search_space.values()):
        raise SettingsError(
            "The search space is empty: no hyperparameter has more than one choice. "
            "Pass fewer hyperparameters as fixed settings, or add choices to search."
        )
    return search_space, defaults


def _to_optuna_value(value: Any) -> Any:
    """Convert a tuple to a string, because Optuna's categorical choices cannot be tuples."""
    return ",".join(map(str, value)) if isinstance(value, tuple) else value


def _format_settings(settings: dict[str, Any]) -> str:
    return ", ".join(
        f"{name} = {value:.4g}" if isinstance(value, float) else f"{name} = {value}"
        for name, value in settings.items()
    )


@dataclass(frozen=True)
class _TrialRunner:
    """Trains the runs of trials in subdirectories of `path`, and reads their objective values."""

    path: Path
    config: UnresolvedConfig
    env: workspace.ExperimentEnv
    objective: str
    show_progress: bool

    def create_job(self, changes: dict[str, Any]) -> Job:
        return self.env.create_job(self.config.merge(**changes))

    def evaluate_jobs(self, jobs: dict[str, Job], seeds: range) -> dict[str, list[float]]:
        """Train any unfinished runs, and return the objective value of each job on each seed.

        Args:
            jobs: The job for each directory name.
        """
        seed_jobs = {
            name: [job.derive_seed_job(seed, self.path / name) for seed in seeds]
            for name, job in jobs.items()
        }
        all_jobs = [job for group in seed_jobs.values() for job in group]
        workspace.run_pending_jobs(all_jobs, f"Tuning on {self.env.name}", self.show_progress)
        return {
            name: [self._read_objective(job) for job in group] for name, group in seed_jobs.items()
        }

    def _read_objective(self, job: Job) -> float:
        result = RunResult(StoredRun(job.path or ""), self.env.random_return)
        return result.score if self.objective == "final" else result.area

    def print_progress(self, text: str) -> None:
        if self.show_progress:
            print_status(text)


def _run_trial_batch(study: Study, runner: _TrialRunner, seeds: range, trial_count: int) -> None:
    """Train the first seed of each new trial, then the other seeds of those not pruned."""
    trials, jobs = {}, {}
    for trial in [study.start_trial() for _ in range(trial_count)]:
        name = study.get_directory_name(trial)
        try:
            trials[name], jobs[name] = trial, runner.create_job(trial.params)
        except SettingsError as error:  # for example, the trial would need too much memory
            study.prune_trial(trial)
            runner.print_progress(f"{name}: pruned. {error}")
    for name, (value,) in runner.evaluate_jobs(jobs, seeds[:1]).items():
        trials[name].report(value, step=1)
        if len(seeds) > 1 and trials[name].should_prune():
            study.prune_trial(trials[name])
            del jobs[name]
            runner.print_progress(f"{name}: pruned at {format_number(value)}")
    for name, values in runner.evaluate_jobs(jobs, seeds).items():
        # The plain mean, because the interquartile mean would hide a failure on one seed.
        study.complete_trial(trials[name], mean := statistics.fmean(values))
        params = _format_settings(trials[name].params)
        runner.print_progress(f"{name}: {format_number(mean)} with {params}")


def _confirm_best_trial(study: Study, runner: _TrialRunner, seeds: range) -> Tuning:
    """Compare the best trial with the default on held-out seeds, and save the better settings.

    The maximum of many noisy values is biased upward, so the trial's own value is not used.
    """
    best = study.best_trial
    changes = {name: value for name, value in best.params.items() if value != study.defaults[name]}
    default_name = "confirm/default"
    winner_name = f"confirm/{study.get_directory_name(best)}" if changes else default_name
    jobs = {default_name: runner.create_job({}), winner_name: runner.create_job(changes)}
    estimates = {
        name: Estimate.from_seeds(values)
        for name, values in runner.evaluate_jobs(jobs, seeds).items()
    }
    tuning = Tuning(
        runner.path / directory.CONFIG,
        len(study.finished_trials),
        study.pruned_count,
        changes,
        estimates[winner_name],
        estimates[default_name],
    )
    config = jobs[winner_name if tuning.improved else default_name].config
    saved = {name: value for name in _SAVED_RUN_SETTINGS if (value := getattr(config.run, name))}
    write_atomically(tuning.config, format_toml(saved | config.algorithm.as_dict()).encode())
    return tuning
