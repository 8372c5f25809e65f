"""Backbones by name: their configuration, their construction and their initial weights. See docs/models.md."""

import copy
import functools
import sys
from pathlib import Path
from typing import Any

import timm
import torchvision
from torch import nn

from fourierdg.errors import InputError, summarize_error
from fourierdg.models.layers import reset_parameters

# The papers used torchvision's first ImageNet weights. timm's defaults are later and more accurate.
_PINNED_WEIGHTS = {
    "resnet18": "timm/resnet18.tv_in1k@bbd144b3e5565108aad885f145491d11bc6ce807",
    "resnet50": "timm/resnet50.tv_in1k@78f3ecfdb38e06d9b8397f662e7ab8fee96026fa",
}
_IMAGENET = {"mean": (0.485, 0.456, 0.406), "std": (0.229, 0.224, 0.225), "input_size": (3, 224, 224)}
_DIGITS = {"mean": (0.5,) * 3, "std": (0.5,) * 3, "input_size": (3, 32, 32), "weights": None}
_BUILT_IN_CONFIGS: dict[str, dict[str, Any]] = {
    "convnet": _DIGITS | {"classifier": "13"},
    "convnet_bn": _DIGITS | {"classifier": "17"},
    "alexnet": _IMAGENET | {"classifier": "classifier.6", "weights": "torchvision/alexnet.IMAGENET1K_V1"},
    **{name: _IMAGENET | {"classifier": "fc", "weights": weights} for name, weights in _PINNED_WEIGHTS.items()},
}
CONVNETS = ("convnet", "convnet_bn")
USER_BACKBONES: dict[str, nn.Module] = {}  # copies of the user's modules, by registered name


def is_user_backbone(backbone: str) -> bool:
    """Whether the name refers to an `nn.Module` that was passed from Python."""
    return backbone.startswith("own:")


@functools.cache
def get_backbone_config(backbone: str) -> dict[str, Any]:
    """The backbone's `mean`, `std`, `input_size`, `classifier` name, and the source of its pretrained `weights`."""
    if backbone in _BUILT_IN_CONFIGS:
        return _BUILT_IN_CONFIGS[backbone]
    if backbone in USER_BACKBONES:
        overrides = getattr(USER_BACKBONES[backbone], "pretrained_cfg", {})
        return {key: overrides.get(key, _IMAGENET[key]) for key in _IMAGENET} | {"classifier": [], "weights": None}
    if is_user_backbone(backbone):
        raise InputError(f"{backbone} is not registered in this process; pass the module itself as backbone")
    if not timm.is_model(backbone):
        names = ", ".join(_BUILT_IN_CONFIGS)
        raise InputError(f"unknown backbone {backbone!r}; choose from {names}, or any name in timm.list_models()")
    architecture = backbone.split(".")[0]
    try:
        timm_config = timm.models.get_pretrained_cfg(backbone) or timm.models.PretrainedCfg()
    except RuntimeError:
        names = ", ".join(timm.list_pretrained(f"{architecture}.*"))
        raise InputError(f"unknown backbone {backbone!r}; choose from {names}") from None
    weights = f"timm/{architecture}.{timm_config.tag}".removesuffix(".None")
    return {**timm_config.to_dict(), "weights": weights if timm_config.has_weights else None}


def get_classifier_names(backbone: str) -> list[str]:
    """The names of the architecture's classifier layers. A distilled transformer has two, and averages them."""
    names = get_backbone_config(backbone)["classifier"]
    return [names] if isinstance(names, str) else list(names)


def get_timm_arguments(backbone: str, image_size: int) -> dict[str, int]:
    """The keyword arguments of `timm.create_model` for an architecture with a fixed input size."""
    return {"img_size": image_size} if get_backbone_config(backbone).get("fixed_input_size") else {}


def resolve_backbone_settings(backbone: str, image_size: Any, weights: str | None) -> dict[str, Any]:
    """Validate `image_size` and `weights`, and replace None with the backbone's default."""
    defaults = get_backbone_config(backbone)
    if backbone == "alexnet" and str(image_size).isdigit() and int(image_size) < 63:
        raise InputError(f"image_size={image_size}: alexnet needs at least 63")
    if backbone in USER_BACKBONES and weights in (None, "pretrained"):
        weights = "given"
    weights = weights or ("random" if backbone in CONVNETS else "pretrained")
    if weights == "pretrained" and not defaults["weights"]:
        raise InputError(f"{backbone} has no pretrained weights; set weights to a file, or to random")
    return {"image_size": defaults["input_size"][-1] if image_size is None else image_size, "weights": str(weights)}


def _create_convnet(batch_norm: bool) -> nn.Sequential:
    """The papers' network for digits, initialised by fan-in as in Dassl."""
    layers = nn.Sequential()
    for in_channels in (3, 64, 64, 64):
        conv = nn.Conv2d(in_channels, 64, 3, padding=1, bias=not batch_norm)
        nn.init.kaiming_normal_(conv.weight, mode="fan_in", nonlinearity="relu")
        if conv.bias is not None:
            nn.init.zeros_(conv.bias)
        layers.extend([conv, nn.BatchNorm2d(64)] if batch_norm else [conv])
        layers.extend([nn.MaxPool2d(2), nn.ReLU()])  # they commute, and this order is faster
    return layers.append(nn.Flatten())


def create_backbone(backbone: str, image_size: int, weights: str | Path) -> nn.Module:
    """Build the backbone without its classifier. If `weights` is a path, the caller loads it."""
    pretrained = weights == "pretrained"
    if backbone in CONVNETS:
        return _create_convnet(batch_norm=backbone == "convnet_bn")
    if backbone in USER_BACKBONES:
        body = copy.deepcopy(USER_BACKBONES[backbone])
        if weights == "random":
            reset_parameters(body)
    elif backbone == "alexnet":
        body = torchvision.models.alexnet(weights="IMAGENET1K_V1" if pretrained else None)
        body.set_submodule("classifier.6", nn.Identity())
    elif backbone in _PINNED_WEIGHTS:
        overlay = {"hf_hub_id": _PINNED_WEIGHTS[backbone]}
        body = timm.create_model(f"{backbone}.tv_in1k", pretrained, pretrained_cfg_overlay=overlay, num_classes=0)
    else:
        body = timm.create_model(backbone, pretrained, num_classes=0, **get_timm_arguments(backbone, image_size))
    return body


def load_weights_file(body: nn.Module, backbone: str, path: Path) -> None:
    """Load a checkpoint into `body`. It must have exactly the backbone's tensors, apart from a classifier."""
    filter_state = getattr(sys.modules[type(body).__module__], "checkpoint_filter_fn", None)  # timm's convention
    try:
        state = timm.models.load_state_dict(str(path), weights_only=True)
        missing, unexpected = body.load_state_dict(filter_state(state, body) if filter_state else state, strict=False)
    except Exception as error:  # the exception type depends on the file's format
        raise InputError(f"{path} is not a state dict for {backbone}: {summarize_error(error):.120}") from error
    if missing:
        raise InputError(f"{path} lacks {len(missing)} of this backbone's tensors, such as {missing[0]}")
    blocks = dict(body.named_children()).keys() - {name.split(".")[0] for name in get_classifier_names(backbone)}
    extra = [key for key in unexpected if key.split(".")[0] in blocks]
    if extra:  # ResNet-34 has every tensor of ResNet-18
        raise InputError(f"{path} is not a {backbone}: it has {len(extra)} unexpected tensors, such as {extra[0]}")
