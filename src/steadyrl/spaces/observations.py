"""Packing of observations of any space into the flat rows of a `PackedObservation`."""

import contextlib
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from numbers import Real
from typing import Any

import numpy as np
from gymnasium import Space
from gymnasium.spaces import Box, Discrete, MultiDiscrete
from numpy.typing import NDArray

from steadyrl.errors import EnvError
from steadyrl.rollout import AnyArray, PackedObservation
from steadyrl.spaces.entities import NO_ENTITIES, EntitySpec, find_sequences, stack_leaf
from steadyrl.spaces.masks import MASK_KEY
from steadyrl.spaces.text import WordCounts, count_words
from steadyrl.spaces.tree import Leaf, Path, format_path, get_categories, get_leaf, list_leaves

MIN_IMAGE_SIDE = 7
MIN_GRAYSCALE_SIDE = 16  # below this, a 2D uint8 array is more likely a table than an image
LARGE_MAGNITUDE = 2**16  # above this, float32's resolution is about 0.01 or coarser
MAX_EXACT_INTEGER = 2**24  # in float32

# Offsets that are subtracted from large values, such as timestamps, before the cast to float32.
# Each is (field index, flat element index, offset).
type Origin = tuple[tuple[int, int, float], ...]


@dataclass(frozen=True, eq=False)
class Field:
    """One leaf of the observation space, and its columns in a packed row."""

    path: Path
    space: Leaf
    shape: tuple[int, ...]
    in_bytes: bool  # stored in `PackedObservation.bytes` instead of `floats`
    columns: slice
    categorical: bool
    image: tuple[int, int, int] | None  # (height, width, channels)
    origin: NDArray[Any] | None  # subtracted before packing
    is_channel_first: bool  # of an image, or of each frame of a stack
    entity_set: int | None = None  # if the first axis lists entities, the index of their set

    @property
    def name(self) -> str:
        return format_path("observation", self.path)

    @property
    def is_text(self) -> bool:
        """Whether the field is text, in which case `space` and `shape` describe its word counts."""
        return isinstance(self.space, WordCounts)

    @property
    def feature_count(self) -> int:
        """The number of elements, or the one-hot width of a categorical field."""
        if self.categorical:
            return int(get_categories(self.space)[0].sum())
        return math.prod(self.shape)

    @property
    def packed_categories(self) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        """Each element's category count, and its first category as stored in a packed row."""
        sizes, starts = get_categories(self.space)
        return sizes, starts if self.origin is None else starts - self.origin.ravel()

    def read(self, packed: PackedObservation) -> AnyArray:
        """Return this field's flat values, [..., size]."""
        return (packed.bytes if self.in_bytes else packed.floats)[..., self.columns]

    def convert(self, value: Any, batch_shape: tuple[int, ...] = ()) -> NDArray[Any]:
        """Validate a list, scalar or array, and convert it to shape [*batch_shape, *shape]."""
        shape = (*batch_shape, *self.shape)
        if self.is_text:
            texts = [value] if isinstance(value, str) or not np.iterable(value) else [*value]
            if len(texts) != math.prod(batch_shape) or not all(isinstance(x, str) for x in texts):
                raise EnvError(f"{self.name} is {value!r:.80}, but its space says text")
            return np.array([count_words(text) for text in texts]).reshape(shape)
        try:
            array = np.asarray(value, np.float64)
        except TypeError, ValueError:
            items = np.asarray(value, object).flat if hasattr(value, "shape") else ()
            if non_numeric := [item for item in items if not isinstance(item, Real)]:
                raise EnvError(
                    f"{self.name} holds {non_numeric[0]!r:.80}, which is not a number"
                ) from None
            raise EnvError(f"{self.name} is {value!r:.80}, not an array of shape {shape}") from None
        is_empty = array.size == 0 == math.prod(shape)  # a set without entities
        if not is_empty and [n for n in array.shape if n != 1] != [n for n in shape if n != 1]:
            raise EnvError(f"{self.name} has shape {array.shape}, but its space says {shape}")
        if self.in_bytes and not np.array_equal(array, array.clip(0, 255).round()):
            raise EnvError(f"{self.name} holds values that are not {self.space.dtype}")
        return array.reshape(shape)


