"""Find the record or checkpoint that a job may reuse. Only this module decides whether a run is reused."""

import functools
import itertools
from collections import defaultdict
from contextlib import suppress

from pydantic import ValidationError

from fourierdg.files import hash_json, slugify
from fourierdg.provenance.file_reads import get_file_name
from fourierdg.provenance.staleness import hash_current_files
from fourierdg.results.metadata import CodeFingerprint, RunKey, RunMetadata
from fourierdg.results.output_directory import OutputDirectory
from fourierdg.results.plans import HyperparameterConfig
from fourierdg.results.results_versions import resolve_versions
from fourierdg.training.checkpoints import read_checkpoint_metadata


def read_metadata(directory: OutputDirectory, run_id: str) -> RunMetadata | None:
    """The identity of a run from its record, or else from its checkpoint."""
    if outcome := directory.read_outcome(run_id):
        return outcome
    with suppress(KeyError, ValidationError):
        return RunMetadata.model_validate(
            read_checkpoint_metadata(directory.get_path("checkpoints", run_id))["identity"]
        )
    return None


def _is_content_hash(value: object) -> bool:
    """Whether a setting names a weights file or a user's backbone by the hash of its contents."""
    return str(value).startswith(("file:", "own:"))


class RunIndex:
    """The runs that an output directory held when the index was created."""

    def __init__(self, directory: OutputDirectory) -> None:
        self._directory = directory
        self._get_metadata = functools.cache(functools.partial(read_metadata, directory))
        self._ids = defaultdict(list)  # by each suffix of the id without its hash, as the dataset may be renamed
        for pattern in ("runs/*.json", "diverged/*.json", "checkpoints/*.safetensors"):  # the first match wins
            for path in sorted(directory.root.glob(pattern), reverse=True):
                words = path.stem.split("-")[:-1]
                for start in range(len(words)):
                    self._ids["-".join(words[start:])].append(path.stem)

    def match_run(
        self, candidate: HyperparameterConfig, key: RunKey, data_fingerprint: str, code: CodeFingerprint
    ) -> tuple[str, CodeFingerprint, tuple[str, ...]]:
        """The run's id, `code` with the files that its stored runs read, and what changed if it is trained again."""
        domains = key.target or (f"from-{key.source}" if key.source else "all")
        name = "-".join(slugify(part)[:30] for part in (candidate.spec["method"], domains, f"s{key.seed}"))
        changes = []
        old_checkpoints = []
        for run_id in self._ids[name]:
            run = self._get_metadata(run_id)
            if run is None:  # a checkpoint of release 0.1 has no identity
                is_checkpoint = self._directory.get_path("checkpoints", run_id).exists()
                old_checkpoints += [f"the format of the checkpoint {run_id}"] if is_checkpoint else []
                continue
            settings = candidate.find_changes(run.spec)
            is_same_data = run.data_fingerprint == data_fingerprint
            if run.key != key or not (is_same_data or run.spec["dataset"] == candidate.spec["dataset"]):
                continue
            if not all(_is_content_hash(spec.get(name)) for name in settings for spec in (run.spec, candidate.spec)):
                continue
            run_changes = [*sorted(settings), *([] if is_same_data else ["the data"])]
            if run.code_fingerprint.source:
                run_changes.append("the release, whose hash of the code can't be verified")
            else:
                run_changes += code._replace(files={}).find_changes(run.code_fingerprint)
            if not run_changes:
                files = hash_current_files(self._directory, run)
                code = code._replace(files=code.files | files)
                edited = [name for name, value in run.files.items() if files.get(name) != value]
                run_changes = list(dict.fromkeys(map(get_file_name, edited)))
            if not run_changes:
                return run.id, code, ()
            changes.append((run.finished, run_changes))
        identity = [candidate.spec, key, data_fingerprint, resolve_versions(code.inputs)]
        prefix = f"{slugify(candidate.spec['dataset'])[:30]}-{name}"
        # The files that a run will read are unknown, so runs that differ only in them are numbered.
        run_ids = (f"{prefix}-{hash_json([identity, number], 12)}" for number in itertools.count())
        run_id = next(run_id for run_id in run_ids if run_id not in self._ids[name] or not self._get_metadata(run_id))
        old_checkpoints = [text for text in old_checkpoints if run_id not in text]
        return run_id, code, tuple(max(changes)[1] if changes else old_checkpoints)
