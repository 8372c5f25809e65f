"""Capture a step as a CUDA graph, and detect the steps that a graph would replay wrongly."""

import gc
import random
import warnings
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from fourierdg.methods.fourier import skip_range_check
from fourierdg.training.device import get_cuda_stream
from fourierdg.training.state import describe_python_state, diff_states, find_opaque_attributes, get_named_tensors
from fourierdg.training.step import TrainStep
from fourierdg.training.torch_internals import TorchDispatchMode, clear_cublas_workspaces, release_graph_pool

_HOST_TRANSFERS = ("item", "tolist", "numpy", "cpu", "__array__", "__repr__", "from_numpy")


class _TransferDetector(TorchFunctionMode):
    def __init__(self, blockers: list[str]) -> None:
        super().__init__()
        self.blockers = blockers

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__name__", "") in _HOST_TRANSFERS:
            self.blockers.append(f"it transfers values between the host and the device ({func.__name__})")
        return func(*args, **(kwargs or {}))


class _OperatorDetector(TorchDispatchMode):
    def __init__(self, blockers: list[str], device: torch.device) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.blockers = blockers
        self.device = device

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        name = func.__name__.split(".")[0]
        if name in ("index", "index_put", "index_put_"):
            reads_value = any(index is not None and index.dtype == torch.bool for index in args[1])
        else:
            reads_value = torch.Tag.data_dependent_output in func.tags or torch.Tag.dynamic_output_shape in func.tags
        if reads_value:
            self.blockers.append(f"it reads a value back to the host ({name})")
        elif isinstance(result, Tensor) and result.numel():
            is_constant_scalar = result.dim() == 0 and torch.Tag.nondeterministic_seeded not in func.tags
            if not is_constant_scalar and (name == "lift_fresh" or result.device.type != self.device.type):
                self.blockers.append(f"it creates a tensor on the host ({name})")
        return result


class GraphGuards:
    """What a captured graph assumes to be constant: the step's Python state, and its tensors' addresses."""

    def __init__(self, step: TrainStep) -> None:
        # These references stop the allocator from reusing the address of a tensor that a part has replaced.
        self.tensors = {path: tensor.detach() for path, tensor in get_named_tensors(step).items()}
        addresses = {path: f"<at {tensor.data_ptr()}>" for path, tensor in self.tensors.items()}
        self.state = describe_python_state(step, with_globals=True) | addresses

    def get_failed_guards(self, step: TrainStep) -> list[str]:
        """Return the paths of the attributes that have changed."""
        return list(diff_states(self.state, GraphGuards(step).state))


@contextmanager
def _pause_garbage_collection() -> Iterator[None]:
    """The collector might free an earlier run's graph, which synchronises, and which CUDA forbids during a capture."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@contextmanager
def _detect_sync(blockers: list[str], device: torch.device) -> Iterator[None]:
    with warnings.catch_warnings(record=True, action="always") as caught, ExitStack() as stack:
        if device.type == "cuda":
            stack.enter_context(_pause_garbage_collection())
            torch.cuda.set_sync_debug_mode("warn")
            stack.callback(torch.cuda.set_sync_debug_mode, "default")
        yield
    if any("called a synchronizing" in str(warning.message) for warning in caught):
        blockers.append("it synchronises with the device")


def _get_host_rng_state() -> object:
    numpy_state = np.random.get_state(legacy=False)["state"]
    return random.getstate(), numpy_state["key"].tolist(), numpy_state["pos"]


def find_capture_blocker(step: TrainStep, inputs: Sequence[Tensor]) -> str | None:
    """Train on one batch, and return why a graph can't replay that step, or None. It works on a CPU too."""
    blockers: list[str] = []
    guards = GraphGuards(step)
    rng_state = _get_host_rng_state()
    with (
        _detect_sync(blockers, step.device),
        _TransferDetector(blockers),
        _OperatorDetector(blockers, step.device),
        skip_range_check(),
    ):
        step(*inputs)
    if _get_host_rng_state() != rng_state:
        blockers.append("it samples random numbers with Python or NumPy instead of torch")
    for path in map(step.format_attribute_path, guards.get_failed_guards(step)):
        blockers.append(f"it changes a Python attribute instead of a tensor in place ({path})")
    for path in map(step.format_attribute_path, find_opaque_attributes(guards.state)):
        blockers.append(f"{path} may have state that the graph's guards can't inspect")
    return blockers[0] if blockers else None


def can_capture(device: torch.device) -> bool:
    return device.type == "cuda"


class CapturedStep:
    """Calling it replays a step on one batch. The step must have run eagerly first, to initialise CUDA's libraries."""

    def __init__(self, step: TrainStep, inputs: Sequence[Tensor]) -> None:
        self.static_inputs = [tensor.clone() for tensor in inputs]
        self.graph = torch.cuda.CUDAGraph()
        with _pause_garbage_collection(), _capture_graph(self.graph, step.device):
            step(*self.static_inputs)  # runs no kernel, so the weights don't change

    def __call__(self, *inputs: Tensor) -> None:
        for static_input, tensor in zip(self.static_inputs, inputs, strict=True):
            static_input.copy_(tensor)
        self.graph.replay()


@contextmanager
def _capture_graph(graph: torch.cuda.CUDAGraph, device: torch.device) -> Iterator[None]:
    """Like `torch.cuda.graph`, but a failure leaves the stream, the generator and the allocator usable."""
    stream = get_cuda_stream("capture", device)
    pool = torch.cuda.graph_pool_handle()
    generator = torch.cuda.default_generators[device.index]
    generator_state = generator.clone_state()
    clear_cublas_workspaces()  # before and after, so that the graph owns the workspaces that it uses
    try:
        # Other threads may be copying images meanwhile, which "thread_local" allows.
        with torch.cuda.stream(stream), torch.cuda.graph(graph, pool, stream, capture_error_mode="thread_local"):
            yield
    except RuntimeError:
        generator.graphsafe_set_state(generator_state)  # older versions of torch leave it marked as capturing
        release_graph_pool(device, pool)
        raise
    finally:
        clear_cublas_workspaces()
