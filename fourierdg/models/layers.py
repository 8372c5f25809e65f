"""Inspection of a backbone's layers, and equivalent rewrites that run faster. See docs/models.md.

This is the only module of `models` that uses torch's private names. tests/test_networks.py tests each of them.
"""

import functools
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any

import timm
import torch
from torch import Tensor, nn
from torch.nn import functional as F


def get_forward_hooks(module: nn.Module) -> list[Any]:
    """The module's forward hooks, followed by its forward pre-hooks."""
    return [*module._forward_hooks.values(), *module._forward_pre_hooks.values()]


def reset_parameters(module: nn.Module) -> None:
    """Reinitialise every layer that has a method for it. The method of `nn.MultiheadAttention` is private."""
    for layer in module.modules():
        reset = getattr(layer, "reset_parameters", getattr(layer, "_reset_parameters", None))
        if reset:
            reset()


@dataclass
class BackboneInfo:
    """The properties of a backbone at one image size."""

    feature_dim: int = 0
    has_input_narrower_than_padding: bool = False  # true of at least one convolution
    requires_batch_size_two: bool = False  # a batch norm gets one value per channel from each image
    conv_bn_pairs: list[tuple[str, str]] = field(default_factory=list)  # the norm is the convolution's only consumer


def _count_consumers(output: Tensor) -> Counter[Any]:
    """For each node in the autograd graph of `output`, the number of operations that read it."""
    counts: Counter[Any] = Counter()
    pending = [output.grad_fn] if output.grad_fn else []
    while pending:
        for node, _ in pending.pop().next_functions:
            counts[node] += 1
            if node and counts[node] == 1:
                pending.append(node)
    return counts


def inspect_backbone(body: nn.Module, image_size: int) -> BackboneInfo:
    """Trace one blank image through `body`, which must be in evaluation mode."""
    info = BackboneInfo()
    call_counts: Counter[str] = Counter()
    convs: dict[Any, str] = {}  # names, by the autograd node of the output
    norms: dict[Any, str] = {}  # names, by the autograd node of the input

    def record_call(name: str, module: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> None:
        call_counts[name] += 1
        if isinstance(module, nn.Conv2d):
            info.has_input_narrower_than_padding |= inputs[0].shape[-1] <= module.kernel_size[-1] // 2
            convs[output.grad_fn] = name
        else:
            info.requires_batch_size_two |= inputs[0].numel() == inputs[0].shape[1]
            norms[inputs[0].grad_fn] = name

    with torch.enable_grad(), ExitStack() as hooks:
        for name, module in body.named_modules():
            if isinstance(module, nn.Conv2d | nn.BatchNorm1d | nn.BatchNorm2d):
                hooks.enter_context(module.register_forward_hook(functools.partial(record_call, name)))
        features = body(torch.zeros(1, 3, image_size, image_size, requires_grad=True))
    info.feature_dim = features.shape[1]
    consumer_counts = _count_consumers(features)
    for node, conv in convs.items():
        if node and node in norms and consumer_counts[node] == call_counts[conv] == call_counts[norms[node]] == 1:
            info.conv_bn_pairs.append((conv, norms[node]))
    return info


class BlockConv(nn.Conv2d):
    """A 7×7 convolution with stride 2 and padding 3, computed as a 4×4 convolution over 2×2 blocks of pixels."""

    def _conv_forward(self, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        blocks = F.pad(F.pixel_unshuffle(input, 2), (2, 1, 2, 1, 0, 4))  # also pads 12 channels to 16
        weight = F.pad(F.pixel_unshuffle(F.pad(weight, (1, 0, 1, 0)), 2), (0, 0, 0, 0, 0, 4))
        blocks = blocks.contiguous(memory_format=torch.channels_last)
        return F.conv2d(blocks, weight.contiguous(memory_format=torch.channels_last), bias)


def use_block_convolution(network: nn.Module) -> None:
    """Convert each matching RGB convolution to `BlockConv`, in place. The image size must be even."""
    for module in network.modules():
        if type(module) is nn.Conv2d and module.padding_mode == "zeros":
            geometry = (module.weight.shape[1:], module.stride, module.padding, module.dilation)
            if geometry == ((3, 7, 7), (2, 2), (3, 3), (1, 1)):
                module.__class__ = BlockConv


def pool_before_relu(body: nn.Module) -> None:
    """Swap the ReLU and the max-pooling of a timm ResNet's stem. They commute, and the ReLU's input shrinks by 4."""
    if type(body) is timm.models.ResNet and type(body.act1) is nn.ReLU and type(body.maxpool) is nn.MaxPool2d:
        body.act1, body.maxpool = body.maxpool, body.act1


def _can_fold(conv: nn.Module | None, norm: nn.Module | None) -> bool:
    """False if a part has removed, replaced or patched either layer, or has a hook on the tensor between them."""
    if conv is None or type(conv) not in (nn.Conv2d, BlockConv) or type(norm) is not nn.BatchNorm2d:
        return False
    is_patched = "forward" in vars(conv) or "forward" in vars(norm)
    is_hooked = get_forward_hooks(conv) or norm._forward_pre_hooks
    return not is_patched and not is_hooked and norm.running_var is not None and norm.weight is not None


@contextmanager
def fold_batch_norm(body: nn.Module, info: BackboneInfo, dtype: torch.dtype) -> Iterator[None]:
    """Temporarily fold each batch norm's running statistics into the preceding convolution, for evaluation only."""
    modules: dict[str, Any] = dict(body.named_modules())
    with ExitStack() as stack:
        for conv_name, norm_name in info.conv_bn_pairs:
            conv: Any = modules.get(conv_name)
            norm: Any = modules.get(norm_name)
            if _can_fold(conv, norm):
                weight, bias = nn.utils.fuse_conv_bn_weights(
                    conv.weight, conv.bias, norm.running_mean, norm.running_var, norm.eps, norm.weight, norm.bias
                )
                conv.forward = functools.partial(conv._conv_forward, weight=weight.to(dtype), bias=bias.to(dtype))
                norm.forward = lambda x: x
                stack.callback(delattr, conv, "forward")
                stack.callback(delattr, norm, "forward")
        yield
