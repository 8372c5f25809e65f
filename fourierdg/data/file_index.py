"""A sorted, recursive listing of a directory, with images apart from other files."""

import os
import unicodedata
from collections.abc import Collection
from dataclasses import dataclass, field
from pathlib import Path

from fourierdg.data.images import IMAGE_SUFFIXES, RAW_SUFFIXES, get_suffix
from fourierdg.errors import InputError

_IGNORED_NAMES = {"__macosx", "thumbs.db", "desktop.ini", ".ds_store", ".ipynb_checkpoints", ".git", "@eadir"}

PathComponents = tuple[str, ...]  # a relative path, like `Path.parts`


@dataclass
class FileIndex:
    """The entries below `root`, without operating systems' metadata files."""

    root: Path
    images: list[PathComponents] = field(default_factory=list)
    others: list[PathComponents] = field(default_factory=list)
    directories: list[PathComponents] = field(default_factory=list)

    def get_path(self, parts: PathComponents) -> str:
        return os.sep.join((str(self.root).rstrip(os.sep), *parts))  # noqa: PTH118 (ten times as fast as a Path)


def normalize_unicode(text: str) -> str:
    """The NFC form. macOS stores file names decomposed."""
    return unicodedata.normalize("NFC", text)


def split_path(text: str) -> PathComponents:
    """The normalized components of a POSIX or Windows path."""
    return tuple(name for name in normalize_unicode(text).replace("\\", "/").split("/") if name not in ("", "."))


def find_common_directory(images: Collection[PathComponents]) -> PathComponents:
    """The deepest directory that contains all of `images`."""
    common = min(parts[:-1] for parts in images)
    last = max(parts[:-1] for parts in images)
    while last[: len(common)] != common:
        common = common[:-1]
    return common


def index_directory(root: Path) -> FileIndex:
    """List `root` recursively. Symbolic links are followed, unless they lead to an ancestor."""
    tree = FileIndex(root)

    def visit_directory(directory: PathComponents, ancestors: set[Path]) -> None:
        entries = sorted(os.scandir(tree.get_path(directory) + os.sep), key=lambda entry: entry.name)
        names = {entry.name.lower() for entry in entries}
        for entry in entries:
            name = entry.name.lower()
            parts = (*directory, entry.name)
            if name in _IGNORED_NAMES or name.startswith("._"):
                continue
            if name.startswith("."):
                tree.others.append(parts)
            elif entry.is_symlink() and not Path(entry.path).exists():
                raise InputError(f"{entry.path} is a broken symbolic link")
            elif entry.is_file():
                suffix = get_suffix(name)
                is_raw_of_jpeg = suffix in RAW_SUFFIXES and name.replace(suffix, ".jpg") in names
                files = tree.images if suffix in IMAGE_SUFFIXES and not is_raw_of_jpeg else tree.others
                files.append(parts)
            elif entry.is_dir() and (resolved := Path(entry.path).resolve()) not in ancestors:
                tree.directories.append(parts)
                visit_directory(parts, ancestors | {resolved})

    try:
        visit_directory((), {root.resolve(), *root.resolve().parents})
    except OSError as error:
        raise InputError(f"{error.filename} can't be listed: {error.strerror}") from None
    return tree
