"""The ranks of a job, and what they do together."""

from __future__ import annotations

import atexit
import contextlib
import functools
import importlib
import math
import sys
import time
import traceback
import zlib
from collections.abc import Iterator, Sequence
from typing import Any, NoReturn

from rnnx._core import Tensor, compute, random
from rnnx.backends.ir.expr import COPY
from rnnx.backends.thresholds import host as thresholds
from rnnx.distributed import _launch
from rnnx.nn import Module

_ENDING = "end its program"


def _fingerprint(tensors: dict[str, Any]) -> str:
    layout = [(name, tensor.shape, tensor.dtype.name) for name, tensor in tensors.items()]
    size = sum(math.prod(shape) for _, shape, _ in layout)
    return f"{size:,} numbers in {len(layout)} tensors (layout {zlib.crc32(repr(layout).encode()):08x})"


def _buffers(tensors: Sequence[Tensor]) -> Iterator[list[Tensor]]:
    """Runs of one dtype that travel as one message. They depend on nothing that may differ between ranks."""
    for dtype in dict.fromkeys(tensor.dtype for tensor in tensors):
        run, size = list[Tensor](), 0
        for tensor in tensors:
            if tensor.dtype == dtype:
                if run and size + tensor._array.size > thresholds.MPI_MAX_MESSAGE_ELEMENTS:
                    yield run
                    run, size = [], 0
                run.append(tensor)
                size += tensor._array.size
        yield run


def _joined(tensors: Sequence[Tensor], values: Sequence[Tensor | None]) -> Any:
    """The values side by side on the host, with zeros for None. That takes one copy from the device."""
    device, shapes = tensors[0].device, [tensor.shape for tensor in tensors]
    sources = [0 if value is None else value.detach().to(device)._array for value in values]
    return device.read(compute.side_by_side(COPY, sources, shapes, device, tensors[0].dtype))


def _split(tensors: Sequence[Tensor], joined: Any) -> Iterator[tuple[Tensor, Tensor]]:
    """Each tensor with its part of what `_joined` gave, on its own device."""
    parts = compute.parts(tensors[0].device.upload(joined), [tensor.shape for tensor in tensors])
    return ((tensor, Tensor._wrap(part).to(tensor.device)) for tensor, part in zip(tensors, parts, strict=True))


class World:
    """The ranks of a job, from `init()`. Every rank must make the same calls, in the same order.

    Attributes:
        rank: This process's number, from 0.
        size: The number of processes.

    Example:
        ```python
        import rnnx
        from rnnx import nn

        world = rnnx.distributed.init()
        model = nn.Linear(3, 1)
        world.broadcast(model)
        x = rnnx.randn(8, 3)[world.rank :: world.size]
        model(x).mean().backward()
        world.average_gradients(model, weight=len(x))
        ```
    """

    def __init__(self, communicator: Any) -> None:
        self._communicator = communicator
        self.rank: int = 0 if communicator is None else communicator.rank
        self.size: int = 1 if communicator is None else communicator.size

    def __repr__(self) -> str:
        return f"World(rank={self.rank}, size={self.size})"

    def _exchange(self, purpose: str, value: Any = None) -> list[Any]:
        """Every rank's value. All that ranks do together starts here, so a mismatch or an exit is noticed."""
        if self._communicator is None:
            return [value]
        purposes, values = zip(*self._communicator.allgather((purpose, value)), strict=True)
        for rank, theirs in enumerate(purposes):
            if theirs != purpose:
                raise ValueError(
                    f"Rank {self.rank} came to {purpose}, but rank {rank} to {theirs}. Every rank must make the same "
                    "calls: one that has run out of data can call average_gradients with weight=0."
                )
        return list(values)

    def _agree(self, what: str, value: Any) -> None:
        self._check_same(what, self._exchange(f"compare {what}", value))

    @staticmethod
    def _check_same(what: str, values: Sequence[Any]) -> None:
        for rank, value in enumerate(values):
            if value != values[0]:
                raise ValueError(
                    f"Every rank needs the same {what}, but rank 0 has {values[0]} and rank {rank} {value}."
                )

    def _from_first(self, purpose: str, value: Any) -> Any:
        self._exchange(purpose)
        return value if self._communicator is None else self._communicator.bcast(value)

    def _abort(self, message: str, status: int = 1) -> NoReturn:
        """Ends every rank, wherever it is."""
        with contextlib.suppress(OSError):
            print(f"rank {self.rank}: {message}", file=sys.stderr, flush=True)
            sys.stdout.flush()
        time.sleep(0.2)  # a launcher drops the output that it has not passed on by the time of the abort
        self._communicator.Abort(status)
        raise SystemExit(status)

    def _leave(self) -> None:
        if not importlib.import_module("mpi4py.MPI").Is_finalized():
            try:
                self._exchange(_ENDING)
            except ValueError as error:
                self._abort(str(error))

    def broadcast(self, model: Module) -> None:
        """Give every rank the parameters and buffers of rank 0."""
        if self._communicator is None:
            return
        named = model._saved_tensors()
        self._agree("model", _fingerprint(named))
        for tensors in _buffers(list(dict.fromkeys(named.values()))):
            values = _joined(tensors, tensors if self.rank == 0 else [None] * len(tensors))
            self._communicator.Bcast(values)
            if self.rank:
                for tensor, part in _split(tensors, values):
                    tensor.copy_(part)

    def average_gradients(self, model: Module, weight: float = 1) -> None:
        """Set each gradient to its mean over the ranks, each counted `weight` times.

        With a loss that is a mean over live positions, and their number as `weight`, that is the gradient of the whole
        batch. A missing gradient counts as zeros, and stays None only where every rank lacks it.

        Args:
            model: A module that has the same parameters on every rank.
            weight: This rank's count, at least 0. A rank that has run out of data passes 0.
        """
        weight = float(weight)
        if not 0 <= weight < math.inf:
            raise ValueError(f"weight must be a number of at least 0, such as mask.sum(); got {weight}.")
        if self._communicator is None:
            return
        named = dict(model.named_parameters())
        for device in {parameter.device for parameter in named.values()}:
            device.synchronize()  # MPI spins while it waits, which would take the cores from a device that shares them
        own = _fingerprint(named), weight, bytes(parameter.grad is not None for parameter in named.values())
        models, weights, present = zip(*self._exchange("average gradients", own), strict=True)
        self._check_same("model", models)
        wanted = [parameter for parameter, *flags in zip(named.values(), *present, strict=True) if any(flags)]
        for tensors in _buffers(wanted):
            # A rank without a live position adds nothing, even if its gradients are NaN.
            values = _joined(tensors, [tensor.grad if weight else None for tensor in tensors])
            values *= weight / sum(weights) if weight else 0
            self._communicator.Allreduce(importlib.import_module("mpi4py.MPI").IN_PLACE, values)
            for tensor, part in _split(tensors, values):
                tensor._grad = part


@functools.cache
def init() -> World:
    """Join the job that mpiexec or srun started; without one, a world of one. Call it before making any tensor.

    Each rank then takes its own device and cores, and its own dropout. An uncaught exception ends every rank.

    Returns:
        The `World`, which is the same at every call.

    Example:
        ```python
        import rnnx

        world = rnnx.distributed.init()
        if world.rank == 0:
            print(f"training on {world.size} ranks")
        ```
    """
    world = World(_launch.communicator())
    if world.size > 1:
        random.set_rank(world.rank)
        sys.excepthook = lambda *error: world._abort("".join(traceback.format_exception(*error)))
        atexit.register(world._leave)
    return world
