"""Pointwise programs and time loops, run with NumPy's functions."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rnnx.backends.array import DType
from rnnx.backends.expr import Expr, Program, nodes
from rnnx.backends.functions import FUNCTIONS, REDUCTIONS
from rnnx.backends.loop import At, Loop, Ref, Steps


def evaluate(program: Program, inputs: Sequence[Any], dtype: DType) -> list[Any]:
    values: dict[Expr, Any] = {}
    for node in nodes(program):
        if node.op == "arg":
            values[node] = inputs[node.attr]
        elif node.op == "const":
            values[node] = dtype.type(node.attr)
        else:
            values[node] = np.asarray(FUNCTIONS[node.op].numpy(*[values[a] for a in node.args]), dtype)
    if len(program) == 1:
        return [values[program[0]]]
    # An input passed straight through must survive a write of an earlier output over it.
    return [np.array(values[node]) if node.op == "arg" else values[node] for node in program]


def run_loop(loop: Loop, steps: Steps, slots: Sequence[NDArray[Any]], weights: Sequence[NDArray[Any]]) -> None:
    first_rows = {at: steps.first_rows(at).tolist() for at in At}
    counts = steps.counts.tolist()
    dtype = slots[0].dtype

    def block(ref: Ref, t: int) -> NDArray[Any]:
        first = first_rows[ref.at][t]
        return slots[ref.slot][first : first + counts[t], ref.column : ref.column + ref.width]

    for t in reversed(range(len(steps))) if loop.backward else range(len(steps)):
        for stage in loop.stages:
            units, inputs = stage.units, []
            for left, weight, column, gates in stage.products:
                result = block(left, t) @ weights[weight][:, column : column + gates * units]
                inputs += [result[:, gate * units : (gate + 1) * units] for gate in range(gates)]
            inputs += [block(ref, t) for ref in stage.loads]
            for value, store in zip(evaluate(stage.program, inputs, dtype), stage.stores, strict=True):
                target = block(store.target, t)
                if store.reduce:
                    combine: Any = FUNCTIONS[REDUCTIONS[store.reduce][0]].numpy
                    combine.reduce(np.broadcast_to(value, (counts[t], units)), axis=1, keepdims=True, out=target)
                elif store.add:
                    target += value
                else:
                    target[...] = value
