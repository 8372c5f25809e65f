"""Turn a table into its stored plan and its jobs, and match each job with an existing run if there is one."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import product
from pathlib import Path
from typing import Any

from pydantic import ValidationError
from pydantic_core import to_jsonable_python

from fourierdg.data.benchmarks import BENCHMARKS
from fourierdg.data.dataset import Dataset
from fourierdg.errors import InputError, format_validation_error
from fourierdg.files import hash_json
from fourierdg.formatting import format_current_time
from fourierdg.methods.base import Part
from fourierdg.methods.registry import Method
from fourierdg.provenance.export_check import check_package_is_current
from fourierdg.provenance.file_reads import clear_function_reads, track_reads
from fourierdg.provenance.run_inputs import RunInputs, collect_run_inputs
from fourierdg.provenance.user_inputs import UserInputs
from fourierdg.results.metadata import RUN_KEY_FIELDS, CodeFingerprint, RunKey
from fourierdg.results.output_directory import OutputDirectory
from fourierdg.results.plans import ComparisonConfig, ComparisonPlan, HyperparameterConfig
from fourierdg.results.records import RunRecord
from fourierdg.studies.candidates import iterate_candidates, validate_run_count
from fourierdg.studies.published_results import add_published_results
from fourierdg.studies.run_index import RunIndex
from fourierdg.studies.study import NAMED_DATASETS, Study
from fourierdg.training.checkpoints import is_valid_checkpoint
from fourierdg.training.device import get_default_device, training_context
from fourierdg.training.spec import RunConfig, get_default_settings, get_split_arguments
from fourierdg.training.splits import DomainSplit
from fourierdg.training.step import build_step
from fourierdg.user_code import clear_library_cache


@dataclass(frozen=True)
class Job:
    """One requested run, with everything that is needed to train it."""

    id: str
    config: RunConfig
    method: Method
    dataset: Dataset
    code: CodeFingerprint
    user_inputs: UserInputs
    image_count: int  # in the training split
    weights_file: Path | None = None
    keep_weights: bool = False
    changes: tuple[str, ...] = ()  # since an earlier run, which this one therefore doesn't reuse

    def is_done(self, output_directory: OutputDirectory) -> bool:
        """Whether the run has finished or diverged, and any weights that it must keep are valid."""
        outcome = output_directory.read_outcome(self.id)
        if isinstance(outcome, RunRecord) and self.keep_weights:
            return is_valid_checkpoint(output_directory.get_path("weights", self.id))
        return outcome is not None

    def __str__(self) -> str:
        config = self.config
        domains = f"→ {config.target}" if config.target else f"from {config.source or 'all domains'}"
        return f"{config.method} {domains}, seed {config.seed}"


def apply_run_key(config: RunConfig, key: RunKey) -> RunConfig:
    """A validated copy of `config` with the domains and the seed of `key`."""
    try:
        return RunConfig(**dict(config) | key._asdict())
    except ValidationError as error:
        raise InputError(format_validation_error(error)) from None


def _get_json_defaults(parts: tuple[type[Part], ...]) -> dict[str, Any]:
    return dict(to_jsonable_python(get_default_settings(parts), fallback=str))


def _describe_candidate(row: int, defaults: dict[str, Any], config: RunConfig, **fields: Any) -> HyperparameterConfig:
    values = config.model_dump(mode="json", exclude=set(RUN_KEY_FIELDS))
    at_default = [key for key, value in values.items() if key in defaults and defaults[key] == value]
    return HyperparameterConfig(row=row, spec=values, at_default=at_default, **fields)


def _strip_paths(settings: dict[str, Any]) -> dict[str, Any]:
    """The settings as JSON values, with a weights file reduced to its name, so that a plan holds no local path."""
    stripped = {key: Path(str(value)).name if key == "weights" else value for key, value in settings.items()}
    return dict(to_jsonable_python(stripped, fallback=str))


def create_benchmark_plan(study: Study, table: ComparisonConfig) -> ComparisonPlan:
    """The plan of a table on any official copy of its benchmark. It needs no data."""
    benchmark = BENCHMARKS[str(table.data)]
    candidates = iterate_candidates(study, table, benchmark.name, {})
    return ComparisonPlan(
        table=table,
        dataset=benchmark.name,
        dataset_title=benchmark.title,
        data_fingerprint=None,
        official=True,
        all_domains=list(benchmark.counts),
        domains=list(benchmark.counts),
        seeds=list(range(table.seeds)),
        candidates=[
            _describe_candidate(row, _get_json_defaults(method.parts), config) for row, method, config, _ in candidates
        ],
        study=study.name,
    )


class JobPlanner:
    """Creates and checks the jobs of one call. It caches the splits, hashes and stored metadata that they share."""

    def __init__(self, output_directory: OutputDirectory) -> None:
        check_package_is_current()
        self.output_directory = output_directory
        self._get_split = functools.cache(DomainSplit)
        self._get_inputs: Callable[..., RunInputs] = functools.cache(collect_run_inputs)
        self._get_defaults: Callable[..., dict[str, Any]] = functools.cache(_get_json_defaults)
        self._index = RunIndex(output_directory)
        clear_function_reads()
        clear_library_cache()

    def get_code_fingerprint(self, dataset: Dataset, method: Method, config: RunConfig) -> CodeFingerprint:
        """The fingerprint of the code that would train `config` now. It is the same for every target and seed."""
        return CodeFingerprint(inputs=self._get_inputs(config.backbone, method.parts).hashes)

    def create_job(
        self, dataset: Dataset, method: Method, config: RunConfig, code: CodeFingerprint, weights_file: Path | None
    ) -> Job:
        """The job for `config`. It takes the id of a record or checkpoint with the same configuration, data and code."""
        count = len(self._get_split(dataset, *get_split_arguments(config)).train)
        if config.batch_size > count and not config.per_domain:
            raise InputError(
                f"batch_size={config.batch_size} is larger than the training set; choose from 1 to {count}"
            )
        key = RunKey(*(getattr(config, name) for name in RUN_KEY_FIELDS))
        run_id, code, changes = self._index.match_run(
            _describe_candidate(0, self._get_defaults(method.parts), config), key, dataset.fingerprint, code
        )
        user_inputs = self._get_inputs(config.backbone, method.parts).user
        return Job(run_id, config, method, dataset, code, user_inputs, count, weights_file, changes=changes)

    def plan_table(
        self,
        study: Study,
        table: ComparisonConfig,
        dataset: Dataset,
        overrides: dict[str, Any],
        seeds: Sequence[int],
        targets: Sequence[str],
    ) -> tuple[ComparisonPlan, list[Job]]:
        """The plan of `table` on `dataset`, and its jobs. Empty `targets` select every domain."""
        data = table.data if table.data in NAMED_DATASETS else None
        rows = tuple(row.model_copy(update={"settings": _strip_paths(row.settings)}) for row in table.rows)
        plan = ComparisonPlan(
            table=table.model_copy(update={"data": data, "settings": _strip_paths(table.settings), "rows": rows}),
            dataset=dataset.name,
            dataset_title=BENCHMARKS[dataset.name].title if dataset.official else dataset.name,
            data_fingerprint=dataset.fingerprint,
            official=dataset.official,
            all_domains=dataset.domains,
            domains=[domain for domain in dataset.domains if domain in targets or not targets],
            seeds=list(seeds),
            changes=_strip_paths(overrides),
            candidates=[],
            planned=format_current_time(),
            study=table.key if study.methods else "",  # only a user's study has `methods`
        )
        keys = [key for cell in product(plan.domains, seeds) for key in plan.get_run_keys(*cell)]
        validate_run_count(replace(study, tables=(table,)), overrides, len(keys))
        jobs = []
        for hparams_seed, seed in [(0, None), *product(range(1, table.search), seeds)]:  # the defaults serve all seeds
            seed_keys = [key for key in keys if seed in (None, key.seed)]
            candidates = iterate_candidates(study, table, dataset.name, overrides, hparams_seed, seed or 0)
            for row, method, config, weights_file in candidates:
                code = self.get_code_fingerprint(dataset, method, config)
                for key in seed_keys:
                    jobs.append(self.create_job(dataset, method, apply_run_key(config, key), code, weights_file))
                    code = jobs[-1].code  # it gains the files that stored runs have read
                defaults = self._get_defaults(method.parts)
                plan.candidates.append(_describe_candidate(row, defaults, config, code=code, seed=seed))
        return add_published_results(plan), jobs

    def prepare_jobs(self, jobs: Sequence[Job]) -> None:
        """Decode the images and build each distinct model once, so that an `InputError` comes before any training."""
        built = set()
        for job in jobs:
            split = self._get_split(job.dataset, *get_split_arguments(job.config))
            job.dataset.pixels(job.config.image_size)
            sizes = (split.num_classes, len(split.sources))
            model_hash = hash_json([job.config.model_dump(mode="json", exclude=set(RUN_KEY_FIELDS)), sizes])
            if model_hash in built:
                continue
            built.add(model_hash)
            device = get_default_device()
            try:
                with track_reads({}, (), ()), training_context(device):  # a part may cache what it reads here
                    build_step(job.config, job.method.parts, device, job.weights_file or job.config.weights, *sizes)
            except InputError:
                raise
            except Exception:  # this job will fail with its own error, and the others still run
                continue
