"""A plan's loops as text. A buffer reads `slot.LAYOUT`, then `+column`, and in a nest its strides."""

from __future__ import annotations

from collections.abc import Callable, Iterator

from rnnx._compiler.ir.printing import leaf_name
from rnnx._compiler.schedule.buffers import Internal
from rnnx._compiler.schedule.plan import Plan
from rnnx._compiler.schedule.stage_builder import Scheduled
from rnnx.backends import debug
from rnnx.backends.ir.expr import Arg, Call, Const, Expr, nodes
from rnnx.backends.ir.loop import Ref, Stage

_SIGNS = {"add": "+", "sub": "-", "mul": "*", "div": "/"}


def _call_text(function: str, operands: list[str]) -> str:
    if function in _SIGNS:
        return f"({operands[0]} {_SIGNS[function]} {operands[1]})"
    return f"{function}({', '.join(operands)})"


def _stage_lines(stage: Stage, name_of: Callable[[Ref], str], weights: list[str]) -> Iterator[str]:
    if stage.solver:
        yield f"{name_of(stage.stores[0].target)} = {stage.solver.kind}({', '.join(map(name_of, stage.loads))})"
        return
    gates: list[str] = []
    for left, weight, column, count in stage.matmuls:
        gates += [f"g{len(gates) + k}" for k in range(count)]
        yield f"{', '.join(gates[-count:])} = {name_of(left)} @ {weights[weight]}[:, {column}:]"

    arguments = [*gates, *map(name_of, stage.loads)]
    uses = [*stage.program, *(operand for expr in nodes(stage.program) for operand in expr.operands)]
    texts: dict[Expr, str] = {}
    temporaries = 0
    for expr in nodes(stage.program):
        operands = [texts[operand] for operand in expr.operands]
        match expr:
            case Arg():
                texts[expr] = arguments[expr.number] + "".join(f"[{index}]" for index in operands)
            case Const():
                texts[expr] = f"{expr.value:g}"
            case Call() if uses.count(expr) > 1:
                texts[expr], temporaries = f"t{temporaries}", temporaries + 1
                yield f"{texts[expr]} = {_call_text(expr.function, operands)}"
            case Call():
                texts[expr] = _call_text(expr.function, operands)

    for value, (target, add, reduction) in zip(stage.program, stage.stores, strict=True):
        prefix = f"{reduction} of " if reduction else ""
        yield f"{name_of(target)} {'+=' if add else '='} {prefix}{texts[value]}"


def loop_text(scheduled: Scheduled) -> str:
    def name_of(ref: Ref) -> str:
        slot, _ = scheduled.slots[ref.slot]
        if isinstance(slot, Internal):
            name = slot.kind + (str(slot.which) if isinstance(slot.which, int) else "")
        else:
            name = leaf_name(slot)
        column = f"+{ref.column}" if ref.column else ""
        return f"{name}.{ref.at.name}{column}{list(ref.strides) if ref.strides else ''}"

    weights = [f"weight{weight.tensor}{'.T' * weight.transposed}" for weight in scheduled.weights]
    lines = []
    for stage in scheduled.loop.stages:
        lines.append(f"for {' x '.join(map(str, stage.axes or [stage.units]))}:")
        lines += [f"    {line}" for line in _stage_lines(stage, name_of, weights)]
    return "\n".join(lines)


def report(planned: Plan) -> None:
    for name, scheduled in zip(("forward", "backward", "recompute"), planned.loops, strict=False):
        debug.report("plan", f"{name} loop", loop_text(scheduled))