def get_image_shape(space: Leaf, is_channel_first: bool) -> tuple[int, int, int] | None:
    """Return (height, width, channels) if `space` looks like an image or a frame stack."""
    if not isinstance(space, Box):
        return None
    match space.shape:
        case (height, width) if space.dtype == np.uint8 and min(space.shape) >= MIN_GRAYSCALE_SIDE:
            channels = 1
        case (*frames, frame_channels, height, width) if is_channel_first:
            channels = math.prod(frames) * frame_channels
        case (*frames, height, width, frame_channels) if len(frames) <= 1:
            channels = math.prod(frames) * frame_channels
        case _:
            return None
    return (height, width, channels) if min(height, width) >= MIN_IMAGE_SIDE else None


def has_channels_first(shape: tuple[int, ...]) -> bool:
    first, middle, last = shape
    return middle == last != first or (first != middle and first < last)


def _get_category_origin(space: Leaf) -> NDArray[np.int64] | None:
    """Return each element's first category if float32 cannot represent all categories exactly."""
    sizes, starts = get_categories(space)
    is_exact = (abs(starts) + sizes <= MAX_EXACT_INTEGER).all()
    return None if is_exact else starts.reshape(space.shape or ())


class ObservationLayout:
    """Assigns each leaf of `space` to columns of a packed row.

    A row's last floats count the padding entities of each set, so they are 0 if it is full.

    Attributes:
        widths: The column counts of the `floats`, `bytes` and `mask` of a `PackedObservation`.
        category_ranges: The `packed_categories` of each categorical field.
    """

    def __init__(
        self,
        space: Space[Any],
        mask_size: int,
        origin: Origin = (),
        channel_first_stacks: bool = True,
        entities: EntitySpec = NO_ENTITIES,
        capacities: tuple[int, ...] = (),
    ) -> None:
        self.space, self.entities, self.capacities = space, entities, capacities
        self.sequence_paths = find_sequences(space)
        self.fields: list[Field] = []
        column_counts = {False: 0, True: 0}  # by `in_bytes`
        leaves = list_leaves(space, "observation")
        if entities.pointers:  # the mask then has no fixed size, and becomes a feature of entities
            leaves = [(path, leaf) for path, leaf in leaves if path[:1] != (MASK_KEY,)]
        for field_index, (path, leaf) in enumerate(leaves):
            entity_set, root = entities.find_set(path) or (None, ())
            if entity_set is not None:
                leaf = stack_leaf(leaf, capacities[entity_set], root not in self.sequence_paths)
            categorical = isinstance(leaf, Discrete | MultiDiscrete)
            in_bytes = not categorical and leaf.dtype in (np.uint8, np.bool_)
            shape = tuple(int(n) for n in leaf.shape or ())
            columns = slice(column_counts[in_bytes], column_counts[in_bytes] + math.prod(shape))
            column_counts[in_bytes] = columns.stop
            offsets = {index: offset for field, index, offset in origin if field == field_index}
            field_origin: NDArray[Any] | None = np.zeros(shape) if offsets else None
            if field_origin is not None:
                field_origin.flat[[*offsets]] = [*offsets.values()]
            elif categorical:
                field_origin = _get_category_origin(leaf)
            has_channels = len(shape) == 3 or (len(shape) == 4 and channel_first_stacks)
            is_channel_first = has_channels and has_channels_first(shape[-3:])
            image = get_image_shape(leaf, is_channel_first) if entity_set is None else None
            self.fields.append(
                Field(
                    path,
                    leaf,
                    shape,
                    in_bytes,
                    columns,
                    categorical,
                    image,
                    field_origin,
                    is_channel_first,
                    entity_set,
                )
            )
        self.widths = (column_counts[False] + len(capacities), column_counts[True], mask_size)
        self.category_ranges = {
            field: field.packed_categories for field in self.fields if field.categorical
        }

    @property
    def row_bytes(self) -> int:
        return 4 * self.widths[0] + self.widths[1] + self.widths[2]

    def count_entities(self, packed: PackedObservation) -> AnyArray:
        """Return the number of entities in each set, [..., sets]."""
        padding = packed.floats[..., self.widths[0] - len(self.capacities) :]
        capacities = np.array(self.capacities, np.float32)
        return capacities.reshape(*[1] * (padding.ndim - 1), -1) - padding

    def allocate(
        self, *batch_shape: int, zeros: Callable[..., AnyArray] = np.zeros
    ) -> PackedObservation:
        parts = zip(self.widths, (np.float32, np.uint8, np.bool_), strict=True)
        return PackedObservation(
            *(zeros((*batch_shape, n), dtype) if n else None for n, dtype in parts)
        )

    def create_writer(
        self, out: PackedObservation, batch_shape: tuple[int, ...] = ()
    ) -> Callable[[Any, Any], None]:
        """Return `write(index, value)`, to pack a raw observation or batch into `out[index]`."""
        targets = []
        sequence_writers = [self._create_sequence_writer(out, x) for x in self.sequence_paths]
        for field in self.fields:
            if any(field.path[: len(root)] == root for root in self.sequence_paths):
                continue
            flat = field.read(out)
            view = flat.reshape(*flat.shape[:-1], *field.shape)
            targets.append((field, field.path, (*batch_shape, *field.shape), field.in_bytes, view))

        def write_observation(index: Any, value: Any) -> None:
            for field, path, shape, in_bytes, view in targets:
                try:
                    leaf = get_leaf(value, path) if path else value
                except KeyError, IndexError, TypeError:
                    raise EnvError(f"{field.name} is missing from {value!r:.80}") from None
                # Plain assignment would broadcast a wrong shape and round floats to bytes.
                leaf_shape = getattr(leaf, "shape", () if type(leaf) is int else None)
                if leaf_shape != shape or (
                    in_bytes and getattr(leaf, "dtype", None) != field.space.dtype
                ):
                    leaf = field.convert(leaf, batch_shape)
                try:
                    view[index] = leaf if field.origin is None else leaf - field.origin
                except TypeError, ValueError:
                    view[index] = field.convert(leaf, batch_shape)  # reports the non-numeric value
            for write_sequence in sequence_writers:
                write_sequence(index, value)

        if sequence_writers:
            return write_observation

        def write_array(index: Any, value: Any) -> None:
            if type(value) is np.ndarray and value.shape == shape and value.dtype is dtype:
                view[index] = value
            else:
                write_observation(index, value)

        (field, path, shape, _, view), dtype = targets[0], self.fields[0].space.dtype
        return write_observation if path or field.origin is not None else write_array

    def _create_sequence_writer(
        self, out: PackedObservation, root: Path
    ) -> Callable[[Any, Any], None]:
        """Return `write(index, value)`, to pad the Sequence at `root` of one raw observation."""
        set_index = self.entities.sets.index((root,))
        capacity, is_stacked = self.capacities[set_index], get_leaf(self.space, root).stack
        fields = [field for field in self.fields if field.entity_set == set_index]
        padding = [x.packed_categories[1] if x.categorical else 0 for x in fields]

        def write_sequence(index: Any, observation: Any) -> None:
            count = self.measure_set(observation, set_index)
            if count > capacity:
                raise EnvError(
                    f"{format_path('observation', root)} has {count:,} entities, but there is "
                    f"room for {capacity:,}. Set max_entities to the largest possible number"
                )
            out.floats[index][set_index - len(self.capacities)] = capacity - count
            sequence = get_leaf(observation, root)
            for field, padding_values in zip(fields, padding, strict=True):
                row, path = field.read(out)[index], field.path[len(root) :]
                row[:] = padding_values
                if count:
                    try:
                        values = (
                            get_leaf(sequence, path)
                            if is_stacked
                            else [get_leaf(x, path) for x in sequence]
                        )
                    except LookupError, TypeError:
                        raise EnvError(f"{field.name} is missing from {sequence!r:.80}") from None
                    values = replace(field, shape=(count, *field.shape[1:])).convert(values)
                    row[: values.size] = values.ravel()

        return write_sequence

    def measure_set(self, observation: Any, set_index: int, batch_rank: int = 0) -> int:
        """Return the number of entities in one set of a raw observation."""
        field = next(field for field in self.fields if field.entity_set == set_index)
        root = self.entities.sets[set_index][0]
        is_listed = root in self.sequence_paths and not get_leaf(self.space, root).stack
        try:
            rows = get_leaf(observation, root if is_listed else field.path)
            return len(rows[0] if batch_rank else rows)
        except LookupError, TypeError:
            raise EnvError(f"{field.name} lists no entities in {observation!r:.80}") from None

    def estimate_origin(self, observation: Any, batch_shape: tuple[int, ...] = ()) -> Origin:
        """Return offsets for the large values of a raw observation, or of a batch's first row."""
        offsets = []
        for field_index, field in enumerate(self.fields):
            is_shared = field.image or field.entity_set is not None
            if field.categorical or is_shared or np.can_cast(field.space.dtype, np.float32):
                continue
            # Training reports an invalid observation later.
            with contextlib.suppress(EnvError, LookupError, TypeError):
                array = field.convert(get_leaf(observation, field.path), batch_shape)
                values = array.flat[: field.feature_count]
                large_indices = np.flatnonzero(
                    (abs(values) > LARGE_MAGNITUDE) & np.isfinite(values)
                )
                offsets += [
                    (field_index, int(index), float(values[index])) for index in large_indices
                ]
        return tuple(offsets)

    def find_invalid_values(self, packed: PackedObservation) -> Iterator[tuple[Field, AnyArray]]:
        """Yield fields with [..., size] flags on non-finite values and invalid categories.

        Works on NumPy and JAX arrays.
        """
        for field in self.fields:
            if field.categorical:
                values, (sizes, starts) = field.read(packed), self.category_ranges[field]
                is_integer = values == values.round()
                yield field, ~(is_integer & (values >= starts) & (values < starts + sizes))
            elif not field.in_bytes:
                yield field, ~(abs(field.read(packed)) < np.inf)

    def find_validation_error(
        self, packed: PackedObservation, skipped_rows: AnyArray = None
    ) -> tuple[tuple[int, ...], str] | None:
        """Return the batch index and description of the first invalid value, or None.

        Args:
            skipped_rows: Flags on the rows to ignore, with the batch shape of `packed`.
        """
        if not self.category_ranges and is_surely_finite(packed.floats):
            return None
        for field, invalid in self.find_invalid_values(packed):
            if not invalid.any():
                continue
            if skipped_rows is not None:
                invalid = invalid & ~skipped_rows[..., None]
            if invalid.any():
                return _describe_invalid_value(field, packed, invalid)
        return None


def is_surely_finite(values: NDArray[np.float32] | None) -> bool:
    """A fast finiteness check. False is inconclusive: the squares of finite values can overflow."""
    return values is None or math.isfinite(np.vdot(values, values))


def _describe_invalid_value(
    field: Field, packed: PackedObservation, invalid: NDArray[np.bool_]
) -> tuple[tuple[int, ...], str]:
    *batch_index, column = (int(i) for i in np.argwhere(invalid)[0])
    element = [int(i) for i in np.unravel_index(column, field.shape)] if field.shape else ""
    value = field.read(packed)[(*batch_index, column)]
    text = f"{value:g}"
    if field.categorical and field.origin is not None:
        text = f"{float(value) + field.origin.flat[column]:.15g}"
    suffix = f", outside {field.space}" if field.categorical else ""
    return tuple(batch_index), f"{field.name}{element} is {text}{suffix}"
