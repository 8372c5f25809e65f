"""Recognition of the four benchmarks, and downloads from a local server."""

import contextlib
import dataclasses
import http.server
import os
import shutil
import threading
from pathlib import Path
from types import SimpleNamespace

import pytest
import requests
from conftest import write_images
from trees import write_image, write_tree

import fourierdg as fdg
from fourierdg.data import download
from fourierdg.data.benchmarks import BENCHMARKS, PACS_CORRUPT_IMAGE, Source
from fourierdg.data.download import hash_directory
from fourierdg.data.summary import summarize_dataset


def count_splits(dataset):
    return {d: tuple(len(dataset.get_indices(d, split)) for split in ("train", "val", "test")) for d in dataset.domains}


@pytest.fixture
def server(monkeypatch):
    """Serves `files`. Each of `faults` applies to one response: an HTTP `status`, or `max_bytes` to send."""
    monkeypatch.setattr(download, "_RETRY_DELAYS", (0, 0))
    state = SimpleNamespace(files={}, faults=[], resumes=True, starts=[])

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            body = state.files.get(self.path[1:], b"")
            fault = state.faults.pop(0) if state.faults else {}
            start = int(self.headers.get("Range", "bytes=0-")[6:-1]) if state.resumes else 0
            state.starts.append(start)
            self.send_response(fault.get("status") or (206 if start else 200 if body else 404))
            self.send_header("Content-Length", str(len(body) - start))
            self.send_header("Content-Range", f"bytes {start}-{len(body) - 1}/{len(body)}")
            self.end_headers()
            with contextlib.suppress(ConnectionError):
                self.wfile.write(body[start:][: fault.get("max_bytes")])

        def log_message(self, *_):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as http_server:
        threading.Thread(target=http_server.serve_forever, args=(0.01,), daemon=True).start()
        state.url = f"http://127.0.0.1:{http_server.server_port}/"
        yield state
        http_server.shutdown()


@pytest.fixture
def data_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("FOURIERDG_DATA", str(tmp_path / "home"))
    return tmp_path / "home"


def test_pacs_gets_the_official_split_in_every_layout(
    external_data_directory, tmp_path, data_directory, server, monkeypatch
):
    """Uses synthetic images under all 9,991 real names."""
    monkeypatch.setattr(download, "PACS_LISTS_URL", server.url)
    lists = sorted((external_data_directory / "data" / "pacs-splits").glob("*.txt"))
    root = tmp_path / "copy"
    for line in (line for path in lists for line in path.read_text().splitlines()):
        write_image(root / "images", line.split()[0])
    with pytest.raises(fdg.InputError, match=r"official split lists could not be downloaded.*pacs-splits"):
        fdg.load_data(root)

    server.files |= {path.name: path.read_bytes() for path in lists}
    altered = fdg.load_data(root)  # PACS's names, counts and split, but other pixels
    assert (altered.name, altered.official) == ("copy", False)
    assert "don't have PACS's checksum" in altered.record_warnings[0]
    valid_samples = [sample for sample in altered.samples if not sample.path.endswith(PACS_CORRUPT_IMAGE)]
    fingerprints = altered.fingerprint, dataclasses.replace(altered, samples=valid_samples).fingerprint
    monkeypatch.setitem(BENCHMARKS, "pacs", dataclasses.replace(BENCHMARKS["pacs"], fingerprints=fingerprints))
    without_lists = fdg.load_data(root)
    assert without_lists.record_warnings == []
    assert (without_lists.name, without_lists.split, without_lists.official) == ("pacs", "official", True)
    assert count_splits(without_lists) == {
        "art_painting": (1840, 208, 2048),
        "cartoon": (2107, 237, 2344),
        "photo": (1499, 171, 1670),
        "sketch": (3531, 398, 3929),
    }
    (root / "splits").mkdir()
    for label_offset in (0, 1):
        for path in lists:
            lines = [
                f"{name} {int(label) - label_offset}\n" for name, label in map(str.split, path.read_text().splitlines())
            ]
            (root / "splits" / path.name).write_text("".join(lines))
        assert fdg.load_data(root).fingerprint == without_lists.fingerprint

    (root / "images" / PACS_CORRUPT_IMAGE).write_text("corrupt")
    dassl = fdg.load_data(root)
    assert dassl.official
    assert len(dassl.samples) == 9990
    assert any(PACS_CORRUPT_IMAGE in note for note in dassl.record_warnings)
    for path in root.glob("splits/*crossval*"):
        path.unlink()
    assert fdg.load_data(root.rename(tmp_path / "PACS")).name == "PACS-own"  # a generated split, so it is custom data


