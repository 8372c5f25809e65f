"""Read a finished run's record and weights from an output directory."""

from pathlib import Path

from fourierdg.errors import CorruptFileError, InputError
from fourierdg.files import DEFAULT_OUTPUT
from fourierdg.results.output_directory import OutputDirectory
from fourierdg.results.records import RunRecord
from fourierdg.training.checkpoints import load_tensors
from fourierdg.training.saved_model import SavedModel


def find_record(run: str | RunRecord, output_directory: str | Path | None = None) -> RunRecord:
    """The stored record, with its `path` set. `output_directory` defaults to the one that `run` was saved in."""
    if output_directory is None:
        output_directory = run.path.parent.parent if isinstance(run, RunRecord) and run.path else DEFAULT_OUTPUT
    directory = OutputDirectory(output_directory)
    run_id = run.id if isinstance(run, RunRecord) else Path(run).name.removesuffix(".json")
    path = directory.get_path("runs", run_id)
    if not path.exists():
        ids = sorted(file.stem for file in directory.root.glob("weights/*.safetensors"))[:10]
        raise InputError(f"unknown run {run_id!r} in {directory.root}; runs with weights: {', '.join(ids) or 'none'}")
    return RunRecord.read(path).model_copy(update={"path": path})


def load_run(run: str | RunRecord, output_directory: str | Path | None = None) -> tuple[RunRecord, SavedModel]:
    """The run's record, and its selected model."""
    record = find_record(run, output_directory)
    assert record.path
    path = OutputDirectory(record.path.parent.parent).get_path("weights", record.id)
    if not path.exists():
        raise InputError(f"{record.id} has no saved weights; rerun its study with --keep-weights or keep_weights=True")
    try:
        return record, SavedModel(*load_tensors(path))
    except CorruptFileError as error:
        raise CorruptFileError(f"{error}; the command that made it will train it again") from None
