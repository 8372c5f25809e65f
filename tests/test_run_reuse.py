"""An edit that can change a result invalidates a run. Comments, docstrings and figures do not."""

import argparse
import json
import os
import runpy
import shutil
import subprocess
import sys

import numpy as np
import pytest
import torch
from conftest import ROOT, TINY_SETTINGS, write_images
from jupyter_client import KernelManager
from jupyter_client.kernelspec import KernelSpec
from safetensors.torch import save_file

import fourierdg as fdg
from fourierdg.methods import papers
from fourierdg.methods.sam import POLICIES
from fourierdg.models.backbones import create_backbone
from fourierdg.provenance import export_check
from fourierdg.provenance.staleness import STALE, find_stale_runs
from fourierdg.results.output_directory import OutputDirectory
from fourierdg.results.plans import create_plans_for_unassigned_runs
from fourierdg.results.selection import compute_row_results
from fourierdg.studies import worker
from fourierdg.user_code import include_files, is_library_path, is_user_module

PART_TEMPLATE = """
import collections, dataclasses, enum, functools, importlib, json, logging, os, pathlib, random, runpy, sys, tomllib, types
import numpy as np, pydantic, timm, torch
import fourierdg as fdg
HERE = pathlib.Path(__file__).parent
{top}
class Mine(fdg.Part):
    def penalty(self, batch, output):
        z, late = output.logits.square().mean() / 5, self.run.step == 7  # in the second epoch
        return {term}
    {more}
"""
BACKBONE_TEMPLATE = """
@timm.models.register_model
def my_net(pretrained=False, **_):
    return torch.nn.Sequential({}, torch.nn.AdaptiveAvgPool2d(1), torch.nn.Flatten())
"""


def create_edit(top="", term="z", more="", values=("0.1", "0.75"), **files):
    """File templates, and the two `values` that replace @@ in them. `helper_py=` is the file helper.py."""
    extra_files = {".".join(name.rsplit("_", 1)).replace("__in__", "/"): text for name, text in files.items()}
    return {"part.py": PART_TEMPLATE.format(top=top, term=term, more=more), **extra_files}, values


