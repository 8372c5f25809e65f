"""The CUDA path on the null device. test_null_gpu.py runs these, in a process that has the device preloaded."""

import gc
import json
import os

import pytest
import sitecustomize as null
import torch
from conftest import METHODS, TINY_OPTIONS, TINY_SETTINGS, run_command, write_images
from model_parts import GatedBranch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from trainers import (
    BETWEEN_EPOCHS,
    IN_EVERY_STEP,
    create_trainer,
    get_first_batch,
    run_to_completion,
    run_yields,
    train_model,
)

import fourierdg as fdg
from fourierdg.benchmark import doctor, suite
from fourierdg.methods.compiling import enable_compilation
from fourierdg.training import loader, torch_internals
from fourierdg.training.cuda_graph import CapturedStep, find_capture_blocker
from fourierdg.training.device import (
    get_default_device,
    log_default_device,
    release_memory,
    select_precision,
    training_context,
)

GIB = 2**30
SHORT = {"batch_size": 16}
RESNET = {"backbone": "resnet18", "image_size": 32}


@pytest.fixture(autouse=True)
def check_graph_validity():
    """No kernel may be left out of a graph, and no graph may copy from the host or use freed memory."""
    with training_context(get_default_device()):
        yield
    assert [null.get_counter(name).value for name in ("escaped", "host_copies", "dangling")] == [0, 0, 0]


@pytest.fixture
def set_gpu_memory():
    """Return a function that sets the GPU's memory in GiB, for one test."""
    total = null.get_counter("total")
    original_bytes = total.value

    def set_memory(gib):
        release_memory()
        total.value = int(gib * GIB)

    yield set_memory
    total.value = original_bytes


@pytest.mark.parametrize(
    ("method", "settings"),
    [(method, {}) for method in METHODS]
    + [
        ("mgfa", {"samples": 2, "resident": False}),
        ("mgfa", {"diagonal": True, "optimizer": "adamw", "precision": "fp16", "clip": 1}),
        ("sam+mgfa+mixstyle", RESNET),
        ("dann+irm+vrex+groupdro+rsc", {"dann_smoothness": 1, "optimizer": "adam", "backbone_lr": 1e-3}),
        ("dann+irm", {"precision": "fp16", "clip": 1, "feature_dropout": 0.1, "freeze_bn": True} | RESNET),
    ],
)
def test_every_method_is_captured_and_replayed(tiny_dataset_directory, method, settings):
    trainer = create_trainer(method, tiny_dataset_directory, "cuda", **SHORT | settings)
    replays = null.get_counter("replays").value
    results = run_to_completion(trainer).compute_results()
    assert results["engine"] == "compiled+captured"
    assert null.get_counter("replays").value - replays == trainer.global_step == 6
    assert results["precision"] == settings.get("precision", "bf16")
    assert results["memory"] == ("resident" if settings.get("resident", True) else "streamed")


@pytest.mark.parametrize("part", BETWEEN_EPOCHS + IN_EVERY_STEP)
def test_a_part_is_captured_again_or_runs_eagerly(tiny_dataset_directory, part):
    """The real allocator reuses a freed address immediately, which hides a tensor that was replaced."""
    trainer = train_model(part, tiny_dataset_directory, "cuda", backbone="convnet_bn", **SHORT)
    assert bool(trainer.executor.graph) == (part in BETWEEN_EPOCHS)


def test_selecting_a_modified_network_keeps_its_graph(tiny_dataset_directory):
    trainer = create_trainer(["ema", GatedBranch], tiny_dataset_directory, "cuda", backbone="convnet_bn", **SHORT)
    replays = null.get_counter("replays").value
    assert run_to_completion(trainer).compute_results()["engine"] == "compiled+captured"
    assert null.get_counter("replays").value - replays == trainer.global_step
    assert not any(tensor.is_cuda for tensor in trainer.snapshot.tensors.values())
    assert "probe_logits" in trainer.get_saved_model().values


def test_garbage_that_synchronises_does_not_prevent_a_capture(tiny_dataset_directory):
    class EarlierGraph:
        def __del__(self):
            torch.cuda.current_stream().synchronize()

    def create_garbage(*_):
        graph = EarlierGraph()
        graph.cycle = graph
        del graph
        if gc.isenabled():
            gc.collect()

    trainer = create_trainer("erm", tiny_dataset_directory, "cuda", "eager", **SHORT)
    trainer.step.register_forward_pre_hook(create_garbage)
    assert find_capture_blocker(trainer.step, get_first_batch(trainer)) is None


def test_a_resumed_run_keeps_its_graph(tiny_dataset_directory):
    first, second = (create_trainer("sam+mgfa", tiny_dataset_directory, "cuda", **SHORT) for _ in range(2))
    run_yields(first, 5)
    second.load_checkpoint(*first.get_checkpoint())
    first.close()
    replays = null.get_counter("replays").value
    assert second.global_step == 4
    assert run_to_completion(second).global_step == 6
    assert null.get_counter("replays").value - replays == 2


class BreaksCapture(fdg.Part):
    def after_step(self):
        if torch.cuda.is_current_stream_capturing():
            torch.cuda.synchronize()


