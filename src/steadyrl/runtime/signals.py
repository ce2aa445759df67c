"""Handling of SIGINT, SIGTERM and SIGHUP, which all request that a run save and stop."""

import atexit
import signal
import socket
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, NoReturn

from steadyrl.errors import Interrupted

STOP_SIGNALS = [
    getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGHUP") if hasattr(signal, name)
]
# Python writes each signal to this wakeup socket immediately, but runs no handler while the main
# thread is in C code.
_wakeup_reader, _wakeup_writer = _wakeup_sockets = socket.socketpair()
for _wakeup_socket in _wakeup_sockets:
    _wakeup_socket.setblocking(False)
    atexit.register(_wakeup_socket.close)


# For each open `handle_signals` block, oldest first: the handlers that it replaced, by signal
# number, and the previous wakeup descriptor under the key 0.
_saved_handlers: list[dict[int, Any]] = []


def raise_interrupted(signal_number: int) -> NoReturn:
    raise Interrupted("Stopped.", signal_number)


def get_pending_signal(flags: int = socket.MSG_PEEK) -> int:
    """Return a stop signal whose handler has not run yet, or 0. Any thread can call this.

    Args:
        flags: Passed to `socket.recv`. With 0, the pending signals are also cleared.
    """
    with suppress(BlockingIOError):
        pending = _wakeup_reader.recv(4096, flags)
        return next((number for number in pending if number in STOP_SIGNALS), 0)
    return 0


@contextmanager
def handle_signals(handler: Callable[[int], None] = raise_interrupted) -> Iterator[bool]:
    """Install `handler` for `STOP_SIGNALS`, and yield whether it was installed.

    Only the main thread can install a handler. An ignored SIGHUP, as under nohup, stays ignored.
    """

    def handle_signal(signal_number: int, _: object) -> None:
        get_pending_signal(0)
        handler(signal_number)

    if threading.current_thread() is not threading.main_thread():
        yield False
        return
    previous: dict[int, Any] = {
        0: signal.set_wakeup_fd(_wakeup_writer.fileno(), warn_on_full_buffer=False)
    }
    _saved_handlers.append(previous)
    try:
        for signal_number in STOP_SIGNALS:
            if signal_number.name != "SIGHUP" or signal.getsignal(signal_number) != signal.SIG_IGN:
                previous[signal_number] = (
                    signal.signal(signal_number, handle_signal) or signal.SIG_DFL
                )
        yield True
    finally:
        _restore_handlers(previous)


def _restore_handlers(previous: dict[int, Any]) -> None:
    index = next(index for index, other in enumerate(_saved_handlers) if other is previous)
    del _saved_handlers[index]
    if index < len(_saved_handlers):
        # A later block is still open, and restores these handlers when it exits.
        _saved_handlers[index].update(previous)
        return
    signal.set_wakeup_fd(previous.pop(0))
    for signal_number, handler in previous.items():
        signal.signal(signal_number, handler)