EDITS = {
    "a number": create_edit(term="@@ * z"),
    "the last digit": create_edit(term="@@ * z", values=("0.1", "0.1000001")),
    "an operator": create_edit(term="z @@ 2", values="*/"),
    "a late number": create_edit(term="late * @@ * z"),
    "a late global": create_edit("K = @@", "late * K * z"),
    "a late string": create_edit("KIND = '@@'", "late * getattr(z, KIND)()", values=("exp", "abs")),
    "a late list": create_edit("K = [1, @@]", "late * K[1] * z"),
    "a late update": create_edit("K = {'a': 'b'}\nK.update(k=@@)", "late * K['k'] * z"),
    "a late helper": create_edit("def f(x):\n  return g(x)\ndef g(x):\n  return x * @@", "late * f(z)"),
    "a late import": create_edit("from helper import f", "late * f()", helper_py="K = @@\ndef f(): return K"),
    "a late lazy import": create_edit("lazy from helper import K", "K * z if late else z", helper_py="K = @@"),
    "a late star import": create_edit("from helper import *", "late * f()", helper_py="def f(): return @@"),
    "a late attribute": create_edit("import helper", "late * helper.f()", helper_py="def f(): return @@"),
    "a late table": create_edit("K = json.loads((HERE / 'k.json').read_text())", "late * K['k']", k_json='{"k": @@}'),
    "a default argument": create_edit("def f(x, k=@@): return x * k", "f(z)"),
    "a closure": create_edit("def make(k): return lambda x: x * k\nf = make(@@)", "f(z)"),
    "a decorator": create_edit("def by(f): return lambda x: @@ * f(x)\n@by\ndef f(x): return x", "f(z)"),
    "a partial": create_edit("f = functools.partial(torch.mul, other=@@)", "f(z)"),
    "a cached function": create_edit("@functools.cache\ndef k(): return @@", "k() * z"),
    "a class attribute": create_edit(term="self.k * z", more="k = @@"),
    "a property": create_edit(term="self.k * z", more="k = property(lambda self: @@)"),
    "a view": create_edit(more="def views(self, batch): return batch.replace(images=batch.images * @@)"),
    "a step on the weights": create_edit(more="def after_step(self): self.run.network.head.weight.mul_(@@)"),
    "another hook": create_edit(
        more="def @@(self, epoch): self.run.network.head.bias.data += 1", values=("start_epoch", "end_epoch")
    ),
    "an enum": create_edit("class K(enum.Enum):\n  A = @@", "K.A.value * z"),
    "an array": create_edit("K = np.full(3, @@)", "K.sum() * z"),
    "a namespace": create_edit("K = types.SimpleNamespace()\nK.k = @@", "K.k * z"),
    "a timm loss": create_edit(
        "import timm.loss\nf = timm.loss.LabelSmoothingCrossEntropy(@@)", "f(output.logits, batch.labels)"
    ),
    "an object with args": create_edit("class O:\n  args = {}\n  def __call__(self): return @@\nf = O()", "f() * z"),
    "an object with func": create_edit(
        "class O:\n  def __init__(self, k): self.func, self.k = abs, k\nf = O(@@)", "f.k * z"
    ),
    "slots": create_edit("@dataclasses.dataclass(slots=True)\nclass C:\n  k: float\nc = C(@@)", "c.k * z"),
    "a default factory": create_edit(
        "@dataclasses.dataclass\nclass C:\n  k: list = dataclasses.field(default_factory=lambda: [@@])", "C().k[0] * z"
    ),
    "a pydantic default": create_edit("class C(pydantic.BaseModel):\n  k: float = @@", "C().k * z"),
    "an alias": create_edit(
        "def f(): return 1\ndef g(): return 2\nALL = [f, g]\nONE = ALL[@@ > 0.2]", "ONE() / len(ALL) * z"
    ),
    "a compiled function": create_edit("@torch.compile(backend='eager')\ndef f(x): return x * @@", "f(z)"),
    "a defaultdict": create_edit("d = collections.defaultdict(lambda: @@)", "d.default_factory() * z"),
    "getattr": create_edit("import helper", "getattr(helper, 'f')() * z", helper_py="def f(): return @@"),
    "a module as an argument": create_edit(
        "import helper\ndef g(cfg): return cfg.K", "g(helper) * z", helper_py="K = @@"
    ),
    "a relative import in a function": create_edit(
        "from kit.a import f",
        "f() * z",
        kit__in__a_py="def f():\n  from .b import g\n  return g()",
        kit__in__b_py="def g(): return @@",
    ),
    "a file read at each step": create_edit(term="float((HERE / 'k.txt').read_text()) * z", k_txt="@@"),
    "a file with a small weight": create_edit(
        term="np.loadtxt(HERE / 'k.txt').item() * z", k_txt="@@", values=("1e-3", "2e-3")
    ),
    "a file changed by a hundredth": create_edit(
        term="np.loadtxt(HERE / 'k.txt').item() * z", k_txt="@@", values=("1", "1.01")
    ),
    "a file read for the last epoch": create_edit(
        term="self.k * z",
        more="def start_epoch(self, epoch): self.k = float(np.loadtxt(HERE / 'k.txt')) * (epoch == self.run.epochs - 1)",
        k_txt="@@",
    ),
    "a file that changes the images": create_edit(
        more="def views(self, batch): return batch.replace(images=batch.images.roll(int((HERE / 'k.txt').read_text()), 2))",
        k_txt="@@",
        values="12",
    ),
    "a backbone's width": create_edit(BACKBONE_TEMPLATE.format("torch.nn.Conv2d(3, @@, 3)"), values=("16", "256")),
    "a backbone's activation": create_edit(
        BACKBONE_TEMPLATE.format("torch.nn.Conv2d(3, 8, 3), torch.nn.@@()"), values=("ReLU", "Tanh")
    ),
    "a backbone's helper": create_edit(
        "import helper" + BACKBONE_TEMPLATE.format("helper.block()"),
        helper_py="import torch\ndef block(): return torch.nn.Dropout(@@)",
    ),
    "a backbone's file": create_edit(
        BACKBONE_TEMPLATE.format("torch.nn.Conv2d(3, int((HERE / 'k.txt').read_text()), 3)"), k_txt="@@", values="48"
    ),
}
READ_K = "float((HERE / 'k.txt').read_text())"
LATE_EDITS = {
    "a file read in prepare": create_edit(
        term="late * self.k * z", more=f"def prepare(self): self.k = {READ_K}", k_txt="@@"
    ),
    "a file read once": create_edit(term=f"{READ_K} * z if late else z", k_txt="@@"),
    "a file with a computed name": create_edit(
        term="float((HERE / f'{int(self.run.step)}.txt').read_text()) * z if late else z", **{"7_txt": "@@"}
    ),
    "a file behind a cache": create_edit(f"@functools.cache\ndef k(): return {READ_K}", "late * k() * z", k_txt="@@"),
    "a file read by a helper": create_edit(
        "import helper",
        "late * helper.k() * z",
        k_toml="k = @@",
        helper_py="import pathlib, tomllib\ndef k(): return tomllib.loads(pathlib.Path(__file__).with_name('k' + chr(46) + 'toml').read_text())['k']",
    ),
    "a directory listing": create_edit(
        "(HERE / 'shots').mkdir(exist_ok=True)\n(HERE / 'shots' / (HERE / 'k.txt').read_text()).touch()",
        "late * len(os.listdir(HERE / 'shots')) * z",
        k_txt="@@",
    ),
    "a file that appears": create_edit(
        "if @@ > 0.2: (HERE / 'on.flag').touch()", "late * (HERE / 'on.flag').exists() * z"
    ),
    "a file run as Python": create_edit(
        term="runpy.run_path(str(HERE / 'k.py'))['K'] * z if late else z", k_py="K = @@"
    ),
    "a module imported by name": create_edit(
        "sys.modules.pop('late_k', None)",
        "importlib.import_module('late_k').K * z if late else z",
        late_k_py="K = @@  # @@@@",
        values=("0.1", "0.75"),
    ),
    "an import in a hook": create_edit(
        "def k():\n  import helper\n  return helper.K", "k() * z if late else z", helper_py="K = @@"
    ),
    "a computed attribute": create_edit("import helper", "late * getattr(helper, chr(75)) * z", helper_py="K = @@"),
    "a computed global": create_edit("K = @@", "late * globals()[chr(75)] * z"),
    "an assignment after the class": create_edit(term="late * self.k * z", more="k = 0\nMine.k = @@"),
    "a patched hook": create_edit(
        more="pass\nMine.loss = lambda self, batch, output: @@ * output.logits.mean() if self.run.step == 7 else None"
    ),
    "an assignment to a helper": create_edit(
        "import helper\nhelper.K = @@", "late * helper.f() * z", helper_py="K = 0\ndef f(): return K"
    ),
    "a value in a message": create_edit("K = {}\ndef f(k): print(K.update(k=k))", "late * (f(@@) or K['k']) * z"),
    "a function named log": create_edit(
        "def log(x): x.mul_(@@)",
        more="def after_step(self):\n        if self.run.step == 8: log(self.run.network.head.weight)",
    ),
    "a caught exception": create_edit(
        "def k():\n  try: raise ValueError(@@)\n  except ValueError as error: return error.args[0]", "late * k() * z"
    ),
    "an annotation that converts": create_edit(
        "class C(pydantic.BaseModel):\n  k: @@", "late * len(str(C(k='1').k)) * z", values=("int", "float")
    ),
    "a tensor": create_edit("K = torch.zeros(2000)\nK[1000] = @@", "late * K.sum() * z"),
    "a layer": create_edit("f = torch.nn.LeakyReLU(@@)", "late * f(-z)"),
    "a seeded generator": create_edit(
        "rng = np.random.default_rng(@@)", "rng.random() * z if late else z", values="12"
    ),
    "a set": create_edit("STEPS = {1, @@}", "(int(self.run.step) in STEPS) * z", values="78"),
    "an environment variable": create_edit("os.environ['LATE_K'] = '@@'", "late * float(os.getenv('LATE_K')) * z"),
    "a base class": create_edit("class Base:\n  k = @@\nclass Child(Base): pass", "late * Child.k * z"),
}
NEUTRAL_EDITS = {
    "a comment": create_edit(term="z  # @@"),
    "a docstring": create_edit("def f(x):\n  '@@'\n  return x", "f(z)"),
    "an import made lazy": create_edit(
        "@@from helper import K", "K * z if late else z", values=("", "lazy "), helper_py="K = 2"
    ),
    "a lazy import of a missing library": create_edit("lazy import absent  # @@", "z if z >= 0 else absent.f(z)"),
    "an import for a figure": create_edit("import math@@", "math.pi * z", values=("", ", html")),
    "a global generator": create_edit("# @@", "random.random() * np.random.rand() * z"),
    "a plot beside it": create_edit("def plot(axis): axis.plot([@@])"),
    "a plot in a helper": create_edit(
        "import helper", "helper.f(z)", helper_py="def f(x): return x\ndef plot(): return @@"
    ),
    "another part": create_edit("class Other(fdg.Part):\n  k = @@"),
    "the call that trains": create_edit("z = @@\nif __name__ == '__main__':\n  output = fdg.train('demo', lr=@@)"),
    "a list as a log": create_edit("LOG = []  # @@", more="def after_step(self): LOG.append(int(self.run.step))"),
    "a file as a log": create_edit("# @@", more="def after_step(self): print(1, file=(HERE / 'log').open('a'))"),
    "a saved tensor": create_edit(
        "# @@", more="def end_epoch(self, epoch): torch.save(torch.rand(1), HERE / 'debug.pt')"
    ),
}


