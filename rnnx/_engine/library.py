"""Hands standard cells, one or a whole stack, to their device's library, such as cuDNN, once it has passed a trial."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from rnnx._compiler.frontend.symbolic import Untraceable
from rnnx._compiler.frontend.trace import Trace
from rnnx._compiler.frontend.tracing import Traced
from rnnx._compiler.match.standard import Match, graph_of, recognise
from rnnx._core import Tensor
from rnnx._core.context import context, setting
from rnnx._engine import fused, stacked
from rnnx._engine.layout import Layout, no_masks
from rnnx._engine.stacked import Results, States
from rnnx._ops.creation import tensor
from rnnx._ops.shapes import cat, reshaped
from rnnx.backends.array import DType
from rnnx.backends.device import Device
from rnnx.backends.errors import DeviceError
from rnnx.backends.ir.layer import Layer, Stack, StandardCell
from rnnx.backends.runtime import cache, precision, recording
from rnnx.backends.symbolic import derive, derive_object, value_of

_TRIAL_LENGTHS = ([2, 4, 1], [4, 4, 4])  # a library may take equal rows in a way of their own
_objections: dict[str, str] = {}  # for each library and kind of stack; empty where it passed the trial


class Taken(NamedTuple):
    layer: Layer
    cells: list[tuple[Match, Trace]]
    of_each_call: Any  # `layer`, or in a recording a symbol for each replay's

    @property
    def path(self) -> str:
        return self.layer.path

    def run(self, x: Tensor, layout: Layout, states: States) -> Results:
        """A state, given or final, is (cells, batch, width), or for one cell (batch, width)."""
        x = reshaped(x, (x.shape[0], self.layer.stack.first.inputs)).to(dtype=self.cells[0][1].dtype)
        weights = [match.weights(trace) for match, trace in self.cells]
        if len(weights) > 1:
            return stacked.in_one_call(self.of_each_call, weights, x, layout, states)
        given = [None if state is None else state.unsqueeze(0) for state in states]
        output, finals = stacked.in_one_call(self.of_each_call, weights, x, layout, given)
        return output, [final.squeeze(0) for final in finals]


def find(cells: Iterable[Traced | str], layout: Layout, directions: int = 1) -> Taken | str:
    """The library's layer for these cells, which are in the order of `Stack.cells`, or why there is none.

    No cell is asked for after one that is not standard, or that is only the reason why it has no trace.
    """
    matches = []
    for cell in cells:
        if isinstance(cell, str):
            return cell
        device, dtype, match = cell.trace.device, cell.trace.dtype, recognise(cell.graph, cell.trace)
        if match is None:
            return str(device.take_layer(None, value_of(layout.steps), dtype))
        matches.append((match, cell.trace))
    stack = Stack(matches[0][0].cell, len(matches) // directions, directions)
    if stack.cells != [match.cell for match, _ in matches]:
        return "its cells are not alike"
    with recording.unrecorded():
        layer = device.take_layer(stack, value_of(layout.steps), dtype)
    if isinstance(layer, str) or (objection := _objection(layer, device, dtype)):
        return layer if isinstance(layer, str) else objection
    of_each_call = derive_object(type(layer).with_steps, layer, layout.steps)
    derive(isinstance, of_each_call, str)  # which leaves a guard
    return Taken(layer, matches, of_each_call)


def _fused(cell: StandardCell, weights: dict[str, Tensor], x: Tensor, layout: Layout, states: States) -> Results:
    trace = Trace(layout.batch, x.dtype, x.device)
    trace.tensors = list(weights.values())
    return fused.run(graph_of(cell, x.dtype), trace, x, layout, states)


def _trial(stack: Stack, lengths: Sequence[int], device: Device, dtype: DType) -> float:
    """How far the library is from our own kernels on a tiny batch, forward and backward."""
    live = np.arange(max(lengths))[:, None] < lengths
    layout, rng = Layout(no_masks(*live.shape)._replace(live=live)), np.random.default_rng(0)
    layer = device.take_layer(stack, layout.steps, dtype)
    if isinstance(layer, str):
        raise DeviceError(layer)

    def leaf(*shape: int) -> Tensor:
        return tensor(rng.uniform(-1, 1, shape), dtype, device, requires_grad=True)

    x = leaf(layout.steps.total, stack.first.inputs)
    states = [leaf(len(stack.cells), layout.batch, width) for width in stack.first.widths]
    weights = [{role: leaf(*shape) for role, shape in cell.shapes.items()} for cell in stack.cells]
    leaves = [x, *states, *(weight for own in weights for weight in own.values())]
    for each in leaves:  # our side is the reference
        precision.keep_exact(each._array)

    def results(output: Tensor, finals: Sequence[Tensor]) -> list[np.ndarray]:
        for each in leaves:
            each.grad = None
        outputs = cat([t.reshape(-1) for t in (output, *finals)])
        outputs.backward(np.random.default_rng(1).uniform(-1, 1, outputs.shape))
        return [np.asarray(t) for t in (outputs, *(each.grad for each in leaves))]

    cells = [functools.partial(_fused, cell, own) for cell, own in zip(stack.cells, weights, strict=True)]
    ours = results(*stacked.cell_by_cell(cells, stack.directions, x, layout, states))
    theirs = results(*stacked.in_one_call(layer, weights, x, layout, states))
    return float(np.max([np.linalg.norm(a - b) / np.linalg.norm(a) for a, b in zip(ours, theirs, strict=True)]))


def _objection(layer: Layer, device: Device, dtype: DType) -> str:
    """The first stack of each kind, on each card and version, goes on trial. The verdict is kept on disk."""
    first, layers, directions = layer.stack
    stack = Stack(StandardCell(first.kind, 3, 5, 2 if first.projection else 0), min(layers, 2), directions)
    key = f"{layer.identity}|{stack}|{dtype}"
    if key in _objections:
        return _objections[key]
    kept = cache.read("verdicts", key)
    try:
        with setting(context, "grad_enabled", True), recording.unrecorded():
            error = float(kept or np.max([_trial(stack, lengths, device, dtype) for lengths in _TRIAL_LENGTHS]))
    except (DeviceError, Untraceable) as failure:  # not kept, since it may pass: a lack of memory, say
        objection = f"{layer.path} failed its first trial on this card: {failure}"
    else:
        if not kept:
            cache.write("verdicts", key, repr(error).encode())
        wrong = f"{layer.path} differs from rnnx's own kernels by {error:.1e} in a trial on this card"
        objection = "" if error <= layer.tolerance else wrong
    if objection:
        instead = "Such stacks run a cell at a time" if len(stack.cells) > 1 else "Such layers run on rnnx's kernels"
        warnings.warn(f"{objection}. {instead} instead.", stacklevel=2)
    _objections[key] = objection
    return objection
