"""The compiled and captured step with real values: on a test double of a graph everywhere, and on a GPU where there is one."""

import random

import numpy as np
import pytest
import torch
from conftest import METHODS
from replay import RecordedGraph, replay_on_the_cpu
from trainers import (
    BETWEEN_EPOCHS,
    IN_EVERY_STEP,
    NOT_RESUMABLE,
    LateHook,
    assert_same_state,
    create_trainer,
    get_first_batch,
    run_to_completion,
    run_yields,
    train_model,
    train_with_engines,
)

import fourierdg as fdg
from fourierdg.training.cuda_graph import find_capture_blocker
from fourierdg.training.device import training_context
from fourierdg.training.executor import StepExecutor, compute_relative_errors

SHORT = {"batch_size": 16, "precision": "float32"}
CASES = [(method, {}) for method in METHODS] + [
    ("mgfa", {"samples": 2}),
    ("dann", {"dann_smoothness": 0.1, "dann_dropout": 0.1}),
    ("irm", {"irm_after": 3, "optimizer": "adam"}),
    ("vrex", {"vrex_after": 3}),
    ("groupdro", {}),
    ("rsc", {}),
    ("sam+mgfa+dann+irm+vrex+groupdro+rsc", {"optimizer": "adam"}),
    ("mgfa", {"diagonal": True, "optimizer": "adamw"}),
    ("sam+mgfa+mixstyle", {"backbone": "convnet_bn", "image_size": 32, "precision": "bf16"}),
    ("mgfa", {"image_size": 32, "precision": "fp16", "clip": 1}),
]
requires_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.fixture
def cpu_graphs(monkeypatch):
    replay_on_the_cpu(monkeypatch)


@pytest.mark.parametrize(("method", "settings"), CASES)
def test_a_replayed_method_equals_the_eager_one(tiny_dataset_directory, cpu_graphs, method, settings):
    eager, captured = train_with_engines(method, tiny_dataset_directory, **SHORT | settings)
    assert captured.executor.name == "compiled+captured"
    assert captured.executor.max_relative_error == 0
    assert RecordedGraph.capture_count == 1
    assert_same_state(captured, eager)


@pytest.mark.parametrize("part", BETWEEN_EPOCHS)
def test_a_change_between_epochs_is_captured_again(tiny_dataset_directory, cpu_graphs, part):
    settings = SHORT | {"epochs": 3, "backbone": "convnet_bn"}
    eager, captured = train_with_engines(part, tiny_dataset_directory, **settings)
    assert captured.executor.graph and RecordedGraph.capture_count > 1
    assert_same_state(captured, eager)


@pytest.mark.parametrize("part", IN_EVERY_STEP + NOT_RESUMABLE)
def test_a_change_in_every_step_runs_eagerly(tiny_dataset_directory, cpu_graphs, capsys, part):
    eager, fallback = train_with_engines(part, tiny_dataset_directory, **SHORT)
    assert fallback.executor.name == "eager" and "runs eagerly" in capsys.readouterr().err
    assert_same_state(fallback, eager)


@pytest.mark.parametrize(
    ("penalty", "reason"),
    [
        (lambda self, logits: logits.sum() * float(logits.detach().max()), "reads a value"),
        (lambda self, logits: logits[logits > 0].sum(), "reads a value"),
        (lambda self, logits: logits.sum() * len(logits.tolist()), "tolist"),
        (lambda self, logits: logits.sum() * random.random(), "random numbers"),
        (lambda self, logits: logits.sum() * np.random.rand(), "random numbers"),
        (lambda self, logits: (logits * torch.tensor([1.0, 2, 3])).sum(), "on the host"),
        (lambda self, logits: setattr(self, "calls", getattr(self, "calls", 0) + 1), "awkward.calls"),
        (lambda self, logits: setattr(type(self), "calls", getattr(self, "calls", 0) + 1), "class attribute"),
    ],
)
def test_a_capture_blocker_is_reported(tiny_dataset_directory, capsys, penalty, reason):
    part = type("Awkward", (fdg.Part,), {"penalty": lambda self, batch, output: penalty(self, output.logits)})
    assert create_trainer(part, tiny_dataset_directory, engine="captured").executor.name == "eager"
    assert reason in capsys.readouterr().err


