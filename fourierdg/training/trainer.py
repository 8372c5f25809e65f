"""The training loop: epochs, model selection on the sources' validation images, and checkpoints."""

import logging
import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from fourierdg.data.dataset import Dataset
from fourierdg.errors import RunFailed
from fourierdg.methods.base import Part
from fourierdg.models.network import NetworkWithParts
from fourierdg.results.predictions import Predictions
from fourierdg.training.cuda_graph import can_capture
from fourierdg.training.device import release_memory, select_precision
from fourierdg.training.evaluation import Evaluator
from fourierdg.training.executor import StepExecutor
from fourierdg.training.loader import BatchLoader, fits_on_device
from fourierdg.training.resume import get_python_state_changes, restore_checkpoint
from fourierdg.training.rng import seed_everything
from fourierdg.training.sampler import EpochBatches, sample_epoch
from fourierdg.training.saved_model import SavedModel, compute_probe_logits, load_model
from fourierdg.training.snapshot import Snapshot, fold_weights, select_saved_form, take_snapshot
from fourierdg.training.spec import RunConfig, get_split_arguments
from fourierdg.training.splits import DomainSplit
from fourierdg.training.step import build_step, compute_learning_rate
from fourierdg.training.trained_model import attach_parts, update_average_bn, use_trained_model

logger = logging.getLogger(__name__)

ENGINES = ("auto", "eager", "compiled", "captured")
_MAX_TARGET_EVALUATIONS = 10  # the target selects nothing, so it is evaluated only as often as its curve needs


class DivergenceError(RunFailed):
    """The loss is not finite."""


def is_better(entry: dict[str, Any], best: dict[str, Any], select_by: str) -> bool:
    """Return whether a later history entry replaces `best`. It wins a tie, except under DomainBed's rule."""
    key = f"val_{select_by}"
    return bool(entry[key] > best[key] if select_by == "domain_mean" else entry[key] >= best[key])


def _select_prefix(tensors: dict[str, Tensor], prefix: str) -> dict[str, Tensor]:
    return {name.removeprefix(prefix): tensor for name, tensor in tensors.items() if name.startswith(prefix)}


