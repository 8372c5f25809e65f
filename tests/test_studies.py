"""Planning a study, the catalogue, study files and run-time estimates."""

import json
import shutil
import subprocess
import sys

import pytest
from conftest import ROOT, TINY_SETTINGS

import fourierdg as fdg
from fourierdg.data.benchmarks import BENCHMARKS
from fourierdg.methods.papers import Consistency
from fourierdg.methods.registry import resolve_method
from fourierdg.results.output_directory import OutputDirectory
from fourierdg.results.selection import select_run
from fourierdg.results.statistics import estimate
from fourierdg.studies import launch
from fourierdg.studies.catalogue import STUDIES, find_study
from fourierdg.studies.cost import build_catalogue, build_study_list
from fourierdg.studies.deadline import parse_duration
from fourierdg.studies.jobs import JobPlanner
from fourierdg.training.spec import create_run_config
from fourierdg.user_code import include_files


def test_every_study_runs_end_to_end(tiny_dataset_directory, output_directory):
    options = TINY_SETTINGS | {"epochs": 2, "batch_size": 24, "seeds": 1, "out": output_directory, "zeta_rank": 2}
    assert fdg.reproduce("recipe-search", tiny_dataset_directory, targets=["c"], **options | {"epochs": 6}).done
    for name in ("papers", "demo-full", "beyond"):
        results = fdg.reproduce(name, tiny_dataset_directory, **options)
        assert results.done and not results.left and not results.failures and results.report.exists()
    for name in STUDIES.keys() - {"recipe-search"}:  # `papers` is the others together, and studies share their runs
        assert not fdg.reproduce(name, tiny_dataset_directory, dry_run=True, **options).left
    assert len(list(output_directory.glob("exhibits/*.json"))) == 5
    assert len(list(output_directory.glob("exhibits/*.pdf"))) == 4
    figure_names = {path.stem.rpartition("-")[2] for path in output_directory.glob("figures/*tiny*.pdf")}
    assert figure_names == {"accuracy", "curves", "gamma", "zeta", "class_accuracy", "confusion"}
    for table in output_directory.glob("tables/*tiny*.csv"):
        assert "published" not in table.read_text()
    assert "(oracle)" in next(output_directory.glob("tables/*oracle.tex")).read_text()


def test_missing_benchmark_is_reported_and_other_tables_are_planned(
    tiny_dataset_directory, output_directory, monkeypatch
):
    def load_only_vlcs(name):
        if name != "vlcs":
            raise fdg.InputError("no source answered")
        return fdg.load_data(tiny_dataset_directory)

    monkeypatch.setattr("fourierdg.studies.study_runner.load_data", load_only_vlcs)
    results = fdg.reproduce("papers", out=output_directory, dry_run=True, **TINY_SETTINGS)
    assert results.missing_data.keys() == BENCHMARKS.keys() - {"vlcs"}
    assert results.left and "for lack of pacs" in repr(results)
    assert not output_directory.exists()


def test_jobs_are_ordered_by_seed_and_then_by_row(tiny_dataset_directory, output_directory):
    results = fdg.reproduce("sam-pacs", tiny_dataset_directory, out=output_directory, dry_run=True, **TINY_SETTINGS)
    configs = [job.config for job, _ in results.left]
    expected = [(seed, method) for seed in range(3) for method in ("erm", "fact", "sam")]
    assert [(config.seed, config.method) for config in configs[::3]] == expected
    assert {(config.nesterov, config.lr_steps) for config in configs} == {(True, (0.4, 0.8))}  # one protocol for all


def test_the_recipe_passes_at_most_a_third_of_sams_images(tiny_dataset_directory, output_directory):
    settings = {"backbone": "convnet", "image_size": 16, "batch_size": 54, "lr": 1e-3, "out": output_directory}
    assert fdg.train(tiny_dataset_directory, "best", "c", **settings).images_seen <= 50 * 4 * 54 / 3
    pending = fdg.reproduce("beyond", tiny_dataset_directory, dry_run=True, seeds=1, **settings).left
    assert len({job.config.epochs * (4 if hasattr(job.config, "policy") else 1) for job, _ in pending}) == 1


