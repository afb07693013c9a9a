"""`interop.scan`, once PyTorch is known to be there."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from rnnx._compiler.frontend.symbolic import Untraceable
from rnnx._compiler.frontend.tracing import Traced, Tracer
from rnnx._core import Tensor
from rnnx._scan.contract import TreeContract, check_functions
from rnnx._scan.recurrence import Recurrence, Results
from rnnx._scan.site import Site, held_by, site_of
from rnnx.interop._torch.call import TorchCall, layout_for
from rnnx.interop._torch.checks import Precision
from rnnx.interop._torch.crossing import OUR_DTYPES


def _as_tensor(leaf: Any, name: Callable[[], str]) -> torch.Tensor:
    if isinstance(leaf, torch.Tensor):
        return leaf
    cure = "Make it a tensor with a value for each row, or let step close over it."
    if isinstance(leaf, Tensor):
        cure = "For rnnx's tensors, call rnnx.scan."
    raise TypeError(f"rnnx.interop.scan takes PyTorch's tensors; got a {type(leaf).__name__} for {name()}. {cure}")


def _float_dtypes(tensors: Sequence[Any]) -> list[torch.dtype]:
    dtypes = [tensor.dtype for tensor in tensors if isinstance(tensor, torch.Tensor)]
    return [dtype.to_real() for dtype in dtypes if dtype.is_floating_point or dtype.is_complex]


def _precision(step: Any, leaves: Sequence[torch.Tensor]) -> Precision:
    """That of the first floats among the leaves, or failing those among the step's weights."""
    kind = leaves[0].device.type
    autocast = torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind)
    dtypes = _float_dtypes(leaves) or _float_dtypes(
        [next(part.parameters(), None) if isinstance(part, torch.nn.Module) else part for part in held_by(step)]
    )
    dtype = dtypes[0] if dtypes else torch.get_default_dtype()
    return Precision(torch.float32 if autocast and dtype.itemsize < 4 else dtype, autocast)


@contextlib.contextmanager
def _holding(site: Site, step: Any) -> Iterator[torch.nn.Module]:
    """A module that holds what the step does."""
    holder, held = site.holder(torch.nn.Module), list(held_by(step))
    modules = [part for part in held if isinstance(part, torch.nn.Module)]
    holder._modules.update({str(number): module for number, module in enumerate(modules)})
    tensors = [part for part in held if isinstance(part, torch.Tensor) and not isinstance(part, torch.nn.Parameter)]
    vars(holder).update(tensors=tensors, training=any(module.training for module in modules))
    try:
        yield holder
    finally:
        holder._modules.clear()
        tensors.clear()


class _Scan(TorchCall):
    owner: Site

    def fused(self, tracer: Tracer, admit: Callable[[Traced], None]) -> Results:
        """Under autocast it computes in float32, and the state goes back to its own precision."""
        precision, contract = self.precision, self.recurrence.contract
        if precision.dtype not in OUR_DTYPES:
            raise Untraceable(f"it computes in {precision.dtype}")
        if not precision.autocast:
            return super().fused(tracer, admit)
        assert isinstance(contract, TreeContract)
        with torch.autocast(self.torch_device.type, enabled=False), contract.widened(precision.widened_dtype):
            outputs, finals = super().fused(tracer, admit)
        return outputs, [final.to(spec.dtype) for final, spec in zip(finals, contract.states, strict=True)]

    def may_be_timed(self) -> bool:
        return super().may_be_timed() and not self.precision.autocast  # where the loop has another precision

    def looped(self, keeps_rows_apart: bool) -> Results:
        recurrence = self.recurrence
        if keeps_rows_apart or (recurrence.until is None and getattr(self.layout, "is_dense", False)):
            return super().looped(keeps_rows_apart)
        with _holding(self.owner, recurrence.function) as holder:
            self.recurrence = recurrence._replace(module=holder)
            return super().looped(keeps_rows_apart)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def run(
    step: Any,
    init: Any,
    xs: Any,
    steps: int | None,
    batch_first: bool,
    reverse: bool,
    masks: tuple[Any, Any, Any],
    until: Any,
    recompute: bool,
) -> tuple[Any, Any]:
    check_functions(step, until)
    contract = TreeContract(init, xs, steps, batch_first, _as_tensor)
    leaves, site = [*contract.init, *contract.xs], site_of(step, "torch")
    layout, precision = layout_for(contract.grid, leaves[0].device, *masks), _precision(step, leaves)
    contract.casts = precision.autocast
    recurrence = Recurrence(site.label, step, contract, until)
    arguments = contract.x, layout.reversed if reverse else layout, contract.init, int(batch_first), recompute
    return contract.returned(_Scan(site, recurrence, *arguments, precision=precision).run())
