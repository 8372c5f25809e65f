"""The notes below a result table: its protocol, why it may not be comparable, and how its runs were made."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator
from statistics import fmean

from fourierdg.results.plans import ComparisonPlan
from fourierdg.results.records import DivergedRunRecord
from fourierdg.results.selection import RowResult

_PROTOCOL_SETTINGS = "dataset method backbone weights image_size epochs batch_size optimizer lr schedule"


def _join_distinct(values: Iterable[str]) -> str:
    return ", ".join(sorted(set(values)))


def _join_by_label(values: dict[str, str]) -> str:
    """Join as "<value> for <label>". The value comes first, because a label can end in a number."""
    return "; ".join(f"{value} for {label}" for label, value in values.items())


def describe_plan(plan: ComparisonPlan) -> Iterator[str]:
    """Notes on the protocol, and on each reason why the table is not comparable with a published one."""
    table = plan.table
    setting = plan.format_setting
    name = f"Protocol {table.protocol}".strip()
    network = f"{setting('backbone')}, {setting('weights')} weights, {setting('image_size')} px"
    length = "1 epoch" if setting("epochs") == "1" else f"{setting('epochs')} epochs"
    if setting("steps") not in ("", "None"):
        length = f"{setting('steps')} steps"
    batch = f"{setting('batch_size')} from each source" if setting("per_domain") == "True" else setting("batch_size")
    optimizer = f"{setting('optimizer')} with learning rate {setting('lr')}, {setting('schedule')} schedule"
    yield f"{name}: {network}, {length}, batch {batch}, {optimizer}."
    if not table.protocol:  # runs outside any study, whose settings nothing else states
        keys = [key for candidate in plan.candidates for key in candidate.spec if key not in _PROTOCOL_SETTINGS.split()]
        yield f"Other settings: {', '.join(f'{key}={setting(key)}' for key in dict.fromkeys(keys))}."
    if len(plan.domains) < len(plan.all_domains):
        yield f"The average is over {len(plan.domains)} of the data's {len(plan.all_domains)} domains."
    if plan.dataset == "demo":
        yield "The demo's data: this shows that the code works, and is no paper's result."
    elif table.data not in (None, "demo") and not (plan.official and plan.dataset == table.data):
        yield "Other data than the paper's, so not comparable with its numbers."
    if table.search > 1:
        yield f"Those are the defaults, the first of each cell's {table.search} trials in DomainBed's random search."
    if plan.changes:
        overrides = ", ".join(f"{key}={value}" for key, value in plan.changes.items())
        yield f"Reduced or changed: {overrides}. Not comparable with published numbers."
    if not (table.published and plan.data_fingerprint):
        yield from table.notes


def _describe_row(row: RowResult) -> Iterator[str]:
    if row.code_version_index:
        time = max(run.finished for run in row.runs)
        yield f"{row.label} has runs of a previous code version, the last on {time[:10]} at {time[11:16]} UTC."
    if row.row.grid and row.records:
        counts = Counter(", ".join(f"{key}={run.spec[key]}" for key in row.row.grid) for run in row.records.values())
        yield f"{row.label} chose {'; '.join(f'{values} ({count}×)' for values, count in counts.most_common())}."
    if diverged := [run for run in row.runs if isinstance(run, DivergedRunRecord)]:
        values = _join_distinct(f"{key}={run.spec[key]}" for run in diverged for key in row.row.grid)
        detail = f" ({values}), and were excluded from model selection" if values else ""
        yield f"{row.label}: {len(diverged)} of {len(row.runs)} runs diverged{detail}."


def describe_runs(plan: ComparisonPlan, rows: list[RowResult]) -> Iterator[str]:
    """Notes on stale, missing and diverged runs, on the compute budget, and on provenance."""
    for warning in sorted({warning for row in rows for warning in row.staleness_warnings}):
        yield f"† {warning}: {', '.join(row.label for row in rows if warning in row.staleness_warnings)}."
    if incomplete := [row for row in rows if row.missing_count and not row.code_version_index]:
        missing = {row.label: f"{row.missing_count} of {row.missing_count + len(row.runs)}" for row in incomplete}
        yield f"Runs missing: {_join_by_label(missing)}. Averages use only the seeds that have every domain."
    if len({frozenset(row.accuracy) for row in rows if row.accuracy and not row.code_version_index}) > 1:
        yield "A column's highest mean is bold only if that row and another have all of the column's seeds."
    seed_count = max(len(row.by_seed()) for row in rows)
    if 0 < seed_count < plan.table.seeds:
        yield f"Reduced to {seed_count} of {plan.table.seeds} seeds."
    for row in rows:
        yield from _describe_row(row)
    records = [record for row in rows for record in row.records.values()]
    if not records:
        return
    seen = {row.label: f"{fmean(run.images_seen for run in row.records.values()):,.0f}" for row in rows if row.records}
    yield f"Images through the network in a run: {_join_by_label(seen)}."
    if any(record.spec["select_by"] == "balanced_accuracy" for record in records):
        means = {row.record_label: row.estimate_average(lambda run: run.balanced_accuracy) for row in rows}
        yield f"Balanced accuracy: {_join_by_label({label: mean.text() for label, mean in means.items() if mean})}."
    weights = _join_distinct(record.weights for record in records)
    precisions = _join_distinct(record.precision for record in records)
    devices = _join_distinct(record.device for record in records)
    data = _join_distinct(record.data_fingerprint[:8] for record in records)
    commits = _join_distinct(re.sub(r"(?<=^\w{8})\w+", "", record.commit or "unknown") for record in records)
    yield f"Weights {weights}; {precisions} on {devices}; data {data}; commit {commits}."
    yield from sorted({f"{note}." for record in records for note in record.notes})
