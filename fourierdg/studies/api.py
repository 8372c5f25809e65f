"""The public training functions. Each plans its jobs, runs those that have no record, and collects the results."""

import logging
import signal
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NoReturn

from pydantic_core import to_jsonable_python

from fourierdg.data.dataset import Dataset
from fourierdg.errors import InputError, RunFailed, is_out_of_memory, summarize_error
from fourierdg.files import DEFAULT_OUTPUT, hash_json
from fourierdg.methods.registry import MethodLike, resolve_method
from fourierdg.reporting.report import write_report
from fourierdg.results.metadata import RunKey
from fourierdg.results.output_directory import OutputDirectory
from fourierdg.results.records import RunRecord
from fourierdg.studies.catalogue import find_study
from fourierdg.studies.deadline import Deadline, create_deadline
from fourierdg.studies.jobs import Job
from fourierdg.studies.launch import ExecutionOptions, launch_workers
from fourierdg.studies.notebook_runner import run_notebooks
from fourierdg.studies.results import RESUME_HINT, StudyResults
from fourierdg.studies.study import Study, create_comparison, reject_per_run_settings
from fourierdg.studies.study_runner import StudyRunner
from fourierdg.studies.worker import log_outcome, run_jobs

logger = logging.getLogger(__name__)

Data = str | Path | Mapping[str, Any] | Dataset


def _drop_unset(settings: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in settings.items() if value is not None}


def _raise_deferred_signal(deadline: Deadline) -> None:
    """Deliver the signal that `deadline` intercepted, now that the checkpoint is saved."""
    if deadline.signal:
        logger.info(RESUME_HINT)
        signal.raise_signal(deadline.signal)


def _raise_error(job: Job, error: Exception) -> NoReturn:
    raise error


def train(
    data: Data,
    method: MethodLike = "erm",
    target: str | None = None,
    *,
    source: str | None = None,
    holdout: str | None = None,
    seed: int | None = None,
    out: str | Path = DEFAULT_OUTPUT,
    protocol: str | None = None,
    engine: str = "auto",
    **settings: Any,
) -> RunRecord:
    """Train one run, save its best weights, and return its record. A finished run is not trained again.

    With no `target` it trains on all domains. `settings` are configuration fields, such as `epochs` or `beta`.
    """
    method = resolve_method(method)
    method = replace(method, overrides=method.overrides | _drop_unset(settings))
    study = create_comparison("train", "", [method], protocol, {})
    directory = OutputDirectory(out)
    runner = StudyRunner(study, directory, ExecutionOptions(engine))
    try:
        job = runner.create_single_job(data, RunKey(target, source, holdout, seed or 0))
        pending = [] if job.is_done(directory) else [job]
        with Deadline() as deadline:
            runner.planner.prepare_jobs(pending)
            run_jobs(pending, directory, deadline, engine, _raise_error)
    except Exception as error:
        if is_out_of_memory(error):
            raise RunFailed(summarize_error(error)) from None
        raise
    _raise_deferred_signal(deadline)
    outcome = directory.read_outcome(job.id) if job.is_done(directory) else None
    if not isinstance(outcome, RunRecord):
        raise RunFailed(outcome.reason if outcome else RESUME_HINT)
    return outcome.model_copy(update={"path": directory.get_path("runs", job.id)})


