"""Deduplication of samples across splits, and the default validation split."""

import filecmp
import hashlib
import os
from collections import defaultdict
from collections.abc import Callable

from fourierdg.data.file_index import normalize_unicode
from fourierdg.data.labels import Sample, check_letter_case
from fourierdg.formatting import format_list_warning
from fourierdg.validation import raise_if_any

_REDUNDANT_SPLITS = ("test", "full")  # they often repeat train and val, as list entries or as copies


def get_file_name(sample: Sample) -> str:
    return normalize_unicode(sample.path.rpartition(os.sep)[2])


def _get_stem(sample: Sample) -> str:
    return get_file_name(sample).rpartition(".")[0]


def deduplicate_samples(samples: list[Sample]) -> tuple[list[Sample], list[str]]:
    """The unique samples, in an order that is independent of the layout, and warnings."""
    check_letter_case(samples)
    by_path: dict[str, Sample] = {}
    paths_by_name: dict[tuple[str, str, str], list[str]] = defaultdict(list)
    repeated = []
    leaked = []
    conflicts = []
    for sample in sorted(samples, key=lambda s: (s.split in _REDUNDANT_SPLITS, s.split == "full")):
        may_repeat = sample.split in _REDUNDANT_SPLITS
        same_name = paths_by_name[sample.domain, sample.label, get_file_name(sample)]
        if first := by_path.get(sample.path):
            if (first.domain, first.label) != (sample.domain, sample.label):
                conflicts.append(f"{sample.path}: {first.domain}/{first.label} and {sample.domain}/{sample.label}")
            elif first.split == sample.split:
                repeated.append(sample.path)
            elif not may_repeat:
                leaked.append(sample.path)
        elif not (may_repeat and any(filecmp.cmp(sample.path, path, shallow=False) for path in same_name)):
            by_path[sample.path] = sample
            if sample.split != "full":
                same_name.append(sample.path)
    raise_if_any("files with two labels or domains", conflicts)
    raise_if_any("files in both the training and the validation split", leaked)

    split_domains = {s.domain for s in by_path.values() if s.split == "train"}
    unassigned = [s for s in by_path.values() if s.split in ("", "full") and s.domain in split_domains]
    raise_if_any("images in no split, in a domain that has splits", [s.path for s in unassigned if not s.split])
    for sample in unassigned:
        del by_path[sample.path]
    unique = [s._replace(split="") if s.split == "full" else s for s in by_path.values()]
    warnings = format_list_warning("files listed twice, counted once", repeated)
    warnings += format_list_warning("images only in `full`, skipped", [get_file_name(s) for s in unassigned])
    return sorted(unique, key=lambda s: (s.domain, s.label, _get_stem(s), s.path)), warnings


def add_validation_split(samples: list[Sample], key: Callable[[Sample], str] = _get_stem) -> tuple[list[Sample], str]:
    """Hold out a stratified 10% of each domain without validation images. Also return `Dataset.split`.

    The choice depends only on the hashes of `key` within a domain and class. A class's only image stays in training.
    """
    validated_domains = {sample.domain for sample in samples if sample.split == "val"}
    strata = defaultdict(list)
    for index, sample in enumerate(samples):
        if sample.domain not in validated_domains and sample.split != "test":
            strata[sample.domain, sample.label].append(index)
    held_out: set[int] = set()
    for indices in strata.values():
        if len(indices) > 1:
            indices.sort(key=lambda index: hashlib.sha256(os.fsencode(key(samples[index]))).digest())
            held_out.update(indices[: max(1, (len(indices) + 5) // 10)])
    samples = [s._replace(split="val" if index in held_out else s.split or "train") for index, s in enumerate(samples)]
    return samples, "drawn" if strata else "given"
