"""Inference of an action mask's layout from its shape and the action space."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium import Space

from steadyrl.errors import EnvError
from steadyrl.spaces.actions import ActionLayout, MaskLayout
from steadyrl.spaces.tree import MAX_CATEGORIES

MASK_KEY = "action_mask"
IGNORE_HINT = f"To train without the mask, add --ignore {MASK_KEY}."
MISSING_MASK_MESSAGE = f"info has no {MASK_KEY!r}, although the first reset returned one"
LATE_MASK_MESSAGE = (
    f"step() returned info[{MASK_KEY!r}], but there was no mask for the first action. Return it "
    f"from reset() too, or as a key of a Dict observation, or add --ignore {MASK_KEY}"
)


def count_flags(mask: Any) -> int:
    """Count the flags of a mask that is flat or nested like an action space."""
    if isinstance(mask, Mapping):
        mask = list(mask.values())
    if isinstance(mask, tuple | list):
        return sum(map(count_flags, mask))
    return 0 if mask is None else math.prod(np.shape(mask))


def infer_mask_layout(action_space: Space[Any], mask: Any) -> MaskLayout:
    """Return the first layout with as many flags as `mask`, an example from a single env."""
    flag_count = count_flags(mask)
    shape = tuple(size for size in getattr(mask, "shape", ()) if size != 1)
    category_counts: tuple[int, ...] = ()
    for layout in (MaskLayout.DISCRETE, MaskLayout.INTEGER):
        category_counts = ActionLayout(action_space, layout).category_counts
        # A mask of several axes has one row for each element, so a transposed one is rejected.
        has_rows = len(shape) < 2 or len(category_counts) in (1, *np.cumprod(shape))
        if category_counts and flag_count == sum(category_counts) and has_rows:
            return layout
    if not category_counts:
        raise EnvError(
            f"The env has an action mask, but {action_space!s:.200} has no discrete or bounded "
            f"integer element that it could apply to. {IGNORE_HINT}"
        )
    has_joint_shape = len(shape) < 2 or shape == tuple(
        size for size in category_counts if size != 1
    )
    if flag_count == math.prod(category_counts) <= MAX_CATEGORIES and has_joint_shape:
        return MaskLayout.JOINT
    joint_hint = (
        f", or shape {category_counts} with one per combination" if len(category_counts) > 1 else ""
    )
    raise EnvError(
        f"The action mask has shape {getattr(mask, 'shape', (flag_count,))}, but "
        f"{action_space!s:.200} needs shape ({sum(category_counts)},) with one flag per category"
        f"{joint_hint}. {IGNORE_HINT}"
    )
