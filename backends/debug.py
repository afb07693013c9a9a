"""`RNNX_DEBUG`: a list of topics, separated by commas, on which rnnx reports to standard error.

graph   each traced graph, and what each pass makes of it
plan    its loops
source  the source of each kernel
cache   why something was built or recorded again
time    each kernel's time
"""

from __future__ import annotations

import os
import sys

TOPICS = ("graph", "plan", "source", "cache", "time")


def _parsed(value: str) -> frozenset[str]:
    asked = frozenset(value.lower().replace(",", " ").split())
    if unknown := sorted(asked.difference(TOPICS)):
        raise ValueError(f"RNNX_DEBUG lists any of {', '.join(TOPICS)}; got {', '.join(unknown)}.")
    return asked


# Ask `"graph" in debug.topics` before making a report, so that it costs nothing while it is off.
topics = _parsed(os.environ.get("RNNX_DEBUG", ""))


def report(topic: str, title: str, text: str = "") -> None:
    print(f"[rnnx {topic}] {title}" + (f"\n{text}" if text else ""), file=sys.stderr, flush=True)
