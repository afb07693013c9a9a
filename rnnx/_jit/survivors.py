"""Turns what a recorded call leaves behind into ordinary tensors, with plain sizes."""

from __future__ import annotations

import functools
from collections.abc import Sequence

from rnnx._core import mirror
from rnnx._core.autograd import Backward, Gradient, Node, Patch
from rnnx.backends.array import Array, plain
from rnnx.backends.runtime.commands import CommandRecorder
from rnnx.backends.runtime.pinning import PinningRecorder
from rnnx.backends.runtime.recording import recorded_by
from rnnx.backends.symbolic import value_of


def _plain_gradient(gradient: Gradient) -> Gradient:
    if not isinstance(gradient, Patch):
        return gradient and plain(gradient)
    shape, locate, values = gradient
    return Patch(value_of(shape), lambda array: plain(locate(array)), plain(values))


def _on_plain_sizes(backward: Backward, *seeds: Array | None) -> Sequence[Gradient]:
    with recorded_by(PinningRecorder()):
        return list(map(_plain_gradient, backward(*[seed and plain(seed) for seed in seeds])))


def make_plain(recorder: CommandRecorder, since: int) -> None:
    """It runs outside the recorder's scope. `since` is a serial from before the call."""
    for storage in recorder.allocated:
        storage.size = value_of(storage.size)
        mirror.make_plain(storage)
    waiting = list[Node]()
    for reference in recorder.scope.tensors:
        if (tensor := reference()) is not None:
            tensor._array = plain(tensor._array)
            waiting += tensor._origin[:1] if tensor._origin else ()
    seen = set[Node]()
    while waiting:
        node = waiting.pop()
        if node.serial > since and node.backward is not None and node not in seen:
            seen.add(node)
            node.backward = functools.partial(_on_plain_sizes, node.backward)
            waiting += [edge[0] for edge in node.edges if isinstance(edge, tuple)]
