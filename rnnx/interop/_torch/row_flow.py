"""Finds out whether a step that PyTorch took let one row of the batch see another.

This is taint analysis on the list of the step's operations. All rows but one are tainted, and that row of the results
must stay clean. Each operation shows how it moves taint by running again, on the CPU, on dummy tensors that hold NaN
where the real ones are tainted. So no table of PyTorch's operations is needed, and none of the user's code runs.
"""

from __future__ import annotations

import contextlib
import enum
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map

Taint = torch.Tensor  # booleans on the CPU, in the shape of a tensor of the step

_SCALAR_READS = {"__bool__", "__float__", "__int__", "__index__", "item", "is_nonzero"}
_ARRAY_READS = {"numpy", "tolist", "__array__"}
READS = _SCALAR_READS | _ARRAY_READS
# A copy of a live row changes none of these.
_EXTREMES = {"amax", "amin", "max", "min", "any", "all", "_is_all_true", "_is_any_true", "equal", "allclose"}
# These may drop a NaN, or leave the CPU. They move no element.
_ELEMENTWISE = {
    *("where", "masked_fill", "masked_fill_", "nan_to_num", "nan_to_num_", "fmax", "fmin", "sign", "sgn", "heaviside"),
    *("pow", "__pow__", "__rpow__", "bernoulli", "poisson", "to", "cuda", "type"),
}


class Operation(NamedTuple):
    name: str
    function: Callable[..., Any]
    args: Any
    kwargs: dict[str, Any]
    result: Any
    is_masked: bool  # it is a statistic over the first axis, and was given the live rows alone


class Verdict(enum.IntEnum):
    APART = 0
    UNKNOWN = 1  # the rows went where they cannot be followed, as into NumPy or TorchScript
    MIXED = 2


def tensors_in(value: Any) -> list[torch.Tensor]:
    return [leaf for leaf in tree_leaves(value) if isinstance(leaf, torch.Tensor)]


def _concrete(size: Any) -> Any:
    """The example's value of a size that torch.export keeps open. Unlike `int`, this leaves it open."""
    return size.node.hint if isinstance(size, torch.SymInt) else size


def _shape(tensor: torch.Tensor) -> tuple[int, ...]:
    return tuple(map(_concrete, tensor.shape))


def _by_shape(taint: Taint, shape: tuple[int, ...]) -> Taint:
    """A result's taint where NaN cannot show it: an elementwise operation's, or one's that works on trailing axes."""
    broadcasts = taint.ndim <= len(shape) and all(
        n in (1, m) for n, m in zip(taint.shape[::-1], shape[::-1], strict=False)
    )
    shared = 0  # leading axes
    while shared < min(taint.ndim, len(shape)) and taint.shape[shared] == shape[shared]:
        shared += 1
    if broadcasts and (taint.ndim == len(shape) or not shared):
        return taint.expand(shape)
    leading = taint.reshape(*shape[:shared], -1).any(-1)
    return leading.reshape((*shape[:shared], *[1] * (len(shape) - shared))).expand(shape)


