"""The stages that the public functions share: load a study's data, plan its jobs, and collect its results."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from fourierdg.data.benchmarks import BENCHMARKS
from fourierdg.data.dataset import Dataset, load_data
from fourierdg.errors import InputError
from fourierdg.results.metadata import RunKey
from fourierdg.results.output_directory import OutputDirectory
from fourierdg.results.plans import ComparisonPlan
from fourierdg.results.records import DivergedRunRecord
from fourierdg.results.selection import compute_row_results
from fourierdg.studies.candidates import iterate_candidates, validate_run_count, validate_settings
from fourierdg.studies.cost import estimate_seconds, measure_local_rates
from fourierdg.studies.deadline import Deadline
from fourierdg.studies.jobs import Job, JobPlanner, apply_run_key
from fourierdg.studies.launch import ExecutionOptions
from fourierdg.studies.results import StudyResults
from fourierdg.studies.study import Study
from fourierdg.studies.worker import log_failure, run_jobs
from fourierdg.validation import validate_choice

logger = logging.getLogger(__name__)


@dataclass
class StudyRunner:
    """One call's work on a study. Empty `seeds`, `targets` or `methods` select all of the study's own."""

    study: Study
    directory: OutputDirectory
    execution: ExecutionOptions = field(default_factory=ExecutionOptions)
    deadline: Deadline = field(default_factory=Deadline)
    overrides: dict[str, Any] = field(default_factory=dict)
    seeds: Sequence[int] = ()
    targets: Sequence[str] = ()
    methods: Sequence[str] = ()
    keep_weights: bool = False

    def __post_init__(self) -> None:
        self.planner = JobPlanner(self.directory)
        self.datasets: dict[str | None, Dataset] = {}
        self.missing_data: dict[str, str] = {}  # the error of each benchmark that failed to load
        self.plans: list[ComparisonPlan] = []
        self.jobs: list[Job] = []  # of every row, including those that `methods` excludes
        self.selected: list[Job] = []
        self.pending: list[Job] = []  # the selected jobs that were not done at planning time
        self.failures: dict[str, str] = {}
        self.is_planned = False

    def _validate_options(self) -> None:
        validate_run_count(self.study, self.overrides, len(self.seeds) or 1)
        validate_settings(self.study, self.overrides)
        self.execution.validate()

    def _load_datasets(self, data: Any) -> None:
        """Load `data` for the whole study, or else each table's and notebook's own dataset."""
        names = dict.fromkeys([table.data for table in self.study.tables] + [n.data for n in self.study.notebooks])
        if data is not None:
            self.datasets = dict.fromkeys(names, load_data(data))
        else:
            for name in names:
                if name is None:
                    raise InputError(f"the study {self.study.name} has no data of its own; give some with --data")
                try:
                    self.datasets[name] = load_data(name)
                except InputError as error:
                    if name not in BENCHMARKS or len(names) == 1:
                        raise
                    self.missing_data[name] = str(error)  # the other tables still run
        for dataset in dict.fromkeys(self.datasets.values()):
            self.directory.validate_location(dataset.source_path)
            for note in dataset.notes:
                logger.info(f"Note on {dataset.name}: {note}")

    def _plan_tables(self) -> None:
        domains = dict.fromkeys(domain for dataset in self.datasets.values() for domain in dataset.domains)
        for target in self.targets:
            validate_choice("domain", target, domains)
        weights_sources = {notebook.weights_from for notebook in self.study.notebooks}
        for table in self.study.tables:
            dataset = self.datasets.get(table.data)
            if not dataset or (self.targets and set(self.targets).isdisjoint(dataset.domains)):
                continue
            seeds = self.seeds or range(table.seeds)
            plan, jobs = self.planner.plan_table(self.study, table, dataset, self.overrides, seeds, self.targets)
            self.plans.append(plan)
            for job in jobs:
                is_first_cell = job.config.target == dataset.domains[0] and job.config.seed == 0
                is_notebook_input = is_first_cell and (table.key, job.config.method) in weights_sources
                self.jobs.append(replace(job, keep_weights=self.keep_weights or is_notebook_input))

    def plan_jobs(self, data: Any, dry_run: bool = False) -> None:
        """Load the data, and create and check the jobs, unless the deadline interrupts that. Save the plans last."""
        with self.deadline.limit_setup():
            self._validate_options()
            self._load_datasets(data)
            self._plan_tables()
            self.selected = _select_jobs(self.jobs, self.methods)
            self.pending = [job for job in self.selected if not job.is_done(self.directory)]
            self.is_planned = True
            if not dry_run:
                self.planner.prepare_jobs([] if self.deadline.is_reached else self.pending)
                for plan in self.plans:
                    self.directory.save_plan(plan)

    def create_single_job(self, data: Any, key: RunKey) -> Job:
        """The job of a one-row study at `key`. It keeps its weights."""
        self._validate_options()
        self._load_datasets(data)
        [dataset] = self.datasets.values()
        [(_, method, config, weights_file)] = iterate_candidates(self.study, self.study.tables[0], dataset.name, {})
        config = apply_run_key(config, key)
        code = self.planner.get_code_fingerprint(dataset, method, config)
        return replace(self.planner.create_job(dataset, method, config, code, weights_file), keep_weights=True)

    def add_failure(self, job: Job, error: Exception) -> None:
        self.failures[job.id] = log_failure(job, error)

    def run_in_process(self, data: Any) -> StudyResults:
        """Plan the jobs, train them in this process without a log line for each, and collect the results."""
        self.plan_jobs(data)
        with self.deadline:
            run_jobs(self.pending, self.directory, self.deadline, self.execution.engine, self.add_failure)
        return self.collect_results()

    def collect_results(self) -> StudyResults:
        """Read the study's records. A diverged run is a failure only if its cell has no other candidate."""
        results = StudyResults(folder=self.directory, datasets=self.datasets, plans=[], runs=[])
        results.signal = self.deadline.signal
        if not self.is_planned:
            return replace(results, is_planned=False, stopped=True)
        results.plans = self.plans
        results.runs = self.directory.read_outcomes({job.id.rpartition("-")[0] for job in self.jobs})
        results.failures = dict(self.failures)
        results.missing_data = self.missing_data
        results.hint = self.study.hint
        for plan in self.plans:
            for row in compute_row_results(plan, results.runs):
                lost_keys = {next(plan.get_run_keys(*cell)) for cell in row.diverged if not row.code_version_index}
                for run in row.runs:
                    if isinstance(run, DivergedRunRecord) and run.key in lost_keys:
                        results.failures[run.id] = run.reason
        pending = {job.id: job for job in self.pending if not job.is_done(self.directory)}
        results.done = [job for job in self.selected if job.id not in pending]
        if pending:
            rates = measure_local_rates(self.directory)
            results.left = [(job, estimate_seconds(job.config, job.image_count, rates)) for job in pending.values()]
            results.stopped = self.deadline.is_reached
        return results


def _select_jobs(jobs: list[Job], methods: Sequence[str]) -> list[Job]:
    """The distinct jobs of `methods`, ordered by seed and then by row. Of two duplicates, one that keeps weights wins."""
    for name in methods:
        validate_choice("method", name, dict.fromkeys(job.config.method for job in jobs))
    jobs = [job for job in jobs if not methods or job.config.method in methods]
    jobs_by_id = {job.id: job for job in sorted(jobs, key=lambda job: job.config.seed)}
    jobs_by_id |= {job.id: job for job in jobs if job.keep_weights}
    return list(jobs_by_id.values())
