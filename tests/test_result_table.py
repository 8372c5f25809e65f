"""Every view of a random result table agrees with an independent computation from its runs."""

import csv
import html
import random
import re
from dataclasses import dataclass
from itertools import product

import numpy as np
import pytest
from conftest import ROOT
from scipy import stats

import fourierdg as fdg
from fourierdg.files import hash_json, slugify
from fourierdg.reporting import report as report_module
from fourierdg.reporting.claims import Claim, build_verdict_table
from fourierdg.reporting.formats import escape_latex, render_csv
from fourierdg.results.output_directory import OutputDirectory
from fourierdg.results.plans import ComparisonConfig, ComparisonPlan, HyperparameterConfig, MethodConfig
from fourierdg.results.records import DivergedRunRecord, RunRecord
from fourierdg.results.stored_tables import StoredTables
from fourierdg.studies.results import StudyAnalysis

TEMPLATE_RECORD = RunRecord.read(ROOT / "tests" / "formats" / "record-1.json")
RULES = ["source", "leave-one-out", "oracle"]
LABELS = ["Ours", "Ours*", "ours", "erm", "1.50", "R&D"]
DOMAINS = ["average", "Seeds", "difference", "a b", "a-b", "photo"]
TITLES = ["Main", "main!", "MAIN", "Main x", "Reference", "Other"]
DATASETS = ["x", "x-oracle", "demo", "x x"]
TABLE_NAMES = list(product(TITLES, DATASETS))
DIVERGED = "diverged"


@dataclass
class Case:
    plan: ComparisonPlan
    histories: dict  # by (row, code version, candidate, target, holdout, seed)
    stale_rows: set


def create_history(rng, base_count, noise_count):
    """Two epochs. Of 3929 target images, `base_count` plus up to `noise_count` are correct."""
    return [
        {"val_accuracy": rng.uniform(0, 100), "holdout_accuracy": rng.uniform(0, 100)}
        | {"target_accuracy": 100 * (base_count + rng.randint(0, noise_count)) / 3929, "oracle_accuracy": rng.random()}
        for _ in range(2)
    ]


def write_run(directory, fields, history):
    epoch = 0 if history == DIVERGED else int(np.argmax([entry["val_accuracy"] for entry in history]))
    record = TEMPLATE_RECORD.model_copy(update=fields | {"official": False, "selected_epoch": epoch})
    if history == DIVERGED:
        DivergedRunRecord(**record.model_dump(), reason="NaN").write(directory.get_path("diverged", record.id))
    else:
        results = {"history": history, "target_accuracy": history[epoch]["target_accuracy"]}
        record.model_copy(update=results).write(directory.get_path("runs", record.id))


