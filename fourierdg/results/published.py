"""Published accuracies, read from `assets/published.csv` and `assets/domainbed.csv`."""

import csv
import functools
from statistics import fmean

from fourierdg.files import get_resource_path
from fourierdg.results.plans import ComparisonPlan
from fourierdg.results.statistics import Estimate


@functools.cache
def read_published_cells() -> list[dict[str, str]]:
    """Every published accuracy, as a CSV row."""
    cells: list[dict[str, str]] = []
    for name in ("published", "domainbed"):
        with get_resource_path(f"assets/{name}.csv").open(encoding="utf-8", newline="") as file:
            cells += csv.DictReader(file)
    return cells


@functools.cache
def get_published_table(paper: str, table: str, backbone: str, dataset: str) -> dict[str, dict[str, Estimate]]:
    """A paper's accuracies by method and domain. "average" is computed where the paper prints none."""
    rows: dict[str, dict[str, Estimate]] = {}
    for cell in read_published_cells():
        if (cell["paper"], cell["table"], cell["backbone"], cell["dataset"]) == (paper, table, backbone, dataset):
            accuracy = Estimate(float(cell["accuracy"]), deviation=float(cell["spread"]) if cell["spread"] else None)
            rows.setdefault(cell["method"], {})[cell["domain"]] = accuracy
    return {name: {"average": Estimate(fmean(cell.mean for cell in row.values()))} | row for name, row in rows.items()}


def get_comparable_table(plan: ComparisonPlan) -> dict[str, dict[str, Estimate]]:
    """The published table that `plan` reproduces. It is empty unless the plan is from the catalogue."""
    if not plan.table.published or plan.data_fingerprint:
        return {}
    return get_published_table(*plan.table.published, plan.dataset)
