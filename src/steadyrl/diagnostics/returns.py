"""Diagnostic rules on the training returns."""

import math

import numpy as np

from steadyrl.console import format_number
from steadyrl.diagnostics.fixes import (
    CRITIC_SETTINGS,
    EXPLORATION_SETTINGS,
    NORMALIZATION_SETTINGS,
    UPDATE_SETTINGS,
    Cause,
    RuleResult,
    enable_memory,
    reduce_step_size,
    restore_defaults,
    scale_total_steps,
)
from steadyrl.diagnostics.history import (
    MeanEstimate,
    RunHistory,
    compute_max,
    compute_mean,
    compute_median,
    compute_min,
)
from steadyrl.settings.config import AUTO

SAFE_KL = 0.01
MAX_SPARSE_REWARD_COUNT = 5
MAX_GREEDY_GAP = 0.5  # as a fraction of the gain
MIN_LATE_IMPROVEMENT_RATE = 0.25  # as a fraction of the run's mean rate
LONG_EPISODE_HORIZONS = 3  # an episode is long above this multiple of 1 / (1 - gamma)
MIN_EPISODES_PER_ENV = 3
# A non-default value of these settings is more likely a requirement of the task than a mistake.
TASK_SETTINGS = ("memory", "hidden", "num_envs", "warm_up", "hindsight", "buffer", "noise_rate")


def detect_collapse(history: RunHistory) -> RuleResult | None:
    if (collapse := history.collapse) is None:
        return None
    start = max(2 * collapse.start_row - collapse.end_row, 0)
    before, during = slice(0, max(start, 1)), slice(start, collapse.end_row + 1)
    precursors = []
    for label, column, safe_value in (("KL", "kl", SAFE_KL), ("the value loss", "value_loss", 0)):
        values = history[column]
        baseline, peak = compute_median(values[before]), compute_max(values[during])
        if peak > max(10 * baseline, safe_value):
            peak_step = history.get_step(start + int(np.nanargmax(values[during])))
            precursors.append(
                f"{label} spiked from {baseline:.2g} to {peak:.2g} (step {peak_step:,})"
            )
    if compute_min(history.exploration[during]) < compute_median(history.exploration[before]) / 3:
        entropy = history["entropy"]
        baseline, minimum = compute_median(entropy[before]), compute_min(entropy[during])
        precursors.append(f"entropy fell from {baseline:.2g} to {minimum:.2g}")
    context = ", and ".join(precursors) or "KL, entropy and the value loss were all normal"
    step = history.get_step(collapse.start_row)
    names = UPDATE_SETTINGS + NORMALIZATION_SETTINGS + CRITIC_SETTINGS + EXPLORATION_SETTINGS
    return RuleResult(
        Cause.COLLAPSE,
        f"The return peaked at {format_number(collapse.peak.mean)}, fell to "
        f"{format_number(collapse.trough.mean)} after step {step:,}, and ended at "
        f"{format_number(history.final_return.mean)}. At the start of the collapse, {context}.",
        "Use more conservative updates. best.safetensors holds the best evaluated policy.",
        restore_defaults(history, names, -1, **reduce_step_size(history)),
        "episode_return",
        step,
    )


def detect_no_episode(history: RunHistory) -> RuleResult | None:
    """Detect a run that is too short to finish an episode.

    A continuing task is valid, so an evaluation must show that episodes end or last longer.
    """
    summary, num_envs = history.summary, history.settings.num_envs
    if history["episodes"].any() or "eval_length" not in summary or summary.get("eval_timed_out"):
        return None
    steps_per_env, eval_length = history.get_step(-1) // num_envs, round(summary["eval_length"])
    if summary["eval_capped"] and eval_length <= steps_per_env:
        return None
    length_text = f"over {eval_length:,}" if summary["eval_capped"] else f"{eval_length:,}"
    min_steps = MIN_EPISODES_PER_ENV * num_envs * eval_length
    return RuleResult(
        Cause.NO_EPISODE,
        f"Each of the {num_envs} envs took {steps_per_env:,} steps, and none finished an episode. "
        f"Evaluation episodes lasted {length_text} steps, so training never reached their later "
        "states.",
        "Train for longer, or randomize the initial state.",
        {"steps": max(min_steps, 2 * history.config.run.steps)},
        "episode_return",
        history.get_step(-1),
    )


