"""The committed table of results versions: released hashes of the package that give the same numbers share one."""

import functools
from pathlib import Path

from pydantic import BaseModel

SHARED_CODE = "fourierdg"  # the component that every run has: data, models, training and the method modules they use
TABLE_PATH = Path(__file__).with_suffix(".json")


class ResultsVersions(BaseModel):
    versions: dict[str, dict[str, int]]  # by component and hash
    legacy_hashes: dict[str, str]  # a commit for each `code` of format 1 whose components all have version 1
    methods: dict[str, list[str]]  # the components of each built-in method, which a record of format 1 doesn't list


@functools.cache
def read_results_versions() -> ResultsVersions:
    return ResultsVersions.model_validate_json(TABLE_PATH.read_bytes())


def resolve_versions(inputs: dict[str, str]) -> dict[str, str | int]:
    """`inputs`, with each released hash replaced by its results version. Version 1 is omitted, as in format 1."""
    table = read_results_versions()
    versions = {name: table.versions.get(name, {}).get(value, value) for name, value in inputs.items()}
    return {name: value for name, value in versions.items() if value != 1 and value not in table.legacy_hashes}
