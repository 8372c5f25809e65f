"""The versions of the code in this environment: the package's commit, and the libraries' versions."""

import functools
import json
import platform
import shutil
import subprocess
from contextlib import suppress
from importlib import metadata

from fourierdg.files import PACKAGE_DIRECTORY


def _run_git(*arguments: str) -> str:
    return subprocess.run(["git", "-C", PACKAGE_DIRECTORY, *arguments], capture_output=True, text=True).stdout.strip()


@functools.cache
def get_commit() -> str | None:
    """The commit of the checkout or git URL that the package came from, with `+edits` for uncommitted changes."""
    if not ((PACKAGE_DIRECTORY.parent / ".git").exists() and shutil.which("git")):
        origins = [package.read_text("direct_url.json") for package in metadata.distributions(name="fourierdg")]
        return next((json.loads(text).get("vcs_info", {}).get("commit_id") for text in origins if text), None)
    head = _run_git("rev-parse", "--verify", "--quiet", "HEAD")
    if head and _run_git("status", "--porcelain", "."):
        return f"{head}+edits"
    return head or None


@functools.cache
def get_library_versions() -> dict[str, str]:
    """The versions of Python and of the installed libraries that can change a result."""
    versions = {"python": platform.python_version()}
    for name in ("fourierdg", "torch", "torchvision", "timm", "numpy", "pillow"):
        with suppress(metadata.PackageNotFoundError):
            versions[name] = metadata.version(name)
    return versions
