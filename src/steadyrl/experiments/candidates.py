"""The statistics of a comparison, computed from its runs. docs/which-algorithm.md defines each."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from steadyrl.console import format_number
from steadyrl.experiments.workspace import RunResult, get_curve_steps
from steadyrl.runs import aggregate

PERMUTATION_COUNT = 20_000
# With fewer seeds on each side, `is_significantly_better` is false for any scores.
MIN_SEEDS = 4


class Estimate(NamedTuple):
    """An interquartile mean over seeds, with its 95% confidence interval."""

    value: float
    low: float
    high: float
    seeds: tuple[float, ...]  # the score of each seed

    @classmethod
    def from_seeds(cls, scores: Sequence[float]) -> Estimate:
        return cls(
            float(aggregate.compute_iqm(scores)),
            *aggregate.compute_iqm_interval(scores),
            tuple(scores),
        )

    def __str__(self) -> str:
        text = format_number(self.value)
        if len(self.seeds) > 1:
            text += f" ({format_number(self.low)} to {format_number(self.high)})"
        return text


def is_significantly_better(better: Estimate, worse: Estimate) -> bool:
    """Apply a two-sided rank-sum permutation test at the 5% level."""
    scores = np.array(better.seeds + worse.seeds)
    ranks, seed_count = np.sign(scores[:, None] - scores).sum(1), len(better.seeds)
    permuted = np.random.default_rng(0).permuted(np.tile(ranks, (PERMUTATION_COUNT, 1)), axis=1)
    p_value = (permuted[:, :seed_count].sum(1) >= ranks[:seed_count].sum()).mean()
    return bool(p_value <= 0.025)


@dataclass
class Candidate:
    """One contender of a comparison. It has no runs if it does not support the action space."""

    name: str
    algo: str
    action_spaces: list[str]
    runs: list[RunResult] = field(default_factory=list)  # with unchanged settings, one per seed
    runs_by_rate_factor: dict[float, list[RunResult]] = field(default_factory=dict)
    runs_by_num_envs: dict[int, list[RunResult]] = field(default_factory=dict)

    @property
    def score(self) -> Estimate:
        return Estimate.from_seeds([result.score for result in self.runs])

    @property
    def area(self) -> Estimate:
        return Estimate.from_seeds([result.area for result in self.runs])

    @property
    def curves(self) -> NDArray[np.float64]:
        """The learning curve of each seed, [CURVE_POINTS, seeds]."""
        return np.stack([result.curve for result in self.runs], -1)

    def get_info_metrics(self) -> dict[str, float]:
        """Return the mean of each `info` metric over the seeds that report it."""
        per_seed = [result.get_info_metrics() for result in self.runs]
        names = dict.fromkeys(name for metrics in per_seed for name in metrics)
        return {
            name: statistics.fmean(metrics[name] for metrics in per_seed if name in metrics)
            for name in names
        }

    def aggregate_summaries(self) -> dict[str, Any]:
        """Combine the summaries of the seeds that finished, as for a run of several seeds."""
        summaries = [result.run.summary for result in self.runs if not result.has_diverged]
        return aggregate.aggregate_seeds(summaries) if summaries else {}

    @property
    def collapse_count(self) -> int:
        return sum(result.has_collapsed for result in self.runs)

    def find_steps_to_threshold(self, threshold: float) -> list[float]:
        """Return the first step at which each seed reaches `threshold`, or infinity."""
        steps = get_curve_steps(self.runs[0].run.config.run.steps)
        return [float(steps[curve >= threshold].min(initial=math.inf)) for curve in self.curves.T]

    def get_rate_scores(self) -> dict[float, Estimate]:
        """Return the score at each learning rate factor. All factors use the same seeds."""
        return {
            factor: Estimate.from_seeds([result.score for result in results])
            for factor, results in sorted(self.runs_by_rate_factor.items())
        }

    def get_speeds(self) -> dict[int, float]:
        """Return the median steps per second at each `num_envs`."""
        return {
            num_envs: compute_median_timing(results, "steps_per_second")
            for num_envs, results in sorted(self.runs_by_num_envs.items())
        }


def compute_median_timing(results: Sequence[RunResult], key: str) -> float:
    """Return the median of `summary[key]` over the finished runs, or NaN if all diverged."""
    values = [result.run.summary[key] for result in results if not result.has_diverged]
    return float(statistics.median(values)) if values else math.nan
