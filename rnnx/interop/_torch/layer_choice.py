"""Whether a call of a converted layer is rnnx's or PyTorch's. No clock is read, so the choice repeats exactly."""

from __future__ import annotations

import functools
import math
import operator

import torch
from torch.autograd import forward_ad
from torch.utils._device import DeviceContext

from rnnx._engine import dispatch
from rnnx.backends import registry
from rnnx.backends.device import Device
from rnnx.backends.errors import DeviceError
from rnnx.backends.runtime.foreign import HOST_MEMORY
from rnnx.backends.thresholds import pytorch as thresholds
from rnnx.interop._torch import crossing, graphs, hooks
from rnnx.interop._torch.layer_call import PLAIN_TYPES, LayerCall, Options, weight_shapes

PYTORCH = "pytorch"  # the path, as `explain` names it

_HOST = torch.device("cpu")
_HAS_ONEDNN = torch._C._has_mkldnn
_FORM = operator.attrgetter("dtype", "device", "layout")


def why_not_now() -> str | None:
    """Why any call is PyTorch's, whatever its arguments."""
    if reason := graphs.why_traced(_HOST):
        return reason
    if torch._C._is_any_autocast_enabled():
        return "it is called under autocast"
    if forward_ad._current_level >= 0:
        return "it is called under forward-mode differentiation"
    if torch.is_grad_enabled() and hooks.saves_through_hooks():
        return "it is called under checkpoint or other saved-tensor hooks, which must see what it saves"
    if torch._C._len_torch_dispatch_stack() > (dispatch.options.outcomes is not None):  # `explain` has one
        return "it is called under a dispatch mode, which must see each operation"
    if torch._C._len_torch_function_stack():
        modes = torch.overrides._get_current_function_mode_stack()  # type: ignore[no-untyped-call]
        if not all(isinstance(mode, DeviceContext) for mode in modes):
            return "it is called under a function mode, which must see each operation"
    return None


@functools.cache
def _device_at(kind: int, number: int) -> Device | str:
    try:
        return registry.device("cpu" if kind == HOST_MEMORY else f"cuda:{number}")
    except DeviceError as error:
        return f"rnnx cannot run there. {error}"


@functools.lru_cache(maxsize=4096)
def _gain(options: Options, steps: int, positions: int, threads: int, learns: bool, has_onednn: bool) -> float:
    """The microseconds that rnnx is expected to save. `threads` are those that get a row of the batch."""
    if options.mode == "LSTM" and has_onednn and not options.proj_size:
        kernel = "onednn"
    else:
        kernel = "plain loop" if options.mode.startswith("RNN") else "gated loop"
    balance, shapes = thresholds.BALANCES[kernel, learns], weight_shapes(options)
    cells, own_positions = options.num_layers * options.directions, positions / threads
    weights, recurrent_weights = sum(map(math.prod, shapes)), cells * math.prod(shapes[1])

    cost = balance.call_cost + balance.cell_cost * cells
    cost += balance.first_step_cost * weights * own_positions / steps / 1e6
    saving = balance.step_saving * cells * steps
    saving += balance.unit_saving * cells * options.hidden_size * own_positions / 1e3
    saving += balance.weight_saving * recurrent_weights * steps / 1e6
    return saving - cost


def is_faster_in_pytorch(call: LayerCall) -> bool:
    x, steps = call.x, call.steps
    positions = steps * call.batch if call.batch_sizes is None else x.shape[0]
    learns = torch.is_grad_enabled() and (x.requires_grad or getattr(call.weights[1], "requires_grad", False))
    has_onednn = _HAS_ONEDNN and x.is_cpu and x.dtype is torch.float32 and torch._C._get_mkldnn_enabled()
    threads = min(torch.get_num_threads(), call.batch)
    return _gain(call.options, steps, positions, threads, learns, has_onednn and positions == steps * call.batch) <= 0


def device_for(call: LayerCall) -> Device | str:
    """The device that runs it, or why PyTorch does."""
    if reason := why_not_now():
        return reason
    x, tensors = call.x, [call.x, *call.states, *call.weights]
    if not PLAIN_TYPES.issuperset(map(type, tensors)) or x.is_nested:
        return "it has a tensor of a subclass"
    if x.dtype not in (torch.float32, torch.float64):
        return f"it computes in {x.dtype}"
    if set(map(_FORM, tensors)) != {(x.dtype, x.device, torch.strided)}:
        return "its tensors differ in dtype, device or layout"
    if [weight.shape for weight in call.weights] != weight_shapes(call.options):
        return "its weights do not have the layer's sizes"
    if torch.backends.cudnn.is_acceptable(x):  # type: ignore[no-untyped-call]
        return "PyTorch calls cuDNN, with less Python around it"
    memory = crossing.dlpack_device(x.device)
    if memory is None:
        return f"rnnx cannot work in the memory of {x.device}"
    if graphs.captures(x.device):
        return "it is called while a CUDA graph is captured"
    return _device_at(*memory)
