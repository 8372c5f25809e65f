"""Sample all of an epoch's batches in advance, so that a resumed run can sample the same ones again."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from fourierdg.methods.augment import Augmentation
from fourierdg.training.rng import create_rng
from fourierdg.training.spec import RunConfig
from fourierdg.training.splits import DomainSplit, Indices


@dataclass(frozen=True)
class EpochBatches:
    """The random choices of one epoch. In a paired batch, the second half of the `n` images are the partners."""

    indices: Indices  # [steps, n]
    augmentation_parameters: NDArray[np.float32]  # [steps, n, 25]
    seeds: list[int]  # of the global generators in each step, for parts and dropout


def _sample_shuffled(indices: Indices, batch_size: int, seed: int, steps: range) -> Indices:
    """Return the batches of `steps`. Each pass over `indices` is reshuffled, and drops its last partial batch."""
    batch_count = len(indices) // batch_size
    passes = range(steps[0] // batch_count, steps[-1] // batch_count + 1)
    order = [create_rng(seed, "order", index).permutation(indices)[: batch_count * batch_size] for index in passes]
    start = steps[0] % batch_count
    return np.concatenate(order).reshape(-1, batch_size)[start : start + len(steps)]


def sample_epoch(
    config: RunConfig, split: DomainSplit, shapes: Indices, paired: bool, epoch: int, steps: range
) -> EpochBatches:
    """Sample the batches of `steps`. A partner is a uniformly sampled image of a uniformly sampled source."""
    if config.per_domain:
        rng = create_rng(config.seed, "order", epoch)
        images = np.hstack([rng.choice(indices, (len(steps), config.batch_size)) for indices in split.by_source])
    else:
        images = _sample_shuffled(split.train, config.batch_size, config.seed, steps)
    halves = {"images": images}  # by RNG label
    if paired:
        rng = create_rng(config.seed, "pairing", epoch)
        sizes = np.array([len(indices) for indices in split.by_source])
        offsets = sizes.cumsum() - sizes
        domains = rng.integers(len(sizes), size=images.size)
        halves["partners"] = split.train[offsets[domains] + rng.integers(sizes[domains])].reshape(images.shape)
    augmentation = Augmentation(config.crop, config.flip, config.jitter, config.greyscale)
    parameters = []
    for label, indices in halves.items():
        sampled = augmentation.sample_parameters(shapes[indices.ravel()], create_rng(config.seed, label, epoch))
        parameters.append(sampled.reshape(*images.shape, -1))
    seeds = create_rng(config.seed, "steps", epoch).integers(2**32, size=len(steps)).tolist()
    return EpochBatches(np.hstack(list(halves.values())), np.hstack(parameters), seeds)
