"""Draws curve.png with Pillow: every run ends with it, and matplotlib takes ten times as long."""

import io
import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageColor, ImageDraw, ImageFont

from steadyrl.console import format_number
from steadyrl.plots.series import (
    COLORS,
    GRID_COLOR,
    MUTED_COLOR,
    TEXT_COLOR,
    Curve,
    compute_curve,
    format_tick,
    format_title,
    read_seed_tables,
)
from steadyrl.runs.stored import StoredRun
from steadyrl.storage import write_atomically

CURVE_FILE = "curve.png"
WIDTH, HEIGHT = 880, 480
LEFT, TOP, RIGHT, BOTTOM = 76, 84, WIDTH - 32, HEIGHT - 60
SUPERSAMPLING = 2  # Pillow does not antialias lines, so they are drawn larger and downscaled
SAMPLED_COLOR, GREEDY_COLOR = COLORS[:2]


class _Viewport(NamedTuple):
    """The axis limits, which map steps and returns to pixels."""

    last_step: float
    low: float
    high: float

    def to_x(self, step: float) -> float:
        return LEFT + (RIGHT - LEFT) * step / self.last_step

    def to_y(self, value: float) -> float:
        return BOTTOM - (BOTTOM - TOP) * (value - self.low) / (self.high - self.low)

    def to_supersampled_points(
        self, steps: NDArray[np.float64], values: NDArray[np.float64]
    ) -> list[tuple[float, float]]:
        return [
            (SUPERSAMPLING * self.to_x(step), SUPERSAMPLING * self.to_y(value))
            for step, value in zip(steps.tolist(), values.tolist(), strict=True)
        ]


def save_curve(run: StoredRun) -> None:
    """Write the learning curve of one or several seeds to the run directory."""
    tables = read_seed_tables(run)
    sampled, greedy = compute_curve(tables, "episode_return"), compute_curve(tables, "eval_return")
    summary = run.summary if run.finished else {}
    # A baseline replaces the random policy, whose return would compress the axis.
    label, key = "Baseline", "baseline_return"
    if summary.get(key) is None:
        label, key = "Random baseline", "random_return"
    level = summary.get(key)
    values = np.concatenate([sampled.low, sampled.high, greedy.iqm])
    if level is not None:
        values = np.append(values, level)
    low, high = (values.min(), values.max()) if len(values) else (0.0, 1.0)
    margin = max(0.05 * (high - low), 1e-4 * abs(high)) if high > low else max(abs(high) / 10, 1)
    last_step = max((table["step"].max(initial=1) for table in tables), default=1)
    viewport = _Viewport(last_step, low - margin, high + margin)
    has_eval_env = run.config.run.has_eval_env
    image = _draw_lines(viewport, sampled, greedy, level, has_eval_env)
    image = image.reduce(SUPERSAMPLING)
    seed_note = f"{len(tables)} seeds: interquartile mean, min to max" if len(tables) > 1 else ""
    _draw_labels(image, viewport, format_title(run), seed_note, label, level, has_eval_env)
    buffer = io.BytesIO()
    image.save(buffer, "PNG", compress_level=1)
    write_atomically(run.path / CURVE_FILE, buffer.getvalue())


def compute_ticks(low: float, high: float) -> list[float]:
    """Return about five round numbers from `low` to `high`."""
    min_spacing = (high - low) / 7
    unit = 10 ** math.floor(math.log10(min_spacing))
    spacing = next(unit * factor for factor in (1, 2, 5, 10) if unit * factor >= min_spacing)
    indices = range(math.ceil(low / spacing), math.floor(high / spacing) + 1)
    return [spacing * index for index in indices]


def _draw_lines(
    viewport: _Viewport,
    sampled: Curve,
    greedy: Curve,
    level: float | None,
    has_eval_env: bool,
) -> Image.Image:
    """Return a supersampled image of the grid, the curves and the legend's markers."""
    scale = SUPERSAMPLING
    image = Image.new("RGB", (scale * WIDTH, scale * HEIGHT), "white")
    draw = ImageDraw.Draw(image, "RGBA")

    def draw_horizontal(left: float, right: float, y: float, color: str, width: int = 1) -> None:
        coordinates = (left, round(y), right, round(y))
        draw.line([scale * coordinate for coordinate in coordinates], color, scale * width)

    for value in compute_ticks(viewport.low, viewport.high):
        draw_horizontal(LEFT, RIGHT, viewport.to_y(value), GRID_COLOR)
    draw_horizontal(LEFT, RIGHT, BOTTOM, MUTED_COLOR)
    if level is not None:
        for left in range(LEFT, RIGHT - 6, 12):  # a dashed line
            draw_horizontal(left, left + 6, viewport.to_y(level), MUTED_COLOR)
    greedy_points = viewport.to_supersampled_points(greedy.steps, greedy.iqm)
    if has_eval_env:
        draw.line(greedy_points, GREEDY_COLOR, scale + 1, joint="curve")
    low_points, iqm_points, high_points = (
        viewport.to_supersampled_points(sampled.steps, values)
        for values in (sampled.low, sampled.iqm, sampled.high)
    )
    if len(sampled.steps) > 1:
        draw.polygon(low_points + high_points[::-1], (*ImageColor.getrgb(SAMPLED_COLOR), 45))
        draw.line(iqm_points, SAMPLED_COLOR, 2 * scale + 1, joint="curve")
    else:
        for point in iqm_points:
            draw.circle(point, 3 * scale, SAMPLED_COLOR)
    for point in greedy_points:
        draw.circle(point, 5.5 * scale, GREEDY_COLOR, "white", scale)
    draw_horizontal(LEFT, LEFT + 18, 62, SAMPLED_COLOR, 3)
    draw.circle((scale * (LEFT + 220), scale * 62), 4.5 * scale, GREEDY_COLOR)
    return image


def _draw_labels(
    image: Image.Image,
    viewport: _Viewport,
    title: str,
    seed_note: str,
    level_label: str,
    level: float | None,
    has_eval_env: bool,
) -> None:
    draw = ImageDraw.Draw(image)
    title_font, font = ImageFont.load_default(21), ImageFont.load_default(14)
    draw.text((LEFT, 30), " ".join(title.split()), TEXT_COLOR, title_font, "lm")
    draw.text((LEFT + 26, 62), "Training return (sampled)", MUTED_COLOR, font, "lm")
    eval_label = "Evaluation env (greedy)" if has_eval_env else "Evaluation (greedy)"
    draw.text((LEFT + 232, 62), eval_label, MUTED_COLOR, font, "lm")
    if level is not None:
        text = f"{level_label}: {format_number(level)}"
        draw.text((RIGHT, viewport.to_y(level) - 4), text, MUTED_COLOR, font, "rb")
    draw.text((RIGHT, 62), seed_note, MUTED_COLOR, font, "rm")
    for value in compute_ticks(viewport.low, viewport.high):
        draw.text((LEFT - 10, viewport.to_y(value)), format_tick(value), MUTED_COLOR, font, "rm")
    for step in compute_ticks(0, viewport.last_step):
        draw.text((viewport.to_x(step), BOTTOM + 16), format_tick(step), MUTED_COLOR, font, "mm")
    draw.text(((LEFT + RIGHT) / 2, BOTTOM + 40), "Environment steps", MUTED_COLOR, font, "mm")
