"""Realistic layouts load correctly or are rejected, both from a directory and from an archive."""

import json
import shutil
import stat
import zipfile

import pytest
from conftest import run_command
from PIL import Image
from trees import CLASSES, DOMAINS, write_image, write_lines, write_tree

import fourierdg as fdg
from fourierdg.data.summary import build_overview_table, create_contact_sheet, summarize_dataset

PLAIN = "{d}/{c}/{i}.png"


@pytest.fixture
def root(tmp_path):
    return tmp_path / "set"


def get_directory_and_archive(root):
    return root, shutil.make_archive(root, "zip", root.parent, root.name)


def write_table_layout(root, header="path,label,domain", name="index.csv", row="{path},{label},{site}"):
    """Write a table of labels, beside directories that look like <domain>/<class> and are not."""
    names = write_tree(root, "{d}/{c}/{d}-{c}-{i}.png", ["batch1", "batch2", "batch3"], ["left", "right"])
    rows = [
        row.format(
            path=path,
            file=path.split("/")[-1],
            stem=path.split("/")[-1][:-4],
            label=CLASSES[index % 2],
            site=DOMAINS[index % 3],
        )
        for index, path in enumerate(names)
    ]
    write_lines(root, name, [header, *rows])


def write_lists(root, directory, classes=CLASSES, domains=DOMAINS, prefix=""):
    for d in domains:
        lines = [f"{prefix}{d}/{c}/{i}.png {label}" for label, c in enumerate(classes) for i in range(6)]
        write_lines(root, f"{directory.format(d=d)}/{d}_train.txt", lines)


def with_extra_images(*names):
    return lambda root: [write_tree(root, PLAIN), *(write_image(root, name) for name in names)]


def with_table(name, row, *header):
    return lambda root: write_lines(
        root, name, [*header, *(row(index, path) for index, path in enumerate(write_tree(root, PLAIN)))]
    )


ACCEPTED = {
    "images in each domain": lambda root: write_tree(root, "{d}/images/{c}/{i}.png"),
    "images in one domain": lambda root: [
        write_tree(root, PLAIN, DOMAINS[:2]),
        write_tree(root, "{d}/Images/{c}/{i}.png", DOMAINS[2:]),
    ],
    "each domain extracted into itself": lambda root: write_tree(root, "{d}/{d}/{c}/{i}.png"),
    "images in each split": lambda root: write_tree(root, "{d}/train/images/{c}/{i}.png"),
    "splits in images": lambda root: write_tree(root, "{d}/images/train/{c}/{i}.png"),
    "a class with a subdirectory": lambda root: [
        write_tree(root, PLAIN, count=5),
        write_tree(root, "{d}/{c}/more/{i}.png", count=1),
    ],
    "images outside class directories": with_extra_images("cover.png", "east/stray.png"),
    "more unlabelled than labelled": with_extra_images(*(f"pool/{i}.png" for i in range(99))),
    "unlabelled in a domain": with_extra_images("east/unlabeled/1.png", "north/Unlabelled_images/2.png"),
    "an unlabelled tree": lambda root: [
        write_tree(root, "labeled/" + PLAIN),
        write_tree(root, "unlabeled/{d}/{i}.png"),
    ],
    "an unlabelled test directory": lambda root: [
        write_tree(root, "{d}/train/{c}/{i}.png"),
        write_tree(root, "{d}/test/{i}.png"),
    ],
    "raw files beside their JPEGs": lambda root: [
        write_tree(root, "{d}/{c}/{i}.JPG"),
        write_tree(root, "{d}/{c}/{i}.ARW"),
    ],
    "a table that overrides the directories": write_table_layout,
    "Hugging Face's table": lambda root: write_table_layout(root, "file_name,label,domain", "metadata.csv"),
    "a table and a copy of it": lambda root: [
        write_table_layout(root),
        shutil.copy(root / "index.csv", root / "copy.csv"),
    ],
    "checksums": with_table("sums.csv", lambda index, path: f"{path},{index:x}"),
    "a log": lambda root: [write_tree(root, PLAIN), write_lines(root, "log.csv", [f"{i},{i % 2}" for i in range(6)])],
    "a list that repeats the directories": with_table("all.txt", lambda _, path: f"{path} {int('hat' in path)}"),
    "lists in each domain": lambda root: [write_tree(root, PLAIN), write_lists(root, "{d}")],
    "the same lists twice": lambda root: [
        write_tree(root, PLAIN),
        write_lists(root, "one"),
        write_lists(root, "two", prefix="/far/"),
    ],
    "another dataset's lists": lambda root: [
        write_tree(root, "{d}/{c}/{i}.png"),
        write_lists(root, "lists"),
        write_lines(root, "lists/sun_train.txt", ["sun/bird/a.jpg 0"]),
    ],
    "lists that name one of two trees": lambda root: [
        write_tree(root, "a/" + PLAIN),
        write_tree(root, "b/" + PLAIN),
        write_lists(root, ".", prefix="b/"),
    ],
    "lists and unlabelled images": lambda root: [
        write_tree(root, "a/" + PLAIN),
        write_tree(root, "pool/{i}.png"),
        write_lists(root, "."),
    ],
}


