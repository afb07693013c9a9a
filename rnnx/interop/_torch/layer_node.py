"""Runs a call of a converted layer on rnnx, as one node of PyTorch's autograd."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch.nn import functional

from rnnx._core import Tensor
from rnnx._core.autograd import gradients_of
from rnnx._core.context import context, setting
from rnnx._engine import dispatch
from rnnx._engine.layout import Layout
from rnnx.backends.array import Array
from rnnx.backends.device import Device
from rnnx.interop._torch import graphs, layer_choice, packed, recurrent
from rnnx.interop._torch.crossing import Crossing, _keeps_graph
from rnnx.interop._torch.layer_call import LayerCall

Gradients = Sequence[torch.Tensor | None]


class _Pass:
    """A forward pass on rnnx, which lives until its backward pass."""

    def __init__(self, owner: object, call: LayerCall, layout: Layout, device: Device, wanted: Sequence[bool]) -> None:
        self._crossing = crossing = Crossing(call.x.device, call.x.dtype, device, widens=False)
        with crossing.beside(), setting(context, "grad_enabled", any(wanted)):
            self._leaves = [Tensor._wrap(crossing.array(tensor)) for tensor in (call.x, *call.states, *call.weights)]
            for leaf, learns in zip(self._leaves, wanted, strict=False):
                leaf._requires_grad = learns
            x, *states = self._leaves[: 1 + len(call.states)]
            self._results = recurrent.run_layers(
                owner, call.options, layout, x, states, self._leaves[1 + len(states) :]
            )
            arrays = [result._array for result in self._results]
            if any(wanted):  # the backward pass reads the output, which the caller may change in place
                arrays[0] = device.copy(arrays[0])
            self.outputs = [crossing.tensor(device.dense(array)) for array in arrays]

    def gradients(self, seeds: Gradients, again: bool) -> Gradients:
        crossing, claimed = self._crossing, set()

        def own(array: Array) -> Array:
            """PyTorch may keep a gradient and write to it, so none may share memory with another."""
            is_shared = array.storage in claimed or array.storage.size != array.size
            claimed.add(array.storage)
            return crossing.device.copy(array) if is_shared else array

        with crossing.beside():
            found = gradients_of(self._results, list(map(crossing.gradient, seeds)), self._leaves, int(again))
            return [None if array is None else crossing.tensor(own(array)) for array in found]


def _is_plain(seed: torch.Tensor | None) -> bool:
    functorch = torch._C._functorch
    if seed is None:
        return True
    return type(seed) is torch.Tensor and not (
        functorch.is_legacy_batchedtensor(seed) or functorch.is_batchedtensor(seed)
    )


def _gradients_by_pytorch(call: LayerCall, wanted: Sequence[bool], seeds: Gradients) -> Gradients:
    """It takes the forward pass again. Its gradients can be batched, and have gradients of their own."""
    makes_graph = torch.is_grad_enabled()
    with torch.enable_grad(), torch.autocast(call.x.device.type, enabled=False):
        x, *others = given = [tensor.view_as(tensor) for tensor in (call.x, *call.states, *call.weights)]
        results = call._replace(x=x, states=others[: len(call.states)], weights=others[len(call.states) :]).by_pytorch()
    seeded = [(result, seed) for result, seed in zip(results, seeds, strict=True) if seed is not None]
    learning = [tensor for tensor, learns in zip(given, wanted, strict=True) if learns]
    outputs, present = [result for result, _ in seeded], [seed for _, seed in seeded]
    found = iter(torch.autograd.grad(outputs, learning, present, create_graph=makes_graph, allow_unused=True))
    return [next(found) if learns else None for learns in wanted]


class _Node(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, owner: object, call: LayerCall, layout: Layout, device: Device, *tensors: Any) -> Any:
        ctx.save_for_backward(*tensors)  # so that PyTorch refuses a pass after a write in place, or a second pass
        ctx.set_materialize_grads(False)
        ctx.forward_pass = _Pass(owner, call, layout, device, ctx.needs_input_grad[4:])
        ctx.addresses = list(map(torch.Tensor.data_ptr, tensors))
        ctx.form = call.options, call.batch_sizes, call.batch, len(call.states)
        outputs, ctx.forward_pass.outputs = ctx.forward_pass.outputs, []  # which would be a cycle
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *seeds: torch.Tensor | None) -> Any:
        tensors, forward_pass, again = ctx.saved_tensors, ctx.forward_pass, _keeps_graph()
        if not again:
            ctx.forward_pass = None
        has_moved = list(map(torch.Tensor.data_ptr, tensors)) != ctx.addresses  # as when FSDP reshards
        is_ours = not (torch.is_grad_enabled() or has_moved or graphs.why_traced(tensors[0].device))
        if is_ours and all(map(_is_plain, seeds)):
            return None, None, None, None, *forward_pass.gradients(seeds, again)
        (options, batch_sizes, batch, count), (x, *others) = ctx.form, tensors
        call = LayerCall(options, x, batch_sizes, others[:count], others[count:], False, batch)
        return None, None, None, None, *_gradients_by_pytorch(call, ctx.needs_input_grad[4:], seeds)


def _fused(owner: object, call: LayerCall, layout: Layout, device: Device) -> Sequence[torch.Tensor]:
    tensors = call.x, *call.states, *call.weights
    if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors):
        results: Sequence[torch.Tensor] = _Node.apply(owner, call, layout, device, *tensors)  # type: ignore[no-untyped-call]
        return results
    return _Pass(owner, call, layout, device, ()).outputs


def _left_to_pytorch(owner: object, call: LayerCall, reason: str) -> Sequence[torch.Tensor]:
    dispatch.report(owner, layer_choice.PYTORCH, reason)
    return call.by_pytorch()


def run(owner: object, call: LayerCall) -> Sequence[torch.Tensor]:
    """The output, and then each tensor of the final state."""
    device = layer_choice.device_for(call)
    if isinstance(device, str):
        return _left_to_pytorch(owner, call, device)
    if call.batch_sizes is None:
        layout: Layout | None = Layout.plain(call.steps, call.batch)
    else:
        layout = packed.layout_of(call.x, call.batch_sizes)
    if layout is None:
        return _left_to_pytorch(owner, call, "its packing is invalid")

    options, x = call.options, call.x.transpose(0, 1) if call.batch_first else call.x
    if not (options.dropout and options.training and options.num_layers > 1):
        x, *finals = _fused(owner, call._replace(x=x, batch_first=False), layout, device)
    else:  # PyTorch draws the masks, so a seed gives the same ones as before
        lasts = []
        for layer in range(options.num_layers):
            x = functional.dropout(x, options.dropout) if layer else x
            x, *last = _fused(owner, call.of_layer(layer, x), layout, device)
            lasts.append(last)
        finals = [torch.cat(parts) for parts in zip(*lasts, strict=True)]
    return [x.transpose(0, 1) if call.batch_first else x, *finals]
