"""Progress bars and notices, on standard error."""

import re
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from datetime import timedelta
from typing import Protocol

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

LOG_INTERVAL_SECONDS, REDRAW_INTERVAL_SECONDS = 15, 0.5
BAR_WIDTH = 20

_console = Console(stderr=True, markup=False, emoji=False, highlight=False, soft_wrap=True)
_silent = ContextVar("silent", default=False)


class ProgressCallback(Protocol):
    def __call__(self, increment: int = 1, detail: str | None = None) -> None: ...


def escape_control_characters(text: str) -> str:
    """Escape control characters, so that a file name cannot inject terminal commands."""
    return re.sub(r"[\x00-\x09\x0b-\x1f\x7f-\x9f\ud800-\udfff]", lambda match: ascii(match[0])[1:-1], text)


def log_info(message: str) -> None:
    if not _silent.get():
        _console.print(escape_control_characters(message))


@contextmanager
def suppress_progress(silent: bool = True) -> Iterator[None]:
    """Hide the bars and notices of the block."""
    token = _silent.set(silent or _silent.get())
    try:
        yield
    finally:
        _silent.reset(token)


@contextmanager
def show_progress(title: str, total: int, initial_count: int = 0) -> Iterator[ProgressCallback]:
    """Show a progress bar with an ETA, or periodic log lines if standard error is not a terminal.

    A notebook gets a line that is redrawn with a carriage return, since Rich's bar would need ipywidgets.
    """
    is_live = _console.is_terminal and not _console.is_jupyter and not _silent.get()
    in_notebook, line_length = _console.is_jupyter and not _silent.get(), 0
    display = Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        MofNCompleteColumn(),
        TimeRemainingColumn(),
        TextColumn("{task.fields[detail]}", markup=False),
        console=_console,
        transient=True,
        refresh_per_second=4,
        redirect_stdout=bool(sys.stdout) and sys.stdout.isatty(),  # or else piped output would go to standard error
        disable=not is_live,
    )
    task_id = display.add_task(escape_control_characters(title), total=total, completed=initial_count, detail="")
    (task,) = display.tasks
    last_output_time = time.monotonic()

    def format_status() -> str:
        eta = f", {timedelta(seconds=task.time_remaining)} left" if task.time_remaining else ""
        return f"{task.completed:.0f}/{total}{eta}  {task.fields['detail']}".rstrip()

    def redraw(end: str = "") -> None:
        nonlocal line_length
        line = f"{task.description} {'━' * round(task.percentage / 100 * BAR_WIDTH):─<{BAR_WIDTH}} {format_status()}"
        print(f"\r{line:{line_length or 1}}", end=end, flush=True)  # a notebook shows standard error in red
        line_length = len(line)

    def advance(increment: int = 1, detail: str | None = None) -> None:
        nonlocal last_output_time
        display.update(
            task_id,
            advance=increment,
            detail=task.fields["detail"] if detail is None else escape_control_characters(detail),
        )
        interval = REDRAW_INTERVAL_SECONDS if in_notebook else LOG_INTERVAL_SECONDS
        if not is_live and time.monotonic() - last_output_time > interval:
            last_output_time = time.monotonic()
            redraw() if in_notebook else log_info(f"{title}: {format_status()}")

    if is_live:
        display.start()
    try:
        yield advance
    finally:
        if is_live:
            display.stop()
        if line_length:
            redraw("\n")
