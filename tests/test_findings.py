"""The findings notebooks' sentences and figures follow the run records."""

import nbformat
import pytest
from conftest import ROOT

from fourierdg.experiments.figures import plot_gains
from fourierdg.files import REFERENCE_DIRECTORY
from fourierdg.reporting.claims import Verdict
from fourierdg.reporting.findings import Findings
from fourierdg.results.output_directory import OutputDirectory, read_catalogue_plans
from fourierdg.results.records import DivergedRunRecord, RunRecord

PLAN = next(plan for plan in read_catalogue_plans() if plan.name == "sam-pacs")
TEMPLATE_RECORD = RunRecord.read(min(REFERENCE_DIRECTORY.glob("runs/demo-*.json")))


def write_fake_records(output_directory, row, accuracies, domains=PLAN.domains):
    """Write runs of `row`, with one of `accuracies` on every domain for each seed. None gives a diverged run."""
    directory = OutputDirectory(output_directory)
    candidate = next(candidate for candidate in PLAN.candidates if candidate.row == row)
    for seed, accuracy in enumerate(accuracies):
        for domain in domains:
            spec = candidate.spec | {"target": domain, "source": None, "holdout": None, "seed": seed}
            fields = {"id": f"row{row}-{domain}-{seed}", "spec": spec, "official": True, "seconds": 60}
            run = TEMPLATE_RECORD.model_copy(update=fields | {"target_accuracy": accuracy})
            if accuracy is None:
                diverged = DivergedRunRecord(**run.model_dump(), reason="non-finite loss")
                diverged.write(directory.get_path("diverged", run.id))
            else:
                run.write(directory.get_path("runs", run.id))


def test_without_runs_nothing_is_concluded(output_directory):
    text = Findings(output_directory).tell("sam-pacs")
    assert "88.55" in text and "We have not run this" in text and "`make reproduce STUDY=sam-pacs`" in text
    assert "test none of them" in Findings(output_directory).verdicts("sam")


@pytest.mark.parametrize(
    ("accuracies", "expected"),
    [
        ([88, 89.1, 89.9], "**holds** (+4.00, 95% interval +3.75 to +4.25, 3 seeds)"),
        ([80, 81.1, 81.9], "**doesn't hold** (-4.00"),
        ([84, 89, 85], "**can't be told apart** (+1.00"),
        ([99], "**too few seeds** (+15.00, from one seed"),
    ],
)
def test_the_verdict_follows_the_records(output_directory, accuracies, expected):
    write_fake_records(output_directory, 0, [84, 85, 86])
    write_fake_records(output_directory, 2, accuracies)
    text = Findings(output_directory).tell("sam-pacs")
    assert f"SAM beats the baseline on PACS: {expected}" in text
    assert expected in Findings(output_directory).verdicts("sam")
    assert "the average accuracy is 85.00 for Baseline (published: 84.08)" in text
    assert "can't test: SAM beats FACT" in text and f"took {12 + 4 * len(accuracies)} min" in text


def test_partial_and_diverged_rows_get_no_verdict(output_directory):
    write_fake_records(output_directory, 0, [84], domains=["sketch"])
    write_fake_records(output_directory, 2, [None])
    text = Findings(output_directory).tell("sam-pacs")
    assert "Baseline has no average yet" in text and "SAM diverged in 4 of its 4 runs" in text
    assert not any(f"**{verdict}**" in text for verdict in Verdict)
    titles = {"sam-pacs": "On PACS", "sam-digits": "Not run", "other": "Not planned"}
    summary = Findings(output_directory).render_method_summary("sam", titles)
    assert summary == "- *On PACS.* SAM diverged in 4 of its 4 runs."


def test_a_run_that_two_rows_share_counts_once(output_directory):
    record = RunRecord.read(REFERENCE_DIRECTORY / "runs" / "pacs-mgfa-sketch-s0-b7f68e9f2981.json")
    record.model_copy(update={"seconds": 600}).write(OutputDirectory(output_directory).get_path("runs", record.id))
    findings = Findings(output_directory)
    assert [len(row.runs) for row in findings.rows("mgfa-pacs-resnet18")] == [0, 1, 1]
    assert "Our 1 finished run took 10 min in all" in findings.tell("mgfa-pacs-resnet18")


def test_figure_shows_published_and_measured_gains(output_directory):
    write_fake_records(output_directory, 0, [84, 85, 86])
    write_fake_records(output_directory, 2, [88, 89.1, 89.9])
    findings = Findings(output_directory)
    tables = [(findings.plans[name], findings.rows(name)) for name in ("sam-pacs", "sam-office-home", "sam-digits")]
    [axis] = plot_gains(tables, "sam").axes
    assert [bar.get_width() for bar in axis.patches] == pytest.approx([4.47, 2.03, 8.4])
    [(dot, _, [interval])] = [bars.lines for bars in axis.containers if bars.get_label() == "ours: SAM"]
    assert dot.get_xydata().tolist() == [[pytest.approx(4), 0]]
    assert interval.get_segments()[0][:, 0] == pytest.approx([3.75, 4.25], abs=0.01)


@pytest.mark.parametrize("name", ["findings/01_sam", "findings/02_mgfa", "guides/04_the_recipe"])
def test_saved_conclusions_match_the_current_records(name):
    namespace = {"findings": Findings(), "Markdown": str}
    cells = [cell for cell in nbformat.read(ROOT / "nbs" / f"{name}.ipynb", 4).cells if cell.cell_type == "code"]
    findings_cells = [cell for cell in cells if "Markdown(findings." in cell.source and "display" not in cell.source]
    assert findings_cells
    for cell in findings_cells:
        *setup, last = cell.source.splitlines()
        exec("\n".join(setup), namespace)
        saved = cell.outputs[-1].data["text/markdown"]
        current = eval(last, namespace)
        assert saved.split("</details>")[-1] == current.split("</details>")[-1], "run make reference"
