import csv
import io
import json
import math
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageColor

from steadyrl import A2C, Interrupted, Run, SettingsError, StorageError
from steadyrl.cli import main
from steadyrl.experiments import workspace
from steadyrl.experiments.candidates import Candidate, Estimate, is_significantly_better
from steadyrl.experiments.compare import compare
from steadyrl.experiments.comparison import Comparison
from steadyrl.experiments.plot import render_comparison
from steadyrl.experiments.workspace import RunResult
from steadyrl.plots.series import COLORS
from steadyrl.training import process_pool

SPECIAL_NAME = (
    "=SUM(1)|$x^$"  # a spreadsheet formula, a Markdown cell separator and invalid mathtext
)
CONTENDERS = {SPECIAL_NAME: A2C(optimizer="adam", hidden=(8,)), "dqn": "dqn"}
SMALL_SETTINGS = {
    "steps": 1000,
    "seeds": 2,
    "rate_factors": [10],
    "env_counts": [4],
    "eval_episodes": 2,
}


@pytest.fixture(scope="module", autouse=True)
def single_process():
    """The process pool has its own tests, and these runs take less time than process startup."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(process_pool, "count_cores", lambda: 1)
        yield


@pytest.fixture(scope="module")
def pendulum_comparison(tmp_path_factory):
    out = tmp_path_factory.mktemp("compared")
    return compare("Pendulum-v1", CONTENDERS, out=out, progress=False, **SMALL_SETTINGS)


def test_report_files_match_the_runs(pendulum_comparison):
    with (pendulum_comparison.path / "compare.csv").open(newline="") as file:
        a2c_row, dqn_row = csv.DictReader(file)
    (a2c_directory,) = (path for path in pendulum_comparison.path.iterdir() if path.is_dir())
    base_runs = [Run(a2c_directory / f"seed-{seed}") for seed in (0, 1)]
    high_rate_runs = [Run(a2c_directory / f"rate-x10/seed-{seed}") for seed in (0, 1)]
    four_env_run = Run(a2c_directory / "envs-4/seed-0")
    assert a2c_row["contender"] == f"'{SPECIAL_NAME}"
    for column, runs in (("score", base_runs), ("score_at_rate_x10", high_rate_runs)):
        assert float(a2c_row[column]) == pytest.approx(np.mean([run.eval_return for run in runs]))
    assert high_rate_runs[0].config.algorithm.learning_rate == pytest.approx(10 * A2C.learning_rate)
    assert four_env_run.config.algorithm.num_envs == 4
    speed = four_env_run.summary["steps_per_second"]
    assert float(a2c_row["steps_per_second_at_4_envs"]) == pytest.approx(speed)
    assert -1800 < pendulum_comparison.random_return < -900
    assert "continuous" in a2c_row["action_spaces"]
    assert (dqn_row["action_spaces"], dqn_row["seeds"], dqn_row["score"]) == ("discrete", "0", "")

    report = (pendulum_comparison.path / "compare.md").read_text("utf-8")
    assert r"| =SUM(1)\|$x^$ |" in report
    assert "dqn: discrete. It does not support this env's action space" in report
    assert (pendulum_comparison.path / "compare.png").read_bytes().startswith(b"\x89PNG")


def test_interrupted_comparison_trains_only_unfinished_runs(
    pendulum_comparison, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    job_counts = []

    def run_two_jobs(jobs, observer):
        job_counts.append(len(jobs))
        process_pool.run_jobs(jobs[:2], observer)
        if len(jobs) > 2:
            raise Interrupted("Stopped.")

    monkeypatch.setattr(workspace, "run_jobs", run_two_jobs)
    for _ in range(2):
        with pytest.raises(Interrupted, match="--out runs/Pendulum-v1-compare-1 "):
            compare("Pendulum-v1", CONTENDERS, progress=False, **SMALL_SETTINGS)
    resumed = compare("Pendulum-v1", CONTENDERS, progress=False, **SMALL_SETTINGS)
    assert job_counts == [5, 3, 1]
    assert resumed.rows[0]["score"] == pendulum_comparison.rows[0]["score"]


def test_compare_rejects_a_directory_with_other_runs(pendulum_comparison, tmp_path):
    out = Path(shutil.copytree(pendulum_comparison.path, tmp_path / "copy"))
    with pytest.raises(StorageError, match="steps = 1000, not 2000"):
        compare("Pendulum-v1", CONTENDERS, out=out, **SMALL_SETTINGS | {"steps": 2000})
    with pytest.raises(StorageError, match="runs on Pendulum-v1, not CartPole-v1"):
        compare("CartPole-v1", CONTENDERS, out=out, **SMALL_SETTINGS)
    with pytest.raises(StorageError, match="never overwritten"):
        compare("Pendulum-v1", CONTENDERS, out=tmp_path, **SMALL_SETTINGS)


def test_config_file_contender_keeps_hyperparameters_but_not_steps(
    pendulum_comparison, tmp_path, capsys
):
    config = next(pendulum_comparison.path.glob("*/seed-1/config.toml"))
    flags = "--steps 500 --seeds 1 --rate-factors none --env-counts none --threshold -1e3 --json"
    arguments = ["--contenders", str(config), "--out", str(tmp_path), *flags.split()]
    assert main(["compare", "Pendulum-v1", *arguments]) == 0
    (row,) = json.loads(capsys.readouterr().out)["contenders"]
    assert (row["contender"], row["steps"], row["threshold"]) == ("seed-1", 500, -1000)
    assert Run(tmp_path / "seed-1/seed-0").config.algorithm.hidden == (8,)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"contenders": ["a2c", "pop"]}, "Did you mean 'ppo'"),
        ({"contenders": "a2c,a2c"}, "Two contenders"),
        ({"contenders": []}, "nothing to compare"),
        ({"contenders": ["dqn:textbook"]}, "dqn has no preset"),
        ({"contenders": ["missing.toml"]}, "Cannot read"),
        ({"contenders": ["dqn"]}, "DQN needs one discrete"),
        ({"rate_factors": "0.1,-3"}, "rate_factors must be at least"),
        ({"max_seconds": 5}, "unequal numbers of steps"),
    ],
)
def test_invalid_arguments_are_rejected_before_writing(arguments, message, tmp_path):
    with pytest.raises(SettingsError, match=message):
        compare("Pendulum-v1", out=tmp_path / "out", **arguments)
    assert not list(tmp_path.iterdir())


def write_run_result(path, returns, score):
    """Write a run with 100 steps and 20 episodes per row. A `score` of None means divergence."""
    path.mkdir()
    (path / "config.toml").write_text("steps = 10000")
    rows = [f"{100 * (i + 1)},20,{x},{x}\n" for i, x in enumerate(returns)]
    (path / "metrics.csv").write_text(
        "step,episodes,episode_return,recent_return\n" + "".join(rows)
    )
    (path / "episodes.csv").write_text("step,return,length\n" + "5,-1,5\n5,1,5\n" * 10)
    if score is not None:
        (path / "summary.json").write_text(json.dumps({"eval_return": score, "train_seconds": 2}))
    return RunResult(Run(path), random_return=0.0)


def test_statistics_match_known_values_on_synthetic_curves(tmp_path):
    ramp = np.arange(1.0, 101)
    steady = [write_run_result(tmp_path / f"steady{i}", ramp, 100 + i) for i in range(4)]
    fragile = [
        write_run_result(tmp_path / "collapses", np.where(ramp <= 60, ramp, 10), 10),
        write_run_result(tmp_path / "declines", np.where(ramp <= 60, ramp, 50), 50),
        write_run_result(tmp_path / "diverges", ramp[:40], None),
        write_run_result(tmp_path / "learns", ramp, 99),
    ]
    candidates = [
        Candidate(name, "a2c", [], runs, {1: runs})
        for name, runs in (("steady", steady), ("fragile", fragile))
    ]
    comparison = Comparison(tmp_path, "env", candidates, 0.0, None)
    steady_row, fragile_row = comparison.rows
    assert comparison.threshold == 90
    assert (steady_row["score"], fragile_row["score"]) == (101.5, 30)
    assert (steady_row["steps_to_threshold"], steady_row["seeds_at_threshold"]) == (9000, 4)
    assert (fragile_row["steps_to_threshold"], fragile_row["seeds_at_threshold"]) == (None, 1)
    assert steady_row["area"] == pytest.approx(50, abs=0.3)
    assert fragile[2].area == pytest.approx(40 * 40 / 2 / 100, abs=0.3)
    assert [result.has_collapsed for result in fragile] == [True, False, True, False]
    assert (steady_row["collapse_rate"], fragile_row["collapse_rate"], fragile_row["diverged"]) == (
        0,
        0.5,
        1,
    )
    assert "Final score: steady is ahead of fragile." in str(comparison)
    assert "Area: steady is within noise of fragile." in str(comparison)


def test_plot_assigns_colors_in_directory_order(tmp_path):
    runs = [write_run_result(tmp_path / "run", np.arange(1.0, 101), 100)]
    candidates = [Candidate(name, "a2c", [], runs, {1: runs}) for name in ("Second", "first")]
    png = render_comparison(Comparison(tmp_path, "env", candidates, 0.0, None))
    legend = np.asarray(Image.open(io.BytesIO(png)).convert("RGB"))[-40:]
    first_color_x, second_color_x = (
        (legend == ImageColor.getrgb(color)).all(-1).nonzero()[1] for color in COLORS[:2]
    )
    assert second_color_x.max() < first_color_x.min()


@pytest.mark.parametrize("seeds", [3, 5, 10])
def test_significance_test_has_a_low_false_positive_rate(seeds):
    def create_estimate(values):
        return Estimate(math.nan, math.nan, math.nan, tuple(values))

    samples = np.random.default_rng(0).normal(size=(100, 2, seeds))
    # The test allows 2.5% in each direction. More than 7 in 100 has probability 1/270.
    assert (
        sum(is_significantly_better(create_estimate(a), create_estimate(b)) for a, b in samples)
        <= 7
    )
    assert is_significantly_better(
        create_estimate(samples[0, 0] + 10), create_estimate(samples[0, 1])
    ) == (seeds > 3)
    assert not is_significantly_better(
        create_estimate([500] * seeds), create_estimate([500] * seeds)
    )
