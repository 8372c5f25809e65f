"""Methods, protocols, sampling, evaluation and model selection, on tiny datasets."""

import random
import shutil

import numpy as np
import pytest
import torch
from conftest import METHODS, TINY_SETTINGS, write_images
from trainers import create_trainer, get_first_batch, train_model

import fourierdg as fdg
from fourierdg.inference.stored_runs import load_run
from fourierdg.methods.registry import resolve_method
from fourierdg.training.evaluation import EvaluationResult
from fourierdg.training.loader import BatchLoader
from fourierdg.training.spec import create_run_config
from fourierdg.training.step import compute_learning_rate, compute_loss
from fourierdg.training.trainer import Trainer


def create_config(method, dataset="pacs", **settings):
    return create_run_config(dataset, resolve_method(method), **settings)


def are_weights_equal(a, b):
    return a.keys() == b.keys() and all(torch.equal(a[name], b[name]) for name in a)


@pytest.mark.parametrize("method", METHODS)
def test_every_method_learns(tiny_dataset_directory, output_directory, method):
    record = fdg.train(tiny_dataset_directory, method, "c", out=output_directory, **TINY_SETTINGS | {"epochs": 6})
    accuracies = [epoch["val_accuracy"] for epoch in record.history]
    assert record.val_accuracy > 80 and record.history[-1]["loss"] < record.history[0]["loss"]
    assert record.selected_epoch == (5 if method == "swad" else max(range(6), key=lambda e: (accuracies[e], e)))
    assert record["target_accuracy"] == record.history[record.selected_epoch]["target_accuracy"]
    assert np.trace(record.get_confusion()) == round(record.target_accuracy * 0.3)
    assert str(tiny_dataset_directory.parent) not in (output_directory / "runs" / f"{record.id}.json").read_text()
    assert not list(output_directory.glob("checkpoints/*"))


@pytest.mark.parametrize(("method", "backbone"), [("sam+mgfa", "resnet18"), ("swad", "convnet")])
def test_the_target_changes_neither_the_weights_nor_the_epoch(
    mutable_dataset_directory, output_directory, method, backbone
):
    settings = TINY_SETTINGS | {"epochs": 3, "backbone": backbone, "weights": "random", "out": output_directory}
    first = fdg.train(mutable_dataset_directory, method, "a", **settings)
    shutil.rmtree(mutable_dataset_directory / "a")
    write_images(mutable_dataset_directory, ["a"], ["ant", "eel", "cat", "zebra"], count=7, seed=9)
    second = fdg.train(mutable_dataset_directory, method, "a", **settings)
    assert first.id != second.id and first.selected_epoch == second.selected_epoch
    assert are_weights_equal(
        load_run(first, output_directory)[1].tensors, load_run(second, output_directory)[1].tensors
    )


def test_methods_share_initial_weights_and_mgfa_at_zero_is_the_baseline(tiny_dataset_directory, output_directory):
    assert are_weights_equal(
        *(create_trainer(method, tiny_dataset_directory).step.network.state_dict() for method in ("erm", "sam"))
    )
    python_state = random.getstate()
    torch_state = torch.get_rng_state()
    runs = [
        fdg.train(tiny_dataset_directory, method, "c", out=output_directory, gamma0=gamma, **TINY_SETTINGS)
        for method, gamma in [("erm", None), ("mgfa", 0), ("mgfa", 1)]
    ]
    weights = [load_run(run, output_directory)[1].tensors for run in runs]
    assert are_weights_equal(*weights[:2]) and not are_weights_equal(*weights[1:])
    assert random.getstate() == python_state and torch.equal(torch.get_rng_state(), torch_state)


def test_sams_loss_is_the_authors(tiny_dataset_directory):
    trainer = create_trainer("sam", tiny_dataset_directory, precision="float32", beta_ramp=0)
    step = trainer.step
    pixels, parameters, labels, domains = get_first_batch(trainer)
    mixing, consistency = step.parts
    consistency.teacher.head.weight.mul_(3)
    batch = mixing.views(fdg.Batch(step.augmentation.apply(pixels, parameters), labels, domains, 3))
    original, mixed = step.network(batch.images)[1].chunk(2)
    teacher_original, teacher_mixed = consistency.teacher(batch.images)[1].chunk(2)
    entropy = torch.nn.functional.cross_entropy
    expected = (entropy(original, labels) + entropy(mixed, batch.soft_labels[16:])) / 2
    expected += 2 * (fdg.consistency_loss(mixed, teacher_original) + fdg.consistency_loss(original, teacher_mixed))
    assert len(batch.images) == 4 * 8
    torch.testing.assert_close(compute_loss(step.network, step.parts, batch), expected)


