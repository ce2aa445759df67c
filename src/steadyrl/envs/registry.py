"""Converts between envs and their names: Gymnasium ids, `module:Id` and `file.py:Factory`."""

import annotationlib
import contextlib
import importlib
import importlib.util
import inspect
import pkgutil
import re
import sys
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any

import gymnasium as gym
from gymnasium.envs import registration

from steadyrl.console import quote_argument
from steadyrl.errors import EnvError, format_install_hint, format_suggestion, import_optional
from steadyrl.runtime.file_import import import_file, is_file_module

# Packages by id prefix, for the ids that are not named after their package.
_PACKAGES_BY_PREFIX = dict.fromkeys(
    ("fetch", "hand", "adroit", "pointmaze", "antmaze"), "gymnasiumrobotics"
)
_PACKAGES_BY_PREFIX |= {"babyai": "minigrid", "panda": "pandagym"}


def to_absolute_name(name: str) -> str:
    """Make the path in `file.py:Name` absolute, so that a run resolves it from any directory."""
    file, _, attribute = name.rpartition(":")
    return f"{Path(file).expanduser().resolve()}:{attribute}" if file.endswith(".py") else name


def get_qualified_name(factory: Callable[..., Any]) -> str:
    """Return a name that resolves to this class or function, or "" if there is none."""
    module = inspect.getmodule(factory)
    name = getattr(factory, "__qualname__", "")
    if (
        module is None
        or module.__name__ == "__main__"
        or getattr(module, name, None) is not factory
    ):
        return ""  # importing a script would run it again
    if (module.__package__ and not is_file_module(module.__name__)) or not module.__file__:
        return f"{module.__name__}:{name}"
    return to_absolute_name(f"{module.__file__}:{name}")


def resolve_name(name: str, kind: str = "env") -> Any:
    """Return the `EnvSpec` of a registered id, or the named attribute of a file or module.

    Args:
        kind: "env", "wrapper" or "controller". Only an env can be a Gymnasium id.
    """
    if name.endswith(".py"):
        example = "ClassOrFactory" if kind == "env" else "name"
        raise EnvError(f"{name} is a file. Add the {kind}'s name: {name}:{example}.")
    module_name, _, attribute = name.rpartition(":")
    module = _import_module(module_name) if module_name else None
    if module is not None and hasattr(module, attribute):
        return getattr(module, attribute)
    if kind != "env":
        raise EnvError(f"There is no {kind} {name!r}. {format_suggestion(attribute, dir(module))}")
    if attribute.startswith("ALE/") or "NoFrameskip" in attribute:
        import_optional("ale_py", "atari")
    if (spec := find_spec(attribute)) is None:
        callable_names = (
            [key for key, value in vars(module).items() if callable(value)] if module else []
        )
        hint = format_suggestion(attribute, [*gym.registry, *callable_names])
        if not module_name and (package := _guess_package(attribute)):
            hint = f"Did you mean {quote_argument(f'{package}:{name}', always=True)}? "
            hint += "That imports the package that registers it."
        raise EnvError(
            f"There is no env {name!r}. {hint} "
            "Specify a custom env as module:Id or file.py:ClassOrFactory."
        )
    if isinstance(spec.entry_point, str) and spec.entry_point.startswith("__main__:"):
        # A worker has a different __main__, so it needs the class itself.
        creator: Any = registration.load_env_creator(spec.entry_point)
        return replace(spec, entry_point=creator)
    return spec


def find_spec(env_id: str) -> registration.EnvSpec | None:
    namespace, stem, version = _parse_env_id(env_id)
    if version is None:
        version = registration.find_highest_version(namespace, stem)
    spec = gym.registry.get(registration.get_env_id(namespace, stem, version))
    if spec is None and "ale_py" not in sys.modules and importlib.util.find_spec("ale_py"):
        importlib.import_module("ale_py")  # its older ids, such as Pong-v4, have no prefix
        return find_spec(env_id)
    return spec


