import io
import math

import matplotlib
import numpy as np
import pytest
from PIL import Image, ImageColor

from steadyrl.plots import learning_curve
from steadyrl.plots.learning_curve import save_curve
from steadyrl.plots.series import compute_curve, format_tick


def create_table(returns, episodes=1):
    returns = np.array(returns, float)
    steps = 10.0 * np.arange(1, len(returns) + 1)
    return {"step": steps, "episode_return": returns, "episodes": episodes * np.ones(len(returns))}


def test_downsampling_weights_rows_by_episode_count():
    curve = compute_curve(
        [create_table([0, 10, 4, math.nan], np.array([9, 1, 2, 0]))], "episode_return", max_points=2
    )
    assert curve.steps.tolist() == [20, 30] and curve.iqm.tolist() == [1, 4]


def test_band_spans_all_seeds_and_iqm_ignores_outlier():
    curve = compute_curve([create_table([x, x]) for x in (-100, 2, 4, 9)], "episode_return")
    assert (curve.low[0], curve.iqm[0], curve.high[0]) == (-100, 3, 9)


def test_seed_is_interpolated_across_gaps_but_not_extrapolated():
    curve = compute_curve(
        [create_table([0, 0, 0, 0]), create_table([2, math.nan, 6])], "episode_return", max_points=4
    )
    assert curve.high.tolist() == [2, 4, 6, 0]


def test_ticks_are_round_numbers_at_any_scale():
    large_labels = list(map(format_tick, learning_curve.compute_ticks(-1.7e6, 1e5)))
    assert large_labels == ["-1.5M", "-1M", "-500k", "0"]
    small_labels = list(map(format_tick, learning_curve.compute_ticks(0.05, 0.62)))
    assert small_labels[::2] == ["0.1", "0.3", "0.5"]


def measure_line_height(run, progress):
    """Return the line's relative height in curve.png, at the fraction `progress` of the run."""
    pixels = np.asarray(Image.open(run.path / "curve.png"))
    x = round(learning_curve.LEFT + progress * (learning_curve.RIGHT - learning_curve.LEFT))
    column = pixels[learning_curve.TOP : learning_curve.BOTTOM, x]
    is_line = (column == ImageColor.getrgb(learning_curve.SAMPLED_COLOR)).all(1)
    return 1 - np.flatnonzero(is_line).mean() / len(column)


def test_curve_png_plots_training_return(write_synthetic_run):
    run = write_synthetic_run(noise=0, episode_return=lambda t: -np.abs(t - 0.5))
    save_curve(run)
    heights = [measure_line_height(run, progress) for progress in (0.25, 0.5, 0.9)]
    assert heights == pytest.approx([0.5, 0.95, 0.23], abs=0.02)


def test_curve_png_plots_iqm_of_seeds(write_synthetic_seeds):
    run = write_synthetic_seeds("all", [{"noise": 0, "episode_return": x} for x in (0, 0, 30)])
    save_curve(run)
    assert measure_line_height(run, 0.5) == pytest.approx(0.35, abs=0.02)


@pytest.mark.parametrize(
    "overrides",
    [{"rows": 0}, {"rows": 1}, {"episode_return": 0, "noise": 0}, {"episode_return": 1e30}],
)
def test_curve_png_handles_empty_and_constant_runs(write_synthetic_run, overrides):
    run = write_synthetic_run(**overrides)
    save_curve(run)
    with Image.open(run.path / "curve.png") as image:
        assert image.size == (learning_curve.WIDTH, learning_curve.HEIGHT)


def test_plot_annotates_findings_and_renders_in_notebook(write_synthetic_run):
    figure = write_synthetic_run(kl=0.5, settings={"env": r"$\notmath$-v0"}).plot()
    annotations = {
        axes.get_title("left"): [text.get_text() for text in axes.texts] for axes in figure.axes
    }
    assert annotations["KL per update"] == ["updates too large"]
    assert annotations[r"A2C on $\notmath$-v0"] == []
    assert Image.open(io.BytesIO(figure._repr_png_())).size == (1000, 550)
    assert matplotlib.rcParams["axes.spines.top"], "plot() must restore the user's rcParams"
