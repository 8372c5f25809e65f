"""Execute an experiment notebook, and the helpers that one imports. Training never imports this, nor Jupyter."""

import ast
import io
import logging
import os
import sys
import tempfile
from collections.abc import Callable, Sequence
from html import escape
from itertools import pairwise
from pathlib import Path
from typing import Any

import papermill
from IPython.core.interactiveshell import InteractiveShell
from IPython.display import HTML, Image, display
from jupyter_client.kernelspec import KernelSpec
from jupyter_client.manager import AsyncKernelManager
from pydantic import ConfigDict, TypeAdapter, ValidationError

from fourierdg.errors import InputError
from fourierdg.files import CHECKOUT_DIRECTORY, write_atomically
from fourierdg.plotting.style import CaptionedFigure, paper_style, plot_rows
from fourierdg.results.selection import RowResult
from fourierdg.validation import validate_choice


def _find_assignments(cell: str) -> dict[str, ast.expr | None]:
    assignments: dict[str, ast.expr | None] = {}
    for node in ast.walk(ast.parse(cell)):
        if isinstance(node, ast.Assign | ast.AnnAssign):
            targets = node.targets if isinstance(node, ast.Assign) else [node.target]
            assignments |= {ast.unparse(target): node.value for target in targets}
    return assignments


def _convert_parameter(name: str, value: Any, default: ast.expr | None, annotation: Any) -> Any:
    if isinstance(default, ast.Constant) and default.value is None:
        annotation = (annotation or Any) | None
    elif not annotation:
        container = {ast.Dict: dict[str, Any], ast.List: list}.get(type(default), Any)
        annotation = type(default.value) if isinstance(default, ast.Constant) else container
    try:
        return TypeAdapter(annotation, config=ConfigDict(coerce_numbers_to_str=True)).validate_python(value)
    except ValidationError as error:
        expected = " or ".join(dict.fromkeys(item["msg"].removeprefix("Input should be ") for item in error.errors()))
        raise InputError(f"the parameter {name}={value!r:.60} should be {expected}") from None


def check_parameters(history: list[str], **types: Any) -> None:
    """Convert each of papermill's parameters to its type in `types`, or else to the type of its default.

    Raise if that fails, or if the name is unknown, about which papermill only warns. `history` is IPython's `In`.
    """
    for declared, injected in pairwise(history):
        if injected.startswith("# Parameters\n"):
            defaults = _find_assignments(declared)
            variables = InteractiveShell.instance().user_ns
            for name in _find_assignments(injected):
                validate_choice("parameter", name, defaults)
                variables[name] = _convert_parameter(name, variables[name], defaults[name], types.get(name))


def execute_notebook(source: str, parameters: dict[str, Any], copy: str) -> None:
    """Run `source` with this environment's Python, and save it as `copy` even if it fails. A failure exits with 1."""
    command = [sys.executable, "-P", "-m", "ipykernel", "-f", "{connection_file}", "--HistoryManager.enabled=False"]
    paths = [str(path) for path in (CHECKOUT_DIRECTORY, os.environ.get("PYTHONPATH")) if path]

    class KernelManager(AsyncKernelManager):
        kernel_spec = KernelSpec(argv=command, env={"PYTHONPATH": os.pathsep.join(paths)}, language="python")

        def __init__(self, **options: Any) -> None:
            # Socket files instead of TCP, so that no port is opened.
            super().__init__(transport="ipc", ip=f"{temporary}/k", connection_file=f"{temporary}/k.json", **options)

    logging.getLogger("papermill").setLevel(logging.CRITICAL)  # the copy holds any error
    is_too_long = len(os.fsencode(tempfile.gettempdir())) > 60  # a socket's path is limited to about 100 bytes
    with tempfile.TemporaryDirectory(dir="/tmp" if is_too_long else None) as temporary:
        executed = Path(temporary, "executed.ipynb")  # not `copy`, because papermill treats a path as a format string
        try:
            papermill.execute_notebook(
                source,
                executed,
                parameters,
                progress_bar=False,
                kernel_manager_class=KernelManager,
                shutdown_kernel="immediate",
            )
        except (papermill.PapermillExecutionError, RuntimeError):  # RuntimeError means that the kernel died
            sys.exit(1)
        finally:
            with write_atomically(Path(copy), durable=False) as target:
                target.write_bytes(executed.read_bytes())


def show_figure(function: Callable[[Sequence[RowResult]], CaptionedFigure], rows: Sequence[RowResult]) -> None:
    """Display the figure that `function` plots from `rows`, with its caption."""
    if captioned := plot_rows(function, rows):
        png = io.BytesIO()
        with paper_style():
            captioned[0].savefig(png, format="png", dpi=130)
        display(Image(png.getvalue()), HTML(f"<p>{escape(captioned[1])}</p>"))
