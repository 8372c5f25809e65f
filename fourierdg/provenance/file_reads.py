"""Record the files that the user's code reads while it is imported or trained, with an audit hook."""

import functools
import os
import re
import stat
import sys
import uuid
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from types import CodeType, FrameType
from typing import Any

import platformdirs

from fourierdg.files import PACKAGE_DIRECTORY, data_home, hash_file, hash_json
from fourierdg.user_code import is_library_path, is_user_module

MISSING = "missing"
# What these modules open is their own input, even when the user's code calls them.
_INFRASTRUCTURE = (
    *("fourierdg.data.base", "fourierdg.data.dataset", "fourierdg.provenance", "fourierdg.reporting"),
    *("fourierdg.studies", "fourierdg.training", "fourierdg.user_code"),
    *("importlib", "_frozen_importlib", "linecache", "torch._dynamo", "torch._inductor", "triton"),
)
_hash_file_version = functools.lru_cache(4096)(lambda path, *signature: hash_file(path)[:16])


@dataclass
class _Accesses:
    """Hashes by path as it was opened. `written` files are outputs, unless they were read first."""

    hashes: dict[str, str] = field(default_factory=dict)
    written: set[str] = field(default_factory=set)


_IMPORT_READS: dict[str, _Accesses] = {}  # by the file of the module that was being imported
_FUNCTION_READS: dict[CodeType, dict[str, str]] = {}  # a later run may get these from a cache, and open nothing
_active_runs: list[_Accesses] = []


def hash_path(path: str | Path) -> str:
    """A hash of a file's bytes or of a directory's listing, or `MISSING`."""
    with suppress(OSError, ValueError):
        status = (path := Path(path).absolute()).stat()
        if stat.S_ISDIR(status.st_mode):
            return hash_json(sorted({entry.name for entry in path.iterdir()} - {"__pycache__"}))
        if stat.S_ISREG(status.st_mode):
            return _hash_file_version(path, status.st_ino, status.st_size, status.st_ctime_ns)
    return MISSING


def get_file_label(path: str) -> str:
    """The name of a file in a record. The directory of an absolute path is replaced by its hash."""
    directory, name = os.path.split(path)
    return f"{name} ({hash_json(directory, 6)})" if Path(path).is_absolute() else path


def get_file_name(label: str) -> str:
    """A file's label without the hash of its directory, for a message."""
    return re.sub(r" \([0-9a-f]{6}\)$", "", label)


def _is_input(path: str) -> bool:
    excluded: tuple[str | Path, ...] = (
        "/proc",
        "/sys",
        "/dev",
        PACKAGE_DIRECTORY,
        data_home(),
        platformdirs.user_cache_dir(),
    )
    absolute = Path(path).absolute()
    return not any(map(absolute.is_relative_to, excluded)) and not is_library_path(absolute)


def _find_user_callers(frame: FrameType | None, skip_importlib: bool) -> Iterator[FrameType]:
    while frame:
        module = str(frame.f_globals.get("__name__"))
        if module.startswith(_INFRASTRUCTURE) and not (skip_importlib and "importlib" in module):
            return
        if _active_runs or (frame.f_code.co_name == "<module>" and module != "__main__"):
            yield frame
        frame = frame.f_back


def _record_event(event: str, arguments: tuple[Any, ...]) -> None:
    if event not in ("open", "exec", "os.listdir", "os.scandir"):
        return
    if event == "exec":  # a module is executed, possibly from cached bytecode
        path: str = getattr(arguments[0], "co_filename", "")
        _IMPORT_READS.pop(path, None)
        if not (_active_runs and path.endswith(".py")):
            return
    elif isinstance(arguments[0], str | bytes | os.PathLike):
        path = os.fsdecode(arguments[0])
    else:  # a file descriptor
        return
    frames = list(_find_user_callers(sys._getframe().f_back, skip_importlib=event == "exec"))
    frames = [frame for frame in frames if is_user_module(str(frame.f_globals.get("__name__")), frame.f_globals)]
    if not frames or not _is_input(path):
        return
    modules = [frame.f_code.co_filename for frame in frames if frame.f_code.co_name == "<module>"]
    for accesses in [*_active_runs, *(_IMPORT_READS.setdefault(file, _Accesses()) for file in modules)]:
        if event == "open" and arguments[2] & (os.O_WRONLY | os.O_CREAT):
            accesses.written.add(path)
        elif path not in accesses.written:
            if accesses.hashes.setdefault(path, hash_path(path)) != hash_path(path):
                accesses.hashes[path] = f"changed-{uuid.uuid4().hex[:8]}"  # two versions were read, so none matches
            for frame in frames:
                _FUNCTION_READS.setdefault(frame.f_code, {})[path] = accesses.hashes[path]


def get_import_reads(module_file: str) -> dict[str, str]:
    """By path, the hashes of the files that a module read while it was imported, and didn't write."""
    accesses = _IMPORT_READS.get(module_file, _Accesses())
    return {path: value for path, value in accesses.hashes.items() if path not in accesses.written}


def clear_function_reads() -> None:
    _FUNCTION_READS.clear()


@contextmanager
def track_reads(
    known: dict[str, str], named_paths: Iterable[str], functions: Iterable[CodeType]
) -> Iterator[Callable[[], dict[str, str]]]:
    """Yield a function that returns, by path, the hashes of the files that a run has read so far.

    These include `known` ones, and those that `functions` read in earlier runs. Native code opens files without an
    audit event, so `named_paths` count too, unless the run changes them.
    """

    def get_hashes() -> dict[str, str]:
        hashes = {path: value for path, value in named.items() if hash_path(path) == value}
        for function in functions:
            hashes |= _FUNCTION_READS.get(function, {})
        return {path: value for path, value in hashes.items() if path not in accesses.written} | accesses.hashes

    named = {path: hash_path(path) for path in named_paths if _is_input(path)}
    accesses = _Accesses(dict(known))
    _active_runs.append(accesses)
    try:
        yield get_hashes
    finally:
        _active_runs.pop()


sys.addaudithook(_record_event)
