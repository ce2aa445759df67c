"""CPU and memory limits of this process, including those of a container's cgroups."""

import ctypes
import math
import os
import platform
import sys
from collections.abc import Iterator
from pathlib import Path

import psutil

CGROUP_ROOT = Path("/sys/fs/cgroup")
CGROUP_MEMBERSHIP_FILE = Path("/proc/self/cgroup")
M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3  # from malloc.h
MALLOC_THRESHOLD_BYTES = 2**28


def count_cores() -> int:
    core_count = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    quotas = (
        _read_limits(cgroup, "cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us")
        for cgroup in _iterate_cgroups("cpu")
    )
    return min(
        [core_count, *(math.ceil(quota[0] / quota[1]) for quota in quotas if len(quota) == 2)]
    )


def get_memory_limit() -> int:
    """Return the memory limit in bytes, for this process and its children together."""
    limits = (
        _read_limits(cgroup, "memory.max", "memory.limit_in_bytes")
        for cgroup in _iterate_cgroups("memory")
    )
    return min([int(psutil.virtual_memory().total), *(limit[0] for limit in limits if limit)])


def get_free_address_space() -> float:
    """Return the bytes of address space left under `ulimit -v`, or infinity without a limit."""
    if sys.platform != "linux":
        return math.inf
    process = psutil.Process()
    limit = process.rlimit(psutil.RLIMIT_AS)[0]
    return math.inf if limit < 0 else float(max(limit - process.memory_info().vms, 0))


def disable_gpu_preallocation() -> None:
    """Stop JAX from reserving 75% of a GPU's memory for its first array, even in a CPU run.

    gymnax creates such an array when it is imported. Child processes inherit this setting.
    """
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")


def configure_malloc() -> None:
    """Make glibc keep freed memory for reuse.

    XLA allocates scratch space in every call, and page faults can double the call's duration.
    """
    if platform.libc_ver()[0] == "glibc":
        for option in (M_TRIM_THRESHOLD, M_MMAP_THRESHOLD):
            ctypes.CDLL(None).mallopt(option, MALLOC_THRESHOLD_BYTES)


def _iterate_cgroups(controller: str) -> Iterator[Path]:
    """Yield this process's cgroups (v1 and v2) and their ancestors. Any of them may set a limit."""
    if not CGROUP_MEMBERSHIP_FILE.exists():
        return
    for line in CGROUP_MEMBERSHIP_FILE.read_text().splitlines():
        _, controllers, cgroup = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            path = Path(cgroup.lstrip("/"))
            yield from (CGROUP_ROOT / controllers / ancestor for ancestor in (path, *path.parents))


def _read_limits(cgroup: Path, *file_names: str) -> list[int]:
    """Read the integers in a cgroup's files, skipping "max" and -1, which mean no limit."""
    files = (cgroup / name for name in file_names if os.access(cgroup / name, os.R_OK))
    return [int(token) for file in files for token in file.read_text().split() if token.isdigit()]
