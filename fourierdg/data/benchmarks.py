"""The counts, checksums and URLs of PACS, VLCS, Office-Home and Digits-DG, and recognition of a copy."""

import hashlib
import re
from collections import Counter
from dataclasses import dataclass, field

from fourierdg.data.labels import Sample
from fourierdg.data.splitting import get_file_name

PACS_CORRUPT_IMAGE = "sketch/dog/n02103406_4068-1.png"  # doesn't decode in Dassl's copy, so it may be absent
_PACS_VALIDATION_HASH = "02223dcd92b34b3b3287c4a53b326421ecdefc180163aec4bdaf5fb20d654c3f"  # of the sorted names
_COUNT_TOLERANCE = 0.02
_DRIVE_URL = "https://drive.google.com/uc?id="


@dataclass(frozen=True)
class Source:
    """An archive to download. `checksum` is `download.hash_directory` of its `subdirectory`."""

    url: str
    subdirectory: str = ""
    checksum: str | None = None


@dataclass(frozen=True)
class Benchmark:
    """A published dataset. `counts` gives each domain's train, val and test-only images."""

    name: str
    title: str
    class_count: int
    counts: dict[str, tuple[int, int, int]]
    sources: tuple[Source, ...]
    aliases: dict[str, str] = field(default_factory=dict)  # other directory names of the domains
    class_names: dict[str, str] = field(default_factory=dict)
    fixed_split: bool = True  # False: each paper makes its own random 90/10 split
    test_only: bool = False  # a target is evaluated on its test split, not on all its images
    fingerprints: tuple[str, ...] = ()  # of the copies that were verified file by file


_PACS = Benchmark(
    "pacs",
    "PACS",
    7,
    {"art_painting": (1840, 208, 0), "cartoon": (2107, 237, 0), "photo": (1499, 171, 0), "sketch": (3531, 398, 0)},
    (
        Source(
            "https://github.com/MachineLearning2020/Homework3-PACS/archive/d586a6cf3db84896fb6cc465c7bf51bdaf6d65d8.zip",
            subdirectory="PACS",
            checksum="d328addd8e1835ed868bc8d981c52b5770cd6ecba23a7ddb57d27f074029a86d",
        ),
        Source(_DRIVE_URL + "1m4X4fROCCXMO0lRLrr6Zz9Vb3974NWhE"),
    ),
    fingerprints=("47dc96701e9a113d", "6cc26e85111dcb78"),  # with and without PACS_CORRUPT_IMAGE
)
_VLCS = Benchmark(
    "vlcs",
    "VLCS",
    5,
    {"caltech": (891, 100, 424), "labelme": (1672, 187, 797), "pascal": (2127, 236, 1013), "sun": (2067, 230, 985)},
    (
        Source(_DRIVE_URL + "1r0WL5DDqKfSPp9E3tRENwHaXNs1olLZd"),
        Source("https://www.mediafire.com/file/7yv132lgn1v267r/vlcs.tar.gz"),
    ),
    aliases={"caltech101": "caltech", "voc2007": "pascal", "sun09": "sun"},
    class_names={"0": "bird", "1": "car", "2": "chair", "3": "dog", "4": "person"},
    test_only=True,
)
_OFFICE_HOME = Benchmark(
    "office_home",
    "Office-Home",
    65,
    {"art": (2427, 0, 0), "clipart": (4365, 0, 0), "product": (4439, 0, 0), "real_world": (4357, 0, 0)},
    (
        Source(_DRIVE_URL + "1gkbf_KaxoBws-GWT3XIPZ7BnkqbAxIFa"),
        Source(_DRIVE_URL + "1uY0pj7oFsjMxRwaD3Sxy0jgel0fsYXLC"),
    ),
    fixed_split=False,
)
_DIGITS_DG = Benchmark(
    "digits_dg",
    "Digits-DG",
    10,
    dict.fromkeys(("mnist", "mnist_m", "svhn", "syn"), (4800, 1200, 0)),
    (Source(_DRIVE_URL + "15V7EsHfCcfbKgsDmzQKj_DfXt_XYp_P7"),),
)
BENCHMARKS = {benchmark.name: benchmark for benchmark in (_PACS, _VLCS, _OFFICE_HOME, _DIGITS_DG)}


def normalize_name(name: str) -> str:
    """Remove case and punctuation, so that `Real World` equals `real_world`."""
    return re.sub(r"[\W_]", "", name.lower())


def identify_benchmark(samples: list[Sample]) -> tuple[Benchmark | None, list[Sample]]:
    """The benchmark with the samples' domains, if any, and the samples with its domain and class names."""
    domains = {sample.domain for sample in samples}
    for benchmark in BENCHMARKS.values():
        names = {normalize_name(domain): domain for domain in benchmark.counts} | benchmark.aliases
        renamed = {domain: names.get(normalize_name(domain), "") for domain in domains}
        if sorted(renamed.values()) == sorted(benchmark.counts):
            labels = benchmark.class_names
            return benchmark, [
                Sample(s.path, renamed[s.domain], labels.get(s.label, s.label), s.split) for s in samples
            ]
    return None, samples


def compare_counts(benchmark: Benchmark, samples: list[Sample], by_split: bool, tolerance: float = 0) -> list[str]:
    """Describe each count that differs from the benchmark's by more than the fraction `tolerance`."""
    actual = Counter(f"{sample.domain} {sample.split}" if by_split else sample.domain for sample in samples)
    actual["classes"] = len({sample.label for sample in samples})
    expected = {"classes": benchmark.class_count}
    for domain, (train, val, test) in benchmark.counts.items():
        if by_split:
            expected |= {f"{domain} train": train, f"{domain} val": val, f"{domain} test": test}
        else:
            expected[domain] = train + val + test
    differing = [key for key, count in expected.items() if abs(actual[key] - count) > tolerance * count]
    return [f"{key} {actual[key]} instead of {expected[key]}" for key in differing]


def has_expected_counts(benchmark: Benchmark, samples: list[Sample]) -> bool:
    """Whether the domains have the benchmark's sizes, regardless of the split."""
    return not compare_counts(benchmark, samples, by_split=False, tolerance=_COUNT_TOLERANCE)


def has_official_split(benchmark: Benchmark, samples: list[Sample]) -> bool:
    """Whether the samples are the complete benchmark, split as in the papers."""
    if benchmark.name != "pacs":
        return not compare_counts(benchmark, samples, benchmark.fixed_split, _COUNT_TOLERANCE)
    train_count = 8977 if any(sample.path.endswith(PACS_CORRUPT_IMAGE) for sample in samples) else 8976
    names = sorted(f"{s.domain}/{s.label}/{get_file_name(s)}\n" for s in samples if s.split == "val")
    is_complete = sum(sample.split == "train" for sample in samples) == train_count
    return is_complete and hashlib.sha256("".join(names).encode()).hexdigest() == _PACS_VALIDATION_HASH
