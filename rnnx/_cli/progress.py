"""Training progress on standard error: a bar on a terminal, and elsewhere a plain line now and then."""

from __future__ import annotations

import contextlib
import datetime
import sys
import time
from collections.abc import Callable, Iterator

_SECONDS_BETWEEN_LINES = 10

# Takes the fraction of the run that is done, and what to say about it.
Report = Callable[[float, str], None]


def _time_left(started: float, done: float) -> str:
    seconds = (time.monotonic() - started) * (1 - done) / done if done else 0
    return f"{datetime.timedelta(seconds=round(min(seconds, 1e9)))} left"


@contextlib.contextmanager
def progress() -> Iterator[Report]:
    started = time.monotonic()
    if not sys.stderr.isatty():
        next_line = started

        def line(done: float, text: str) -> None:
            nonlocal next_line
            if time.monotonic() >= next_line:
                next_line = time.monotonic() + _SECONDS_BETWEEN_LINES
                print(f"{done:4.0%}  {text}  {_time_left(started, done)}", file=sys.stderr, flush=True)

        yield line
        return

    from rich.console import Console
    from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn

    columns = BarColumn(bar_width=None), TaskProgressColumn(), TextColumn("{task.description}")
    console = Console(stderr=True)
    with Progress(
        *columns, console=console, auto_refresh=False, transient=True, redirect_stdout=sys.stdout.isatty()
    ) as bar:
        task = bar.add_task("starting", total=1)
        yield lambda done, text: bar.update(
            task, completed=done, description=f"{text}  {_time_left(started, done)}", refresh=True
        )
