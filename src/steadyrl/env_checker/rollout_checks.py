"""Checks on the observations, rewards and episodes that a random policy collected."""

from collections.abc import Iterator
from statistics import fmean, pstdev
from typing import Any

import numpy as np
from gymnasium.spaces import Box

from steadyrl.console import format_number
from steadyrl.env_checker.random_rollout import RolloutSummary
from steadyrl.env_checker.result import CheckMessage
from steadyrl.spaces.observations import Field

SPARSE_FRACTION = 0.03
OUTLIER_RATIO = 1000
# float32 has 7 significant digits, so a range below this fraction of the magnitude has fewer than
# 100 distinct values.
MIN_RELATIVE_RANGE = 1e-5
LARGEST_EXACT_INTEGER = 2**24  # in float32


def check_observations(summary: RolloutSummary) -> Iterator[CheckMessage]:
    for field, low in summary.low.items():
        high, space = summary.high[field], field.space
        magnitude = np.maximum(abs(low), abs(high))
        if field.origin is not None:
            low, high = (bound + field.origin.ravel() for bound in (low, high))
        yield CheckMessage("ok", "observations", _describe_field(field, low, high))
        if not isinstance(space, Box):
            continue
        # Observations were rounded to float32, so the bounds must be too.
        with np.errstate(over="ignore"):
            space_low = space.low.ravel().astype(np.float32)
            space_high = space.high.ravel().astype(np.float32)
        is_outside = (low.astype(np.float32) < space_low) | (high.astype(np.float32) > space_high)
        if is_outside.any():
            index, name = _find_first_element(field, is_outside)
            yield CheckMessage(
                "warning",
                "observations",
                f"{name} is {_format_range(low[index], high[index])}, but its space declares "
                f"{_format_range(space_low[index], space_high[index])}. Widen the space, or fix "
                "the observation.",
            )
        value_range = high.astype(np.float64) - low
        is_imprecise = (value_range < MIN_RELATIVE_RANGE * magnitude) & (
            (value_range > 0) | (magnitude > LARGEST_EXACT_INTEGER)
        )
        if is_imprecise.any():
            index, name = _find_first_element(field, is_imprecise)
            yield CheckMessage(
                "warning",
                "observations",
                f"{name} stays so close to {magnitude[index]:.4g} that float32 rounds away its "
                "changes. Return it as float64, or subtract the constant offset, such as a "
                "timestamp's initial value.",
            )
    if all((summary.low[field] == summary.high[field]).all() for field in summary.low):
        yield CheckMessage(
            "warning",
            "observations",
            "The observation is constant, so a policy cannot distinguish states. Return the "
            "current state.",
        )


def check_rewards(summary: RolloutSummary) -> Iterator[CheckMessage]:
    rewards = np.array(summary.rewards)
    magnitudes = abs(rewards[rewards != 0])
    nonzero_fraction = len(magnitudes) / len(rewards)
    values, counts = np.unique(rewards, return_counts=True)
    mode, other_count = float(values[counts.argmax()]), len(rewards) - counts.max()
    # A constant nonzero reward is still informative if the actions decide when an episode ends.
    is_length_informative = mode != 0 and sum(summary.truncated) < len(summary.lengths) / 2
    if other_count < SPARSE_FRACTION * len(rewards) and not is_length_informative:
        yield CheckMessage(
            "warning",
            "rewards",
            f"Sparse: {other_count} of {len(rewards):,} random steps had a reward other than "
            f"{format_number(mode + 0.0)}. The intrinsic reward (curiosity) will explore for "
            "more. If it finds none, shape the reward, or start some episodes near the goal.",
        )
        return
    yield CheckMessage(
        "ok",
        "rewards",
        f"{_format_range(rewards, rewards).capitalize()}, and nonzero on {nonzero_fraction:.0%} "
        "of steps. Training normalizes them.",
    )
    largest, median = float(magnitudes.max()), float(np.median(magnitudes))
    if largest > OUTLIER_RATIO * median:
        yield CheckMessage(
            "warning",
            "rewards",
            f"The largest magnitude, {format_number(largest)}, is over {OUTLIER_RATIO:,} times the "
            f"median of {format_number(median)}, and will dominate the other rewards. Reduce the "
            "ratio.",
        )


