"""Register a user's `nn.Module` under a name that identifies it, because a run configuration holds only plain values."""

import copy
from typing import Any

import torch
from torch import nn

from fourierdg.errors import InputError, summarize_error
from fourierdg.files import hash_json
from fourierdg.models.backbones import USER_BACKBONES
from fourierdg.models.layers import reset_parameters
from fourierdg.provenance.user_inputs import UserInputs


def register_backbone(module: nn.Module, keep_weights: bool = True) -> str:
    """Store a copy of `module`, and return its name. With `keep_weights=False`, its weights don't affect the name."""
    if any(nn.parameter.is_lazy(tensor) for tensor in module.state_dict().values()):
        raise InputError("backbone has lazy layers; run one batch through it first, to initialise them")
    try:
        clone = copy.deepcopy(module).to("cpu", torch.float32).train()
    except Exception as error:  # the exception type depends on the attribute that can't be copied
        raise InputError(f"backbone must support copy.deepcopy ({summarize_error(error):.150})") from error
    if not keep_weights:
        with torch.random.fork_rng([]):
            torch.default_generator.manual_seed(0)
            reset_parameters(clone)
    name = f"own:{type(module).__name__}-{hash_json(UserInputs({'backbone': clone}).hashes, 8)}"
    USER_BACKBONES[name] = clone
    return name


def register_backbone_setting(settings: dict[str, Any], defaults: dict[str, Any] | None = None) -> dict[str, Any]:
    """`settings`, with a `backbone` module replaced by its registered name. `weights` may come from `defaults`."""
    backbone = settings.get("backbone")
    if isinstance(backbone, type):
        raise InputError(f"backbone must be a module instance, such as {backbone.__name__}(), and not a class")
    if not isinstance(backbone, nn.Module):
        return settings
    weights = ((defaults or {}) | settings).get("weights")
    return settings | {"backbone": register_backbone(backbone, keep_weights=weights != "random")}
