"""A graph as text, after the manner of JAX's `make_jaxpr`."""

from __future__ import annotations

import dataclasses
import itertools
import re
import string
import textwrap
from collections.abc import Callable, Iterator, Sequence

from rnnx._compiler.ir import ops
from rnnx._compiler.ir.graph import Graph, source_of
from rnnx._compiler.ir.lowered_ops import Nest, Read, Statement
from rnnx._compiler.ir.node import Node, Operation
from rnnx._compiler.ir.views import View
from rnnx.backends.ir.expr import walk

_DTYPES = {"bool": "bool", "int32": "i32", "int64": "i64", "float32": "f32", "float64": "f64"}


def _fresh_names() -> Iterator[str]:
    for length in itertools.count(1):
        yield from map("".join, itertools.product(string.ascii_lowercase, repeat=length))


def _type_of(node: Node) -> str:
    return f"{_DTYPES.get(node.dtype.name, node.dtype.name)}[{','.join(map(str, node.shape))}]"


def _value_text(value: object) -> str:
    if isinstance(value, View):
        axes = ",".join(f"{size}:{stride}" for size, stride in zip(value.sizes, value.strides, strict=True))
        return f"({axes})" + (f"+{value.start}" if value.start else "")
    return str(value)


def _kind_of(op: Operation) -> str:
    return re.sub(r"(?<!^)(?=[A-Z])", "_", type(op).__name__).lower()


def leaf_name(op: Operation) -> str:
    """Such as `state0`."""
    if isinstance(op, ops.Constant):
        return f"{op.value:g}"
    values = [getattr(op, field.name) for field in dataclasses.fields(op)]
    return _kind_of(op) + "".join(str(x) if isinstance(x, int) else f"_{x}" for x in values if x is not None)


def _operation_text(op: Operation) -> str:
    """A view is written as size:stride for each axis."""
    match op:
        case ops.Pointwise(function):
            return function
        case ops.Contract(sizes, left, right, result):
            letters = {axis: "ijklmnopqrstuvwxyzabcdefgh"[axis] for axis, size in enumerate(sizes) if size > 1}
            a, b, c = ("".join(letters.get(axis, "") for axis in axes) for axes in (left, right, result))
            return f"contract[{a},{b}->{c}]"
        case ops.Convolution(_, groups, _, _, windows):
            return f"convolution[taps={'x'.join(str(window.taps) for window in windows)} groups={groups}]"
        case ops.Checked() | Nest():
            return _kind_of(op)
    fields = {field.name: getattr(op, field.name) for field in dataclasses.fields(op)}
    shown = [f"{name}={_value_text(x)}" for name, x in fields.items() if x is not None and x is not False]
    return _kind_of(op) + (f"[{' '.join(shown)}]" if shown else "")


def node_text(node: Node) -> str:
    """One node, with the types of its operands."""
    return " ".join([_type_of(node), "=", _operation_text(node.op), *map(_type_of, node.operands)])


def _statement_text(statement: Statement, name_of: Callable[[Node], str]) -> str:
    texts: dict[Node, str] = {}
    for node in walk([statement.term]):
        operands = ", ".join(texts[operand] for operand in node.operands)
        if isinstance(node.op, Read):
            texts[node] = name_of(node.op.source) + _value_text(node.op.view) + (f"[{operands}]" if operands else "")
        else:
            texts[node] = f"{_operation_text(node.op)}({operands})" if operands else leaf_name(node.op)
        texts[node] = textwrap.shorten(texts[node], 400, placeholder=" ...")  # a term may share its parts many times
    return f"{_value_text(statement.into)} {statement.reduction or ''}= {texts[statement.term]}"


def _function_text(results: Sequence[tuple[str, Node]]) -> str:
    """Each result has a label, which may be empty."""
    fresh, names = _fresh_names(), dict[Node, str]()
    parameters, lines = [], []
    for node in walk(node for _, node in results):
        if isinstance(node.op, ops.Leaf):
            names[node] = leaf_name(node.op)
            if not isinstance(node.op, ops.Constant):
                parameters.append(f"{names[node]}:{_type_of(node)}")
            continue
        names[node] = next(fresh)
        operands = [names[operand] for operand in node.operands]
        lines.append(" ".join([f"    {names[node]}:{_type_of(node)} =", _operation_text(node.op), *operands]))
        if isinstance(node.op, Nest):
            lines += [f"        {_statement_text(each, names.__getitem__)}" for each in node.op.statements]
    head = textwrap.fill(f"{{ lambda {' '.join(parameters)}. let", 110, subsequent_indent=" " * 9)
    returned = ", ".join(f"{label}={names[node]}" if label else names[node] for label, node in results)
    return "\n".join([head, *lines, f"  in ({returned}) }}"])


def graph_text(graph: Graph) -> str:
    """The prologue, if there is one, and then the step, with its gradients if it has them."""
    results = [("", output) for output in graph.outputs]
    results += [(f"d_state{index}", gradient) for index, gradient in enumerate(graph.state_gradients)]
    for gradient in graph.gradients:
        weight, source = ops.weight_of(gradient.of), source_of(gradient.of)
        assert source is not None
        results.append((f"d_{leaf_name(weight)}_result" if weight else f"d_{leaf_name(source)}", gradient.value))
    step = _function_text(results)
    if not graph.prologue:
        return step
    prologue = _function_text([(leaf_name(leaf), value) for leaf, value in graph.prologue.items()])
    return f"prologue {prologue}\nstep {step}"
