"""Update fourierdg/results/results_versions.json, after checking that the numerical fingerprints are unchanged."""

import argparse
import hashlib
import json
import logging
import subprocess
import sys
from pathlib import Path

from numerical_fingerprint import compute_fingerprints, find_changed_components

from fourierdg.files import CHECKOUT_DIRECTORY, hash_json, write_text
from fourierdg.methods.base import PART_REGISTRY
from fourierdg.methods.registry import BUILT_IN_METHODS
from fourierdg.provenance.export_check import check_package_is_current
from fourierdg.provenance.package_hash import hash_component
from fourierdg.provenance.run_inputs import get_component, hash_constants
from fourierdg.results.results_versions import SHARED_CODE, TABLE_PATH, read_results_versions

FINGERPRINTS_PATH = Path(__file__).parent.parent / "tests" / "numerical_fingerprints.json"


def list_methods() -> dict[str, list[str]]:
    """The components of each name that a built-in method or part has in a record."""
    parts = {name: (part,) for name, part in PART_REGISTRY.items() if part.__module__.startswith("fourierdg.")}
    return {name: list(map(get_component, classes)) for name, classes in sorted((parts | BUILT_IN_METHODS).items())}


def hash_components() -> dict[str, str]:
    parts = sorted({component for components in list_methods().values() for component in components})
    return {component: str(hash_component(component)) for component in [SHARED_CODE, *parts]} | hash_constants(parts)


def run_git(*arguments: str) -> bytes:
    return subprocess.run(["git", *arguments], cwd=CHECKOUT_DIRECTORY, stdout=subprocess.PIPE, check=True).stdout


def hash_legacy_package(commit: str) -> str:
    """The `code` that `commit` wrote into records of format 1."""
    paths = []
    for directory in ("methods", "data", "models", "training"):
        paths += sorted(run_git("ls-tree", "--name-only", commit, f"fourierdg/{directory}/").decode().split())
    sources = [run_git("show", f"{commit}:{path}") for path in paths if path.endswith(".py")]
    return hash_json([hashlib.sha256(source).hexdigest() for source in sources], 12)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--changed", nargs="+", default=[], metavar="COMPONENT", help="give these a new version")
    parser.add_argument("--legacy", nargs="+", default=[], metavar="COMMIT", help="accept their records of format 1")
    arguments = parser.parse_args()
    logging.getLogger("fourierdg").setLevel(logging.WARNING)
    check_package_is_current()
    table = read_results_versions()
    hashes = hash_components()
    if unknown := set(arguments.changed) - hashes.keys():
        parser.error(f"unknown component {min(unknown)}; choose from {', '.join(hashes)}")
    stored = json.loads(FINGERPRINTS_PATH.read_bytes())
    current = compute_fingerprints()
    changed = find_changed_components(stored, current)
    if unexplained := {
        name: components for name, components in changed.items() if not {*components} & {*arguments.changed}
    }:
        lines = [f"{name}: {' '.join(components)}" for name, components in unexplained.items()]
        sys.exit(
            "\n  ".join(["These fingerprints changed. If that is intended, pass --changed and the cause:", *lines])
        )
    for component, value in hashes.items():
        versions = table.versions.setdefault(component, {})
        if value not in versions:
            versions[value] = max(versions.values(), default=1) + (component in arguments.changed)
        elif component in arguments.changed:
            sys.exit(f"{component} is already listed with its current hash {value}, so it has not changed")
    for commit in arguments.legacy:
        table.legacy_hashes.setdefault(hash_legacy_package(commit), run_git("rev-parse", commit).decode()[:7])
    table.methods |= list_methods()
    write_text(TABLE_PATH, table.model_dump_json(indent=1) + "\n")
    # An unchanged fingerprint keeps its stored values, so that small differences can't accumulate.
    fingerprints = {name: stored[name] if name in stored.keys() - changed.keys() else current[name] for name in current}
    lines = [f"{json.dumps(name)}: {json.dumps(values)}" for name, values in fingerprints.items()]
    write_text(FINGERPRINTS_PATH, "{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    main()
