"""The matplotlib charts that notebooks, the report and the docs share."""

import io
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, MaxNLocator, NullLocator

from steadyrl.diagnostics import Finding, diagnose
from steadyrl.envs.info_metrics import SUCCESS_KEYS
from steadyrl.plots.series import (
    COLORS,
    GRID_COLOR,
    MAX_POINTS,
    MUTED_COLOR,
    TEXT_COLOR,
    compute_curve,
    format_tick,
    format_title,
    read_seed_tables,
)
from steadyrl.runs.aggregate import aggregate_seeds
from steadyrl.runs.metrics import INFO_PREFIX
from steadyrl.runs.stored import StoredRun
from steadyrl.runs.tables import Table

MAX_INFO_PANELS = 12
FINDING_COLOR = "#b91c1c"
_STYLE: Any = {
    "axes.axisbelow": True,
    "axes.edgecolor": MUTED_COLOR,
    "axes.grid": True,
    "axes.grid.axis": "y",
    "axes.labelcolor": MUTED_COLOR,
    "axes.spines.left": False,
    "axes.spines.right": False,
    "axes.spines.top": False,
    "axes.titlelocation": "left",
    "axes.titlesize": 11,
    "font.size": 9,
    "grid.color": GRID_COLOR,
    "legend.frameon": False,
    "svg.fonttype": "none",
    "text.color": TEXT_COLOR,
    "xtick.color": MUTED_COLOR,
    "ytick.color": MUTED_COLOR,
    "ytick.left": False,
}


class Panel(NamedTuple):
    """How to plot one column of metrics.csv."""

    column: str
    title: str
    caption: str
    is_log_scale: bool = False
    min_value: float = -np.inf  # lower values are clipped, so that outliers do not set the scale


RETURN_PANEL = Panel(
    "episode_return",
    "Return",
    "Lines are training episodes (sampled actions); dots are evaluations (greedy actions).",
)
DIAGNOSTIC_PANELS = (
    Panel("success_rate", "Success rate", "Lines are training episodes; dots are evaluations."),
    Panel("episode_cost", "Cost", "Lines are training episodes; dots are evaluations."),
    Panel("multiplier", "Lagrange multiplier", "The weight of the cost, relative to the reward."),
    Panel("kl", "KL per update", "How much one update changes the policy.", is_log_scale=True),
    Panel("entropy", "Entropy", "It should fall as the return rises, and not before."),
    Panel(
        "explained_variance",
        "Explained variance",
        "Near 1 for a good critic, unless returns have stopped varying.",
        min_value=-1,
    ),
    Panel("value_loss", "Critic loss", "A sustained rise means divergence.", is_log_scale=True),
    Panel("curiosity", "Intrinsic reward weight", "Nonzero while returns are uninformative."),
    Panel("shrunk", "KL-limited updates", "The fraction of updates that max_kl scaled down."),
    Panel("saturation", "Action saturation", "The fraction of action means out of bounds."),
    Panel("q_value", "Q-value", "It should converge to about the discounted return."),
    Panel(
        "temperature",
        "Temperature",
        "The entropy coefficient, tuned to hold the target entropy.",
        is_log_scale=True,
    ),
    Panel("epsilon", "Epsilon", "The scheduled probability of a random action."),
    Panel("episode_length", "Episode length", "In steps."),
)


@dataclass(frozen=True)
class Series:
    """The data to plot for one run."""

    tables: list[Table]  # one per seed
    color: str
    labeled_findings: Sequence[tuple[str, Finding]] = ()
    levels: Mapping[str, float] = field(default_factory=dict)  # see `find_levels`

    def has_data(self, panel: Panel) -> bool:
        """Return whether the panel's column has a value other than 0 and NaN."""
        return any(np.nan_to_num(table.get(panel.column, 0)).any() for table in self.tables)


def find_levels(seeds: Sequence[StoredRun]) -> dict[str, float]:
    """Return the baseline's return and the cost limit, by the column to compare with each."""
    levels = {}
    summaries = [seed.summary for seed in seeds if seed.finished]
    if summaries and (baseline := aggregate_seeds(summaries).get("baseline_return")) is not None:
        levels["episode_return"] = baseline
    if seeds and (limits := seeds[0].config.algorithm.cost_limits):
        levels["episode_cost"] = next(iter(limits.values()))
    return levels


def create_info_panels(runs: Sequence[Series]) -> list[Panel]:
    """Return panels for the first `MAX_INFO_PANELS` metrics from the env's `info`."""
    tables = (table for run in runs for table in run.tables)
    columns = dict.fromkeys(
        name for table in tables for name in table if name.startswith(INFO_PREFIX)
    )
    plotted_columns = [
        name for name in columns if name.removeprefix(INFO_PREFIX) not in SUCCESS_KEYS
    ]
    caption = "From the env's info dict, at the end of each episode."
    return [Panel(name, name, caption) for name in plotted_columns[:MAX_INFO_PANELS]]