def test_output_directories_merge_by_copying(tiny_dataset_directory, tmp_path):
    for method in ("erm", "mgfa"):
        fdg.leave_one_out(tiny_dataset_directory, [method], out=tmp_path / method, protocol="sam", **TINY_SETTINGS)
        shutil.copytree(tmp_path / method, tmp_path / "both", dirs_exist_ok=True)
    merged = {record.finished for record in OutputDirectory(tmp_path / "both").read_outcomes()}
    results = fdg.leave_one_out(tiny_dataset_directory, ["erm", "mgfa"], out=tmp_path / "both", **TINY_SETTINGS)
    assert {record.finished for record in results.records} == merged


def test_each_gpu_gets_a_worker(monkeypatch):
    monkeypatch.setattr("torch.cuda.device_count", lambda: 2)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3,5")
    assert launch.get_worker_environments(None) == [{"CUDA_VISIBLE_DEVICES": "3"}, {"CUDA_VISIBLE_DEVICES": "5"}]


def test_selection_rules_and_intervals(tiny_dataset_directory, output_directory):
    records = fdg.leave_one_out(
        tiny_dataset_directory, ["erm"], seeds=2, targets="c", out=output_directory, **TINY_SETTINGS
    ).records

    def create_fake_record(val, targets, holdouts=(0, 0)):
        history = [
            {"val_accuracy": val, "target_accuracy": t, "holdout_accuracy": h}
            for t, h in zip(targets, holdouts, strict=True)
        ]
        return records[0].model_copy(update={"history": history, "selected_epoch": 0, "target_accuracy": targets[0]})

    choices = [
        (create_fake_record(90, (10, 11)), [create_fake_record(0, (0, 0), (5, 6))]),
        (create_fake_record(80, (20, 21)), [create_fake_record(0, (0, 0), (9, 7))]),
        (create_fake_record(70, (99, 31)), [create_fake_record(0, (0, 0))]),
    ]
    assert [select_run(rule, choices)[0] for rule in ("source", "leave-one-out", "oracle")] == [10, 20, 31]
    assert estimate([81, 82, 83]).ci_half_width == pytest.approx(4.3027 / 3**0.5, abs=1e-3)
    assert estimate([81]).ci_half_width is None


def test_parts_given_as_objects(tiny_dataset_directory, output_directory):
    class Mixup(fdg.Part):  # not the built-in one
        amount: float = 0.1

        def loss(self, batch, output):
            return fdg.consistency_loss(output.logits, 30 * batch.probabilities) * self.amount

    results = fdg.leave_one_out(
        tiny_dataset_directory,
        [Mixup(amount=1), Mixup(amount=2), ["mgfa", Mixup]],
        targets="c",
        out=output_directory,
        **TINY_SETTINGS,
    )
    assert list(results.frame["method"]) == ["my_mixup (amount=1)", "my_mixup (amount=2)", "mgfa+my_mixup"]
    assert len({record.history[0]["loss"] for record in results.records}) == 3


def test_an_instance_fixes_only_the_settings_that_were_set_on_it(tiny_dataset_directory, output_directory):
    class Shrink(fdg.Part):
        rate: float = 0.1
        power: int = 2

    def plan_values(**options):
        options |= TINY_SETTINGS | {"targets": "c", "budget": 0, "out": output_directory}
        pending = fdg.leave_one_out(tiny_dataset_directory, rows, **options).left
        return [(job.config.rate, job.config.power) for job, _ in pending]

    assigned = Shrink()
    assigned.power = 4
    rows = {"plain": Shrink(), "explicit default": Shrink(rate=0.1), "assigned": ["mixup", assigned]}
    assert plan_values(rate=0.7, power=3) == [(0.7, 3), (0.1, 3), (0.7, 4)]
    assert plan_values(grid={"rate": [0.5, 0.6]}) == [(0.5, 2), (0.6, 2), (0.1, 2), (0.5, 4), (0.6, 4)]
    assert create_run_config("office_home", resolve_method(Consistency(temperature=5))).beta == 200
    with pytest.raises(fdg.InputError, match="set 'beta' to different values"):
        resolve_method([Consistency(beta=1), type("Second", (Consistency,), {})(beta=3)])


