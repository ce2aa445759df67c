"""The exceptions that steadyrl raises. Each message names the cause and the fix."""

import difflib
import importlib
import signal
from collections.abc import Iterable
from types import ModuleType


class SteadyError(Exception):
    """Base class of the errors that the user can fix. The CLI prints them without a traceback."""


class SettingsError(SteadyError, ValueError):
    """A setting is unknown, out of range, or is incompatible with the env or the machine."""


class EnvError(SteadyError):
    """An env cannot be created, or it violated the contract of its spaces."""


class StorageError(SteadyError):
    """A run directory or a model file cannot be read or written."""


class DivergedError(SteadyError):
    """The network parameters became NaN or infinite although the env's data was finite."""


class Interrupted(KeyboardInterrupt):
    """SIGINT (Ctrl-C), SIGTERM or SIGHUP stopped a run, after its checkpoint was saved.

    It derives from `KeyboardInterrupt`, so `except Exception` does not catch it.

    Attributes:
        signal_number: The signal that stopped the run.
    """

    def __init__(self, message: str, signal_number: int = signal.SIGINT) -> None:
        super().__init__(message)
        self.signal_number = signal_number


def format_suggestion(name: str, valid_names: Iterable[str]) -> str:
    """Return a sentence that suggests the closest of `valid_names` to the mistyped `name`."""
    matches = difflib.get_close_matches(name, list(valid_names), n=1, cutoff=0)
    return f"Did you mean {matches[0]!r}?"


def format_install_hint(extra: str) -> str:
    return f'In your steadyrl checkout, run: pip install ".[{extra}]"'


def import_optional(module_name: str, extra: str) -> ModuleType:
    """Import an optional dependency, or raise a `SteadyError` that names the `extra` to install."""
    try:
        return importlib.import_module(module_name)
    except ModuleNotFoundError as error:
        raise SteadyError(
            f"The {module_name} package is required but not installed. {format_install_hint(extra)}"
        ) from error
