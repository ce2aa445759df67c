"""Merges the rule results of a run's seeds into findings, and summarizes them."""

import math
import os
import textwrap
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from steadyrl.console import format_number
from steadyrl.diagnostics.commands import format_fix_command
from steadyrl.diagnostics.fixes import Cause, RuleResult
from steadyrl.diagnostics.history import RunHistory
from steadyrl.diagnostics.rules import MIN_ROWS, apply_rules
from steadyrl.runs.stored import StoredRun


@dataclass(frozen=True)
class Finding:
    """One problem that `diagnose` detected in a run.

    Attributes:
        cause: The kind of problem. It is a string enum, such as `"updates too large"`.
        evidence: The measurements that show the problem, from the first of `seeds`.
        advice: What to change.
        command: A shell command that applies the advice.
        column: The column of metrics.csv that shows the problem.
        step: The env step at which `column` shows it.
        seeds: All seeds that have the problem.
    """

    cause: Cause
    evidence: str
    advice: str
    command: str
    column: str
    step: int
    seeds: tuple[int, ...]

    def __str__(self) -> str:
        text = textwrap.fill(
            f"{self.evidence} {self.advice}", 80, initial_indent="  ", subsequent_indent="  "
        )
        return f"{self.cause.capitalize()}\n{text}\n  $ {self.command}"


def diagnose(run: StoredRun | str | os.PathLike[str]) -> list[Finding]:
    """Detect training problems in the logs of a finished or unfinished run.

    Args:
        run: A `Run` or a run directory, with one seed or several.

    Returns:
        One finding per cause, or an empty list. Findings that affect the most seeds come first.
        Within a seed, root causes precede their symptoms.
    """
    run = run if isinstance(run, StoredRun) else StoredRun(run)
    return diagnose_seeds(run.seeds, run)


def diagnose_seeds(
    seeds: Sequence[StoredRun], parent_run: StoredRun | None = None
) -> list[Finding]:
    """Return one finding per cause that any of `seeds` has.

    Args:
        seeds: Single-seed runs with the same settings.
        parent_run: The run that contains `seeds`, to which the commands apply. If it is None, as
            in a comparison, each command applies to the first affected seed.
    """
    matches_by_cause: dict[Cause, list[tuple[RunHistory, RuleResult]]] = {}
    for history in map(RunHistory, seeds):
        for result in apply_rules(history):
            matches_by_cause.setdefault(result.cause, []).append((history, result))
    findings = []
    for cause, matches in sorted(matches_by_cause.items(), key=lambda item: -len(item[1])):
        history, result = matches[0]
        affected_seeds = tuple(seed_history.config.run.seed for seed_history, _ in matches)
        evidence = result.evidence
        if len(seeds) > 1:
            seed_count = f"{len(matches)} of {len(seeds)} seeds"
            evidence = f"In {seed_count}, such as seed {affected_seeds[0]}. {evidence}"
        changes, advice = _resolve_stop_conditions(history, result)
        command = result.command or format_fix_command(parent_run or history.run, changes)
        findings.append(
            Finding(cause, evidence, advice, command, result.column, result.step, affected_seeds)
        )
    return findings


def format_verdict(seeds: Sequence[StoredRun], findings: Sequence[Finding]) -> str:
    """Summarize the number of findings, with any reason why they may be incomplete."""
    histories = list(map(RunHistory, seeds))
    row_count = max(map(len, histories), default=0)
    if row_count < MIN_ROWS and not findings:
        return f"Not enough data: metrics.csv has {row_count} of the {MIN_ROWS} required rows."
    if findings:
        summary = "1 finding" if len(findings) == 1 else f"{len(findings)} findings"
    else:
        summary = "No problem found"
    if not all(seed.finished for seed in seeds):
        return f"{summary} so far; the run has not finished."
    threshold = histories[0].reward_threshold
    is_solved = any(history.is_solved for history in histories)
    if not findings and not math.isnan(threshold) and not is_solved:
        return (
            f"{summary}, but the return is below the env's reward_threshold of "
            f"{format_number(threshold)}. More steps may reach it."
        )
    return f"{summary}."


def _resolve_stop_conditions(history: RunHistory, result: RuleResult) -> tuple[dict[str, Any], str]:
    """Return the changes and advice of `result`, so that no stop condition defeats more `steps`."""
    changes, advice, run_settings = result.changes, result.advice, history.config.run
    if "steps" not in changes:
        return changes, advice
    if _has_remaining_steps(history):
        # Raising `steps` would lengthen schedules that the run has not completed yet.
        changes = {name: value for name, value in changes.items() if name != "steps"}
        advice = (
            f"max_seconds stopped the run before its {run_settings.steps:,} steps. "
            "Train for the remaining steps."
        )
        return changes | {"max_seconds": math.inf}, advice
    if math.isfinite(run_settings.max_seconds):
        changes = changes | {"max_seconds": math.inf}
    if history.summary.get("stopped_by") == "stop_at":
        changes = changes | {"stop_at": math.inf}
    return changes, advice


def _has_remaining_steps(history: RunHistory) -> bool:
    is_timed_out = history.summary.get("stopped_by") == "max_seconds"
    return is_timed_out and history.get_step(-1) < history.config.run.steps
