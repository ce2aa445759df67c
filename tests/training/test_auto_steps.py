import json
import shutil

import numpy as np
import pytest
from helpers import FAST_COMPILE_SETTINGS, assert_same_weights, train_small

import steadyrl
from steadyrl import SettingsError
from steadyrl.engine.state import UpdateMetrics
from steadyrl.settings import TaskShape, merge_settings
from steadyrl.training import auto_steps
from steadyrl.training.auto_steps import AutoSteps

# The small KL limit keeps CartPole improving past the first review.
SETTINGS = FAST_COMPILE_SETTINGS | {
    "num_envs": 32,
    "max_kl": 1e-5,
    "steps": "auto",
    "eval_episodes": 2,
}


def resolve_config(config=None, **settings):
    return merge_settings(config, **settings).resolve(TaskShape(4, 0, 1))


def find_final_budget(get_mean_return, noise=0.0, **settings):
    """Apply the rule to a synthetic learning curve, whose random policy returns 0."""
    config, rng = resolve_config(steps="auto", **settings), np.random.default_rng(0)
    batch_size, update_count = config.algorithm.batch_size, 0
    rule = AutoSteps.from_config(config, 0, {})
    rule.random_return = 0.0
    while rule.window_ends:
        steps = np.arange(update_count, update_count := rule.window_ends[0]) * batch_size
        returns = get_mean_return(steps) + noise * rng.normal(size=len(steps))
        rule.add_updates(UpdateMetrics(None, None, returns, np.ones_like(returns)))
        if rule.close_window():
            rule.update_budget(batch_size)
        rule = AutoSteps.from_config(config, update_count, json.loads(json.dumps(rule.get_state())))
    return rule.steps


@pytest.mark.parametrize("noise", [0, 0.1])
@pytest.mark.parametrize("plateau_step", [10_000, 200_000, 3_000_000])
def test_budget_ends_soon_after_a_plateau(plateau_step, noise):
    budget = find_final_budget(lambda steps: np.minimum(steps / plateau_step, 1), noise)
    assert plateau_step < 0.7 * budget < max(4 * plateau_step, 100_000)


def test_temporary_plateau_does_not_end_the_run():
    curve = ([0, 40_000, 70_000, 150_000], [0, 1, 1, 2])
    assert find_final_budget(lambda steps: np.interp(steps, *curve)) > 150_000 / 0.7


def test_run_without_gain_continues_until_the_limit():
    budget = find_final_budget(lambda steps: 0.0 * steps)
    assert 1 <= budget / auto_steps.MAX_STEPS_WITHOUT_GAIN < auto_steps.GROWTH


def test_rule_ends_with_rollouts_larger_than_its_windows():
    assert find_final_budget(lambda steps: 1.0 + 0 * steps, num_envs=4096) < 1_000_000


def test_saved_config_starts_from_initial_budget_unless_steps_is_given(tmp_path):
    config = resolve_config(steps="auto", algo="sac").extend_auto_steps(500_000)
    (path := tmp_path / "config.toml").write_text(config.as_toml())
    repeated, fixed = resolve_config(path), resolve_config(path, steps=7000)
    assert (repeated.has_auto_steps, repeated.run.steps) == (True, 100_000)
    assert (fixed.has_auto_steps, fixed.run.steps) == (False, 7000)
    assert (repeated.algorithm.buffer, fixed.algorithm.buffer) == (1_000_000, 7000)


@pytest.mark.parametrize("command", [steadyrl.compare, steadyrl.tune])
def test_experiments_reject_auto_steps(command):
    with pytest.raises(SettingsError, match="Set steps to a number"):
        command("CartPole-v1", steps="auto")


def test_run_grows_then_anneals_and_resumes_exactly(capsys):
    expected = steadyrl.train("CartPole-v1", **SETTINGS)
    output, metrics = capsys.readouterr().err, expected.metrics()
    assert "continuing to 140,000 steps" in output
    assert f"no longer improving, so annealing to {expected.config.run.steps:,} steps" in output
    assert 0 <= expected.steps - expected.config.run.steps < 256
    step_size = metrics["step_size"]
    assert np.median(step_size[metrics["step"] // 10_000 == 9]) > 10 * step_size[-1]

    with steadyrl.Trainer("CartPole-v1", out="run", progress=False, **SETTINGS) as trainer:
        trainer.advance(40_000)
    with steadyrl.Trainer.resume("run", progress=False) as trainer:
        trainer.advance(35_000)  # past the first review
    resumed = steadyrl.resume("run", progress=False)
    assert_same_weights(expected, resumed)
    np.testing.assert_equal(resumed.metrics(), metrics)
    assert steadyrl.resume("run", progress=False).steps == expected.steps

    shutil.copytree("run", "copy")
    assert steadyrl.resume("run", steps="auto", progress=False).steps > 2 * expected.steps
    fixed = steadyrl.resume("copy", steps=expected.steps + 256, progress=False)
    assert fixed.steps == expected.steps + 256 and not fixed.config.has_auto_steps


def test_max_seconds_stops_auto_steps():
    run = train_small("CartPole-v1", "auto", max_seconds=0)
    assert run.summary["stopped_by"] == "max_seconds" and run.steps < 1000
