"""The cost of MGFA: its overhead on a training step (the paper's Table 5), and its loss alone."""

import math
from collections.abc import Callable
from itertools import cycle
from statistics import median
from typing import Any

import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from fourierdg.benchmark.baseline import GatheredLoss
from fourierdg.benchmark.timing import describe_hardware, measure_seconds
from fourierdg.data.dataset import Dataset
from fourierdg.methods.registry import resolve_method
from fourierdg.methods.upper_bound import MGFALoss
from fourierdg.results.artifacts import Artifact
from fourierdg.results.statistics import estimate
from fourierdg.studies.candidates import create_config_and_weights
from fourierdg.training.device import get_default_device, training_context
from fourierdg.training.spec import get_setting_names
from fourierdg.training.trainer import Trainer

_PUBLISHED_OVERHEAD = {  # counted / timed, in percent
    "resnet18": {"pacs": "0.14 / 1.04", "vlcs": "0.1 / 0.94", "digits_dg": "0.2 / 0.39"},
    "resnet50": {"pacs": "0.04 / 1.93", "vlcs": "0.03 / 0.58", "digits_dg": "0.07 / 0.50"},
}


def _prepare_step(dataset: Dataset, method_name: str, settings: dict[str, Any]) -> tuple[int, Callable[[], object]]:
    """The FLOPs of one step's convolutions and matrix products, and a function that takes a step."""
    method = resolve_method(method_name)
    settings = {key: value for key, value in settings.items() if key in get_setting_names(method.parts)}
    settings = {"weights": "random"} | settings | {"target": dataset.domains[-1]}
    config, weights_file = create_config_and_weights(dataset.name, method, "mgfa", settings)
    trainer = Trainer(config, method.parts, dataset, get_default_device(), weights_file=weights_file)
    batches = cycle(list(trainer.iterate_batches(trainer.sample_epoch(0), slice(4))))
    in_place_formulas = {torch.ops.aten.baddbmm_: lambda _, a, b, **__: 2 * math.prod(a) * b[-1]}
    with FlopCounterMode(display=False, custom_mapping=in_place_formulas) as counter:
        trainer.step(*next(batches))
    return counter.get_total_flops(), lambda: trainer.executor(*next(batches))


def _compare_steps(dataset: Dataset, settings: dict[str, Any], rounds: int) -> dict[str, Any]:
    """Time the baseline and MGFA in alternating rounds, so that drift in the machine's speed affects both."""
    with training_context(get_default_device()):
        erm_flops, erm_step = _prepare_step(dataset, "erm", settings)
        mgfa_flops, mgfa_step = _prepare_step(dataset, "mgfa", settings)
        repeat_count = math.ceil(0.3 / measure_seconds(erm_step, 1))
        times = [[measure_seconds(step, repeat_count) for step in (erm_step, mgfa_step)] for _ in range(rounds)]
    overhead = estimate(100 * (mgfa / erm - 1) for erm, mgfa in times)
    assert overhead is not None
    return {
        "Baseline step (ms)": 1000 * median(erm for erm, _ in times),
        "Counted (%)": 100 * (mgfa_flops / erm_flops - 1),
        "Timed (%)": overhead.mean,
        "± 95%": overhead.ci_half_width,
        "Rounds": rounds,
    }


def measure_overhead(dataset: Dataset, rounds: int = 8, **settings: Any) -> Artifact:
    """MGFA's overhead in FLOPs and in time, on both ResNets unless `backbone` is set or the data is the demo's."""
    backbones = ["convnet_bn"] if dataset.name == "demo" else list(_PUBLISHED_OVERHEAD)
    if "backbone" in settings:
        backbones = [settings["backbone"]]
    is_full_size = dataset.official and settings.keys() <= {"backbone", "epochs"}
    rows = []
    for backbone in backbones:
        measured = _compare_steps(dataset, settings | {"backbone": backbone}, rounds)
        published = _PUBLISHED_OVERHEAD.get(backbone, {}).get(dataset.name, "") if is_full_size else ""
        rows.append({"Backbone": backbone, **measured, "Published": published})
    notes = [
        "What MGFA adds to a training step. Published is the paper's counted / timed, on an RTX 6000, and is shown "
        "only at full size on its data.",
        describe_hardware(),
    ]
    title = f"MGFA, Table 5, on {dataset.name}"
    return Artifact(kind="overhead", dataset=dataset.name, title=title, notes=notes, rows=tuple(rows))


def _time_loss(name: str, loss: Callable[..., Any], head: nn.Linear) -> dict[str, float]:
    device = head.weight.device
    features = torch.randn(128, head.in_features, device=device, requires_grad=True)
    labels = torch.randint(head.out_features, (128,), device=device)
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
    seconds = median(measure_seconds(lambda: loss(features, head, labels, 1.0).backward(), 3) for _ in range(7))
    columns = {f"{name} loss (ms)": 1000 * seconds}
    if device.type == "cuda":
        columns[f"{name} peak (GiB)"] = torch.cuda.max_memory_allocated() / 2**30
    return columns


def compare_losses(dim: int, class_count: int, device: torch.device) -> dict[str, Any]:
    """Time the statistics' update, the loss and its backward pass at batch 128, for `GatheredLoss` and `MGFALoss`."""
    head = nn.Linear(dim, class_count).to(device)
    row: dict[str, Any] = {"Case": f"{dim} features, {class_count} classes"}
    row |= _time_loss("Gathered", GatheredLoss(class_count, dim, device), head)
    row |= _time_loss("Our", MGFALoss(class_count, dim).to(device), head)
    return row | {"Speed-up": row["Gathered loss (ms)"] / row["Our loss (ms)"]}
