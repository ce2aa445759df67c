"""Encoding of an env's actions as the policy's flat samples: the inverse of `ActionLayout`."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from gymnasium.spaces import Box, Discrete
from numpy.typing import NDArray

from steadyrl.errors import EnvError
from steadyrl.rollout import AnyArray
from steadyrl.spaces.actions import ActionLayout, ActionPart
from steadyrl.spaces.tree import format_path, get_categories, get_leaf, unflatten

BOUND_TOLERANCE = 1e-3  # of a bound's magnitude, since logs hold rounded numbers such as 3.142


def find_invalid_actions(part: ActionPart, values: NDArray[Any]) -> AnyArray:
    """Flag the elements of [B, size] `values` that are outside the part's space."""
    space = part.space
    if isinstance(space, Box) and np.dtype(space.dtype).kind == "f":
        clipped = values.clip(space.low.ravel(), space.high.ravel())
        return ~(np.isfinite(values) & np.isclose(values, clipped, BOUND_TOLERANCE, 0))
    if isinstance(space, Box):
        low, high = space.low.ravel(), space.high.ravel()
    else:
        sizes, low = get_categories(space)
        high = low + sizes - 1
    return np.asarray(values != values.round().clip(low, high))


def encode_actions(layout: ActionLayout, leaves: Sequence[NDArray[Any]]) -> NDArray[np.float32]:
    """Return [B, A] flat samples, given the valid [B, size] values of each of `layout.parts`."""
    samples = np.zeros((len(leaves[0]), layout.width), np.float32)
    for part, values in zip(layout.parts, leaves, strict=True):
        samples[:, part.columns] += part.encode(values)
    return samples


def find_illegal_actions(
    layout: ActionLayout, samples: NDArray[np.float32], mask: NDArray[np.bool_]
) -> NDArray[np.bool_]:
    """Flag each of [B, A] samples that its row of the [B, M] `mask` forbids."""
    starts = np.cumsum((0, *layout.category_counts[:-1]))
    columns = samples[:, layout.continuous_count :].astype(int) + starts
    return np.asarray(~np.take_along_axis(mask, columns, 1).all(1))


def convert_action(layout: ActionLayout, action: Any) -> tuple[Any, NDArray[np.float32]]:
    """Return a controller's action in the types of its space, and as an [A] flat sample.

    Like a policy's action, a value of a Box is clipped to its bounds, and rounded if needed.
    """
    leaves, rows = [], []
    for part in layout.parts:
        space, name = part.space, format_path("action", part.path)
        shape = space.shape or ()
        try:
            values = np.asarray(get_leaf(action, part.path), float).reshape(1, math.prod(shape))
        except LookupError, TypeError, ValueError:
            raise EnvError(f"{action!r:.80}, but {name} needs shape {shape}") from None
        if isinstance(space, Box):
            values = values if np.dtype(space.dtype).kind == "f" else values.round()
            values = values.clip(space.low.ravel(), space.high.ravel())
        if find_invalid_actions(part, values).any():
            raise EnvError(f"{action!r:.80}, but {name} must be in {space}")
        leaf = values.astype(space.dtype).reshape(shape)
        leaves.append(int(leaf) if isinstance(space, Discrete) else leaf)
        rows.append(values)
    return unflatten(layout.space, iter(leaves)), encode_actions(layout, rows)[0]
