"""Detects calls into an env that hang, and lets a run cancel further env calls."""

import os
import re
import signal
import sys
import sysconfig
import threading
import time
import traceback
from collections.abc import Callable
from typing import NamedTuple

from steadyrl.console import print_status
from steadyrl.runtime.processes import is_process_owned
from steadyrl.runtime.signals import get_pending_signal

HANG_SECONDS = 5.0  # or three times the slowest call so far, if that is longer
POLL_SECONDS = 0.2


class EnvCallCancelled(BaseException):
    """The run is stopping. Not an `Exception`, so that an env's own handlers cannot catch it."""


class HangReport(NamedTuple):
    seconds: float
    location: str
    is_overdue: bool  # whether `seconds` far exceeds the duration of this env's earlier calls
    pending_signal: int  # a received signal that Python cannot handle until the env returns, or 0

    def __str__(self) -> str:
        return f"The env has not responded for {self.seconds:.0f} s. It is at {self.location}."


def abort_process(signal_number: int) -> None:
    """Exit a process that hangs in C code. A user's own process exits only on SIGTERM."""
    if is_process_owned() or signal_number == signal.SIGTERM:
        os._exit(128 + signal_number if signal_number else 1)


def handle_hang_without_saving(report: HangReport) -> None:
    """Handle a hang when there is no training state to save."""
    if report.is_overdue and report.pending_signal:
        abort_process(report.pending_signal)


class Watchdog:
    """Times env calls from a background thread. Wrap each call in `with watchdog:`."""

    def __init__(self) -> None:
        self.is_cancelled = False
        # Called on the watchdog thread during a hang. The env call cannot return meanwhile.
        self.on_hang: Callable[[HangReport], None] = handle_hang_without_saving
        # Set while the caller waits for a worker, whose stack then locates the hang.
        self.read_worker_stack: Callable[[], str] | None = None
        self._call_start_time: float | None = None
        self.max_call_seconds = self._reported_seconds = 0.0
        self._lock, self._closed = threading.Lock(), threading.Event()
        threading.Thread(target=self._poll_for_hangs, daemon=True).start()

    def __enter__(self) -> None:
        if self.is_cancelled:
            raise EnvCallCancelled
        self._caller_thread_id, self._call_start_time = threading.get_ident(), time.monotonic()

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self.max_call_seconds = max(
                self.max_call_seconds, time.monotonic() - (self._call_start_time or 0)
            )
            self._call_start_time, self._reported_seconds = None, 0.0

    def close(self) -> None:
        self._closed.set()

    def _poll_for_hangs(self) -> None:
        while not self._closed.wait(POLL_SECONDS):
            with self._lock:
                seconds = time.monotonic() - self._call_start_time if self._call_start_time else 0
                is_overdue = seconds > max(HANG_SECONDS, 3 * self.max_call_seconds)
                if is_overdue or (self.is_cancelled and seconds > HANG_SECONDS / 2):
                    report = HangReport(
                        seconds, self._locate_hang(), is_overdue, get_pending_signal()
                    )
                    if is_overdue and seconds > 2 * self._reported_seconds:
                        self._reported_seconds = seconds
                        print_status(str(report))
                    self.on_hang(report)

    def _locate_hang(self) -> str:
        if read_stack := self.read_worker_stack:
            return find_source_location(read_stack().splitlines())
        frame = sys._current_frames()[self._caller_thread_id]
        return find_source_location(traceback.format_stack(frame)[::-1])


def find_source_location(stack: list[str]) -> str:
    """Return the innermost frame outside the standard library. `stack` is innermost first."""
    stdlib_directory = sysconfig.get_path("stdlib")
    for entry in stack:
        match = re.search(r'File "(.+?)", line (\d+),? in (\S+)', entry)
        if match and (
            "-packages" in match[1] or not match[1].startswith((stdlib_directory, "<frozen"))
        ):
            return f"{match[1]}, line {match[2]}, in {match[3]}"
    return "an unknown location"
