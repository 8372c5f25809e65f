"""Infers domains, splits and classes from directory names. docs/data.md gives the rules."""

import re
from collections import defaultdict
from collections.abc import Iterator

from fourierdg.data.file_index import FileIndex, PathComponents, find_common_directory, normalize_unicode
from fourierdg.data.labels import SPLITS, Sample, find_label_error
from fourierdg.errors import InputError
from fourierdg.validation import raise_if_any

_UNLABELLED = re.compile(r"(un|no|non)[_ -]?label(l?ed|s)?([_ -].*)?", re.IGNORECASE)


def _group_by_directory(images: list[PathComponents], depth: int) -> dict[str, list[PathComponents]]:
    """Group `images` by their directory's name at `depth`, without directories such as `unlabelled`."""
    groups = defaultdict(list)
    for parts in images:
        if len(parts) > depth + 1:
            groups[parts[depth]].append(parts)
    return {name: group for name, group in groups.items() if not _UNLABELLED.fullmatch(name)}


class _Layout:
    """One interpretation of the directories above `images`. `error` is empty if it is plausible."""

    def __init__(self, tree: FileIndex, images: list[PathComponents]) -> None:
        self.tree = tree
        self.samples: dict[PathComponents, Sample] = {}
        self.nested: set[PathComponents] = set()  # the images in a subdirectory of their class's directory
        self._add_samples(images, 0, "", "")
        self.error = self._find_error(images) or find_label_error(list(self.samples.values()))

    def _add_samples(self, images: list[PathComponents], depth: int, domain: str, split: str) -> None:
        """Classify the directories at `depth`. `domain` and `split` are empty unless an ancestor has set them."""
        groups = _group_by_directory(images, depth)
        nested_counts = {name: sum(len(parts) > depth + 2 for parts in group) for name, group in groups.items()}
        parents = [name for name in groups if nested_counts[name]]
        splits = [name for name in parents if name.lower() in SPLITS and 2 * nested_counts[name] > len(groups[name])]
        wrappers = parents
        if domain or split:
            wrappers = [name for name in parents if name.lower() == "images" or (name == domain and len(groups) == 1)]

        if len(wrappers) == 1:
            self._add_samples(groups[wrappers[0]], depth + 1, domain, split)
        elif splits and not split and (domain or splits == parents):
            for name in splits:
                self._add_samples(groups[name], depth + 1, domain, SPLITS[name.lower()])
        elif domain:
            domain = normalize_unicode(domain)
            for name, group in groups.items():
                for parts in group:
                    self.samples[parts] = Sample(self.tree.get_path(parts), domain, normalize_unicode(name), split)
                self.nested.update(parts for parts in group if len(parts) > depth + 2)
        else:
            for name in parents:
                self._add_samples(groups[name], depth + 1, name, split)

    def _find_error(self, images: list[PathComponents]) -> str:
        domains = {sample.domain for sample in self.samples.values()}
        if len(domains) < 2:
            example = next(iter(self.samples), images[len(images) // 2])
            domain = domains.pop() if domains else "/".join(find_common_directory(images)) or "the directory itself"
            return f"{domain} would be the only domain, with images like {'/'.join(example)}"
        classes = {sample.label for parts, sample in self.samples.items() if parts not in self.nested}
        for parts in sorted(self.nested):
            label = self.samples[parts].label
            if label not in classes or 2 * len(self.nested) >= len(self.samples):
                return f"the class {label} would contain directories instead of images, like {'/'.join(parts)}"
        for parts in sorted(set(images) - self.samples.keys()):
            has_class = len(parts) > 1 and normalize_unicode(parts[-2]) in classes
            if has_class and not any(map(_UNLABELLED.fullmatch, parts[:-1])):
                return f"{'/'.join(parts)} has a class, and is outside that layout"
        return ""


def _find_nested_datasets(tree: FileIndex, images: list[PathComponents], depth: int = 0) -> Iterator[str]:
    """The outermost subdirectories that have a plausible layout by themselves."""
    for group in _group_by_directory(images, depth).values():
        layout = _Layout(tree, group)
        if layout.error:
            yield from _find_nested_datasets(tree, group, depth + 1)
        else:
            yield tree.get_path(find_common_directory(layout.samples))


def read_image_folder(tree: FileIndex) -> list[Sample]:
    """The samples of a tree whose directories name the domains and classes. An ambiguous tree raises `InputError`."""
    layout = _Layout(tree, tree.images)
    if layout.error:
        problem = f"{tree.root}: expected <domain>/<class>/<image>, with optional split directories, but {layout.error}"
        datasets = _find_nested_datasets(tree, tree.images)
        raise_if_any(f"{problem}. Remove unrelated files, or pass one of the datasets inside it", datasets)
        raise InputError(f"{problem}. Pass a directory with only the domains, or a CSV with path, label and domain")
    root = find_common_directory(layout.samples)
    files = [parts for parts in (*tree.images, *tree.others) if not parts[-1].lower().startswith((".", "readme"))]
    nonempty = {parts[: len(root) + 1] for parts in files}
    empty = [parts for parts in tree.directories if parts[:-1] == root and parts not in nonempty]
    raise_if_any(
        "domains with no image", [tree.get_path(parts) for parts in empty if not _UNLABELLED.fullmatch(parts[-1])]
    )
    return list(layout.samples.values())