def train_tiny(data, method, output_directory, **settings):
    return fdg.train(data, method, "c", out=output_directory, **TINY_SETTINGS | settings)


def write_files(directory, files, value):
    for name, text in files.items():
        (directory / name).parent.mkdir(exist_ok=True)
        (directory / name).write_text(text.replace("@@", value))


def train_each_version(data, directory, files, values):
    records = []
    for value in values:
        write_files(directory, files, value)
        include_files([directory / "part.py"])
        overrides = {"backbone": "my_net", "weights": "random"} if "my_net" in files["part.py"] else {}
        records.append(train_tiny(data, "mine", directory / "out", **overrides))
    return records


@pytest.fixture(scope="module")
def small_dataset(tmp_path_factory):
    """Four steps an epoch."""
    return fdg.load_data(write_images(tmp_path_factory.mktemp("data") / "small", classes=("cat", "dog")))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", EDITS)
def test_edit_retrains(small_dataset, tmp_path, capsys, name):
    before, after = train_each_version(small_dataset, tmp_path, *EDITS[name])
    assert before.id != after.id and not before.code_fingerprint.matches(after.code_fingerprint)
    assert "is trained again, because of a change in" in capsys.readouterr().err


@pytest.mark.parametrize("name", LATE_EDITS)
def test_edit_that_acts_late_retrains(small_dataset, tmp_path, monkeypatch, name):
    monkeypatch.setenv("LATE_K", "")
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    before, after = train_each_version(small_dataset, tmp_path, *LATE_EDITS[name])
    assert before.history[0] == after.history[0] and before.history[1] != after.history[1]
    assert str(tmp_path) not in after.path.read_text()


