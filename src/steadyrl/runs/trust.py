"""The trust rule: which envs a run directory or a config file may open.

Opening an env imports and calls the code that its name refers to, with its keyword arguments, and
the file may come from an untrusted source. So a recorded env is opened only if

- it is a Gymnasium, ale-py, EnvPool or gymnax task whose arguments are numbers or simple words; or
- this user has specified it before, with the same arguments, on a command line or in Python.

The second case is recorded as a marker file in the user's state directory, which unpacking an
archive does not write to. The same rule applies to the evaluation env, to each wrapper and
to each controller.
"""

import contextlib
import copy
import hashlib
import importlib.machinery
import json
import re
import sys
from dataclasses import replace
from pathlib import Path
from typing import Any

import platformdirs

from steadyrl.console import print_status, quote_argument
from steadyrl.envs import registry
from steadyrl.envs.adapters import ADAPTERS
from steadyrl.envs.factory import EnvFactory, copy_containers, is_factory, resolve_env_factory
from steadyrl.envs.wrappers import WrapperSpec
from steadyrl.errors import EnvError
from steadyrl.settings import RunSettings
from steadyrl.settings.env_kwargs import find_unstored_keys, to_storable
from steadyrl.settings.schema import UNNAMED, to_list
from steadyrl.storage import is_private

# Gymnasium wrappers that write files or import modules, and therefore need trust.
_SIDE_EFFECT_WRAPPERS = ("RecordVideo", "ArrayConversion")


def create_trusted_factory(env: Any, kwargs: dict[str, Any]) -> EnvFactory:
    """Return the factory of an env that the user has specified, and record it as trusted."""
    factory = resolve_env_factory(env, kwargs)
    if factory.name and not _is_standard_env(factory.name, stored := to_storable(factory.kwargs)):
        _record_trust(factory.name, stored)
    return factory


def complete_factory(
    factory: EnvFactory,
    env: Any,
    run: RunSettings,
    file: Path,
    explicit_settings: dict[str, Any],
    resuming: bool = False,
) -> EnvFactory:
    """Add the wrappers, ignored keys and evaluation env of `run` to `factory`.

    Args:
        env: The env that the user specified in this call, or None.
        run: The settings that `file` records.
        explicit_settings: The settings that the user specified in this call, which are trusted.
    """
    factory = apply_wrappers(factory, run, file, explicit_settings.get("wrappers"))
    explicit_kwargs = RunSettings.convert(
        "eval_env_kwargs", explicit_settings.get("eval_env_kwargs", {})
    )
    has_eval_env = bool(explicit_settings.get("eval_env") or run.eval_env)
    eval_env = explicit_settings.get("eval_env") if has_eval_env else env
    # The recorded `eval_env_kwargs` apply only to the env that `run` was evaluated on.
    keeps_recorded = resuming or "eval_env_kwargs" not in explicit_settings
    if keeps_recorded and run.eval_env_kwargs and eval_env is not None:
        is_recorded_env = _accepts_recorded_kwargs(run.to_eval_settings(), eval_env, file, resuming)
        keeps_recorded = is_recorded_env or (resuming and not has_eval_env)
    eval_kwargs = (copy.deepcopy(run.eval_env_kwargs) if keeps_recorded else {}) | explicit_kwargs
    _require_unstored_arguments(eval_kwargs, file, "eval_env_kwargs")
    if not (has_eval_env or eval_kwargs):
        return factory
    kwargs = eval_kwargs if has_eval_env else copy_containers(factory.kwargs) | eval_kwargs
    if eval_env is None and not has_eval_env and not keeps_recorded:
        eval_env = factory.name
    if eval_env is None:
        recorded = replace(run, env=factory.name).to_eval_settings()
        eval_env = require_trusted_name(recorded, file, "--eval-env" if run.eval_env else "--env")
    eval_factory = create_trusted_factory(eval_env, kwargs)
    shared = {x: getattr(factory, x) for x in ("wrappers", "ignored", "entities", "max_entities")}
    return replace(factory, eval_factory=replace(eval_factory, **shared))


def _require_unstored_arguments(kwargs: dict[str, Any], file: Path, setting: str) -> None:
    if keys := find_unstored_keys(kwargs):
        example = ", ".join(f"{key!r}: ..." for key in keys)
        raise EnvError(
            f"{file.parent} was trained with a Python object in {setting}, which cannot be "
            f"stored. Pass it again from Python: {setting}={{{example}}}."
        )


