"""Hooks take effect and resume exactly, and invalid parts are rejected before training."""

import json
from itertools import pairwise

import pytest
import torch
from conftest import TINY_SETTINGS
from trainers import (
    BETWEEN_EPOCHS,
    IN_EVERY_STEP,
    NOT_RESUMABLE,
    FrozenNorms,
    Penalised,
    Unfreezing,
    assert_same_state,
    create_trainer,
    run_to_completion,
    run_yields,
    train_model,
)

import fourierdg as fdg
from fourierdg.methods.sam import POLICIES

SETTINGS = {"backbone": "convnet_bn", "batch_size": 27, "epochs": 4}  # two steps an epoch


def get_checkpoint_after(yield_count, part, dataset_directory):
    """Return copies of the checkpoint's tensors, and its metadata after a JSON round trip."""
    trainer = create_trainer(part, dataset_directory, **SETTINGS)
    run_yields(trainer, yield_count)
    tensors, metadata = trainer.get_checkpoint()
    return {name: tensor.clone() for name, tensor in tensors.items()}, json.loads(json.dumps(metadata))


@pytest.mark.parametrize("part", BETWEEN_EPOCHS + IN_EVERY_STEP)
def test_part_resumes_exactly_after_changing_state(tiny_dataset_directory, part):
    uninterrupted = train_model(part, tiny_dataset_directory, **SETTINGS)
    for yield_count, expected_step in [(6, 4), (7, 5), (8, 6)]:  # between epochs, within one, and before evaluation
        checkpoint = get_checkpoint_after(yield_count, part, tiny_dataset_directory)
        resumed = create_trainer(part, tiny_dataset_directory, **SETTINGS)
        resumed.load_checkpoint(*checkpoint)
        assert resumed.global_step == expected_step
        assert_same_state(run_to_completion(resumed), uninterrupted)


@pytest.mark.parametrize("part", NOT_RESUMABLE)
def test_unserializable_state_restarts_the_run(tiny_dataset_directory, capsys, part):
    resumed = create_trainer(part, tiny_dataset_directory, **SETTINGS)
    resumed.load_checkpoint(*get_checkpoint_after(7, part, tiny_dataset_directory))
    assert resumed.global_step == 0 and f"can't hold {part.name}." in capsys.readouterr().err
    assert_same_state(run_to_completion(resumed), train_model(part, tiny_dataset_directory, **SETTINGS))


def test_weights_are_trained_after_unfreezing(tiny_dataset_directory):
    trainer = create_trainer(Unfreezing, tiny_dataset_directory, **SETTINGS)
    weights = [trainer.step.network.body[0].weight.clone() for _ in trainer.iterate_steps()][2::3]  # after each epoch
    assert [not torch.equal(before, after) for before, after in pairwise(weights)] == [True, False, True]


def test_swad_leaves_frozen_batch_norm_frozen(tiny_dataset_directory):
    frozen = train_model([FrozenNorms(frozen_from=0), "swad"], tiny_dataset_directory, **SETTINGS).best_state_dict
    assert not frozen["body.1.running_mean"].any() and frozen["body.1.running_var"].eq(1).all()
    assert train_model("swad", tiny_dataset_directory, **SETTINGS).best_state_dict["body.1.running_mean"].all()


def create_part_class(**members):
    return type("Custom", (Penalised,), members)


@pytest.mark.parametrize(
    ("method", "settings", "message"),
    [
        (
            create_part_class(penality=lambda self, b, o: None),
            {},
            "Custom.penality is not a hook.*did you mean penalty",
        ),
        (create_part_class(on_epoch_start=lambda self, epoch: None), {}, "on_epoch_start is not a hook"),
        (create_part_class(regularise=lambda self, batch, output: None), {}, "the hooks are"),
        (create_part_class(on_step_end=lambda self: None), {}, "on_step_end is not a hook"),
        (create_part_class(pair=True), {}, "did you mean pairs"),
        (
            create_part_class(
                prepare=lambda self: setattr(self, "optimizers", [torch.optim.Adam(self.run.network.parameters())])
            ),
            {},
            "can't hold an optimiser.*own_optimizer",
        ),
        ("coral", {"target": None, "source": "a"}, "only one"),
        ("mixup", {"batch_size": 1}, "batch_size of at least 2"),
        ("mgfa", {"epochs": 1}, "one epoch is the baseline"),
        ("erm", {"backbone": "resnet18", "batch_size": 1}, "batch_size=1"),
    ],
)
def test_invalid_method_raises_before_training(tiny_dataset_directory, method, settings, message):
    with pytest.raises(fdg.InputError, match=message):
        create_trainer(method, tiny_dataset_directory, **settings)


def test_helper_methods_are_not_reported_as_misspelt_hooks(tiny_dataset_directory):
    class PartWithHelpers(fdg.Part):
        def penalties(self, batch, output):
            return output.logits.square()

        def penalty(self, batch, output):
            return sum(self.penalties(batch, output).mean() for _ in range(2))

        def plot(self):
            pass

    history = train_model(PartWithHelpers, tiny_dataset_directory).history
    assert history != train_model("erm", tiny_dataset_directory).history


def test_user_defined_mixing_policy_is_used(tiny_dataset_directory, output_directory, monkeypatch):
    monkeypatch.setitem(POLICIES, "custom", POLICIES["fact"])
    custom, fact = (
        fdg.train(tiny_dataset_directory, "sam", "c", out=output_directory, policy=policy, **TINY_SETTINGS)
        for policy in ("custom", "fact")
    )
    assert custom.history == fact.history and custom.spec["policy"] == "custom"


@pytest.mark.parametrize(("backbone", "hint"), [("convnet", "no batch norm.*convnet_bn"), ("convnet_bn", "lower lr")])
def test_divergence_error_names_the_likely_cause(tiny_dataset_directory, backbone, hint):
    with pytest.raises(fdg.RunFailed, match=hint):
        train_model("mgfa", tiny_dataset_directory, backbone=backbone, lr=1e12, gamma_ramp=False)
