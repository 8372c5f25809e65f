"""Execute the user's Python files, and distinguish the user's modules from libraries."""

import ast
import csv
import functools
import importlib.util
import sys
import sysconfig
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from fourierdg.errors import InputError, summarize_error
from fourierdg.files import hash_json

_LIBRARY_DIRECTORIES = tuple({sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")})
INCLUDED_FILES: dict[Path, None] = {}  # an ordered set, with the most recently included file last


@functools.cache
def _list_installed_files(directory: Path) -> set[Path]:
    """The files that an installer has put into `directory`, as `pip install --target` does."""
    return {
        directory / row[0]
        for record in directory.glob("*.dist-info/RECORD")
        for row in csv.reader(record.read_text(encoding="utf-8", errors="replace").splitlines())
        if row
    }


@functools.lru_cache(4096)
def is_library_path(path: Path) -> bool:
    """Whether the absolute `path` belongs to the standard library or to an installed distribution, in any directory."""
    if {"site-packages", "dist-packages"} & {*path.parts} or any(map(path.is_relative_to, _LIBRARY_DIRECTORIES)):
        return True
    return any(path in _list_installed_files(directory) for directory in path.parents)


def clear_library_cache() -> None:
    """Forget which files are libraries', since one may have been installed meanwhile."""
    _list_installed_files.cache_clear()
    is_library_path.cache_clear()


def is_user_module(module_name: str, namespace: Mapping[str, Any] | None = None) -> bool:
    """Whether a module is neither a library nor this package. A given `namespace` is its globals."""
    package = module_name.split(".")[0]
    if package in ("fourierdg", "__main__"):
        return package == "__main__"
    if namespace is not None and not namespace.get("__file__"):  # executed from a string
        return True
    if namespace is not None or module_name in sys.modules:
        namespace = vars(sys.modules[module_name]) if namespace is None else namespace
        paths = [namespace.get("__file__"), *namespace.get("__path__", ())]
    else:
        spec = sys.modules[package].__spec__ if package in sys.modules else importlib.util.find_spec(package)
        paths = [spec.has_location and spec.origin, *(spec.submodule_search_locations or ())] if spec else []
    path = next(filter(None, paths), None)
    return path is not None and not is_library_path(Path(path).absolute())


def _find_sibling_imports(path: Path, siblings: set[str]) -> set[str]:
    """Add the modules in the directory of `path` that it imports, directly or transitively, to `siblings`."""
    names: list[str] = []
    for node in ast.walk(ast.parse(path.read_bytes(), path)):
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom) and node.module:
            names.append(node.module)
    for name in {name.split(".")[0] for name in names} - siblings:
        if (path.parent / name).is_dir():
            siblings.add(name)
        elif (path.parent / f"{name}.py").is_file():
            siblings.add(name)
            _find_sibling_imports(path.parent / f"{name}.py", siblings)
    return siblings


def _update_import_path() -> None:
    """Put the included files' directories on `sys.path`: after the libraries, and the most recent first."""
    directories = dict.fromkeys(str(file.parent) for file in reversed(INCLUDED_FILES))
    sys.path += [directory for directory in directories if directory not in sys.path]
    indices = [index for index, entry in enumerate(sys.path) if entry in directories]
    for index, directory in zip(indices, directories, strict=False):
        sys.path[index] = directory
    importlib.invalidate_caches()


def _execute_file(path: Path, sibling_directories: dict[str, Path]) -> None:
    siblings = _find_sibling_imports(path, set())
    for name in siblings:
        if sibling_directories.get(name, path.parent) != path.parent:  # `sys.modules` has one module per name
            raise InputError(f"{sibling_directories[name]} has a module {name} too; rename one of them")
    INCLUDED_FILES.pop(path, None)
    INCLUDED_FILES[path] = None
    _update_import_path()
    for name in siblings - sibling_directories.keys():
        sibling_directories[name] = path.parent
        for module_name in [key for key in sys.modules if key.split(".")[0] == name and is_user_module(name)]:
            del sys.modules[module_name]
    spec = importlib.util.spec_from_file_location(f"included_{hash_json(str(path), 8)}", path)
    assert spec is not None
    sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    exec(compile(path.read_bytes(), path, "exec"), vars(sys.modules[spec.name]))


def include_files(files: Iterable[str | Path]) -> None:
    """Execute Python files, which registers their parts. Sibling modules that they import are reloaded."""
    sibling_directories: dict[str, Path] = {}
    dont_write_bytecode = sys.dont_write_bytecode
    for file in files:
        path = Path(file).expanduser().resolve()
        if path.suffix != ".py" or not path.is_file():
            raise InputError(f"{path} is not a Python file")
        sys.dont_write_bytecode = True  # cached bytecode can miss an edit made within the same second
        try:
            _execute_file(path, sibling_directories)
        except Exception as error:
            raise InputError(f"{path} failed to run: {summarize_error(error)}") from error
        finally:
            sys.dont_write_bytecode = dont_write_bytecode