def detect_short_horizon(history: RunHistory) -> RuleResult | None:
    """Detect a policy whose reward improved only in the first 1 / (1 - gamma) steps of episodes."""
    settings, rows = history.settings, history.get_rows(0.5)
    length = compute_median(history["episode_length"][rows])
    horizon = 1 / max(1 - settings.gamma, 1e-9)
    # `late_reward` is comparable across a run only if a time limit ends every episode.
    if not LONG_EPISODE_HORIZONS * horizon < length <= compute_min(history["episode_length"]):
        return None
    initial_late_reward = compute_mean(history["late_reward"][history.get_rows(0, 0.1)])
    late_reward = compute_mean(history["late_reward"][rows])
    early_reward = (history.estimate_mean(rows).mean - late_reward * (length - horizon)) / horizon
    early_excess = (early_reward - late_reward) * horizon
    late_gain = (late_reward - initial_late_reward) * length
    if not early_excess > max(2 * history.estimate_std(rows), late_gain):
        return None
    current = history.config.as_dict()
    changes = {
        name: value
        for name, value in settings.get_long_horizon_settings(length).items()
        if value != current.get(name)
    }
    return RuleResult(
        Cause.SHORT_HORIZON,
        f"Episodes last {length:,.0f} steps, but the effective horizon 1 / (1 - gamma) is "
        f"{horizon:,.0f}. The mean reward is {early_reward:.2g} in the first {horizon:,.0f} steps "
        f"and only {late_reward:.2g} afterward.",
        "The policy may be trading long-term reward for short-term reward. Increase gamma.",
        changes,
        "episode_return",
        history.get_step(rows.start),
    )


def detect_no_reward(history: RunHistory) -> RuleResult | None:
    returns, lengths = history["episode_return"], history["episode_length"]
    last_step, median_return = history.get_step(-1), compute_median(returns)
    reward_count = np.round(np.sum(history["rewarded"] * np.diff(history.steps, prepend=0)))
    # The same return in fewer steps is also a signal, because of discounting.
    is_atypical = (returns != median_return) | (lengths != compute_median(lengths))
    atypical_row_count = np.count_nonzero((history["episodes"] > 0) & is_atypical)
    episode_count = int(history["episodes"].sum())
    episode_row_count = np.count_nonzero(history["episodes"])
    is_learning = history.has_improved and atypical_row_count > 2  # two outliers are not a trend
    if reward_count == 0:
        evidence = f"Every reward in {last_step:,} steps was 0."
    elif is_learning or history.is_pretrained or math.isnan(history.initial_return.mean):
        return None
    elif reward_count <= MAX_SPARSE_REWARD_COUNT:
        evidence = f"Only {reward_count:.0f} of {last_step:,} steps had a nonzero reward."
    elif atypical_row_count <= min(MAX_SPARSE_REWARD_COUNT, 0.4 * episode_row_count):
        quantifier = "Nearly all" if atypical_row_count else "All"
        evidence = (
            f"{quantifier} {episode_count:,} episodes had a return of exactly "
            f"{format_number(median_return)}."
        )
    else:
        return None
    if compute_max(history["curiosity"]) > 0:
        evidence += " The intrinsic reward (curiosity) was active, and found no other reward."
    names = EXPLORATION_SETTINGS + UPDATE_SETTINGS + NORMALIZATION_SETTINGS + CRITIC_SETTINGS
    return RuleResult(
        Cause.NO_REWARD,
        f"{evidence} The reward did not distinguish good actions from bad ones.",
        "Explore for longer. If that fails, shape the reward, or start episodes nearer the goal.",
        restore_defaults(history, names) | scale_total_steps(history, 10),
        "episode_return",
        last_step,
    )


