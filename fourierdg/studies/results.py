"""What `leave_one_out` and `reproduce` return: the execution status, the tables, and the analysis of the runs."""

from dataclasses import dataclass, field
from html import escape
from pathlib import Path

import pandas as pd
from matplotlib.figure import Figure

from fourierdg.data.dataset import Dataset
from fourierdg.errors import InputError, RunFailed
from fourierdg.files import format_path
from fourierdg.formatting import format_count, format_list_warning
from fourierdg.inference.analysis import Analysis
from fourierdg.plotting import plots
from fourierdg.reporting.formats import render_latex
from fourierdg.reporting.tables import text_table
from fourierdg.results.dataframes import collect_histories, compute_class_accuracies, compute_paired_test
from fourierdg.results.naming import assign_slugs
from fourierdg.results.output_directory import OutputDirectory
from fourierdg.results.plans import ComparisonPlan, SelectionRule
from fourierdg.results.records import RunOutcome, RunRecord
from fourierdg.results.selection import RowResult, compute_row_results
from fourierdg.studies.cost import format_total_time
from fourierdg.studies.jobs import Job
from fourierdg.text_table import TextTable, render_html, render_text
from fourierdg.validation import validate_choice

RESUME_HINT = "Stopped before the end. Running the same again resumes from here."


@dataclass(kw_only=True, repr=False)
class StudyStatus:
    """Which jobs are done, pending or failed, and why the call ended."""

    folder: OutputDirectory
    done: list[Job] = field(default_factory=list)
    left: list[tuple[Job, float | None]] = field(default_factory=list)  # with the expected seconds, if known
    failures: dict[str, str] = field(default_factory=dict)  # the error of each failed run or notebook
    missing_data: dict[str, str] = field(default_factory=dict)
    report: Path | None = None
    hint: str = ""  # the study's suggestion of what to run next
    stopped: bool = False
    signal: int = 0
    is_planned: bool = True  # False if the call stopped while it loaded the data or planned the jobs

    def check(self) -> None:
        """Raise `RunFailed` if any run or notebook failed."""
        if self.failures:
            raise RunFailed("; ".join(f"{name}: {error}" for name, error in self.failures.items()))

    def _format_status(self) -> list[str]:
        if not self.is_planned:
            return ["Stopped while loading the data and planning the runs. Nothing was trained; allow more time."]
        lines = [f"Not run, for lack of {name}: {error}" for name, error in self.missing_data.items()]
        for error in dict.fromkeys(self.failures.values()):
            names = [name for name in self.failures if self.failures[name] == error]
            lines += [*format_list_warning("Failed", names), f"  {error}"]
        lines.append(f"{format_count(len(self.done), 'run')} done, {len(self.left)} left")
        if self.left:
            lines[-1] += f" (time for one worker here: {format_total_time([seconds for _, seconds in self.left])})"
        if self.done:
            lines[-1] += f". Saved in {format_path(self.folder.root)}"
        if self.stopped:
            lines.append(RESUME_HINT)
        if self.report:
            lines.append(f"Report: {format_path(self.report)}")
        return lines


