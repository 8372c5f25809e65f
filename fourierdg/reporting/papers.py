"""What the report knows about particular papers and studies: their claims and their figures."""

from collections.abc import Iterator, Sequence
from statistics import fmean, median

from fourierdg.experiments import figures, mgfa_figures
from fourierdg.reporting.claims import Claim, ClaimResult
from fourierdg.results.artifacts import Artifact
from fourierdg.results.dataframes import count_correct_by_class
from fourierdg.results.plans import ComparisonPlan
from fourierdg.results.published import get_comparable_table
from fourierdg.results.records import RunRecord
from fourierdg.results.statistics import Estimate

REPORT_TITLE = "SAM and MGFA: what was measured"
FIGURES = {  # by the names that plans store
    "accuracy": figures.plot_accuracy,
    "curves": figures.plot_curves,
    "confusion": figures.plot_confusion,
    "zeta": mgfa_figures.plot_zeta,
    "gamma": mgfa_figures.plot_gamma,
    "class_accuracy": mgfa_figures.plot_class_accuracy,
}
COMPARISON_FIGURES = {"accuracy", "gamma"}  # uninformative for a single row


def _compute_excess_zeta(record: RunRecord) -> float | None:
    """100 × the mean ζ over classes, less that of random subspaces."""
    values = [value for value in record.zeta["by_class"] if value is not None] if record.zeta else []
    return 100 * (fmean(values) - record.zeta["rank"] / record.zeta["dim"]) if record.zeta and values else None


def _compute_class_gap(record: RunRecord) -> float | None:
    """The mean accuracy of the classes with fewer training images than the median, less that of the others."""
    if record.predictions is None:
        return None
    accuracies = count_correct_by_class(record).accuracy
    counts = {
        name: count for name, count in zip(record.classes, record.train_counts, strict=False) if name in accuracies
    }
    median_count = median(record.train_counts)
    rare = [accuracies[name] for name, count in counts.items() if count < median_count]
    common = [accuracies[name] for name, count in counts.items() if count >= median_count]
    return fmean(rare) - fmean(common) if rare and common else None


def _build_benchmark_claims(plan: ComparisonPlan, label: str, subject: str) -> Iterator[Claim]:
    """The claims that `label` beats the baseline, any rival that we train, and the best quoted method."""
    yield Claim(f"{label} beats the baseline on {subject}", plan.name, label)
    if any(row.label == "FACT" for row in plan.table.rows):
        yield Claim(f"{label} beats FACT on {subject}", plan.name, label, "FACT")
    averages = {name: row["average"].mean for name, row in get_comparable_table(plan).items()}
    rivals = {name: average for name, average in averages.items() if name not in (label, "AGG", "DeepAll")}
    if rivals and max(rivals.values()) <= averages[label]:  # otherwise the paper claims no lead
        name, best = max(rivals.items(), key=lambda item: item[1])
        yield Claim(f"{label} passes the best quoted average on {subject} ({name}, {best:.2f})", plan.name, label, best)


def build_claims(plans: dict[str, ComparisonPlan]) -> Iterator[Claim]:
    """Every claim that run records can test, on the catalogue's `plans`. The texts are public in `claims.csv`."""
    for table in ("sam-pacs", "sam-office-home", "sam-digits"):
        yield from _build_benchmark_claims(plans[table], "SAM", plans[table].dataset_title)
    for model in "ABCDEFGH":
        yield Claim(f"SAM's policy beats model {model}", "sam-ablation", "SAM", f"Model {model}")
    yield Claim("SAM's mixing adds to its teacher (our control)", "sam-ablation", "SAM", "Teacher, no mixing")

    for plan in plans.values():
        paper, table, backbone = plan.table.published or ("", "", "")
        if paper == "mgfa" and table in ("1", "2", "3"):
            suffix = ", from one source" if plan.table.single_source else ""
            yield from _build_benchmark_claims(plan, "MGFA", f"{plan.dataset_title}, {backbone}{suffix}")
    untuned = "MGFA, γ₀ = 1"
    yield Claim("MGFA at γ₀ = 1 beats the baseline on PACS, resnet18", "mgfa-pacs-resnet18", untuned)
    yield Claim("Class-aware sampling beats random sampling", "mgfa-ablation", "MGFA", "Random sampling")
    yield Claim("A rising γ beats a fixed one", "mgfa-ablation", "MGFA", "Fixed γ₀")
    yield Claim("γ₀ = 0.25 and 1.5 are within a point of each other", "mgfa-gamma", "γ₀ = 0.25", "γ₀ = 1.5", margin=1)
    yield Claim("Accuracy drops above γ₀ = 1.5", "mgfa-gamma", "γ₀ = 1.5", "γ₀ = 2")
    table = "mgfa-figures"
    yield Claim("Sources and target share modes: ζ (×100) is above chance", table, "Baseline", 0, _compute_excess_zeta)
    yield Claim("MGFA raises ζ (×100)", table, untuned, metric=_compute_excess_zeta)
    yield Claim("Classes with fewer images do as well, within two points", table, untuned, 0, _compute_class_gap, 2)

    for rival in ("sam", "mgfa"):
        yield Claim(f"Our recipe beats {rival.upper()} at an equal budget, resnet18", "beyond-resnet18", "best", rival)
    for label, baseline in [("sam", "erm"), ("mgfa", "erm"), ("best", "erm"), ("best", "sam"), ("best", "mgfa")]:
        yield Claim(f"{label} beats {baseline}", "pacs-small", label, baseline)


def measure_timing_claims(artifacts: Sequence[Artifact]) -> Iterator[ClaimResult]:
    """The claims that stored timings test. Each difference is the claimed limit less the measured overhead."""
    timings = [row for artifact in artifacts if artifact.key == "overhead-pacs" for row in artifact.rows]
    for backbone in ("resnet18", "resnet50"):
        timing = next((row for row in timings if row["Backbone"] == backbone and row["Published"]), None)
        difference = Estimate(2 - timing["Timed (%)"], timing["± 95%"], timing["Rounds"]) if timing else None
        yield ClaimResult(f"MGFA adds under 2% to a step on PACS, {backbone} (the room left)", difference)
