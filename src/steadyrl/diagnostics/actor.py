"""Diagnostic rules on the policy's update size and exploration."""

import math

import numpy as np

from steadyrl.console import format_number
from steadyrl.diagnostics.fixes import (
    EXPLORATION_SETTINGS,
    NORMALIZATION_SETTINGS,
    UPDATE_SETTINGS,
    Cause,
    RuleResult,
    increase_exploration,
    reduce_step_size,
    restore_defaults,
)
from steadyrl.diagnostics.history import RunHistory, compute_max, compute_median

SMALL_KL = 1e-5
MAX_SUDDEN_DROP_UPDATES = 20
MIN_EXPLORATION = 0.05  # below this `RunHistory.exploration`, a policy counts as deterministic
MAX_CLIPPED_FRACTION = 0.8
ACTOR_SETTINGS = EXPLORATION_SETTINGS + UPDATE_SETTINGS + NORMALIZATION_SETTINGS


def detect_large_updates(history: RunHistory) -> RuleResult | None:
    kl, kl_limit = history["kl"], history.settings.large_kl
    large_rows, peak_kl = np.flatnonzero(kl > kl_limit), compute_max(kl)
    spike_limit = kl_limit if history.is_underperforming else 10 * kl_limit
    if len(large_rows) > len(history) / 10 or peak_kl > spike_limit:
        step = history.get_step(int(large_rows[0]))
        evidence = (
            f"The KL divergence per update reached {peak_kl:.2g}, where about 0.01 is safe. "
            f"It first exceeded {kl_limit} at step {step:,}."
        )
    elif history.is_underperforming and (drop := _find_sudden_entropy_drop(history)):
        row, update_count = drop
        step = history.get_step(row)
        evidence = (
            f"The policy became deterministic within {update_count} updates, by step {step:,}."
        )
    else:
        return None
    changes = restore_defaults(
        history, UPDATE_SETTINGS + NORMALIZATION_SETTINGS, -1, **reduce_step_size(history)
    )
    advice = "Limit the size of each policy update."
    return RuleResult(Cause.LARGE_UPDATES, evidence, advice, changes, "kl", step)


def _find_sudden_entropy_drop(history: RunHistory) -> tuple[int, int] | None:
    """Find where the policy became deterministic within `MAX_SUDDEN_DROP_UPDATES` updates.

    With `max_kl=inf`, KL is measured on only some updates, so `kl` can miss the responsible one.

    Returns:
        The first row with a deterministic policy and an upper bound on the updates that the drop
        took, or None if there was no such drop.
    """
    settings, exploration = history.settings.as_dict(), history.exploration
    deterministic_rows = np.flatnonzero(exploration < MIN_EXPLORATION)
    if not len(deterministic_rows) or "max_kl" not in settings:
        return None
    row = int(deterministic_rows[0])
    may_start_deterministic = (
        history.config.run.start_from or math.exp(settings["log_std"]) < 2 * MIN_EXPLORATION
    )
    stochastic_rows = np.flatnonzero(exploration[:row] > 5 * MIN_EXPLORATION)
    if math.isfinite(settings["max_kl"]) or (may_start_deterministic and not len(stochastic_rows)):
        return None
    start_step = history.steps[stochastic_rows[-1]] if len(stochastic_rows) else 0
    update_count = round((history.steps[row] - start_step) / history.settings.batch_size)
    return (row, update_count) if update_count <= MAX_SUDDEN_DROP_UPDATES else None


def detect_small_updates(history: RunHistory) -> RuleResult | None:
    rows = history.get_rows(0, 0.2)  # later updates are small because the learning rate decays
    kl = compute_median(history["kl"][rows])
    # KL is also small if the policy has converged, or if there is no reward.
    is_near_initial = compute_median(history.exploration[rows]) > 0.8 * history.initial_exploration
    if not (kl < SMALL_KL and is_near_initial and history.exploration[0] > MIN_EXPLORATION):
        return None
    step = history.get_step(rows.stop - 1)
    changes = restore_defaults(
        history,
        (*UPDATE_SETTINGS, *NORMALIZATION_SETTINGS, "kl_aim"),
        1,
        learning_rate=10 * history.settings.learning_rate,
    )
    return RuleResult(
        Cause.SMALL_UPDATES,
        f"Up to step {step:,}, the median KL divergence per update was {kl:.1g}, where learning "
        f"needs about 0.001. The return went from {format_number(history.initial_return.mean)} "
        f"to {format_number(history.final_return.mean)}.",
        "Increase the step size.",
        changes,
        "kl",
        step,
    )


def detect_entropy_collapse(history: RunHistory) -> RuleResult | None:
    exploration = history.exploration
    deterministic_rows = np.flatnonzero(exploration[history.get_rows(0, 0.25)] < MIN_EXPLORATION)
    if not len(deterministic_rows):
        return None
    row = int(deterministic_rows[0])
    if not compute_median(exploration[row:]) < 2 * MIN_EXPLORATION:
        return None
    return_at_collapse = next(
        (estimate for rows, estimate in history.windows if rows.start >= row), history.final_return
    )
    # A deterministic policy is harmless once it has learned the task.
    is_premature = (
        return_at_collapse.mean - history.initial_return.mean < history.gain / 2
        and history.final_return.is_above(return_at_collapse, 3)
    )
    has_never_explored = row == 0 and not history.config.run.start_from
    if not (history.is_underperforming or is_premature or has_never_explored):
        return None
    if history.spaces and history.spaces.actions.continuous_count:
        measurement = f"the action std was {exploration[row] / 2:.1%} of the action range"
    else:
        measurement = f"entropy was {exploration[row]:.1%} of a uniform policy's"
    step = history.get_step(row)
    return RuleResult(
        Cause.LOST_ENTROPY,
        f"By step {step:,}, {measurement}, while the return was only "
        f"{format_number(return_at_collapse.mean)}. The policy had stopped exploring.",
        "Increase exploration.",
        restore_defaults(history, ACTOR_SETTINGS, -1, **increase_exploration(history)),
        "entropy",
        step,
    )


def detect_saturation(history: RunHistory) -> RuleResult | None:
    rows = history.get_rows(0.5)
    if math.isnan(clipped_by_mean := compute_median(history["saturation"][rows])):
        return None
    std = compute_median(history.exploration[rows])
    clipped_by_noise = math.erfc(1 / (math.sqrt(2) * std)) if std > 0 else 0.0
    # Bang-bang control can be optimal, but noise that is wider than the action range never is.
    if clipped_by_noise > MAX_CLIPPED_FRACTION:
        clipped_fraction = clipped_by_noise
        reason = f"the action std was {format_number(std / 2)} times the action range"
    elif clipped_by_mean > MAX_CLIPPED_FRACTION and history.is_underperforming:
        clipped_fraction = clipped_by_mean
        reason = "the policy's mean was out of bounds, where small changes have no effect"
    else:
        return None
    step = history.get_step(rows.start)
    return RuleResult(
        Cause.SATURATED,
        f"From step {step:,} on, at least {clipped_fraction:.0%} of actions were clipped to a "
        f"bound: {reason}.",
        "Keep actions within their bounds, or widen the action space if it is too narrow.",
        restore_defaults(history, ACTOR_SETTINGS, -1, **reduce_step_size(history)),
        "saturation",
        step,
    )
