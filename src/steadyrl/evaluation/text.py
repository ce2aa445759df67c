"""Formats `Evaluation.as_dict`, or the summary of a run, as text."""

from collections.abc import Iterator, Mapping
from typing import Any

from steadyrl.console import format_number


def format_evaluation(summary: Mapping[str, Any], max_steps: int) -> str:
    """Format the result of `Evaluation.as_dict` as one line."""
    count, text = summary["eval_episodes"], format_number(summary["eval_return"])
    episodes = f"{count} {summary['eval_actions']} {'episodes' if count > 1 else 'episode'}"
    if summary["eval_capped"]:
        limit = "max_seconds" if summary.get("eval_timed_out") else f"{max_steps:,} steps"
        episodes += f"; {summary['eval_capped']} truncated at {limit}"
    if interval := summary.get("eval_interval"):
        low, high = map(format_number, interval)
        text += f" ± {format_number(summary['eval_std'])} (standard deviation of {episodes}); "
        text += f"the mean's 95% interval is {low} to {high}"
    else:
        text += f" ({episodes})"
    if (success_rate := summary.get("success_rate")) is not None:
        text += f"; {success_rate:.0%} succeeded"
    if interval := summary.get("success_interval"):
        text += f" ({interval[0]:.0%} to {interval[1]:.0%})"
    return text


def format_comparisons(summary: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    """Yield a label and a verdict for each cost, and for the baseline."""
    costs = summary.get("costs", {})
    for key, cost in costs.items():
        name = f"{key} " if len(costs) > 1 else ""
        yield "Cost", name + _format_cost(cost)
    if summary.get("baseline_return") is not None:
        yield "Baseline", format_baseline(summary)


def format_baseline(summary: Mapping[str, Any]) -> str:
    difference, interval = summary["baseline_difference"], summary["baseline_difference_interval"]
    verdict = "no clear difference"
    if interval and not interval[0] <= 0 <= interval[1]:
        verdict = f"the policy is {'better' if difference > 0 else 'worse'}"
    return (
        f"{format_number(summary['baseline_return'])} on the same seeds; {verdict}: "
        f"{'+' if difference > 0 else ''}{_format_estimate(difference, interval)}"
    )


def format_clone(clone: Mapping[str, Any]) -> str:
    """Format the value of "clone" in a run's summary."""
    fits = []
    if clone["accuracy"] is not None:
        fits.append(f"accuracy {clone['accuracy']:.1%}")
    if clone["r_squared"] is not None:
        fits.append(f"R² {clone['r_squared']:.3f}")
    fit = f", with held-out {' and '.join(fits)}" if fits else ""
    return f"{clone['steps']:,} demonstrated steps{fit}"


def _format_cost(cost: Mapping[str, Any]) -> str:
    mean, interval, limit = cost["mean"], cost["interval"], cost["limit"]
    text = _format_estimate(mean, interval)
    if limit is not None:
        if mean > limit:
            verdict = "was NOT met" + (
                ", and seems out of reach" if cost.get("out_of_reach") else ""
            )
        elif interval and interval[1] <= limit:
            verdict = "was met"
        else:
            verdict = "was met on average, but more episodes are needed to be sure"
        text += f"; the limit of {format_number(limit)} {verdict}"
    if cost["baseline"] is not None:
        text += f"; the baseline's is {format_number(cost['baseline'])}"
    return text


def _format_estimate(mean: float, interval: list[float] | None) -> str:
    if not interval:
        return format_number(mean)
    return "{} (95% interval {} to {})".format(*map(format_number, (mean, *interval)))
