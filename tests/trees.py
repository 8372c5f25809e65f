"""Helpers that write small directory trees of images, for the tests of data loading."""

import hashlib
import os

from PIL import Image

DOMAINS = ["east", "north", "south"]
CLASSES = ["cup", "hat"]


def write_image(root, name, content=None):
    """Write a PNG whose pixels are a hash of `content`, by default of `name`. Return `name`."""
    path = root / name
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.frombytes("RGB", (4, 4), hashlib.sha384(os.fsencode(content or name)).digest()).save(path, "PNG")
    return name


def write_tree(root, pattern, domains=DOMAINS, classes=CLASSES, count=6):
    """Write images named by `pattern`, in which {d}, {c} and {i} are the domain, the class and an index."""
    return [write_image(root, pattern.format(d=d, c=c, i=i)) for d in domains for c in classes for i in range(count)]


def write_lines(root, name, lines):
    path = root / name
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("\n".join([*lines, ""]), encoding="utf-8")
