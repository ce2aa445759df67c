"""Read access to a run directory, which may be finished, interrupted or still training."""

import json
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, Self

from steadyrl.console import format_command
from steadyrl.errors import StorageError
from steadyrl.runs import directory
from steadyrl.runs.metrics import COLUMNS
from steadyrl.runs.tables import EPISODE_COLUMNS, Table, read_table
from steadyrl.settings import Config


class StoredRun:
    """The directory of a single-seed run, or the parent directory of several seeds."""

    def __init__(
        self, path: str | os.PathLike[str], *, torso: Callable[..., Any] | None = None
    ) -> None:
        self.path, self.torso = Path(path), torso
        directory.check_is_run(self.path)

    def __repr__(self) -> str:
        return f"Run({str(self.path)!r})"

    def __fspath__(self) -> str:
        return str(self.path)

    @property
    def config(self) -> Config:
        """The settings in config.toml: `config.run` and `config.algorithm`."""
        return Config.read(self.path / directory.CONFIG)

    @property
    def seeds(self) -> list[Self]:
        """One run for each seed that has started."""
        run = self.config.run
        if run.seeds == 1:
            return [self]
        paths = (directory.get_seed_directory(self.path, run.seed + i) for i in range(run.seeds))
        return [type(self)(x, torso=self.torso) for x in paths if (x / directory.CONFIG).exists()]

    @property
    def finished(self) -> bool:
        """Whether training has finished and written summary.json."""
        return (self.path / directory.SUMMARY).exists()

    @property
    def summary(self) -> dict[str, Any]:
        """The content of summary.json, which `--json` prints. The run must have finished."""
        try:
            summary = dict(json.loads((self.path / directory.SUMMARY).read_bytes()))
        except FileNotFoundError, ValueError, TypeError:
            raise StorageError(
                f"{self.path} has not finished. Wait for it, or run "
                f"`{format_command('resume', self.path)}`."
            ) from None
        return summary | {"path": str(self.path)}

    @property
    def timed_out(self) -> bool:
        """Whether `max_seconds` stopped any seed."""
        summary = self.summary
        return any(x.get("stopped_by") == "max_seconds" for x in summary.get("seeds", [summary]))

    @property
    def steps(self) -> int:
        """The number of env steps actually taken, per seed."""
        return int(self.summary["steps"])

    @property
    def eval_return(self) -> float:
        """The final greedy policy's mean return. For several seeds, the interquartile mean."""
        return float(self.summary["eval_return"])

    def metrics(self) -> Table:
        """Read metrics.csv as a dict of arrays, which `pandas.DataFrame` accepts.

        Empty cells are NaN.
        """
        return self._read_table(directory.METRICS, COLUMNS)

    def episodes(self) -> Table:
        """Read episodes.csv as a dict of the arrays `step`, `return` and `length`."""
        return self._read_table(directory.EPISODES, EPISODE_COLUMNS)

    def _read_table(self, name: str, columns: tuple[str, ...]) -> Table:
        if (seeds := self.config.run.seeds) > 1:
            raise StorageError(f"{self.path} holds {seeds} seeds. Choose one from run.seeds.")
        return read_table(self.path / name, columns)

    @property
    def env_name(self) -> str:
        """The env's display name: its ID or class name, not its factory or file path."""
        name = self.summary.get("env_name") if self.finished else None
        return str(name or self.config.run.env.rpartition(":")[2] or "a Python env")
