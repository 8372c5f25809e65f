"""Split a dataset into training, validation and held-out images."""

import hashlib

import numpy as np
from numpy.typing import NDArray

from fourierdg.data.dataset import Dataset
from fourierdg.errors import InputError
from fourierdg.validation import validate_choice

Indices = NDArray[np.int64]  # of images in a dataset


def create_domainbed_rng(*seeds: int) -> np.random.RandomState:
    """Return the generator that DomainBed derives from `seeds`: it is seeded with 31 bits of their MD5."""
    digest = hashlib.md5(repr(seeds).encode(), usedforsecurity=False).digest()
    return np.random.RandomState(int.from_bytes(digest) % 2**31)


def _split_domain(dataset: Dataset, domain: str, split_seed: int | None) -> dict[str, Indices]:
    """Return a domain's `train` and `val` indices, and the `test` indices that are evaluated if it is held out."""
    if split_seed is None:
        return {split: dataset.get_indices(domain, split) for split in ("train", "val", "test")}
    domain_id = dataset.domains.index(domain)
    indices = create_domainbed_rng(split_seed, domain_id).permutation(np.flatnonzero(dataset.domain_ids == domain_id))
    val_count = len(indices) // 5
    if not val_count:
        raise InputError(f"data_split=domainbed needs at least 5 images in a domain, and {domain} has {len(indices)}")
    train = np.sort(indices[val_count:])
    return {"train": train, "val": np.sort(indices[:val_count]), "test": train}


class DomainSplit:
    """One run's source and held-out images. A `split_seed` replaces the dataset's own split with DomainBed's."""

    def __init__(
        self,
        dataset: Dataset,
        target: str | None,
        source: str | None = None,
        holdout: str | None = None,
        split_seed: int | None = None,
    ) -> None:
        domains = dataset.domains
        named = [validate_choice("domain", name, domains) for name in (target, source, holdout) if name is not None]
        if len(set(named)) < len(named):
            raise InputError("target, source and holdout must be different domains")
        splits = {domain: _split_domain(dataset, domain, split_seed) for domain in domains}
        trainable = [domain for domain in domains if domain not in (target, holdout) and len(splits[domain]["train"])]
        self.sources = [domain for domain in trainable if source in (None, domain)]
        if not self.sources:
            raise InputError(f"no source domain has training images; {dataset.name} has {', '.join(domains)}")
        targets = [target] if target else [domain for domain in domains if source and domain not in (source, holdout)]
        self.targets = {domain: splits[domain]["test"] for domain in targets}
        self.holdout = splits[holdout]["test"] if holdout else None
        self.for_oracle = [] if split_seed is None else [splits[domain]["val"] for domain in targets]
        self.by_source = [splits[domain]["train"] for domain in self.sources]
        self.train = np.concatenate(self.by_source)
        self.val = np.concatenate([splits[domain]["val"] for domain in self.sources])
        if not len(self.val):
            raise InputError("the sources have no validation image; a class needs at least two images in a domain")

        # The network has outputs for the sources' classes only, so that the target's class list can't leak into it.
        source_labels = np.unique(dataset.labels[np.concatenate([self.train, self.val])])
        if len(source_labels) < 2:
            raise InputError(f"the sources have only one class, {dataset.classes[source_labels[0]]}")
        order = np.concatenate([source_labels, np.setdiff1d(np.arange(len(dataset.classes)), source_labels)])
        self.num_classes = len(source_labels)
        self.classes = [dataset.classes[index] for index in order]
        self.labels = order.argsort()[dataset.labels]
        source_ids = [self.sources.index(domain) if domain in self.sources else -1 for domain in domains]
        self.domains = np.array(source_ids)[dataset.domain_ids]
