"""`rnnx.scan`, for rnnx's own tensors."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import numpy as np

from rnnx._compiler.frontend import local_attributes
from rnnx._compiler.frontend.tracing import Traced, Tracer
from rnnx._core import Tensor, batch_rows, random, trees
from rnnx._core.autograd import gradients_of
from rnnx._core.context import context
from rnnx._core.convert import as_tensor
from rnnx._engine import inputs
from rnnx._engine.step_scope import SiteKey
from rnnx._observe.libraries import is_tensor
from rnnx._ops.creation import zeros
from rnnx._scan import plain, race
from rnnx._scan.call import Call, mix_rows
from rnnx._scan.contract import TreeContract, check_functions
from rnnx._scan.fused import FusedCall
from rnnx._scan.recurrence import Recurrence, Results
from rnnx._scan.site import Site, held_by, site_of
from rnnx.backends.array import FLOAT32, next_serial
from rnnx.nn._module.module import Module


def _as_tensor(like: Tensor | None, leaf: Any, name: Callable[[], str]) -> Tensor:
    if isinstance(leaf, (Tensor, np.ndarray)):
        return as_tensor(leaf, like)
    cure = "For PyTorch's tensors, call rnnx.interop.scan."
    if not is_tensor(leaf):
        cure = "Make it a tensor with a value for each row, or let step close over it."
    raise TypeError(
        f"rnnx.scan takes rnnx's tensors and NumPy's arrays; got a {type(leaf).__name__} for {name()}. {cure}"
    )


@contextlib.contextmanager
def _holding(site: Site, step: Any) -> Iterator[Module]:
    """A module whose attributes are what the step holds."""
    holder = site.holder(Module)
    held = {f"held{number}": value for number, value in enumerate(held_by(step))}
    vars(holder).update(held)
    try:
        yield holder
    finally:
        for name in held:
            vars(holder).pop(name, None)


class _Call(Call):
    owner: Site

    @functools.cached_property
    def _site_key(self) -> SiteKey:
        return random.CallKey().of_site

    @functools.cached_property
    def _leaves(self) -> list[Tensor]:
        return [*self.states, *inputs.named(self.x).values()]

    @functools.cached_property
    def _dtype(self) -> Any:
        """That of its floats, or failing those of the step's weights."""
        floats = [leaf for leaf in self._leaves if leaf.dtype.kind == "f"]
        if not floats:
            held = [
                part._any_parameter() if isinstance(part, Module) else part
                for part in held_by(self.recurrence.function)
            ]
            floats = [part for part in held if isinstance(part, Tensor) and part.dtype.kind == "f"]
        return floats[0].dtype if floats else FLOAT32

    def obstacle(self) -> str | None:
        return None

    def settings(self) -> Hashable:
        return self._leaves[0].device, self._dtype

    def _step(self, x: Any, states: Sequence[Tensor], batch: int) -> tuple[Any, Any, Any]:
        recurrence = self.recurrence
        outputs, new = recurrence.contract.results(recurrence.call(x, states), batch)
        return outputs, new, None if recurrence.until is None else recurrence.stops(new, batch)

    def fused(self, tracer: Tracer, admit: Callable[[Traced], None]) -> Results:
        layout, specs, device = self.layout, self.recurrence.contract.states, self._leaves[0].device
        call = FusedCall(
            tracer, self._step, self.x, self.states, specs, layout.batch, self._dtype, device, self._site_key
        )
        admit(call.traced)
        outputs, finals, kept, _ = call.run(self.owner, layout)
        if layout.steps.total:
            local_attributes.store(call.locals, iter(kept).__next__)
        return [y.transpose(0, 1) for y in outputs] if self.step_axis else outputs, finals

    def looped(self, keeps_rows_apart: bool) -> Results:
        like = zeros(self.layout.batch, 1, dtype=self._dtype, device=self._leaves[0].device)
        with _holding(self.owner, self.recurrence.function) as holder:
            recurrence = self.recurrence._replace(module=holder, drops_masked_rows=self.owner in mix_rows)
            return plain.loop(recurrence, self.x, self.layout, self.states, like, self._site_key, self.step_axis)

    def timed(self, run: Callable[[Call], Results]) -> race.Work:
        def work() -> None:
            serial = next_serial()
            outputs, finals = run(self)
            results = [*outputs] or [*finals]
            seeds = [y.device.full(y.shape, 1, y.dtype) if y.requires_grad else None for y in results]
            gradients_of(results, seeds, (), within=serial)
            self._leaves[0].device.synchronize()

        return work


def _hide_rows(results: Results, sources: Sequence[Tensor]) -> None:
    """Inside a padded step of another cell, whose rows cannot be followed through a loop."""
    for source in sources:
        if mark := batch_rows.mark_of(source):
            mark.call.note_read()
    for result in (*results[0], *results[1]):
        if not any(result is source for source in sources):
            result._rows_of = None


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
    """Runs `state, y = step(state, x)` over the steps of `xs`, fused. For PyTorch's tensors, use `interop.scan`.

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
        import rnnx

        weight = rnnx.randn(8, 8, requires_grad=True)

        def step(h, x):
            h = (x + h @ weight).tanh()
            return h, h

        h, ys = rnnx.scan(step, rnnx.zeros(4, 8), rnnx.randn(10, 4, 8))
        assert h.shape == (4, 8) and ys.shape == (10, 4, 8)
        ```
    """
    check_functions(step, until)
    like = next((leaf for leaf in trees.flatten((init, xs))[1] if isinstance(leaf, Tensor)), None)
    contract = TreeContract(init, xs, steps, batch_first, functools.partial(_as_tensor, like))
    layout, site = contract.grid.layout(lengths, mask, reset), site_of(step, None)
    recurrence = Recurrence(site.label, step, contract, until)
    results = _Call(
        site, recurrence, contract.x, layout.reversed if reverse else layout, contract.init, int(batch_first), recompute
    ).run()
    if context.cell is not None:
        _hide_rows(results, [*contract.init, *contract.xs])
    return contract.returned(results)
