"""`RNNX_DEBUG`: a list of topics, separated by commas, on which rnnx reports to standard error.

graph   each traced graph, and what each pass makes of it
plan    its loops
source  the source of each kernel
cache   why something was built or recorded again
time    each kernel's time
"""

from __future__ import annotations

import functools
import os
import sys
import threading
import time
from collections.abc import Callable
from typing import ParamSpec, TypeVar

TOPICS = ("graph", "plan", "source", "cache", "time")

P = ParamSpec("P")
R = TypeVar("R")


def _parsed(value: str) -> frozenset[str]:
    asked = frozenset(value.lower().replace(",", " ").split())
    if unknown := sorted(asked.difference(TOPICS)):
        raise ValueError(f"RNNX_DEBUG lists any of {', '.join(TOPICS)}; got {', '.join(unknown)}.")
    return asked


# Ask `"graph" in debug.topics` before making a report, so that it costs nothing while it is off.
topics = _parsed(os.environ.get("RNNX_DEBUG", ""))


def report(topic: str, title: str, text: str = "") -> None:
    print(f"[rnnx {topic}] {title}" + (f"\n{text}" if text else ""), file=sys.stderr, flush=True)


class _Timing(threading.local):
    is_paused = False  # while the autotuner measures, which waiting and printing would mislead


timing = _Timing()


def timed(name: str, launch: Callable[P, R], synchronize: Callable[[], None]) -> Callable[P, R]:
    """`launch` itself, unless `time` is on. Then each call runs alone on the device, and its time is reported."""
    if "time" not in topics:
        return launch

    @functools.wraps(launch, assigned=(), updated=())
    def timed_launch(*args: P.args, **kwargs: P.kwargs) -> R:
        if timing.is_paused:
            return launch(*args, **kwargs)
        synchronize()
        start = time.perf_counter()
        result = launch(*args, **kwargs)
        synchronize()
        report("time", f"{name}: {1e6 * (time.perf_counter() - start):.1f} us")
        return result

    return timed_launch
