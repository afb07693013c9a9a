"""Types for command-line options."""

from __future__ import annotations

import argparse
import math
from collections.abc import Callable


def number(kind: Callable[[str], float], least: float, most: float = math.inf) -> Callable[[str], float]:
    def parse(text: str) -> float:
        try:
            value = kind(text)
        except ValueError:
            value = math.nan
        if not least <= value <= most or math.isinf(value):
            limits = f"of at least {least}" if math.isinf(most) else f"from {least} to {most}"
            raise argparse.ArgumentTypeError(
                f"must be {'an integer' if kind is int else 'a number'} {limits}; got {text}"
            )
        return value

    return parse


COUNT = number(int, 1)
SEED = number(int, 0, 2**64 - 1)
