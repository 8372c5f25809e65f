"""Standard locations, atomic writes, locks, and hashes of files and values."""

__lazy_modules__ = ["filelock", "tempfile"]

import hashlib
import json
import os
import re
import sys
import tempfile
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import filelock
import platformdirs

from fourierdg.errors import InputError

PACKAGE_DIRECTORY = Path(__file__).resolve().parent
_IS_CHECKOUT = (PACKAGE_DIRECTORY.parent / "nbs").is_dir() and not (PACKAGE_DIRECTORY / "nbs").exists()
CHECKOUT_DIRECTORY = PACKAGE_DIRECTORY.parent if _IS_CHECKOUT else None
DEFAULT_OUTPUT = Path("reports/local")


def get_resource_path(relative_path: str) -> Path:
    """A file of the repository. It is inside the package in a wheel, and beside the package in a checkout."""
    path = PACKAGE_DIRECTORY / relative_path
    return path if path.exists() else PACKAGE_DIRECTORY.parent / relative_path


REFERENCE_DIRECTORY = get_resource_path("reports/reference")


def data_home() -> Path:
    """The directory for downloads and decoded images: `FOURIERDG_DATA`, or the user's cache directory."""
    return Path(os.environ.get("FOURIERDG_DATA") or platformdirs.user_cache_dir("fourierdg")).expanduser().absolute()


def resolve_output_path(output_directory: str | Path) -> Path:
    """The absolute path. From anywhere inside the checkout, `reports/local` is relative to the checkout's root."""
    path = Path(output_directory).expanduser()
    if CHECKOUT_DIRECTORY and path.is_relative_to(DEFAULT_OUTPUT) and Path.cwd().is_relative_to(CHECKOUT_DIRECTORY):
        return CHECKOUT_DIRECTORY / path
    return path.absolute()


def format_path(path: Path) -> str:
    """A path for a message: relative to the checkout while working inside it, relative to `~`, or absolute."""
    if CHECKOUT_DIRECTORY and path.is_relative_to(CHECKOUT_DIRECTORY) and Path.cwd().is_relative_to(CHECKOUT_DIRECTORY):
        return str(path.relative_to(CHECKOUT_DIRECTORY))
    if path.is_relative_to(Path.home()):
        return str("~" / path.relative_to(Path.home()))
    return str(path)


def is_inside(path: Path, directory: Path | str) -> bool:
    """Whether `path` is in `directory`. False if `directory` is not absolute, such as a benchmark's name."""
    return Path(directory).is_absolute() and path.resolve().is_relative_to(Path(directory).resolve())


def build_python_command(module: str, function: str, *arguments: object) -> list[str]:
    """The command that calls `module.function(*arguments)` in a new process. A checkout need not be installed."""
    setup = f"import sys; sys.path.insert(0, {str(CHECKOUT_DIRECTORY)!r}); " if CHECKOUT_DIRECTORY else ""
    return [sys.executable, "-P", "-c", f"{setup}from {module} import {function}; {function}(*{arguments!r})"]


@contextmanager
def write_atomically(path: Path, durable: bool = True) -> Iterator[Path]:
    """Yield a temporary path, which replaces `path` if the block succeeds. `durable` calls fsync first."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.part")
    try:
        yield temporary_path
        if durable:
            with temporary_path.open("rb+") as file:
                os.fsync(file.fileno())
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)


def create_lock(path: Path) -> "filelock.BaseFileLock":
    """An inter-process lock. Where `flock` fails it is a PID file, which a process of the same host can reclaim."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryFile(dir=path.parent) as probe:
        try:
            filelock.lock_descriptor(probe.fileno(), blocking=False)
        except OSError:  # ENOLCK, ENOSYS or EOPNOTSUPP, from some network file systems
            return filelock.SoftFileLock(path.with_name(f"{path.name}.pid"))
    return filelock.FileLock(path)


def remove_partial_writes(path: Path) -> None:
    """Remove the temporary files that killed writers of `path` left. The caller must hold the lock on `path`."""
    for temporary_path in path.parent.glob(f".{path.name}.*.part"):
        temporary_path.unlink(missing_ok=True)


def write_text(path: Path, text: str, durable: bool = True) -> None:
    """Write UTF-8 atomically. A surrogate, as from a file name that isn't UTF-8, becomes a question mark."""
    with write_atomically(path, durable) as temporary_path:
        temporary_path.write_text(text, encoding="utf-8", errors="replace")


def read_text(path: Path) -> str:
    """Read a user's UTF-8 file, with or without a byte-order mark."""
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise InputError(f'{path} is not UTF-8 text; save it as UTF-8 ("CSV UTF-8" in a spreadsheet)') from None


def check_format_version(path: Path, version: int, max_version: int) -> None:
    """Raise `InputError` for a file that a later release wrote."""
    if version > max_version:
        raise InputError(f"{path} has format {version}, and this release reads up to {max_version}; upgrade fourierdg")


def hash_json(value: object, length: int = 16) -> str:
    """The first `length` hex digits of the SHA-256 of a JSON value. It is the same on every machine."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:length]


def hash_file(path: Path | str) -> str:
    """The SHA-256 of a file's bytes."""
    with Path(path).open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def slugify(text: str) -> str:
    """Any text as a safe component of a file name."""
    return re.sub(r"[^a-z0-9]+", "-", text.lower()).strip("-")[:60] or hash_json(text, 6)
