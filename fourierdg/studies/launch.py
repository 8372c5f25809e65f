"""Train jobs in worker processes: one for each GPU, or an array of Slurm jobs.

The parent writes the jobs to a queue file. Beside it, a worker writes `<run id>.failed` for each failure, and the id
of its current run to `<worker index>.current`. If a worker dies, that run has failed, and new workers take the rest.
"""

import functools
import json
import logging
import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from pydantic import TypeAdapter

from fourierdg.console import track_progress
from fourierdg.data.dataset import Dataset, load_data
from fourierdg.errors import InputError
from fourierdg.files import build_python_command, write_text
from fourierdg.methods.registry import resolve_method
from fourierdg.models.backbones import is_user_backbone
from fourierdg.results.metadata import CodeFingerprint
from fourierdg.results.output_directory import OutputDirectory
from fourierdg.results.records import RunOutcome
from fourierdg.studies.deadline import Deadline
from fourierdg.studies.jobs import Job, JobPlanner
from fourierdg.studies.slurm import check_slurm, submit_to_slurm
from fourierdg.studies.worker import log_failure, log_outcome, run_jobs
from fourierdg.training.device import log_default_device
from fourierdg.training.spec import RunConfig
from fourierdg.training.trainer import ENGINES
from fourierdg.user_code import INCLUDED_FILES, include_files
from fourierdg.validation import validate_choice

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class ExecutionOptions:
    """How and where jobs are trained."""

    engine: str = "auto"
    workers: int | None = None  # by default one for each of several GPUs, or four on Slurm
    slurm: dict[str, str] | None = None  # sbatch's options

    def validate(self) -> None:
        """Check the engine, and either check Slurm or log the local device."""
        validate_choice("engine", self.engine, ENGINES)
        if self.slurm is None:
            log_default_device()
        else:
            check_slurm()

    def should_use_workers(self, jobs: Sequence[Job]) -> bool:
        is_requested = self.slurm is not None or bool(self.workers) or torch.cuda.device_count() > 1
        if not is_requested or all(map(is_serializable, jobs)):
            return is_requested
        reason = "a worker can load parts only from included files, and data only from files"
        if self.slurm is not None:
            raise InputError(f"this study can't run on Slurm: {reason}")
        logger.warning(f"Training in this process alone: {reason}")
        return False


def is_serializable(job: Job) -> bool:
    """Whether another process can load the job's parts, backbone and data. A notebook cell's are out of its reach."""
    for definition in job.user_inputs.roots.values():
        module = sys.modules.get(definition.__module__)
        file = Path(getattr(module, "__file__", "/"))
        if module is sys.modules["__main__"] or not any(file.is_relative_to(path.parent) for path in INCLUDED_FILES):
            return False
    return bool(job.dataset.location) and not is_user_backbone(job.config.backbone)


def _serialize_job(job: Job) -> dict[str, Any]:
    return {
        "id": job.id,
        "config": job.config.model_dump(mode="json"),
        "data": job.dataset.location,
        "data_fingerprint": job.dataset.fingerprint,
        "code": job.code,
        "weights_file": job.weights_file and str(job.weights_file),
        "keep_weights": job.keep_weights,
        "changes": job.changes,
    }


def _deserialize_job(entry: dict[str, Any], dataset: Dataset, planner: JobPlanner) -> Job:
    values = dict(entry["config"])
    method = resolve_method(values["method"])
    for part in method.parts:  # RunConfig doesn't know these types, and JSON turns a tuple or a set into a list
        for name, (annotation, _) in part.settings().items():
            adapter = TypeAdapter(annotation)
            values[name] = adapter.dump_python(adapter.validate_python(entry["config"][name]))
    weights_file = entry["weights_file"] and Path(entry["weights_file"])
    job = planner.create_job(
        dataset, method, RunConfig.model_validate(values), CodeFingerprint(*entry["code"]), weights_file
    )
    return replace(job, id=entry["id"], keep_weights=entry["keep_weights"], changes=tuple(entry["changes"]))


def _exit_with_parent(parent_pid: int) -> None:
    while os.getppid() == parent_pid:
        time.sleep(1)
    os.kill(os.getpid(), signal.SIGTERM)


