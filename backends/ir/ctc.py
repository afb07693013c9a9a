"""What connectionist temporal classification (CTC) aligns its input with.

A path takes a class at each step, and spells a target once repeats are merged and blanks dropped. So it goes through
cells, of which each is a blank that it may skip and then a label; the last cell has the blank alone. A lattice holds,
for each step, the log of the summed chances of the paths that are then at each blank and label. Its second direction is
the same for the reversed steps and the reversed target.
"""

from __future__ import annotations

from typing import NamedTuple

from rnnx.backends.array import Array


class Transcripts(NamedTuple):
    """The arrays are indices, so their numbers are in range or are -1, which here counts as 0."""

    labels: Array  # (rows, width)
    steps: Array  # (rows,)
    lengths: Array  # (rows,): how many of a row's labels count
    blank: int
