"""Policy evaluation."""

from steadyrl.evaluation.episodes import (
    MAX_EVAL_ENVS,
    count_eval_envs,
    evaluate_policy,
    evaluate_random_policy,
    run_episodes,
)
from steadyrl.evaluation.result import Evaluation, compute_mean_metric
from steadyrl.evaluation.text import format_clone, format_comparisons, format_evaluation

__all__ = [
    "MAX_EVAL_ENVS",
    "Evaluation",
    "compute_mean_metric",
    "count_eval_envs",
    "evaluate_policy",
    "evaluate_random_policy",
    "format_clone",
    "format_comparisons",
    "format_evaluation",
    "run_episodes",
]
