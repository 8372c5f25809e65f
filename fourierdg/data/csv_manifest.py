"""CSV manifests with the columns path, label and domain, and detection of label tables in any other form."""

import csv
import io
import os
import re
import unicodedata
from collections import defaultdict
from pathlib import Path, PureWindowsPath

from fourierdg.data.file_index import FileIndex, PathComponents, normalize_unicode, split_path
from fourierdg.data.images import get_suffix, read_bytes
from fourierdg.data.labels import SPLITS, Sample, infer_split
from fourierdg.data.split_lists import LIST_NAME
from fourierdg.errors import InputError
from fourierdg.files import read_text
from fourierdg.validation import raise_if_any

CSV_SUFFIXES = (".csv", ".tsv")
_BINARY_TABLE_SUFFIXES = (".xlsx", ".xls", ".ods", ".parquet", ".feather", ".mat", ".pkl")
_TABLE_SUFFIXES = (*CSV_SUFFIXES, ".txt", ".lst", ".json", ".jsonl", *_BINARY_TABLE_SUFFIXES)
_OFFICE_HOME_CREDITS = "ImageInfo.csv"  # lists the website of each image
_DELIMITERS = ",;\t|"
_COLUMNS = ("path", "label", "domain")
_COLUMN_ALIASES = {
    "path": ("file", "filename", "file_name", "filepath", "file_path", "image", "image_path"),
    "label": ("class", "category"),
}


def _parse_header(row: list[str]) -> list[str]:
    """The canonical column names, or an empty list if `row` lacks a required column."""
    header = [cell.strip().lower() for cell in row]
    for column, aliases in _COLUMN_ALIASES.items():
        if column not in header:
            header = [column if name in aliases else name for name in header]
    return header if set(_COLUMNS) <= set(header) else []


def _read_rows(path: Path) -> dict[int, dict[str, str]]:
    """The non-empty rows after the first valid header, by line number."""
    text = read_text(path)
    for delimiter in _DELIMITERS:
        reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
        if header := next(filter(None, map(_parse_header, reader)), []):
            raise_if_any(f"{path}: duplicate columns", [c for c in (*_COLUMNS, "split") if header.count(c) > 1])
            rows = [(reader.line_num, [cell.strip() for cell in cells]) for cells in reader]
            too_long = [f"line {line}" for line, cells in rows if any(cells[len(header) :])]
            raise_if_any(f"{path}: rows with more cells than the header", too_long)
            return {line: defaultdict(str, zip(header, cells, strict=False)) for line, cells in rows if any(cells)}
    raise InputError(f"{path}: no header row with the columns path, label and domain")


def _find_file(directory: Path, listed_path: str) -> Path | None:
    parts = split_path(listed_path)
    candidates = [listed_path, listed_path.replace("\\", "/")]
    if PureWindowsPath(listed_path).anchor:  # absolute on another machine: try each tail of at least domain/class/name
        candidates += ["/".join(parts[start:]) for start in range(1, len(parts) - 2)]
    for candidate in candidates:
        for spelling in (candidate, normalize_unicode(candidate), unicodedata.normalize("NFD", candidate)):
            if os.path.isfile(directory / spelling):  # noqa: PTH113 (never raises)
                return directory / spelling
    return None


def read_csv(path: Path) -> list[Sample]:
    """The samples in a manifest. Relative paths start at its directory, and unknown columns are ignored."""
    try:
        rows = _read_rows(path)
    except csv.Error as error:
        raise InputError(f"{path} is not a CSV file: {error}") from None
    samples = []
    errors = []
    for line, row in rows.items():
        if empty := [column for column in _COLUMNS if not row[column]]:
            errors.append(f"line {line}: no {' and no '.join(empty)}")
        elif invalid := [row[column] for column in _COLUMNS if re.search(r"[\x00-\x1f]", row[column])]:
            errors.append(f"line {line}: a control character in {invalid[0]!r:.80}")
        elif row["split"] and row["split"].lower() not in SPLITS:
            errors.append(f"line {line}: unknown split {row['split']!r}; choose from train, val, test")
        elif image := _find_file(path.parent, row["path"]):
            split = SPLITS.get(row["split"].lower(), "")
            samples.append(Sample(str(image), normalize_unicode(row["domain"]), normalize_unicode(row["label"]), split))
        else:
            errors.append(f"line {line}: {row['path']} is missing")
    raise_if_any(f"{path}: invalid rows", errors)
    return samples


