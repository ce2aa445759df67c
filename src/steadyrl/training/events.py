"""Progress events from a running job to its listener, which may be in another process."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from steadyrl.console import print_status
from steadyrl.errors import SettingsError
from steadyrl.runs.metrics import Metrics
from steadyrl.settings.schema import to_list
from steadyrl.training.loop import Loop, Observer

type Callback = Callable[[Metrics], object]


@dataclass(frozen=True)
class Progress:
    path: Path | None
    steps: int
    total_steps: int
    steps_per_second: float
    recent_return: float | None
    rows: tuple[Metrics, ...] = ()  # logged since the previous event
    note: str = ""
    success_rate: float | None = None  # over the same episodes as `recent_return`
    baseline_return: float | None = None
    cost: float | None = None  # per training episode, in the latest row that has one
    added_steps: int = 0  # the part of `total_steps` that steps="auto" added to the job's own


# Returns whether the job should stop.
type Listener = Callable[[Progress], bool]


class Reporter(Observer):
    """Sends a `Progress` event to `listener` when training starts and after each chunk."""

    def __init__(self, listener: Listener, needs_every_row: bool) -> None:
        self.listener, self.needs_every_row = listener, needs_every_row

    def on_train_start(self, loop: Loop) -> None:
        self.on_chunk_end(loop, (), loop.description)

    def on_budget_review(self, loop: Loop, has_grown: bool) -> None:
        verdict = "continuing" if has_grown else "no longer improving, so annealing"
        run = loop.config.run
        note = f"seed {run.seed} is {verdict} to {run.steps:,} steps"
        self.on_chunk_end(loop, (), note)

    def on_chunk_end(self, loop: Loop, rows: Sequence[Metrics], note: str = "") -> bool:
        batch_size, total_updates = loop.config.algorithm.batch_size, loop.config.total_updates
        event = Progress(
            path=loop.job.path,
            steps=loop.steps,
            total_steps=total_updates * batch_size,
            added_steps=(total_updates - loop.job.config.total_updates) * batch_size,
            steps_per_second=loop.steps_per_second,
            recent_return=loop.logger.recent_return,
            rows=tuple(rows),
            note=note,
            baseline_return=loop.baseline_return,
            cost=loop.logger.latest_cost,
            success_rate=loop.logger.get_recent_mean("success_rate"),
        )
        return self.listener(event)


def to_callback_list(argument: Callback | Sequence[Callback] | None) -> list[Callback]:
    callbacks = to_list(argument)
    for callback in callbacks:
        if not callable(callback):
            raise SettingsError(
                f"callback must be a function of one steadyrl.Metrics, not {callback!r:.80}. "
                "To control the training loop, use steadyrl.Trainer."
            )
    return callbacks


def attach_callbacks(display: Listener, callbacks: list[Callback], progress: bool) -> Listener:
    """Return a listener that updates `display` and passes each row to every callback."""
    seen_paths: set[Path | None] = set()

    def handle_event(event: Progress) -> bool:
        display(event)
        for row in event.rows:
            is_first_row = event.path not in seen_paths
            seen_paths.add(event.path)
            stop_requests = [callback(row) for callback in callbacks]
            if any(stop_requests):
                # A stop at the first row is almost always a mistake, so it is always reported.
                if progress or is_first_row:
                    print_status(
                        f"Stopping at {row.step:,} steps, because the callback returned True. "
                        "To continue, return None: unlike in Stable-Baselines3, True means stop."
                    )
                return True
        return False

    return handle_event
