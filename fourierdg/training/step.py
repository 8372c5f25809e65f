"""The one training step, for every method and device."""

import math
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import cast

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from fourierdg.errors import InputError
from fourierdg.methods.augment import Augmentation
from fourierdg.methods.base import Batch, Output, Part, Run, check_hooks
from fourierdg.models.backbones import is_user_backbone
from fourierdg.models.layers import pool_before_relu, use_block_convolution
from fourierdg.models.network import Network
from fourierdg.training.device import get_cuda_stream
from fourierdg.training.metrics import MetricLogger
from fourierdg.training.optimizers import Optimizers
from fourierdg.training.rng import create_rng, seed_everything
from fourierdg.training.spec import RunConfig
from fourierdg.training.state import (
    Architecture,
    describe_architecture,
    describe_python_state,
    get_named_tensors,
    is_built_in,
)
from fourierdg.training.torch_internals import BatchNorm, get_scaler_tensors, reset_scaler, skip_step_if


def compute_loss(network: Network, parts: Sequence[Part], batch: Batch) -> Tensor:
    """Return the cross-entropy, or the mean of the parts' losses that replace it, plus their penalties."""
    # On a GPU the side passes run on a second stream, concurrently with the network's kernels.
    side_stream = get_cuda_stream("side passes", batch.images.device) if batch.images.is_cuda else None
    if side_stream:
        side_stream.wait_stream(torch.cuda.current_stream())
    with torch.no_grad(), torch.cuda.stream(side_stream) if side_stream else nullcontext():
        sides = [part.side_pass(batch) for part in parts]
    features, logits = network(batch.images)
    if side_stream:
        torch.cuda.current_stream().wait_stream(side_stream)

    outputs = [(part, Output(features, logits, network.head, side)) for part, side in zip(parts, sides, strict=True)]
    losses = [loss for part, output in outputs if (loss := part.loss(batch, output)) is not None]
    total = torch.stack(losses).mean() if losses else F.cross_entropy(logits, batch.targets)
    for part, output in outputs:
        if (penalty := part.penalty(batch, output)) is not None:
            total = total + penalty
    return total


def compute_learning_rate(config: RunConfig, step: int, steps_per_epoch: int) -> float:
    """Return the learning rate at `step`, counted from 0."""
    total_steps = config.steps or config.epochs * steps_per_epoch
    factor = min(1.0, (step + 1) / (config.warmup * total_steps)) if config.warmup else 1.0
    if config.schedule == "cosine":
        factor *= (1 + math.cos(math.pi * step / total_steps)) / 2
    elif config.schedule == "step":
        elapsed = step if config.steps else step // steps_per_epoch
        length = config.steps or config.epochs
        factor *= 0.1 ** sum(elapsed >= round(fraction * length, 6) for fraction in config.lr_steps)
    return config.lr * factor


class TrainStep(nn.Module):
    """The network, the method's parts and the optimisers. Calling it trains on one batch.

    It reads no value on the host, and whatever changes between steps is a tensor, so a CUDA graph can replay it.
    The attribute paths of its tensors are the keys of a checkpoint.
    """

    def __init__(
        self, config: RunConfig, network: Network, parts: Sequence[Part], count: Tensor, log: MetricLogger
    ) -> None:
        super().__init__()
        self.config = config
        self.device = count.device
        self.network = network
        self.parts = cast(Sequence[Part], nn.ModuleList(parts))
        self.log = log
        self.augmentation = Augmentation(config.crop, config.flip, config.jitter, config.greyscale)
        self.count: Tensor  # the global step, which parts read as `run.step`
        self.register_buffer("count", count)
        self.lr = nn.Buffer(torch.zeros(()))
        self.loss_sum = nn.Buffer(torch.zeros(()))
        self.to(self.device)
        self.optimizers = Optimizers(config, parts, self.lr)
        self.optimizers.set_parameters({name: p for name, p in self.named_parameters() if p.requires_grad})
        self.scaler = torch.GradScaler(self.device.type, init_scale=2**10, enabled=network.precision == "fp16")
        loss_scale, steps_at_scale = get_scaler_tensors(self.scaler, self.device)
        self.register_buffer("loss_scale", loss_scale)
        self.register_buffer("steps_at_scale", steps_at_scale)
        self.images_per_step = 0
        self.initial_architecture: Architecture | None = None  # before `prepare`; None without any user's code
        self.start_epoch(0)
        self.initial_python_state = describe_python_state(self)

    def forward(self, pixels: Tensor, augmentation_parameters: Tensor, labels: Tensor, domains: Tensor) -> None:
        num_classes = self.network.head.out_features
        batch = Batch(self.augmentation.apply(pixels, augmentation_parameters), labels, domains, num_classes)
        for part in self.parts:
            batch = part.views(batch)
        self.images_per_step = len(batch.images)
        loss = compute_loss(self.network, self.parts, batch)
        self.scaler.scale(loss).backward()

        # A part may have created or unfrozen parameters since the last step.
        parameters = {name: p for name, p in self.named_parameters() if p.grad is not None}
        optimizers = self.optimizers.set_parameters(parameters)
        if self.config.clip:
            for optimizer in optimizers.values():
                self.scaler.unscale_(optimizer)
            # The `foreach` norm copies a table from the host, which must not be captured in a CUDA graph.
            nn.utils.clip_grad_norm_(parameters.values(), self.config.clip, foreach=False)
        should_skip = self.optimizers.prepare_step(parameters.values())
        for prefix, optimizer in optimizers.items():
            with skip_step_if(should_skip[prefix], optimizer) if should_skip else nullcontext():
                self.scaler.step(optimizer)
            optimizer.zero_grad()
        self.scaler.update()

        with torch.no_grad():
            self.count.add_(1)
            self.loss_sum.add_(loss.reshape(()))
            for part in self.parts:
                part.after_step()

    def reset_after_error(self) -> None:
        """Discard the gradients and the scaler's state of a step that raised."""
        self.zero_grad()
        reset_scaler(self.scaler)

    def start_epoch(self, epoch: int) -> None:
        """Reset the epoch's sums, and call the parts' `start_epoch`."""
        self.loss_sum.zero_()
        self.log.clear()
        seed_everything(int(create_rng(self.config.seed, "starts", epoch).integers(2**32)), self.device)
        for part in self.parts:
            part.start_epoch(epoch)

    def end_epoch(self, epoch: int) -> None:
        """Call the parts' `end_epoch`, which precedes evaluation."""
        seed_everything(int(create_rng(self.config.seed, "ends", epoch).integers(2**32)), self.device)
        for part in self.parts:
            part.end_epoch(epoch)

    def format_attribute_path(self, path: str) -> str:
        """Return an attribute's path for a message, with the part's name in place of `parts.<index>`."""
        for index, part in enumerate(self.parts):
            if path == f"parts.{index}.__mro__":
                return f"a global or a class attribute of {part.name}"
            if path.startswith(f"parts.{index}."):
                return part.name + path.removeprefix(f"parts.{index}")
        return path

    def get_tensors(self) -> dict[str, Tensor]:
        """Return `state_dict()` plus plain tensor attributes and the optimisers' state, without copying."""
        tensors = get_named_tensors(self)
        for name, parameter in self.named_parameters():
            for key, moment in self.optimizers.state.get(parameter, {}).items():
                tensors[f"optimizer.{name}.{key}"] = moment
        return {name: tensor.detach() for name, tensor in tensors.items()}

    def copy_tensors(self) -> dict[str, Tensor]:
        """Return a copy of `get_tensors()` on the CPU."""
        return {name: tensor.to("cpu", copy=True) for name, tensor in self.get_tensors().items()}

    def load_tensors(self, saved: dict[str, Tensor]) -> None:
        """Restore `get_tensors()`, in place where possible, so that a captured graph stays valid."""
        paths = {name.rpartition(".")[0] for name in saved}
        self.optimizers.set_parameters({name: p for name, p in self.named_parameters() if f"optimizer.{name}" in paths})
        live = self.get_tensors()
        for name, tensor in saved.items():
            if name in live and live[name].shape == tensor.shape and live[name].dtype == tensor.dtype:
                live[name].copy_(tensor)
            else:  # a part created or resized it during training
                owner, _, attribute = name.rpartition(".")
                module = self.get_submodule(owner)
                value = tensor.to(self.device, copy=True)
                if isinstance(previous := getattr(module, attribute, None), nn.Parameter):
                    value = nn.Parameter(value, previous.requires_grad)
                setattr(module, attribute, value)