@dataclass(kw_only=True, repr=False)
class StudyTables:
    """A study's records, arranged as its tables."""

    folder: OutputDirectory
    plans: list[ComparisonPlan]
    runs: list[RunOutcome]  # finished or diverged, including those of previous code versions

    def rows(self, table: int = 0, rule: SelectionRule | None = None) -> list[RowResult]:
        """The numeric rows of the table with this index, under `rule` or else its first selection rule."""
        plan = self.plans[table]
        if rule:
            validate_choice("rule", rule, plan.table.rules)
        return compute_row_results(plan, self.runs, rule, root=self.folder.root)

    def _get_labelled_records(self) -> list[tuple[str, RunRecord]]:
        records = {}
        for row in [row for index in range(len(self.plans)) for row in self.rows(index) if not row.code_version_index]:
            for runs in row.candidate_runs:
                for run in sorted(runs.values(), key=lambda run: [name or "" for name in run.key[:3]] + [run.key.seed]):
                    if isinstance(run, RunRecord):
                        records[row.row.label, row.row_index, run.id] = run
        return [(label, record) for (label, *_), record in records.items()]

    @property
    def records(self) -> list[RunRecord]:
        """The finished runs of the current code version, row by row."""
        return [record for _, record in self._get_labelled_records()]

    @property
    def frame(self) -> pd.DataFrame:
        """One line for each run, under its table row's label, with the hyperparameters that vary."""
        fields = ["target_accuracy", "balanced_accuracy", "val_accuracy", "selected_epoch", "seconds", "id"]
        labelled = self._get_labelled_records()
        varied = [key for plan in self.plans for row in plan.table.rows for key in row.grid] + ["source", "holdout"]
        varied += [key for plan in self.plans for key in plan.get_searched_settings()]
        varied = [key for key in dict.fromkeys(varied) if any(run.spec.get(key) is not None for _, run in labelled)]
        rows = [run.spec | {name: run[name] for name in fields} | {"method": label} for label, run in labelled]
        return pd.DataFrame(rows, columns=["method", "target", "seed", *fields, *varied])

    @property
    def tables(self) -> list[TextTable]:
        """Each table under each selection rule. After a code edit, a row is followed by its previous version."""
        tables = []
        for index, plan in enumerate(self.plans):
            for rule in dict.fromkeys(plan.table.rules):
                rows = [row for row in self.rows(index, rule) if row.code_version_index <= 1]
                if any(row.runs for row in rows):
                    tables.append(text_table(plan, {"": rows}))
        return tables

    def latex(self) -> str:
        """The tables as LaTeX."""
        return "\n".join(map(render_latex, self.tables))


@dataclass(kw_only=True, repr=False)
class StudyAnalysis(StudyTables):
    """Statistics and plots of the runs behind the first table, under its first selection rule."""

    datasets: dict[str | None, Dataset]

    def _get_current_rows(self, rule: SelectionRule | None = None) -> dict[str, RowResult]:
        rows = self.rows(0, rule) if self.plans else []
        current_rows = {row.row.label: row for row in rows if row.records and not row.code_version_index}
        if not current_rows:
            raise InputError("no row has a finished run yet")
        return current_rows

    def compare(self, a: str, b: str, rule: SelectionRule | None = None) -> pd.DataFrame:
        """The paired test of row `a` minus row `b`. The index's name gives any other rule than `source`."""
        rows = self._get_current_rows(rule)
        return compute_paired_test(rows[validate_choice("row", a, rows)], rows[validate_choice("row", b, rows)])

    def by_class(self) -> pd.DataFrame:
        """Each row's accuracy on each target's classes, averaged over seeds."""
        rows = self._get_current_rows().values()
        return compute_class_accuracies({row.record_label: row.records.values() for row in rows})

    @property
    def history(self) -> pd.DataFrame:
        """One line for each epoch of each run in the table: the loss, the accuracies and the logged values."""
        return collect_histories({row.label: row.records.values() for row in self._get_current_rows().values()})

    def curves(self, *names: str) -> Figure:
        """Plot the named columns of `history` over time; by default the loss."""
        return plots.plot_history(self.history, names or ["loss"])

    def tensorboard(self, folder: str | Path) -> None:
        """Write every finished run's history for `tensorboard --logdir folder`."""
        slugs = assign_slugs(row.label for plan in self.plans for row in plan.table.rows)
        for label, record in self._get_labelled_records():
            plots.write_tensorboard(collect_histories({label: [record]}), folder, record.id, slugs[label])

    def analyse(self, row: str, domain: str, seed: int = 0) -> Analysis:
        """The analysis of the run behind one cell of the table."""
        rows = self._get_current_rows()
        records = rows[validate_choice("row", row, rows)].records
        validate_choice("domain", domain, dict.fromkeys(name for name, _ in records))
        validate_choice("seed", str(seed), [str(run_seed) for name, run_seed in records if name == domain])
        record = records[domain, int(seed)]
        dataset = next(data for data in self.datasets.values() if data.fingerprint == record.data_fingerprint)
        return Analysis(record.model_copy(update={"path": self.folder.get_path("runs", record.id)}), dataset)


@dataclass(kw_only=True, repr=False)
class StudyResults(StudyStatus, StudyAnalysis):
    """A study's results. It displays as its tables, followed by its status."""

    def __repr__(self) -> str:
        return "\n\n".join([*map(render_text, self.tables), "\n".join(self._format_status())])

    def _repr_html_(self) -> str:
        return "".join([*map(render_html, self.tables), *(f"<p>{escape(line)}</p>" for line in self._format_status())])
