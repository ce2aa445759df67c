"""The public `Run` class: a run directory with access to its policy and plots."""

from typing import TYPE_CHECKING

from steadyrl.runs import directory
from steadyrl.runs.stored import StoredRun

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from steadyrl.policy.policy import Policy


class Run(StoredRun):
    """A run directory, of one seed or several. `train` and `resume` return one.

    Results are read from disk on each access, so the run may be finished, interrupted or still
    training. A `Run` is path-like: pass it wherever a run directory is expected.

    `summary`, `steps`, `eval_return` and `timed_out` require a finished run. `policy`,
    `metrics()` and `episodes()` require a single seed, so select one from `seeds` first.

    Args:
        path: The run directory.
        torso: The torso factory that the run was trained with, if any. `policy` requires it.

    Attributes:
        path: The run directory.
        config: The resolved settings, from config.toml.
        seeds: One `Run` for each seed that has started.
        finished: Whether the run has written its summary.
        summary: The contents of summary.json.
        steps: The number of env steps trained, per seed.
        eval_return: The final policy's mean return with greedy actions. With several seeds, the
            interquartile mean over seeds.
        timed_out: Whether `max_seconds` stopped any seed.

    Raises:
        StorageError: `path` is not a run directory.
    """

    _cached_policy: tuple[object, Policy] | None = None  # with the version of its file

    @property
    def policy(self) -> Policy:
        """The latest saved policy.

        The same object, and so the same hidden state, is returned until the policy file changes.
        """
        from steadyrl.policy.policy import load

        file = self.path / directory.POLICY
        version = (file.stat().st_mtime_ns, file.stat().st_ino) if file.exists() else None
        if self._cached_policy is None or self._cached_policy[0] != version:
            self._cached_policy = version, load(self.path, torso=self.torso)
        return self._cached_policy[1]

    def plot(self) -> Figure:
        """Return a Matplotlib figure with the learning curve and the diagnostic panels."""
        from steadyrl.plots.charts import plot_overview

        return plot_overview(self)
