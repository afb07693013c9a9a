"""PyTorch's modules. They are only read: PyTorch is not imported."""

from __future__ import annotations

import warnings
from typing import Any, cast

from rnnx import nn
from rnnx._core import Tensor, random
from rnnx._core.frames import users_level
from rnnx._ops.creation import tensor
from rnnx.interop._common import is_converted
from rnnx.nn._module.containers import Numbered

_LAYER = ("input_size", "hidden_size", "num_layers", "bias", "batch_first", "dropout", "bidirectional")
_CELL = ("input_size", "hidden_size", "bias")
_CONVOLUTION = (
    "in_channels", "out_channels", "kernel_size", "stride", "padding", "dilation", "groups", "bias", "padding_mode",
)  # fmt: skip
_ARGUMENTS: dict[str, tuple[str, ...]] = {
    "LSTM": (*_LAYER, "proj_size"),
    "GRU": _LAYER,
    "RNN": (*_LAYER, "nonlinearity"),
    "LSTMCell": _CELL,
    "GRUCell": _CELL,
    "RNNCell": (*_CELL, "nonlinearity"),
    "Linear": ("in_features", "out_features", "bias"),
    "Embedding": ("num_embeddings", "embedding_dim", "padding_idx"),
    "LayerNorm": ("normalized_shape", "eps", "elementwise_affine", "bias"),
    "RMSNorm": ("normalized_shape", "eps", "elementwise_affine"),
    "GroupNorm": ("num_groups", "num_channels", "eps", "affine", "bias"),
    "Conv1d": _CONVOLUTION,
    "Conv2d": _CONVOLUTION,
    "BatchNorm1d": ("num_features", "eps", "momentum", "affine", "track_running_stats", "bias"),
    "Dropout": ("p",),
    "LogSoftmax": ("dim",),
    "GELU": ("approximate",),
    **dict.fromkeys(("Tanh", "Sigmoid", "ReLU", "SiLU", "Identity"), ()),
    **dict.fromkeys(("Sequential", "ModuleList", "ModuleDict", "ParameterList"), ()),
}
_UNSUPPORTED = ("max_norm", "scale_grad_by_freq", "_forward_hooks", "_forward_pre_hooks", "parametrizations")
_GRADIENT_HOOKS = ("_backward_hooks", "_backward_pre_hooks", "_post_accumulate_grad_hooks")
_COMPUTING = ("forward", "__call__", "__iter__", "_conv_forward", "permute_hidden")  # the methods that a call runs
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
            for method in _COMPUTING:
                is_replaced = method in vars(module) and not (method == "forward" and is_converted(module))
                if getattr(type(module), method, None) is not getattr(base, method, None) or is_replaced:
                    raise ValueError(
                        f"{name} has its own {method}, which from_torch cannot follow. Write it as an nn.Cell."
                    )
            if found := [option for option in _UNSUPPORTED if getattr(module, option, None)]:
                raise ValueError(f"rnnx cannot represent the {found[0].strip('_')} of this {name}. Remove that first.")
            return str(base.__name__)
    raise ValueError(
        f"from_torch takes PyTorch's {', '.join(_ARGUMENTS)}; got {name}. Convert its parts one by one. A cell of "
        "your own cannot be copied, but to_c and to_onnx take the layer that fuse makes of it."
    )


def values_of(name: str, tensor: Any) -> Any:
    """NumPy has no bfloat16, so half precision is widened."""
    if tensor.is_meta:
        raise ValueError(f"{name} is on PyTorch's meta device, so it has no values. Load the model's weights first.")
    if tensor.is_complex():
        raise ValueError(f"rnnx's weights are real floats; {name} is {tensor.dtype}. Convert a model of floats.")
    values = tensor.detach().cpu()
    return (values.float() if values.is_floating_point() and values.element_size() < 4 else values).numpy()


def constructed(kind: str, module: Any) -> nn.Module:
    """rnnx's equal of a module, with its options but none of its tensors or members."""
    arguments = {name: getattr(module, name) for name in _ARGUMENTS[kind]}
    if not isinstance(arguments.get("bias", True), int):  # the attribute is the bias itself
        arguments["bias"] = module.bias is not None
    if arguments.get("dim", 0) is None:
        raise ValueError("This LogSoftmax has no dim, so PyTorch chooses one by the input's shape. Give it a dim.")
    result: nn.Module = getattr(nn, kind)(**arguments)
    return result