class Trainer:
    """Trains one run. `engine` is one of `ENGINES`; `auto` means `captured` on a GPU and `eager` on a CPU."""

    def __init__(
        self,
        config: RunConfig,
        parts: Sequence[type[Part]],
        dataset: Dataset,
        device: torch.device,
        engine: str = "auto",
        weights_file: Path | None = None,
        resident: bool = True,
    ) -> None:
        self.config = config
        self.part_types = parts
        self.device = device
        self.weights = weights_file or config.weights
        self.split = DomainSplit(dataset, *get_split_arguments(config))
        self.pixels = dataset.pixels(config.image_size)
        batch_size = config.batch_size * (len(self.split.sources) if config.per_domain else 1)
        self.steps_per_epoch = config.score_every or max(1, len(self.split.train) // batch_size)
        self.total_steps = config.steps or config.epochs * self.steps_per_epoch
        self.precision = select_precision(config.precision, device)
        self.global_step = 0
        self.history: list[dict[str, Any]] = []
        self.best_epoch = 0
        self.best_state_dict: dict[str, Tensor] = {}  # under a plain network's names
        self.snapshot: Snapshot | None = None  # if `best_state_dict` alone may not determine the selected model
        if engine == "auto":
            engine = "captured" if device.type == "cuda" else "eager"
        memory_modes = ["resident", "streamed"] if resident and fits_on_device(device, self.pixels) else ["streamed"]
        for memory in memory_modes:
            with suppress(torch.OutOfMemoryError):  # leaving this block releases the failed step's tensors
                self._set_up(memory, engine)
                return
            self.close()
            if memory == "resident":
                logger.warning("Out of GPU memory, so images are streamed from the cache and the run is slower")
        advice = "lower batch_size or image_size" + ("" if engine == "eager" else ", or try engine=eager")
        raise RunFailed(f"{config.method} on {config.backbone} doesn't fit in the GPU's memory; {advice}")

    def _set_up(self, memory: str, engine: str) -> None:
        self.memory = memory
        self.loader = BatchLoader(self.pixels, self.device, memory == "resident")
        self.evaluator = Evaluator(self.loader, self.split)
        self._build_step()
        if engine == "eager" and self.device.type != "cuda":
            return
        # Trial steps show whether the memory suffices, and serve the parity check.
        epoch = 0 if len(self.get_epoch_step_range(0)) >= 3 else 1
        batches = list(self.iterate_batches(self.sample_epoch(epoch), slice(3)))
        initial_tensors = self.step.copy_tensors()
        self.step.lr.fill_(self.config.lr)
        if engine == "eager":
            self.step(*batches[0])
        else:
            self.executor.compile_and_capture(batches, capture=engine == "captured" and can_capture(self.device))
        self.evaluator.compute_outputs(attach_parts(self.step, self.step.network), self.split.val[:1], self.precision)
        changed_attributes = get_python_state_changes(self.step).keys() - {"log.names"}
        if changed_attributes or self.step.get_tensors().keys() != initial_tensors.keys():
            self._build_step(self.executor)  # loading the tensors would not undo the trial steps
        else:
            self.step.load_tensors(initial_tensors)

    def _build_step(self, previous_executor: StepExecutor | None = None) -> None:
        self.step = build_step(
            self.config,
            self.part_types,
            self.device,
            self.weights,
            self.split.num_classes,
            len(self.split.sources),
            precision=self.precision,
            steps_per_epoch=self.steps_per_epoch,
            validation_loss=self._compute_validation_loss,
            refresh_batch_norm=self._update_bn,
        )
        self.precision = self.step.network.precision
        self.executor = StepExecutor(self.step)
        if previous_executor:
            self.executor.copy_mode_from(previous_executor)

    def close(self) -> None:
        """Release the device's memory. `best_state_dict` and `history` remain usable."""
        for name in ("executor", "step", "evaluator", "loader"):
            vars(self).pop(name, None)
        self.best_state_dict = {name: tensor.cpu() for name, tensor in self.best_state_dict.items()}
        if self.device.type == "cuda":
            release_memory()

    def get_epoch_step_range(self, epoch: int) -> range:
        """Return an epoch's global steps. If `steps` is not a multiple of `score_every`, the first epoch is short."""
        end = self.total_steps - (self.config.epochs - 1 - epoch) * self.steps_per_epoch
        return range(max(0, end - self.steps_per_epoch), end)

    def sample_epoch(self, epoch: int) -> EpochBatches:
        paired = any(part.pairs for part in self.part_types)
        steps = self.get_epoch_step_range(epoch)
        return sample_epoch(self.config, self.split, self.pixels.shapes, paired, epoch, steps)

    def iterate_batches(self, batches: EpochBatches, steps: slice) -> Iterator[tuple[Tensor, ...]]:
        """Yield the arguments of `TrainStep.forward`, on the device, for a slice of an epoch."""
        indices = batches.indices[steps]
        arrays = (batches.augmentation_parameters[steps], self.split.labels[indices], self.split.domains[indices])
        tensors = [torch.from_numpy(array).to(self.device) for array in arrays]
        return zip(self.loader.iterate_batches(indices), *tensors, strict=True)

    def _compute_validation_loss(self) -> float:
        return self.evaluator.evaluate(attach_parts(self.step, self.step.network), self.split.val, self.precision).loss

    def _update_bn(self, average: nn.Module) -> None:
        batches = self.iterate_batches(self.sample_epoch(self.config.epochs), slice(500))
        update_average_bn(self.step, average, (self.step.augmentation.apply(*batch[:2]) for batch in batches))

    def iterate_steps(self) -> Iterator[None]:
        """Train to the end. Yield after each step and each evaluation, when the caller may checkpoint or stop."""
        for epoch in range(len(self.history), self.config.epochs):
            start = self.global_step - self.get_epoch_step_range(epoch).start  # nonzero if resumed within the epoch
            batches = self.sample_epoch(epoch)
            if epoch > 0 and start == 0:  # building the step started epoch 0
                self.step.start_epoch(epoch)
            self.executor.invalidate_stale_graph()
            train_step = self.step if self.executor.name == "eager" else self.executor
            remaining_inputs = self.iterate_batches(batches, slice(start, None))
            for seed, inputs in zip(batches.seeds[start:], remaining_inputs, strict=True):
                self.step.lr.fill_(compute_learning_rate(self.config, self.global_step, self.steps_per_epoch))
                seed_everything(seed, self.device)  # so a checkpoint needs no generator state
                train_step(*inputs)
                self.global_step += 1
                if self.device.type != "cuda" or self.global_step % self.steps_per_epoch % 50 == 0:
                    self._check_finite(float(self.step.loss_sum))  # synchronises, so it is infrequent on a GPU
                yield
            self._end_epoch(epoch)
            yield

    def _check_finite(self, loss: float) -> None:
        if not math.isfinite(loss):
            hints = filter(None, [part.why_diverged() for part in self.step.parts])
            default_hint = "try a lower lr, or precision=float32" if self.precision == "fp16" else "try a lower lr"
            hint = "; ".join(hints) or default_hint
            raise DivergenceError(f"the loss is not finite in epoch {len(self.history) + 1}: training diverged; {hint}")

    def _end_epoch(self, epoch: int) -> None:
        loss = float(self.step.loss_sum) / len(self.get_epoch_step_range(epoch))
        self._check_finite(loss)
        self.step.end_epoch(epoch)
        with use_trained_model(self.step) as model:
            self._evaluate_epoch(model, epoch, loss)

    def _evaluate_epoch(self, model: nn.Module, epoch: int, loss: float) -> None:
        config = self.config
        entry: dict[str, Any] = {"epoch": epoch, "loss": loss}
        entry |= self.evaluator.evaluate_validation(model, self.precision, config.select_by)
        self._check_finite(entry["val_loss"])
        if config.steps:
            entry["step"] = self.global_step
        if logged := self.step.log.compute_means():
            entry["logged"] = logged
        self.history.append(entry)
        part_selects = any(part.selects for part in self.step.parts)
        if epoch == 0 or part_selects or is_better(entry, self.history[self.best_epoch], config.select_by):
            self._select_model(model, epoch)
        remaining_epochs = config.epochs - 1 - epoch
        interval = 1 if config.data_split == "domainbed" else math.ceil(config.epochs / _MAX_TARGET_EVALUATIONS)
        if remaining_epochs % interval == 0:
            entry |= self.evaluator.evaluate_held_out(model, self.precision, is_last=remaining_epochs == 0)

    def _select_model(self, model: nn.Module, epoch: int) -> None:
        self.best_epoch = epoch
        if isinstance(model, NetworkWithParts):
            assert self.step.initial_architecture
            self.snapshot = take_snapshot(model, self.step, self.evaluator, epoch, self.steps_per_epoch)
            self.best_state_dict = fold_weights(model, self.step.initial_architecture.tensor_names)
        else:
            self.snapshot = None
            self.best_state_dict = {name: tensor.clone() for name, tensor in model.state_dict().items()}

    def get_checkpoint(self) -> tuple[dict[str, Tensor], dict[str, Any]]:
        """Return the tensors and the JSON values from which training can resume."""
        tensors = self.step.get_tensors() | {f"best.{name}": tensor for name, tensor in self.best_state_dict.items()}
        if self.snapshot:
            tensors |= {f"snapshot.{name}": tensor for name, tensor in self.snapshot.tensors.items()}
        return tensors, {
            "snapshot": self.snapshot.values if self.snapshot else None,
            "done": self.global_step,
            "selected": self.best_epoch,
            "history": self.history,
            "changes": get_python_state_changes(self.step),
            "images_per_step": self.step.images_per_step,
        }

    def load_checkpoint(self, tensors: dict[str, Tensor], values: dict[str, Any]) -> None:
        """Resume from `get_checkpoint()`. If that can't be exact, log a warning and stay at step 0."""
        step_tensors = {name: tensor for name, tensor in tensors.items() if not name.startswith(("best.", "snapshot."))}
        epoch = len(values["history"])
        is_within_epoch = values["done"] > self.get_epoch_step_range(epoch).start
        reason = None
        if path := restore_checkpoint(self.step, step_tensors, values["changes"], epoch, is_within_epoch):
            reason = f"a checkpoint can't hold {path}; keep state in tensors or plain values"
        elif epoch and "snapshot" not in values:
            with use_trained_model(self.step) as model:
                if isinstance(model, NetworkWithParts):
                    reason = "its checkpoint has format 2, which lacks the parts' state in the selected epoch"
        if reason:
            logger.warning(f"The run restarts: {reason}")
            self._build_step(self.executor)
            return
        self.global_step = values["done"]
        self.best_epoch = values["selected"]
        self.history = values["history"]
        self.best_state_dict = _select_prefix(tensors, "best.")
        if values.get("snapshot"):
            self.snapshot = Snapshot(_select_prefix(tensors, "snapshot."), values["snapshot"])
        self.step.images_per_step = values["images_per_step"]

    def _load_best_network(self) -> nn.Module:
        """Return a plain network with `best_state_dict`. It is a new one if the user's code may have changed it."""
        if self.step.initial_architecture is None:
            with use_trained_model(self.step) as model:
                model.load_state_dict(self.best_state_dict)
                return model
        saved = SavedModel(self.best_state_dict, {})
        return load_model(saved, self.config.model_dump(), self.split.num_classes, self.device)

    def get_saved_model(self) -> SavedModel:
        """Return the selected model, for a file of weights."""
        if self.snapshot:
            return select_saved_form(self.snapshot, self.best_state_dict, self.config, self.part_types, self.evaluator)
        probe_logits = compute_probe_logits(self._load_best_network(), self.config.image_size, self.device)
        return SavedModel(self.best_state_dict, {"probe_logits": probe_logits})

    def compute_results(self) -> dict[str, Any]:
        """Return the record's training fields, and with one target `full_predictions`. Evaluation is in float32."""
        target = self.config.target
        if self.snapshot:
            fields = dict(self.snapshot.values["results"])
            logits = self.snapshot.tensors["target_logits"]
        else:
            fields, logits = self.evaluator.evaluate_targets(self._load_best_network(), target, self.config.zeta_rank)
        if target:
            indices = self.split.targets[target]
            fields["full_predictions"] = Predictions(indices, self.split.labels[indices], logits.softmax(1).numpy())
        return {
            "val_accuracy": self.history[self.best_epoch]["val_accuracy"],
            "selected_epoch": self.best_epoch,
            "history": self.history,
            "engine": self.executor.name,
            "engine_gap": self.executor.max_relative_error,
            "memory": self.memory,
            "precision": self.precision,
            "classes": self.split.classes,
            "train_counts": np.bincount(self.split.labels[self.split.train], minlength=self.split.num_classes).tolist(),
            "images_seen": self.global_step * self.step.images_per_step,
            **fields,
        }
