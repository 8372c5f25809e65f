"""A table keeps every finished run, describes them in its notes, and renders names as plain text."""

import json
import os
import shutil

import numpy as np
import pytest
from conftest import TINY_SETTINGS, write_images

import fourierdg as fdg
from fourierdg.reporting.claims import evaluate_claim
from fourierdg.reporting.formats import render_csv, render_latex, render_markdown
from fourierdg.reporting.report import write_report
from fourierdg.reporting.tables import text_table
from fourierdg.results.artifacts import Artifact
from fourierdg.results.output_directory import OutputDirectory
from fourierdg.results.predictions import Predictions, get_predictions_path, write_predictions
from fourierdg.results.selection import compute_row_results
from fourierdg.results.statistics import paired
from fourierdg.studies.study import read_study
from fourierdg.text_table import TextTable, render_html, render_text


def read_csv_lines(output_directory, pattern):
    return [path.read_text().splitlines() for path in sorted(output_directory.glob(f"tables/{pattern}.csv"))]


def write_study_file(directory, data, methods, seeds=1):
    settings = "\n".join(f"{key} = {json.dumps(value)}" for key, value in TINY_SETTINGS.items())
    path = directory / "mine.toml"
    path.write_text(f"data = '{data}'\nmethods = {methods}\nseeds = {seeds}\n[settings]\n{settings}")
    return path


def test_later_calls_keep_earlier_seeds_and_targets(tiny_dataset_directory, output_directory, tmp_path):
    study = write_study_file(tmp_path, tiny_dataset_directory, ["erm"], seeds=2)
    fdg.reproduce(study, out=output_directory, targets=["a"])
    [before] = read_csv_lines(output_directory, "mine*")
    fdg.reproduce(study, out=output_directory, targets=["a"], seeds=1)
    assert read_csv_lines(output_directory, "mine*") == [before] and before[-1].split(",")[5] == "2"
    page = fdg.reproduce(study, out=output_directory, targets=["b"]).report.read_text()
    [after] = read_csv_lines(output_directory, "mine*")
    assert before[1] in after and [line.split(",")[2] for line in after[1:]] == ["a", "b", "average"]
    assert "incomplete" not in page


def test_same_name_with_other_methods_or_data_gets_its_own_table(tiny_dataset_directory, output_directory, tmp_path):
    for methods in (["erm"], ["mixup"]):
        study = write_study_file(tmp_path, tiny_dataset_directory, methods)
        fdg.reproduce(study, out=output_directory, targets=["a"])
    assert [table[-1].split(",")[0] for table in read_csv_lines(output_directory, "mine*")] == ["erm", "mixup"]
    study = write_study_file(tmp_path, tiny_dataset_directory, ["erm", "mixup"])
    fdg.reproduce(study, out=output_directory, targets=["a"])
    assert len(read_csv_lines(output_directory, "mine*")) == 1  # the newest table shows the runs of both

    for site in (1, 2):
        data = write_images(tmp_path / f"{site}" / "images", seed=site)
        fdg.leave_one_out(data, ["erm"], targets="a", out=output_directory, **TINY_SETTINGS)
    page = fdg.report(output_directory).read_text()
    assert len(read_csv_lines(output_directory, "comparison-*")) == 2
    assert "no table" not in page and "outside any study" not in page


@pytest.fixture
def options(output_directory):
    """Keyword arguments for a comparison on the target "c"."""
    return TINY_SETTINGS | {"targets": "c", "out": output_directory}


def test_one_target_gives_a_complete_table_with_its_protocol_and_image_counts(tiny_dataset_directory, options):
    results = fdg.leave_one_out(tiny_dataset_directory, ["erm", "sam"], **options)
    [table] = results.tables
    erm, sam = results.records
    assert table.header == ["Method", "Seeds", "c", "Average", "Δ erm"]
    accuracy = f"{sam.target_accuracy:.2f}"
    assert table.rows[1][1:] == ["1", accuracy, accuracy, f"{sam.target_accuracy - erm.target_accuracy:+.2f}"]
    assert "Protocol sam: convnet, random weights, 16 px, 2 epochs, batch 8" in repr(results)
    assert "Images through the network in a run: 96 for erm; 384 for sam." in table.notes
    assert rf"{{\bfseries\boldmath ${max(erm.target_accuracy, sam.target_accuracy):.2f}$}}" in results.latex()


