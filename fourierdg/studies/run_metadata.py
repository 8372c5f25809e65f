"""The identity of a job, as its record and its checkpoint store it."""

import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from fourierdg.files import hash_json, write_text
from fourierdg.formatting import format_current_time
from fourierdg.provenance.file_reads import get_file_label, track_reads
from fourierdg.provenance.staleness import SourceLocations
from fourierdg.results.output_directory import OutputDirectory
from fourierdg.results.results_versions import SHARED_CODE
from fourierdg.studies.jobs import Job
from fourierdg.studies.run_index import read_metadata


@contextmanager
def track_job_files(job: Job, directory: OutputDirectory) -> Iterator[Callable[[], Job]]:
    """Yield a function that returns `job` with the files that it has read so far, and stores their locations."""

    def update_job() -> Job:
        hashes = get_hashes() if user.roots else {}
        if hashes:  # the data's fingerprint covers its images
            hashes = {path: hashes[path] for path in hashes.keys() - {sample.path for sample in job.dataset.samples}}
        if hashes or user.sources:
            locations = SourceLocations(code=user.sources, files={get_file_label(path): path for path in hashes})
            write_text(directory.get_path("sources", job.id), json.dumps(locations.model_dump()))
        return replace(
            job, code=job.code._replace(files={get_file_label(path): hashes[path] for path in sorted(hashes)})
        )

    user = job.user_inputs
    known = dict(user.import_reads)
    if resumed := read_metadata(directory, job.id):
        paths = SourceLocations.read(directory, job.id).files
        known |= {paths[name]: value for name, value in resumed.files.items() if name in paths}
    named_paths = user.find_named_paths(dict(job.config).values()) if user.roots else ()
    with track_reads(known, named_paths, user.functions) as get_hashes:
        yield update_job


def build_metadata(job: Job) -> dict[str, Any]:
    """The fields of `RunMetadata`, which a record and a checkpoint both hold."""
    return {
        "id": job.id,
        "spec": job.config.model_dump(mode="json"),
        "finished": format_current_time(),
        "data_fingerprint": job.dataset.fingerprint,
        "domains": job.dataset.domains,
        "official": job.dataset.official,
        "code": job.code.inputs[SHARED_CODE],
        "own_code": hash_json(job.user_inputs.hashes, 12) if job.user_inputs.roots else "",
        "inputs": job.code.inputs,
        "files": job.code.files,
    }