def write_vlcs_tree(root):
    for d, domain in enumerate(("CALTECH", "LABELME", "PASCAL", "SUN")):
        for seed, (split, count) in enumerate({"train": 3, "crossval": 1, "test": 2}.items()):
            write_images(root / domain, [split], "01234", count, 3 * d + seed)
            for path in list((root / domain / split).rglob("*.png")):
                path.rename(path.with_name(f"{split}{path.name}"))
            if split != "test":
                shutil.copytree(root / domain / split, root / domain / "full", dirs_exist_ok=True)
    return root


def test_other_benchmarks_are_recognised_by_their_domains(tmp_path):
    vlcs = fdg.load_data(write_vlcs_tree(tmp_path / "VLCS"))
    assert count_splits(vlcs)["pascal"] == (15, 5, 10)
    assert len(vlcs.samples) == 120
    assert vlcs.classes[:2] == ["bird", "car"]
    assert not vlcs.official
    assert vlcs.name == "VLCS-own"
    assert "differs from VLCS" in vlcs.notes[0]
    office = fdg.load_data(write_images(tmp_path / "office", ["Art", "Clipart", "Product", "Real World"]))
    assert count_splits(office)["real_world"] == (27, 3, 30)
    for domain in ("mnist", "mnist_m", "svhn", "syn"):
        write_images(tmp_path / "digits" / domain, ["train", "val"], "01", count=2)
    assert count_splits(fdg.load_data(tmp_path / "digits"))["svhn"] == (4, 4, 8)


@pytest.fixture
def small_vlcs(tmp_path, monkeypatch):
    """An archive of 120 images, and a function that gives VLCS those counts and the given sources."""

    def set_sources(*sources):
        benchmark = dataclasses.replace(
            BENCHMARKS["vlcs"], counts=dict.fromkeys(BENCHMARKS["vlcs"].counts, (15, 5, 10)), sources=sources
        )
        monkeypatch.setitem(BENCHMARKS, "vlcs", benchmark)

    return Path(shutil.make_archive(tmp_path / "vlcs", "zip", write_vlcs_tree(tmp_path / "VLCS"))), set_sources


def test_invalid_downloads_are_not_installed(server, data_directory, small_vlcs):
    archive, set_sources = small_vlcs
    server.files |= {"half": archive.read_bytes()[:9000], "page": b"<!DOCTYPE html>Sign in"}
    invalid_sources = [Source(server.url + name) for name in ("half", "page", "gone")]
    set_sources(*invalid_sources)
    with pytest.raises(
        fdg.InputError, match=rf"(?s)save it as {data_directory}/vlcs.zip.*not a complete.*web page.*404"
    ):
        fdg.load_data("vlcs")
    assert len(server.starts) == 3
    assert not list(data_directory.glob("downloads/*"))
    assert not (data_directory / "vlcs").exists()

    server.files["good"] = archive.read_bytes()
    set_sources(*invalid_sources, Source(server.url + "good", checksum=hash_directory(archive.with_name("VLCS"))))
    assert fdg.load_data("vlcs").official
    server.files.clear()
    assert summarize_dataset(fdg.load_data("vlcs"))["split"] == "official"


@pytest.fixture
def large_archive(server, small_vlcs):
    """A source whose archive takes several reads."""
    archive, set_sources = small_vlcs
    (archive.with_name("VLCS") / "padding.bin").write_bytes(os.urandom(3_000_000))
    server.files["large"] = Path(
        shutil.make_archive(archive.with_name("large"), "zip", archive.with_name("VLCS"))
    ).read_bytes()
    set_sources(Source(server.url + "large"))


