"""Entity sets: parts of an observation whose first axis lists interchangeable things.

A set has a capacity, which is the length of that axis. A `Sequence` is padded to its capacity. A
pointer is a categorical action with one option per entity, followed by any fixed options.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from gymnasium import Space, spaces

from steadyrl.errors import EnvError
from steadyrl.spaces.tree import Leaf, Path, format_path, get_categories, get_leaf, list_leaves

MAX_ENTITIES = 4096  # in one set
DEFAULT_MAX_ENTITIES = 64  # the capacity of a Sequence that no action points at


class Pointer(NamedTuple):
    element: int  # the index among the elements of the discrete action spaces
    set_index: int
    fixed_count: int


class EntitySpec(NamedTuple):
    """What a policy knows of its sets. It does not depend on their sizes."""

    sets: tuple[tuple[Path, ...], ...] = ()  # for each set, the paths of the keys that describe it
    pointers: tuple[Pointer, ...] = ()

    @classmethod
    def from_json(cls, data: Sequence[Any]) -> EntitySpec:
        sets, pointers = data or ((), ())
        return cls(tuple(tuple(map(tuple, x)) for x in sets), tuple(Pointer(*x) for x in pointers))

    def find_set(self, path: Path) -> tuple[int, Path] | None:
        """Return the index of the set that the leaf at `path` belongs to, and its key's path."""
        for index, roots in enumerate(self.sets):
            for root in roots:
                if path[: len(root)] == root:
                    return index, root
        return None


NO_ENTITIES = EntitySpec()


def find_sequences(space: Space[Any], path: Path = ()) -> list[Path]:
    if isinstance(space, spaces.Sequence):
        return [path]
    if not isinstance(space, spaces.Dict | spaces.Tuple):
        return []
    keys = sorted(space.keys(), key=str) if isinstance(space, spaces.Dict) else range(len(space))
    return [found for key in keys for found in find_sequences(space[key], (*path, key))]  # type: ignore[index]


def list_option_counts(action_space: Space[Any]) -> list[int]:
    """Return the number of options of each element of the discrete action spaces."""
    leaves = (leaf for _, leaf in list_leaves(action_space, "action"))
    discrete_leaves = (leaf for leaf in leaves if not isinstance(leaf, spaces.Box))
    return [count for leaf in discrete_leaves for count in get_categories(leaf)[0].tolist()]


def get_first_axis(space: Space[Any], root: Path) -> int:
    """Return the length of the first axis that all arrays under the key `root` share."""
    name = format_path("observation", root)
    try:
        lengths = {(leaf.shape or (-1,))[0] for _, leaf in list_leaves(get_leaf(space, root), "")}
    except LookupError, TypeError:
        raise EnvError(f"The entities {name} are not in {space!s:.200}. Check the env.") from None
    if len(lengths) > 1 or -1 in lengths:
        raise EnvError(
            f"{name} cannot list entities, because it is not made of arrays with one row for "
            "each. Name a key of the shape [entities, ...] in entities."
        )
    return int(lengths.pop())


def find_capacities(
    observation: Space[Any], action: Space[Any], spec: EntitySpec, max_entities: int
) -> tuple[int, ...]:
    """Return the capacity of each set. That of a Sequence follows from the actions, if it can."""
    sequences, capacities = find_sequences(observation), []
    option_counts = list_option_counts(action)
    for index, roots in enumerate(spec.sets):
        sizes = {get_first_axis(observation, root) for root in roots if root not in sequences}
        for pointer in spec.pointers:
            if pointer.set_index == index and pointer.element < len(option_counts):
                sizes.add(option_counts[pointer.element] - pointer.fixed_count)
        name = format_path("observation", roots[0])
        if len(sizes) > 1 or min(sizes, default=0) < 0:
            raise EnvError(
                f"The keys and actions that refer to the entities of {name} disagree on their "
                f"number: {sorted(sizes)}. Give each one row, or one option, per entity."
            )
        capacities.append(sizes.pop() if sizes else max_entities or DEFAULT_MAX_ENTITIES)
        if capacities[-1] > MAX_ENTITIES:
            raise EnvError(
                f"{name} has {capacities[-1]:,} entities, above the limit of {MAX_ENTITIES:,}. "
                "Let the env offer only the most relevant ones."
            )
    return tuple(capacities)


def stack_leaf(leaf: Leaf, count: int, has_entity_axis: bool) -> Leaf:
    """Return the space of `count` entities, given that of one or, with an axis, of several."""
    shape = (count, *(leaf.shape or ())[has_entity_axis:])
    if has_entity_axis and not count and leaf.shape == shape:  # it has no bounds to merge
        return leaf
    if isinstance(leaf, spaces.MultiBinary) and count:
        return spaces.MultiBinary(shape)
    if isinstance(leaf, spaces.Box):
        low, high = leaf.low, leaf.high
    else:
        sizes, low = (x.reshape(leaf.shape or ()) for x in get_categories(leaf))
        high = low + sizes
    low, high = (low.min(0), high.max(0)) if has_entity_axis else (low, high)
    low, high = np.full(shape, low), np.full(shape, high)
    if isinstance(leaf, spaces.Box):
        return spaces.Box(low, high, dtype=leaf.dtype)
    return spaces.MultiDiscrete((high - low).astype(int), start=low.astype(int))


def resize_spaces(
    observation: Space[Any], action: Space[Any], spec: EntitySpec, capacities: Sequence[int]
) -> tuple[Space[Any], Space[Any]]:
    """Return the spaces of an env whose sets have `capacities`. A Sequence is unchanged."""
    observation_leaves = {
        path: stack_leaf(leaf, capacities[found[0]], True)
        for path, leaf in list_leaves(observation, "observation")
        if (found := spec.find_set(path))
    }
    counts, action_leaves = list_option_counts(action), dict[Path, Leaf]()
    for pointer in spec.pointers:
        counts[pointer.element] = capacities[pointer.set_index] + pointer.fixed_count
    if 0 in counts:
        raise EnvError("The set that an action selects from is empty, so no action is legal.")
    for path, leaf in list_leaves(action, "action"):
        if not isinstance(leaf, spaces.Box):
            size = int(np.prod(leaf.shape or ()))
            leaf_counts, counts = counts[:size], counts[size:]
            if isinstance(leaf, spaces.Discrete):
                action_leaves[path] = spaces.Discrete(leaf_counts[0], start=leaf.start)
                action_leaves[path].dtype = leaf.dtype
            elif isinstance(leaf, spaces.MultiDiscrete):
                nvec = np.reshape(leaf_counts, leaf.shape)
                action_leaves[path] = spaces.MultiDiscrete(nvec, leaf.dtype, start=leaf.start)
    return _replace_leaves(observation, observation_leaves), _replace_leaves(action, action_leaves)


def _replace_leaves(space: Space[Any], leaves: Mapping[Path, Leaf], path: Path = ()) -> Space[Any]:
    if isinstance(space, spaces.Dict):
        return spaces.Dict({k: _replace_leaves(x, leaves, (*path, k)) for k, x in space.items()})
    if isinstance(space, spaces.Tuple):
        return spaces.Tuple(_replace_leaves(x, leaves, (*path, i)) for i, x in enumerate(space))
    return space if isinstance(space, spaces.Sequence) else leaves.get(path, space)
