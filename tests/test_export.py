"""Exported models, and predictions from them."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import timm
import torch
from conftest import ROOT, TINY_SETTINGS

import fourierdg as fdg

STANDALONE_SCRIPT = """
import sys
files = sorted(Path(sys.argv[1]).glob("*/*.png"))
print(json.dumps([predict_label(path) for path in files]))
assert "fourierdg" not in sys.modules
"""


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"backbone": "convnet_bn"},
        {"backbone": "resnet18", "image_size": 32},
        {"backbone": "vit_tiny_patch16_224", "image_size": 32, "weights": "random", "optimizer": "adamw", "lr": 1e-4},
    ],
)
def test_exported_model_reproduces_the_accuracy_without_fourierdg(
    tiny_dataset_directory, output_directory, tmp_path, settings
):
    record = fdg.train(tiny_dataset_directory, "mixstyle+ema", "c", out=output_directory, **TINY_SETTINGS | settings)
    model_directory = fdg.export(record.id, tmp_path / "model", output_directory)
    code = (model_directory / "README.md").read_text().split("```")[1].removeprefix("python") + STANDALONE_SCRIPT
    output = subprocess.check_output([sys.executable, "-c", code, tiny_dataset_directory / "c"], cwd=model_directory)
    predictions = fdg.predict(model_directory, tiny_dataset_directory / "c")
    assert json.loads(output) == [prediction["label"] for prediction in predictions]
    correct_count = sum(Path(prediction["path"]).parent.name == prediction["label"] for prediction in predictions)
    assert 100 * correct_count / 30 == record.target_accuracy
    torch.testing.assert_close(
        torch.tensor([prediction["confidence"] for prediction in predictions]).double(),
        torch.tensor(record.get_probabilities()[1].max(1)),
        atol=0.003,
        rtol=0,
    )


def test_export_and_predict_reject_invalid_input_and_format_1_loads(
    mutable_dataset_directory, output_directory, tmp_path
):
    record = fdg.train(mutable_dataset_directory, "erm", "c", out=output_directory, **TINY_SETTINGS)
    with pytest.raises(fdg.InputError, match="not empty"):
        fdg.export(record, mutable_dataset_directory, output_directory)
    with pytest.raises(fdg.InputError, match=record.id):
        fdg.export("nonsense", tmp_path / "model", output_directory)
    model_directory = fdg.export(record, tmp_path / "model", output_directory)
    expected = fdg.predict(model_directory, mutable_dataset_directory / "c")
    (model_directory / "config.json").write_bytes((ROOT / "tests" / "formats" / "model-1.json").read_bytes())
    assert fdg.predict(model_directory, mutable_dataset_directory / "c") == expected
    (mutable_dataset_directory / "c" / "cat" / "1.png").write_text("no image")
    with pytest.raises(fdg.InputError, match=r"1\.png: does not decode"):
        fdg.predict(model_directory, mutable_dataset_directory / "c")


def test_export_and_predict_import_no_analysis_libraries():
    code = "import sys; from fourierdg import export, predict; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert "fourierdg.inference.predict" in modules
    assert not {"matplotlib", "pandas", "sklearn"} & set(modules)


def test_export_fails_if_timms_model_gives_other_logits(tiny_dataset_directory, output_directory, monkeypatch):
    settings = TINY_SETTINGS | {"backbone": "test_resnet", "weights": "random", "image_size": 64, "epochs": 1}
    record = fdg.train(tiny_dataset_directory, "erm", "c", out=output_directory, **settings)
    create_model = timm.create_model

    def create_other_model(*arguments, num_classes, **options):
        return create_model(*arguments, num_classes=num_classes, global_pool="max" if num_classes else "avg", **options)

    monkeypatch.setattr(timm, "create_model", create_other_model)
    with pytest.raises(fdg.InputError, match="timm's test_resnet gives other logits"):
        fdg.export(record, output_directory / "model")
    assert not (output_directory / "model").exists()
