"""Sums over the batch, which a `Function`'s backward pass takes to give a parameter its gradient.

A loop cannot add up its rows. It need not: a captured tensor's gradient is summed over all positions afterwards. So
such a sum keeps its terms, and whatever is linear is done to each of those.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NoReturn

from rnnx._compiler.frontend.captures import refuse_mixing_rows
from rnnx._compiler.frontend.symbolic import Symbolic
from rnnx._core import Tensor
from rnnx._ops.pointwise import apply
from rnnx._ops.reductions import reduced
from rnnx.backends.array import Shape

_LINEAR_IN: dict[str, list[tuple[str, ...]]] = {
    "neg": [("sum",)],
    "add": [("sum", "sum")],
    "sub": [("sum", "sum")],
    "mul": [("sum", "fixed"), ("fixed", "sum")],
    "div": [("sum", "fixed")],
}


class _Linear:
    """In place of a trace: the primitives that a sum can be taken through."""

    def __init__(self, terms: Tensor) -> None:
        self.device = terms.device

    def plain_pointwise(self, op: str, operands: Any) -> None:
        """There is no short way."""

    def pointwise(self, op: str, *operands: Any) -> RowSum:
        kinds = tuple("sum" if type(x) is RowSum else "row" if isinstance(x, Symbolic) else "fixed" for x in operands)
        if kinds not in _LINEAR_IN.get(op, []):
            refuse_mixing_rows()
        rank = max(getattr(x, "ndim", 0) for x in operands)
        return RowSum(apply(op, *(x.terms_of_rank(rank) if type(x) is RowSum else x for x in operands)))

    def reshaped(self, x: RowSum, shape: Shape) -> RowSum:
        return RowSum(x.terms.reshape(len(x.terms), *shape))

    def permuted(self, x: RowSum, axes: Shape) -> RowSum:
        return RowSum(x.terms.permute(0, *(axis + 1 for axis in axes)))

    def reduced(self, x: RowSum, reduction: str, axes: list[int]) -> RowSum:
        if reduction != "sum":
            refuse_mixing_rows()
        return RowSum(reduced(x.terms, "sum", [axis + 1 for axis in axes]))

    def count_along(self, x: RowSum, axes: Sequence[int]) -> int:
        return math.prod(x.shape[axis] for axis in axes)

    def summed_product(self, a: Tensor, b: Tensor, axes: Sequence[int]) -> Tensor:
        return (a * b).sum(list(axes))

    def __getattr__(self, primitive: str) -> NoReturn:
        refuse_mixing_rows()


class RowSum(Symbolic):
    """It stands for the sum of `terms`, (batch, ...), over their first axis."""

    __slots__ = ("terms",)

    def __init__(self, terms: Tensor) -> None:
        self.terms, self._trace = terms, _Linear(terms)
        self._shape, self._dtype, self._axis = terms.shape[1:], terms.dtype, 0
        self._grad = self._lookup = self._origin = self._rows_of = None
        self._requires_grad = False

    @property
    def _node(self) -> NoReturn:  # type: ignore[override]
        refuse_mixing_rows()

    def terms_of_rank(self, rank: int) -> Tensor:
        """With that many axes after the batch."""
        return self.terms.reshape(len(self.terms), *[1] * (rank - self.ndim), *self.shape)
