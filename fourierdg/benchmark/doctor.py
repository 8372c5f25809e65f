"""`fourierdg doctor`: check and time each engine on this machine, with synthetic images and random weights."""

import logging
import math
import platform
import shutil
import subprocess
import tempfile
from collections.abc import Sequence
from contextlib import closing
from itertools import cycle
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image

from fourierdg.benchmark.timing import describe_trainer, measure_seconds
from fourierdg.data.dataset import Dataset, load_data
from fourierdg.errors import InputError, summarize_error
from fourierdg.methods.registry import resolve_method
from fourierdg.provenance.environment import get_commit, get_library_versions
from fourierdg.results.artifacts import Artifact
from fourierdg.training.device import get_default_device, get_device_name, training_context
from fourierdg.training.spec import create_run_config
from fourierdg.training.trainer import Trainer

logger = logging.getLogger(__name__)
CHECKS: list[tuple[str, dict[str, Any]]] = [("mgfa", {"backbone": "resnet18"}), ("sam", {"backbone": "resnet50"})]
_EXPECTED_MODES = {"eager": "eager", "compiled": "compiled", "captured": "compiled+captured"}  # by requested engine


def _describe_machine() -> list[str]:
    """The software, the driver and the GPUs. It works even if torch can't initialise CUDA."""
    libraries = ", ".join(f"{name} {version}" for name, version in get_library_versions().items())
    build = f"built for CUDA {torch.version.cuda}" if torch.version.cuda else "built without CUDA"
    lines = [
        f"{platform.system()} {platform.machine()}; {libraries}; commit {get_commit() or 'unknown':.8}.",
        f"The wheel is torch {torch.__version__}, {build}.",
    ]
    if shutil.which("nvidia-smi"):
        query = ["nvidia-smi", "--query-gpu=name,compute_cap,memory.total,driver_version", "--format=csv,noheader"]
        output = subprocess.run(query, capture_output=True, text=True).stdout
        lines += [f"GPU, compute capability, memory, driver: {line}." for line in output.splitlines() if line]
    return lines


def _create_synthetic_dataset(cache_directory: Path) -> Dataset:
    """Upsampled noise, in three domains of seven classes."""
    noise = np.random.default_rng(0).integers(256, size=(3, 224, 8, 8, 3), dtype=np.uint8)
    domains = {}
    for name, images in zip("abc", noise, strict=True):
        domains[name] = [(Image.fromarray(image).resize((64, 64)), index % 7) for index, image in enumerate(images)]
    return load_data(domains, cache_directory=cache_directory)


def _check_engine(name: str, settings: dict[str, Any], engine: str, dataset: Dataset) -> dict[str, Any]:
    """One row. It fails if the trainer falls back from `engine`, as it does after a failed parity check."""
    device = get_default_device()
    method = resolve_method(name)
    config = create_run_config("", method, name, target="c", weights="random", **settings)
    row: dict[str, Any] = {"Case": f"{name}/{config.backbone}", "Requested": engine}
    logger.info(f"Checking {row['Case']}, {engine}")
    try:
        with training_context(device), closing(Trainer(config, method.parts, dataset, device, engine)) as trainer:
            batches = cycle(list(trainer.iterate_batches(trainer.sample_epoch(0), slice(3))))
            trainer.step.lr.fill_(config.lr)
            for repeat_count in (5, 40) if device.type == "cuda" else (2, 2):  # the first round is a warm-up
                seconds = measure_seconds(lambda: trainer.executor(*next(batches)), repeat_count)
            passed = trainer.executor.name == _EXPECTED_MODES[engine] and math.isfinite(trainer.step.loss_sum)
            row |= {"Result": "ok" if passed else "FAILED", **describe_trainer(trainer), "Step (ms)": 1000 * seconds}
    except Exception as error:  # any error belongs in the bug report
        row["Result"] = f"FAILED: {summarize_error(error):.200}"
    return row


def run_doctor(checks: Sequence[tuple[str, dict[str, Any]]] = CHECKS) -> tuple[Artifact, bool]:
    """The table of checks, and whether all of them passed. Each check is a method and its settings."""
    notes = _describe_machine()
    try:
        device = get_default_device()
    except InputError as error:
        row = {"Case": "the GPU", "Result": "FAILED"}
        notes.insert(0, str(error))
        return Artifact(kind="doctor", dataset="cuda", title="fourierdg doctor", notes=notes, rows=(row,)), False
    if device.type == "cuda":
        engines = list(_EXPECTED_MODES)
        notes.append("The gap is the relative error of an engine's first three steps against eager mode.")
    else:
        engines = ["eager"]
        notes.append("torch sees no GPU, so only the eager engine was checked.")
    with tempfile.TemporaryDirectory() as cache_directory:
        dataset = _create_synthetic_dataset(Path(cache_directory))
        rows = [_check_engine(name, settings, engine, dataset) for name, settings in checks for engine in engines]
    title = f"fourierdg doctor on {get_device_name(device)}"
    artifact = Artifact(kind="doctor", dataset=device.type, title=title, notes=notes, rows=tuple(rows))
    return artifact, all(row["Result"] == "ok" for row in rows)
