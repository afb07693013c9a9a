"""The device's solvers for small matrices, and their gradients, which serve eagerly and in a cell alike."""

from __future__ import annotations

import functools
import math
from typing import Any, NamedTuple

import numpy as np

from rnnx._core import batch_rows, compute
from rnnx._core.autograd import record
from rnnx._core.context import traceable
from rnnx._core.tensor import Tensor
from rnnx._ops.arranging import tril, triu
from rnnx._ops.creation import eye
from rnnx._ops.function import BuiltInFunction
from rnnx._ops.pointwise import where
from rnnx._ops.shapes import narrowed, reshaped
from rnnx.backends.array import dense_strides
from rnnx.backends.ir.loop import At, Loop, Ref, Stage, Steps, Store
from rnnx.backends.ir.solver import Kind, Solver

TRANSPOSED: dict[Kind, Kind] = {"lu": "lu", "lower": "upper", "upper": "lower"}


@functools.lru_cache(maxsize=256)
def _loop_of(solver: Solver) -> Loop:
    """A loop of the one stage, whose rows each have one matrix."""
    shapes = enumerate(solver.operand_shapes)
    loads = tuple(Ref(slot, At.STEP, 0, math.prod(shape), dense_strides(shape)) for slot, shape in shapes)
    result = Ref(len(loads), At.STEP, 0, solver.width, (1,))
    stage = Stage(solver.width, (), loads, (), (Store(result),), (solver.width,), solver=solver)
    return Loop((stage,), tuple(ref.width for ref in (*loads, result)), backward=False)


@traceable
def solver_results(solver: Solver, *operands: Tensor) -> Tensor:
    """(..., size, size), and any right-hand sides that broadcast to those leading axes -> (..., solver.stride).

    It has no gradient.
    """
    first = operands[0]
    device, batch = first.device, first.shape[:-2]
    rows = math.prod(batch)
    results = device.empty((rows, solver.stride), first.dtype)
    if rows:
        stacks = [x._array.broadcast((*batch, *x.shape[-2:])) for x in operands]
        slots = [device.whole(compute.reshape(stack, (rows, stack.size // rows))) for stack in stacks]
        device.run_loop(_loop_of(solver), Steps(np.array([rows]), rows), [*slots, results], [])
    result = record(compute.reshape(results, (*batch, solver.stride)), operands, None)
    for x in operands:
        batch_rows.after_working_along(result, x, x.ndim - 2)
        batch_rows.after_working_along(result, x, x.ndim - 1)
    return result


class Results(NamedTuple):
    """What a solver found for each matrix, as in `Solver`. None of it has a gradient."""

    solver: Solver
    packed: Tensor

    def _field(self, start: int, *shape: int) -> Tensor:
        packed = self.packed
        return reshaped(narrowed(packed, packed.ndim - 1, start, math.prod(shape)), (*packed.shape[:-1], *shape))

    @property
    def x(self) -> Tensor:
        return self._field(0, self.solver.size, self.solver.columns)

    @property
    def info(self) -> Tensor:
        return self._field(self.solver.info)

    @property
    def determinant(self) -> Tensor:
        return self._field(self.solver.determinant)

    @property
    def pivots(self) -> Tensor:
        return self._field(self.solver.pivots, self.solver.size)


def run_solver(kind: Kind, a: Tensor, b: Tensor | None = None, unit_diagonal: bool = False) -> Results:
    size = a.shape[-1]
    columns = size if kind == "cholesky" else 0 if b is None else b.shape[-1]
    solver = Solver(kind, size, columns, unit_diagonal=unit_diagonal)
    return Results(solver, solver_results(solver, *([a, b] if b is not None and columns else [a])))


def identity_like(a: Tensor) -> Tensor:
    return eye(a.shape[-1], dtype=a.dtype, device=a.device)


# Each of these gives a gradient to a value that a solver has computed already, which is its first argument.


class Solution(BuiltInFunction):
    """Of A X = B, where all three have the same leading axes."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, a: Tensor, b: Tensor, solver: Solver) -> Tensor:
        ctx.x, ctx.a, ctx.solver = x, a, solver
        return x

    @staticmethod
    def backward(ctx: Any, g: Tensor) -> Any:
        kind, is_unit = ctx.solver.kind, ctx.solver.unit_diagonal
        of_b = run_solver(TRANSPOSED[kind], ctx.a.mT, g, is_unit).x
        if not ctx.needs_input_grad[1]:
            return None, None, of_b, None
        of_a = -(of_b @ ctx.x.mT)
        if kind != "lu":
            of_a = tril(of_a, -is_unit) if kind == "lower" else triu(of_a, +is_unit)
        return None, of_a, of_b, None


class Inverse(BuiltInFunction):
    @staticmethod
    def forward(ctx: Any, x: Tensor, a: Tensor) -> Tensor:
        ctx.x = x
        return x

    @staticmethod
    def backward(ctx: Any, g: Tensor) -> Any:
        return None, -(ctx.x.mT @ g @ ctx.x.mT)


class CholeskyFactor(BuiltInFunction):
    """The upper one, U. A's gradient is symmetric: inv(U) S inv(U).T, where S mirrors half of tril(U @ g.T)."""

    @staticmethod
    def forward(ctx: Any, upper: Tensor, a: Tensor) -> Tensor:
        ctx.upper = upper
        return upper

    @staticmethod
    def backward(ctx: Any, g: Tensor) -> Any:
        product = ctx.upper @ g.mT
        symmetric = 0.5 * (tril(product) + tril(product, -1).mT)
        half = run_solver("upper", ctx.upper, symmetric).x
        return None, run_solver("upper", ctx.upper, half.mT).x


def _transposed_inverse(a: Tensor) -> Tensor:
    return run_solver("lu", a.mT, identity_like(a)).x


class LogDeterminant(BuiltInFunction):
    @staticmethod
    def forward(ctx: Any, value: Tensor, a: Tensor) -> Tensor:
        ctx.a = a
        return value

    @staticmethod
    def backward(ctx: Any, g: Tensor) -> Any:
        return None, g[..., None, None] * _transposed_inverse(ctx.a)


class Determinant(BuiltInFunction):
    """As in PyTorch, a singular matrix gets a gradient of zero."""

    @staticmethod
    def forward(ctx: Any, value: Tensor, a: Tensor) -> Tensor:
        ctx.value, ctx.a = value, a
        return value

    @staticmethod
    def backward(ctx: Any, g: Tensor) -> Any:
        value = ctx.value[..., None, None]
        return None, where(value == 0, 0, g[..., None, None] * value * _transposed_inverse(ctx.a))
