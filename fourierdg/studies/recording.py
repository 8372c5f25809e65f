"""Write the record of a finished run, and the files beside it."""

import logging
import time
from pathlib import Path

from fourierdg.models.backbones import get_backbone_config
from fourierdg.provenance.environment import get_commit, get_library_versions
from fourierdg.results.output_directory import OutputDirectory
from fourierdg.results.predictions import get_predictions_path, write_predictions
from fourierdg.results.records import RunRecord
from fourierdg.studies.jobs import Job
from fourierdg.studies.run_metadata import build_metadata
from fourierdg.training.checkpoints import save_tensors
from fourierdg.training.device import get_default_device, get_device_name
from fourierdg.training.trainer import Trainer

logger = logging.getLogger(__name__)


def collect_data_warnings(job: Job, trainer: Trainer) -> list[str]:
    """Log and return the record's warnings about the data. They contain no path."""
    split = trainer.split
    leaked_count = 0
    for indices in job.dataset.find_duplicates(job.config.image_size):
        domains = [job.dataset.samples[index].domain for index in indices]
        if set(domains) & set(split.sources):
            leaked_count += sum(domain in split.targets for domain in domains)
    warnings = [f"{leaked_count} target images are identical to a source image"] if leaked_count else []
    if unseen := split.classes[split.num_classes :]:
        warnings.append(f"no source has the classes {', '.join(unseen)}, so their images count as errors")
    for warning in warnings:
        logger.warning(f"Note: {warning}")
    return warnings + job.dataset.record_warnings


def save_record(
    job: Job, directory: OutputDirectory, trainer: Trainer, timing: dict[str, float], notes: list[str]
) -> RunRecord:
    config = job.config
    start_time = time.monotonic()
    results = trainer.compute_results()
    predictions = results.pop("full_predictions", None)
    saved_model = trainer.get_saved_model() if job.keep_weights else None
    timing["scoring"] += time.monotonic() - start_time
    record = RunRecord(
        **build_metadata(job),
        **results,
        seconds=round(sum(timing.values()), 2),
        timing={name: round(value, 3) for name, value in timing.items()},
        commit=get_commit(),
        versions=get_library_versions(),
        device=get_device_name(get_default_device()),
        weights=get_backbone_config(config.backbone)["weights"] if config.weights == "pretrained" else config.weights,
        split="domainbed" if config.data_split == "domainbed" else job.dataset.split,
        notes=notes,
    )
    path = directory.get_path("runs", job.id)
    if path.exists():  # moved first, so that it is never paired with this training's files
        for earlier_path in filter(Path.exists, [path, get_predictions_path(directory.root, job.id)]):
            reason = f"{job.id} was trained again for its weights, and the earlier record is kept"
            directory.quarantine_file(earlier_path, reason)
    if saved_model:
        save_tensors(directory.get_path("weights", job.id), *saved_model)
    if predictions:
        write_predictions(directory.root, job.id, predictions)
    record.write(path)
    return record
