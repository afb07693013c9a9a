"""Cells as ONNX nodes: LSTM, GRU or RNN where those can say it, and otherwise a Scan of the traced graph."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from rnnx import nn
from rnnx._compiler.frontend.trace import Trace
from rnnx._compiler.ir import ops
from rnnx._compiler.ir.graph import Graph as CellGraph
from rnnx._compiler.ir.node import Outputs
from rnnx._compiler.match.standard import Match, recognise
from rnnx._compiler.passes.decompose import decompose_composites
from rnnx._compiler.passes.hoist import hoist
from rnnx.interop._common import reordered
from rnnx.interop._onnx.graph import Graph, Leaves
from rnnx.interop._onnx.layers import NAMED, OPERATORS, Function, OnnxLSTMCell, onnx_module
from rnnx.nn._layers.activations import BY_NAME, resolve

_NATIVE = {nn.LSTMCell: "LSTM", OnnxLSTMCell: "LSTM", nn.GRUCell: "GRU", nn.RNNCell: "RNN"}
_LARGEST_EXPONENT = 88  # whose exp is a float32


class Flags(NamedTuple):
    live: str  # (steps, batch, 1): the steps within `lengths`
    lengths: str | None = None
    zero: str | None = None  # (steps, batch, 1): the live steps at which mask_zero clears the state


def _overflows(function: Function) -> bool:
    """onnxruntime's recurrent kernels take Softplus as log(1 + exp(x)). Its operator of that name is careful."""
    return function.name == "Softplus" and (function.clip is None or function.clip > _LARGEST_EXPONENT)


class Side(NamedTuple):
    """One direction of an LSTM, GRU or RNN node."""

    op: str
    attributes: dict[str, Any]  # those that the directions share
    functions: list[Function]
    weights: dict[str, NDArray[Any]]  # by the names, and in the shapes, of a built-in cell's


def _standard(match: Match, trace: Trace) -> Side:
    kind, found = match.cell.kind, match.weights(trace)
    op = {"lstm": "LSTM", "gru": "GRU"}.get(kind, "RNN")
    functions = [NAMED[kind]] if op == "RNN" else list(map(Function, OPERATORS[op].activations.values()))
    attributes = {"hidden_size": match.cell.hidden} | ({"linear_before_reset": 1} if op == "GRU" else {})
    weights = {f"weight_{side}": found[side].numpy().T for side in ("ih", "hh")}
    weights |= {role: found[role].numpy() for role in ("bias_ih", "bias_hh") if role in found}
    return Side(op, attributes, functions, weights)


def _extended(cell: Any) -> Side | None:
    """A built-in cell whose options ONNX has too, beyond the standard: peepholes, clipping and other activations."""
    op = _NATIVE.get(type(cell))
    if op is None or not cell._is_unchanged() or cell.layer_norm or cell.zoneout or getattr(cell, "proj_size", 0):
        return None
    named = {BY_NAME[name]: function for name, function in NAMED.items()}
    chosen = [resolve(getattr(cell, option, cell.activation)) for option in OPERATORS[op].activations]
    functions: list[Any] = [f if isinstance(f, Function) else named.get(f) for f in chosen]
    if None in functions or any(map(_overflows, functions)):
        return None
    clip = functions[0].clip
    if [f.clip for f in functions] != [clip, clip, None][: len(functions)]:
        return None
    shared = {"hidden_size": cell.hidden_size, "clip": clip}
    shared |= {"input_forget": int(getattr(cell, "input_forget", 0))} if op == "LSTM" else {}
    shared |= {"linear_before_reset": int(cell.reset_after)} if op == "GRU" else {}
    names = ["weight_ih", "weight_hh", "bias_ih", "bias_hh", *["weight_peephole"] * getattr(cell, "peephole", False)]
    weights = {name: parameter.numpy() for name in names if (parameter := getattr(cell, name)) is not None}
    return Side(op, shared, [dataclasses.replace(f, clip=None) for f in functions], weights)


def native_side(cell: Any, graph: Outputs, trace: Trace) -> Side | None:
    """None if only a Scan can say what the cell computes."""
    match = recognise(graph, trace)
    return _standard(match, trace) if match and not match.cell.projection else _extended(cell)


