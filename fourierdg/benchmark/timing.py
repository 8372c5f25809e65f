"""Timers that wait for the GPU, and descriptions of what was timed."""

import time
from collections.abc import Callable
from typing import Any

import torch

from fourierdg.provenance.environment import get_commit, get_library_versions
from fourierdg.training.device import get_default_device, get_device_name
from fourierdg.training.trainer import Trainer


def read_clock() -> float:
    """Seconds, after all queued GPU work has finished."""
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter()


def measure_seconds(function: Callable[[], object], repeat_count: int) -> float:
    """The mean duration of `function()`."""
    start = read_clock()
    for _ in range(repeat_count):
        function()
    return (read_clock() - start) / repeat_count


def describe_trainer(trainer: Trainer) -> dict[str, Any]:
    """Table columns with the execution mode that was really used, so that a fallback is visible."""
    error = trainer.executor.max_relative_error
    return {
        "Engine": trainer.executor.name,
        "Gap (%)": "" if error is None else 100 * error,
        "Memory": trainer.memory,
        "Precision": trainer.precision,
    }


def describe_hardware() -> str:
    """A table's note with the device, the version of torch and the commit."""
    device_name = get_device_name(get_default_device())
    return f"Measured on {device_name}, torch {get_library_versions()['torch']}, commit {get_commit() or 'unknown':.8}."
