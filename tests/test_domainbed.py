"""DomainBed's split, search and selection, checked against values from its own code, and quoted published rows."""

import json
from statistics import fmean

import numpy as np
import pytest
from conftest import ROOT
from same_tensors import create_sweep_counts

import fourierdg as fdg
from fourierdg.methods.registry import resolve_method
from fourierdg.reporting.tables import text_table
from fourierdg.results.published import get_published_table
from fourierdg.results.records import RunRecord
from fourierdg.results.selection import compute_row_results, select_run
from fourierdg.studies.jobs import create_benchmark_plan
from fourierdg.studies.published_results import add_published_results
from fourierdg.studies.search import sample_hyperparameters
from fourierdg.studies.study import create_comparison
from fourierdg.training.spec import create_run_config
from fourierdg.training.splits import DomainSplit
from fourierdg.training.trainer import is_better

DOMAINBED = json.loads((ROOT / "tests/domainbed.json").read_bytes())
RULES = ["source", "leave-one-out", "oracle"]
SMALL_SETTINGS = {"protocol": "domainbed", "backbone": "convnet", "image_size": 16, "steps": 5, "score_every": 2}


@pytest.mark.parametrize("seed", [0, 2])
def test_split_holds_out_the_same_images_as_domainbed(tiny_dataset_directory, seed):
    split = DomainSplit(fdg.load_data(tiny_dataset_directory), "c", split_seed=seed)
    indices_by_domain = DOMAINBED["set aside"][str(seed)]
    held_out = [30 * domain + index for domain, indices in enumerate(indices_by_domain) for index in indices]
    assert [*split.val, *split.for_oracle[0]] == held_out
    assert sorted([*split.train, *split.targets["c"], *held_out]) == list(range(90))


def test_search_samples_the_same_values_as_domainbed():
    for name, small_images, trial, seed, expected in DOMAINBED["draws"]:
        sampled = sample_hyperparameters(resolve_method(name).parts, small_images, trial, seed)
        assert sampled == pytest.approx({"feature_dropout": 0} | expected, rel=1e-12)


def test_protocol_has_domainbeds_defaults():
    config = create_run_config("pacs", resolve_method("irm"), "domainbed")
    assert (config.backbone, config.optimizer, config.lr, config.batch_size) == ("resnet50", "adam", 5e-5, 32)
    assert (config.steps, config.score_every, config.epochs, config.irm_weight) == (4801, 300, 17, 100)
    assert config.freeze_bn and config.per_domain and (config.momentum, config.adam_beta2) == (0.9, 0.999)
    assert create_run_config("pacs", resolve_method("sam"), "domainbed", epochs=3).steps is None


def create_fake_record(counts, trial, run):
    """A record whose target accuracy encodes its trial and checkpoint."""
    history = []
    selected = 0
    for epoch, correct_counts in enumerate(counts[trial, run]):
        accuracy = 100 * correct_counts / [16, 4]
        entry = {"val_domain_mean": fmean(accuracy[1:, 1]), "holdout_accuracy": accuracy[run, 0]}
        history.append(entry | {"oracle_accuracy": accuracy[0, 1], "target_accuracy": 10 * trial + epoch})
        selected = epoch if is_better(history[-1], history[selected], "domain_mean") else selected
    fields = {"history": history, "selected_epoch": selected, "target_accuracy": 10 * trial + selected}
    return RunRecord.model_construct(spec={"select_by": "domain_mean"}, **fields)


@pytest.mark.parametrize("rule", RULES)
def test_each_rule_selects_domainbeds_run_and_checkpoint(rule):
    selections = []
    for counts in map(create_sweep_counts, range(40)):
        trials = [[create_fake_record(counts, trial, run) for run in range(3)] for trial in range(4)]
        choices = [(runs[0], runs[1:]) for runs in trials]
        selections.append(select_run(rule, choices)[0])
    assert selections == DOMAINBED["picks, as 10 × draw + checkpoint"][rule]


