"""A time limit or a signal during the work that precedes training."""

import signal
import time

import pytest
from conftest import TINY_SETTINGS

import fourierdg as fdg

LOADING = "fourierdg.studies.study_runner.load_data"
PLANNING = "fourierdg.studies.jobs.JobPlanner.plan_table"
DECODING = "fourierdg.studies.jobs.JobPlanner.prepare_jobs"


@pytest.fixture
def options(tiny_dataset_directory, output_directory):
    options = TINY_SETTINGS | {"data": tiny_dataset_directory, "out": output_directory, "seeds": 1, "methods": ["erm"]}
    assert fdg.reproduce(budget=0, dry_run=True, **options).left  # so that no test interrupts an import
    return options


def block_until_interrupted(*_):
    time.sleep(60)
    pytest.fail("this stage was not interrupted")


@pytest.mark.parametrize("stage", [LOADING, PLANNING, DECODING])
@pytest.mark.parametrize("function", [fdg.reproduce, fdg.leave_one_out])
def test_budget_interrupts_a_blocked_stage(options, output_directory, monkeypatch, stage, function):
    monkeypatch.setattr("fourierdg.studies.deadline._MIN_SETUP_SECONDS", 0.3)
    monkeypatch.setattr(stage, block_until_interrupted)
    results = function(budget=0.1, **options)
    assert results.stopped and not results.failures and not results.signal and not output_directory.exists()
    if stage != DECODING:
        assert "Stopped while loading the data and planning" in repr(results)


def test_signal_interrupts_loading_and_is_delivered(options, monkeypatch):
    def interrupt_and_block(*_):
        signal.raise_signal(signal.SIGINT)
        block_until_interrupted()

    monkeypatch.setattr(LOADING, interrupt_and_block)
    assert fdg.reproduce(**options).signal == signal.SIGINT
    with pytest.raises(KeyboardInterrupt):
        fdg.leave_one_out(**options)
