"""The table of results versions lists the current code, and hashes that share a version give the same numbers."""

import importlib
import itertools
import json

import pytest
from conftest import ROOT

from fourierdg.files import REFERENCE_DIRECTORY
from fourierdg.methods.registry import resolve_method
from fourierdg.provenance.staleness import STALE, UNVERIFIED, find_stale_runs
from fourierdg.provenance.syntax import hash_user_source
from fourierdg.results.metadata import CodeFingerprint, get_hyperparameters
from fourierdg.results.output_directory import OutputDirectory
from fourierdg.results.results_versions import SHARED_CODE, read_results_versions
from fourierdg.training.spec import RunConfig, get_default_settings


@pytest.fixture
def tool(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "tools")
    return importlib.import_module("results_versions")


def test_current_hashes_are_listed(tool):
    table = read_results_versions()
    unlisted = [name for name, value in tool.hash_components().items() if value not in table.versions.get(name, {})]
    assert not unlisted and tool.list_methods().items() <= table.methods.items(), "run `make results-versions`"


def test_numerical_fingerprints_are_unchanged_and_distinct(tool):
    stored = json.loads(tool.FINGERPRINTS_PATH.read_bytes())
    current = tool.compute_fingerprints()
    assert current.keys() == stored.keys() and tool.find_changed_components(stored, current) == {}
    for first, second in itertools.combinations([name for name in current if " run " not in name], 2):
        assert tool.find_changed_components({first: current[first]}, {first: current[second]}), (first, second)


def test_reference_runs_are_current_and_their_fingerprints_replay(tool):
    directory = OutputDirectory(REFERENCE_DIRECTORY)
    runs = directory.read_outcomes()
    assert find_stale_runs(directory, runs) == {run.id: UNVERIFIED for run in runs if not (run.behaviour or run.inputs)}
    compute_fingerprint = importlib.import_module("numerical_fingerprint").compute_fingerprint
    for run in {json.dumps(get_hyperparameters(run.spec)): run for run in runs if run.behaviour}.values():
        parts = resolve_method(run.spec["method"]).parts
        current = compute_fingerprint(RunConfig(**get_default_settings(parts) | run.spec), parts)
        assert run.code_fingerprint.matches(CodeFingerprint(behaviour=current)), run.id


@pytest.mark.parametrize(("method", "expected"), [("ema", None), ("swad", STALE), ("mixup+swad", STALE)])
def test_new_results_version_invalidates_only_its_own_part(method, expected):
    directory = OutputDirectory(REFERENCE_DIRECTORY)
    run = next(run for run in directory.read_outcomes() if run.behaviour)
    run = run.model_copy(update={"spec": run.spec | {"method": method}})
    assert find_stale_runs(directory, [run]).get(run.id) == expected


def test_hashes_match_only_within_one_results_version(monkeypatch):
    monkeypatch.setitem(read_results_versions().versions, SHARED_CODE, {"a": 1, "b": 2, "c": 2})
    codes = {value: CodeFingerprint(inputs={SHARED_CODE: value}) for value in "abcd"}
    assert [pair for pair in itertools.combinations(codes, 2) if codes[pair[0]].matches(codes[pair[1]])] == [("b", "c")]


def test_syntax_hash_is_the_same_in_every_version_of_python():
    source = 'import math\ndef f(z, *, k=0.5):\n    return {f"{z:>{k}.2f} {z!r}": [math.exp(v) for v in z if v > 1]}'
    assert hash_user_source(source, ("f",), False) == "8ad8930d5402"
