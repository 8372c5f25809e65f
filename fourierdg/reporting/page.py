"""Writes a report's content as HTML, Markdown, LaTeX and CSV files."""

import base64
import json
import os
import re
import shutil
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import product
from pathlib import Path

from fourierdg.files import REFERENCE_DIRECTORY, hash_json, write_text
from fourierdg.reporting.formats import escape_markdown, render_csv, render_latex, render_macros, render_markdown
from fourierdg.results.plans import ComparisonPlan
from fourierdg.text_table import TextTable, load_template

Block = tuple[list[TextTable], dict[Path, str]]  # tables, and the captions of figures by their PNG paths

_REMOVABLE_FILE = re.compile(r"(studies/[\w-]+/(tables/|figures/)?|tables/|figures/)[\w-]+\.\w+")
_DESCRIPTIONS = {  # by section heading, in the order of the page
    "Results": "",
    "Your runs": "On other data, at a reduced size, or with other methods. None of these is a paper's result.",
    "On the papers' benchmarks": "Only full-size runs are compared with published numbers. The notes list deviations.",
    "Claims": "Verdicts are computed from full-size runs on the papers' data. Untested claims are only in the files.",
    "Figures": "The papers' figures, plotted from the data that each one names.",
    "Other reference runs": "These come with the package. None of them is a paper's result.",
    "Speed": "Each table names the hardware that it was measured on.",
}


@dataclass
class Page:
    """The content that the templates render."""

    title: str
    introduction: str = ""
    summary: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    sections: dict[str, list[Block]] = field(default_factory=lambda: defaultdict(list))  # by heading
    not_run: list[tuple[ComparisonPlan, TextTable]] = field(default_factory=list)
    file_tables: list[TextTable] = field(default_factory=list)  # only written to files; each overrides its key
    studies: dict[str, "Page"] = field(default_factory=dict)  # pages in `studies/`, by directory name


def write_page(page: Page, directory: Path) -> list[Path]:
    """Write `page` with its tables, figures and studies, and return the paths of all its files."""
    sections = [(name, text, page.sections[name]) for name, text in _DESCRIPTIONS.items() if name in page.sections]
    blocks = [block for *_, section_blocks in sections for block in section_blocks]
    shown_tables = [table for tables, _ in blocks for table in tables]
    tables = list({table.key: table for table in shown_tables + page.file_tables}.values())
    is_reference = directory.resolve() == REFERENCE_DIRECTORY
    context = vars(page) | {"sections": sections, "tables": tables, "is_reference": is_reference}
    context |= {"escape": escape_markdown, "render_markdown": render_markdown}
    context["encode_base64"] = lambda path: base64.b64encode(path.read_bytes()).decode()

    contents = {"numbers.tex": render_macros(tables)}
    for name in ("report.html", "report.md", "tables.tex"):
        contents[name] = load_template(name).render(context)
    for table in tables:
        contents[f"tables/{table.key}.tex"] = render_latex(table)
        contents[f"tables/{table.key}.csv"] = render_csv(table)
    for name, text in contents.items():
        write_text(directory / name, text, durable=False)

    paths = [directory / name for name in contents]
    for figure, suffix in product([path for _, figures in blocks for path in figures], (".png", ".pdf")):
        source = figure.with_suffix(suffix)
        destination = directory / source.parent.name / source.name
        if destination != source:  # a study's page has its own copy
            destination.parent.mkdir(exist_ok=True)
            shutil.copyfile(source, destination)
        paths.append(destination)
    for name, study in page.studies.items():
        paths += write_page(study, directory / "studies" / name)
    return paths


def remove_obsolete_files(directory: Path, current_paths: list[Path]) -> None:
    """Remove the files that an earlier report's manifest lists and `current_paths` doesn't, and write a new manifest.

    A manifest is named by its hash, so that a merge of two output directories keeps both.
    """
    names = [path.relative_to(directory).as_posix() for path in current_paths]
    manifest = directory / f".report-{hash_json(names, 6)}.json"
    write_text(manifest, json.dumps({"files": names}), durable=False)
    for earlier_manifest in set(directory.glob(".report*.json")) - {manifest}:
        with suppress(OSError, ValueError, KeyError, TypeError):
            for name in set(json.loads(earlier_manifest.read_bytes())["files"]) - set(names):
                if _REMOVABLE_FILE.fullmatch(name):
                    (directory / name).unlink(missing_ok=True)
                    with suppress(OSError):  # the directory has other files
                        os.removedirs((directory / name).parent)
        earlier_manifest.unlink(missing_ok=True)