@pytest.mark.parametrize("name", NEUTRAL_EDITS)
def test_neutral_edit_reuses_the_run(small_dataset, tmp_path, name):
    before, after = train_each_version(small_dataset, tmp_path, *NEUTRAL_EDITS[name])
    assert before.id == after.id and before.finished == after.finished


SCRIPT = """
import argparse, pathlib
import fourierdg as fdg
SEEDS = {seeds}
parser = argparse.ArgumentParser()
parser.add_argument("--strength", type=float)
parser.add_argument("--title")
args = parser.parse_args()
class Scripted(fdg.Part):
    def penalty(self, batch, output):
        return (self.run.step > 5) * args.strength * output.features.abs().mean()
results = fdg.leave_one_out(data, [Scripted], SEEDS, targets="c", out=output_directory, title=args.title, **settings)
print("{caption}", len(results.records))
"""


def test_script_retrains_only_for_an_argument_that_its_part_reads(small_dataset, tmp_path, monkeypatch, capsys):
    def run_script(seeds, caption, *arguments):
        (tmp_path / "script.py").write_text(SCRIPT.format(seeds=seeds, caption=caption))
        monkeypatch.setattr(sys, "argv", ["script.py", *arguments])
        values = {"data": small_dataset, "output_directory": tmp_path / "out", "settings": TINY_SETTINGS}
        runpy.run_path(str(tmp_path / "script.py"), values, "__main__")
        return len(list(tmp_path.glob("out/runs/*")))

    assert run_script(1, "first", "--strength=1", "--title=A") == 1
    assert run_script(2, "second", "--strength=1", "--title=B") == 2
    assert run_script(2, "second", "--strength=2", "--title=B") == 4
    assert "because of a change in: args.strength\n" in capsys.readouterr().err


