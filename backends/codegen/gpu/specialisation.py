"""Decides which loops with axes get a kernel for their own sizes."""

from __future__ import annotations

from collections.abc import Hashable

from rnnx.backends.ir.loop import Loop, Ref, Stage
from rnnx.backends.thresholds import gpu as thresholds


def _form(ref: Ref) -> Hashable:
    return ref.slot, ref.at, tuple(map(bool, ref.strides)), ref.table is None


def _structure(stage: Stage) -> Hashable:
    """All but its sizes. Those of weights count, since any kernel has them as constants."""
    weights = tuple((matmul.left.width, matmul.gates, stage.units) for matmul in stage.matmuls)
    return weights, stage.program, tuple(map(_form, stage.refs))


class Specialisations:
    """A loop's first few sizes are constants in its kernel. If still others come, as they do for attention over batches
    of different lengths, one more kernel reads its sizes at run time, and serves all the rest."""

    def __init__(self) -> None:
        self._sizes: dict[Hashable, list[Hashable]] = {}

    def sizes_vary(self, loop: Loop) -> bool:
        if loop.is_flat:
            return False
        known = self._sizes.setdefault(tuple(map(_structure, loop.stages)), [])
        sizes = loop.stages, loop.widths
        if sizes not in known and len(known) < thresholds.MAX_SPECIALISED_SIZES:
            known.append(sizes)
        return sizes not in known
