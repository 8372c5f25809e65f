"""The history, the record, `analyse` and `predict` describe the same model."""

import json
import shutil

import model_parts
import numpy as np
import pytest
import safetensors.torch
import torch
from conftest import TINY_SETTINGS
from model_parts import (
    ChangedEpsilon,
    ChangedNormalisation,
    FlipAveraging,
    GatedBranch,
    HiddenState,
    InsertedLayers,
    LateShift,
    PatchedForward,
    Pruning,
    ScheduledGain,
    SpectralNorm,
    TrainingNoise,
)
from replay import replay_on_the_cpu
from trainers import assert_same_state, create_trainer, run_to_completion, run_yields, train_model, train_with_engines
from typer.testing import CliRunner

import fourierdg as fdg
from fourierdg.cli import app
from fourierdg.errors import CorruptFileError
from fourierdg.inference.stored_runs import load_run
from fourierdg.methods.base import PART_REGISTRY
from fourierdg.methods.registry import BUILT_IN_METHODS
from fourierdg.results.predictions import Predictions, get_predictions_path, read_predictions, write_predictions
from fourierdg.training import trainer as trainer_module
from fourierdg.training.checkpoints import load_tensors, save_tensors
from fourierdg.training.evaluation import EvaluationResult
from fourierdg.training.trained_model import use_trained_model

SETTINGS = TINY_SETTINGS | {"backbone": "convnet_bn", "batch_size": 27, "epochs": 3, "precision": "float32"}


@pytest.fixture
def select_epoch(monkeypatch):
    """Return a function that makes source validation select the given epoch."""
    return lambda epoch: monkeypatch.setattr(trainer_module, "is_better", lambda entry, *_: entry["epoch"] <= epoch)


@pytest.fixture
def train(tiny_dataset_directory, output_directory):
    return lambda method, target="c": fdg.train(
        tiny_dataset_directory, method, target, out=output_directory, **SETTINGS
    )


def compute_logits(model, dataset, indices):
    images = torch.from_numpy(dataset.pixels(16).images[indices]).permute(0, 3, 1, 2) / 255
    return model(images)[1].detach()


def assert_one_model(record, data_directory, output_directory):
    """Compare every view of the run's model, and return its exported configuration."""
    selected = record.history[record.selected_epoch]
    assert record.target_accuracy == selected["target_accuracy"]
    stored = read_predictions(output_directory, record.id)
    run = fdg.analyse(record, data_directory)
    model = run.network()
    actual = compute_logits(model, run.dataset, stored.indices).softmax(1)
    np.testing.assert_allclose(actual, stored.probabilities, atol=1e-4)
    val = run._split.val
    labels = torch.from_numpy(run._split.labels[val])
    val_loss = torch.nn.functional.cross_entropy(compute_logits(model, run.dataset, val), labels)
    assert float(val_loss) == pytest.approx(selected["val_loss"], abs=1e-4)

    frame = run.predictions()
    model_directory = fdg.export(record, output_directory / "model")
    predictions = fdg.predict(model_directory, *frame.file)
    assert [row["label"] for row in predictions] == list(frame.predicted)
    assert [row["confidence"] for row in predictions] == pytest.approx(list(frame.confidence), abs=1e-4)
    assert 100 * frame.right.mean() == pytest.approx(record.target_accuracy)
    return json.loads((model_directory / "config.json").read_text())


@pytest.mark.parametrize("method", BUILT_IN_METHODS)
def test_built_in_method_has_one_plain_model(train, select_epoch, tiny_dataset_directory, output_directory, method):
    select_epoch(1)
    assert "parts" not in assert_one_model(train(method), tiny_dataset_directory, output_directory)


