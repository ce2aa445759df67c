import json
import math
import re
import shlex
import subprocess
import sys

import numpy as np
import pytest

from steadyrl.cli import main
from steadyrl.cli.commands import build_parser
from steadyrl.diagnostics import Cause, diagnose, fixes, returns
from steadyrl.diagnostics.history import RunHistory
from steadyrl.settings import A2C, ALGORITHMS, merge_settings
from steadyrl.storage import save_tensors


def interpolate(*points):
    """Return a piecewise linear column through `points`, each a (progress, value) pair."""
    return lambda progress: np.interp(progress, *zip(*points, strict=True))


def get_causes(run):
    return [finding.cause for finding in diagnose(run)]


def parse_command(command):
    """Return the name of the subcommand's function and its options."""
    program, *arguments = shlex.split(command)
    assert program == "steadyrl"
    options = build_parser().parse(arguments)
    return options.pop("command").__name__, options


def apply_first_fix(run):
    """Return the algorithm settings that the first finding's command would train with."""
    return merge_settings(**parse_command(diagnose(run)[0].command)[1]).algorithm


COLLAPSING_RETURN = interpolate((0.02, 20), (0.3, 200), (0.6, 200), (0.63, 30))
RISING_RETURN = interpolate((0.02, 20), (1, 200))
COLLAPSING_ENTROPY = interpolate((0.01, 0.69), (0.2, 0.001))
BIASED_CRITIC = {"explained_variance": 0.3, "advantage_scale": 0.7}
UNEXPLAINED_VARIANCE = {"explained_variance": 0, "advantage_scale": 0.5}
TINY_UPDATES = {"kl": 1e-8, "episode_return": 20, "entropy": 0.69}
CONSTANT_RETURN = {"episode_return": -200, "noise": 0}
FROZEN_CRITIC = {"settings": {"critic_learning_rate": 1e-7}}
LOW_ENTROPY = -6  # of a two-dimensional Gaussian with std 0.012
LONG_EPISODE_SUMMARY = {"eval_return": 1, "eval_length": 50_000, "eval_capped": 0}

