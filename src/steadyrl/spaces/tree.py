"""Nested spaces as trees: their leaves in one fixed order, and their JSON form."""

import math
import string
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from gymnasium import Space
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Sequence, Text, Tuple
from numpy.typing import NDArray

from steadyrl.errors import EnvError, format_suggestion
from steadyrl.spaces.text import WordCounts, is_text

type Path = tuple[str | int, ...]
type Leaf = Box | Discrete[Any] | MultiDiscrete[Any] | MultiBinary

# Limits on an observation or action space, summed over its leaves and checked before allocation.
MAX_ELEMENTS = 2**24
MAX_CATEGORIES = 2**21


def _list_children(space: Any) -> list[tuple[Any, Space[Any]]]:
    if isinstance(space, Dict):  # sorted, so that the order of keys never matters
        return sorted(space.spaces.items(), key=lambda item: str(item[0]))
    return list(enumerate(space.spaces))


def format_path(role: str, path: Path) -> str:
    return role + "".join(f"[{key!r}]" for key in path)


def list_leaves(space: Space[Any], role: str, path: Path = ()) -> list[tuple[Path, Leaf]]:
    """List the leaves with their paths. `role` is "observation" or "action".

    The leaves of a Sequence are those of one of its entities.
    """
    if isinstance(space, Box | Discrete | MultiDiscrete | MultiBinary):
        return [(path, space)]
    if role == "observation" and is_text(space):
        return [(path, WordCounts())]
    if role == "observation" and isinstance(space, Sequence):
        try:
            return list_leaves(space.feature_space, "Sequence entity of the observation", path)
        except EnvError as error:
            raise EnvError(f"{error}{_format_ignore_hint(path)}") from None
    if isinstance(space, Dict | Tuple) and space.spaces:
        return [
            leaf
            for key, child in _list_children(space)
            for leaf in list_leaves(child, role, (*path, key))
        ]
    space_type = type(space)
    if space_type.__module__.startswith("gym."):
        raise EnvError(
            f"The {role} space is from the legacy `gym` package. Build it from "
            "`gymnasium.spaces`, which has the same classes."
        )
    message = (
        f"{format_path(role, path)} has a {space_type.__name__} space ({space}), which steadyrl "
        "does not support. Express it as Box, Discrete, MultiDiscrete or MultiBinary, or as a "
        "Dict or Tuple of those."
    )
    raise EnvError(message + (_format_ignore_hint(path) if role == "observation" else ""))


def _format_ignore_hint(path: Path) -> str:
    return f" Or exclude it: --ignore {'.'.join(map(str, path))}" if path else ""


def check_size(space: Space[Any], role: str) -> None:
    element_count = category_count = 0
    for path, leaf in list_leaves(space, role):
        element_count += math.prod(leaf.shape or ())
        if isinstance(leaf, Discrete | MultiDiscrete):
            category_count += sum(get_categories(leaf)[0].tolist())
        if element_count > MAX_ELEMENTS or category_count > MAX_CATEGORIES:
            raise EnvError(
                f"{format_path(role, path)} is too large: {leaf!s:.80}. A space is limited to "
                f"{MAX_ELEMENTS:,} elements and {MAX_CATEGORIES:,} categories. Reduce its size, or "
                "factor a large Discrete into a MultiDiscrete."
            )


def remove_keys(space: Space[Any], keys: Iterable[str]) -> Space[Any]:
    """Return the Dict `space` without `keys`. A dotted key refers to a nested Dict."""
    for key in keys:
        children = {str(name): name for name in space} if isinstance(space, Dict) else {}
        first, _, rest = (key, "", "") if key in children else key.partition(".")
        if first not in children or not (rest or len(children) > 1):
            if children and first not in children:
                hint = format_suggestion(key, children)
            else:
                hint = "The ignore setting must name a key of a Dict that has other keys too."
            raise EnvError(f"Cannot ignore {key!r} of {space!s:.200}. {hint}")
        subspaces = dict(space.spaces)  # type: ignore[attr-defined]
        child = subspaces.pop(children[first])
        space = Dict(subspaces | ({children[first]: remove_keys(child, [rest])} if rest else {}))
    return space


