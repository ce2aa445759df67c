"""Infers an env's entity sets, and which of its actions point at them."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from gymnasium import Space
from gymnasium.spaces import Dict, Tuple
from numpy.typing import NDArray

from steadyrl.console import quote_argument
from steadyrl.errors import EnvError, format_suggestion
from steadyrl.spaces.entities import (
    EntitySpec,
    Pointer,
    find_sequences,
    get_first_axis,
    list_option_counts,
)
from steadyrl.spaces.env_spaces import Spaces
from steadyrl.spaces.masks import MASK_KEY
from steadyrl.spaces.tree import Path, format_path

WHOLE_OBSERVATION = "observation"  # the key of an observation that is not a Dict
MAX_FIXED_OPTIONS = 4
# Without a mask, a choice of fewer options is taken for moves, not for a pointer into a Sequence.
MIN_UNMASKED_OPTIONS = 5
MAX_UNMASKED_FIXED_OPTIONS = 2
MIN_SUGGESTED_ENTITIES = 5


class SequenceSample(NamedTuple):
    """What S random steps showed of an env's Sequences."""

    counts: NDArray[np.intp]  # [S, sequences]
    masks: list[NDArray[np.bool_]] | None  # the env's own, [S, options] per discrete element


def infer_entities(
    spaces: Spaces, keys: Sequence[str], sample: SequenceSample | None = None
) -> EntitySpec:
    """Return the sets of the Sequences and of `keys`, the values of the `entities` setting."""
    space = spaces.observations.space
    sequences = find_sequences(space)
    sets = [(path,) for path in sequences] + _group_keys(space, keys, sequences)
    pointers: list[Pointer] = []
    for element, option_count in enumerate(list_option_counts(spaces.actions.space)):
        candidates = []
        for index, roots in enumerate(sets):
            if roots[0] not in sequences:
                capacity = get_first_axis(space, roots[0])
            elif spaces.max_entities or sample is None:
                capacity = spaces.max_entities
            else:
                mask = sample.masks[element] if sample.masks else None
                capacity = _estimate_capacity(sample.counts[:, index], mask, option_count)
            if capacity > 1 and 0 <= option_count - capacity <= MAX_FIXED_OPTIONS:
                candidates.append(Pointer(element, index, option_count - capacity))
        # Among sets that fit equally, each element takes one that no earlier element has.
        used = [pointer.set_index for pointer in pointers]
        pointers += sorted(candidates, key=lambda x: (x.fixed_count, x.set_index in used))[:1]
    if any(part.scale is None and hasattr(part.space, "low") for part in spaces.actions.parts):
        pointers = []  # a masked integer Box shifts the indices of the discrete elements
    return EntitySpec(tuple(sets), tuple(pointers))


def _estimate_capacity(
    counts: NDArray[np.intp], mask: NDArray[np.bool_] | None, option_count: int
) -> int:
    """Return how many of a choice's options refer to a Sequence's entities, or 0 if none do."""
    max_count = int(counts.max())
    if mask is not None:  # an option that was legal without its entity is a fixed one
        is_fixed = (mask & (np.arange(option_count) >= counts[:, None])).any(0)
        capacity = int(is_fixed.argmax()) if is_fixed.any() else option_count
        return capacity if max_count <= capacity else 0
    if max_count > option_count or option_count < MIN_UNMASKED_OPTIONS:
        return 0
    return max_count if option_count - max_count <= MAX_UNMASKED_FIXED_OPTIONS else option_count


def _group_keys(
    space: Space[Any], keys: Sequence[str], sequences: list[Path]
) -> list[tuple[Path, ...]]:
    """Keys of equal length describe the same entities, unless commas group them explicitly."""
    paths = dict(_list_keys(space))
    is_explicit = any("," in key for key in keys)
    groups: dict[int, list[Path]] = {}
    for index, key in enumerate(keys):
        for name in filter(None, map(str.strip, key.split(","))):
            if name not in paths:
                raise EnvError(
                    f"entities names {name!r}, which is not a key of the observation. "
                    f"{format_suggestion(name, paths)}"
                )
            if (path := paths[name]) not in sequences:
                length = get_first_axis(space, path)
                groups.setdefault(index if is_explicit else length, []).append(path)
    return sorted((tuple(sorted(set(group), key=str)) for group in groups.values()), key=str)


def _list_keys(space: Space[Any], path: Path = ()) -> Iterator[tuple[str, Path]]:
    """Yield each dotted name that `entities` accepts, with its path."""
    if path or not isinstance(space, Dict | Tuple):
        yield ".".join(map(str, path)) or WHOLE_OBSERVATION, path
    if isinstance(space, Dict | Tuple):
        for key, child in space.items() if isinstance(space, Dict) else enumerate(space):
            if key != MASK_KEY:
                yield from _list_keys(child, (*path, key))


def suggest_entity_keys(spaces: Spaces) -> list[str]:
    """Return the keys that have one row for each option of an action, if none is a set yet."""
    option_counts = list_option_counts(spaces.actions.space)
    keys = [
        ".".join(map(str, field.path)) or WHOLE_OBSERVATION
        for field in spaces.observations.fields
        if len(field.shape) > (not field.path)  # a flat observation is not a list of entities
        and not (field.image or field.is_text or MASK_KEY in field.path)
        and field.shape[0] >= MIN_SUGGESTED_ENTITIES
        and any(0 <= count - field.shape[0] <= 1 for count in option_counts)
    ]
    return [] if spaces.entities.sets else keys


def format_entity_suggestion(keys: Sequence[str]) -> str:
    flags = " ".join(f"--entities {quote_argument(key)}" for key in keys)
    return (
        f"An action has one option for each row of {' and '.join(keys)}. If those rows are "
        f"interchangeable, such as jobs or cities, a set encoder learns far faster: add {flags}"
    )


def describe_entities(spaces: Spaces) -> list[str]:
    """Return one sentence per set, so that the user can check what was inferred."""
    sentences = []
    for index, roots in enumerate(spaces.entities.sets):
        names = " and ".join(format_path("observation", root) for root in roots)
        limit = "up to " if roots[0] in spaces.observations.sequence_paths else ""
        fixed_counts = [x.fixed_count for x in spaces.entities.pointers if x.set_index == index]
        action_text = "no action selects one"
        if fixed_counts:
            action_text = "an action selects one"
            action_text += (
                f" (fixed options after them: {fixed_counts[0]})" if fixed_counts[0] else ""
            )
        capacity = spaces.observations.capacities[index]
        sentences.append(f"{names}: {limit}{capacity} entities; {action_text}.")
    return sentences
