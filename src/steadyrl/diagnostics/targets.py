"""Diagnostic rules on what the user asked of a run: to keep cost limits and to beat a baseline."""

from typing import Any

from steadyrl.console import format_command, format_number
from steadyrl.diagnostics.fixes import Cause, RuleResult, scale_total_steps
from steadyrl.diagnostics.history import RunHistory
from steadyrl.evaluation.text import format_baseline
from steadyrl.runs import directory
from steadyrl.settings.schema import UNNAMED


def detect_cost_violation(history: RunHistory) -> RuleResult | None:
    """Detect a final policy whose mean cost is above a limit."""
    summary = history.summary
    if summary.get("feasible") is not False:
        return None
    costs = summary["costs"]
    key, cost = next((key, cost) for key, cost in costs.items() if cost["mean"] > cost["limit"])
    advice, changes, command = "Train for longer.", scale_total_steps(history, 2), ""
    if summary["best_feasible"]:
        advice, changes = "The best policy was within every limit. Confirm that, and use it.", {}
        best_path = history.run.path.resolve() / directory.BEST
        command = format_command("eval", best_path, "--episodes", 100)
    elif cost["out_of_reach"]:
        advice = (
            "The limit seems out of reach: the policy was trained mostly to lower this cost. Check "
            "that a controller can meet it, or raise it."
        )
        limits = {name: x["limit"] for name, x in costs.items()} | {key: cost["mean"]}
        changes = {"cost_limit": ",".join(f"{name}={x:.4g}" for name, x in limits.items())}
    return RuleResult(
        Cause.INFEASIBLE,
        f"The final policy's {key} is {format_number(cost['mean'])} per episode, above the limit "
        f"of {format_number(cost['limit'])}.",
        advice,
        changes,
        "episode_cost",
        summary["steps"],
        command,
    )


def detect_unbeaten_baseline(history: RunHistory) -> RuleResult | None:
    """Detect a final policy that is not clearly better than a baseline that keeps the limits."""
    summary = history.summary
    if summary.get("baseline_return") is None:
        return None
    if any(cost["baseline"] > cost["limit"] for cost in summary["costs"].values()):
        return None
    if (interval := summary["baseline_difference_interval"]) and interval[0] > 0:
        return None
    settings = history.config.run
    advice, command = "Train for longer.", ""
    changes: dict[str, Any] = (
        {"steps": "auto"} if settings.steps == 0 else scale_total_steps(history, 4)
    )
    if summary["baseline_difference"] > 0:
        advice, changes = "The policy may be better. Compare them on more episodes.", {}
        baseline = "FILE.py:NAME" if settings.baseline == UNNAMED else settings.baseline
        arguments = ("--baseline", baseline, "--episodes", 10 * summary["eval_episodes"])
        command = format_command("eval", history.run.path.resolve(), *arguments)
    elif not settings.demonstrations and settings.baseline != UNNAMED:
        advice, changes = "Start from the baseline.", {"demonstrations": settings.baseline}
    return RuleResult(
        Cause.BEHIND_BASELINE,
        f"The baseline scores {format_baseline(summary)}.",
        advice,
        changes,
        "episode_return",
        summary["steps"],
        command,
    )
