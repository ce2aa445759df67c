"""Conversion of an env's keyword arguments to values that config.toml can store."""

import numbers
from datetime import date, time
from typing import Any

from steadyrl.settings.schema import UNNAMED

NONE_MARKER = "<None>"  # TOML has no null


def to_storable(value: Any) -> Any:
    """Replace each object in `value` that TOML cannot store, such as an array, by `UNNAMED`."""
    if value is None or type(value) in (bool, int, float, str) or isinstance(value, date | time):
        return value
    if isinstance(value, dict) and all(isinstance(key, str) for key in value):
        return {key: to_storable(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [to_storable(item) for item in value]
    if isinstance(value, numbers.Real):  # NumPy's scalars
        return int(value) if isinstance(value, numbers.Integral) else float(value)
    return UNNAMED


def find_unstored_keys(kwargs: dict[str, Any]) -> list[str]:
    """Return the keys whose values contain `UNNAMED`, which the caller must pass again."""

    def has_object(value: Any) -> bool:
        if isinstance(value, dict | list):
            return any(map(has_object, value.values() if isinstance(value, dict) else value))
        return isinstance(value, str) and value == UNNAMED

    return [key for key, value in kwargs.items() if has_object(value)]


def replace_leaves(tree: Any, old: str | None, new: str | None) -> Any:
    if isinstance(tree, dict):
        return {key: replace_leaves(item, old, new) for key, item in tree.items()}
    if isinstance(tree, list):
        return [replace_leaves(item, old, new) for item in tree]
    return new if tree == old else tree
