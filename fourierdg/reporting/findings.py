"""Markdown on the reference runs' tables and verdicts, for the notebooks."""

from pathlib import Path

from fourierdg.formatting import format_count
from fourierdg.reporting.formats import escape_markdown, render_markdown
from fourierdg.reporting.papers import build_claims
from fourierdg.reporting.summary import compare_with_baseline, describe_claim, describe_rows
from fourierdg.reporting.tables import text_table
from fourierdg.results.plans import ComparisonPlan
from fourierdg.results.published import get_comparable_table
from fourierdg.results.records import RunRecord
from fourierdg.results.selection import RowResult
from fourierdg.results.stored_tables import StoredTables
from fourierdg.text_table import TextTable


def _render_instructions(plan: ComparisonPlan, rows: list[RowResult], command: str) -> str:
    text = f"**To run it:** `{command or f'make reproduce STUDY={plan.study or plan.name}'}`."
    if plan.cost:
        run_count, _, duration = plan.cost.partition(", ~")
        time_clause = f", which we estimate at {duration} on one H100" if duration else ""
        text += f" The whole table is {run_count}{time_clause}."
    records = {run.id: run for row in rows for run in row.runs if isinstance(run, RunRecord)}  # rows can share runs
    if records:
        minutes = sum(record.seconds for record in records.values()) / 60
        devices = escape_markdown(" and ".join(sorted({record.device for record in records.values()})))
        text += f" Our {format_count(len(records), 'finished run')} took {minutes:.0f} min in all, on {devices}."
    return text


def _render_compact_table(plan: ComparisonPlan, results: list[RowResult]) -> str:
    """Render without quoted methods, rows that have no runs and empty columns, and with the notes collapsed."""
    table = text_table(plan, {"ours" if get_comparable_table(plan) else "": results})
    rows = [row for index, row in enumerate(table.rows) if index not in table.muted_rows]
    if not rows:
        return ""
    columns = [column for column in range(len(table.header)) if any(row[column] for row in rows)]
    header, *rows = [[row[column] for column in columns] for row in [table.header, *rows]]
    grid = render_markdown(TextTable("", "", header, rows, text_columns=table.text_columns))
    notes = "\n".join(f"- {escape_markdown(note)}" for note in table.notes)
    return f"{grid}\n\n<details><summary>The protocol, and notes on this table</summary>\n\n{notes}\n\n</details>"


class Findings(StoredTables):
    """The tables of the reference runs, or of another output directory, with the conclusions that they support."""

    def __init__(self, output_directory: str | Path | None = None) -> None:
        super().__init__(output_directory)
        self.claims = list(build_claims({plan.name: plan for plan in self.catalogue}))

    def _render_conclusions(self, name: str, rows: list[RowResult]) -> str:
        if not any(row.runs for row in rows):
            return "**We have not run this,** so we can neither confirm it nor refute it."
        results = [claim.measure(rows) for claim in self.claims if claim.table == name]
        if not results:
            results = [compare_with_baseline(row, rows[0]) for row in rows[1:] if not row.code_version_index]
        sentences = [escape_markdown(sentence) for sentence in describe_rows(self.plans[name], rows)]
        sentences += [describe_claim(result, markdown=True) for result in results if result.difference]
        if untested := "; ".join(result.text for result in results if not result.difference):
            sentences.append(f"These runs can't test: {escape_markdown(untested)}.")
        return "**What we may conclude:**\n\n" + "\n".join(f"- {sentence}" for sentence in sentences)

    def tell(self, name: str, command: str = "", table: bool = True) -> str:
        """Markdown for the table `name`: its numbers (if `table`), the conclusions, and the command that trains it.

        Pass `command` for a table outside the catalogue, which has no plan until it has runs.
        """
        if command and name not in self.plans:
            return f"We have no runs of this yet. **To run it:** `{command}`."
        plan = self.plans[name]
        rows = self.rows(name)
        grid = _render_compact_table(plan, rows) if table else ""
        blocks = [grid, self._render_conclusions(name, rows), _render_instructions(plan, rows, command)]
        return "\n\n".join(blocks).strip()

    def verdicts(self, paper: str) -> str:
        """Markdown for the verdicts on the claims of the tables whose names start with `paper`."""
        results = [claim.measure(self.rows(claim.table)) for claim in self.claims if claim.table.startswith(paper)]
        lines = [f"- {describe_claim(result, markdown=True)}" for result in results if result.difference]
        tested = f"our full-size runs test {len(lines) or 'none'} of them"
        return "\n".join([f"We can check {len(results)} claims against records, and {tested}.", "", *lines])

    def render_method_summary(self, method: str, titles: dict[str, str]) -> str:
        """Markdown that compares `method` with the baseline in each table that has runs. `titles` is keyed by name."""
        lines = []
        for name, title in titles.items():
            if name in self.plans:
                baseline, *others = self.rows(name)
                row = next(row for row in others if row.row.method == method)
                sentences = [escape_markdown(sentence) for sentence in describe_rows(self.plans[name], [row])]
                result = compare_with_baseline(row, baseline)
                if result.difference:
                    sentences.append(describe_claim(result, markdown=True))
                if sentences:
                    lines.append(f"- *{title}.* {' '.join(sentences)}")
        return "\n".join(lines)
