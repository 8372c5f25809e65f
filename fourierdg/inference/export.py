"""Export a trained model, if possible in a format that loads without this package. See docs/models.md."""

import json
import logging
from pathlib import Path
from typing import Any

import jinja2
import safetensors.torch
import timm
import torch
from torch import Tensor, nn
from torchvision.transforms.functional import normalize

from fourierdg.errors import InputError
from fourierdg.files import get_resource_path, write_atomically, write_text
from fourierdg.inference.stored_runs import load_run
from fourierdg.methods.registry import BUILT_IN_METHODS
from fourierdg.models.backbones import (
    USER_BACKBONES,
    get_backbone_config,
    get_classifier_names,
    get_timm_arguments,
    is_user_backbone,
)
from fourierdg.results.records import RunRecord
from fourierdg.training.device import training_context
from fourierdg.training.saved_model import (
    SavedModel,
    are_logits_close,
    compute_probe_logits,
    create_probe_images,
    get_part_names,
    load_model,
)

logger = logging.getLogger(__name__)
MODEL_FORMAT = 2
_CPU = torch.device("cpu")


def _convert_to_library(saved: SavedModel, backbone: str, image_size: int) -> dict[str, Tensor]:
    """Convert a `Network`'s state dict to the tensor names and shapes of the backbone's library."""
    state = saved.tensors
    converted = {name.removeprefix("body."): tensor for name, tensor in state.items() if name.startswith("body.")}
    for classifier in get_classifier_names(backbone):
        converted[f"{classifier}.weight"] = state["head.weight"].clone()
        converted[f"{classifier}.bias"] = state["head.bias"].clone()
    if backbone in ("convnet", "convnet_bn", "alexnet"):  # not timm models
        return converted
    model = timm.create_model(backbone, num_classes=len(state["head.bias"]), **get_timm_arguments(backbone, image_size))
    expected = model.state_dict()
    if expected.keys() != converted.keys() or any(expected[key].numel() != converted[key].numel() for key in expected):
        raise InputError(f"the classifier of {backbone} is not one linear layer, so timm couldn't load this model")
    converted = {name: tensor.reshape_as(expected[name]) for name, tensor in converted.items()}
    model.load_state_dict(converted)
    config = get_backbone_config(backbone)
    logits = model.eval()(normalize(create_probe_images(image_size), config["mean"], config["std"]))
    if not are_logits_close(logits, saved.values["probe_logits"]):
        raise InputError(f"timm's {backbone} gives other logits than the trained model, so it can't be exported")
    return converted


def _convert_from_library(state: dict[str, Tensor], backbone: str) -> dict[str, Tensor]:
    """The inverse of `_convert_to_library`."""
    classifiers = get_classifier_names(backbone)
    head_names = [f"{classifier}.{name}" for classifier in classifiers for name in ("weight", "bias")]
    converted = {f"body.{name}": tensor for name, tensor in state.items() if name not in head_names}
    return converted | {"head.weight": state[head_names[0]].flatten(1), "head.bias": state[head_names[1]]}


def load_exported_model(
    model_config: dict[str, Any], state: dict[str, Tensor], device: torch.device, backbone: str | None = None
) -> nn.Module:
    """Build and verify the model of an export's two files. `backbone` replaces the name of a user's module."""
    spec = model_config["run"]["spec"]
    spec = spec | {"backbone": backbone or spec["backbone"]}
    values: dict[str, Any] = {key: model_config[key] for key in ("probe_logits", "parts") if key in model_config}
    if "parts" not in values and is_user_backbone(spec["backbone"]):
        preprocessing = model_config["pretrained_cfg"]
        state = state | {name: torch.tensor(preprocessing[name]).view(3, 1, 1) for name in ("mean", "std")}
    elif "parts" not in values:
        state = _convert_from_library(state, spec["backbone"])
    return load_model(SavedModel(state, values), spec, model_config["num_classes"], device)


