"""Training curves, embedding plots and image grids, as matplotlib figures that the caller can edit."""

__lazy_modules__ = ["seaborn"]

import io
import math
from collections.abc import Sequence
from itertools import cycle
from pathlib import Path
from typing import Any

import pandas as pd
import seaborn as sns
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from fourierdg.errors import InputError
from fourierdg.files import slugify
from fourierdg.plotting.style import COLUMN_WIDTH, MARKERS, move_legend_above, paper_style, plot_image
from fourierdg.validation import validate_choice


class PaperFigure(Figure):
    """A figure that applies `paper_style` when it is saved, and renders in a notebook without pyplot."""

    def savefig(self, *arguments: Any, **options: Any) -> None:
        with paper_style():
            super().savefig(*arguments, **options)

    def _repr_png_(self) -> bytes:
        buffer = io.BytesIO()
        self.savefig(buffer, format="png", dpi=130)
        return buffer.getvalue()


@paper_style()
def plot_history(history: pd.DataFrame, names: Sequence[str]) -> Figure:
    """One panel for each metric in `names`, with each method's mean over its targets and seeds."""
    for name in names:
        validate_choice("curve", name, dict.fromkeys(history["name"]))
    figure = PaperFigure((COLUMN_WIDTH, 0.6 + 1.3 * len(names)))
    axes = figure.subplots(len(names), sharex=True, squeeze=False)[:, 0]
    x_column = "step" if history["step"].notna().all() else "epoch"
    for axis, name in zip(axes, names, strict=True):
        for method, marker in zip(history["method"].unique(), cycle(MARKERS)):
            mean = history[(history["method"] == method) & (history["name"] == name)].groupby(x_column)["value"].mean()
            axis.plot(mean, marker=marker, markevery=max(1, len(mean) // 10), label=method)
        axis.set(ylabel=name.replace("_", " "))
    axes[-1].set(xlabel=x_column)
    axes[-1].xaxis.set_major_locator(MaxNLocator(integer=True))
    move_legend_above(figure, axes[0])
    return figure


def write_tensorboard(history: pd.DataFrame, log_directory: str | Path, run_id: str, slug: str = "") -> None:
    """Write one run's metrics to `log_directory/<slug>/<run_id>`, unless that exists. The default slug is the method's."""
    try:
        from tensorboard.summary import Writer  # noqa: PLC0415 (an optional dependency)
    except ImportError:
        raise InputError("TensorBoard is not installed: pip install tensorboard") from None
    run_directory = Path(log_directory).expanduser() / (slug or slugify(history["method"].iloc[0])) / run_id
    if not run_directory.exists():
        writer = Writer(str(run_directory))
        for row in history.to_dict("records"):
            writer.add_scalar(row["name"], row["value"], int(row["step"] or row["epoch"]))
        writer.close()


@paper_style()
def plot_embedding(points: pd.DataFrame) -> Figure:
    """Two scatter plots of the columns `x` and `y`: one coloured by `domain`, and one by `label`."""
    figure = PaperFigure((2 * COLUMN_WIDTH, 2.6))
    for axis, column, title in zip(figure.subplots(1, 2), ("domain", "label"), ("by domain", "by class"), strict=True):
        names = sorted(points[column].unique())
        colors = sns.color_palette("colorblind" if len(names) <= 10 else "husl", len(names))
        for name, color in zip(names, colors, strict=True):
            group = points[points[column] == name]
            axis.scatter(group.x, group.y, s=5, color=color, linewidths=0)
        axis.set(title=title, xticks=[], yticks=[])
        sns.despine(ax=axis, left=True, bottom=True)
        if len(names) <= 16:
            handles = list(axis.collections)
            axis.legend(handles, names, loc="center left", bbox_to_anchor=(1, 0.5), markerscale=2, handletextpad=0)
    return figure


@paper_style()
def plot_image_grid(images: Sequence[Any], titles: Sequence[str]) -> Figure:
    """A grid of images `[C, H, W]` in 0..1, each with its title."""
    column_count = min(8, len(images))
    row_count = math.ceil(len(images) / column_count)
    figure = PaperFigure((0.85 * column_count, 1.15 * row_count))
    for index, (image, title) in enumerate(zip(images, titles, strict=True)):
        plot_image(figure.add_subplot(row_count, column_count, index + 1), image, title)
    return figure
