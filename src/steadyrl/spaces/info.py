"""The numeric entries of a step's `info` as one float32 row, which a replay buffer can store."""

import math
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from steadyrl.rollout import AnyArray
from steadyrl.spaces.tree import Path, get_leaf

MAX_ENTRY_SIZE = 256  # larger arrays, such as images, are not stored


class InfoEntry(NamedTuple):
    path: Path
    shape: tuple[int, ...]
    dtype: str


class InfoLayout(NamedTuple):
    """The entries of a packed row, in order. An entry that a step lacks is stored as NaN."""

    entries: tuple[InfoEntry, ...]
    scalar_keys: tuple[str, ...] = ()  # of the last columns, which `append_scalar_entries` added

    @classmethod
    def from_infos(cls, infos: Iterable[Mapping[str, Any]], keys: Iterable[str]) -> InfoLayout:
        """Include every numeric entry of `infos`, and a scalar for each of `keys` that all lack."""
        entries = {entry.path: entry for info in infos for entry in _find_entries(info)}
        for key in set(keys) - {path[0] for path in entries}:
            entries[key,] = InfoEntry((key,), (), "float32")
        return cls(tuple(sorted(entries.values(), key=str)))

    @property
    def width(self) -> int:
        return sum(math.prod(entry.shape) for entry in self.entries)

    def pack(self, info: Mapping[str, Any], array_module: Any = np) -> AnyArray:
        """Pack one step's `info` into a [width] row. `array_module` is NumPy or `jax.numpy`."""
        parts = []
        for path, shape, _ in self.entries:
            try:
                values = array_module.asarray(get_leaf(info, path), np.float32).reshape(shape)
            except LookupError, TypeError, ValueError:
                values = np.full(shape, np.nan, np.float32)
            parts.append(values.ravel())
        return array_module.concatenate(parts)

    def unpack(self, row: AnyArray) -> dict[str, Any]:
        """Unpack a [width] row into an `info` dict. NaN entries are omitted, unless traced."""
        info: dict[Any, Any] = {}
        start = 0
        for (*parents, key), shape, dtype in self.entries:
            stop = start + math.prod(shape)
            values = row[start:stop].reshape(shape)
            start = stop
            if isinstance(values, np.ndarray) and np.isnan(values).any():
                continue
            node = info
            for parent in parents:
                node = node.setdefault(parent, {})
            node[key] = values.astype(dtype)[()]
        return info


def append_scalar_entries(layout: InfoLayout | None, keys: Collection[str]) -> InfoLayout:
    """Add one last column for each key. `layout` can still unpack the longer rows."""
    scalars = (InfoEntry((key,), (), "float32") for key in keys)
    return InfoLayout((*(layout.entries if layout else ()), *scalars), tuple(keys))


def _find_entries(info: Mapping[str, Any], path: Path = ()) -> Iterator[InfoEntry]:
    for key, value in info.items():
        if isinstance(value, Mapping):
            yield from _find_entries(value, (*path, key))
            continue
        try:
            array = np.asarray(value)
        except ValueError:  # a ragged list
            continue
        if array.dtype.kind in "biuf" and 0 < array.size <= MAX_ENTRY_SIZE:
            # An int in one step can be a float in the next, so only bools keep their dtype.
            dtype = "bool" if array.dtype == bool else "float32"
            yield InfoEntry((*path, key), array.shape, dtype)