def _read_exported_run_id(directory: Path) -> str | None:
    try:
        return str(json.loads((directory / "config.json").read_bytes())["run"]["id"])
    except (OSError, ValueError, KeyError, TypeError):
        return None


def _build_files(record: RunRecord, saved: SavedModel) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """Return the contents of config.json and of model.safetensors."""
    backbone = record.spec["backbone"]
    image_size = record.spec["image_size"]
    classes = record.classes[: len(record.train_counts)]
    model_config = {
        "format": MODEL_FORMAT,
        "num_classes": len(classes),
        "label_names": classes,
        "run": record.model_dump(include={"id", "spec", "val_accuracy", "target_accuracy", "commit", "weights"}),
        **saved.values,
    }
    state = dict(saved.tensors)
    if "parts" in saved.values:  # without timm's fields, so that timm can't load it as the plain architecture
        return model_config, state
    if is_user_backbone(backbone):
        backbone_config: dict[str, Any] = {name: state.pop(name).flatten().tolist() for name in ("mean", "std")}
        backbone_config["classifier"] = "head"
    else:
        backbone_config = get_backbone_config(backbone)
        state = _convert_to_library(saved, backbone, image_size)
    model_config |= {
        "architecture": backbone.split(".")[0],
        "num_features": saved.tensors["head.weight"].shape[1],
        "model_args": {} if is_user_backbone(backbone) else get_timm_arguments(backbone, image_size),
        "pretrained_cfg": {
            "input_size": [3, image_size, image_size],
            "interpolation": "bilinear",
            "crop_pct": 1.0,
            "crop_mode": "squash",
            "mean": backbone_config["mean"],
            "std": backbone_config["std"],
            "num_classes": len(classes),
            "classifier": backbone_config["classifier"],
        },
    }
    return model_config, state


def export(run: str | RunRecord, model_dir: str | Path, out: str | Path | None = None) -> Path:
    """Verify the run's selected model, and write it with its classes and preprocessing into a new or empty `model_dir`."""
    record, saved = load_run(run, out)
    backbone = record.spec["backbone"]
    directory = Path(model_dir).expanduser()
    is_occupied = directory.exists() and (directory.is_file() or any(directory.iterdir()))
    if is_occupied and _read_exported_run_id(directory) != record.id:
        raise InputError(f"model_dir={directory} is not empty; export to a new directory")
    if "error" in saved.values:
        raise InputError(saved.values["error"])
    can_build = not is_user_backbone(backbone) or backbone in USER_BACKBONES  # otherwise `predict` verifies it
    if not saved.values and not set(record.spec["method"].split("+")) <= BUILT_IN_METHODS.keys():
        logger.warning(
            f"An earlier release saved the weights of {record.id}, without any change that your parts made to the "
            "forward pass. fdg.analyse(run, data).network() checks them against the record."
        )
    if not saved.values and can_build:
        network = load_model(saved, record.spec, len(record.train_counts), _CPU)
        saved.values["probe_logits"] = compute_probe_logits(network, record.spec["image_size"], _CPU)
    with training_context(_CPU), torch.no_grad():
        model_config, state = _build_files(record, saved)
    if can_build:
        load_exported_model(model_config, state, _CPU)
    part_names = get_part_names(saved)
    if user_code := ", ".join([backbone] * is_user_backbone(backbone) + part_names):
        logger.warning(
            f"The model needs your own code ({user_code}), which is not exported. See the exported README.md."
        )
    write_text(directory / "config.json", json.dumps(model_config, indent=1) + "\n")
    with write_atomically(directory / "model.safetensors") as temporary_path:
        temporary_path.write_bytes(safetensors.torch.save(state))
    template = get_resource_path("assets/model_readme.md.jinja").read_text(encoding="utf-8")
    readme = jinja2.Template(template, trim_blocks=True, keep_trailing_newline=True)
    context = {"is_user_backbone": is_user_backbone(backbone), "has_parts": "parts" in saved.values}
    write_text(directory / "README.md", readme.render(record.spec, part_names=part_names, **context))
    return directory
