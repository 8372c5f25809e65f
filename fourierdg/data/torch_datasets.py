"""Reads map-style datasets, such as torch's and Hugging Face's, as domains."""

import hashlib
import threading
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from fourierdg.console import track_progress
from fourierdg.data.file_index import normalize_unicode
from fourierdg.data.images import convert_to_rgb, convert_to_uint8, decode_image, read_bytes
from fourierdg.data.labels import SPLITS, Sample, check_letter_case, find_label_error
from fourierdg.errors import InputError, summarize_error
from fourierdg.formatting import format_list_warning, format_truncated_list
from fourierdg.validation import validate_choice

_IMAGE_KEYS = ("image", "img", "pixel_values", "jpg", "png")
_LABEL_KEYS = ("label", "labels", "class", "target", "cls")
_REREAD_COUNT = 64  # these first items are read twice, since the cache would keep one outcome of a random transform
_NONDETERMINISTIC = "returns a different image or label on each read. Remove its random transforms: training augments"


def _get_column(row: Mapping[str, Any], keys: Sequence[str]) -> Any:
    """The value under `keys[0]`, or else under the only other one of `keys` in `row`."""
    present = [key for key in keys if key in row]
    if keys[0] not in row and len(present) != 1:
        columns = format_truncated_list(list(row), 8)
        raise ValueError(f"it has the columns {columns}; rename the one with the {keys[0]} to {keys[0]!r}")
    return row[present[0]]


def _convert_array(image: Any) -> Image.Image:
    is_tensor = hasattr(image, "detach")
    values = np.asarray(image.detach().cpu() if is_tensor else image)
    if values.ndim == 3 and values.shape[0] in (1, 3, 4) and (is_tensor or values.shape[2] not in (1, 3, 4)):
        values = values.transpose(1, 2, 0)
    if values.ndim == 3 and values.shape[2] == 1:
        values = values[..., 0]
    if values.dtype.kind not in "biuf" or values.ndim < 2 or values.shape[2:] not in ((), (3,), (4,)):
        raise ValueError(f"expected one image, got a {type(image).__name__} of shape {values.shape}")
    if values.dtype != np.uint8:
        try:
            values = convert_to_uint8(values, 65535 if values.dtype == np.uint16 else None)
        except ValueError as error:
            raise ValueError(f"{error}. If it is normalised, remove that transform: training normalises") from None
    return Image.fromarray(values)


def _convert_image(image: Any) -> Image.Image:
    if isinstance(image, Mapping):  # a Hugging Face image that is not decoded yet
        image = image.get("bytes") or image["path"]
    if isinstance(image, str | Path):
        return decode_image(read_bytes(image), str(image))
    if isinstance(image, bytes):
        return decode_image(image, "its bytes")
    return convert_to_rgb(image if isinstance(image, Image.Image) else _convert_array(image)).copy()


def _convert_label(label: Any) -> str | int | None:
    """A class's name or index, or None for an unlabelled image, which is often marked -1."""
    if hasattr(label, "tolist"):
        label = label.tolist()
    if isinstance(label, list) and len(label) == 1:
        label = label[0]
    if isinstance(label, int | float) and float(label).is_integer():
        return int(label) if label >= 0 else None
    if label is None or isinstance(label, str):
        return normalize_unicode(label) if label else None
    raise ValueError(f"expected one class, by name or number, got {label!r:.60}")


def _read_item(dataset: Any, index: int, path: str) -> tuple[Image.Image, str, str | int | None]:
    """An item's image, the SHA-256 of its pixels, and its label. Errors start with `path`."""
    try:
        item = dataset[index]
        if isinstance(item, Mapping):
            item = (_get_column(item, _IMAGE_KEYS), _get_column(item, _LABEL_KEYS))
        if not isinstance(item, tuple | list) or len(item) < 2:
            raise ValueError(f"expected (image, label), got a {type(item).__name__}")
        image = _convert_image(item[0])
        return image, hashlib.sha256(f"{image.size}".encode() + image.tobytes()).hexdigest(), _convert_label(item[1])
    except Exception as error:  # the dataset's code may raise any type
        raise InputError(f"{path}: {error if isinstance(error, ValueError) else summarize_error(error)}") from error


def _get_class_names(dataset: Any) -> list[str]:
    """The name of each integer label, or an empty list if the dataset has none."""
    if getattr(dataset, "target_transform", None) is not None:  # its labels are no longer indices into `classes`
        return []
    features = getattr(dataset, "features", None)
    if isinstance(features, Mapping):
        names = next((getattr(features[key], "names", None) for key in _LABEL_KEYS if key in features), None)
    else:
        names = getattr(dataset, "classes", None)
    if names is not None and not isinstance(names, int):
        return [normalize_unicode(str(name)) for name in names]
    if hasattr(dataset, "indices") and hasattr(dataset, "dataset"):  # torch's Subset
        return _get_class_names(dataset.dataset)
    if hasattr(dataset, "cumulative_sizes"):  # torch's ConcatDataset
        name_lists = [_get_class_names(child) for child in dataset.datasets]
        _check_class_indices(name_lists)
        return name_lists[0] if all(name_lists) else []
    return []


