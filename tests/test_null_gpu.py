"""The CUDA path's control flow and memory, on a device that computes nothing. See null_gpu/device.c."""

import os
import subprocess
import sys

import pytest
from null_gpu import launch


def test_the_cuda_path_on_the_null_gpu(tmp_path):
    if reason := launch.find_missing_requirement():
        (pytest.fail if os.environ.get("FOURIERDG_REQUIRE_TEST_DATA") else pytest.skip)(reason)
    command = [
        sys.executable,
        "-m",
        "pytest",
        "-q",
        "--tb=short",
        f"--basetemp={tmp_path}",
        launch.SOURCE_DIRECTORY / "checks.py",
    ]
    process = subprocess.run(command, env=launch.create_environment(), capture_output=True, text=True)
    assert process.returncode == 0, process.stdout[-8000:] + process.stderr[-2000:]
