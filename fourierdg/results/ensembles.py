"""The accuracy of the mean of several runs' class probabilities, on the images that all of them evaluated."""

import functools
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from fourierdg.errors import InputError
from fourierdg.results.predictions import Predictions, read_predictions
from fourierdg.results.records import RunRecord


class Ensemble(NamedTuple):
    accuracy: float
    image_count: int
    is_subset: bool  # whether some run was also evaluated on other images
    is_top_k: bool  # whether each run contributes only its three most probable classes


def _decode_top_k_predictions(records: Sequence[RunRecord]) -> list[Predictions]:
    """The predictions inside `records`. They have no image indices, so every run must have the whole target."""
    if any(record.predictions is None for record in records):
        raise InputError("its runs have no single target")
    if any(record.split == "domainbed" for record in records):
        raise InputError("its seeds were evaluated on different images, and predictions/ lacks their indices")
    predictions: list[tuple[Any, Any]] = [record.get_probabilities() for record in records]
    return [Predictions(np.arange(labels.size), labels, values) for labels, values in predictions]


def compute_ensemble(records: Sequence[RunRecord], root: Path | None) -> Ensemble:
    """The ensemble of `records` from the output directory `root`. Raise `InputError` with the reason if it has none."""
    stored = [read_predictions(root, record.id) for record in records] if root else []
    members = [member for member in stored if member is not None]
    is_top_k = len(members) < len(records)
    if is_top_k:
        members = _decode_top_k_predictions(records)
    shared_indices = functools.reduce(np.intersect1d, [member.indices for member in members])
    run_size = max(member.indices.size for member in members)
    if 2 * shared_indices.size < run_size:  # too noisy to stand beside the row's own accuracy
        raise InputError("fewer than half of a run's target images are common to all its seeds")
    total = np.zeros((shared_indices.size, members[0].probabilities.shape[1]))
    for member in members:
        _, positions, _ = np.intersect1d(member.indices, shared_indices, return_indices=True)
        total += member.probabilities[positions]
        labels = member.labels[positions]
    accuracy = 100 * float((total.argmax(1) == labels).mean())
    return Ensemble(accuracy, shared_indices.size, shared_indices.size < run_size, is_top_k)
