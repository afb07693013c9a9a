"""The standard cells, which a library or a file format may have built in, and how one is known by what it computes.

`_equations` is their one definition. To recognise a cell, its gates are guessed from its graph, put through those
equations, and the result is compared with the graph as a polynomial. So a wrong guess is only ever refused.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, TypeVar

from rnnx._compiler.frontend.trace import Trace
from rnnx._compiler.ir import build, ops
from rnnx._compiler.ir.node import Node, Outputs
from rnnx._compiler.match.polynomial import (
    ACTIVATIONS,
    Factor,
    NoPolynomialError,
    Polynomial,
    Term,
    activate,
    polynomial,
)
from rnnx._core import Tensor
from rnnx._ops.creation import zeros
from rnnx._ops.shapes import cat, narrowed, reshaped
from rnnx.backends.array import DType
from rnnx.backends.ir.expr import Expr, arg, call, walk
from rnnx.backends.ir.layer import ACTIVATIONS_OF, GATES, Kind, StandardCell
from rnnx.backends.thresholds import compiler as thresholds

_INPUT, _H, _C = (Polynomial.of(factor) for factor in (Factor("input"), Factor("state", 0), Factor("state", 1)))

Value = TypeVar("Value", Expr, Polynomial)


def _equations(
    kind: Kind, gates: Sequence[tuple[Value, Value]], states: Sequence[Value], apply: Callable[[str, Value], Value]
) -> list[Value]:
    """The new states, before any projection. A gate is the input's matmul and the state's, each with its bias."""
    totals = [of_input + of_state for of_input, of_state in gates]
    if kind == "lstm":
        i, f, g, o = map(apply, ACTIVATIONS_OF[kind], totals)
        c = f * states[1] + i * g
        return [o * apply("tanh", c), c]
    if kind == "gru":
        r, z = (apply("sigmoid", total) for total in totals[:2])
        n = apply("tanh", gates[2][0] + r * gates[2][1])
        return [n + z * (states[0] - n)]
    return [apply(kind, totals[0])]


def graph_of(cell: StandardCell, dtype: DType) -> Outputs:
    """The new states, for a trace that has captured the weights in the order of `cell.shapes`."""
    roles, hidden = list(cell.shapes), cell.hidden

    def project(value: Node, role: str) -> Node:
        weight = Node(ops.Weight(roles.index(role)), (), cell.shapes[role], dtype)
        return build.matmul(value, weight, cell.shapes[role])

    def gates(value: Node, role: str) -> list[Node]:
        bias = Node(ops.Shared(roles.index(f"bias_{role}")), (), cell.shapes[f"bias_{role}"], dtype)
        total = build.add(project(value, role), bias)
        return [build.columns(total, start, hidden) for start in range(0, total.width, hidden)]

    x = Node(ops.Input(), (), (cell.inputs,), dtype)
    states = [Node(ops.State(index), (), (width,), dtype) for index, width in enumerate(cell.widths)]
    arguments = [*gates(x, "ih"), *gates(states[0], "hh"), *states]
    count = GATES[cell.kind]
    sides = [(arg(gate), arg(count + gate)) for gate in range(count)]
    equations = _equations(cell.kind, sides, [arg(2 * count + index) for index in range(len(states))], call)
    h, *rest = build.inline(tuple(equations), arguments, dtype)
    return (project(h, "hr") if cell.projection else h, *rest)


class Block(NamedTuple):
    """A multiple of one gate's worth of a captured tensor's columns."""

    tensor: int
    column: int
    coefficient: int = 1


class Match(NamedTuple):
    cell: StandardCell
    blocks: dict[str, list[list[Block]]]  # for each role that the cell has and each gate, those that add up to it

    def weights(self, trace: Trace) -> dict[str, Tensor]:
        """By role. A tensor that already has the gates in order is not copied."""
        return {role: _assembled(trace, self.cell.shapes[role], gates) for role, gates in self.blocks.items()}


def _assembled(trace: Trace, shape: tuple[int, ...], gates: list[list[Block]]) -> Tensor:
    width = shape[-1] // len(gates)

    def captured(number: int) -> Tensor:
        tensor = trace.tensors[number]
        return tensor if tensor.ndim == len(shape) else reshaped(tensor, (tensor._array.size,))

    def total(blocks: list[Block]) -> Tensor:
        terms = []
        for tensor, column, coefficient in blocks:
            columns = narrowed(captured(tensor), len(shape) - 1, column, width)
            terms.append(columns if coefficient == 1 else coefficient * columns)
        return sum(terms[1:], terms[0]) if terms else zeros(width, dtype=trace.dtype, device=trace.device)

    first = next(block.tensor for blocks in gates for block in blocks)
    if gates == [[Block(first, column)] for column in range(0, shape[-1], width)] and captured(first).shape == shape:
        return captured(first)
    return cat([total(blocks) for blocks in gates], -1)


def _role(factor: Factor) -> str | None:
    if factor.kind == "matmul":
        return "ih" if factor.argument == _INPUT else "hh" if factor.argument == _H else None
    return "bias" if factor.kind == "bias" else None


class _Gate(NamedTuple):
    """What an activation is applied to, less any factor that is itself an activation."""

    activation: str
    terms: dict[str, list[tuple[Factor, int]]]  # by role

    def side(self, role: str) -> Polynomial:
        both = [*self.terms[role], *self.terms[f"bias_{role}"]]
        return Polynomial.sum((frozenset([factor]), coefficient) for factor, coefficient in both)

    def negated(self) -> _Gate:
        return _Gate(self.activation, {role: [(f, -c) for f, c in terms] for role, terms in self.terms.items()})


def _gate(op: str, terms: frozenset[Term], state_biases: set[int]) -> _Gate | None:
    found: dict[str, list[tuple[Factor, int]]] = {"ih": [], "bias_ih": [], "hh": [], "bias_hh": []}
    for factors, coefficient in terms:
        plain = [factor for factor in factors if factor.kind not in ACTIVATIONS]
        role = _role(plain[0]) if len(plain) == 1 else None
        if role is None:
            return None
        if role == "bias":
            role = "bias_hh" if plain[0].number in state_biases else "bias_ih"
        found[role].append((plain[0], coefficient))
    return _Gate(op, found) if found["ih"] and found["hh"] else None


def _gates(new: Sequence[Polynomial]) -> list[_Gate]:
    factors = {factor for state in new for factor in state.nested_factors()}
    applied = [
        (factor.kind, factor.argument.terms) for factor in factors if factor.kind in ACTIVATIONS and factor.argument
    ]
    # Only under a GRU's reset gate does a bias's side matter. Elsewhere, two biases are kept apart to save their sum.
    products = [product for _, terms in applied for product, _ in terms if len(product) > 1]
    state_biases = {factor.number for product in products for factor in product if factor.kind == "bias"}
    biases = sorted({factor.number for factor in factors if factor.kind == "bias"})
    if len(new) > 1 or len(applied) == 1:
        state_biases = set(biases[1::2])
    return [gate for op, terms in applied if (gate := _gate(op, terms, state_biases))]


def _guesses(kind: Kind, gates: Sequence[_Gate]) -> Iterator[tuple[_Gate, ...]]:
    """Every order that suits the activations. A sigmoid may stand for one minus itself."""
    for order in itertools.permutations(gates) if len(gates) == GATES[kind] else ():
        if tuple(gate.activation for gate in order) == ACTIVATIONS_OF[kind]:
            yield from itertools.product(
                *([gate, gate.negated()] if gate.activation == "sigmoid" else [gate] for gate in order)
            )


def _blocks(gates: Sequence[_Gate]) -> dict[str, list[list[Block]]]:
    blocks = {
        role: [sorted(Block(f.number, f.column, coefficient) for f, coefficient in gate.terms[role]) for gate in gates]
        for role in gates[0].terms
    }
    return {role: each for role, each in blocks.items() if any(each)}


def _match(outputs: Outputs, ones: frozenset[int]) -> Match | None:
    h, *rest = outputs
    projection = ops.weight_of(h) if len(outputs) == 2 else None
    unprojected = h.operands[0] if projection else h
    if unprojected.width != outputs[-1].width:
        return None
    new = [polynomial(node, ones) for node in (unprojected, *rest)]
    gates = _gates(new)
    for kind in GATES:
        for guess in _guesses(kind, gates):
            if _equations(kind, [(gate.side("ih"), gate.side("hh")) for gate in guess], [_H, _C], activate) == new:
                inputs = next(node.width for node in walk(outputs) if isinstance(node.op, ops.Input))
                cell = StandardCell(kind, inputs, unprojected.width, h.width if projection else 0)
                return Match(cell, _blocks(guess) | ({"hr": [[Block(projection.tensor, 0)]]} if projection else {}))
    return None


@functools.lru_cache(maxsize=512)
def _recognise(outputs: Outputs, ones: frozenset[int]) -> Match | None:
    try:
        return _match(outputs, ones) if len(walk(outputs)) <= thresholds.MAX_STANDARD_CELL_NODES else None
    except NoPolynomialError:
        return None


def recognise(outputs: Outputs, trace: Trace) -> Match | None:
    """The standard cell whose new states are `outputs`, if there is one."""
    if any(tensor.dtype != trace.dtype for tensor in trace.tensors):
        return None
    return _recognise(outputs, frozenset(number for number, value in enumerate(trace.scalars) if value == 1))
