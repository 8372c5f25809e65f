"""Expected run times, scaled from measured ones. A run that resembles nothing measured has no time."""

from collections import Counter
from collections.abc import Sequence
from itertools import product
from typing import Any

from fourierdg.data.benchmarks import BENCHMARKS
from fourierdg.files import REFERENCE_DIRECTORY
from fourierdg.formatting import format_duration
from fourierdg.results.output_directory import OutputDirectory
from fourierdg.results.plans import ComparisonPlan
from fourierdg.results.records import RunRecord
from fourierdg.studies.candidates import iterate_candidates
from fourierdg.studies.catalogue import H100_STEP_SECONDS, STUDIES, get_training_counts
from fourierdg.studies.jobs import create_benchmark_plan
from fourierdg.studies.study import Study
from fourierdg.text_table import TextTable
from fourierdg.training.device import get_default_device, get_device_name
from fourierdg.training.spec import RunConfig

Rates = dict[tuple[Any, ...], float]  # seconds per unit of workload, by workload type
_COST_FIELDS = ("method", "backbone", "image_size", "batch_size", "precision", "backbone_lr")


def _get_workload(spec: dict[str, Any], image_count: int) -> tuple[tuple[Any, ...], int]:
    """The settings that decide the cost of a step, and the run's length: in steps if it has them, else in images."""
    steps = spec.get("steps")
    workload_type = (*map(spec.get, _COST_FIELDS), bool(spec.get("per_domain")), bool(steps))
    return workload_type, steps or spec["epochs"] * image_count


def measure_local_rates(output_directory: OutputDirectory) -> Rates:
    """The rates of the records that this device model made, in `output_directory` and among the reference runs."""
    device_name = get_device_name(get_default_device())
    seconds: Rates = {}
    lengths: Counter[tuple[Any, ...]] = Counter()
    for run in output_directory.read_outcomes() + OutputDirectory(REFERENCE_DIRECTORY).read_outcomes():
        if isinstance(run, RunRecord) and run.device == device_name:
            workload_type, length = _get_workload(run.spec, sum(run.train_counts))
            seconds[workload_type] = seconds.get(workload_type, 0) + run.seconds
            lengths[workload_type] += length
    return {workload_type: seconds[workload_type] / length for workload_type, length in lengths.items()}


def estimate_seconds(config: RunConfig, image_count: int, rates: Rates) -> float | None:
    """The expected time of a run with `image_count` training images, or None if it is unknown."""
    workload_type, length = _get_workload(dict(config), image_count)
    return rates[workload_type] * length if length and workload_type in rates else None


def _estimate_h100_seconds(config: RunConfig, image_count: int) -> float | None:
    step_seconds = H100_STEP_SECONDS.get((config.method, config.backbone, config.image_size, config.batch_size))
    return step_seconds * config.epochs * (image_count // config.batch_size) if step_seconds else None


def format_total_time(seconds: Sequence[float | None]) -> str:
    """The sum of the known times, as in "~3 h", "~55 min for 12 of 36 runs" or "unknown"."""
    known = [value for value in seconds if value is not None]
    if not known:
        return "unknown"
    coverage = f" for {len(known)} of {len(seconds)} runs" if len(known) < len(seconds) else ""
    return f"~{format_duration(sum(known))}{coverage}"


def _list_runs(study: Study) -> list[tuple[RunConfig, int]]:
    """The configuration and the training image count of each distinct run of a catalogue study. It needs no data."""
    runs = {}
    for table in study.tables:
        counts = get_training_counts(table.data)
        for _, _, config, _ in iterate_candidates(study, table, table.data or "", {}):
            for domain, seed in product(counts, range(table.seeds)):
                sources = [domain] if table.single_source else [name for name in counts if name != domain]
                holdouts = [None, *sources] if "leave-one-out" in table.rules else [None]
                for holdout in holdouts:
                    image_count = sum(counts[source] for source in sources if source != holdout)
                    runs[config, table.single_source, domain, seed, holdout] = (config, image_count)
    return list(runs.values())


def build_study_list(output_directory: OutputDirectory) -> TextTable:
    """The table of every study, with its run count and expected time."""
    table = TextTable("", "Studies", ["Name", "What it gives", "Runs", "This machine", "One H100"], text_columns=2)
    rates = measure_local_rates(output_directory)
    for name, study in STUDIES.items():
        runs = _list_runs(study)
        local_time = format_total_time([estimate_seconds(*run, rates) for run in runs])
        h100_time = format_total_time([_estimate_h100_seconds(*run) for run in runs])
        table.rows.append([name, study.title, str(len(runs)), *([local_time, h100_time] if runs else ["", ""])])
    table.notes.append(
        f"This machine: {get_device_name(get_default_device())}. Its times are scaled from finished runs of the same "
        "method, backbone, image size and batch size on such a device. The H100's are a prototype's measured step "
        "times multiplied by the step count, without evaluation or compilation."
    )
    return table


def build_catalogue() -> list[ComparisonPlan]:
    """The plan and the cost of each table on a benchmark, under the first study that has it. Reports list them."""
    plans = {}
    for study in STUDIES.values():
        for table in study.tables:
            if table.data in BENCHMARKS and table.key not in plans:
                seconds = [_estimate_h100_seconds(*run) for run in _list_runs(Study(study.name, "", (table,)))]
                cost = f"{len(seconds)} runs" + (f", {format_total_time(seconds)}" if all(seconds) else "")
                plans[table.key] = create_benchmark_plan(study, table).model_copy(update={"cost": cost})
    return list(plans.values())
