"""The result table: a plan's published and measured accuracies under one selection rule, as numbers."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from statistics import fmean
from typing import get_args

from fourierdg.errors import InputError
from fourierdg.results.ensembles import compute_ensemble
from fourierdg.results.naming import reserve_name
from fourierdg.results.plans import ComparisonPlan, SelectionRule
from fourierdg.results.published import get_comparable_table, get_published_table
from fourierdg.results.selection import RowResult
from fourierdg.results.statistics import Estimate


@dataclass
class TableRow:
    """One row of a table. A cell without a number has the reason: "not run", "incomplete" or "diverged"."""

    label: str
    name: str  # in macros: the label without the marks that the table's key or notes give
    origin: str  # "quoted", "published", or whose runs these are
    cells: list[Estimate | str]  # for each domain, and then the average over the seeds that have every domain
    seed_count: int | None = None  # None in a published row
    difference: Estimate | None = None  # from the first row, paired by seed
    result: RowResult | None = None  # None in a published row and in an ensemble


class ResultTable:
    """`results`, which maps each origin to its rows, with the published rows and the ensembles that `plan` requests."""

    def __init__(self, plan: ComparisonPlan, results: dict[str, list[RowResult]]) -> None:
        self.plan = plan
        self.results = results
        self.baseline = next(iter(results.values()))[0]
        self.rule = self.baseline.rule
        self.ensemble_notes: list[str] = []
        self._used_labels = {origin: {row.label for row in rows} for origin, rows in results.items()}
        self.groups = [group for group in self._build_groups() if group]
        self.rows = [row for group in self.groups for row in group]

    def _build_groups(self) -> Iterator[list[TableRow]]:
        """The quoted methods, and then each method with a row from each origin."""
        published = get_comparable_table(self.plan)
        trained = [method.published for method in self.plan.table.rows]
        yield [self._build_published_row(name, "quoted", published[name]) for name in published if name not in trained]
        yield list(self._build_quoted_rows())
        for row_index, method in enumerate(self.plan.table.rows):
            group = []
            if method.published in published:
                group.append(self._build_published_row(method.label, "published", published[method.published]))
            for origin, rows in self.results.items():
                for result in rows:
                    if result.row_index == row_index:
                        group.append(_build_measured_row(result, rows[0], origin))
                        group += self._build_ensemble_rows(result, origin)
            yield group

    def _build_published_row(self, name: str, origin: str, accuracies: dict[str, Estimate]) -> TableRow:
        if origin == "quoted" and "" in self.results:  # the table has no column of origins
            name = reserve_name(f"{name} (quoted)", self._used_labels[""])
        cells = [accuracies.get(column, "") for column in [*self.plan.domains, "average"]]
        return TableRow(f"{name} (oracle)" if self.rule == "oracle" else name, name, origin, cells)

    def _build_quoted_rows(self) -> Iterator[TableRow]:
        """The published rows that `plan.table.quote` requests, averaged over the plan's domains."""
        plan = self.plan
        if not plan.quoted:
            return
        paper, table, backbone = plan.quoted
        if table in get_args(SelectionRule):  # the paper has one table for each rule
            table = self.rule
        elif self.rule != "source":
            return
        for name, accuracies in get_published_table(paper, table, backbone, plan.dataset).items():
            if len(plan.domains) < len(plan.all_domains):
                average = Estimate(fmean(accuracies[domain].mean for domain in plan.domains))
                accuracies = accuracies | {"average": average}
            if isinstance(plan.table.quote, bool) or name in plan.table.quote:
                yield self._build_published_row(name, "quoted", accuracies)

    def _build_ensemble_rows(self, result: RowResult, origin: str) -> Iterator[TableRow]:
        """The ensemble of the seeds that have every domain, if there is one. Only `source` selects the stored epoch."""
        seeds = result.by_seed()
        if not self.plan.table.ensemble or self.rule != "source" or len(seeds) < 2:
            return
        members = [[result.records[domain, seed] for seed in seeds] for domain in result.domains]
        try:
            ensembles = [compute_ensemble(records, result.root) for records in members]
        except InputError as error:
            reason = str(error).replace(f"{result.root}/", "")
            self.ensemble_notes.append(f"{result.label} has no ensemble, because {reason}.")
            return
        label = name = reserve_name(f"{result.label}, ensemble", self._used_labels[origin])
        self.ensemble_notes.append("An ensemble averages its seeds' class probabilities, so it is several models.")
        if any(ensemble.is_top_k for ensemble in ensembles):
            label = reserve_name(f"{name} (top 3)", self._used_labels[origin])
            self.ensemble_notes.append("Top 3: only each run's three highest probabilities are stored and averaged.")
        if any(ensemble.is_subset for ensemble in ensembles):
            counts = [f"{item.image_count} of {domain}" for domain, item in zip(result.domains, ensembles, strict=True)]
            self.ensemble_notes.append(f"{label} uses the images common to all its seeds: {', '.join(counts)}.")
        accuracies = [ensemble.accuracy for ensemble in ensembles]
        means = [*accuracies, fmean(accuracies)]
        yield TableRow(label, name, origin, [Estimate(mean, sample_count=len(seeds)) for mean in means], len(seeds))

    def find_best_cells(self) -> Iterator[tuple[int, int]]:
        """The (row, cell) indices of the highest mean of the current code, for each origin and column.

        That row must have every seed of the column, and so must at least one other.
        """
        entries = defaultdict(list)
        for index, row in enumerate(self.rows):
            if row.result and not row.result.code_version_index:
                samples = [*map(row.result.get_accuracies, self.plan.domains), row.result.by_seed()]
                for column, (cell, sample) in enumerate(zip(row.cells, samples, strict=True)):
                    if isinstance(cell, Estimate):
                        entries[row.origin, column].append((index, round(cell.mean, 2), set(sample)))
        for (_, column), column_entries in entries.items():
            all_seeds = set().union(*(seeds for *_, seeds in column_entries))
            best_mean = max(mean for _, mean, _ in column_entries)
            comparable = {index: mean for index, mean, seeds in column_entries if seeds == all_seeds}
            if len(comparable) > 1:
                yield from ((index, column) for index, mean in comparable.items() if mean == best_mean)


def _build_measured_row(result: RowResult, baseline: RowResult, origin: str) -> TableRow:
    cells: list[Estimate | str] = [*("" for _ in result.domains), "not run"]
    if result.runs:
        diverged = {domain: "diverged" for domain, _ in result.diverged}
        cells = [result.estimate_domain(domain) or diverged.get(domain, "not run") for domain in result.domains]
        cells.append(result.estimate_average() or ("diverged" if diverged else "incomplete"))
    difference = None if result is baseline else result.estimate_difference(baseline)
    return TableRow(result.label, result.label, origin, cells, len(result.by_seed()), difference, result)
