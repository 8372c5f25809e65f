"""What a function's bytecode does, and which names it reads. Unlike its file, bytecode can't change after import."""

import dis
import inspect
import itertools
from collections.abc import Iterator
from types import CodeType
from typing import Any


def iterate_code(code: CodeType) -> Iterator[CodeType]:
    """`code`, and that of the functions and classes nested in it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from iterate_code(constant)


def _get_instructions(code: CodeType) -> list[dis.Instruction]:
    return [item for item in dis.get_instructions(code) if item.opname not in ("NOP", "EXTENDED_ARG")]


def iterate_operations(code: CodeType) -> Iterator[Any]:
    """A function's instructions, without what depends on its docstring or its line numbers."""
    for item in _get_instructions(code) if code.co_flags & inspect.CO_OPTIMIZED else ():
        if "FAST" in item.opname:  # two of these are fused if they share a line
            yield from item.argval if isinstance(item.argval, tuple) else [item.argval]
        elif not isinstance(item.argval, CodeType):
            yield item.opname, None if item.opcode in dis.hasjrel else item.argval


def iterate_references(code: CodeType) -> Iterator[tuple[str, list[str]]]:
    """Each use of a global or free variable, with the attributes that follow it, as in `args.weight`."""
    instructions = _get_instructions(code)
    for index, item in enumerate(instructions):
        if item.opname in ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_DEREF"):
            following = itertools.takewhile(lambda item: item.opname == "LOAD_ATTR", instructions[index + 1 :])
            yield item.argval, [item.argval for item in following]


def iterate_imports(code: CodeType) -> Iterator[str]:
    """The names that its import statements may load as modules. A relative one starts with a dot."""
    instructions = _get_instructions(code)
    for index, item in enumerate(instructions):
        if item.opname == "IMPORT_NAME":
            name = "." * instructions[index - 2].argval + item.argval
            yield name
            yield from (f"{name.removesuffix('.')}.{member}" for member in instructions[index - 1].argval or ())
