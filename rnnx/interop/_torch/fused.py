"""A PyTorch step over a whole sequence, on rnnx's engine."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from rnnx._compiler.frontend import effects, local_attributes
from rnnx._compiler.frontend.symbolic import Symbolic, Untraceable
from rnnx._compiler.frontend.tracing import Traced, Tracer
from rnnx._core import Tensor, random
from rnnx._core.context import context, setting
from rnnx._engine import inputs
from rnnx._scan.call import Call
from rnnx._scan.fused import FusedCall
from rnnx._scan.recurrence import Recurrence, Results, Spec
from rnnx.backends import registry
from rnnx.backends.array import INT32
from rnnx.backends.device import Device
from rnnx.backends.errors import DeviceError, RangeError
from rnnx.interop._torch import functions
from rnnx.interop._torch.crossing import NARROW, OUR_DTYPES, THEIR_DTYPES, Crossing
from rnnx.interop._torch.proxy import Proxy
from rnnx.interop._torch.translator import Translator

effects.SYMBOLIC_TYPES.append(Proxy)


class _BadValueError(RangeError, torch.linalg.LinAlgError):  # type: ignore[name-defined, misc]
    """Whichever of IndexError, ValueError, RuntimeError and LinAlgError PyTorch would have raised catches it."""


@contextlib.contextmanager
def _with_pytorchs_errors(device: Device) -> Iterator[None]:
    try:
        try:
            yield
        except Untraceable:
            device.raise_fault()  # of a check that the trace had made, or a later call would be blamed
            raise
    except RangeError as error:
        raise _BadValueError(str(error)).with_traceback(error.__traceback__) from None


def _as_real(tensor: torch.Tensor) -> torch.Tensor:
    """A complex tensor crosses as pairs of reals, on one more axis."""
    return torch.view_as_real(tensor.resolve_conj()) if tensor.dtype.is_complex else tensor


def _restored(tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """In the dtype that it had before it crossed."""
    if dtype.is_complex:
        return torch.view_as_complex(tensor)
    return tensor if tensor.dtype == dtype else tensor.to(dtype)


def _symbolic_of(translator: Translator, value: Any) -> Tensor | None:
    if not translator.stands_in(value):
        return None
    ours = translator.ours(value)
    if not isinstance(ours, Symbolic) or value.dtype not in OUR_DTYPES:
        raise Untraceable(f"it keeps a tensor of {value.dtype} in an attribute")
    return ours


def traced_step(
    recurrence: Recurrence,
    crossing: Crossing,
    dtypes: Any,
    x: Any,
    states: Sequence[Tensor],
    batch: int,
    of_context: Any = None,
) -> Any:
    """The `Step` of a `FusedCall`. `dtypes` are those of the input in PyTorch. An export's context is symbolic too."""
    translator, contract, trace = Translator(crossing), recurrence.contract, context.cell
    trace.foreign = functools.partial(_symbolic_of, translator)  # type: ignore[union-attr]

    def proxy(value: Tensor, dtype: torch.dtype) -> Any:
        made = translator.step_of(dtype, value)
        if not dtype.is_complex:
            return made
        with translator:
            return torch.view_as_complex(made)

    def ours(result: torch.Tensor) -> Any:
        if result.dtype.is_complex:
            with translator:
                result = torch.view_as_real(result)
        return translator.ours(result)

    try:
        x = {name: proxy(x[name], own) for name, own in dtypes.items()} if isinstance(x, dict) else proxy(x, dtypes)
        given = [proxy(state, spec.dtype) for state, spec in zip(states, contract.states, strict=True)]
        if of_context is not None:
            proxies = inputs.each(lambda part: proxy(part, THEIR_DTYPES[part.dtype]), of_context)
            recurrence = recurrence._replace(context=proxies)
        with functions.noticed(), setting(context, "grad_enabled", context.grad_enabled):
            with translator:
                returned = recurrence.call(x, given)
            with translator if crossing.widens else contextlib.nullcontext():  # which may convert a state
                outputs, new = contract.results(returned, batch)
            with translator if recurrence.until else contextlib.nullcontext():
                stop = None if recurrence.until is None else recurrence.stops(new, batch)
        return [*map(ours, outputs)], [*map(ours, new)], translator.ours(stop)
    except (Untraceable, DeviceError):
        raise
    except Exception as error:  # PyTorch's own loop will show whether the fault is the step's
        reason = f"tracing it raised {type(error).__name__} ({str(error).rstrip('.')})"
        raise Untraceable(reason).with_traceback(error.__traceback__) from None


def _our_spec(spec: Spec, crossing: Crossing) -> Spec:
    shape, dtype = ((*spec.shape, 2), spec.dtype.to_real()) if spec.dtype.is_complex else spec
    if dtype not in OUR_DTYPES and dtype not in NARROW:
        raise Untraceable(f"it has a state of {spec.dtype}")
    return Spec(shape, INT32 if dtype in NARROW else OUR_DTYPES[dtype])


def run(call: Call, crossing: Crossing, tracer: Tracer, admit: Callable[[Traced], None]) -> Results:
    """Raises Untraceable, having changed nothing, if the step cannot be fused."""
    recurrence, layout, contract = call.recurrence, call.layout, call.recurrence.contract
    with (
        crossing.beside(),
        _with_pytorchs_errors(crossing.device),
        contextlib.closing(crossing.seed),
        registry.use(crossing.device),
        setting(context, "grad_enabled", torch.is_grad_enabled()),
    ):
        specs = [_our_spec(spec, crossing) for spec in contract.states]
        x = inputs.each(lambda part: crossing.enter(_as_real(part)), call.x)
        states = [None if state is None else crossing.enter(_as_real(state)) for state in call.states]
        step = functools.partial(traced_step, recurrence, crossing, inputs.each(lambda part: part.dtype, call.x))
        dtype = OUR_DTYPES[crossing.dtype]
        fused = FusedCall(
            tracer, step, x, states, specs, layout.batch, dtype, crossing.device, random.CallKey().of_site
        )
        admit(fused.traced)
        outputs, finals, kept, saved = fused.run(call.owner, layout)
        outputs = [y.transpose(0, 1) for y in outputs] if call.step_axis else outputs
        # An attribute that is also a state is one tensor with it, as in a loop.
        distinct = {id(result): result for result in (*outputs, *finals, *kept)}
        theirs = dict(zip(distinct, crossing.leave(list(distinct.values()), saved), strict=True))

    results = (theirs[id(result)] for result in (*outputs, *finals, *kept))
    ys, lasts = (
        [_restored(next(results), dtype) for _, dtype in own] for own in (contract.outputs or (), contract.states)
    )
    if layout.steps.total:
        local_attributes.store(fused.locals, results.__next__)
    return ys, lasts
