"""The predictions, errors, features and training curves of one run."""

__lazy_modules__ = ["sklearn.manifold"]

import math
import textwrap
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from matplotlib.figure import Figure
from sklearn.manifold import TSNE
from torch import nn

from fourierdg.data.benchmarks import BENCHMARKS
from fourierdg.data.dataset import Dataset, load_data
from fourierdg.errors import InputError
from fourierdg.inference.stored_runs import find_record, load_run
from fourierdg.plotting import plots
from fourierdg.provenance.backbone_hash import register_backbone
from fourierdg.results.dataframes import collect_histories, count_correct_by_class
from fourierdg.results.predictions import read_predictions
from fourierdg.results.records import RunRecord
from fourierdg.training.device import get_default_device, training_context
from fourierdg.training.evaluation import Evaluator
from fourierdg.training.loader import BatchLoader
from fourierdg.training.saved_model import load_model
from fourierdg.training.spec import RunConfig, get_split_arguments
from fourierdg.training.splits import DomainSplit, Indices


class Analysis:
    """One run, as data frames and figures. The dataset and the weights are loaded only by methods that need them."""

    def __init__(self, record: RunRecord, data: Any = None, backbone: nn.Module | None = None) -> None:
        self.record = record
        self._data = data
        self._backbone = backbone

    @cached_property
    def dataset(self) -> Dataset:
        name = self.record.spec["dataset"]
        if self._data is None and name not in ("demo", *BENCHMARKS):
            raise InputError(f"a record stores no data path, so pass the dataset {name}: fdg.analyse(run, data)")
        dataset = load_data(name if self._data is None else self._data)
        if dataset.fingerprint != self.record.data_fingerprint:
            raise InputError(f"{self.record.id} was trained on other images, labels or splits than those of data")
        return dataset

    @cached_property
    def _split(self) -> DomainSplit:
        return DomainSplit(self.dataset, *get_split_arguments(RunConfig(**self.record.spec)))

    def _describe_samples(self, indices: Indices) -> pd.DataFrame:
        samples = [self.dataset.samples[index][:3] for index in indices]
        return pd.DataFrame(samples, pd.Index(indices, name="image"), ["file", "domain", "label"])

    @cached_property
    def _target_indices(self) -> Indices:
        return self._split.targets[self.record.spec["target"]]

    def _create_evaluator(self, device: torch.device) -> Evaluator:
        loader = BatchLoader(self.dataset.pixels(self.record.spec["image_size"]), device, resident=False)
        return Evaluator(loader, self._split)

    def _load_model(self, device: torch.device, verify: bool) -> nn.Module:
        """Load the selected model. With `verify`, compare it with the record on up to 128 target images."""
        record = self.record
        spec = record.spec if self._backbone is None else record.spec | {"backbone": register_backbone(self._backbone)}
        model = load_model(load_run(record)[1], spec, len(record.train_counts), device)
        if verify and record.predictions:
            _, top_classes, top_probabilities = record.decode_top_k()
            rows = slice(None, None, math.ceil(len(self._target_indices) / 128))
            with training_context(device):
                _, logits = self._create_evaluator(device).compute_outputs(model, self._target_indices[rows])
            actual = np.take_along_axis(logits.softmax(1).numpy().T, top_classes[:1, rows], 0)
            if np.abs(actual - top_probabilities[:1, rows]).max() > 1 / 255:
                raise InputError(
                    f"the saved model of {record.id} doesn't give the record's predictions; "
                    "delete its file in weights/, and train it again"
                )
        return model

    def network(self) -> nn.Module:
        """The selected model, in evaluation mode. It takes images in 0..1, and returns features and logits."""
        return self._load_model(torch.device("cpu"), verify=self._data is not None)

    def by_class(self) -> pd.DataFrame:
        """The accuracy on each class of the target domain."""
        return count_correct_by_class(self.record)

    def predictions(self) -> pd.DataFrame:
        """For each target image: its `file`, its `label`, the `predicted` class, and that class's `confidence`."""
        if self.record.predictions is None:
            raise InputError(f"{self.record.id} has no single target, so its record has no predictions")
        _, top_classes, probabilities = self.record.decode_top_k()
        stored = read_predictions(self.record.path.parent.parent, self.record.id) if self.record.path else None
        confidences = stored.probabilities.max(1).astype(float) if stored else probabilities[0]
        frame = self._describe_samples(self._target_indices)
        frame = frame.assign(predicted=np.array(self.record.classes)[top_classes[0]], confidence=confidences)
        return frame.assign(right=frame.label == frame.predicted)

    def mistakes(self, count: int = 16) -> Figure:
        """A grid of the `count` misclassified target images with the highest confidence."""
        errors = self.predictions().query("not right").nlargest(count, "confidence")
        if errors.empty:
            raise InputError(f"there are no misclassified target images to show (count={count})")
        images = [self.dataset.load_image(index, 128)[0].transpose(2, 0, 1) / 255 for index in errors.index]
        titles = [
            textwrap.fill(row.label, 15) + "\n" + textwrap.fill(f"as {row.predicted} ({row.confidence:.0%})", 15)
            for row in errors.itertuples()
        ]
        return plots.plot_image_grid(images, titles)

    def features(self, per_domain: int | None = 500) -> pd.DataFrame:
        """The features of `per_domain` images of each domain, or of all for None. The index describes each image."""
        if per_domain is not None and per_domain < 1:
            raise InputError(f"per_domain={per_domain}: choose 1 or more")
        indices = np.concatenate([_subsample_domain(self.dataset, name, per_domain) for name in self.dataset.domains])
        device = get_default_device()
        model = self._load_model(device, verify=True)
        with training_context(device):
            features = self._create_evaluator(device).compute_outputs(model, indices)[0]
        masks = [np.isin(indices, self._split.train), np.isin(indices, self._split.val)]
        samples = self._describe_samples(indices).assign(role=np.select(masks, ["train", "val"], "unseen"))
        return pd.DataFrame(features.numpy(), pd.MultiIndex.from_frame(samples))

    def feature_map(self, per_domain: int = 200) -> Figure:
        """A t-SNE plot of the features. It preserves neighbourhoods, and not the distances between clusters."""
        features = self.features(per_domain)
        x, y = TSNE(perplexity=min(30, len(features) / 4), random_state=0).fit_transform(features.to_numpy()).T
        points = features.index.to_frame(index=False).assign(x=x, y=y)
        points.loc[~points.domain.isin(self._split.sources), "domain"] += " (unseen)"
        return plots.plot_embedding(points)

    @property
    def history(self) -> pd.DataFrame:
        """Each epoch's loss, accuracies and logged metrics, with one value per row."""
        return collect_histories({self.record.spec["method"]: [self.record]})

    def curves(self, *names: str) -> Figure:
        """Plot the named metrics of `history`; by default the loss."""
        return plots.plot_history(self.history, names or ["loss"])

    def tensorboard(self, folder: str | Path) -> None:
        """Write `history` as event files for `tensorboard --logdir folder`."""
        plots.write_tensorboard(self.history, folder, self.record.id)


def _subsample_domain(dataset: Dataset, domain: str, max_count: int | None) -> Indices:
    """Evenly spaced indices. Samples are sorted by class, so these preserve the class proportions."""
    indices = np.flatnonzero(dataset.domain_ids == dataset.domains.index(domain))
    count = min(max_count or len(indices), len(indices))
    return indices.take(np.linspace(0, len(indices) - 1, count).round().astype(np.int64))


def analyse(
    run: str | RunRecord, data: Any = None, out: str | Path | None = None, backbone: nn.Module | None = None
) -> Analysis:
    """Analyse a record or a run id. Pass `data` unless it is a benchmark, and `backbone` for another process's module."""
    return Analysis(run if isinstance(run, RunRecord) and out is None else find_record(run, out), data, backbone)
