"""Evaluate a model: accuracies, and the predictions and ζ that a record stores for its figures."""

import base64
import math
import zlib
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from statistics import fmean
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from fourierdg.methods.augment import to_float_images
from fourierdg.methods.subspace import subspace_similarity
from fourierdg.models.layers import fold_batch_norm
from fourierdg.models.network import DTYPES, Network
from fourierdg.training.loader import BatchLoader
from fourierdg.training.splits import DomainSplit, Indices
from fourierdg.training.torch_internals import BatchNorm


def get_eval_batch_size(image_size: int) -> int:
    """Return an evaluation batch size for a CPU: about 2¹⁸ pixels, and at least 16 images."""
    return max(16, 2**18 // image_size**2)


@contextmanager
def set_temporarily(module: nn.Module, attribute: str, value: Any) -> Iterator[None]:
    previous_value = getattr(module, attribute)
    setattr(module, attribute, value)
    try:
        yield
    finally:
        setattr(module, attribute, previous_value)


@contextmanager
def use_eval_mode(model: nn.Module, precision: str) -> Iterator[None]:
    """Use evaluation mode, without gradients. Batch norm is folded only in the architecture that was traced for it."""
    with torch.no_grad(), ExitStack() as stack:
        for module in model.modules():
            stack.callback(setattr, module, "training", module.training)
        for module in model.eval().modules():  # a part's model may contain several networks
            if isinstance(module, Network):
                stack.enter_context(set_temporarily(module, "precision", precision))
        if isinstance(model, Network):
            stack.enter_context(fold_batch_norm(model.body, model.backbone_info, DTYPES[precision]))
        yield


@dataclass(frozen=True)
class EvaluationResult:
    """Logits `[N, C]` and labels `[N]`. Accuracies are in percent."""

    logits: Tensor
    labels: Tensor

    @property
    def accuracy(self) -> float:
        return 100 * int((self.logits.argmax(1) == self.labels).sum()) / len(self.labels)

    @property
    def balanced_accuracy(self) -> float:
        return self.compute_mean_group_accuracy(self.labels)

    @property
    def loss(self) -> float:
        return float(F.cross_entropy(self.logits, self.labels))

    def compute_mean_group_accuracy(self, groups: Tensor) -> float:
        """Return the mean of the accuracies of the groups that occur in `groups [N]`."""
        correct_counts = groups.bincount((self.logits.argmax(1) == self.labels).double())
        counts = groups.bincount()
        return 100 * float((correct_counts / counts)[counts > 0].mean())

    def encode_predictions(self) -> str:
        """Return compressed rows of uint16: the labels, the top three classes, and their probabilities out of 255."""
        classes = self.logits.argsort(dim=1, descending=True, stable=True)[:, :3]  # breaks ties as `argmax` does
        quantized = (self.logits.softmax(1).gather(1, classes) * 255).round().long()
        classes[:, 1:] *= quantized[:, 1:] > 0  # zeros compress better
        table = torch.cat([self.labels[None], classes.T, quantized.T]).numpy().astype("<u2")
        return base64.b64encode(zlib.compress(table.tobytes())).decode()


def _subsample_by_class(labels: Indices, class_count: int) -> list[Indices]:
    """Return at most 500 evenly spaced indices into `labels` for each class, and fewer above ten classes."""
    max_count = max(50, min(500, 5000 // class_count))
    groups = [np.flatnonzero(labels == label) for label in range(class_count)]
    return [group[np.linspace(0, len(group) - 1, min(max_count, len(group))).astype(int)] for group in groups]


class Evaluator:
    """Evaluates models on the images of a split."""

    def __init__(self, loader: BatchLoader, split: DomainSplit) -> None:
        self.loader = loader
        self.split = split
        self.batch_size = 256 if loader.device.type == "cuda" else get_eval_batch_size(loader.images.shape[1])

    def compute_outputs(self, model: nn.Module, indices: Indices, precision: str = "float32") -> tuple[Tensor, Tensor]:
        """Return features and logits on the CPU. The batch size is halved whenever the device runs out of memory."""
        while True:
            try:
                return self._run_batches(model, indices, precision)
            except torch.OutOfMemoryError:
                if self.batch_size == 1:
                    raise
                self.batch_size //= 2

    def _run_batches(self, model: nn.Module, indices: Indices, precision: str) -> tuple[Tensor, Tensor]:
        count = len(indices)
        if self.loader.device.type == "cuda":  # pad the last batch, so that cuDNN is tuned for a single shape
            indices = np.resize(indices, math.ceil(count / self.batch_size) * self.batch_size)
        batches = np.split(indices, range(self.batch_size, len(indices), self.batch_size))
        with use_eval_mode(model, precision):
            outputs = [model(to_float_images(pixels)) for pixels in self.loader.iterate_batches(batches)]
        features, logits = zip(*outputs, strict=True)
        return torch.cat(features)[:count].cpu(), torch.cat(logits)[:count].cpu()

    def evaluate(self, model: nn.Module, indices: Indices, precision: str) -> EvaluationResult:
        _, logits = self.compute_outputs(model, indices, precision)
        return EvaluationResult(logits, torch.from_numpy(self.split.labels[indices]))

    def evaluate_validation(self, model: nn.Module, precision: str, select_by: str) -> dict[str, Any]:
        """Return a history entry's metrics on the sources' pooled validation images."""
        val = self.evaluate(model, self.split.val, precision)
        metrics = {"val_loss": val.loss, "val_accuracy": val.accuracy, "val_balanced_accuracy": val.balanced_accuracy}
        if select_by == "domain_mean":
            domains = torch.from_numpy(self.split.domains[self.split.val])
            metrics["val_domain_mean"] = val.compute_mean_group_accuracy(domains)
        return metrics | {"target_accuracy": None}

    def evaluate_held_out(self, model: nn.Module, precision: str, is_last: bool) -> dict[str, float]:
        """Return a history entry's accuracies on the held-out domains."""
        groups = {
            "target_accuracy": list(self.split.targets.values()),
            "holdout_accuracy": [] if self.split.holdout is None else [self.split.holdout],
            "oracle_accuracy": self.split.for_oracle if is_last else [],
        }
        return {
            name: fmean(self.evaluate(model, indices, precision).accuracy for indices in domains)
            for name, domains in groups.items()
            if domains
        }

    def evaluate_targets(self, model: nn.Module, target: str | None, zeta_rank: int) -> tuple[dict[str, Any], Tensor]:
        """Return the record's fields for the target domains, and their concatenated logits, computed in float32."""
        features = {}
        results = {}
        for domain, indices in self.split.targets.items():
            features[domain], logits = self.compute_outputs(model, indices)
            results[domain] = EvaluationResult(logits, torch.from_numpy(self.split.labels[indices]))
        fields: dict[str, Any] = {
            "domain_accuracy": {domain: result.accuracy for domain, result in results.items()},
            "target_accuracy": fmean(result.accuracy for result in results.values()) if results else None,
            "balanced_accuracy": fmean(result.balanced_accuracy for result in results.values()) if results else None,
        }
        if target:
            fields["predictions"] = results[target].encode_predictions()
        if target and zeta_rank:
            fields["zeta"] = self._compute_zeta(model, target, features[target], zeta_rank)
        return fields, torch.cat([torch.empty(0), *(result.logits for result in results.values())])

    def _compute_zeta(self, model: nn.Module, target: str, target_features: Tensor, rank: int) -> dict[str, Any]:
        """Return ζ between the training features and the target's by class, or None for a class with too few images."""
        split = self.split
        source_groups = _subsample_by_class(split.labels[split.train], split.num_classes)
        target_groups = _subsample_by_class(split.labels[split.targets[target]], split.num_classes)
        features, _ = self.compute_outputs(model, split.train[np.concatenate(source_groups)])
        values: list[float | None] = []
        for a, indices in zip(features.split([len(group) for group in source_groups]), target_groups, strict=True):
            b = target_features[indices]
            is_defined = rank < min(len(a), len(b), a.shape[1]) and b.isfinite().all()
            values.append(round(float(subspace_similarity(a.double(), b.double(), rank)), 4) if is_defined else None)
        return {"rank": rank, "dim": features.shape[1], "by_class": values}


@torch.no_grad()
def update_bn(average: nn.Module, trained: nn.Module, batches: Iterable[Tensor]) -> None:
    """Re-estimate the batch norm statistics of `average`, a copy of `trained`, except where `trained` freezes them."""
    frozen = {name for name, module in trained.named_modules() if not module.training}
    with ExitStack() as stack:
        for name, module in average.named_modules():
            stack.enter_context(set_temporarily(module, "training", name not in frozen))
        norms = [module for module in average.modules() if module.training and isinstance(module, BatchNorm)]
        for norm in norms:
            norm.reset_running_stats()
            stack.enter_context(set_temporarily(norm, "momentum", None))  # a cumulative average over the batches
        if norms:
            for images in batches:
                average(images)
