"""Build the null device, and run Python on it: `python tests/null_gpu/launch.py SCRIPT_OR_OPTIONS…`."""

import hashlib
import os
import re
import shutil
import subprocess
import sys
from importlib import metadata
from pathlib import Path

import filelock
import platformdirs

SOURCE_DIRECTORY = Path(__file__).resolve().parent
SITE_PACKAGES = Path(metadata.distribution("torch").locate_file(""))
HEADERS = [SITE_PACKAGES / "nvidia/cu13/include", SITE_PACKAGES / "triton/backends/nvidia/include"]
LIBRARIES = ["torch_cuda", "c10_cuda", "torch_python", "torch_cuda_linalg", "caffe2_nvrtc"]
DYNAMIC_SYMBOLS = [  # resolved by name at run time
    "cuInit",
    "nvmlInit",
    "nvmlInit_v2",
    "nvmlDeviceGetHandleByPciBusId_v2",
    "nvmlDeviceGetNvLinkRemoteDeviceType",
    "nvmlDeviceGetNvLinkRemotePciInfo_v2",
    "nvmlSystemGetCudaDriverVersion_v2",
    "nvmlDeviceGetGpuFabricInfoV",
]


def find_missing_requirement():
    """Return what this machine lacks for the null device, or None."""
    if not (shutil.which("gcc") and shutil.which("nm")):
        return "the null GPU needs gcc and nm"
    if not (
        (SITE_PACKAGES / "torch/lib/libtorch_cuda.so").exists() and all(directory.is_dir() for directory in HEADERS)
    ):
        return "the null GPU needs a CUDA 13 build of torch, on Linux"
    return None


def list_imported_functions():
    """Return every CUDA function that torch or Triton may call."""
    names = set(DYNAMIC_SYMBOLS)
    for library in LIBRARIES:
        listing = subprocess.check_output(
            ["nm", "-D", "--undefined-only", SITE_PACKAGES / f"torch/lib/lib{library}.so"], text=True
        )
        names.update(re.findall(r" ((?:__cuda|cuda|cu[A-Z]|cublas|cufft|cusolver)\w*)", listing))
    for name in re.findall(r"\bcu[A-Z]\w+", (SITE_PACKAGES / "triton/backends/nvidia/driver.c").read_text()):
        names.update([name, f"{name}_v2"])
    return sorted(names)


def build_library():
    """Build the library once for each version of torch. Return its directory, which also has the compiler's cache."""
    version = (
        f"{metadata.version('torch')}-{hashlib.sha256((SOURCE_DIRECTORY / 'device.c').read_bytes()).hexdigest()[:8]}"
    )
    directory = platformdirs.user_cache_path("fourierdg-null-gpu") / version
    directory.mkdir(parents=True, exist_ok=True)
    with filelock.FileLock(directory / "lock"):
        if not (directory / "libcuda.so").exists():
            stubs = [f"__attribute__((weak)) int {name}() {{ return 0; }}" for name in list_imported_functions()]
            (directory / "stubs.c").write_text("\n".join(stubs))
            options = ["-O1", "-shared", "-fPIC", *(f"-I{headers}" for headers in HEADERS)]
            sources = [SOURCE_DIRECTORY / "device.c", directory / "stubs.c"]
            subprocess.run(["gcc", *options, *sources, "-o", directory / "null.so", "-ldl", "-lpthread"], check=True)
            for name in ("libcuda.so.1", "libnvidia-ml.so.1", "libcuda.so"):
                (directory / name).symlink_to("null.so")
    return directory


def create_environment(**overrides):
    """Return the environment of a process on the null device. `overrides` are variables such as `NULL_CC="75"`."""
    directory = str(build_library())
    inherited = {name: value for name, value in os.environ.items() if name != "CUDA_VISIBLE_DEVICES"}
    return inherited | {
        "LD_PRELOAD": f"{directory}/null.so",
        "LD_LIBRARY_PATH": directory,
        "TRITON_LIBCUDA_PATH": directory,
        "TRITON_CACHE_DIR": f"{directory}/triton",
        "TORCHINDUCTOR_CACHE_DIR": f"{directory}/inductor",
        "TORCHINDUCTOR_COMPILE_THREADS": "1",
        "PYTORCH_KERNEL_CACHE_PATH": directory,
        "CUDA_CACHE_DISABLE": "1",
        "OMP_NUM_THREADS": "1",
        "PYTHONPATH": os.pathsep.join(
            [str(SOURCE_DIRECTORY), str(SOURCE_DIRECTORY.parent), str(SOURCE_DIRECTORY.parent.parent)]
        ),
        **overrides,
    }


if __name__ == "__main__":
    os.execve(sys.executable, [sys.executable, *sys.argv[1:]], create_environment())