def _guess_package(env_id: str) -> str | None:
    """Find an installed package named like the first word of `env_id`, without importing it."""
    word = re.split(r"[-/]", env_id)[0].lower()
    for prefix, package in _PACKAGES_BY_PREFIX.items():
        word = package if word.startswith(prefix) else word
    candidates = {word, f"gym{word}", f"{word}env", f"{word}gym", f"{word}gymnasium"}
    installed_names = (module.name for module in pkgutil.iter_modules())
    return next(
        (name for name in installed_names if name.replace("_", "").lower() in candidates), None
    )


def _parse_env_id(env_id: str) -> tuple[str | None, str, int | None]:
    try:
        return registration.parse_env_id(env_id)
    except gym.error.Error:
        return None, env_id, None


def _import_module(module_name: str) -> ModuleType:
    if module_name.endswith(".py"):
        if not (path := Path(module_name).expanduser().resolve()).is_file():
            raise EnvError(f"There is no file {path}. Check the path.")
        return import_file(path)
    if str(Path.cwd()) not in sys.path:  # `python -m` adds it, but a console script does not
        sys.path.append(str(Path.cwd()))
    try:
        return importlib.import_module(module_name)
    except ModuleNotFoundError as error:
        if not f"{module_name}.".startswith(f"{error.name}."):
            raise  # the user's module was found, and its own import failed
        raise EnvError(
            f"There is no module {module_name!r}. Install it, or use file.py:Name."
        ) from None


def import_library(name: str) -> Any:
    """Import an env library that is not a dependency."""
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if error.name != name:
            raise
        raise EnvError(f"This env needs {name}. Run: pip install {name}") from None


@contextlib.contextmanager
def defer_imports(*modules: str) -> Iterator[None]:
    """Within this context, importing one of `modules` returns a proxy that loads it lazily."""
    proxies = {name: ModuleType(name) for name in modules if name not in sys.modules}

    def get_module_attribute(module: str, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        if sys.modules.get(module) is proxies[module]:
            del sys.modules[module]
        return getattr(importlib.import_module(module), name)

    for name, proxy in proxies.items():
        vars(proxy)["__getattr__"] = partial(get_module_attribute, name)
    sys.modules.update(proxies)
    try:
        yield
    finally:
        for name in [key for key in proxies if sys.modules.get(key) is proxies[key]]:
            del sys.modules[name]


def build_env(factory: Any, /, **kwargs: Any) -> Any:
    """Build an env from a factory, an `EnvSpec`, or a name, which each worker resolves itself."""
    target = resolve_name(factory) if isinstance(factory, str) else factory
    if not isinstance(target, registration.EnvSpec):
        if callable(target):
            check_arguments(target, kwargs)
        return target(**kwargs) if callable(target) else target
    try:
        # steadyrl's own checks are stricter and cheaper than Gymnasium's.
        return gym.make(
            replace(target, order_enforce=False), **{"disable_env_checker": True} | kwargs
        )
    except (gym.error.DependencyNotInstalled, ImportError) as error:
        entry_point = str(target.entry_point)
        extra = next((name for name in ("box2d", "mujoco") if f".{name}" in entry_point), None)
        if extra is None:
            raise
        raise EnvError(
            f"{target.id} needs the {extra} extra. {format_install_hint(extra)}"
        ) from error
    except TypeError as error:
        if "unexpected keyword argument" not in str(error) or not kwargs:
            raise
        raise EnvError(f"{str(error).split(' was raised')[0]}. Check env_kwargs.") from None


def get_signature(function: Callable[..., Any]) -> inspect.Signature:
    """Return the signature with string annotations, which may name type-checking-only imports."""
    return inspect.signature(function, annotation_format=annotationlib.Format.STRING)


def check_arguments(factory: Callable[..., Any], kwargs: dict[str, Any], *args: Any) -> None:
    signature = get_signature(factory)
    try:
        signature.bind(*args, **kwargs)
    except TypeError as error:
        name = getattr(factory, "__name__", "the factory")
        hint = f"Pass arguments as {name}(key=value)" if args else "Check env_kwargs"
        formatted_signature = signature.format(quote_annotation_strings=False)
        raise EnvError(f"Cannot call {name}{formatted_signature}: {error}. {hint}.") from None