def _get_prepare_order(part: Part) -> tuple[bool, bool]:
    """Parts that copy the network are prepared after those that may modify it, and a built-in average is the last."""
    supplies_model = type(part).evaluated is not Part.evaluated
    return part.pairs or supplies_model, supplies_model and is_built_in(part)


def build_step(
    config: RunConfig,
    part_types: Sequence[type[Part]],
    device: torch.device,
    weights: str | Path,
    num_classes: int,
    num_domains: int,
    *,
    precision: str = "float32",
    steps_per_epoch: int = 1,
    validation_loss: Callable[[], float] = lambda: 1.0,
    refresh_batch_norm: Callable[[nn.Module], None] = lambda network: None,
) -> TrainStep:
    """Build a run's step. With the default keywords it needs no images, and raises what the run would raise."""
    seed_everything(int(create_rng(config.seed, "weights").integers(2**32)), device)
    network = Network(config.backbone, num_classes, config.image_size, weights)
    network.move_to_device(device)
    network.dropout = config.feature_dropout
    batch_size = config.batch_size * (num_domains if config.per_domain else 1)
    if config.backbone_lr == 0:  # a linear probe
        network.body.requires_grad_(False)
    if config.backbone_lr == 0 or config.freeze_bn:
        for module in network.body.modules():
            if isinstance(module, BatchNorm):
                module.eval()
    elif batch_size == 1 and network.backbone_info.requires_batch_size_two and not any(t.pairs for t in part_types):
        raise InputError(f"batch_size=1 gives {config.backbone}'s batch norm one value per channel; use 2 or more")
    # oneDNN's half-precision kernels return wrong gradients for a feature map that is no wider than its padding.
    if device.type == "cpu" and network.backbone_info.has_input_narrower_than_padding:
        precision = "float32"
    network.precision = precision
    if device.type == "cuda" and precision != "float32" and config.image_size % 2 == 0 and network.channels_last:
        use_block_convolution(network)
    pool_before_relu(network.body)
    log = MetricLogger(device)
    run = Run(
        network=network,
        stages=network.get_stages(),
        num_classes=num_classes,
        num_domains=num_domains,
        dim=network.head.in_features,
        epochs=config.epochs,
        steps_per_epoch=steps_per_epoch,
        batch_size=batch_size,
        step=torch.zeros((), dtype=torch.long, device=device),
        validation_loss=validation_loss,
        refresh_batch_norm=refresh_batch_norm,
        log=log.add,
    )
    parts = [part_type(**{key: getattr(config, key) for key in part_type.settings()}) for part_type in part_types]
    has_user_code = is_user_backbone(config.backbone) or not all(map(is_built_in, parts))
    architecture = describe_architecture(network) if has_user_code else None
    for part in sorted(parts, key=_get_prepare_order):
        check_hooks(type(part))
        part.run = run
        part.prepare()
    step = TrainStep(config, network, parts, run.step, log)
    step.initial_architecture = architecture
    return step
