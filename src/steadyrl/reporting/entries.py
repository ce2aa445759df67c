"""Finds the runs to report on, and loads their metrics and findings."""

import itertools
import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from steadyrl.diagnostics import diagnose_seeds
from steadyrl.plots.charts import Series, find_levels
from steadyrl.plots.series import COLORS
from steadyrl.runs import directory
from steadyrl.runs.stored import StoredRun
from steadyrl.settings import Config


@dataclass(frozen=True)
class ReportEntry:
    """One line on each chart: a run, or the seeds of one candidate in a comparison."""

    name: str
    config: Config
    seeds: list[StoredRun]  # only the seeds that have started
    series: Series
    env_name: str


def load_entries(paths: Iterable[Path]) -> Iterator[ReportEntry]:
    """Yield one entry per distinct run at or directly under `paths`.

    An entry's name is its path relative to the common parent directory. Findings are numbered
    consecutively across entries.
    """
    run_paths = [run_path for path in paths for run_path in _find_run_directories(path)]
    unique_paths = {path.resolve(): path for path in run_paths}
    common_parent = os.path.commonpath([path.parent for path in unique_paths])
    finding_numbers = itertools.count(1)
    for (resolved_path, path), color in zip(unique_paths.items(), itertools.cycle(COLORS)):
        name = str(resolved_path.relative_to(common_parent))
        parent_run = StoredRun(path) if (path / directory.CONFIG).exists() else None
        seeds = parent_run.seeds if parent_run else _find_seed_runs(path)
        config = (parent_run or seeds[0]).config
        if parent_run is None:
            config = Config(replace(config.run, seeds=len(seeds)), config.algorithm)
        labeled_findings = [
            (str(next(finding_numbers)), finding) for finding in diagnose_seeds(seeds, parent_run)
        ]
        tables = [seed.metrics() for seed in seeds]
        series = Series(tables, color, labeled_findings, find_levels(seeds))
        yield ReportEntry(name, config, seeds, series, (parent_run or seeds[0]).env_name)


def _find_run_directories(path: Path) -> list[Path]:
    """Return `path` if it holds a run or seed directories, or else its subdirectories that do."""
    if _has_run(path):
        return [path]
    subdirectories = sorted(filter(_has_run, path.glob("*/")))
    if not subdirectories:
        directory.check_is_run(path)  # raises an error that gives the reason
    return subdirectories


def _has_run(path: Path) -> bool:
    return (path / directory.CONFIG).is_file() or bool(_find_seed_runs(path))


def _find_seed_runs(path: Path) -> list[StoredRun]:
    """Return the runs in `path/seed-*`. In a comparison, `path` has no config.toml of its own."""
    seeds = [StoredRun(config.parent) for config in path.glob(f"seed-*/{directory.CONFIG}")]
    return sorted(seeds, key=lambda seed: seed.config.run.seed)