def test_closure_environment_and_native_file_read_decide_reuse(small_dataset, tmp_path, monkeypatch, capsys):
    options = argparse.Namespace(scale=np.ones(2), directory=str(tmp_path))

    class Outer(fdg.Part):
        def penalty(self, batch, output):
            from safetensors.torch import load_file  # it opens the file in Rust

            offset = load_file(f"{options.directory}/" + "offset.safetensors")["offset"]
            return options.scale[1] * float(os.environ["OUTER_SCALE"]) * (output.logits - offset).square().mean()

    def train_and_get_changes():
        train_tiny(small_dataset, Outer, tmp_path / "out")
        return capsys.readouterr().err.partition("a change in: ")[2].strip()

    monkeypatch.setenv("OUTER_SCALE", "1")
    save_file({"offset": torch.zeros(())}, tmp_path / "offset.safetensors")
    assert train_and_get_changes() == ""
    options.scale[1] = 0.5
    assert train_and_get_changes() == "options.scale"
    monkeypatch.setenv("OUTER_SCALE", "2")
    assert train_and_get_changes() == "$OUTER_SCALE"
    save_file({"offset": torch.ones(())}, tmp_path / "offset.safetensors")
    assert train_and_get_changes().startswith("offset.safetensors")
    monkeypatch.setenv("UNRELATED", "1")
    assert train_and_get_changes() == "" and len(list(tmp_path.glob("out/runs/*"))) == 4


@pytest.mark.parametrize("is_cached", [False, True])
def test_table_never_mixes_versions_of_a_file(small_dataset, tmp_path, monkeypatch, is_cached):
    def compare(seeds):
        include_files(["part.py"])
        return fdg.leave_one_out(small_dataset, ["mine"], seeds, targets="c", out="out", **TINY_SETTINGS)

    monkeypatch.chdir(tmp_path)
    top = "@functools.cache\n" * is_cached + "def k(): return float(pathlib.Path('k').read_text())"
    files = create_edit(top, "late * k() * z")[0] | {"k": "@@"}
    write_files(tmp_path, files, "1")
    first = compare(2).records
    write_files(tmp_path, files, "2")
    directory = OutputDirectory("out")
    assert find_stale_runs(directory, first) == dict.fromkeys([record.id for record in first], STALE)
    [edited] = compare(1).records
    runs = directory.read_outcomes()
    rows = compute_row_results(directory.read_plans(runs)[0], runs, stale_reasons=find_stale_runs(directory, runs))
    assert [{run.id for run in row.runs} for row in rows] == [{edited.id}, {record.id for record in first}]
    write_files(tmp_path, files, "1")
    assert [record.finished for record in compare(2).records] == [record.finished for record in first]