def _check_class_indices(name_lists: list[list[str]]) -> None:
    """Raise `InputError` if a class has two indices, as when one `ImageFolder` lacks a class and shifts the others."""
    indices: dict[str, int] = {}
    for names in name_lists:
        for index, name in enumerate(names):
            if indices.setdefault(name, index) != index:
                problem = f"the class {name} has index {indices[name]} in one dataset and {index} in another"
                raise InputError(f"{problem}; make the datasets return class names as labels")


def _flatten_domains(domains: Mapping[str, Any]) -> dict[str, tuple[str, str, Any]]:
    """`(domain, split, dataset)` for each dataset, by a name such as `ink` or `ink/train`."""
    datasets = {}
    for domain, value in domains.items():
        if not isinstance(domain, str) or not domain or not domain.isprintable():
            raise InputError(f"a domain's name must be a printable string, got {domain!r}")
        by_split = value if isinstance(value, Mapping) else {"": value}
        for split, dataset in by_split.items():
            name = f"{domain}/{split}" if split else domain
            if isinstance(dataset, str) or not (hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")):
                raise InputError(f"{name}: expected __len__ and __getitem__, got a {type(dataset).__name__}")
            if not len(dataset):
                raise InputError(f"{name} contains no image")
            if split:
                validate_choice("split", split, [word for word in SPLITS if word != "full"])
            datasets[name] = (normalize_unicode(domain), SPLITS.get(split, ""), dataset)
    return datasets


class MapDatasetReader:
    """Reads a dataset's images from Python objects, and keeps none in memory. A sample's path is like `ink[17]`."""

    def __init__(self, domains: Mapping[str, Any]) -> None:
        self._datasets = _flatten_domains(domains)
        self._lock = threading.Lock()
        self.digests: dict[str, str] = {}  # by path; they determine the order, so shuffling a dataset changes nothing
        class_names = {name: _get_class_names(dataset) for name, (_, _, dataset) in self._datasets.items()}
        labels = {name: self._scan_dataset(name, dataset) for name, (_, _, dataset) in self._datasets.items()}
        # Integer labels become names only if every dataset with integer labels has names.
        use_names = all(class_names[name] for name in labels if int in map(type, labels[name].values()))
        if not use_names:
            _check_class_indices(list(class_names.values()))
        samples = []
        for name, (domain, split, _) in self._datasets.items():
            for path, label in labels[name].items():
                if use_names and isinstance(label, int):
                    if label >= len(class_names[name]):
                        raise InputError(f"{path}: label {label}, but its dataset has {len(class_names[name])} classes")
                    label = class_names[name][label]
                if label is not None:
                    samples.append(Sample(path, domain, str(label), split))
        problem = find_label_error(samples) if samples else "no item has a label"
        if problem:
            raise InputError(f"expected a dataset for each domain, but {problem}")
        check_letter_case(samples)
        self.samples = sorted(samples, key=lambda s: (s.domain, s.label, self.digests[s.path], s.split))
        unlabelled = [path for name in labels for path, label in labels[name].items() if label is None]
        self.warnings = format_list_warning("images without a label, skipped", unlabelled)

    def _scan_dataset(self, name: str, dataset: Any) -> dict[str, str | int | None]:
        """Store each item's digest, and return the labels by path."""
        labels = {}
        with track_progress() as update_progress:
            for index in range(len(dataset)):
                path = f"{name}[{index}]"
                _, self.digests[path], labels[path] = _read_item(dataset, index, path)
                if index < _REREAD_COUNT and _read_item(dataset, index, path)[1:] != (self.digests[path], labels[path]):
                    raise InputError(f"{path} {_NONDETERMINISTIC}")
                update_progress(f"Reading {name}", index / len(dataset))
        return labels

    def get_digests(self, paths: Sequence[str], directory: Path) -> list[str]:
        """The SHA-256 of each item's pixels."""
        return [self.digests[path] for path in paths]

    def open_image(self, path: str, expected_digest: str) -> Image.Image:
        """An item's image, after checking that it has not changed since it was hashed."""
        name, _, index = path.removesuffix("]").rpartition("[")
        with self._lock:  # a dataset may read through one shared file handle
            image, digest, _ = _read_item(self._datasets[name][2], int(index), path)
        if digest != expected_digest:
            raise InputError(f"{path} was changed after loading, or {_NONDETERMINISTIC}")
        return image
