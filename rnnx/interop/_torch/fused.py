"""A PyTorch cell over a whole sequence, as one of rnnx's own."""

from __future__ import annotations

import contextlib
import functools
import math
import os
import traceback
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from rnnx._compiler.frontend import effects
from rnnx._compiler.frontend.symbolic import Untraceable
from rnnx._core import Tensor
from rnnx._core.context import context, setting
from rnnx._core.frames import with_users_line
from rnnx._engine import dispatch, inputs
from rnnx._engine.layout import Layout
from rnnx._ops.shapes import reshaped
from rnnx.backends import registry
from rnnx.backends.device import Device
from rnnx.backends.errors import DeviceError, RangeError
from rnnx.interop._torch import functions
from rnnx.interop._torch.crossing import OUR_DTYPES, Crossing
from rnnx.interop._torch.proxy import Proxy
from rnnx.interop._torch.recurrence import Inputs, Recurrence, Results, States
from rnnx.interop._torch.translator import Translator

TORCH_FOLDER = os.path.dirname(torch.__file__) + os.sep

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


def _step(recurrence: Recurrence, crossing: Crossing, dtypes: Any, x: Any, states: Sequence[Tensor]) -> list[Tensor]:
    """To the engine, states are flat, and an output that is apart from them is a first one that no step reads."""
    translator, batch, apart = Translator(crossing), len(states[0]), recurrence.output_size is not None
    shaped = [reshaped(state, (batch, *shape)) for state, shape in zip(states[apart:], recurrence.shapes, strict=True)]
    x, state = translator.step_of(dtypes, x), recurrence.packed([*map(translator.proxy, shaped)])
    try:
        with functions.noticed(), setting(context, "grad_enabled", context.grad_enabled), translator:
            returned = recurrence.function(x, state)
    except (Untraceable, DeviceError):
        raise
    except Exception as error:  # PyTorch's own loop will show whether the fault is the cell's
        reason = f"tracing it raised {type(error).__name__} ({str(error).rstrip('.')})"
        raise Untraceable(reason).with_traceback(error.__traceback__) from None
    output, new = recurrence.results(returned, batch, crossing.dtype)
    results = map(translator.ours, [output, *new] if apart else new)
    return [reshaped(result, state.shape) for result, state in zip(results, states, strict=True)]


def reason_for(error: Untraceable) -> str:
    frames = traceback.extract_tb(error.__traceback__)
    return with_users_line(str(error), [frame for frame in frames if not frame.filename.startswith(TORCH_FOLDER)])


def run(
    owner: object, recurrence: Recurrence, x: Inputs, layout: Layout, states: States, crossing: Crossing
) -> Results:
    """Raises Untraceable, having changed nothing, if the cell cannot be fused."""
    batch, shapes, apart = layout.batch, recurrence.shapes, recurrence.output_size is not None
    widths = [math.prod(shape) for shape in ((recurrence.output_shape, *shapes) if apart else shapes)]
    with (
        crossing.beside(),
        _with_pytorchs_errors(crossing.device),
        contextlib.closing(crossing.seed),
        registry.use(crossing.device),
        setting(context, "grad_enabled", torch.is_grad_enabled()),
        setting(dispatch.options, "falls_back", False),
    ):
        starts = [
            None if state is None else reshaped(crossing.enter(state), (batch, width))
            for state, width in zip([None, *states] if apart else states, widths, strict=True)
        ]
        step = functools.partial(_step, recurrence, crossing, inputs.each(lambda part: part.dtype, x))
        rows = layout.pack(inputs.each(crossing.enter, x))
        y, finals = dispatch.run(owner, step, rows, layout, starts, widths, OUR_DTYPES[crossing.dtype])
        y = reshaped(layout.unpack(y), (layout.length, batch, *recurrence.output_shape))
        finals = [reshaped(final, (batch, *shape)) for final, shape in zip(finals[apart:], shapes, strict=True)]
        output, *lasts = crossing.leave([y, *finals], first_is_saved=layout.is_dense and not layout.reverse)
    return output, lasts
