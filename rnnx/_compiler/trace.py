"""Runs a cell's `forward` on symbolic tensors, and keeps the graph of what it did.

Whatever depends on neither the input nor the state is not symbolic, so it is simply computed, and captured.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NoReturn

import numpy as np

from rnnx._compiler import graph
from rnnx._compiler.symbolic import Symbolic, Untraceable
from rnnx._core import Tensor, random
from rnnx._core.context import context
from rnnx._core.convert import NUMBERS, broadcast_shapes, promote
from rnnx._core.pointwise import dtypes
from rnnx._core.pointwise import where as choose
from rnnx.backends.array import BOOL, INT64, DType, Shape
from rnnx.backends.expr import Expr, call, walk, where
from rnnx.backends.functions import FUNCTIONS, REDUCTIONS
from rnnx.backends.protocol import Device

MOST_PARTS = 32  # axes between the batch and the features are unrolled, up to this many entries

_ANY_KEY = random.Key()  # for a trace that is only looked at
_SMALL_INTEGER = 1 << 12  # sums and products of such numbers are exact in float32


def _moves_rows() -> NoReturn:
    raise Untraceable("it moves, reduces or indexes the batch axis")


def _middle(shape: Shape) -> Shape:
    if math.prod(shape[1:-1]) > MOST_PARTS:
        raise Untraceable(f"a tensor of shape {shape} has more than {MOST_PARTS} vectors to a row")
    if 0 in shape[1:]:
        raise Untraceable(f"a tensor of shape {shape} is empty")
    return shape[1:-1]


def _width(shape: Shape) -> int:
    return shape[-1] if len(shape) > 1 else 1


def _split(row: Expr, shape: Shape) -> Any:
    """A whole row as the parts of a tensor of `shape`."""
    if len(shape) == 2 and shape[1]:
        return row
    middle, width = _middle(shape), _width(shape)
    if not middle:
        return row
    return np.array([graph.columns(row, start, width) for start in range(0, row.width, width)]).reshape(middle)


def _each(function: Callable[..., Expr], *parts: Any) -> Any:
    if {*map(type, parts)} == {Expr}:
        return function(*parts)
    return np.frompyfunc(function, len(parts), 1)(*parts)


class Trace:
    """Has a method for each `@traceable` primitive. In a loop, booleans and integers are floats."""

    def __init__(
        self, batch: int, dtype: DType, device: Device, site_key: Callable[[int], random.Key] = _ANY_KEY.under
    ) -> None:
        self.batch, self.dtype, self.device = batch, dtype, device
        self.tensors: list[Tensor] = []
        self.scalars: list[float] = []
        self.noises: list[tuple[random.Key, bool]] = []  # a key, and whether the noise changes at each step
        self._site_key = site_key
        self._sites = itertools.count()
        self.failure: Untraceable | None = None  # which the cell's own code may have caught
        self._records = context.grad_enabled

    def check_open(self) -> None:
        if context.cell is not self:
            raise RuntimeError(
                "This tensor was kept from inside a fused cell, where it stood for every step at once and had no "
                "values. Make it a part of the cell's state, or keep it by setting an attribute of the cell."
            )

    def symbolic(self, parts: Any, shape: Shape, dtype: DType) -> Symbolic:
        self.check_open()
        if dtype.kind == "f" and dtype != self.dtype:
            raise Untraceable(f"it mixes {dtype} with {self.dtype}")
        if self._records and not context.grad_enabled and dtype.kind == "f":  # the cell has its own no_grad
            parts = _each(functools.partial(call, "detach"), parts)
        return Symbolic(self, parts, shape, dtype)

    def leaf(self, op: str, name: Hashable, shape: Shape, dtype: DType) -> Symbolic:
        return self.symbolic(_split(Expr(op, attr=name, width=math.prod(shape[1:])), shape), shape, dtype)

    def _capture(self, tensor: Tensor) -> int:
        for number, known in enumerate(self.tensors):
            if known is tensor:
                return number
        self.tensors.append(tensor)
        return len(self.tensors) - 1

    def parts(self, value: Any, rank: int) -> Any:
        """The nodes of any operand that broadcasts against symbolic tensors of `rank` axes."""
        if isinstance(value, Symbolic):
            return value._parts if len(value._shape) == rank else _moves_rows()
        if isinstance(value, NUMBERS):
            self.scalars.append(value.item() if isinstance(value, np.generic) else value)
            return Expr("scalar", attr=len(self.scalars) - 1)
        if rank > 2 and value.ndim == rank and len(value) == self.batch > 1 and math.prod(value.shape[1:-1]) > 1:
            raise Untraceable(f"it reads a whole sequence for each row, of shape {value.shape}, as attention does")
        shape = (*(1,) * (rank - value.ndim), *value.shape)
        op = "vector" if shape[0] == 1 else "rows"
        return _split(Expr(op, attr=self._capture(value), width=math.prod(shape[1:])), shape)

    def _full_parts(self, value: Tensor) -> Any:
        return self.parts(value, value.ndim) if value.shape[0] == self.batch else _moves_rows()

    def row(self, value: Tensor) -> Expr:
        """The node of a (batch, width) tensor, symbolic or not."""
        row: Expr = self._full_parts(value)
        return row

    def plain_pointwise(self, op: str, operands: Sequence[Any]) -> Symbolic | None:
        """A short way for most of what cells do, since they are traced at every call: arithmetic on (batch, width)
        floats, vectors of that width and Python numbers. None for anything else."""
        dtype, shape = self.dtype, None
        for x in operands:
            if type(x) is Symbolic:
                own = x._shape
                if x._trace is not self or x._dtype != dtype or len(own) != 2:
                    return None
            elif isinstance(x, Tensor):
                own = (self.batch, *x._array.shape)
                if x._array.dtype != dtype or x._array.storage.device is not self.device or len(own) != 2:
                    return None
            elif type(x) in (int, float):
                continue
            else:
                return None
            if own != (shape := shape or own):
                return None
        if (
            shape is None
            or FUNCTIONS[op].result == "bool"
            or context.cell is not self
            or self._records != context.grad_enabled
        ):
            return None
        args: Any = tuple([x._parts if type(x) is Symbolic else self.parts(x, 2) for x in operands])
        return Symbolic(self, Expr(op, args, None, shape[1]), shape, dtype)

    def pointwise(self, op: str, *operands: Any) -> Symbolic:
        shape = broadcast_shapes([x.shape for x in operands if not isinstance(x, NUMBERS)], op)
        if shape[0] != self.batch:
            _moves_rows()
        dtype, result = dtypes(op, operands)
        op = "or" if op == "add" and dtype == BOOL else op
        _middle(shape)
        combine = functools.partial(call, op)
        if dtype.kind == "i":
            combine = functools.partial(self._on_integers, op, dtype, [_is_integer(x) for x in operands])
        return self.symbolic(_each(combine, *(self.parts(x, len(shape)) for x in operands)), shape, result)

    def _may_be_large(self, integer: Expr) -> bool:
        def is_truth(node: Expr) -> bool:
            return node.op in FUNCTIONS and FUNCTIONS[node.op].result == "bool"

        leaves = [node for node in walk([integer], is_truth) if not node.args]
        return any(node.op != "scalar" or abs(self.scalars[node.attr]) > _SMALL_INTEGER for node in leaves)

    def _on_integers(self, op: str, dtype: DType, integers: Sequence[bool], *args: Expr) -> Expr:
        """Exact, before the loop, unless it needs the state. As floats, two large ones could cancel to a wrong one."""
        node = call(op, *args)
        if not _reads_state(node):
            return Expr("integer", args, graph.Integer(op, dtype), node.width)
        large = [a for a, is_integer in zip(args, integers, strict=True) if is_integer and self._may_be_large(a)]
        if op != "where" and len(large) > (0 if op in ("floor_divide", "remainder") else 1):
            raise Untraceable("it combines integers that depend on its state, and may be too large for a float")
        return node

    def as_integers(self, whole: Symbolic) -> Symbolic:
        """Floats that are known to be whole numbers."""
        return self.symbolic(whole._parts, whole.shape, INT64)

    def _folded(self, reduction: str, dtype: DType, x: Expr) -> Expr:
        node = graph.reduce(reduction, x)
        if dtype.kind != "i":
            return node
        return self._on_integers("maximum", dtype, [True, reduction == "sum"], node, node)

    def reshaped(self, x: Symbolic, shape: Shape) -> Symbolic:
        if shape[:1] != (self.batch,):
            _moves_rows()
        return x if shape == x.shape else self.symbolic(_split(x.row, shape), shape, x.dtype)

    def permuted(self, x: Symbolic, axes: Shape) -> Symbolic:
        if axes[0]:
            _moves_rows()
        shape = tuple(x.shape[axis] for axis in axes)
        if axes[-1] == x.ndim - 1:
            parts = x._parts
            if not isinstance(parts, Expr):
                parts = parts.transpose([axis - 1 for axis in axes[1:-1]])
            return self.symbolic(parts, shape, x.dtype)
        long_axes = [axis for axis in axes if x.shape[axis] > 1]
        if long_axes != sorted(long_axes):
            raise Untraceable("it swaps the feature axis with another")
        return self.reshaped(x, shape)

    def expanded(self, x: Symbolic, shape: Shape) -> Symbolic:
        if len(shape) != x.ndim or shape[0] != self.batch:
            _moves_rows()
        parts = _each(lambda part: graph.broadcast(part, _width(shape)), x._parts)
        return self.symbolic(np.broadcast_to(parts, _middle(shape)) if x.ndim > 2 else parts, shape, x.dtype)

    def narrowed(self, x: Symbolic, axis: int, start: int, count: int, step: int = 1) -> Symbolic:
        if (count, step) == (x.shape[axis], 1):
            return x
        if not axis:
            _moves_rows()
        if count and step == 1 and isinstance(x._parts, Expr):
            return self.symbolic(graph.columns(x._parts, start, count), (self.batch, count), x._dtype)
        shape, picked = (*x.shape[:axis], count, *x.shape[axis + 1 :]), range(start, start + count * step, step)
        _middle(shape)
        if axis < x.ndim - 1:
            return self.symbolic(np.take(np.asarray(x._parts), picked, axis - 1), shape, x.dtype)
        if step == 1 or count == 1:
            parts = _each(lambda part: graph.columns(part, start, count), x._parts)
        else:
            parts = _each(lambda part: self._picked(part, picked), x._parts)
        return self.symbolic(parts, shape, x.dtype)

    def _picked(self, row: Expr, columns: range) -> Expr:
        """Features that are not neighbours. A loop gets them from products with ones and zeros, and since a NaN or an
        infinity would spread through those, it passes as a code."""
        if not _reads_state(row):
            return Expr("pick", (row,), columns, len(columns))
        picker = Tensor._wrap(self.device.upload(np.equal.outer(range(row.width), columns).astype(self.dtype)))
        weight = graph.Weight(self._capture(picker))
        zero, plus, minus, infinity, nan = (self.parts(number, 2) for number in (0, 1, -1, math.inf, math.nan))
        finite = call("abs", row) < infinity
        codes = where(finite, zero, where(row > zero, plus, where(row < zero, minus, plus + plus)))
        value, code = (graph.product(left, weight, len(columns)) for left in (where(finite, row, zero), codes))
        code = call("detach", code)
        return where(call("eq", code, zero), value, where(code > plus, nan, code * infinity))

    def joined(self, axis: int, *tensors: Tensor) -> Symbolic:
        if not axis:
            _moves_rows()
        first, parts = tensors[0].shape, [self._full_parts(tensor) for tensor in tensors]
        shape = (*first[:axis], sum(tensor.shape[axis] for tensor in tensors), *first[axis + 1 :])
        _middle(shape)
        if axis < len(shape) - 1:
            whole = np.concatenate(parts, axis - 1)
        else:
            whole = _each(lambda *side_by_side: graph.concat(side_by_side), *parts)
        return self.symbolic(whole, shape, promote([tensor.dtype for tensor in tensors]))

    def _maximum_among_parts(self, x: Symbolic, axes: list[int]) -> Tensor:
        """Ties share the gradient equally, which they would not through maxima taken two at a time."""
        fixed = x.detach()
        largest = fixed.amax(axes, keepdim=True)
        ties = (fixed == largest) & (fixed.abs() < math.inf)
        count = ties.to(x.dtype).sum(axes, keepdim=True).clip(min=1)
        return largest + choose(ties, x - fixed, 0).sum(axes, keepdim=True) / count

    def reduced(self, x: Symbolic, reduction: str, axes: list[int]) -> Tensor:
        if 0 in axes:
            _moves_rows()
        if reduction == "max" and context.grad_enabled and x.dtype.kind == "f":
            several = any(x.shape[axis] > 1 for axis in axes if axis < x.ndim - 1)
            if several and math.prod(x.shape[axis] for axis in axes) > 2 and not _is_detached(x.row):
                return self._maximum_among_parts(x, axes)
        parts: Any = x._parts
        op = REDUCTIONS[reduction][0]
        pair = functools.partial(self._on_integers, op, x.dtype, [True, True])
        combine = np.frompyfunc(pair if x.dtype.kind == "i" else functools.partial(call, op), 2, 1)
        for axis in axes:
            if axis < x.ndim - 1:
                parts = combine.reduce(parts, axis - 1, keepdims=True)
            else:
                parts = _each(functools.partial(self._folded, reduction, x.dtype), parts)
        return self.symbolic(parts, tuple(1 if axis in axes else n for axis, n in enumerate(x.shape)), x.dtype)

    def _product(self, left: Expr, weight: Tensor) -> Expr:
        if left.op != "concat":
            return graph.product(left, graph.Weight(self._capture(weight)), weight.shape[1])
        # cat([x, h]) @ w is x @ w[:k] + h @ w[k:], of which the first leaves the loop.
        runs = [graph.concat(list(run)) for _, run in itertools.groupby(left.args, _reads_state)]
        terms = []
        for run, start in zip(runs, itertools.accumulate((run.width for run in runs), initial=0), strict=False):
            block = weight[start : start + run.width] if len(runs) > 1 else weight
            terms.append(graph.product(run, graph.Weight(self._capture(block)), weight.shape[1]))
        return functools.reduce(Expr.__add__, terms)

    def affine(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        if isinstance(x, Symbolic) and x.ndim == 1 and x.row.op == "input":
            raise ValueError(
                "This cell multiplies its input by a matrix, but gets one number to a step and row. The input must be "
                "(steps, batch, features): for a single sequence, add a batch axis with x[:, None]."
            )
        if isinstance(weight, Symbolic) or x.ndim < 2:
            _moves_rows()
        if isinstance(x, Symbolic):
            shape = (*x.shape[:-1], weight.shape[1])
            _middle(shape)
            result: Tensor = self.symbolic(_each(lambda part: self._product(part, weight), x._parts), shape, x.dtype)
        else:
            result = x @ weight
        return result if bias is None else result + bias

    def lookup(self, table: Tensor, ids: Symbolic, frozen: int | None) -> Symbolic:
        if isinstance(table, Symbolic) or ids.row.op != "input" or ids.dtype.kind != "i":
            raise Untraceable("it looks up ids that it computed itself")
        shape = (*ids.shape, table.shape[1])
        row = Expr("embed", (ids.row,), (self._capture(table), frozen), math.prod(shape[1:]))
        return self.symbolic(_split(row, shape), shape, table.dtype)

    def uniform(self, shape: Shape, dtype: DType, per_step: bool = True, of: Tensor | None = None) -> Tensor:
        key = self._site_key(next(self._sites))
        if of is not None and not isinstance(of, Symbolic):
            return random.noise(of.device, key, shape, dtype)
        self.noises.append((key, per_step))
        return self.leaf("noise", len(self.noises) - 1, shape, dtype)

    def side_effect(self, what: str) -> None:
        raise Untraceable(what)


def _is_detached(row: Expr) -> bool:
    return all(part.op == "detach" for part in (row.args if row.op == "concat" else [row]))


def _is_integer(operand: Any) -> bool:
    return isinstance(operand, (int, np.integer)) if isinstance(operand, NUMBERS) else operand.dtype.kind == "i"


@functools.lru_cache(maxsize=512)
def _reads_state(node: Expr) -> bool:
    return any(inner.op == "state" for inner in walk([node]))


def state_leaves(trace: Trace, widths: Sequence[int]) -> list[Tensor]:
    return [trace.leaf("state", k, (trace.batch, width), trace.dtype) for k, width in enumerate(widths)]
