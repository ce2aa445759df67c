"""Decoding of the policy's flat samples into actions of any space, and action mask parsing."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from enum import StrEnum
from functools import cached_property
from typing import Any

import numpy as np
from gymnasium import Space
from gymnasium.spaces import Box, Discrete
from numpy.typing import NDArray

from steadyrl.errors import EnvError
from steadyrl.rollout import AnyArray
from steadyrl.spaces.tree import Leaf, Path, get_categories, get_leaf, list_leaves, unflatten

# A bound of this magnitude counts as infinite: some envs use the dtype's maximum for no bound.
_UNBOUNDED_MAGNITUDE = 2e9
_MAX_SINH_INPUT = math.asinh(_UNBOUNDED_MAGNITUDE)  # so that an action fits in an int32


class MaskLayout(StrEnum):
    """What the flags of an action mask refer to, which determines the policy's distribution."""

    DISCRETE = "discrete"  # each value of each element of the discrete spaces
    INTEGER = "integer"  # the same, and each value of each element of an integer Box
    JOINT = "joint"  # each combination of those values, as one categorical distribution


@dataclass(frozen=True, eq=False)
class ActionPart:
    """One leaf of the action space: `action = sample * scale + offset`, clipped to its bounds."""

    path: Path
    space: Leaf
    columns: slice
    scale: NDArray[Any] | None  # None for a categorical leaf
    offset: NDArray[Any]
    uses_sinh: bool = False  # for the elements that lack a bound
    # Under a joint mask, one index holds all elements: each is `index // stride % size`.
    strides: NDArray[np.int64] | None = None
    sizes: NDArray[np.int64] | None = None

    @cached_property
    def _bounds(self) -> tuple[NDArray[Any], NDArray[Any]]:
        assert isinstance(self.space, Box)
        return self.space.low.ravel(), self.space.high.ravel()

    @cached_property
    def _sinh_parameters(self) -> tuple[NDArray[np.bool_], NDArray[np.float32]]:
        """Which elements lack a bound, and the sample at their other bound or else 0, [1, size]."""
        assert isinstance(self.space, Box)
        has_low, has_high = (x[None] for x in _find_finite_bounds(self.space))
        return ~(has_low & has_high), has_high.astype(np.float32) - has_low

    def _apply_sinh(self, values: AnyArray) -> AnyArray:
        is_unbounded, origin = self._sinh_parameters
        xp = values.__array_namespace__()
        stretched = xp.sinh((values - origin).clip(-_MAX_SINH_INPUT, _MAX_SINH_INPUT)) + origin
        return xp.where(is_unbounded, stretched, values)

    def decode(self, sample: AnyArray, dtype: Any) -> AnyArray:
        """Decode [B, A] samples to [B, *shape] actions. Works on NumPy and JAX arrays."""
        values = sample[:, self.columns]
        if self.strides is not None and self.sizes is not None:
            # Truncating casts do the division, since ONNX export has no integer remainder.
            quotient, carry = (
                ((values + 0.5) / divisor[None].astype(np.float32)).astype(np.int32)
                for divisor in (self.strides, self.strides * self.sizes)
            )
            values = quotient - carry * self.sizes[None].astype(np.int32)
        if self.scale is None:
            values = values.astype(dtype) + self.offset[None].astype(dtype)
        else:
            values = self._apply_sinh(values) if self.uses_sinh else values
            low, high = (bound[None] for bound in self._bounds)
            values = (values * self.scale[None] + self.offset[None]).clip(low, high)
            values = (values if np.dtype(dtype).kind == "f" else values.round()).astype(dtype)
        return values.reshape(-1, *(self.space.shape or ()))

    def encode(self, values: AnyArray) -> AnyArray:
        """Return this part's addend to its `columns` of a sample, for [B, size] action values."""
        values = values - self.offset
        if self.scale is None:
            return values if self.strides is None else values @ self.strides[:, None]
        values = values / np.where(self.scale > 0, self.scale, 1)
        if self.uses_sinh:
            is_unbounded, origin = self._sinh_parameters
            values = np.where(is_unbounded, np.arcsinh(values - origin) + origin, values)
        return values


