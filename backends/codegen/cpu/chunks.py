"""Splits a time loop's rows among teams, and each team's work into chunks that are short enough for one launch."""

from __future__ import annotations

import itertools
from typing import NamedTuple

import numpy as np

from rnnx.backends.codegen.launch import ceil_div
from rnnx.backends.ir.loop import Steps
from rnnx.backends.thresholds import cpu as thresholds


class Chunk(NamedTuple):
    """What one team does in one launch: the rows from `top` to `bottom`, for a range of steps."""

    top: int = 0
    bottom: int = 0
    first_step: int = 0
    end_step: int = 0


def chunk_table(steps: Steps, teams: int, max_positions: int) -> list[tuple[Chunk, ...]]:
    """(launches, at most `teams`). Teams have about equal work, and a chunk has about `max_positions` or fewer."""
    first_rows = [0]
    if teams > 1:
        lengths = steps.lengths()
        row_middles = lengths.cumsum() - lengths / 2
        first_rows = row_middles.searchsorted([team * steps.total / teams for team in range(teams)]).tolist()
    bounds = sorted({*first_rows, steps.rows})
    by_team = [_team_chunks(steps, top, bottom, max_positions) for top, bottom in itertools.pairwise(bounds)]
    return list(itertools.zip_longest(*by_team, fillvalue=Chunk()))


def _team_chunks(steps: Steps, top: int, bottom: int, max_positions: int) -> list[Chunk]:
    """They have equal work, so that teams finish a launch together however ragged the rows are."""
    rows = bottom - top
    if rows > max_positions:
        middle = (top + bottom) // 2
        return _team_chunks(steps, top, middle, max_positions) + _team_chunks(steps, middle, bottom, max_positions)
    if max(rows, thresholds.MIN_LAUNCH_STEP_ROWS) * len(steps) <= max_positions:
        return [Chunk(top, bottom, 0, len(steps))]
    live_rows = np.minimum(steps.counts[steps.counts > top] - top, rows)
    work = np.cumsum(np.maximum(live_rows, thresholds.MIN_LAUNCH_STEP_ROWS))
    total = int(work.max(initial=0))
    targets = np.linspace(0, total, ceil_div(total, max_positions) + 1)
    bounds = np.unique(np.searchsorted(work, targets, side="right")).tolist()
    return [Chunk(top, bottom, first, end) for first, end in itertools.pairwise(bounds)]