@pytest.mark.parametrize(("study", "steps"), [("pacs-small", 100), ("beyond", 40)])
def test_equal_budget_rows_share_a_length_in_steps(tiny_dataset_directory, output_directory, study, steps):
    settings = {"backbone": "convnet", "image_size": 16, "batch_size": 8, "steps": steps, "out": output_directory}
    pending = fdg.reproduce(study, tiny_dataset_directory, dry_run=True, seeds=1, **settings).left
    expected = {("erm", steps), ("sam", steps // 4), ("mgfa", steps), ("best", steps)}
    assert {(job.config.method, job.config.steps) for job, _ in pending} == expected


def test_a_rows_length_replaces_the_tables_in_either_unit(tiny_dataset_directory, output_directory):
    rows = {"table's": "erm", "own": {"method": "erm", "epochs": 3}}
    settings = {"backbone": "convnet", "batch_size": 8, "steps": 20, "score_every": 4, "out": output_directory}
    pending = fdg.leave_one_out(tiny_dataset_directory, rows, targets="c", budget=0, **settings).left
    assert [(job.config.steps, job.config.epochs) for job, _ in pending] == [(20, 5), (None, 3)]


def test_a_worker_trains_domainbeds_protocol_as_the_main_process_does(tiny_dataset_directory, tmp_path):
    study = tmp_path / "study.toml"
    study.write_text("methods = ['dann']\nprotocol = 'domainbed'\nsearch = 2\nseeds = 1\n")
    options = {"backbone": "convnet", "image_size": 16, "batch_size": 4, "steps": 5, "score_every": 2, "targets": ["c"]}
    histories = []
    for workers in (None, 1):
        results = fdg.reproduce(study, tiny_dataset_directory, out=tmp_path / str(workers), workers=workers, **options)
        assert len(results.records) == 2 and not results.failures
        histories.append({record.id: [epoch["loss"] for epoch in record.history] for record in results.records})
    assert histories[0] == histories[1]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("method = ['erm']", "unknown key 'method'"),
        ("methods = ['erm']\nseeds = 0", "seeds=0"),
        ("methods = ['erm']\n[grid]\ngamma0 = [1]", "unknown grid setting"),
        ("methods = ['erm']\n[settings]\ntarget = 'a'", "for each run itself"),
        ("methods = ['erm'", r"study\.toml"),
    ],
)
def test_invalid_study_file_raises_input_error(tmp_path, text, message):
    (tmp_path / "study.toml").write_text(text)
    with pytest.raises(fdg.InputError, match=message):
        find_study(tmp_path / "study.toml")


def test_windows_study_file_and_durations_are_parsed(tmp_path):
    (tmp_path / "s.toml").write_text("methods = ['erm', 'sam']\nseeds = 2\n", "utf-8-sig", newline="\r\n")
    assert find_study(tmp_path / "s.toml").tables[0].seeds == 2
    assert [parse_duration(text) for text in ("9m", "90", "1h 30m", "2.5min")] == [540, 90, 5400, 150]
    for text in ("soon", "1h30", "-5m", ""):
        with pytest.raises(fdg.InputError):
            parse_duration(text)