def _find_finite_bounds(space: Box) -> tuple[NDArray[np.bool_], NDArray[np.bool_]]:
    low, high = space.low.ravel().astype(np.float64), space.high.ravel().astype(np.float64)
    return low > -_UNBOUNDED_MAGNITUDE, high < _UNBOUNDED_MAGNITUDE


def _compute_scale_and_offset(space: Box) -> tuple[NDArray[Any], NDArray[Any]]:
    """Return the scale and offset that map samples of -1 and 1 to the finite bounds."""
    low, high = space.low.ravel().astype(np.float64), space.high.ravel().astype(np.float64)
    has_low, has_high = _find_finite_bounds(space)
    if space.dtype is not None and space.dtype.kind != "f":  # equal intervals for all integers
        low, high = low - 0.5, high + 0.5
    low = np.where(has_low, low, np.where(has_high, high - 2, -1))
    high = np.where(has_high, high, low + 2)
    return (high - low) / 2, (high + low) / 2


def is_integer_box(space: Leaf) -> bool:
    """Whether `space` is a Box of bounded integers, whose values a mask can enumerate."""
    if not isinstance(space, Box) or np.dtype(space.dtype).kind == "f":
        return False
    return bool(np.all(_find_finite_bounds(space)))


class ActionLayout:
    """Maps flat samples to actions of `space`.

    A sample has A columns: C continuous values, then one index per categorical element. A flat mask
    has M flags, one per category.

    Args:
        sinh_actions: Whether a continuous value that lacks a bound is decoded by sinh. Such a space
            implies no unit. sinh is linear near 0 and exponential beyond, so the policy reaches
            any magnitude in few steps, with noise in proportion.
    """

    def __init__(
        self,
        space: Space[Any],
        mask_layout: MaskLayout = MaskLayout.DISCRETE,
        sinh_actions: bool = True,
    ) -> None:
        self.space, self.mask_layout = space, mask_layout
        leaves = list_leaves(space, "action")

        def is_gaussian(leaf: Leaf) -> bool:
            is_masked = mask_layout != MaskLayout.DISCRETE and is_integer_box(leaf)
            return isinstance(leaf, Box) and not is_masked

        boxes = [leaf for _, leaf in leaves if isinstance(leaf, Box) and is_gaussian(leaf)]
        self.continuous_count = sum(math.prod(box.shape) for box in boxes)
        self.category_counts: tuple[int, ...] = ()
        self.parts: list[ActionPart] = []
        next_column = 0
        for path, leaf in leaves:
            if isinstance(leaf, Box) and is_gaussian(leaf):
                columns = slice(next_column, next_column + math.prod(leaf.shape))
                next_column = columns.stop
                scale, offset = _compute_scale_and_offset(leaf)
                uses_sinh = sinh_actions and not np.all(_find_finite_bounds(leaf))
                self.parts.append(ActionPart(path, leaf, columns, scale, offset, uses_sinh))
            else:
                sizes, starts = get_categories(leaf)
                first_column = self.continuous_count + len(self.category_counts)
                self.category_counts += tuple(sizes.tolist())
                columns = slice(first_column, first_column + len(sizes))
                self.parts.append(ActionPart(path, leaf, columns, None, starts))
        if mask_layout == MaskLayout.JOINT:
            self._join_categoricals()
        self.width = self.continuous_count + len(self.category_counts)
        # [2, C]: which continuous values have a lower bound, and which an upper one.
        self.bounded = np.hstack([np.zeros((2, 0), np.bool_), *map(_find_finite_bounds, boxes)])
        self._discrete_start = int(space.start) if isinstance(space, Discrete) else None
        self._mask_starts = np.cumsum((0, *self.category_counts[:-1]))

    def _join_categoricals(self) -> None:
        """Replace the categorical elements with one index of their combinations, in C order."""
        sizes, column = (
            np.array(self.category_counts),
            slice(self.continuous_count, self.continuous_count + 1),
        )
        strides = np.cumprod([1, *sizes[:0:-1]])[::-1]
        for index, part in enumerate(self.parts):
            if part.scale is None:
                elements = np.arange(part.columns.start, part.columns.stop) - self.continuous_count
                self.parts[index] = replace(
                    part, columns=column, strides=strides[elements], sizes=sizes[elements]
                )
        self.category_counts = (math.prod(self.category_counts),)

    def decode(self, sample: AnyArray, convert_dtype: Callable[[Any], Any] = np.dtype) -> Any:
        """Decode [B, A] samples to a batch of actions, nested like the space."""
        decoded = (part.decode(sample, convert_dtype(part.space.dtype)) for part in self.parts)
        return unflatten(self.space, decoded)

    def decode_each(self, sample: NDArray[np.float32]) -> Any:
        """Decode [B, A] samples to a sequence of B actions. A Discrete action is a Python int."""
        if (start := self._discrete_start) is not None:  # the most common case, on the hot path
            return [int(index) + start for (index,) in sample.tolist()]
        batches = [part.decode(sample, part.space.dtype) for part in self.parts]
        if isinstance(self.space, Box) and self.space.shape:
            return batches[0]
        columns = [
            batch.tolist()
            if isinstance(part.space, Discrete)
            else [batch[i, ...] for i in range(len(batch))]
            for part, batch in zip(self.parts, batches, strict=True)
        ]
        return [unflatten(self.space, iter(row)) for row in zip(*columns, strict=True)]

    def measure_bound_violation(self, sample: AnyArray) -> AnyArray:
        """Return the distance of each of [..., C] continuous values beyond its finite bounds."""
        has_low, has_high = self.bounded
        return (-1 - sample).clip(0) * has_low + (sample - 1).clip(0) * has_high

    def sample_uniform(
        self, rng: np.random.Generator, mask: NDArray[np.bool_] | None, size: int = 1
    ) -> NDArray[np.float32]:
        """Draw [size, A] flat samples, uniform over the bounds and over the legal categories."""
        scores = 1 + rng.random((size, sum(self.category_counts)))
        if mask is not None:
            scores = scores * mask
        groups = np.split(scores, self._mask_starts[1:], -1) if self.category_counts else []
        continuous = rng.uniform(-1, 1, (size, self.continuous_count))
        indices = [group.argmax(-1) for group in groups]
        return np.column_stack([continuous, *indices]).astype(np.float32)

    def flatten_mask(self, mask: Any, batch_shape: tuple[int, ...] = ()) -> NDArray[np.bool_]:
        """Convert a mask that is flat or nested like the space to [*batch_shape, M] flags."""
        shape = (*batch_shape, sum(self.category_counts))
        try:
            if batch_shape and (isinstance(mask, list) or getattr(mask, "dtype", None) == "O"):
                return np.stack([self.flatten_mask(row) for row in mask]).reshape(shape)
            if isinstance(mask, Mapping):
                mask = tuple(get_leaf(mask, part.path) for part in self.parts if part.scale is None)
            if isinstance(mask, tuple | list) and not batch_shape and np.ndim(mask[0]):
                parts = (np.ravel(part) for part in mask if part is not None)
                return self.flatten_mask(np.concatenate(list(parts)))
            if isinstance(mask, tuple) and batch_shape:
                parts = (np.array(list(part)).reshape(*batch_shape, -1) for part in mask)
                mask = np.concatenate(list(parts), -1)
            return np.asarray(mask, np.bool_).reshape(shape)
        except ValueError, TypeError, LookupError:
            raise EnvError(
                f"the action mask is {mask!r:.80}, but {self.space} needs shape {shape}: "
                "one flag per category"
            ) from None

    def has_legal_action(self, mask: NDArray[np.bool_]) -> NDArray[np.bool_]:
        """Whether every categorical element has a legal category, [...], for a [..., M] mask."""
        return np.asarray(np.logical_or.reduceat(mask, self._mask_starts, -1).all(-1))