def test_partners_come_from_each_source_equally(mutable_dataset_directory):
    write_images(mutable_dataset_directory, ["a"], count=60)
    trainer = create_trainer("sam", mutable_dataset_directory)
    partners = np.concatenate([trainer.sample_epoch(epoch).indices[:, 8:] for epoch in range(10)])
    assert np.isin(partners, trainer.split.train).all()
    assert trainer.split.domains[partners].mean() == pytest.approx(0.5, abs=0.04)


def test_resident_and_streamed_batches_are_equal(tiny_dataset_directory):
    pixels = fdg.load_data(tiny_dataset_directory).pixels(16)
    indices = np.random.default_rng(0).integers(90, size=(10, 16))
    for resident in (True, False):
        loader = BatchLoader(pixels, torch.device("cpu"), resident)
        assert np.array_equal(torch.stack(list(loader.iterate_batches(indices))), pixels.images[indices])
        assert not list(loader.iterate_batches([]))


def test_accuracy_and_balanced_accuracy():
    result = EvaluationResult(torch.tensor([[2.0, 0]] * 4), torch.tensor([0, 0, 0, 1]))
    assert (result.accuracy, result.balanced_accuracy) == (75, 50)


def compute_schedule(config, epochs):
    return [compute_learning_rate(config, epoch, 1) for epoch in epochs]


def test_sams_protocol():
    sam = create_config("sam")
    assert (sam.backbone, sam.epochs, sam.batch_size, sam.lr) == ("resnet50", 50, 16, 0.001)
    assert (sam.nesterov, sam.beta, sam.greyscale) == (True, 2, 0)
    assert create_config("erm").epochs == create_config("sam+mgfa").epochs == 50
    assert create_config("fact").policy == "fact"
    office_home = create_config("sam", "office_home")
    assert (office_home.backbone, office_home.beta, office_home.eta) == ("resnet18", 200, 0.2)
    assert compute_schedule(sam, [39, 40]) == pytest.approx([1e-3, 1e-4])
    assert compute_schedule(create_config("sam", epochs=5), [3, 4]) == pytest.approx([1e-3, 1e-4])


def test_mgfas_protocol():
    mgfa = create_config("mgfa", protocol="mgfa")
    assert (mgfa.epochs, mgfa.batch_size, mgfa.nesterov, mgfa.greyscale, mgfa.diagonal) == (100, 128, False, 0.1, False)
    assert create_config("mgfa", backbone="alexnet").diagonal
    digits = create_config("mgfa", protocol="mgfa", backbone="convnet")
    assert (digits.batch_size, digits.lr, digits.flip, digits.image_size) == (126, 0.05, False, 32)
    assert compute_schedule(digits, [19, 20, 59, 60]) == pytest.approx([0.05, 0.005, 5e-4, 5e-5])


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"method": "sma"}, "choose from erm, sam, fact, mgfa"),
        ({"target": "z"}, "choose from a, b, c"),
        ({"backbone": "resnet17"}, "choose from convnet, convnet_bn, alexnet"),
        ({"epochs": 0}, "greater than or equal to 1"),
        ({"lr": float("nan")}, "finite"),
        ({"eta": 2}, "less than or equal to 1"),
        ({"beta": -1}, "greater than or equal to 0"),
        ({"betta": 1}, "unknown setting 'betta'.*beta"),
        ({"batch_size": 55}, "choose from 1 to 54"),
        ({"weights": "nowhere.pt"}, "pretrained, random"),
    ],
)
def test_invalid_settings_raise_a_one_line_error_before_any_work(
    tiny_dataset_directory, output_directory, settings, message
):
    with pytest.raises(fdg.InputError, match=message) as caught:
        fdg.train(
            tiny_dataset_directory, out=output_directory, **{"method": "sam", "target": "c"} | TINY_SETTINGS | settings
        )
    assert "\n" not in str(caught.value) and not output_directory.exists()


def test_divergence_raises_and_writes_no_run_record(tiny_dataset_directory, output_directory):
    with pytest.raises(fdg.RunFailed, match="not finite"):
        fdg.train(tiny_dataset_directory, "erm", "c", out=output_directory, **TINY_SETTINGS | {"lr": 1e12})
    assert not list(output_directory.glob("runs/*"))


@pytest.mark.parametrize(
    "settings",
    [
        {"backbone": "alexnet", "image_size": 64, "weights": "random", "lr": 1e-3},
        {"backbone": "resnet50", "weights": "random", "lr": 1e-3},
        {"optimizer": "adamw", "schedule": "cosine", "lr": 1e-3, "select_by": "balanced_accuracy"},
        {"momentum": 0, "samples": 3},
        {"isotropic": True, "gamma_ramp": False},
    ],
)
def test_other_backbones_and_settings(tiny_dataset_directory, output_directory, settings):
    record = fdg.train(
        tiny_dataset_directory, "mgfa", "c", out=output_directory, **TINY_SETTINGS | {"batch_size": 54} | settings
    )
    assert record.spec.items() >= settings.items() and 0 < record.history[0]["loss"] < 100


