"""compare.png: learning curves, final scores, the learning rate sweep and throughput."""

import io
import itertools
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter

from steadyrl.experiments.candidates import Candidate
from steadyrl.experiments.comparison import Comparison
from steadyrl.experiments.workspace import get_curve_steps, to_directory_name
from steadyrl.plots.charts import use_style
from steadyrl.plots.series import COLORS, MUTED_COLOR, format_tick
from steadyrl.runs.aggregate import compute_iqm

# Candidates often tie, and hollow markers of different shapes stay visible when they overlap.
MARKERS = "osD^vP"


def render_comparison(comparison: Comparison) -> bytes:
    """Return the comparison's figure as the content of a PNG file."""
    candidates, png = comparison.trained_candidates, io.BytesIO()
    # Colors follow the order of the directories, as in a report that embeds this figure.
    directory_names = sorted(to_directory_name(candidate.name) for candidate in candidates)
    colors = dict(zip(directory_names, itertools.cycle(COLORS)))
    with use_style(), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # the font may lack a name's glyphs
        figure = Figure(figsize=(10, 6.6), layout="constrained")
        (curve_axes, score_axes), (rate_axes, speed_axes) = figure.subplots(2, 2)
        handles = []
        for index, (candidate, marker) in enumerate(zip(candidates, itertools.cycle(MARKERS))):
            color = colors[to_directory_name(candidate.name)]
            style: dict[str, Any] = {"color": color, "marker": marker, "markerfacecolor": "none"}
            _plot_learning_curve(curve_axes, candidate, color)
            _plot_final_score(score_axes, candidate, index, color)
            scores, speeds = candidate.get_rate_scores(), candidate.get_speeds()
            rate_axes.plot(list(scores), [score.value for score in scores.values()], **style)
            handles += speed_axes.plot(list(speeds), list(speeds.values()), **style)

        names = [_escape_mathtext(candidate.name) for candidate in candidates]
        curve_axes.set(title="Training return (band: lowest to highest seed)", xlabel="steps")
        score_axes.set(title="Final greedy score (dots: seeds; bar: 95% interval)")
        short_names = [name if len(name) <= 14 else f"{name[:13]}…" for name in names]
        score_axes.set_xticks(range(len(names)), short_names)
        score_axes.set_xlim(-0.6, len(names) - 0.4)
        rate_axes.set(title="Final score by learning rate", xlabel="learning rate factor")
        speed_axes.set(title="Steps per second", xlabel="envs")
        speed_axes.set_ylim(bottom=0)
        _set_log_ticks(rate_axes, sorted(candidates[0].runs_by_rate_factor))
        _set_log_ticks(speed_axes, comparison.env_counts)
        for axes in (curve_axes, score_axes, rate_axes):
            reference_lines = [
                axes.axhline(
                    comparison.threshold, color=MUTED_COLOR, linewidth=0.8, linestyle="--"
                ),
                axes.axhline(
                    comparison.random_return, color=MUTED_COLOR, linewidth=1, linestyle=":"
                ),
            ]
        for axis in (curve_axes.xaxis, *(axes.yaxis for axes in figure.axes)):
            axis.set_major_formatter(FuncFormatter(lambda value, _: format_tick(value)))
        figure.suptitle(_escape_mathtext(comparison.env), x=0.01, ha="left", fontweight="bold")
        labels = [*names, "threshold", "random policy"]
        figure.legend([*handles, *reference_lines], labels, loc="outside lower center", ncols=6)
        figure.savefig(png, format="png", dpi=120)
    return png.getvalue()


def _plot_learning_curve(axes: Axes, candidate: Candidate, color: str) -> None:
    steps, curves = get_curve_steps(candidate.runs[0].run.config.run.steps), candidate.curves
    axes.plot(steps, compute_iqm(curves), color=color, linewidth=1.6)
    axes.fill_between(steps, curves.min(1), curves.max(1), color=color, alpha=0.14, linewidth=0)


def _plot_final_score(axes: Axes, candidate: Candidate, index: int, color: str) -> None:
    score = candidate.score
    offsets = np.linspace(-0.3, -0.1, len(score.seeds))
    axes.plot(index + offsets, score.seeds, ".", color=color, alpha=0.6)
    axes.vlines(index + 0.1, score.low, score.high, color=color, linewidth=2)
    axes.plot(index + 0.1, score.value, "o", color=color)


def _set_log_ticks(axes: Axes, values: Sequence[float]) -> None:
    axes.set_xscale("log")
    axes.set_xticks(values, [f"{value:g}" for value in values])
    axes.minorticks_off()


def _escape_mathtext(text: str) -> str:
    return text.replace("$", r"\$")