# The expected first finding, and the keyword arguments of `write_synthetic_run`.
FAILING_RUNS = [
    (Cause.COLLAPSE, {"episode_return": COLLAPSING_RETURN}),
    (Cause.LARGE_UPDATES, {"kl": 0.5}),
    (Cause.SMALL_UPDATES, TINY_UPDATES),
    (
        Cause.DIVERGED_CRITIC,
        {"advantage_scale": interpolate((0.5, 0.2), (1, 100)), "target_scale": 200},
    ),
    (Cause.WEAK_CRITIC, BIASED_CRITIC | {"settings": {"level_rate": 0}}),
    (Cause.WEAK_CRITIC, UNEXPLAINED_VARIANCE | FROZEN_CRITIC),
    (Cause.WEAK_CRITIC, UNEXPLAINED_VARIANCE | {"settings": {"critic_learning_rate": 30}}),
    (Cause.WEAK_CRITIC, FROZEN_CRITIC | {"advantage_scale": interpolate((0.25, 0.5), (0.3, 0.2))}),
    (Cause.WEAK_CRITIC, UNEXPLAINED_VARIANCE | {"episode_return": 20}),
    (Cause.LOST_ENTROPY, {"entropy": COLLAPSING_ENTROPY, "episode_return": 20}),
    (Cause.LOST_ENTROPY, {"continuous": True, "entropy": LOW_ENTROPY}),
    (
        Cause.LOST_ENTROPY,
        {"entropy": interpolate((0.01, 0.69), (0.05, 0.001)), "episode_return": RISING_RETURN},
    ),
    (Cause.SATURATED, {"continuous": True, "saturation": 0.95, "episode_return": 20}),
    (Cause.SATURATED, {"continuous": True, "entropy": 7}),
    (Cause.NO_REWARD, {"episode_return": 0, "noise": 0, "rewarded": 0}),
    (Cause.NO_REWARD, CONSTANT_RETURN | UNEXPLAINED_VARIANCE),
    (
        Cause.NO_EPISODE,
        {"episodes": 0, "episode_return": math.nan, "summary": LONG_EPISODE_SUMMARY},
    ),
    (Cause.SHORT_HORIZON, {"episode_length": 1000, "late_reward": 0.002}),
    (Cause.NO_REWARD, CONSTANT_RETURN | {"rows": 10, "episode_return": np.r_[[-200] * 9, -150]}),
    (Cause.NO_REWARD, CONSTANT_RETURN | {"episode_return": np.resize([-200] * 19 + [-199], 100)}),
    # Three consecutive high rows are noise, not a peak followed by a collapse.
    (Cause.RANDOM, {"episode_return": np.r_[[0, 2] * 25, [3] * 3, [0, 2] * 23, 0], "noise": 0}),
    (Cause.RANDOM, {"episode_return": 20}),
    (Cause.GREEDY_GAP, {"summary": {"eval_return": 30}}),
    (Cause.GREEDY_GAP, {"summary": {"eval_return": 900}}),
    (Cause.GREEDY_GAP, {"episode_return": RISING_RETURN, "summary": {"eval_return": -100}}),
    (Cause.IMPROVING, {"episode_return": RISING_RETURN}),
    # The curve flattens only as much as the learning rate decays.
    (Cause.IMPROVING, {"episode_return": lambda t: 20 + 180 * t * (2 - t)}),
    # The initial episodes are high outliers, but the trend is positive.
    (
        Cause.IMPROVING,
        {"episode_return": interpolate((0.02, 60), (0.03, 20), (1, 100)), "noise": 60},
    ),
    (Cause.WEAK_CRITIC, BIASED_CRITIC | CONSTANT_RETURN | {"settings": {"level_rate": 0}}),
    (
        Cause.IMPROVING,
        BIASED_CRITIC | {"episode_return": RISING_RETURN, "summary": {"reward_threshold": 475}},
    ),
    (Cause.IMPROVING, {"episode_return": RISING_RETURN, "summary": {"eval_return": 30}}),
]
HEALTHY_RUNS = {
    "default": {},
    "continuous": {"continuous": True},
    "entropy converged within the first row": {"kl": 2e-6, "entropy": 0.3},
    "std converged within the first row": {"continuous": True, "kl": 2e-6, "entropy": 0.5},
    "small early dip": {
        "episode_return": interpolate((0.02, 20), (0.05, 45), (0.1, 45), (0.15, 20), (0.3, 200))
    },
    "sparse rewards that normalization amplifies": {
        "rewarded": 0.001,
        "advantage_scale": 8,
        "target_scale": 20,
    },
    "plateau in the second half": {
        "episode_return": interpolate((0.3, 20), (0.6, 200)),
        "noise": 1,
    },
    "noisy returns": {"noise": 80},
    "solved with near-constant value targets": {
        "explained_variance": -3,
        "target_scale": interpolate((0.1, 0.5), (0.3, 0.005)),
        "advantage_scale": interpolate((0.1, 0.2), (0.3, 0.01)),
    },
    "critic with too few updates": BIASED_CRITIC | {"settings": {"rollout": 256, "shared": True}},
    "biased critic with default settings": BIASED_CRITIC,
    "low critic learning rate with a good fit": {"settings": {"critic_learning_rate": 1e-5}},
    "unpredictable rewards": UNEXPLAINED_VARIANCE | {"settings": {"gae_lambda": 0.8}},
    "deterministic after convergence": {
        "episode_return": interpolate((0.02, 20), (0.1, 200)),
        "entropy": COLLAPSING_ENTROPY,
        "kl": interpolate((0, 1e-3), (0.05, 1e-9)),
    },
    "optimal bang-bang control": {"continuous": True, "saturation": 1},
    "solved despite large KL": {"kl": 0.5, "summary": {"reward_threshold": 195}},
    "return rises only from decaying exploration": {
        "episode_return": RISING_RETURN,
        "eval_return": 200,
    },
    "stopped by stop_at": {"episode_return": RISING_RETURN, "summary": {"stopped_by": "stop_at"}},
    "fine-tuned from a converged policy": {
        "episode_return": 200,
        "settings": {"start_from": "earlier"},
    },
    "improving with steps remaining": {"episode_return": RISING_RETURN, "summary": None},
    "KL within PPO's higher limit": {"kl": 0.2, "settings": {"algo": "ppo"}},
    "unfinished with no completed episode": {
        "episodes": 0,
        "episode_return": math.nan,
        "summary": None,
    },
}


