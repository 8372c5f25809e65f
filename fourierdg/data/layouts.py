"""Reads the samples at a path, choosing among split lists, CSV manifests and directory names."""

import os
import re
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

from fourierdg.data.archives import get_extracted_directory
from fourierdg.data.benchmarks import PACS_CORRUPT_IMAGE
from fourierdg.data.csv_manifest import CSV_SUFFIXES, find_tables, read_csv
from fourierdg.data.file_index import FileIndex, index_directory, normalize_unicode, split_path
from fourierdg.data.image_folder import read_image_folder
from fourierdg.data.images import IMAGE_SUFFIXES, get_suffix, read_resized_image
from fourierdg.data.labels import SPLITS, Sample
from fourierdg.data.split_lists import LIST_NAME, parse_split_list, read_split_lists
from fourierdg.errors import InputError
from fourierdg.formatting import format_list_warning
from fourierdg.validation import raise_if_any

_PYTHON_HINT = 'open it in Python, and pass a dataset for each domain: fdg.load_data({"one": dataset, "two": another})'
_UNSUPPORTED_SUFFIXES = {".h5", ".hdf5", ".hdf", ".arrow", ".feather", ".npy", ".npz", ".pt", ".pth", ".pkl", ".pickle",
                         ".mdb", ".lmdb", ".tfrecord", ".tfrecords", ".parquet", ".mat", ".dcm"}  # fmt: skip


class ScanResult(NamedTuple):
    """The samples at a path, a description of the source of their labels, and warnings."""

    samples: list[Sample]
    source: str
    warnings: list[str]


def _get_format_hint(tree: FileIndex) -> str:
    """A line to append to an error, if the tree has archives or files in an unsupported format."""
    suffixes = {get_suffix(parts[-1]) for parts in tree.others}
    if unsupported := sorted(suffixes & _UNSUPPORTED_SUFFIXES):
        return f"\nIt has data in the {' and '.join(unsupported)} format, which is not supported; {_PYTHON_HINT}"
    if suffixes & {".zip", ".tar", ".gz", ".tgz", ".rar", ".7z"}:
        return "\nIt has archives inside it; extract them, or pass one of them"
    return ""


def _find_split_lists(tree: FileIndex) -> list[Path]:
    """The tree's split lists, without those of another dataset, which name none of its files or class directories."""
    lists = [Path(tree.get_path(parts)) for parts in tree.others if LIST_NAME.fullmatch(parts[-1])]
    names = {normalize_unicode(name) for parts in tree.images for name in parts[-2:]} if lists else set()
    matching = [path for path in lists if any(names.intersection(entry.parts[-2:]) for entry in parse_split_list(path))]
    return matching or lists


def _read_list_directories(tree: FileIndex, lists: list[Path]) -> list[Sample]:
    """Read split lists. Those in several directories must cover distinct domains and splits, or be equivalent."""
    by_directory = defaultdict(list)
    directories_by_split = defaultdict(set)
    for path in lists:
        [(domain, split)] = LIST_NAME.findall(path.name)
        by_directory[path.parent].append(path)
        directories_by_split[domain, SPLITS[split.lower()]].add(path.parent)
    if all(len(directories) == 1 for directories in directories_by_split.values()):
        return read_split_lists(tree, lists)
    reason = "they differ"
    try:
        first, *others = (read_split_lists(tree, paths) for paths in by_directory.values())
        if all(set(samples) == set(first) for samples in others):
            return first
    except InputError as error:
        reason = "not all are valid: " + " ".join(line.strip() for line in str(error).splitlines()[:2])
    raise_if_any(f"{tree.root} has several directories of lists, and {reason}. Pass one as the data", by_directory)
    return []


def _read_manifest(tree: FileIndex, path: Path) -> list[Sample]:
    """A manifest's samples. If it has no splits, they come from any split directories in the images' paths."""
    samples = read_csv(path)
    if any(sample.split for sample in samples):
        return samples
    with_splits = []
    for sample in samples:
        directories = list(Path(normalize_unicode(sample.path.removeprefix(str(tree.root)))).parent.parts)
        for name in {sample.domain, sample.label}.intersection(directories):  # a class may be called `train`
            directories.remove(name)
        splits = [SPLITS[name.lower()] for name in directories if name.lower() in SPLITS]
        with_splits.append(sample._replace(split=splits[-1]) if splits else sample)
    return with_splits if any(sample.split == "train" for sample in with_splits) else samples


