"""A table of formatted text, with its terminal and HTML renderers. `reporting.formats` has the file formats."""

__lazy_modules__ = ["jinja2"]

import functools
import textwrap
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import jinja2
from rich.cells import cell_len

from fourierdg.files import get_resource_path
from fourierdg.formatting import sanitize_text


@dataclass(frozen=True)
class Number:
    """A cell's unrounded number, with its ± spread, its format specification and the text around it."""

    value: float
    spread: float | None = None
    format_spec: str = "z.2f"
    prefix: str = ""
    suffix: str = ""

    def __str__(self) -> str:
        spread = "" if self.spread is None else f" ± {self.spread:.2f}"
        return f"{self.prefix}{self.value:{self.format_spec}}{spread}{self.suffix}"


@dataclass(repr=False)
class TextTable:
    """A table of strings. `key` names its files and its LaTeX label."""

    key: str
    title: str
    header: list[str]
    rows: list[list[str]] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    text_columns: int = 1  # how many leading columns are left-aligned
    separator_rows: set[int] = field(default_factory=set)  # rows with a rule above them
    muted_rows: set[int] = field(default_factory=set)  # rows in grey
    bold_cells: set[tuple[int, int]] = field(default_factory=set)  # (row, column)
    collapsible_columns: set[int] = field(default_factory=set)  # hidden on a narrow screen
    number_cells: dict[tuple[int, int], Number] = field(default_factory=dict)  # by (row, column)
    numeric_rows: list[dict[str, Any]] = field(default_factory=list)  # the CSV's rows, if they are not the cells
    macros: dict[str, float] = field(default_factory=dict)  # by the LaTeX macro's name, without `key`

    def add_row(self, cells: Sequence[Number | str]) -> None:
        """Append the text of `cells` to `rows`, and keep their numbers for LaTeX and CSV."""
        for column, cell in enumerate(cells):
            if isinstance(cell, Number):
                self.number_cells[len(self.rows), column] = cell
        self.rows.append([str(cell) for cell in cells])

    def __repr__(self) -> str:
        return render_text(self)

    def _repr_html_(self) -> str:
        return render_html(self)


def render_text(table: TextTable) -> str:
    """Render for a terminal, where a wide character takes two columns."""
    header, *rows = [[sanitize_text(cell) for cell in row] for row in (table.header, *table.rows)]
    widths = [max(map(cell_len, column)) for column in zip(header, *rows, strict=True)]
    lines = [sanitize_text(table.title)]
    for row in [header, ["-" * width for width in widths], *rows]:
        cells = []
        for column, cell in enumerate(row):
            padding = " " * (widths[column] - cell_len(cell))
            cells.append(cell + padding if column < table.text_columns else padding + cell)
        lines.append("  ".join(cells).rstrip())
    wrapper = textwrap.TextWrapper(110, break_on_hyphens=False, break_long_words=False)
    return "\n".join(lines + [wrapper.fill(sanitize_text(note)) for note in table.notes])


@functools.cache
def load_template(name: str) -> "jinja2.Template":
    """Load `assets/<name>.jinja`. An HTML template escapes every value."""
    loader = jinja2.FileSystemLoader(get_resource_path("assets"))
    environment = jinja2.Environment(loader=loader, trim_blocks=True, lstrip_blocks=True, keep_trailing_newline=True)
    environment.autoescape = name.endswith(".html")
    environment.filters["sanitize"] = sanitize_text
    return environment.get_template(f"{name}.jinja")


def render_html(table: TextTable) -> str:
    return load_template("table.html").render(table=table)
