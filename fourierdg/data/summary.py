"""A dataset's counts and contact sheet, for `fourierdg data` and notebooks."""

__lazy_modules__ = ["matplotlib"]  # slow to import, and only needed for its font, which covers many scripts

import base64
import io
from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
from PIL import Image, ImageDraw, ImageFont

from fourierdg.data.base import SPLIT_DESCRIPTIONS, BaseDataset
from fourierdg.formatting import format_truncated_list, sanitize_text
from fourierdg.text_table import TextTable, render_html

_CHECK_SIZE = 48  # every image is decoded at this size, to find corrupt and identical images
_MAX_ROWS = 100
_MAX_COLUMNS = 8


def summarize_dataset(dataset: BaseDataset) -> dict[str, Any]:
    """The output of `fourierdg data --json`. A domain's `test` is its size as a target."""
    identical = [[dataset.samples[index].path for index in group] for group in dataset.find_duplicates(_CHECK_SIZE)]
    by_domain = {}
    by_class = {}
    for domain in dataset.domains:
        labels = {split: dataset.labels[dataset.get_indices(domain, split)] for split in ("train", "val", "test")}
        counts = {split: np.bincount(labels[split], minlength=len(dataset.classes)).tolist() for split in labels}
        by_domain[domain] = {split: sum(counts[split]) for split in counts}
        by_class[domain] = {name: {s: counts[s][label] for s in counts} for label, name in enumerate(dataset.classes)}
    return {
        "name": dataset.name,
        "classes": dataset.classes,
        "domains": by_domain,
        "by_class": by_class,
        "split": dataset.split,
        "official": dataset.official,
        "fingerprint": dataset.fingerprint,
        "identical": identical,
        "notes": dataset.notes,
    }


def _format_counts(counts: dict[str, int]) -> str:
    return " / ".join(map(str, counts.values()))


def build_overview_table(dataset: BaseDataset) -> TextTable:
    """The counts by class, domain and split, with notes. A large dataset has one row for each domain."""
    summary = summarize_dataset(dataset)
    split = SPLIT_DESCRIPTIONS[dataset.split]
    heading = f"{dataset.name}: {len(dataset.samples)} images, {split} (train / val / as a target)"
    groups = summary["identical"]
    notes = [*dataset.notes, f"groups of identical images across domains, classes or splits: {len(groups)}"]
    notes += [format_truncated_list(group, 4) for group in groups[:10]]
    if len(dataset.classes) <= _MAX_ROWS and len(dataset.domains) <= _MAX_COLUMNS:
        columns = summary["by_class"].values()
        rows = [[name, *(_format_counts(column[name]) for column in columns)] for name in dataset.classes]
        rows.append(["all", *map(_format_counts, summary["domains"].values())])
        return TextTable("", heading, ["class", *dataset.domains], rows, notes)
    rows = [[domain, _format_counts(counts)] for domain, counts in summary["domains"].items()][:_MAX_ROWS]
    notes.append(f"--json gives the counts of all {len(dataset.classes)} classes in all {len(dataset.domains)} domains")
    return TextTable("", heading, ["domain", "images"], rows, notes)


def _select_evenly(names: list[str], max_count: int) -> dict[int, str]:
    """Up to `max_count` evenly spaced names, by index."""
    return {index: sanitize_text(names[index]) for index in map(round, np.linspace(0, len(names) - 1, max_count))}


def create_contact_sheet(dataset: BaseDataset, max_count: int = 12, size: int = 96) -> Image.Image:
    """A labelled grid with one image for each of up to `max_count` domains (rows) and classes (columns)."""
    font = ImageFont.truetype(Path(matplotlib.get_data_path(), "fonts/ttf/DejaVuSans.ttf"), 13)
    domains = _select_evenly(dataset.domains, max_count)
    classes = _select_evenly(dataset.classes, max_count)
    left = int(max(font.getlength(name[:24]) for name in domains.values())) + 16
    top = 24
    step = size + 4
    sheet = Image.new("RGB", (left + step * len(classes), top + step * len(domains)), "white")
    draw = ImageDraw.Draw(sheet)
    for column, name in enumerate(classes.values()):
        draw.text((left + step * column + size / 2, top / 2), name[:12], "black", font, "mm")
    for row, (domain, name) in enumerate(domains.items()):
        draw.text((left - 8, top + step * row + size / 2), name[:24], "black", font, "rm")
        for column, label in enumerate(classes):
            if indices := np.flatnonzero((dataset.domain_ids == domain) & (dataset.labels == label)).tolist():
                pixels, _ = dataset.load_image(indices[len(indices) // 2], size)
                sheet.paste(Image.fromarray(pixels), (left + step * column, top + step * row))
    return sheet


def render_dataset_html(dataset: BaseDataset) -> str:
    """The overview table, followed by the contact sheet as an inline JPEG."""
    table = render_html(build_overview_table(dataset))
    jpeg = io.BytesIO()
    create_contact_sheet(dataset, size=72).save(jpeg, "JPEG", quality=85)
    return f'{table}<img alt="contact sheet" src="data:image/jpeg;base64,{base64.b64encode(jpeg.getvalue()).decode()}">'