def leave_one_out(
    data: Data,
    methods: Sequence[MethodLike] | Mapping[str, Any] | str = ("erm", "sam", "mgfa"),
    seeds: int | Sequence[int] = 1,
    *,
    targets: Sequence[str] | str | None = None,
    out: str | Path = DEFAULT_OUTPUT,
    protocol: str | None = None,
    title: str | None = None,
    grid: dict[str, list[Any]] | None = None,
    search: int = 1,
    quote: bool | Sequence[str] = False,
    rules: Sequence[str] = ("source",),
    ensemble: bool = False,
    single_source: bool = False,
    keep_weights: bool = False,
    budget: str | float | None = None,
    engine: str = "auto",
    **settings: Any,
) -> StudyResults:
    """Train each method with each domain held out, under one protocol, and return the table. Only missing runs train.

    `methods` is a list, or a dict of named rows. `seeds` is a count or a list. Each model selection method in `rules`
    chooses among the values in `grid` and the `search` samples of DomainBed's random search. `quote` adds published
    rows. `title` names the table's files and gives it its own report. `settings` are configuration fields.
    """
    deadline = create_deadline(budget)
    seeds = range(seeds) if isinstance(seeds, int) else list(dict.fromkeys(seeds))
    fields = {"seeds": len(seeds), "rules": rules, "ensemble": ensemble, "single_source": single_source}
    fields |= {"search": search, "quote": quote, "settings": _drop_unset(settings)}
    study = create_comparison(title or "the comparison", title or "Comparison", methods, protocol, grid or {}, **fields)
    if not title:  # name the table's files after its contents
        [table] = study.tables
        contents = to_jsonable_python(table.model_dump(exclude={"seeds"}, exclude_defaults=True), fallback=str)
        study = replace(study, tables=(table.model_copy(update={"key": f"comparison-{hash_json(contents, 6)}"}),))
    if isinstance(targets, str | int):
        targets = [targets]
    runner = StudyRunner(
        study,
        OutputDirectory(out),
        ExecutionOptions(engine),
        deadline,
        seeds=seeds,
        targets=[str(name) for name in targets or ()],
        keep_weights=keep_weights,
    )
    results = runner.run_in_process(data)
    _raise_deferred_signal(deadline)
    return results


def _write_report(study: Study, results: StudyResults) -> None:
    """Write the report, and set `results.report` to the study's own page if it has one."""
    try:
        results.report = write_report(results.folder.root, study.name if study.methods else "")
    except OSError as error:
        results.failures["the report"] = summarize_error(error)


def reproduce(
    study: str | Path | Study = "demo",
    data: Data | None = None,
    *,
    out: str | Path = DEFAULT_OUTPUT,
    seeds: int | None = None,
    methods: Sequence[str] = (),
    targets: Sequence[str] = (),
    budget: str | float | None = None,
    dry_run: bool = False,
    keep_weights: bool = False,
    workers: int | None = None,
    slurm: dict[str, str] | None = None,
    include: Sequence[str | Path] = (),
    engine: str = "auto",
    started: float | None = None,
    **settings: Any,
) -> StudyResults:
    """Run a study, given by name or as a TOML file, then its notebooks, and write the report.

    `settings` override every run's configuration, and mark the results as reduced. `methods` and `targets` select a
    subset of the runs. The time limit `budget` counts from the timestamp `started`, by default now.
    """
    deadline = create_deadline(budget, started, includes_exit=True)
    for name, count in {"seeds": seeds, "workers": workers}.items():
        if count is not None and not 1 <= count <= 1000:
            raise InputError(f"{name}={count}: choose from 1 to 1000")
    settings = _drop_unset(settings)
    reject_per_run_settings(settings)
    definition = find_study(study, include)
    directory = OutputDirectory(out)
    execution = ExecutionOptions(engine, workers, slurm)
    runner = StudyRunner(
        definition, directory, execution, deadline, settings, range(seeds or 0), targets, methods, keep_weights
    )
    runner.plan_jobs(data, dry_run)
    if dry_run:
        return runner.collect_results()

    with deadline:
        if execution.should_use_workers(runner.pending):
            launch_workers(runner.pending, directory, deadline, execution, runner.failures)
        else:
            run_jobs(runner.pending, directory, deadline, engine, runner.add_failure, on_finish=log_outcome)
    results = runner.collect_results()
    if deadline.is_reached:
        return results

    with deadline:
        if not (methods or targets):
            arguments = {"study": study, "data": data, "seeds": seeds, "settings": settings, "include": include}
            run_notebooks(definition, arguments, results, deadline, slurm)
        if not deadline.is_reached:
            _write_report(definition, results)
    results.stopped = deadline.is_reached and not results.report
    results.signal = deadline.signal
    return results
