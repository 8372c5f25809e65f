"""DANN, IRM, VREx, GroupDRO and RSC: parity with DomainBed, and combination with SAM and MGFA. SWAD's interval."""

import json

import pytest
import torch
from conftest import ROOT
from same_tensors import CASES, build_case_step, iterate_batches
from trainers import create_trainer, train_model

import fourierdg as fdg

DOMAINBED = json.loads((ROOT / "tests/domainbed.json").read_bytes())
BASELINES = ["dann", "irm", "vrex", "groupdro", "rsc"]


def flatten_tensors(tensors):
    return torch.cat([tensor.detach().flatten() for tensor in tensors]).tolist()


@pytest.mark.parametrize("case", CASES)
def test_losses_gradients_and_weights_match_domainbed(case):
    step = build_case_step(case)
    reference = DOMAINBED["steps"][case]
    gradients = []
    latest_gradients = {}
    for parameter in step.parameters():
        parameter.register_hook(lambda gradient, key=parameter: latest_gradients.update({key: gradient.clone()}))
    for (pixels, labels, domains), (loss_name, expected_loss) in zip(
        iterate_batches(), reference["losses"], strict=True
    ):
        logits = step.network(pixels.permute(0, 3, 1, 2) / 255)[1]
        task_loss = torch.nn.functional.cross_entropy(logits, labels).item()
        step.start_epoch(0)
        step(pixels, torch.zeros(len(labels), 25), labels, domains)
        total_loss = step.loss_sum.item()  # for DANN, the task loss plus the discriminator's
        discriminator_loss = total_loss - task_loss
        losses = {"loss": total_loss, "disc_loss": discriminator_loss, "gen_loss": task_loss - 0.5 * discriminator_loss}
        assert losses[loss_name] == pytest.approx(expected_loss, rel=2e-5)
        updated_module = step.parts if loss_name == "disc_loss" else step.network
        gradients.append(flatten_tensors(latest_gradients[parameter] for parameter in updated_module.parameters()))
    for actual, expected in zip(gradients[-2:], reference["last gradients"], strict=True):
        assert actual == pytest.approx(expected, abs=2e-5 * max(map(abs, expected)))
    assert flatten_tensors(step.parameters()) == pytest.approx(reference["weights"], abs=1e-5)


@pytest.mark.parametrize("method", BASELINES)
def test_baseline_learns_the_demo(method, output_directory):
    settings = {"epochs": 2, "image_size": 16, "zeta_rank": 0}
    if method in ("irm", "vrex"):
        settings[f"{method}_after"] = 60
    record = fdg.train("demo", method, "printed", out=output_directory, **settings)
    assert record.history[-1]["val_accuracy"] > 50  # chance level is 10


@pytest.mark.parametrize("method", BASELINES)
def test_baseline_combines_with_sam_and_mgfa_when_batches_lack_a_domain(tiny_dataset_directory, method):
    combined = train_model(f"sam+mgfa+{method}", tiny_dataset_directory, batch_size=2, lr=1e-3)
    control = train_model("sam+mgfa", tiny_dataset_directory, batch_size=2, lr=1e-3)
    assert all(tensor.isfinite().all() for tensor in combined.step.get_tensors().values())
    assert not torch.equal(combined.best_state_dict["head.weight"], control.best_state_dict["head.weight"])


@pytest.mark.parametrize("method", ["dann", "vrex", "groupdro"])
def test_method_requires_multiple_source_domains(tiny_dataset_directory, method):
    with pytest.raises(fdg.InputError, match="only one"):
        create_trainer(method, tiny_dataset_directory, target=None, source="a")


def test_swad_leaves_out_final_epochs_above_its_threshold(tiny_dataset_directory):
    trainer = create_trainer("swad", tiny_dataset_directory, epochs=7, swad_optimum=1, swad_overfit=3)
    [part] = trainer.step.parts
    losses = iter([1, 1, 8, 1, 1, 8, 8])
    object.__setattr__(part.run, "validation_loss", lambda: next(losses))
    weights = {}
    for _ in trainer.iterate_steps():
        weights[trainer.global_step] = trainer.step.network.head.weight.detach().clone()
    expected = torch.stack([weights[step + 1] for step in range(5 * trainer.steps_per_epoch)]).mean(0)
    torch.testing.assert_close(part.evaluated().head.weight, expected)
