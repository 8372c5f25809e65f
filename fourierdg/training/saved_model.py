"""A trained model as tensors and JSON values, and the one function that builds and verifies a model from them."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from pydantic import TypeAdapter
from torch import Tensor, nn

from fourierdg.errors import InputError, summarize_error
from fourierdg.methods.base import PART_REGISTRY, Part
from fourierdg.models.backbones import get_backbone_config, is_user_backbone
from fourierdg.models.network import Network
from fourierdg.training.device import training_context
from fourierdg.training.evaluation import use_eval_mode
from fourierdg.training.resume import get_python_state_changes, restore_checkpoint
from fourierdg.training.spec import RunConfig
from fourierdg.training.state import OPAQUE_PREFIX, get_named_tensors, is_built_in
from fourierdg.training.step import TrainStep, build_step
from fourierdg.training.trained_model import use_trained_model


class SavedModel(NamedTuple):
    """`tensors` is a plain `Network`'s state dict, unless `values` has `parts`. See docs/models.md."""

    tensors: dict[str, Tensor]
    values: dict[str, Any]  # any of `probe_logits`, `parts` and `error`; empty in weights of format 1 or 2


def create_probe_images(image_size: int) -> Tensor:
    """Return four synthetic images in 0..1, from a gradient to noise. Stored logits depend on these exact values."""
    y = torch.arange(image_size).view(-1, 1)
    x = torch.arange(image_size)
    channel = torch.arange(1, 4).view(3, 1, 1)
    patterns = [
        (x + channel * y) * 64 // image_size,
        16 * channel * x + 5 * y,
        channel * x * y,
        (x + 7 * channel * y) ** 3,
    ]
    return torch.stack(patterns) % 251 / 250


def compute_probe_logits(model: nn.Module, image_size: int, device: torch.device) -> list[list[float]]:
    with use_eval_mode(model, "float32"):
        logits: list[list[float]] = model(create_probe_images(image_size).to(device))[1].tolist()
    return logits


def are_logits_close(actual: Any, expected: Any, tolerance: float = 1e-3) -> bool:
    """Whether logits agree within `tolerance` times the largest one. The default allows for another device."""
    actual = torch.as_tensor(actual)
    expected = torch.as_tensor(expected)
    scale = float(expected.nan_to_num(0, 0, 0).abs().max())
    return actual.shape == expected.shape and torch.allclose(actual, expected, 0, tolerance * scale, equal_nan=True)


def save_with_parts(step: TrainStep, epoch: int, num_domains: int, steps_per_epoch: int) -> SavedModel:
    """Copy the state of the network and of the user's parts. No built-in part acts in the evaluated forward pass."""
    names = [None if is_built_in(part) else part.name for part in step.parts]
    prefixes = ("count", "network.", *(f"parts.{index}." for index, name in enumerate(names) if name))
    tensors = {path: tensor for path, tensor in get_named_tensors(step).items() if path.startswith(prefixes)}
    changes = {path: text for path, text in get_python_state_changes(step).items() if path.startswith(prefixes)}
    parts = {
        "names": names,
        "changes": changes,
        "epoch": epoch,
        "num_domains": num_domains,
        "steps_per_epoch": steps_per_epoch,
    }
    return SavedModel(
        {path: tensor.detach().to("cpu", copy=True) for path, tensor in tensors.items()}, {"parts": parts}
    )


def get_part_names(saved: SavedModel) -> list[str]:
    """Return the names of the user's parts without which the model can't be built."""
    return list(filter(None, saved.values.get("parts", {}).get("names", [])))


def _find_part_types(saved: SavedModel) -> list[type[Part]]:
    if missing := [name for name in get_part_names(saved) if is_built_in(PART_REGISTRY.get(name, Part))]:
        raise InputError(
            f"this model's forward pass needs your code, and these parts are not defined: {', '.join(missing)}; "
            "define or import their classes, or pass their file with --include"
        )
    return [PART_REGISTRY[name] if name else Part for name in saved.values["parts"]["names"]]


def _build_with_parts(
    saved: SavedModel, spec: dict[str, Any], num_classes: int, device: torch.device, part_types: Sequence[type[Part]]
) -> nn.Module:
    parts = saved.values["parts"]
    annotations = {key: annotation for part in part_types for key, (annotation, _) in part.settings().items()}
    settings = {key: TypeAdapter(annotation).validate_python(spec[key]) for key, annotation in annotations.items()}
    config = RunConfig(**spec | settings)
    weights = "given" if is_user_backbone(config.backbone) else "random"
    sizes = (num_classes, parts["num_domains"])
    step = build_step(config, part_types, device, weights, *sizes, steps_per_epoch=parts["steps_per_epoch"])
    # State that can't be restored may serve only training, so the comparison of the logits decides.
    changes = {path: text and text.replace(OPAQUE_PREFIX, "<") for path, text in parts["changes"].items()}
    restore_checkpoint(step, saved.tensors, changes, parts["epoch"] + 1, is_within_epoch=False)
    with use_trained_model(step) as model:
        return model


def load_model(
    saved: SavedModel,
    spec: dict[str, Any],
    num_classes: int,
    device: torch.device,
    part_types: Sequence[type[Part]] | None = None,
) -> nn.Module:
    """Build the model in evaluation mode, and raise `InputError` unless it gives the stored probe logits."""
    if "error" in saved.values:
        raise InputError(saved.values["error"])
    get_backbone_config(spec["backbone"])  # raises if it is unknown
    has_parts = "parts" in saved.values
    part_types = (part_types or _find_part_types(saved)) if has_parts else []
    code = ", ".join([spec["backbone"], *get_part_names(saved)])
    advice = f"the weights must be intact, and the code of {code} must be as it was in training"
    with training_context(device):  # restores the generators' states, which initialisation advances
        try:
            if has_parts:
                model = _build_with_parts(saved, spec, num_classes, device, part_types)
            else:
                model = Network(spec["backbone"], num_classes, spec["image_size"], "random")
                model.load_state_dict(saved.tensors)
                model.move_to_device(device)
            expected = saved.values.get("probe_logits")
            is_same = not expected or are_logits_close(
                compute_probe_logits(model, spec["image_size"], device), expected
            )
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # the user's code may raise anything
            raise InputError(f"the weights don't match the model ({summarize_error(error):.150}); {advice}") from error
    if not is_same:
        raise InputError(f"the loaded model's logits differ from those of the trained model; {advice}")
    return model.eval()
