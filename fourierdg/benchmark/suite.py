"""`fourierdg bench`: our trainer beside plain PyTorch, each in a fresh process with cold caches."""

import dataclasses
import logging
import multiprocessing
import os
import resource
import tempfile
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np
import torch

from fourierdg.benchmark.baseline import train_plain_pytorch
from fourierdg.benchmark.microbenchmarks import compare_losses
from fourierdg.benchmark.timing import describe_hardware, describe_trainer, read_clock
from fourierdg.data.dataset import Dataset, load_data
from fourierdg.errors import InputError
from fourierdg.methods.registry import resolve_method
from fourierdg.results.artifacts import Artifact
from fourierdg.training.device import get_default_device, select_precision, training_context
from fourierdg.training.spec import RunConfig, create_run_config
from fourierdg.training.splits import DomainSplit
from fourierdg.training.trainer import Trainer
from fourierdg.validation import validate_choice

logger = logging.getLogger(__name__)
CASES = ("sam/convnet", "mgfa/convnet", "sam/resnet18", "mgfa/resnet18", "sam/resnet50")


def _subsample(dataset: Dataset, config: RunConfig, steps: int | None, cache_directory: Path) -> Dataset:
    """The same fraction of every split, so that an epoch has at most `steps` steps."""
    split = DomainSplit(dataset, config.target)
    fraction = min(1, steps * config.batch_size / len(split.train)) if steps else 1
    selected = []
    for indices in (split.train, split.val, *split.targets.values()):
        selected += indices[np.linspace(0, len(indices) - 1, round(fraction * len(indices)) or 1).astype(int)].tolist()
    samples = [dataset.samples[index] for index in sorted(selected)]
    return dataclasses.replace(dataset, samples=samples, cache_directory=cache_directory)


def _train_ours(config: RunConfig, dataset: Dataset, resident: bool, columns: dict[str, Any]) -> Iterator[None]:
    """Yield after each epoch's steps and after its evaluation. `columns` receives the execution mode."""
    device = get_default_device()
    parts = resolve_method(config.method).parts
    with training_context(device), closing(Trainer(config, parts, dataset, device, resident=resident)) as trainer:
        for _ in trainer.iterate_steps():
            if trainer.global_step % trainer.steps_per_epoch == 0:
                columns |= describe_trainer(trainer)
                yield


def _time_phases(phases: Iterator[None], steps_per_epoch: int) -> dict[str, Any]:
    """Time alternating training and evaluation phases. The step's time excludes the first epoch."""
    timestamps = [read_clock(), *(read_clock() for _ in phases)]
    training, evaluation = np.diff(timestamps).reshape(-1, 2).T
    host_peak = 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return {
        "step": float(1000 * training[1:].mean() / steps_per_epoch),
        "run": timestamps[-1] - timestamps[0],
        "peak": (torch.cuda.max_memory_allocated() if torch.cuda.is_initialized() else host_peak) / 2**30,
        "startup": float(training[0] - training[1]),
        "evaluation": float(evaluation[-1]),
    }


def _time_training(is_plain: bool, config: RunConfig, data: str, steps: int | None) -> dict[str, Any]:
    device = get_default_device()
    with tempfile.TemporaryDirectory() as cold_cache:  # so that decoding is timed too
        dataset = _subsample(load_data(data), config, steps, Path(cold_cache))
        steps_per_epoch = len(DomainSplit(dataset, config.target).train) // config.batch_size
        if is_plain:
            return _time_phases(train_plain_pytorch(config, dataset, device), steps_per_epoch)
        columns: dict[str, Any] = {}
        timings = _time_phases(_train_ours(config, dataset, True, columns), steps_per_epoch)
        if device.type == "cuda":
            timings["streamed"] = _time_phases(_train_ours(config, dataset, False, {}), steps_per_epoch)["step"]
        return timings | {"columns": columns}


def _set_compiler_cache(directory: str) -> None:
    os.environ.update(TORCHINDUCTOR_CACHE_DIR=directory, TRITON_CACHE_DIR=directory)


