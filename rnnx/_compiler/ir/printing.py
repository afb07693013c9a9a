"""Graphs and plans as text, for whoever works on the compiler."""

from __future__ import annotations

from collections.abc import Callable, Iterator

from rnnx._compiler.schedule.stage_builder import Compiled
from rnnx.backends.ir.expr import Expr, Program, walk
from rnnx.backends.ir.loop import Ref, Stage

_SIGNS = {"add": "+", "sub": "-", "mul": "*", "div": "/"}


def _attribute(value: object) -> str:
    """A record's fields by name, but for those that are not set."""
    if not hasattr(value, "_asdict"):
        return str(value)
    fields = {name: field for name, field in value._asdict().items() if field is not None and field is not False}
    return " ".join(_attribute(f) if hasattr(f, "_asdict") else f"{name}={f}" for name, f in fields.items())


def graph_text(outputs: Program) -> str:
    """A line for each node but the leaves, with its width."""
    names: dict[Expr, str] = {}
    lines: list[str] = []
    for node in walk(outputs):
        attribute = "" if node.attr is None else _attribute(node.attr)
        if node.args:
            names[node] = f"v{len(lines)}"
            arguments = ", ".join(names[a] for a in node.args)
            lines.append(f"{names[node]}[{node.width}] = {node.op}({arguments}) {attribute}".rstrip())
        else:
            names[node] = node.op + attribute
    return "\n".join([*lines, "return " + ", ".join(names[output] for output in outputs)])


def _stage_lines(stage: Stage, place: Callable[[Ref], str]) -> Iterator[str]:
    gates: list[str] = []
    for left, weight, column, count in stage.matmuls:
        gates += [f"g{len(gates) + k}" for k in range(count)]
        yield f"{', '.join(gates[-count:])} = {place(left)} @ weight{weight}[:, {column}:]"
    arguments, order = [*gates, *map(place, stage.loads)], walk(stage.program)
    uses = [*stage.program, *(a for node in order for a in node.args)]
    texts: dict[Expr, str] = {}
    for node in order:
        operands = [texts[a] for a in node.args]
        if node.op in ("arg", "const"):
            texts[node] = (
                arguments[node.attr] + "".join(f"[{x}]" for x in operands) if node.op == "arg" else f"{node.attr:g}"
            )
            continue
        texts[node] = (
            f"({f' {_SIGNS[node.op]} '.join(operands)})" if node.op in _SIGNS else f"{node.op}({', '.join(operands)})"
        )
        if uses.count(node) > 1:
            name = f"t{sum(text[0] == 't' and text[1:].isdigit() for text in texts.values())}"
            yield f"{name} = {texts[node]}"
            texts[node] = name
    for value, (target, add, reduction) in zip(stage.program, stage.stores, strict=True):
        yield f"{place(target)} {'+=' if add else '='} {f'{reduction} of ' if reduction else ''}{texts[value]}"


def loop_text(compiled: Compiled) -> str:
    """A place reads `slot.WHERE`, then `+column`, and in a nest its strides."""

    def place(ref: Ref) -> str:
        (kind, number), _ = compiled.slots[ref.slot]
        name = f"{kind}{number if isinstance(number, int) else ''}.{ref.at.name}"
        return name + (f"+{ref.column}" if ref.column else "") + (str(list(ref.strides)) if ref.strides else "")

    lines = []
    for stage in compiled.loop.stages:
        lines.append(f"for {' x '.join(map(str, stage.axes or [stage.units]))}:")
        lines += [f"    {line}" for line in _stage_lines(stage, place)]
    return "\n".join(lines)
