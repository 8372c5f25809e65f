"""Formats a `ResultTable` as a `TextTable`."""

import re
from collections.abc import Iterator
from itertools import accumulate

from fourierdg.reporting.notes import describe_plan, describe_runs
from fourierdg.results.naming import assign_slugs, get_domain_titles, get_table_key
from fourierdg.results.plans import ComparisonPlan, SelectionRule
from fourierdg.results.selection import RowResult
from fourierdg.results.statistics import Estimate
from fourierdg.results.table import ResultTable
from fourierdg.text_table import Number, TextTable

_RULE_NOTES = {
    "source": "Epochs and hyperparameters are selected on source validation.",
    "leave-one-out": "Epochs and hyperparameters are selected by holding out each source in turn.",
    "oracle": "ORACLE: hyperparameters are selected on the target, at the last epoch. This is not a fair result.",
}


def _format_cell(cell: Estimate | str, seed_count: int | None) -> Number | str:
    if isinstance(cell, str):
        return cell
    if seed_count is None:  # a published number, with the spread as printed
        return Number(cell.mean, suffix=f" ({cell.deviation:g})" if cell.deviation else "")
    return Number(
        cell.mean, cell.deviation, suffix="" if cell.sample_count == seed_count else f" (n={cell.sample_count})"
    )


def _add_numbers(table: TextTable, result_table: ResultTable) -> None:
    """Add every number of `result_table`, unrounded, to the CSV rows and the macros of `table`."""
    plan = result_table.plan
    summary_columns = ["average", "difference"]
    domain_slugs = assign_slugs([*plan.all_domains, *plan.domains], summary_columns)
    slugs = [*(domain_slugs[domain] for domain in plan.domains), *summary_columns]
    titles = [*get_domain_titles(plan.domains), *summary_columns]
    for row in result_table.rows:
        row_slug = assign_slugs(other.name for other in result_table.rows if other.origin == row.origin)[row.name]
        for title, slug, cell in zip(titles, slugs, [*row.cells, row.difference], strict=True):
            if isinstance(cell, Estimate):
                fields = {"method": row.label, "origin": row.origin, "column": title, "mean": cell.mean}
                spreads = {"interval": cell.ci_half_width, "seeds": cell.sample_count or None}
                table.numeric_rows.append(fields | spreads | {"deviation": cell.deviation})
                macro = "/".join(filter(None, [row_slug, row.origin, slug]))
                values = {"": cell.mean, "/deviation": cell.deviation, "/interval": cell.ci_half_width}
                table.macros |= {macro + suffix: value for suffix, value in values.items() if value is not None}


def format_table_title(plan: ComparisonPlan, rule: SelectionRule) -> str:
    """A table's title, with its dataset, its backbone, and any other rule than `source`."""
    title = plan.table.title if plan.table.title.endswith(("?", ".", "!")) else f"{plan.table.title}:"
    backbone = re.sub(r"own:(\w+)-\w+", r"\1", plan.format_setting("backbone"))  # the notes give a module's full name
    title += f" {plan.dataset_title}, {backbone}"
    if plan.changes or plan.table.reduced:
        title += " (reduced)"
    return title if rule == "source" else f"{title} ({rule} selection)"


def _build_legend(table: ResultTable) -> Iterator[str]:
    single_source = table.plan.table.single_source
    domains = "the other domains, after training on that one" if single_source else "the held-out domain"
    spreads = "mean ± standard deviation over seeds. Δ is paired by seed, ± its 95% interval"
    yield f"Accuracy in percent on {domains}: {spreads}. {_RULE_NOTES[table.rule]}"
    differences = [row.difference for row in table.rows if row.difference]
    if any(difference.sample_count > 1 and difference.ci_half_width is None for difference in differences):
        yield "A Δ that is the same in every seed has no interval."
    if any(row.origin == "published" for row in table.rows):
        yield "Quoted rows are other methods' numbers as this paper prints them, with any spread in brackets."
    yield from dict.fromkeys(table.ensemble_notes)


def text_table(plan: ComparisonPlan, results: dict[str, list[RowResult]], name: str = "") -> TextTable:
    """A plan's table under its rows' rule. `results` maps each origin to its rows; the origin "" omits that column.

    `name` is the plan's name in the report, if that is not `plan.name`.
    """
    result_table = ResultTable(plan, results)
    text_header = ["Method"] if "" in results else ["Method", "Origin"]
    header = [
        *text_header,
        "Seeds",
        *get_domain_titles(plan.domains),
        "Average",
        f"Δ {result_table.baseline.row.label}",
    ]
    key = get_table_key(name or plan.name, result_table.rule)
    table = TextTable(key, format_table_title(plan, result_table.rule), header, text_columns=len(text_header))

    if len({row.origin for row in result_table.rows}) > 1:
        boundaries = list(accumulate(len(group) for group in result_table.groups[:-1]))
        table.separator_rows = set(boundaries[:1] if plan.quoted else boundaries)
    for index, row in enumerate(result_table.rows):
        if row.origin == "quoted" or (row.result and not row.result.runs):
            table.muted_rows.add(index)
        label = f"{row.label} †" if row.result and row.result.staleness_warnings else row.label
        cells: list[Number | str] = [label] if "" in results else [label, row.origin]
        cells.append("" if row.seed_count is None else str(row.seed_count))
        cells += [_format_cell(cell, row.seed_count) for cell in row.cells]
        cells.append(row.difference.format_difference() if row.difference else "")
        table.add_row(cells)
    table.collapsible_columns = set(range(len(text_header), len(header) - 2))  # the seeds and the domains
    table.bold_cells = {(index, len(text_header) + 1 + column) for index, column in result_table.find_best_cells()}
    _add_numbers(table, result_table)

    table.notes = [*_build_legend(result_table), *describe_plan(plan)]
    for origin, row_results in results.items():
        if any(result.runs for result in row_results):
            prefix = f"{origin.capitalize()}: " if origin and len(results) > 1 else ""
            table.notes += [prefix + note for note in describe_runs(plan, row_results)]
    return table
