"""Recognises the standard cells, which a library or a file format may have built in, by what they compute."""

from __future__ import annotations

import functools
import itertools
from typing import NamedTuple

from rnnx._compiler import graph
from rnnx.backends.expr import Expr, Program, call, nodes
from rnnx.backends.layer import GATES, StandardCell


class Match(NamedTuple):
    cell: StandardCell
    roles: tuple[str, ...]  # of each captured tensor, as in StandardCell.shapes


def graph_of(cell: StandardCell, roles: tuple[str, ...]) -> Program:
    """The new states, as a trace of the built-in cell has them. Equal graphs are one object."""
    shapes, hidden = cell.shapes, cell.hidden

    def project(value: Expr, role: str) -> Expr:
        result = graph.product(value, graph.Weight(roles.index(role)), shapes[role][1])
        if f"bias_{role}" in roles:
            result += Expr("vector", attr=roles.index(f"bias_{role}"), width=result.width)
        return result

    def gates(value: Expr) -> list[Expr]:
        return [graph.columns(value, start, hidden) for start in range(0, value.width, hidden)]

    h, *rest = (Expr("state", attr=k, width=width) for k, width in enumerate(cell.widths))
    of_input, of_state = project(Expr("input", width=cell.inputs), "ih"), project(h, "hh")
    if cell.kind == "lstm":
        i, f, g, o = gates(of_input + of_state)
        c = call("sigmoid", f) * rest[0] + call("sigmoid", i) * call("tanh", g)
        h = call("sigmoid", o) * call("tanh", c)
        return project(h, "hr") if cell.projection else h, c
    if cell.kind == "gru":
        (x_r, x_z, x_n), (h_r, h_z, h_n) = gates(of_input), gates(of_state)
        n = call("tanh", x_n + call("sigmoid", x_r + h_r) * h_n)
        return (n + call("sigmoid", x_z + h_z) * (h - n),)
    return (call(cell.kind, of_input + of_state),)


@functools.lru_cache(maxsize=512)
def recognise(outputs: Program) -> Match | None:
    inputs = next((node.width for node in nodes(outputs) if node.op == "input"), 0)
    cells = [StandardCell(kind, inputs, outputs[-1].width) for kind in GATES]
    cells.append(StandardCell("lstm", inputs, outputs[-1].width, outputs[0].width))
    for cell, absent in itertools.product(cells, [(), ("bias_ih",), ("bias_hh",), ("bias_ih", "bias_hh")]):
        roles = tuple(role for role in cell.shapes if role not in absent)
        if graph_of(cell, roles) == outputs:
            return Match(cell, roles)
    return None
