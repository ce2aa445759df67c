"""Console output: formatting of numbers, commands and JSON, and pipe-safe streams."""

import contextlib
import json
import math
import os
import shlex
import sys
from collections.abc import Iterator
from typing import Any


def format_number(value: float) -> str:
    """Format `value` with four significant digits, or as a whole number from 1,000 up."""
    return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.4g}"


def quote_argument(argument: object, always: bool = False) -> str:
    """Quote a shell argument so that it is safe to paste, whatever characters it contains.

    Args:
        always: Add quotes even where the shell needs none.
    """
    text = str(argument)
    if not text.isprintable():  # a terminal would interpret a pasted tab, newline or escape
        escaped = (
            chr(byte) if byte < 128 and chr(byte).isalnum() else f"\\x{byte:02x}"
            for byte in text.encode(errors="surrogateescape")
        )
        return f"$'{''.join(escaped)}'"
    quoted = shlex.quote(text)
    return f"'{quoted}'" if always and quoted == text else quoted


def format_command(*arguments: object) -> str:
    """Format a `steadyrl` command line that is safe to paste."""
    return " ".join(["steadyrl", *map(quote_argument, arguments)])


def encode_json(value: Any, **options: Any) -> str:
    """Encode `value` as strict JSON, in which infinity and NaN become null."""

    def replace_non_finite(node: Any) -> Any:
        if isinstance(node, dict):
            return {key: replace_non_finite(child) for key, child in node.items()}
        if isinstance(node, list | tuple):
            return [replace_non_finite(child) for child in node]
        return None if isinstance(node, float) and not math.isfinite(node) else node

    return json.dumps(replace_non_finite(value), **options)


def print_status(text: str) -> None:
    """Print to stderr, ignoring a broken pipe."""
    print(text, file=_PipeSafeStream(sys.stderr), flush=True)


class _PipeSafeStream:
    """Wraps a stream and discards output on `OSError`, as after `| head` or a closed terminal."""

    def __init__(self, stream: Any) -> None:
        self.stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self.stream, name)

    def write(self, text: str) -> int:
        self._call_stream("write", text)
        return len(text)

    def flush(self) -> None:
        self._call_stream("flush")

    def isatty(self) -> bool:
        return bool(self._call_stream("isatty"))

    def _call_stream(self, method: str, *arguments: str) -> Any:
        if self.stream is None:  # Python started without this descriptor
            return None
        try:
            return getattr(self.stream, method)(*arguments)
        except OSError:
            # Redirect the descriptor itself: Python flushes it again at exit, and a simulator's C
            # code writes to it too.
            with contextlib.suppress(OSError), open(os.devnull, "w") as devnull:  # noqa: PTH123
                os.dup2(devnull.fileno(), self.stream.fileno())


@contextlib.contextmanager
def use_pipe_safe_streams() -> Iterator[None]:
    """Ignore a broken pipe on stdout and stderr in this context, also in an env's `print` calls."""
    with (
        contextlib.redirect_stdout(_PipeSafeStream(sys.stdout)) as safe_stdout,
        contextlib.redirect_stderr(_PipeSafeStream(sys.stderr)),
    ):
        try:
            yield
        finally:
            safe_stdout.flush()
