"""A run's fused optimisers: the default one, one for `backbone_lr`, and one for each part that requests its own."""

from collections.abc import Collection, Sequence
from typing import Any

import torch
from pydantic import ValidationError
from torch import Tensor, nn
from torch.optim import SGD, Adam, AdamW, Optimizer

from fourierdg.errors import InputError, format_validation_error
from fourierdg.methods.base import Part
from fourierdg.training.spec import RunConfig
from fourierdg.training.torch_internals import multiply_in_place
from fourierdg.validation import validate_choice

_OPTIMIZER_SETTINGS = ("optimizer", "lr", "momentum", "adam_beta2", "nesterov", "weight_decay")


def _create_part_config(config: RunConfig, part: Part) -> RunConfig:
    """Return `config` with the overrides of `part.own_optimizer()`."""
    overrides = part.own_optimizer() or {}
    if not isinstance(overrides, dict):
        raise InputError(f'{part.name}.own_optimizer must return settings, such as {{"optimizer": "adam", "lr": 0.01}}')
    for key in overrides:
        validate_choice(f"setting in {part.name}.own_optimizer:", key, _OPTIMIZER_SETTINGS)
    overrides = {key: value for key, value in overrides.items() if value is not None}
    try:
        return RunConfig.model_validate(dict(config) | overrides)
    except ValidationError as error:
        raise InputError(f"{part.name}.own_optimizer: {format_validation_error(error)}") from None


def _create_optimizer(config: RunConfig, capturable: bool) -> Optimizer:
    groups: list[dict[str, Any]] = [{"params": []}]
    if config.optimizer == "sgd":
        nesterov = config.nesterov and config.momentum > 0
        return SGD(groups, momentum=config.momentum, nesterov=nesterov, weight_decay=config.weight_decay, fused=True)
    optimizer_class = AdamW if config.optimizer == "adamw" else Adam
    betas = (config.momentum, config.adam_beta2)
    return optimizer_class(groups, betas=betas, weight_decay=config.weight_decay, capturable=capturable, fused=True)


def _create_initial_state(config: RunConfig, parameter: Tensor) -> dict[str, Tensor]:
    """Return a parameter's optimiser state as zeros, so that the first step runs the same kernels as the others."""
    if config.optimizer == "sgd":
        return {"momentum_buffer": torch.zeros_like(parameter)} if config.momentum else {}
    moments = {name: torch.zeros_like(parameter) for name in ("exp_avg", "exp_avg_sq")}
    return moments | {"step": torch.zeros((), device=parameter.device)}


class Optimizers:
    """The optimisers by the prefix of their parameters' names. The default one has the empty prefix."""

    def __init__(self, config: RunConfig, parts: Sequence[Part], lr: Tensor) -> None:
        self.lr = lr
        self.parts = {f"parts.{index}.": part for index, part in enumerate(parts)}
        self.configs = {}
        for prefix, part in self.parts.items():
            if part.own_optimizer() is not None or type(part).own_turn is not Part.own_turn:
                self.configs[prefix] = _create_part_config(config, part)
        if config.backbone_lr:
            self.configs["network.body."] = config.model_copy(update={"lr": config.backbone_lr})
        self.configs[""] = config
        self.by_prefix = {prefix: _create_optimizer(self.configs[prefix], lr.is_cuda) for prefix in self.configs}
        self.state = self.by_prefix[""].state  # shared by all optimisers
        for optimizer in self.by_prefix.values():
            optimizer.state = self.state

    def set_parameters(self, parameters: dict[str, nn.Parameter]) -> dict[str, Optimizer]:
        """Assign each parameter to its optimiser, and return the optimisers that have any, by prefix."""
        for optimizer in self.by_prefix.values():
            optimizer.param_groups[0]["params"] = []
        for name, parameter in parameters.items():
            prefix = next(prefix for prefix in self.by_prefix if name.startswith(prefix))
            self.by_prefix[prefix].param_groups[0]["params"].append(parameter)
            if parameter not in self.state:
                self.state[parameter] = _create_initial_state(self.configs[prefix], parameter)
        return {key: optimizer for key, optimizer in self.by_prefix.items() if optimizer.param_groups[0]["params"]}

    def prepare_step(self, parameters: Collection[nn.Parameter]) -> dict[str, Tensor]:
        """Set the learning rates, and apply `resets_optimizer`. Return, by prefix, whether `own_turn` skips a step."""
        for prefix, optimizer in self.by_prefix.items():
            ratio = self.configs[prefix].lr / self.configs[""].lr
            optimizer.param_groups[0]["lr"] = self.lr if ratio == 1 else self.lr * ratio
        for part in self.parts.values():
            if (reset := part.resets_optimizer()) is not None:
                moments = [moment for parameter in parameters for moment in self.state[parameter].values()]
                multiply_in_place(moments, (~reset).float())
        turns = {prefix: turn for prefix, part in self.parts.items() if (turn := part.own_turn()) is not None}
        if not turns:
            return {}
        is_any_turn = torch.stack(list(turns.values())).any()
        return {prefix: ~turns[prefix] if prefix in turns else is_any_turn for prefix in self.by_prefix}
