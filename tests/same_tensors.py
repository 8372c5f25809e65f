"""The inputs on which DomainBed's own code gave the values in domainbed.json."""

import numpy as np
import torch
from torch import nn

from fourierdg.methods.registry import resolve_method
from fourierdg.provenance.backbone_hash import register_backbone
from fourierdg.training.spec import create_run_config
from fourierdg.training.step import build_step

STEPS, PER_DOMAIN, DOMAINS, CLASSES, FEATURES = 6, 5, 3, 3, 7
DISCRIMINATOR = {"dann_width": 4, "dann_weight": 0.5, "dann_lr": 0.02, "dann_weight_decay": 0.01}
CASES = {
    "erm": ("erm", {}),
    "coral": ("coral", {}),
    "irm": ("irm", {"irm_after": 3}),
    "vrex": ("vrex", {"vrex_after": 3}),
    "groupdro": ("groupdro", {"groupdro_eta": 0.5}),
    "rsc": ("rsc", {}),
    "dann": ("dann", DISCRIMINATOR),
    "dann, smooth": ("dann", DISCRIMINATOR | {"dann_turns": 2, "dann_smoothness": 2.0, "dann_depth": 4}),
}
SHARED = {"lr": 0.01, "weight_decay": 0.001, "batch_size": PER_DOMAIN, "image_size": 16}
UNAUGMENTED = {"crop": 1, "flip": False, "jitter": 0, "greyscale": 0}


def create_backbone():
    return nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(3, FEATURES), nn.Tanh())


@torch.no_grad()
def set_weights(parameters):
    rng = np.random.default_rng(0)
    for parameter in parameters:
        parameter.copy_(torch.from_numpy(rng.normal(0, 0.5, parameter.shape)))


def iterate_batches():
    """Yield solid colours as uint8 `[N, 16, 16, 3]`, labels and domains."""
    rng = np.random.default_rng(1)
    batch_size = PER_DOMAIN * DOMAINS
    for _ in range(STEPS):
        pixels = torch.from_numpy(rng.integers(256, size=(batch_size, 1, 1, 3), dtype=np.uint8)).expand(-1, 16, 16, -1)
        yield pixels, torch.from_numpy(rng.integers(CLASSES, size=batch_size)), torch.arange(batch_size) // PER_DOMAIN


def build_case_step(case):
    name, settings = CASES[case]
    method = resolve_method(name)
    config = create_run_config(
        "any", method, "domainbed", backbone=register_backbone(create_backbone()), **SHARED | UNAUGMENTED | settings
    )
    step = build_step(config, method.parts, torch.device("cpu"), "given", CLASSES, DOMAINS)
    set_weights(step.parameters())
    step.lr.fill_(config.lr)
    return step


def create_sweep_counts(seed):
    """Return synthetic counts of correct predictions, with many ties: `[hyperparameter set, run, checkpoint, domain, split]`.

    Domain 0 is the target. Run 0 trains on the other two, and runs 1 and 2 also leave out that domain. The splits are
    DomainBed's 80% and 20%, with 16 and 4 images.
    """
    return np.random.default_rng(seed).integers([12, 2], [17, 5], size=(4, 3, 5, 3, 2))
