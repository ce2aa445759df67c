"""A persistent compilation cache in the user's cache directory.

JAX's own cache writes in place and never replaces an entry, so an entry truncated by a kill or a
full disk stays corrupt permanently. This cache replaces it.
"""

import contextlib
import os
import zlib
from functools import partial
from pathlib import Path

import jax
import platformdirs

from steadyrl.console import print_status, quote_argument
from steadyrl.runtime import jax_compat
from steadyrl.storage import is_private

MAX_BYTES = 2**30


class CompilationCache:
    """One file per entry: a 4-byte CRC-32, then the value. Any failure counts as a cache miss.

    Loading a program runs its code, so only files that no other user could have written are read.
    """

    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self._is_pruned = False

    def get(self, key: str) -> bytes | None:
        path = self._directory / key
        with contextlib.suppress(OSError):
            if not (is_private(self._directory) and is_private(path)):
                return None
            content = path.read_bytes()
            checksum, value = content[:4], content[4:]
            if value and checksum == _compute_checksum(value):
                os.utime(path)
                return value
        return None

    def put(self, key: str, value: bytes) -> None:
        path = self._directory / key
        with contextlib.suppress(OSError):
            self._directory.mkdir(mode=0o700, parents=True, exist_ok=True)
            if not is_private(self._directory):
                return
            if not self._is_pruned:
                self._prune_entries()
            path.unlink(missing_ok=True)  # an existing file may have other permissions
            with open(path, "xb", opener=partial(os.open, mode=0o600)) as file:
                file.write(_compute_checksum(value) + value)

    def _prune_entries(self) -> None:
        """Delete the least recently used entries beyond `MAX_BYTES`."""
        self._is_pruned = True
        total_bytes = 0
        for entry in sorted(os.scandir(self._directory), key=lambda entry: -entry.stat().st_mtime):
            # A subdirectory is not an entry. It may even be the user's state directory.
            if entry.is_file():
                total_bytes += entry.stat().st_size
                if total_bytes > MAX_BYTES:
                    Path(entry).unlink(missing_ok=True)


def _compute_checksum(value: bytes) -> bytes:
    return zlib.crc32(value).to_bytes(4)


def install_cache() -> None:
    """Make JAX use a `CompilationCache`, unless `jax_compilation_cache_dir` is already set."""
    if jax.config.jax_compilation_cache_dir is not None:
        return
    directory = platformdirs.user_cache_path("steadyrl")
    if directory.is_dir() and not is_private(directory):
        print_status(
            f"Other users can write to {directory}, so compiled programs are not cached. "
            f"If you trust its contents, run: chmod 700 {quote_argument(directory)}"
        )
    # XLA would keep its own files in the directory, and abort if it could not write them.
    jax.config.update("jax_persistent_cache_enable_xla_caches", "none")
    jax.config.update("jax_compilation_cache_dir", str(directory))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.0)
    cache = CompilationCache(directory)
    jax_compat.replace_compilation_cache(cache.get, cache.put, directory)
