"""Diagnostic rules on the critic."""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from steadyrl.console import format_number
from steadyrl.diagnostics.fixes import (
    CRITIC_SETTINGS,
    EXPLORATION_SETTINGS,
    NORMALIZATION_SETTINGS,
    UPDATE_SETTINGS,
    Cause,
    RuleResult,
    enable_memory,
    restore_defaults,
    scale_total_steps,
)
from steadyrl.diagnostics.history import RunHistory, compute_max, compute_median

MIN_EXPLAINED_VARIANCE = 0.1
LARGE_BIAS = 0.3  # the squared bias, as a fraction of the variance of the value targets
MIN_CRITIC_UPDATES = 100  # any critic needs about this many updates to fit its targets
MAX_LEARNING_RATE_RATIO = 30  # relative to the default, in either direction
DIVERGENCE_RATIO = 5  # of TD errors or Q-values to the magnitude of the returns
VALUE_FIT_SETTINGS = CRITIC_SETTINGS + NORMALIZATION_SETTINGS + UPDATE_SETTINGS


def detect_critic_divergence(history: RunHistory) -> RuleResult | None:
    settings = history.settings
    # A truncated episode is bootstrapped, so its value can exceed its return.
    horizon = 1 / max(1 - settings.gamma, 1e-4)
    values = np.abs(history["episode_return"]) * np.fmax(horizon / history["episode_length"], 1)
    max_value = compute_max(np.append(values, np.abs(history.initial_episode_returns))) or math.nan
    if not math.isnan(compute_max(history["q_value"])):
        column, quantity, ratio = "q_value", "Q-values", np.abs(history["q_value"]) / max_value
    else:
        column, quantity, error = "value_loss", "errors", history["advantage_scale"]
        # Normalization scales a sparse reward to about 1 / sqrt(fraction of rewarded steps).
        reward_density = np.cumsum(history["rewarded"]) / np.arange(1, len(history) + 1)
        ratio = error * np.sqrt(reward_density) if settings.normalize_rewards else error / max_value
    diverged_rows = np.flatnonzero(ratio > DIVERGENCE_RATIO)
    if len(diverged_rows) < len(history) / 10:
        return None
    step = history.get_step(int(diverged_rows[0]))
    rate_name = _get_learning_rate_name(history)
    fallback = {rate_name: settings.as_dict()[rate_name] / 4}
    return RuleResult(
        Cause.DIVERGED_CRITIC,
        f"From step {step:,}, the critic's {quantity} grew to {format_number(compute_max(ratio))} "
        "times the magnitude of the returns that it should predict.",
        "Reduce the critic's step size.",
        restore_defaults(history, (*VALUE_FIT_SETTINGS, "gamma"), -1, **fallback),
        column,
        step,
    )


def detect_misconfigured_critic(history: RunHistory) -> RuleResult | None:
    """Detect low explained variance that a non-default setting causes."""
    rate_name = _get_learning_rate_name(history)
    ratio = history.settings.as_dict()[rate_name] / history.default_settings.as_dict()[rate_name]
    if ratio > MAX_LEARNING_RATE_RATIO or 0 < ratio < 1 / MAX_LEARNING_RATE_RATIO:
        # One quarter suffices, because bootstrapped targets can inflate explained variance.
        quarters = (history.get_rows(index / 4, (index + 1) / 4) for index in range(4))
        fits = (_measure_fit(history, rows) for rows in quarters)
        poor_fit = next((fit for fit in fits if fit.is_poor), None)
    elif (poor_fit := _find_persistent_poor_fit(history)) and not poor_fit.is_biased:
        return None  # a working critic cannot predict reward noise, but it does fit the mean
    changes = restore_defaults(history, VALUE_FIT_SETTINGS)
    if not (poor_fit and changes):
        return None
    return poor_fit.to_rule_result("Restore the defaults that affect the critic.", changes)


def detect_partial_observability(history: RunHistory) -> RuleResult | None:
    """Detect low explained variance when no setting keeps the policy random.

    Reward noise is also unpredictable, so this rule applies only to a run that failed to learn.
    """
    poor_fit = _find_persistent_poor_fit(history)
    if not (poor_fit and history.has_failed_to_learn):
        return None
    if restore_defaults(history, EXPLORATION_SETTINGS + UPDATE_SETTINGS):
        return None
    changes = restore_defaults(
        history,
        CRITIC_SETTINGS + NORMALIZATION_SETTINGS,
        **enable_memory(history),
        **scale_total_steps(history, 4),
    )
    advice = "The env may be partially observable."
    if "memory" in changes:
        advice += " Use a recurrent policy."
    return poor_fit.to_rule_result(advice, changes)


class _CriticFit(NamedTuple):
    """How well the critic predicts its targets over a range of steps."""

    first_step: int
    last_step: int
    explained_variance: float  # a constant bias counts as unexplained
    is_biased: bool  # the critic does not even predict the mean of its targets

    @property
    def is_poor(self) -> bool:
        return self.explained_variance < MIN_EXPLAINED_VARIANCE

    def to_rule_result(self, advice: str, changes: dict[str, Any]) -> RuleResult:
        evidence = (
            f"From step {self.first_step:,} to {self.last_step:,}, the critic's squared error was "
            f"{1 - self.explained_variance:.0%} of the variance of its targets, so the advantages "
            "were mostly noise."
        )
        column = "explained_variance"
        return RuleResult(Cause.WEAK_CRITIC, evidence, advice, changes, column, self.first_step)


def _measure_fit(history: RunHistory, rows: slice | NDArray[np.intp]) -> _CriticFit:
    # Explained variance ignores a constant bias. R², from the advantages' mean square, does not.
    explained_variance = history["explained_variance"][rows]
    with np.errstate(divide="ignore", invalid="ignore"):
        r_squared = 1 - (history["advantage_scale"][rows] / history["target_scale"][rows]) ** 2
    first_step, last_step = map(int, history.steps[rows][[0, -1]])
    return _CriticFit(
        first_step,
        last_step,
        explained_variance=compute_median(np.fmin(explained_variance, r_squared)),
        is_biased=compute_median(explained_variance - r_squared) > LARGE_BIAS,
    )


def _find_persistent_poor_fit(history: RunHistory) -> _CriticFit | None:
    """Return the fit over the last 75% of the run if it is poor.

    The result is also None if the critic has had too few updates, or if its targets barely vary,
    as in a solved CartPole.
    """
    target_std = history["target_scale"]
    late_rows = np.arange(len(history))[history.get_rows(0.25)]
    varying_rows = late_rows[target_std[late_rows] > compute_max(target_std) / 20]
    has_few_updates = history.steps[-1] < MIN_CRITIC_UPDATES * history.settings.batch_size
    if has_few_updates or len(varying_rows) <= len(late_rows) / 2:
        return None
    fit = _measure_fit(history, varying_rows)
    return fit if fit.is_poor else None


def _get_learning_rate_name(history: RunHistory) -> str:
    """Return the name of the setting that is the critic's learning rate."""
    settings = history.settings.as_dict()
    has_separate_rate = settings.get("critic_learning_rate") and not settings.get("shared")
    return "critic_learning_rate" if has_separate_rate else "learning_rate"
