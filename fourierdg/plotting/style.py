"""The style that all figures share, and saving them as PDF and PNG."""

__lazy_modules__ = ["seaborn"]

import math
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
import seaborn as sns
from matplotlib.figure import Figure
from matplotlib.text import Text

from fourierdg.files import write_atomically
from fourierdg.formatting import sanitize_text
from fourierdg.results.artifacts import Artifact
from fourierdg.results.selection import RowResult

COLUMN_WIDTH = 3.4  # inches: one column at most venues
MARKERS = "os^DvPX<>p"
CaptionedFigure = tuple[Figure, str] | None  # None if the records lack the figure's data
_RC_PARAMS: Any = {
    "font.family": "DejaVu Sans", "font.size": 8, "axes.titlesize": 8, "axes.labelsize": 8, "legend.fontsize": 7,
    "xtick.labelsize": 7, "ytick.labelsize": 7, "pdf.fonttype": 42, "text.parse_math": False, "legend.frameon": False,
    "axes.spines.top": False, "axes.spines.right": False, "figure.constrained_layout.use": True, "lines.markersize": 3.5,
}  # fmt: skip


@contextmanager
def paper_style() -> Iterator[None]:
    """Apply the style. Figures must be both created and saved in this context."""
    with (
        sns.axes_style("ticks"),
        sns.plotting_context("paper"),
        sns.color_palette("colorblind"),
        matplotlib.rc_context(_RC_PARAMS),
        warnings.catch_warnings(),
    ):
        warnings.filterwarnings("ignore", "Glyph .* missing")  # DejaVu Sans has no CJK glyphs
        yield


def save_figure(figure: Figure, stem: Path) -> Path:
    """Write `<stem>.png` and `<stem>.pdf`, and return the path of the PNG."""
    for text in figure.findobj(Text):
        text.set_text("\n".join(map(sanitize_text, text.get_text().split("\n"))))
    with paper_style():
        with write_atomically(Path(f"{stem}.png"), durable=False) as temporary_path:
            figure.savefig(temporary_path, format="png", dpi=250)
        figure.set_layout_engine("none")  # reuse the layout of the PNG
        with write_atomically(Path(f"{stem}.pdf"), durable=False) as temporary_path:
            figure.savefig(temporary_path, format="pdf", dpi=300, metadata={"CreationDate": None})
    return Path(f"{stem}.png")


def save_figure_artifact(
    figure: Figure, output_directory: str | Path, kind: str, dataset: str, title: str, caption: str
) -> Path:
    """Save a figure as an `Artifact`, which reports include, and return the path of its PNG."""
    artifact = Artifact(kind=kind, dataset=dataset, title=f"{title}, on {dataset}", notes=[caption])
    return save_figure(figure, artifact.save(output_directory).with_suffix(""))


def plot_rows(plot: Callable[[Sequence[RowResult]], CaptionedFigure], rows: Sequence[RowResult]) -> CaptionedFigure:
    """Call `plot` with the table rows that have records of the current code version."""
    current_rows = [row for row in rows if row.records and not row.code_version_index]
    with paper_style():
        result = plot(current_rows) if current_rows else None
        if not result:
            return None
        figure, caption = result
        if rows[0].rule != "source":  # inside the figure, which is also used without its caption
            figure.supxlabel(f"{rows[0].rule} selection", size=7, style="italic")
    if any(row.missing_count for row in rows if not row.code_version_index):
        caption += " Some runs are missing."
    return figure, caption


def move_legend_above(figure: Figure, axis: Any, max_columns: int = 3) -> None:
    """Move the legend of `axis` above the figure, in as many columns as fit."""
    handles, labels = axis.get_legend_handles_labels()
    if axis.get_legend():
        axis.get_legend().remove()
    max_columns = max(1, min(max_columns, 48 // (max(map(len, labels), default=0) + 5)))  # 48 characters per row
    column_count = math.ceil(len(labels) / math.ceil(len(labels) / max_columns))  # balances the rows
    figure.legend(handles, labels, loc="outside upper center", ncols=column_count, columnspacing=1.2, handletextpad=0.4)


def plot_image(axis: Any, image: Any, title: str = "", label: str = "", outline: bool = False) -> None:
    """Plot an image `[C, H, W]` in 0..1, with `title` above it and `label` to its left."""
    pixels = np.array(image.tolist()).transpose(1, 2, 0).clip(0, 1)
    axis.imshow(np.broadcast_to(pixels, (*pixels.shape[:2], 3)), interpolation="nearest")
    axis.set(xticks=[], yticks=[])
    axis.set_title(title, size=7, pad=3)
    axis.set_ylabel(label, size=6.5, labelpad=2)
    for spine in axis.spines.values():
        spine.set(visible=True, color="C1" if outline else "0.75", linewidth=2.5 if outline else 0.4)
