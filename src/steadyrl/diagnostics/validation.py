"""Diagnostic rules on evaluation returns, which need few training episodes or none."""

import math

import numpy as np

from steadyrl.console import format_command, format_number
from steadyrl.diagnostics.fixes import Cause, RuleResult, scale_total_steps
from steadyrl.diagnostics.history import MeanEstimate, RunHistory
from steadyrl.runs import directory

OVERFITTING_FRACTION = 0.25  # of the peak evaluation return's gain over the random baseline
MIN_EVAL_EPISODES = 5


def detect_overfitting(history: RunHistory) -> RuleResult | None:
    """Detect a training return that improved while the return on the evaluation env did not."""
    if not (history.config.run.has_eval_env and history.summary and history.has_improved):
        return None
    eval_returns = history["eval_return"]
    eval_rows = np.flatnonzero(np.isfinite(eval_returns))
    peak_row = int(eval_rows[eval_returns[eval_rows].argmax()])
    standard_error = history.summary["eval_std"] / math.sqrt(history.config.run.eval_episodes)
    peak = MeanEstimate(float(eval_returns[peak_row]), standard_error)
    final, baseline = history.eval_return, history.random_return
    rows_before_peak = slice(max(peak_row - len(history) // 20, 0), peak_row + 1)
    if history.estimate_mean(rows_before_peak).is_above(history.final_return, 2):
        return None  # the training return fell too, which is a collapse
    min_drop = OVERFITTING_FRACTION * (peak.mean - baseline.mean)
    has_dropped = peak.is_above(final, 2) and peak.mean - final.mean > min_drop
    if not (has_dropped or baseline.mean >= final.mean):
        return None
    step = history.get_step(peak_row)
    return RuleResult(
        Cause.OVERFITTING,
        f"The training return rose from {format_number(history.initial_return.mean)} to "
        f"{format_number(history.final_return.mean)}. On the evaluation env, the return peaked at "
        f"{format_number(peak.mean)} at step {step:,} and ended at {format_number(final.mean)}; "
        f"the random baseline is {format_number(baseline.mean)}.",
        "The policy does not generalize beyond the training env, and more steps will not help. "
        "Use the best policy, and train on more varied data.",
        {},
        "episode_return",
        step,
        format_command("eval", history.run.path.resolve() / directory.BEST),
    )


def detect_random_level_score(history: RunHistory) -> RuleResult | None:
    """Compare the final evaluation with the random baseline, in a run too short for a trend."""
    episode_count = min(history.summary.get(key, 0) for key in ("eval_episodes", "random_episodes"))
    if len(history.windows) >= 2 or episode_count < MIN_EVAL_EPISODES:
        return None
    if history.is_solved or history.eval_return.is_above(history.random_return, 2):
        return None
    last_step = history.get_step(-1)
    return RuleResult(
        Cause.RANDOM,
        f"After {last_step:,} steps, the greedy return was {history.eval_return} and the random "
        f"baseline was {history.random_return} (mean ± standard error).",
        "Train for longer. If the env is slow, SAC and DQN are the most sample-efficient.",
        scale_total_steps(history, 4),
        "episode_return",
        last_step,
    )
