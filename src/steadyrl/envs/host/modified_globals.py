"""Module and class variables that were changed at run time, which a child process would lack.

A child re-imports the env's module, so it sees `LEVEL = 1` although the script has since set
`my_env.LEVEL = 5`. This is detected by comparing each variable with the literal in its source.
"""

import ast
import importlib.resources
import inspect
import sys
import sysconfig
from collections.abc import Iterator
from functools import lru_cache
from pathlib import Path
from types import ModuleType
from typing import Any

from steadyrl.envs.wrapper_chain import list_layers

_LIBRARY_DIRECTORIES = (
    *(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")),
    str(importlib.resources.files("steadyrl")),  # outside those in an editable install
)


def find_modified_globals(env: Any, factory: Any) -> tuple[str, ...]:
    """List modified names, such as `my_env.LEVEL`, in the env's modules and their imports."""
    classes = [cls for layer in list_layers(env) for cls in type(layer).__mro__]
    pending = [sys.modules.get(getattr(x, "__module__", "")) for x in (*classes, factory)]
    files: dict[ModuleType, Path] = {}
    while pending:
        module = pending.pop()
        if module is not None and module not in files and (file := _get_user_file(module)):
            files[module] = file
            pending += [value for value in vars(module).values() if type(value) is ModuleType]
    return tuple(
        ".".join([file.stem, *path])
        for module, file in files.items()
        if module.__name__ != "__main__"  # which cloudpickle sends by value
        for path, literal in _read_literals(file, file.stat().st_mtime_ns)
        if _is_modified(module, path, literal)
    )


def _get_user_file(module: ModuleType) -> Path | None:
    file = str(vars(module).get("__file__"))
    is_user_file = file.endswith(".py") and not file.startswith(_LIBRARY_DIRECTORIES)
    return Path(file) if is_user_file and Path(file).is_file() else None


def _is_modified(module: ModuleType, path: tuple[str, ...], literal: Any) -> bool:
    value: Any = module
    for name in path:
        value = getattr(value, "__dict__", {}).get(name, literal)
    if len(path) > 1 and type(vars(module).get(path[0])) is not type:
        return False  # a metaclass, such as an Enum's, has replaced the literal
    if inspect.isdatadescriptor(value):
        return False  # the literal is the default of a NamedTuple field or a slot
    return type(value) is not type(literal) or repr(value) != repr(literal)


@lru_cache(maxsize=64)
def _read_literals(file: Path, modified_time: int) -> list[tuple[tuple[str, ...], Any]]:
    return list(_find_literals(ast.parse(file.read_bytes()).body, ()))


def _find_literals(body: list[ast.stmt], path: tuple[str, ...]) -> Iterator[Any]:
    """Yield (path, value) for each public literal that no other statement changes on import."""
    statements = [x for x in body if not isinstance(x, ast.FunctionDef | ast.ClassDef)]
    nodes = [node for statement in statements for node in ast.walk(statement)]
    # Assigning to a name, indexing it or calling its method may change its value.
    targets = [x for x in nodes if isinstance(x, ast.Name) and isinstance(x.ctx, ast.Store)]
    targets += [x.value for x in nodes if isinstance(x, ast.Subscript | ast.Attribute)]  # type: ignore[misc]
    names = [node.id for node in targets if isinstance(node, ast.Name)]
    for statement in body:
        match statement:
            case ast.ClassDef(name=name) if not path and name not in names:
                yield from _find_literals(statement.body, (name,))
            case (
                ast.Assign(targets=[ast.Name(id=name)], value=value)
                | ast.AnnAssign(target=ast.Name(id=name), value=ast.expr() as value)
            ) if names.count(name) == 1 and not name.startswith("_"):
                try:
                    yield (*path, name), ast.literal_eval(value)
                except ValueError, TypeError:
                    continue