def native(
    g: Graph, cells: Sequence[Side], reverse: bool, x: str, starts: Sequence[Sequence[str]], flags: Flags
) -> tuple[str, list[list[str]]]:
    """One cell, or the two directions of a layer. Returns the joined outputs, and each cell's final states."""
    functions = [function for cell in cells for function in cell.functions]
    attributes = {name: value for name, value in cells[0].attributes.items() if value is not None}
    op, operator = cells[0].op, OPERATORS[cells[0].op]
    attributes["direction"] = "bidirectional" if len(cells) == 2 else "reverse" if reverse else "forward"
    attributes["activations"] = [function.name for function in functions]
    for kind in ("alpha", "beta"):
        if numbers := [float(getattr(f, kind)) for f in functions if getattr(f, kind) is not None]:
            attributes[f"activation_{kind}"] = numbers

    def stacked(*names: str, source: str = operator.own_gates, target: str = operator.gates) -> str:
        present = [cell.weights[name] for cell in cells for name in names if name in cell.weights]
        if not present:
            return ""
        absent = np.zeros_like(present[0])
        sides = [[reordered(cell.weights.get(name, absent), source, target) for name in names] for cell in cells]
        return g.constant([np.concatenate(parts) for parts in sides])

    firsts = [g("Concat", *(g("Unsqueeze", s, g.ints(0)) for s in own), axis=0) for own in zip(*starts, strict=True)]
    lengths = g.cast(flags.lengths, np.int32) if flags.lengths else ""
    inputs = [x, stacked("weight_ih"), stacked("weight_hh"), stacked("bias_ih", "bias_hh"), lengths, *firsts]
    inputs += filter(None, [stacked("weight_peephole", source="ifo", target="iof")])
    y, *lasts = g.several(op, inputs, 1 + len(firsts), **attributes)
    if flags.lengths:  # ONNX ends an empty row in zeros, where rnnx hands its state on
        filled = g("Unsqueeze", g.cast(flags.lengths, bool), g.ints(1))
        lasts = [g("Where", filled, last, first) for last, first in zip(lasts, firsts, strict=True)]
    y = g("Reshape", g("Transpose", y, perm=[0, 2, 1, 3]), g.ints(0, 0, len(cells) * attributes["hidden_size"]))
    return y, [[g("Gather", last, g.constant(side, np.int64)) for last in lasts] for side in range(len(cells))]


def scan(
    g: Graph, graph: Outputs, trace: Trace, leaves: Leaves, reverse: bool, starts: Sequence[str], flags: Flags
) -> tuple[str, list[str]]:
    """Returns the outputs and the final states. What needs no state is computed before the Scan, for all steps."""
    cell = hoist(decompose_composites(CellGraph(graph, trace.dtype)))
    hoisted = cell.prologue
    sequences = [*g.write(tuple(hoisted.values()), trace, leaves, flags.live), flags.live, *filter(None, [flags.zero])]
    body, zero = Graph(g.dtype, g), g.constant(0)
    olds, steps = ([body.name(stem) for _ in outer] for stem, outer in (("state", starts), ("step", sequences)))
    known: Leaves = {op: value for op, value in leaves.items() if isinstance(op, ops.State)}  # made of the context
    known |= {ops.State(index): old for index, old in enumerate(olds)}
    known |= dict(zip(hoisted, steps, strict=False))
    live, *cleared = steps[len(hoisted) :]
    news = body.write(cell.outputs, trace, known, olds[0])
    news = [body("Where", cleared[0], zero, new) for new in news] if cleared else news
    outputs = [*(body("Where", live, new, old) for new, old in zip(news, olds, strict=True))]
    outputs.append(body("Where", live, news[0], zero))
    kinds = [None] * (len(olds) + len(hoisted)) + [bool] * (1 + len(cleared))
    inputs = [body.described(name, None, kind) for name, kind in zip([*olds, *steps], kinds, strict=True)]
    made = onnx_module().helper.make_graph(
        body.nodes, g.name("cell"), inputs, [body.described(o, None) for o in outputs]
    )
    directions = {"scan_input_directions": [int(reverse)] * len(steps), "scan_output_directions": [int(reverse)]}
    *finals, y = g.several(
        "Scan", [*starts, *sequences], len(outputs), body=made, num_scan_inputs=len(steps), **directions
    )
    return y, finals