def _run_in_fresh_process[T](function: Callable[..., T], *arguments: Any) -> T:
    context = multiprocessing.get_context("spawn")
    with tempfile.TemporaryDirectory() as cache, ProcessPoolExecutor(1, context, _set_compiler_cache, (cache,)) as pool:
        return pool.submit(function, *arguments).result()


def _create_config(case: str, dataset: Dataset, precision: str) -> RunConfig:
    method, backbone = case.split("/")
    settings = {"backbone": backbone, "epochs": 3, "weights": "random", "precision": precision, "lr": 1e-3}
    config = create_run_config("", resolve_method(method), method, target=dataset.domains[-1], **settings)
    if config.batch_size > len(DomainSplit(dataset, config.target).train):
        raise InputError(f"{case} needs {config.batch_size} training images, and {dataset.name} has fewer")
    return config


def _compare_training(case: str, config: RunConfig, dataset: Dataset, steps: int | None) -> dict[str, Any]:
    if steps is None and get_default_device().type == "cpu":
        steps = 18 if config.backbone == "convnet" else 2
    logger.info(f"Timing {case}")
    plain = _run_in_fresh_process(_time_training, True, config, dataset.location, steps)
    ours = _run_in_fresh_process(_time_training, False, config, dataset.location, steps)
    row = {
        "Case": case,
        **ours["columns"],
        "Plain step (ms)": plain["step"],
        "Our step (ms)": ours["step"],
        "Speed-up": plain["step"] / ours["step"],
        "Plain run (s)": plain["run"],
        "Our run (s)": ours["run"],
        "Plain peak (GiB)": plain["peak"],
        "Our peak (GiB)": ours["peak"],
    }
    if "streamed" in ours:
        row["Streamed step (ms)"] = ours["streamed"]
        row["Our start-up (s)"] = ours["startup"]
        row["Our evaluation, an epoch (s)"] = ours["evaluation"]
    return row


def _create_artifact(kind: str, subject: str, title: str, method: str, rows: list[dict[str, Any]]) -> Artifact:
    notes = [method, describe_hardware()]
    return Artifact(kind=f"bench-{kind}", dataset=subject, title=title, notes=notes, rows=tuple(rows))


def run_benchmarks(
    data: str | None = None, cases: Sequence[str] = (), steps: int | None = None, precision: str = "auto"
) -> Iterator[Artifact]:
    """Time training, and then MGFA's loss. The default `data` is PACS with a GPU, and the demo without one."""
    device = get_default_device()
    has_gpu = device.type == "cuda"
    cases = [validate_choice("case", case, CASES) for case in cases or CASES]
    if steps is not None and steps < 1:
        raise InputError(f"steps={steps}: choose 1 or more")
    dataset = load_data(data or ("pacs" if has_gpu else "demo"))
    configs = {case: _create_config(case, dataset, precision) for case in cases}
    rows = [_compare_training(case, config, dataset, steps) for case, config in configs.items()]
    precision = select_precision(precision, device)
    subset = "" if has_gpu and not steps else f", subsampled to {steps or 'a few'} steps an epoch at most"
    method = (
        f"Three epochs of {dataset.name}{subset}, from cold caches. Plain is in float32, with PyTorch's defaults. "
        "The step includes the data pipeline; the run adds start-up and evaluation. "
        f"Peak memory is {'the GPU’s' if has_gpu else 'the main process’s'}."
    )
    title = f"Training on {dataset.name} in {precision}, against plain PyTorch"
    yield _create_artifact(f"steps-{device.type}-{precision}", dataset.name, title, method, rows)

    dims = (512, 2048) if has_gpu else (512,)
    rows = [_run_in_fresh_process(compare_losses, dim, class_count, device) for dim in dims for class_count in (7, 65)]
    method = "Update, loss and backward pass at batch 128, in float32; the median of seven rounds."
    yield _create_artifact("loss", device.type, "MGFA's loss alone", method, rows)
