"""`nn.functional.pad`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from rnnx._core import Tensor
from rnnx._core.convert import as_tensor, sizes_of
from rnnx._ops.creation import full
from rnnx._ops.shapes import cat, expanded, narrowed

if TYPE_CHECKING:
    from rnnx._core.convert import TensorLike

_MODES = ("constant", "reflect", "replicate", "circular")


def _border(x: Tensor, axis: int, count: int, at_end: bool, mode: str, value: float) -> Tensor:
    size, shape = x.shape[axis], (*x.shape[:axis], count, *x.shape[axis + 1 :])
    if mode == "constant":
        return full(shape, value, dtype=x.dtype, device=x.device)
    if size < {"replicate": 1, "circular": count, "reflect": count + 1}[mode]:
        raise ValueError(f"pad in {mode} mode cannot make {count} elements from an axis of {size}.")
    if mode == "replicate":
        return expanded(narrowed(x, axis, size - 1 if at_end else 0, 1), shape)
    if mode == "circular":
        return narrowed(x, axis, 0 if at_end else size - count, count)
    return narrowed(x, axis, size - 2 if at_end else count, count, -1)


def pad(input: TensorLike, pad: Sequence[int], mode: str = "constant", value: float | None = None) -> Tensor:
    """Pads the last axes. `pad` has a count before and one after for each, from the last. A negative one cuts.

    As `torch.nn.functional.pad`. The modes are "constant", "reflect", "replicate" and "circular".

    Example:
        ```python
        import rnnx
        from rnnx.nn import functional as F

        x = rnnx.tensor([1.0, -2.0, 3.0])
        assert F.pad(x, (1, 0)).tolist() == [0.0, 1.0, -2.0, 3.0]
        ```
    """
    x, counts = as_tensor(input), sizes_of([pad])
    if mode not in _MODES or (value and mode != "constant"):
        raise ValueError(f"pad's mode is one of {', '.join(_MODES)}, and only the first takes a value; got {mode!r}.")
    if len(counts) % 2 or len(counts) > 2 * x.ndim:
        raise ValueError(f"pad needs two counts for each of the last axes of {x.shape}; got {counts}.")
    for axis, before, after in zip(reversed(range(x.ndim)), counts[::2], counts[1::2], strict=False):
        size = x.shape[axis] + before + after
        if size < 0:
            raise ValueError(f"pad cannot cut more than the {x.shape[axis]} elements of an axis; got {counts}.")
        if mode == "circular":  # which wraps around what is left
            x = narrowed(x, axis, max(-before, 0), max(size - max(before, 0) - max(after, 0), 0))
        first = [_border(x, axis, before, False, mode, value or 0)] if before > 0 else []
        last = [_border(x, axis, after, True, mode, value or 0)] if after > 0 else []
        x = narrowed(cat([*first, x, *last], axis), axis, 0 if mode == "circular" else max(-before, 0), size)
    return x
