"""Log messages and progress bars. Both go to stderr, or to a notebook's output, and never into a command's result."""

__lazy_modules__ = ["rich.console", "rich.progress"]

import logging
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from html import escape

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn

logger = logging.getLogger(__name__)
ProgressCallback = Callable[[str, float], None]  # takes a description and the completed fraction


class _ConsoleHandler(logging.Handler):
    """Looks up the stream for each message, so that it follows redirections. Jupyter shows stderr as an error."""

    def emit(self, record: logging.LogRecord) -> None:
        stream = sys.stdout if "ipykernel" in type(sys.stdout).__module__ else sys.stderr
        print(self.format(record), file=stream, flush=True)


def configure_logging() -> None:
    """Print the package's messages from level INFO, independently of the root logger."""
    package_logger = logging.getLogger("fourierdg")
    package_logger.handlers = [_ConsoleHandler()]
    package_logger.setLevel(logging.INFO)
    package_logger.propagate = False


def _open_progress_view(console: Console, stack: ExitStack) -> ProgressCallback:
    if console.is_jupyter:  # Rich would leave a dead widget in the saved notebook
        from IPython.display import HTML, DisplayHandle  # noqa: PLC0415 (training must work without IPython)

        handle = DisplayHandle()
        handle.display(HTML(""))
        stack.callback(handle.update, HTML(""))
        return lambda text, value: handle.update(HTML(f'<progress value="{value:.3f}"></progress> {escape(text)}'))
    if console.is_terminal:
        columns = BarColumn(16), TimeElapsedColumn(), TextColumn("{task.description}", markup=False)
        progress = stack.enter_context(Progress(*columns, console=console, transient=True, redirect_stdout=False))
        task = progress.add_task("", total=1)
        return lambda text, value: progress.update(task, description=text, completed=value)
    return lambda text, value: logger.info(f"{value:4.0%} {text}")


@contextmanager
def track_progress() -> Iterator[ProgressCallback]:
    """Yield a rate-limited callback. It shows nothing for 0.5 s, and writes a line every 10 s to a log file."""
    console = Console(stderr=True)
    interval = 0.25 if console.is_jupyter or console.is_terminal else 10
    next_update = time.monotonic() + 0.5
    view = None

    def update_progress(text: str, fraction: float) -> None:
        nonlocal next_update, view
        if time.monotonic() >= next_update:
            next_update = time.monotonic() + interval
            view = view or _open_progress_view(console, stack)
            view(text, fraction)

    with ExitStack() as stack:
        yield update_progress
