"""Resuming after a kill, a signal, a corrupt file or a full disk."""

import contextlib
import errno
import itertools
import json
import shutil
import signal
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from conftest import ROOT, TINY_SETTINGS, write_images

import fourierdg as fdg
from fourierdg.results.output_directory import OutputDirectory
from fourierdg.results.records import RunRecord
from fourierdg.studies.deadline import Deadline
from fourierdg.studies.worker import run_jobs
from fourierdg.training import checkpoints
from fourierdg.training.checkpoints import load_tensors


def get_only_file(directory):
    [path] = directory.glob("[!.]*")
    return path


def train_tiny(data, method, output_directory):
    return fdg.train(data, method, "c", out=output_directory, **TINY_SETTINGS)


def test_a_killed_run_resumes_bit_for_bit(tiny_dataset_directory, tmp_path):
    methods = ["erm", "sam", "fact", "mgfa", "sam+mgfa", "best", "mixup+coral+swad", "counting"]
    process = subprocess.run(
        [sys.executable, ROOT / "tests" / "kill_and_resume.py", tiny_dataset_directory, tmp_path, *methods],
        capture_output=True,
        text=True,
        timeout=400,
    )
    assert process.returncode == 0, process.stderr
    kill_counts = [int(line.split()[1]) for line in process.stdout.splitlines()]
    assert all(kill_counts) and process.stderr.count("resumes at step") >= len(methods)
    for method in methods:
        directories = [tmp_path / method / name for name in ("uninterrupted", "killed")]
        expected, resumed = (RunRecord.read(get_only_file(directory / "runs")) for directory in directories)
        assert resumed.history == expected.history
        weights = [load_tensors(get_only_file(directory / "weights"))[0] for directory in directories]
        torch.testing.assert_close(*weights, atol=0, rtol=0)
        assert not list((tmp_path / method / "killed" / "checkpoints").iterdir())


def train_until_deadline(data, output_directory, method="sam"):
    with pytest.MonkeyPatch.context() as patch, pytest.raises(fdg.RunFailed, match="resumes"):
        call_counter = itertools.count()
        patch.setattr(Deadline, "is_reached", property(lambda _: next(call_counter) > 10))
        train_tiny(data, method, output_directory)
    return get_only_file(output_directory / "checkpoints")


