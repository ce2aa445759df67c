"""Resolves the argument of `baseline`, `demonstrations` or `evaluate` to a controller."""

import os
import re
from pathlib import Path
from typing import Any

from steadyrl.envs import registry
from steadyrl.envs.factory import EnvFactory
from steadyrl.errors import EnvError
from steadyrl.evaluation.controller import Controller
from steadyrl.policy.policy import Policy
from steadyrl.runs import trust
from steadyrl.runs.policy_source import PolicySource
from steadyrl.settings import RunSettings
from steadyrl.settings.schema import UNNAMED
from steadyrl.spaces import Spaces, check_spaces


def is_controller_name(source: Any) -> bool:
    """Return whether `source` is `file.py:name` or `module:name`, which refer to code."""
    return isinstance(source, str) and bool(re.fullmatch(r".+\.py(:\w+)?|[\w.]{2,}:\w+", source))


def is_stored_policy(source: Any) -> bool:
    return isinstance(source, str | os.PathLike) and not is_controller_name(source)


def load_controller(source: Any, spaces: Spaces) -> Controller:
    """Load a controller, its name, or a policy in any form that `evaluate` accepts."""
    if is_controller_name(source):
        source = registry.resolve_name(source, "controller")
    if is_stored_policy(source):
        source = PolicySource.from_argument(source).policy
    if isinstance(source, Policy):
        check_spaces(source.network.spaces, spaces)
    return Controller(source)


def create_controller_env_factory(
    env: Any, kwargs: dict[str, Any] | None, wrappers: Any
) -> EnvFactory:
    if env is None:
        raise EnvError("A controller has no recorded env. Specify --env, or env=... in Python.")
    factory = trust.create_trusted_factory(env, kwargs or {})
    return trust.apply_wrappers(factory, RunSettings(), Path(), wrappers)


def resolve_source(
    setting: str, run: RunSettings, file: Path, explicit_settings: dict[str, Any]
) -> tuple[Any, str]:
    """Return the value of `setting`, or None, and the name that config.toml should record.

    Args:
        run: The settings that `file` records, whose controllers run only if they are trusted.
        explicit_settings: The settings that the user specified in this call, which are trusted.
    """
    source = explicit_settings.get(setting, getattr(run, setting))
    if source is None or (isinstance(source, str) and not source):
        return None, ""
    if setting not in explicit_settings:
        if source == UNNAMED:
            raise EnvError(
                f"{file.parent} was trained with a Python object as its {setting}, which cannot "
                f"be stored. Pass it again: {setting}=..., or {setting}='' to do without."
            )
        if is_controller_name(source):
            source = trust.require_trusted_controller(source, file, setting)
    if is_controller_name(source):
        source = name = registry.to_absolute_name(source)
    elif isinstance(source, str | os.PathLike):
        path = Path(source).expanduser()
        name = str(path.resolve() if path.exists() else source)  # or else it is a dataset's id
        return (name if isinstance(source, str) else source), name
    else:
        name = registry.get_qualified_name(source)
    if name:
        trust.record_controller(name)
    return source, name or UNNAMED
