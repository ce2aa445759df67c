"""Statistics of one seed's training logs, for rules that do not depend on the reward scale."""

import math
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from steadyrl.console import format_number
from steadyrl.runs import directory
from steadyrl.runs.stored import StoredRun
from steadyrl.runs.tables import EPISODE_COLUMNS, read_table
from steadyrl.settings import AlgorithmSettings, merge_settings
from steadyrl.spaces import Spaces
from steadyrl.spaces.entities import EntitySpec
from steadyrl.storage import handle_read_errors, load_tensors

Column = NDArray[np.float64]

# The initial policy is close to uniform, so the episodes in the first `INITIAL_FRACTION` of the
# steps serve as a random baseline.
INITIAL_FRACTION = 0.02
MIN_INITIAL_EPISODES, MAX_INITIAL_EPISODES = 8, 400
# Returns are compared between windows of at least this many episodes and this fraction of the rows.
WINDOW_EPISODES = 10
WINDOW_FRACTION = 0.03
MIN_STD_ROWS = 8
UNIT_GAUSSIAN_ENTROPY = 0.5 * math.log(math.tau * math.e)


class MeanEstimate(NamedTuple):
    """A mean return and its standard error. Both are NaN if no episode ended."""

    mean: float
    standard_error: float

    def __str__(self) -> str:
        rounded_error = float(f"{self.standard_error:.2g}")
        return f"{format_number(self.mean)} ± {format_number(rounded_error)}"

    def is_above(self, other: MeanEstimate, z_score: float) -> bool:
        """Return whether this mean exceeds `other` by more than `z_score` standard errors."""
        tolerance = 1e-6 * abs(self.mean)  # the logs have 7 significant digits
        combined_error = math.hypot(self.standard_error, other.standard_error)
        return self.mean - other.mean > z_score * combined_error + tolerance


class Collapse(NamedTuple):
    peak: MeanEstimate
    trough: MeanEstimate
    start_row: int  # the last row of the last window that was still near the peak
    end_row: int  # the last row of the first window that had lost half of the gain


