"""The result of `compare`, formatted as Markdown, CSV and JSON."""

import csv
import io
import math
import re
import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from steadyrl.console import format_number
from steadyrl.evaluation import format_comparisons
from steadyrl.experiments.candidates import (
    MIN_SEEDS,
    Candidate,
    compute_median_timing,
    is_significantly_better,
)
from steadyrl.runs import aggregate
from steadyrl.storage import write_atomically

REPORT_FILE, TABLE_FILE, PLOT_FILE = "compare.md", "compare.csv", "compare.png"
# The default threshold, as a fraction of the gain from a random policy to the best curve's peak.
THRESHOLD_FRACTION = 0.9
MAX_SHOWN_INFO_METRICS = 6  # in compare.md; compare.csv has all of them
_TARGET_COLUMNS = ("baseline_return", "baseline_difference", "eval_cost", "feasible")


@dataclass(frozen=True, repr=False)
class Comparison:
    """The result of `compare`. It prints as compare.md, and `rows` are those of compare.csv.

    Attributes:
        path: The directory that contains the runs and the report files.
        env: The env's name.
        contenders: Each contender with its runs.
        random_return: The score of a uniformly random policy.
        explicit_threshold: The `threshold` argument, or else the env's `reward_threshold`.
    """

    path: Path
    env: str
    contenders: list[Candidate]
    random_return: float
    explicit_threshold: float | None

    @property
    def trained_candidates(self) -> list[Candidate]:
        return [candidate for candidate in self.contenders if candidate.runs]

    @property
    def env_counts(self) -> list[int]:
        return sorted(
            {count for candidate in self.trained_candidates for count in candidate.runs_by_num_envs}
        )

    @cached_property
    def threshold(self) -> float:
        if self.explicit_threshold is not None:
            return self.explicit_threshold
        peak = max(
            aggregate.compute_iqm(candidate.curves).max() for candidate in self.trained_candidates
        )
        return float(self.random_return + THRESHOLD_FRACTION * (peak - self.random_return))

    @cached_property
    def rows(self) -> list[dict[str, Any]]:
        """One dict per contender, with None for a value that was not measured or not reached."""
        rows = [self._build_row(candidate) for candidate in self.contenders]
        empty_row = dict.fromkeys(column for row in rows for column in row)
        return [empty_row | row for row in rows]

    def as_dict(self) -> dict[str, Any]:
        """Return what `--json` prints."""
        return {
            "path": str(self.path),
            "env": self.env,
            "random_return": self.random_return,
            "contenders": self.rows,
        }

    def save(self, png: bytes) -> None:
        text = io.StringIO()
        writer = csv.writer(text, lineterminator="\n")
        writer.writerow(self.rows[0])
        writer.writerows(map(_format_csv_cell, row.values()) for row in self.rows)
        write_atomically(self.path / TABLE_FILE, text.getvalue().encode())
        write_atomically(self.path / PLOT_FILE, png)
        # Written last, because this file marks the comparison as finished.
        write_atomically(self.path / REPORT_FILE, f"{self}\n".encode())

    def _build_row(self, candidate: Candidate) -> dict[str, Any]:
        row: dict[str, Any] = {
            "contender": candidate.name,
            "algo": candidate.algo,
            "action_spaces": ", ".join(candidate.action_spaces),
            "seeds": len(candidate.runs),
        }
        if not candidate.runs:
            return row
        row["steps"] = candidate.runs[0].run.config.run.steps
        for metric in ("score", "area"):
            estimate = getattr(candidate, metric)
            best_estimate = getattr(self._find_best_candidate(metric), metric)
            row |= {
                metric: estimate.value,
                f"{metric}_low": estimate.low,
                f"{metric}_high": estimate.high,
                f"{metric}_behind_best": is_significantly_better(best_estimate, estimate),
            }
        steps = candidate.find_steps_to_threshold(self.threshold)
        row |= {
            "threshold": self.threshold,
            "steps_to_threshold": statistics.median(steps),
            "seeds_at_threshold": sum(map(math.isfinite, steps)),
            "train_seconds": compute_median_timing(candidate.runs, "train_seconds"),
            "collapse_rate": candidate.collapse_count / len(candidate.runs),
            "diverged": sum(result.has_diverged for result in candidate.runs),
        }
        for factor, score in candidate.get_rate_scores().items():
            row[f"score_at_rate_x{factor:g}"] = score.value
        summary = candidate.aggregate_summaries()
        row |= {key: summary[key] for key in _TARGET_COLUMNS if key in summary}
        if interval := summary.get("baseline_difference_interval"):
            row |= {"baseline_difference_low": interval[0], "baseline_difference_high": interval[1]}
        row |= candidate.get_info_metrics()
        speeds = candidate.get_speeds()
        for num_envs in self.env_counts:
            row[f"steps_per_second_at_{num_envs}_envs"] = speeds.get(num_envs)
        return {
            column: None if isinstance(value, float) and not math.isfinite(value) else value
            for column, value in row.items()
        }

    def _find_best_candidate(self, metric: str) -> Candidate:
        return max(self.trained_candidates, key=lambda candidate: getattr(candidate, metric).value)

    def __repr__(self) -> str:
        return "\n\n".join(
            [
                self._format_header(),
                *self._format_results(),
                *self._format_targets(),
                *self._format_info_metrics(),
                *self._format_rate_sweep(),
                *self._format_speeds(),
                *self._format_action_spaces(),
            ]
        )

    def _repr_markdown_(self) -> str:
        return str(self)

    def _format_header(self) -> str:
        results = self.trained_candidates[0].runs
        run = results[0].run.config.run
        seeds = f"{len(results)} seed{'s' if len(results) > 1 else ''}"
        threshold = format_number(self.threshold)
        if self.explicit_threshold is None:
            threshold += f" ({THRESHOLD_FRACTION:.0%} of the best gain)"
        text = (
            f"**{_escape_markdown(self.env)}**: {run.steps:,} steps, {seeds}, {run.backend} "
            f"backend. A random policy scores {format_number(self.random_return)}; the threshold "
            f"is {threshold}.\nScores are interquartile means over seeds, with 95% intervals."
        )
        if run.score_by != "return":
            text += f" The metric is {_escape_markdown(run.score_by)}."
        return text

    def _format_results(self) -> Iterator[str]:
        rows = [["", "Final score", "Area under curve", "Steps to threshold", "Time", "Collapsed"]]
        for candidate, row in zip(self.contenders, self.rows, strict=True):
            if not (seed_count := row["seeds"]):
                continue
            steps, seconds = row["steps_to_threshold"], row["train_seconds"]
            steps_text = f"{steps:,.0f}" if steps else "not reached"
            diverged_text = f" ({row['diverged']} diverged)" if row["diverged"] else ""
            rows.append(
                [
                    candidate.name,
                    str(candidate.score),
                    str(candidate.area),
                    f"{steps_text} ({row['seeds_at_threshold']}/{seed_count})",
                    f"{seconds:,.2f} s" if seconds else "",
                    f"{candidate.collapse_count}/{seed_count}{diverged_text}",
                ]
            )
        yield _format_table(rows)
        if len(self.trained_candidates) == 1:
            return
        if len(self.trained_candidates[0].runs) < MIN_SEEDS:
            yield f"With fewer than {MIN_SEEDS} seeds, any difference may be noise."
        else:
            yield "\n".join(
                [self._format_ranking("score", "Final score"), self._format_ranking("area", "Area")]
            )

    def _format_ranking(self, metric: str, title: str) -> str:
        """Describe how the best candidate in `metric` compares with each of the others."""
        best = self._find_best_candidate(metric)
        best_estimate = getattr(best, metric)
        groups: dict[str, list[str]] = {"tied with": [], "within noise of": [], "ahead of": []}
        for candidate in self.trained_candidates:
            if candidate is best:
                continue
            estimate = getattr(candidate, metric)
            if is_significantly_better(best_estimate, estimate):
                groups["ahead of"].append(candidate.name)
            elif estimate.value == best_estimate.value:
                groups["tied with"].append(candidate.name)
            else:
                groups["within noise of"].append(candidate.name)
        clauses = (f"{relation} {', '.join(names)}" for relation, names in groups.items() if names)
        return _escape_markdown(f"- {title}: {best.name} is {'; '.join(clauses)}.")

    def _format_targets(self) -> Iterator[str]:
        lines = [
            _escape_markdown(f"- {candidate.name}. {label}: {text}.")
            for candidate in self.trained_candidates
            for label, text in format_comparisons(candidate.aggregate_summaries())
        ]
        if lines:
            yield "**Baseline and costs**: intervals are over seeds; a cost is the worst seed's."
            yield "\n".join(lines)

    def _format_info_metrics(self) -> Iterator[str]:
        by_candidate = {
            candidate.name: candidate.get_info_metrics() for candidate in self.trained_candidates
        }
        all_keys = dict.fromkeys(key for metrics in by_candidate.values() for key in metrics)
        if not (keys := list(all_keys)[:MAX_SHOWN_INFO_METRICS]):
            return
        yield "**Env info metrics**: means over seeds, in the last evaluation."
        rows = (
            [name, *(format_number(metrics[key]) if key in metrics else "" for key in keys)]
            for name, metrics in by_candidate.items()
        )
        yield _format_table([["", *keys], *rows])

    def _format_rate_sweep(self) -> Iterator[str]:
        sweep = self.trained_candidates[0].runs_by_rate_factor
        if len(sweep) == 1:
            return
        yield f"**Learning rate**: final score at multiples of it, on {len(sweep[1])} of the seeds."
        rows = [["", "Base LR", *(f"x{factor:g}" for factor in sorted(sweep)), "Collapsed"]]
        for candidate in self.trained_candidates:
            results = [result for runs in candidate.runs_by_rate_factor.values() for result in runs]
            rows.append(
                [
                    candidate.name,
                    f"{candidate.runs[0].run.config.algorithm.learning_rate:g}",
                    *(format_number(score.value) for score in candidate.get_rate_scores().values()),
                    f"{sum(result.has_collapsed for result in results)}/{len(results)}",
                ]
            )
        yield _format_table(rows)

    def _format_speeds(self) -> Iterator[str]:
        env_counts = self.env_counts
        yield "**Parallel scaling**: steps per second of one run, by the number of envs."
        rows = [["", *map(str, env_counts)]]
        for candidate in self.trained_candidates:
            cells = {
                num_envs: f"{speed:,.0f}"
                for num_envs, speed in candidate.get_speeds().items()
                if math.isfinite(speed)
            }
            rows.append([candidate.name, *(cells.get(num_envs, "") for num_envs in env_counts)])
        yield _format_table(rows)

    def _format_action_spaces(self) -> Iterator[str]:
        yield "**Action spaces**"
        lines = []
        for candidate in self.contenders:
            line = f"- {_escape_markdown(candidate.name)}: {', '.join(candidate.action_spaces)}"
            if not candidate.runs:
                line += ". It does not support this env's action space, so it was not run."
            lines.append(line)
        yield "\n".join(lines)


def _escape_markdown(text: str) -> str:
    """Escape Markdown syntax. An underscore inside a word is safe, and reads better unescaped."""
    return re.sub(r"([\\|*`<>\[\]]|\b_|_\b)", r"\\\1", " ".join(text.split()))


def _format_table(rows: Sequence[Sequence[str]]) -> str:
    """Format a Markdown table, padded so that its columns also align in a terminal."""
    cells = [[_escape_markdown(cell) for cell in row] for row in rows]
    widths = [max(3, *map(len, column)) for column in zip(*cells, strict=True)]
    cells.insert(1, ["-" * width for width in widths])
    return "\n".join(
        f"| {' | '.join(map(str.ljust, row, widths, strict=False))} |" for row in cells
    )


def _format_csv_cell(value: Any) -> Any:
    if isinstance(value, float):
        return f"{value:.10g}"
    # A spreadsheet would evaluate such text as a formula.
    if isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@")):
        return f"'{value}"
    return value
