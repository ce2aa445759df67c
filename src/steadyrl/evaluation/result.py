"""The result of an evaluation: its episodes and their statistics."""

import itertools
import math
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from steadyrl.costs import COST_KEY, name_cost_columns
from steadyrl.envs.info_metrics import MAX_INFO_METRICS, SUCCESS_KEYS, find_success_key
from steadyrl.errors import EnvError, SettingsError, format_suggestion
from steadyrl.evaluation.text import format_comparisons, format_evaluation
from steadyrl.intervals import compute_bounded_interval, compute_mean_interval


def compute_mean_metric(
    metric_name: str, returns: Sequence[float], info_metrics: Mapping[str, Sequence[float | None]]
) -> float | None:
    """Return the mean of a metric over episodes, or None if no episode reported it.

    Args:
        metric_name: A value of `score_by`.
        returns: The return of each episode.
        info_metrics: For each `info` key, its value in each episode, or None if absent.
    """
    if metric_name == "return":
        return statistics.fmean(returns)
    if metric_name == "success_rate":
        # An episode without the key, or truncated by the evaluation, counts as a failure.
        key = find_success_key(info_metrics)
        return None if key is None else sum(filter(None, info_metrics[key])) / len(returns)
    values = [x for x in info_metrics.get(metric_name.partition(".")[2], ()) if x is not None]
    sign = -1 if metric_name[0] == "-" else 1
    return statistics.fmean(values) * sign if values else None