def apply_wrappers(
    factory: EnvFactory, run: RunSettings, file: Path, explicit_wrappers: Any
) -> EnvFactory:
    """Add `explicit_wrappers` to `factory`, or the wrappers of `run` if that is None."""
    if explicit_wrappers is None and UNNAMED in run.wrappers:
        raise EnvError(
            f"{file.parent} was trained with a wrapper that has no importable name. Pass all "
            "its wrappers again: wrappers=..."
        )
    wrappers = [
        WrapperSpec.from_argument(x)
        for x in (run.wrappers if explicit_wrappers is None else to_list(explicit_wrappers))
    ]
    for index, wrapper in enumerate(wrappers):
        name, kwargs = wrapper.name, wrapper.kwargs
        if name == UNNAMED or (
            ":" not in name and _has_safe_values(kwargs) and name not in _SIDE_EFFECT_WRAPPERS
        ):
            continue
        if explicit_wrappers is not None:
            _record_trust(name, kwargs)
            continue
        wrappers[index] = wrapper._replace(name=_relocate_name(name, file))
        if not _is_trusted(wrappers[index].name, kwargs):
            relocated = (x._replace(name=_relocate_name(x.name, file)) for x in wrappers)
            flags = " ".join(f"--wrapper {quote_argument(x)}" for x in relocated)
            raise EnvError(
                f"{file} would run the wrapper {str(wrappers[index])!r}, which is not trusted on "
                f"this machine. If you trust that code, specify the wrappers once: add {flags}"
            )
    return replace(
        factory,
        wrappers=tuple(wrappers),
        ignored=tuple(run.ignore),
        entities=tuple(run.entities),
        max_entities=run.max_entities,
    )


def _record_trust(name: str, kwargs: dict[str, Any]) -> None:
    with contextlib.suppress(OSError):  # without a marker, the user must specify it again
        for marker in _get_marker_paths(name, kwargs):
            marker.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            marker.touch()


def _is_trusted(name: str, kwargs: dict[str, Any]) -> bool:
    return any(
        marker.exists() and is_private(marker.parent) for marker in _get_marker_paths(name, kwargs)
    )


def record_controller(name: str) -> None:
    """Mark a controller that the user has specified as trusted."""
    _record_trust(name, {})


def require_trusted_controller(name: str, file: Path, setting: str) -> str:
    """Return the current name of the controller that `file` records, if that is trusted."""
    if not _is_trusted(name := _relocate_name(name, file), {}):
        raise EnvError(
            f"{file} would run the controller {name!r}, which is not trusted on this machine. If "
            f"you trust that code, specify it once: add --{setting} {quote_argument(name)}"
        )
    return name


def record_env_change(name: str, arguments: Any) -> None:
    """Mark a `Trainer.envs` call that the user has made as trusted."""
    _record_trust(*_identify_env_change(name, arguments))


def is_trusted_env_change(name: str, arguments: Any) -> bool:
    return _is_trusted(*_identify_env_change(name, arguments))


def _identify_env_change(name: str, arguments: Any) -> tuple[str, dict[str, Any]]:
    """One marker covers all numeric arguments, or a curriculum would create thousands."""
    args, kwargs = arguments
    is_numeric = all(isinstance(x, int | float) for x in (*args, *(kwargs or {}).values()))
    arguments_key = True if is_numeric else repr(arguments)
    return "envs", {"name": name, "set": kwargs is None, "arguments": arguments_key}


def create_recorded_factory(
    recorded: RunSettings,
    file: Path,
    env: Any = None,
    kwargs: dict[str, Any] | None = None,
    same_task: bool = False,
) -> EnvFactory:
    """Return the factory of the env that `file` records, or of `env` if that is passed.

    Args:
        kwargs: Env arguments, which are merged over the recorded ones.
        same_task: Whether an env of any name receives the recorded arguments, if they are
            trusted. Otherwise only an env with the recorded name receives them.
    """
    if env is None:
        env = require_trusted_name(recorded, file)
    elif not _accepts_recorded_kwargs(recorded, env, file, same_task):
        return create_trusted_factory(env, kwargs or {})
    kwargs = copy.deepcopy(recorded.env_kwargs) | (kwargs or {})
    _require_unstored_arguments(kwargs, file, "env_kwargs")
    return create_trusted_factory(env, kwargs)


