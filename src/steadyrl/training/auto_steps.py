"""`steps="auto"`: a step budget that grows for as long as the training return improves.

The budget is reviewed when annealing would start. It then either grows, which postpones annealing,
or becomes final. Returns are compared between windows of updates whose ends grow geometrically,
so the rule is the same at every scale. It reads no clock.
"""

import math
from dataclasses import asdict, dataclass, field
from typing import Any, NamedTuple

import numpy as np

from steadyrl.engine.state import UpdateMetrics
from steadyrl.settings import Config

REVIEW_PROGRESS = 0.7  # the fraction of the budget at which the default annealing starts
# Of the budget and of the windows. A grown budget is half spent, so warm-ups do not restart.
GROWTH = 1.4
RECENT_WINDOWS = 2  # half of the steps so far, so that a temporary plateau does not end the run
# Per doubling of the steps, as a fraction of the gain over a random policy.
MIN_IMPROVEMENT = 0.05
MAX_NOISE = 0.1  # the largest standard error that can show a plateau, as the same fraction
MAX_STEPS_WITHOUT_GAIN = 1_000_000  # a sparse reward may take this long to be found


class ReturnSums(NamedTuple):
    """The returns of the episodes that ended in one window."""

    episode_count: float = 0.0
    total: float = 0.0
    squared_total: float = 0.0

    @property
    def mean(self) -> float:
        return self.total / self.episode_count

    @property
    def standard_error(self) -> float:
        variance = max(self.squared_total / self.episode_count - self.mean**2, 0.0)
        return math.sqrt(variance / self.episode_count)


@dataclass
class AutoSteps:
    """The state of the rule, which a checkpoint stores."""

    steps: int  # the current budget
    window_ends: list[int]  # the update counts of the pending windows; empty once `steps` is final
    windows: list[ReturnSums] = field(default_factory=lambda: [ReturnSums()])  # the last is open
    random_return: float | None = None  # the loop sets it before the first review

    @classmethod
    def from_config(cls, config: Config, update_count: int, stored: dict[str, Any]) -> AutoSteps:
        """Continue from the `stored` state, unless there is none or a resume raised the budget."""
        if stored and stored["steps"] >= config.run.steps:
            windows = [ReturnSums(*sums) for sums in stored["windows"]]
            return cls(stored["steps"], stored["window_ends"], windows, stored["random_return"])
        review = REVIEW_PROGRESS * config.total_updates
        ends = (int(review / GROWTH**index) for index in reversed(range(RECENT_WINDOWS + 2)))
        return cls(config.run.steps, sorted({max(end, update_count) for end in ends}))

    def get_state(self) -> dict[str, Any]:
        return asdict(self)

    def add_updates(self, metrics: UpdateMetrics) -> None:
        returns = metrics.returns[metrics.lengths > 0].astype(np.float64)
        rows = np.stack([np.ones_like(returns), returns, returns**2], 1)
        # cumsum adds sequentially, so rounding does not depend on the chunk sizes.
        self.windows[-1] = ReturnSums(*np.vstack([self.windows[-1], rows]).cumsum(0)[-1].tolist())

    def close_window(self) -> bool:
        """Start the next window, and return whether the budget must be reviewed."""
        del self.window_ends[0]
        self.windows.append(ReturnSums())
        return not self.window_ends

    def update_budget(self, batch_size: int) -> bool:
        """Grow the budget if the return is improving, and return whether it is."""
        random_return = self.random_return
        assert random_return is not None
        # The first window spans the fast initial learning, so every later one would exceed it.
        windows = [window for window in self.windows[1:] if window.episode_count]
        if not has_gain(windows, random_return):
            should_grow = self.steps < MAX_STEPS_WITHOUT_GAIN
        else:
            should_grow = is_improving(windows, random_return)
        if should_grow:
            self.steps = int(float(f"{self.steps * GROWTH:.3g}"))
            self.window_ends = [int(REVIEW_PROGRESS * math.ceil(self.steps / batch_size))]
        return should_grow


def get_resumed_budget(trained_steps: int) -> int:
    """Return a budget that leaves a finished run enough windows before its first review."""
    return math.ceil(trained_steps * GROWTH**RECENT_WINDOWS / REVIEW_PROGRESS)


def has_gain(windows: list[ReturnSums], random_return: float) -> bool:
    return any(x.mean - 3 * x.standard_error > random_return for x in windows)


def is_improving(windows: list[ReturnSums], random_return: float) -> bool:
    """Return whether a recent window beats every earlier one, or noise could hide that it does."""
    if len(windows) < 2:
        return True
    split = max(len(windows) - RECENT_WINDOWS, 1)
    earlier, recent = (
        max(part, key=lambda window: window.mean) for part in (windows[:split], windows[split:])
    )
    noise = math.hypot(earlier.standard_error, recent.standard_error)
    gain = recent.mean - random_return
    is_too_noisy = noise > MAX_NOISE * gain > 0
    return is_too_noisy or recent.mean - earlier.mean > max(MIN_IMPROVEMENT * gain, noise)
