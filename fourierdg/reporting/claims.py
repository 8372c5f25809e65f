"""Claims as quantities that run records can estimate, and verdicts from their confidence intervals."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from enum import StrEnum
from typing import Any

from fourierdg.results.selection import Metric, RowResult
from fourierdg.results.statistics import TOLERANCE, Estimate
from fourierdg.text_table import Number, TextTable


class Verdict(StrEnum):
    """The outcome of testing a claim. The values are public in `claims.csv`."""

    SUPPORTED = "holds"
    REFUTED = "doesn't hold"
    NOT_SIGNIFICANT = "can't be told apart"
    TOO_FEW_SEEDS = "too few seeds"
    UNTESTED = "not run"


def evaluate_claim(difference: Estimate | None, margin: float | None = None) -> Verdict:
    """Test whether the whole interval of `difference` is above 0, or with a `margin`, within that of 0.

    A difference that is the same in every seed has no interval, and the sign test decides.
    """
    if difference is None:
        return Verdict.UNTESTED
    slack = difference.mean if margin is None else margin - abs(difference.mean)
    if difference.ci_half_width is None:
        p_value = replace(difference, mean=slack).compute_p_value()
        if p_value is None or 0.05 <= p_value < 1:
            return Verdict.TOO_FEW_SEEDS
    if abs(slack) <= (difference.ci_half_width or TOLERANCE):
        return Verdict.NOT_SIGNIFICANT
    return Verdict.SUPPORTED if slack > 0 else Verdict.REFUTED


@dataclass(frozen=True)
class ClaimResult:
    """The text of a claim, and the difference that was measured for it."""

    text: str
    difference: Estimate | None
    margin: float | None = None
    is_stale: bool = False

    @property
    def verdict(self) -> Verdict:
        return evaluate_claim(self.difference, self.margin)

    def format_cell(self) -> Number | str:
        if self.difference is None:
            return self.verdict.value
        marker = " †" if self.is_stale else ""
        return self.difference.format_difference(f"{self.verdict} (", f", n={self.difference.sample_count}){marker}")

    def build_csv_fields(self, origin: str) -> dict[str, Any]:
        """The verdict under `origin`, and its unrounded numbers in columns that start with `origin`."""
        values = vars(self.difference) if self.difference else {}
        names = {"difference": "mean", "interval": "ci_half_width", "seeds": "sample_count"}
        numbers = {f"{origin} {column}": values.get(name) for column, name in names.items()}
        return {origin: self.verdict.value, **numbers, f"{origin} stale": self.is_stale}


@dataclass(frozen=True)
class Claim:
    """In `table`, the row `label` exceeds `baseline`, or with a `margin`, is within that of it."""

    text: str
    table: str
    label: str
    baseline: str | float = "Baseline"  # another row's label, or a constant
    metric: Metric | None = None  # the accuracy by default
    margin: float | None = None

    def measure(self, rows: list[RowResult]) -> ClaimResult:
        """Estimate the difference from the `rows` of the claim's table."""
        rows_by_label = {row.label: row for row in rows}
        baseline = rows_by_label[self.baseline] if isinstance(self.baseline, str) else self.baseline
        difference = rows_by_label[self.label].estimate_difference(baseline, self.metric)
        is_stale = difference is not None and any(row.staleness_warnings for row in rows)
        return ClaimResult(self.text, difference, self.margin, is_stale)


def build_verdict_table(key: str, title: str, origins: Iterable[str], rows: list[list[ClaimResult]]) -> TextTable:
    """A table of `rows`, each of which has one claim's result from each of `origins`."""
    header = ["Claim", *map(str.capitalize, origins)]
    notes = [
        "In brackets: the difference in points, its 95% interval and the number of seeds. A claim holds when the "
        "whole interval agrees with it, and one seed gives no interval. Margins are ours, and the intervals are not "
        "corrected for multiple comparisons."
    ]
    if any(result.is_stale for row in rows for result in row):
        notes.append("† From a table with runs that may be stale.")
    table = TextTable(key, title, header, notes=notes, text_columns=len(header))
    for row in rows:
        table.add_row([row[0].text, *(result.format_cell() for result in row)])
        table.numeric_rows.append({"Claim": row[0].text})
        for origin, result in zip(header[1:], row, strict=True):
            table.numeric_rows[-1] |= result.build_csv_fields(origin)
    return table
