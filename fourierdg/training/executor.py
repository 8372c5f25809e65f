"""Compile the step and capture it as a CUDA graph, if the result passes a parity check against eager mode."""

import logging
import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Literal

import torch
from torch import Tensor

from fourierdg.errors import summarize_error
from fourierdg.methods.compiling import CompiledFunctions, enable_compilation
from fourierdg.models.network import Network
from fourierdg.training.cuda_graph import CapturedStep, GraphGuards, find_capture_blocker
from fourierdg.training.device import release_memory
from fourierdg.training.rng import seed_everything
from fourierdg.training.step import TrainStep
from fourierdg.training.torch_internals import configure_compiler

logger = logging.getLogger(__name__)

Inputs = Sequence[Tensor]
Tensors = dict[str, Tensor]


def compute_relative_errors(initial: Tensors, expected: Tensors, actual: Tensors) -> dict[str, float]:
    """Return |actual − expected| / |expected − initial| for each group of tensors, such as `network.weight`."""
    errors: dict[str, float] = defaultdict(float)
    updates: dict[str, float] = defaultdict(float)
    for name, tensor in expected.items():
        path = name.split(".")
        if path[0] == "log":  # logged values affect no result, and may be NaN
            continue
        owner_length = 2 if path[0] == "parts" else 1
        group = ".".join(path[:owner_length] + path[owner_length:][-1:])
        errors[group] += _compute_squared_distance(tensor, actual[name])
        updates[group] += _compute_squared_distance(tensor, initial[name])
    return {group: math.sqrt(errors[group] / max(updates[group], 1e-30)) for group in errors}


def _compute_squared_distance(a: Tensor, b: Tensor) -> float:
    return float(torch.where(a == b, 0, a.float() - b.float()).square().sum())  # equal infinities give 0


class StepExecutor:
    """Calling it runs the step: eagerly at first, and compiled or captured after `compile_and_capture`."""

    def __init__(self, step: TrainStep) -> None:
        self.step = step
        self.compiled: CompiledFunctions | None = None
        self.graph: CapturedStep | None = None
        self.guards: GraphGuards | None = None
        self.max_relative_error: float | None = None  # of the parity check
        self.steps_until_capture = 0  # a warm-up step and a check for blockers precede a new capture

    @property
    def name(self) -> str:
        """The record's `engine`: eager, compiled, captured or compiled+captured."""
        if self.graph or self.steps_until_capture:
            return "captured" if self.compiled is None else "compiled+captured"
        return "eager" if self.compiled is None else "compiled"

    def __call__(self, *inputs: Tensor) -> None:
        if self.graph:
            self.graph(*inputs)
        elif self.steps_until_capture == 1:
            self.steps_until_capture = 0
            if reason := find_capture_blocker(self.step, inputs):
                self._fall_back_to_eager(reason)
            else:
                self._capture_step(inputs)
        else:
            self.steps_until_capture = max(0, self.steps_until_capture - 1)
            with self._use_compiled_code("eager_on_recompile"):
                self.step(*inputs)

    def invalidate_stale_graph(self) -> None:
        """Schedule a new capture if a guard fails. Call it after the parts' epoch hooks have run."""
        if self.guards and (changed_paths := self.guards.get_failed_guards(self.step)):
            networks = tuple(f"{path}." for path, module in self.step.named_modules() if isinstance(module, Network))
            if any(path.startswith(networks) for path in changed_paths):
                self.compiled = None  # recompiling would take longer than many epochs
            if self.graph or self.steps_until_capture:
                self.graph = None
                self.steps_until_capture = 2

    def compile_and_capture(self, batches: Sequence[Inputs], capture: bool) -> None:
        """Compile, optionally capture, and check parity. This trains on `batches`, which the caller must undo."""
        self.step(*batches[0])  # libraries and parts initialise lazily
        if reason := find_capture_blocker(self.step, batches[0]):
            return self._fall_back_to_eager(reason)
        initial = self.step.copy_tensors()
        expected = self._run_trial_steps(self.step, initial, batches)
        perturbed = [(pixels ^ 1, *rest) for pixels, *rest in batches]  # one grey level is about bf16's rounding error
        noise_floors = compute_relative_errors(initial, expected, self._run_trial_steps(self.step, initial, perturbed))
        self.guards = GraphGuards(self.step)
        self._compile_step(batches[0])
        if capture:
            self._capture_step(batches[0])
        if self.name != "eager":
            errors = compute_relative_errors(initial, expected, self._run_trial_steps(self, initial, batches))
            self._check_parity(errors, noise_floors)

    def copy_mode_from(self, other: "StepExecutor") -> None:
        """Use the mode that passed the parity check on a copy of this step. The graph is captured again."""
        self.compiled = other.compiled
        self.max_relative_error = other.max_relative_error
        self.guards = GraphGuards(self.step) if other.guards else None
        self.steps_until_capture = 2 if "captured" in other.name else 0

    def _run_trial_steps(self, train_step: Callable[..., None], initial: Tensors, batches: Sequence[Inputs]) -> Tensors:
        self.step.load_tensors(initial)
        for seed, inputs in enumerate(batches):
            seed_everything(seed, self.step.device)
            train_step(*inputs)
        return self.step.copy_tensors()

    def _check_parity(self, errors: dict[str, float], noise_floors: dict[str, float]) -> None:
        base_tolerance = 0.005 if self.step.network.precision == "float32" else 0.05
        self.max_relative_error = max(filter(math.isfinite, errors.values()), default=None)
        for group, error in errors.items():
            tolerance = 3 * noise_floors[group] + base_tolerance
            if not error <= tolerance:  # also true for NaN
                detail = f"{group} has relative error {error:.1%}, tolerance {tolerance:.1%}"
                return self._fall_back_to_eager(f"engine={self.name} failed the parity check ({detail})")

    @contextmanager
    def _use_compiled_code(self, stance: Literal["default", "eager_on_recompile"]) -> Iterator[None]:
        if self.compiled is None:
            yield
        else:
            with torch.compiler.set_stance(stance), enable_compilation(self.compiled):
                yield

    def _compile_step(self, inputs: Inputs) -> None:
        self.compiled = {}
        try:
            with configure_compiler(), self._use_compiled_code("default"):
                self.step(*inputs)
                self.step(*inputs)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            logger.warning(f"torch.compile failed, so the run is slower ({summarize_error(error):.200})")
            self.compiled = None
            self.step.reset_after_error()

    def _capture_step(self, inputs: Inputs) -> None:
        self.guards = GraphGuards(self.step)
        try:
            with self._use_compiled_code("eager_on_recompile"):
                self.graph = CapturedStep(self.step, inputs)
        except RuntimeError as error:
            if isinstance(error, torch.OutOfMemoryError) and self.max_relative_error is None:
                raise  # during set-up the trainer can still free memory
            logger.warning(f"CUDA graph capture failed, so the run is slower ({summarize_error(error):.200})")
            self.step.reset_after_error()
        if not self.graph:
            release_memory()

    def _fall_back_to_eager(self, reason: str) -> None:
        logger.warning(f"{self.step.config.method} runs eagerly, which is slower: {reason}")
        self.compiled = None
        self.graph = None
        self.guards = None
