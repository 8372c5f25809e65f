"""Hashes of syntax trees. Comments, docstrings, formatting and the version of Python have no effect on them."""

import ast
import functools
import symtable
from collections.abc import Iterable
from typing import Any

from fourierdg.files import hash_json

_TRAINING_FUNCTIONS = ("leave_one_out", "fdg.train", "fdg.reproduce", "fourierdg.train", "fourierdg.reproduce")


def _serialize_ast(node: Any) -> Any:
    if isinstance(node, list):
        is_docstring = [isinstance(item, ast.Expr) and isinstance(item.value, ast.Constant) for item in node]
        return [_serialize_ast(item) for item, skip in zip(node, is_docstring, strict=True) if not skip]
    if not isinstance(node, ast.AST):
        return ascii(node)
    fields = {name: value for name, value in ast.iter_fields(node) if value not in (None, []) and name != "is_lazy"}
    return [type(node).__name__, {name: _serialize_ast(value) for name, value in fields.items()}]


def hash_statements(statements: Iterable[ast.AST]) -> str:
    return hash_json(_serialize_ast(list(statements)), 12)


def find_used_names(node: ast.AST) -> set[str]:
    """The global names that `node` reads."""
    tables = [symtable.symtable(ast.unparse(node), "<source>", "exec")]
    for table in tables:
        tables += table.get_children()
    symbols = [(table.get_type() == "function", symbol) for table in tables for symbol in table.get_symbols()]
    return {
        symbol.get_name()
        for is_function, symbol in symbols
        if symbol.is_referenced() and (symbol.is_global() or not is_function)
    }


def get_bound_names(statement: ast.AST) -> set[str]:
    """The names of a definition, an import or a plain assignment. Empty for a statement that may have other effects."""
    match statement:
        case ast.FunctionDef(name=name) | ast.ClassDef(name=name):
            return {name}
        case ast.Import(names=aliases) | ast.ImportFrom(names=aliases):
            return {alias.asname or alias.name.split(".")[0] for alias in aliases} - {"*"}
        case ast.Assign(targets=[ast.Name(id=name)]) | ast.AnnAssign(target=ast.Name(id=name)):
            return {name}
    return set()


def drop_unused(statements: list[ast.stmt], optional: list[ast.stmt], names: Iterable[str]) -> list[ast.stmt]:
    """`statements` without those in `optional` that bind none of `names`, and no name that the others use."""
    used = set(names)
    unused = set(optional)
    added = [statement for statement in statements if statement not in unused]
    while True:
        used.update(*map(find_used_names, added))
        added = [statement for statement in unused if get_bound_names(statement) & used]
        if not added:
            return [statement for statement in statements if statement not in unused]
        unused.difference_update(added)


@functools.lru_cache(256)
def hash_user_source(source: str | bytes, names: tuple[str, ...], is_script: bool) -> str:
    """Hash a file or cell, of which a run uses the top-level `names`.

    Omitted are unused definitions, a script's statements after the last of `names`, and the arguments of a call that
    starts training. They reach a run only through its configuration or the values of globals, which have own hashes.
    """
    try:
        tree = ast.parse(source)
    except SyntaxError:
        return hash_json(ascii(source), 12)
    statements: list[ast.stmt] = []
    end_index = 0
    for statement in tree.body:
        is_compound = isinstance(statement, ast.If | ast.For | ast.While | ast.With | ast.Try)
        defines_name = any(
            get_bound_names(node) & {*names} for node in (ast.walk(statement) if is_compound else [statement])
        )
        for node in ast.walk(statement):
            if isinstance(node, ast.Call) and ast.unparse(node.func).endswith(_TRAINING_FUNCTIONS):
                node.args = []
                node.keywords = []
        if isinstance(statement, ast.Import | ast.ImportFrom):  # one statement for each name
            fields: list[dict[str, Any]] = [vars(statement) | {"names": [alias]} for alias in statement.names]
            statements += [type(statement)(**values) for values in fields]
        elif not ast.unparse(statement).startswith("if __name__ == '__main__':") or (is_script and defines_name):
            statements.append(statement)
        if defines_name or not is_script:
            end_index = len(statements)
    del statements[end_index:]
    return hash_statements(drop_unused(statements, list(filter(get_bound_names, statements)), names))
