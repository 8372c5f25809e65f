"""Named table rows, and the analysis of their runs."""

import numpy as np
import pytest
import torch
from conftest import TINY_SETTINGS
from scipy.stats import ttest_rel

import fourierdg as fdg
from fourierdg.data.images import read_resized_image
from fourierdg.studies.study import read_study

ROWS = {"Baseline": "erm", "Slow & steady": {"method": "vrex", "lr": 1e-4, "vrex_first_weight": 0.5}}


@pytest.fixture(scope="module")
def results(tiny_dataset_directory, tmp_path_factory):
    return fdg.leave_one_out(
        tiny_dataset_directory,
        ROWS,
        3,
        targets=["b", "c"],
        title="My ablation",
        keep_weights=True,
        out=tmp_path_factory.mktemp("analysis"),
        **TINY_SETTINGS,
    )


def test_each_row_has_a_label_and_settings(results):
    assert {(row.label, run.spec["lr"]) for row in results.rows() for run in row.runs} == {
        ("Baseline", 0.01),
        ("Slow & steady", 1e-4),
    }
    assert r"Slow \& steady" in results.latex() and "My ablation" in results.latex()
    assert results.plans[0].name == "my-ablation-tiny"


def test_rows_in_a_study_file_override_the_table_grid(tmp_path):
    file = tmp_path / "study.toml"
    file.write_text(
        '[methods]\nBaseline = "erm"\n"No teacher" = { method = "sam", beta = 0, weights = "w.pt" }\n'
        'Ours = ["sam", "mgfa"]\nTuned = { method = "mgfa", grid = { gamma0 = [1, 2] } }\n[grid]\nbeta = [1, 2]\n'
    )
    assert [(row.label, row.method, row.settings, row.grid) for row in read_study(file).tables[0].rows] == [
        ("Baseline", "erm", {}, {}),
        ("No teacher", "sam", {"beta": 0, "weights": str(tmp_path / "w.pt")}, {}),
        ("Ours", "sam+mgfa", {}, {"beta": [1, 2]}),
        ("Tuned", "mgfa", {}, {"gamma0": [1, 2]}),
    ]


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ({"A": {"beta": 0}}, "'A' has no method"),
        ({"A": {"method": "erm", "beta": 0}}, "row 'A'.*beta"),
        ({"A": {"method": "erm", "seed": 1}}, "for each run itself"),
        ({"A": {"method": "erm", "grid": [1]}}, "a grid gives"),
        ({1: "erm"}, "must be text"),
        ({}, "at least one"),
    ],
)
def test_invalid_row_is_rejected(tiny_dataset_directory, output_directory, rows, message):
    with pytest.raises(fdg.InputError, match=message):
        fdg.leave_one_out(tiny_dataset_directory, rows, out=output_directory, **TINY_SETTINGS)


def test_paired_t_test_matches_scipy(results):
    comparison = results.compare("Baseline", "Slow & steady")
    by_seed = results.frame.groupby(["method", "seed"]).target_accuracy.mean()
    expected = ttest_rel(by_seed["Baseline"], by_seed["Slow & steady"])
    assert list(comparison.index) == ["b", "c", "average"] and 0 < expected.pvalue < 1
    assert comparison.loc["average", ["low", "high", "p"]].tolist() == pytest.approx(
        [*expected.confidence_interval(), expected.pvalue]
    )


def test_predictions_class_accuracies_and_features_match_the_network(results):
    run = results.analyse("Slow & steady", "c", seed=1)
    predictions = run.predictions()
    pixels = np.stack([read_resized_image(file, 16)[0] for file in predictions.file])
    images = torch.from_numpy(pixels).permute(0, 3, 1, 2) / 255
    features, logits = (tensor.detach() for tensor in run.network()(images))
    assert list(predictions.predicted) == [run.record.classes[index] for index in logits.argmax(1)]
    assert list(predictions.confidence) == pytest.approx(logits.softmax(1).amax(1).tolist(), abs=1 / 255)
    assert all(f"/c/{label}/" in file for file, label in zip(predictions.file, predictions.label, strict=True))
    assert list(run.by_class().accuracy) == pytest.approx(list(100 * predictions.groupby("label").right.mean()))
    assert results.by_class().loc["Slow & steady", "c"].mean() == pytest.approx(
        results.rows()[1].estimate_domain("c").mean
    )

    table = run.features(None)
    assert np.allclose(table.xs("c", level="domain"), features, atol=1e-5)
    assert table.groupby("role").size().to_dict() == {"train": 54, "unseen": 30, "val": 6}


def test_the_figures_show_the_runs_data(results, tmp_path):
    run = results.analyse("Slow & steady", "c", seed=1)
    top_error = run.predictions().query("not right").sort_values("confidence", ascending=False, kind="stable").iloc[0]
    axis = run.mistakes(3).axes[0]
    assert axis.get_title().startswith(f"{top_error.label}\nas {top_error.predicted}")
    assert np.allclose(axis.images[0].get_array(), read_resized_image(top_error.file, 128)[0] / 255)

    by_domain, by_class = run.feature_map(per_domain=12).axes
    assert [text.get_text() for text in by_domain.get_legend().get_texts()] == ["a", "b", "c (unseen)"]
    assert [len(points.get_offsets()) for points in by_class.collections] == [12] * 3

    figure = results.curves("loss", "vrex penalty")
    logged = [[entry["logged"]["vrex penalty"] for entry in record.history] for record in results.rows()[1].runs]
    assert figure.axes[1].lines[1].get_ydata() == pytest.approx(np.mean(logged, 0))
    figure.savefig(tmp_path / "curves.pdf")
    assert b"/Type3" not in (tmp_path / "curves.pdf").read_bytes()


def test_tensorboard_reads_each_curve_once(results, tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    for _ in range(2):
        results.tensorboard(tmp_path)
    record = results.records[-1]
    events = EventAccumulator(str(tmp_path / "slow-steady" / record.id)).Reload().Tensors("vrex penalty")
    values = [event.tensor_proto.float_val[0] for event in events]
    assert values == pytest.approx([entry["logged"]["vrex penalty"] for entry in record.history])


def test_analysis_raises_when_inputs_are_missing(results, mutable_dataset_directory):
    record = results.records[0]
    output_directory = results.folder.root
    assert fdg.analyse(record.id, out=output_directory).by_class().images.sum() == 30
    with pytest.raises(fdg.InputError, match="pass the dataset"):
        fdg.analyse(record.id, out=output_directory).predictions()
    (mutable_dataset_directory / "a/cat/0.png").unlink()
    with pytest.raises(fdg.InputError, match="other images"):
        fdg.analyse(record.id, mutable_dataset_directory, output_directory).predictions()
    with pytest.raises(fdg.InputError, match="unknown curve"):
        results.curves("penalty")
