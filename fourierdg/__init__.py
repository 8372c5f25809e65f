"""Fourier mixing (SAM) and feature augmentation (MGFA) for domain generalization.

Each public name is imported on first use, so `import fourierdg` and `fourierdg.report` don't load torch.
"""

__lazy_modules__ = [
    "fourierdg.data.dataset",
    "fourierdg.data.images",
    "fourierdg.inference.analysis",
    "fourierdg.inference.export",
    "fourierdg.inference.predict",
    "fourierdg.methods.base",
    "fourierdg.methods.consistency",
    "fourierdg.methods.covariance",
    "fourierdg.methods.fourier",
    "fourierdg.methods.sam",
    "fourierdg.methods.subspace",
    "fourierdg.methods.upper_bound",
    "fourierdg.reporting.report",
    "fourierdg.studies.api",
]

import fourierdg.provenance.file_reads  # installs its audit hook before the user's modules are imported
import fourierdg.source_snapshot  # noqa: F401 (reads the source files at import time)
from fourierdg.console import configure_logging
from fourierdg.data.dataset import load_data
from fourierdg.data.images import read_image
from fourierdg.errors import InputError, RunFailed
from fourierdg.inference.analysis import analyse
from fourierdg.inference.export import export
from fourierdg.inference.predict import predict
from fourierdg.methods.base import Batch, Output, Part, Run
from fourierdg.methods.consistency import consistency_loss, update_teacher
from fourierdg.methods.covariance import ClassCovariance
from fourierdg.methods.fourier import compose, decompose, fourier_mix
from fourierdg.methods.sam import SemanticMixup
from fourierdg.methods.subspace import subspace_similarity
from fourierdg.methods.upper_bound import MGFALoss
from fourierdg.reporting.report import report
from fourierdg.studies.api import leave_one_out, reproduce, train

__all__ = [
    "Batch", "ClassCovariance", "InputError", "MGFALoss", "Output", "Part", "Run", "RunFailed", "SemanticMixup",
    "analyse", "compose", "consistency_loss", "decompose", "export", "fourier_mix", "leave_one_out", "load_data",
    "predict", "read_image", "report", "reproduce", "subspace_similarity", "train", "update_teacher",
]  # fmt: skip

configure_logging()