def test_a_failed_capture_leaves_the_process_usable(tiny_dataset_directory, capsys):
    release_memory()
    reserved = torch.cuda.memory_reserved()
    for method, engine in [(["sam", BreaksCapture], "compiled"), ("sam", "compiled+captured")]:
        trainer = train_model(method, tiny_dataset_directory, "cuda", **SHORT)
        assert trainer.executor.name == engine and torch.cuda.current_stream() == torch.cuda.default_stream()
        trainer.close()
    assert "capture failed" in capsys.readouterr().err and torch.cuda.memory_reserved() <= reserved


def test_no_cublas_workspace_outlives_clearing_them():
    """Some versions of torch cache a workspace for each stream, and others free it after each call."""
    matrix = torch.ones(8, 8, device="cuda")
    torch_internals.clear_cublas_workspaces()
    allocated = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    torch.mm(matrix, matrix)
    assert torch.cuda.max_memory_allocated() > allocated + 2**20
    torch_internals.clear_cublas_workspaces()
    assert torch.cuda.memory_allocated() == allocated


def test_release_graph_pool_ends_allocation_from_it_and_frees_it():
    device = get_default_device()
    pool = torch.cuda.graph_pool_handle()
    release_memory()
    reserved = torch.cuda.memory_reserved()
    torch._C._cuda_beginAllocateToPool(device.index, pool)
    torch.empty(64 * 2**20, dtype=torch.uint8, device=device)
    torch_internals.release_graph_pool(device, pool)
    torch_internals.release_graph_pool(device, pool)  # as when torch has released it already
    release_memory()
    assert torch.cuda.memory_reserved() <= reserved


def test_an_earlier_graph_is_not_collected_during_a_capture():
    def step():
        step.count += 1
        if earlier:  # leave a graph that only the collector can free, and enough garbage to trigger it
            cycle = [earlier.pop()]
            cycle.append(cycle)
            del cycle
            step.garbage = [[] for _ in range(100_000)]

    step.device = get_default_device()
    step.count = torch.zeros((), device=step.device)
    earlier = []
    earlier.append(CapturedStep(step, []))
    graph = CapturedStep(step, [])
    replays = null.get_counter("replays").value
    graph()
    assert not earlier and null.get_counter("replays").value == replays + 1 and gc.isenabled()


def test_forty_runs_leave_no_more_memory_than_one(tiny_dataset_directory, output_directory):
    gc.collect()
    gc.freeze()  # so that each run's collection has little to look at
    reserved = []
    for seed in range(40):
        fdg.train(
            tiny_dataset_directory,
            "erm",
            "c",
            out=output_directory,
            seed=seed,
            zeta_rank=0,
            **TINY_SETTINGS | {"epochs": 1, "batch_size": 54},
        )
        reserved.append(torch.cuda.memory_reserved())
    gc.unfreeze()
    assert max(reserved) == reserved[0] <= 4 * 2**20


@pytest.mark.parametrize(("gib", "memory"), [(7.5, "resident"), (4.6, "streamed")])
def test_sam_on_resnet50_fits_on_a_small_gpu(tiny_dataset_directory, set_gpu_memory, monkeypatch, gib, memory):
    def allocate_pacs_too(self, pixels, device, resident, real=loader.BatchLoader.__init__):
        real(self, pixels, device, resident)
        self.pacs = torch.empty(9991 * 224 * 224 * 3 * resident, dtype=torch.uint8, device=device)

    monkeypatch.setattr(loader.BatchLoader, "__init__", allocate_pacs_too)
    monkeypatch.setattr("fourierdg.training.trainer.fits_on_device", lambda *_: True)
    set_gpu_memory(gib)
    trainer = train_model(
        "sam", tiny_dataset_directory, "cuda", backbone="resnet50", image_size=224, batch_size=16, epochs=1
    )
    results = trainer.compute_results()
    assert (results["memory"], results["engine"]) == (
        memory,
        "compiled+captured",
    ) and trainer.evaluator.batch_size < 256
    trainer.close()


def test_running_out_of_gpu_memory_raises_with_advice(tiny_dataset_directory, set_gpu_memory):
    set_gpu_memory(0.05)
    with pytest.raises(fdg.RunFailed, match="lower batch_size"):
        create_trainer("erm", tiny_dataset_directory, "cuda", **RESNET)


class MemoryTrafficCounter(TorchDispatchMode):
    """Sums the bytes that kernels read and write."""

    total = 0
    counting = True

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        launches = null.get_counter("launches").value
        result = function(*args, **(kwargs or {}))
        if self.counting and null.get_counter("launches").value > launches:
            tensors = [leaf for leaf in tree_leaves((args, result)) if isinstance(leaf, torch.Tensor)]
            self.total += sum(min(tensor.nbytes, tensor.untyped_storage().nbytes()) for tensor in tensors)
        return result


