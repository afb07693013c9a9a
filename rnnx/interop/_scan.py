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

    Where the step cannot fuse, or its own loop is faster, that loop runs.

    `init`, `xs` and `y` are tensors or None, or tuples, lists, dicts, named tuples and dataclasses of them.

    Args:
        step: Any callable that returns `(state, y)`. The modules and tensors that it closes over get their gradients.
        init: The first state. Each tensor is (batch, ...), and keeps its shape and its dtype.
        xs: The inputs. Each tensor is (steps, batch, ...). Without any, `x` is None.
        steps: How many steps to take, if there is no `xs`.
        batch_first: Whether `xs`, the outputs, `mask` and `reset` have the batch before the steps.
        reverse: Whether to run from the last step to the first. The outputs keep the order of `xs`.
        lengths: (batch,) integers, for right padding. They may be in any order, and 0 is allowed.
        mask: (steps, batch) booleans. At a False step `y` is zero, the state passes through, and `x` is never read.
        reset: (steps, batch) booleans. At a True step a new sequence starts, from a zero state, not from `init`.
        until: A function that gives (batch,) booleans from each new state. Once a row's is True, its later steps are
            masked.
        recompute: Whether to keep the states only at intervals, and compute the rest again in the backward pass. It
            trades time for memory.

    Returns:
        The final state, and every step's `y` stacked as (steps, batch, ...).

    Example:
        ```python
        import torch
        import rnnx

        decay = torch.rand(8, requires_grad=True)

        def step(h, x):
            h = decay * h + (1 - decay) * x
            return h, h

        h, ys = rnnx.interop.scan(step, torch.zeros(4, 8), torch.randn(10, 4, 8))
        ys.sum().backward()
        assert ys.shape == (10, 4, 8) and decay.grad.shape == (8,)
        ```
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