@pytest.mark.parametrize("case", ACCEPTED)
def test_common_layouts_load(root, case):
    ACCEPTED[case](root)
    directory, archive = map(fdg.load_data, get_directory_and_archive(root))
    assert (directory.domains, directory.classes, len(directory.samples)) == (DOMAINS, CLASSES, 36)
    assert (archive.fingerprint, archive.name) == (directory.fingerprint, directory.name)


def with_classes(*names, pattern=PLAIN):
    return lambda root: write_tree(root, pattern, classes=names)


def with_copied_directory(source, target):
    def write_files(root):
        write_tree(root, "{d}/train/{c}/{i}.png")
        write_tree(root, "{d}/val/{c}/{i}.png")
        shutil.copytree(root / source, root / target, dirs_exist_ok=True)

    return write_files


REJECTED = [
    ("names of splits", with_classes("train", "test")),
    ("names of splits", with_classes("train_images", "test_images")),
    ("names of splits", with_classes("Train2017", "valSet")),
    ("names of splits", with_classes("train", "val", "extra")),
    ("names of splits", lambda root: write_tree(root, PLAIN, ["train_set", "test_set"])),
    ("tiles would be the only domain", lambda root: write_tree(root, "tiles/{c}/{i}.png")),
    ("would be the only domain", lambda root: write_tree(root, "{d}/{c}/{i}.png", ["train", "val"])),
    (
        "east/cup/0.png has a class",
        lambda root: [write_tree(root, "{d}/train/{c}/{i}.png"), write_image(root, "east/cup/0.png")],
    ),
    (
        "val/cup/0.png has a class",
        lambda root: [write_tree(root, "train/" + PLAIN), write_tree(root, "val/{c}/{i}.png")],
    ),
    (
        "east/more/cup/0.png has a class",
        lambda root: [write_tree(root, "{d}/images/{c}/{i}.png"), write_image(root, "east/more/cup/0.png")],
    ),
    ("only one class", with_classes("images")),
    (r"share no class.*\(reports\)", with_extra_images("reports/local/contact-sheet.png")),
    ("reports/local/figures", with_extra_images("reports/local/figures/table.png")),
    ("east/reports/local", with_extra_images("east/reports/local/sheet.png")),
    ("unzipped/east", lambda root: [write_tree(root, PLAIN), write_tree(root, "unzipped/" + PLAIN)]),
    ("unzipped/east", lambda root: [write_tree(root, PLAIN), write_tree(root, "unzipped/" + PLAIN, ["east"])]),
    ("backup", lambda root: [write_tree(root, PLAIN), write_tree(root, "{d}/backup/{c}/{i}.png", count=1)]),
    ("share no class", lambda root: [write_tree(root, PLAIN), write_tree(root, PLAIN, ["x", "y"], ["u", "v"])]),
    (
        r"(?s)inside it \(2\).*/large\n.*/small/v2$",
        lambda root: [write_tree(root, "large/" + PLAIN), write_tree(root, "small/v2/" + PLAIN)],
    ),
    (
        r"(?s)several directories of lists.*/all\n.*/few$",
        lambda root: [write_tree(root, PLAIN), write_lists(root, "all"), write_lists(root, "few", ["hat"])],
    ),
    (
        r"(?s)match several.*/a\n.*/b$",
        lambda root: [write_tree(root, "a/" + PLAIN), write_tree(root, "b/" + PLAIN), write_lists(root, ".")],
    ),
    (r"(?s)missing.*east_train", lambda root: [write_tree(root, PLAIN, DOMAINS[1:]), write_lists(root, ".")]),
    (r"(?s)unsupported form.*index.csv", lambda root: write_table_layout(root, "tile,tumour,hospital")),
    (r"(?s)unsupported form.*index.csv", lambda root: write_table_layout(root, "id;y", row="{stem};{label}")),
    (r"(?s)unsupported form.*index.csv", lambda root: write_table_layout(root, "tumour,centre", row="{label},{site}")),
    (r"(?s)unsupported form.*m.csv", with_table("m.csv", lambda _, path: f"{path},{path[:4]}", "file_name,label")),
    (r"(?s)unsupported form.*a.txt", lambda root: write_table_layout(root, "", "a.txt", "{path} {label}")),
    (
        r"(?s)unsupported form.*m.jsonl",
        lambda root: write_table_layout(root, "", "m.jsonl", '{{"file": "{file}", "y": "{label}"}}'),
    ),
    (r"(?s)unsupported form.*m.json", lambda root: write_table_layout(root, "{", "m.json", '"{path}": "{label}",')),
    (
        r"(?s)unsupported form.*labels.xlsx",
        lambda root: [write_tree(root, PLAIN), write_lines(root, "labels.xlsx", ["PK"])],
    ),
    (r"(?s)unsupported form.*val.txt", lambda root: write_lines(root, "val.txt", write_tree(root, PLAIN)[::6])),
    (
        r"(?s)several sources.*index.csv.*new.csv",
        lambda root: [write_table_layout(root), write_table_layout(root, "path,domain,label", "new.csv")],
    ),
    ("parquet format, which is not supported", lambda root: write_lines(root, "data/train-0.parquet", ["PAR1"])),
    (
        "h5 format, which is not supported",
        lambda root: [write_lines(root, "east.h5", ["x"]), write_image(root, "teaser.png")],
    ),
    ("archives inside it", lambda root: write_lines(root, "east.zip", ["PK"])),
    ("copies of training images", with_copied_directory("east/train", "east/val")),
    ("copies of training images", with_copied_directory("east/train/cup", "north/val/cup")),
    (
        "copies of training images",
        lambda root: [write_image(root, name + " (1).png", name) for name in write_tree(root, PLAIN)],
    ),
]


