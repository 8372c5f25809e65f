"""Every layout gives the same dataset, and every invalid input a specific error."""

import io
import os
import re
import shutil
import tarfile
import zipfile

import pytest

import fourierdg as fdg
from fourierdg.data.summary import summarize_dataset

CLASSES = ["cat", "dog", "eel"]


def list_samples(dataset):
    return [(os.path.basename(s.path), s.domain, s.label, s.split) for s in dataset.samples]  # noqa: PTH119


def write_lists(root, first_label=0, prefix="", newline="\n", encoding="utf-8"):
    for domain in "abc":
        for split, indices in {"train": range(8), "val": range(8, 10), "test": range(10)}.items():
            lines = [
                f"{prefix}{domain}/{name}/{index}.png {first_label + label}"
                for label, name in enumerate(CLASSES)
                for index in indices
            ]
            text = "\n".join([*lines, ""])
            (root / f"{domain}_{split}.txt").write_text(
                text.replace("/", "\\") if "\\" in prefix else text, encoding, newline=newline
            )


def create_csv_rows():
    return [
        [f"{domain}/{name}/{index}.png", name, domain] for domain in "abc" for name in CLASSES for index in range(10)
    ]


def test_generated_split_is_stratified_and_deterministic(tiny_dataset_directory):
    dataset = fdg.load_data(tiny_dataset_directory)
    assert summarize_dataset(dataset)["domains"] == {domain: {"train": 27, "val": 3, "test": 30} for domain in "abc"}
    assert {name for name, *_, split in list_samples(dataset) if split == "val"} == {"9.png"}


@pytest.mark.parametrize("archive_format", ["zip", "gztar"])
def test_archives_system_files_wrappers_and_links(tiny_dataset_directory, tmp_path, archive_format):
    root = shutil.copytree(tiny_dataset_directory, tmp_path / "outer" / "my set")
    for unrelated_file in [
        ".DS_Store",
        "a/cat/._1.png",
        "a/cat/Thumbs.db",
        "README.md",
        "../__MACOSX/a/cat/1.png",
        "a/cat/.ipynb_checkpoints/1.png",
    ]:
        (root / unrelated_file).parent.mkdir(parents=True, exist_ok=True)
        (root / unrelated_file).write_text("no image")
    archive = shutil.make_archive(tmp_path / "set", archive_format, root.parent)
    shutil.rmtree(root / "b")
    (root / "b").symlink_to(tiny_dataset_directory / "b")
    (root / "a" / "loop").symlink_to(root)
    before = sorted(root.rglob("*"))
    assert {fdg.load_data(path).fingerprint for path in (tiny_dataset_directory, root, root.parent, archive)} == {
        fdg.load_data(tiny_dataset_directory).fingerprint
    }
    assert "README.md" in fdg.load_data(root).notes[0]
    assert sorted(root.rglob("*")) == before


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"first_label": 1},
        {"prefix": "/home/some one/data/"},
        {"prefix": "D:\\data\\", "newline": "\r\n", "encoding": "utf-8-sig"},
    ],
)
def test_lists_match_split_directories(mutable_dataset_directory, tmp_path, options):
    write_lists(mutable_dataset_directory, **options)
    for path in mutable_dataset_directory.rglob("*.png"):
        domain, name = path.parts[-3:-1]
        for split in ["train" if int(path.stem) < 8 else "valid", "test"]:
            for directory in (tmp_path / "one" / domain / split / name, tmp_path / "two" / split / domain / name):
                directory.mkdir(parents=True, exist_ok=True)
                shutil.copy(path, directory)
    datasets = [fdg.load_data(path) for path in (mutable_dataset_directory, tmp_path / "one", tmp_path / "two")]
    assert summarize_dataset(datasets[0])["domains"]["a"] == {"train": 24, "val": 6, "test": 30}
    assert datasets[0].classes == CLASSES
    assert len({dataset.fingerprint for dataset in datasets}) == 1


def test_lists_without_validation_hold_it_out_from_training(mutable_dataset_directory):
    write_lists(mutable_dataset_directory)
    for path in mutable_dataset_directory.glob("*_val.txt"):
        path.unlink()
    assert summarize_dataset(fdg.load_data(mutable_dataset_directory))["domains"]["a"] == {
        "train": 21,
        "val": 3,
        "test": 30,
    }


@pytest.mark.parametrize(
    ("head", "separator", "newline", "slash"),
    [
        ("path,label,domain", ",", "\n", "/"),
        ("\ufeffPath;LABEL;Domain", ";", "\r\n\r\n", "\\"),
        ("My labels\n\n path \tlabel\tdomain\t\n\t\t", "\t", "\n", "/"),
    ],
)
def test_csv_dialects(mutable_dataset_directory, tiny_dataset_directory, head, separator, newline, slash):
    (mutable_dataset_directory / "labels.csv").write_text(
        newline.join([head, *(separator.join(row).replace("/", slash) for row in create_csv_rows())]),
        newline="",
    )
    assert (
        fdg.load_data(mutable_dataset_directory / "labels.csv").fingerprint
        == fdg.load_data(tiny_dataset_directory).fingerprint
    )


def test_every_invalid_csv_row_is_reported(mutable_dataset_directory):
    rows = [
        "path,label,domain,split",
        "a/cat/0.png,cat\0,a,",
        "a/cat/1.png,,a,",
        "a/cat/2.png,cat,a,dev",
        "gone.png,cat,a,",
    ]
    (mutable_dataset_directory / "labels.csv").write_text("\n".join(rows))
    with pytest.raises(
        fdg.InputError, match=r"(?s)2: a control.*3: no label.*4: unknown split.*5: gone.png is missing"
    ):
        fdg.load_data(mutable_dataset_directory / "labels.csv")


