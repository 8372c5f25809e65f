"""On-disk caches of generated directories, file hashes and decoded images. A valid entry is read without a lock."""

import errno
import hashlib
import json
import os
import shutil
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import batched
from pathlib import Path
from typing import Any

import numpy as np
import PIL
from numpy.typing import NDArray
from PIL import Image

from fourierdg.console import track_progress
from fourierdg.data.images import TruncatedJpegError, decode_image, read_bytes, resize_to_square
from fourierdg.errors import InputError
from fourierdg.files import create_lock, hash_file, hash_json, write_atomically, write_text
from fourierdg.validation import raise_if_any


def _map_in_threads[T, R](function: Callable[[T], R], items: Sequence[T], description: str) -> list[R]:
    """`map` on all cores, with a progress bar. Pillow and hashlib release the GIL."""
    results: list[R] = []
    core_count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    pool = ThreadPoolExecutor(min(core_count, 16))
    try:
        with track_progress() as update_progress:
            for chunk in pool.map(lambda batch: list(map(function, batch)), batched(items, 32)):
                results += chunk
                update_progress(description, len(results) / len(items))
    finally:
        pool.shutdown(cancel_futures=True)
    return results


def get_file_signature(path: Path | str) -> str:
    """Size, mtime, ctime and inode, or an empty string for a missing file. Even `cp -p` changes the ctime."""
    try:
        stat = os.stat(path)  # noqa: PTH116 (three times as fast as a Path)
    except OSError:
        return ""
    return f"{stat.st_size} {stat.st_mtime_ns} {stat.st_ctime_ns} {stat.st_ino}"


def _write_index(path: Path, value: Any) -> None:
    text = json.dumps(value)
    write_text(path, hashlib.sha256(text.encode()).hexdigest() + text, durable=False)


def _read_index(path: Path) -> Any:
    """The value that `_write_index` stored, or `{}` if the file is missing or fails its checksum."""
    with suppress(OSError):
        data = path.read_bytes()
        if data[:64] == hashlib.sha256(data[64:]).hexdigest().encode():
            return json.loads(data[64:])
    return {}


@contextmanager
def lock_cache_directory(directory: Path) -> Iterator[None]:
    """Hold an inter-process lock on `directory`. A failure to write inside the block becomes an `InputError`."""
    try:
        with create_lock(directory.with_name(f"{directory.name}.lock")):
            yield
    except OSError as error:
        if error.errno not in (errno.EACCES, errno.EROFS, errno.ENOSPC, errno.EDQUOT, errno.ENOTDIR, errno.EEXIST):
            raise
        raise InputError(f"can't write {directory}: {error.strerror}; set FOURIERDG_DATA to another path") from None


def _hash_file_sizes(directory: Path) -> str:
    paths = [f"{parent}{os.sep}{name}" for parent, _, names in os.walk(directory) for name in names]
    return hash_json({path.removeprefix(str(directory)): os.lstat(path).st_size for path in paths})


def get_or_create_directory(directory: Path, populate: Callable[[Path], None]) -> Path:
    """Call `populate(directory)` unless its files' names and sizes are intact. Doing so deletes its siblings."""
    inventory = directory.with_suffix(".inventory")
    if _read_index(inventory) != _hash_file_sizes(directory):
        with lock_cache_directory(directory.parent):
            if _read_index(inventory) != _hash_file_sizes(directory):
                shutil.rmtree(directory.parent, ignore_errors=True)
                directory.mkdir(parents=True)
                try:
                    populate(directory)
                except BaseException:
                    shutil.rmtree(directory)
                    raise
                _write_index(inventory, _hash_file_sizes(directory))
    return directory


