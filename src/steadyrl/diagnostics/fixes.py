"""The result of a diagnostic rule, and the setting changes that rules propose as fixes."""

import math
from collections.abc import Callable, Iterable
from enum import StrEnum
from typing import Any, NamedTuple

from steadyrl.diagnostics.history import RunHistory


class Cause(StrEnum):
    COLLAPSE = "reward collapse"
    LARGE_UPDATES = "updates too large"
    SMALL_UPDATES = "updates too small"
    DIVERGED_CRITIC = "critic diverged"
    WEAK_CRITIC = "critic explains nothing"
    LOST_ENTROPY = "entropy collapsed early"
    SATURATED = "actions stuck at a bound"
    NO_REWARD = "no reward signal"
    NO_EPISODE = "no episode ended"
    SHORT_HORIZON = "horizon too short"
    RANDOM = "no better than random"
    GREEDY_GAP = "greedy score far from sampled"
    OVERFITTING = "overfitting"
    FLAT_ENTITIES = "entities not declared"
    INFEASIBLE = "cost limit not met"
    BEHIND_BASELINE = "baseline not beaten"
    IMPROVING = "still improving"


class RuleResult(NamedTuple):
    """A problem that one rule detected in one seed."""

    cause: Cause
    evidence: str
    advice: str
    changes: dict[str, Any]  # the fix, as new values by setting name
    column: str  # the column of metrics.csv that shows the problem
    step: int
    command: str = ""  # replaces `changes` if the fix is not a setting change


DiagnosticRule = Callable[[RunHistory], RuleResult | None]

# Settings, grouped by the part of training that they affect.
UPDATE_SETTINGS = (
    "learning_rate",
    "max_kl",
    "decay",
    "decay_fraction",
    "max_grad_norm",
    "optimizer",
    "clip",
    "epochs",
)
NORMALIZATION_SETTINGS = (
    "normalize_observations",
    "normalize_rewards",
    "normalize_advantages",
    "layer_norm",
)
CRITIC_SETTINGS = (
    *("critic_learning_rate", "level_rate", "value_coef", "shared", "gae_lambda"),
    *("time_aware", "horizon_warm_up"),
    *("target_every", "target_rate", "double"),
)
EXPLORATION_SETTINGS = (
    *("entropy_coef", "choice_floor", "log_std", "noise_correlation", "bound_coef", "activation"),
    *(
        "adaptive_scale",
        "curiosity",
        "rehearsal",
        "entropy_aim",
        "epsilon_final",
        "epsilon_fraction",
    ),
)

# Fixes scale these settings away from their defaults. After two consecutive fixes, the ratio to
# the default is still within `FIX_SCALE_RANGE`.
SCALED_BY_FIXES = ("learning_rate", "critic_learning_rate", "max_kl", "entropy_coef")
FIX_SCALE_RANGE = (1 / 16, 100)
# A higher value of these settings means a larger update.
STEP_SIZE_SETTINGS = (
    "kl_aim",
    "learning_rate",
    "critic_learning_rate",
    "max_kl",
    "max_grad_norm",
    "clip",
    "epochs",
)


def restore_defaults(
    history: RunHistory, names: Iterable[str], direction: int = 0, /, **fallback: Any
) -> dict[str, Any]:
    """Return the changes that restore the settings in `names` to their defaults.

    Args:
        direction: 1 if the fix needs larger updates, -1 if it needs smaller ones, else 0. A change
            that would move the step size in the opposite direction is omitted.
        fallback: The changes to return if there is nothing to restore.
    """
    current, defaults = history.settings.as_dict(), history.default_settings.as_dict()
    min_scale, max_scale = FIX_SCALE_RANGE
    changes = {}
    for name in names:
        value, default = current.get(name), defaults.get(name)
        if value == default or name in _get_frozen_settings(history):
            continue
        assert value is not None and default is not None
        if name in STEP_SIZE_SETTINGS and value and direction * (default - value) < 0:
            continue
        new_value = default
        if (
            name in SCALED_BY_FIXES
            and default
            and min_scale <= value / default <= max_scale * 1.001
        ):
            # An earlier fix may have set this value, and the default would repeat that failed run.
            if not (name in STEP_SIZE_SETTINGS and direction):
                continue
            new_value = float(f"{default * (value / default) ** 0.4:.2g}")
        changes[name] = new_value
    inactive = _get_inactive_settings(history, current | changes)
    effective_changes = {
        name: value
        for name, value in changes.items()
        if name not in inactive and value != current[name]
    }
    return effective_changes or fallback


def _get_frozen_settings(history: RunHistory) -> set[str]:
    """Return the settings that a fine-tuned run inherits from its initial policy."""
    if not history.config.run.start_from:
        return set()
    architecture = history.policy_header.get("architecture", ())
    return {*architecture, "log_std"} if architecture else set()


def _get_inactive_settings(history: RunHistory, settings: dict[str, Any]) -> set[str]:
    """Return the settings that have no effect, given the action space and `settings`."""
    inactive = {"critic_learning_rate"} if settings.get("shared") else set()
    if history.spaces and not history.spaces.actions.continuous_count:
        inactive |= {"adaptive_scale", "log_std", "noise_correlation", "bound_coef"}
    if history.spaces and not history.spaces.actions.category_counts:
        inactive |= {"choice_floor", "rehearsal"}
    return inactive


def reduce_step_size(history: RunHistory) -> dict[str, Any]:
    settings = history.settings.as_dict()
    name = "max_kl" if math.isfinite(settings.get("max_kl", math.inf)) else "learning_rate"
    return {name: settings[name] / 4}


def increase_exploration(history: RunHistory) -> dict[str, Any]:
    entropy_coef = history.settings.as_dict().get("entropy_coef")
    if entropy_coef is None:
        return scale_total_steps(history, 4)
    return {"entropy_coef": max(10 * entropy_coef, 0.01)}


def scale_total_steps(history: RunHistory, factor: int) -> dict[str, Any]:
    return {"steps": factor * history.config.run.steps}


def enable_memory(history: RunHistory) -> dict[str, Any]:
    """Return the change to a recurrent policy, or none if it is recurrent already or cannot be."""
    is_feedforward = history.settings.as_dict().get("memory") == "none"
    if is_feedforward and "memory" not in _get_frozen_settings(history):
        return {"memory": "gru"}
    return {}
