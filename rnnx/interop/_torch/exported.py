"""A layer from `fuse` or `convert` as one of rnnx's own modules, which is good only for being exported."""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Iterator
from typing import Any

import torch

from rnnx import nn
from rnnx._core import random
from rnnx._engine import inputs
from rnnx._ops.creation import tensor, zeros
from rnnx._scan.recurrence import Recurrence
from rnnx.backends import registry
from rnnx.interop._from_torch import constructed, values_of
from rnnx.interop._torch import fused, stacks, whole_layer
from rnnx.interop._torch.crossing import OUR_DTYPES, THEIR_DTYPES, Crossing
from rnnx.interop._torch.layer import Fused
from rnnx.interop._torch.recurrence import CellContract
from rnnx.nn._module.member import Writer

_LAYERS = (torch.nn.LSTM, torch.nn.GRU, torch.nn.RNN)


class _TorchCell(nn.Cell):
    """Its step is the PyTorch cell's, as `fuse` traces it. Its parameters only show the shapes of that one's."""

    _framework = "torch"

    def __init__(self, layer: Fused, crossing: Crossing) -> None:
        super().__init__(layer.state_size, layer.output_size)
        name, dtype = type(layer.module).__name__, OUR_DTYPES[crossing.dtype]
        contract = CellContract(name, layer._shapes, crossing.dtype, self._single, layer.output_size)
        self._recurrence, self._crossing = Recurrence(name, layer.module, contract), crossing
        shapes = [parameter.shape for parameter in layer.module.parameters()]
        self.blanks = nn.ParameterList(zeros(tuple(shape), dtype=dtype) for shape in [(), *shapes])
        if any(isinstance(module, torch.nn.Embedding) for module in layer.module.modules()):
            self.takes_ids = nn.Embedding(1, 1, dtype=dtype)

    def forward(self, x: Any, state: Any) -> Any:
        return self._traced(x, state, None)

    def _traced(self, x: Any, state: Any, context: Any) -> Any:
        states: list[Any] = self._parts(state)
        dtypes = inputs.each(lambda part: THEIR_DTYPES[part.dtype], x)
        (y,), new, _ = fused.traced_step(self._recurrence, self._crossing, dtypes, x, states, len(states[0]), context)
        return self._packed(new) if self._output_width is None else (y, self._packed(new))


class _TorchCellWithContext(_TorchCell):
    def forward(self, x: Any, state: Any, context: Any) -> Any:  # type: ignore[override]
        return self._traced(x, state, context)


class _TorchCellWithOptionalContext(_TorchCell):
    def forward(self, x: Any, state: Any, context: Any = None) -> Any:
        return self._traced(x, state, context)


class Reversed(nn.Sequencer):
    def _export_to(self, writer: Writer, x: Any) -> Any:
        return super()._export_to(writer.reversed(), x)


def _named_after(original: torch.nn.Module, base: type[Any]) -> type[Any]:
    """Refusals name a member by its class."""
    return type(type(original).__name__, (base,), {})


def _copied_layer(module: torch.nn.RNNBase) -> nn.Module:
    """With the weights that its next call would use, so after pruning or a weight norm."""
    name = type(module).__name__
    base = next((base for base in _LAYERS if type(module).forward is base.forward), None)
    if base is None or whole_layer.is_quantised(module):
        raise ValueError(f"This {name} cannot be exported, since it is quantised or has its own forward.")
    if module._forward_hooks:
        raise ValueError(f"This {name} cannot be exported, since it has a forward hook. Remove that first.")
    stacks.prepare(module, torch.zeros(1, 1, module.input_size))
    layer = constructed(base.__name__, module)
    for key, _ in list(layer.named_parameters()):
        values = values_of(key, getattr(module, key))
        setattr(layer, key, nn.Parameter(tensor(values, values.dtype)))
    return layer


def _cell(layer: Fused, stack: contextlib.ExitStack) -> nn.Module:
    tensors = [held for held in (*layer.module.parameters(), *layer.module.buffers()) if held.is_floating_point()]
    like = tensors[0] if tensors else torch.zeros(())
    if like.dtype not in OUR_DTYPES:
        raise ValueError(f"{layer._name} is exported in float32 or float64; got {like.dtype}. Call its .float() first.")
    crossing = Crossing(like.device, like.dtype, registry.device(), widens=False)
    stack.enter_context(crossing.beside())
    stack.callback(crossing.seed.close)
    base: type[_TorchCell] = _TorchCell
    if layer._takes_context:
        is_optional = inspect.signature(layer.module.forward).parameters["context"].default is None
        base = _TorchCellWithOptionalContext if is_optional else _TorchCellWithContext
    cell: nn.Module = _named_after(layer.module, base)(layer, crossing)
    return cell


@contextlib.contextmanager
def as_ours(caller: str, model: Any) -> Iterator[nn.Module]:
    """Inside it, the PyTorch model is in eval mode."""
    if not isinstance(model, (Fused, torch.nn.RNNBase)):
        raise ValueError(
            f"Of PyTorch's modules, {caller} takes a layer from fuse or convert; got {type(model).__name__}. Write one "
            "step of the model as a cell, and fuse that."
        )
    if isinstance(model, Fused) and (model._forward_hooks or model._forward_pre_hooks):
        raise ValueError(f"{model._name} cannot be exported, since it has a forward hook. Remove that first.")
    with contextlib.ExitStack() as stack:
        for module in model.modules():
            stack.callback(setattr, module, "training", module.training)
        stack.callback(model.train, model.training)
        model.eval()
        stack.enter_context(torch.no_grad())
        inner = model.module if isinstance(model, Fused) else model
        with random.keeping_the_state():
            is_cell = not isinstance(inner, torch.nn.RNNBase)
            ours = _cell(model, stack) if is_cell and isinstance(model, Fused) else _copied_layer(inner)
        if isinstance(model, Fused):
            holder = _named_after(inner, Reversed if model.reverse else nn.Sequencer)
            ours = holder(ours, batch_first=model.batch_first)
        yield ours
