"""Statistics over seeds that are robust to outliers (Agarwal et al., 2021)."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from steadyrl.intervals import compute_t_quantile
from steadyrl.migrations import upgrade_summary


def compute_iqm(scores: ArrayLike) -> Any:
    """Return the interquartile mean (the mean of the middle 50%) along the last axis."""
    sorted_scores = np.sort(np.asarray(scores, np.float64))
    trim_count = sorted_scores.shape[-1] // 4
    return sorted_scores[..., trim_count : sorted_scores.shape[-1] - trim_count].mean(-1)


def compute_iqm_interval(scores: ArrayLike) -> tuple[float, float]:
    """Return a 95% confidence interval of the interquartile mean (Tukey and McLaughlin, 1963).

    A bootstrap interval would be far too narrow with few seeds.
    """
    sorted_scores = np.sort(np.asarray(scores, np.float64))
    count, center = len(sorted_scores), float(compute_iqm(sorted_scores))
    trim_count = count // 4
    if (kept_count := count - 2 * trim_count) < 2:
        return center, center
    winsorized = sorted_scores.clip(sorted_scores[trim_count], sorted_scores[-trim_count - 1])
    standard_error = np.sqrt(count * winsorized.var() / (kept_count * (kept_count - 1)))
    margin = compute_t_quantile(kept_count - 1) * float(standard_error)
    return center - margin, center + margin


def aggregate_seeds(summaries: list[dict[str, Any]]) -> dict[str, Any]:
    """Combine the training or evaluation summaries of several seeds into one."""
    returns = [summary["eval_return"] for summary in summaries]
    means: dict[str, Any] = {}
    for name in ("success_rate", "random_return", "random_success_rate"):
        if name in summaries[0]:  # an evaluation summary has no random baseline
            values = [upgrade_summary(summary)[name] for summary in summaries]
            means[name] = None if None in values else float(np.array(values).mean())
    return {
        "eval_return": float(compute_iqm(returns)),
        "eval_interval": compute_iqm_interval(returns),
        **means,
        **_aggregate_comparisons(summaries),
        "seeds": summaries,
    }


def _aggregate_comparisons(summaries: list[dict[str, Any]]) -> dict[str, Any]:
    """Combine the seeds' baseline differences and costs, which summaries may lack.

    A cost is that of the worst seed, since a limit must hold for whichever seed is deployed.
    """
    combined: dict[str, Any] = {}
    differences: list[Any] = [summary.get("baseline_difference") for summary in summaries]
    if None not in differences:
        interval = summaries[0]["baseline_difference_interval"]
        combined |= {
            "baseline_return": float(compute_iqm([x["baseline_return"] for x in summaries])),
            "baseline_difference": float(compute_iqm(differences)),
            "baseline_difference_interval": (
                compute_iqm_interval(differences) if len(summaries) > 1 else interval
            ),
        }
    if all(summary.get("costs") for summary in summaries):
        costs = {
            key: max((summary["costs"][key] for summary in summaries), key=lambda x: x["mean"])
            for key in summaries[0]["costs"]
        }
        is_feasible = summaries[0]["feasible"] and all(x["feasible"] for x in summaries)
        first_cost = next(iter(costs.values()))["mean"]
        combined |= {"eval_cost": first_cost, "costs": costs, "feasible": is_feasible}
    return combined
