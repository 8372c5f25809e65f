"""Run a study's notebooks after its training, each in its own process, and save the copies in `<out>/notebooks/`."""

import json
import logging
import subprocess
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from pydantic_core import to_jsonable_python

from fourierdg.files import PACKAGE_DIRECTORY, build_python_command, get_resource_path, hash_file, hash_json, slugify
from fourierdg.studies.deadline import Deadline
from fourierdg.studies.launch import is_serializable, supervise_processes
from fourierdg.studies.results import StudyResults
from fourierdg.studies.slurm import submit_to_slurm
from fourierdg.studies.study import SUMMARY_NOTEBOOK, Notebook, Study

logger = logging.getLogger(__name__)


def _read_notebook_error(path: Path) -> str:
    with suppress(OSError):
        for cell in json.loads(path.read_bytes())["cells"]:
            for output in cell.get("outputs", ()):
                if output["output_type"] == "error":
                    return f"{output['ename']}: {output['evalue']}".removeprefix("InputError: ")
    return "its process exited early; see its output"


def _get_unique_slug(name: str) -> str:
    """`name` as part of a file name, with a hash if other names could have the same slug."""
    return name if slugify(name) == name else f"{slugify(name)}-{hash_json(name, 6)}"


def _iterate_runnable_notebooks(
    study: Study, arguments: dict[str, Any], results: StudyResults
) -> Iterator[tuple[Notebook, str, dict[str, Any]]]:
    """Each notebook whose inputs exist, with the name of its copy and its papermill parameters."""
    for notebook in study.notebooks:
        dataset = results.datasets.get(notebook.data)
        if not dataset or not dataset.location:
            continue
        parameters: dict[str, Any] = {"data": dataset.location}
        if notebook.settings_of:
            parameters["settings"] = arguments["settings"]
        if notebook.weights_from:
            jobs = [job for job in results.done if job.keep_weights and job.dataset is dataset]
            parameters["run"] = next((job.id for job in jobs if job.config.method == notebook.weights_from[1]), None)
            if not parameters["run"]:
                continue
        yield notebook, f"{notebook.name}-{_get_unique_slug(dataset.name)}", parameters
    is_complete = results.done and not results.left
    if is_complete and not isinstance(arguments["study"], Study) and all(map(is_serializable, results.done)):
        location = None if arguments["data"] is None else results.done[0].dataset.location
        yield SUMMARY_NOTEBOOK, _get_unique_slug(study.name), arguments | {"data": location}


def run_notebooks(
    study: Study, arguments: dict[str, Any], results: StudyResults, deadline: Deadline, slurm: dict[str, str] | None
) -> None:
    """Run the notebooks, given `reproduce`'s `arguments`, and add their errors to `results.failures`.

    One is skipped if its output exists, and its source, parameters, data, runs and the package are unchanged.
    """
    root = results.folder.root
    inputs = [dataset.fingerprint for dataset in results.datasets.values()] + [job.id for job in results.done]
    inputs += [hash_file(path) for path in sorted(PACKAGE_DIRECTORY.rglob("*.py"))]
    for notebook, name, parameters in _iterate_runnable_notebooks(study, arguments, results):
        copy = root / "notebooks" / f"{name}.ipynb"
        stamp = root / "notebooks" / f".{name}.done"
        artifacts = root.glob(f"exhibits/*{slugify(notebook.name)}-*.json")
        has_output = copy.exists() and (notebook is SUMMARY_NOTEBOOK or any(artifacts))
        parameters = to_jsonable_python(parameters | {"out": root})
        source = get_resource_path(f"nbs/experiments/{notebook.name}.ipynb")
        input_hash = hash_json([parameters, inputs, hash_file(source)])
        if deadline.is_reached or (has_output and stamp.exists() and stamp.read_text() == input_hash):
            continue
        logger.info(f"Running the notebook {name}")
        command = build_python_command(
            "fourierdg.studies.notebooks", "execute_notebook", str(source), parameters, str(copy)
        )
        if slurm is not None and notebook.needs_gpu:
            [process] = submit_to_slurm([command], results.folder, slurm)
        else:
            process = subprocess.Popen(command, start_new_session=True)
        supervise_processes([process], deadline)
        if deadline.is_reached:
            return
        if process.poll() == 0:
            stamp.write_text(input_hash)  # a torn write only makes the notebook run again
        else:
            results.failures[name] = _read_notebook_error(copy)
