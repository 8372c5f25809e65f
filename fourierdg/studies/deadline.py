"""Stop training cleanly at a time limit or on a signal."""

import _thread
import math
import re
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, Self

from fourierdg.errors import InputError, TrainingInterrupted

_UNIT_SECONDS = {"d": 86400, "h": 3600, "m": 60, "s": 1}
_MIN_SETUP_SECONDS = 3.0  # so that a small study can say what is left, however short the budget


def parse_duration(text: str | float) -> float:
    """The seconds in a duration such as `90`, `90s`, `9m` or `1h30m`."""
    normalized = str(text).lower().replace(" ", "").replace("min", "m")
    term = r"(\d+(?:\.\d+)?)([dhms]|$)"
    if not re.fullmatch(f"(?:{term})+", normalized) or re.fullmatch(r".*[dhm][\d.]+", normalized):
        raise InputError(f"budget={text!r}: give a time such as 90s, 9m or 1h30m")
    return sum(float(value) * _UNIT_SECONDS[unit or "s"] for value, unit in re.findall(term, normalized))


def _interrupt_main_thread() -> None:
    if hasattr(signal, "pthread_kill"):  # a real signal also ends a blocking call, such as a stalled download
        signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGINT)
    else:
        _thread.interrupt_main()


@dataclass
class Deadline:
    """After the soft deadline a run saves a checkpoint and stops; at the hard one it is interrupted.

    As a context manager it suppresses that interruption, and turns SIGINT and SIGTERM into an immediate soft deadline.
    """

    soft_deadline: float = math.inf
    hard_deadline: float = math.inf
    setup_deadline: float = math.inf  # interrupts the block of `limit_setup`
    grace_seconds: float = 3.0  # from a signal to the hard deadline
    signal: int = 0  # the number of the signal that requested the stop
    _previous_handlers: dict[int, Any] = field(default_factory=dict)
    _timers: list[threading.Timer] = field(default_factory=list)

    @property
    def is_reached(self) -> bool:
        return time.time() >= self.soft_deadline

    @contextmanager
    def limit_setup(self) -> Iterator[None]:
        """Interrupt work that saves no checkpoint, such as loading and planning, at `setup_deadline` or on a signal."""
        hard_deadline = max(self.setup_deadline, time.time() + _MIN_SETUP_SECONDS)
        with Deadline(hard_deadline=hard_deadline, grace_seconds=0) as setup:
            yield
        if setup.signal:
            self.signal = setup.signal
            self.soft_deadline = 0

    def _schedule_interrupt(self) -> None:
        if self.hard_deadline < math.inf:
            self._timers.append(threading.Timer(self.hard_deadline + 0.05 - time.time(), _interrupt_main_thread))
            self._timers[-1].start()

    def _handle_signal(self, signal_number: int, _: object) -> None:
        if time.time() >= self.hard_deadline:
            raise TrainingInterrupted
        if not self.signal:
            self.signal = signal_number
            self.soft_deadline = 0
            self.hard_deadline = min(self.hard_deadline, time.time() + self.grace_seconds)
            self._schedule_interrupt()

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            for signal_number in (signal.SIGINT, signal.SIGTERM):
                self._previous_handlers[signal_number] = signal.signal(signal_number, self._handle_signal)
            if not self.is_reached:
                self._schedule_interrupt()
        return self

    def __exit__(self, exception_type: type | None, *_: object) -> bool:
        for timer in self._timers:
            timer.cancel()
        for signal_number, handler in self._previous_handlers.items():
            signal.signal(signal_number, handler)
        return exception_type is TrainingInterrupted


def create_deadline(
    budget: str | float | None, start_time: float | None = None, includes_exit: bool = False
) -> Deadline:
    """The deadline of a time limit. A `budget` of 0 allows all of the planning, and no training.

    `includes_exit` reserves 4 s to exit, and before that a tenth of the time (3 to 20 s) for the last checkpoint.
    """
    if budget is None:
        return Deadline()
    if not (seconds := parse_duration(budget)):
        return Deadline(soft_deadline=0)
    end_time = (start_time or time.time()) + seconds
    if not includes_exit:
        return Deadline(end_time, setup_deadline=end_time)
    hard_deadline = end_time - 4
    return Deadline(hard_deadline - min(20, max(3, seconds / 10)), hard_deadline, setup_deadline=hard_deadline)
