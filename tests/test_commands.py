"""End-to-end tests of the command line."""

import json
import signal
import subprocess
import sys
import time
from importlib.metadata import version

import psutil
import pytest
from conftest import ROOT, TINY_OPTIONS, build_command, run_command

PARTS = """
import os, signal, time
import fourierdg as fdg

class Loud(fdg.Part):
    amount: float = 0.1
    def penalty(self, batch, output):
        print("a part that prints")
        return self.amount * output.logits.square().mean()

class Slow(fdg.Part):
    def after_step(self):
        time.sleep(0.3)

class Fatal(fdg.Part):
    def after_step(self):
        if self.run.steps_per_epoch > 1:  # not in the numerical fingerprint
            os.kill(os.getpid(), signal.SIGKILL)
"""


@pytest.fixture
def write_study(tmp_path, tiny_dataset_directory):
    """A function that writes a study file, and returns the arguments that run it."""

    def write(methods, extra=""):
        (tmp_path / "parts.py").write_text(PARTS)
        (tmp_path / "mine.toml").write_text(
            f"data = '{tiny_dataset_directory}'\ninclude = ['parts.py']\nseeds = 1\nmethods = {methods}\n{extra}"
        )
        return ["reproduce", tmp_path / "mine.toml", "--out", tmp_path / "out", *TINY_OPTIONS]

    return write


def test_help_imports_nothing_heavy():
    code = "import sys, fourierdg.cli; print({'torch', 'numpy', 'pandas', 'pydantic'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


def test_version_is_printed_without_importing_torch():
    code = "import sys; sys.modules['torch'] = None; from fourierdg.cli import main; main()"
    output = subprocess.check_output([sys.executable, "-c", code, "--version"], text=True)
    assert output == f"fourierdg {version('fourierdg')}\n"


def test_data_train_export_and_predict(tiny_dataset_directory, output_directory, tmp_path):
    summary = json.loads(run_command("data", tiny_dataset_directory, "--json", "--out", output_directory).stdout)
    assert summary["classes"] == ["cat", "dog", "eel"]
    assert summary["domains"]["a"] == {"train": 27, "val": 3, "test": 30}
    (tmp_path / "parts.py").write_text(PARTS)
    options = ["--data", tiny_dataset_directory, "--method", "loud+mgfa", "--include", tmp_path / "parts.py"]
    options += ["--set", "amount=0.01", "--set", "flip=true", "--set", "lr_steps=0.5,0.9", *TINY_OPTIONS]
    record = json.loads(run_command("train", *options, "--out", output_directory, "--json").stdout)
    assert record == json.loads((output_directory / "runs" / f"{record['id']}.json").read_text())
    assert record["spec"].items() >= {"amount": 0.01, "flip": True, "lr_steps": [0.5, 0.9], "target": None}.items()
    assert record["target_accuracy"] is None and sum(record["train_counts"]) == 81
    assert run_command("export", record["id"], tmp_path / "model", "--out", output_directory).returncode == 0
    paths = [tiny_dataset_directory / "a" / "dog", tiny_dataset_directory / "b" / "cat" / "1.png"]
    predictions = json.loads(run_command("predict", tmp_path / "model", *paths, "--json").stdout)
    assert len(predictions) == 11 and predictions[-1].keys() == {"path", "label", "confidence"}


def test_bad_input_is_one_line_and_an_exit_code(tiny_dataset_directory, output_directory):
    process = run_command("train", "--data", tiny_dataset_directory, "--method", "sma", "--out", output_directory)
    assert (
        process.returncode == 2
        and len(process.stderr.splitlines()) == 1
        and "erm, sam" in process.stderr
        and not process.stdout
    )


def test_papermill_runs_a_notebook_and_rejects_an_unknown_parameter(tiny_dataset_directory, output_directory, tmp_path):
    notebook = [ROOT / "nbs/experiments/leave_one_out.ipynb", tmp_path / "executed.ipynb"]
    notebook += ["-p", "data", tiny_dataset_directory, "-p", "out", output_directory]
    notebook += ["-y", "{backbone: convnet, epochs: 1, batch_size: 8}", "-p", "method", "sam"]
    misspelt = run_command(*notebook, "-p", "traget", "c", program="papermill")
    assert misspelt.returncode and "unknown parameter 'traget'" in misspelt.stderr and not output_directory.exists()
    assert run_command(*notebook, "-p", "target", "c", program="papermill").returncode == 0
    assert [path.name[:13] for path in output_directory.glob("runs/*")] == ["tiny-sam-c-s0"]


def test_concurrent_commands_share_the_runs_and_an_included_method_reaches_latex(write_study, output_directory):
    arguments = write_study(["erm", "loud+mgfa"], "[grid]\namount = [0.01, 0.1]")
    processes = [
        subprocess.Popen(build_command(*arguments, *options), stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)
        for options in (["--workers", 1], ["--workers", 2])
    ]
    outputs = [process.communicate(timeout=300) for process in processes]
    assert [process.returncode for process in processes] == [0, 0], outputs
    trained = [
        line.split(":")[0] for _, errors in outputs for line in errors.splitlines() if "on source validation (" in line
    ]
    assert len(trained) == len(set(trained)) == len(list(output_directory.glob("runs/*"))) == 9
    [table] = output_directory.glob("tables/mine-*.tex")
    assert "loud+mgfa & 1 &" in table.read_text() and "chose amount=" in table.read_text()
    assert not (output_directory / "weights").exists()
    study_page = (output_directory / "studies" / "mine" / "report.html").read_text()
    assert "<h1>mine</h1>" in study_page and "SAM" not in study_page and "studies/mine/report.html" in outputs[0][0]
    executed = (output_directory / "notebooks" / "mine.ipynb").read_text()
    assert "mine.toml" in executed and "loud+mgfa chose amount=" in executed and '\\"batch_size\\": 8' in executed
    assert "9 runs done, 0 left" in run_command(*arguments, "--dry-run").stdout


def test_a_killed_worker_fails_only_its_own_run(write_study, output_directory):
    process = run_command(*write_study(["fatal", "erm"]), "--target", "c", "--workers", 1)
    assert process.returncode == 1 and "process was killed" in process.stdout
    assert [path.name[:10] for path in output_directory.glob("runs/*")] == ["tiny-erm-c"]


@pytest.mark.parametrize(("signal_number", "options"), [(signal.SIGINT, []), (signal.SIGTERM, ["--workers", 1])])
def test_a_signal_saves_a_checkpoint_and_leaves_no_process(write_study, output_directory, signal_number, options):
    process = psutil.Popen(
        build_command(*write_study(["slow"]), "--epochs", 500, *options), stdout=subprocess.PIPE, text=True
    )
    while not list(output_directory.glob("checkpoints/*.safetensors")):
        assert process.poll() is None
        time.sleep(0.1)
    children = process.children(recursive=True)
    process.send_signal(signal_number)
    assert "0 runs done, 3 left" in process.communicate(timeout=60)[0] and process.returncode == 128 + signal_number
    assert len(children) == len(options) // 2 and not psutil.wait_procs(children, timeout=5)[1]
    assert list(output_directory.glob("checkpoints/*.safetensors"))


def test_time_limit_stops_cleanly_and_counts_the_pending_runs(write_study):
    process = run_command(*write_study(["slow"]), "--epochs", 500, "--budget", "18s")
    assert process.returncode == 0 and "Stopped before the end" in process.stdout
    assert "0 runs done, 3 left (time for one worker here: unknown)" in process.stdout
