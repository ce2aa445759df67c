"""Progress display: a live bar in a terminal or a notebook, or plain lines on a piped stderr."""

import os
import sys
import time
from datetime import timedelta
from pathlib import Path

from steadyrl.console import format_number, print_status
from steadyrl.engine.sharding import is_primary_process
from steadyrl.envs.manager import EnvManager
from steadyrl.spaces.entity_inference import describe_entities
from steadyrl.training.advice import format_cost_advice, format_hindsight_advice
from steadyrl.training.events import Progress
from steadyrl.training.plan import Job

LINE_INTERVAL_SECONDS = 5.0
REDRAW_INTERVAL_SECONDS = 0.2
BAR_WIDTH = 60


class ProgressDisplay:
    """Shows the combined progress of any number of jobs. It is a context manager and a listener."""

    def __init__(self, title: str, total_steps: int, quiet: bool = False) -> None:
        self.title, self.total_steps, self.quiet = title, total_steps, quiet
        # Jobs are identified by their run directory.
        self.latest_events: dict[Path | None, Progress] = {}
        self.finished_paths: set[Path | None] = set()
        self.printed_notes: set[str] = set()
        self.last_render_time = time.perf_counter()
        self.bar: _TerminalBar | _NotebookBar | None = None

    @classmethod
    def from_job(cls, job: Job, envs: EnvManager, progress: bool) -> ProgressDisplay:
        """Create the display for `job`, and print any advice on its env."""
        run = job.config.run
        title = f"{run.algo.upper()} on {envs.name}"
        if run.seeds > 1:
            title += f", {run.seeds} seeds"
        total_steps = run.seeds * job.config.total_updates * job.config.algorithm.batch_size
        display = cls(title, total_steps, quiet=not (progress and is_primary_process()))
        if (
            not display.quiet
            and run.backend == "gymnasium"
            and (advice := format_cost_advice(envs.properties, run.steps, run.algo))
        ):
            print_status(advice)
        if not display.quiet:
            spaces = job.architecture.apply_encoding(envs.properties.spaces)
            for sentence in describe_entities(spaces):
                print_status(sentence)
        advice = format_hindsight_advice(envs.properties, job.config.algorithm)
        if advice and not (display.quiet or job.warnings):
            print_status(advice)
        return display

    def __enter__(self) -> ProgressDisplay:
        if self.quiet:
            return self
        if _is_notebook():
            self.bar = _NotebookBar()
        elif _is_terminal():
            self.bar = _TerminalBar()
        else:
            print_status(f"{self.title}: compiling")
        return self

    def __exit__(self, *_: object) -> None:
        if self.latest_events and not self.quiet:
            self._render_progress()
        if self.bar:
            self.bar.close()

    def __call__(self, event: Progress) -> bool:
        if self.quiet:
            return False
        previous = self.latest_events.get(event.path)
        # A job's final event repeats its step count, even if the job stopped early.
        if previous and previous.steps == event.steps and not event.note:
            self.finished_paths.add(event.path)
        self.latest_events[event.path] = event
        if event.note and event.note not in self.printed_notes:
            self.printed_notes.add(event.note)
            print_status(f"{self.title}: {event.note}")
        interval = REDRAW_INTERVAL_SECONDS if self.bar else LINE_INTERVAL_SECONDS
        if time.perf_counter() - self.last_render_time >= interval:
            self._render_progress()
        return False

    def _render_progress(self) -> None:
        self.last_render_time = time.perf_counter()
        jobs, finished = list(self.latest_events.values()), self.finished_paths
        steps = sum(job.steps for job in jobs)
        running = [job for job in jobs if job.path not in finished and job.steps < job.total_steps]
        steps_per_second = sum(job.steps_per_second for job in running or jobs[-1:])
        skipped_steps = sum(job.total_steps - job.steps for job in jobs if job.path in finished)
        total_steps = self.total_steps + sum(job.added_steps for job in jobs)
        remaining_steps = total_steps - steps - skipped_steps
        parts = [f"{steps:,}/{total_steps:,} steps"]
        if steps_per_second:
            parts.append(f"{steps_per_second:,.0f} steps/s")
        if steps_per_second and remaining_steps > 0:
            parts.append(f"{timedelta(seconds=round(remaining_steps / steps_per_second))} left")
        if returns := [job.recent_return for job in jobs if job.recent_return is not None]:
            parts.append(f"return {format_number(sum(returns) / len(returns))} (sampled)")
        if baselines := [job.baseline_return for job in jobs if job.baseline_return is not None]:
            parts.append(f"baseline {format_number(sum(baselines) / len(baselines))}")
        if costs := [job.cost for job in jobs if job.cost is not None]:
            parts.append(f"cost {format_number(sum(costs) / len(costs))}")
        if rates := [job.success_rate for job in jobs if job.success_rate is not None]:
            parts.append(f"success {sum(rates) / len(rates):.0%}")
        if self.bar:
            self.bar.update(steps / max(total_steps, 1), "  ".join(parts))
        else:
            print_status("  ".join(parts))


def _is_notebook() -> bool:
    """Check for a running kernel. A script that only imports ipykernel cannot update an output."""
    ipython = sys.modules.get("IPython")
    return ipython is not None and hasattr(ipython.get_ipython(), "kernel")


def _is_terminal() -> bool:
    return bool(sys.stderr) and sys.stderr.isatty() and os.environ.get("TERM") != "dumb"


class _TerminalBar:
    def __init__(self) -> None:
        from rich.console import Console
        from rich.live import Live

        console = Console(stderr=True)
        self.live = Live(console=console, auto_refresh=False, redirect_stdout=False)
        self.live.start()
        self.update(0, "compiling")

    def update(self, fraction: float, text: str) -> None:
        from rich.progress_bar import ProgressBar
        from rich.table import Table
        from rich.text import Text

        # Side by side, the bar and the text would not fit in 80 columns.
        lines = Table.grid()
        lines.add_row(ProgressBar(1, fraction, BAR_WIDTH))
        lines.add_row(Text(text))
        self.live.update(lines, refresh=True)

    def close(self) -> None:
        self.live.stop()


class _NotebookBar:
    """One notebook output that is updated in place, without ipywidgets."""

    def __init__(self) -> None:
        display = sys.modules["IPython.display"].display
        self.handle = display({"text/plain": "compiling"}, raw=True, display_id=True)

    def update(self, fraction: float, text: str) -> None:
        html = f'<progress value="{fraction:.3f}"></progress> <code>{text}</code>'
        self.handle.update({"text/html": html, "text/plain": text}, raw=True)

    def close(self) -> None:
        pass
