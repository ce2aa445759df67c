"""Info metrics: the scalars and flags in `info` at the last step of an episode."""

import contextlib
import itertools
import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

SUCCESS_KEYS = ("is_success", "success")
MAX_INFO_METRICS = 64  # per run; further names are dropped
MAX_INFO_KEYS = 256  # keys inspected per `info` dict
MAX_NAME_LENGTH = 80
_NUMBER_TYPES = (float, int, np.number, np.bool_)


def iterate_entries(info: Any, prefix: str = "", depth: int = 3) -> Iterator[tuple[str, Any]]:
    """Yield the (name, value) pairs that are usable as columns. Dots join nested keys."""
    if not isinstance(info, Mapping):
        return
    success_entries = ((key, info[key]) for key in SUCCESS_KEYS if key in info)
    for key, value in itertools.chain(
        success_entries, itertools.islice(info.items(), MAX_INFO_KEYS)
    ):
        if not (
            isinstance(key, str) and key.isprintable() and len(prefix + key) <= MAX_NAME_LENGTH
        ):
            continue
        if type(value) is not dict:
            yield prefix + key, value
        elif depth > 1:
            yield from iterate_entries(value, f"{prefix}{key}.", depth - 1)


def extract_info_metrics(info: Any) -> dict[str, float]:
    metrics: dict[str, float] = {}
    for name, value in itertools.islice(iterate_entries(info), MAX_INFO_KEYS) if info else ():
        if isinstance(value, _NUMBER_TYPES) or getattr(value, "shape", None) in ((), (1,)):
            with contextlib.suppress(TypeError, ValueError, OverflowError):
                number = float(value.item() if hasattr(value, "item") else value)
                if math.isfinite(number) and len(metrics) < MAX_INFO_METRICS:
                    metrics[name] = number
    return metrics


def get_env_info(batched_info: Mapping[str, Any], env_index: int) -> dict[str, Any]:
    """Extract one env's `info` from a vector env's, where `_key` masks the envs that set `key`."""
    info = {}
    for key, values in itertools.islice(batched_info.items(), 2 * MAX_INFO_KEYS):
        is_present = batched_info.get(f"_{key}")
        if str(key).startswith("_") or (is_present is not None and not is_present[env_index]):
            continue
        if isinstance(values, Mapping):
            info[key] = get_env_info(values, env_index)
        elif getattr(values, "shape", ())[:1] > (env_index,):
            info[key] = values[env_index]
    return info


def find_success_key(names: Any) -> str | None:
    return next((key for key in SUCCESS_KEYS if key in names), None)
