"""Finds the columns of a log that hold each part of an env's observations and actions."""

import math
import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from steadyrl.errors import StorageError
from steadyrl.spaces import MASK_KEY, Spaces
from steadyrl.spaces.tree import Path

OUTCOMES = ("reward", "terminated", "truncated", "done", "episode")
# The names that Minari, D4RL and Stable-Baselines3 use.
ALIASES = {
    "observation": ("observations", "obs"),
    "action": ("actions",),
    "reward": ("rewards",),
    "terminated": ("terminations", "terminals"),
    "truncated": ("truncations", "timeouts"),
    "done": ("dones",),
    "episode": ("episode_id",),
}


class Signal(NamedTuple):
    """One leaf of a space, or one outcome. A log has it as one column, or as numbered ones."""

    role: str  # "observation", "action", MASK_KEY, or one of OUTCOMES
    path: Path = ()
    size: int = 1

    @property
    def is_required(self) -> bool:
        return self.role in ("observation", "action")

    @property
    def name(self) -> str:
        is_key = self.role == "observation" and self.path and isinstance(self.path[0], str)
        return "_".join(map(str, self.path if is_key else (self.role, *self.path)))

    @property
    def spellings(self) -> set[str]:
        roles = (self.role, *ALIASES.get(self.role, ()))
        names = {self.name, *("_".join(map(str, (role, *self.path))) for role in roles)}
        if self.path and isinstance(self.path[0], str):
            names.add("_".join(map(str, self.path)))
        return set(map(normalize_name, names))


def list_signals(spaces: Spaces) -> list[Signal]:
    fields = spaces.observations.fields
    signals = [Signal("observation", field.path, math.prod(field.shape)) for field in fields]
    signals += [
        Signal("action", x.path, math.prod(x.space.shape or ())) for x in spaces.actions.parts
    ]
    if spaces.masked and not any(field.path[:1] == (MASK_KEY,) for field in fields):
        signals.append(Signal(MASK_KEY, size=sum(spaces.actions.category_counts)))
    return signals + [Signal(name) for name in OUTCOMES]


def normalize_name(name: object) -> str:
    """Make `Observation 0`, `observation[0]` and `observation_0` equal."""
    return re.sub(r"[\W_]+", "_", str(name).casefold()).strip("_")


def count_known_columns(names: Iterable[str], signals: Sequence[Signal]) -> int:
    spellings = set().union(*(signal.spellings for signal in signals))
    stems = ({name, re.sub(r"_?\d+$", "", name)} for name in map(normalize_name, names))
    return sum(bool(stem & spellings) for stem in stems)


def match_columns(
    names: Sequence[str], signals: Sequence[Signal], label: str
) -> dict[Signal, list[int]]:
    """Return the indices into `names` of each signal that the log has, in the order of its values.

    Args:
        label: Names the log and its header's row in error messages.
    """
    normalized, spellings = [*map(normalize_name, names)], {x: x.spellings for x in signals}
    unnumbered_names = set().union(*spellings.values())
    matches: dict[Signal, list[int]] = {}
    owners: dict[int, Signal] = {}
    for signal in signals:
        pattern = re.compile(rf"(?:{'|'.join(spellings[signal])})_?(\d*)")
        by_number: dict[int, int] = {}  # an unnumbered column has -1
        for index, name in enumerate(normalized):
            match = pattern.fullmatch(name)
            # A numbered name may be another key, or a term of the reward.
            if not match or (match[1] and (name in unnumbered_names or signal.role in OUTCOMES)):
                continue
            number = int(match[1] or -1)
            if by_number and (number in by_number or -1 in (number, *by_number)):
                other = names[by_number.get(number, min(by_number.values()))]
                raise StorageError(
                    f"{label}: the columns {other!r} and {names[index]!r} could both be "
                    f"{signal.name}. Rename or remove one."
                )
            if (owner := owners.setdefault(index, signal)) != signal:
                raise StorageError(
                    f"{label}: the column {names[index]!r} could be the {owner.role} or the "
                    f"{signal.role}. Start the name of an observation's column with observation_."
                )
            by_number[number] = index
        if by_number:
            _check_numbers(sorted(by_number), signal, label)
            matches[signal] = [by_number[number] for number in sorted(by_number)]
        elif signal.is_required:
            raise StorageError(
                f"{label}: there is no column {format_columns(signal)}. The log's columns are "
                f"{', '.join(map(repr, names)):.300}. Rename them."
            )
    return matches


def _check_numbers(numbers: list[int], signal: Signal, label: str) -> None:
    """Columns may be numbered from 0 or from 1, and one unnumbered column may hold arrays."""
    if numbers not in ([-1], [*range(signal.size)], [*range(1, signal.size + 1)]):
        raise StorageError(
            f"{label}: there are {len(numbers)} columns from {signal.name}_{numbers[0]} to "
            f"{signal.name}_{numbers[-1]}, but the env needs {signal.size}: "
            f"{format_columns(signal)}. Use a log of this env."
        )


def format_columns(signal: Signal) -> str:
    if signal.size == 1:
        return signal.name
    return f"{signal.name}_0 to {signal.name}_{signal.size - 1}"
