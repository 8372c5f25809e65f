"""The layout of an output directory. Runs share no file, so directories from different machines merge by copying."""

import logging
import uuid
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path

from filelock import BaseFileLock
from pydantic import TypeAdapter

from fourierdg.errors import CorruptFileError, InputError
from fourierdg.files import DEFAULT_OUTPUT, REFERENCE_DIRECTORY, create_lock, hash_json, is_inside, resolve_output_path
from fourierdg.results.artifacts import Artifact
from fourierdg.results.plans import ComparisonPlan, merge_plans, migrate_plan
from fourierdg.results.records import DivergedRunRecord, RunOutcome, RunRecord

logger = logging.getLogger(__name__)


class OutputDirectory:
    """Reads and locates the files under `root`. `read_errors` collects a message for each unreadable one."""

    def __init__(self, path: str | Path = DEFAULT_OUTPUT) -> None:
        self.root = resolve_output_path(path)
        if self.root.exists() and not self.root.is_dir():
            raise InputError(f"the output directory {self.root} is a file")
        self.is_reference = self.root.resolve() == REFERENCE_DIRECTORY
        self.read_errors: dict[Path, str] = {}

    def validate_location(self, data_directory: str) -> None:
        """Raise `InputError` if training would write into `data_directory` or the reference directory."""
        if is_inside(self.root, REFERENCE_DIRECTORY):
            raise InputError(f"{REFERENCE_DIRECTORY} is for the reference runs; choose another directory with --out")
        if is_inside(self.root, data_directory):
            raise InputError(f"the output directory {self.root} is inside the data directory; change it with --out")

    def get_path(self, subdirectory: str, name: str) -> Path:
        """The path of a file in `runs`, `diverged`, `plans`, `sources`, `checkpoints` or `weights`."""
        suffix = "safetensors" if subdirectory in ("checkpoints", "weights") else "json"
        return self.root / subdirectory / f"{name}.{suffix}"

    def get_lock(self, name: str) -> BaseFileLock:
        """The lock of the run `name`, which doesn't outlive its process."""
        return create_lock(self.root / "locks" / f"{name}.lock")

    def quarantine_file(self, path: Path, reason: str) -> None:
        """Move a corrupt or superseded file to `set-aside/`, so that nothing is overwritten."""
        directory = self.root / "set-aside"
        directory.mkdir(exist_ok=True)
        path.rename(directory / f"{path.stem}-{uuid.uuid4().hex[:6]}{path.suffix}")
        logger.warning(f"{reason}; moved to {directory}")

    def read_outcome(self, run_id: str) -> RunOutcome | None:
        """The record of a finished or diverged run, or None if it is missing or corrupt."""
        with suppress(FileNotFoundError, CorruptFileError):
            return RunRecord.read(self.get_path("runs", run_id))
        with suppress(FileNotFoundError, CorruptFileError):
            return DivergedRunRecord.read(self.get_path("diverged", run_id))
        return None

    def _read_all[T](self, name: str, read: Callable[[Path], T], prefixes: Collection[str] | None = None) -> list[T]:
        models = []
        for path in sorted((self.root / name).glob("[!.]*.json")):
            try:
                if prefixes is None or path.stem.rpartition("-")[0] in prefixes:
                    models.append(read(path))
            except InputError as error:
                self.read_errors[path] = str(error)
        return models

    def read_outcomes(self, id_prefixes: Collection[str] | None = None) -> list[RunOutcome]:
        """Finished and diverged runs, oldest first: all, or those whose id is one of `id_prefixes` plus a hash."""
        runs: list[RunOutcome] = [*self._read_all("runs", RunRecord.read, id_prefixes)]
        runs += self._read_all("diverged", DivergedRunRecord.read, id_prefixes)
        return sorted(runs, key=lambda run: run.finished)

    def read_plans(self, runs: Sequence[RunOutcome]) -> list[ComparisonPlan]:
        """One merged plan for each table, newest first. `runs` are needed to migrate plans of format 1."""
        migrate = partial(migrate_plan, runs_by_id={run.id: run for run in runs})
        return merge_plans(self._read_all("plans", partial(ComparisonPlan.read, migrate=migrate)))

    def read_artifacts(self) -> list[Artifact]:
        return self._read_all("exhibits", Artifact.read)

    def save_plan(self, plan: ComparisonPlan) -> None:
        plan.write(self.get_path("plans", f"{plan.name}-{hash_json(plan.model_dump(exclude={'planned'}), 6)}"))


def read_catalogue_plans(runs: Sequence[RunOutcome] = ()) -> list[ComparisonPlan]:
    """The plans that every report lists, written by `make reference`, with any further seeds that `runs` have."""
    plans = []
    for plan in TypeAdapter(list[ComparisonPlan]).validate_json((REFERENCE_DIRECTORY / "catalogue.json").read_bytes()):
        any_seed_plan = plan.model_copy(update={"seeds": list({run.spec["seed"] for run in runs})})
        seeds = {run.spec["seed"] for matches in any_seed_plan.match_runs(runs) for run in matches}
        plans.append(plan.model_copy(update={"seeds": sorted({*plan.seeds, *seeds})}))
    return plans
