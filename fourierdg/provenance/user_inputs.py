"""Hash the user's code: the files or cells that define it, and the values that it names. See docs/provenance.md."""

import argparse
import functools
import hashlib
import importlib
import linecache
import os
import re
import sys
from collections import defaultdict
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path, PurePath
from types import CodeType, FunctionType, ModuleType, SimpleNamespace
from typing import Any

from fourierdg.files import hash_json
from fourierdg.methods.base import Part
from fourierdg.provenance.bytecode import iterate_code, iterate_imports, iterate_operations, iterate_references
from fourierdg.provenance.file_reads import get_import_reads, hash_path
from fourierdg.provenance.object_contents import UNREADABLE, get_object_contents
from fourierdg.provenance.syntax import hash_user_source
from fourierdg.user_code import is_user_module
from fourierdg.validation import raise_if_any

_NAMESPACES = (ModuleType, argparse.Namespace, SimpleNamespace)
_DEFINITIONS = (ModuleType, type, FunctionType)
_CachedFunction = type(functools.cache(id))


class UserInputs:
    """The inputs of `roots`, which are parts' classes, backbones and other objects, by a name for messages."""

    def __init__(self, roots: Mapping[str, Any]) -> None:
        self.roots = roots
        self.components: set[str] = set()  # the package's parts and method modules that the code uses
        self.functions: set[CodeType] = set()
        self.sources: list[tuple[str, str, tuple[str, ...], bool]] = []  # path, hash, and `hash_user_source`'s options
        self.import_reads: dict[str, str] = {}
        self._strings: set[str] = set()
        self._used_names: dict[str, set[str]] = defaultdict(set)  # by file or cell
        self._namespaces: dict[str, dict[str, Any]] = {}  # the globals of each file or cell
        self._hashes: dict[str, set[str]] = defaultdict(set)
        self._memo: dict[int, tuple[Any, str]] = {}  # it holds each value, so that its id is not reused
        modules = [root.__module__ for root in roots.values() if isinstance(root, type)]
        self._packages = {module.split(".")[0] for module in modules}  # a part from a library is hashed too
        for name, root in roots.items():
            self._add_value(name, root)
        self._add_environment()
        for file, namespace in self._namespaces.items():
            self._add_source(file, namespace)
        self.hashes = {name: hash_json(sorted(hashes), 12) for name, hashes in sorted(self._hashes.items())}

    def find_named_paths(self, settings: Iterable[Any]) -> set[str]:
        """The files that a path or a string names, in the working directory or in any directory that the code names."""
        strings = self._strings | {str(value) for value in settings}
        names = {text for text in strings if re.fullmatch(r".{1,255}\.[A-Za-z]\w*", text)}
        directories = {"", *map(os.path.dirname, self._namespaces), *filter(os.path.isdir, strings)}
        paths = {str(Path(directory, name)) for directory in directories for name in names}
        tests_existence = any({"exists", "is_file", "isfile"} & {*code.co_names} for code in self.functions)
        return (paths if tests_existence else {*filter(os.path.isfile, paths)}) - directories - self._namespaces.keys()

    def _is_hashed(self, module: str, namespace: dict[str, Any] | None = None) -> bool:
        return module.split(".")[0] in self._packages or is_user_module(module, namespace)

    def _add_value(self, name: str, value: Any) -> None:
        try:
            value_hash = self._hash(value)
        except RecursionError:
            value_hash = UNREADABLE
        self._hashes[name].add(value_hash)

    def _add_name(self, file: str | None, namespace: dict[str, Any], name: str) -> None:
        if file:
            self._namespaces[file] = namespace
            self._used_names[file].add(name.split(".")[0])

    def _add_environment(self) -> None:
        """Add the environment variables whose names contain one of the code's strings, if the code reads any."""
        attributes = {name for code in self.functions for name in code.co_names}
        for name, value in os.environ.items() if attributes & {"environ", "getenv"} else ():
            if name in self._strings or any(text in name for text in self._strings if len(text) > 2):
                self._hashes[f"${name}"].add(hash_json(value))
        if attributes & {"cwd", "getcwd", "abspath", "absolute"}:
            self._add_value("the working directory", Path.cwd())

    def _add_source(self, file: str, namespace: dict[str, Any]) -> None:
        """Add a cell, or a file as it was first read after its import. Raise `InputError` if it has changed since."""
        names = tuple(sorted(self._used_names[file]))
        is_script = namespace.get("__name__") == "__main__"
        if file != namespace.get("__file__") or not file.endswith(".py") or not Path(file).is_file():
            if source := "".join(linecache.getlines(file)):
                self._hashes["a cell"].add(hash_user_source(source, names, is_script))
            return
        current = Path(file).read_bytes()
        spec, imported = namespace.get("__imported_source__", (None, None))
        if not imported or spec is not namespace.get("__spec__") or "IPython.extensions.autoreload" in sys.modules:
            imported = current  # a reload replaces `__spec__`, and autoreload may not
            namespace["__imported_source__"] = (namespace.get("__spec__"), current)
        source_hash = hash_user_source(imported, names, is_script)
        edited = [path for path, value in get_import_reads(file).items() if hash_path(path) != value]
        if not is_script and hash_user_source(current, names, is_script) != source_hash:
            edited.append(file)
        raise_if_any("edited since they were imported; import or include them again, or restart the kernel", edited)
        self.import_reads |= get_import_reads(file)
        self.sources.append((str(Path(file).absolute()), source_hash, names, is_script))
        self._hashes[Path(file).name].add(source_hash)

    def _hash(self, value: Any) -> str:
        if value is None or type(value) in (bool, int, float, complex):
            return repr(value)
        if type(value) is str or isinstance(value, PurePath):
            self._strings.add(str(value))
            return ascii(value)
        if type(value) in (set, frozenset):
            return hash_json(sorted(map(self._hash, value)))
        if id(value) not in self._memo:
            self._memo[id(value)] = (value, "cycle")
            if type(value) is _CachedFunction and self._is_hashed(value.__module__):
                value.cache_clear()  # so that it reads its files again
            is_definition = isinstance(value, _DEFINITIONS)
            contents = self._get_definition_contents(value) if is_definition else get_object_contents(value)
            data = contents if isinstance(contents, bytes) else ascii([*map(self._hash, contents)]).encode()
            self._memo[id(value)] = (value, f"{type(value).__name__} {hashlib.sha256(data).hexdigest()}")
        return self._memo[id(value)][1]

    def _get_definition_contents(self, value: Any) -> list[Any]:
        """The name of a library's module, class or function, or the contents of the user's."""
        module = str(value.__name__ if isinstance(value, ModuleType) else value.__module__)
        name = "" if isinstance(value, ModuleType) else value.__qualname__
        if isinstance(value, FunctionType):
            closure = {}
            for variable, cell in zip(value.__code__.co_freevars, value.__closure__ or (), strict=True):
                with suppress(ValueError):  # an empty cell
                    closure[variable] = cell.cell_contents
            if self._is_hashed(str(value.__globals__.get("__name__")), value.__globals__):  # `wraps` sets `__module__`
                return self._get_function_contents(value, closure)
            if not module.startswith("fourierdg."):
                return [name, getattr(value, "__wrapped__", closure)]
        if module.startswith("fourierdg.methods."):
            self.components.add(f"{module}.{name}" if isinstance(value, type) and issubclass(value, Part) else module)
        if not self._is_hashed(module):
            return [module.split(".")[0], name or module]
        members = {}
        for key, member in vars(value).items():
            is_data = not key.startswith(("__", "_abc_")) or key in ("__pydantic_fields__", "__constants__")
            if is_data or (isinstance(member, FunctionType) and not key.startswith("__annotate")):
                members[key] = member
        namespace = vars(sys.modules.get(module, sys.modules["__main__"]))
        for key in [name] if name else members:
            self._add_name(namespace.get("__file__"), namespace, key)
        return [name, value.__bases__ if name else (), members]

    def _get_function_contents(self, function: FunctionType, closure: dict[str, Any]) -> list[Any]:
        """The function's operations and the definitions that it names. Other values are added under their names."""
        file = function.__code__.co_filename
        namespace = function.__globals__
        self._add_name(file, namespace, function.__code__.co_qualname)
        contents: list[Any] = [function.__defaults__, function.__kwdefaults__, vars(function)]
        for code in iterate_code(function.__code__):
            self.functions.add(code)
            contents += [list(iterate_operations(code)), b"" if linecache.getlines(file) else code.co_code]
            if any(name in ("globals", "eval", "exec") for name, _ in iterate_references(code)):
                contents.append(sys.modules.get(namespace["__name__"]))
            for name in iterate_imports(code):
                with suppress(ImportError, TypeError):
                    if name.startswith((".", "fourierdg.methods")) or self._is_hashed(name):
                        contents.append(importlib.import_module(name, namespace.get("__package__")))
            for name, attributes in iterate_references(code):
                if name in closure:
                    contents.append(self._resolve_reference(name, closure[name], attributes))
                elif name in namespace and name not in ("__name__", *code.co_cellvars, *code.co_freevars):
                    self._add_name(file, namespace, name)
                    with suppress(ImportError):  # `eval` resolves a lazy import, whose library may be missing
                        contents.append(self._resolve_reference(name, eval(name, namespace), attributes))
        return contents

    def _resolve_reference(self, name: str, value: Any, attributes: list[str]) -> Any:
        """Narrow a namespace to the attribute that is read. Return a definition, or add a value and return its name."""
        for attribute in attributes:
            if type(value) is list and attribute in ("append", "extend"):  # a log, which this use doesn't read
                return name
            if not isinstance(value, _NAMESPACES) or attribute == "__dict__" or not hasattr(value, attribute):
                break
            is_library = isinstance(value, ModuleType) and not self._is_hashed(value.__name__)
            if isinstance(value, ModuleType) and not is_library:
                self._add_name(vars(value).get("__file__"), vars(value), attribute)
            name += f".{attribute}"
            value = getattr(value, attribute)
            if is_library and callable(value) and not isinstance(value, _DEFINITIONS):
                return name
        if isinstance(value, _DEFINITIONS):
            return value
        self._add_value(name, value)
        return name