def detect_no_learning(history: RunHistory) -> RuleResult | None:
    if not history.has_failed_to_learn or history.collapse:
        return None
    names = (name for name in history.settings.get_specs() if name not in TASK_SETTINGS)
    changes = restore_defaults(history, names, **scale_total_steps(history, 4))
    if "steps" in changes:
        advice = (
            "Train for longer. If that fails, check that the observation includes the state "
            "that determines the reward."
        )
    else:
        advice = "Restore the default settings, then change one at a time."
    last_step = history.get_step(-1)
    return RuleResult(
        Cause.RANDOM,
        f"The return was {history.initial_return} under the initial, near-random policy, and "
        f"{history.final_return} after {last_step:,} steps (mean ± standard error).",
        advice,
        changes,
        "episode_return",
        last_step,
    )


def detect_greedy_gap(history: RunHistory) -> RuleResult | None:
    """Detect a large difference between the returns of greedy and sampled actions."""
    if not history.summary or history.collapse or history.is_pretrained:
        return None
    if history.config.run.has_eval_env or history.summary.get("eval_timed_out"):
        return None  # evaluation then differs from training in more than action selection
    greedy, sampled = history.greedy_return, history.final_return
    return_std = history.estimate_std(history.get_rows(0.75))
    low, high = sorted((greedy, sampled))
    if high.is_above(history.initial_return, 3):
        max_gap = MAX_GREEDY_GAP * (high.mean - history.initial_return.mean)
    else:
        max_gap = 3 * return_std  # with no gain as a scale, only a very large gap is meaningful
    if not (high.is_above(low, 3) and high.mean - low.mean > max_gap):
        return None
    if (
        high is sampled
        and not history.has_improved
        and (changes := restore_defaults(history, EXPLORATION_SETTINGS + UPDATE_SETTINGS))
    ):
        explanation = "The policy has learned no preference, so its greedy action is arbitrary."
        advice = "Restore the default step size and exploration settings."
    elif high is sampled:
        explanation = (
            "The policy depends on sampling, as it must if different states have the same "
            "observation."
        )
        advice = "Use a recurrent policy, or sample actions: act(observation, deterministic=False)."
        # Recurrent policies learn more slowly.
        changes = enable_memory(history) | scale_total_steps(history, 4)
    else:
        explanation = "Exploration noise dominates what the policy has learned."
        advice = "Reduce exploration."
        changes = restore_defaults(history, EXPLORATION_SETTINGS, **scale_total_steps(history, 2))
    last_step = history.get_step(-1)
    return RuleResult(
        Cause.GREEDY_GAP,
        f"At step {last_step:,}, the return was {format_number(greedy.mean)} with greedy actions "
        f"and {format_number(sampled.mean)} with sampled actions. {explanation}",
        advice,
        changes,
        "episode_return",
        last_step,
    )


def detect_ongoing_improvement(history: RunHistory) -> RuleResult | None:
    if history.summary.get("stopped_by") not in ("steps", "max_seconds"):
        return None
    final_rows = history.get_rows(0.7)
    min_rate = MeanEstimate(MIN_LATE_IMPROVEMENT_RATE * history.gain, 0)
    rate = history.estimate_improvement_rate(history.get_rows(0.4))
    if not (rate.mean > min_rate.mean > 0 and rate.is_above(MeanEstimate(0, 0), 2)):
        return None
    if min_rate.is_above(history.estimate_improvement_rate(final_rows), 2):
        return None  # the return has reached a plateau since
    if compute_max(history["eval_return"][: final_rows.start]) >= history.summary["eval_return"]:
        return None  # the greedy policy has not improved; only exploration has decreased
    if history.initial_return.is_above(history.greedy_return, 3):
        return None  # the greedy policy is worse than random, which more steps will not fix
    previous_return = history.estimate_mean(history.get_rows(0.4, 0.7))
    final_return = history.estimate_mean(final_rows)
    is_timed_out = history.summary["stopped_by"] == "max_seconds"
    step = history.get_step(final_rows.start)
    return RuleResult(
        Cause.IMPROVING,
        f"The return was still rising at the end: it averaged {format_number(final_return.mean)} "
        f"after step {step:,}, and {format_number(previous_return.mean)} over the same number of "
        "steps before it.",
        "Train until it stops improving.",
        {"max_seconds": math.inf} if is_timed_out else {"steps": AUTO},
        "episode_return",
        step,
    )
