"""Runs a subcommand, and converts errors and signals to exit codes."""

import os
import signal
import sys
from collections.abc import Sequence

from steadyrl.console import print_status, use_pipe_safe_streams
from steadyrl.errors import Interrupted, SettingsError, SteadyError
from steadyrl.runtime.signals import handle_signals, raise_interrupted


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command line `argv`, which defaults to `sys.argv[1:]`.

    Returns:
        The exit code: 2 for an invalid setting, 1 for any other error, and 128 + n for signal n.
    """
    with handle_signals(_handle_stop_signal), use_pipe_safe_streams():
        try:
            # Imported here so that the signal handlers are installed first.
            from steadyrl.cli.commands import build_parser

            arguments = build_parser().parse(argv)
            exit_code: int | None = arguments.pop("command")(**arguments)
        except SteadyError as error:
            print_status(f"error: {error}")
            return 2 if isinstance(error, SettingsError) else 1
        except Interrupted as interrupt:
            print_status(str(interrupt))
            return 128 + interrupt.signal_number
        except KeyboardInterrupt:
            return 128 + signal.SIGINT
    return exit_code or 0


def _handle_stop_signal(signal_number: int) -> None:
    """Raise `Interrupted`, or exit immediately during an import.

    An exception raised within an import can surface as another error, or crash the interpreter.
    No env is open yet, so exiting skips no cleanup.
    """
    if _is_importing():
        os._exit(128 + signal_number)
    raise_interrupted(signal_number)


def _is_importing() -> bool:
    frame = sys._getframe()
    while frame.f_back and "importlib" not in frame.f_code.co_filename:
        frame = frame.f_back
    return frame.f_back is not None