def write_random_case(directory, index, stale_ids):
    rng = random.Random(index)
    title, dataset = TABLE_NAMES[index]
    labels = rng.sample(LABELS, rng.randint(2, 4))
    domains = sorted(rng.sample(DOMAINS, 3))
    specs = {
        (row, candidate): {"dataset": dataset, "method": f"m{row}", "backbone": "convnet", "epochs": 2}
        | {"select_by": "accuracy", "lr": candidate}
        for row in range(len(labels))
        for candidate in range(rng.randint(1, 2))
    }
    code_fields = [{"code": name, "own_code": name} for name in ("current", "earlier")]
    code = TEMPLATE_RECORD.model_copy(update=code_fields[0]).code_fingerprint
    rows = [MethodConfig(label=label, method=f"m{row}") for row, label in enumerate(labels)]
    plan = ComparisonPlan(
        table=ComparisonConfig(key=title, title=title, rows=rows, rules=rng.sample(RULES, rng.randint(1, 3))),
        dataset=dataset,
        dataset_title=dataset,
        data_fingerprint=f"data{index}",
        official=False,
        all_domains=domains,
        domains=domains[: rng.randint(2, 3)],
        seeds=list(range(rng.randint(1, 4))),
        candidates=[HyperparameterConfig(row=row, spec=spec, code=code) for (row, _), spec in specs.items()],
        planned="2030-01-01T00:00",
        study=title,
    )
    directory.save_plan(plan)
    case = Case(plan, {}, {row for row in range(len(labels)) if rng.random() < 0.2})
    base_counts = [rng.choice([1000, 2000, 3000]) for _ in labels]
    noise_count = rng.choice([0, 100, 900])  # 0 gives ties and constant differences
    for (row, candidate), spec in specs.items():
        for version, target, seed in product(range(1 + (row == index % 4)), plan.domains, plan.seeds):
            for holdout in [None, *(other for other in domains if other != target and RULES[1] in plan.table.rules)]:
                if rng.random() < 0.03:  # a missing run
                    continue
                key = (row, version, candidate, target, holdout, seed)
                for day in range(1, 2 + (rng.random() < 0.1)):  # of two duplicates, the later one counts
                    history = DIVERGED if rng.random() < 0.06 else create_history(rng, base_counts[row], noise_count)
                    fields = {"id": f"run-{hash_json([index, key, day])}", "finished": f"2020-01-0{day}T00:00"}
                    fields["spec"] = spec | {"target": target, "source": None, "holdout": holdout, "seed": seed}
                    write_run(directory, fields | code_fields[version] | {"data_fingerprint": f"data{index}"}, history)
                    case.histories[key] = history
                    if version or row in case.stale_rows:
                        stale_ids.add(fields["id"])
    return case


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    """The output directory, its cases, their names in the report, and the figures by their files' stem."""
    directory = OutputDirectory(tmp_path_factory.mktemp("random"))
    stale_ids = set()
    cases = [write_random_case(directory, index, stale_ids) for index in range(len(TABLE_NAMES))]
    figures = {}

    def keep_figure(figure, stem):
        figures[stem.name] = figure
        stem.parent.mkdir(exist_ok=True)
        stem.with_suffix(".pdf").touch()
        stem.with_suffix(".png").touch()
        return stem.with_suffix(".png")

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(report_module, "find_stale_runs", lambda *_: dict.fromkeys(stale_ids, "Stale"))
        patch.setattr(report_module, "save_figure", keep_figure)
        fdg.report(directory.root)
    tables = StoredTables(directory.root)
    names = {plan.data_fingerprint: name for name, plan in tables.plans.items()}
    return tables, cases, names, figures


def select_accuracy(case, rule, row, version, target, seed):
    """The expected accuracy of one cell: a number, DIVERGED, or None if a run is missing."""
    holdouts = [other for other in case.plan.all_domains if other != target and rule == "leave-one-out"]
    scored = []
    for candidate in range(sum(candidate.row == row for candidate in case.plan.candidates)):
        runs = [case.histories.get((row, version, candidate, target, holdout, seed)) for holdout in [None, *holdouts]]
        if None in runs:
            return None
        if DIVERGED not in runs:
            for epoch, entry in enumerate(runs[0]):
                scores = {"source": entry["val_accuracy"], "oracle": entry["oracle_accuracy"] if epoch else -1}
                score = scores.get(rule, sum(run[epoch]["holdout_accuracy"] for run in runs[1:]))
                scored.append((score, entry["target_accuracy"]))
    return max(scored)[1] if scored else DIVERGED


def compute_expected_rows(case, rule):
    """By label: the row's index, its code version, and the values by seed of each domain, the average and Δ."""
    plan = case.plan
    rows = {}
    for (row, method), version in product(enumerate(plan.table.rows), (0, 1)):
        cells = {cell: select_accuracy(case, rule, row, version, *cell) for cell in product(plan.domains, plan.seeds)}
        if version and set(cells.values()) == {None}:
            continue
        samples = [
            {seed: cells[domain, seed] for seed in plan.seeds if isinstance(cells[domain, seed], float)}
            for domain in plan.domains
        ]
        seeds = sorted(set.intersection(*map(set, samples)))
        average = {seed: np.mean([sample[seed] for sample in samples]) for seed in seeds}
        difference = subtract_samples(average, next(iter(rows.values()))[2][-2]) if rows else {}
        label = method.label + " (earlier code)" * version + " (oracle)" * (rule == "oracle")
        rows[label] = (row, version, [*samples, average, difference])
    return rows


