"""`x[index] = value`."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

from rnnx._core import batch_rows, compute
from rnnx._core.context import context, no_grad, side_effect, watcher
from rnnx._core.convert import as_tensor, broadcast_shapes, detached, is_number
from rnnx._core.tensor import Tensor
from rnnx._core.transfer import refuse_expanded, refuse_losing_gradient
from rnnx._ops.creation import full
from rnnx._ops.ids import Rows
from rnnx._ops.indexing import flat_index, selection
from rnnx._ops.shapes import expanded, permuted, reshaped
from rnnx.backends.array import Shape

if TYPE_CHECKING:
    from rnnx._core.convert import TensorLike
    from rnnx._ops.ids import Ids


def _fitted(value: TensorLike, x: Tensor, shape: Shape) -> Tensor:
    """As in PyTorch, a value may have further axes of size 1 in front."""
    if is_number(value):
        return expanded(full((), value, dtype=x.dtype, device=x.device), shape)
    source = as_tensor(detached(value), x).to(x.device, x.dtype)
    while source.ndim > len(shape) and source.shape[0] == 1:
        source = source[0]
    try:
        fits = broadcast_shapes([shape, source.shape], "") == shape
    except ValueError:
        fits = False
    if not fits:
        raise ValueError(f"x[index] = value needs a value that broadcasts to x[index], {shape}; got {source.shape}.")
    return expanded(source, shape)


def _put(x: Tensor, chosen: dict[int, Ids], value: TensorLike) -> None:
    """x is a view, which has the slices applied."""
    refuse_expanded(x._array, "x[index] = value")
    axes, device = list(chosen), x.device
    rest = [axis for axis in range(x.ndim) if axis not in chosen]
    picked = broadcast_shapes([index.shape for index in chosen.values()], "Indexing")
    others = tuple(x.shape[axis] for axis in rest)
    first = axes[0] if axes[-1] - axes[0] < len(axes) else 0  # where x[index] has the index's axes
    source = _fitted(value, x, (*others[:first], *picked, *others[first:]))
    end = first + len(picked)
    source = permuted(source, (*range(first, end), *range(first), *range(end, source.ndim)))
    source = reshaped(source, (math.prod(picked), *others))

    index = flat_index(x, chosen)
    rows = index if isinstance(index, Rows) else Rows.constant(index, math.prod(x.shape[a] for a in axes), device)
    if context.cell is not None:
        batch_rows.note_write(x, source)
    if watching := watcher():
        watching.note_operation([x, source, *rows.sources], [])
    compute.put(x._array.permute((*axes, *rest)), len(axes), rows.index, source._array)
    if watching:
        watching.pass_on_write(x._array.storage)


def setitem(x: Tensor, key: Any, value: TensorLike) -> None:
    """Write `value`, broadcast, over the elements `x[key]`, as `copy_` writes. Of equal indices, the last one counts.

    pool[:, slots] = state  # slots is a vector of integers, which may stay on the device
    """
    side_effect("it assigns to a part of a tensor")
    refuse_losing_gradient(x, value)
    with no_grad():
        view, chosen = selection(x, key)
        if not chosen:
            view.copy_(_fitted(value, x, view.shape))
        else:
            _put(view, chosen, value)
