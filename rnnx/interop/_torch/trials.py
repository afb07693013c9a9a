"""Steps of a PyTorch cell that are taken only to learn whether padding could reach its live rows."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from rnnx._engine import inputs, mixing, row_count
from rnnx._engine.row_count import Counts
from rnnx._scan.recurrence import Recurrence, Results
from rnnx.interop._torch import padding
from rnnx.interop._torch.recurrence import Inputs
from rnnx.interop._torch.row_flow import tensors_in

_of_single_steps: weakref.WeakKeyDictionary[torch.nn.Module, dict[bool, Trials]] = weakref.WeakKeyDictionary()


class _Journal(TorchDispatchMode):
    """Keeps what each tensor held before it was written."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.overwritten: list[tuple[torch.Tensor, torch.Tensor]] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        formal = func._schema.arguments
        given = dict(zip((argument.name for argument in formal), args, strict=False)) | (kwargs or {})
        written = [given.get(each.name) for each in formal if each.alias_info and each.alias_info.is_write]
        if torch.Tag.inplace_view not in func.tags:
            self.overwritten += [(tensor, tensor.detach().clone()) for tensor in tensors_in(written)]
        return func(*args, **(kwargs or {}))


@contextlib.contextmanager
def _without_a_trace(cell: torch.nn.Module, device: torch.device) -> Iterator[None]:
    """Takes back the block's random draws, and its writes to tensors."""
    journal = _Journal()
    journal.overwritten += [(buffer, buffer.detach().clone()) for buffer in cell.buffers()]  # batch norm declares none
    try:
        with torch.random.fork_rng([device] if device.type == "cuda" else []), journal:
            yield
    finally:
        for tensor, before in reversed(journal.overwritten):
            if tensor.shape == before.shape:
                tensor.data.copy_(before)  # `data` leaves the version, which an earlier step's backward pass checks


def _counts_rows(recurrence: Recurrence, x: Inputs, states: Sequence[torch.Tensor], masked: torch.Tensor) -> bool:
    cell, live_row = recurrence.module, masked.int().argmin(0, keepdim=True)

    def step_on(count: int) -> object:
        def copies(part: torch.Tensor) -> torch.Tensor:
            return part.index_select(0, live_row.expand(count))

        context = None if recurrence.context is None else inputs.each(copies, recurrence.context)
        with _without_a_trace(cell, masked.device):
            return recurrence._replace(context=context).call(inputs.each(copies, x), [*map(copies, states)])

    counts = row_count.counts_rows(step_on, len(masked), "torch", padding.is_in_hook)
    return counts is Counts.YES or (counts is Counts.MAYBE and not padding.holds_rows(cell, len(masked)))


class Trials:
    """Those of one call. Each is made at the first step with padding that needs it."""

    @staticmethod
    def of_single_steps(cell: torch.nn.Module | None) -> Trials:
        """The steps of a rollout share theirs, as those of a call do."""
        if cell is None:
            return Trials()
        return _of_single_steps.setdefault(cell, {}).setdefault(cell.training, Trials())

    def __init__(self) -> None:
        self._counts: bool | None = None
        self._rows_stay_apart = False

    def counts_rows(
        self, recurrence: Recurrence, x: Inputs, states: Sequence[torch.Tensor], masked: torch.Tensor
    ) -> bool:
        """Whether the cell must be given the live rows alone, since it may compute with their number."""
        if any(map(torch.nn.parameter.is_lazy, recurrence.module.parameters())):  # which a trial would make
            return not padding.holds_rows(recurrence.module, len(masked))
        if self._counts is None:
            self._counts = _counts_rows(recurrence, x, states, masked)
        return self._counts

    def check_rows_stay_apart(
        self, recurrence: Recurrence, masked: torch.Tensor, step_with: Callable[[Callable[[Any], Any]], Results]
    ) -> None:
        """`step_with(change)` takes a step on all the rows, with `change` applied to each of its arguments."""

        def disturbed(part: torch.Tensor) -> torch.Tensor:
            rows = masked.view(-1, *[1] * (part.ndim - 1))
            return torch.where(rows, mixing.disturbed(part), part) if part.is_floating_point() else part

        def live_results(is_disturbed: bool) -> list[Any]:
            with _without_a_trace(recurrence.module, masked.device):
                results = step_with(disturbed if is_disturbed else torch.clone)
            return [result[~masked].detach().cpu().numpy() for result in tensors_in(results)]

        if not self._rows_stay_apart:
            mixing.check_rows_stay_apart(recurrence.name, live_results, "torch")
            self._rows_stay_apart = True