def subtract_samples(a, b):
    return {seed: a[seed] - b[seed] for seed in a.keys() & b.keys()}


def compute_statistics(sample, is_difference=False):
    """The mean, the standard deviation and the interval's half-width."""
    values = list(sample.values())
    if len(values) == 1:
        return values[0], None, None
    interval = stats.t.ppf(0.975, len(values) - 1) * stats.sem(values)
    return np.mean(values), np.std(values, ddof=1), None if is_difference and np.ptp(values) < 1e-9 else interval


def compute_verdict(difference):
    """The verdict and the p-value. Fewer than six equal differences are never significant in a sign test."""
    values = list(difference.values())
    if len(values) == 1:
        return "too few seeds", np.nan
    if np.ptp(values) < 1e-9:
        is_zero = abs(values[0]) < 1e-9
        return ("can't be told apart", 1) if is_zero else ("too few seeds", stats.binomtest(0, len(values)).pvalue)
    p_value = stats.ttest_1samp(values, 0).pvalue
    return "can't be told apart" if p_value >= 0.05 else "holds" if np.mean(values) > 0 else "doesn't hold", p_value


def assert_rounded(texts, values):
    """Each text is its value, rounded once to two decimals."""
    assert all(re.fullmatch(r"[+-]?\d+\.\d\d", text) for text in texts)
    assert [float(text) for text in texts] == pytest.approx(values, abs=0.005 + 1e-9)


def assert_row_numbers(cells, samples):
    for column, (cell, sample) in enumerate(zip(cells, samples, strict=True)):
        is_difference = column == len(samples) - 1
        mean, deviation, interval = compute_statistics(sample, is_difference) if sample else [None] * 3
        values = [value for value in (mean, interval if is_difference else deviation) if value is not None]
        assert_rounded(re.findall(r"[+-]?\d+\.\d+", cell), values)


def find_expected_bold_cells(rows):
    bold_cells = set()
    current = {index: samples for index, (_, version, samples) in enumerate(rows.values()) if not version}
    for column in range(len(current[0]) - 1):
        samples = {index: row[column] for index, row in current.items() if row[column]}
        means = {index: round(np.mean(list(sample.values())), 2) for index, sample in samples.items()}
        complete = [
            index for index in samples if all(other.keys() <= samples[index].keys() for other in samples.values())
        ]
        bold_cells |= {
            (index, column) for index in complete if len(complete) > 1 and means[index] == max(means.values())
        }
    return bold_cells


def get_expected_slug(name, names, reserved=()):
    is_shared = [*map(slugify, names), *reserved].count(slugify(name)) > 1
    return f"{slugify(name)}-{hash_json(name, 6)}" if is_shared else slugify(name)


@pytest.fixture(params=range(len(TABLE_NAMES)))
def case(request, report):
    return report[1][request.param]


def iterate_tables(report, case):
    """Each rule, with its table's file stem and its expected rows."""
    name = report[2][case.plan.data_fingerprint]
    for rule in case.plan.table.rules:
        yield rule, name if rule == "source" else f"{name}-{rule}", compute_expected_rows(case, rule)


def create_results(report, case):
    return StudyAnalysis(folder=report[0].directory, plans=[case.plan], runs=report[0].runs, datasets={})