@pytest.mark.parametrize("precision", ["float32", "bf16"])
@pytest.mark.parametrize("dropped_operator", ["_fused_sgd_", "baddbmm_", "_foreach_add_", "grid_sampler_2d"])
def test_a_corrupt_replay_is_caught_before_training(
    tiny_dataset_directory, cpu_graphs, monkeypatch, capsys, dropped_operator, precision
):
    def replay_corrupt(graph, replay=RecordedGraph.replay):
        graph.operations = [entry for entry in graph.operations if entry[0].__name__.split(".")[0] != dropped_operator]
        replay(graph)

    monkeypatch.setattr(RecordedGraph, "replay", replay_corrupt)
    settings = {"batch_size": 16, "image_size": 32, "precision": precision}
    eager, fallback = train_with_engines("mgfa+ema", tiny_dataset_directory, **settings)
    assert "failed the parity check" in capsys.readouterr().err
    assert fallback.compute_results()["engine"] == "eager" and fallback.compute_results()["engine_gap"] > 0.05
    assert_same_state(fallback, eager)


def test_errors_are_relative_to_the_eager_update_of_each_group():
    initial = {"network.fc.weight": torch.zeros(4), "count": torch.tensor(0)}
    expected = {"network.fc.weight": torch.ones(4), "count": torch.tensor(3)}
    actual = {"network.fc.weight": torch.full((4,), 1.01), "count": torch.tensor(0)}
    errors = compute_relative_errors(initial, expected, actual)
    assert errors == pytest.approx({"network.weight": 0.01, "count": 1}, rel=1e-4)


def test_eager_mode_calls_the_step_directly(tiny_dataset_directory, monkeypatch):
    monkeypatch.setattr(StepExecutor, "__call__", None)
    assert train_model("erm", tiny_dataset_directory, engine="eager", **SHORT).global_step == 6


def test_fp16_skips_a_step_that_overflows_and_lowers_its_scale(tiny_dataset_directory, cpu_graphs):
    trainer = create_trainer("erm", tiny_dataset_directory, engine="captured", image_size=32, precision="fp16")
    step = trainer.step
    batch = get_first_batch(trainer)
    step.lr.fill_(0.01)
    initial = step.network.body[0].weight.clone()
    step.loss_scale.fill_(2.0**40)
    trainer.executor.graph(*batch)
    assert torch.equal(step.network.body[0].weight, initial) and step.loss_scale == 2.0**39
    assert all(tensor.isfinite().all() for tensor in step.get_tensors().values())

    step.loss_scale.fill_(2.0**10)
    trainer.executor.graph(*batch)
    exact = create_trainer("erm", tiny_dataset_directory, image_size=32, precision="float32").step
    exact.lr.fill_(0.01)
    exact(*batch)
    update = step.network.body[0].weight - initial
    expected = exact.network.body[0].weight - initial
    assert (update - expected).norm() < 0.1 * expected.norm() and step.steps_at_scale == 1


@pytest.mark.parametrize(("method", "engine"), [("sam+mgfa", "compiled"), ("best", "compiled"), (LateHook, "eager")])
def test_marked_functions_compile_without_graph_breaks_and_match_eager(
    tiny_dataset_directory, monkeypatch, method, engine
):
    """Dynamo and AOT autograd, without Inductor's C++ compiler. The methods share one process, as in a study."""
    monkeypatch.setattr(
        torch, "compile", lambda f, real=torch.compile, **_: real(f, backend="aot_eager", fullgraph=True)
    )
    eager, compiled = train_with_engines(method, tiny_dataset_directory, ("eager", "compiled"), **SHORT)
    assert compiled.executor.name == engine
    torch.testing.assert_close(compiled.step.get_tensors(), eager.step.get_tensors(), atol=1e-4, rtol=1e-3)


