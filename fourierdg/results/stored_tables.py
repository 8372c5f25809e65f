"""The tables of an output directory, by the names that they have in its report."""

from collections.abc import Sequence
from pathlib import Path

from fourierdg.files import REFERENCE_DIRECTORY
from fourierdg.results.naming import name_plans
from fourierdg.results.output_directory import OutputDirectory, read_catalogue_plans
from fourierdg.results.plans import ComparisonPlan, SelectionRule
from fourierdg.results.selection import RowResult, compute_row_results
from fourierdg.validation import validate_choice


class StoredTables:
    """The tables of an output directory and of the catalogue, by default those of the reference runs."""

    def __init__(self, output_directory: str | Path | None = None) -> None:
        self.directory = OutputDirectory(output_directory or REFERENCE_DIRECTORY)
        self.runs = self.directory.read_outcomes()
        self.artifacts = {artifact.key: artifact for artifact in self.directory.read_artifacts()}
        self.stale_reasons: dict[str, str] = {}  # by run id
        self.catalogue = read_catalogue_plans(self.runs)
        self.own_plans = self.directory.read_plans(self.runs)
        self.plans = self.name_plans(self.own_plans) | {plan.name: plan for plan in self.catalogue}

    def name_plans(self, plans: Sequence[ComparisonPlan]) -> dict[str, ComparisonPlan]:
        """`plans` by file names that nothing else in the report has."""
        reference = OutputDirectory(REFERENCE_DIRECTORY)
        reserved = ["claims", *self.artifacts, *(artifact.key for artifact in reference.read_artifacts())]
        reserved += [f"{plan.name}-verdicts" for plan in self.catalogue if plan.table.reduced]
        reserved += [f"reference-{plan.name}" for plan in reference.read_plans([])]
        return name_plans(plans, self.catalogue, reserved)

    def compute_rows(self, plan: ComparisonPlan, rule: SelectionRule | None = None) -> list[RowResult]:
        split_by_code = not self.directory.is_reference
        return compute_row_results(plan, self.runs, rule, self.stale_reasons, split_by_code, self.directory.root)

    def rows(self, name: str) -> list[RowResult]:
        """The rows of the table that has `name` in the report, under its first selection rule."""
        return self.compute_rows(self.plans[validate_choice("table", name, self.plans)])


def read_table(name: str, output_directory: str | Path | None = None) -> tuple[ComparisonPlan, list[RowResult]]:
    """The plan and the rows of a table in `output_directory`, or by default in the reference runs."""
    tables = StoredTables(output_directory)
    rows = tables.rows(name)  # validates `name`
    return tables.plans[name], rows