@pytest.mark.parametrize(("cause", "overrides"), FAILING_RUNS)
def test_first_finding_has_expected_cause_and_valid_command(write_synthetic_run, cause, overrides):
    finding = diagnose(write_synthetic_run(**overrides))[0]
    assert finding.cause == cause
    assert re.search(r"\d,\d{3}|exactly", finding.evidence) and "nan" not in finding.evidence
    _, options = parse_command(finding.command)
    original = merge_settings("run/config.toml")
    assert options.pop("config", None) == "run/config.toml" or options.pop("run") == "run"
    assert merge_settings("run/config.toml", **options) != original


def test_every_cause_has_a_test_case():
    """The tests of evaluation, controllers, constraints and entities check these on real runs."""
    tested_elsewhere = {
        Cause.OVERFITTING,
        Cause.BEHIND_BASELINE,
        Cause.INFEASIBLE,
        Cause.FLAT_ENTITIES,
    }
    assert tested_elsewhere | {cause for cause, _ in FAILING_RUNS} == set(Cause)


@pytest.mark.parametrize("name", HEALTHY_RUNS)
def test_healthy_run_with_unusual_metrics_has_no_findings(write_synthetic_run, name):
    assert diagnose(write_synthetic_run(**HEALTHY_RUNS[name])) == []


@pytest.mark.parametrize(("scale", "shift"), [(1e-6, 0), (1e6, 0), (1, -5000)])
def test_findings_are_invariant_to_reward_scale_and_shift(write_synthetic_run, scale, shift):
    curves = {
        "collapse": COLLAPSING_RETURN,
        "rising": RISING_RETURN,
        "plateau": interpolate((0.02, 20), (0.3, 200)),
        "constant": lambda _: 0,
    }
    actual = {
        name: get_causes(
            write_synthetic_run(
                name,
                noise=5 * scale,
                episode_return=lambda t, curve=curve: curve(t) * scale + shift,
            )
        )
        for name, curve in curves.items()
    }
    expected = {
        "collapse": [Cause.COLLAPSE],
        "rising": [Cause.IMPROVING],
        "constant": [Cause.RANDOM],
    }
    assert actual == expected | {"plateau": []}


def test_collapse_reports_its_step_and_preceding_kl_spike(write_synthetic_run):
    spike = interpolate((0.59, 1e-3), (0.6, 0.05), (0.61, 1e-3))
    [finding] = diagnose(write_synthetic_run(episode_return=COLLAPSING_RETURN, kl=spike))
    assert 57_000 <= finding.step <= 61_000
    assert "KL spiked from 0.001 to 0.05 (step 60,000)" in finding.evidence
    assert "entropy" not in finding.evidence


def test_collapse_is_reported_after_recovery_in_solved_run(write_synthetic_run):
    dip = interpolate((0.02, 20), (0.3, 200), (0.5, 200), (0.55, 30), (0.6, 30), (0.7, 200))
    run = write_synthetic_run(episode_return=dip, summary={"reward_threshold": 195})
    assert get_causes(run) == [Cause.COLLAPSE]


def test_sudden_entropy_drop_without_max_kl_is_reported_as_large_updates(write_synthetic_run):
    overrides = {
        "episode_return": COLLAPSING_RETURN,
        "entropy": interpolate((0.6, 0.5), (0.61, 0)),
        "kl": 1e-4,
    }
    assert (
        get_causes(write_synthetic_run("unlimited", settings={"max_kl": math.inf}, **overrides))[0]
        == Cause.LARGE_UPDATES
    )
    assert get_causes(write_synthetic_run("limited", **overrides)) == [Cause.COLLAPSE]


def test_q_values_far_above_returns_are_reported_as_divergence(write_synthetic_run):
    dqn = dict.fromkeys(("kl", "entropy", "advantage_scale"), math.nan)
    dqn["settings"] = {"algo": "dqn"}
    assert get_causes(write_synthetic_run("stable", q_value=100, **dqn)) == []
    assert get_causes(
        write_synthetic_run("diverged", q_value=interpolate((0, 1), (1, 1e6)), **dqn)
    ) == [Cause.DIVERGED_CRITIC]