def test_earlier_result_never_fills_a_table_on_changed_data(mutable_dataset_directory, output_directory, options):
    fdg.leave_one_out(mutable_dataset_directory, ["erm"], **options)
    write_images(mutable_dataset_directory, ["a"], seed=4)
    assert not fdg.leave_one_out(mutable_dataset_directory, ["erm"], budget=0, **options).records
    page = fdg.report(output_directory).read_text()
    title = f"Comparison: {mutable_dataset_directory.name}, convnet</h3>"
    assert page.count(title) == page.count("(as planned on") == 1


def test_diverged_candidate_is_excluded_and_not_retrained(tiny_dataset_directory, output_directory, options):
    results = fdg.leave_one_out(tiny_dataset_directory, ["erm"], grid={"lr": [1e9, 0.01]}, **options | {"lr": None})
    [record] = results.records
    [diverged_path] = output_directory.glob("diverged/*")
    assert record.spec["lr"] == 0.01 and not results.failures and not results.left
    assert results.tables[0].rows[0][2] == f"{record.target_accuracy:.2f}" and "1 of 2 runs diverged" in repr(results)

    original_text = diverged_path.read_text()
    results = fdg.leave_one_out(tiny_dataset_directory, ["erm"], **options | {"lr": 1e9})
    assert results.tables[0].rows[0][2:4] == ["diverged", "diverged"] and list(results.failures) == [diverged_path.stem]
    with pytest.raises(fdg.RunFailed, match="not finite"):
        fdg.train(tiny_dataset_directory, "erm", "c", out=output_directory, **TINY_SETTINGS | {"lr": 1e9})
    assert diverged_path.read_text() == original_text


def test_record_without_a_newer_setting_matches_its_default(tiny_dataset_directory, output_directory, options):
    [record] = fdg.leave_one_out(tiny_dataset_directory, ["mgfa"], **options).records
    old_spec = {key: value for key, value in record.spec.items() if key not in ("warmup", "isotropic")}
    old_id = record.id[:-1] + "x"
    (output_directory / "runs" / f"{record.id}.json").unlink()
    record.model_copy(update={"spec": old_spec, "id": old_id}).write(output_directory / "runs" / f"{old_id}.json")
    assert fdg.leave_one_out(tiny_dataset_directory, ["mgfa"], **options).records[0].finished == record.finished
    assert not fdg.leave_one_out(tiny_dataset_directory, ["mgfa"], isotropic=True, budget=0, **options).records


def test_corrupt_files_and_undecodable_names_still_give_a_report(tmp_path, output_directory):
    data = write_images(tmp_path / os.fsdecode(b"caf\xe9"), ["a", "b"])
    first, _ = fdg.leave_one_out(data, ["erm"], out=output_directory, **TINY_SETTINGS).records
    (output_directory / ".report.json").write_text("")
    (output_directory / "plans" / "empty.json").write_text('{"format": 1}')
    first.model_copy(update={"history": []}).write(output_directory / "runs" / f"{first.id}.json")
    page = fdg.report(output_directory).read_text()
    assert "its history is incomplete" in page and "empty.json is corrupt" in page
    assert list(output_directory.glob("figures/comparison*"))


def test_every_renderer_escapes_names():
    table = TextTable("example", "R&D <b>", ["Method", "{{ 1 + 1 }}\x1b"], [["=SUM(A1)", "81.20 ± 0.35"]], ["<i>"])
    assert "'=SUM" in render_csv(table) and "<b>" not in render_markdown(table)
    assert r"\caption{R\&D $<$b$>$}" in render_latex(table)
    html = render_html(table)
    assert "R&amp;D &lt;b&gt;" in html and "{{ 1 + 1 }} </th>" in html and "<i>" not in html


