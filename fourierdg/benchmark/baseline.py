"""The benchmark's baseline: both methods in plain PyTorch, written directly from the papers' equations.

A `DataLoader` with a worker for each core opens every image with Pillow, augments it with torchvision and mixes it
with NumPy's FFT. The network runs in float32 with `cudnn.benchmark`. Tests check that it gives our values.
"""

import copy
import os
from collections.abc import Iterator
from itertools import chain
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.data import DataLoader
from torchvision import transforms

from fourierdg.data.dataset import Dataset
from fourierdg.models.network import Network
from fourierdg.training.spec import RunConfig
from fourierdg.training.splits import DomainSplit, Indices


def mix_pair_numpy(
    a: NDArray[Any], b: NDArray[Any], same_domain: bool, same_label: bool, lam: float
) -> tuple[list[NDArray[Any]], float]:
    """SAM's mixtures of one pair `[H, W, 3]` in both directions, and the partner's weight in the label."""
    spectra = [np.fft.fft2(image, axes=(0, 1)) for image in (a, b)]
    amplitudes = [np.abs(spectrum) for spectrum in spectra]
    phases = [np.angle(spectrum) for spectrum in spectra]
    amplitude_weight = 0 if same_domain else lam
    phase_weight = lam if same_domain or same_label else 0
    mixed = []
    for index, partner in ((0, 1), (1, 0)):
        amplitude = (1 - amplitude_weight) * amplitudes[index] + amplitude_weight * amplitudes[partner]
        phase = (1 - phase_weight) * phases[index] + phase_weight * phases[partner]
        mixed.append(np.fft.ifft2(amplitude * np.exp(1j * phase), axes=(0, 1)).real.clip(0, 1))
    return mixed, phase_weight


class GatheredLoss:
    """MGFA's Eq. 1–2 class by class, and its upper bound with an `[N, U, U]` gather."""

    def __init__(self, class_count: int, dim: int, device: torch.device) -> None:
        self.count = [0] * class_count
        self.mean = torch.zeros(class_count, dim, device=device)
        self.sigma = torch.zeros(class_count, dim, dim, device=device)

    def __call__(self, features: Tensor, head: nn.Linear, y: Tensor, gamma: float) -> Tensor:
        for j in y.unique().tolist():
            batch = features.detach()[y == j]
            n = self.count[j]
            m = len(batch)
            shift = self.mean[j] - batch.mean(0)
            centred = batch - batch.mean(0)
            between = n * m / (n + m) ** 2 * torch.outer(shift, shift)
            self.sigma[j] = (n * self.sigma[j] + centred.T @ centred) / (n + m) + between
            self.mean[j] -= shift * m / (n + m)
            self.count[j] += m
        z = head.weight[None] - head.weight[y][:, None]
        return F.cross_entropy(head(features) + gamma / 2 * (z @ self.sigma[y] * z).sum(2), y)


class _ImageDataset(torch.utils.data.Dataset[Any]):
    """Each item is the views of one image `[V, 3, H, W]` and their labels. SAM's training has four views."""

    def __init__(self, dataset: Dataset, split: DomainSplit, indices: Indices, config: RunConfig, train: bool) -> None:
        self.samples = dataset.samples
        self.split = split
        self.indices = indices
        self.is_paired = train and config.method == "sam"
        size = (config.image_size, config.image_size)
        self.transform = transforms.Compose([transforms.Resize(size)])
        if train and config.crop < 1:
            self.transform = transforms.Compose([transforms.RandomResizedCrop(size, (config.crop, 1))])
        if train and config.jitter:
            self.transform.transforms.append(transforms.ColorJitter(*[config.jitter] * 4))
        if train and config.flip:
            self.transform.transforms.append(transforms.RandomHorizontalFlip())
        if train and config.greyscale:
            self.transform.transforms.append(transforms.RandomGrayscale(config.greyscale))

    def __len__(self) -> int:
        return len(self.indices)

    def _load_image(self, index: int) -> NDArray[Any]:
        return np.asarray(self.transform(Image.open(self.samples[index].path).convert("RGB")), np.float32) / 255

    def __getitem__(self, position: int) -> tuple[Tensor, Tensor]:
        split = self.split
        index = self.indices[position]
        images = [self._load_image(index)]
        labels = split.labels[[index]]
        if self.is_paired:
            partner = np.random.choice(split.by_source[np.random.randint(len(split.sources))])
            images.append(self._load_image(partner))
            same_domain = split.domains[index] == split.domains[partner]
            same_label = split.labels[index] == split.labels[partner]
            mixed, weight = mix_pair_numpy(images[0], images[1], same_domain, same_label, np.random.rand())
            images += mixed
            one_hot = np.eye(split.num_classes, dtype=np.float32)[split.labels[[index, partner]]]
            labels = np.concatenate([one_hot, (1 - weight) * one_hot + weight * one_hot[::-1]], dtype=np.float32)
        views = np.stack(images).transpose(0, 3, 1, 2).astype(np.float32, order="C")
        return torch.from_numpy(views), torch.from_numpy(labels)


def _run_network(network: Network, images: Tensor) -> tuple[Tensor, Tensor]:
    features = network.body((images - network.mean) / network.std)
    return features, network.head(features)


def train_plain_pytorch(config: RunConfig, dataset: Dataset, device: torch.device) -> Iterator[None]:
    """Train `sam` or `mgfa`, and yield after each epoch's steps and after its evaluation."""
    torch.backends.cudnn.benchmark = True
    split = DomainSplit(dataset, config.target)

    def create_loader(indices: Indices, train: bool) -> DataLoader[Any]:
        return DataLoader(
            _ImageDataset(dataset, split, indices, config, train),
            config.batch_size,
            shuffle=train,
            drop_last=train,
            num_workers=os.cpu_count() or 1,
            pin_memory=device.type == "cuda",
            persistent_workers=True,
            multiprocessing_context="fork",
        )

    train_loader = create_loader(split.train, True)
    eval_loaders = [create_loader(indices, False) for indices in (split.val, *split.targets.values())]
    network = Network(config.backbone, split.num_classes, config.image_size, config.weights).to(device)
    teacher = copy.deepcopy(network)
    mgfa_loss = GatheredLoss(split.num_classes, network.head.in_features, device)
    optimizer = torch.optim.SGD(
        network.parameters(), config.lr, config.momentum, weight_decay=config.weight_decay, nesterov=config.nesterov
    )
    for epoch in range(config.epochs):
        network.train()
        for batch in train_loader:
            images, labels = (tensor.to(device, non_blocking=True).transpose(0, 1).flatten(0, 1) for tensor in batch)
            features, logits = _run_network(network, images)
            if config.method == "sam":
                with torch.no_grad():
                    other_view = _run_network(teacher, images)[1].roll(len(images) // 2, 0)
                divergence = F.kl_div((logits / 10).log_softmax(1), (other_view / 10).softmax(1), reduction="batchmean")
                loss = F.cross_entropy(logits, labels) + 4 * divergence
            else:
                loss = mgfa_loss(features, network.head, labels, epoch / config.epochs)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            if config.method == "sam":
                for average, parameter in zip(teacher.parameters(), network.parameters(), strict=True):
                    average.data.lerp_(parameter.data, 0.0005)
        yield
        network.eval()
        with torch.no_grad():
            for images, labels in chain(*eval_loaders):
                int((_run_network(network, images[:, 0].to(device))[1].argmax(1).cpu() == labels[:, 0]).sum())
        yield
