"""`rnnx.explain`, for a PyTorch model that has fused layers."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

import torch

from rnnx._compiler.effects import Snapshot


@contextlib.contextmanager
def restored(model: torch.nn.Module) -> Iterator[dict[int, str]]:
    """Undoes what a call may change, and gives each module's name by its id."""
    snapshot, buffers = Snapshot(model), [(buffer, buffer.clone()) for buffer in model.buffers()]
    cards = {parameter.device for parameter in model.parameters() if parameter.is_cuda}
    try:
        with torch.random.fork_rng(list(cards)):
            yield {id(module): name for name, module in model.named_modules()}
    finally:
        snapshot.undo()
        for buffer, before in buffers:
            if not torch.equal(buffer, before):
                buffer.data.copy_(before)
