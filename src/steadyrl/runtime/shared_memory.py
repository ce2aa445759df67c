"""Arrays in memory that several processes share."""

import math
import mmap
import os
import tempfile
from collections.abc import Callable
from ctypes import CDLL
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from steadyrl.errors import StorageError

type Allocator = Callable[[tuple[int, ...], Any], NDArray[Any]]
MFD_CLOEXEC = 1


def create_memory_file() -> IO[bytes]:
    """Create an anonymous file, which never needs cleanup. On Linux it uses no disk space."""
    # Called through libc, since portable Python builds, such as uv's, lack `os.memfd_create`.
    memfd_create = getattr(CDLL(None), "memfd_create", None)
    if memfd_create and (descriptor := memfd_create(b"steadyrl", MFD_CLOEXEC)) >= 0:
        return os.fdopen(descriptor, "r+b")
    return tempfile.TemporaryFile()


def create_shared_allocator(descriptor: int) -> Allocator:
    """Return an allocator that maps consecutive arrays onto the file `descriptor`.

    Processes that make the same sequence of allocations share the same arrays.
    """
    end = 0

    def allocate_zeros(shape: tuple[int, ...], dtype: Any) -> NDArray[Any]:
        nonlocal end
        start, size = end, math.prod(shape) * np.dtype(dtype).itemsize
        end += size + -size % mmap.ALLOCATIONGRANULARITY
        if os.fstat(descriptor).st_size < end:
            # Write every page now: filling a sparse file on a full disk would raise SIGBUS.
            try:
                for offset in range(start, end, mmap.ALLOCATIONGRANULARITY):
                    os.pwrite(descriptor, bytes(mmap.ALLOCATIONGRANULARITY), offset)
            except OSError as error:
                raise StorageError(
                    f"Cannot allocate shared memory for the workers: {error.strerror}. Free disk "
                    f"space in {tempfile.gettempdir()}, or set workers=1."
                ) from None
        mapping = mmap.mmap(descriptor, size, offset=start, trackfd=False)  # leaks no descriptor
        return np.frombuffer(mapping, dtype).reshape(shape)

    return allocate_zeros
