"""A dataset's samples, fingerprint, decoded pixels and leakage checks."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from fourierdg.data.cache import DecodedImages, FileReader, get_file_signature, load_pixels
from fourierdg.data.images import TruncatedJpegError, resize_to_square
from fourierdg.data.labels import Sample
from fourierdg.data.torch_datasets import MapDatasetReader
from fourierdg.errors import InputError
from fourierdg.files import data_home, hash_json
from fourierdg.formatting import format_list_warning
from fourierdg.validation import raise_if_any

TRUNCATED_SUFFIX = "+truncated"  # after a path or name, this accepts truncated JPEGs
SPLIT_DESCRIPTIONS = {"official": "the official split", "given": "its own split", "drawn": "a fixed 90/10 split"}


def _group_duplicates(hashes: list[str]) -> list[list[int]]:
    groups = defaultdict(list)
    for index, value in enumerate(hashes):
        groups[value].append(index)
    return [group for group in groups.values() if len(group) > 1]


@dataclass(eq=False, repr=False)
class BaseDataset:
    """Labelled images in several domains. Classes and domains are numbered in the order of their names."""

    name: str
    location: str  # the argument of `load_data` that reloads it; empty for Python datasets, and never in a record
    samples: list[Sample]
    split: str  # a key of SPLIT_DESCRIPTIONS
    official: bool = False  # a complete benchmark, split as in the papers
    test_only: bool = False  # a target is evaluated on its test split, not on all its images
    load_warnings: list[str] = field(default_factory=list)  # about skipped files and missing classes
    benchmark_mismatches: list[str] = field(default_factory=list)  # differences from the benchmark that it resembles
    reader: FileReader | MapDatasetReader = field(default_factory=FileReader)
    cache_directory: Path | None = None  # for decoded images; by default `decoded/` in the data directory

    def __post_init__(self) -> None:
        self.domains = sorted({sample.domain for sample in self.samples})
        self.classes = sorted({sample.label for sample in self.samples})
        self.domain_ids = np.searchsorted(self.domains, [sample.domain for sample in self.samples])
        self.labels = np.searchsorted(self.classes, [sample.label for sample in self.samples])
        self.splits = np.array([sample.split for sample in self.samples])
        self.source_path = self.location.removesuffix(TRUNCATED_SUFFIX)
        self._cache = (self.cache_directory or data_home() / "decoded") / hash_json(self.location)
        self._digests = self.reader.get_digests([sample.path for sample in self.samples], self._cache)
        if not self.location:
            self._cache = self._cache.with_name(hash_json(self._digests))
        self._leaks = self._find_leaks(self._digests)
        self._pixels: dict[int, tuple[DecodedImages, str]] = {}  # by size, with the cache file's signature

    def _find_leaks(self, hashes: list[str]) -> dict[str, list[str]]:
        """Pairs of identical images, by problem. Raise `InputError` if over 25% of a domain's validation set leaks."""
        leaks = defaultdict(list)
        label_conflicts = []
        for indices in _group_duplicates(hashes):
            group = [self.samples[index] for index in indices]
            training = {sample.domain: sample for sample in group if sample.split == "train"}
            # A split that is generated within each domain can't separate images that two domains share.
            fallback = None if self.split == "drawn" else next(iter(training.values()), None)
            for sample in group:
                if sample.split == "val" and (original := training.get(sample.domain, fallback)):
                    leaks[sample.domain].append(f"{sample.path} = {original.path}")
            if conflicting := [sample for sample in group if sample.label != group[0].label]:
                label_conflicts.append(f"{group[0].path} = {conflicting[0].path}")
        counts = Counter(sample.domain for sample in self.samples if sample.split == "val")
        severe = [pair for domain, pairs in leaks.items() if len(pairs) > max(1, counts[domain] / 4) for pair in pairs]
        raise_if_any(
            "validation images that are copies of training images, or links to them; remove the copies", severe
        )
        return {
            "validation images that are identical to a training image": [p for pairs in leaks.values() for p in pairs],
            "images that have two labels": label_conflicts,
        }

    @cached_property
    def fingerprint(self) -> str:
        """A hash of every image's content, domain, label and split. It is independent of the paths."""
        return hash_json([self.test_only, self._digests, [sample[1:] for sample in self.samples]])

    @property
    def notes(self) -> list[str]:
        """All warnings for the person who loads the data. They may contain paths."""
        leaks = [warning for problem, pairs in self._leaks.items() for warning in format_list_warning(problem, pairs)]
        return self.load_warnings + self.benchmark_mismatches + leaks

    @property
    def record_warnings(self) -> list[str]:
        """The warnings that qualify a result, without paths. Each run's record stores them."""
        leaks = [f"{problem}: {len(pairs)}" for problem, pairs in self._leaks.items() if pairs]
        return self.benchmark_mismatches + leaks

    def get_indices(self, domain: str, split: str) -> NDArray[np.int64]:
        """The indices of a domain's `train` or `val` images, or for `test` those that are evaluated in a target."""
        indices = np.flatnonzero(self.domain_ids == self.domains.index(domain))
        return indices[self.splits[indices] == split] if split != "test" or self.test_only else indices

    def _open_image(self, index: int) -> Image.Image:
        return self.reader.open_image(self.samples[index].path, self._digests[index])

    def load_image(self, index: int, size: int) -> tuple[NDArray[np.uint8], tuple[int, int]]:
        """One image as `[size, size, 3]`, and its original width and height, without decoding the others."""
        return resize_to_square(self._open_image(index), size)

    def pixels(self, size: int) -> DecodedImages:
        """All images at `size`. The first call decodes them, and its error lists every file that fails."""
        pixels, signature = self._pixels.get(size, (None, ""))
        if pixels is None or get_file_signature(pixels.path) != signature:
            try:
                pixels = load_pixels(self._open_image, self._digests, size, self._cache)
            except TruncatedJpegError as error:
                if not self.location or self.location.endswith(TRUNCATED_SUFFIX):
                    raise
                hint = f"To pad truncated JPEGs with grey, pass the data as {self.location}{TRUNCATED_SUFFIX}"
                raise InputError(f"{error}\n{hint}") from None
            self._leaks = self._find_leaks(pixels.hashes)
            self._pixels[size] = (pixels, get_file_signature(pixels.path))
        return pixels

    def find_duplicates(self, size: int) -> list[list[int]]:
        """The indices of each group of identical images that spans more than one domain, class or split."""
        groups = _group_duplicates(self.pixels(size).hashes)
        return [group for group in groups if len({self.samples[index][1:] for index in group}) > 1]

    def __repr__(self) -> str:
        return f"<{self.name}: {len(self.samples)} images, {len(self.domains)} domains, {len(self.classes)} classes>"