def compute_median(values: Column) -> float:
    """Return the median, ignoring NaN. With no values it is NaN, which fails every comparison."""
    present = np.sort(values[~np.isnan(values)])
    return float(present[len(present) // 2]) if len(present) else math.nan


def compute_mean(values: Column) -> float:
    present = values[~np.isnan(values)]
    return float(present.mean()) if len(present) else math.nan


def compute_max(values: Column) -> float:
    return float(np.fmax.reduce(values, initial=math.nan))


def compute_min(values: Column) -> float:
    return -compute_max(-values)


class RunHistory:
    """The logs of one seed. `history[name]` is a column of metrics.csv; `len` counts its rows."""

    def __init__(self, run: StoredRun) -> None:
        self.run, self.config, self.columns = run, run.config, run.metrics()
        self.settings = self.config.algorithm
        self.steps = self.columns["step"]
        self.summary: dict[str, Any] = run.summary if run.finished else {}

    def __getitem__(self, name: str) -> Column:
        return self.columns[name]

    def __len__(self) -> int:
        return len(self.steps)

    def get_rows(self, start: float, stop: float = 1) -> slice:
        """Return the rows from `start` to `stop`, which are fractions of the row count."""
        return slice(int(start * len(self)), math.ceil(stop * len(self)))

    def get_step(self, row: int) -> int:
        return int(self.steps[row])

    @cached_property
    def policy_header(self) -> dict[str, Any]:
        """The header of the policy file, or an empty dict if the directory has only logs."""
        path = self.run.path / directory.POLICY
        return load_tensors(path, "policy", header_only=True)[1] if path.exists() else {}

    @cached_property
    def spaces(self) -> Spaces | None:
        with handle_read_errors(self.run.path / directory.POLICY, "policy"):
            if not (header := self.policy_header):
                return None
            entities = EntitySpec.from_json(header["architecture"].get("entities", ()))
            return Spaces.from_json(header["spaces"]).replace(entities=entities)

    @cached_property
    def default_settings(self) -> AlgorithmSettings:
        """The defaults for this task. Only the `atari` preset is kept, as it is task-specific."""
        run = self.config.run
        preset = run.preset if run.preset == "atari" else "default"
        names = ("algo", "steps", "stop_at", "demonstrations")
        config = merge_settings(preset=preset, **{name: getattr(run, name) for name in names})
        explicit = self.settings.get_explicit()
        kept_names = explicit.keys() & {"memory", "cost_limit"}
        config = config.merge(**{name: explicit[name] for name in kept_names})
        return config.resolve(self.spaces.shape).algorithm if self.spaces else config.algorithm

    @cached_property
    def exploration(self) -> Column:
        """A normalized measure of the policy's randomness in each row.

        For discrete actions it is entropy as a fraction of a uniform policy's. For continuous
        actions it is the Gaussian's std, in units of half the action range.
        """
        entropy = self["entropy"]
        if self.spaces is None:
            return entropy * math.nan
        if dimension_count := self.spaces.actions.continuous_count:
            return np.exp(np.minimum(entropy / dimension_count - UNIT_GAUSSIAN_ENTROPY, 20))
        # Action masks lower the maximum by an unknown amount, but the initial policy attains it.
        max_entropy = (
            compute_max(entropy)
            if self.spaces.masked
            else np.log(self.spaces.actions.category_counts).sum()
        )
        return entropy / (max_entropy or math.nan)

    @property
    def initial_exploration(self) -> float:
        """`exploration` before the first update. A long run can converge within its first row."""
        logged = compute_max(self.exploration[:1])
        if self.spaces is None or self.config.run.start_from:
            return logged
        if self.spaces.actions.continuous_count:
            return max(logged, math.exp(self.config.as_dict().get("log_std", 0)))
        return max(logged, 1.0)

    # Return statistics

    def _get_row_returns(self, rows: slice) -> tuple[Column, Column]:
        """Return the mean return and the episode count of each row in which an episode ended."""
        counts = self["episodes"][rows]
        return self["episode_return"][rows][counts > 0], counts[counts > 0]

    def estimate_std(self, rows: slice) -> float:
        """Estimate the std of one episode's return from first differences, which remove the trend.

        A few rows can underestimate it, so `rows` is widened to `MIN_STD_ROWS` rows with episodes.
        """
        episode_rows = np.flatnonzero(self["episodes"] > 0)
        start, stop = np.searchsorted(episode_rows, rows.indices(len(self))[:2])
        if stop - start < MIN_STD_ROWS < len(episode_rows):
            start = np.clip((start + stop - MIN_STD_ROWS) // 2, 0, len(episode_rows) - MIN_STD_ROWS)
            rows = slice(episode_rows[start], episode_rows[start + MIN_STD_ROWS - 1] + 1)
        means, counts = self._get_row_returns(rows)
        if len(counts) < 2:
            returns = self.initial_episode_returns
            return float(returns.std()) if len(returns) > 1 else math.nan
        return math.sqrt(np.mean(np.diff(means) ** 2 / (1 / counts[1:] + 1 / counts[:-1])))

    def estimate_mean(self, rows: slice) -> MeanEstimate:
        means, counts = self._get_row_returns(rows)
        if not len(counts):
            return MeanEstimate(math.nan, math.nan)
        standard_error = self.estimate_std(rows) / math.sqrt(counts.sum())
        return MeanEstimate(float(np.average(means, weights=counts)), standard_error)

    def estimate_improvement_rate(self, rows: slice) -> MeanEstimate:
        """Estimate the slope of the return over `rows`, as the gain over a whole run at that slope.

        Progress is the integral of the learning rate schedule. Measured in steps, every curve
        would flatten as the learning rate decays.
        """
        means, counts = self._get_row_returns(rows)
        if len(counts) < 3:
            return MeanEstimate(math.nan, math.nan)
        elapsed = self.steps / self.config.run.steps
        schedule_integral, fraction = elapsed, self.settings.decay_fraction
        if self.settings.decay:
            schedule_integral = elapsed - (elapsed - 1 + fraction).clip(0) ** 2 / (2 * fraction)
        progress = (schedule_integral / schedule_integral[-1])[rows][self["episodes"][rows] > 0]
        centered = progress - np.average(progress, weights=counts)
        sum_of_squares = float(counts @ centered**2)
        slope = float(counts * centered @ (means - means[0])) / sum_of_squares
        return MeanEstimate(slope, self.estimate_std(rows) / math.sqrt(sum_of_squares))

    @cached_property
    def initial_episode_returns(self) -> Column:
        """The first episodes' returns, from the head of episodes.csv, which can be 400,000 rows."""
        path = self.run.path / directory.EPISODES
        table = read_table(path, EPISODE_COLUMNS, MAX_INITIAL_EPISODES)
        episode_count = np.count_nonzero(table["step"] <= INITIAL_FRACTION * self.steps[-1])
        return np.asarray(table["return"][: max(episode_count, MIN_INITIAL_EPISODES)])

    @cached_property
    def initial_return(self) -> MeanEstimate:
        """The mean training return at the start of the run."""
        returns = self.initial_episode_returns
        if len(returns) < 2:
            return MeanEstimate(math.nan, math.nan)
        # With sparse rewards, the first episodes can all have the same return.
        std = float(returns.std(ddof=1)) or self.estimate_std(self.get_rows(0, 0.5))
        return MeanEstimate(float(returns.mean()), std / math.sqrt(len(returns)))

    @cached_property
    def windows(self) -> list[tuple[slice, MeanEstimate]]:
        """Consecutive row ranges with their mean returns, aligned so that the last one is full."""
        windows, stop, episode_count = [], len(self), 0.0
        for row in reversed(range(len(self))):
            episode_count += self["episodes"][row]
            if episode_count >= WINDOW_EPISODES and stop - row >= WINDOW_FRACTION * len(self):
                windows.append((slice(row, stop), self.estimate_mean(slice(row, stop))))
                stop, episode_count = row, 0.0
        return windows[::-1]

    @cached_property
    def final_return(self) -> MeanEstimate:
        """The mean training return over the last window or the last 10%, whichever is longer."""
        start = self.windows[-1][0].start if self.windows else 0
        return self.estimate_mean(slice(min(start, self.get_rows(0.9).start), None))

    @cached_property
    def greedy_return(self) -> MeanEstimate:
        """The final evaluation return of a finished run, with a conservative standard error.

        A few evaluation episodes can underestimate the std, so that of training is a lower bound.
        """
        summary = self.summary
        std = max(summary["eval_std"], self.estimate_std(self.get_rows(0.75)))
        return MeanEstimate(summary["eval_return"], std / math.sqrt(summary["eval_episodes"]))

    @property
    def eval_return(self) -> MeanEstimate:
        """The final evaluation return, as summary.json records it."""
        return self._get_summary_return("eval")

    @property
    def random_return(self) -> MeanEstimate:
        """The return of a uniformly random policy on the evaluation env."""
        return self._get_summary_return("random")

    def _get_summary_return(self, prefix: str) -> MeanEstimate:
        mean, std, episode_count = (
            self.summary.get(f"{prefix}_{name}", math.nan) for name in ("return", "std", "episodes")
        )
        return MeanEstimate(mean, std / math.sqrt(episode_count))

    @property
    def gain(self) -> float:
        return self.final_return.mean - self.initial_return.mean

    @cached_property
    def collapse(self) -> Collapse | None:
        """The first statistically significant drop that lost half of the gain up to that point."""
        is_fine_tuned = bool(self.config.run.start_from)
        peak, start_row = self.initial_return, 0
        # This ignores an early dip that is small relative to the run's largest gain.
        min_drop = (max([peak, *(estimate for _, estimate in self.windows)]).mean - peak.mean) / 4
        for index, (rows, estimate) in enumerate(self.windows):
            peak = max(peak, estimate)
            gain, drop = peak.mean - self.initial_return.mean, peak.mean - estimate.mean
            has_learned = is_fine_tuned or peak.is_above(self.initial_return, 5)
            if drop <= gain / 5:
                start_row = rows.stop - 1
            elif has_learned and drop > max(gain / 2, min_drop) and peak.is_above(estimate, 5):
                trough = min(later for _, later in self.windows[index:])
                return Collapse(peak, trough, start_row, rows.stop - 1)
        return None

    # Classification of the run

    @property
    def reward_threshold(self) -> float:
        """The return at which the env counts as solved, or NaN if it defines none."""
        threshold = self.summary.get("reward_threshold")
        return math.nan if threshold is None else float(threshold)

    @property
    def is_solved(self) -> bool:
        return bool(self.summary.get("eval_return", math.nan) >= self.reward_threshold)

    @cached_property
    def has_improved(self) -> bool:
        """Whether the return rose. `initial_return` is noisy, so a positive trend also counts."""
        has_positive_trend = self.gain > 0 and (
            self.estimate_improvement_rate(self.get_rows(0)).is_above(MeanEstimate(0, 0), 3)
        )
        return has_positive_trend or self.final_return.is_above(self.initial_return, 2)

    @property
    def is_pretrained(self) -> bool:
        return bool(self.config.run.start_from or self.config.run.demonstrations)

    @property
    def has_failed_to_learn(self) -> bool:
        """Whether the return stayed at the random baseline, which a pretrained run lacks."""
        is_comparable = len(self.windows) >= 2 and not self.is_pretrained
        return is_comparable and not self.has_improved

    @property
    def is_underperforming(self) -> bool:
        """Whether the return shows a problem. Many unusual metrics are harmless unless it does."""
        return (
            self.has_failed_to_learn
            or self.collapse is not None
            or self.final_return.mean < self.reward_threshold
        )
