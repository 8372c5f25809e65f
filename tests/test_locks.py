"""Locks on a file system that has no `flock`."""

import errno
import os
import subprocess
import sys

import filelock
import pytest
from conftest import TINY_SETTINGS

import fourierdg as fdg
from fourierdg.files import create_lock


@pytest.fixture(params=[errno.ENOLCK, errno.EOPNOTSUPP, errno.ENOSYS], ids=errno.errorcode.get)
def without_flock(request, monkeypatch):
    def fail(*_):
        raise OSError(request.param, os.strerror(request.param))

    monkeypatch.setattr("fcntl.flock", fail)


@pytest.mark.usefixtures("without_flock")
def test_decoding_and_training_work_and_release_their_locks(mutable_dataset_directory, tmp_path, monkeypatch):
    monkeypatch.setenv("FOURIERDG_DATA", str(tmp_path / "cache"))
    results = fdg.leave_one_out(mutable_dataset_directory, ["erm"], targets="c", out=tmp_path / "out", **TINY_SETTINGS)
    assert len(results.records) == 1 and not results.failures
    assert list(tmp_path.glob("cache/**/*.u8")) and not list(tmp_path.rglob("*.pid"))


@pytest.mark.usefixtures("without_flock")
def test_fallback_lock_is_exclusive_and_is_reclaimed_from_a_dead_process(tmp_path):
    lock = create_lock(tmp_path / "run.lock")
    with lock, pytest.raises(filelock.Timeout):
        create_lock(tmp_path / "run.lock").acquire(timeout=0)
    crash = f"import filelock, os; lock = filelock.SoftFileLock({lock.lock_file!r}); lock.acquire(); os._exit(0)"
    subprocess.run([sys.executable, "-c", crash], check=True)
    assert list(tmp_path.glob("*.pid"))
    with lock.acquire(timeout=30):
        assert lock.is_locked
