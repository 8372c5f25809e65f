"""The built-in methods' outputs on fixed inputs, which guard the table of results versions. See docs/provenance.md."""

import functools
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from fourierdg.data.dataset import load_data
from fourierdg.methods.base import Part
from fourierdg.methods.registry import BUILT_IN_METHODS, resolve_method
from fourierdg.methods.sam import POLICIES
from fourierdg.models.network import Network
from fourierdg.provenance.run_inputs import get_component
from fourierdg.results.metadata import CodeFingerprint
from fourierdg.results.results_versions import SHARED_CODE
from fourierdg.training.device import training_context
from fourierdg.training.rng import seed_everything
from fourierdg.training.spec import RunConfig, create_run_config
from fourierdg.training.step import TrainStep, build_step, compute_learning_rate
from fourierdg.training.trainer import Trainer

Fingerprint = dict[str, list[float]]  # the keys are those of `behaviour` in records of format 1
PartClasses = tuple[type[Part], ...]
_CPU = torch.device("cpu")
_SMALL_MODEL = {"backbone": "convnet_bn", "image_size": 16, "weights": "random", "precision": "float32"}
_MINIATURE = _SMALL_MODEL | {"epochs": 2, "batch_size": 8, "lr": 1e-3, "crop": 0.8, "flip": True, "target": "c"}
# A method and its settings. The first are probed step by step, and the others are whole runs on 36 images.
_STEP_CASES: list[tuple[str, dict[str, Any]]] = [
    *((name, {}) for name in BUILT_IN_METHODS),
    *(("sam", {"policy": name}) for name in POLICIES if name not in ("sam", "fact")),
    *(("mgfa", settings) for settings in ({"diagonal": True}, {"samples": 2}, {"isotropic": True})),
    *(("erm", {"backbone": name}) for name in ("convnet", "alexnet", "resnet50")),
    *((name, {"protocol": "domainbed"}) for name in ("erm", "coral", "dann", "irm", "vrex")),
    ("erm", {"protocol": "best"}),
]
_RUN_CASES: list[tuple[str, dict[str, Any]]] = [
    ("erm", {"weight_decay": 20.0, "epochs": 4}),  # large enough to change the losses
    *(("erm", {"weight_decay": 2000.0, "optimizer": name, "lr": 1e-5}) for name in ("adam", "adamw")),
    *(("erm", {"select_by": name, "epochs": 4, "clip": 0.5}) for name in ("balanced_accuracy", "domain_mean")),
    ("erm", {"data_split": "domainbed", "per_domain": True, "freeze_bn": True}),
    ("sam", {}),
    ("ema", {"ema_momentum": 0.5}),
    ("swad", {"epochs": 8, "swad_optimum": 2, "swad_overfit": 3, "swad_tolerance": 1.0}),
]


def _project_tensor(tensor: Tensor) -> list[float]:
    """A tensor's norm and its projections onto two fixed directions, or a scalar's value, to six digits."""
    values = tensor.detach().cpu().double().flatten().nan_to_num(1e30, 1e30, -1e30)
    directions = torch.cos(torch.arange(len(values)).double().square() * torch.tensor([[1.0], [2.5]]))
    summary = [values.norm(), *(directions @ values)] if len(values) > 1 else values
    return [float(f"{float(value):.6g}") for value in summary]


