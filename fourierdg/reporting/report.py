"""Assembles the report of an output directory and the reference runs. It needs no images, GPU or torch."""

import logging
from dataclasses import replace
from pathlib import Path

from fourierdg.files import DEFAULT_OUTPUT, REFERENCE_DIRECTORY
from fourierdg.formatting import format_count
from fourierdg.plotting.style import plot_rows, save_figure
from fourierdg.provenance.staleness import find_stale_runs
from fourierdg.reporting.claims import build_verdict_table
from fourierdg.reporting.page import Page, remove_obsolete_files, write_page
from fourierdg.reporting.papers import COMPARISON_FIGURES, FIGURES, REPORT_TITLE, build_claims, measure_timing_claims
from fourierdg.reporting.summary import summarize_claims, summarize_table
from fourierdg.reporting.tables import text_table
from fourierdg.results.naming import assign_slugs, get_table_id
from fourierdg.results.output_directory import OutputDirectory, read_catalogue_plans
from fourierdg.results.plans import ComparisonPlan, create_plans_for_unassigned_runs
from fourierdg.results.records import RunOutcome
from fourierdg.results.selection import RowResult
from fourierdg.results.stored_tables import StoredTables

logger = logging.getLogger(__name__)


class _ResultSource(StoredTables):
    """The tables of one output directory, and which of its runs the report has shown so far."""

    def __init__(self, output_directory: str | Path) -> None:
        super().__init__(output_directory)
        self.stale_reasons = find_stale_runs(self.directory, self.runs)
        self.shown_ids: dict[str, set[str]] = {}  # by table id
        self.study_slugs = assign_slugs(plan.study for plan in self.own_plans if plan.study)

    def mark_shown(self, plan: ComparisonPlan) -> bool:
        """Mark the plan's runs as shown. Return False if a newer version of its table has already shown them all."""
        ids = {run.id for runs in plan.match_runs(self.runs) for run in runs}
        table_id = get_table_id(plan)
        is_new = table_id not in self.shown_ids or not ids <= self.shown_ids[table_id]
        self.shown_ids.setdefault(table_id, set()).update(ids)
        return is_new

    def filter_unshown(self, runs: list[RunOutcome]) -> list[RunOutcome]:
        return [run for run in runs if not any(run.id in ids for ids in self.shown_ids.values())]

    def is_redundant(self, plan: ComparisonPlan, rows: list[RowResult]) -> bool:
        """Whether a table that only compares rows has runs in just one, all of which earlier tables show."""
        started = [row for row in rows if row.runs]
        only_compares = set(plan.table.figures) <= COMPARISON_FIGURES
        return only_compares and len(started) == 1 and not self.filter_unshown(started[0].runs)


def _save_figures(plan: ComparisonPlan, rows: list[RowResult], stem: Path, suffix: str = "") -> dict[Path, str]:
    """Save each figure that `rows` can show as `<stem>-<name>`, and return each caption plus `suffix` by PNG path."""
    captions = {}
    for name in plan.table.figures:
        if plotted := plot_rows(FIGURES[name], rows):
            figure, caption = plotted
            captions[save_figure(figure, Path(f"{stem}-{name}"))] = caption + suffix
    return captions


def _add_benchmarks(page: Page, sources: dict[str, _ResultSource], directory: Path) -> None:
    """Add the catalogue's tables, which alone show published numbers, and the verdicts on their claims."""
    all_runs = [run for source in sources.values() for run in source.runs]
    plans = {plan.name: plan for plan in read_catalogue_plans(all_runs)}
    claims = list(build_claims(plans))
    results = {key: {origin: sources[origin].compute_rows(plans[key]) for origin in sources} for key in plans}
    for key, plan in plans.items():
        started = {origin: rows for origin, rows in results[key].items() if any(row.runs for row in rows)}
        tables = [text_table(plan, started or {"reference": results[key]["reference"]})]
        has_new_runs = any(not sources[origin].is_redundant(plan, rows) for origin, rows in started.items())
        for source in sources.values():
            source.mark_shown(plan)
        if not has_new_runs:
            page.not_run.append((plan, tables[0]))
            page.file_tables.append(tables[0])
            continue
        if plan.table.reduced:  # it decides none of the papers' claims, so it has its own verdicts
            verdicts = [[claim.measure(rows) for rows in started.values()] for claim in claims if claim.table == key]
            tables.append(build_verdict_table(f"{key}-verdicts", "Verdicts at this reduced size", started, verdicts))
        origin, rows = list(started.items())[-1]  # the user's runs take precedence
        suffix = f" ({origin.capitalize()}.)" if len(sources) > 1 else ""
        captions = _save_figures(plan, rows, directory / "figures" / key, suffix)
        page.sections["On the papers' benchmarks"].append((tables, captions))
        is_main_result = (plan.table.published or plan.table.ensemble) and len(plan.table.rows) <= 4  # not a sweep
        if is_main_result and (summary := summarize_table(plan, rows)):
            page.summary.append(summary + suffix)
    pending_count = len(page.not_run)
    page.introduction += f" Of the {len(plans)} tables on the papers' benchmarks, {pending_count} are yet to be run."

    claims = [claim for claim in claims if not plans[claim.table].table.reduced]
    verdicts = [[claim.measure(rows) for rows in results[claim.table].values()] for claim in claims]
    timings = [measure_timing_claims(list(source.artifacts.values())) for source in sources.values()]
    verdicts += map(list, zip(*timings, strict=True))
    page.summary.append(summarize_claims(verdicts))
    page.file_tables.append(build_verdict_table("claims", "The papers' claims", sources, verdicts))
    if tested := [row for row in verdicts if any(result.difference for result in row)]:
        page.sections["Claims"].append(([build_verdict_table("claims", "The papers' claims", sources, tested)], {}))