def test_the_recipe_moves_under_a_gigabyte_a_step_outside_compiled_code(tmp_path, monkeypatch):
    trainer = create_trainer(
        "best", write_images(tmp_path, count=12), "cuda", "eager", backbone="resnet18", image_size=224, batch_size=64
    )
    traffic = MemoryTrafficCounter()
    batch = get_first_batch(trainer)

    def compile_without_counting(function, **options):
        def call(*arguments):
            traffic.counting = False
            result = function(*arguments)
            traffic.counting = True
            if result is not None and result.requires_grad:  # the backbone's backward pass is compiled too
                result.register_hook(lambda _: setattr(traffic, "counting", False))
            return result

        return call

    trainer.step.optimizers.by_prefix[""].register_step_pre_hook(lambda *_: setattr(traffic, "counting", True))
    monkeypatch.setattr(torch, "compile", compile_without_counting)
    with enable_compilation({}), traffic:
        trainer.step(*batch)
    print(f"{traffic.total / 1e9:.2f} GB outside compiled code")
    assert 0.1e9 < traffic.total < 1e9


def test_inductor_compiles_a_resnet_inside_the_graph(tiny_dataset_directory, monkeypatch, capsys):
    monkeypatch.setattr(torch, "compile", null.real_compile)
    trainer = train_model(
        "mgfa",
        tiny_dataset_directory,
        "cuda",
        backbone="test_resnet",
        image_size=32,
        crop=1,
        flip=False,
        jitter=0,
        **SHORT,
    )
    assert trainer.executor.name == "compiled+captured" and "slow" not in capsys.readouterr().err
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] and not torch._dynamo.utils.counters["graph_break"]


def test_a_study_spreads_over_two_gpus(tiny_dataset_directory, output_directory, tmp_path):
    (tmp_path / "note.py").write_text(
        "import os, pathlib\n"
        "if gpu := os.environ.get('CUDA_VISIBLE_DEVICES'):\n"
        "    (pathlib.Path(__file__).parent / f'gpu-{gpu}').touch()\n"
    )
    study = tmp_path / "two.toml"
    study.write_text(f'data = "{tiny_dataset_directory}"\nmethods = ["sam"]\nseeds = 1\ninclude = ["note.py"]')
    process = run_command(
        "reproduce",
        study,
        "--method=sam",
        "--out",
        output_directory,
        *TINY_OPTIONS,
        env=os.environ | {"NULL_GPUS": "2"},
    )
    records = [json.loads(path.read_text()) for path in output_directory.glob("runs/*.json")]
    assert process.returncode == 0 and "Device: Null sm_90" in process.stderr, process.stderr
    assert sorted(path.name for path in tmp_path.glob("gpu-*")) == ["gpu-0", "gpu-1"]
    assert [(r["engine"], r["memory"], r["engine_gap"]) for r in records] == [("compiled+captured", "resident", 0)] * 3


def test_the_benchmark_names_the_engine_that_it_timed(tmp_path, monkeypatch):
    monkeypatch.setattr(suite, "_run_in_fresh_process", lambda function, *arguments: function(*arguments))
    [row] = next(suite.run_benchmarks(str(write_images(tmp_path, count=25)), ["sam/convnet"])).rows
    assert (row["Engine"], row["Memory"], row["Gap (%)"]) == ("compiled+captured", "resident", 0)
    assert row["Streamed step (ms)"] > 0


def test_doctor_runs_three_engines_and_reports_a_fallback(monkeypatch):
    checks = [("sam", {"backbone": "convnet_bn", "batch_size": 16})]
    table, passed = doctor.run_doctor(checks)
    assert passed and [row["Engine"] for row in table.rows] == ["eager", "compiled", "compiled+captured"]
    monkeypatch.setattr(torch, "compile", None)
    table, passed = doctor.run_doctor(checks)
    assert not passed and [row["Result"] for row in table.rows] == ["ok", "FAILED", "FAILED"]


@pytest.mark.parametrize(
    ("capability", "auto"), [((6, 1), "float32"), ((7, 0), "fp16"), ((7, 5), "fp16"), ((8, 6), "bf16")]
)
def test_auto_precision_is_native_to_the_gpu(monkeypatch, capability, auto):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda *_: capability)
    selected = [select_precision(requested, torch.device("cuda")) for requested in ("auto", "bf16", "float32")]
    assert selected == [auto, auto, "float32"]


def test_float32_means_no_tf32():
    assert not torch.backends.cudnn.allow_tf32 and not torch.backends.cuda.matmul.allow_tf32


def test_an_unsupported_gpu_raises_before_any_work(tiny_dataset_directory, output_directory, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda *_: (7, 0))  # a V100
    log_default_device.cache_clear()
    with pytest.raises(fdg.InputError, match=r"compute capability 7\.0.*from source with CUDA 12"):
        fdg.leave_one_out(tiny_dataset_directory, out=output_directory, **TINY_SETTINGS)
    assert not output_directory.exists()


def test_an_old_driver_stops_before_any_work(tiny_dataset_directory, output_directory):
    process = run_command(
        "train",
        "--data",
        tiny_dataset_directory,
        "--out",
        output_directory,
        *TINY_OPTIONS,
        env=os.environ | {"NULL_DRIVER": "12040"},
    )
    assert process.returncode == 2 and "driver is too old" in process.stderr and "580 or later" in process.stderr, (
        process.stderr
    )
    assert not output_directory.exists()
