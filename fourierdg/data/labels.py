"""The `Sample` type, the names of splits, and checks that a set of domains and classes is plausible."""

import re
from collections import defaultdict
from collections.abc import Collection, Sequence
from typing import NamedTuple

from fourierdg.formatting import format_truncated_list
from fourierdg.validation import raise_if_any

# Each accepted spelling, and its split. `full` is VLCS's union of train and val.
SPLITS = {"train": "train", "training": "train", "val": "val", "valid": "val", "validation": "val", "crossval": "val",
          "test": "test", "testing": "test", "full": "full"}  # fmt: skip
_SPLIT_WORDS = SPLITS | {"dev": "val", "eval": "val", "holdout": "test"}


class Sample(NamedTuple):
    """One labelled image. `split` is a value of `SPLITS`, or empty if the data specifies none."""

    path: str
    domain: str
    label: str
    split: str = ""


def infer_split(name: str) -> str:
    """The split that a name such as `train_images` or `Val2017` refers to, or an empty string."""
    words = [word.lower().removesuffix("set") for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name)]
    return next((_SPLIT_WORDS[word] for word in words if word in _SPLIT_WORDS), "")


def _are_split_names(names: Collection[str]) -> bool:
    inferred = {infer_split(name) for name in names}
    exact = {SPLITS.get(name.lower()) for name in names}
    return ("" not in inferred and len(inferred) > 1) or ("train" in exact and bool(exact & {"val", "test"}))


def _group_connected_domains(samples: Sequence[Sample]) -> list[list[str]]:
    """The connected components of the domains, where a shared class connects two."""
    domains_by_class = defaultdict(set)
    for sample in samples:
        domains_by_class[sample.label.casefold()].add(sample.domain)
    groups: list[set[str]] = []
    for domains in domains_by_class.values():
        merged = domains.union(*(group for group in groups if group & domains))
        groups = [merged, *(group for group in groups if not group & domains)]
    return sorted(map(sorted, groups))


def find_label_error(samples: Sequence[Sample]) -> str:
    """The reason why the samples' domains and classes are implausible, or an empty string."""
    classes = sorted({sample.label for sample in samples})
    for field, names in {"classes": classes, "domains": sorted({sample.domain for sample in samples})}.items():
        if _are_split_names(names):
            return f"the {field} would be {format_truncated_list(names)}, which are the names of splits"
    if len(classes) < 2:
        return f"there would be only one class, {format_truncated_list(classes)}"
    groups = [f"({format_truncated_list(group)})" for group in _group_connected_domains(samples)]
    if len(groups) > 1:
        return f"some domains would share no class with the others: {format_truncated_list(groups, 6)}"
    return ""


def check_letter_case(samples: Sequence[Sample]) -> None:
    """Raise `InputError` for names such as `Dog` and `dog`, which may be one class or two."""
    for field, plural in {"label": "classes", "domain": "domains"}.items():
        spellings: dict[str, dict[str, str]] = defaultdict(dict)
        for sample in samples:
            name = getattr(sample, field)
            spellings[name.casefold()].setdefault(name, f"{name!r} ({sample.path})")
        conflicts = [" and ".join(examples.values()) for examples in spellings.values() if len(examples) > 1]
        raise_if_any(f"{plural} that differ only in letter case", conflicts)