@pytest.mark.parametrize(
    ("method", "epoch", "needs_code"),
    [
        (GatedBranch, 1, True),
        (["ema", GatedBranch], 1, True),
        (["swad", "mixstyle", PatchedForward], 2, True),
        (ScheduledGain, 1, True),
        (["ema", "sam", InsertedLayers], 0, True),
        (LateShift, 0, False),
        (["ema", LateShift], 1, True),
        (ChangedEpsilon, 1, True),
        (ChangedNormalisation, 1, True),
        (FlipAveraging, 1, True),
        (["ema", SpectralNorm], 1, False),
        (Pruning, 1, False),
        (TrainingNoise, 1, False),
    ],
)
def test_modified_network_has_one_model(
    train, select_epoch, tiny_dataset_directory, output_directory, method, epoch, needs_code
):
    select_epoch(epoch)
    record = train(method)
    assert record.selected_epoch == epoch
    model_config = assert_one_model(record, tiny_dataset_directory, output_directory)
    assert ("parts" in model_config) == needs_code
    assert ("architecture" in model_config) != needs_code


@pytest.mark.parametrize("part", [GatedBranch, PatchedForward, LateShift])
def test_average_without_momentum_equals_the_modified_network(tiny_dataset_directory, part):
    expected = train_model(part, tiny_dataset_directory, **SETTINGS)
    actual = train_model(["ema", part], tiny_dataset_directory, ema_momentum=0, **SETTINGS)
    for actual_entry, expected_entry in zip(actual.history, expected.history, strict=True):
        assert actual_entry == pytest.approx(expected_entry, rel=1e-3)


@pytest.mark.parametrize("method", ["ema", "swad"])
def test_part_without_effect_leaves_the_average_unchanged(tiny_dataset_directory, method):
    class Inert(fdg.Part):
        pass

    expected = train_model(["mixstyle", method], tiny_dataset_directory, **SETTINGS)
    actual = train_model(["mixstyle", method, Inert], tiny_dataset_directory, **SETTINGS)
    assert actual.history == expected.history
    assert actual.snapshot is None
    for name in ("head.weight", "body.5.running_var"):
        assert torch.equal(actual.best_state_dict[name], expected.best_state_dict[name])


def test_average_rejects_a_tensor_that_is_replaced_during_training(tiny_dataset_directory):
    with pytest.raises(fdg.InputError, match=r"can't follow head\.weight.*prepare"):
        train_model(["ema", Pruning], tiny_dataset_directory, **SETTINGS)


def test_evaluation_leaves_a_parts_layers_unchanged(tiny_dataset_directory):
    trainer = train_model(GatedBranch, tiny_dataset_directory, **SETTINGS)
    norm = trainer.step.parts[0].branch[1]
    trainer.step.parts[0].run.validation_loss()
    with use_trained_model(trainer.step) as model:
        assert norm in model.modules()
    assert norm.training
    assert norm.num_batches_tracked == trainer.global_step


def test_captured_step_selects_the_same_model(tiny_dataset_directory, monkeypatch):
    replay_on_the_cpu(monkeypatch)
    eager, captured = train_with_engines(["ema", GatedBranch], tiny_dataset_directory, **SETTINGS)
    assert "captured" in captured.executor.name
    assert_same_state(captured, eager)
    torch.testing.assert_close(captured.snapshot.tensors, eager.snapshot.tensors, atol=0, rtol=0)


@pytest.mark.parametrize("method", [GatedBranch, ["ema", LateShift]])
def test_checkpoint_holds_the_selected_model(tiny_dataset_directory, select_epoch, tmp_path, capsys, method):
    select_epoch(1)
    first = create_trainer(method, tiny_dataset_directory, **SETTINGS)
    run_yields(first, 7)
    save_tensors(tmp_path / "checkpoint", *first.get_checkpoint())
    tensors, values = load_tensors(tmp_path / "checkpoint")
    resumed = create_trainer(method, tiny_dataset_directory, **SETTINGS)
    resumed.load_checkpoint(tensors, values)
    assert resumed.global_step == 5
    expected = run_to_completion(first).get_saved_model()
    actual = run_to_completion(resumed).get_saved_model()
    assert actual.values == expected.values
    torch.testing.assert_close(actual.tensors, expected.tensors, atol=0, rtol=0)
    np.testing.assert_equal(resumed.compute_results(), first.compute_results())

    del values["snapshot"]  # as in format 2
    restarted = create_trainer(method, tiny_dataset_directory, **SETTINGS)
    restarted.load_checkpoint(tensors, values)
    assert restarted.global_step == 0
    assert "lacks the parts' state" in capsys.readouterr().err


