"""Einstein's notation, as permutations, matmuls and sums."""

from __future__ import annotations

import itertools
import math
import re
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from rnnx._core.convert import as_tensors, promote
from rnnx._core.tensor import Tensor
from rnnx._ops.matmul import matmul, summed_product
from rnnx._ops.reductions import total
from rnnx._ops.shapes import narrowed, permuted, reshaped
from rnnx.backends.symbolic import are_same

Label = str | int  # a letter, or the position of an axis under "...", counted from the last

_SUBSCRIPTS = re.compile(r"[a-zA-Z]*(\.\.\.)?[a-zA-Z]*")


class _Term(NamedTuple):
    tensor: Tensor
    labels: list[Label]

    def size(self, label: Label) -> int:
        return self.tensor.shape[self.labels.index(label)] if label in self.labels else 1

    def aligned(self, labels: Sequence[Label]) -> Tensor:
        """With an axis for each of these labels, which include its own."""
        axes = tuple(self.labels.index(label) for label in labels if label in self.labels)
        return reshaped(permuted(self.tensor, axes), tuple(map(self.size, labels)))

    def merged(self, *groups: Sequence[Label]) -> Tensor:
        """With an axis for each group of its labels."""
        aligned = self.aligned([label for group in groups for label in group])
        return reshaped(aligned, tuple(math.prod(map(self.size, group)) for group in groups))

    def summed_to(self, kept: Sequence[Label]) -> _Term:
        axes = [axis for axis, label in enumerate(self.labels) if label not in kept]
        tensor = total(self.tensor, axes) if axes else self.tensor
        return _Term(tensor, [label for label in self.labels if label in kept])

    def diagonal(self) -> _Term:
        """With one axis for each label that it had more than once."""
        twice = next((label for label in self.labels if self.labels.count(label) > 1), None)
        if twice is None:
            return self
        pair, size = [axis for axis, label in enumerate(self.labels) if label == twice][:2], self.size(twice)
        if self.tensor.shape[pair[1]] != size:
            raise ValueError(f"einsum takes a diagonal along {twice!r}, but got the shape {self.tensor.shape}.")
        rest = [axis for axis in range(len(self.labels)) if axis not in pair]
        moved = permuted(self.tensor, (*rest, *pair))
        line = narrowed(reshaped(moved, (*moved.shape[:-2], size * size)), len(rest), 0, size, size + 1)
        return _Term(line, [*(self.labels[axis] for axis in rest), twice]).diagonal()


def _unique(labels: Iterable[Label]) -> list[Label]:
    return list(dict.fromkeys(labels))


def _labels(subscripts: str, dotted: int) -> list[Label]:
    before, dots, after = subscripts.partition("...")
    return [*before, *range(-dotted if dots else 0, 0), *after]


def _parsed(equation: str, tensors: Sequence[Tensor]) -> tuple[list[_Term], list[Label]]:
    left, arrow, right = equation.replace(" ", "").partition("->")
    inputs = left.split(",")
    if len(inputs) != len(tensors) or not all(map(_SUBSCRIPTS.fullmatch, (*inputs, right))):
        raise ValueError(
            f"einsum needs letters, and at most one '...', for each of its {len(tensors)} operands, as in "
            f"'bi,ij->bj'; got {equation!r}."
        )
    terms = []
    for subscripts, tensor in zip(inputs, tensors, strict=True):
        terms.append(_Term(tensor, _labels(subscripts, tensor.ndim - len(subscripts.replace("...", "")))))
        if len(terms[-1].labels) != tensor.ndim:
            raise ValueError(f"einsum needs a letter for each axis; got {subscripts!r} for the shape {tensor.shape}.")
    used = [label for term in terms for label in term.labels]
    if not arrow:
        right = "..." + "".join(sorted(label for label in used if isinstance(label, str) and used.count(label) == 1))
    output = _labels(right, len({label for label in used if isinstance(label, int)}))
    if output != _unique(output) or not set(output) <= set(used):
        raise ValueError(f"einsum's result may name each of its operands' letters once; got {equation!r}.")
    for label in _unique(used):
        sizes = [term.size(label) for term in terms if not are_same(term.size(label), 1)]
        if any(a != b and a != 1 and b != 1 for a, b in itertools.combinations(sizes, 2)):
            shapes = ", ".join(str(tensor.shape) for tensor in tensors)
            name = label if isinstance(label, str) else "..."
            raise ValueError(f"einsum needs one size, or 1, for {name!r} in {equation!r}; got the shapes {shapes}.")
    return terms, output


def _contracted(a: _Term, b: _Term, needed: Sequence[Label]) -> _Term:
    """The product of two terms, summed over the labels that are not needed afterwards."""

    def without_idle_axes(own: _Term, other: _Term) -> _Term:
        broadcast = [label for label in own.labels if own.size(label) == 1 != other.size(label)]
        return own.summed_to([label for label in (*needed, *other.labels) if label not in broadcast])

    a = without_idle_axes(a, b)
    b = without_idle_axes(b, a)
    if b.tensor._trace is not None and a.tensor._trace is None:  # a cell's rows must stay on the first axis
        a, b = b, a
    stacked = [label for label in a.labels if label in b.labels and label in needed]
    inner = [label for label in a.labels if label in b.labels and label not in needed]
    rows, columns = ([label for label in x.labels if label not in y.labels] for x, y in ((a, b), (b, a)))
    traced = a.tensor._trace is not None
    if not inner or a.tensor.dtype.kind != "f" or (traced and stacked):
        order = [*a.labels[:1], *max(a.labels, b.labels, key=len), *a.labels, *b.labels] if inner else needed
        labels = _unique(label for label in order if label in (*a.labels, *b.labels))
        summed = [axis for axis, label in enumerate(labels) if label not in needed]
        operands = a.aligned(labels), b.aligned(labels)
        product = summed_product(*operands, summed) if summed else operands[0] * operands[1]
        return _Term(product, [label for label in labels if label in needed])
    if stacked:
        product = matmul(a.merged(stacked, rows, inner), b.merged(stacked, inner, columns))
    else:
        product = matmul(a.merged(*([label] for label in rows), inner), b.merged(inner, columns))
    shape = (*map(a.size, stacked + rows), *map(b.size, columns))
    return _Term(reshaped(product, shape), stacked + rows + columns)


def einsum(equation: str, *operands: Any) -> Tensor:
    """Sums of products, as in `einsum("bsd,bd->bs", memory, h)`. The operands are contracted from left to right.

    As `torch.einsum`.

    Example:
        ```python
        import rnnx

        assert rnnx.einsum("bsd,bd->bs", rnnx.ones(4, 10, 8), rnnx.ones(4, 8)).shape == (4, 10)
        ```
    """
    if len(operands) == 1 and isinstance(operands[0], (list, tuple)):
        operands = tuple(operands[0])
    if not isinstance(equation, str) or not operands:
        raise TypeError("einsum takes an equation as a string, and then its operands. It has no sublist format.")
    tensors = as_tensors(operands, "einsum")
    dtype = promote([tensor.dtype for tensor in tensors])
    terms, output = _parsed(equation, [tensor.to(dtype=dtype) for tensor in tensors])
    result, *waiting = (term.diagonal() for term in terms)
    while waiting:
        term, *waiting = waiting
        result = _contracted(result, term, [*output, *(label for later in waiting for label in later.labels)])
    return result.summed_to(output).aligned(output)
