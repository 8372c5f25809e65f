"""Classify image files with an exported model, using the same decoding and resizing as training."""

import json
import logging
from concurrent.futures import ThreadPoolExecutor
from itertools import repeat
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch
from torch import nn

from fourierdg.console import track_progress
from fourierdg.data.file_index import index_directory
from fourierdg.data.images import read_resized_image
from fourierdg.errors import CorruptFileError, InputError, summarize_error
from fourierdg.files import check_format_version
from fourierdg.formatting import format_list_warning
from fourierdg.inference.export import MODEL_FORMAT, load_exported_model
from fourierdg.methods.augment import to_float_images
from fourierdg.models.backbones import USER_BACKBONES, is_user_backbone
from fourierdg.provenance.backbone_hash import register_backbone
from fourierdg.training.device import log_default_device, training_context
from fourierdg.training.evaluation import get_eval_batch_size
from fourierdg.validation import raise_if_any

logger = logging.getLogger(__name__)


def _load_model(directory: Path, device: torch.device, module: nn.Module | None) -> tuple[nn.Module, list[str], int]:
    """The exported network in evaluation mode, its class names and its image size."""
    config_path = directory / "config.json"
    if not config_path.is_file():
        raise InputError(f"{directory} has no config.json; create the model with `fourierdg export`")
    try:
        model_config = json.loads(config_path.read_bytes())
        check_format_version(config_path, model_config["format"], MODEL_FORMAT)
        spec = model_config["run"]["spec"]
        backbone = spec["backbone"] if module is None else register_backbone(module)
        if is_user_backbone(backbone) and backbone not in USER_BACKBONES:
            raise InputError(f"predict can't build {backbone}, which is your own code; pass the module as backbone")
        state = safetensors.torch.load_file(directory / "model.safetensors")
        model = load_exported_model(model_config, state, device, backbone)
        return model, model_config["label_names"], spec["image_size"]
    except (json.JSONDecodeError, KeyError, OSError, RuntimeError, safetensors.SafetensorError) as error:
        raise CorruptFileError(f"the model in {directory} is corrupt ({summarize_error(error):.100})") from None


def _list_images(directory: Path) -> list[str]:
    index = index_directory(directory)
    if not index.images:
        raise InputError(f"{directory} contains no image")
    for warning in format_list_warning("files that are not images, skipped", list(map(index.get_path, index.others))):
        logger.warning(f"Note: {warning}")
    return list(map(index.get_path, index.images))


def _try_read_image(file: str, image_size: int) -> Any:
    """The pixels, or the `InputError`, so that one message can list every unreadable file."""
    try:
        return read_resized_image(file, image_size)[0]
    except InputError as error:
        return error


def predict(model_dir: str | Path, *paths: str | Path, backbone: nn.Module | None = None) -> list[dict[str, Any]]:
    """The `path`, `label` and `confidence` (0 to 1) of each image file. Directories are searched recursively.

    Pass `backbone` if the model was trained on your own module in another process.
    """
    raise_if_any("paths that don't exist", [path for path in paths if not Path(path).exists()])
    files = []
    for path in map(Path, paths):
        files += _list_images(path) if path.is_dir() else [str(path)]
    device = log_default_device()
    predictions: list[dict[str, Any]] = []
    errors = []
    with training_context(device), torch.no_grad(), track_progress() as update_progress, ThreadPoolExecutor(4) as pool:
        network, classes, image_size = _load_model(Path(model_dir).expanduser(), device, backbone)
        batch_size = get_eval_batch_size(image_size)
        for start in range(0, len(files), batch_size):
            batch_files = files[start : start + batch_size]
            images = list(pool.map(_try_read_image, batch_files, repeat(image_size)))
            errors += [image for image in images if isinstance(image, InputError)]
            if not errors:
                _, logits = network(to_float_images(torch.from_numpy(np.stack(images)).to(device)))
                confidences, labels = logits.softmax(1).max(1)
                for file, label, confidence in zip(batch_files, labels.tolist(), confidences.tolist(), strict=True):
                    predictions.append({"path": file, "label": classes[label], "confidence": confidence})
            update_progress("Predicting", start / len(files))
    raise_if_any("images that can't be read", errors)
    return predictions
