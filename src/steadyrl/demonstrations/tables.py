"""Reads a log's file as a table. No format that can hold code is accepted."""

import csv
import itertools
import json
import warnings
import zipfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from steadyrl.demonstrations.columns import Signal, count_known_columns, match_columns
from steadyrl.errors import StorageError, import_optional

TEXT_SUFFIXES = (".csv", ".tsv", ".txt", ".dat", ".log")
SEPARATORS = ",;\t| "
MAX_HEADER_ROW = 100
FLAG_ROLES = ("terminated", "truncated", "done", "action_mask")


class Table(NamedTuple):
    """The columns of a log. Each is [rows], or [rows, ...] if its cells are arrays."""

    label: str  # names the log in error messages
    names: Sequence[str]
    columns: Sequence[NDArray[Any]]
    row_numbers: NDArray[Any] | None = None  # as an editor shows them; the default is the index
    header_label: str = ""

    def format_location(self, row: int, column: str) -> str:
        number = row if self.row_numbers is None else self.row_numbers[row]
        return f"{self.label}, row {number}, column {column!r}"

    @classmethod
    def from_mapping(cls, arrays: Mapping[Any, Any], label: str) -> Table:
        """Convert arrays by name. A DataFrame has this interface too."""
        items = [(str(name), np.asarray(values)) for name, values in arrays.items()]
        return cls(label, [name for name, _ in items], [values for _, values in items])


def read_table(path: Path, signals: Sequence[Signal]) -> Table:
    suffix = path.suffix.lower()
    if suffix not in (*TEXT_SUFFIXES, ".npz", ".parquet"):
        raise StorageError(f"Cannot read {path} as a log. Save it as .csv, .npz or .parquet.")
    try:
        if suffix == ".npz":
            with path.open("rb") as file, np.lib.npyio.NpzFile(file) as arrays:
                return Table.from_mapping(arrays, str(path))
        if suffix == ".parquet":
            import_optional("pyarrow", "parquet")
            import pyarrow.parquet

            table = pyarrow.parquet.read_table(path)
            return Table(str(path), table.column_names, [x.to_numpy() for x in table.columns])
        return _read_text(path, signals)
    except OSError as error:
        raise StorageError(
            f"Cannot read {path}: {error.strerror or error}. Check the path."
        ) from None
    except (ValueError, csv.Error, zipfile.BadZipFile) as error:
        reason = str(error).strip().rstrip(".")
        raise StorageError(f"Cannot read {path}: {reason}. Save it with numbers only.") from None


def _read_text(path: Path, signals: Sequence[Signal]) -> Table:
    import pandas  # deferred: the import takes 0.3 s

    with path.open("rb") as binary_file:
        encoding = json.detect_encoding(binary_file.read(4))  # UTF-8, unless a BOM says otherwise
    with path.open(encoding=encoding, errors="replace") as file:
        lines = [*itertools.islice(file, MAX_HEADER_ROW)] or [""]
    candidates = (
        (index + 1, separator, next(csv.reader([line], delimiter=separator, skipinitialspace=True)))
        for index, line in enumerate(lines)
        for separator in SEPARATORS
    )
    header_row, separator, names = max(candidates, key=lambda x: count_known_columns(x[2], signals))
    header_label = f"{path}, row {header_row}"
    matches = match_columns(names, signals, header_label)
    types: dict[int, Any] = dict.fromkeys(range(len(names) + 1), "category")
    numeric_columns = [
        index
        for signal, indices in matches.items()
        if signal.role not in (*FLAG_ROLES, "episode")
        for index in indices
    ]

    def parse_rows(decimal: str, number_type: type) -> Any:
        with path.open(encoding=encoding, errors="replace") as file, warnings.catch_warnings():
            warnings.simplefilter("ignore", pandas.errors.ParserWarning)
            for _ in range(header_row):
                file.readline()
            return pandas.read_csv(
                file,
                sep=separator,
                decimal=decimal,
                names=[*types],  # one more than the header has, to detect a row that is too long
                index_col=False,
                dtype=types | dict.fromkeys(numeric_columns, number_type),
                skipinitialspace=True,
                skip_blank_lines=False,
            )

    # Text is the last resort. The caller then finds the cell that is not a number.
    for decimal, number_type in ((".", float), (",", float), (".", str)):
        try:
            frame = parse_rows(decimal, number_type).dropna(how="all")
            break
        except ValueError:
            if number_type is str:
                raise
    row_numbers = frame.index.to_numpy() + header_row + 1
    for row in np.flatnonzero(frame.pop(len(names)).notna())[:1]:
        raise StorageError(
            f"{path}, row {row_numbers[row]}: there are more cells than the header's {len(names)}. "
            "If its numbers have decimal commas, separate the columns with semicolons."
        )
    columns = [frame[index].to_numpy() for index in frame]
    return Table(str(path), names, columns, row_numbers, header_label)
