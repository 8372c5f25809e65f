"""The data in each figure, and the structure of the experiment notebooks."""

import json
from dataclasses import replace

import numpy as np
import pytest
from conftest import ROOT, TINY_SETTINGS
from matplotlib.image import AxesImage

import fourierdg as fdg
from fourierdg.plotting.style import plot_rows
from fourierdg.reporting.papers import FIGURES

EXPERIMENTS = sorted((ROOT / "nbs" / "experiments").glob("*.ipynb"))


@pytest.fixture(scope="module")
def rows(tiny_dataset_directory, tmp_path_factory):
    """The baseline and MGFA, with a distinct fake accuracy in every cell."""
    output_directory = tmp_path_factory.mktemp("out")
    table_rows = fdg.leave_one_out(
        tiny_dataset_directory, ["erm", "mgfa"], 2, gamma0=0.5, zeta_rank=2, out=output_directory, **TINY_SETTINGS
    ).rows()
    for index, row in enumerate(table_rows):
        row.accuracy = {
            (domain, seed): 50 + 20 * index + 3 * "abc".index(domain) + 2 * seed for domain, seed in row.accuracy
        }
    return table_rows


def plot_axes(figure_name, rows):
    return plot_rows(FIGURES[figure_name], rows)[0].axes


def test_accuracy_and_gamma_show_the_means_and_their_deviation(rows):
    [axis] = plot_axes("accuracy", rows)
    assert {line.get_label(): list(line.get_xdata()) for line in axis.lines[:3]} == {
        "a": [51, 71],
        "b": [54, 74],
        "c": [57, 77],
    }
    bars = [container.lines[2][0].get_segments()[0][:, 0] for container in axis.containers]
    np.testing.assert_allclose(bars, [[mean - 2**0.5, mean + 2**0.5] for mean in (54, 74)])
    assert plot_axes("gamma", rows)[0].lines[0].get_xydata().tolist() == [[0, 54], [0.5, 74]]


def test_curves_and_zeta_show_the_records(rows):
    runs = list(rows[1].records.values())
    for axis, key in zip(plot_axes("curves", rows), ("val_accuracy", "target_accuracy"), strict=True):
        curves = [[epoch[key] for epoch in run.history] for run in runs]
        np.testing.assert_allclose(axis.lines[1].get_ydata(), np.mean(curves, 0))
    axis_b, mean_axis = plot_axes("zeta", rows)[2:4]
    expected = np.mean([run.zeta["by_class"] for run in runs if run.spec["target"] == "b"], 0)
    np.testing.assert_allclose([bar.get_height() for bar in axis_b.containers[1]], expected)
    assert [bar.get_height() for bar in mean_axis.containers[1]] == [pytest.approx(expected.mean())]
    assert axis_b.get_title("left") == "→ b" and axis_b.lines[-1].get_ydata()[0] == 2 / 64


def test_confusion_and_class_accuracy_show_the_last_rows_predictions(rows):
    matrices = np.array([run.get_confusion() for run in rows[1].records.values()])
    np.testing.assert_allclose(plot_axes("confusion", rows)[0].images[0].get_array(), matrices.sum(0) * 100 / 60)
    heights = [[bar.get_height() for bar in axis.patches] for axis in plot_axes("class_accuracy", rows)]
    np.testing.assert_allclose(heights, 10 * matrices.diagonal(0, 1, 2).reshape(3, 2, 3).mean(1))


def replace_record_fields(row, **fields):
    """A table of one row: a copy of `row`, with `fields` replaced in each record."""
    return [replace(row, records={key: run.model_copy(update=fields) for key, run in row.records.items()})]


def test_class_accuracy_puts_each_targets_rarest_class_first_with_its_name_and_count(rows):
    confusion = [[1, 3, 0], [0, 4, 0], [2, 0, 2]]
    row = replace_record_fields(
        rows[1], classes=["dog", "horse", "house"], train_counts=[20, 30, 10], confusion=confusion
    )
    for seed in (0, 1):
        row[0].records["b", seed] = row[0].records["b", seed].model_copy(update={"train_counts": [7, 6, 8]})

    def get_bars(axis):
        bars = zip(axis.get_xticklabels(), axis.texts, axis.patches, strict=True)
        return [(name.get_text(), count.get_text(), bar.get_height()) for name, count, bar in bars]

    axis_a, axis_b, _ = plot_axes("class_accuracy", row)
    assert get_bars(axis_a) == [("house", "10", 50), ("dog", "20", 25), ("horse", "30", 100)]
    assert get_bars(axis_b) == [("horse", "6", 100), ("dog", "7", 25), ("house", "8", 50)]