def _accepts_recorded_kwargs(recorded: RunSettings, env: Any, file: Path, same_task: bool) -> bool:
    if not (isinstance(env, str) or is_factory(env)):
        return False  # an env instance takes no arguments
    if not isinstance(env, str) and not registry.get_signature(env).parameters:
        return False  # such as `lambda: MyEnv(8)`
    kwargs = recorded.env_kwargs
    if not kwargs or recorded.env in ("", UNNAMED) or is_same_env_name(recorded.env, env):
        return True
    if not same_task:
        print_status(
            f"The arguments in {file} are for {recorded.env!r}, so they are not passed to this env."
        )
        return False
    if _has_safe_values(kwargs) or _is_trusted(_relocate_name(recorded.env, file), kwargs):
        return True
    raise EnvError(
        f"{file} has the arguments {kwargs!r} for {recorded.env!r}, which may be invalid for "
        "another env. Resume with the recorded env, or start a new run with --start-from."
    )


def is_same_env_name(recorded: str, env: Any) -> bool:
    name = env if isinstance(env, str) else getattr(env, "__name__", "")
    return bool(name) and recorded.rpartition(":")[2] == name.rpartition(":")[2]


def require_trusted_name(recorded: RunSettings, file: Path, flag: str = "--env") -> str:
    """Return the recorded env's name, or raise `EnvError` if it is missing or untrusted."""
    keyword = flag.lstrip("-").replace("-", "_")
    if recorded.env in ("", UNNAMED):
        raise EnvError(
            f"{file.parent} was trained on a Python object that has no importable name. "
            f"Give the env again: {flag} file.py:Name, or {keyword}=... in Python."
        )
    name, kwargs = _relocate_name(recorded.env, file), recorded.env_kwargs
    if _is_standard_env(name, kwargs) or _is_trusted(name, kwargs):
        return name
    train_hint = "for train, pass it as ENV; " if flag == "--env" else ""
    arguments = f" with {kwargs!r}" if kwargs else ""
    raise EnvError(
        f"{file} would run {name!r}{arguments}, which is not trusted on this machine. If you "
        f"trust that code, specify it once: add {flag} {quote_argument(name)} "
        f"({train_hint}in Python, as {keyword}=...)."
    )


def _relocate_name(name: str, file: Path) -> str:
    """Return `name` with the current path of its .py file, which may have moved with `file`."""
    location, _, attribute = name.rpartition(":")
    if location.endswith(".py") and not Path(location).expanduser().exists():
        parts = Path(location).parts
        for start in range(Path(location).is_absolute(), len(parts)):
            for base in file.resolve().parents:
                if (candidate := base.joinpath(*parts[start:])).is_file():
                    return f"{candidate}:{attribute}"
    return registry.to_absolute_name(name)


def _is_standard_env(name: str, kwargs: dict[str, Any]) -> bool:
    if not _has_safe_values(kwargs):
        return False
    if ":" in name:
        return name.partition(":")[0] in [adapter.prefix for adapter in ADAPTERS if adapter.prefix]
    spec = registry.find_spec(name)
    # An unregistered ID executes no code, and opening it raises a more helpful error.
    return spec is None or str(spec.entry_point).startswith(("gymnasium.envs.", "ale_py"))


def _has_safe_values(kwargs: dict[str, Any]) -> bool:
    return all(
        _is_safe_value(x) and not re.search("path|file|dir", key) for key, x in kwargs.items()
    )


def _is_safe_value(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return all(map(_is_safe_value, value))
    return isinstance(value, int | float) or bool(re.fullmatch(r"[\w-]*", str(value)))


def _get_marker_paths(name: str, kwargs: dict[str, Any]) -> list[Path]:
    """Return the paths of the marker files for `name` with `kwargs`, without importing it."""
    location, _, attribute = name.rpartition(":")
    identities: list[Any] = [location]
    if location.endswith(".py"):
        with contextlib.suppress(OSError):  # the inode identifies the file after a move
            file_stat = Path(location).stat()
            identities.append([file_stat.st_ino, file_stat.st_mtime_ns, file_stat.st_size])
    elif location:  # in another working directory, the same name can refer to another module
        search_path = [*sys.path, str(Path.cwd())]
        spec = importlib.machinery.PathFinder.find_spec(location.partition(".")[0], search_path)
        origin = (spec.origin or list(spec.submodule_search_locations or ())) if spec else None
        identities = [[location, origin]]
    calls = (json.dumps([x, attribute, kwargs], sort_keys=True, default=str) for x in identities)
    marker_directory = platformdirs.user_state_path("steadyrl") / "trusted"
    return [marker_directory / hashlib.sha256(call.encode()).hexdigest() for call in calls]
