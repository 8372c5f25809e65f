"""A test double for a CUDA graph, which computes real values, on the CPU.

Like the real one, it records operations without their effect, and replays them on the same memory with no Python in
between. So a replayed step must equal the eager one bit for bit, and a part that a graph would freeze is frozen here.
"""

from contextlib import contextmanager

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from fourierdg.training import cuda_graph, trainer


def get_storage_bytes(tensor):
    """Return a tensor's whole storage as bytes."""
    return torch.empty(0, dtype=torch.uint8).set_(tensor.untyped_storage())


class RecordedGraph(TorchDispatchMode):
    capture_count = 0

    def __init__(self):
        super().__init__()
        self.operations = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
        for memory in map(get_storage_bytes, tensors):
            if memory.data_ptr() not in self.initial_storages:
                self.initial_storages[memory.data_ptr()] = memory, memory.clone()
        result = function(*args, **(kwargs or {}))
        if function.namespace == "aten" and not function.is_view and torch.Tag.inplace_view not in function.tags:
            recorded = tree_map_only(torch.Tensor, torch.Tensor.detach, (args, kwargs or {}, result))
            self.operations.append((function, *recorded))
        return result

    @contextmanager
    def capture(self, device):
        RecordedGraph.capture_count += 1
        self.initial_storages = {}
        with torch.random.fork_rng([]), self:
            yield
        for memory, contents in self.initial_storages.values():  # a real capture runs no kernel
            memory.copy_(contents)

    @torch.no_grad()
    def replay(self):
        for function, args, kwargs, result in self.operations:
            for static, computed in zip(tree_leaves(result), tree_leaves(function(*args, **kwargs)), strict=True):
                if isinstance(static, torch.Tensor) and static.data_ptr() != computed.data_ptr():
                    static.data.copy_(computed)


def replay_on_the_cpu(monkeypatch):
    """Make `engine="captured"` use the test double, with no compiler."""
    monkeypatch.setattr(torch.cuda, "CUDAGraph", RecordedGraph)
    monkeypatch.setattr(cuda_graph, "_capture_graph", RecordedGraph.capture)
    monkeypatch.setattr(trainer, "can_capture", lambda device: True)
    monkeypatch.setattr(torch, "compile", lambda function, **options: function)
    monkeypatch.setattr(RecordedGraph, "capture_count", 0)