def test_search_trains_separate_trials_for_each_seed(tiny_dataset_directory, output_directory):
    options = SMALL_SETTINGS | {"targets": "c", "batch_size": 4, "out": output_directory}
    results = fdg.leave_one_out(tiny_dataset_directory, "erm", 2, search=2, rules=RULES, **options)
    frame = results.frame[results.frame.holdout.isna()]
    sampled = [(seed, sample_hyperparameters([], True, 1, seed)["lr"]) for seed in (0, 1)]
    assert sorted(zip(frame.seed, frame.lr, strict=True)) == sorted([(0, 1e-3), (1, 1e-3), *sampled])
    assert len(results.records) == 12 and {record.split for record in results.records} == {"domainbed"}
    for record in results.records:
        assert [entry["step"] for entry in record.history] == [1, 3, 5] and np.sum(record.get_confusion()) == 24
    for rule in RULES:
        [row] = compute_row_results(results.plans[0], results.runs, rule)
        assert set(row.accuracy) == {("c", 0), ("c", 1)} and not row.missing_count
    assert "learning rate 0.001," in results.latex() and "2 trials" in results.latex()


def test_a_search_needs_its_protocol(tiny_dataset_directory, output_directory):
    with pytest.raises(fdg.InputError, match="needs the protocol domainbed"):
        fdg.leave_one_out(tiny_dataset_directory, "erm", search=3, out=output_directory)


def build_quoted_table(methods, protocol, rule="source", data="pacs", domains=None, **fields):
    study = create_comparison("mine", "Mine", methods, protocol, {}, data=data, **{"quote": True} | fields)
    plan = add_published_results(create_benchmark_plan(study, study.tables[0]))
    plan = plan.model_copy(update={"domains": domains or plan.domains})
    return text_table(plan, {"": compute_row_results(plan, [], rule)})


def test_published_rows_are_quoted_under_the_same_rule():
    source = build_quoted_table(["sam+dann"], "domainbed", "source", quote=["ERM", "RSC"])
    oracle = build_quoted_table(["sam+dann"], "domainbed", "oracle", quote=["ERM", "RSC"])
    assert source.rows[0] == ["ERM (quoted)", "", "84.70 (0.4)", "80.80 (0.6)", "97.20 (0.3)", "79.30 (1)", "85.50", ""]
    assert [row[0] for row in source.rows] == ["ERM (quoted)", "RSC (quoted)", "sam+dann"] and not source.bold_cells
    assert oracle.numeric_rows[0]["method"] == "ERM (quoted) (oracle)" and "erm-quoted/quoted/photo" in oracle.macros
    assert oracle.rows[0][-2] == "86.70" and "20 draws" in " ".join(source.notes)
    two_domains = build_quoted_table(["erm"], "domainbed", quote=["ERM"], domains=["art_painting", "photo"])
    assert two_domains.rows[0][-2] == "90.95"
    assert build_quoted_table(["sam"], "sam", quote=["RSC"]).rows[0][-2] == "87.83"


@pytest.mark.parametrize("data", ["pacs", "vlcs", "office_home"])
def test_domainbeds_rows_have_our_domains_and_their_own_averages(data):
    assert all(all(row[2:-1]) for row in build_quoted_table(["erm"], "domainbed", data=data).rows[:-1])
    for rule in RULES:
        rows = get_published_table("domainbed", rule, "resnet50", data)
        assert len(rows) == 14
        for row in rows.values():
            cells = [cell.mean for domain, cell in row.items() if domain != "average"]
            assert fmean(cells) == pytest.approx(row["average"].mean, abs=0.11)


@pytest.mark.parametrize(
    ("methods", "protocol", "settings", "reason"),
    [
        (["erm"], "domainbed", {"steps": 1000}, "steps=1000"),
        ({"A": "erm", "B": {"method": "erm", "lr": 0.1}}, "sam", {}, "lr=0.1"),
        (["erm"], "sam", {"weights": "random"}, "weights=random"),
        (["erm"], "domainbed", {"backbone": "resnet18"}, "no table for resnet18"),
        (["erm"], "mgfa", {"backbone": "alexnet"}, "no table for alexnet"),
    ],
)
def test_nothing_is_quoted_under_another_protocol(methods, protocol, settings, reason):
    table = build_quoted_table(methods, protocol, settings=settings)
    assert len(table.rows) == len(methods) and reason in " ".join(table.notes)


def test_nothing_is_quoted_on_other_data(tiny_dataset_directory, output_directory):
    options = SMALL_SETTINGS | {"targets": "c", "out": output_directory}
    results = fdg.leave_one_out(tiny_dataset_directory, "erm", quote=True, **options)
    assert "not a published benchmark" in results.latex()
