"""What the cost model takes pointwise work to cost a thread."""

from __future__ import annotations

from rnnx.backends.ir.expr import Call, Program, nodes
from rnnx.backends.thresholds import gpu as thresholds

_ARITHMETIC = ("add", "sub", "mul", "neg", "where", "lt", "le", "eq", "ne")  # functions of about one instruction
_TWO_SPECIAL_FUNCTIONS = ("tanh", "sigmoid", "softplus")  # an exponential, and then a division or a logarithm


def instructions_for(function: str) -> int:
    if function in _ARITHMETIC:
        return 1
    return thresholds.FUNCTION_INSTRUCTIONS * (2 if function in _TWO_SPECIAL_FUNCTIONS else 1)


def instructions_per_element(program: Program) -> int:
    """With its loads."""
    return sum(instructions_for(node.function) if isinstance(node, Call) else 1 for node in nodes(program))