def get_leaf(value: Any, path: Path) -> Any:
    for key in path:
        value = value[key]
    return value


def unflatten(space: Space[Any], values: Iterator[Any]) -> Any:
    """Nest one value per leaf, given in the order of `list_leaves`, like `space`."""
    if not isinstance(space, Dict | Tuple):
        return next(values)
    children = {key: unflatten(child, values) for key, child in _list_children(space)}
    if isinstance(space, Dict):
        return {key: children[key] for key in space}
    return tuple(children.values())


def get_categories(space: Leaf) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """Return the category count and the first category of each element of a discrete space."""
    if isinstance(space, Discrete):
        sizes, starts = space.n, space.start
    elif isinstance(space, MultiDiscrete):
        sizes, starts = space.nvec, space.start
    elif isinstance(space, Box):
        sizes, starts = space.high.astype(np.int64) - space.low + 1, space.low
    else:
        sizes, starts = np.full(space.shape, 2), np.zeros(space.shape)
    return np.ravel(sizes).astype(np.int64), np.ravel(starts).astype(np.int64)


def serialize_space(space: Space[Any]) -> dict[str, Any]:
    if isinstance(space, Dict | Tuple):
        children = [[key, serialize_space(child)] for key, child in _list_children(space)]
        return {"type": "Dict" if isinstance(space, Dict) else "Tuple", "spaces": children}
    if isinstance(space, Sequence):
        children = [[0, serialize_space(space.feature_space)]]
        return {"type": "Sequence", "spaces": children, "stack": space.stack}
    if is_text(space):
        return {"type": "Text"}
    if isinstance(space, MultiBinary):
        return {"type": "MultiBinary", "shape": list(space.shape)}
    dtype = str(space.dtype)
    if isinstance(space, Discrete):
        return {"type": "Discrete", "n": int(space.n), "start": int(space.start), "dtype": dtype}
    if isinstance(space, MultiDiscrete):
        sizes, starts = space.nvec.tolist(), space.start.tolist()
        return {"type": "MultiDiscrete", "n": sizes, "start": starts, "dtype": dtype}
    assert isinstance(space, Box)
    low, high = map(_encode_bound, (space.low, space.high))
    return {"type": "Box", "low": low, "high": high, "shape": list(space.shape), "dtype": dtype}


def _encode_bound(bound: NDArray[Any]) -> Any:
    """Encode a scalar if all values are equal, else nested lists. Infinity becomes a string."""
    encoded = bound.astype(object)
    encoded[bound == np.inf], encoded[bound == -np.inf] = "Infinity", "-Infinity"
    return encoded.flat[0] if len(np.unique(bound)) == 1 else encoded.tolist()


def _count_serialized_elements(data: dict[str, Any]) -> float:
    nested_count = sum(_count_serialized_elements(child) for _, child in data.get("spaces", ()))
    return float(math.prod(abs(float(size)) for size in data.get("shape", [0])) + nested_count)


def deserialize_space(data: dict[str, Any]) -> Space[Any]:
    if _count_serialized_elements(data) > MAX_ELEMENTS:
        raise ValueError(f"it declares a space of over {MAX_ELEMENTS:,} elements")
    match data["type"]:
        case "Dict":
            return Dict({key: deserialize_space(child) for key, child in data["spaces"]})
        case "Tuple":
            return Tuple(deserialize_space(child) for _, child in data["spaces"])
        case "Sequence":
            return Sequence(deserialize_space(data["spaces"][0][1]), stack=data["stack"])
        case "Text":
            return Text(MAX_ELEMENTS, min_length=0, charset=string.printable)
        case "MultiBinary":
            return MultiBinary(data["shape"])
        case "Discrete":
            space = Discrete(data["n"], start=data["start"])
            space.dtype = np.dtype(data["dtype"])
            return space
        case "MultiDiscrete":
            return MultiDiscrete(data["n"], dtype=data["dtype"], start=data["start"])
        case "Box" if np.dtype(data["dtype"]).kind in "biuf":
            low, high = (
                np.full(data["shape"], np.array(data[key], object).astype(data["dtype"]))
                for key in ("low", "high")
            )
            return Box(low, high, dtype=data["dtype"])
    raise ValueError(f"unknown space type {data['type']!r}")
