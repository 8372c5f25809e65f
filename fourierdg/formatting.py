"""Counts, times and lists as text for messages and tables."""

import re
from collections.abc import Sequence
from datetime import UTC, datetime


def sanitize_text(text: str) -> str:
    """Replace control characters and lone surrogates with spaces."""
    return re.sub(r"[\x00-\x1f\x7f-\x9f\ud800-\udfff]", " ", text)


def format_count(count: int, noun: str) -> str:
    """A count and its noun, as in "1 run" and "2 runs"."""
    return f"{count} {noun}" if count == 1 else f"{count} {noun}s"


def format_duration(seconds: float) -> str:
    """A duration, rounded in the largest unit of which it has at least two."""
    for unit, unit_seconds in [("days", 86400), ("h", 3600), ("min", 60)]:
        if seconds >= 2 * unit_seconds:
            return f"{seconds / unit_seconds:.0f} {unit}"
    return f"{seconds:.0f} s"


def format_current_time() -> str:
    """The UTC time in ISO 8601, which sorts as text."""
    return datetime.now(UTC).isoformat(timespec="milliseconds")


def format_truncated_list(names: Sequence[str], max_count: int = 3) -> str:
    """The first `max_count` names, followed by an ellipsis if there are more."""
    return sanitize_text(", ".join([*names[:max_count], "…"] if len(names) > max_count else names))


def format_list_warning(description: str, names: Sequence[str]) -> list[str]:
    """One warning that counts `names` and shows the first few, or an empty list if there are none."""
    return [f"{description} ({len(names)}): {format_truncated_list(names)}"] if names else []