def test_fix_restores_only_settings_related_to_the_cause(write_synthetic_run):
    settings = {"learning_rate": 0.5, "max_kl": math.inf, "decay": not A2C.decay, "hidden": (8,)}
    [finding] = diagnose(write_synthetic_run(kl=0.5, settings=settings))
    fixed = merge_settings(**parse_command(finding.command)[1]).algorithm
    assert (fixed.max_kl, fixed.decay, fixed.hidden) == (A2C.max_kl, A2C.decay, (8,))
    assert fixed.learning_rate < 0.05


def test_fix_enables_memory_only_if_no_setting_explains_the_failure(write_synthetic_run):
    overrides = UNEXPLAINED_VARIANCE | {"episode_return": 20}
    assert "--memory gru" in diagnose(write_synthetic_run("default", **overrides))[0].command
    finding = diagnose(
        write_synthetic_run("high-entropy", settings={"entropy_coef": 9}, **overrides)
    )[0]
    assert "--entropy-coef" in finding.command and "--memory" not in finding.command


def test_greedy_gap_from_high_entropy_coef_is_fixed_by_restoring_it(write_synthetic_run):
    run = write_synthetic_run(
        episode_return=20, settings={"entropy_coef": 9}, summary={"eval_return": -100}
    )
    assert all("--entropy-coef" in finding.command for finding in diagnose(run))
    assert get_causes(run) == [Cause.GREEDY_GAP, Cause.RANDOM]


def test_no_reward_finding_suppresses_greedy_gap(write_synthetic_run):
    assert get_causes(write_synthetic_run(**CONSTANT_RETURN, summary={"eval_return": -100})) == [
        Cause.NO_REWARD
    ]


def test_fix_keeps_architecture_of_fine_tuned_run(write_synthetic_run):
    settings = {"layer_norm": False, "learning_rate": 0.5}
    [from_scratch] = diagnose(write_synthetic_run("from-scratch", kl=0.5, settings=settings))
    [fine_tuned] = diagnose(
        write_synthetic_run("fine-tuned", kl=0.5, settings=settings | {"start_from": "earlier"})
    )
    assert "--layer-norm" in from_scratch.command and "--layer-norm" not in fine_tuned.command


@pytest.mark.parametrize("name", ["it's $(a) `run`; ok", "--steps"])
def test_command_quotes_run_path_as_one_argument(write_synthetic_run, name):
    run = write_synthetic_run(name, episode_return=RISING_RETURN)
    command, options = parse_command(diagnose(run)[0].command)
    assert command == "run_resume" and run.path.samefile(options["run"])
    assert options["steps"] == "auto"


def test_command_has_placeholder_for_unnamed_env(write_synthetic_run):
    [finding] = diagnose(write_synthetic_run(kl=0.5, settings={"env": ""}))
    assert parse_command(finding.command)[1]["env"] == "FILE.py:ENV"


def test_seeds_share_one_finding_with_command_for_parent_run(write_synthetic_seeds):
    [finding] = diagnose(write_synthetic_seeds("all", [{}, {"kl": 0.5}, {"kl": 0.5}]).path)
    assert finding.seeds == (1, 2) and finding.evidence.startswith("In 2 of 3 seeds")
    assert parse_command(finding.command)[1]["config"] == "all/config.toml"


def test_doctor_prints_json_to_stdout_and_text_to_stderr(write_synthetic_run, capsys):
    write_synthetic_run(kl=0.5)
    assert main(["doctor", "run", "--json"]) == 0
    stdout, stderr = capsys.readouterr()
    assert [finding["cause"] for finding in json.loads(stdout)["findings"]] == ["updates too large"]
    assert "1 finding." in stderr and "$ steadyrl train --config run/config.toml" in stderr


def test_verdict_notes_return_below_reward_threshold(write_synthetic_run, capsys):
    write_synthetic_run(summary={"reward_threshold": 475})
    assert main(["doctor", "run"]) == 0
    expected = "No problem found, but the return is below the env's reward_threshold of 475"
    assert expected in capsys.readouterr().out


def test_doctor_reads_partially_written_run(write_synthetic_run, capsys):
    run = write_synthetic_run(kl=0.5, summary=None)
    for name in ("metrics.csv", "episodes.csv"):
        with (run.path / name).open("a") as file:
            file.write("101000,")
    (run.path / "policy.safetensors").unlink()
    assert main(["doctor", "run"]) == 0
    assert "1 finding so far; the run has not finished" in capsys.readouterr().out


