"""Split lists: files named `<domain>_<split>.txt`, with lines of `path label`."""

import re
import statistics
from collections import Counter, defaultdict
from pathlib import Path
from typing import NamedTuple

from fourierdg.data.benchmarks import PACS_CORRUPT_IMAGE
from fourierdg.data.file_index import FileIndex, PathComponents, find_common_directory, normalize_unicode, split_path
from fourierdg.data.images import IMAGE_SUFFIXES
from fourierdg.data.labels import SPLITS, Sample
from fourierdg.errors import InputError
from fourierdg.files import read_text
from fourierdg.validation import raise_if_any

LIST_NAME = re.compile(rf"([^.].*)_({'|'.join(SPLITS)})(?:_kfold)?\.txt", re.IGNORECASE)
_LINE = re.compile(r"""\s*"?(.*[^\s,;"])"?[\s,;]+(\d+)\s*""")


class SplitListEntry(NamedTuple):
    """One line of a split list."""

    location: str  # the file's name and the line number
    parts: PathComponents
    label: int
    domain: str
    split: str


def parse_split_list(path: Path) -> list[SplitListEntry]:
    """The entries of a file whose name matches `LIST_NAME`."""
    [(domain, split)] = LIST_NAME.findall(normalize_unicode(path.name))
    split = SPLITS[split.lower()]
    entries = []
    for line_number, line in enumerate(read_text(path).split("\n"), 1):
        if line.lstrip().startswith("#") and not any(suffix in line.lower() for suffix in IMAGE_SUFFIXES):
            continue
        if match := _LINE.fullmatch(line):
            location = f"{path.name}, line {line_number}"
            entries.append(SplitListEntry(location, split_path(match[1]), int(match[2]), domain, split))
        elif line.strip():
            raise InputError(f"{path}, line {line_number}: expected an image's path and an integer, got {line!r:.80}")
    if not entries and split == "train":
        raise InputError(f"{path} is empty, so domain {domain} has no training image")
    return entries


def _match_images(tree: FileIndex, entries: list[SplitListEntry]) -> dict[SplitListEntry, PathComponents]:
    """Match each entry to an image by the longest common tail of their paths, since it may have another root.

    The tail must reach the images' common directory, or a missing `art/dog/1.jpg` would match `photo/dog/1.jpg`.
    """
    by_tail = defaultdict(list)
    for parts in tree.images:
        normalized = tuple(map(normalize_unicode, parts))
        for start in range(len(parts)):
            by_tail[normalized[start:]].append(parts)
    tails = {}
    for entry in entries:
        tail = (entry.domain, *entry.parts)
        while tail and tail not in by_tail:
            tail = tail[1:]
        if tail:
            tails[entry] = tail
    if not tails:
        return {}

    median_length = statistics.median_high(map(len, tails.values()))
    long_tails = {tail for tail in tails.values() if len(tail) >= median_length}
    root = find_common_directory([parts for tail in long_tails for parts in by_tail[tail]])
    matches = {}
    for tail in set(tails.values()):
        for parts in by_tail[tail]:
            if parts[: -len(tail)] == root[: len(parts) - len(tail)]:
                matches[tail] = parts
                break
    if not matches:
        example = next(tail for tail in tails.values() if len(tail) == median_length)
        candidates = [tree.get_path(parts[:-median_length]) for parts in by_tail[example]]
        raise_if_any(f"{tree.root}: the lists match several directories; keep one of them beside the lists", candidates)
    return {entry: matches[tail] for entry, tail in tails.items() if tail in matches}


def _check_labels(entries: list[SplitListEntry], directories: dict[SplitListEntry, str]) -> None:
    """Require a one-to-one mapping of class directories and labels. The most frequent pairs define it."""
    labels: dict[str, int] = {}
    for (directory, label), _ in Counter((directories[entry], entry.label) for entry in entries).most_common():
        if directory not in labels and label not in labels.values():
            labels[directory] = label
    conflicts = []
    for entry in entries:
        expected = labels.get(directories[entry])
        if expected != entry.label:
            reason = "but it belongs to another directory" if expected is None else f"which is {expected} elsewhere"
            conflicts.append(f"{entry.location}: label {entry.label} in directory {directories[entry]}, {reason}")
    raise_if_any("labels that contradict their directories", conflicts)


def read_split_lists(tree: FileIndex, lists: list[Path]) -> list[Sample]:
    """The listed samples. Class directories name the classes if there are any, so labels may start at 0 or 1."""
    entries = [entry for path in lists for entry in parse_split_list(path)]
    images = _match_images(tree, entries)
    missing = [f"{entry.location}: {'/'.join(entry.parts)}" for entry in entries if entry not in images]
    missing = [line for line in missing if not line.endswith(PACS_CORRUPT_IMAGE)]
    raise_if_any(f"listed files that are missing from {tree.root}", missing)
    entries = [entry for entry in entries if entry in images]

    classes = {entry: normalize_unicode(parts[-2]) if len(parts) > 1 else "" for entry, parts in images.items()}
    directories = {name.lower() for name in classes.values()}
    domains = {entry.domain.lower() for entry in entries}
    has_one_label_each = len({(classes[entry], entry.label) for entry in entries}) == len(directories)
    if len(directories) > 1 and (has_one_label_each or not directories <= {*SPLITS, *domains}):
        _check_labels(entries, classes)
    else:
        classes = {entry: str(entry.label) for entry in entries}
        by_domain = defaultdict(set)
        for entry in entries:
            by_domain[entry.domain].add(entry.label)
        if any(0 in labels and {label + 1 for label in labels} in by_domain.values() for labels in by_domain.values()):
            raise InputError(f"{tree.root}: some lists number their labels from 0, and others from 1")
    return [Sample(tree.get_path(images[entry]), entry.domain, classes[entry], entry.split) for entry in entries]