def test_run_times_are_scaled_from_records_or_unknown(output_directory, monkeypatch):
    def list_studies():
        return {row[0]: row[2:] for row in build_study_list(OutputDirectory(output_directory)).rows}

    def plan_demo(**settings):
        return fdg.reproduce("demo", out=output_directory, seeds=1, targets=["printed"], dry_run=True, **settings)

    monkeypatch.setattr("fourierdg.studies.cost.REFERENCE_DIRECTORY", output_directory / "no-reference-runs")
    assert list_studies()["demo"] == ["36", "unknown", "unknown"]
    results = plan_demo()
    assert [seconds for _, seconds in results.left] == [None] * 3 and "here: unknown" in repr(results)
    record = fdg.train("demo", "erm", "printed", out=output_directory, epochs=1)
    assert "for 1 of 3 runs" in repr(plan_demo())
    record.path.unlink()
    for job, _ in results.left:
        fields = {"id": job.id, "spec": job.config.model_dump(mode="json"), "seconds": 50.0}
        record.model_copy(update=fields).write(output_directory / "runs" / f"{job.id}.json")
    assert [seconds for _, seconds in plan_demo(epochs=12).left] == pytest.approx([100] * 3)  # the demo has 6
    studies = list_studies()
    assert studies["demo"][1] == "~30 min"
    assert studies["sam-pacs"][:2] == ["36", "unknown"] and studies["sam-pacs"][2].endswith("for 12 of 36 runs")


def test_catalogue_has_an_h100_time_only_if_every_step_time_is_measured():
    plans = {plan.table.key: plan for plan in build_catalogue()}
    assert plans["sam-pacs"].cost == "36 runs" and plans["mgfa-gamma"].cost.startswith("72 runs, ~")
    assert "papers" not in {plan.study for plan in plans.values()}


def test_only_the_run_that_a_notebook_reads_keeps_its_weights(tiny_dataset_directory, output_directory):
    results = fdg.reproduce("mgfa-figures", tiny_dataset_directory, out=output_directory, dry_run=True, **TINY_SETTINGS)
    assert [str(job) for job, _ in results.left if job.keep_weights] == ["mgfa → a, seed 0"]


def test_a_job_reaches_a_worker_unchanged(tiny_dataset_directory, output_directory):
    class Banded(fdg.Part):
        band: tuple[float, float] = (0.1, 0.2)

    settings = {"backbone": "convnet", "image_size": 16, "batch_size": 8, "steps": 20, "out": output_directory}
    [(job, _)] = fdg.leave_one_out(tiny_dataset_directory, [Banded], targets="c", budget=0, **settings).left
    entry = json.loads(json.dumps(launch._serialize_job(job)))
    received = launch._deserialize_job(entry, job.dataset, JobPlanner(OutputDirectory(output_directory)))
    assert received.id == job.id and received.config == job.config
    assert (received.config.steps, received.config.epochs, received.config.band) == (20, 10, (0.1, 0.2))


def test_a_methods_config_is_independent_of_the_other_rows(tiny_dataset_directory, output_directory):
    def plan_configs(*methods):
        pending = fdg.leave_one_out(
            tiny_dataset_directory, list(methods), targets="c", budget=0, weights="random", out=output_directory
        ).left
        return {job.config.method: job.config for job, _ in pending}

    together = plan_configs("erm", "mixup", "best")
    assert plan_configs("erm")["erm"] == together["erm"] and plan_configs("best")["best"] == together["best"]
    assert {(c.backbone, c.epochs, c.batch_size) for c in together.values()} == {("resnet50", 50, 16)}


def test_a_protocols_value_reaches_only_its_own_part():
    class Kl(fdg.Part):
        beta: float = 0.01

    class Gentler(Consistency):
        beta: float = 2.0

    class Plain(Consistency):
        pass

    betas = [create_run_config("office_home", resolve_method(method)).beta for method in ("sam", Kl, Gentler, Plain)]
    assert betas == [200, 0.01, 2, 200]
    with pytest.raises(fdg.InputError, match="different values of 'beta'"):
        create_run_config("office_home", resolve_method([Plain, Gentler]))


def test_a_setting_that_no_row_uses_is_rejected(tiny_dataset_directory, output_directory):
    with pytest.raises(fdg.InputError, match="mixup_alpha is a setting of mixup"):
        fdg.leave_one_out(
            tiny_dataset_directory, ["erm", "mixstyle"], mixup_alpha=5, out=output_directory, **TINY_SETTINGS
        )
    with pytest.raises(fdg.InputError, match="gamma0"):
        fdg.reproduce("sam-pacs", tiny_dataset_directory, gamma0=2, out=output_directory, **TINY_SETTINGS)
    with pytest.raises(fdg.InputError, match="beta"):
        fdg.train(tiny_dataset_directory, "erm", beta=1, out=output_directory, **TINY_SETTINGS)
    assert not output_directory.exists()
    pending = fdg.leave_one_out(
        tiny_dataset_directory,
        ["erm", "mixup"],
        targets="c",
        mixup_alpha=5,
        budget=0,
        out=output_directory,
        **TINY_SETTINGS,
    ).left
    assert [getattr(job.config, "mixup_alpha", None) for job, _ in pending] == [None, 5]