def test_html_marks_bold_separator_muted_and_collapsible_cells():
    table = TextTable("", "", ["a", "b"], [["x", "1"], ["y", "2"]], separator_rows={1}, muted_rows={1})
    table.bold_cells = {(0, 1)}
    table.collapsible_columns = {1}
    html = render_html(table)
    assert '<td class="right collapsible" style="text-align:right"><b>1</b></td>' in html and html.count("<b>") == 1
    assert '<tr class="separator muted"><td class="left" style="text-align:left">y</td>' in html


def test_terminal_table_aligns_wide_characters():
    table = TextTable("", "Title", ["name", "n"], [["猫", "1"], ["dog", "10"]])
    assert render_text(table).splitlines() == ["Title", "name   n", "----  --", "猫     1", "dog   10"]


def test_markdown_without_title_or_notes_is_only_the_grid():
    assert render_markdown(TextTable("", "", ["a", "b"], [["x", "1"]])) == "| a | b |\n| :-- | --: |\n| x | 1 |"


def test_title_in_a_study_file_names_the_same_table_as_in_python(tiny_dataset_directory, options, tmp_path):
    fdg.leave_one_out(tiny_dataset_directory, ["erm"], title="Table 2", **options)
    study = write_study_file(tmp_path, tiny_dataset_directory, ["erm"], seeds=2)
    study.write_text(f"title = 'Table 2'\n{study.read_text()}")
    assert read_study(study).tables[0].key == "Table 2" == OutputDirectory(options["out"]).read_plans([])[0].table.key


def test_study_page_follows_a_rerun_and_is_removed_with_its_plan(tiny_dataset_directory, options):
    output_directory = options["out"]
    for title, learning_rate in [("A/B", 0.01), ("A/B", 1e9), ("A-B", 0.01)]:
        fdg.leave_one_out(tiny_dataset_directory, ["erm"], title=title, **options | {"lr": learning_rate})
        if learning_rate == 1e9:
            page = write_report(output_directory, "A/B")
            assert page.parent.name == "a-b" and "erm diverged in 1 of its 1 run." in page.read_text()
            assert not list(page.parent.glob("figures/*"))
    (page.parent / "notes.txt").touch()
    other_page = write_report(output_directory, "A-B")
    assert "diverged" not in other_page.read_text() and len(list(output_directory.glob("studies/*/report.md"))) == 2
    assert [path.name for path in page.parent.iterdir()] == ["notes.txt"]
    assert not (output_directory / "tables" / "a-b-tiny.tex").exists()

    shutil.rmtree(output_directory / "plans")
    (output_directory / ".report.json").write_text('{"files": ["../outside.txt"]}')
    (output_directory.parent / "outside.txt").touch()
    assert write_report(output_directory, "A-B") == output_directory / "report.html"
    assert not other_page.parent.exists() and (output_directory.parent / "outside.txt").exists()


def test_a_row_keeps_its_label_if_a_derived_row_would_take_it(tiny_dataset_directory, options):
    rows = {"A": "erm", "A, ensemble": "erm"}
    [table] = fdg.leave_one_out(tiny_dataset_directory, rows, 2, ensemble=True, **options).tables
    assert [row[0] for row in table.rows] == ["A", "A, ensemble (2)", "A, ensemble", "A, ensemble, ensemble"]
    assert table.macros["a-ensemble/c"] == table.macros["a/c"]


@pytest.fixture(scope="module")
def ensemble_results(tiny_dataset_directory, tmp_path_factory):
    options = TINY_SETTINGS | {"targets": "c", "out": tmp_path_factory.mktemp("ensemble")}
    return fdg.leave_one_out(tiny_dataset_directory, ["erm"], 2, ensemble=True, **options)


def build_ensemble_table(results, root, members, **fields):
    """The table of `results`, with `members` as its runs' predictions and with `fields` replaced in its records."""
    records = [record.model_copy(update=fields) for record in results.records]
    for record, member in zip(records, members, strict=False):
        write_predictions(root, record.id, member)
    return text_table(results.plans[0], {"": compute_row_results(results.plans[0], records, root=root)})


