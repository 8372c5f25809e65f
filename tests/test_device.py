"""The process-wide precision settings of torch during a run, and after it."""

import pytest
import torch
from torch import backends

from fourierdg.training import torch_internals
from fourierdg.training.device import training_context

OPERATIONS = [
    backends.cuda.matmul,
    backends.cudnn.conv,
    backends.cudnn.rnn,
    backends.mkldnn.matmul,
    backends.mkldnn.conv,
    backends.mkldnn.rnn,
]
USER_SETTINGS = {
    "defaults": [],
    "global": [(backends, "fp32_precision", "tf32")],
    "backend": [(backends.cudnn, "fp32_precision", "tf32"), (backends.cudnn.rnn, "fp32_precision", "ieee")],
    "operation": [(backends.cuda.matmul, "fp32_precision", "tf32"), (backends.mkldnn.conv, "fp32_precision", "bf16")],
    "older flags": [(backends.cuda.matmul, "allow_tf32", True), (backends.cudnn, "allow_tf32", False)],
    "both interfaces": [(backends.cudnn, "allow_tf32", False), (backends.cudnn.conv, "fp32_precision", "tf32")],
}


@pytest.fixture(autouse=True)
def restore_precision():
    state = backends._get_fp32_precision_state()
    yield
    backends._set_fp32_precision_state(state)


@pytest.mark.parametrize("matmul_precision", [None, "medium"])
@pytest.mark.parametrize("name", USER_SETTINGS)
def test_a_run_uses_full_float32_and_restores_every_stored_setting(name, matmul_precision):
    if matmul_precision:
        torch.set_float32_matmul_precision(matmul_precision)
    for assignment in USER_SETTINGS[name]:
        setattr(*assignment)
    expected = backends._get_fp32_precision_state()
    with pytest.raises(KeyError), training_context(torch.device("cpu")):
        assert {operation.fp32_precision for operation in OPERATIONS} <= {"none", "ieee"}
        assert not backends.cudnn.allow_tf32 and not backends.cuda.matmul.allow_tf32
        raise KeyError
    assert backends._get_fp32_precision_state() == expected


def test_inherited_precision_stays_inherited_without_torchs_raw_accessors(monkeypatch):
    monkeypatch.setattr(torch_internals, "_RAW_OPTION", {})  # as in torch 2.11
    backends.cudnn.allow_tf32 = False
    backends.cuda.matmul.fp32_precision = "none"
    backends.fp32_precision = "tf32"
    expected = backends._get_fp32_precision_state()
    with training_context(torch.device("cpu")):
        assert "tf32" not in {operation.fp32_precision for operation in OPERATIONS}
    assert backends._get_fp32_precision_state() == expected