@dataclass(frozen=True)
class FileReader:
    """Reads a dataset's images from files."""

    allow_truncated: bool = False

    def get_digests(self, paths: Sequence[str], directory: Path) -> list[str]:
        """The SHA-256 of each file. Only files whose signature is not in `directory`'s index are read."""
        digests = _read_index(directory / "files.index")
        keys = {path: f"{get_file_signature(path)} {path}" for path in paths}
        if changed := [path for path in paths if keys[path] not in digests]:
            hashes = _map_in_threads(lambda path: hashlib.sha256(read_bytes(path)).hexdigest(), changed, "Hashing")
            digests.update(zip(map(keys.get, changed), hashes, strict=True))
            with suppress(OSError):  # the cache may be read-only
                _write_index(directory / "files.index", {key: digests[key] for key in keys.values()})
        return [digests[keys[path]] for path in paths]

    def open_image(self, path: str, expected_digest: str) -> Image.Image:
        """Decode a file, after checking that it was not edited since it was hashed."""
        data = read_bytes(path)
        if hashlib.sha256(data).hexdigest() != expected_digest:
            raise InputError(f"{path}: changed since the data was loaded; load the data again")
        return decode_image(data, path, self.allow_truncated)


@dataclass(frozen=True)
class DecodedImages:
    """All images of a dataset at one size."""

    images: NDArray[np.uint8]  # [N, size, size, 3], memory-mapped
    shapes: NDArray[np.int64]  # [N, 2]: each original's width and height
    hashes: list[str]  # of each image's pixels
    path: Path  # the mapped file


def _hash_pixels(pixels: Any) -> str:
    return hashlib.sha256(pixels).hexdigest()[:16]


def _open_pixel_file(path: Path, size: int) -> DecodedImages | None:
    """Map a cache file, or return None if it is missing or corrupt. A new signature, as after copying, is verified."""
    index = _read_index(path.with_suffix(".index"))
    try:
        images = np.memmap(path, np.uint8, "r", shape=(len(index["hashes"]), size, size, 3))
    except (OSError, ValueError, KeyError):
        return None
    signature = get_file_signature(path)
    if signature != index["signature"]:
        if _map_in_threads(_hash_pixels, list(images), "Verifying the cache") != index["hashes"]:
            return None
        with suppress(OSError):
            _write_index(path.with_suffix(".index"), index | {"signature": signature})
    return DecodedImages(images, np.array(index["shapes"]), index["hashes"], path)


def _write_pixel_file(path: Path, open_image: Callable[[int], Image.Image], count: int, size: int) -> None:
    """Decode all images straight to disk, so that memory use is constant. One error lists every failure."""
    lock = threading.Lock()

    def write_image(index: int) -> Any:
        try:
            pixels, shape = resize_to_square(open_image(index), size)
        except InputError as error:
            return type(error)(str(error))  # the traceback would keep the file's bytes in memory
        with lock:
            file.seek(index * pixels.nbytes)
            file.write(pixels)
        return shape, _hash_pixels(pixels)

    with write_atomically(path) as temporary_path, temporary_path.open("wb") as file:
        results = _map_in_threads(write_image, range(count), f"Decoding images at {size} px")
        try:
            raise_if_any("images that can't be read", [result for result in results if isinstance(result, InputError)])
        except InputError as error:
            if any(isinstance(result, TruncatedJpegError) for result in results):
                raise TruncatedJpegError(str(error)) from None
            raise
    os.utime(path, (path.stat().st_mtime - 60,) * 2)  # so that a write in the same clock tick changes the signature
    shapes, hashes = zip(*results, strict=True)
    signature = get_file_signature(path)
    _write_index(path.with_suffix(".index"), {"signature": signature, "shapes": shapes, "hashes": hashes})


def load_pixels(open_image: Callable[[int], Image.Image], digests: list[str], size: int, cache: Path) -> DecodedImages:
    """The images with `digests` at `size`. On a miss, all are decoded into the directory `cache` by `open_image`."""
    decoder_version = [hash_file(Path(__file__).with_name("images.py")), PIL.__version__]
    path = cache / f"{size}-{hash_json([decoder_version, digests])}.u8"
    if pixels := _open_pixel_file(path, size):
        return pixels
    with lock_cache_directory(cache / str(size)):
        while not (pixels := _open_pixel_file(path, size)):
            _write_pixel_file(path, open_image, len(digests), size)
            for stale_path in [*cache.glob(f"{size}-*"), *cache.glob(f".{size}-*")]:
                if stale_path.stem != path.stem:
                    with suppress(OSError):
                        stale_path.unlink()
    return pixels
