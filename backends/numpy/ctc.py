"""CTC, as backends/ir/ctc.py describes it. The lattice is in float64, whose digits last for any number of steps."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Numbers = NDArray[Any]


class Transcripts(NamedTuple):
    labels: Numbers
    steps: Numbers
    lengths: Numbers
    blank: int


def _mirrored(size: int, counts: Numbers) -> Numbers:
    """(rows, size): the indices that reverse the first `counts` of each row, and leave the rest."""
    indices = np.arange(size)
    return np.where(indices < counts[:, None], counts[:, None] - 1 - indices, indices)


def _states(transcripts: Transcripts) -> Numbers:
    """(rows, 2 * width + 1): the classes of the cells' blanks and labels, in turn."""
    rows, width = transcripts.labels.shape
    states = np.full((rows, 2 * width + 1), transcripts.blank)
    states[:, 1::2] = transcripts.labels
    return states


def _reverse(values: Numbers, transcripts: Transcripts) -> Numbers:
    """(steps, rows, states), with each row's own steps and states in reverse."""
    steps, rows, states = values.shape
    in_time = _mirrored(steps, transcripts.steps).T[:, :, None]
    return values[in_time, np.arange(rows)[:, None], _mirrored(states, 2 * transcripts.lengths + 1)]  # type: ignore[no-any-return]


def _emitted(x: Numbers, transcripts: Transcripts) -> Numbers:
    """(steps, rows, states): the log-probability of each state's class, and -inf beyond a row's steps and states."""
    states = _states(transcripts)
    in_time = np.arange(len(x))[:, None] < transcripts.steps
    in_target = np.arange(states.shape[1]) <= 2 * transcripts.lengths[:, None]
    return np.where(in_time[:, :, None] & in_target, np.take_along_axis(x, states[None], 2), -np.inf)


def _forward_pass(emitted: Numbers, states: Numbers) -> Numbers:
    """(steps + 1, rows, states), from before the first step."""
    lattice = np.full((len(emitted) + 1, *states.shape), -np.inf)
    lattice[0, :, 0] = 0
    skips = states[:, 3::2] != states[:, 1:-2:2]
    for before, after, own in zip(lattice, lattice[1:], emitted, strict=False):
        after[:, 0] = before[:, 0]
        after[:, 1:] = np.logaddexp(before[:, 1:], before[:, :-1])
        np.logaddexp(after[:, 3::2], before[:, 1:-2:2], out=after[:, 3::2], where=skips)
        after += own
    return lattice


def paths(x: Numbers, transcripts: Transcripts, directions: int) -> tuple[Numbers, Numbers]:
    states, emitted, lengths = _states(transcripts), _emitted(x, transcripts), transcripts.lengths
    lattices = [_forward_pass(emitted, states)]
    if directions == 2:
        backwards = np.take_along_axis(states, _mirrored(states.shape[1], 2 * lengths + 1), 1)
        lattices.append(_forward_pass(_reverse(emitted, transcripts), backwards))
    rows = np.arange(len(states))
    last = lattices[0][transcripts.steps, rows]
    on_label = np.where(lengths > 0, last[rows, 2 * lengths - 1], -np.inf)
    return 0 - np.logaddexp(last[rows, 2 * lengths], on_label), np.stack(lattices)[:, 1:]


def gradient(x: Numbers, transcripts: Transcripts, lattice: Numbers, scales: Numbers) -> Numbers:
    steps, rows, _ = x.shape
    emitted = _emitted(x, transcripts)
    through = np.where(emitted == -np.inf, -np.inf, lattice[0] + _reverse(lattice[1], transcripts) - emitted)
    largest = through.max(2, keepdims=True)
    shares = np.exp(through - largest)
    shares = np.where(largest == -np.inf, 0, shares / shares.sum(2, keepdims=True))
    result = np.exp(x)
    np.subtract.at(result, (np.arange(steps)[:, None, None], np.arange(rows)[:, None], _states(transcripts)), shares)
    return np.where(np.arange(steps)[:, None, None] < transcripts.steps[:, None], result * scales[:, None], 0)
