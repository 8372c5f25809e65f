import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from hypothesis import settings
from PIL import Image

ROOT = Path(__file__).resolve().parent.parent
TINY_SETTINGS = {"backbone": "convnet", "image_size": 16, "batch_size": 8, "epochs": 2, "lr": 0.01}
TINY_OPTIONS = [f"--{key.replace('_', '-')}={value}" for key, value in TINY_SETTINGS.items()]
METHODS = [
    "erm",
    "sam",
    "fact",
    "mgfa",
    "sam+mgfa",
    "mixup",
    "mixstyle+mgfa",
    "coral",
    "trivialaugment",
    "ema",
    "swad",
    "best",
]

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def isolated_data_home(tmp_path_factory):
    """Keep the tests out of the user's cache."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FOURIERDG_DATA", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session")
def external_data_directory():
    directory = (ROOT / os.environ.get("FOURIERDG_TEST_DATA", "../shared")).resolve()
    if not (directory / "golden").is_dir():
        reason = f"no test data in {directory}; set FOURIERDG_TEST_DATA"
        (pytest.fail if os.environ.get("FOURIERDG_REQUIRE_TEST_DATA") else pytest.skip)(reason)
    return directory


def write_images(root, domains=("a", "b", "c"), classes=("cat", "dog", "eel"), count=10, seed=0):
    """Noise with a bright band, whose position encodes the class and whose colour encodes the domain."""
    rng = np.random.default_rng(seed)
    for domain_index, domain in enumerate(domains):
        for class_index, name in enumerate(classes):
            (root / domain / name).mkdir(parents=True, exist_ok=True)
            for index in range(count):
                pixels = rng.integers(0, 90, (16, 20, 3), dtype=np.uint8)
                pixels[5 * class_index % 16 :][:5] += np.roll(np.uint8([160, 120, 100]), domain_index)
                Image.fromarray(pixels).save(root / domain / name / f"{index}.png")
    return root


@pytest.fixture(scope="session")
def tiny_dataset_directory(tmp_path_factory):
    """Shared by all tests, and read-only. `mutable_dataset_directory` is a copy that a test may change."""
    return write_images(tmp_path_factory.mktemp("data") / "tiny")


@pytest.fixture
def mutable_dataset_directory(tmp_path):
    return write_images(tmp_path / "own")


@pytest.fixture
def output_directory(tmp_path):
    return tmp_path / "out"


def build_command(*arguments, program="fourierdg"):
    return [Path(sys.executable).with_name(program), *map(str, arguments)]


def run_command(*arguments, program="fourierdg", **options):
    return subprocess.run(
        build_command(*arguments, program=program), capture_output=True, text=True, timeout=500, **options
    )
