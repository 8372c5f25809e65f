"""A run's full probabilities on its target domain, in a file beside its record."""

import zipfile
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from fourierdg.errors import CorruptFileError, summarize_error
from fourierdg.files import check_format_version, remove_partial_writes, write_atomically

PREDICTIONS_FORMAT = 1


class Predictions(NamedTuple):
    indices: NDArray[np.int64]  # [N], into the dataset's samples
    labels: NDArray[np.int64]  # [N], into the record's `classes`
    probabilities: NDArray[np.float32]  # [N, the network's outputs], so without the classes that only the target has


def get_predictions_path(root: Path, run_id: str) -> Path:
    return root / "predictions" / f"{run_id}.npz"


def write_predictions(root: Path, run_id: str, predictions: Predictions) -> None:
    """Write atomically. The caller must hold the run's lock."""
    path = get_predictions_path(root, run_id)
    remove_partial_writes(path)
    with write_atomically(path) as temporary_path, temporary_path.open("wb") as file:
        np.savez(file, format=PREDICTIONS_FORMAT, **predictions._asdict())


def read_predictions(root: Path, run_id: str) -> Predictions | None:
    """Read a run's predictions from the output directory `root`. Return None if it has none, as under format 1."""
    path = get_predictions_path(root, run_id)
    if not path.exists():
        return None
    try:
        with path.open("rb") as file, np.load(file) as arrays:
            version = int(arrays["format"])
            fields = [arrays[name] for name in Predictions._fields] if version <= PREDICTIONS_FORMAT else []
    except (zipfile.BadZipFile, EOFError, KeyError, ValueError) as error:
        raise CorruptFileError(f"{path} is corrupt ({summarize_error(error):.100})") from None
    check_format_version(path, version, PREDICTIONS_FORMAT)
    return Predictions(*fields)
