"""A PyTorch cell over a whole sequence, as one of rnnx's own."""

from __future__ import annotations

import math
import os
import traceback
from typing import Any

import torch

from rnnx._compiler import reach
from rnnx._compiler.symbolic import Untraceable
from rnnx._core import Tensor
from rnnx._core.context import context, setting
from rnnx._core.frames import with_users_line
from rnnx._engine import dispatch, inputs
from rnnx._engine.layout import Layout
from rnnx.backends import registry
from rnnx.backends.array import DType
from rnnx.backends.errors import DeviceError
from rnnx.interop._torch import functions
from rnnx.interop._torch.crossing import OUR_DTYPES, Crossing
from rnnx.interop._torch.recurrence import Inputs, Recurrence, Results, States
from rnnx.interop._torch.translator import Translator
from rnnx.nn._cell import Cell

TORCH_FOLDER = os.path.dirname(torch.__file__) + os.sep

# What a cell does to Python's objects is looked for in the user's code and modules, as it is for any cell.
reach.add_library("torch", torch.Tensor, ("_modules", "_buffers", "_forward_hooks", "_forward_pre_hooks"))


class _Adapter(Cell):
    def __init__(self, recurrence: Recurrence, crossing: Crossing) -> None:
        super().__init__(recurrence.shapes, recurrence.output_size)
        self._recurrence, self._crossing = recurrence, crossing
        self._function = recurrence.function  # where the search for its effects finds it

    def _dtype_for(self, x: Any, owner: Any) -> DType:
        return OUR_DTYPES[self._crossing.dtype]

    def forward(self, x: Any, states: tuple[Tensor, ...]) -> Any:
        recurrence, translator = self._recurrence, Translator(self._crossing)
        x, state = inputs.each(translator.stand_in, x), recurrence.packed([*map(translator.stand_in, states)])
        try:
            with functions.noticed(), setting(context, "grad_enabled", context.grad_enabled), translator:
                returned = self._function(x, state)
        except (Untraceable, DeviceError):
            raise
        except Exception as error:  # PyTorch's own loop will show whether the fault is the cell's
            reason = f"tracing it raised {type(error).__name__} ({str(error).rstrip('.')})"
            raise Untraceable(reason).with_traceback(error.__traceback__) from None
        output, new = recurrence.results(returned, len(states[0]), self._crossing.dtype)
        values = tuple(map(translator.ours, new))
        return values if recurrence.output_size is None else (translator.ours(output), values)


def reason_for(error: Untraceable) -> str:
    frames = traceback.extract_tb(error.__traceback__)
    return with_users_line(str(error), [frame for frame in frames if not frame.filename.startswith(TORCH_FOLDER)])


def run(recurrence: Recurrence, x: Inputs, layout: Layout, states: States, crossing: Crossing) -> Results:
    """Raises Untraceable, having changed nothing, if the cell cannot be fused."""
    batch, cell = layout.batch, _Adapter(recurrence, crossing)
    with (
        crossing.beside(),
        registry.use(crossing.device),
        setting(context, "grad_enabled", torch.is_grad_enabled()),
        setting(context, "replays", False),  # nothing comes again: even the weights are borrowed anew
        setting(dispatch.options, "falls_back", False),
    ):
        given = [
            None if state is None else crossing.enter(state).reshape(batch, math.prod(shape))
            for state, shape in zip(states, recurrence.shapes, strict=True)
        ]
        y, finals = cell._run(layout.pack(inputs.each(crossing.enter, x)), layout, tuple(given))
        y = layout.unpack(y).reshape(layout.length, batch, *recurrence.output_shape)
        finals = [final.reshape(batch, *shape) for final, shape in zip(finals, recurrence.shapes, strict=True)]
        output, *lasts = crossing.leave([y, *finals], first_is_saved=layout.whole and not layout.reverse)
    return output, lasts
