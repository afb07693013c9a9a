"""`scan`, for PyTorch's tensors. PyTorch is imported only when it is called."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable
from typing import Any

from rnnx.interop._fuse import check_torch
from rnnx.nn import _explain


def scan(
    step: Callable[[Any, Any], tuple[Any, Any]],
    init: Any,
    xs: Any = None,
    *,
    steps: int | None = None,
    batch_first: bool = False,
    reverse: bool = False,
    lengths: Any = None,
    mask: Any = None,
    reset: Any = None,
    until: Callable[[Any], Any] | None = None,
    recompute: bool = False,
) -> tuple[Any, Any]:
    """Runs `state, y = step(state, x)` over the steps of `xs`, fused, on PyTorch's tensors and under its autograd.

    Returns the final state and the stacked `y`. Where the step cannot fuse, or its own loop is faster, that loop runs.

        def step(state, x):
            u, dt, b, c = x
            state = (A * dt[..., None]).exp() * state + (dt * u)[..., None] * b[:, None]
            return state, (state @ c[..., None])[..., 0]

        state, y = rnnx.interop.scan(step, torch.zeros(batch, channels, 16), (u, dt, b, c), batch_first=True)

    `init`, `xs` and `y` are tensors or None, or tuples, lists, dicts, named tuples and dataclasses of them.

    step         any callable. The modules and tensors that it closes over get their gradients
    init         the first state. Each tensor is (batch, ...), and keeps its shape and its dtype
    xs           each tensor is (steps, batch, ...). Without any, `x` is None
    steps        how many to take, if there is no `xs`
    batch_first  `xs`, the outputs, `mask` and `reset` have the batch before the steps
    reverse      run from the last step to the first. The outputs keep the order of `xs`
    lengths      (batch,): right padding, in any order; 0 is allowed
    mask         (steps, batch): at a False step `y` is zero, the state passes through, and `x` is never read
    reset        (steps, batch): at a True step a new sequence starts, from a zero state
    until        gives (batch,) booleans from each new state. Once a row's is True, its later steps are masked
    recompute    keep the states only at intervals, and compute the rest again in the backward pass
    """
    if "rnnx.interop._torch.scan" not in sys.modules:
        check_torch("scan")
    from rnnx.interop._torch.scan import run

    results: tuple[Any, Any] = run(
        step, init, xs, steps, batch_first, reverse, (lengths, mask, reset), until, recompute
    )
    return results


def _leaving_pytorch_unchanged() -> contextlib.AbstractContextManager[None]:
    if "torch" not in sys.modules:
        return contextlib.nullcontext()
    from rnnx.interop._torch.explanation import changing_nothing

    return changing_nothing()


_explain.FOREIGN_REHEARSALS.append(_leaving_pytorch_unchanged)
