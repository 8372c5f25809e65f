"""Model selection: one accuracy for each row, domain and seed of a plan. docs/records.md defines the rules."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import product
from pathlib import Path
from statistics import fmean
from typing import Any, Self

from fourierdg.results.code_versions import RunsByKey, group_by_code_version
from fourierdg.results.naming import reserve_name
from fourierdg.results.plans import ComparisonPlan, HyperparameterConfig, MethodConfig, SelectionRule
from fourierdg.results.records import RunOutcome, RunRecord
from fourierdg.results.statistics import Estimate, estimate, paired

Metric = Callable[[RunRecord], float | None]


def select_run(rule: SelectionRule, choices: Sequence[tuple[RunRecord, list[RunRecord]]]) -> tuple[float, RunRecord]:
    """The target accuracy that `rule` selects, and its run. Each choice is a main run and its holdout runs."""
    is_domainbed = choices[0][0].spec.get("select_by") == "domain_mean"
    if is_domainbed:
        choices = choices[::-1]  # its ties go to the last candidate, and `max` returns the first
    runs = [run for run, _ in choices]
    if rule == "source":
        record = max(runs, key=lambda run: run.history[run.selected_epoch][f"val_{run.spec['select_by']}"])
        return float(record["target_accuracy"]), record
    if rule == "oracle":
        record = max(runs, key=lambda run: run.history[-1].get("oracle_accuracy", run.history[-1]["target_accuracy"]))
        return record.history[-1]["target_accuracy"], record
    checkpoints = [
        (fmean(holdout.history[epoch]["holdout_accuracy"] for holdout in holdout_runs), epoch, run)
        for run, holdout_runs in choices
        for epoch, entry in enumerate(run.history)
        if entry["target_accuracy"] is not None  # a long run evaluates held-out domains in only some epochs
    ]
    # Ties go to the earliest epoch under DomainBed's protocol, and to the latest otherwise.
    _, epoch, record = max(checkpoints, key=lambda checkpoint: checkpoint[:1] if is_domainbed else checkpoint[:2])
    return record.history[epoch]["target_accuracy"], record


@dataclass
class RowResult:
    """A row's accuracy and selected run under `rule` for each cell, keyed by (domain, seed), whose runs have ended."""

    row: MethodConfig
    domains: list[str]
    label: str  # unique in its table, and marked under the oracle rule or for an earlier code version
    rule: SelectionRule = "source"
    row_index: int = 0  # into the plan's rows
    code_version_index: int = 0  # 0 for the current code, 1 for the previous version, and so on
    root: Path | None = None  # the output directory, which has the predictions for an ensemble
    candidate_runs: list[RunsByKey] = field(default_factory=list)  # including those that `rule` doesn't need
    accuracy: dict[tuple[str, int], float] = field(default_factory=dict)
    records: dict[tuple[str, int], RunRecord] = field(default_factory=dict)
    diverged: set[tuple[str, int]] = field(default_factory=set)  # cells in which every candidate diverged
    runs: list[RunOutcome] = field(default_factory=list)  # selected or not
    missing_count: int = 0
    staleness_warnings: set[str] = field(default_factory=set)

    @property
    def record_label(self) -> str:
        """The label for values in `records`, such as predictions, which are of the epoch that `source` selects."""
        return self.label if self.rule == "source" else f"{self.label} at its best validation epoch"

    def get_accuracies(self, domain: str) -> dict[int, float]:
        """The accuracy on `domain`, by seed."""
        return {seed: accuracy for (name, seed), accuracy in self.accuracy.items() if name == domain}

    def estimate_domain(self, domain: str) -> Estimate | None:
        return estimate(self.get_accuracies(domain).values())

    def by_seed(self, metric: Metric | None = None) -> dict[int, float]:
        """The mean over domains of the accuracy, or of `metric`, for the seeds that have every domain."""
        values = {cell: metric(record) for cell, record in self.records.items()} if metric else self.accuracy
        available = {cell: value for cell, value in values.items() if value is not None}
        means = {}
        for seed in sorted({seed for _, seed in available}):
            if all((domain, seed) in available for domain in self.domains):
                means[seed] = fmean(available[domain, seed] for domain in self.domains)
        return means

    def estimate_average(self, metric: Metric | None = None) -> Estimate | None:
        return estimate(self.by_seed(metric).values())

    def estimate_difference(self, baseline: Self | float, metric: Metric | None = None) -> Estimate | None:
        """The average less that of the row `baseline`, paired by seed, or less a constant."""
        values = self.by_seed(metric)
        if isinstance(baseline, int | float):
            return paired(values, dict.fromkeys(values, baseline))
        return paired(values, baseline.by_seed(metric))


def _fill_cells(result: RowResult, plan: ComparisonPlan, candidates: list[HyperparameterConfig]) -> None:
    """Select among the candidates of each cell whose runs have all ended. A candidate that diverged is excluded."""
    rule = result.rule
    groups = list(zip(candidates, result.candidate_runs, strict=True))
    for cell in product(plan.domains, plan.seeds):
        keys = list(plan.get_run_keys(*cell))
        if rule != "leave-one-out":
            keys = keys[:1]
        eligible = [runs for candidate, runs in groups if candidate.seed in (None, keys[0].seed)]
        choices = [[runs[key] for key in keys if key in runs] for runs in eligible]
        result.runs += [run for runs in choices for run in runs]
        missing_count = sum(len(keys) - len(runs) for runs in choices)
        result.missing_count += missing_count
        if missing_count:
            continue
        finished: list[Any] = [runs for runs in choices if all(isinstance(run, RunRecord) for run in runs)]
        if finished:
            result.accuracy[cell], result.records[cell] = select_run(rule, [(runs[0], runs[1:]) for runs in finished])
        else:
            result.diverged.add(cell)


def compute_row_results(
    plan: ComparisonPlan,
    runs: Sequence[RunOutcome],
    rule: SelectionRule | None = None,
    stale_reasons: Mapping[str, str] = {},
    split_by_code: bool = True,
    root: Path | None = None,
) -> list[RowResult]:
    """Apply `rule`, by default the plan's first, to the `runs` of the output directory `root`, given oldest first.

    Without `split_by_code`, a spec's newest run counts.
    """
    rule = rule or plan.table.rules[0]
    used_labels: set[str] = set()
    labels = [reserve_name(row.label, used_labels) for row in plan.table.rows]
    matched_runs = plan.match_runs(runs)
    results = []
    for row_index, row in enumerate(plan.table.rows):
        candidates = []
        versions = []  # of each candidate
        for candidate, matches in zip(plan.candidates, matched_runs, strict=True):
            if candidate.row == row_index:
                candidates.append(candidate)
                newest = [{run.key: run for run in matches}]
                versions.append(
                    group_by_code_version(plan, candidate, matches, stale_reasons) if split_by_code else newest
                )
        for version_index in range(max([1, *map(len, versions)])):
            label = labels[row_index]
            if version_index:
                number = f" {version_index}" if version_index > 1 else ""
                label = reserve_name(f"{label} (earlier code{number})", used_labels)
            if rule == "oracle":
                label += " (oracle)"
            groups = [by_version[version_index] if version_index < len(by_version) else {} for by_version in versions]
            result = RowResult(row, plan.domains, label, rule, row_index, version_index, root, groups)
            _fill_cells(result, plan, candidates)
            if version_index == 0:
                result.staleness_warnings = {stale_reasons[run.id] for run in result.runs if run.id in stale_reasons}
            if version_index == 0 or result.accuracy or result.diverged:
                results.append(result)
    return results
