"""The parts of a run's summary that describe its final evaluation."""

import math
from typing import Any, NamedTuple

from steadyrl.costs import OUT_OF_REACH_MULTIPLIER
from steadyrl.evaluation import Evaluation
from steadyrl.runs.metrics import Metrics


class Rank(NamedTuple):
    """Orders the evaluated policies of a run. A feasible one beats any other."""

    feasibility: float = -math.inf  # minus `Evaluation.violation`
    score: float = -math.inf  # the `score_by` metric
    eval_return: float = -math.inf

    @classmethod
    def from_header(cls, header: dict[str, Any]) -> Rank:
        """Read the header of a best policy, to which older releases wrote fewer fields."""
        return cls(0.0)._replace(**{name: header[name] for name in cls._fields if name in header})


NO_RANK = Rank()


def summarize_results(
    result: Evaluation, random_result: Evaluation, score_by: str, best: Rank, row: Metrics | None
) -> dict[str, Any]:
    """Summarize the final `result`, given the `best` policy's rank and the last metrics `row`."""
    summary = result.as_dict()
    columns = row.extra if row else {}
    for key, limit in result.cost_limits.items():
        multiplier = columns.get(f"multiplier.{key}", columns.get("multiplier", 0))
        is_exceeded = result.costs[key] > limit and best.feasibility < 0
        summary["costs"][key]["out_of_reach"] = is_exceeded and multiplier > OUT_OF_REACH_MULTIPLIER
    return summary | {
        "score_by": score_by,
        "score": result.get_metric(score_by),
        "best_return": best.eval_return if best > NO_RANK else None,
        "best_feasible": best.feasibility == 0 if result.cost_limits else None,
        "random_return": random_result.mean,
        "random_std": random_result.std,
        "random_episodes": len(random_result.returns),
        "random_success_rate": random_result.success_rate,
    }
