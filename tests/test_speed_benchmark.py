"""The benchmark and the doctor run, and report every column. No duration is asserted."""

from conftest import write_images

from fourierdg.benchmark import suite
from fourierdg.benchmark.doctor import run_doctor
from fourierdg.benchmark.microbenchmarks import compare_losses


def test_both_sides_train_and_every_column_is_reported(tmp_path, monkeypatch):
    monkeypatch.setattr(suite, "_run_in_fresh_process", lambda function, *arguments: function(*arguments))
    monkeypatch.setattr(suite, "compare_losses", lambda dim, class_count, device: compare_losses(8, 3, device))
    data = write_images(tmp_path / "data", count=25)
    training, loss = suite.run_benchmarks(str(data), ["sam/convnet", "mgfa/convnet"], steps=1)
    assert [row["Case"] for row in training.rows] == ["sam/convnet", "mgfa/convnet"]
    assert {(row["Engine"], row["Memory"]) for row in training.rows} == {("eager", "streamed")}
    rows = [*training.rows, *loss.rows]
    assert all(value > 0 for row in rows for key, value in row.items() if key.endswith(("s)", "GiB)")))


def test_doctor_passes_on_a_cpu():
    artifact, passed = run_doctor([("sam", {"backbone": "convnet_bn", "batch_size": 16})])
    assert passed
    assert artifact.rows[0]["Engine"] == "eager"