@pytest.mark.parametrize(
    "corrupt", [lambda data: data[: len(data) // 2], lambda data: data[:-9] + b"\x55" * 9, lambda data: b""]
)
def test_a_corrupt_checkpoint_is_quarantined_and_the_run_restarts(
    tiny_dataset_directory, output_directory, tmp_path, capsys, corrupt
):
    checkpoint = train_until_deadline(tiny_dataset_directory, output_directory)
    checkpoint.write_bytes(corrupt(checkpoint.read_bytes()))
    record = train_tiny(tiny_dataset_directory, "sam", output_directory)
    assert record.history == train_tiny(tiny_dataset_directory, "sam", tmp_path / "uninterrupted").history
    assert f"{checkpoint} is corrupt" in capsys.readouterr().err and get_only_file(output_directory / "set-aside")


@pytest.mark.parametrize(("text", "resumes"), [("1", True), ("2", False)])
def test_a_checkpoint_resumes_only_if_the_files_that_it_read_are_unchanged(
    tiny_dataset_directory, output_directory, tmp_path, capsys, text, resumes
):
    class Reading(fdg.Part):
        def after_step(self):
            if self.run.step == 2:
                self.run.network.head.bias.add_(float((tmp_path / "offset").read_text()))

    (tmp_path / "offset").write_text("1")
    checkpoint = train_until_deadline(tiny_dataset_directory, output_directory, Reading)
    (tmp_path / "offset").write_text(text)
    record = train_tiny(tiny_dataset_directory, Reading, output_directory)
    assert ("resumes at step" in capsys.readouterr().err) == resumes
    assert (record.id == checkpoint.stem) == resumes and checkpoint.exists() != resumes
    assert [name.split()[0] for name in record.files] == ["offset"]


def test_a_truncated_record_is_retrained_and_a_newer_format_is_rejected(
    tiny_dataset_directory, output_directory, capsys
):
    first = train_tiny(tiny_dataset_directory, "erm", output_directory)
    path = get_only_file(output_directory / "runs")
    path.write_bytes(path.read_bytes()[:300])
    assert train_tiny(tiny_dataset_directory, "erm", output_directory).history == first.history
    assert f"{path} is corrupt" in capsys.readouterr().err
    newer = json.dumps(json.loads(path.read_text()) | {"format": 99})
    path.write_text(newer)
    with pytest.raises(fdg.InputError, match=f"{path.name} has format 99"):
        train_tiny(tiny_dataset_directory, "erm", output_directory)
    assert path.read_text() == newer


@pytest.mark.parametrize(
    ("elapsed", "cost", "interval"), [(0, 0, 1), (0, 0.5, 25), (200, 0, 50), (3600, 0, 120), (3600, 4, 200)]
)
def test_checkpoint_interval_grows_with_the_save_time_and_the_elapsed_time(
    monkeypatch, tmp_path, elapsed, cost, interval
):
    clock = SimpleNamespace(now=0, monotonic=lambda: clock.now)

    def save_slowly(*_):
        clock.now += cost

    monkeypatch.setattr(checkpoints, "time", clock)
    monkeypatch.setattr(checkpoints, "save_tensors", save_slowly)
    tensors = {"count": torch.tensor(0)}
    scheduler = checkpoints.CheckpointScheduler(tensors)
    clock.now = elapsed
    assert scheduler.save(tmp_path / "state.safetensors", tensors, {}) == cost
    clock.now += interval - 0.25
    assert not scheduler.is_due()
    clock.now += 0.25
    assert scheduler.is_due()


def test_a_run_with_corrupt_weights_is_retrained(tiny_dataset_directory, output_directory, tmp_path):
    record = train_tiny(tiny_dataset_directory, "erm", output_directory)
    weights = get_only_file(output_directory / "weights")
    expected = load_tensors(weights)[0]
    weights.write_bytes(weights.read_bytes()[:500])
    with pytest.raises(fdg.InputError, match="will train it again"):
        fdg.export(record, tmp_path / "model")
    fdg.export(train_tiny(tiny_dataset_directory, "erm", output_directory), tmp_path / "model")
    torch.testing.assert_close(load_tensors(weights)[0], expected, atol=0, rtol=0)


@pytest.fixture
def default_sigint_handler():
    """Ctrl-C as in a terminal. A shell starts its background jobs with it ignored."""
    previous_handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, previous_handler)


def test_sigint_saves_a_checkpoint_and_logs_the_resume_hint(
    tiny_dataset_directory, output_directory, capsys, default_sigint_handler
):
    class Interrupted(fdg.Part):
        def after_step(self):
            if self.run.step == 4 and self.run.steps_per_epoch > 1:
                signal.raise_signal(signal.SIGINT)

    with pytest.raises(KeyboardInterrupt):
        train_tiny(tiny_dataset_directory, Interrupted, output_directory)
    assert "Running the same again resumes" in capsys.readouterr().err
    train_tiny(tiny_dataset_directory, Interrupted, output_directory)
    assert "resumes at step 4" in capsys.readouterr().err


@pytest.mark.parametrize(("freed_by", "message_count"), [("the next job", 0), ("the message", 1)])
def test_a_worker_reports_waiting_only_for_a_run_that_is_still_locked(
    output_directory, monkeypatch, freed_by, message_count
):
    directory = OutputDirectory(output_directory)
    descriptions = []
    lock = directory.get_lock("first")
    lock.acquire()

    def next_is_done(_):
        if freed_by == "the next job":
            lock.release()
        return True

    def update_progress(text, fraction):
        descriptions.append(text)
        lock.release()

    monkeypatch.setattr("fourierdg.studies.worker.track_progress", lambda: contextlib.nullcontext(update_progress))
    jobs = [SimpleNamespace(id="first", is_done=lambda _: True), SimpleNamespace(id="next", is_done=next_is_done)]
    run_jobs(jobs, directory, Deadline(), "eager", on_failure=lambda job, error: pytest.fail(str(error)))
    assert ["locked by another worker" in text for text in descriptions] == [True] * message_count


def test_out_of_memory_raises_run_failed(tiny_dataset_directory, output_directory):
    class Greedy(fdg.Part):
        def after_step(self):
            torch.empty(2**50)

    with pytest.raises(fdg.RunFailed, match="out of memory; lower batch_size"):
        train_tiny(tiny_dataset_directory, Greedy, output_directory)


@pytest.mark.parametrize(
    "error", [OSError(errno.ENOSPC, "No space left on device"), torch.OutOfMemoryError("out of memory")]
)
def test_a_full_disk_or_memory_fails_one_run_and_not_the_others(
    tiny_dataset_directory, output_directory, monkeypatch, error
):
    def write(path, text, original=Path.write_text, **options):
        if path.parent.name == "runs" and "-erm-b-" in path.name:
            original(path, text[:50])
            raise error
        return original(path, text, **options)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "write_text", write)
        results = fdg.leave_one_out(tiny_dataset_directory, ["erm"], out=output_directory, **TINY_SETTINGS)
    assert len(results.frame) == len(list((output_directory / "runs").iterdir())) == 2
    assert str(error) in repr(results) and "incomplete" in repr(results) and "1 of 3 for erm" in repr(results)
    with pytest.raises(fdg.RunFailed):
        results.check()
    again = fdg.leave_one_out(tiny_dataset_directory, ["erm"], out=output_directory, **TINY_SETTINGS)
    assert len(again.frame) == 3 and {r.finished for r in results.records} < {r.finished for r in again.records}


def test_an_edited_image_is_a_new_run_and_the_earlier_record_stays(mutable_dataset_directory, output_directory):
    first = train_tiny(mutable_dataset_directory, "erm", output_directory)
    moved = shutil.copytree(
        mutable_dataset_directory, output_directory.parent / "moved" / mutable_dataset_directory.name
    )
    assert train_tiny(moved, "erm", output_directory).finished == first.finished
    write_images(mutable_dataset_directory, ["a"], ["cat"], count=1, seed=3)
    assert train_tiny(mutable_dataset_directory, "erm", output_directory).history != first.history
    assert len(list(output_directory.glob("runs/*"))) == 2
