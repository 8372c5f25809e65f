"""The report and the README's tables follow the run records."""

import csv
import html
import itertools
import re
import runpy
import shutil
import subprocess

import pytest
from conftest import ROOT, TINY_SETTINGS, write_images

import fourierdg as fdg
from fourierdg.experiments import figures
from fourierdg.methods.registry import resolve_method
from fourierdg.provenance.staleness import UNVERIFIED
from fourierdg.reporting.claims import ClaimResult, Verdict, build_verdict_table, evaluate_claim
from fourierdg.reporting.papers import measure_timing_claims
from fourierdg.reporting.summary import summarize_claims
from fourierdg.results import stored_tables
from fourierdg.results.artifacts import Artifact
from fourierdg.results.output_directory import read_catalogue_plans
from fourierdg.results.plans import MethodConfig
from fourierdg.results.published import get_comparable_table
from fourierdg.results.records import RunRecord
from fourierdg.results.selection import RowResult
from fourierdg.results.statistics import Estimate
from fourierdg.training.spec import create_run_config

PACS_DOMAINS = ["art_painting", "cartoon", "photo", "sketch"]
TEMPLATE_RECORD = RunRecord.read(ROOT / "tests" / "formats" / "record-1.json")


@pytest.fixture(scope="module")
def reference_tool():
    return runpy.run_path(ROOT / "tools" / "reference.py")


def write_fake_records(directory, method, accuracy, seeds=(0, 1, 2), domains=PACS_DOMAINS, official=True, **settings):
    """Write records with the spec of a full-size run, whose target accuracy is `accuracy(seed)`."""
    for seed, domain in itertools.product(seeds, domains):
        config = create_run_config("pacs", resolve_method(method), "sam", target=domain, seed=seed, **settings)
        run_id = f"{method}-{domain}-{seed}-{len(settings)}-{official}"
        fields = {
            "id": run_id,
            "spec": config.model_dump(mode="json"),
            "target_accuracy": accuracy(seed),
            "official": official,
            "domains": PACS_DOMAINS,
        }
        TEMPLATE_RECORD.model_copy(update=fields).write(directory / "runs" / f"{run_id}.json")


def read_csv(output_directory, name):
    return list(csv.DictReader((output_directory / "tables" / f"{name}.csv").read_text().splitlines()))


def read_verdicts(output_directory, name):
    return {row["Claim"]: row["Yours"] for row in read_csv(output_directory, name)}


def test_only_full_size_runs_are_compared_with_the_paper_and_decide_claims(output_directory):
    write_fake_records(output_directory, "erm", lambda seed: 80 + seed)
    write_fake_records(output_directory, "fact", lambda seed: 86 - seed)
    write_fake_records(output_directory, "sam", lambda seed: 84 + 1.1 * seed)
    write_fake_records(output_directory, "sam", lambda _: 1, seeds=[3], domains=PACS_DOMAINS[:2])
    write_fake_records(output_directory, "sam", lambda _: 12.34, seeds=[0], epochs=2)
    write_fake_records(output_directory, "fact", lambda _: 12.34, seeds=[4], official=False)
    (output_directory / "runs" / "truncated.json").write_text("{")
    page = fdg.report(output_directory).read_text()

    cells = {(row["method"], row["origin"], row["column"]): row for row in read_csv(output_directory, "sam-pacs")}
    assert cells["SAM", "published", "average"]["mean"] == "88.55"
    assert cells["RSC", "quoted", "sketch"]["mean"] == "83.35"
    assert [float(cells["SAM", "yours", "average"][key]) for key in ("mean", "seeds")] == pytest.approx([85.1, 3])
    difference = cells["SAM", "yours", "difference"]
    assert [float(difference["mean"]), float(difference["interval"])] == pytest.approx([4.1, 0.2484], abs=1e-4)
    assert "12.34" not in (output_directory / "tables" / "sam-pacs.csv").read_text() and "12.34" in page
    assert re.search(r"Runs missing: \d+ of \d+ for Baseline", page)
    assert UNVERIFIED in html.unescape(page)
    assert "truncated.json is corrupt" in page
    assert str(output_directory) not in page
    verdicts = read_verdicts(output_directory, "claims")
    assert verdicts["SAM beats the baseline on PACS"] == "holds"
    assert verdicts["SAM beats FACT on PACS"] == "can't be told apart"
    assert verdicts["SAM passes the best quoted average on PACS (FACT, 87.88)"] == "doesn't hold"
    assert verdicts["A rising γ beats a fixed one"] == "not run"