def test_local_weights_load_completely_or_raise(tiny_dataset_directory, output_directory, tmp_path):
    state = create_trainer("erm", tiny_dataset_directory, seed=5).step.network.body.state_dict()
    torch.save(state, tmp_path / "body.pt")
    settings = TINY_SETTINGS | {"weights": tmp_path / "body.pt", "lr": 1e-12}
    record = fdg.train(tiny_dataset_directory, "erm", "c", out=output_directory, **settings)
    assert record.weights.startswith("file:")
    assert torch.allclose(load_run(record, output_directory)[1].tensors["body.0.weight"], state["0.weight"])
    torch.save({"0.weight": state["0.weight"]}, tmp_path / "part.pt")
    with pytest.raises(fdg.InputError, match="lacks 7"):
        fdg.train(
            tiny_dataset_directory, "erm", "c", out=output_directory, weights=tmp_path / "part.pt", **TINY_SETTINGS
        )


def test_a_failed_download_never_falls_back_to_random_weights(tiny_dataset_directory, output_directory, monkeypatch):
    def raise_offline(*_, **__):
        raise OSError("offline")

    monkeypatch.setattr("torchvision.models._api.load_state_dict_from_url", raise_offline)
    settings = TINY_SETTINGS | {"backbone": "alexnet", "image_size": 64}
    with pytest.raises(fdg.InputError, match="could not be loaded"):
        fdg.train(tiny_dataset_directory, "erm", "c", out=output_directory, **settings)


def test_out_of_memory_streams_the_images_with_the_same_result(tiny_dataset_directory, monkeypatch, capsys):
    def set_up_streamed_only(self, memory, engine, set_up=Trainer._set_up):
        if memory == "resident":
            raise torch.OutOfMemoryError
        set_up(self, memory, engine)

    monkeypatch.setattr("fourierdg.training.trainer.fits_on_device", lambda *_: True)
    resident = train_model("sam+mgfa", tiny_dataset_directory)
    monkeypatch.setattr(Trainer, "_set_up", set_up_streamed_only)
    streamed = train_model("sam+mgfa", tiny_dataset_directory)
    assert resident.loader.resident_images is not None and streamed.loader.resident_images is None
    assert are_weights_equal(resident.best_state_dict, streamed.best_state_dict)
    assert "images are streamed" in capsys.readouterr().err


def test_out_of_memory_while_streaming_raises_with_advice(tiny_dataset_directory, monkeypatch):
    def raise_out_of_memory(*_):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(Trainer, "_set_up", raise_out_of_memory)
    with pytest.raises(fdg.RunFailed, match=r"lower batch_size or image_size, or try engine=eager"):
        create_trainer("erm", tiny_dataset_directory, engine="captured")


def test_a_long_run_evaluates_the_target_in_ten_epochs_and_validation_in_all(tiny_dataset_directory):
    history = train_model("erm", tiny_dataset_directory, epochs=30, batch_size=54).history
    assert [entry["epoch"] for entry in history if entry["target_accuracy"] is not None] == list(range(2, 30, 3))
    assert all(entry["val_accuracy"] is not None for entry in history)


def test_swad_averages_exactly_its_interval(tiny_dataset_directory):
    trainer = create_trainer("swad", tiny_dataset_directory, epochs=9, swad_optimum=2, swad_overfit=2)
    [part] = trainer.step.parts
    losses = iter([5, 1, 1.1, 1, 1.2, 1.1, 9, 9, 0.1])
    weights = []
    object.__setattr__(part.run, "validation_loss", lambda: next(losses))
    for _ in trainer.iterate_steps():
        if trainer.global_step > len(weights):
            weights.append(trainer.step.network.head.weight.detach().clone())
    steps = trainer.steps_per_epoch
    torch.testing.assert_close(trainer.best_state_dict["head.weight"], torch.stack(weights[steps : 6 * steps]).mean(0))


def test_real_images(external_data_directory, output_directory):
    settings = {"backbone": "convnet", "epochs": 1, "batch_size": 32, "lr": 0.02}
    digits = external_data_directory / "data" / "digits3.tar.gz"
    assert fdg.train(digits, "erm", "usps", out=output_directory, **settings).val_accuracy > 60
    settings = {"backbone": "resnet18", "image_size": 112, "epochs": 1, "gamma_ramp": False, "batch_size": 16}
    record = fdg.train(
        external_data_directory / "data" / "pacs-sample", "mgfa", "photo", out=output_directory, **settings
    )
    assert record.target_accuracy > 28 and "resnet18.tv_in1k" in record.weights and not record.official