def test_run_that_read_two_versions_of_a_file_is_never_reused(small_dataset, tmp_path):
    class Overwritten(fdg.Part):
        def end_epoch(self, epoch):
            if (tmp_path / "k").read_text() == "old":
                subprocess.run(["cp", tmp_path / "new", tmp_path / "k"], check=True)

    (tmp_path / "k").write_text("old")
    (tmp_path / "new").write_text("newer")
    ids = [train_tiny(small_dataset, Overwritten, tmp_path / "out").id for _ in range(3)]
    assert ids[0] != ids[1] == ids[2]


@pytest.mark.parametrize("suffix", [".safetensors", ".pt"])
def test_replaced_weights_are_not_recorded_under_the_earlier_hash(small_dataset, tmp_path, monkeypatch, suffix):
    path = tmp_path / f"initial{suffix}"

    def save_new_weights():
        (save_file if suffix == ".safetensors" else torch.save)(
            create_backbone("convnet", 16, "random").state_dict(), path
        )

    def save_record_and_replace_weights(*arguments, save_record=worker.save_record):
        save_new_weights()
        return save_record(*arguments)

    save_new_weights()
    settings = TINY_SETTINGS | {"targets": "c", "weights": path, "out": tmp_path / "out"}
    with monkeypatch.context() as patch:
        patch.setattr(worker, "save_record", save_record_and_replace_weights)
        first = fdg.leave_one_out(small_dataset, ["erm"], 2, **settings)
    assert len(first.records) == 1 and "changed after the study started" in str(first.failures)
    second = fdg.leave_one_out(small_dataset, ["erm"], 2, **settings)
    assert len(second.records) == 2 and first.records[0].weights not in {run.weights for run in second.records}
    assert second.done[0].changes == ("weights",)


def test_change_to_the_package_at_run_time_retrains(small_dataset, output_directory, monkeypatch):
    ids = [train_tiny(small_dataset, "sam", output_directory).id]
    monkeypatch.setitem(POLICIES, "sam", [(1, 1)] * 4)
    ids.append(train_tiny(small_dataset, "sam", output_directory).id)
    monkeypatch.setattr(papers, "update_teacher", lambda *_: None)
    ids.append(train_tiny(small_dataset, "sam", output_directory).id)
    monkeypatch.undo()
    assert len(set(ids)) == 3 and train_tiny(small_dataset, "sam", output_directory).id == ids[0]


@pytest.mark.parametrize("directory_name", ["vendor", "."])
def test_library_is_recognised_in_any_directory(small_dataset, tmp_path, monkeypatch, directory_name):
    directory = tmp_path / directory_name
    library = f"scales_{len(directory_name)}"
    installed = {
        f"{library}/__init__.py": "def f(x): return x  + @@",
        f"{library}-1.dist-info/RECORD": f"{library}/__init__.py,,\n",
    }
    directory.mkdir(exist_ok=True)
    assert not is_library_path(directory / library / "__init__.py")  # an answer from before the installation expires
    write_files(directory, installed, "0")
    monkeypatch.syspath_prepend(directory)
    [first] = train_each_version(small_dataset, tmp_path, create_edit(f"import {library}", f"{library}.f(z)")[0], "0")
    assert not is_user_module(library) and "__init__.py" not in first.inputs and "part.py" in first.inputs


@pytest.mark.parametrize("new_name", ["renamed", "own-2.v2"])
def test_renamed_data_keeps_its_runs_and_its_table(mutable_dataset_directory, output_directory, new_name):
    options = TINY_SETTINGS | {"targets": "c", "out": output_directory}
    [first] = fdg.leave_one_out(mutable_dataset_directory, ["erm"], **options).records
    renamed = mutable_dataset_directory.rename(mutable_dataset_directory.with_name(new_name))
    records = fdg.leave_one_out(renamed, ["erm"], 2, **options).records
    assert len(records) == 2 and (records[0].id, records[0].finished) == (first.id, first.finished)
    directory = OutputDirectory(output_directory)
    [plan] = directory.read_plans([])
    assert plan.match_runs(records) == [records] and len(create_plans_for_unassigned_runs(records)[0].candidates) == 1


