"""`make` checks the interpreter before it installs anything. `--dry-run` prints the commands without running them."""

import shutil
import subprocess
import sys
import venv

import pytest
from conftest import ROOT


@pytest.fixture
def checkout(tmp_path):
    (tmp_path / "tools").mkdir()
    for name in ("Makefile", "settings.ini", "pyproject.toml", "tools/check_python.py"):
        shutil.copy(ROOT / name, tmp_path / name)
    venv.create(tmp_path / ".venv", symlinks=True)
    (tmp_path / ".venv" / ".installed").touch()
    return tmp_path


def run_make(checkout):
    command = ["make", "--dry-run", "export", f"PYTHON={sys.executable}"]
    return subprocess.run(command, cwd=checkout, capture_output=True, text=True)


def test_venv_of_the_same_interpreter_is_kept(checkout):
    process = run_make(checkout)
    assert process.returncode == 0
    assert "-m venv" not in process.stdout


def test_venv_of_another_executable_is_rebuilt(checkout):
    (checkout / ".venv/bin/python").unlink()
    (checkout / ".venv/bin/python").symlink_to(checkout / "uninstalled-python")
    assert "-m venv --clear .venv" in run_make(checkout).stdout


def test_venv_of_another_version_is_rebuilt(checkout):
    [library_directory] = checkout.glob(".venv/lib/python*")
    library_directory.rename(library_directory.with_name("python3.11"))
    assert "-m venv --clear .venv" in run_make(checkout).stdout


def test_old_interpreter_is_rejected_before_any_command(checkout):
    (checkout / "settings.ini").write_text("[DEFAULT]\nmin_python = 3.99\n")
    process = run_make(checkout)
    assert process.returncode != 0
    assert "needs Python 3.99 or later" in process.stderr
    assert "PYTHON=" in process.stderr
    assert "tools/export.py" not in process.stdout
