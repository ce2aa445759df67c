"""Import of Python files by path, under module names that other processes can import too.

Pickle finds a class by its module's name. A file's module is therefore named as a submodule of
this one, with its path in the name, and importing this parent installs the finder for it. That
also works in processes that steadyrl does not start, such as `AsyncVectorEnv` workers.
"""

import importlib
import importlib.util
import sys
from importlib.abc import MetaPathFinder
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType
from urllib.parse import quote, unquote

__path__: list[str] = []  # only a package can have submodules
_PREFIX = f"{__name__}."


def is_file_module(module_name: str) -> bool:
    return module_name.startswith(_PREFIX)


class _FileFinder(MetaPathFinder):
    def find_spec(self, name: str, path: object, target: object = None) -> ModuleSpec | None:
        if not is_file_module(name):
            return None
        file = Path(unquote(name.removeprefix(_PREFIX), errors="surrogateescape") + ".py")
        if not file.is_file():
            return None
        if str(file.parent) not in sys.path:  # so that it can import sibling modules
            sys.path.append(str(file.parent))
        return importlib.util.spec_from_file_location(name, file)


sys.meta_path.append(_FileFinder())


def import_file(path: Path) -> ModuleType:
    """Import an absolute `path`. It can shadow neither a package nor another file."""
    escaped = quote(str(path.with_suffix("")), errors="surrogateescape").replace(".", "%2E")
    return importlib.import_module(_PREFIX + escaped)
