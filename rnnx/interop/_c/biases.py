"""Adds up at export the constants that a stage would add at every step, such as an LSTM's two biases."""

from __future__ import annotations

import collections
import functools
import operator

import numpy as np
from numpy.typing import NDArray

from rnnx.backends.ir.expr import Arg, Call, Expr, arg, call, nodes
from rnnx.backends.ir.loop import At, Stage
from rnnx.interop._c.program import Constant, Program


def _is_sum(expr: Expr) -> bool:
    return isinstance(expr, Call) and expr.function == "add"


def with_biases_summed(stage: Stage, program: Program) -> Stage:
    """(a + bias0) + (b + bias1) becomes a + bias + b."""
    gates, loads = sum(matmul.gates for matmul in stage.matmuls), list(stage.loads)
    if not gates:
        return stage
    order = nodes(stage.program)
    readers = collections.Counter([*stage.program, *(operand for expr in order for operand in expr.operands)])

    def terms(total: Expr) -> list[Expr]:
        return [term for x in total.operands for term in (terms(x) if _is_sum(x) and readers[x] == 1 else [x])]

    def bias(term: Expr) -> NDArray[np.float32] | None:
        if not isinstance(term, Arg) or term.number < gates:
            return None
        ref = loads[term.number - gates]
        values = program.slots[ref.slot].values
        return values[ref.column : ref.column + ref.width] if ref.at is At.SHARED and values is not None else None

    new: dict[Expr, Expr] = {}
    for expr in order:
        added = terms(expr) if _is_sum(expr) else []
        biases = [values for term in added if (values := bias(term)) is not None]
        others = [new[term] for term in added if bias(term) is None]
        if len(biases) > 1 and len(others) > 1:
            loads.append(program.add_constant(Constant(functools.reduce(operator.add, biases))))
            new[expr] = functools.reduce(operator.add, others, arg(gates + len(loads) - 1))
        else:
            new[expr] = call(expr.function, *(new[x] for x in expr.operands)) if isinstance(expr, Call) else expr
    return stage._replace(loads=tuple(loads), program=tuple(new[output] for output in stage.program))
