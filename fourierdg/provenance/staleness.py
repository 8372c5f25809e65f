"""Compare stored runs with the current code and files, without importing torch or executing the user's code."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from pydantic import BaseModel

from fourierdg.provenance.file_reads import MISSING, hash_path
from fourierdg.provenance.package_hash import hash_component
from fourierdg.provenance.syntax import hash_user_source
from fourierdg.results.metadata import RunMetadata
from fourierdg.results.output_directory import OutputDirectory
from fourierdg.results.results_versions import SHARED_CODE, read_results_versions, resolve_versions

STALE = "Stale: the current code would not reproduce these runs"
UNVERIFIED = "Possibly stale: these runs could not be verified against the current code"


class SourceLocations(BaseModel):
    """The paths of a run's source files and of the files it read. They are kept in `sources/`, apart from its record."""

    code: list[tuple[str, str, tuple[str, ...], bool]] = []  # `UserInputs.sources`
    files: dict[str, str] = {}  # by their names in the record

    @classmethod
    def read(cls, output_directory: OutputDirectory, run_id: str) -> "SourceLocations":
        with suppress(OSError, ValueError):
            return cls.model_validate_json(output_directory.get_path("sources", run_id).read_bytes())
        return cls()


def hash_current_files(output_directory: OutputDirectory, run: RunMetadata) -> dict[str, str]:
    """The current hash of each file in `run.files` whose location is known."""
    locations = SourceLocations.read(output_directory, run.id).files if run.files else {}
    return {name: hash_path(locations[name]) for name in run.files if name in locations}


def _is_edited(path: str, source_hash: str, names: tuple[str, ...], is_script: bool) -> bool:
    with suppress(OSError):
        return hash_user_source(Path(path).read_bytes(), names, is_script) != source_hash
    return False


def _is_package_changed(run: RunMetadata) -> bool:
    stored = run.code_fingerprint.inputs
    components = [name for name in stored if name.split(".")[0] == SHARED_CODE and ":" not in name]
    if not run.inputs:
        methods = read_results_versions().methods
        components += [component for name in run.spec["method"].split("+") for component in methods.get(name, ())]
    current = {component: str(hash_component(component)) for component in components}
    return resolve_versions(stored) != resolve_versions(stored | current)


def find_stale_runs(output_directory: OutputDirectory, runs: Sequence[RunMetadata]) -> dict[str, str]:
    """`STALE` or `UNVERIFIED` by run id. A file that can't be read here, as on another machine, marks no run."""

    messages = {}
    for run in runs:
        sources = SourceLocations.read(output_directory, run.id).code if run.own_code else []
        files = hash_current_files(output_directory, run)
        if not run.inputs and (run.own_code or run.code not in read_results_versions().legacy_hashes):
            messages[run.id] = UNVERIFIED
        elif (
            _is_package_changed(run)
            or any(_is_edited(*source) for source in sources)
            or any(value not in (MISSING, run.files[name]) for name, value in files.items())
        ):
            messages[run.id] = STALE
    return messages
