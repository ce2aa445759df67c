"""Trains and plots the runs for the figures in README.md and docs/pitfalls.md.

    python benchmarks/pictures.py

It prints the scores and findings that those pages quote. Finished runs are reused.
"""

import argparse
import contextlib
import dataclasses
import shlex
import shutil
from pathlib import Path

from matplotlib.figure import Figure

import steadyrl
from steadyrl import cli
from steadyrl.diagnostics import diagnose
from steadyrl.diagnostics.history import RunHistory
from steadyrl.plots import charts
from steadyrl.plots.series import COLORS, compute_curve, read_seed_tables

IMAGES = Path(__file__).resolve().parent.parent / "docs" / "images"
GOOD_COLOR, BAD_COLOR = COLORS[:2]
COMPARISON_COMMAND = "steadyrl train CartPole-v1 --steps 200k --seeds 20 --eval-every 200k"
# Each pitfall, the arguments that induce it, and the metrics.csv column that reveals it.
PITFALLS = {
    "noisy-advantages": ("CartPole-v1 --critic-learning-rate 1e-7", "value_loss"),
    "unbounded-updates": ("CartPole-v1 --learning-rate 1 --max-kl inf --no-decay", "kl"),
    "little-exploration": ("MountainCarContinuous-v0 --log-std -4", "entropy"),
}


def load_or_train(command, out):
    if not (Path(out) / "summary.json").exists():
        shutil.rmtree(out, ignore_errors=True)
        if cli.main([*shlex.split(command)[1:], "--out", out]):
            raise SystemExit(f"{command} failed")
    return steadyrl.Run(out)


def format_scores(run):
    seed_returns = [seed.eval_return for seed in run.seeds]
    low, high = min(seed_returns), max(seed_returns)
    return f"greedy score {run.eval_return:.0f} (seeds from {low:.0f} to {high:.0f})"


def plot_textbook_vs_default():
    figure = Figure(figsize=(10, 3.6), layout="constrained")
    variants = (("textbook", "Textbook A2C", BAD_COLOR), ("default", "steadyrl's A2C", GOOD_COLOR))
    for axes, (preset, name, color) in zip(
        figure.subplots(1, 2, sharey=True), variants, strict=True
    ):
        run = load_or_train(f"{COMPARISON_COMMAND} --preset {preset}", f"runs/{preset}")
        tables = read_seed_tables(run)
        collapsed_count = sum(RunHistory(seed).collapse is not None for seed in run.seeds)
        print(f"{name}: {format_scores(run)}; {collapsed_count} of {len(tables)} seeds collapsed")
        for table in tables:
            axes.plot(
                *compute_curve([table], "episode_return")[:2], color=color, alpha=0.25, lw=0.7
            )
        axes.plot(*compute_curve(tables, "episode_return")[:2], color=color, lw=2.4)
        charts.format_ticks(axes)
        axes.set_title(f"{name}: final greedy score {run.eval_return:.0f}")
        axes.set(xlabel="Environment steps", xlim=(0, run.steps), ylim=(0, 520))
    figure.axes[0].set_ylabel("Training return on CartPole-v1, 20 seeds")
    figure.savefig(IMAGES / "textbook-vs-default.png", dpi=130)


def plot_pitfall(name, flags, column):
    command = f"steadyrl train {flags} --seeds 3"
    faulty_run = load_or_train(command, f"runs/{name}")
    findings = diagnose(faulty_run)
    fixed_run = load_or_train(findings[0].command, f"runs/{name}-cured")
    print(f"\n$ {command} --out runs/{name}", format_scores(faulty_run), *findings, sep="\n")
    print(
        f"After the first command: {format_scores(fixed_run)}; {len(diagnose(fixed_run))} findings"
    )

    marks = [(str(findings[0].cause), dataclasses.replace(findings[0], column=column))]
    series = [
        charts.Series(read_seed_tables(faulty_run), BAD_COLOR, marks),
        charts.Series(read_seed_tables(fixed_run), GOOD_COLOR),
    ]
    panels = [
        charts.RETURN_PANEL,
        *(panel for panel in charts.DIAGNOSTIC_PANELS if panel.column == column),
    ]
    figure = Figure(figsize=(10, 3.2), layout="constrained")
    for axes, panel in zip(figure.subplots(1, 2), panels, strict=True):
        charts.draw_panel(axes, panel, series)
        axes.set_title(panel.title)
        axes.set_xlabel("Environment steps")
    labels = ["Provoked", "After the doctor's command"]
    figure.legend(figure.axes[1].lines[:2], labels, loc="outside upper right", ncols=2)
    figure.savefig(IMAGES / f"{name}.png", dpi=110)


def main():
    parser = argparse.ArgumentParser(description=__doc__.split("\n")[0])
    parser.add_argument("--out", type=Path, default=Path("benchmarks/results/pictures"))
    output_directory = parser.parse_args().out
    output_directory.mkdir(parents=True, exist_ok=True)
    with contextlib.chdir(output_directory), charts.use_style():
        plot_textbook_vs_default()
        for name, (flags, column) in PITFALLS.items():
            plot_pitfall(name, flags, column)


if __name__ == "__main__":
    main()
