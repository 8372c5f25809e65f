"""Check that the imported package matches its files, and that the exported files match their notebooks."""

import ast
import functools
import importlib.util
import json
import re
from pathlib import Path

from fourierdg.errors import InputError
from fourierdg.files import CHECKOUT_DIRECTORY, PACKAGE_DIRECTORY
from fourierdg.provenance.syntax import get_bound_names, hash_statements
from fourierdg.source_snapshot import IMPORTED_SOURCES


@functools.cache
def _hash_module_ast(source: str | bytes, module_path: Path, origin: Path) -> str:
    """Hash the syntax tree, ignoring nbdev's `__all__` and relative imports. A syntax error names `origin`."""
    try:
        statements = [node for node in ast.parse(source).body if get_bound_names(node) != {"__all__"}]
    except SyntaxError as error:
        raise InputError(f"{origin} has a syntax error ({error.msg}): {(error.text or '').strip()}") from None
    package = ".".join(module_path.parent.relative_to(PACKAGE_DIRECTORY.parent).parts)
    for statement in statements:
        for node in ast.walk(statement):
            if isinstance(node, ast.ImportFrom):
                node.module = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
                node.level = 0
    return hash_statements(statements)


def _check_exported(notebook: Path) -> None:
    cells = json.loads(notebook.read_bytes())["cells"]
    sources = ["".join(cell["source"]) for cell in cells if cell["cell_type"] == "code"]
    match = re.search(r"(?m)^#\s?\|\s*default_exp\s+(\S+)", "\n".join(sources))
    if not match:
        return
    path = PACKAGE_DIRECTORY / f"{match[1].replace('.', '/')}.py"
    if path.exists() and path.stat().st_mtime > notebook.stat().st_mtime:
        return
    exported = [source for source in sources if re.search(r"(?m)^#\s?\|\s*export[si]?\s*$", source)]
    expected = _hash_module_ast("\n".join(exported), path, notebook)
    if not path.exists() or _hash_module_ast(path.read_bytes(), path, path) != expected:
        raise InputError(f"{notebook} has unexported changes; run `make export`, and restart any open kernel")


def check_package_is_current() -> None:
    """Raise `InputError` if training would run outdated code, and so attribute its result to the wrong version."""
    if CHECKOUT_DIRECTORY:
        for notebook in sorted(CHECKOUT_DIRECTORY.glob("nbs/[!.]*/*.ipynb")):
            _check_exported(notebook)
    for path, imported in IMPORTED_SOURCES.items():
        current = path.read_bytes() if path.exists() else imported
        if current != imported and _hash_module_ast(current, path, path) != _hash_module_ast(imported, path, path):
            raise InputError(f"{path} has changed since fourierdg was imported; restart the kernel or the process")