@dataclass(frozen=True)
class Evaluation:
    """The per-episode results of an evaluation, with summary statistics.

    `evaluate` and `Trainer.evaluate` return one. `str(evaluation)` is a summary.

    Attributes:
        returns: The undiscounted return of each episode.
        lengths: The number of steps in each episode.
        deterministic: Whether actions were greedy rather than sampled.
        capped: The number of episodes that the evaluation truncated, at `max_steps` or on timeout.
        max_steps: The length at which the evaluation truncates an episode.
        infos: For each episode, the numeric and boolean entries of `info` at its last step.
        timed_out: Whether `max_seconds` truncated episodes before `max_steps`.
        other_returns: Returns of a reference policy. If all `returns` are equal, `interval`
            treats these as possible outcomes.
        info_sums: For each cost's key in `info`, its sum over each episode.
        cost_limits: The limit on the mean of each cost.
        baseline: The evaluation of a baseline on the same episode seeds, if there is one.
    """

    returns: tuple[float, ...]
    lengths: tuple[int, ...]
    deterministic: bool
    capped: int
    max_steps: int
    infos: tuple[dict[str, float], ...] = field(default=(), hash=False, repr=False)
    timed_out: bool = False
    other_returns: tuple[float, ...] = field(default=(), compare=False, repr=False)
    # Not compared: a sum is NaN if the env lacks the key, and NaN is unequal to itself.
    info_sums: dict[str, tuple[float, ...]] = field(default_factory=dict, compare=False, repr=False)
    cost_limits: dict[str, float] = field(default_factory=dict, hash=False, repr=False)
    baseline: Evaluation | None = field(default=None, repr=False)

    @property
    def mean(self) -> float:
        """The mean episode return."""
        return statistics.fmean(self.returns)

    @property
    def std(self) -> float:
        """The population standard deviation of the episode returns."""
        return statistics.pstdev(self.returns)

    @property
    def interval(self) -> tuple[float, float] | None:
        """The 95% confidence interval of `mean`, allowing for skew and for rare outcomes.

        None if there are fewer than two episodes, or if the evaluation timed out.
        """
        if len(self.returns) < 2 or self.timed_out:
            return None
        return compute_mean_interval(self.returns, self.other_returns)

    @property
    def success_interval(self) -> tuple[float, float] | None:
        """The 95% Clopper-Pearson interval of `success_rate`.

        None if the env reports no success flag, or if the evaluation timed out.
        """
        if (key := find_success_key(self._info_metrics)) is None or self.timed_out:
            return None
        successes = [value or 0.0 for value in self._info_metrics[key]]
        return compute_bounded_interval(successes, min(0, *successes), max(1, *successes))

    @cached_property
    def _info_metrics(self) -> dict[str, list[float | None]]:
        keys = itertools.islice(dict.fromkeys(itertools.chain(*self.infos)), MAX_INFO_METRICS)
        names = [*keys, *(key for key in SUCCESS_KEYS if any(key in x for x in self.infos))]
        return {name: [info.get(name) for info in self.infos] for name in names}

    def get_metric(self, name: str) -> float | None:
        """Return the mean of a metric over episodes, or None if no episode reported it.

        Args:
            name: "return", "success_rate", "info.NAME", or "-info.NAME" for the negated mean.
        """
        return compute_mean_metric(name, self.returns, self._info_metrics)

    def require_metric(self, name: str) -> float:
        """Return `get_metric(name)`, or -inf if it is missing and every episode was truncated.

        Raises:
            SettingsError: An episode ran to completion, and no episode reported the metric.
        """
        if (value := self.get_metric(name)) is not None:
            return value
        if self.capped == len(self.returns):
            return -math.inf
        available = ["return", *(f"info.{key}" for key in self._info_metrics)]
        raise SettingsError(
            f"score_by={name!r} is not in the final info of any episode. "
            f"{format_suggestion(name, available)} Otherwise, report it in info at the end of "
            "every episode."
        )

    @property
    def info(self) -> dict[str, float]:
        """The mean of each entry of `infos`, over the episodes that reported it."""
        return {name: self.get_metric(f"info.{name}") or 0.0 for name in self._info_metrics}

    @property
    def success_rate(self) -> float | None:
        """The fraction of episodes whose final `info` has a true success flag.

        None if no episode reports a flag, such as `is_success`.
        """
        return self.get_metric("success_rate")

    @property
    def costs(self) -> dict[str, float]:
        """The mean episode sum of each constrained cost or, without limits, of `info["cost"]`."""
        keys = self.cost_limits or self.info_sums.keys() & {COST_KEY}
        means = {key: statistics.fmean(self.info_sums[key]) for key in keys}
        return {key: mean for key, mean in means.items() if math.isfinite(mean)}

    @property
    def cost(self) -> float | None:
        """The first of `costs`, or None if the env reports no cost."""
        return next(iter(self.costs.values()), None)

    @property
    def violation(self) -> float:
        """The sum of the amounts by which `costs` exceed their limits, each relative to itself."""
        pairs = ((self.costs[key], limit) for key, limit in self.cost_limits.items())
        return sum((x - limit) / (abs(x) + abs(limit)) for x, limit in pairs if x > limit)

    def apply_cost_limits(self, cost_limits: dict[str, float]) -> Evaluation:
        """Return a copy with `cost_limits`. Raises `EnvError` if a step lacked one of the costs."""
        limited = replace(self, cost_limits=cost_limits)
        for key in cost_limits.keys() - limited.costs.keys():
            other_keys = self._info_metrics.keys() - {key}
            hint = f" {format_suggestion(key, other_keys)}" if other_keys else ""
            raise EnvError(
                f"cost_limit needs a finite number in info[{key!r}] at every step, but a step had "
                f"none. Return it, as 0 where there is no cost, or name another key.{hint}"
            )
        return limited

    @property
    def baseline_return(self) -> float | None:
        """The baseline's mean return on the same episode seeds, or None without a baseline."""
        return self.baseline.mean if self.baseline else None

    @property
    def baseline_difference(self) -> float | None:
        """`mean` minus `baseline_return`."""
        return self.mean - self.baseline.mean if self.baseline else None

    @property
    def baseline_difference_interval(self) -> tuple[float, float] | None:
        """The 95% confidence interval of `baseline_difference`, from the paired differences."""
        if self.baseline is None or len(self.returns) < 2:
            return None
        differences = [x - y for x, y in zip(self.returns, self.baseline.returns, strict=True)]
        return compute_mean_interval(differences) if any(differences) else (0.0, 0.0)

    def pair_with(self, baseline: Evaluation) -> Evaluation:
        """Return a copy with `baseline`, unless a timeout has left either of them incomplete."""
        if self.timed_out or baseline.timed_out or len(self.returns) != len(baseline.returns):
            return self
        return replace(self, baseline=baseline)

    def concatenate(self, other: Evaluation) -> Evaluation:
        """Return an evaluation with the episodes of this one, followed by those of `other`."""
        baseline = None
        if self.baseline and other.baseline:
            baseline = self.baseline.concatenate(other.baseline)
        added_sums = {key: self.info_sums.get(key, ()) + x for key, x in other.info_sums.items()}
        return replace(
            self,
            returns=self.returns + other.returns,
            lengths=self.lengths + other.lengths,
            capped=self.capped + other.capped,
            infos=self.infos + other.infos,
            timed_out=self.timed_out or other.timed_out,
            info_sums=self.info_sums | added_sums,
            baseline=baseline,
        )

    def __str__(self) -> str:
        summary = self.as_dict()
        lines = (f"{label}: {text}" for label, text in format_comparisons(summary))
        return "\n".join([format_evaluation(summary, self.max_steps), *lines])

    def as_dict(self) -> dict[str, Any]:
        """Return the summary statistics, under the keys that summary.json uses."""
        interval, success_interval = self.interval, self.success_interval
        difference_interval = self.baseline_difference_interval
        return {
            "eval_return": self.mean,
            "eval_std": self.std,
            "eval_interval": list(interval) if interval else None,
            "eval_length": statistics.fmean(self.lengths),
            "eval_episodes": len(self.returns),
            "eval_actions": "greedy" if self.deterministic else "sampled",
            "eval_capped": self.capped,
            "eval_timed_out": self.timed_out,
            "success_rate": self.success_rate,
            "success_interval": list(success_interval) if success_interval else None,
            "info": self.info,
            "baseline_return": self.baseline_return,
            "baseline_difference": self.baseline_difference,
            "baseline_difference_interval": list(difference_interval or ()) or None,
            "eval_cost": self.cost,
            "costs": {key: self._summarize_cost(key) for key in self.costs},
            "feasible": not self.violation if self.cost_limits else None,
        }

    def _summarize_cost(self, key: str) -> dict[str, Any]:
        sums, limit = self.info_sums[key], self.cost_limits.get(key)
        interval = None
        if len(sums) > 1 and not self.timed_out:  # equal sums allow for a rare one at the limit
            interval = list(compute_mean_interval(sums, () if limit is None else (limit,)))
        baseline_sums = self.baseline.info_sums[key] if self.baseline else None
        baseline = statistics.fmean(baseline_sums) if baseline_sums else None
        return {"mean": self.costs[key], "interval": interval, "limit": limit, "baseline": baseline}

    def as_column_values(self) -> dict[str, float]:
        """Return the evaluation columns of metrics.csv, which are empty after a timeout."""
        if self.timed_out:
            return {}
        columns = {"eval_return": self.mean}
        columns |= {f"eval_info.{name}": value for name, value in self.info.items()}
        if costs := [self.costs[key] for key in self.cost_limits]:
            cost_columns = name_cost_columns("eval_cost", [*self.cost_limits])
            columns |= {name: costs[index] for name, index in cost_columns.items()}
        if self.success_rate is not None:
            columns["eval_success_rate"] = self.success_rate
        return columns
