"""Updates under a boolean mask, as in `v[fired] -= threshold`.

The values decide the shape of `v[fired]`, so no loop can hold it. But arithmetic on it that is written back under the
same mask is a `where` over the whole tensor.
"""

from __future__ import annotations

import operator
import traceback
import weakref
from collections.abc import Callable
from typing import Any

import torch

from rnnx._compiler.frontend.symbolic import Untraceable
from rnnx._core.context import context
from rnnx._core.frames import with_users_line
from rnnx.interop._torch.proxy import Proxy

_MAX_FRAMES = 12  # between the user's line and this file


def _arithmetic(function: Callable[[Any, Any], Any], in_place: bool = False) -> Callable[[Selection, Any], Any]:
    def method(self: Selection, other: Any) -> Any:
        if isinstance(other, Selection) and other.is_under(self.mask, self.whole):
            self.owner.close(other)
            other = other.whole
        elif not (isinstance(other, (int, float)) or (isinstance(other, torch.Tensor) and other.ndim == 0)):
            return NotImplemented
        result = Selection(self.owner, function(self.whole, other), self.mask, self.source)
        if in_place:
            self.whole = result.whole
        return self if in_place else result

    return method


class Selection:
    """`whole[mask]`. Elsewhere `whole` is 1, so that what the mask leaves out puts no NaN into a gradient."""

    def __init__(self, owner: Selections, whole: torch.Tensor, mask: Any, source: Selection | None = None) -> None:
        self.owner, self.mask, self._source = owner, mask, source
        self.whole = self.over(torch.ones_like(whole), whole)

    @property
    def source(self) -> Selection:
        """The selection that was read, of which this one is a function."""
        return self._source or self

    def over(self, rest: torch.Tensor, chosen: torch.Tensor) -> torch.Tensor:
        return torch.where(self.mask.reshape(*self.mask.shape, *[1] * (rest.ndim - self.mask.ndim)), chosen, rest)

    def is_under(self, mask: Any, like: torch.Tensor) -> bool:
        """A write in place gives a proxy another value."""
        return type(mask) is Proxy and mask.value is self.mask.value and like.shape == self.whole.shape

    __add__, __iadd__ = _arithmetic(operator.add), _arithmetic(operator.add, in_place=True)
    __sub__, __isub__ = _arithmetic(operator.sub), _arithmetic(operator.sub, in_place=True)
    __mul__, __imul__ = _arithmetic(operator.mul), _arithmetic(operator.mul, in_place=True)
    __truediv__, __itruediv__ = _arithmetic(operator.truediv), _arithmetic(operator.truediv, in_place=True)
    __radd__, __rmul__ = __add__, __mul__


class Selections:
    """Those of one trace. It stands as failed until each that was read has been written back."""

    def __init__(self, translator: Any) -> None:
        self._translator: Any = weakref.ref(translator)  # a cycle would keep the call's tensors alive
        self._open: set[Selection] = set()
        self._refusal: Untraceable | None = None

    def read(self, whole: torch.Tensor, mask: Proxy) -> Selection:
        frames = traceback.StackSummary.extract(traceback.walk_stack(None), limit=_MAX_FRAMES, lookup_lines=False)
        outside = [frame for frame in reversed(frames) if not frame.filename.startswith(torch.__path__[0])]
        reason = with_users_line("it picks by a boolean mask, whose values decide the shape", outside)
        if mask.shape != whole.shape[: mask.ndim]:
            raise Untraceable(reason)
        self._refusal = self._refusal if self._open else Untraceable(reason)
        with self._translator() as translator:
            selection = Selection(self, whole, translator.proxy(translator.ours(mask)))
        self._open.add(selection)
        return selection

    def close(self, selection: Selection) -> None:
        self._open.discard(selection.source)
        trace: Any = context.cell
        if not self._open and trace.failure is self._refusal:
            trace.failure = None

    def write(self, target: torch.Tensor, mask: Any, selection: Selection) -> None:
        if not selection.is_under(mask, target) or selection.whole.dtype != target.dtype:
            raise Untraceable("it assigns what one boolean mask has picked to a place of another shape or dtype")
        with self._translator() as translator:
            translator.ours(mask)  # which refuses one that has been written through a view
            target.copy_(selection.over(target, selection.whole))
        self.close(selection)
