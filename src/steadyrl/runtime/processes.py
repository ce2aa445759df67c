"""Child processes that need no main guard and never outlive their parent.

A child is a new interpreter that receives its function through cloudpickle. It never imports the
user's script, and it can receive lambdas and classes from a notebook. Nothing is written to disk.
"""

import annotationlib
import atexit
import contextlib
import gc
import io
import os
import pickle
import signal
import subprocess
import sys
import threading
import time
import traceback
import types
from collections.abc import Callable
from multiprocessing.connection import Connection, Pipe
from typing import Any, NamedTuple, NoReturn

import cloudpickle

from steadyrl.console import use_pipe_safe_streams

ORPHAN_TIMEOUT_SECONDS = 10  # between SIGTERM and a forced exit, after the parent has exited
_is_process_owned = False


def mark_process_owned() -> None:
    """Mark this process as dedicated to steadyrl, which may then configure and terminate it."""
    global _is_process_owned
    _is_process_owned = True
    # Imports and tracing create many objects and few cycles. Collecting them at exit takes 0.5 s.
    gc.set_threshold(50_000)
    atexit.register(gc.freeze)


def is_process_owned() -> bool:
    return _is_process_owned


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Pickles annotations as strings if they use names that only a type checker imports.

    cloudpickle evaluates annotations, which raises `NameError` for such names.
    """

    def reducer_override(self, obj: Any) -> Any:
        try:
            return super().reducer_override(obj)
        except NameError:
            if not isinstance(obj, types.FunctionType):
                raise
        clone = types.FunctionType(
            obj.__code__, obj.__globals__, obj.__name__, obj.__defaults__, obj.__closure__
        )
        for name in ("__qualname__", "__module__", "__doc__", "__dict__", "__kwdefaults__"):
            setattr(clone, name, getattr(obj, name))
        clone.__annotations__ = annotationlib.get_annotations(
            obj, format=annotationlib.Format.STRING
        )
        return super().reducer_override(clone)


def serialize(value: Any) -> bytes:
    """Pickle `value` for another process. Lambdas and a script's classes are pickled by value."""
    buffer = io.BytesIO()
    _Pickler(buffer).dump(value)
    return buffer.getvalue()


def find_pickling_error(value: Any) -> str | None:
    """Return the reason why `value` cannot be sent to a child process, or None if it can."""
    if os.name != "posix":
        return "child processes need Linux or macOS"
    try:
        serialize(value)
    except Exception as error:  # pickling runs the user's code, which may raise anything
        return str(error)
    return None


class ChildTraceback(Exception):
    """Carries a child's formatted traceback, as the `__cause__` of its exception."""


class RemoteException(NamedTuple):
    """A picklable exception and traceback, sent from a child to its parent."""

    error: BaseException
    traceback_text: str

    @classmethod
    def from_error(cls, error: BaseException) -> RemoteException:
        traceback_text = "\n" + "".join(traceback.format_exception(error))
        try:
            return cls(pickle.loads(serialize(error)), traceback_text)
        except Exception:  # an exception class with a custom constructor may fail to unpickle
            return cls(RuntimeError(f"{type(error).__name__}: {error}"), traceback_text)

    def to_exception(self) -> BaseException:
        if self.traceback_text and not isinstance(self.error, KeyboardInterrupt):
            self.error.__cause__ = ChildTraceback(self.traceback_text)
        return self.error

    def raise_error(self) -> NoReturn:
        raise self.to_exception()


class ChildProcess:
    """Runs `function(connection, *arguments)`. `self.connection` is the parent's end of the pipe.

    Args:
        files: File descriptors that the child inherits.
        variables: Additional environment variables.
    """

    def __init__(
        self,
        function: Callable[..., None],
        *arguments: Any,
        files: tuple[int, ...] = (),
        variables: dict[str, str] | None = None,
    ) -> None:
        self.connection, child_connection = Pipe()
        code = (
            "from steadyrl.runtime.processes import run_child; "
            f"run_child({child_connection.fileno()}, {os.getpid()})"
        )
        self.process = subprocess.Popen(
            [sys.executable, "-P", "-c", code],
            pass_fds=(child_connection.fileno(), *files),
            env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)} | (variables or {}),
            stdin=subprocess.DEVNULL,
            start_new_session=True,  # so that only the parent receives Ctrl-C
        )
        child_connection.close()
        self.send((function, arguments))

    def send(self, message: Any) -> None:
        self.connection.send_bytes(serialize(message))

    def describe_exit(self) -> str:
        """Close the child, and describe its exit status."""
        exit_code = self.close()
        if exit_code >= 0:
            return f"exited with code {exit_code}"
        return f"was killed by {signal.Signals(-exit_code).name}"

    def wait_for_exit(self, timeout_seconds: float) -> bool:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.process.wait(timeout_seconds)
        return self.process.poll() is not None

    def close(self, timeout_seconds: float = 2) -> int:
        """Close the pipe, kill the child after `timeout_seconds`, and return its exit code."""
        self.connection.close()
        if not self.wait_for_exit(timeout_seconds):
            self.process.kill()
        return self.process.wait()


def run_child(descriptor: int, parent_pid: int) -> None:
    """The entry point of a `ChildProcess`. `descriptor` is the child's end of the pipe."""

    def wait_for_parent_exit() -> None:
        while os.getppid() == parent_pid:
            time.sleep(0.25)
        os.kill(os.getpid(), signal.SIGTERM)  # lets the child save and close its envs
        time.sleep(ORPHAN_TIMEOUT_SECONDS)
        os._exit(1)

    mark_process_owned()
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))
    threading.Thread(target=wait_for_parent_exit, daemon=True).start()
    connection = Connection(descriptor)
    # These errors mean that the parent has closed the pipe.
    with use_pipe_safe_streams(), contextlib.suppress(EOFError, ConnectionError):
        function, arguments = connection.recv()
        function(connection, *arguments)
