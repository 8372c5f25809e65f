"""Select the device and the precision, and set process-wide options for the duration of a run."""

import ctypes
import functools
import gc
import logging
import platform
import random
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import product
from pathlib import Path

import numpy as np
import torch

from fourierdg.errors import InputError, summarize_error
from fourierdg.formatting import format_count
from fourierdg.training.torch_internals import (
    clear_cublas_workspaces,
    cpu_supports_bf16,
    get_fp32_precision,
    set_fp32_precision,
)

logger = logging.getLogger(__name__)

_CPU_HINT = 'or set CUDA_VISIBLE_DEVICES="" to use the CPU'
_M_TRIM_THRESHOLD = -1  # from glibc's malloc.h
_M_MMAP_THRESHOLD = -3
_M_MMAP_MAX = -4
_PRECISION_LEVELS = [("generic", "all"), *product(("cuda", "mkldnn"), ("all", "matmul", "conv", "rnn"))]


def _wheel_supports_capability(major: int, minor: int) -> bool:
    """A wheel's `sm` binaries run within their major version, and its `compute` PTX on any later GPU."""
    for architecture in torch.cuda.get_arch_list():
        if match := re.fullmatch(r"(sm|compute)_(\d+)(\d)[a-z]?", architecture):
            capability = (int(match[2]), int(match[3]))
            if capability <= (major, minor) and (match[1] == "compute" or capability[0] == major):
                return True
    return bool(torch.version.hip)


def get_default_device() -> torch.device:
    """Return the current GPU, or the CPU if there is none. An unusable GPU raises, so no study silently slows down."""
    if not torch.cuda.device_count():  # queries the driver, not the wheel's CUDA runtime
        return torch.device("cpu")
    try:
        with warnings.catch_warnings(action="ignore"):  # the errors below say the same, with a remedy
            torch.cuda.init()
    except RuntimeError as error:
        if "too old" in str(error):
            problem = f"the GPU's driver is too old for torch {torch.__version__} with CUDA {torch.version.cuda}"
            raise InputError(f"{problem}. Update the driver to 580 or later, {_CPU_HINT}") from None
        problem = f"torch can't initialise the GPU ({summarize_error(error):.200})"
        raise InputError(f"{problem}; repair its driver, {_CPU_HINT}") from None
    major, minor = torch.cuda.get_device_capability()
    if not _wheel_supports_capability(major, minor):
        gpu = f"{torch.cuda.get_device_name()} (compute capability {major}.{minor})"
        remedy = "Build torch from source with CUDA 12" if (major, minor) < (7, 5) else "Upgrade torch"
        raise InputError(f"torch {torch.__version__} has no kernels for the {gpu}. {remedy}, {_CPU_HINT}")
    return torch.device("cuda", torch.cuda.current_device())


@functools.cache
def log_default_device() -> torch.device:
    """Return `get_default_device()`, and log its name on the first call."""
    device = get_default_device()
    logger.info(f"Device: {get_device_name(device)}")
    return device


def get_device_name(device: torch.device) -> str:
    """Return the GPU's model, or the CPU's model and thread count."""
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    cpu_info = Path("/proc/cpuinfo")
    match = re.search(r"model name.*?:(.*)", cpu_info.read_text()) if cpu_info.exists() else None
    return f"{match[1].strip() if match else platform.machine()} CPU, {format_count(torch.get_num_threads(), 'thread')}"


def select_precision(requested: str, device: torch.device) -> str:
    """Resolve `auto` to the hardware's native half precision, or to float32, which is faster than emulating one."""
    if device.type == "cuda":
        major = torch.cuda.get_device_capability(device)[0]
        native = "bf16" if major >= 8 else "fp16" if major == 7 else "float32"
        if requested == "bf16" and native != "bf16":
            logger.warning(f"This GPU doesn't support bf16, so the run uses {native}")
            return native
    else:
        native = "bf16" if cpu_supports_bf16() else "float32"
    return native if requested == "auto" else requested


def _set_malloc_retention(retain: bool) -> None:
    """By default glibc unmaps each large activation and faults it in again, which doubles a CPU step's time."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_MAX, 0 if retain else 65536)
        libc.mallopt(_M_TRIM_THRESHOLD, -1 if retain else 64 << 20)
        libc.mallopt(_M_MMAP_THRESHOLD, 32 << 20)  # glibc's dynamic thresholds converge to 32 and 64 MiB
        libc.malloc_trim(0)


@contextmanager
def _use_full_float32() -> Iterator[None]:
    """Disable TF32, and oneDNN's bf16, in both of torch's interfaces. On exit, restore every level as it was stored."""
    previous_precisions = {}
    for level in _PRECISION_LEVELS:  # with its parents reset, a level's own value can be read in any version of torch
        previous_precisions[level] = get_fp32_precision(*level)
        set_fp32_precision(*level, "none")
    previous_matmul = torch.get_float32_matmul_precision()
    try:
        previous_cudnn = torch.backends.cudnn.allow_tf32
    except RuntimeError:  # the older flag disagrees with the levels above, so it is true
        previous_cudnn = True
    torch.set_float32_matmul_precision("highest")
    torch.backends.cudnn.allow_tf32 = False
    try:
        yield
    finally:
        torch.set_float32_matmul_precision(previous_matmul)  # the older flags first, because they write the levels too
        torch.backends.cudnn.allow_tf32 = previous_cudnn
        for level, precision in previous_precisions.items():
            set_fp32_precision(*level, precision)


@contextmanager
def training_context(device: torch.device) -> Iterator[None]:
    """Enable gradients and cuDNN's autotuner, and disable TF32. On exit, restore these and the generators' states."""
    python_state = random.getstate()
    numpy_state = np.random.get_state()
    previous_benchmark = torch.backends.cudnn.benchmark
    torch.backends.cudnn.benchmark = True
    _set_malloc_retention(device.type == "cpu")
    try:
        with torch.random.fork_rng([device] if device.type == "cuda" else []), torch.enable_grad(), _use_full_float32():
            yield
    finally:
        _set_malloc_retention(False)
        random.setstate(python_state)
        np.random.set_state(numpy_state)
        torch.backends.cudnn.benchmark = previous_benchmark


@functools.cache
def get_cuda_stream(purpose: str, device: torch.device) -> torch.cuda.Stream:
    """Return the process's one stream for `purpose`. The allocator would cache memory for every new stream."""
    return torch.cuda.Stream(device)


def release_memory() -> None:
    """Return to the driver all GPU memory that no live tensor uses."""
    gc.collect()
    if torch.cuda.is_initialized():
        clear_cublas_workspaces()
        torch.cuda.empty_cache()
