"""Learning rates, frozen layers, batches, lengths in steps, a part's optimiser, and logged values."""

import json

import numpy as np
import pytest
import torch
from replay import RecordedGraph, replay_on_the_cpu
from trainers import (
    assert_same_state,
    create_trainer,
    get_first_batch,
    run_to_completion,
    run_yields,
    train_model,
    train_with_engines,
)

import fourierdg as fdg
from fourierdg.training.step import compute_learning_rate

PLAIN_SGD = {"backbone": "convnet_bn", "momentum": 0, "weight_decay": 0, "precision": "float32"}
IN_STEPS = {"epochs": None, "steps": 11, "score_every": 4}


class Probe(fdg.Part):
    def prepare(self):
        self.layer = torch.nn.Linear(self.run.dim, self.run.num_domains)

    def penalty(self, batch, output):
        loss = torch.nn.functional.cross_entropy(self.layer(output.features), batch.domains)
        self.run.log("probe", loss)
        return loss


class AdamProbe(Probe):
    def own_optimizer(self):
        return {"optimizer": "adam", "lr": 0.003}

    def end_epoch(self, epoch):
        if epoch:
            self.run.log("epoch", epoch)


def compute_first_update(trainer):
    """Take one step, and return the change in each tensor."""
    before = {name: tensor.clone() for name, tensor in trainer.step.get_tensors().items()}
    next(trainer.iterate_steps())
    return {name: tensor - before[name] for name, tensor in trainer.step.get_tensors().items()}


def test_backbone_lr_applies_only_to_the_backbone(tiny_dataset_directory):
    default = compute_first_update(create_trainer("erm", tiny_dataset_directory, **PLAIN_SGD, lr=1))
    slow = compute_first_update(create_trainer("erm", tiny_dataset_directory, **PLAIN_SGD, lr=1, backbone_lr=0.25))
    torch.testing.assert_close(slow["network.body.0.weight"], default["network.body.0.weight"] / 4)
    assert torch.equal(slow["network.head.weight"], default["network.head.weight"])


@pytest.mark.parametrize("method", ["erm", "sam+mgfa+dann"])
def test_a_linear_probe_changes_nothing_in_the_backbone(tiny_dataset_directory, method):
    initial = create_trainer(method, tiny_dataset_directory, backbone="convnet_bn").step.network.state_dict()
    best = train_model(method, tiny_dataset_directory, backbone="convnet_bn", backbone_lr=0).best_state_dict
    assert [name for name in initial if not torch.equal(initial[name], best[name])] == ["head.weight", "head.bias"]


def test_frozen_batch_norm_keeps_its_statistics_and_learns_its_scale(tiny_dataset_directory):
    best = train_model("sam+swad", tiny_dataset_directory, backbone="convnet_bn", freeze_bn=True).best_state_dict
    assert not best["body.1.running_mean"].any() and best["body.1.weight"].ne(1).any()


def test_dropout_acts_on_the_features_in_training_only(tiny_dataset_directory):
    network = create_trainer("erm", tiny_dataset_directory, **PLAIN_SGD, feature_dropout=0.5).step.network
    images = torch.rand(4, 3, 16, 16)
    assert not torch.equal(network(images)[0], network(images)[0])
    assert torch.equal(network.eval()(images)[0], network(images)[0])


def test_a_batch_takes_equally_from_each_source(tiny_dataset_directory):
    trainer = create_trainer("sam", tiny_dataset_directory, per_domain=True, batch_size=4)
    indices = trainer.sample_epoch(0).indices
    assert indices.shape == (6, 16) and np.isin(indices, trainer.split.train).all()
    assert (trainer.split.domains[indices[:, :8]] == [0] * 4 + [1] * 4).all()


def test_lengths_in_steps_and_in_epochs_give_the_same_batches(tiny_dataset_directory):
    in_epochs = create_trainer("erm", tiny_dataset_directory)
    in_steps = train_model("erm", tiny_dataset_directory, **IN_STEPS)
    assert [entry["step"] for entry in in_steps.history] == [3, 7, 11] and in_steps.step.count == 11
    expected = np.concatenate([in_epochs.sample_epoch(epoch).indices for epoch in range(2)])[:11]
    assert np.array_equal(np.concatenate([in_steps.sample_epoch(epoch).indices for epoch in range(3)]), expected)
    learning_rates = [compute_learning_rate(in_steps.config, step, 4) for step in (4, 5, 8, 9)]
    assert learning_rates == pytest.approx([1e-2, 1e-3, 1e-3, 1e-4])  # decays after 0.4 and 0.8 of 11 steps


