"""`compare`: train algorithms, presets and config files on one env for equal numbers of steps."""

import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from gymnasium import Space
from gymnasium.spaces import Box, Discrete, MultiDiscrete, Tuple

from steadyrl.algorithms import ALGORITHM_CLASSES
from steadyrl.errors import SettingsError, format_suggestion
from steadyrl.experiments import workspace
from steadyrl.experiments.candidates import Candidate
from steadyrl.experiments.comparison import REPORT_FILE, Comparison
from steadyrl.experiments.workspace import RunResult, to_directory_name
from steadyrl.runs.stored import StoredRun
from steadyrl.settings import (
    ALGORITHMS,
    PRESETS,
    AlgorithmSettings,
    UnresolvedConfig,
    merge_settings,
)
from steadyrl.settings.schema import SettingSpec, convert
from steadyrl.spaces.actions import ActionLayout
from steadyrl.training.jobs import create_env_factory
from steadyrl.training.plan import Job
from steadyrl.training.sources import Sources

type CandidateSpec = str | os.PathLike[str] | AlgorithmSettings

ALL_ALGORITHMS = tuple(ALGORITHMS)
RATE_SWEEP_SEEDS = 3  # seeds per learning rate factor
# One example of each kind, to find out which kinds an algorithm supports.
ACTION_SPACES: dict[str, Space[Any]] = {
    "discrete": Discrete(2),
    "multi-discrete": MultiDiscrete([2, 2]),
    "continuous": Box(-1, 1),
    "mixed": Tuple([Discrete(2), Box(-1, 1)]),
}


class _RunGroup(NamedTuple):
    """The runs of one candidate that differ only in their seed."""

    candidate: Candidate
    directory: Path  # relative to the comparison's directory
    job: Job
    seeds: range
    rate_factor: float | None  # None for a run that only measures throughput


def compare(
    env: Any,
    contenders: Sequence[CandidateSpec] | Mapping[str, CandidateSpec] = ALL_ALGORITHMS,
    *,
    seeds: int = 5,
    threshold: float | None = None,
    rate_factors: Sequence[float] | str = (0.1, 0.3, 3, 10, 30),
    env_counts: Sequence[int] | str = (32, 256),
    out: str | os.PathLike[str] | None = None,
    progress: bool = True,
    **settings: Any,
) -> Comparison:
    """Train each contender on several seeds, and write compare.md, compare.csv and compare.png.

    Args:
        env: Any env that `train` accepts.
        contenders: Algorithms ("ppo"), presets ("textbook", "ppo:sb3"), TOML files, or settings
            objects such as `PPO(epochs=8)`. Pass a mapping to name them.
        seeds: The number of runs per contender.
        threshold: The score for "steps to threshold". The default is the env's
            `reward_threshold`, or else 90% of the best gain over a random policy.
        rate_factors: Multiples of each contender's learning rate to train as well, or "none".
        env_counts: Values of `num_envs` at which to measure throughput as well, or "none".
        out: A new directory, or that of an earlier comparison, whose runs are then reused. The
            default is a directory under `runs/`.
        progress: Whether to show progress on stderr.
        **settings: Settings that all contenders share, such as `steps` or `env_kwargs`.

    Returns:
        A `Comparison`. It prints as compare.md, and its `rows` are those of compare.csv.

    Raises:
        SettingsError: A contender or a setting is invalid.
        StorageError: `out` contains other files, or runs with another env or other settings.
    """
    workspace.reject_early_stopping(settings)
    for name in settings.keys() & {"algo", "preset"}:
        raise SettingsError(
            f"{name} cannot be set for all contenders. Specify it per contender, as in 'ppo:sb3'."
        )
    factors = _parse_numbers("rate_factors", rate_factors, float, 1e-12)
    counts = _parse_numbers("env_counts", env_counts, int, 1)
    if threshold is not None:
        threshold = convert("threshold", threshold, float, SettingSpec("", low=-1e15))
    if settings.get("cost_limit") is not None and contenders is ALL_ALGORITHMS:
        contenders = [name for name, cls in ALGORITHMS.items() if "cost_limit" in cls.get_specs()]
    configs = {
        name: merge_settings(**_resolve_settings(spec) | settings, seeds=seeds)
        for name, spec in _assign_names(contenders).items()
    }
    first_config = next(iter(configs.values()))
    factory = create_env_factory(env, None, settings)
    sources = Sources.from_settings(first_config.run, Path(), settings)
    experiment_env = workspace.ExperimentEnv.from_factory(factory, first_config, sources)

    action_space = experiment_env.properties.spaces.actions.space
    is_any_supported = any(_is_supported(config, action_space) for config in configs.values())
    candidates: list[Candidate] = []
    groups: list[_RunGroup] = []
    for name, config in configs.items():
        kinds = [kind for kind, space in ACTION_SPACES.items() if _is_supported(config, space)]
        candidates.append(candidate := Candidate(name, config.run.algo, kinds))
        # If no candidate supports the action space, planning a job raises an error that says why.
        if _is_supported(config, action_space) or not is_any_supported:
            groups += _create_run_groups(candidate, config, experiment_env, factors, counts)

    request = {
        group.directory.as_posix(): workspace.get_learning_settings(group.job.config)
        for group in groups
    }
    output_directory = None if out is None else Path(out)
    with workspace.open_workspace(
        output_directory, "compare", factory, request, REPORT_FILE
    ) as path:
        random_return = experiment_env.random_return
        jobs_by_group = [
            [group.job.derive_seed_job(seed, path / group.directory) for seed in group.seeds]
            for group in groups
        ]
        title = f"Comparing on {experiment_env.name}"
        workspace.run_pending_jobs([job for jobs in jobs_by_group for job in jobs], title, progress)
        for group, jobs in zip(groups, jobs_by_group, strict=True):
            results = [RunResult(StoredRun(job.path or ""), random_return) for job in jobs]
            _assign_results(group, results)
        if threshold is None and first_config.run.score_by == "return":
            threshold = experiment_env.properties.reward_threshold
        comparison = Comparison(path, experiment_env.name, candidates, random_return, threshold)
        from steadyrl.experiments.plot import render_comparison  # matplotlib is slow to import

        comparison.save(render_comparison(comparison))
    return comparison


