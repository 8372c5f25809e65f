"""Means over seeds and paired differences, with 95% Student's t intervals."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from statistics import fmean, stdev

from scipy.special import stdtr, stdtrit

from fourierdg.text_table import Number

TOLERANCE = 1e-9  # differences below this are floating-point error


@dataclass(frozen=True)
class Estimate:
    """A mean of `sample_count` seeds, the half-width of its 95% interval, and the standard deviation."""

    mean: float
    ci_half_width: float | None = None
    sample_count: int = 0
    deviation: float | None = None

    def text(self) -> str:
        """Format as mean ± standard deviation."""
        return str(Number(self.mean, self.deviation))

    def format_difference(self, prefix: str = "", suffix: str = "") -> Number:
        """Format as signed mean ± half-width of the interval."""
        return Number(self.mean, self.ci_half_width, "+z.2f", prefix, suffix)

    def compute_p_value(self) -> float | None:
        """The two-sided p-value against a mean of 0: the t-test's, or the sign test's if all values are equal."""
        if self.deviation is None:
            return None
        if self.deviation < TOLERANCE:
            return 1.0 if abs(self.mean) < TOLERANCE else 0.5 ** (self.sample_count - 1)
        return 2 * float(stdtr(self.sample_count - 1, -abs(self.mean) * self.sample_count**0.5 / self.deviation))


def estimate(values: Iterable[float]) -> Estimate | None:
    """The mean of `values`, with an interval if there are two or more. None if there are none."""
    values = list(values)
    count = len(values)
    if count < 2:
        return Estimate(values[0], sample_count=1) if values else None
    return Estimate(fmean(values), float(stdtrit(count - 1, 0.975)) * stdev(values) / count**0.5, count, stdev(values))


def paired(a: dict[int, float], b: dict[int, float]) -> Estimate | None:
    """The difference a − b, paired by seed. Runs with one seed share their initial weights and their batches.

    If it is the same in every seed, the t statistic is undefined, and there is no interval.
    """
    difference = estimate(a[seed] - b[seed] for seed in a if seed in b)
    if difference and (difference.deviation or 0) < TOLERANCE:
        return replace(difference, ci_half_width=None)
    return difference