def check_episodes(
    summary: RolloutSummary, time_limit: int | None, has_fixed_length: bool
) -> CheckMessage:
    fix = "Return truncated=True at a time limit, or use gymnasium.wrappers.TimeLimit."
    episode_count, truncated_count = len(summary.lengths), sum(summary.truncated)
    if not episode_count:
        text = f"None ended in {len(summary.rewards):,} steps"
        if time_limit:
            return CheckMessage("note", "episodes", f"{text}; the time limit is {time_limit:,}.")
        return CheckMessage(
            "warning", "episodes", f"{text}, so there is no episode return to track. {fix}"
        )
    length_range = _format_range(summary.lengths, summary.lengths)
    text = f"{episode_count:,} ended, {truncated_count:,} by truncation; length {length_range}."
    if time_limit or truncated_count:
        return CheckMessage("ok", "episodes", text)
    if episode_count > 2 and has_fixed_length and summary.lengths[0] > 1:
        return CheckMessage(
            "warning",
            "episodes",
            f"{text} If that is a time limit, return truncated=True instead of terminated=True. "
            "If the task has a finite horizon, include the remaining time in the observation.",
        )
    return CheckMessage(
        "note",
        "episodes",
        f"{text} No time limit was detected, so a policy might never end an episode. {fix}",
    )


def check_seeding(summary: RolloutSummary, replay: RolloutSummary) -> CheckMessage:
    """Check that `replay`, collected with the same seed, repeats the start of `summary`."""
    if replay.checksums == summary.checksums[: len(replay.checksums)]:
        return CheckMessage(
            "ok", "seeding", f"One seed produced the same {len(replay.rewards)} steps twice."
        )
    return CheckMessage(
        "warning",
        "seeding",
        "The same seed and actions produced different steps, so runs are not reproducible. Call "
        "super().reset(seed=seed) in reset, and draw every random number from self.np_random.",
    )


def check_random_return(summary: RolloutSummary) -> Iterator[CheckMessage]:
    if not (returns := summary.returns):
        return
    episodes = "1 episode" if len(returns) == 1 else f"{len(returns):,} episodes"
    text = f"{format_number(fmean(returns))} ± {format_number(pstdev(returns))} over {episodes}."
    if len(returns) > 2 and min(returns) == max(returns):
        yield CheckMessage(
            "warning",
            "random score",
            f"{text} All returns were equal, so they do not show which actions are better. "
            "Shape the reward, or allow many more steps for exploration.",
        )
    else:
        yield CheckMessage("ok", "random score", f"{text} A trained policy should exceed this.")


def _describe_field(field: Field, low: Any, high: Any) -> str:
    if field.is_text:
        return f"{field.name}: text, encoded as word counts."
    kind = "categorical" if field.categorical else "image" if field.image else "numeric"
    shape = f" of shape {field.shape}" if field.shape else ""
    return f"{field.name}: {kind} values{shape}, {_format_range(low, high)}."


def _format_range(low: Any, high: Any) -> str:
    """Format the range from the minimum of `low` to the maximum of `high`."""
    low, high = float(np.min(low)), float(np.max(high))
    if low == high:
        return f"always {format_number(low)}"
    return f"{format_number(low)} to {format_number(high)}"


def _find_first_element(field: Field, mask: Any) -> tuple[int, str]:
    """Return the flat index and the label of the first element of `field` where `mask` is true."""
    flat_index, *other_indices = np.flatnonzero(mask).tolist()
    subscripts = "".join(f"[{index}]" for index in np.unravel_index(flat_index, field.shape))
    suffix = f" (and {len(other_indices)} more)" if other_indices else ""
    return flat_index, field.name + subscripts + suffix
