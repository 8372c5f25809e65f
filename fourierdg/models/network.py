"""The network: images in 0..1 go in, and features and logits come out."""

import copy
from collections.abc import Iterable
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import torch
import torchvision
from torch import Tensor, nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from fourierdg.errors import InputError, summarize_error
from fourierdg.methods.compiling import compilable
from fourierdg.models.backbones import USER_BACKBONES, create_backbone, get_backbone_config, load_weights_file
from fourierdg.models.layers import inspect_backbone

DTYPES = {"float32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
_NORM_FUNCTIONS = ("layer_norm", "group_norm", "instance_norm", "rms_norm", "local_response_norm")


class _Float32Norms(TorchFunctionMode):
    """Runs norms in float32, as CUDA autocast does. Under CPU autocast, their gradients have errors of about 100%."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if getattr(func, "__name__", "") not in _NORM_FUNCTIONS:
            return func(*args, **kwargs)
        float_args = [value.float() if isinstance(value, Tensor) else value for value in args]
        float_kwargs = {key: value.float() if isinstance(value, Tensor) else value for key, value in kwargs.items()}
        with torch.autocast("cpu", enabled=False):
            return func(*float_args, **float_kwargs).to(args[0].dtype)


def _check_returns_features(body: nn.Module, backbone: str, images: Tensor) -> None:
    try:
        output = body(images)
    except Exception as error:  # the user's code may raise anything
        raise InputError(f"{backbone} fails on images {list(images.shape)}: {summarize_error(error):.200}") from error
    if not isinstance(output, Tensor) or output.dim() != 2 or len(output) != len(images):
        actual = list(output.shape) if isinstance(output, Tensor) else f"a {type(output).__name__}"
        raise InputError(f"{backbone} returns {actual}, expected features [{len(images)}, U]; pool or flatten them")


@torch.no_grad()
def _supports_channels_last(body: nn.Module, backbone: str, image_size: int) -> bool:
    """Validate a user's module, and try it in channels-last format, in which `x.view(len(x), -1)` fails."""
    images = torch.rand(2, 3, image_size, image_size, generator=torch.Generator().manual_seed(0))
    _check_returns_features(body, backbone, images)
    _check_returns_features(body, backbone, images[:1])
    try:
        converted = copy.deepcopy(body).to(memory_format=torch.channels_last)
        converted(images.contiguous(memory_format=torch.channels_last))
    except RuntimeError:
        return False
    return True


class Network(nn.Module):
    """Normalisation, a backbone (`body`) and a linear `head`. `weights` is "pretrained", "random", "given" or a path."""

    mean: Tensor
    std: Tensor

    def __init__(self, backbone: str, num_classes: int, image_size: int, weights: str | Path = "random") -> None:
        super().__init__()
        backbone_config = get_backbone_config(backbone)
        is_user_module = backbone in USER_BACKBONES
        try:
            self.body = create_backbone(backbone, image_size, weights).eval()
        except Exception as error:
            if weights != "pretrained":
                raise
            raise InputError(
                f"the weights {backbone_config['weights']} could not be loaded ({summarize_error(error):.100}); "
                "set weights to a local file, or to random to train from scratch"
            ) from error
        if isinstance(weights, Path):
            load_weights_file(self.body, backbone, weights)
        self.channels_last = not is_user_module or _supports_channels_last(self.body, backbone, image_size)
        try:
            self.backbone_info = inspect_backbone(self.body, image_size)
        except (RuntimeError, AssertionError) as error:
            raise InputError(f"{backbone} fails at image_size={image_size}: {summarize_error(error):.120}") from error
        self.head = nn.Linear(self.backbone_info.feature_dim, num_classes)
        self.precision = "float32"  # a key of DTYPES; it applies to the backbone only
        self.dropout = 0.0  # applies to the features
        # A user's normalisation is saved with the weights, because `export` may run without the module.
        for name in ("mean", "std"):
            self.register_buffer(name, torch.tensor(backbone_config[name]).view(3, 1, 1), persistent=is_user_module)
        self.train()

    def move_to_device(self, device: torch.device) -> None:
        """Move to `device`, and convert to channels-last format if the backbone supports it."""
        self.to(device)
        if self.channels_last:
            self.to(memory_format=torch.channels_last)

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor]:
        features = self._compute_features(images)
        if self.dropout:
            features = F.dropout(features, self.dropout, self.training)
        return features, self.head(features)

    @compilable
    def _compute_features(self, images: Tensor) -> Tensor:
        memory_format = torch.channels_last if self.channels_last else torch.contiguous_format
        images = (images - self.mean).div_(self.std).contiguous(memory_format=memory_format)
        is_half = self.precision != "float32"
        with (
            torch.autocast(images.device.type, DTYPES[self.precision], enabled=is_half, cache_enabled=False),
            _Float32Norms() if is_half and images.is_cpu else nullcontext(),
        ):
            features: Tensor = self.body(images)
        return features.float()

    def get_stages(self) -> list[nn.Module]:
        """The last modules of the first three stages: max-poolings, ResNet layers, or quarters of a transformer."""
        body: Any = self.body
        if isinstance(body, torchvision.models.ResNet):
            return [body.layer1, body.layer2, body.layer3]
        if not hasattr(body, "feature_info"):
            poolings: list[nn.Module] = [module for module in body.modules() if isinstance(module, nn.MaxPool2d)]
            return poolings[:3]
        if getattr(body, "output_fmt", "NCHW") == "NHWC":
            return []
        names = [info["module"] for info in body.feature_info]
        quarter = len(names) // 4
        stage_names = names[-4:-1] if len(names) < 8 else names[quarter - 1 :: quarter][:3]
        return [body.get_submodule(name) for name in stage_names]


class NetworkWithParts(nn.Module):
    """A network and the modules that its hooks may call, so that `eval()`, `to()` and `parameters()` reach them all."""

    def __init__(self, network: nn.Module, dependencies: Iterable[nn.Module]) -> None:
        super().__init__()
        self.network = network
        self.dependencies = nn.ModuleList(dependencies)

    def forward(self, images: Tensor) -> Any:
        return self.network(images)

    @property
    def body(self) -> Any:
        return self.network.body

    @property
    def head(self) -> Any:
        return self.network.head