def _tokenize_table(path: Path) -> list[list[str]]:
    """Split delimited text or JSON into approximate rows and cells. This only serves to classify the file."""
    text = read_bytes(path).decode("utf-8-sig", "replace").replace("\0", "")
    if get_suffix(path.name).startswith(".json"):
        lines = re.split(r"[{\n]" if get_suffix(path.name) == ".jsonl" else r"[{\[]", text)
        return [re.findall(r'"([^"]*)"', line) + re.findall(r":\s*(-?\w+)", line) for line in lines if '"' in line]
    lines = [re.sub(r"(\.\w+) +(?=\S+$)", r"\1,", line) for line in text.splitlines() if line.strip()]
    return [[cell.strip(' "') for cell in re.split(f"[{_DELIMITERS}]", line)] for line in lines]


def _has_label_column(rows: list[list[str]], directories: list[PathComponents]) -> bool:
    """Whether a column is categorical, and partitions the rows differently from their images' `directories`."""
    for column in zip(*rows, strict=False):
        value_count = len(set(column))
        repeats_directories = len(set(zip(column, directories, strict=True))) == len(set(directories)) == value_count
        if 1 < value_count <= len(rows) / 2 and not repeats_directories:
            return True
    return False


def _is_label_table(path: Path, image_names: set[str], image_count: int) -> bool:
    """Whether a file names the images or has a row for each, and adds labels or splits. Checksums and logs don't."""
    if get_suffix(path.name) in _BINARY_TABLE_SUFFIXES:
        return bool(re.search("label|annot|meta|manifest|index", path.name, re.IGNORECASE))
    rows = _tokenize_table(path)
    image_rows = []
    directories = []
    for row in rows:
        images = [parts for parts in map(split_path, row) if parts and parts[-1] in image_names]
        if 2 * len(images) > image_count:  # one object, with the images as its keys
            return True
        if images:
            image_rows.append(row)
            directories.append(images[0][:-1])
    if len(image_rows) < max(2, min(len(rows), image_count) / 2):
        has_row_per_image = get_suffix(path.name) in CSV_SUFFIXES and len(rows) == image_count + 1
        return has_row_per_image and _has_label_column(rows[1:], [()] * image_count)
    split = infer_split(path.stem)  # the name of a file such as val.txt assigns a split
    if split and split not in map(infer_split, directories[0]):
        return True
    return _has_label_column(image_rows, [parts[-1:] for parts in directories])


def find_tables(tree: FileIndex) -> tuple[list[Path], list[Path]]:
    """The tree's CSV manifests, and its label tables in unsupported forms. Split lists are neither."""
    paths = [Path(tree.get_path(parts)) for parts in tree.others if get_suffix(parts[-1]) in _TABLE_SUFFIXES]
    paths = [
        p for p in paths if p.name[0] != "." and p.name != _OFFICE_HOME_CREDITS and not LIST_NAME.fullmatch(p.name)
    ]
    manifests = [p for p in paths if get_suffix(p.name) in CSV_SUFFIXES and any(map(_parse_header, _tokenize_table(p)))]
    names = {normalize_unicode(parts[-1]) for parts in tree.images}
    stems = {name.rpartition(".")[0] for name in names}
    names |= {stem for stem in stems if not stem.isdigit()}
    return manifests, [p for p in paths if p not in manifests and _is_label_table(p, names, len(tree.images))]
