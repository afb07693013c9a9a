"""One call of a PyTorch step over a sequence. `scan` and `fuse` both make one."""

from __future__ import annotations

import copy
import os
from collections.abc import Callable, Hashable
from typing import Any

import torch

from rnnx._compiler.frontend.tracing import Traced, Tracer
from rnnx._engine import inputs
from rnnx._engine.layout import Layout
from rnnx._scan import race
from rnnx._scan.call import Call, mix_rows
from rnnx._scan.recurrence import Recurrence, Results
from rnnx.backends.device import Device
from rnnx.interop._torch import fused, graphs, hooks, masks, padding, plain, timing
from rnnx.interop._torch.checks import Precision
from rnnx.interop._torch.crossing import Crossing
from rnnx.interop._torch.masks import TracedLayout
from rnnx.nn._recurrent.masks import Grid

TORCH_FOLDER = os.path.dirname(torch.__file__) + os.sep


def layout_for(grid: Grid, torch_device: torch.device, lengths: Any, mask: Any, reset: Any) -> Layout | TracedLayout:
    if reason := graphs.why_traced(torch_device):
        return masks.traced_layout(reason, grid, torch_device, lengths, mask, reset)
    return grid.layout(lengths, mask, reset)


def with_padding_in_mind(owner: object, recurrence: Recurrence, batch: int) -> Recurrence:
    if owner not in mix_rows or recurrence.module is None or padding.needs_every_row(recurrence.module, batch):
        return recurrence
    return recurrence._replace(drops_masked_rows=True)


class TorchCall(Call):
    folders, where = (TORCH_FOLDER,), " in PyTorch"

    def __init__(self, *arguments: Any, precision: Precision, device: Device | None = None) -> None:
        """`device` is where rnnx computes, if that is not where the tensors are."""
        super().__init__(*arguments)
        self.precision, self._runs_on = precision, device
        self.torch_device = plain.any_tensor(self.x, self.states).device

    def obstacle(self) -> str | None:
        return self.layout.reason if isinstance(self.layout, TracedLayout) else hooks.why_hooked()

    def settings(self) -> Hashable:
        return self.torch_device, self.precision, torch.is_grad_enabled(), torch.get_num_threads(), graphs.is_dual()

    def may_be_timed(self) -> bool:
        """A checkpoint's second run must save the same tensors as its first, and so take the same path."""
        is_fixed = self._runs_on is not None or torch.are_deterministic_algorithms_enabled()
        return super().may_be_timed() and not (is_fixed or hooks.saves_through_hooks())

    def fused(self, tracer: Tracer, admit: Callable[[Traced], None]) -> Results:
        crossing = Crossing(self.torch_device, self.precision.dtype, self._runs_on, self.precision.autocast)
        return fused.run(self, crossing, tracer, admit)

    def looped(self, keeps_rows_apart: bool) -> Results:
        recurrence = self.recurrence
        if keeps_rows_apart:
            recurrence = recurrence._replace(module=None)
        elif isinstance(self.layout, Layout):
            recurrence = with_padding_in_mind(self.owner, recurrence, self.layout.batch)
        return plain.loop(recurrence, self.x, self.layout, self.states, self.step_axis)

    def timed(self, run: Callable[[Call], Results]) -> race.Work:
        call = copy.copy(self)
        call.x = inputs.each(timing.as_leaf, self.x)
        call.states = [None if state is None else timing.as_leaf(state) for state in self.states]
        one_step = call.first_steps(1)
        one_step.layout = Layout.plain(1, self.layout.batch)
        leaves = [*inputs.named(call.x).values(), *call.states]
        return timing.with_backward_pass(lambda: run(call), leaves, lambda: one_step.looped(True), self.torch_device)