def test_table_that_only_repeats_a_row_is_listed_as_not_run(output_directory):
    def list_shown_tables():
        fdg.report(output_directory)
        return re.findall(r"(?m)^### SAM, Table (\w+)", (output_directory / "report.md").read_text())

    write_fake_records(output_directory, "sam", lambda _: 84.56, seeds=[0])
    assert list_shown_tables() == ["II"] and "84.56" in (output_directory / "tables" / "sam-ablation.csv").read_text()
    write_fake_records(output_directory, "sam", lambda _: 80, seeds=[0], policy="none")
    assert list_shown_tables() == ["II", "V"]


def test_summary_gives_an_incomplete_table_by_domain(output_directory):
    write_fake_records(output_directory, "sam", lambda seed: 70 + seed, seeds=[0, 1], domains=["sketch"])
    fdg.report(output_directory)
    summary = (output_directory / "report.md").read_text().split("\n## ")[0]
    plan, _ = stored_tables.read_table("sam-pacs", output_directory)
    published = get_comparable_table(plan)["SAM"]["sketch"].mean
    assert f"SAM has no average yet; from 2 runs, it has 70.50 on sketch (published: {published:.2f})." in summary


def test_names_are_escaped_and_the_report_needs_only_records(tmp_path, output_directory):
    domains = ["=1+1", "<script>R&D_50% #1", "[é]$\\x{~^|猫"]
    data = write_images(tmp_path / "odd $name", domains, ["$a^$", "<b>", "_c"])
    fdg.leave_one_out(data, ["erm", "mgfa"], seeds=2, ensemble=True, out=output_directory, **TINY_SETTINGS)
    shutil.rmtree(data)
    page = fdg.report(output_directory).read_text()
    assert "<script>" not in page + (output_directory / "report.md").read_text()
    assert "&lt;script&gt;R&amp;D_50% #1" in page
    assert "mgfa, ensemble" in page and 'src="data:image/png' in page and "https:" not in page
    [path] = output_directory.glob("tables/comparison-*.csv")
    columns = {row["column"] for row in read_csv(output_directory, path.stem)}
    assert columns == {"'=1+1", *domains[1:], "average", "difference"}
    assert all(b"/FontFile2" in figure.read_bytes() for figure in output_directory.glob("figures/*.pdf"))

    if not shutil.which("pdflatex"):
        pytest.skip("needs pdflatex")
    document = (output_directory / "tables.tex").read_text()
    document = document.replace(r"\end{document}", rf"\fdg{{{path.stem}/mgfa/difference}}\end{{document}}")
    (output_directory / "paper.tex").write_text(document)
    command = ["pdflatex", "-halt-on-error", "-interaction=nonstopmode", "paper.tex"]
    process = subprocess.run(command, cwd=output_directory, capture_output=True)
    assert process.returncode == 0, process.stdout[-2000:]


def test_reference_runs_are_protected_and_the_readme_is_current(tiny_dataset_directory, reference_tool):
    with pytest.raises(fdg.InputError, match="reference runs"):
        fdg.train(tiny_dataset_directory, out=ROOT / "reports" / "reference", **TINY_SETTINGS)
    stored_catalogue = (ROOT / "reports/reference/catalogue.json").read_text()
    assert reference_tool["render_catalogue"]() == stored_catalogue, "run `make reference`"
    assert reference_tool["render_headline"]() in (ROOT / "README.md").read_text(), "run `make reference`"


def test_readme_shows_an_incomplete_row_by_target(output_directory, monkeypatch, reference_tool):
    write_fake_records(output_directory, "sam", lambda _: 84.56, seeds=[0], domains=["photo"])
    build_tables = reference_tool["build_paper_tables"]
    monkeypatch.setitem(
        build_tables.__globals__, "read_table", lambda name: stored_tables.read_table(name, output_directory)
    )
    averages, by_target = build_tables(set())
    assert [row[averages.header.index("Ours")] for row in averages.rows] == ["not run", "1 of 4 targets run"]
    published, measured = by_target.rows
    assert by_target.header == ["SAM by target", *PACS_DOMAINS] and published[-1] == "85.83"
    assert measured == ["Ours", "not run", "not run", "84.56", "not run"]


def test_figures_of_an_incomplete_row_name_only_finished_domains(output_directory):
    write_fake_records(output_directory, "sam", lambda _: 84.56, seeds=[0], domains=["photo"])
    row = stored_tables.read_table("sam-pacs", output_directory)[1][-1]
    figure, caption = figures.plot_accuracy([row])
    assert [text.get_text() for text in figure.legends[0].get_texts()] == ["photo"] and "average" not in caption
    assert figures.plot_confusion([row])[1] == "SAM: confusion over the runs for photo."


