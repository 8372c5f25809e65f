"""Checks of user input that raise `InputError`."""

from collections.abc import Collection, Iterable
from contextlib import suppress

from fourierdg.errors import InputError
from fourierdg.files import data_home, hash_json, write_text
from fourierdg.formatting import sanitize_text

_MAX_LISTED_ITEMS = 20


def validate_choice(name: str, value: str, choices: Collection[str]) -> str:
    """Return `value` if it is in `choices`. Otherwise raise an error that lists them."""
    if value not in choices:
        raise InputError(f"unknown {name} {value!r}; choose from {', '.join(choices)}")
    return value


def raise_if_any(problem: str, invalid_items: Iterable[object]) -> None:
    """Raise one error for all of `invalid_items`, if there are any. A long list is written to a file."""
    lines = [sanitize_text(str(item)) for item in invalid_items]
    if not lines:
        return
    listed = lines[:_MAX_LISTED_ITEMS]
    if len(lines) > _MAX_LISTED_ITEMS:
        listed.append(f"and {len(lines) - _MAX_LISTED_ITEMS} more")
        with suppress(OSError):
            path = data_home() / "faults" / f"{hash_json(lines)}.txt"
            write_text(path, "\n".join(lines) + "\n", durable=False)
            listed[-1] += f"; all are listed in {path}"
    raise InputError("\n  ".join([f"{problem} ({len(lines)}):", *listed]))