def test_missing_class_does_not_shift_labels(mutable_dataset_directory):
    shutil.rmtree(mutable_dataset_directory / "b" / "cat")
    dataset = fdg.load_data(mutable_dataset_directory)
    assert set(dataset.labels[dataset.get_indices("b", "test")]) == {1, 2}
    assert "b/cat" in dataset.notes[0]


def append_text(path, text):
    path.write_text(path.read_text() + text)


INVALID_EDITS = {
    r"(?s)can't be read \(2\).*a/cat/1.png.*b/dog/2.png": lambda root: [
        (root / "a/cat/1.png").write_text("<html>"),
        (root / "b/dog/2.png").write_bytes((root / "b/dog/2.png").read_bytes()[:200]),
    ],
    r"(?s)letter case.*'Dog'": lambda root: (root / "b/dog").rename(root / "b/Dog"),
    r"(?s)no image.*own/d": lambda root: (root / "d/cat").mkdir(parents=True),
    r"broken symbolic link": lambda root: (root / "a/cat/gone.png").symlink_to(root / "nowhere"),
    r"(?s)missing.*a_train.txt, line 2: a/cat/1.png": lambda root: [write_lists(root), (root / "a/cat/1.png").unlink()],
    r"(?s)contradict.*a_val.txt, line 7": lambda root: [
        write_lists(root),
        append_text(root / "a_val.txt", "a/cat/9.png 2\n"),
    ],
    r"(?s)both the training and the validation.*a/cat/0.png": lambda root: [
        write_lists(root),
        append_text(root / "a_val.txt", "a/cat/0.png 0\n"),
    ],
    r"a_test.txt is not UTF-8": lambda root: write_lists(root, encoding="utf-16"),
}


@pytest.mark.parametrize("message", INVALID_EDITS)
def test_invalid_data_is_reported(mutable_dataset_directory, message):
    INVALID_EDITS[message](mutable_dataset_directory)
    with pytest.raises(fdg.InputError, match=message):
        fdg.load_data(mutable_dataset_directory).pixels(16)


def test_single_domain_is_rejected(tiny_dataset_directory):
    assert fdg.load_data(tiny_dataset_directory / "a" / "..").domains == ["a", "b", "c"]
    with pytest.raises(fdg.InputError, match="expected <domain>/<class>/<image>"):
        fdg.load_data(tiny_dataset_directory / "a")


def test_unsafe_and_truncated_archives_are_rejected(tiny_dataset_directory, tmp_path):
    with zipfile.ZipFile(tmp_path / "up.zip", "w") as archive:
        archive.writestr("../../escaped.png", "x")
    with tarfile.open(tmp_path / "link.tar", "w") as archive:
        link = tarfile.TarInfo("a")
        link.type = tarfile.SYMTYPE
        link.linkname = str(tmp_path)
        archive.addfile(link)
        archive.addfile(tarfile.TarInfo("a/escaped.png"), io.BytesIO())
    tar_path = shutil.make_archive(tmp_path / "cut", "tar", tiny_dataset_directory)
    with tarfile.open(tar_path) as archive:
        boundary = archive.getmembers()[-5].offset
    os.truncate(tar_path, boundary)
    for name, message in {
        "up.zip": "outside its directory",
        "link.tar": "can't be extracted",
        "cut.tar": "truncated",
    }.items():
        with pytest.raises(fdg.InputError, match=message):
            fdg.load_data(tmp_path / name)
    assert not list(tmp_path.parent.rglob("escaped.png"))


def test_identical_images_are_reported(mutable_dataset_directory, output_directory):
    shutil.copy(mutable_dataset_directory / "a/cat/1.png", mutable_dataset_directory / "c/cat/copy.png")
    assert [len(group) for group in summarize_dataset(fdg.load_data(mutable_dataset_directory))["identical"]] == [2]
    record = fdg.train(
        mutable_dataset_directory, target="c", backbone="convnet", epochs=1, batch_size=8, out=output_directory
    )
    assert record.notes == ["1 target images are identical to a source image"]


@pytest.mark.parametrize("encoding", ["utf-8", "shift_jis"])
def test_zip_names_without_the_utf8_flag(tiny_dataset_directory, tmp_path, encoding):
    name = "画像".encode(encoding)
    root = shutil.copytree(tiny_dataset_directory, tmp_path / "set")
    (root / "a").rename(root / ("x" * len(name)))
    shutil.make_archive(root, "zip", root)
    archive = tmp_path / "set.zip"
    archive.write_bytes(archive.read_bytes().replace(b"x" * len(name) + b"/", name + b"/"))
    with zipfile.ZipFile(archive) as zip_file:
        header_offsets = [member.header_offset for member in zip_file.infolist()]
    data = bytearray(archive.read_bytes())
    for offset in header_offsets:
        data[offset + 7] = 0  # the high byte of the flags
    archive.write_bytes(re.sub(rb"(?s)(PK\x01\x02.{5}).", rb"\1\0", data))
    if encoding == "utf-8":
        assert fdg.load_data(archive).domains == ["b", "c", "画像"]
    else:
        with pytest.raises(fdg.InputError, match="not UTF-8"):
            fdg.load_data(archive)


def test_zip_with_an_accented_directory_name(mutable_dataset_directory, tmp_path):
    (mutable_dataset_directory / "c").rename(mutable_dataset_directory / "café")
    archive = shutil.make_archive(tmp_path / "set", "zip", mutable_dataset_directory)
    assert fdg.load_data(archive).domains == ["a", "b", "café"]