def _warn_of_lost_hooks(module: Any) -> None:
    holders = [module, *module.parameters(recurse=False)]
    if any(getattr(holder, name, None) for holder in holders for name in _GRADIENT_HOOKS):
        warnings.warn(
            f"The hooks on this {type(module).__name__}'s gradients are not carried over. That matters only to further "
            "training.",
            stacklevel=users_level(),
        )


class _Copier:
    """Copies each module and tensor once, so that what is shared stays shared."""

    def __init__(self) -> None:
        self._copies: dict[int, Any] = {}  # by the original's id
        self._names: dict[int, str] = {}  # of the parameters, by the address of their values

    def _parameter(self, name: str, weight: Any) -> nn.Parameter:
        if id(weight) not in self._copies:
            values = values_of(name, weight)
            if values.dtype.kind != "f":
                raise ValueError(f"rnnx's weights are real floats; {name} is {weight.dtype}. Make it a buffer.")
            if weight.numel() and (first := self._names.setdefault(weight.data_ptr(), name)) != name:
                warnings.warn(
                    f"{first} and {name} are two parameters in the same memory, and their copies will learn apart. To "
                    "keep them tied, make them one parameter.",
                    stacklevel=users_level(),
                )
            self._copies[id(weight)] = nn.Parameter(tensor(values, values.dtype), weight.requires_grad)
        return cast(nn.Parameter, self._copies[id(weight)])

    def _buffer(self, name: str, buffer: Any) -> Tensor:
        if id(buffer) not in self._copies:
            values = values_of(name, buffer)
            self._copies[id(buffer)] = tensor(values, values.dtype if values.dtype.kind == "f" else None)
        return cast(Tensor, self._copies[id(buffer)])

    def _copy_tensors(self, module: Any, result: nn.Module, prefix: str) -> None:
        """Copies parameters and buffers, also those that a user has added or set to None."""
        shapes = {name: own.shape for name, own in result._saved_tensors().items()}
        given = {**module._parameters, **module._buffers}
        for name, shape in shapes.items():
            if name not in given or (given[name] is not None and given[name].shape != shape):
                raise ValueError(
                    f"By this {type(module).__name__}'s sizes, {prefix}{name} should be a parameter or a buffer of "
                    f"shape {shape}. Make a new layer, and copy the weights into it."
                )
        for name, weight in module._parameters.items():
            setattr(result, name, None if weight is None else self._parameter(prefix + name, weight))
        for name, buffer in module._buffers.items():
            vars(result).pop(name, None)  # which may be a parameter here
            copy = None if buffer is None else self._buffer(prefix + name, buffer)
            result.register_buffer(name, copy, name not in module._non_persistent_buffers_set)

    def module(self, module: Any, prefix: str = "") -> nn.Module:
        if id(module) in self._copies:
            return cast(nn.Module, self._copies[id(module)])
        kind = _kind(module)
        _warn_of_lost_hooks(module)
        result = self._copies[id(module)] = constructed(kind, module)
        if kind == "ParameterList" and len(module) != len(module._parameters):
            raise ValueError("This ParameterList holds something that is not a parameter. Take that out first.")
        self._copy_tensors(module, result, prefix)
        for index, (name, member) in enumerate(module._modules.items()):
            copy = self.module(member, f"{prefix}{name}.")
            if isinstance(result, nn.ModuleDict):
                result[name] = copy
            else:
                setattr(result, str(index) if isinstance(result, Numbered) else name, copy)
        result.training = module.training
        return result


def from_torch(module: Any) -> Any:
    """A copy of a PyTorch layer or cell, on the default device, with its mode and its tied and frozen weights.

    Args:
        module: A layer or a container of `torch.nn` that `rnnx.nn` has under the same name. One with its own `forward`
            is refused.

    Returns:
        The module of `rnnx.nn`. It shares no memory with the original.

    Example:
        ```python
        import torch
        import rnnx

        original, x = torch.nn.LSTM(3, 8), torch.randn(10, 4, 3)
        y, _ = rnnx.interop.from_torch(original)(x.numpy())
        assert rnnx.allclose(y, original(x)[0].detach().numpy(), atol=1e-5)
        ```
    """
    with random.keeping_the_state():
        return _Copier().module(module)