def test_readme_counts_the_targets_of_one_seed(reference_tool):
    accuracies = dict.fromkeys(zip(PACS_DOMAINS, [0, 0, 0, 1], strict=True), 80.0)
    row = RowResult(MethodConfig(label="MGFA", method="mgfa"), PACS_DOMAINS, "MGFA", accuracy=accuracies)
    assert reference_tool["format_average"](row, set()) == "3 of 4 targets run"
    row.accuracy["sketch", 0] = 76.0
    assert reference_tool["format_average"](row, set()) == "79.00"


def test_report_starts_with_a_summary_and_only_lists_tables_without_runs(output_directory):
    write_fake_records(output_directory, "erm", lambda seed: 80 + seed)
    write_fake_records(output_directory, "sam", lambda seed: 84 + 1.1 * seed)
    page = fdg.report(output_directory).read_text()
    summary = page.split("<nav>")[0]
    assert "81.00 for Baseline (published: 84.08) and 85.10 for SAM (published: 88.55)." in summary
    assert "Clearly above the baseline: SAM (+4.10)." in summary and "MGFA has no average" not in summary
    assert "reproduced" not in summary and "<b>85.10 ± 1.10</b>" in page and "+4.10 ± 0.25" in page
    assert "<h3>SAM, Table III" not in page and "<code>fourierdg reproduce sam-office-home</code> (36 runs" in page
    links = re.findall(r'href="([^#"]+)"', page)
    assert {"tables/sam-pacs.tex", "figures/sam-pacs-accuracy.pdf"} <= set(links)
    assert all((output_directory / link).exists() for link in links)


def test_reduced_table_is_matched_by_spec_and_has_its_own_verdicts(output_directory):
    [plan] = [plan for plan in read_catalogue_plans() if plan.name == "pacs-small"]
    for candidate, domain, seed in itertools.product(plan.candidates, PACS_DOMAINS, range(3)):
        spec = candidate.spec | {"target": domain, "source": None, "holdout": None, "seed": seed}
        accuracy = 70 + [0, 3, 1, 2][candidate.row] * (1 + seed / 10)
        run_id = f"{candidate.row}-{domain}-{seed}"
        fields = {"id": run_id, "spec": spec, "official": True, "target_accuracy": accuracy}
        TEMPLATE_RECORD.model_copy(update=fields).write(output_directory / "runs" / f"{run_id}.json")
    assert "PACS, resnet18 (reduced)</h3>" in fdg.report(output_directory).read_text()
    verdicts = read_verdicts(output_directory, "pacs-small-verdicts")
    assert (verdicts["best beats erm"], verdicts["best beats sam"]) == ("holds", "doesn't hold")
    assert {row["Yours"] for row in read_csv(output_directory, "claims")} == {"not run"}


@pytest.mark.parametrize(
    ("mean", "expected"), [(0.2, Verdict.SUPPORTED), (-0.8, Verdict.NOT_SIGNIFICANT), (-2, Verdict.REFUTED)]
)
def test_claim_with_a_margin_needs_its_interval_inside_the_margin(mean, expected):
    assert evaluate_claim(Estimate(mean, 0.5, 3), margin=1) is expected


def test_verdict_counts_prefer_the_last_origin_that_tested_a_claim():
    supported = ClaimResult("A", Estimate(1, 0.5, 3), is_stale=True)
    refuted = ClaimResult("A", Estimate(-1, 0.5, 3))
    not_run = ClaimResult("A", None)
    rows = [[supported, refuted], [supported, not_run], [not_run, not_run]]
    assert summarize_claims(rows).endswith(
        "3 claims, with these verdicts so far: 1 supported, 1 refuted and 1 untested."
    )
    table = build_verdict_table("claims", "Claims", ["reference", "yours"], rows)
    assert table.rows[1] == ["A", "holds (+1.00 ± 0.50, n=3) †", "not run"] and table.notes[-1].startswith("†")


def test_overhead_claim_is_measured_from_stored_timings():
    timing = {"Backbone": "resnet18", "Published": "1.8", "Timed (%)": 0.5, "± 95%": 0.25, "Rounds": 20}
    artifact = Artifact(kind="overhead", dataset="pacs", title="", notes=[], rows=(timing,))
    cells = [str(result.format_cell()) for result in measure_timing_claims([artifact])]
    assert cells == ["holds (+1.50 ± 0.25, n=20)", "not run"]
