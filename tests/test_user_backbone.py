"""A module as the backbone, with datasets from Python."""

import copy
import re

import pytest
import torch
from replay import replay_on_the_cpu
from torch import nn
from trainers import assert_same_state, train_model

import fourierdg as fdg
from fourierdg.models import backbones
from fourierdg.provenance.backbone_hash import register_backbone
from fourierdg.studies.launch import is_serializable

SETTINGS = {"image_size": 16, "batch_size": 8, "epochs": 2, "lr": 0.01, "zeta_rank": 0}


class SmallNet(nn.Module):
    def __init__(self, activation=torch.relu):
        super().__init__()
        self.convolution = nn.Conv2d(3, 4, 3, 2)
        self.norm = nn.BatchNorm2d(4)
        self.activation = activation

    def forward(self, x):
        return self.activation(self.norm(self.convolution(x))).view(len(x), -1)  # fails on channels-last tensors


def create_seeded_module(*arguments):
    torch.manual_seed(0)
    return SmallNet(*arguments)


@pytest.fixture(scope="module")
def domains():
    generator = torch.Generator().manual_seed(0)
    labels = torch.arange(24) % 2
    images = torch.rand(3, 24, 3, 16, 16, generator=generator) / 2 + labels.view(-1, 1, 1, 1) / 2
    return {name: torch.utils.data.TensorDataset(tensor, labels) for name, tensor in zip("abc", images, strict=True)}


def test_module_is_copied_and_its_run_is_reused(domains, output_directory):
    module = create_seeded_module().eval()
    before = copy.deepcopy(module.state_dict())
    first = fdg.train(domains, "mgfa", "c", backbone=module, out=output_directory, **SETTINGS)
    torch.testing.assert_close(module.state_dict(), before, atol=0, rtol=0)
    assert not module.training and first.target_accuracy > 90 and first.weights == "given"
    assert (
        fdg.train(domains, "mgfa", "c", backbone=create_seeded_module(), out=output_directory, **SETTINGS).finished
        == first.finished
    )
    module.convolution.bias.data += 0.001
    assert fdg.train(domains, "mgfa", "c", backbone=module, out=output_directory, **SETTINGS).id != first.id


def test_name_depends_on_weights_attributes_and_source():
    frozen = create_seeded_module().requires_grad_(False)
    other_eps = create_seeded_module()
    other_eps.norm.eps = 0.1
    modules = [create_seeded_module(), frozen, other_eps, SmallNet(), create_seeded_module(torch.tanh)]
    modules += [create_seeded_module(lambda x: x.sin()), create_seeded_module(lambda x: x.cos())]
    assert len({register_backbone(module) for module in modules}) == len(modules)


def test_name_ignores_the_weights_without_keep_weights():
    names = [register_backbone(nn.Conv2d(3, width, 3), keep_weights=False) for width in (8, 8, 16)]
    assert names[0] == names[1] != names[2]


def test_random_weights_come_from_each_runs_seed(domains, output_directory):
    settings = SETTINGS | {
        "targets": "c",
        "weights": "random",
        "backbone_lr": 0,
        "keep_weights": True,
        "out": output_directory,
    }
    first = fdg.leave_one_out(domains, "erm", 2, backbone=SmallNet(), **settings)
    second = fdg.leave_one_out(domains, "erm", 2, backbone=SmallNet(), **settings)
    assert [record.finished for record in first.records] == [record.finished for record in second.records]
    weights = [first.analyse("erm", "c", seed).network().body.convolution.weight for seed in (0, 1)]
    assert not torch.equal(*weights)


def test_module_supports_graph_capture_and_is_not_serializable(tiny_dataset_directory, output_directory, monkeypatch):
    replay_on_the_cpu(monkeypatch)
    eager = train_model(
        "sam", tiny_dataset_directory, engine="eager", backbone=register_backbone(create_seeded_module())
    )
    captured = train_model(
        "sam", tiny_dataset_directory, engine="captured", backbone=register_backbone(create_seeded_module())
    )
    assert captured.executor.name == "compiled+captured"
    assert_same_state(captured, eager)
    library_module = nn.Sequential(nn.Conv2d(3, 4, 3), nn.AdaptiveAvgPool2d(1), nn.Flatten())
    results = fdg.leave_one_out(
        tiny_dataset_directory,
        {"Plain": {"method": "erm", "backbone": library_module}},
        targets="c",
        out=output_directory,
        **SETTINGS,
    )
    assert not is_serializable(results.done[0])


def test_export_has_the_weights_and_warns_that_it_has_no_code(
    tiny_dataset_directory, output_directory, monkeypatch, capsys
):
    module = create_seeded_module()
    module.pretrained_cfg = {"mean": (0.25,) * 3, "std": (0.5,) * 3}
    record = fdg.train(tiny_dataset_directory, "erm", "c", backbone=module, out=output_directory, **SETTINGS)
    monkeypatch.delitem(backbones.USER_BACKBONES, record.spec["backbone"])  # as in another process
    backbones.get_backbone_config.cache_clear()
    model_directory = fdg.export(record.id, output_directory / "model", output_directory)
    assert "your own code" in capsys.readouterr().err
    with pytest.raises(fdg.InputError, match="predict can't build own:SmallNet"):
        fdg.predict(model_directory, tiny_dataset_directory / "c")
    with pytest.raises(fdg.InputError, match="pass the module itself"):
        fdg.analyse(record, tiny_dataset_directory).features()

    monkeypatch.chdir(model_directory)
    code = re.search(r"```python(.*?)```", (model_directory / "README.md").read_text(), re.S)[1]
    namespace = {"SmallNet": SmallNet}
    exec(code.replace("body = ...", "body = SmallNet()"), namespace)
    predictions = fdg.analyse(record, tiny_dataset_directory).predictions()
    assert list(map(namespace["predict_label"], predictions.file)) == list(predictions.predicted)
    rows = fdg.predict(model_directory, *predictions.file, backbone=SmallNet())
    assert [row["confidence"] for row in rows] == pytest.approx(list(predictions.confidence), abs=1e-4)
    with pytest.raises(fdg.InputError, match="logits differ"):
        fdg.predict(model_directory, *predictions.file, backbone=SmallNet(torch.tanh))
    assert namespace["preprocessing"]["mean"] == [0.25] * 3
    assert fdg.analyse(record, tiny_dataset_directory, backbone=SmallNet()).features().shape == (90, 4 * 7 * 7)


@pytest.mark.parametrize(
    ("backbone", "message"),
    [
        (SmallNet, r"such as SmallNet\(\)"),
        (nn.Conv2d(3, 4, 3), r"returns \[2, 4, 14, 14\]"),
        (nn.Conv2d(1, 4, 3), "fails on images"),
        (nn.Sequential(nn.Flatten(), nn.LazyLinear(4)), "lazy layers"),
        ("own:SmallNet-12345678", "pass the module itself"),
    ],
)
def test_invalid_backbone_is_rejected(tiny_dataset_directory, output_directory, backbone, message):
    with pytest.raises(fdg.InputError, match=message):
        fdg.train(tiny_dataset_directory, "erm", "c", backbone=backbone, out=output_directory, **SETTINGS)
