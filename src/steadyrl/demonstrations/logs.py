"""Validates a log against an env's spaces, and converts it to `Demonstrations`."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NoReturn

import numpy as np
from numpy.typing import NDArray

from steadyrl.demonstrations import minari_datasets
from steadyrl.demonstrations.columns import Signal, format_columns, list_signals, match_columns
from steadyrl.demonstrations.dataset import Demonstrations
from steadyrl.demonstrations.tables import FLAG_ROLES, Table, read_table
from steadyrl.envs.batch import index_observation
from steadyrl.errors import SettingsError, StorageError
from steadyrl.rollout import PackedObservation, Rollout
from steadyrl.runs import directory
from steadyrl.runs.controllers import is_stored_policy
from steadyrl.spaces import MASK_KEY, Spaces
from steadyrl.spaces.action_encoding import (
    encode_actions,
    find_illegal_actions,
    find_invalid_actions,
)

MIN_ROWS = 10  # so that one can be held out
_FLAG_VALUES = {"true": 1, "yes": 1, "false": 0, "no": 0}


def is_log(source: Any) -> bool:
    """Return whether the value of `demonstrations` is data, and not a controller or a policy."""
    if is_stored_policy(source):
        path = Path(source)
        return path.suffix != ".safetensors" and not (path / directory.CONFIG).exists()
    return isinstance(source, Mapping) or any(
        hasattr(source, name) for name in ("iloc", "iterate_episodes")
    )


def read_log(source: Any, spaces: Spaces) -> Demonstrations:
    """Read a file, a DataFrame, a dict of arrays or a Minari dataset."""
    for field in spaces.observations.fields:
        if field.is_text or spaces.observations.sequence_paths:
            raise SettingsError(
                "A log cannot provide an observation of text or of a Sequence. Ignore that key, "
                "or pass a controller as demonstrations."
            )
    signals = list_signals(spaces)
    if minari_datasets.is_dataset(source):
        table = minari_datasets.read_dataset(source, signals)
    elif isinstance(source, str | os.PathLike):
        table = read_table(Path(source), signals)
    else:
        table = Table.from_mapping(source, "The log")
    return _LogConverter(table, spaces, signals).convert()


class _LogConverter:
    def __init__(self, table: Table, spaces: Spaces, signals: list[Signal]) -> None:
        self.table, self.spaces = table, spaces
        self.matches = match_columns(table.names, signals, table.header_label or table.label)
        used = {index for indices in self.matches.values() for index in indices}
        row_counts = {table.names[i]: len(np.atleast_1d(table.columns[i])) for i in sorted(used)}
        self.row_count = min(row_counts.values())
        if self.row_count < max(MIN_ROWS, *row_counts.values()):
            raise StorageError(
                f"{table.label} needs at least {MIN_ROWS} rows, and equally many in each column, "
                f"but has {row_counts!r:.300}. Save one row per step."
            )

    def convert(self) -> Demonstrations:
        observation = self._read_observations()
        action = self._read_actions(observation.mask)
        terminated, truncated = self._read_episode_ends()
        reward = self._read_optional("reward")
        # The last row of an episode has no next observation, which only a termination can spare.
        valid = terminated | ~truncated
        next_observation = None
        if reward is None or (self.spaces.masked and not self._has_masks()):
            reward, valid = None, np.zeros_like(valid)
        else:
            reward = reward.astype(np.float32)
            next_rows = np.arange(self.row_count) + ~(terminated | truncated)
            next_observation = index_observation(observation, next_rows)
        steps = Rollout(observation, action, reward, terminated, truncated, next_observation, valid)  # type: ignore[arg-type]
        return Demonstrations(steps, action)

    def _has_masks(self) -> bool:
        return any(MASK_KEY in (signal.role, *signal.path[:1]) for signal in self.matches)

    def _find_signals(self, role: str) -> list[Signal]:
        return [signal for signal in self.matches if signal.role == role]

    def _read_observations(self) -> PackedObservation:
        layout, count = self.spaces.observations, self.row_count
        packed, masks = layout.allocate(count), []
        signals = dict(zip(layout.fields, self._find_signals("observation"), strict=True))
        for field, signal in signals.items():
            values = self._read_values(signal)
            if field.in_bytes and values.dtype != np.uint8:
                self._reject_any(signal, values != values.clip(0, 255).round(), "not a byte")
            field.read(packed)[:] = (
                values if field.origin is None else values - field.origin.ravel()
            )
            if self.spaces.mask_in_observation and field.path[0] == MASK_KEY:
                masks.append(values)
        for field, is_invalid in layout.find_invalid_values(packed):
            self._reject_any(signals[field], is_invalid, f"outside {field.space!s:.100}")
        masks += map(self._read_values, self._find_signals(MASK_KEY))
        if self.spaces.masked:
            packed.mask[:] = np.hstack(masks) if masks else True
        return packed

    def _read_actions(self, mask: NDArray[np.bool_] | None) -> NDArray[np.float32]:
        layout, signals = self.spaces.actions, self._find_signals("action")
        leaves = [self._read_values(signal).astype(float) for signal in signals]
        for part, signal, values in zip(layout.parts, signals, leaves, strict=True):
            reason = f"outside the action space {part.space!s:.100}"
            self._reject_any(signal, find_invalid_actions(part, values), reason)
        samples = encode_actions(layout, leaves)
        if mask is not None:
            is_illegal = find_illegal_actions(layout, samples, mask)[:, None]
            self._reject_any(signals[0], is_illegal, "forbidden by that row's action mask")
        return samples

    def _read_episode_ends(self) -> tuple[NDArray[np.bool_], NDArray[np.bool_]]:
        """Return `terminated` and `truncated`. An end of an unknown kind counts as a truncation."""
        terminated, truncated = np.zeros((2, self.row_count), np.bool_)
        for role in ("terminated", "truncated", "done"):
            if (flags := self._read_optional(role)) is not None:
                self._reject_any(Signal(role), ~np.isin(flags, (0, 1))[:, None], "not a flag")
                (terminated if role == "terminated" else truncated)[flags == 1] = True
        for signal in self._find_signals("episode"):
            episodes = self.table.columns[self.matches[signal][0]].reshape(self.row_count, -1)
            self._reject_any(signal, episodes != episodes, "not an episode's id")  # NaN
            first_rows = np.flatnonzero(np.append(True, (episodes[1:] != episodes[:-1]).any(1)))
            truncated[first_rows - 1] = True
            if len(first_rows) > self.row_count / 2 > len(set(episodes[first_rows, 0].tolist())):
                self._reject_cell(
                    signal, int(first_rows[1]), 0, "interleaved: sort the rows by episode"
                )
        truncated[-1] = True
        return terminated, truncated

    def _read_optional(self, role: str) -> NDArray[Any] | None:
        return next((self._read_values(x)[:, 0] for x in self._find_signals(role)), None)

    def _read_values(self, signal: Signal) -> NDArray[Any]:
        """Return the finite values of a signal, [rows, size]."""
        indices = self.matches[signal]
        width = signal.size // len(indices)
        parts = []
        for offset, index in enumerate(indices):
            column = self.table.columns[index]
            if column.dtype.kind not in "biuf":
                column = self._parse_cells(signal, offset, column, width)
            if (size := column.size // self.row_count) != width:
                raise StorageError(
                    f"{self.table.format_location(0, self.table.names[index])} has {size} values, "
                    f"but the env needs {signal.size}: {format_columns(signal)}."
                )
            parts.append(column.reshape(self.row_count, width))
        values = np.hstack(parts)
        self._reject_any(signal, ~np.isfinite(values), "not a finite number")
        return values

    def _parse_cells(self, signal: Signal, offset: int, cells: Any, width: int) -> NDArray[Any]:
        """Convert cells that are text or arrays to [rows, width] numbers."""
        # Mixed decimal marks are ambiguous, so a comma counts only if no cell has a point.
        has_points = any(isinstance(cell, str) and "." in cell for cell in cells)
        values = np.empty((len(cells), width))
        for row, cell in enumerate(cells):
            if isinstance(cell, str):
                cell = cell if has_points else cell.replace(",", ".")
                is_flag = signal.role in FLAG_ROLES
                cell = _FLAG_VALUES.get(cell.strip().casefold(), cell) if is_flag else cell
            try:
                values[row] = np.asarray(cell, float).reshape(width)
            except TypeError, ValueError:
                reason = "not a number" if width == 1 else f"not {width} numbers"
                self._reject_cell(signal, row, offset, reason)
        return values

    def _reject_any(self, signal: Signal, is_invalid: NDArray[np.bool_], reason: str) -> None:
        if is_invalid.any():
            row, element = np.argwhere(is_invalid)[0].tolist()
            self._reject_cell(signal, row, element, reason)

    def _reject_cell(self, signal: Signal, row: int, element: int, reason: str) -> NoReturn:
        indices = self.matches[signal]
        index = indices[element if len(indices) > 1 else 0]
        cell = np.asarray(self.table.columns[index][row]).tolist()
        text = "an empty or NaN cell" if cell != cell or cell is None else f"{cell!r:.80}"
        location = self.table.format_location(row, self.table.names[index])
        raise StorageError(f"{location}: {text} is {reason}. Correct or remove that row.")
