"""Read and append to metrics.csv and episodes.csv, even after a spreadsheet has re-saved them."""

import csv
import io
import itertools
import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from steadyrl.errors import StorageError
from steadyrl.storage import handle_write_errors, write_atomically

Table = dict[str, NDArray[np.float64]]
EPISODE_COLUMNS = ("step", "return", "length")


def read_table(path: Path, columns: Sequence[str], max_rows: int | None = None) -> Table:
    """Return `columns` and any others in the file. Empty cells are NaN; no file means no rows."""
    return _parse_csv(path, columns, max_rows)[1]


def _parse_csv(
    path: Path, columns: Sequence[str], max_rows: int | None = None
) -> tuple[list[list[str]], Table]:
    """Return the rows as text, header first, and the columns as arrays."""
    try:
        with path.open(encoding="utf-8-sig") if path.exists() else io.StringIO() as file:
            lines = list(itertools.islice(file, None if max_rows is None else max_rows + 1))
        header, *rows = [*filter(any, csv.reader(lines, skipinitialspace=True))] or [[*columns]]
        if rows and len(rows[-1]) < len(header) and not lines[-1].endswith("\n"):
            rows.pop()  # a partial row: still being written, or truncated by a crash
        if not {*columns[:3]} <= {*header} or any(len(row) != len(header) for row in rows):
            raise ValueError("expected the original header row, and commas between the cells")
        if not all(header):  # drop the unnamed columns
            header, *rows = ([*itertools.compress(row, header)] for row in (header, *rows))
        cells = _convert_cells(header, rows)
    except (OSError, ValueError, csv.Error) as error:
        raise StorageError(
            f"{path} cannot be parsed ({error!s:.160}). Undo any edits to the file, or "
            "restore it from a backup."
        ) from None
    table = dict(zip(header, cells.reshape(-1, len(header)).T, strict=True))
    return [header, *rows], dict.fromkeys(columns, table["step"] * np.nan) | table


def _convert_cells(header: list[str], rows: list[list[str]]) -> NDArray[np.float64]:
    try:
        return np.array([[cell or "nan" for cell in row] for row in rows], np.float64)
    except ValueError:
        for row_number, row in enumerate(rows, 2):
            for column, cell in zip(header, row, strict=True):
                try:
                    float(cell or "nan")
                except ValueError:
                    location = f"column {column!r:.60} has {cell!r:.40} in row {row_number}"
                    raise ValueError(f"{location}, which is not a number") from None
        raise


class TableWriter:
    """Appends to a CSV file, after dropping its rows beyond `last_step`.

    The constructor only reads. The file is unchanged until `start`.
    """

    def __init__(self, path: Path, columns: Sequence[str], last_step: int) -> None:
        self.path = path
        (header, *rows), table = _parse_csv(path, columns)
        self.columns = header
        self._pending_rows = list(itertools.compress(rows, table["step"] <= last_step))
        self.dropped_row_count = len(rows) - len(self._pending_rows)
        self._last_row_size = 0  # in bytes

    def start(self) -> None:
        write_atomically(self.path, _encode_rows([self.columns, *self._pending_rows]))
        self._last_row_size, self._pending_rows = len(_encode_rows(self._pending_rows[-1:])), []

    def append_rows(self, rows: Sequence[Sequence[Any]], replacing: bool = False) -> None:
        if rows:
            with (
                handle_write_errors(self.path),
                self.path.open("r+b" if replacing else "ab") as file,
            ):
                file.seek(-self._last_row_size if replacing else 0, os.SEEK_END)
                file.write(_encode_rows(rows))
                file.truncate()
            self._last_row_size = len(_encode_rows(rows[-1:]))

    def add_records(self, rows: Sequence[dict[str, Any]], replacing: bool = False) -> None:
        """Append rows by column name, and rewrite the file if they have new columns.

        Args:
            replacing: Whether `rows` replace the file's last row.
        """
        names = dict.fromkeys(name for row in rows for name in row)
        new_columns = [name for name in names if name not in self.columns]
        columns = self.columns + new_columns
        cells = [[_format_cell(row.get(name)) for name in columns] for row in rows]
        if not new_columns:
            return self.append_rows(cells, replacing)
        _, *existing_rows = _parse_csv(self.path, self.columns)[0]
        kept_rows = existing_rows[: -1 if replacing else None]
        self.columns = columns
        self._pending_rows = [row + [""] * len(new_columns) for row in kept_rows] + cells
        self.start()

    def sync(self) -> None:
        with handle_write_errors(self.path), self.path.open("ab") as file:
            os.fsync(file.fileno())


def _encode_rows(rows: Iterable[Sequence[Any]]) -> bytes:
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(rows)
    return text.getvalue().encode()


def _format_cell(value: float | None) -> str:
    if value is None:
        return ""
    return str(value) if isinstance(value, int) else f"{value:.7g}"
