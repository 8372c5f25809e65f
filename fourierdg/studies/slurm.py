"""Run commands as Slurm jobs, through submitit. It requeues a job that is pre-empted or out of time."""

import logging
import shutil
import signal
import subprocess
import sys
import time
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from fourierdg.errors import InputError, summarize_error
from fourierdg.results.output_directory import OutputDirectory

logger = logging.getLogger(__name__)


@dataclass
class _SlurmTask:
    """Runs a command on a compute node, and forwards SIGTERM so that it saves a checkpoint."""

    command: list[str]

    def __call__(self) -> int:
        self._process = subprocess.Popen(self.command, start_new_session=True)
        signal.signal(signal.SIGTERM, self._handle_sigterm)
        while self._process.poll() is None:
            time.sleep(0.5)
        return self._process.returncode

    def _stop_process(self) -> None:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        self._process.terminate()
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(20)

    def _handle_sigterm(self, *_: object) -> None:
        self._stop_process()
        sys.exit(1)  # with no result, because Slurm may start this job again

    def checkpoint(self) -> Any:
        """Called by submitit before it requeues the job."""
        self._stop_process()
        return _import_submitit().helpers.DelayedSubmission(_SlurmTask(self.command))


@dataclass
class _SlurmJob:
    """The subset of `subprocess.Popen` that `supervise_processes` uses."""

    job: Any
    returncode: int | None = None
    query_time: float = field(default_factory=time.time)

    def poll(self) -> int | None:
        if self.returncode is None and self.job.paths.result_pickle.exists():
            self.returncode = 1 if self.job.exception() else self.job.result()
        elif self.returncode is None and time.time() > self.query_time + 15:
            # Unlike sacct, squeue needs no accounting database.
            squeue = subprocess.run(["squeue", "-h", "-j", self.job.job_id], capture_output=True, text=True)
            self.query_time = time.time()
            has_exited = not squeue.stdout.strip() and (squeue.returncode == 0 or "Invalid job id" in squeue.stderr)
            if has_exited and not self.job.paths.result_pickle.exists():
                self.returncode = 1
        return self.returncode

    def terminate(self) -> None:
        self.job.cancel(check=False)

    def kill(self) -> None:
        self.terminate()
        self.returncode = -signal.SIGTERM


def _import_submitit() -> Any:
    try:
        import submitit  # noqa: PLC0415 (an optional dependency)
    except ImportError:
        raise InputError('Slurm needs submitit: in a checkout, pip install ".[slurm]"') from None
    return submitit


def check_slurm() -> None:
    """Raise unless submitit and sbatch are both available."""
    _import_submitit()
    if not shutil.which("sbatch"):
        raise InputError("sbatch was not found, so this machine can't submit to Slurm")


def submit_to_slurm(commands: list[list[str]], directory: OutputDirectory, options: dict[str, str]) -> list[Any]:
    """Run commands as an array of Slurm jobs. `options` are sbatch's."""
    log_directory = directory.root / "slurm"
    executor = _import_submitit().SlurmExecutor(log_directory, max_num_timeout=100)
    executor.update_parameters(job_name="fourierdg", time=240, additional_parameters={"requeue": True} | options)
    try:
        jobs = executor.submit_array([_SlurmTask(command) for command in commands])
    except _import_submitit().core.utils.FailedJobError as error:
        raise InputError(f"Slurm rejected the jobs: {summarize_error(error)}") from None
    logger.info(f"Submitted Slurm jobs {', '.join(job.job_id for job in jobs)}; logs in {log_directory}")
    return [_SlurmJob(job) for job in jobs]
