"""What the trainer keeps of a selected model that its state dict doesn't determine."""

import logging
from collections.abc import Sequence
from contextlib import suppress
from operator import attrgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fourierdg.errors import InputError
from fourierdg.methods.base import Part
from fourierdg.models.network import Network, NetworkWithParts
from fourierdg.training.evaluation import Evaluator, use_eval_mode
from fourierdg.training.saved_model import (
    SavedModel,
    are_logits_close,
    compute_probe_logits,
    load_model,
    save_with_parts,
)
from fourierdg.training.spec import RunConfig
from fourierdg.training.step import TrainStep

logger = logging.getLogger(__name__)


class Snapshot(NamedTuple):
    """A `SavedModel` with parts, and its outputs at selection, so that the record never depends on restoring it."""

    tensors: dict[str, Tensor]  # the model's, and `val_logits` and `target_logits`
    values: dict[str, Any]  # the model's, and `results`, which are the record's fields for the target


def take_snapshot(
    model: NetworkWithParts, step: TrainStep, evaluator: Evaluator, epoch: int, steps_per_epoch: int
) -> Snapshot:
    config = step.config
    probe_logits = compute_probe_logits(model, config.image_size, step.device)
    tensors, values = save_with_parts(step, epoch, len(evaluator.split.sources), steps_per_epoch)
    _, tensors["val_logits"] = evaluator.compute_outputs(model, evaluator.split.val)
    results, tensors["target_logits"] = evaluator.evaluate_targets(model, config.target, config.zeta_rank)
    return Snapshot(tensors, values | {"probe_logits": probe_logits, "results": results})


def fold_weights(model: NetworkWithParts, names: Sequence[str]) -> dict[str, Tensor]:
    """Return those of a plain network's tensors `names` that `model` has, with any reparametrisation applied."""
    network = next(module for module in model.modules() if isinstance(module, Network))
    weights = {}
    with use_eval_mode(model, "float32"):
        for name in names:
            with suppress(AttributeError):  # a part has replaced the layer
                weights[name] = attrgetter(name)(network).detach().clone()
    return weights


def _reproduces_snapshot(model: nn.Module, snapshot: Snapshot, evaluator: Evaluator) -> bool:
    groups = [evaluator.split.val, *evaluator.split.targets.values()]
    actual = torch.cat([evaluator.compute_outputs(model, indices)[1] for indices in groups])
    return are_logits_close(
        actual, torch.cat([snapshot.tensors["val_logits"], snapshot.tensors["target_logits"]]), 1e-4
    )


def select_saved_form(
    snapshot: Snapshot,
    folded_weights: dict[str, Tensor],
    config: RunConfig,
    part_types: Sequence[type[Part]],
    evaluator: Evaluator,
) -> SavedModel:
    """Return the plain weights if they give the snapshot's logits on real images, or else the state with the parts."""
    probe = {"probe_logits": snapshot.values["probe_logits"]}
    tensors = {name: tensor for name, tensor in snapshot.tensors.items() if name not in ("val_logits", "target_logits")}
    with_parts = SavedModel(tensors, probe | {"parts": snapshot.values["parts"]})
    part_types = [
        part if name else Part for part, name in zip(part_types, snapshot.values["parts"]["names"], strict=True)
    ]
    spec = config.model_dump(mode="json")
    for saved in (SavedModel(folded_weights, probe), with_parts):
        with suppress(InputError):
            model = load_model(saved, spec, evaluator.split.num_classes, evaluator.loader.device, part_types)
            if _reproduces_snapshot(model, snapshot, evaluator):
                return saved
    error = (
        f"the model of {config.method} can't be loaded again: its forward pass is random in evaluation mode, or reads "
        "state that a file can't hold; keep that state in tensors or plain values on the part"
    )
    logger.warning(f"The record is valid, but {error}")
    return SavedModel(tensors, with_parts.values | {"error": error})
