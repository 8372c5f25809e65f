"""`load_data`, which creates a `Dataset` from a name, a path or Python datasets."""

import logging
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from fourierdg.data import benchmarks
from fourierdg.data.base import SPLIT_DESCRIPTIONS, TRUNCATED_SUFFIX, BaseDataset
from fourierdg.data.benchmarks import BENCHMARKS, PACS_CORRUPT_IMAGE, Benchmark, normalize_name
from fourierdg.data.cache import FileReader
from fourierdg.data.demo import get_demo_directory
from fourierdg.data.download import apply_pacs_split, fetch_benchmark
from fourierdg.data.labels import Sample
from fourierdg.data.layouts import read_path
from fourierdg.data.splitting import add_validation_split, deduplicate_samples
from fourierdg.data.summary import render_dataset_html
from fourierdg.data.torch_datasets import MapDatasetReader
from fourierdg.errors import InputError
from fourierdg.formatting import format_list_warning, format_truncated_list, sanitize_text

logger = logging.getLogger(__name__)


class Dataset(BaseDataset):
    """Labelled images in several domains. A notebook displays their counts and a contact sheet."""

    def _repr_html_(self) -> str:
        return render_dataset_html(self)


def _get_custom_name(name: str) -> str:
    """`name` without file suffixes, and with `-own` appended if it would pass for a built-in dataset."""
    name = sanitize_text(re.sub(r"(\.(tar|gz|tgz|bz2|xz|zip|csv|tsv|txt))+$", "", name, flags=re.IGNORECASE))
    return f"{name}-own" if normalize_name(name) in map(normalize_name, [*BENCHMARKS, "demo"]) else name


def _describe_missing_classes(samples: list[Sample]) -> list[str]:
    present = {(sample.domain, sample.label) for sample in samples}
    domains = sorted({domain for domain, _ in present})
    classes = sorted({label for _, label in present})
    missing = [f"{domain}/{label}" for domain in domains for label in classes if (domain, label) not in present]
    return format_list_warning("classes missing from a domain", missing)


def _verify_benchmark(dataset: Dataset, benchmark: Benchmark, has_official_split: bool) -> None:
    """Mark the dataset official if it has the benchmark's counts, split and checksum, and record any mismatch."""
    title = benchmark.title
    mismatches = dataset.benchmark_mismatches
    is_generated = dataset.split == "drawn"
    by_split = benchmark.fixed_split and not is_generated and benchmarks.has_expected_counts(benchmark, dataset.samples)
    if differences := benchmarks.compare_counts(benchmark, dataset.samples, by_split):
        mismatches.append(f"differs from {title}'s known counts: {', '.join(differences)}")
    if not has_official_split:
        mismatches.append(f"not the complete {title} with the papers' split, so results are not comparable with theirs")
    elif benchmark.fingerprints and dataset.fingerprint not in benchmark.fingerprints:
        mismatches.append(f"its files don't have {title}'s checksum, so results are not comparable with the papers'")
    else:
        dataset.name = benchmark.name
        dataset.official = True
        dataset.split = "drawn" if is_generated else "official"
        if not benchmark.fingerprints:
            edition = "without a split" if is_generated else "with a split of its own, as Dassl distributes it"
            mismatches.append(
                f"{title} was recognised by its counts, since we have no checksum of its pixels; "
                f"this is the edition {edition}, with {len(dataset.samples)} images"
            )
        elif differences:
            mismatches.append(f"{PACS_CORRUPT_IMAGE} is corrupt or missing, as in Dassl's copy, and was skipped")


