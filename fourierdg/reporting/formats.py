"""Markdown, LaTeX and CSV renderers. Each escapes users' text, such as a domain named `=1+1` or `R&D`."""

import csv
import io
import re
import unicodedata
from collections.abc import Sequence
from html import escape
from typing import Any

from fourierdg.formatting import sanitize_text
from fourierdg.text_table import Number, TextTable, load_template


def escape_markdown(text: str) -> str:
    """Escape Markdown and HTML syntax. An underscore inside a word needs no escape."""
    return re.sub(r"[\\`*\[\]|~$#]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", escape(sanitize_text(text), quote=False))


def render_markdown(table: TextTable) -> str:
    """Render a pipe table, with a heading if it has a title and a list if it has notes."""
    header, *rows = [[escape_markdown(cell) for cell in row] for row in (table.header, *table.rows)]
    for row, column in table.bold_cells:
        rows[row][column] = f"**{rows[row][column]}**"
    alignments = [":--" if column < table.text_columns else "--:" for column in range(len(header))]
    heading = f"### {escape_markdown(table.title)}" if table.title else ""
    grid = "\n".join(f"| {' | '.join(cells)} |" for cells in [header, alignments, *rows])
    notes = "\n".join(f"- {escape_markdown(note)}" for note in table.notes)
    return "\n\n".join(block for block in (heading, grid, notes) if block)


def render_csv(table: TextTable) -> str:
    """Render `numeric_rows`, or else the cells. Text that a spreadsheet would run as a formula gets a leading quote."""
    rows: list[list[Any]] = [list(row) for row in (table.header, *table.rows)]
    for (row_index, column), number in table.number_cells.items():
        rows[row_index + 1][column] = number.value
    if table.numeric_rows:
        rows = [list(table.numeric_rows[0]), *(list(row.values()) for row in table.numeric_rows)]
    output = io.StringIO()
    writer = csv.writer(output, lineterminator="\n")
    for row in rows:
        writer.writerow(
            f"'{cell}" if isinstance(cell, str) and re.match(r"'*\s*[=+\-@]", cell) else cell for cell in row
        )
    return output.getvalue()


_LATEX_ESCAPES = {char: "\\" + char for char in "&%$#_{}"} | {
    "±": r"$\pm$", "×": r"$\times$", "−": "$-$", "→": r"$\rightarrow$", "₀": "$_0$", "<": "$<$", ">": "$>$", "|": "$|$",
    "γ": r"$\gamma$", "ζ": r"$\zeta$", "β": r"$\beta$", "η": r"$\eta$", "Δ": r"$\Delta$", "†": r"\dag{}", "–": "--",
    "\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", '"': r"\texttt{\char34}",
    "[": "{[}", "]": "{]}", "*": "{*}", "-": "{-}", "`": r"\`{}", "…": r"\ldots{}", "ß": r"\ss{}", "ø": r"\o{}",
    "ł": r"\l{}",
}  # fmt: skip
_LATEX_ACCENTS = dict(zip("\u0300\u0301\u0302\u0303\u0308\u030a\u030c\u0327", "`'^~\"rvc", strict=True))


def _escape_latex_character(char: str) -> str:
    if char in _LATEX_ESCAPES or char.isascii():
        return _LATEX_ESCAPES.get(char, char)
    base, *marks = list(unicodedata.normalize("NFD", char))
    if base.isascii() and len(marks) == 1 and marks[0] in _LATEX_ACCENTS:
        return f"\\{_LATEX_ACCENTS[marks[0]]}{{{base}}}"
    # XeLaTeX and LuaLaTeX typeset the character itself, and pdfLaTeX its code point.
    return f"{{\\ifdefined\\Umathcode {char}\\else(U+{ord(char):04X})\\fi}}"


def escape_latex(text: str) -> str:
    """Escape `text` so that LaTeX typesets it literally. Consecutive hyphens don't become a dash."""
    escaped = "".join(map(_escape_latex_character, sanitize_text(text)))
    return re.sub(r"\{-\}(?!\{-\})", "-", escaped).replace("{-}", "-{}")


def _render_latex_number(number: Number) -> str:
    spread = "" if number.spread is None else rf"{{\scriptstyle\,\pm{number.spread:.2f}}}"
    return f"{escape_latex(number.prefix)}${number.value:{number.format_spec}}{spread}${escape_latex(number.suffix)}"


def render_latex(table: TextTable) -> str:
    """Render a `table*` environment with a caption above it and the notes below."""
    rows = [[escape_latex(cell) for cell in row] for row in table.rows]
    for (row, column), number in table.number_cells.items():
        rows[row][column] = _render_latex_number(number)
    for row, column in table.bold_cells:
        rows[row][column] = rf"{{\bfseries\boldmath {rows[row][column]}}}"
    return load_template("table.tex").render(table=table, rows=rows, escape=escape_latex)


def render_macros(tables: Sequence[TextTable]) -> str:
    r"""Define `\fdg{table/method/origin/column}` for every number, with `…/deviation` and `…/interval`."""
    lookup = r"\ifcsname fdg:#1\endcsname\csname fdg:#1\endcsname\else\errmessage{No number #1}\fi"
    lines = [rf"\providecommand{{\fdg}}[1]{{{lookup}}}"]
    for table in tables:
        for name, value in table.macros.items():
            lines.append(rf"\expandafter\def\csname fdg:{table.key}/{name}\endcsname{{\ensuremath{{{Number(value)}}}}}")
    return "\n".join(lines) + "\n"