def test_a_compiler_failure_falls_back_to_eager(tiny_dataset_directory, monkeypatch, capsys):
    def raise_error(*_):
        raise RuntimeError("no compiler")

    monkeypatch.setattr(torch, "compile", lambda *_, **__: raise_error)
    assert_same_state(
        train_model("sam", tiny_dataset_directory, engine="compiled"), train_model("sam", tiny_dataset_directory)
    )
    assert "no compiler" in capsys.readouterr().err


def test_a_resnets_step_never_reads_a_value_on_the_host(tiny_dataset_directory):
    trainer = create_trainer("sam+mgfa+mixstyle", tiny_dataset_directory, backbone="resnet18")
    assert find_capture_blocker(trainer.step, get_first_batch(trainer)) is None


@pytest.fixture
def cuda():
    with training_context(torch.device("cuda", 0)):
        yield


def flatten_weights(trainer):
    return torch.cat([parameter.detach().flatten() for parameter in trainer.step.network.parameters()])


def compute_weight_error(actual, expected, initial):
    """Return the distance between two trainers' weights, relative to how far `expected` moved from `initial`."""
    error = flatten_weights(actual) - flatten_weights(expected)
    update = flatten_weights(expected) - flatten_weights(initial)
    return float(error.norm() / update.norm())


@requires_gpu
@pytest.mark.parametrize("method", ["erm", "sam+mgfa", "best", *BETWEEN_EPOCHS])
def test_on_a_gpu_the_three_engines_agree(tiny_dataset_directory, cuda, method):
    settings = {"precision": "float32", "epochs": 3, "batch_size": 16, "lr": 1e-3}
    start = create_trainer(method, tiny_dataset_directory, "cuda", "eager", **settings)
    eager = train_model(method, tiny_dataset_directory, "cuda", "eager", **settings)
    for engine, resident in [("compiled", True), ("captured", True), ("captured", False)]:
        fast = train_model(method, tiny_dataset_directory, "cuda", engine, resident, **settings)
        assert engine in fast.executor.name or method not in METHODS
        assert bool(fast.executor.graph) == (engine == "captured") and compute_weight_error(fast, eager, start) < 0.03


@requires_gpu
@pytest.mark.parametrize(("method", "settings"), CASES)
def test_on_a_gpu_every_method_passes_the_parity_check(tiny_dataset_directory, cuda, method, settings):
    assert train_model(method, tiny_dataset_directory, "cuda", **SHORT | settings).executor.name == "compiled+captured"


@requires_gpu
def test_on_a_gpu_a_captured_run_resumes(tiny_dataset_directory, cuda):
    start, uninterrupted, first, second = (
        create_trainer("sam+mgfa", tiny_dataset_directory, "cuda", precision="float32", lr=1e-3) for _ in range(4)
    )
    run_yields(first, 9)
    second.load_checkpoint(*first.get_checkpoint())
    assert second.global_step == 8
    assert compute_weight_error(run_to_completion(second), run_to_completion(uninterrupted), start) < 0.03


@requires_gpu
def test_on_a_gpu_fp16_learns_and_survives_an_overflow(tiny_dataset_directory, cuda):
    trainer = create_trainer(
        "sam+mgfa", tiny_dataset_directory, "cuda", backbone="convnet_bn", precision="fp16", epochs=10
    )
    trainer.step.loss_scale.fill_(2.0**24)
    results = run_to_completion(trainer).compute_results()
    assert results["engine"] == "compiled+captured" and trainer.step.loss_scale < 2**24 and results["val_accuracy"] > 80


@requires_gpu
def test_on_a_gpu_mixing_gives_the_cpus_images():
    x, other = torch.rand(2, 4, 3, 224, 224, generator=torch.Generator().manual_seed(0))
    difference = fdg.fourier_mix(x.cuda(), other.cuda(), 0.3, 0.6).cpu() - fdg.fourier_mix(x, other, 0.3, 0.6)
    assert difference.abs().mean() < 1 / 255
