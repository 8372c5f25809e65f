"""Run records: one JSON file for each finished or diverged run. Tables, figures and reports need nothing else."""

import base64
import zlib
from pathlib import Path
from typing import Annotated, Any, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import Field, model_validator

from fourierdg.files import format_path
from fourierdg.results.metadata import RunMetadata


class DivergedRunRecord(RunMetadata):
    """A run whose loss became non-finite. That is a result too, so it is not retrained."""

    reason: str

    def __str__(self) -> str:
        return f"{self.id}: {self.reason}"


class RunRecord(RunMetadata):
    """A finished run. Accuracies are in percent, and epochs count from 0."""

    format: int = 2
    target_accuracy: float | None  # of the selected epoch; the mean over domains if there are several
    val_accuracy: float
    balanced_accuracy: float | None
    domain_accuracy: dict[str, float]
    selected_epoch: int
    history: list[dict[str, Any]]
    seconds: float
    timing: dict[str, float]  # seconds in "setup", "steps", "scoring" (evaluation) and "checkpoints"
    images_seen: int  # by the network that is trained
    classes: list[str]  # the network's outputs, then any that only the target has
    train_counts: list[int]
    commit: str | None
    versions: dict[str, str]
    device: str
    engine: str
    precision: str
    weights: str
    split: str
    notes: list[str]
    confusion: list[list[int]] | None = None  # stored only in format 1; see `get_confusion`
    zeta: dict[str, Any] | None = None
    predictions: str | None = None
    memory: str | None = None  # "resident" or "streamed"; also "offloaded" in records of earlier releases
    engine_gap: float | None = None  # the largest relative error in the parity check against eager mode
    path: Annotated[Path | None, Field(exclude=True)] = None  # where it was read from; never stored

    @model_validator(mode="after")
    def _validate_history(self) -> Self:
        has_metrics = all({"val_accuracy", "target_accuracy"} <= entry.keys() for entry in self.history)
        if not has_metrics or not 0 <= self.selected_epoch < len(self.history):
            raise ValueError("its history is incomplete")
        return self

    def decode_top_k(self) -> tuple[NDArray[np.int64], NDArray[np.int64], NDArray[np.float64]]:
        """The target's labels `[N]`, and the top-3 classes `[3, N]` with their probabilities, in descending order."""
        k = min(3, len(self.train_counts))
        packed = np.frombuffer(zlib.decompress(base64.b64decode(self.predictions or "")), "<u2")
        labels, top_classes, quantized = np.split(packed.reshape(1 + 2 * k, -1).astype(np.int64), [1, 1 + k])
        return labels[0], top_classes, quantized / 255

    def get_confusion(self) -> list[list[int]] | None:
        """The counts by true class (rows) and predicted class (columns), or None without a single target."""
        if self.confusion is not None or self.predictions is None:
            return self.confusion
        labels, top_classes, _ = self.decode_top_k()
        counts = np.zeros((len(self.classes), len(self.classes)), np.int64)
        np.add.at(counts, (labels, top_classes[0]), 1)
        return counts.tolist()

    def get_probabilities(self) -> tuple[NDArray[np.int64], NDArray[np.float64]]:
        """The target's labels `[N]` and probabilities `[N, classes]`, which are zero outside the top 3."""
        labels, top_classes, top_probabilities = self.decode_top_k()
        probabilities = np.zeros((labels.size, len(self.classes)))
        np.add.at(probabilities, (np.arange(labels.size), top_classes), top_probabilities)
        return labels, probabilities

    def __str__(self) -> str:
        domains = ", ".join(self.domain_accuracy)
        target = f"{self.target_accuracy:.2f}% on {domains}" if self.target_accuracy is not None else "no target"
        progress = f"epoch {self.selected_epoch + 1} of {len(self.history)}, {self.seconds:.0f} s"
        saved = f"\nSaved as {format_path(self.path)}" if self.path else ""
        return f"{self.id}: {target}, {self.val_accuracy:.2f}% on source validation ({progress}){saved}"

    __repr__ = __str__


RunOutcome = RunRecord | DivergedRunRecord
