"""A dataset loads correctly or is rejected, in every layout, with wrappers, unrelated files and unusual names."""

import csv
import itertools
import shutil
import tempfile
import unicodedata
from pathlib import Path

from hypothesis import given, settings
from hypothesis import strategies as st
from trees import write_image, write_lines

import fourierdg as fdg

DIRECTORY_LAYOUTS = [
    "{d}/{c}/{f}",
    "{d}/images/{c}/{f}",
    "{d}/{s}/{c}/{f}",
    "{s}/{d}/{c}/{f}",
    "{d}/{s}/images/{c}/{f}",
]
LAYOUTS = [*DIRECTORY_LAYOUTS, "lists", "table"]
ORDINARY = ["Real World", "café", "画像", "a,b", "it's", "v1.2", "0", "10", "#1", "x_y", "[x]", "50%", "cat.jpg", "=1"]
MISLEADING = ["train", "test", "val", "full", "images", "data", "test_tube", "bullet train", "splits"]
UNRELATED_FILES = [
    ".DS_Store",
    "Thumbs.db",
    "README.md",
    "._1.png",
    "__MACOSX/a/1.png",
    ".ipynb_checkpoints/1.png",
    "notes.txt",
]

NAME = st.sampled_from(ORDINARY + MISLEADING)
NAMES = st.lists(NAME, min_size=2, max_size=3, unique=True)


def write_layout(root, layout, domains, classes, normalize):
    """Returns each image's name with its domain, class and split."""
    expected = set()
    rows = []
    for d, c, i in itertools.product(domains, classes, range(2)):
        split = ("train", "val")[i]
        file = f"{domains.index(d)}{classes.index(c)} é{i}.png"
        pattern = {"lists": "kfold/{d}/{c}/{f}", "table": f"batch{i}/slide{len(rows) % 3}/{{f}}"}.get(layout, layout)
        path = pattern.format(d=d, c=c, s=split, f=file)
        write_image(root, normalize(path), content=file)
        rows.append((path, c, d, split))
        expected.add((file, d, c, split))
    if layout == "table":
        with (root / "labels.csv").open("w", encoding="utf-8-sig", newline="") as file:
            csv.writer(file).writerows([("path", "label", "domain", "split"), *rows])
    if layout == "lists":
        for domain, split in {row[2:] for row in rows}:
            lines = [f"{path[6:]} {classes.index(c) + 1}" for path, c, *rest in rows if rest == [domain, split]]
            write_lines(root, normalize(f"splits/{domain}_{split}.txt"), lines)
    return expected


@settings(max_examples=40)
@given(
    domains=NAMES,
    classes=NAMES,
    wrappers=st.lists(NAME, max_size=2),
    unrelated_files=st.lists(st.tuples(st.integers(0, 99), st.sampled_from(UNRELATED_FILES)), max_size=4),
    unicode_form=st.sampled_from(["NFC", "NFD"]),
    archive=st.sampled_from([None, "zip", "gztar"]),
)
def test_every_layout_loads_identically_or_is_rejected(
    domains, classes, wrappers, unrelated_files, unicode_form, archive
):
    for layout in LAYOUTS:
        with tempfile.TemporaryDirectory() as directory:
            root = Path(directory, "set")
            expected = write_layout(
                root.joinpath(*wrappers),
                layout,
                domains,
                classes,
                lambda text: unicodedata.normalize(unicode_form, text),
            )
            directories = [root, *sorted(path for path in root.rglob("*") if path.is_dir())]
            for index, file in unrelated_files:
                write_lines(directories[index % len(directories)], file, ["litter"])
            try:
                samples = fdg.load_data(shutil.make_archive(root, archive, root) if archive else root).samples
            except fdg.InputError as error:
                assert set(domains + classes) & set(MISLEADING), f"{layout}: {error}"
                assert directory in str(error) or "unpacked" in str(error)
                continue
            actual = {(unicodedata.normalize("NFC", Path(s.path).name), *s[1:]) for s in samples}
            if layout in DIRECTORY_LAYOUTS[:2]:  # these specify no split, so one is generated
                actual = {entry[:3] for entry in actual}
                expected = {entry[:3] for entry in expected}
            assert actual == expected, layout
            assert len(samples) == len(expected), layout
