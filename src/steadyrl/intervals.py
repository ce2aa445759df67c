"""95% confidence intervals.

Importing SciPy takes 0.3 s, so quantiles are computed here by numerical integration.
"""

import math
from collections.abc import Sequence

import numpy as np

TAIL_PROBABILITY = 0.025
_GRID_POINTS = 20_001


def compute_t_quantile(degrees: int) -> float:
    """Return the two-sided 95% critical value of Student's t distribution.

    With t = sqrt(degrees) tan(angle), the density is proportional to cos(angle) ^ (degrees - 1).

    Args:
        degrees: The degrees of freedom.
    """
    angles = np.linspace(0, min(np.pi / 2, 10 / math.sqrt(degrees)), _GRID_POINTS)
    mass = np.cumsum(np.cos((angles[1:] + angles[:-1]) / 2) ** (degrees - 1))
    return math.sqrt(degrees) * math.tan(
        np.interp(1 - 2 * TAIL_PROBABILITY, mass / mass[-1], angles[1:])
    )


def compute_beta_quantile(a: float, b: float, probability: float) -> float:
    """Return a quantile of Beta(a, b).

    The integral is over logit(x), where the density x^a (1 - x)^b is bounded and unimodal.
    """
    span = 12 * (math.sqrt(1 / a + 1 / b) + 1 / min(a, b))
    edges = math.log(a / b) + np.linspace(-span, span, _GRID_POINTS)
    logits = (edges[1:] + edges[:-1]) / 2
    log_density = a * logits - (a + b) * np.logaddexp(0, logits)
    mass = np.cumsum(np.exp(log_density - log_density.max()))
    return (1 + math.tanh(np.interp(probability, mass / mass[-1], edges[1:]) / 2)) / 2


def _compute_lower_limit(values: np.ndarray, bound: float) -> float:
    """Return the lower confidence limit for the mean of values >= `bound` (Gaffke, 2005).

    The limit is a quantile of the randomly weighted mean of `values` and `bound`. It is
    approximated with a moment-matched beta distribution, which gives the Clopper-Pearson limit
    if all values are 0 or 1.
    """
    scale = values.max() - bound
    if scale == 0:
        return bound
    scaled = np.append((values - bound) / scale, 0.0)
    mean, variance = scaled.mean(), scaled.var() / (len(scaled) + 1)
    concentration = mean * (1 - mean) / variance - 1
    quantile = compute_beta_quantile(
        mean * concentration, (1 - mean) * concentration, TAIL_PROBABILITY
    )
    return float(bound + scale * quantile)


def compute_bounded_interval(
    values: Sequence[float], low: float, high: float
) -> tuple[float, float]:
    """Return the interval for the mean of a variable that is bounded by `low` and `high`."""
    array = np.array(values, float)
    return _compute_lower_limit(array, low), 0.0 - _compute_lower_limit(-array, -high)


def compute_mean_interval(
    values: Sequence[float], other_outcomes: Sequence[float] = ()
) -> tuple[float, float]:
    """Return an interval for the mean that allows for skew and for rare outcomes.

    Args:
        values: At least two independent samples.
        other_outcomes: Values that are known to be possible. If all samples are equal, the
            interval allows for these outcomes. Without any, it allows for 0, or for 1 if the
            samples are 0.
    """
    low, high, count = min(values), max(values), len(values)
    if low == high:
        others = [x for x in other_outcomes if x != low] or [0.0 if low else 1.0]
        return compute_bounded_interval(values, min(low, *others), max(high, *others))
    if len(set(values)) == 2 < count:  # a binary outcome, such as win or loss
        return compute_bounded_interval(values, low, high)
    # Assume that each tail extends twice as far from the mean as the sample does.
    mean = float(np.mean(values))
    lower, upper = compute_bounded_interval(values, 2 * low - mean, 2 * high - mean)
    margin = compute_t_quantile(count - 1) * float(np.std(values, ddof=1)) / math.sqrt(count)
    return min(lower, mean - margin), max(upper, mean + margin)