def test_text_markdown_html_and_latex(report, case):
    root = report[0].directory.root
    for (_, key, rows), table in zip(iterate_tables(report, case), create_results(report, case).tables, strict=True):
        html_table = (root / "report.html").read_text().split(f'"tables/{key}.tex"')[0].split("<tbody>")[-1]
        markdown = (root / "report.md").read_text().split(f"(tables/{key}.tex)")[0].split("--: |\n")[-1]
        latex = (root / "tables" / f"{key}.tex").read_text().split("\\midrule\n")[1].split("\\bottomrule")[0]
        grids = {
            "<b>": [re.findall(r"<td.*?>(.*?)</td>", line) for line in re.findall("<tr.*", html_table)],
            "**": [line[2:-2].split(" | ") for line in markdown.split("\n\n")[0].splitlines()],
            "bfseries": [line.removesuffix(r" \\").split(" & ") for line in latex.splitlines()],
        }
        for bold_mark, grid in grids.items():
            cells = {(row, column): cell for row, line in enumerate(grid) for column, cell in enumerate(line[2:])}
            assert {index for index, cell in cells.items() if bold_mark in cell} == find_expected_bold_cells(rows)
        for grid in [*grids.values(), table.rows]:
            for line, (_, _, samples) in zip(grid, rows.values(), strict=True):
                assert line[1] == str(len(samples[-2]))
                assert_row_numbers(line[2:], samples)
        labels = [label + " †" * (row in case.stale_rows and not version) for label, (row, version, _) in rows.items()]
        assert [html.unescape(line[0]) for line in grids["<b>"]] == labels
        assert [line[0] for line in grids["bfseries"]] == list(map(escape_latex, labels))
        assert len(set(table.header)) == len(table.header)
        assert [line.split() for line in repr(table).splitlines()[3:]][: len(rows)] == [
            " ".join(line).split() for line in table.rows
        ]


def test_csv_and_macros(report, case):
    root = report[0].directory.root
    plan = case.plan
    summary_columns = ["average", "difference"]
    titles = [f"{name} (domain)" if name in DOMAINS[:3] else name for name in plan.domains] + summary_columns
    slugs = [get_expected_slug(name, plan.all_domains, summary_columns) for name in plan.domains] + summary_columns
    for _, key, rows in iterate_tables(report, case):
        expected_lines = []
        expected_macros = {}
        for label, (_, _, samples) in rows.items():
            for title, slug, sample in zip(titles, slugs, samples, strict=True):
                if sample:
                    values = compute_statistics(sample, title == "difference")
                    expected_lines.append(pytest.approx([label, title, len(sample), *values], abs=1e-9))
                    for suffix, value in zip(["", "/deviation", "/interval"], values, strict=True):
                        if value is not None:
                            expected_macros[f"{get_expected_slug(label, rows)}/{slug}{suffix}"] = value
        lines = [
            [line["method"], line["column"]]
            + [float(line[name]) if line[name] else None for name in ("seeds", "mean", "deviation", "interval")]
            for line in csv.DictReader((root / "tables" / f"{key}.csv").read_text().splitlines())
        ]
        assert lines == expected_lines
        macros = re.findall(rf"fdg:{key}/(\S+)\\endcsname.\\ensuremath.([-\d.]+)", (root / "numbers.tex").read_text())
        assert [name for name, _ in macros] == list(expected_macros)
        assert_rounded([text for _, text in macros], list(expected_macros.values()))


