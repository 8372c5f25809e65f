"""Tensors and JSON values in one safetensors file: written atomically, with a checksum, and without pickle."""

import json
import time
import zlib
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from fourierdg.errors import CorruptFileError, InputError, summarize_error
from fourierdg.files import check_format_version, write_atomically

CHECKPOINT_FORMAT = 3


def _compute_checksum(tensors: dict[str, Tensor], json_text: str) -> str:
    checksum = zlib.crc32(json_text.encode())
    for name in sorted(tensors):
        checksum = zlib.crc32(tensors[name].reshape(-1).view(torch.uint8).numpy().data, checksum)
    return str(checksum)


def save_tensors(path: Path, tensors: dict[str, Tensor], values: dict[str, Any] | None = None) -> None:
    """Write a checkpoint, or a run's selected model."""
    copies = {key: t.detach().to("cpu", copy=True, memory_format=torch.contiguous_format) for key, t in tensors.items()}
    json_text = json.dumps(values or {})
    header = {"format": str(CHECKPOINT_FORMAT), "values": json_text, "checksum": _compute_checksum(copies, json_text)}
    with write_atomically(path) as temporary_path:
        temporary_path.write_bytes(safetensors.torch.save(copies, header))


def load_tensors(path: Path) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """Read the tensors and values that `save_tensors` wrote, or raise `CorruptFileError`."""
    try:
        with safetensors.safe_open(path, "pt") as file:
            header = file.metadata() or {}
            check_format_version(path, int(header["format"]), CHECKPOINT_FORMAT)
            tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118 (not a dict)
        if _compute_checksum(tensors, header["values"]) != header["checksum"]:
            raise ValueError("checksum mismatch")
        return tensors, json.loads(header["values"])
    except InputError:
        raise
    except (safetensors.SafetensorError, KeyError, ValueError) as error:
        raise CorruptFileError(f"{path} is corrupt ({summarize_error(error):.100})") from None


def read_checkpoint_metadata(path: Path) -> Any:
    """Return a checkpoint's values without verifying its checksum, or `{}` if it is missing or unreadable."""
    try:
        with safetensors.safe_open(path, "pt") as file:
            return json.loads((file.metadata() or {})["values"])
    except (safetensors.SafetensorError, FileNotFoundError, KeyError, ValueError):
        return {}


def is_valid_checkpoint(path: Path) -> bool:
    """Return whether the file exists and is not corrupt."""
    try:
        load_tensors(path)
    except (CorruptFileError, FileNotFoundError):
        return False
    return True


class CheckpointScheduler:
    """Spaces checkpoints so that writing them takes at most 2% of a run's time."""

    def __init__(self, tensors: dict[str, Tensor]) -> None:
        self._start_time = time.monotonic()
        self._schedule_next(sum(tensor.nbytes for tensor in tensors.values()) / 200e6)  # assumes 200 MB/s

    def _schedule_next(self, write_seconds: float) -> None:
        now = time.monotonic()
        self._due_time = now + max(50 * write_seconds, 1.0, min((now - self._start_time) / 4, 120))

    def is_due(self) -> bool:
        return time.monotonic() >= self._due_time

    def save(self, path: Path, tensors: dict[str, Tensor], values: dict[str, Any]) -> float:
        """Write a checkpoint, and return the seconds that it took."""
        tensors["count"].item()  # synchronises, so that the GPU's queued steps are not timed
        start_time = time.monotonic()
        save_tensors(path, tensors, values)
        write_seconds = time.monotonic() - start_time
        self._schedule_next(write_seconds)
        return write_seconds