def _load_path(path: Path, location: str, allow_truncated: bool, cache_directory: Path | None) -> tuple[Dataset, str]:
    """The dataset at `path`, and a description of the source of its labels."""
    scan = read_path(path)
    benchmark, scanned = benchmarks.identify_benchmark(scan.samples)
    is_pacs = benchmark and benchmark.name == "pacs" and benchmarks.has_expected_counts(benchmark, scanned)
    if is_pacs and not any(sample.split for sample in scanned):
        samples = apply_pacs_split(scanned, path)
        unlisted = sorted({sample.path for sample in scanned} - {sample.path for sample in samples})
        warnings = format_list_warning("images in no list, skipped", unlisted)
    else:
        samples, warnings = deduplicate_samples(scanned)
    has_official_split = benchmark is not None and benchmarks.has_official_split(benchmark, samples)
    samples, split = add_validation_split(samples)
    test_domains = {sample.domain for sample in samples if sample.split == "test"}
    dataset = Dataset(
        _get_custom_name(path.name),
        location + TRUNCATED_SUFFIX if allow_truncated else location,
        samples,
        split,
        test_only=benchmark is not None and benchmark.test_only and len(test_domains) == len(benchmark.counts),
        load_warnings=scan.warnings + warnings + _describe_missing_classes(samples),
        benchmark_mismatches=["any truncated JPEGs were accepted, and padded with grey"] if allow_truncated else [],
        reader=FileReader(allow_truncated),
        cache_directory=cache_directory,
    )
    if benchmark:
        _verify_benchmark(dataset, benchmark, has_official_split)
    return dataset, scan.source


def _load_python_datasets(domains: Mapping[str, Any], cache_directory: Path | None) -> Dataset:
    reader = MapDatasetReader(domains)
    samples, split = add_validation_split(reader.samples, key=lambda sample: reader.digests[sample.path])
    name = _get_custom_name("-".join(sorted(domains))[:40])
    warnings = reader.warnings + _describe_missing_classes(samples)
    return Dataset(name, "", samples, split, load_warnings=warnings, reader=reader, cache_directory=cache_directory)


def _load_name_or_path(data: str | Path, cache_directory: Path | None) -> tuple[Dataset, str]:
    allow_truncated = str(data).endswith(TRUNCATED_SUFFIX) and not Path(data).expanduser().exists()
    location = str(data).removesuffix(TRUNCATED_SUFFIX) if allow_truncated else str(data)
    if isinstance(data, str) and location == "demo":
        dataset, source = _load_path(get_demo_directory(), location, allow_truncated, cache_directory)
        dataset.name = "demo"
        return dataset, source
    if isinstance(data, str) and location in BENCHMARKS:
        path = fetch_benchmark(BENCHMARKS[location])
        dataset, source = _load_path(path, location, allow_truncated, cache_directory)
        if dataset.name != location:
            problem = f"{path} is not the papers' {BENCHMARKS[location].title}. Remove it, or pass its path as the data"
            raise InputError("\n  ".join([problem, *dataset.benchmark_mismatches]))
        return dataset, source
    path = Path(location).expanduser()
    if not location or not (path.is_dir() or path.is_file()):
        names = ", ".join(["demo", *BENCHMARKS])
        raise InputError(f"unknown data {location!r}; pass a directory, archive or CSV, or one of {names}")
    path = path.resolve() if path.name in ("", "..") else path.absolute()
    try:
        return _load_path(path, str(path), allow_truncated, cache_directory)
    except OSError as error:
        raise InputError(f"{error.filename or path} can't be read: {error.strerror}") from None


def load_data(data: str | Path | Mapping[str, Any] | Dataset, *, cache_directory: Path | None = None) -> Dataset:
    """Validate and index a benchmark's name, `demo`, a directory, an archive, a CSV, or `{domain: dataset}`.

    Decoded images are cached in `cache_directory`, by default `decoded/` in the data directory.
    """
    if isinstance(data, Dataset):
        return data
    if isinstance(data, Mapping):
        dataset = _load_python_datasets(data, cache_directory)
        source = "Python datasets"
    elif isinstance(data, str | Path):
        dataset, source = _load_name_or_path(data, cache_directory)
    else:
        raise InputError(f'expected a name, a path or {{"domain": dataset, …}}, got a {type(data).__name__}')
    domains = f"{len(dataset.domains)} domains ({format_truncated_list(dataset.domains, 4)})"
    classes = f"{len(dataset.classes)} classes ({format_truncated_list(dataset.classes, 4)})"
    split = SPLIT_DESCRIPTIONS[dataset.split]
    logger.info(f"{dataset.name}: from its {sanitize_text(source)}, {domains}, {classes} and {split}")
    return dataset
