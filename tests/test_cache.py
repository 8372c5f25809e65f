"""The cache never returns stale or corrupt pixels."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from conftest import write_images
from PIL import Image, ImageFile

import fourierdg as fdg
from fourierdg.data import cache
from fourierdg.data.images import read_resized_image


def decode_without_cache(dataset):
    return np.stack([read_resized_image(sample.path, 16)[0] for sample in dataset.samples])


def test_images_are_decoded_again_only_after_a_change(mutable_dataset_directory, monkeypatch):
    original = np.array(fdg.load_data(mutable_dataset_directory).pixels(16).images)
    with monkeypatch.context() as patch:
        patch.setattr(cache, "decode_image", lambda *_: pytest.fail("decoded despite a valid cache"))
        assert np.array_equal(fdg.load_data(mutable_dataset_directory).pixels(16).images, original)

    stat = (mutable_dataset_directory / "a/cat/0.png").stat()
    write_images(mutable_dataset_directory, ["a"], ["cat"], count=1, seed=5)
    os.utime(mutable_dataset_directory / "a/cat/0.png", ns=(stat.st_atime_ns, stat.st_mtime_ns))
    write_images(mutable_dataset_directory, ["c"], ["fox"], count=1, seed=6)
    (mutable_dataset_directory / "a/cat/1.png").unlink()
    dataset = fdg.load_data(mutable_dataset_directory)
    edited = dataset.pixels(16).images
    assert np.array_equal(edited, decode_without_cache(dataset))
    assert not np.array_equal(edited[0], original[0])
    assert np.array_equal(edited[1:-1], original[2:])
    assert len(list(dataset._cache.glob("*.u8"))) == 1


def test_cache_directory_overrides_the_default(tiny_dataset_directory, tmp_path):
    dataset = fdg.load_data(tiny_dataset_directory, cache_directory=tmp_path)
    assert dataset.pixels(16).path.is_relative_to(tmp_path)


def test_edit_between_loading_and_decoding_is_detected(mutable_dataset_directory):
    dataset = fdg.load_data(mutable_dataset_directory)
    write_images(mutable_dataset_directory, seed=7)
    with pytest.raises(fdg.InputError, match="changed since the data was loaded"):
        dataset.pixels(16)
    restored = fdg.load_data(write_images(mutable_dataset_directory))
    assert restored.fingerprint == dataset.fingerprint
    assert np.array_equal(restored.pixels(16).images, decode_without_cache(restored))


def flip_digit(data):
    index = data.rindex(b"0")
    return data[:index] + b"1" + data[index + 1 :]


@pytest.mark.parametrize("pattern", ["*.u8", "16-*.index", "files.index"])
@pytest.mark.parametrize("corrupt", [lambda data: bytes(len(data)), lambda data: data[:100], flip_digit])
def test_corrupt_cache_is_rebuilt(mutable_dataset_directory, pattern, corrupt):
    dataset = fdg.load_data(mutable_dataset_directory)
    shapes = dataset.pixels(16).shapes
    [file] = dataset._cache.glob(pattern)
    stat = file.stat()
    file.write_bytes(corrupt(file.read_bytes()))
    if pattern != "*.u8":
        os.utime(file, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    for loaded in (dataset, fdg.load_data(mutable_dataset_directory)):
        assert np.array_equal(loaded.pixels(16).images, decode_without_cache(loaded))
        assert np.array_equal(loaded.pixels(16).shapes, shapes)
        assert loaded.fingerprint == dataset.fingerprint


def test_corrupt_pixels_do_not_survive_a_dataset_edit(mutable_dataset_directory):
    file = fdg.load_data(mutable_dataset_directory).pixels(16).path
    file.write_bytes(bytes(file.stat().st_size))
    (mutable_dataset_directory / "a/cat/1.png").unlink()
    dataset = fdg.load_data(mutable_dataset_directory)
    assert np.array_equal(dataset.pixels(16).images, decode_without_cache(dataset))


def test_archive_is_extracted_again_after_a_file_is_deleted(tiny_dataset_directory, tmp_path):
    archive = shutil.make_archive(tmp_path / "set", "zip", tiny_dataset_directory)
    first = fdg.load_data(archive)
    Path(first.samples[0].path).unlink()
    assert fdg.load_data(archive).fingerprint == first.fingerprint


def test_truncated_jpeg_requires_opt_in(mutable_dataset_directory, monkeypatch):
    jpeg_path = mutable_dataset_directory / "a/cat/-cut.jpg"
    Image.effect_noise((96, 96), 60).save(jpeg_path)
    complete = read_resized_image(jpeg_path, 16)[0]
    jpeg_path.write_bytes(jpeg_path.read_bytes()[:2000])
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", True)
    accepted = fdg.load_data(f"{mutable_dataset_directory}+truncated")
    padded = fdg.load_data(accepted.location).pixels(16).images[0]
    assert np.array_equal(padded[:2], complete[:2])
    assert (padded[-4:] == 128).all()
    assert accepted.source_path == str(mutable_dataset_directory)
    assert "truncated JPEGs were accepted" in accepted.record_warnings[0]
    with pytest.raises(fdg.InputError, match=rf"(?s)cut.jpg: a truncated JPEG.*{mutable_dataset_directory}\+truncated"):
        fdg.load_data(mutable_dataset_directory).pixels(16)
    assert ImageFile.LOAD_TRUNCATED_IMAGES


def start_python(script, *arguments):
    return subprocess.Popen([sys.executable, "-c", script, *map(str, arguments)], stdout=subprocess.PIPE, text=True)


READ_ONLY_SCRIPT = """
import errno, os, sys

def reject_writes(event, arguments):  # permissions would not stop root
    writes = event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR)
    if writes or event in ("os.mkdir", "os.remove", "os.rename", "os.utime"):
        raise OSError(errno.EROFS, "Read-only file system")

from fourierdg import InputError, load_data
sys.addaudithook(reject_writes)
for data in sys.argv[1:]:
    print(load_data(data).pixels(16).images.sum())
try:
    load_data(data).pixels(8)
except InputError as error:
    print(error)
"""


def test_populated_cache_works_read_only(mutable_dataset_directory, tmp_path):
    archive = shutil.make_archive(tmp_path / "set", "zip", mutable_dataset_directory)
    expected = [str(fdg.load_data(data).pixels(16).images.sum()) for data in (archive, mutable_dataset_directory)]
    os.utime(mutable_dataset_directory / "a/cat/1.png")  # new file signatures, as after copying
    os.utime(fdg.load_data(archive).pixels(16).path)
    *sums, message = start_python(READ_ONLY_SCRIPT, archive, mutable_dataset_directory).communicate()[0].splitlines()
    assert sums == expected
    assert "Read-only file system; set FOURIERDG_DATA" in message


PORTABLE_SCRIPT = """
import os, sys
for name in ("pread", "pwrite", "sched_getaffinity", "sysconf", "posix_fadvise", "posix_fallocate"):
    vars(os).pop(name, None)
from fourierdg import load_data
print(load_data(sys.argv[1]).pixels(200).images.sum(), "torch" in sys.modules)
"""


def test_concurrent_processes_build_one_cache_without_torch_or_linux_calls(mutable_dataset_directory):
    processes = [start_python(PORTABLE_SCRIPT, mutable_dataset_directory) for _ in range(2)]
    outputs = {process.communicate()[0].strip() for process in processes}
    assert outputs == {f"{fdg.load_data(mutable_dataset_directory).pixels(200).images.sum()} False"}