def _add_other_tables(page: Page, source: _ResultSource, directory: Path) -> None:
    """Add the source's own plans, and then tables for its remaining runs. Figures and summaries use the first rule."""
    is_local = source.directory.root == directory
    is_reference = source.directory.is_reference
    seen_ids = set(source.shown_ids)
    shown_plans = [plan for plan in source.own_plans if source.mark_shown(plan)]
    unassigned_plans = create_plans_for_unassigned_runs(source.filter_unshown(source.runs))
    shown_plans += filter(source.mark_shown, unassigned_plans)
    summaries = []
    for name, plan in source.name_plans([*source.own_plans, *unassigned_plans]).items():
        if plan not in shown_plans:
            continue
        is_newest = get_table_id(plan) not in seen_ids
        seen_ids.add(get_table_id(plan))
        key = name if is_local else f"reference-{name}"
        rows_by_rule = [source.compute_rows(plan, rule) for rule in dict.fromkeys(plan.table.rules)]
        tables = [text_table(plan, {"": rows}, key) for rows in rows_by_rule]
        for table in tables:
            table.title += "" if is_newest else f" (as planned on {plan.planned[:10]} at {plan.planned[11:16]} UTC)"
        block = (tables, _save_figures(plan, rows_by_rule[0], directory / "figures" / key) if is_local else {})
        page.sections["Other reference runs" if is_reference else "Your runs"].append(block)
        if is_local and is_newest:
            summary = summarize_table(plan, rows_by_rule[0])
            if summary and len(plan.table.rows) <= 5:
                summaries.append(summary)
            if plan.study and not is_reference:
                study = page.studies.setdefault(source.study_slugs[plan.study], Page(plan.table.title))
                study.summary += [summary] if summary else []
                study.sections["Results"].append(block)
    page.summary = page.summary + summaries if is_reference else summaries[:3] + page.summary


def _add_artifacts(page: Page, sources: dict[str, _ResultSource], directory: Path) -> None:
    """Add timings and image figures. The user's artifact replaces a reference one with the same key."""
    artifacts = {key: (origin, artifact) for origin in sources for key, artifact in sources[origin].artifacts.items()}
    captions = {}
    for origin, artifact in sorted(artifacts.values(), key=lambda item: item[1].title):
        image_path = sources[origin].directory.root / "exhibits" / f"{artifact.key}.png"
        if artifact.rows:
            page.sections["Speed"].append(([replace(artifact.to_table(), title=f"{artifact.title} ({origin})")], {}))
        elif image_path.exists() and image_path.is_relative_to(directory):
            captions[image_path] = f"{artifact.title}. {' '.join(artifact.notes)}"
    if captions:
        page.sections["Figures"].append(([], captions))


def write_report(output_directory: str | Path, study: str = "") -> Path:
    """Write the report, and return the path of the HTML page of `study` if it has one, or else of the main page."""
    directory = OutputDirectory(output_directory)
    sources = {"reference": _ResultSource(directory.root if directory.is_reference else REFERENCE_DIRECTORY)}
    counts = f"{len(sources['reference'].runs)} reference runs"
    if not directory.is_reference:
        sources["yours"] = _ResultSource(directory.root)
        counts = f"{format_count(len(sources['yours'].runs), 'run')} of yours and {counts}"
    page = Page(REPORT_TITLE, f"Made from the records of {counts}.")
    _add_benchmarks(page, sources, directory.root)
    _add_artifacts(page, sources, directory.root)
    for origin, source in sources.items():
        _add_other_tables(page, source, directory.root)
        for error in source.directory.read_errors.values():
            logger.warning(f"Skipped: {error}")
            page.warnings.append(f"Skipped: {error.replace(f'{directory.root}/', '')}")
        count = len(source.filter_unshown(source.runs))
        if count and origin == "yours":
            page.warnings.append(f"{count} of your runs have no single target or source, so no table can show them.")
    remove_obsolete_files(directory.root, write_page(page, directory.root))
    slug = sources["yours"].study_slugs.get(study) if "yours" in sources else None
    return directory.root / (f"studies/{slug}/report.html" if slug in page.studies else "report.html")


def report(out: str | Path = DEFAULT_OUTPUT) -> Path:
    """Write the report of the output directory `out`, and return the path of its HTML page."""
    return write_report(out)
