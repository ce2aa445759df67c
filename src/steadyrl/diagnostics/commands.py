"""Formats setting changes as a `steadyrl` command."""

from typing import Any

from steadyrl.console import format_command
from steadyrl.runs import directory
from steadyrl.runs.stored import StoredRun
from steadyrl.settings import RESUMABLE

ENV_PLACEHOLDER = "FILE.py:ENV"  # for an env that has no importable name


def format_fix_command(run: StoredRun, changes: dict[str, Any]) -> str:
    """Return a `resume` command if `changes` allow one, else `train` with the run's config."""
    path = run.path
    prefix = "./" if str(path).startswith("-") else ""  # otherwise it would parse as a flag
    has_env_name = bool(run.config.run.env)
    if changes.keys() <= set(RESUMABLE):
        env_arguments = [] if has_env_name else ["--env", ENV_PLACEHOLDER]
        arguments = ["resume", f"{prefix}{path}", *env_arguments]
    else:
        env_arguments = [] if has_env_name else [ENV_PLACEHOLDER]
        arguments = ["train", *env_arguments, "--config", f"{prefix}{path / directory.CONFIG}"]
    for name, value in changes.items():
        arguments += _format_flag(name.replace("_", "-"), value)
    return format_command(*arguments)


def _format_flag(name: str, value: Any) -> list[str]:
    if isinstance(value, bool):
        return [f"--{name}" if value else f"--no-{name}"]
    if isinstance(value, list):
        return [argument for item in value for argument in (f"--{name}", item)]
    if isinstance(value, tuple):
        return [f"--{name}", ",".join(map(str, value))]
    return [f"--{name}", f"{value:.6g}" if isinstance(value, float) else str(value)]
