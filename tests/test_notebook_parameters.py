"""The experiment notebooks' checks of the parameters that papermill injects."""

from types import SimpleNamespace

import nbformat
import pytest
from conftest import ROOT
from papermill.translators import PythonTranslator

import fourierdg as fdg
from fourierdg.studies import notebooks

NOTEBOOKS = sorted(ROOT.glob("nbs/experiments/*.ipynb"))


def read_parameter_cells(path):
    """The cell that declares the parameters, and the next one, which checks them."""
    cells = nbformat.read(path, 4).cells
    [index] = [index for index, cell in enumerate(cells) if "parameters" in cell.metadata.get("tags", [])]
    return cells[index : index + 2]


@pytest.fixture
def inject_parameters(monkeypatch):
    def inject(path, parameters):
        declaration, check = read_parameter_cells(path)
        history = [declaration.source, PythonTranslator.codify(parameters), check.source]
        variables = {"In": history, "check_parameters": notebooks.check_parameters}
        monkeypatch.setattr(notebooks.InteractiveShell, "instance", lambda: SimpleNamespace(user_ns=variables))
        for source in history:
            exec(source, variables)
        return {name: variables[name] for name in parameters}

    return inject


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_every_parameter_accepts_its_default_and_rejects_another_type(path, inject_parameters):
    declaration, _ = read_parameter_cells(path)
    defaults = {}
    exec(declaration.source, {}, defaults)
    assert {parameter.name for parameter in PythonTranslator.inspect(declaration)} == defaults.keys()
    assert inject_parameters(path, defaults) == defaults
    for name, default in defaults.items():
        for value in [[[1]], "text" if isinstance(default, int | float | dict | list) else {"a": 1}]:
            with pytest.raises(fdg.InputError, match=f"parameter {name}="):
                inject_parameters(path, {name: value})


def test_parameters_are_converted_where_nothing_is_lost(inject_parameters):
    path = ROOT / "nbs/experiments/leave_one_out.ipynb"
    given = {"data": 2024, "method": ["erm", "sam"], "target": 3, "seeds": "2", "lr": "1e-3", "budget": 90}
    expected = {"data": "2024", "method": ["erm", "sam"], "target": "3", "seeds": 2, "lr": 0.001, "budget": "90"}
    assert inject_parameters(path, given) == expected
    with pytest.raises(fdg.InputError, match=r"epochs=1\.5 should be a valid integer"):
        inject_parameters(path, {"epochs": 1.5})
