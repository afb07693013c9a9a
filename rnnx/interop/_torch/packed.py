"""PyTorch's packed sequences. Their order is that of a `Layout`, so their data needs no moving."""

from __future__ import annotations

import functools

import numpy as np
import torch
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence

from rnnx._engine.layout import Layout, no_masks


@functools.lru_cache(maxsize=8)
def _layout(counts: tuple[int, ...]) -> Layout | None:
    if not counts or counts[-1] < 1 or list(counts) != sorted(counts, reverse=True):
        return None
    live = np.arange(counts[0]) < np.array(counts)[:, None]
    return Layout(no_masks(*live.shape)._replace(live=live))


def layout_of(data: torch.Tensor, batch_sizes: torch.Tensor) -> Layout | None:
    """Its rows are the sorted ones. None if the sizes are not those of a packing of this data."""
    if not (batch_sizes.is_cpu and batch_sizes.ndim == 1 and batch_sizes.dtype == torch.int64):
        return None
    layout = _layout(tuple(batch_sizes.tolist()))
    return layout if layout is not None and layout.steps.total == len(data) else None


def packed_like(x: PackedSequence, y: torch.Tensor, lengths: torch.Tensor) -> PackedSequence:
    """Packs y, which is (steps, batch, ...) in the caller's order. Rows of equal length keep their order in x."""
    if x.sorted_indices is not None:
        y, lengths = y.index_select(1, x.sorted_indices), lengths[x.sorted_indices.cpu()]
    return PackedSequence(pack_padded_sequence(y, lengths).data, *x[1:])