def test_model_loads_only_with_its_parts_code(train, tiny_dataset_directory, output_directory, tmp_path, monkeypatch):
    record = train(PatchedForward, target=None)
    model_directory = fdg.export(record, tmp_path / "model")
    images = tiny_dataset_directory / "c"
    expected = fdg.predict(model_directory, images)
    assert "patched_forward" in (model_directory / "README.md").read_text()
    included_file = shutil.copy(model_parts.__file__, model_directory / "parts.py")
    registry = dict(PART_REGISTRY)
    monkeypatch.delitem(PART_REGISTRY, "patched_forward")
    calls = [
        lambda: fdg.predict(model_directory, images),
        lambda: fdg.export(record, tmp_path / "other"),
        fdg.analyse(record).network,
    ]
    for call in calls:
        with pytest.raises(fdg.InputError, match=r"not defined: patched_forward.*--include"):
            call()
    type("PatchedForward", (fdg.Part,), {})  # an edited definition
    for call in calls:
        with pytest.raises(fdg.InputError, match="logits differ"):
            call()
    assert not (tmp_path / "other").exists()
    arguments = ["predict", model_directory, images, "--json", "--include", included_file]
    result = CliRunner().invoke(app, list(map(str, arguments)))
    PART_REGISTRY.update(registry)
    assert json.loads(result.stdout) == expected


def test_unrestorable_state_keeps_the_record_exact_and_is_not_exported(train, select_epoch, tmp_path):
    select_epoch(0)
    record = train(HiddenState)
    assert record.target_accuracy == record.history[0]["target_accuracy"]
    for call in (lambda: fdg.export(record, tmp_path / "model"), fdg.analyse(record).network):
        with pytest.raises(fdg.InputError, match="state that a file can't hold"):
            call()


def test_changed_weights_are_detected(train, tiny_dataset_directory, output_directory, tmp_path):
    record = train("erm")
    model_directory = fdg.export(record, tmp_path / "model")
    state = safetensors.torch.load_file(model_directory / "model.safetensors")
    safetensors.torch.save_file(state | {"17.bias": state["17.bias"] + 1}, tmp_path / "changed")
    (tmp_path / "changed").replace(model_directory / "model.safetensors")
    with pytest.raises(fdg.InputError, match="logits differ"):
        fdg.predict(model_directory, tiny_dataset_directory / "c")
    tensors = load_run(record)[1].tensors
    tensors["head.weight"] *= 3
    save_tensors(output_directory / "weights" / f"{record.id}.safetensors", tensors)  # no probe logits, as in format 2
    with pytest.raises(fdg.InputError, match="doesn't give the record's predictions"):
        fdg.analyse(record, tiny_dataset_directory).features()


def test_record_of_many_classes_has_the_exact_confusion_matrix(train):
    logits = torch.randn(50, 600, generator=torch.Generator().manual_seed(0)) / 100  # every probability rounds to 0
    logits[0] = 0  # a tie
    labels = torch.arange(50)
    fields = {"classes": list(map(str, range(600))), "train_counts": [1] * 600}
    fields["predictions"] = EvaluationResult(logits, labels).encode_predictions()
    record = train("erm")
    assert json.loads(record.path.read_text())["confusion"] is None
    expected = np.zeros((600, 600), int)
    expected[labels, logits.argmax(1)] = 1
    assert record.model_copy(update=fields).get_confusion() == expected.tolist()


def test_predictions_file_round_trips_and_rejects_damage(tmp_path):
    assert read_predictions(tmp_path, "run") is None
    expected = Predictions(np.array([7, 3]), np.array([0, 4]), np.full((2, 4), 0.25, np.float32))
    write_predictions(tmp_path, "run", expected)
    np.testing.assert_equal(read_predictions(tmp_path, "run"), expected)
    path = get_predictions_path(tmp_path, "run")
    data = path.read_bytes()
    for damaged in (b"", b"text", data[:-30], data.replace(expected.probabilities.tobytes(), bytes(32))):
        path.write_bytes(damaged)
        with pytest.raises(CorruptFileError):
            read_predictions(tmp_path, "run")
    np.savez(path, format=2)
    with pytest.raises(fdg.InputError, match="upgrade"):
        read_predictions(tmp_path, "run")
