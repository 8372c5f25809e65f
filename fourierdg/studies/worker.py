"""Train a list of jobs in this process.

There is no scheduler: every worker has the whole list, and a run belongs to the process that locks it first.
"""

import logging
import shutil
import tempfile
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from functools import partial
from pathlib import Path

import filelock

from fourierdg.console import track_progress
from fourierdg.errors import CorruptFileError, InputError, TrainingInterrupted, is_expected_error, summarize_error
from fourierdg.files import remove_partial_writes
from fourierdg.formatting import format_truncated_list
from fourierdg.provenance.file_reads import hash_path
from fourierdg.results.output_directory import OutputDirectory
from fourierdg.results.records import DivergedRunRecord, RunOutcome, RunRecord
from fourierdg.studies.deadline import Deadline
from fourierdg.studies.jobs import Job
from fourierdg.studies.recording import collect_data_warnings, save_record
from fourierdg.studies.run_metadata import build_metadata, track_job_files
from fourierdg.training.checkpoints import CheckpointScheduler, load_tensors
from fourierdg.training.device import get_default_device, training_context
from fourierdg.training.trainer import DivergenceError, Trainer

logger = logging.getLogger(__name__)

StepCallback = Callable[[str, float], bool]  # takes a description and the completed fraction; True stops the run


def _quarantine_corrupt_files(job: Job, directory: OutputDirectory) -> None:
    """Quarantine the run's corrupt files."""
    for subdirectory in ("runs", "diverged", "checkpoints", "weights"):
        path = directory.get_path(subdirectory, job.id)
        read = {"runs": RunRecord.read, "diverged": DivergedRunRecord.read}.get(subdirectory, load_tensors)
        remove_partial_writes(path)
        try:
            if path.exists():
                read(path)
        except CorruptFileError as error:
            directory.quarantine_file(path, f"{error}, so the run is trained again")


@contextmanager
def _copy_weights_file(job: Job) -> Iterator[Path | None]:
    """Yield a private copy of the initial weights with the planned hash, because the original may be replaced."""
    if job.weights_file is None:
        yield None
        return
    with tempfile.TemporaryDirectory() as directory:
        copy = Path(shutil.copy(job.weights_file, directory))
        if f"file:{hash_path(copy)}" != job.config.weights:
            raise InputError(f"{job.weights_file} changed after the study started; run the study again")
        yield copy


def _format_progress(job: Job, trainer: Trainer) -> str:
    text = f"{job}, epoch {min(len(trainer.history) + 1, job.config.epochs)}/{job.config.epochs}"
    if trainer.history:
        text += ", loss {loss:.3f}, validation {val_accuracy:.1f}%".format_map(trainer.history[-1])
    return text


def train_job(job: Job, directory: OutputDirectory, on_step: StepCallback, engine: str = "auto") -> RunOutcome:
    """Train a job from its checkpoint, if any, to its record. The caller must hold the job's lock."""
    _quarantine_corrupt_files(job, directory)
    if job.changes:
        logger.info(f"{job} is trained again, because of a change in: {format_truncated_list(job.changes, 5)}")
    device = get_default_device()
    checkpoint = directory.get_path("checkpoints", job.id)
    timing = dict.fromkeys(("setup", "steps", "scoring", "checkpoints"), 0.0)
    start_time = time.monotonic()
    with (
        _copy_weights_file(job) as weights_file,
        track_job_files(job, directory) as update_job,
        training_context(device),
        closing(Trainer(job.config, job.method.parts, job.dataset, device, engine, weights_file)) as trainer,
    ):
        if checkpoint.exists():
            tensors, metadata = load_tensors(checkpoint)
            trainer.load_checkpoint(tensors, metadata)
            if trainer.global_step:
                timing = metadata["timing"]
                logger.info(f"{job.id} resumes at step {trainer.global_step}")
            del tensors
        notes = collect_data_warnings(job, trainer)
        scheduler = CheckpointScheduler(trainer.step.get_tensors())
        epoch_count = len(trainer.history)
        timing["setup"] += time.monotonic() - start_time
        start_time = time.monotonic()
        try:
            for _ in trainer.iterate_steps():
                timing["scoring" if len(trainer.history) > epoch_count else "steps"] += time.monotonic() - start_time
                should_stop = on_step(_format_progress(job, trainer), trainer.global_step / trainer.total_steps)
                if should_stop or scheduler.is_due():
                    tensors, metadata = trainer.get_checkpoint()
                    metadata |= {"timing": timing, "identity": build_metadata(update_job())}
                    timing["checkpoints"] += scheduler.save(checkpoint, tensors, metadata)
                if should_stop:
                    raise TrainingInterrupted
                epoch_count = len(trainer.history)
                start_time = time.monotonic()
            outcome: RunOutcome = save_record(update_job(), directory, trainer, timing, notes)
        except DivergenceError as error:
            outcome = DivergedRunRecord(**build_metadata(update_job()), reason=str(error))
            outcome.write(directory.get_path("diverged", job.id))
    checkpoint.unlink(missing_ok=True)
    return outcome


def run_jobs(
    jobs: Sequence[Job],
    directory: OutputDirectory,
    deadline: Deadline,
    engine: str,
    on_failure: Callable[[Job, Exception], None],
    on_start: Callable[[Job], None] = lambda job: None,
    on_finish: Callable[[RunOutcome], None] = lambda outcome: None,
    wait: bool = True,
) -> None:
    """Train each job that is neither done nor locked. With `wait`, retry the locked ones in case their worker dies."""
    pending = dict(enumerate(jobs))

    def on_step(index: int, text: str, fraction: float) -> bool:
        update_progress(f"run {index + 1} of {len(jobs)}: {text}", (index + fraction) / len(jobs))
        return deadline.is_reached

    with track_progress() as update_progress:
        while pending:
            pending_count = len(pending)
            for index, job in list(pending.items()):
                if deadline.is_reached:
                    return
                try:
                    with directory.get_lock(job.id).acquire(timeout=0):
                        if not job.is_done(directory):
                            on_start(job)
                            on_finish(train_job(job, directory, partial(on_step, index), engine))
                except filelock.Timeout:
                    continue
                except Exception as error:  # one run's failure must not stop the others
                    on_failure(job, error)
                del pending[index]
            if pending and not wait:
                return
            if len(pending) == pending_count:  # every pending job was locked in this pass
                index = min(pending)
                on_step(index, f"{pending[index]}: locked by another worker", 0)
                time.sleep(0.5)


def log_outcome(outcome: RunOutcome) -> None:
    logger.info(str(outcome))


def log_failure(job: Job, error: Exception) -> str:
    """Log a run's error, with a traceback if it is unexpected, and return its summary."""
    logger.warning(f"{job.id} failed: {summarize_error(error)}")
    if not is_expected_error(error):
        logger.warning("".join(traceback.format_exception(error, limit=-3)))
    return summarize_error(error)