@pytest.mark.parametrize(("message", "write_files"), REJECTED)
def test_ambiguous_layouts_are_rejected(root, message, write_files):
    write_files(root)
    for path in get_directory_and_archive(root):
        with pytest.raises(fdg.InputError, match=message):
            fdg.load_data(path)


@pytest.mark.parametrize("pattern", [PLAIN, "{d}/train/{c}/{i}.png", "train/{d}/{c}/{i}.png"])
def test_class_may_be_named_train(root, pattern):
    write_tree(root, pattern, classes=["bus", "train"])
    write_tree(root, pattern.replace("train", "val"), classes=["bus", "train"])
    assert fdg.load_data(root).classes == ["bus", "train"]


def test_manifest_without_splits_uses_split_directories(root):
    names = write_tree(root, "{d}/train/{c}/{i}.png") + write_tree(root, "{d}/val/{c}/{i}.png")
    expected = fdg.load_data(root).fingerprint
    write_lines(
        root,
        "labels.csv",
        ["path,label,domain", *(f"{name},{name.split('/')[2]},{name.split('/')[0]}" for name in names)],
    )
    assert fdg.load_data(root).fingerprint == expected


def test_list_directory_is_selected_by_its_path(root):
    write_tree(root, "images/" + PLAIN, classes=["cup", "hat", "pen"])
    write_lists(root, "splits/all", ["cup", "hat", "pen"])
    write_lists(root, "splits/few", ["hat", "pen"])
    assert fdg.load_data(root / "splits/few").classes == ["hat", "pen"]