@pytest.mark.parametrize("edit", [create_edit("K = @@", "K * z"), create_edit(f"K = {READ_K}", "K * z", k_txt="@@")])
def test_edited_part_is_stale_and_its_old_import_is_rejected(small_dataset, tmp_path, edit):
    records = train_each_version(small_dataset, tmp_path, edit[0], ["0.1"])
    directory = OutputDirectory(tmp_path / "out")
    assert find_stale_runs(directory, records) == {}
    write_files(tmp_path, edit[0], "0.2")
    assert find_stale_runs(directory, records) == {records[0].id: STALE}
    with pytest.raises(fdg.InputError, match="edited since they were imported"):
        train_tiny(small_dataset, "mine", directory.root)


@pytest.fixture
def checkout(tmp_path):
    for name in ("fourierdg", "nbs", "assets", "tools", "reports/reference"):
        shutil.copytree(ROOT / name, tmp_path / name)
    shutil.copy(ROOT / "pyproject.toml", tmp_path)
    return tmp_path


def replace_in_file(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))


REPORT_PROGRAM = """
import sys
import fourierdg
from fourierdg.provenance.staleness import find_stale_runs
from fourierdg.results.output_directory import OutputDirectory
events = set()
directory = OutputDirectory(sys.argv[1])
if sys.argv[2:]:
    import matplotlib.font_manager  # its first import lists the fonts in a subprocess
    sys.addaudithook(lambda event, _: events.add(event))
    fourierdg.report(directory.root)
print(*sorted(run_id.split("-")[1] for run_id in find_stale_runs(directory, directory.read_outcomes())))
assert "torch" not in sys.modules and not events & {"subprocess.Popen", "os.fork", "os.posix_spawn", "os.system"}
"""


def test_package_edit_marks_only_affected_runs_without_torch_or_a_subprocess(small_dataset, output_directory, checkout):
    def append_and_find_stale_methods(module, text, *options):
        with (checkout / "fourierdg" / module).open("a") as file:
            file.write(text)
        command = [sys.executable, "-c", REPORT_PROGRAM, output_directory, *options]
        return subprocess.run(command, cwd=checkout, check=True, stdout=subprocess.PIPE, text=True).stdout.split()

    fdg.leave_one_out(small_dataset, ["erm", "sam", "mgfa"], targets="c", out=output_directory, **TINY_SETTINGS)
    assert append_and_find_stale_methods("training/trainer.py", '# A comment\n"""A docstring"""\n') == []
    replace_in_file(checkout / "fourierdg/methods/papers.py", "self.gamma / 2 *", "self.gamma *")
    assert append_and_find_stale_methods("methods/upper_bound.py", "SCALE = 2\n", "--report") == ["mgfa"]
    assert f"† {STALE}: mgfa." in (output_directory / "report.md").read_text()
    assert append_and_find_stale_methods("methods/consistency.py", "SCALE = 2\n") == ["mgfa", "sam"]
    assert append_and_find_stale_methods("training/optimizers.py", "SCALE = 2\n") == ["erm", "mgfa", "sam"]


def test_editing_a_hand_written_module_requires_a_restart_and_no_export(tmp_path, monkeypatch):
    path = tmp_path / "fourierdg" / "training" / "example.py"
    path.parent.mkdir(parents=True)
    monkeypatch.setattr(export_check, "PACKAGE_DIRECTORY", tmp_path / "fourierdg")
    monkeypatch.setattr(export_check, "CHECKOUT_DIRECTORY", tmp_path)
    monkeypatch.setattr(export_check, "IMPORTED_SOURCES", {path: b"SCALE = 1"})
    path.write_text("SCALE = 1  # a comment")
    export_check.check_package_is_current()
    path.write_text("SCALE = 2")
    with pytest.raises(fdg.InputError, match=r"example\.py has changed since fourierdg was imported; restart"):
        export_check.check_package_is_current()
    path.write_text("SCALE = (")
    with pytest.raises(fdg.InputError, match=r"example\.py has a syntax error"):
        export_check.check_package_is_current()


