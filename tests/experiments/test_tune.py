import json
import math
import os
import tomllib

import optuna
import pytest

from steadyrl import Interrupted, Run, SettingsError, StorageError
from steadyrl.cli import main
from steadyrl.experiments import workspace
from steadyrl.experiments.tune import tune
from steadyrl.settings import merge_settings
from steadyrl.training import process_pool


class FakeJobRunner:
    """Replaces `run_jobs` with a synthetic score that peaks at a learning rate of 0.005."""

    def __init__(self):
        self.jobs, self.max_jobs = [], math.inf
        self.compute_score = lambda rate, seed: -abs(math.log10(rate / 0.005)) + seed / 1000

    def __call__(self, jobs, observer):
        for job in jobs:
            if len(self.jobs) >= self.max_jobs:
                raise Interrupted("Stopped.")
            self.jobs.append(job)
            score = self.compute_score(job.config.algorithm.learning_rate, job.config.run.seed)
            job.path.mkdir(parents=True)
            (job.path / "config.toml").write_text(job.config.as_toml())
            (job.path / "summary.json").write_text(json.dumps({"eval_return": score}))


@pytest.fixture
def fake_runner(monkeypatch):
    monkeypatch.setattr(workspace, "run_jobs", fake := FakeJobRunner())
    return fake


@pytest.fixture
def run_search(tmp_path):
    config = tmp_path / "start.toml"
    config.write_text("learning_rate = 0.001")

    def run_search(out="out", **options):
        return tune("CartPole-v1", config=config, out=tmp_path / out, progress=False, **options)

    return run_search


def test_search_improves_prunes_and_confirms_on_held_out_seeds(fake_runner, run_search):
    tuning = run_search(trials=20, gamma=0.97)
    saved = merge_settings(tuning.config)
    assert 0.0025 < saved.algorithm.learning_rate == tuning.changes["learning_rate"] <= 0.01
    assert tuning.confirmed
    assert {job.config.algorithm.gamma for job in fake_runner.jobs} == {0.97}
    search_seeds, confirm_seeds = [], []
    for job in fake_runner.jobs:
        seeds = confirm_seeds if "confirm" in job.path.parts else search_seeds
        seeds.append(job.config.run.seed)
    assert confirm_seeds == [3, 4, 5, 6, 7] * 2
    assert tuning.pruned > 0
    assert sorted(search_seeds) == [0] * 20 + sorted([1, 2] * (20 - tuning.pruned))


def test_default_is_saved_if_best_trial_is_worse_on_held_out_seeds(fake_runner, run_search):
    fake_runner.compute_score = lambda rate, seed: (rate != 0.001) * (1 if seed < 3 else -1)
    tuning = run_search(trials=3)
    assert tuning.changes
    assert (tuning.winner.value, tuning.default.value, tuning.confirmed) == (-1, 0, False)
    assert merge_settings(tuning.config).algorithm.learning_rate == 0.001
    assert "the default was saved" in str(tuning)


def test_interrupted_search_resumes_without_repeating_runs(fake_runner, run_search):
    uninterrupted = run_search("uninterrupted", trials=4)
    expected_job_count, fake_runner.jobs, fake_runner.max_jobs = len(fake_runner.jobs), [], 7
    with pytest.raises(Interrupted, match="--out"):
        run_search(trials=4)
    fake_runner.max_jobs = math.inf
    assert run_search(trials=4).changes == uninterrupted.changes
    assert len(fake_runner.jobs) == expected_job_count
    assert run_search(trials=6).trials == 6


@pytest.mark.parametrize("storage", ["sqlite:///{}/shared.db", "{}/shared.journal"])
def test_second_machine_adds_trials_to_a_shared_study(storage, fake_runner, run_search, tmp_path):
    options = {"storage": storage.format(tmp_path), "seeds": 1, "confirm_seeds": 1}
    run_search("first", trials=3, **options)
    assert run_search("second", trials=5, **options).trials == 5
    trial_jobs = [job for job in fake_runner.jobs if "confirm" not in job.path.parts]
    assert [job.path.parts[-3] for job in trial_jobs] == ["first"] * 3 + ["second"] * 2
    assert len({job.config.algorithm for job in trial_jobs}) == 5
    with pytest.raises(StorageError, match="steps = 100000, not 500"):
        run_search("third", steps=500, **options)


def test_storage_that_is_not_a_journal_is_rejected_and_unchanged(fake_runner, run_search, tmp_path):
    (notes := tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(StorageError, match="not an Optuna journal"):
        run_search(storage=notes)
    assert notes.read_text() == "mine"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"trials": 0}, "trials must be at least 1"),
        ({"objective": "finale"}, "Did you mean 'final'"),
        ({"search": {"gama": [0.9]}}, "Did you mean 'gamma'"),
        ({"search": "gamma=[0.9,2]"}, "gamma must be at most 1"),
        ({"search": "gamma=0.9"}, r"gamma=\[A,B\]"),
        ({"search": {"gama": []}}, "list of choices"),
        ({"search": {}}, "search space is empty"),
    ],
)
def test_invalid_arguments_are_rejected_before_writing(options, message, run_search, tmp_path):
    with pytest.raises(SettingsError, match=message):
        run_search(**options)
    assert not (tmp_path / "out").exists()


def test_tune_command_writes_a_config_that_reproduces_the_result(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(process_pool, "count_cores", lambda: 1)
    monkeypatch.chdir(tmp_path)
    verbosity = optuna.logging.get_verbosity()
    (tmp_path / "start.toml").write_text('optimizer = "adam"\nlearning_rate = 1e-7')
    flags = "--config start.toml --steps 10k --trials 6 --seeds 1 --confirm-seeds 1 --json"
    arguments = [*flags.split(), "--objective", "area", "--search", "learning_rate=[0.003]"]
    assert main(["tune", "CartPole-v1", *arguments, "--out", "tuned"]) == 0
    result = json.loads(capsys.readouterr().out)
    assert result["changes"] == {"learning_rate": 0.003}
    assert result["winner"]["value"] > 1.5 * result["default"]["value"]
    assert tomllib.loads((tmp_path / result["config"]).read_text())["env"] == "CartPole-v1"
    assert optuna.logging.get_verbosity() == verbosity

    assert main(["train", "--config", result["config"], "--seed", "1", "--out", "again"]) == 0
    (confirmed,) = tmp_path.glob("tuned/confirm/trial-*/seed-1")
    assert Run("again").eval_return == Run(confirmed).eval_return


def test_search_result_is_independent_of_core_count(fake_runner, run_search, monkeypatch):
    expected = run_search("two", trials=16)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(32))
    actual = run_search("many", trials=16)
    assert (actual.changes, actual.pruned) == (expected.changes, expected.pruned)
    assert actual.pruned > 0


def test_search_resumes_after_partial_line_stale_lock_and_move(fake_runner, run_search, tmp_path):
    fake_runner.max_jobs = 7
    with pytest.raises(Interrupted):
        run_search(trials=4)
    moved_directory = (tmp_path / "out").rename(tmp_path / "moved")
    with (moved_directory / "study.journal").open("a") as journal:
        journal.write('{"op_code":4,"wor')
    (moved_directory / "study.journal.lock").symlink_to("out/study.journal")
    fake_runner.max_jobs = math.inf
    assert run_search("moved", trials=4).trials == 4
    assert len(list(moved_directory.glob("trial-*"))) == 4
    assert run_search("moved", trials=5).trials == 5