def _are_consistent(first: list[Sample], second: list[Sample]) -> bool:
    """Whether both have the same paths, domains and labels, and any splits in `second` are those of `first`."""
    same_labels = {sample[:3] for sample in first} == {sample[:3] for sample in second}
    return same_labels and {sample for sample in second if sample.split} <= set(first)


def _select_label_source(tree: FileIndex) -> tuple[list[Sample], str, list[Path]]:
    """The samples, a description of their source, and its files. Lists and manifests override directory names."""
    lists = _find_split_lists(tree)
    manifests, unsupported_tables = find_tables(tree)
    sources = {path: _read_manifest(tree, path) for path in manifests}
    if lists:
        sources = {lists[0].parent: _read_list_directories(tree, lists)} | sources
    if not sources:  # beside a table of labels, the directory names may mean something else
        raise_if_any(
            "tables that seem to label the images, in an unsupported form. Save one as a CSV with the columns path, "
            "label and domain. Or, to use the directory names, move the tables or start their names with a dot",
            unsupported_tables,
        )
        return read_image_folder(tree), "directory names", []
    first, *others = sources.values()
    if not all(_are_consistent(first, samples) for samples in others):
        raise_if_any(f"{tree.root} has several sources of labels, which differ. Pass one as the data", sources)
    return first, "split lists" if lists else f"table {manifests[0].name}", lists + manifests


def _index_data_directory(path: Path) -> FileIndex:
    """Index `path`. If it has split lists and no image, use the images of the nearest of three ancestors."""
    tree = index_directory(path)
    lists = [parts for parts in tree.others if LIST_NAME.fullmatch(parts[-1])]
    if lists and not tree.images:
        for ancestor in path.parents[:-1][:3]:
            if images := index_directory(ancestor).images:
                return FileIndex(ancestor, images, [path.relative_to(ancestor).parts + parts for parts in lists])
    return tree


def _read_tree(tree: FileIndex) -> ScanResult:
    if not tree.images:
        raise InputError(f"{tree.root} contains no image{_get_format_hint(tree)}")
    optional_image = split_path(PACS_CORRUPT_IMAGE)
    for parts in [parts for parts in tree.images if parts[-3:] == optional_image]:
        try:
            read_resized_image(tree.get_path(parts), 1)
        except InputError:
            tree.images.remove(parts)
    try:
        samples, source, label_files = _select_label_source(tree)
    except InputError as error:
        raise InputError(f"{error}{_get_format_hint(tree)}") from None
    used = {os.path.normpath(s.path) if ".." in s.path else s.path for s in samples} | set(map(str, label_files))
    warnings = []
    for description, files in {"images without a label": tree.images, "files that are not images": tree.others}.items():
        unused = ["/".join(parts) for parts in files if tree.get_path(parts) not in used]
        warnings += format_list_warning(f"{description}, skipped", unused)
    return ScanResult(samples, source, warnings)


def read_path(path: Path) -> ScanResult:
    """The samples in a directory, a CSV manifest, or a zip or tar archive with any suffix."""
    suffix = get_suffix(path.name)
    if path.is_dir():
        result = _read_tree(_index_data_directory(path))
    elif suffix in (*CSV_SUFFIXES, ".txt"):
        result = ScanResult(read_csv(path), "table", [])
    elif suffix in (*_UNSUPPORTED_SUFFIXES, ".json", ".jsonl"):
        raise InputError(f"{path} is in the {suffix} format, which is not supported; {_PYTHON_HINT}")
    elif suffix in (".xlsx", ".xls", ".ods"):
        raise InputError(f'{path} is a workbook; save its sheet as "CSV UTF-8"')
    elif suffix in IMAGE_SUFFIXES:
        raise InputError(f"{path} is one image; pass the directory that contains all domains")
    else:
        result = _read_tree(index_directory(get_extracted_directory(path)))
    if not result.samples:
        raise InputError(f"{path} lists no image")
    names = sorted({name for sample in result.samples for name in (sample.domain, sample.label)})
    invalid = [os.fsencode(n).decode(errors="backslashreplace") for n in names if re.search("[\udc80-\udcff]", n)]
    raise_if_any(f"{path}: domains or classes whose names are not valid UTF-8; rename them", invalid)
    return result
