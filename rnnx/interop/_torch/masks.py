"""A call's masks as PyTorch's tensors, for the steps that PyTorch takes itself."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from rnnx._core.convert import on_host
from rnnx._engine.layout import Flags, Layout
from rnnx.nn._recurrent.masks import Grid

Rows = torch.Tensor | None  # (batch,) booleans, or None if all are known to be False


class StepMasks(NamedTuple):
    """Each step's flags, in the order in which a direction takes the steps."""

    dead: Sequence[Rows]
    cuts: Sequence[Rows]  # the state is zeroed before step t, or at [-1] after the last
    idle: Sequence[bool]  # all the rows are known to be dead
    reverse: bool


class TracedLayout(NamedTuple):
    """Replaces a layout while PyTorch makes a graph. No value is read, so the masks stay inputs of that graph."""

    reason: str
    length: int
    batch: int
    dead: torch.Tensor | None  # (steps, batch)
    reset: torch.Tensor | None
    reverse: bool = False

    @property
    def reversed(self) -> TracedLayout:
        return self._replace(reverse=not self.reverse)


def _checked(grid: Grid, name: str, given: Any, torch_device: torch.device) -> torch.Tensor:
    """A mask or lengths, checked by `Grid`. A traced tensor has no values, so zeros of its shape are checked."""

    def check(values: Any) -> None:
        sized = grid._replace(length=int(grid.length), batch=int(grid.batch))
        sized.masks(**{"lengths": None, "mask": None, "reset": None, name: values})

    if not isinstance(given, torch.Tensor):
        check(given)
        return torch.tensor(on_host(given).copy(), device=torch_device)
    axes = (grid.batch, grid.length) if grid.batch_first else (grid.length, grid.batch)
    if given.shape != ((grid.batch,) if name == "lengths" else axes) or (
        name == "lengths" and given.is_floating_point()
    ):
        check(np.zeros([int(size) for size in given.shape], float if given.is_floating_point() else int))
    return given.to(torch_device)


def traced_layout(
    reason: str, grid: Grid, torch_device: torch.device, lengths: Any, mask: Any, reset: Any
) -> TracedLayout:
    def by_step(name: str, given: Any) -> torch.Tensor:
        flags = _checked(grid, name, given, torch_device).bool()
        return flags.t() if grid.batch_first else flags

    dead = None if mask is None else ~by_step("mask", mask)
    if lengths is not None:
        padding = torch.arange(grid.length, device=torch_device)[:, None] >= _checked(
            grid, "lengths", lengths, torch_device
        )
        dead = padding if dead is None else dead | padding
    return TracedLayout(reason, int(grid.length), grid.batch, dead, None if reset is None else by_step("reset", reset))


def _of_traced(layout: TracedLayout) -> StepMasks:
    unflagged: list[Rows] = [None] * layout.length
    dead, reset = (unflagged if flags is None else list(flags.unbind()) for flags in (layout.dead, layout.reset))
    idle = [False] * layout.length
    if layout.reverse:  # which reaches the border between two sequences from the other side, and never reset[0]
        return StepMasks(dead[::-1], [None, *reset[:0:-1], None], idle, reverse=True)
    return StepMasks(dead, [*reset, None], idle, reverse=False)


def step_masks(layout: Layout | TracedLayout, torch_device: torch.device) -> StepMasks:
    def by_step(flags: Flags) -> list[Rows]:
        on_device = torch.tensor(flags.copy(), device=torch_device)
        return [rows if known.any() else None for rows, known in zip(on_device, flags, strict=True)]

    if isinstance(layout, TracedLayout):
        return _of_traced(layout)
    if layout.is_dense:
        unflagged = [None] * layout.length
        return StepMasks(unflagged, [*unflagged, None], [not layout.batch] * layout.length, layout.reverse)
    idle = [not live.any() for live in layout.live]
    return StepMasks(by_step(~layout.live), by_step(layout.cuts), idle, layout.reverse)