class NotebookFigure(Figure):
    """A figure that a notebook displays exactly once, with or without pyplot."""

    def _repr_png_(self) -> bytes:
        buffer = io.BytesIO()
        self.savefig(buffer, format="png")
        return buffer.getvalue()


def use_style() -> AbstractContextManager[None]:
    """Apply the chart style within a `with` block, so that the user's `rcParams` are restored."""
    return matplotlib.rc_context(_STYLE)


def draw_panel(
    axes: Axes, panel: Panel, runs: Sequence[Series], max_points: int = MAX_POINTS
) -> None:
    """Plot one metric of several runs, and annotate the findings on that metric."""
    for run in runs:
        steps, *values = compute_curve(run.tables, panel.column, max_points)
        # Below 1e-9, KL and losses are rounding errors, and can be 0 or negative.
        iqm, low, high = np.maximum(values, 1e-9 if panel.is_log_scale else panel.min_value)
        marker = "." if len(steps) == 1 else ""
        axes.plot(steps, iqm, color=run.color, linewidth=1.6, marker=marker)
        if len(run.tables) > 1:
            axes.fill_between(steps, low, high, color=run.color, alpha=0.16, linewidth=0)
        if panel.column in run.levels:
            level = run.levels[panel.column]
            label = "Baseline" if panel is RETURN_PANEL else "Limit"
            axes.axhline(level, color=run.color, linestyle="--", linewidth=1)
            axes.annotate(label, (0.01, level), xycoords=axes.get_yaxis_transform(), va="bottom")
        eval_column = "eval_" + panel.column.removeprefix("episode_")
        if any(eval_column in table for table in run.tables):
            greedy = compute_curve(run.tables, eval_column, max_points // 4)
            style: Any = {"color": run.color, "markeredgecolor": "white", "clip_on": False}
            axes.plot(greedy.steps, greedy.iqm, "o", **style)
    if panel.is_log_scale:
        axes.set_yscale("log")
        low, high = axes.get_ylim()
        axes.set_ylim(min(low, high / 30), max(high, low * 30))  # fits two labeled powers of 10
        axes.yaxis.set_minor_locator(NullLocator())
    format_ticks(axes)
    tables = (table for run in runs for table in run.tables)
    last_step = max((table["step"].max(initial=1) for table in tables), default=1)
    axes.set_xlim(0, last_step)
    annotations = [
        (label, finding.step)
        for run in runs
        for label, finding in run.labeled_findings
        if finding.column == panel.column
    ]
    for index, (label, step) in enumerate(annotations):
        _draw_annotation(axes, label, step, index, align_right=step > last_step / 2)


def format_ticks(axes: Axes) -> None:
    for axis in (axes.xaxis, axes.yaxis):
        if axis.get_scale() == "linear":
            axis.set_major_locator(MaxNLocator(6, steps=[1, 2, 5, 10]))
        axis.set_major_formatter(FuncFormatter(lambda value, _: format_tick(value)))


def _draw_annotation(axes: Axes, label: str, step: int, index: int, align_right: bool) -> None:
    """Draw a vertical line at `step`, with a label that `index` offsets to avoid overlaps."""
    axes.axvline(step, color=FINDING_COLOR, linestyle=(0, (3, 2)), linewidth=1, clip_on=False)
    axes.annotate(
        label,
        (step, 1),
        xytext=(-5 if align_right else 5, -4 - 15 * (index % 8)),
        xycoords=axes.get_xaxis_transform(),
        textcoords="offset points",
        horizontalalignment="right" if align_right else "left",
        verticalalignment="top",
        color="white",
        fontsize=8,
        bbox={"boxstyle": "round,pad=0.25", "facecolor": FINDING_COLOR, "linewidth": 0},
    )


def plot_overview(run: StoredRun) -> Figure:
    """Plot the learning curve above the first four diagnostic panels that have data."""
    tables = read_seed_tables(run)
    findings = [(str(finding.cause), finding) for finding in diagnose(run)]
    series = Series(tables, COLORS[0], findings, find_levels(run.seeds))
    panels = [panel for panel in DIAGNOSTIC_PANELS if series.has_data(panel)][:4]
    with use_style():
        figure = NotebookFigure(figsize=(10, 5.5), layout="constrained")
        grid = figure.add_gridspec(2, max(len(panels), 1), height_ratios=(2, 1))
        axes = figure.add_subplot(grid[0, :])
        draw_panel(axes, RETURN_PANEL, [series])
        axes.set_title(format_title(run), parse_math=False, fontsize=13)
        axes.set(xlabel="Environment steps", ylabel="Return (line: sampled; dots: greedy)")
        for column, panel in enumerate(panels):
            axes = figure.add_subplot(grid[1, column])
            draw_panel(axes, panel, [series])
            axes.set_title(panel.title)
    return figure
