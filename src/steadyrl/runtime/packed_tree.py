"""Pytrees whose small float32 leaves are packed into one array.

A jitted call costs microseconds for each array that it takes or returns.
"""

import math
from dataclasses import dataclass, field
from functools import cache
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

MAX_PACKED_SIZE = 5000  # elements. Copying a larger leaf is slower than passing it separately.


class _PackedLayout:
    """The slice and shape of each leaf in the flat array, or None for a leaf that is not packed."""

    def __init__(self, treedef: Any, leaf_specs: tuple[tuple[tuple[int, ...], Any], ...]) -> None:
        self.treedef = treedef
        self.segments: list[tuple[slice, tuple[int, ...]] | None] = []
        offset = 0
        for shape, dtype in leaf_specs:
            size = math.prod(shape)
            if dtype == np.float32 and size <= MAX_PACKED_SIZE:
                self.segments.append((slice(offset, offset + size), shape))
                offset += size
            else:
                self.segments.append(None)


# Equal layouts are interned, so that a jitted call compares them by identity.
_get_layout = cache(_PackedLayout)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class PackedTree[T]:
    """A packed pytree of type `T`. `pack` and `unpack` work on the host and in traced code."""

    flat: Any  # [S] float32
    large_leaves: list[Any]  # includes every leaf that is not float32
    layout: _PackedLayout = field(metadata={"static": True})

    @classmethod
    def pack(cls, tree: T) -> PackedTree[T]:
        leaves, treedef = jax.tree.flatten(tree)
        layout = _get_layout(treedef, tuple((leaf.shape, leaf.dtype) for leaf in leaves))
        pairs = list(zip(leaves, layout.segments, strict=True))
        array_module = jnp if any(isinstance(leaf, jax.core.Tracer) for leaf in leaves) else np
        small_leaves = [array_module.asarray(leaf).ravel() for leaf, segment in pairs if segment]
        flat = array_module.concatenate(small_leaves or [np.zeros(1, np.float32)])
        return cls(flat, [leaf for leaf, segment in pairs if not segment], layout)

    def unpack(self) -> T:
        """Rebuild the tree. On the host, small leaves are NumPy arrays; large ones do not move."""
        flat, large_leaves = self.flat, iter(self.large_leaves)
        if not isinstance(flat, jax.core.Tracer):
            flat = np.array(flat)
        leaves = [
            flat[segment[0]].reshape(segment[1]) if segment else next(large_leaves)
            for segment in self.layout.segments
        ]
        tree: T = jax.tree.unflatten(self.layout.treedef, leaves)
        return tree
