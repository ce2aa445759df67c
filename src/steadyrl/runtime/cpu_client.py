"""Private CPU clients, separate from JAX's default CPU backend.

JAX configures its backend once per process, often before steadyrl is called. A private client runs
programs on the calling thread, has any number of devices, and leaves the user's backend unchanged.
"""

import contextlib
import os
from collections.abc import Iterator
from functools import cache
from typing import Any

from steadyrl.runtime import jax_compat
from steadyrl.runtime.resources import count_cores

THREADS_VARIABLE = "PJRT_NPROC"  # the size of XLA's thread pool, read when a client starts


@contextlib.contextmanager
def set_thread_count(threaded: bool) -> Iterator[None]:
    """Size the thread pool of clients started in this context, unless the user has set the size.

    Args:
        threaded: Use one thread per core. Small programs run faster on a single thread.
    """
    was_set = THREADS_VARIABLE in os.environ
    os.environ.setdefault(THREADS_VARIABLE, str(count_cores() if threaded else 1))
    try:
        yield
    finally:
        if not was_set:
            del os.environ[THREADS_VARIABLE]


@cache
def get_cpu_devices(device_count: int, threaded: bool, /) -> tuple[Any, ...]:
    with set_thread_count(threaded):
        return jax_compat.create_cpu_devices(device_count)


def get_low_latency_cpu() -> Any:
    """Return the single-threaded CPU device, which runs one small program fastest."""
    return get_cpu_devices(1, False)[0]