def test_comparisons_verdicts_and_frame(report, case):
    results = create_results(report, case)
    baseline_name, name = (row.label for row in case.plan.table.rows[:2])
    for rule, _, rows in iterate_tables(report, case):
        (baseline_label, baseline), (label, samples), *_ = [(key, row[2]) for key, row in rows.items() if not row[1]]
        if not samples[-1]:
            continue
        frame = results.compare(name, baseline_name, rule)
        assert frame.index.is_unique and ("oracle" in frame.to_csv()) == (rule == "oracle")
        for line, a, b in zip(frame.itertuples(), samples[:-1], baseline[:-1], strict=True):
            difference = subtract_samples(a, b)
            mean, _, interval = compute_statistics(difference, is_difference=True)
            bounds = [mean - (interval or np.nan), mean + (interval or np.nan)]
            expected = [mean, *bounds, compute_verdict(difference)[1], len(difference)]
            assert list(line[1:]) == pytest.approx(expected, nan_ok=True, abs=1e-9)
        result = Claim("claim", "", label, baseline_label).measure(results.rows(0, rule))
        table = build_verdict_table("", "", ["yours"], [[result]])
        [line] = csv.DictReader(render_csv(table).splitlines())
        assert line["Yours"] == compute_verdict(samples[-1])[0] and float(line["Yours difference"]) == pytest.approx(
            mean
        )
        assert_row_numbers(table.rows[0][1:], samples[-1:])
    finished = [history for key, history in case.histories.items() if not key[1] and history != DIVERGED]
    accuracies = [max(history, key=lambda entry: entry["val_accuracy"])["target_accuracy"] for history in finished]
    assert sorted(results.frame.target_accuracy) == sorted(accuracies)


def test_summary_and_figure_use_the_first_rule(report, case):
    tables, _, names, figures = report
    rule, _, rows = next(iterate_tables(report, case))
    rows = {label: samples for label, (_, version, samples) in rows.items() if not version}
    page = tables.directory.root / "studies" / get_expected_slug(case.plan.study, TITLES) / "report.html"
    [summary] = re.findall(rf"<li>{case.plan.study}:? {case.plan.dataset}, .*", html.unescape(page.read_text()))
    phrases = {"holds": "Clearly above", "doesn't hold": "Clearly below", "too few seeds": "Too few seeds"}
    for label, samples in rows.items():
        averages = re.findall(rf"([\d.]+) for {re.escape(label)}[ ,.]", summary)
        assert_rounded(averages, [compute_statistics(samples[-2])[0]] if samples[-2] else [])
        if samples[-1]:
            phrase = phrases.get(compute_verdict(samples[-1])[0], "Not clearly different")
            [text] = re.findall(rf"{phrase} [^:]*:[^:]* {re.escape(label)} \(([-+\d.]+)\)", summary)
            assert_rounded([text], [compute_statistics(samples[-1])[0]])
        if any(samples) and not samples[-2]:
            sentence = re.search(rf"\. {re.escape(label)} (diverged[^.]*)?has no average.*?\.[ <]", summary)[0]
            means = [compute_statistics(sample)[0] for sample in samples if sample]
            assert_rounded(re.findall(r"([\d.]+) on ", sentence), means)

    rows = {label: samples for label, samples in rows.items() if any(samples)}
    figure = figures[f"{names[case.plan.data_fingerprint]}-accuracy"]
    [axis] = figure.axes
    assert [text.get_text() for text in axis.get_yticklabels()] == list(rows)
    assert figure.get_supxlabel() == ("" if rule == "source" else f"{rule} selection")
    for column, line in enumerate(axis.lines[: len(case.plan.domains)]):
        means = [compute_statistics(samples[column])[0] if samples[column] else np.nan for samples in rows.values()]
        assert list(line.get_xdata()) == pytest.approx(means, nan_ok=True)
    averages = [compute_statistics(samples[-2]) for samples in rows.values() if samples[-2]]
    for (dot, _, bars), (mean, deviation, _) in zip(axis.containers, averages, strict=True):
        assert dot.get_xdata()[0] == pytest.approx(mean) and len(bars) == (deviation is not None)
        if bars:
            assert bars[0].get_segments()[0][:, 0] == pytest.approx([mean - deviation, mean + deviation])


def test_only_colliding_tables_get_a_hash(report):
    names = dict(zip(TABLE_NAMES, (report[2][f"data{index}"] for index in range(len(TABLE_NAMES))), strict=True))
    assert len(set(names.values())) == len(TABLE_NAMES) and names["Other", "demo"] == "other-demo"
    assert not {"main-x", "main-x-x", "reference-demo"} & set(names.values())