def test_zip_links_must_stay_inside_the_archive(root, tmp_path):
    write_tree(root, PLAIN)
    for name, target in {"inside": "0.png", "outside": "../../../../escape"}.items():
        with zipfile.ZipFile(shutil.make_archive(tmp_path / name, "zip", root), "a") as archive:
            link = zipfile.ZipInfo("east/cup/link.png")
            link.external_attr = (stat.S_IFLNK | 0o777) << 16
            archive.writestr(link, target)
    (root / "east/cup/link.png").symlink_to("0.png")
    assert fdg.load_data(tmp_path / "inside.zip").fingerprint == fdg.load_data(root).fingerprint
    with pytest.raises(fdg.InputError, match="links that lead outside"):
        fdg.load_data(tmp_path / "outside.zip")


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.hdf5", b"\x89HDF", "hdf5 format.*fdg.load_data"),
        ("a.parquet", b"PAR1", "parquet format"),
        ("a.bin", b"PAR1", "not a complete zip or tar"),
        ("a.npz", b"PK", "npz format"),
        ("a.jsonl", b"{}", "jsonl format"),
        ("a.7z", b"7z", "not a complete zip or tar"),
        ("a.zip", b"PK", "not a complete zip"),
    ],
)
def test_unsupported_file_formats_are_rejected(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(fdg.InputError, match=message):
        fdg.load_data(tmp_path / name)


def test_validation_leak_is_detected_by_link_or_by_pixels(root):
    names = write_tree(root, "{d}/train/{c}/{i}.png")
    link = root / "east/val"
    link.symlink_to("train")
    with pytest.raises(fdg.InputError, match="copies of training images"):
        fdg.load_data(root)
    link.unlink()
    for name in names:
        copy = root / name.replace("train", "val").replace(".png", "x.bmp")
        copy.parent.mkdir(parents=True, exist_ok=True)
        Image.open(root / name).save(copy)
    with pytest.raises(fdg.InputError, match="copies of training images"):
        fdg.load_data(root).pixels(16)


def test_minor_leaks_are_reported(root):
    write_tree(root, "{d}/train/{c}/{i}.png")
    write_tree(root, "{d}/val/{c}/{i}.png")
    write_image(root, "east/val/cup/same.png", content="east/train/cup/0.png")
    Image.open(root / "north/train/cup/0.png").save(root / "north/train/hat/same.bmp")
    dataset = fdg.load_data(root)
    dataset.pixels(16)
    assert dataset.record_warnings == [
        "validation images that are identical to a training image: 1",
        "images that have two labels: 1",
    ]
    assert "hat/same.bmp" in dataset.notes[-1]


def test_load_logs_the_detected_layout(root, capsys):
    write_table_layout(root)
    fdg.load_data(root)
    assert capsys.readouterr().err == (
        "set: from its table index.csv, 3 domains (east, north, south), 2 classes (cup, hat) and a fixed 90/10 split\n"
    )


def test_long_error_list_is_written_to_a_file(root):
    write_tree(root, PLAIN)
    write_lines(root, "east_train.txt", [f"east/cup/{i}.png 0" for i in range(5000)])
    with pytest.raises(fdg.InputError, match=r"missing.*\(4994\)") as caught:
        fdg.load_data(root)
    assert len(str(caught.value).splitlines()) == 22
    assert len((root / str(caught.value).split("listed in ")[1]).read_text().splitlines()) == 4994


def test_large_dataset_has_an_abridged_table_and_contact_sheet(root):
    write_tree(root, PLAIN, "ab", [f"k{index}" for index in range(150)], count=1)
    dataset = fdg.load_data(root)
    assert len(build_overview_table(dataset).rows) == 2
    assert len(summarize_dataset(dataset)["by_class"]["a"]) == 150
    assert create_contact_sheet(dataset).width < 1300


def test_names_that_are_not_utf8(tmp_path, output_directory):
    root = tmp_path / "caf\udce9"
    write_tree(root, "\udce9/{d}/{c}/\udce9{i}.png")
    write_lines(root, "r\udce9sum\udce9.md", ["x"])
    assert list(json.loads(run_command("data", root, "--json", "--out", output_directory).stdout)["domains"]) == DOMAINS
    write_image(root, "\udce9/east/caf\udce9/1.png")
    with pytest.raises(fdg.InputError, match=r"(?s)not valid UTF-8.*caf\\xe9"):
        fdg.load_data(root)


@pytest.mark.parametrize(("copy_count", "is_rejected"), [(3, False), (4, True)])
def test_leak_of_over_a_quarter_of_validation_is_rejected(root, copy_count, is_rejected):
    write_tree(root, "{d}/train/{c}/{i}.png")
    for name in write_tree(root, "{d}/val/{c}/{i}.png")[:copy_count]:
        write_image(root, name, content=name.replace("val", "train"))
    if is_rejected:
        with pytest.raises(fdg.InputError, match=r"copies of training images.*\(4\)"):
            fdg.load_data(root)
    else:
        assert fdg.load_data(root).record_warnings == ["validation images that are identical to a training image: 3"]
