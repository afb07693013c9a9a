"""Hands a standard cell to its device's library, such as cuDNN, as one node of the autograd graph.

A layout is already what such libraries call packed sequences, so every mask and both directions go there too.
"""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from rnnx._compiler.standard import graph_of, recognise
from rnnx._compiler.trace import Trace, Untraceable
from rnnx._core import Tensor
from rnnx._core.autograd import record_many, wants_gradient
from rnnx._core.context import context, setting
from rnnx._core.creation import tensor, zeros
from rnnx._core.indexing import take
from rnnx._core.shapes import cat, narrowed, reshaped
from rnnx._engine import fused
from rnnx._engine.layout import Layout, no_masks
from rnnx.backends import cache
from rnnx.backends.array import Array, DType
from rnnx.backends.errors import DeviceError
from rnnx.backends.expr import Program
from rnnx.backends.layer import Layer, StandardCell
from rnnx.backends.protocol import Device

_objections: dict[str, str] = {}  # for each library and kind of cell; empty where it passed the trial


class Taken(NamedTuple):
    layer: Layer
    roles: tuple[str, ...]

    @property
    def path(self) -> str:
        return self.layer.path


def find(graph: Program, trace: Trace, layout: Layout) -> Taken | str:
    """The library's layer for this graph, or why there is none."""
    match = recognise(graph) if all(t.dtype == trace.dtype for t in trace.tensors) else None
    layer = trace.device.take_layer(match and match.cell, layout.steps, trace.dtype)
    if isinstance(layer, str):
        return layer
    assert match is not None
    return _objection(layer, trace.device, trace.dtype) or Taken(layer, match.roles)


def _run_live(taken: Taken, trace: Trace, x: Tensor, states: Sequence[Tensor | None]) -> list[Tensor]:
    device, shapes = trace.device, taken.layer.cell.shapes
    weights = {role: reshaped(t, shapes[role]) for role, t in zip(taken.roles, trace.tensors, strict=False)}
    given = [k for k, state in enumerate(states) if state is not None]
    inputs = [x, *(state for state in states if state is not None), *weights.values()]
    learns, roles = any(map(wants_gradient, weights.values())), taken.roles
    output, finals, library_backward = taken.layer.forward(
        device.whole(x._array),
        [None if state is None else device.whole(state._array) for state in states],
        {role: weight._array for role, weight in weights.items()},
        any(map(wants_gradient, inputs)),
    )

    def backward(of_output: Array | None, *of_finals: Array | None) -> list[Array | None]:
        seed = device.full(output.shape, 0, output.dtype) if of_output is None else device.whole(of_output)
        found = library_backward(seed, [g and device.whole(g) for g in of_finals], learns)
        return [found.x, *(found.states[k] for k in given), *map(found.weights.get, roles)]

    return record_many([output, *finals], inputs, backward)


def run(
    taken: Taken, trace: Trace, x: Tensor, layout: Layout, states: Sequence[Tensor | None]
) -> tuple[Tensor, list[Tensor]]:
    x = reshaped(x, (len(x), taken.layer.cell.inputs)).to(dtype=trace.dtype)
    if layout.whole:
        output, *finals = _run_live(taken, trace, x, states)
        return output, finals
    # Empty pieces come last. The library never sees them, and they hand their state on.
    live, empty = int(layout.steps.counts[0]), layout.steps.rows - int(layout.steps.counts[0])
    starts = [None if state is None else take(state, layout.given) for state in states]
    output, *finals = _run_live(taken, trace, x, [None if s is None else narrowed(s, 0, 0, live) for s in starts])
    for k, start in enumerate(starts):
        if empty:
            kept = zeros(empty, finals[k].shape[1], dtype=x.dtype, device=x.device) if start is None else start[live:]
            finals[k] = cat([finals[k], kept])
    return output, [take(final, layout.final) for final in finals]


def _trial(cell: StandardCell, device: Device, dtype: DType) -> float:
    """How far the library is from our own kernels, on a tiny ragged batch, forward and backward."""
    masks = no_masks(4, 3)
    layout = Layout(masks._replace(live=np.arange(4)[:, None] < [2, 4, 1]))
    layer, roles = device.take_layer(cell, layout.steps, dtype), tuple(cell.shapes)
    if isinstance(layer, str):
        raise DeviceError(layer)
    results = []
    for ours in (True, False):
        rng, trace = np.random.default_rng(0), Trace(layout.batch, dtype, device, int)
        shapes = [(layout.steps.total, cell.inputs), *((layout.batch, w) for w in cell.widths), *cell.shapes.values()]
        leaves = [tensor(rng.uniform(-1, 1, shape), dtype, device, requires_grad=True) for shape in shapes]
        x, states, trace.tensors = leaves[0], leaves[1 : -len(roles)], leaves[-len(roles) :]
        if ours:
            output, finals = fused.run(graph_of(cell, roles), trace, x, layout, states)
        else:
            output, finals = run(Taken(layer, roles), trace, x, layout, states)
        outputs = cat([t.reshape(-1) for t in (output, *finals)])
        outputs.backward(rng.uniform(-1, 1, outputs.shape))
        results.append([np.asarray(t) for t in (outputs, *(leaf.grad for leaf in leaves))])
    return float(np.max([np.linalg.norm(a - b) / np.linalg.norm(a) for a, b in zip(*results, strict=True)]))


def _objection(layer: Layer, device: Device, dtype: DType) -> str:
    """The first layer of each kind, on each card and version, goes on trial. The verdict is kept on disk."""
    cell = StandardCell(layer.cell.kind, 3, 5, 2 if layer.cell.projection else 0)
    key = f"{layer.identity}|{cell}|{dtype}"
    if key in _objections:
        return _objections[key]
    kept = cache.read("verdicts", key)
    try:
        with setting(context, "grad_enabled", True):
            error = float(kept) if kept else _trial(cell, device, dtype)
    except (DeviceError, Untraceable) as failure:  # not kept, since it may pass: a lack of memory, say
        objection = f"{layer.path} failed its first trial on this card: {failure}"
    else:
        if not kept:
            cache.write("verdicts", key, repr(error).encode())
        wrong = f"{layer.path} differs from rnnx's own kernels by {error:.1e} in a trial on this card"
        objection = "" if error <= layer.tolerance else wrong
    if objection:
        warnings.warn(f"{objection}. Layers of this kind run on rnnx's kernels instead.", stacklevel=2)
    _objections[key] = objection
    return objection