def test_swad_averages_a_short_first_epoch(tiny_dataset_directory):
    trainer = train_model("swad", tiny_dataset_directory, **IN_STEPS | {"steps": 1, "score_every": 4})
    torch.testing.assert_close(trainer.best_state_dict["head.weight"], trainer.step.network.head.weight)
    trainer = create_trainer("swad", tiny_dataset_directory, **IN_STEPS | {"steps": 5})
    run_yields(trainer, 2)  # one step, and its evaluation
    torch.testing.assert_close(trainer.best_state_dict["head.weight"], trainer.step.network.head.weight)


def test_a_parts_own_optimizer_trains_its_parameters_alone(tiny_dataset_directory):
    shared = compute_first_update(create_trainer(Probe, tiny_dataset_directory, **PLAIN_SGD))
    separate = compute_first_update(create_trainer(AdamProbe, tiny_dataset_directory, **PLAIN_SGD))
    assert separate["parts.0.layer.bias"].abs().tolist() == pytest.approx([0.003] * 2, rel=1e-3)  # Adam's first step
    assert torch.equal(separate["network.body.0.weight"], shared["network.body.0.weight"])


def test_logged_values_are_each_epochs_mean(tiny_dataset_directory):
    class Counting(fdg.Part):
        def after_step(self):
            self.run.log("step", self.run.step)
            self.run.log("broken", self.run.step / 0)

    logged = [entry["logged"] for entry in train_model(Counting, tiny_dataset_directory, **IN_STEPS).history]
    assert logged == [{"step": mean, "broken": None} for mean in (2, 5.5, 9.5)]


COMBINED_SETTINGS = IN_STEPS | {
    "backbone": "convnet_bn",
    "backbone_lr": 0.001,
    "per_domain": True,
    "feature_dropout": 0.1,
}
COMBINED_METHOD = [AdamProbe, "dann", "irm"]


@pytest.mark.parametrize("settings", [{"precision": "float32", "freeze_bn": True}, {"precision": "fp16", "clip": 1}])
def test_the_combined_settings_are_replayed_in_a_graph(tiny_dataset_directory, monkeypatch, settings):
    replay_on_the_cpu(monkeypatch)
    settings = COMBINED_SETTINGS | settings | {"irm_after": 5, "image_size": 32, "batch_size": 4}
    eager, captured = train_with_engines(COMBINED_METHOD, tiny_dataset_directory, **settings)
    assert (
        captured.executor.name == "compiled+captured" and RecordedGraph.capture_count <= 2
    )  # a new logged name fails a guard
    assert captured.history[-1]["logged"]["epoch"] == 2
    assert_same_state(captured, eager)


@pytest.mark.parametrize("yield_count", [2, 3, 4, 6, 10])
def test_the_combined_settings_resume_exactly(tiny_dataset_directory, yield_count):
    uninterrupted, stopped, resumed = (
        create_trainer(COMBINED_METHOD, tiny_dataset_directory, **COMBINED_SETTINGS, irm_after=5) for _ in range(3)
    )
    run_yields(stopped, yield_count)
    tensors, values = stopped.get_checkpoint()
    resumed.load_checkpoint(tensors, json.loads(json.dumps(values)))
    assert resumed.global_step == stopped.global_step
    assert_same_state(run_to_completion(resumed), run_to_completion(uninterrupted))


def test_an_overflow_in_fp16_skips_every_optimizer(tiny_dataset_directory):
    trainer = create_trainer([AdamProbe, "dann"], tiny_dataset_directory, image_size=32, precision="fp16")
    before = [parameter.clone() for parameter in trainer.step.network.body.parameters()]
    trainer.step.lr.fill_(0.01)
    trainer.step.loss_scale.fill_(2.0**60)
    for _ in range(2):  # the discriminator's turn, and the network's
        trainer.step(*get_first_batch(trainer))
    assert all(map(torch.equal, before, trainer.step.network.body.parameters()))
    assert all(tensor.isfinite().all() for tensor in trainer.step.get_tensors().values())


def create_part_with_optimizer(overrides):
    return type("Mine", (Probe,), {"own_optimizer": lambda self: overrides})


@pytest.mark.parametrize(
    ("method", "settings", "message"),
    [
        ("erm", {"steps": 10}, "epochs or in steps"),
        ("erm", {"score_every": 10}, "needs a length in steps"),
        ("erm", {"backbone_lr": -1}, "backbone_lr"),
        (create_part_with_optimizer({"rate": 1}), {}, "mine.own_optimizer.*rate"),
        (create_part_with_optimizer({"lr": -1}), {}, "mine.own_optimizer: lr"),
        (create_part_with_optimizer(torch.optim.SGD([torch.zeros(1)])), {}, "must return settings"),
    ],
)
def test_invalid_settings_raise(tiny_dataset_directory, method, settings, message):
    with pytest.raises(fdg.InputError, match=message):
        create_trainer(method, tiny_dataset_directory, **settings)
