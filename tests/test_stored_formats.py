"""What users stored with a release opens in this one.

Each archive in tests/formats holds synthetic images, an output directory and an exported model, written by the
release itself: release-1 by commit 39cf545, and release-2 by commit 6688ac6.
"""

import json
import shutil
import sys
from importlib import import_module
from pathlib import Path

import pandas as pd
import pytest
from conftest import ROOT, TINY_SETTINGS

import fourierdg as fdg
from fourierdg.provenance.staleness import UNVERIFIED, find_stale_runs
from fourierdg.results.output_directory import OutputDirectory
from fourierdg.results.records import DivergedRunRecord, RunRecord
from fourierdg.training.checkpoints import load_tensors

RELEASE_2_SETTINGS = TINY_SETTINGS | {"precision": "float32", "out": "out"}


@pytest.fixture
def release(request, tmp_path, monkeypatch):
    """Work in the extracted archive, and check afterwards that no record or file of weights was changed."""
    shutil.unpack_archive(ROOT / "tests" / "formats" / f"release-{request.param}.tar.xz", tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)
    stored = {path: path.read_bytes() for path in tmp_path.glob("out/*/*")}
    yield
    if request.param == 2:  # its study is repeated, which renews the plan and the sources, and its run resumes
        stored = {path: data for path, data in stored.items() if path.parent.name in ("runs", "diverged", "weights")}
    assert stored == {path: path.read_bytes() for path in stored}


@pytest.fixture
def user_module(release, monkeypatch):
    """The part and the backbone with which release 2 trained."""
    monkeypatch.syspath_prepend(Path.cwd())
    yield import_module("own_code")
    del sys.modules["own_code"]


@pytest.mark.parametrize("release", [1, 2], indirect=True)
def test_records_open_with_every_field(release):
    paths = [*Path("out").glob("runs/*"), *Path("out").glob("diverged/*")]
    assert len(paths) == 19
    for path in paths:
        record_type = RunRecord if path.parent.name == "runs" else DivergedRunRecord
        assert record_type.read(path).model_dump(mode="json", exclude_unset=True) == json.loads(path.read_text())


@pytest.mark.parametrize("release", [1, 2], indirect=True)
def test_model_and_weights_give_the_stored_predictions(release):
    expected = json.loads(Path("predictions.json").read_text())
    [weights] = Path("out").glob("weights/tiny-mixup-*")
    for model in ("model", fdg.export(weights.stem, "exported-again", "out")):
        actual = fdg.predict(model, "tiny/c")
        assert [row["label"] for row in actual] == [row["label"] for row in expected]
        assert [row["confidence"] for row in actual] == pytest.approx([row["confidence"] for row in expected], abs=1e-4)


@pytest.mark.parametrize("release", [1], indirect=True)
def test_release_1_runs_stay_in_their_tables_marked_as_stale(release):
    page = fdg.report("out").read_text()
    table = pd.read_csv("out/tables/comparison-634653-tiny.csv", index_col=["method", "column"])
    average = table.loc[("mgfa", "average"), ["mean", "interval", "seeds"]]
    assert list(average) == pytest.approx([83.3333, 211.7701, 2], abs=5e-5)
    for text in ("mgfa †", "mixup †", "mgfa chose gamma0=0.5 (6×)", "Table 5, on tiny"):
        assert text in page
    assert "Skipped:" not in page
    assert "no table" not in page


@pytest.mark.parametrize("release", [1], indirect=True)
def test_release_1_checkpoint_opens_and_its_run_restarts(release, capsys):
    [checkpoint] = Path("out").glob("checkpoints/*")
    assert load_tensors(checkpoint)[1]["done"] == 2
    fdg.train("tiny", "coral", "c", out="out", **TINY_SETTINGS)
    assert "a change in: the format of the checkpoint tiny-coral-c-s0-e843a8495920" in capsys.readouterr().err


@pytest.mark.parametrize("release", [2], indirect=True)
def test_release_2_report_has_the_same_numbers_and_no_stale_run(release):
    page = fdg.report("out").read_text()
    actual = pd.read_csv("out/tables/release-2-tiny.csv").fillna({"interval": 0.0})
    pd.testing.assert_frame_equal(actual, pd.read_csv("table.csv"), check_exact=True)  # its empty intervals were 0
    assert "†" not in Path("out/studies/release-2/report.md").read_text()
    assert "Table 5, on tiny" in page
    assert "Skipped:" not in page


@pytest.mark.parametrize("release", [2], indirect=True)
def test_release_2_runs_are_reused(release):
    stored_paths = set(Path("out").glob("runs/*"))
    options = {"targets": ["b", "c"], "grid": {"gamma0": [0.5, 1]}, "title": "Release 2"}
    results = fdg.leave_one_out("tiny", ["erm", "sam", "mgfa"], 2, **options, **RELEASE_2_SETTINGS)
    assert len(results.records) == 16
    assert set(Path("out").glob("runs/*")) == stored_paths


@pytest.mark.parametrize("release", [2], indirect=True)
def test_release_2_run_of_user_code_is_trained_again_and_stays_in_its_table(release, user_module, capsys):
    settings = RELEASE_2_SETTINGS | {"lr": 0.02, "backbone": user_module.SmallNet(), "weights": "random"}
    stored = RunRecord.read(Path("out/runs/tiny-erm-a-s0-d2385391bfb3.json"))
    record = fdg.train("tiny", "erm", "a", **settings)
    assert record.id != stored.id and "is trained again" in capsys.readouterr().err
    assert record.history[-1]["loss"] == pytest.approx(stored.history[-1]["loss"], rel=1e-4)
    assert find_stale_runs(OutputDirectory("out"), [stored, record]) == {stored.id: UNVERIFIED}
    assert stored.spec["backbone"] in fdg.report("out").read_text()


@pytest.mark.parametrize("release", [2], indirect=True)
def test_release_2_checkpoint_resumes_to_the_uninterrupted_result(release, capsys):
    record = fdg.train("tiny", "sam+mgfa+dann", "c", **RELEASE_2_SETTINGS, dann_width=8)
    assert "resumes at step" in capsys.readouterr().err
    for actual, expected in zip(record.history, json.loads(Path("history.json").read_text()), strict=True):
        assert actual["loss"] == pytest.approx(expected["loss"], rel=1e-4)  # processors round differently
        assert actual["logged"] == pytest.approx(expected["logged"], rel=1e-4)