class Kernel:
    def __init__(self, directory):
        self.directory = directory
        command = [sys.executable, "-m", "ipykernel", "-f", "{connection_file}", "--HistoryManager.enabled=False"]
        kernel_spec = KernelSpec(argv=command, env={"PYTHONPATH": str(directory)})
        self.manager = type("Manager", (KernelManager,), {"kernel_spec": kernel_spec})(transport="ipc", ip="k")

    def __enter__(self):
        self.manager.start_kernel(cwd=self.directory)
        self.client = self.manager.client()
        self.client.start_channels()
        self.client.wait_for_ready(120)
        return self.run_cell

    def run_cell(self, cell):
        """A cell's value, or its error."""
        messages = []
        reply = self.client.execute_interactive(cell, output_hook=messages.append, timeout=300)["content"]
        values = [
            message["content"]["data"]["text/plain"] for message in messages if message["msg_type"] == "execute_result"
        ]
        return reply.get("evalue") or "".join(values)

    def __exit__(self, *_):
        self.client.stop_channels()
        self.manager.shutdown_kernel(now=True)


def test_editing_in_jupyter(tiny_dataset_directory, checkout, monkeypatch):
    monkeypatch.chdir(checkout)
    notebook = next(checkout.glob("nbs/methods/*_sam.ipynb"))
    experiment = f"import fourierdg as fdg\nfdg.leave_one_out({str(tiny_dataset_directory)!r}, METHODS, targets='c', **{TINY_SETTINGS})"

    def add_cell(source):
        content = json.loads(notebook.read_text())
        cell = {"cell_type": "code", "id": f"new{len(content['cells'])}", "metadata": {}, "outputs": []}
        content["cells"].append(cell | {"execution_count": None, "source": ["#| export\n", source]})
        notebook.write_text(json.dumps(content))

    def run_export():
        return subprocess.run([sys.executable, "tools/export.py"], capture_output=True, text=True)

    with Kernel(checkout) as run_cell:
        run_cell("METHODS = ['sam']")
        assert "1 run done" in run_cell(experiment)
        add_cell("POLICIES.update(sam=[(1, 1)] * 4, mine=[(0, 1)] * 4")
        assert f"{notebook.name} has a syntax error" in run_cell(experiment) and notebook.name in run_export().stderr
        replace_in_file(notebook, "mine=[(0, 1)] * 4", "mine=[(0, 1)] * 4)")
        assert "run `make export`" in run_cell(experiment)
        assert run_export().returncode == 0 and "restart the kernel" in run_cell(experiment)

    with Kernel(checkout) as run_cell:
        run_cell("METHODS = ['sam']")
        assert "sam (earlier code)" in run_cell(experiment)
        assert "1 run done" in run_cell(experiment.replace("targets=", "policy='mine', targets="))

        part = "class Cell(fdg.Part):\n  def penalty(self, b, o): return (self.run.step == 7) * f(o.logits)\nMETHODS = [Cell]"
        run_cell("SCALE = 1\nLOG = []\ndef f(x):\n  LOG.append(1)\n  return SCALE * x.square().mean()")
        cells = [
            (part, 1),
            ("# A comment\n" + part + "\nprint(SCALE)", 0),
            ("import matplotlib.pyplot as plt\nplt.plot(LOG)\nLOG.clear()", 0),
            ("for SCALE in (2, 3): pass", 1),
            ("def f(x): return SCALE * x.abs().mean()", 1),
            (part.replace("== 7", "== 8"), 1),
            (part, 0),
        ]
        for cell, new_run_count in cells:
            before = len(list(checkout.glob("reports/local/runs/*")))
            run_cell(cell)
            assert "1 run done" in run_cell(experiment)
            assert len(list(checkout.glob("reports/local/runs/*"))) - before == new_run_count, cell
