"""Downsampled metric curves with a band across seeds, and the styling that all plots share."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from steadyrl.runs.aggregate import compute_iqm
from steadyrl.runs.stored import StoredRun
from steadyrl.runs.tables import Table

MAX_POINTS = 100
# The first six are from Okabe and Ito's palette, which color-blind readers can distinguish.
COLORS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#7a5195", "#6b7280")
TEXT_COLOR, MUTED_COLOR, GRID_COLOR = "#1f2937", "#6b7280", "#e5e7eb"


class Curve(NamedTuple):
    """The interquartile mean (IQM), minimum and maximum of a metric across seeds."""

    steps: NDArray[np.float64]
    iqm: NDArray[np.float64]
    low: NDArray[np.float64]
    high: NDArray[np.float64]


def read_seed_tables(run: StoredRun) -> list[Table]:
    return [seed.metrics() for seed in run.seeds]


def compute_curve(tables: Sequence[Table], column: str, max_points: int = MAX_POINTS) -> Curve:
    """Average `column` over at most `max_points` equal bins of steps, then aggregate the seeds.

    `tables` has one table per seed. The curve is empty if none has a finite value in `column`.
    """
    logged_tables = [table for table in tables if np.isfinite(table.get(column, np.nan)).any()]
    if not logged_tables:
        return Curve(*np.empty((4, 0)))
    bin_width = max(table["step"][-1] for table in logged_tables) / max_points
    all_bins = np.arange(max_points + 1)
    last_steps, seed_curves = np.zeros(max_points + 1), []
    for table in logged_tables:
        is_finite = np.isfinite(table[column])
        steps, values = table["step"][is_finite], table[column][is_finite]
        weights = (
            table["episodes"][is_finite] if column == "episode_return" else np.ones(len(steps))
        )
        bins = np.minimum(np.ceil(steps / bin_width), max_points).astype(int)
        np.maximum.at(last_steps, bins, steps)
        used_bins = np.flatnonzero(np.bincount(bins))  # np.unique would import numpy.ma
        weighted_sums = np.bincount(bins, weights * values)[used_bins]
        means = weighted_sums / np.bincount(bins, weights)[used_bins]
        # Seeds differ in length, and in the bins in which an episode ended.
        seed_curves.append(np.interp(all_bins, used_bins, means, left=np.nan, right=np.nan))
    has_data = last_steps > 0
    bin_values = [values[~np.isnan(values)] for values in np.transpose(seed_curves)[has_data]]
    statistics = [(compute_iqm(values), values.min(), values.max()) for values in bin_values]
    return Curve(last_steps[has_data], *np.transpose(statistics))


def format_tick(value: float) -> str:
    """Format a tick label, such as 0.5, 250k or 1.5M."""
    for unit, suffix in ((1e9, "B"), (1e6, "M"), (1e3, "k")):
        if unit <= abs(value) < 1e12:
            return f"{value / unit:.6g}{suffix}"
    return f"{value + 0.0:.6g}"  # adding 0.0 converts -0 to 0


def format_title(run: StoredRun) -> str:
    return f"{run.config.run.algo.upper()} on {run.env_name}"
