"""Sentences that describe a table's results, for the report's summary and for `Findings`."""

from collections import Counter
from collections.abc import Iterator

from fourierdg.formatting import format_count
from fourierdg.reporting.claims import ClaimResult, Verdict, evaluate_claim
from fourierdg.reporting.formats import escape_markdown
from fourierdg.reporting.tables import format_table_title
from fourierdg.results.plans import ComparisonPlan
from fourierdg.results.published import get_comparable_table
from fourierdg.results.records import DivergedRunRecord
from fourierdg.results.selection import RowResult

_COMPARISON_PHRASES = {
    Verdict.SUPPORTED: "Clearly above",
    Verdict.REFUTED: "Clearly below",
    Verdict.NOT_SIGNIFICANT: "Not clearly different from",
    Verdict.TOO_FEW_SEEDS: "Too few seeds to compare with",
}


def _join_with_and(items: list[str]) -> str:
    return f"{', '.join(items[:-1])} and {items[-1]}" if len(items) > 1 else items[0]


def _format_published(plan: ComparisonPlan, row: RowResult, column: str) -> str:
    """The published value of a cell in brackets, or "". A variant gets that of its method's only published row."""
    names = [other.published for other in plan.table.rows if other.published and other.method == row.row.method]
    accuracies = get_comparable_table(plan).get(row.row.published or (names[0] if len(names) == 1 else ""), {})
    return f" (published: {accuracies[column].mean:.2f})" if column in accuracies else ""


def _format_seed_count(count: int) -> str:
    return "one seed" if count == 1 else f"{count} seeds"


def describe_rows(plan: ComparisonPlan, rows: list[RowResult]) -> Iterator[str]:
    """Plain-text sentences on the averages of `rows`, and on those that diverged, are incomplete or are stale."""
    if averages := [(row, average) for row in rows if (average := row.estimate_average())]:
        seed_count = max(average.sample_count for _, average in averages)
        phrases = []
        for row, average in averages:
            seeds = f" ({_format_seed_count(average.sample_count)})" if average.sample_count < seed_count else ""
            phrases.append(f"{average.mean:.2f} for {row.label}{seeds}{_format_published(plan, row, 'average')}")
        yield f"With {_format_seed_count(seed_count)}, the average accuracy is {_join_with_and(phrases)}."
    for row in rows:
        clauses = []
        if diverged_count := sum(isinstance(run, DivergedRunRecord) for run in row.runs):
            clauses.append(f"diverged in {diverged_count} of its {format_count(len(row.runs), 'run')}")
        if row.accuracy and not row.by_seed():
            cells = []
            for domain in row.domains:
                if accuracy := row.estimate_domain(domain):
                    cells.append(f"{accuracy.mean:.2f} on {domain}{_format_published(plan, row, domain)}")
            runs = format_count(len(row.accuracy), "run")
            clauses.append(
                f"has no average{'' if row.diverged else ' yet'}; from {runs}, it has {_join_with_and(cells)}"
            )
        if clauses:
            yield f"{row.label} {', and '.join(clauses)}."
    if any(row.staleness_warnings for row in rows):
        yield "Some of these runs may be stale."


def describe_claim(result: ClaimResult, markdown: bool = False) -> str:
    """A sentence with the claim, its verdict, and the difference behind that."""
    claim = f"{escape_markdown(result.text)}: **{result.verdict}**" if markdown else f"{result.text}: {result.verdict}"
    difference = result.difference
    if difference is None:
        return f"{claim}."
    seeds = _format_seed_count(difference.sample_count)
    if difference.ci_half_width is None:
        return f"{claim} ({difference.mean:+z.2f}, {'from' if difference.sample_count == 1 else 'in each of'} {seeds})."
    interval = f"{difference.mean - difference.ci_half_width:+.2f} to {difference.mean + difference.ci_half_width:+.2f}"
    return f"{claim} ({difference.mean:+z.2f}, 95% interval {interval}, {seeds})."


def _format_baseline(baseline: RowResult) -> str:
    return "the baseline" if baseline.label == "Baseline" else baseline.label


def compare_with_baseline(row: RowResult, baseline: RowResult) -> ClaimResult:
    """Measure the claim that `row` beats `baseline`."""
    return ClaimResult(f"{row.label} beats {_format_baseline(baseline)}", row.estimate_difference(baseline))


def summarize_table(plan: ComparisonPlan, rows: list[RowResult]) -> str:
    """Plain text on the rows of the current code and how they compare with the first, or "" if none has a result."""
    baseline, *others = [row for row in rows if not row.code_version_index]
    sentences = list(describe_rows(plan, [baseline, *others]))
    differences = {row.label: difference for row in others if (difference := row.estimate_difference(baseline))}
    for verdict, phrase in _COMPARISON_PHRASES.items():
        labels = [label for label, difference in differences.items() if evaluate_claim(difference) is verdict]
        if items := [f"{label} ({differences[label].mean:+z.2f})" for label in labels]:
            sentences.append(f"{phrase} {_format_baseline(baseline)}: {_join_with_and(items)}.")
    return " ".join([f"{format_table_title(plan, baseline.rule)}.", *sentences]) if sentences else ""


def summarize_claims(rows: list[list[ClaimResult]]) -> str:
    """Count the verdicts in one sentence. Each claim gets that of the last origin that tested it."""
    counts: Counter[Verdict] = Counter()
    for row in rows:
        verdicts = [result.verdict for result in row if result.difference]
        counts[verdicts[-1] if verdicts else Verdict.UNTESTED] += 1
    if counts[Verdict.UNTESTED] == len(rows):
        return f"None of the {len(rows)} claims that we check has been tested at full size yet."
    totals = [f"{counts[verdict]} {verdict.name.lower().replace('_', ' ')}" for verdict in Verdict if counts[verdict]]
    return f"We check {len(rows)} claims, with these verdicts so far: {_join_with_and(totals)}."
