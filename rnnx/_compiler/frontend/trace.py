"""Runs a cell's `forward` on symbolic tensors, and keeps the graph of what it did."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any

from rnnx._compiler.frontend import custom
from rnnx._compiler.frontend.captures import Captures, refuse_mixing_rows
from rnnx._compiler.frontend.contractions import times_matrix
from rnnx._compiler.frontend.integers import Integers, is_integer
from rnnx._compiler.frontend.linearity import has_linear_backward
from rnnx._compiler.frontend.row_sums import RowSum
from rnnx._compiler.frontend.symbolic import Symbolic, Untraceable
from rnnx._compiler.ir import build, ops
from rnnx._compiler.ir.composites import BadId
from rnnx._compiler.ir.node import Node
from rnnx._compiler.ir.views import View
from rnnx._compiler.passes.hoist import needs_loop
from rnnx._core import Tensor
from rnnx._core.context import context
from rnnx._core.convert import NUMBERS, broadcast_shapes, promote
from rnnx._ops.function import FunctionContext
from rnnx._ops.ids import as_ids
from rnnx._ops.indexing import TOKEN_RULE, either_end
from rnnx._ops.pointwise import dtypes
from rnnx._ops.pointwise import where as choose
from rnnx._ops.windows import Window
from rnnx.backends.array import BOOL, INT64, Array, Shape
from rnnx.backends.ir.expr import walk
from rnnx.backends.ir.functions import FUNCTIONS
from rnnx.backends.ir.loop import Table
from rnnx.backends.ir.solver import Solver
from rnnx.backends.runtime.ids import Bounds

_MAX_EXACT_INDEX = 1 << 24  # in float32
_POINTWISE = {function: ops.Pointwise(function) for function in FUNCTIONS}


class Trace(Captures):
    """Has a method for each `@traceable` function of `rnnx._ops`, under the same name.

    A method gets the node of a symbolic tensor as `x._node`. For one that may be a plain tensor or a number, it takes
    `operand`, which may stay one element, or `broadcast`, which never does. It wraps its result with `symbolic`.
    """

    can_raise = False  # in the engine's loops, and not in an exported graph

    @functools.cached_property
    def _checks(self) -> dict[Node, Bounds]:
        return {}

    @functools.cached_property
    def _axis_sizes(self) -> dict[Node, int]:
        """Of the nodes that are known to be indices along an axis."""
        return {}

    @functools.cached_property
    def integers(self) -> Integers:
        return Integers(self.scalars, self.tensors)

    @functools.cached_property
    def _function_numbers(self) -> itertools.count[int]:
        return itertools.count()

    def plain_pointwise(self, op: str, operands: Sequence[Any]) -> Symbolic | None:
        """The fast path for most of what cells do, since they are traced at every call: arithmetic on (batch, width)
        floats, vectors of that width and Python numbers. None for anything else."""
        dtype, shape = self.dtype, None
        for x in operands:
            if type(x) is Symbolic:
                own = x._shape
                if x._trace is not self or x._dtype != dtype or len(own) != 2 or x._axis or own[0] != self.batch:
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
            or self.records_gradients != context.grad_enabled
        ):
            return None
        nodes = tuple([x._node if type(x) is Symbolic else self._leaf_of(x) for x in operands])
        return Symbolic(self, Node(_POINTWISE[op], nodes, shape[1:], dtype), shape, dtype)

    def _leaf_of(self, value: Any) -> Node:
        return self.shared(value) if isinstance(value, Tensor) else self.scalar(value)

    def pointwise(self, op: str, *operands: Any) -> Symbolic:
        shape = broadcast_shapes([x.shape for x in operands if not isinstance(x, NUMBERS)], op)
        axis = self.batch_axis(len(shape), *operands)
        dtype, result = dtypes(op, operands)
        op = "or" if op == "add" and dtype == BOOL else op
        nodes = tuple([self.operand(x, shape, axis) for x in operands])
        is_one_number = all(node.width == 1 for node in nodes)
        node = Node(_POINTWISE[op], nodes, () if is_one_number else self.sizes(shape, axis), result)
        if dtype.kind == "i":
            integers = [node for node, x in zip(nodes, operands, strict=True) if is_integer(x)]
            node = self.integers.exact(node, op, dtype, integers)
        return self.symbolic(node, shape, result, axis)

    def summed_product(self, a: Tensor, b: Tensor, axes: Sequence[int]) -> Tensor:
        """`(a * b).sum(axes)`, as one contraction if it is of floats within each row."""
        if isinstance(b, RowSum):
            return (a * b).sum(list(axes))
        shape = broadcast_shapes([a.shape, b.shape], "A contraction")
        batch_axis = self.batch_axis(len(shape), a, b)
        sizes = self.sizes(shape, batch_axis)
        is_within_rows = self.batch == 1 or batch_axis not in axes
        are_floats = a.dtype == b.dtype == self.dtype
        if not (is_within_rows and are_floats and all(sizes) and any(sizes[axis] > 1 for axis in axes)):
            return (a * b).sum(list(axes))
        (left, left_sizes), (right, right_sizes) = (self.unbroadcast(x, len(shape), batch_axis) for x in (a, b))
        kept = [axis for axis in range(len(shape)) if axis not in axes]
        op = ops.Contract(
            sizes,
            left=tuple(axis for axis, size in enumerate(left_sizes) if size > 1),
            right=tuple(axis for axis, size in enumerate(right_sizes) if size > 1),
            result=tuple(axis for axis in kept if sizes[axis] > 1),
        )
        node = build.contract(op, left, right, self.dtype)
        result_axis = kept.index(batch_axis) if batch_axis in kept else 0
        return self.symbolic(node, tuple(shape[axis] for axis in kept), self.dtype, result_axis)

    def indices_along(self, like: Symbolic, axis: int) -> Symbolic:
        """Each element's index along an axis, as a float."""
        self.check_not_batch_axis(axis, like._axis)
        sizes = like._sizes
        view = View.repeating(sizes, [a for a in range(len(sizes)) if a != axis])
        iota = Node(ops.Iota(), (), (sizes[axis],), self.dtype)
        return self.symbolic(build.view(iota, view), like.shape, self.dtype, like._axis)

    def as_indices(self, x: Symbolic, size: int) -> Symbolic:
        """Floats that are known to be indices along an axis of this size."""
        self.integers.bounds[x._node] = size - 1
        self._axis_sizes[x._node] = size
        return self.symbolic(x._node, x.shape, INT64, x._axis)

    def _are_indices(self, ids: Node, size: int) -> bool:
        """Whether they cannot leave an axis of this size, as those of `argmax` and `topk` cannot."""
        while ids not in self._axis_sizes and build.view_of(ids) is not None:
            ids = ids.operands[0]
        return self._axis_sizes.get(ids, math.inf) <= size

    def _check(self, ids: Node, bounds: Bounds) -> None:
        if not self.can_raise or self._are_indices(ids, bounds.size):
            return
        if self.in_backward and any(isinstance(node.op, ops.Cotangent) for node in walk([ids])):
            raise Untraceable("a Function's backward computes ids or chances from a gradient")
        operands = (ids, self.scalar(bounds.low), self.scalar(bounds.size))
        self._checks[Node(BadId(), operands, (), ids.dtype)] = bounds

    def check_ids(self, ids: Symbolic, bounds: Bounds) -> None:
        self._check(ids._node, bounds)

    def require(self, holds: Symbolic, rule: str) -> None:
        self._check(build.reduce("sum", build.pointwise("eq", holds._node, 0)), Bounds(rule, 1))

    def with_checks(self, results: Sequence[Tensor]) -> Sequence[Tensor]:
        """A step's results, of which the first now carries the checks that the step has made."""
        if not self._checks:
            return results
        first, *others = results
        output = self.row(first)
        node = Node(ops.Checked(tuple(self._checks.values())), (output, *self._checks), output.shape, output.dtype)
        return [Symbolic(self, node, first.shape, first.dtype), *others]

    def wrapped_indices(self, ids: Symbolic, size: int) -> Tensor:
        """Indices along an axis, checked, with the negative ones counted from its end."""
        if self._are_indices(ids._node, size):
            return ids
        self.check_ids(ids, either_end(size))
        return choose(ids < 0, ids + size, ids)

    def as_sort_keys(self, x: Symbolic) -> Tensor:
        """As floats in the same order."""
        if x.dtype.kind == "i":
            self.integers.check_ranks(x._node)
        return x.detach().to(dtype=self.dtype)

    def needs_loop(self, x: Symbolic) -> bool:
        """Whether it is known only inside the loop."""
        return needs_loop(x._node)

    def reshaped(self, x: Symbolic, shape: Shape) -> Symbolic:
        if shape == x.shape:
            return x
        if self.batch == 1:
            return self.symbolic(x._node, shape, x.dtype)
        before = math.prod(x.shape[: x._axis])
        for axis, size in enumerate(shape):
            if math.prod(shape[:axis]) == before and not (size % self.batch if self.batch else size):
                node = x._node
                # An empty batch hides what was merged with it. It has no values either, so any of the right width do.
                if not self.batch and (width := math.prod(self.sizes(shape, axis))) != node.width:
                    node = build.broadcast(build.reduce("max", node), width)
                return self.symbolic(node, shape, x.dtype, axis)
        refuse_mixing_rows()

    def permuted(self, x: Symbolic, axes: Shape) -> Symbolic:
        node = build.view(x._node, View.dense(x._sizes).permuted(axes))
        return self.symbolic(node, tuple(x.shape[a] for a in axes), x.dtype, axes.index(x._axis) if axes else 0)

    def expanded(self, x: Symbolic, shape: Shape) -> Symbolic:
        axis = self.batch_axis(len(shape), x)
        return self.symbolic(self.broadcast(x, shape, axis), shape, x.dtype, axis)

    def narrowed(self, x: Symbolic, axis: int, start: int, count: int, step: int = 1) -> Symbolic:
        shape = (*x._shape[:axis], count, *x._shape[axis + 1 :])
        if (count, step) == (x._shape[axis], 1):
            return x
        self.check_not_batch_axis(axis, x._axis)
        if not count:
            raise Untraceable(f"a tensor of shape {shape} is empty")
        if step == 1 and x._node.width == x._shape[axis]:
            return self.symbolic(build.columns(x._node, start, count), shape, x._dtype, x._axis)
        view = View.dense(x._sizes).narrowed(axis, start, count, step)
        return self.symbolic(build.view(x._node, view), shape, x.dtype, x._axis)

    def joined(self, axis: int, *tensors: Tensor) -> Symbolic:
        first = tensors[0].shape
        batch_axis = self.batch_axis(len(first), *tensors)
        self.check_not_batch_axis(axis, batch_axis)
        parts = [self.broadcast(tensor, tensor.shape, batch_axis) for tensor in tensors if tensor.shape[axis]]
        shape = (*first[:axis], sum(tensor.shape[axis] for tensor in tensors), *first[axis + 1 :])
        node = build.concat(parts, math.prod(self.sizes(first, batch_axis)[:axis]))
        return self.symbolic(node, shape, promote([tensor.dtype for tensor in tensors]), batch_axis)

    def _refuse_statistic(self, x: Symbolic, axes: Sequence[int]) -> None:
        """Over a batch on the first axis. Step by step it leaves masked rows out by itself, unlike other mixing."""
        if 0 in axes and x._axis == 0 and self.batch != 1:
            raise Untraceable("it takes a statistic over the batch axis, as a sum, max or norm without `dim` does")

    def count_along(self, x: Symbolic, axes: Sequence[int]) -> int:
        if not self.in_backward:
            self._refuse_statistic(x, axes)
        return math.prod(x.shape[axis] for axis in axes)

    def reduced(self, x: Symbolic, reduction: str, axes: list[int]) -> Tensor:
        if self.in_backward and reduction == "sum" and 0 in axes and x._axis == 0 and self.batch > 1:
            return RowSum(self.reduced(self.reshaped(x, (self.batch, *x._sizes)), "sum", [axis + 1 for axis in axes]))
        if reduction == "max" or x.dtype.kind == "i" or len(axes) == x.ndim:
            self._refuse_statistic(x, axes)
        for axis in axes:
            self.check_not_batch_axis(axis, x._axis)
        node = build.reduce(reduction, x._node, View.repeating(x._sizes, axes))
        if x.dtype.kind == "i":
            # max(node, node) is the node, and makes it exact. A sum combines integers, and a maximum copies one.
            combined = [node, node] if reduction == "sum" else [node]
            node = self.integers.exact(build.pointwise("maximum", node, node), "maximum", x.dtype, combined)
        return self.symbolic(node, tuple(1 if axis in axes else n for axis, n in enumerate(x.shape)), x.dtype, x._axis)

    def _multiplied(self, x: Tensor, weight: Tensor) -> Tensor:
        shape = (*x.shape[:-1], weight.shape[1])
        if not isinstance(x, Symbolic):
            if not isinstance(weight, Symbolic):
                return x @ weight
            return self._multiplied(weight.T, x.reshape(-1, len(weight)).T).T.reshape(shape)
        self.check_not_batch_axis(x.ndim - 1, x._axis)
        if isinstance(weight, Symbolic):
            return self.summed_product(x.unsqueeze(-1), weight, [x.ndim - 1])
        return self.symbolic(times_matrix(self, x._node, weight), shape, x.dtype, x._axis)

    def affine(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        if isinstance(x, Symbolic) and x.shape == (self.batch,) and isinstance(x._node.op, ops.Input):
            raise ValueError(
                "This cell multiplies its input by a matrix, but gets one number to a step and row. The input must be "
                "(steps, batch, features): for a single sequence, add a batch axis with x[:, None]."
            )
        result = self._multiplied(x, weight)
        return result if bias is None else result + bias

    def convolved(self, x: Tensor, weight: Tensor, windows: Sequence[Window], groups: int) -> Symbolic:
        """The batch is in the images, or else in the filters."""
        symbolic = [tensor for tensor in (x, weight) if isinstance(tensor, Symbolic)]
        is_in_filters = isinstance(weight, Symbolic)
        if self.batch != 1 and (len(symbolic) > 1 or symbolic[0]._axis or (is_in_filters and groups > 1)):
            refuse_mixing_rows()
        images, outputs = (t._sizes[0] if isinstance(t, Symbolic) else len(t) for t in (x, weight))
        op = ops.Convolution(images, groups, weight.shape[1], outputs // groups, tuple(windows))
        operands = tuple(t._node if isinstance(t, Symbolic) else self.shared(t) for t in (x, weight))
        positions = [window.positions for window in windows]
        node = Node(op, operands, (images, outputs, *positions), x.dtype)
        return self.symbolic(
            node, (x.shape[0], len(weight), *positions), x.dtype, int(is_in_filters and self.batch != 1)
        )

    def lookup(self, table: Tensor, ids: Any, frozen: int | None, is_index: bool = False) -> Symbolic:
        if isinstance(table, Symbolic) or len(table) > _MAX_EXACT_INDEX:
            raise Untraceable("it looks up ids in a table that changes from step to step, or is very long")
        as_ids(ids, self.device, "Token ids")
        if needs_loop(ids._node) and is_index:  # the others are checked as they are looked up, before the loop
            ids = self.wrapped_indices(ids, len(table))
        elif needs_loop(ids._node):
            self.check_ids(ids, Bounds(TOKEN_RULE, len(table)))
        op = ops.Embed(self.capture(table), len(table), frozen, is_index)
        node = Node(op, (ids._node,), (*ids._node.shape, *table.shape[1:]), table.dtype)
        return self.symbolic(node, (*ids.shape, *table.shape[1:]), table.dtype, ids._axis)

    def gathered(self, x: Tensor, axis: int, index: Tensor, shape: Shape) -> Symbolic:
        """`gather`, with an index that is broadcast to `shape`."""
        batch_axis = self.batch_axis(len(shape), x, index)
        self.check_not_batch_axis(axis, batch_axis)
        if self.batch != 1 and x.shape[batch_axis] != shape[batch_axis]:
            refuse_mixing_rows()
        source = View.dense(self.sizes(x.shape, batch_axis))
        firsts = source.narrowed(axis, 0, 1, 0)._replace(sizes=self.sizes(shape, batch_axis))
        op = ops.Gather(firsts.simplest(), Table(x.shape[axis], source.strides[axis]))
        operands = (self.broadcast(x, x.shape, batch_axis), self.broadcast(index, shape, batch_axis))
        return self.symbolic(Node(op, operands, firsts.sizes, x.dtype), shape, x.dtype, batch_axis)

    def solver_results(self, solver: Solver, *operands: Tensor) -> Symbolic:
        leading = operands[0].shape[:-2]
        axis = self.batch_axis(len(leading) + 2, *operands)
        if axis >= len(leading) and self.batch != 1:
            refuse_mixing_rows()
        nodes = tuple(self.broadcast(x, (*leading, *x.shape[-2:]), axis) for x in operands)
        shape, dtype = (*leading, solver.stride), operands[0].dtype
        sizes = self.sizes(shape, axis)
        node = Node(ops.Solve(solver._replace(matrices=math.prod(sizes[:-1]))), nodes, sizes, dtype)
        return self.symbolic(node, shape, dtype, axis)

    def function(self, function: Any, args: Sequence[Any]) -> Any:
        return custom.apply(self, function, args, next(self._function_numbers))

    def note_function(self, function: Any, ctx: FunctionContext, outputs: Sequence[Array]) -> None:
        if not has_linear_backward(Trace(1, self.dtype, self.device), function, ctx, outputs):
            raise Untraceable(
                f"{function.__name__} is applied to a parameter or to something else that no step changes, and its "
                "backward is not linear in the gradient, so it must see each step's own"
            )