def _parse_numbers(
    name: str, values: Sequence[Any] | str, number_type: type, minimum: float
) -> list[Any]:
    """Return the distinct numbers of a sequence or a comma-separated string, sorted."""
    items = values.split(",") if isinstance(values, str) else values
    spec = SettingSpec("", low=minimum)
    return sorted(
        {convert(name, item, number_type, spec) for item in items if item not in ("none", "")}
    )


def _assign_names(
    contenders: Sequence[CandidateSpec] | Mapping[str, CandidateSpec],
) -> dict[str, CandidateSpec]:
    """Return the contenders by name. Each name must give a different directory name."""
    if isinstance(contenders, Mapping):
        named_specs = list(contenders.items())
    else:
        specs: list[CandidateSpec] = []
        for spec in [contenders] if isinstance(contenders, str) else contenders:
            if isinstance(spec, str) and not Path(spec).is_file():
                specs += filter(None, spec.split(","))
            else:
                specs.append(spec)
        named_specs = [(_derive_name(spec), spec) for spec in specs]
    if not named_specs:
        raise SettingsError(
            "contenders is empty, so there is nothing to compare. Pass some, such as a2c and ppo."
        )
    directory_names = [to_directory_name(name) for name, _ in named_specs]
    for (name, _), directory_name in zip(named_specs, directory_names, strict=True):
        if directory_names.count(directory_name) > 1:
            raise SettingsError(
                f"Two contenders are named {name!r}. Rename a file, or pass a dict of unique names."
            )
    return dict(named_specs)


def _derive_name(spec: CandidateSpec) -> str:
    if isinstance(spec, AlgorithmSettings):
        explicit = sorted(spec.get_explicit().items())
        return " ".join([spec.name, *(f"{name}={value}" for name, value in explicit)])
    if not _is_config_file(spec):
        return str(spec)
    path = Path(spec).resolve()
    # Every run's file is config.toml, so the run directory provides the name.
    return path.parent.name if path.stem == "config" else path.stem


def _is_config_file(spec: str | os.PathLike[str]) -> bool:
    return not isinstance(spec, str) or spec.lower().endswith(".toml")


def _resolve_settings(spec: CandidateSpec) -> dict[str, Any]:
    if isinstance(spec, AlgorithmSettings):
        return {"algo": spec}
    if _is_config_file(spec):  # the comparison's env, steps and seed replace the file's
        config = merge_settings(spec)
        run_settings = {key: getattr(config.run, key) for key in ("algo", "preset", "start_from")}
        return config.algorithm.get_explicit() | run_settings
    name = str(spec)
    if ":" in name:
        return dict(zip(("algo", "preset"), name.split(":", 1), strict=True))
    if name not in (known_names := [*ALGORITHMS, *PRESETS]):
        raise SettingsError(
            f"The contender {name!r} is not an algorithm, a preset, algo:preset or a .toml file. "
            f"{format_suggestion(name, known_names)}"
        )
    return {"algo" if name in ALGORITHMS else "preset": name}


def _is_supported(config: UnresolvedConfig, action_space: Space[Any]) -> bool:
    return not ALGORITHM_CLASSES[config.run.algo].validate_action_space(ActionLayout(action_space))


def _create_run_groups(
    candidate: Candidate,
    config: UnresolvedConfig,
    env: workspace.ExperimentEnv,
    rate_factors: list[float],
    env_counts: list[int],
) -> Iterator[_RunGroup]:
    """Yield a candidate's groups, with those that share compiled code next to each other.

    Another seed or learning rate needs no recompilation, but another `num_envs` does.
    """
    root, base_job = Path(to_directory_name(candidate.name)), env.create_job(config)
    run, settings = base_job.config.run, base_job.config.algorithm
    seeds = range(run.seed, run.seed + run.seeds)
    yield _RunGroup(candidate, root, base_job, seeds, 1)
    for factor in rate_factors:
        if factor != 1:
            learning_rate = settings.learning_rate * factor
            job = env.create_job(config.merge(learning_rate=learning_rate, seeds=1))
            directory = root / f"rate-x{factor:g}"
            yield _RunGroup(candidate, directory, job, seeds[:RATE_SWEEP_SEEDS], factor)
    is_resizable = env.properties.num_envs is None and settings.num_envs > 1
    for num_envs in env_counts:
        if is_resizable and num_envs != settings.num_envs:
            job = env.create_job(config.merge(num_envs=num_envs, seeds=1))
            yield _RunGroup(candidate, root / f"envs-{num_envs}", job, seeds[:1], None)


def _assign_results(group: _RunGroup, results: list[RunResult]) -> None:
    """Store a group's results in its candidate, under each statistic that uses them."""
    candidate = group.candidate
    if group.rate_factor == 1:
        candidate.runs = results
    if group.rate_factor in (1, None):
        candidate.runs_by_num_envs[group.job.config.algorithm.num_envs] = results
    if group.rate_factor is not None:
        candidate.runs_by_rate_factor[group.rate_factor] = results[:RATE_SWEEP_SEEDS]
