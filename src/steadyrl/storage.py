"""Atomic file writes, and tensor files with a versioned JSON header."""

import json
import os
import stat
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
from numpy.typing import NDArray

from steadyrl.errors import StorageError
from steadyrl.migrations import upgrade_tensor_file

# The current format of each kind of file. All older formats must remain readable.
FORMATS = {"policy": 5, "checkpoint": 5}
POLICY_FILE = "policy.safetensors"  # loaded when a run directory is passed as a policy


@contextmanager
def handle_write_errors(path: Path) -> Iterator[None]:
    """Convert an `OSError` from writing `path`, such as a full disk, to a `StorageError`."""
    try:
        yield
    except OSError as error:
        raise StorageError(
            f"Cannot write {path}: {error.strerror}. Previously saved files are intact. "
            "Free disk space or fix the directory's permissions, then resume."
        ) from None


def write_atomically(path: Path, *content: bytes | memoryview) -> None:
    temporary_path = path.with_name(f".{path.name}.partial")
    with handle_write_errors(path):
        try:
            temporary_path.unlink(missing_ok=True)  # in an untrusted directory, it may be a symlink
            with temporary_path.open("xb") as file:
                file.writelines(content)
                file.flush()
                os.fsync(file.fileno())  # or a power failure could leave `path` without its data
            temporary_path.replace(path)
        finally:
            temporary_path.unlink(missing_ok=True)


def is_private(path: Path) -> bool:
    """Return whether `path` exists and no other user can write to it."""
    try:
        file_stat = path.stat()
    except OSError:
        return False
    is_writable_by_others = file_stat.st_mode & (stat.S_IWGRP | stat.S_IWOTH)
    return os.name != "posix" or (
        file_stat.st_uid in (os.geteuid(), 0) and not is_writable_by_others
    )


def _is_native(dtype: Any) -> bool:
    return dtype.kind in "biuf" and dtype.type.__module__ == "numpy"


def _encode_tensor(values: Any) -> NDArray[Any]:
    """Store a non-NumPy dtype, such as bfloat16 in an env's state, as a last axis of bytes."""
    array = np.asarray(values, order="C")
    return array if _is_native(array.dtype) else array[..., None].view(np.uint8)


def decode_tensor(tensor: NDArray[Any], dtype: Any) -> NDArray[Any]:
    """Invert `_encode_tensor` for a tensor whose original dtype was `dtype`."""
    return tensor if _is_native(dtype) else tensor.view(dtype)[..., 0]


def save_tensors(path: Path, kind: str, tensors: Mapping[str, Any], header: dict[str, Any]) -> None:
    """Write a safetensors file directly from the arrays' memory.

    The library's `save` would hold three copies of a replay buffer, and its `save_file` leaves a
    temporary file behind if the process is killed.
    """
    header_json = json.dumps({"kind": kind, "format": FORMATS[kind], **header})
    index: dict[str, Any] = {"__metadata__": {"steadyrl": header_json}}
    arrays, offset = {name: _encode_tensor(x) for name, x in tensors.items()}, 0
    # Descending item size keeps every tensor aligned.
    names = sorted(arrays, key=lambda name: (-arrays[name].itemsize, name))
    for name in names:
        array = arrays[name]
        dtype = "BOOL" if array.dtype == bool else f"{array.dtype.kind.upper()}{8 * array.itemsize}"
        index[name] = {
            "dtype": dtype,
            "shape": array.shape,
            "data_offsets": [offset, offset + array.nbytes],
        }
        offset += array.nbytes
    encoded_index = json.dumps(index).encode()
    encoded_index += b" " * (-len(encoded_index) % 8)
    write_atomically(
        path,
        len(encoded_index).to_bytes(8, "little"),
        encoded_index,
        *(arrays[name].data for name in names),
    )


@contextmanager
def handle_read_errors(path: Path, kind: str) -> Iterator[None]:
    """Convert the errors of a missing, truncated or unrelated file to a `StorageError`."""
    try:
        yield
    except OSError as error:
        reason = error.strerror or "there is no such file"
        raise StorageError(f"Cannot read {path}: {reason}. Check the path.") from None
    except (
        safetensors.SafetensorError,
        ValueError,
        TypeError,
        LookupError,
        AssertionError,
        OverflowError,
    ) as error:
        raise StorageError(
            f"{path} is not a valid steadyrl {kind}: it is truncated, corrupted, or another "
            f"program's file ({error!s:.100}). Copy it again from its run directory."
        ) from None


def load_tensors(
    path: Path, kind: str, header_only: bool = False
) -> tuple[dict[str, NDArray[Any]], dict[str, Any]]:
    """Return the tensors and the header, upgraded. Loading never executes code from the file."""
    with handle_read_errors(path, kind), safetensors.safe_open(path, "numpy") as file:
        header = json.loads((file.metadata() or {})["steadyrl"])
        if header["kind"] != kind:
            raise StorageError(
                f"{path} is a {header['kind']}, not a {kind}. Pass its run directory instead."
            )
        if header["format"] > FORMATS[kind]:
            raise StorageError(
                f"{path} has {kind} format {header['format']}, but this steadyrl reads up to "
                f"{FORMATS[kind]}. Upgrade steadyrl."
            )
        names = [] if header_only else file.keys()
        tensors = {name: file.get_tensor(name) for name in names}
        return upgrade_tensor_file(tensors, header)
