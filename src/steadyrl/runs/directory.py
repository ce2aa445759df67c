"""The file names of a run directory, and how one is created, validated and locked."""

import itertools
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import filelock

from steadyrl.console import encode_json, format_command
from steadyrl.errors import StorageError
from steadyrl.storage import POLICY_FILE, handle_write_errors, write_atomically

CONFIG = "config.toml"
METRICS = "metrics.csv"
EPISODES = "episodes.csv"
POLICY = POLICY_FILE
POLICIES = "policies"
BEST = "best.safetensors"
CHECKPOINT = "checkpoint.safetensors"
SUMMARY = "summary.json"
LOCK = ".lock"


def create_numbered_directory(label: str) -> Path:
    """Create the directory `runs/<label>-<n>` with the lowest unused n."""
    stem = re.sub(r"[^\w.-]+", "-", label)
    for number in itertools.count(1):
        path = Path("runs") / f"{stem}-{number}"
        with handle_write_errors(path):
            path.parent.mkdir(exist_ok=True)
            try:
                path.mkdir()
            except FileExistsError:
                continue
        return path
    raise AssertionError


def check_unused(path: Path) -> None:
    """Raise if `path` is a file or a non-empty directory.

    Hidden files, such as the lock file of a crashed run, are ignored.
    """
    if path.is_file() or (path.is_dir() and any(x.name[0] != "." for x in path.iterdir())):
        hint = "Choose another directory"
        if (path / CONFIG).exists():
            hint += f", or continue the run with `{format_command('resume', path)}`"
        raise StorageError(f"{path} already exists, and is never overwritten. {hint}.")


def check_is_run(path: Path) -> None:
    if not (path / CONFIG).is_file():
        reason = f"it has no {CONFIG}" if path.exists() else "it does not exist"
        raise StorageError(
            f"{path} is not a run directory: {reason}. Pass the path that train printed."
        )


@contextmanager
def lock_directory(path: Path) -> Iterator[None]:
    """Create and lock `path`. The OS releases the lock on exit, so a crash leaves no stale lock."""
    lock = filelock.FileLock(path / LOCK)
    with handle_write_errors(path):
        path.mkdir(parents=True, exist_ok=True)
        try:
            lock.acquire(timeout=2)  # a killed run's child processes exit shortly after it
        except filelock.Timeout:
            raise StorageError(
                f"Another process is training in {path}. Wait for it, or stop it first."
            ) from None
    try:
        yield
    finally:
        lock.release()


def get_seed_directory(path: Path, seed: int) -> Path:
    return path / f"seed-{seed}"


def write_json(path: Path, content: dict[str, Any]) -> None:
    write_atomically(path, encode_json(content, indent=2).encode() + b"\n")
