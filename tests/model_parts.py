"""Parts that change the network's forward pass. The tests also pass this file to `--include`."""

import copy

import numpy as np
import torch
from torch import nn
from torch.nn.utils import parametrizations, prune

import fourierdg as fdg


class GatedBranch(fdg.Part):
    """Its hook is a bound method, and its layers act differently in training mode."""

    def prepare(self):
        self.branch = nn.Sequential(nn.Conv2d(64, 64, 1), nn.BatchNorm2d(64), nn.Dropout(0.3), nn.Sigmoid())
        self.run.stages[1].register_forward_hook(self.apply_gate)

    def apply_gate(self, module, inputs, output):
        return output * self.branch(output)


class ScheduledGain(fdg.Part):
    gains: tuple[float, ...] = (0.5, 1.5, 3.0)

    def prepare(self):
        assert isinstance(self.gains, tuple)
        self.generator = np.random.default_rng(0)  # can't be restored, and serves only training
        self.run.network.body.register_forward_hook(lambda module, inputs, output: output * self.gain)

    def start_epoch(self, epoch):
        self.gain = self.gains[epoch]

    def views(self, batch):
        return batch.replace(images=batch.images * self.generator.uniform(0.9, 1))


class PatchedForward(fdg.Part):
    def prepare(self):
        convolution = self.run.network.body[0]
        original_forward = convolution.forward
        convolution.forward = lambda images: original_forward(images).abs()


class InsertedLayers(fdg.Part):
    def prepare(self):
        self.run.network.body.insert(1, nn.Conv2d(64, 64, 1))
        self.run.network.head = nn.Linear(self.run.dim, self.run.num_classes, bias=False)


class LateShift(fdg.Part):
    def start_epoch(self, epoch):
        if epoch == 1:
            self.shift = nn.Parameter(torch.full((64,), 0.5, device=self.run.step.device))
            self.run.network.body.register_forward_hook(lambda module, inputs, output: output + self.shift)


class ChangedEpsilon(fdg.Part):
    def end_epoch(self, epoch):
        self.run.network.body[1].eps = 1.0 + epoch


class ChangedNormalisation(fdg.Part):
    def prepare(self):
        self.run.network.mean.add_(0.25)


class FlipEnsemble(nn.Module):
    def __init__(self, network):
        super().__init__()
        self.member = network

    def forward(self, images):
        features, logits = self.member(images)
        return features, logits + self.member(images.flip(3))[1]


class FlipAveraging(fdg.Part):
    def end_epoch(self, epoch):
        self.ensemble = FlipEnsemble(copy.deepcopy(self.run.network).requires_grad_(False))

    def evaluated(self):
        return self.ensemble


class SpectralNorm(fdg.Part):
    def prepare(self):
        parametrizations.spectral_norm(self.run.network.body[4])
        parametrizations.weight_norm(self.run.network.head)


class Pruning(fdg.Part):
    def end_epoch(self, epoch):
        prune.l1_unstructured(self.run.network.head, "weight", 0.2)


class TrainingNoise(fdg.Part):
    def prepare(self):
        self.run.stages[0].register_forward_hook(lambda _, inputs, x: x + torch.rand_like(x) if self.training else x)


class HiddenState(fdg.Part):
    """Its hook reads a tensor that no module owns."""

    def prepare(self):
        offset = torch.zeros(())
        self.offsets = [offset]
        self.run.network.body.register_forward_hook(lambda module, inputs, output: output + offset)

    def after_step(self):
        self.offsets[0] += 0.05