def test_input_error_is_raised_before_any_row_is_trained(tiny_dataset_directory, output_directory):
    with pytest.raises(fdg.InputError, match="coral"):
        fdg.leave_one_out(
            tiny_dataset_directory, ["erm", "coral"], single_source=True, out=output_directory, **TINY_SETTINGS
        )
    assert not list(output_directory.glob("runs/*")) and not list(output_directory.glob("plans/*"))


def test_included_files_import_their_own_sibling_modules_or_are_rejected(tmp_path):
    for name, value in [("first", 1), ("second", 2)]:
        (tmp_path / name).mkdir()
        (tmp_path / name / "utils.py").write_text(f"K = {value}")
        part = f"import fourierdg as fdg\nfrom utils import K\nclass {name.title()}(fdg.Part):\n  k: float = K\n"
        (tmp_path / name / "part.py").write_text(part)
    with pytest.raises(fdg.InputError, match="has a module utils too"):
        include_files([tmp_path / "first/part.py", tmp_path / "second/part.py"])
    for name, value in [("first", 1), ("second", 2), ("first", 1)]:
        include_files([tmp_path / name / "part.py"])
        assert resolve_method(name).parts[0].k == value


def test_study_over_the_run_limit_is_rejected_before_its_data_is_read(tmp_path, output_directory):
    grid = "\n".join(
        f"{key} = {[n / 25 for n in range(1, 11)]}" for key in ("lr", "momentum", "clip", "crop", "warmup")
    )
    (tmp_path / "huge.toml").write_text(f"data = 'nowhere'\nmethods = ['erm']\n[grid]\n{grid}")
    with pytest.raises(fdg.InputError, match="100,000 runs, and the limit is 20,000"):
        fdg.reproduce(tmp_path / "huge.toml", out=output_directory)


def test_default_output_directory_resolves_against_the_checkout_root(tmp_path, monkeypatch):
    monkeypatch.chdir(ROOT / "nbs" / "experiments")
    assert OutputDirectory().root == OutputDirectory("reports/local").root == ROOT / "reports" / "local"
    assert OutputDirectory("mine").root == ROOT / "nbs" / "experiments" / "mine"
    monkeypatch.chdir(tmp_path)
    assert OutputDirectory().root == tmp_path / "reports" / "local"


def test_repr_shows_the_output_path_and_the_resume_hint(tiny_dataset_directory, output_directory, tmp_path):
    record = fdg.train(tiny_dataset_directory, "erm", "c", out=output_directory, **TINY_SETTINGS)
    assert str(output_directory / "runs" / f"{record.id}.json") in repr(record)
    assert fdg.export(record, tmp_path / "model").exists()
    stopped = fdg.leave_one_out(tiny_dataset_directory, ["erm"], budget=0, out=output_directory, **TINY_SETTINGS)
    assert f"Saved in {output_directory}" in repr(stopped)
    assert "resumes" in repr(stopped) and "resumes" in stopped._repr_html_()


def test_training_needs_no_jupyter(tiny_dataset_directory, output_directory):
    code = f"""
import sys
sys.modules.update(papermill=None, ipykernel=None, jupyter_client=None, IPython=None)
import fourierdg as fdg
results = fdg.reproduce("demo", {str(tiny_dataset_directory)!r}, seeds=1, methods=["erm"], targets=["c"], out={str(output_directory)!r}, **{TINY_SETTINGS})
assert len(results.done) == 1 and results.report.exists() and not results.failures
"""
    subprocess.run([sys.executable, "-c", code], check=True)