@pytest.mark.parametrize("image_count", [200, 160])
def test_ensemble_averages_all_classes_of_the_same_images(ensemble_results, tmp_path, image_count):
    rng = np.random.default_rng(0)
    probabilities = rng.dirichlet(np.full(12, 5), (2, 200))
    labels = np.where(rng.random(200) < 0.7, probabilities.sum(0).argmax(1), 12)  # only the target has class 12
    subsets = [rng.permutation(200)[:image_count] for _ in range(2)]
    members = [
        Predictions(subset + 50, labels[subset], probabilities[seed, subset]) for seed, subset in enumerate(subsets)
    ]
    table = build_ensemble_table(ensemble_results, tmp_path, members)
    shared = list(set(subsets[0]) & set(subsets[1]))
    assert table.rows[1][0] == "erm, ensemble"
    assert table.macros["erm-ensemble/c"] == pytest.approx(100 * np.mean(labels[shared] != 12))
    assert any(f"{len(shared)} of c" in note for note in table.notes) == (image_count < 200)


def test_ensemble_without_usable_predictions_is_labelled_or_omitted(ensemble_results, tmp_path):
    table = build_ensemble_table(ensemble_results, tmp_path, [])
    assert table.rows[1][0] == "erm, ensemble (top 3)" and "erm-ensemble/c" in table.macros
    tables = {"lacks their indices": build_ensemble_table(ensemble_results, tmp_path, [], split="domainbed")}
    members = [Predictions(np.arange(10) + start, np.zeros(10, int), np.ones((10, 3))) for start in (0, 6)]
    tables["fewer than half"] = build_ensemble_table(ensemble_results, tmp_path, members)
    get_predictions_path(tmp_path, ensemble_results.records[0].id).write_text("truncated")
    tables["because predictions/"] = build_ensemble_table(ensemble_results, tmp_path, [])
    for reason, table in tables.items():
        assert len(table.rows) == 1 and reason in " ".join(table.notes)


def test_oracle_rows_are_marked_in_every_data_frame(tiny_dataset_directory, options):
    results = fdg.leave_one_out(tiny_dataset_directory, ["erm", "mixup"], rules=["oracle", "source"], **options)
    for frame in (results.compare("mixup", "erm"), results.by_class(), results.history):
        assert "oracle" in frame.to_csv()
    assert "oracle" not in results.compare("mixup", "erm", "source").to_csv()
    with pytest.raises(fdg.InputError, match="rule"):
        results.compare("mixup", "erm", "leave-one-out")


def test_numbers_reach_csv_and_latex_as_numbers_and_text_as_text():
    row = {"Case": "-1.50", "Gap": -0.12345, "Change": -3}
    table = Artifact(kind="speed", dataset="demo", title="", notes=[], rows=(row,)).to_table()
    assert render_csv(table).splitlines()[1] == "'-1.50,-0.12345,-3"
    assert "-1.50 & $-0.12$ & $-3$" in render_latex(table)


@pytest.mark.parametrize(
    ("seed_count", "gain", "verdict"),
    [(5, 0.1, "too few seeds"), (6, 0.1, "holds"), (6, -0.1, "doesn't hold"), (3, 0, "can't be told apart")],
)
def test_a_constant_difference_has_no_interval_and_a_sign_test(seed_count, gain, verdict):
    baseline = {seed: 17.3 * seed for seed in range(seed_count)}
    difference = paired({seed: value + gain for seed, value in baseline.items()}, baseline)
    assert difference.ci_half_width is None and evaluate_claim(difference) == verdict
    assert (difference.compute_p_value() < 0.05) == (seed_count == 6)


def test_datasets_that_share_a_slug_keep_their_own_artifacts(output_directory):
    for dataset, seconds in [("My data", 1.5), ("my-data", 2.5), ("my-data", 3.5)]:
        Artifact(kind="overhead", dataset=dataset, title=dataset, notes=[], rows=({"s": seconds},)).save(
            output_directory
        )
    artifacts = OutputDirectory(output_directory).read_artifacts()
    assert {artifact.dataset: artifact.rows[0]["s"] for artifact in artifacts} == {"My data": 1.5, "my-data": 3.5}
    assert {artifact.key for artifact in artifacts} == {path.stem for path in output_directory.glob("exhibits/*")}
