"""Tiny trainers, and parts that change their state during training, for the tests of capture and of resuming."""

import collections
import itertools
import math
import random

import numpy as np
import torch
from conftest import TINY_SETTINGS

import fourierdg as fdg
from fourierdg.methods.registry import resolve_method
from fourierdg.training.spec import create_run_config
from fourierdg.training.trainer import Trainer

AUGMENTED_SETTINGS = TINY_SETTINGS | {"crop": 0.8, "flip": True, "jitter": 0.4, "greyscale": 0.1, "weights": "random"}


def create_trainer(method, data, device="cpu", engine="auto", resident=True, **settings):
    method = resolve_method(method)
    device = torch.device(device, 0 if device == "cuda" else None)
    config = create_run_config("tiny", method, **{"target": "c"} | AUGMENTED_SETTINGS | settings)
    return Trainer(config, method.parts, fdg.load_data(data), device, engine, resident=resident)


def run_to_completion(trainer):
    for _ in trainer.iterate_steps():
        pass
    return trainer


def run_yields(trainer, yield_count):
    """Advance by `yield_count` steps and evaluations."""
    for _ in itertools.islice(trainer.iterate_steps(), yield_count):
        pass


def train_model(*arguments, **settings):
    return run_to_completion(create_trainer(*arguments, **settings))


def train_with_engines(method, data, engines=("eager", "captured"), **settings):
    return [train_model(method, data, engine=engine, **settings) for engine in engines]


def get_first_batch(trainer):
    return next(trainer.iterate_batches(trainer.sample_epoch(0), slice(1)))


def assert_same_state(a, b):
    torch.testing.assert_close(a.step.get_tensors(), b.step.get_tensors(), atol=0, rtol=0)
    assert a.history == b.history


class Penalised(fdg.Part):
    strength: float = 0.5

    def penalty(self, batch, output):
        return self.strength * output.features.square().mean()


# These change their state between epochs.


class ScheduledSetting(Penalised):
    def start_epoch(self, epoch):
        self.strength = epoch / 2


class HalvedSetting(Penalised):
    def end_epoch(self, epoch):
        self.strength *= 0.5


class SampledSetting(Penalised):
    def start_epoch(self, epoch):
        self.strength = np.float32(np.random.rand())


class Plateau(Penalised):
    def prepare(self):
        self.lowest = math.inf
        self.losses = []

    def end_epoch(self, epoch):
        self.losses.append(self.run.validation_loss())
        self.strength = self.losses[-1]
        self.lowest = min(self.losses)


class NewTensor(fdg.Part):
    def start_epoch(self, epoch):
        self.weight = torch.full((), epoch / 2, device=self.run.step.device)

    def penalty(self, batch, output):
        return self.weight * output.features.square().mean()


SCHEDULE = {}


class GlobalSchedule(fdg.Part):
    def start_epoch(self, epoch):
        SCHEDULE["weight"] = epoch / 2

    @property
    def weight(self):
        return SCHEDULE["weight"]

    def penalty(self, batch, output):
        return self.weight * output.features.square().mean()


class DropoutSchedule(fdg.Part):
    def prepare(self):
        self.drop = torch.nn.Dropout(0.01)

    def start_epoch(self, epoch):
        self.drop.p = 0.01 + epoch / 4

    def views(self, batch):
        return batch.replace(images=self.drop(batch.images))


class LateHook(fdg.Part):
    def start_epoch(self, epoch):
        if epoch == 1:
            self.run.stages[0].register_forward_hook(lambda module, inputs, x: x * 0.5)


class ChangingHook(fdg.Part):
    def end_epoch(self, epoch):
        if epoch:
            self.handle.remove()
        self.handle = self.run.stages[0].register_forward_hook(lambda module, inputs, x: x / (epoch + 2))


class Unfreezing(fdg.Part):
    def prepare(self):
        self.run.network.body.requires_grad_(False)

    def end_epoch(self, epoch):
        self.run.network.body.requires_grad_(epoch != 1)


class LateLayer(fdg.Part):
    def start_epoch(self, epoch):
        if epoch == 1:
            self.discriminator = torch.nn.Linear(self.run.dim, 1).to(self.run.step.device)

    def penalty(self, batch, output):
        return self.discriminator(output.features).square().mean() if hasattr(self, "discriminator") else None


class FrozenNorms(fdg.Part):
    frozen_from: int = 1

    def start_epoch(self, epoch):
        for module in self.run.network.modules():
            if isinstance(module, torch.nn.BatchNorm2d) and epoch >= self.frozen_from:
                module.eval()


BETWEEN_EPOCHS = [
    ScheduledSetting,
    HalvedSetting,
    SampledSetting,
    Plateau,
    NewTensor,
    GlobalSchedule,
    DropoutSchedule,
    LateHook,
    ChangingHook,
    Unfreezing,
    LateLayer,
    FrozenNorms,
]

# These change their state in every step.


class Rebinding(fdg.Part):
    def prepare(self):
        self.weight = torch.ones(())

    def penalty(self, batch, output):
        return self.weight * output.logits.square().mean()

    def after_step(self):
        self.weight = self.weight * 0.99


class Queue(fdg.Part):
    queue = None

    def penalty(self, batch, output):
        features = output.features.detach()
        self.queue = features if self.queue is None else torch.cat([features, self.queue])[:64]
        return (output.features @ self.queue.T).mean() / 100


class SettingCounter(Penalised):
    def after_step(self):
        self.strength *= 0.9


class LateRandom(Penalised):
    def start_epoch(self, epoch):
        self.noisy = epoch > 0

    def penalty(self, batch, output):
        return super().penalty(batch, output) * (random.random() if self.noisy else 1)


IN_EVERY_STEP = [Rebinding, Queue, SettingCounter, LateRandom]

# No checkpoint can hold the state of these.


class NumpyGenerator(Penalised):
    def prepare(self):
        self.generator = np.random.default_rng(0)

    def penalty(self, batch, output):
        return super().penalty(batch, output) * self.generator.random()


class SlidingWindow(Penalised):
    def prepare(self):
        self.recent = collections.deque(maxlen=3)

    def penalty(self, batch, output):
        self.recent.append(output.features.detach().mean())
        return super().penalty(batch, output) * sum(self.recent)


class PythonGenerator(Penalised):
    def prepare(self):
        self.weights = (1 / n for n in itertools.count(1))

    def penalty(self, batch, output):
        return super().penalty(batch, output) * next(self.weights)


NOT_RESUMABLE = [NumpyGenerator, SlidingWindow, PythonGenerator]
