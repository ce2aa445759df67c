"""Stops training on a signal or after `max_seconds`, even if the env hangs."""

import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from steadyrl.console import print_status
from steadyrl.envs.watchdog import (
    EnvCallCancelled,
    HangReport,
    Watchdog,
    abort_process,
    handle_hang_without_saving,
)
from steadyrl.errors import EnvError, Interrupted
from steadyrl.runtime.signals import handle_signals

ABORT_TIMEOUT_SECONDS = 3  # for an interrupted env call to return, before the process is aborted


class InterruptHandler:
    """Defers stop signals until the loop can save, and interrupts env calls that hang.

    Args:
        is_single_process: False in a distributed run, where a signal does not cancel env calls.
        save_checkpoint: Saves every completed update.
        describe_saved_state: Returns the message that says what was saved and how to resume.
    """

    def __init__(
        self,
        watchdog: Watchdog,
        max_seconds: float,
        is_single_process: bool,
        save_checkpoint: Callable[[], None],
        describe_saved_state: Callable[[], str],
    ) -> None:
        self.watchdog = watchdog
        self.is_single_process = is_single_process
        self.save_checkpoint = save_checkpoint
        self.describe_saved_state = describe_saved_state
        self.deadline = time.perf_counter() + max_seconds
        self.signal = 0
        self.hang: HangReport | None = None  # the env call that was interrupted, if any

    @property
    def is_timed_out(self) -> bool:
        return time.perf_counter() >= self.deadline

    @contextmanager
    def defer_signals(self) -> Iterator[None]:
        """Make a first signal cancel only env calls. A second raises `KeyboardInterrupt`."""
        self.signal, self.hang = 0, None
        with handle_signals(self._handle_signal) as self.is_interruptible:
            self.watchdog.on_hang = self._handle_hang
            try:
                yield
            finally:
                self.watchdog.on_hang, self.watchdog.is_cancelled = (
                    handle_hang_without_saving,
                    False,
                )

    def create_error(self) -> BaseException:
        if self.hang and not self.signal:
            return EnvError(f"max_seconds has elapsed. {self.hang} {self.describe_saved_state()}")
        return Interrupted(self.describe_saved_state(), self.signal or signal.SIGINT)

    def _handle_signal(self, signal_number: int) -> None:
        if self.hang:
            raise EnvCallCancelled
        # A closing shell sends SIGHUP twice, which must not count as a second request.
        if self.signal and signal_number != getattr(signal, "SIGHUP", 0):
            raise KeyboardInterrupt
        self.signal, self.watchdog.is_cancelled = signal_number, self.is_single_process

    def _handle_hang(self, hang: HangReport) -> None:
        """Run on the watchdog thread, while the training thread is blocked in an env call."""
        self.save_checkpoint()
        self.signal = self.signal or hang.pending_signal
        if not (self.is_interruptible and (self.signal or self.is_timed_out)):
            return
        if self.hang is None:
            self.hang = hang
            if not hang.is_overdue:  # the watchdog has already printed an overdue call
                print_status(str(hang))
            signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGTERM)
        elif self.hang.seconds + ABORT_TIMEOUT_SECONDS < hang.seconds:  # blocked in native code
            print_status(str(self.create_error()))
            abort_process(self.signal)
            self.is_interruptible = False  # print the message only once
