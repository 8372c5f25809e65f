"""The trainer's uses of torch's private API. Each has a direct test, since torch may change it in any release."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode

BatchNorm = nn.modules.batchnorm._BatchNorm
_RAW_OPTION = {"raw": True} if hasattr(torch.backends, "_get_fp32_precision_state") else {}
_HOOK_ATTRIBUTES = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")


def get_hooks(owner: nn.Module | Tensor) -> dict[str, tuple[Any, ...]]:
    """Return the hooks that are registered on a module or a tensor, by the attribute that stores them."""
    return {name: tuple(getattr(owner, name).values()) for name in _HOOK_ATTRIBUTES if getattr(owner, name, None)}


@contextmanager
def skip_step_if(condition: Tensor, optimizer: torch.optim.Optimizer) -> Iterator[None]:
    """Make a fused optimiser's step a no-op if the boolean `condition` is true, without reading it on the host."""

    def set_found_inf(*_: Any) -> None:  # a pre-hook, because GradScaler overwrites `found_inf` just before the step
        overflowed = vars(optimizer).get("found_inf", condition.float())
        vars(optimizer)["found_inf"] = torch.maximum(overflowed, condition.float())

    with optimizer.register_step_pre_hook(set_found_inf):
        yield
    vars(optimizer).pop("found_inf", None)


def get_scaler_tensors(scaler: torch.GradScaler, device: torch.device) -> tuple[Tensor | None, Tensor | None]:
    """Return the live loss scale and the number of steps since it changed. Both are None if `scaler` is disabled."""
    scaler.scale(torch.zeros((), device=device))  # creates them
    return getattr(scaler, "_scale", None), getattr(scaler, "_growth_tracker", None)


def reset_scaler(scaler: torch.GradScaler) -> None:
    """Discard the per-optimiser state of a step that failed before `scaler.update()`."""
    if scaler.is_enabled():
        scaler._per_optimizer_states.clear()


def multiply_in_place(tensors: list[Tensor], factor: Tensor) -> None:
    if tensors:
        torch._foreach_mul_(tensors, factor)


def cpu_supports_bf16() -> bool:
    return torch.cpu._is_avx512_bf16_supported()


@contextmanager
def configure_compiler() -> Iterator[None]:
    """Let torch.compile specialise for all of a study's methods and sizes, and guard on the modules' hooks."""
    with torch._dynamo.config.patch(recompile_limit=256, skip_nnmodule_hook_guards=False):
        yield


def clear_cublas_workspaces() -> None:
    torch._C._cuda_clearCublasWorkspaces()


def release_graph_pool(device: torch.device, pool: tuple[int, int]) -> None:
    """Stop allocating from the memory pool of a failed capture, and release it."""
    with suppress(RuntimeError):  # newer versions of torch have done this already
        torch._C._cuda_endAllocateToPool(device.index, pool)
        torch._C._cuda_releasePool(device.index, pool)


def get_fp32_precision(backend: str, operation: str) -> str:
    """Return an `fp32_precision` as it is stored. Older versions of torch resolve "none" to the parent's value."""
    return torch._C._get_fp32_precision_getter(backend, operation, **_RAW_OPTION)


def set_fp32_precision(backend: str, operation: str, precision: str) -> None:
    """Store a value of `get_fp32_precision`. The public setters reject cuDNN's initial value, and omit oneDNN's level."""
    torch._C._set_fp32_precision_setter(backend, operation, precision, **_RAW_OPTION)
