"""Random streams that depend only on the run's seed, a label and the epoch."""

import random
import zlib

import numpy as np
import torch


def create_rng(seed: int, label: str, epoch: int = 0) -> np.random.Generator:
    """Return the stream for one purpose. `label` is hashed into the seed, so changing it changes every result."""
    return np.random.default_rng([seed, zlib.crc32(label.encode()), epoch])


def seed_everything(seed: int, device: torch.device) -> None:
    """Seed the global generators of Python, NumPy and torch."""
    random.seed(seed)
    np.random.seed(seed)
    torch.default_generator.manual_seed(seed)
    if device.type == "cuda":
        torch.cuda.manual_seed(seed)
