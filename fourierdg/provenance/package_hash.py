"""Hashes of the package's source as it was imported: its shared modules, each built-in part and each method module."""

import ast
import functools
import importlib.util

from fourierdg.files import PACKAGE_DIRECTORY, hash_json
from fourierdg.provenance.syntax import drop_unused, find_used_names, get_bound_names, hash_statements
from fourierdg.results.results_versions import SHARED_CODE
from fourierdg.source_snapshot import IMPORTED_SOURCES

_SOURCES = {
    ".".join(path.relative_to(PACKAGE_DIRECTORY.parent).with_suffix("").parts): source
    for path, source in IMPORTED_SOURCES.items()
}
_METHODS = "fourierdg.methods"
_SHARED_PREFIXES = ("fourierdg.data.", "fourierdg.models.", "fourierdg.training.", "fourierdg.files")
_FIGURE_MODULES = ("fourierdg.data.samples", "fourierdg.data.summary")


@functools.cache
def _parse_module(module: str) -> list[ast.stmt]:
    return [node for node in ast.parse(_SOURCES[module]).body if get_bound_names(node) != {"__all__"}]


def _find_part_classes(module: str) -> list[ast.ClassDef]:
    classes: list[ast.ClassDef] = []
    for node in _parse_module(module):
        part_names = {"Part", *(part.name for part in classes)}
        if isinstance(node, ast.ClassDef) and any(find_used_names(base) & part_names for base in node.bases):
            classes.append(node)
    return classes


@functools.cache
def _hash_module(module: str, names: frozenset[str]) -> tuple[str, list[tuple[str, frozenset[str]]]]:
    """Hash a module without the part classes that `names` don't need, and list what it imports from `methods`."""
    statements = _parse_module(module)
    imports = [node for node in statements if isinstance(node, ast.ImportFrom)]
    if module.startswith(_METHODS):
        named_imports = filter(get_bound_names, imports)
        statements = drop_unused(statements, [*named_imports, *_find_part_classes(module)], names)
    dependencies = []
    for node in filter(statements.__contains__, imports):
        origin = importlib.util.resolve_name("." * node.level + (node.module or ""), module.rpartition(".")[0])
        if origin.startswith(f"{_METHODS}."):
            dependencies.append((origin, frozenset(alias.name for alias in node.names)))
        elif origin == _METHODS and module != f"{_METHODS}.registry":  # it only lists the parts
            dependencies += [_select_whole_module(f"{origin}.{alias.name}") for alias in node.names]
    return hash_statements(statements), dependencies


def _select_whole_module(module: str) -> tuple[str, frozenset[str]]:
    return module, frozenset().union(*map(get_bound_names, _parse_module(module)))


@functools.cache
def hash_modules(component: str) -> frozenset[tuple[str, str]]:
    """The name and hash of each module that `component` needs: `SHARED_CODE`, a module, or `<module>.<part class>`."""
    module, _, name = component.rpartition(".")
    if component == SHARED_CODE:
        shared = [name for name in _SOURCES if name.startswith(_SHARED_PREFIXES) and name not in _FIGURE_MODULES]
        pending = [(name, frozenset[str]()) for name in shared]
    else:
        pending = [_select_whole_module(component) if component in _SOURCES else (module, frozenset([name]))]
    for selection in pending:
        pending += [item for item in dict.fromkeys(_hash_module(*selection)[1]) if item not in pending]
    return frozenset((module, _hash_module(module, names)[0]) for module, names in pending)


@functools.cache
def hash_component(component: str) -> str | None:
    """The hash of `component` and the modules that it needs, or None if the package doesn't have it."""
    if component != SHARED_CODE and not {component, component.rpartition(".")[0]} & _SOURCES.keys():
        return None
    return hash_json([component, sorted(hash_modules(component))], 12)
