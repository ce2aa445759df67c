"""Aggregates the runners' per-update metrics into metrics rows and episode rows, in memory.

Rows depend only on the updates, and not on timing, chunk sizes or interruptions.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from steadyrl.engine.runner import EpisodeInfos
from steadyrl.engine.state import UpdateMetrics
from steadyrl.envs.info_metrics import MAX_INFO_METRICS, SUCCESS_KEYS, find_success_key
from steadyrl.evaluation import compute_mean_metric
from steadyrl.runs.metrics import INFO_PREFIX, Metrics
from steadyrl.settings import Config

RECENT_EPISODES = 20
# Bounds the size of episodes.csv. metrics.csv still averages over every episode.
EPISODES_PER_ROW = 2000


def find_next_multiple(update_count: int, interval: int, batch_size: int) -> int:
    """Return the first count after `update_count` to reach a new multiple of `interval` steps."""
    next_step = (update_count * batch_size // interval + 1) * interval
    return -(-next_step // batch_size)  # ceiling division


class ColumnSums(dict[str, tuple[float, float]]):
    """Maps each column name to the sum and the count of its values."""

    def add_rows(self, names: Sequence[str], rows: NDArray[Any]) -> None:
        """Accumulate `rows`, [row_count, len(names)], in which NaN marks a missing value."""
        is_present = ~np.isnan(rows)
        previous = np.array([self.get(name, (0.0, 0.0)) for name in names]).T
        # cumsum adds sequentially, so rounding does not depend on the chunk sizes.
        totals = np.vstack([previous[0], np.where(is_present, rows, 0)]).cumsum(0)[-1]
        counts = previous[1] + is_present.sum(0)
        self.update(zip(names, zip(totals.tolist(), counts.tolist(), strict=True), strict=True))

    @property
    def episode_count(self) -> int:
        return int(self.get("episode_return", (0, 0))[1])


class MetricsLogger:
    """Builds the rows of metrics.csv and episodes.csv.

    Args:
        metric_names: The names of the columns of `UpdateMetrics.values`.
        state: The result of an earlier `get_state`, or an empty dict for a new run.
    """

    def __init__(self, config: Config, metric_names: Sequence[str], state: dict[str, Any]) -> None:
        self.config, self.metric_names = config, metric_names
        state = state or {
            "update_count": 0,
            "sums": {},
            "user_columns": {},
            "recent_returns": [],
            "recent_info_metrics": {},
        }
        self.update_count: int = state["update_count"]
        self.recent_returns: list[float] = state["recent_returns"]
        # Each info metric's values in the episodes of `recent_returns`, with None where absent.
        self.recent_info_metrics: dict[str, list[float | None]] = state["recent_info_metrics"]
        self.row_sums = ColumnSums(state["sums"])  # since the last row
        self.advance_sums = ColumnSums()  # since the current `Loop.advance` call started
        self.user_columns: dict[str, float] = state["user_columns"]  # for the next row
        self.latest_row: Metrics | None = None
        self.latest_cost: float | None = None
        # Not yet delivered to the observers. An episode is (step, formatted return, length).
        self.pending_rows: list[Metrics] = []
        self.pending_episodes: list[tuple[int, str, int]] = []

    def get_state(self) -> dict[str, Any]:
        """Return the state that a checkpoint must store to resume logging."""
        return {
            "update_count": self.update_count,
            "sums": self.row_sums,
            "user_columns": self.user_columns,
            "recent_returns": self.recent_returns,
            "recent_info_metrics": self.recent_info_metrics,
        }

    @property
    def steps(self) -> int:
        return self.update_count * self.config.algorithm.batch_size

    @property
    def recent_return(self) -> float | None:
        return sum(self.recent_returns) / len(self.recent_returns) if self.recent_returns else None

    def get_recent_mean(self, metric_name: str) -> float | None:
        """Return the mean of a `score_by` metric over the last `RECENT_EPISODES` episodes."""
        if not self.recent_returns:
            return None
        return compute_mean_metric(metric_name, self.recent_returns, self.recent_info_metrics)

    def find_next_evaluation(self, update_count: int) -> int:
        """Return the update count of the first evaluation after `update_count`."""
        config = self.config
        next_due = find_next_multiple(
            update_count, config.run.eval_every, config.algorithm.batch_size
        )
        return min(next_due, config.total_updates)

    def find_next_row(self) -> int:
        """Return the update count at which the current row ends."""
        config = self.config
        row_end = find_next_multiple(
            self.update_count, config.run.log_every, config.algorithm.batch_size
        )
        return min(row_end, self.find_next_evaluation(self.update_count))

    @property
    def is_evaluation_pending(self) -> bool:
        """Whether the current row needs an evaluation. It stays open until then, across resumes."""
        if not self.row_sums:
            return False
        return self.find_next_evaluation(self.update_count - 1) == self.update_count

    def add_updates(self, metrics: UpdateMetrics, episode_infos: EpisodeInfos) -> None:
        """Accumulate the updates of one chunk, and close each row that they complete."""
        offset, batch_size = 0, self.config.algorithm.batch_size
        while offset < len(metrics.values):
            row_end = self.find_next_row()
            count = min(row_end - self.update_count, len(metrics.values) - offset)
            row_metrics = UpdateMetrics(*(field[offset : offset + count] for field in metrics))
            end_indices = np.flatnonzero(row_metrics.lengths)
            self._accumulate_episode_infos(end_indices + offset * batch_size, episode_infos)
            self._accumulate_metrics(row_metrics, end_indices)
            offset += count
            if self.update_count == row_end and not self.is_evaluation_pending:
                self.close_row()

    def _accumulate_episode_infos(self, end_indices: NDArray[np.intp], infos: EpisodeInfos) -> None:
        """Accumulate the info metrics of the episodes that end at these flat step indices."""
        tracked = self.recent_info_metrics
        if not (len(end_indices) and (infos.names or tracked)):
            return
        selected = slice(*np.searchsorted(infos.indices, [end_indices[0], end_indices[-1] + 1]))
        values = np.full((len(end_indices), len(infos.names)), np.nan)
        values[np.searchsorted(end_indices, infos.indices[selected])] = infos.values[selected]
        is_present = ~np.isnan(values)
        # Order new metrics by first occurrence, then by name, so that chunk sizes have no effect.
        new_metrics = sorted(
            (is_present[:, index].argmax(), name)
            for index, name in enumerate(infos.names)
            if is_present[:, index].any() and name not in tracked
        )
        for _, name in new_metrics:
            if len(tracked) < MAX_INFO_METRICS or name in SUCCESS_KEYS:
                tracked[name] = []
        columns = [index for index, name in enumerate(infos.names) if name in tracked]
        names, values = [infos.names[index] for index in columns], values[:, columns]
        latest = dict(zip(names, values[-RECENT_EPISODES:].T.tolist(), strict=True))
        for name, recent in tracked.items():
            new_values = latest.get(name, [math.nan] * min(len(end_indices), RECENT_EPISODES))
            combined = recent + [None if math.isnan(x) else x for x in new_values]
            tracked[name] = combined[-RECENT_EPISODES:]
        if names:
            for sums in (self.row_sums, self.advance_sums):
                sums.add_rows([INFO_PREFIX + name for name in names], values)

    def _accumulate_metrics(self, metrics: UpdateMetrics, end_indices: NDArray[np.intp]) -> None:
        num_envs = self.config.algorithm.num_envs
        returns = metrics.returns.ravel()[end_indices]
        lengths = metrics.lengths.ravel()[end_indices]
        capacity = max(EPISODES_PER_ROW - self.row_sums.episode_count, 0)
        end_steps = self.steps + (end_indices[:capacity] // num_envs + 1) * num_envs
        formatted_returns = (f"{value:.7g}" for value in returns[:capacity].tolist())
        self.pending_episodes += zip(
            end_steps.tolist(),
            formatted_returns,
            map(int, lengths[:capacity].tolist()),
            strict=True,
        )
        recent_returns = self.recent_returns + returns[-RECENT_EPISODES:].tolist()
        self.recent_returns = recent_returns[-RECENT_EPISODES:]
        for sums in (self.row_sums, self.advance_sums):
            sums.add_rows(self.metric_names, metrics.values)
            sums.add_rows(("episode_return", "episode_length"), np.stack([returns, lengths], 1))
        self.update_count += len(metrics.values)

    def close_row(self, /, **eval_columns: float) -> None:
        if self.row_sums:
            self.latest_row = self.build_metrics(self.row_sums, **eval_columns | self.user_columns)
            self.latest_cost = self.latest_row.extra.get("episode_cost", self.latest_cost)
            self.pending_rows.append(self.latest_row)
            self.row_sums, self.user_columns = ColumnSums(), {}

    def build_metrics(self, sums: ColumnSums, /, **extra_columns: float) -> Metrics:
        values = {name: total / count for name, (total, count) in sums.items() if count}
        if (mean_square := values.pop("advantage_mean_square", None)) is not None:
            values["advantage_scale"] = math.sqrt(mean_square)
        residual_variance = values.pop("residual_variance", 0)
        if target_variance := values.pop("target_variance", 0):
            values["target_scale"] = math.sqrt(target_variance)
            values["explained_variance"] = 1 - residual_variance / target_variance
        # The learner sums these over the episodes that end in each update.
        for name in [name for name in values if name.startswith("episode_cost")]:
            del values[name]
            if sums.episode_count:
                values[name] = sums[name][0] / sums.episode_count
        info_columns = {
            name: values.pop(name)
            for name in (INFO_PREFIX + key for key in self.recent_info_metrics)
            if name in values
        }
        success_key = find_success_key(self.recent_info_metrics)
        if success_key and sums.episode_count:  # an episode without the key counts as a failure
            values["success_rate"] = (
                sums.get(INFO_PREFIX + success_key, (0, 0))[0] / sums.episode_count
            )
        progress_columns = {
            "step": self.steps,
            "episodes": sums.episode_count,
            "recent_return": self.recent_return,
        }
        return Metrics.from_columns(values | info_columns | extra_columns | progress_columns)
