"""Resumable, verified downloads of the benchmarks and of PACS's split lists."""

__lazy_modules__ = ["gdown", "gdown.exceptions"]  # slow to import

import hashlib
import logging
import tempfile
import time
from pathlib import Path

import gdown
from gdown.exceptions import DownloadError, FileURLRetrievalError

from fourierdg.console import track_progress
from fourierdg.data import benchmarks
from fourierdg.data.archives import extract_archive
from fourierdg.data.benchmarks import BENCHMARKS, Benchmark, Source
from fourierdg.data.cache import lock_cache_directory
from fourierdg.data.file_index import FileIndex
from fourierdg.data.labels import Sample
from fourierdg.data.layouts import read_path
from fourierdg.data.split_lists import parse_split_list, read_split_lists
from fourierdg.data.splitting import deduplicate_samples, get_file_name
from fourierdg.errors import CorruptFileError, InputError
from fourierdg.files import data_home, hash_file, hash_json

logger = logging.getLogger(__name__)

PACS_LISTS_URL = (
    "https://raw.githubusercontent.com/DeLightCMU/RSC/bf6d280c5d74910f009ea8963c59167252659666/"
    "Domain_Generalization/data/correct_txt_lists/"
)
_RETRY_DELAYS = (0.5, 2.0)  # in seconds; an attempt that makes progress restarts the sequence
_RETRY_STATUSES = (None, 408, 429, 500, 502, 503, 504)


def _download_file(url: str, path: Path) -> None:
    """Download with retries, resuming from any `.part` file. gdown handles Google Drive's confirmation page."""

    def report_progress(byte_count: int, total: int | None) -> None:
        update_progress(f"Downloading, {byte_count / 1e6:.0f} MB", byte_count / total if total else 0)

    max_size = 0
    delays = list(_RETRY_DELAYS)
    while not path.exists():
        try:
            with track_progress() as update_progress:
                gdown.download(
                    url, str(path), quiet=True, use_cookies=False, resume=True, timeout=30, progress=report_progress
                )
        except (DownloadError, OSError) as error:  # the exceptions of requests are OSErrors
            partial_files = list(path.parent.glob(f"{path.name}*.part"))
            size = sum(file.stat().st_size for file in partial_files)
            if size > max_size:
                max_size = size
                delays = list(_RETRY_DELAYS)
            if not size or "byte range" in str(error):  # the server can't resume, so restart from the first byte
                for file in partial_files:
                    file.unlink()
            status = getattr(getattr(error, "response", None), "status_code", None)
            if not delays or isinstance(error, FileURLRetrievalError) or status not in _RETRY_STATUSES:
                raise InputError(" ".join(str(error).split())[:600]) from None  # Google's message has several lines
            time.sleep(delays.pop(0))


def hash_directory(directory: Path) -> str:
    """The SHA-256 of the `sha256sum` lines of all files in `directory`, sorted by relative path."""
    names = sorted(path.relative_to(directory).as_posix() for path in directory.rglob("*") if path.is_file())
    return hashlib.sha256("".join(f"{hash_file(directory / name)}  {name}\n" for name in names).encode()).hexdigest()


def _verify_contents(benchmark: Benchmark, source: Source, directory: Path) -> None:
    identified, samples = benchmarks.identify_benchmark(read_path(directory).samples)
    samples, _ = deduplicate_samples(samples)
    if identified != benchmark or not benchmarks.has_expected_counts(benchmark, samples):
        differences = ", ".join(benchmarks.compare_counts(benchmark, samples, by_split=False))
        raise InputError(f"its counts are not {benchmark.title}'s: {differences}")
    if source.checksum and hash_directory(directory) != source.checksum:
        raise InputError("its files have the wrong checksum")


def _install_source(benchmark: Benchmark, source: Source, target: Path) -> None:
    """Download and extract an archive, and create `target` only once it is verified. A corrupt one is deleted."""
    logger.info(f"Downloading {benchmark.title} from {source.url}")
    archive = target.with_name("downloads") / f"{benchmark.name}-{hash_json(source.url, 8)}"
    archive.parent.mkdir(exist_ok=True)
    _download_file(source.url, archive)
    with tempfile.TemporaryDirectory(dir=archive.parent) as temporary_directory:
        directory = Path(temporary_directory) / "unpacked"
        directory.mkdir()
        try:
            extract_archive(archive, directory)
            if source.subdirectory:
                directory = next(directory.glob(f"*/{source.subdirectory}"), directory)
            _verify_contents(benchmark, source, directory)
        except CorruptFileError as error:
            archive.unlink()
            raise InputError(f"{error}. The server may have sent a web page, such as a sign-in form") from None
        except InputError as error:
            raise InputError(
                f"{str(error).replace(str(directory), 'the archive')}\nThe archive is kept as {archive}. "
                "Pass that path to use it as custom data, or delete it to download it again"
            ) from None
        directory.rename(target)
    archive.unlink()


def fetch_benchmark(benchmark: Benchmark) -> Path:
    """The benchmark's directory or archive in the data directory. If there is none, try each source in order."""
    target = data_home() / benchmark.name
    for suffix in ("", ".zip", ".tar.gz", ".tgz", ".tar"):
        if target.with_suffix(suffix).exists():
            return target.with_suffix(suffix)
    failures = []
    with lock_cache_directory(target):
        for source in benchmark.sources:
            try:
                if not target.exists():  # another process may have held the lock
                    _install_source(benchmark, source, target)
                return target
            except InputError as error:
                failures.append("\n    ".join([f"\n  {source.url}", *str(error).splitlines()]))
    raise InputError(
        f"{benchmark.title} could not be downloaded. Get one of these files in a browser and save it as "
        f"{target}.zip (or .tar.gz), or pass the path of a copy as the data:{''.join(failures)}"
    )


def _fetch_pacs_lists() -> list[Path]:
    directory = data_home() / "pacs-splits"
    names = [f"{domain}_{split}_kfold.txt" for domain in BENCHMARKS["pacs"].counts for split in ("train", "crossval")]
    for name in names:
        if (directory / name).exists():
            continue
        with lock_cache_directory(directory), tempfile.TemporaryDirectory(dir=directory.parent) as temporary_directory:
            path = Path(temporary_directory) / name
            try:
                _download_file(PACS_LISTS_URL + name, path)
                parse_split_list(path)  # rejects a web page
            except InputError as error:
                raise InputError(
                    f"this is PACS, whose official split lists could not be downloaded. Put the eight files "
                    f"<domain>_{{train,crossval}}_kfold.txt from {PACS_LISTS_URL} in {directory}, "
                    f"or in a directory `splits` beside the images. The cause: {error}"
                ) from None
            directory.mkdir(exist_ok=True)
            path.replace(directory / name)
    return [directory / name for name in names]


def apply_pacs_split(samples: list[Sample], path: Path) -> list[Sample]:
    """Split the copy of PACS at `path` by the official lists, from `splits/` beside it or by download."""
    lists = sorted(path.parent.glob("splits/*_kfold.txt")) or _fetch_pacs_lists()
    by_name = {(sample.domain, sample.label, get_file_name(sample)): sample.path for sample in samples}
    tree = FileIndex(path, list(by_name))  # a virtual tree with the benchmark's names, whatever the real layout
    real_paths = {tree.get_path(parts): real_path for parts, real_path in by_name.items()}
    listed, _ = deduplicate_samples([s._replace(path=real_paths[s.path]) for s in read_split_lists(tree, lists)])
    if not benchmarks.has_official_split(BENCHMARKS["pacs"], listed):
        raise InputError(f"the lists in {lists[0].parent} are not PACS's official split; replace or remove them")
    return listed
