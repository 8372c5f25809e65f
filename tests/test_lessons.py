"""Tests of the lessons' figures and utilities. `nbdev-test` runs each lesson in full, including its assertions."""

import base64
import json
import runpy
from types import SimpleNamespace

import ipywidgets
import nbformat
import numpy as np
import pytest
import torch
from conftest import ROOT

from fourierdg.data import samples
from fourierdg.methods.fourier import decompose

LESSONS = sorted([*ROOT.glob("nbs/methods/0[0-6]_*.ipynb"), *ROOT.glob("nbs/findings/*.ipynb")])


def run_cells_until(notebook_name, function_name):
    """Execute a notebook's cells up to the one that defines `function_name`, and return its namespace."""
    namespace = {"__name__": "lesson"}
    for cell in nbformat.read(ROOT / "nbs" / f"{notebook_name}.ipynb", 4).cells:
        if cell.cell_type == "code":
            exec(cell.source, namespace)
            if function_name in namespace:
                return SimpleNamespace(**namespace)
    raise AssertionError(f"{notebook_name} doesn't define {function_name}")


def get_images(figure):
    return [torch.tensor(np.array(axis.images[0].get_array())).permute(2, 0, 1) for axis in figure.axes]


def compute_phase_similarity(first, second):
    return (decompose(first)[1] - decompose(second)[1]).cos().mean()


def test_demo_fold_excludes_target_and_validation_from_training():
    train, validation, target = samples.demo_fold("blended")
    assert set(target.domain.tolist()) == {0} and set(train.domain.tolist()) == {1, 2, 3}
    assert len(validation.y) == pytest.approx(len(train.y) / 9, rel=0.05)
    assert torch.cdist(validation.x.flatten(1), train.x.flatten(1)).min() > 0.1


def test_slider_starts_at_default_and_updates_figure(monkeypatch):
    sliders = []
    plotted_levels = []
    updates = []

    def create_box(children):
        sliders.extend(children)
        return ipywidgets.HBox(children)

    monkeypatch.setattr(ipywidgets, "VBox", create_box)
    monkeypatch.setattr(samples.display.DisplayHandle, "update", lambda _, image: updates.append(image.data))

    def plot_gray(level=0.5):
        plotted_levels.append(level)
        return samples.plot_images([torch.full((1, 4, 4), level)])

    samples.show_sliders(plot_gray, level=[0.0, 0.5, 1.0])
    assert sliders[0].value == 0.5
    sliders[0].value = 0.0
    assert plotted_levels == [0.5, 0.0] and updates == [samples.render_figure(plot_gray(0.0)).data]


def test_mixing_slider_interpolates_from_image_to_partner():
    lesson = run_cells_until("methods/01_fourier", "plot_mixture")
    temple, flower = lesson.photos
    assert torch.allclose(get_images(lesson.plot_mixture(0.0, 0.0))[1], temple, atol=1e-4)
    assert torch.allclose(get_images(lesson.plot_mixture(1.0, 1.0))[1], flower, atol=1e-4)


def test_sam_overview_mixes_the_components_in_its_titles():
    lesson = run_cells_until("methods/02_sam", "plot_overview")
    figure = lesson.plot_overview(lam=1.0)
    titles = [axis.get_title() for axis in figure.axes]
    images = get_images(figure)
    assert titles[4::2] == ["mix the phase", "mix the phase", "mix both", "mix the amplitude"]
    labels = [axis.get_xlabel() for axis in figure.axes[4::2]]
    assert labels == ["temple", "0% temple,\n100% flower", "temple", "temple"]
    for action, partner, result in zip(titles[4::2], images[3::2], images[4::2], strict=True):
        has_temple_phase = compute_phase_similarity(result, images[0]) > compute_phase_similarity(result, partner)
        assert has_temple_phase == (action == "mix the amplitude")
    assert torch.allclose(images[8], images[7], atol=1e-4)


def test_readme_figure_matches_lesson_output():
    cells = nbformat.read(ROOT / "nbs/methods/02_sam.ipynb", 4).cells
    [cell] = [cell for cell in cells if "readme" in cell.metadata.get("tags", [])]
    expected = base64.b64decode(cell.outputs[-1].data["image/jpeg"])
    assert (ROOT / "docs/sam.jpg").read_bytes() == expected, "run python tools/readme_picture.py"


def test_ema_smooths_weights_and_temperature_preserves_class_order():
    lesson = run_cells_until("methods/03_consistency", "plot_softmax")
    student, teacher = (np.array(line.get_ydata(), float) for line in lesson.plot_ema(0.95).axes[0].lines)
    assert np.diff(teacher).std() < np.diff(student).std() / 10
    sharp, soft = ([bar.get_height() for bar in axis.patches] for axis in lesson.plot_softmax(10).axes)
    assert sharp[3] > 0.99 and soft[3] < 0.3 and list(np.argsort(soft)[[-1, -2, 0]]) == [3, 8, 4]


@pytest.mark.parametrize("degrees", [0, 30, 90])
def test_plotted_clouds_match_the_zeta_in_the_title(degrees, monkeypatch):
    monkeypatch.setattr(samples, "train_baseline", lambda _: samples.create_small_network().eval())
    lesson = run_cells_until("methods/04_subspace", "subspace_similarity")
    [axis] = lesson.plot_two_clouds(degrees).axes
    clouds = [torch.tensor(np.array(points.get_offsets())) for points in axis.collections]
    assert lesson.subspace_similarity(*clouds, 1) == pytest.approx(float(axis.get_title().split()[-1]), abs=0.03)


def test_only_isotropic_noise_changes_the_image_border():
    lesson = run_cells_until("methods/05_covariance", "plot_noise_types")
    images = torch.stack(get_images(lesson.plot_noise_types()))
    assert (images[1:8, :, :, 0] > 0.97).all() and (images[9:, :, :, 0] < 0.8).any()


def test_plotted_bound_exceeds_sampled_loss():
    lesson = run_cells_until("methods/06_upper_bound", "plot_bound_and_sampled_loss")
    bound, sampled = lesson.plot_bound_and_sampled_loss().axes[0].lines
    gap = np.array(bound.get_ydata(), float) - np.array(sampled.get_ydata(), float)
    assert abs(gap[0]) < 1e-5 and (np.diff(gap) > 0).all()


@pytest.mark.parametrize("path", LESSONS, ids=lambda path: path.stem)
def test_saved_lesson_has_figures_and_is_below_size_limit(path):
    outputs = [output for cell in nbformat.read(path, 4).cells for output in cell.get("outputs", [])]
    assert any({"image/png", "image/jpeg"} & set(output.get("data", {})) for output in outputs)
    assert path.stat().st_size < 300_000


@pytest.mark.parametrize(("kernel", "is_cleaned"), [("python3", True), ("mine", False)])
def test_jupyterlab_strips_interpreter_metadata_on_save(kernel, is_cleaned):
    config = SimpleNamespace(LabApp=SimpleNamespace(), FileContentsManager=SimpleNamespace())
    runpy.run_path(ROOT / "tools/lab/jupyter_server_config.py", {"get_config": lambda: config})
    index_path = config.LabApp.default_url.removeprefix("/lab/tree/")
    saved = json.loads((ROOT / index_path).read_bytes())
    opened = saved | {"metadata": {"kernelspec": {"name": kernel}, "language_info": {"version": "3.11.4"}}}
    model = {"type": "notebook", "content": opened}
    contents_manager = SimpleNamespace(root_dir=ROOT)
    config.FileContentsManager.pre_save_hook(model=model, path=index_path, contents_manager=contents_manager)
    assert (model["content"] == saved) == is_cleaned
