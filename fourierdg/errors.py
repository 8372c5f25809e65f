"""The package's exception types, and one-line descriptions of any exception."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from pydantic import ValidationError


class InputError(ValueError):
    """An argument, file or directory is invalid. The message names it, and the cause."""


class CorruptFileError(InputError):
    """A stored file or an archive is truncated or corrupt."""


class RunFailed(RuntimeError):
    """Training started, and ended without a result."""


class TrainingInterrupted(BaseException):
    """The deadline passed or a signal arrived. Like `KeyboardInterrupt`, it is not a failure: the run can resume."""


def format_validation_error(error: "ValidationError") -> str:
    """Pydantic's errors as one line, each with its field and the rejected value."""
    messages = []
    for details in error.errors():
        field = ".".join(map(str, details["loc"]))
        value = f"={details['input']!r:.60}" if field and details["type"] != "missing" else ""
        message = details["msg"].removeprefix("Value error, ")
        messages.append(f"{field}{value}: {message}" if field else message)
    return "; ".join(messages)


def summarize_error(error: BaseException) -> str:
    """The first line of the message, prefixed with the type unless that is `InputError` or `RunFailed`."""
    first_line = (str(error).strip().splitlines() or [""])[0]
    if is_out_of_memory(error):
        return f"out of memory; lower batch_size or image_size, or choose a smaller backbone ({first_line:.100})"
    return first_line if isinstance(error, InputError | RunFailed) else f"{type(error).__name__}: {first_line}"


def is_out_of_memory(error: BaseException) -> bool:
    """Whether an allocation failed in Python, on a GPU or in torch's CPU allocator. It doesn't import torch."""
    is_from_torch = type(error).__name__ == "OutOfMemoryError" or "DefaultCPUAllocator" in str(error)
    return isinstance(error, MemoryError) or (is_from_torch and not isinstance(error, RunFailed))


def is_expected_error(error: BaseException) -> bool:
    """Whether the input or the machine caused the error, so that a traceback would not help."""
    return isinstance(error, InputError | RunFailed | OSError) or is_out_of_memory(error)