def _create_batch(step: TrainStep, config: RunConfig, num_classes: int, num_domains: int, seed: int) -> list[Tensor]:
    """Random images, each paired with one half a batch away. The pairs cover same and different classes and domains."""
    count = config.batch_size * (2 if any(part.pairs for part in step.parts) else 1)
    rng = np.random.default_rng(seed)
    pixels = rng.integers(256, size=(count, config.image_size, config.image_size, 3), dtype=np.uint8)
    augmentation_parameters = step.augmentation.sample_parameters(np.full((count, 2), config.image_size), rng)
    pair = np.arange(count) % max(count // 2, 1)
    is_partner = np.arange(count) >= count // 2
    labels = (pair // 2 + is_partner * (pair % 2)) % num_classes
    domains = (pair + is_partner * (pair // 2 % 2)) % num_domains
    return [torch.from_numpy(array).to(step.lr.device) for array in (pixels, augmentation_parameters, labels, domains)]


def _attach_recorders(step: TrainStep) -> dict[str, Tensor]:
    """Return a dict that each step updates with the network's images and logits, and each part's loss and penalty."""
    recorded: dict[str, Tensor] = {}

    def call_and_record(name: str, hook: Callable[..., Tensor | None], *arguments: Any) -> Tensor | None:
        value = hook(*arguments)
        if value is not None:
            recorded[name] = value
        return value

    step.network.register_forward_hook(lambda _, inputs, output: recorded.update(images=inputs[0], logits=output[1]))
    for index, part in enumerate(step.parts):
        for hook in ("loss", "penalty"):
            vars(part)[hook] = functools.partial(call_and_record, f"{hook} {index}", getattr(part, hook))
    return recorded


def _flatten_parameters(network: Network) -> Tensor:
    return torch.cat([parameter.detach().flatten() for parameter in network.parameters()])


def _probe_steps(config: RunConfig, parts: PartClasses) -> Fingerprint:
    """Take one step in each of the first two, the middle and the last epoch, so that schedules affect the result."""
    step = build_step(config, parts, _CPU, "random", 3, 3)
    epochs = {0, 1, config.epochs // 2, config.epochs - 1}
    recorded = _attach_recorders(step)
    fingerprint: Fingerprint = {}
    for epoch in sorted(epochs & set(range(config.epochs))):
        for part in step.parts:
            part.run.step.fill_(epoch)
        if epoch:
            step.start_epoch(epoch)
        seed_everything(epoch, _CPU)
        step.lr.fill_(1e-3 if config.optimizer == "sgd" else 1e-5)  # small, so that rounding errors don't grow
        parameters_before = _flatten_parameters(step.network)
        step(*_create_batch(step, config, 3, 3, seed=epoch))
        step.end_epoch(epoch)
        with torch.no_grad():
            recorded["loss"] = step.loss_sum
            recorded["update"] = (_flatten_parameters(step.network) - parameters_before).double().norm()
            for part in step.parts:
                evaluated_model = part.evaluated()
                if evaluated_model is not None:
                    recorded["kept"] = evaluated_model.eval()(recorded["images"])[1]
        fingerprint |= {f"{name} in {epoch}": _project_tensor(tensor) for name, tensor in recorded.items()}
    return fingerprint


@functools.cache
def _probe_network(backbone: str) -> Fingerprint:
    seed_everything(0, _CPU)
    network = Network(backbone, 3, 64)
    return {"network": _project_tensor(network(torch.rand(4, 3, 64, 64))[1])}


def _train_miniature(config: RunConfig, parts: PartClasses) -> Trainer:
    """Train on 36 tiny images, which covers the code around the step: decoding, sampling, evaluation and selection."""
    rng = np.random.default_rng(0)
    with tempfile.TemporaryDirectory() as root:
        for i in range(36):
            path = Path(root, "images", "abc"[i % 3], "val" if i < 12 else "train", "xy"[i // 3 % 2], f"{i}.png")
            path.parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray(rng.integers(256, size=(20, 24, 3), dtype=np.uint8)).save(path)
        trainer = Trainer(config, parts, load_data(Path(root, "images"), cache_directory=Path(root, "cache")), _CPU)
        for _ in trainer.iterate_steps():
            pass
    return trainer


def _get_losses(trainer: Trainer) -> list[float]:
    return [round(epoch[name], 5) for epoch in trainer.history for name in ("loss", "val_loss")]


@functools.cache
def _probe_trainer() -> Fingerprint:
    config = RunConfig.model_validate(_MINIATURE | {"dataset": "miniature", "method": "erm"})
    return {"whole run": _get_losses(_train_miniature(config, ()))}


def compute_fingerprint(config: RunConfig, parts: PartClasses) -> Fingerprint:
    """The schedule, a run of ERM, the backbone's logits, and the method's steps on a small network."""
    no_data = {"dataset": "", "target": None, "source": None, "holdout": None, "seed": 0}
    config = config.model_copy(update=no_data | {"lr": 1e-3})
    steps = [int(fraction * 10 * config.epochs) for fraction in (0, 0.02, 0.3, 0.5, 0.7, 0.8, 0.99)]
    fingerprint = {"rates": [round(1e3 * compute_learning_rate(config, step, 10), 6) for step in steps]}
    reduced = config.model_copy(update=_SMALL_MODEL | {"batch_size": 8 if any(p.pairs for p in parts) else 16})
    with training_context(_CPU):
        return fingerprint | _probe_trainer() | _probe_network(config.backbone) | _probe_steps(reduced, parts)


def compute_fingerprints() -> dict[str, Fingerprint]:
    """The fingerprint of each case, by a name that starts with its method."""
    fingerprints = {}
    for name, settings in _STEP_CASES:
        method = resolve_method(name)
        config = create_run_config("pacs", method, **{"backbone": "resnet18"} | settings)
        fingerprints[f"{name} {settings}"] = compute_fingerprint(config, method.parts)
    for name, settings in _RUN_CASES:
        method = resolve_method(name)
        with training_context(_CPU):
            trainer = _train_miniature(create_run_config("miniature", method, **_MINIATURE | settings), method.parts)
            selected_epoch = trainer.compute_results()["selected_epoch"]
        fingerprints[f"{name} run {settings}"] = {"losses": _get_losses(trainer), "selected epoch": [selected_epoch]}
    return fingerprints


def find_changed_components(stored: dict[str, Fingerprint], current: dict[str, Fingerprint]) -> dict[str, list[str]]:
    """For each case whose fingerprint differs by more than rounding, the components that may be the cause."""
    return {
        name: [SHARED_CODE, *map(get_component, resolve_method(name.split()[0]).parts)]
        for name in current
        if name in stored
        and not CodeFingerprint(behaviour=stored[name]).matches(CodeFingerprint(behaviour=current[name]))
    }