def test_download_is_retried_while_it_makes_progress(server, data_directory, large_archive):
    server.faults = [{"status": 503}, *[{"max_bytes": 600_000}] * 20]
    assert fdg.load_data("vlcs").official
    resumed = [start for start in server.starts if start]
    assert len(resumed) >= 4
    assert resumed == sorted(set(resumed))


def test_download_resumes_in_a_later_call(server, data_directory, large_archive):
    server.faults = [{"max_bytes": 2_000_000}, {"status": 503}, {"status": 503}]
    with pytest.raises(fdg.InputError, match="503"):
        fdg.load_data("vlcs")
    [partial] = data_directory.glob("downloads/*")
    partial_size = partial.stat().st_size
    assert fdg.load_data("vlcs").official
    assert server.starts[-1] == partial_size > 1_000_000
    assert not list(data_directory.glob("downloads/*"))


def test_download_restarts_without_range_support(server, data_directory, large_archive):
    server.resumes = False
    server.faults = [{"max_bytes": 2_000_000}]
    assert fdg.load_data("vlcs").official


def test_google_drive_error_message_is_reported(server, data_directory, small_vlcs, monkeypatch):
    message = "Too many users have viewed or downloaded this file recently. " + "Please wait. " * 12 + "Up to 24 hours."
    server.files["quota"] = f'<html><p class="uc-error-subcaption">{message}</p></html>'.encode()
    session_get = requests.Session.get
    monkeypatch.setattr(
        requests.Session, "get", lambda self, _, **options: session_get(self, server.url + "quota", **options)
    )
    _, set_sources = small_vlcs
    set_sources(Source("https://drive.google.com/uc?id=fake"))
    with pytest.raises(fdg.InputError, match=message):
        fdg.load_data("vlcs")
    assert len(server.starts) == 1


def test_archive_with_wrong_counts_or_checksum_is_not_deleted(server, data_directory, small_vlcs):
    archive, set_sources = small_vlcs
    shutil.rmtree(archive.with_name("VLCS") / "SUN/test/0")
    fewer = Path(shutil.make_archive(archive.with_name("fewer"), "zip", archive.with_name("VLCS")))
    server.files |= {"fewer": fewer.read_bytes(), "other": archive.read_bytes()}
    set_sources(Source(server.url + "fewer"), Source(server.url + "other", checksum="0"))
    for _ in range(2):
        with pytest.raises(fdg.InputError, match=r"(?s)sun 28 instead of 30.*is kept as.*wrong checksum.*is kept as"):
            fdg.load_data("vlcs")
    assert len(server.starts) == 2
    assert {len(fdg.load_data(path).samples) for path in data_directory.glob("downloads/*")} == {118, 120}


def test_manually_downloaded_archive_is_used_and_its_edition_reported(data_directory, small_vlcs):
    archive, set_sources = small_vlcs
    set_sources()
    data_directory.mkdir()
    shutil.copy(archive, data_directory)
    vlcs = fdg.load_data("vlcs")
    [warning] = vlcs.record_warnings
    assert vlcs.official
    assert "no checksum" in warning
    assert "edition with a split of its own" in warning


def test_domainbed_vlcs_loads_as_custom_data(small_vlcs, tmp_path):
    _, set_sources = small_vlcs
    set_sources()
    write_tree(tmp_path / "bare/VLCS", "{d}/{c}/{i}.png", ["Caltech101", "LabelMe", "SUN09", "VOC2007"], "vwxyz")
    dataset = fdg.load_data(tmp_path / "bare/VLCS")
    assert (dataset.name, dataset.split, dataset.official) == ("VLCS-own", "drawn", False)
    assert count_splits(dataset)["sun"] == (25, 5, 30)
    assert dataset.record_warnings == [
        "not the complete VLCS with the papers' split, so results are not comparable with theirs"
    ]


def test_office_home_credits_are_not_a_label_table(tmp_path):
    names = write_tree(tmp_path, "{d}/{c}/{i}.png", ["Art", "Clipart", "Product", "Real World"])
    (tmp_path / "ImageInfo.csv").write_text("\n".join(f"{name},site{index % 3}" for index, name in enumerate(names)))
    (tmp_path / "imagelist.txt").write_text("\n".join(names))
    assert count_splits(fdg.load_data(tmp_path))["real_world"] == (10, 2, 12)
