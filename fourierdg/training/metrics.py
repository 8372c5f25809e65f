"""Accumulate the values that parts log on the device, so that a step never waits for the GPU."""

import math

import torch
from torch import Tensor, nn

from fourierdg.errors import InputError

MAX_METRIC_COUNT = 64


class MetricLogger(nn.Module):
    """Sums and counts by name. They are preallocated, so a new name moves no tensor that a CUDA graph uses."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self.names: list[str] = []
        self.sums = nn.Buffer(torch.zeros(MAX_METRIC_COUNT, device=device))
        self.counts = nn.Buffer(torch.zeros(MAX_METRIC_COUNT, device=device))

    def add(self, name: str, value: Tensor | float) -> None:
        """Log one value. A tensor with several elements is reduced to its mean."""
        if name not in self.names:
            if len(self.names) == MAX_METRIC_COUNT:
                raise InputError(f"can't log {name!r}: a run can log at most {MAX_METRIC_COUNT} names")
            self.names.append(name)
        index = self.names.index(name)
        self.sums[index].add_(value.detach().float().mean() if isinstance(value, Tensor) else value)
        self.counts[index].add_(1)

    def clear(self) -> None:
        self.sums.zero_()
        self.counts.zero_()

    def compute_means(self) -> dict[str, float | None]:
        """Return the mean of each name that was logged since `clear`, or None if it is not finite."""
        metrics = zip(self.names, self.sums.tolist(), self.counts.tolist(), strict=False)
        return {name: total / count if math.isfinite(total) else None for name, total, count in metrics if count}
