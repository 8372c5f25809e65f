"""Rebuild what is derived from the reference runs: catalogue.json, the report, and the README's tables.

With --catalogue, rebuild only catalogue.json, which every report reads.
"""

import json
import re
import sys
from collections import Counter

from fourierdg.files import CHECKOUT_DIRECTORY, REFERENCE_DIRECTORY, write_text
from fourierdg.provenance.staleness import STALE, find_stale_runs
from fourierdg.reporting.claims import evaluate_claim
from fourierdg.reporting.formats import render_markdown
from fourierdg.reporting.report import report
from fourierdg.results.output_directory import OutputDirectory
from fourierdg.results.published import get_comparable_table
from fourierdg.results.selection import RowResult
from fourierdg.results.stored_tables import read_table
from fourierdg.studies.cost import build_catalogue
from fourierdg.text_table import TextTable

# The table and the row of each paper's main result.
HEADLINES = [("mgfa-pacs-resnet18", "MGFA, γ₀ = 1"), ("sam-pacs", "SAM")]


def render_catalogue() -> str:
    plans = [json.dumps(plan.model_dump(mode="json", exclude_defaults=True)) for plan in build_catalogue()]
    return "[\n" + ",\n".join(plans) + "\n]\n"


def format_average(row: RowResult, stale_ids: set[str]) -> str:
    """The row's average, or else how many targets its most advanced seed has."""
    suffix = " (stale)" if any(run.id in stale_ids for run in row.runs) else ""
    if average := row.estimate_average():
        return average.text() + suffix
    target_count = max(Counter(seed for _, seed in row.accuracy).values(), default=0)
    return f"{target_count} of {len(row.domains)} targets run{suffix}" if target_count else "not run"


def build_paper_tables(stale_ids: set[str]) -> list[TextTable]:
    """Each paper's main row with its published average, and then a table by target for each that has runs."""
    header = ["Method", "Data", "Hardware", "Seeds", "Published", "Ours", "Published baseline", "Our baseline"]
    averages = TextTable("", "", header, text_columns=3)
    target_tables = []
    for name, label in HEADLINES:
        plan, rows = read_table(name)
        baseline = rows[0]
        row = next(row for row in rows if row.label == label)
        method = row.row.method.upper()
        published = get_comparable_table(plan)
        averages.rows.append(
            [
                label,
                f"{plan.dataset_title}, {plan.format_setting('backbone')}",
                ", ".join(sorted({record.device for record in row.records.values()})),
                str(len(row.by_seed() or {seed for _, seed in row.records})),
                published[method]["average"].text(),
                format_average(row, stale_ids),
                published[baseline.row.published]["average"].text(),
                format_average(baseline, stale_ids),
            ]
        )
        if row.records:
            accuracies = [row.estimate_domain(domain) for domain in plan.domains]
            table = TextTable("", "", [f"{method} by target", *plan.domains])
            table.rows.append(["Published", *(f"{published[method][domain].mean:.2f}" for domain in plan.domains)])
            table.rows.append(["Ours", *(accuracy.text() if accuracy else "not run" for accuracy in accuracies)])
            target_tables.append(table)
    return [averages, *target_tables]


def build_laptop_table(stale_ids: set[str]) -> TextTable:
    """The studies that a laptop can run."""
    header = ["Study", "Method", "Seeds", "Average", "Δ baseline", "Beats the baseline"]
    table = TextTable("", "", header, text_columns=2)
    for name, title in [("pacs-small", "pacs-small (reduced)"), ("demo", "demo")]:
        _, rows = read_table(name)
        for row in rows:
            is_baseline = row is rows[0]
            cells = [title if is_baseline else "", row.label, str(len(row.by_seed())), format_average(row, stale_ids)]
            gain = None if is_baseline else row.estimate_difference(rows[0])
            cells += [str(gain.format_difference()), evaluate_claim(gain)] if gain else ["", ""]
            table.rows.append(cells)
    return table


def render_headline() -> str:
    """The README's tables, as Markdown."""
    directory = OutputDirectory(REFERENCE_DIRECTORY)
    stale_reasons = find_stale_runs(directory, directory.read_outcomes())
    stale_ids = {run_id for run_id, reason in stale_reasons.items() if reason == STALE}
    return "\n\n".join(map(render_markdown, [*build_paper_tables(stale_ids), build_laptop_table(stale_ids)]))


def main() -> None:
    write_text(REFERENCE_DIRECTORY / "catalogue.json", render_catalogue())
    if "--catalogue" not in sys.argv:
        print(f"Report: {report(REFERENCE_DIRECTORY)}")
        readme = CHECKOUT_DIRECTORY / "README.md"
        pattern = r"(?s)(?<=<!-- headline -->\n).*(?=<!-- /headline -->)"
        write_text(readme, re.sub(pattern, lambda _: render_headline() + "\n", readme.read_text(encoding="utf-8")))


if __name__ == "__main__":
    main()
