"""PyTorch's modules. They are only read: PyTorch is not imported."""

from __future__ import annotations

from typing import Any

from rnnx import nn
from rnnx.interop._common import keeping_the_random_state, precision

_LAYER = ("input_size", "hidden_size", "num_layers", "bias", "batch_first", "dropout", "bidirectional")
_CELL = ("input_size", "hidden_size", "bias")
_CONVOLUTION = (
    "in_channels", "out_channels", "kernel_size", "stride", "padding", "dilation", "groups", "bias", "padding_mode",
)  # fmt: skip
_ARGUMENTS = {
    "LSTM": (*_LAYER, "proj_size"),
    "GRU": _LAYER,
    "RNN": (*_LAYER, "nonlinearity"),
    "LSTMCell": _CELL,
    "GRUCell": _CELL,
    "RNNCell": (*_CELL, "nonlinearity"),
    "Linear": ("in_features", "out_features", "bias"),
    "Embedding": ("num_embeddings", "embedding_dim", "padding_idx"),
    "LayerNorm": ("normalized_shape", "eps", "elementwise_affine", "bias"),
    "Conv1d": _CONVOLUTION,
    "Conv2d": _CONVOLUTION,
    "BatchNorm1d": ("num_features", "eps", "momentum", "affine", "track_running_stats", "bias"),
    "Dropout": ("p",),
    "LogSoftmax": ("dim",),
    "Tanh": (),
    "Sigmoid": (),
    "ReLU": (),
    "Sequential": (),
    "ModuleList": (),
}
_UNSUPPORTED = ("max_norm", "scale_grad_by_freq", "_forward_hooks", "_forward_pre_hooks", "parametrizations")
# Wrappers, and the attribute under which each keeps the model.
_WRAPPERS = {"OptimizedModule": "_orig_mod", "DataParallel": "module", "DistributedDataParallel": "module"}


def _kind(module: Any) -> str:
    """The name of PyTorch's class whose computation this module has."""
    name = type(module).__name__
    bases: tuple[Any, ...] = type(module).__mro__
    if any(base.__module__.startswith("torch.ao.") and ".quantiz" in base.__module__ for base in bases):
        raise ValueError(
            f"This {name} is quantised, and rnnx computes in floats. Convert the model from before it was quantised."
        )
    if name in _WRAPPERS:
        raise ValueError(f"This {name} only wraps a model. Convert the model itself, which is its .{_WRAPPERS[name]}.")
    if any(base.__module__.startswith("torch.jit.") for base in bases):
        raise ValueError(f"This {name} is TorchScript. Load its state_dict() into the plain module, and convert that.")
    for base in bases:
        if base.__module__.startswith("torch.nn.modules.") and base.__name__ in _ARGUMENTS:
            if type(module).forward is not base.forward or "forward" in vars(module):
                raise ValueError(f"{name} has its own forward, which from_torch cannot follow. Write it as an nn.Cell.")
            if found := [option for option in _UNSUPPORTED if getattr(module, option, None)]:
                raise ValueError(f"rnnx cannot represent the {found[0].strip('_')} of this {name}. Remove that first.")
            return str(base.__name__)
    raise ValueError(f"from_torch takes PyTorch's {', '.join(_ARGUMENTS)}; got {name}. Convert its parts one by one.")


def _values(name: str, weight: Any) -> Any:
    """NumPy has no bfloat16, and every float fits in a double."""
    if weight.is_meta:
        raise ValueError(f"{name} is on PyTorch's meta device, so it has no values. Load the model's weights first.")
    if not weight.is_floating_point():
        raise ValueError(f"rnnx's weights are real floats; {name} is {weight.dtype}. Convert a model of floats.")
    return weight.detach().cpu().double()


def _convert(module: Any, tied: dict[int, nn.Parameter]) -> nn.Module:
    kind, weights = _kind(module), dict(module.named_parameters(recurse=False, remove_duplicate=False))
    arguments = {name: getattr(module, name) for name in _ARGUMENTS[kind]}
    if kind in ("Linear", "LayerNorm", "Conv1d", "Conv2d", "BatchNorm1d"):
        arguments["bias"] = module.bias is not None
    if arguments.get("dim", 0) is None:
        raise ValueError("This LogSoftmax has no dim, so PyTorch chooses one by the input's shape. Give it a dim.")
    averages = dict(module.named_buffers()) if kind == "BatchNorm1d" else {}
    if first := [*weights.values(), *averages.values()][:1]:
        arguments["dtype"] = precision(first[0].dtype)
    if kind in ("Sequential", "ModuleList"):
        members = [_convert(member, tied) for member in module]
        result: nn.Module = nn.Sequential(*members) if kind == "Sequential" else nn.ModuleList(members)
    else:
        result = getattr(nn, kind)(**arguments)
        result.load_state_dict({name: _values(name, weight) for name, weight in weights.items()} | averages)
        for name, weight in weights.items():
            own = getattr(result, name).requires_grad_(weight.requires_grad)
            setattr(result, name, tied.setdefault(id(weight), own))
    result.training = module.training
    return result


def from_torch(module: Any) -> Any:
    """A copy of a PyTorch layer or cell, on the default device, with its mode and its tied and frozen weights."""
    with keeping_the_random_state():
        return _convert(module, {})