class _Probe:
    """One pass over a step's operations, with every row but `row` tainted."""

    def __init__(self, batch: int, row: int, is_traced: bool) -> None:
        self._batch, self._row, self._is_traced = batch, row, is_traced
        self._taints: dict[int, Taint] = {}  # by the id of a tensor, which the operations keep alive
        self.verdict = Verdict.APART

    def give(self, tensor: torch.Tensor) -> None:
        shape = _shape(tensor)
        others = torch.arange(self._batch, device="cpu") != self._row
        self._taints[id(tensor)] = others.reshape(-1, *[1] * (len(shape) - 1)).expand(shape)

    def _has_clean_row(self, taint: Taint, axis: int) -> bool:
        if not taint.ndim or taint.shape[axis] % self._batch:
            return False
        return not taint.movedim(axis, 0).reshape(self._batch, -1)[self._row].any()

    def _has_rows_apart(self, taint: Taint) -> bool:
        return any(self._has_clean_row(taint, axis) for axis in range(taint.ndim))

    def _dummy(self, value: Any) -> Any:
        """Floats are all one half. Integers and booleans may be indices, and so keep their values."""
        if not isinstance(value, torch.Tensor):
            return _concrete(value)
        if value.is_floating_point():
            return torch.full(_shape(value), 0.5, dtype=value.dtype, device="cpu")
        if self._is_traced and not (type(value) is torch.Tensor and value.is_cpu):
            raise ValueError("Its values cannot be read.")
        return value.to("cpu", copy=True)

    def _run(self, operation: Operation, source: torch.Tensor, fill: float) -> list[torch.Tensor]:
        """The operation's results, with `fill` wherever `source` is tainted."""

        def replaced(value: Any) -> Any:
            if value is not source:
                return self._dummy(value)
            dtype = source.dtype if source.is_floating_point() else torch.float32
            return torch.full(_shape(source), 0.5, dtype=dtype, device="cpu").masked_fill(
                self._taints[id(source)], fill
            )

        args, kwargs = tree_map(replaced, (operation.args, operation.kwargs))
        result = operation.function(*args, **kwargs)
        return tensors_in(args[0] if operation.name == "__setitem__" else result)

    def _spread(self, operation: Operation, source: torch.Tensor, results: Sequence[torch.Tensor]) -> list[Taint]:
        """The taint that one argument gives each result."""
        taint, shapes = self._taints[id(source)], [_shape(result) for result in results]
        if operation.name.startswith("arg"):  # argmax or argsort, whose integers show no NaN
            dim = operation.args[1] if len(operation.args) > 1 else operation.kwargs.get("dim", -1)
            taint = taint.any(dim, keepdim=True) if type(dim) is int and taint.ndim else taint.any()
        taints = [_by_shape(taint, shape) for shape in shapes]
        is_data = source.is_floating_point() or any(source is first for first in tensors_in(operation.args[:1]))
        if is_data and operation.name not in _ELEMENTWISE:
            with contextlib.suppress(Exception):  # it may refuse NaN, or floats, in any way; the shapes then decide
                runs = zip(self._run(operation, source, 0.5), self._run(operation, source, torch.nan), strict=True)
                for index, (clean, poisoned) in enumerate(runs):
                    if clean.is_floating_point() and clean.shape == shapes[index] and not clean.isnan().any():
                        taints[index] = poisoned.isnan()
        return taints

    def follow(self, operation: Operation) -> None:
        name = operation.name
        if name.startswith("new_") or name.endswith("_like"):
            return
        uses_only_first = name == "to" or name.endswith("_as")
        arguments = operation.args[:1] if uses_only_first else (operation.args, operation.kwargs)
        sources = [tensor for tensor in tensors_in(arguments) if id(tensor) in self._taints]
        if not sources:
            return
        first = self._taints[id(sources[0])]
        if name in READS:
            is_whole = name in _ARRAY_READS and self._has_rows_apart(first)
            self.verdict = max(self.verdict, Verdict.UNKNOWN if is_whole else Verdict.MIXED)
            return

        results = tensors_in(operation.args[0] if name == "__setitem__" else operation.result)
        if operation.is_masked and self._has_clean_row(first, 0):
            if "softmax" in name or name == "batch_norm":
                self._taints[id(results[0])] = first
            return
        spread = [self._spread(operation, source, results) for source in sources] if results else []
        for result, parts in zip(results, zip(*spread, strict=True), strict=False):
            taint = torch.stack(parts).any(0)
            is_copy_proof = name in _EXTREMES and len(results) == 1 and self._has_rows_apart(first)
            if not taint.any() or (is_copy_proof and not self._has_rows_apart(taint)):
                self._taints.pop(id(result), None)
                continue
            self._taints[id(result)] = taint
            if name == "__setitem__" or (name.endswith("_") and not name.endswith("__")):
                self._note_write(result, taint)

    def _note_write(self, target: torch.Tensor, taint: Taint) -> None:
        """It may be a buffer, which outlives the step, or a view, whose base is now tainted too."""
        if not self._has_rows_apart(taint):
            self.verdict = Verdict.MIXED
        elif (base := target._base) is not None:
            spread = _by_shape(taint, _shape(base))
            self._taints[id(base)] = spread | self._taints.get(id(base), spread)

    def check(self, results: Sequence[torch.Tensor]) -> None:
        taints = [self._taints[id(result)] for result in results if id(result) in self._taints]
        if not taints:
            self.verdict = max(self.verdict, Verdict.UNKNOWN)
        if not all(self._has_clean_row(taint, 0) for taint in taints):
            self.verdict = Verdict.MIXED


@contextlib.contextmanager
def _unseen() -> Iterator[None]:
    """Operations in this block join no graph or trace, and change no random state."""
    tracing: Any = torch._C._get_tracing_state()
    torch._C._set_tracing_state(None)  # type: ignore[attr-defined]
    try:
        with (
            torch._C.DisableTorchFunction(),
            _disable_current_modes(),
            torch.no_grad(),
            torch.random.fork_rng([]),
            warnings.catch_warnings(),
        ):
            warnings.simplefilter("ignore")
            yield
    finally:
        torch._C._set_tracing_state(tracing)  # type: ignore[attr-defined]


def verdict(operations: Sequence[Operation], given: Any, results: Any, is_traced: bool) -> Verdict:
    """`given` and `results` are the step's own tensors, which have the batch first."""
    with _unseen():
        inputs = tensors_in(given)
        batch, worst = _shape(inputs[0])[0], Verdict.APART
        for row in {0, batch - 1} if batch > 1 else ():
            probe = _Probe(batch, row, is_traced)
            for tensor in inputs:
                probe.give(tensor)
            for operation in operations:
                probe.follow(operation)
            probe.check(tensors_in(results))
            worst = max(worst, probe.verdict)
        return worst
