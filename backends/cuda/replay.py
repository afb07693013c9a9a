"""Runs a replay's launches: each run of kernels as one CUDA graph, once it has come again on the same memory.

A library's call stays outside, between two graphs, since CuPy refuses cuBLAS while a stream is capturing.
"""

from __future__ import annotations

import functools
import itertools
import warnings
from collections.abc import Callable, Sequence
from typing import Any

from rnnx.backends.cuda.card import Card
from rnnx.backends.errors import DeviceError
from rnnx.backends.runtime.launches import Launch, Numbered, one_by_one
from rnnx.backends.thresholds import gpu as thresholds


class _Graphs:
    """A graph holds addresses, so there is one for each workspace."""

    def __init__(self, card: Card, kernels: Sequence[Launch]) -> None:
        self._card, self._plainly = card, one_by_one(kernels)
        self._numbers = list({x.number: None for launch in kernels for x in launch.arguments if type(x) is Numbered})
        self._graphs: dict[tuple[int, ...], Callable[[], None]] = {}
        self._may_capture = True
        self._captures = self._runs = 0

    def __call__(self, buffers: Sequence[Any]) -> None:
        addresses = tuple([buffers[number].ptr for number in self._numbers])
        self._runs += 1
        allowed = thresholds.CUDA_MAX_GRAPHS + self._runs // thresholds.CUDA_RUNS_PER_GRAPH
        if addresses not in self._graphs and self._may_capture and self._captures < allowed:
            self._capture(addresses, buffers)
        if graph := self._graphs.get(addresses):
            graph()
        else:
            self._plainly(buffers)

    def _capture(self, addresses: tuple[int, ...], buffers: Sequence[Any]) -> None:
        self._captures += 1
        try:
            graph = self._card.capture(functools.partial(self._plainly, buffers))
        except DeviceError as error:
            self._may_capture = False
            warnings.warn(f"{error}. It replays these kernels one by one, which is slower.", stacklevel=2)
            return
        newest = list(self._graphs.items())[1 - thresholds.CUDA_MAX_GRAPHS :]
        self._graphs = {**dict(newest), addresses: graph.launch}


class GraphLaunches:
    def __init__(self, card: Card, launches: Sequence[Launch]) -> None:
        self._card = card
        runs = itertools.groupby(launches, lambda launch: launch.is_kernel)
        self._runs = [_Graphs(card, list(run)) if are_kernels else one_by_one(list(run)) for are_kernels, run in runs]

    def __call__(self, buffers: Sequence[Any]) -> None:
        with self._card.active("replay a recording"):
            for run in self._runs:
                run(buffers)