def test_long_class_names_leave_room_for_the_bars(rows):
    figure, _ = plot_rows(
        FIGURES["class_accuracy"], replace_record_fields(rows[1], classes=["Australian Cattle Dog puppy", "b", "c"])
    )
    figure.draw_without_rendering()
    assert all(axis.get_position().height * figure.get_figheight() > 0.4 for axis in figure.axes)
    assert figure.axes[0].get_xticklabels()[0].get_window_extent().y0 > figure.axes[1].get_window_extent().y1


def test_class_accuracy_omits_overlapping_names_and_counts(rows):
    names = [f"class {index}" for index in range(65)]
    confusion = np.eye(65, dtype=int).tolist()
    row = replace_record_fields(rows[1], classes=names, train_counts=list(range(65)), confusion=confusion)
    figure, caption = plot_rows(FIGURES["class_accuracy"], row)
    axis = figure.axes[-1]
    assert len(axis.patches) == 65 and not axis.texts and not axis.get_xticklabels() and "number" not in caption


def test_class_accuracy_selects_mgfa_at_any_row_index(rows):
    assert plot_rows(FIGURES["class_accuracy"], rows[::-1])[1].startswith("mgfa: ")
    assert plot_rows(FIGURES["class_accuracy"], rows[:1])[1].startswith("erm: ")


def run_cells(name, **parameters):
    """A notebook's variables, and the images in its figure."""
    namespace = {}
    for cell in json.loads((ROOT / "nbs" / "experiments" / f"{name}.ipynb").read_text())["cells"]:
        if cell["cell_type"] == "code":
            exec("".join(cell["source"]), namespace)
            if "parameters" in cell["metadata"].get("tags", ()):
                namespace |= parameters
    return namespace, [np.asarray(image.get_array()) for image in namespace["figure"].findobj(AxesImage)]


def test_the_phase_only_image_keeps_the_shape_and_the_amplitude_only_one_does_not(output_directory):
    _, images = run_cells("amplitude_and_phase", out=output_directory)
    originals, amplitudes, phases = np.array(images).mean(-1).reshape(3, 4, -1)
    phase_correlations = [np.corrcoef(*pair)[0, 1] for pair in zip(originals, phases, strict=True)]
    amplitude_correlations = [np.corrcoef(*pair)[0, 1] for pair in zip(originals, amplitudes, strict=True)]
    assert np.mean(phase_correlations) > 0.4 > np.mean(amplitude_correlations) + 0.1
    assert (output_directory / "exhibits" / "amplitude-and-phase-demo.pdf").exists()


def test_mixing_pairs_match_their_types_and_the_sam_policy_is_outlined(tiny_dataset_directory, output_directory):
    namespace, images = run_cells("mixing_pairs", data=tiny_dataset_directory, out=output_directory)
    outlined = [axis.spines["top"].get_linewidth() > 1 for axis in namespace["figure"].axes]
    assert np.reshape(outlined, (4, 5)).argmax(1).tolist() == [3, 3, 4, 2]  # phase, phase, both, amplitude
    bands = np.array(images).reshape(4, 5, 32, -1)[:, :2].mean(-1).argmax(-1) // 10  # the band's position is the class
    assert (bands[:, 0] == bands[:, 1]).tolist() == [True, False, True, False]

    namespace, images = run_cells("sam_method", data=tiny_dataset_directory, out=output_directory, lam=0)
    np.testing.assert_allclose(images[1], images[0], atol=1e-4)
    assert abs(images[2] - images[0]).mean() > 0.05


def test_inversion_reduces_the_feature_distance(tiny_dataset_directory, output_directory):
    namespace, images = run_cells(
        "inverted_features",
        data=tiny_dataset_directory,
        run=fdg.train(tiny_dataset_directory, "mgfa", "a", out=output_directory, **TINY_SETTINGS).id,
        out=output_directory,
    )
    assert len(images) == 3 * 5 and namespace["distance"].mean() < 0.8 and abs(images[1] - images[0]).max() > 0.01


@pytest.mark.parametrize("path", EXPERIMENTS, ids=lambda path: path.stem)
def test_an_experiment_has_parameters_and_shows_its_result(path):
    cells = json.loads(path.read_text())["cells"]
    assert sum("parameters" in cell["metadata"].get("tags", ()) for cell in cells) == 1
    assert any(cell.get("outputs") for cell in cells)