def run_worker(queue_file: str, worker_index: int) -> None:
    """The entry point of a worker process. It rejects a job whose code or data changed after planning."""
    signal.signal(signal.SIGUSR2, signal.SIG_IGN)  # Slurm's pre-emption warning reaches every process of a job
    threading.Thread(target=_exit_with_parent, args=[os.getppid()], daemon=True).start()
    queue = json.loads(Path(queue_file).read_bytes())
    current_file = Path(queue_file).with_name(f"{worker_index}.current")

    def on_start(job: Job) -> None:
        write_text(current_file, job.id, durable=False)

    def on_finish(outcome: RunOutcome) -> None:
        current_file.unlink()
        log_outcome(outcome)

    def on_failure(job: Job, error: Exception) -> None:
        with suppress(OSError):  # the disk may be the cause
            write_text(current_file.with_name(f"{job.id}.failed"), log_failure(job, error), durable=False)

    for file in queue["include"]:
        with suppress(InputError):  # it failed in the parent too, so no job needs it
            include_files([file])
    planner = JobPlanner(OutputDirectory(queue["output_directory"]))
    get_dataset = functools.cache(load_data)
    jobs = []
    for entry in queue["jobs"]:
        job = _deserialize_job(entry, get_dataset(entry["data"]), planner)
        changes = job.code.find_changes(planner.get_code_fingerprint(job.dataset, job.method, job.config))
        changes += ["the data"] if job.dataset.fingerprint != entry["data_fingerprint"] else []
        if changes:
            reason = "the code or the data changed after the study started, or differs in each process"
            on_failure(job, InputError(f"{reason} ({', '.join(changes)}); run the study again"))
        else:
            jobs.append(job)
    with Deadline() as deadline:
        wait = worker_index == 0
        run_jobs(jobs, planner.output_directory, deadline, queue["engine"], on_failure, on_start, on_finish, wait)


def get_worker_environments(workers: int | None) -> list[dict[str, str]]:
    """Each worker's environment variables. By default there is one per visible GPU; more share the GPUs or cores."""
    if gpu_count := torch.cuda.device_count():
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        gpu_ids = visible.split(",") if visible else [str(index) for index in range(gpu_count)]
        return [{"CUDA_VISIBLE_DEVICES": gpu_ids[index % gpu_count]} for index in range(workers or gpu_count)]
    return [{"OMP_NUM_THREADS": str(max(1, torch.get_num_threads() // (workers or 1)))} for _ in range(workers or 1)]


def _start_workers(queue: Path, max_count: int, directory: OutputDirectory, options: ExecutionOptions) -> list[Any]:
    environments = get_worker_environments(options.workers or (None if options.slurm is None else 4))[:max_count]
    commands = [build_python_command(__name__, "run_worker", str(queue), index) for index in range(len(environments))]
    if options.slurm is not None:
        return submit_to_slurm(commands, directory, options.slurm)
    return [
        subprocess.Popen(command, env=os.environ | environment, stdout=2, start_new_session=True)
        for command, environment in zip(commands, environments, strict=True)
    ]


def supervise_processes(processes: list[Any], deadline: Deadline, on_poll: Callable[[], None] = lambda: None) -> None:
    """Wait for the processes. Terminate them at the soft deadline, and kill them at the hard one or on an error."""
    is_terminating = False
    try:
        while running := [process for process in processes if process.poll() is None]:
            if deadline.is_reached and not is_terminating:
                is_terminating = True
                for process in running:
                    process.terminate()
            if time.time() >= deadline.hard_deadline:
                return
            on_poll()
            time.sleep(0.1)
    finally:
        for process in processes:
            if process.poll() is None:
                process.kill()


def launch_workers(
    jobs: list[Job], directory: OutputDirectory, deadline: Deadline, options: ExecutionOptions, failures: dict[str, str]
) -> None:
    """Train the jobs in other processes, and add their errors to `failures`. Only a record counts as success."""

    def show_progress() -> None:
        done_count = sum(directory.get_path("runs", job.id).exists() for job in jobs)
        update_progress(f"{done_count} of {len(jobs)} runs done", done_count / len(jobs))

    included = [str(path) for path in INCLUDED_FILES if path.exists()]
    header = {"output_directory": str(directory.root), "engine": options.engine, "include": included}
    pending = jobs
    while pending and not deadline.is_reached:
        with (
            tempfile.TemporaryDirectory(prefix=".queue-", dir=directory.root) as queue_directory,
            track_progress() as update_progress,
        ):
            queue = Path(queue_directory, "queue.json")
            write_text(queue, json.dumps(header | {"jobs": [_serialize_job(job) for job in pending]}))
            processes = _start_workers(queue, len(pending), directory, options)
            supervise_processes(processes, deadline, show_progress)
            failures |= {path.stem: path.read_text(encoding="utf-8") for path in queue.parent.glob("*.failed")}
            for path in queue.parent.glob("*.current"):
                if processes[int(path.stem)].poll() and not deadline.is_reached:
                    failures.setdefault(path.read_text(), "its process was killed, perhaps for lack of memory")
        remaining = [job for job in pending if job.id not in failures and not job.is_done(directory)]
        if len(remaining) == len(pending) and not deadline.is_reached:  # another round would end the same way
            failures |= {job.id: "the workers exited without training it; see their output" for job in remaining}
            return
        pending = remaining