def test_verdict_reports_not_enough_data_for_empty_logs(
    write_synthetic_run, write_synthetic_seeds, capsys
):
    write_synthetic_run(rows=0, summary=None)
    write_synthetic_seeds("all", [])
    assert main(["doctor", "run"]) == main(["doctor", "all"]) == 0
    assert capsys.readouterr().out.count("Not enough data") == 2


@pytest.mark.parametrize(
    "name", ["config.toml", "metrics.csv", "episodes.csv", "policy.safetensors"]
)
def test_doctor_names_corrupt_file_in_one_line_error(write_synthetic_run, capsys, name):
    (write_synthetic_run().path / name).write_text("step,what\nis,this\n")
    assert main(["doctor", "run"]) != 0
    [message] = capsys.readouterr().err.splitlines()
    assert name in message


def test_doctor_rejects_missing_or_empty_directory(tmp_path, capsys):
    assert main(["doctor", "missing"]) == main(["doctor", str(tmp_path)]) == 1
    assert capsys.readouterr().err.count("is not a run directory") == 2


def test_diagnose_and_save_curve_import_neither_jax_nor_matplotlib(write_synthetic_run):
    write_synthetic_run(kl=0.5)
    code = (
        "import sys; from steadyrl import Run; from steadyrl.diagnostics import diagnose;"
        "from steadyrl.plots.learning_curve import save_curve;"
        "assert diagnose('run'); save_curve(Run('run'));"
        "assert not {'jax', 'matplotlib'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True, timeout=60)


@pytest.mark.parametrize("rate", [1e-6, 0.003, 0.03, 0.3, 3.0])
def test_fix_changes_learning_rate_in_advised_direction(write_synthetic_run, rate):
    settings = {"settings": {"learning_rate": rate}}
    assert (
        apply_first_fix(write_synthetic_run("small", **TINY_UPDATES | settings)).learning_rate
        > rate
    )
    assert apply_first_fix(write_synthetic_run("large", kl=0.5, **settings)).learning_rate <= rate


@pytest.mark.parametrize("overrides", [{"kl": 0.5}, CONSTANT_RETURN, {"episode_return": 20}])
def test_second_fix_does_not_revert_first_fix(write_synthetic_run, overrides):
    increased_rate = apply_first_fix(write_synthetic_run("first", **TINY_UPDATES)).learning_rate
    second_run = write_synthetic_run(
        "second", settings={"learning_rate": increased_rate}, **overrides
    )
    options = parse_command(diagnose(second_run)[0].command)[1]
    assert float(options.get("learning_rate", increased_rate)) > A2C.learning_rate


def test_fix_removes_time_limit_and_targets_shared_learning_rate(write_synthetic_run):
    timed_out = {"settings": {"max_seconds": 5}, "summary": {"stopped_by": "max_seconds"}}
    assert (
        "--max-seconds inf"
        in diagnose(write_synthetic_run("timed-out", **CONSTANT_RETURN | timed_out))[0].command
    )
    diverging_critic = {"advantage_scale": interpolate((0.5, 0.2), (1, 100)), "target_scale": 200}
    shared_run = write_synthetic_run(
        "shared", settings={"shared": True, "start_from": "earlier"}, **diverging_critic
    )
    save_tensors(
        shared_run.path / "policy.safetensors",
        "policy",
        {},
        RunHistory(shared_run).policy_header | {"architecture": {"shared": True}},
    )
    assert "--learning-rate 0.00075" in diagnose(shared_run)[0].command


def test_every_setting_that_a_fix_names_exists():
    groups = [
        fixes.UPDATE_SETTINGS,
        fixes.NORMALIZATION_SETTINGS,
        fixes.CRITIC_SETTINGS,
        fixes.EXPLORATION_SETTINGS,
        fixes.SCALED_BY_FIXES,
        fixes.STEP_SIZE_SETTINGS,
        returns.TASK_SETTINGS,
    ]
    known = {name for settings_class in ALGORITHMS.values() for name in settings_class.get_specs()}
    assert {name for group in groups for name in group} <= known
