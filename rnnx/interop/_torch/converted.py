"""What `convert` puts on one of PyTorch's recurrent layers.

The layer keeps its class, since quantisation and much other code go by the exact type. So its `forward` is an attribute
of the instance, which shows TorchScript and `inspect` the method that it replaces.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch.nn.utils.rnn import PackedSequence
from torch.overrides import TorchFunctionMode

from rnnx._core.context import context
from rnnx._engine import dispatch
from rnnx.interop._torch import layer_choice, layer_node
from rnnx.interop._torch.layer_call import FUNCTIONS, PLAIN_TYPES, LayerCall, Options

_LAYERS = (torch.nn.LSTM, torch.nn.GRU, torch.nn.RNN)
# The methods that PyTorch's `forward` calls, and a subclass may replace.
_STEPS_OF_FORWARD = (
    "forward", "check_forward_args", "check_input", "check_hidden_size", "get_expected_hidden_size",
    "get_expected_cell_size", "permute_hidden",
)  # fmt: skip
_MODES = {function: mode for mode, function in FUNCTIONS.items()}
_options_of = operator.attrgetter(*Options._fields)


def _has_stock_forward(layer: torch.nn.Module) -> bool:
    base = next(kind for kind in _LAYERS if isinstance(layer, kind))
    own = [name for name in _STEPS_OF_FORWARD if getattr(type(layer), name, None) is not getattr(base, name, None)]
    return not own and vars(layer).keys().isdisjoint(_STEPS_OF_FORWARD)


class _Interception(TorchFunctionMode):
    """Around a subclass's own `forward`. It takes over where that reaches `torch.lstm` or one of its kind."""

    def __init__(self, run: Callable[[LayerCall], Any]) -> None:
        super().__init__()
        self._run = run

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        call = LayerCall.of_arguments(_MODES[func], args) if func in _MODES and not kwargs else None
        return func(*args, **(kwargs or {})) if call is None else tuple(self._run(call))


class ConvertedForward:
    """A converted layer's `forward`."""

    def __init__(self, layer: Any, replaced: Any, is_stock: bool) -> None:
        """`replaced` is a `forward` that the instance already had, or None."""
        self.layer, self.replaced, self._is_stock = layer, replaced, is_stock
        self.replaces_class_forward = replaced is None
        self.__module__ = type(layer).forward.__module__  # by which TorchScript finds the method's overloads

    def __reduce__(self) -> tuple[Any, ...]:
        return ConvertedForward, (self.layer, self.replaced, self._is_stock)

    def __repr__(self) -> str:
        return f"<forward of a {type(self.layer).__name__} that runs on rnnx>"

    @property
    def __wrapped__(self) -> Any:
        return self.replaced or type(self.layer).forward.__get__(self.layer)

    @property  # type: ignore[misc]
    def __class__(self) -> type:  # so that `inspect` finds the source
        return type(self.__wrapped__)

    def __getattr__(self, name: str) -> Any:
        if name not in ("__func__", "__self__", "__name__", "__qualname__", "__code__", "__globals__", "__closure__"):
            raise AttributeError(name)
        return getattr(self.__wrapped__, name)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return (self.replaced or functools.partial(type(self.layer).forward, self.layer))(*args, **kwargs)
        return self._forward(args, kwargs)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _forward(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """A small call must be no slower than before. So it skips PyTorch's checks, and all of ours that it can."""
        if context.cell is not None:  # the cell's trace takes in PyTorch's operations
            return self.__wrapped__(*args, **kwargs)
        if self._is_stock and not torch._C._get_tracing_state():
            try:
                x, hx = _input_and_state(*args, **kwargs)
            except TypeError:
                x = hx = None
            if results := self._packed(x, hx) if isinstance(x, PackedSequence) else self._padded(x, hx):
                return results
        reason = layer_choice.why_not_now()
        if reason or self._is_stock:
            reason = reason or "its arguments are not plain tensors of the layer's sizes"
            dispatch.report(self.layer, layer_choice.PYTORCH, reason)
            return self.__wrapped__(*args, **kwargs)
        with _Interception(self._run):
            return self.__wrapped__(*args, **kwargs)

    def _run(self, call: LayerCall) -> Any:
        if layer_choice.is_faster_in_pytorch(call):
            dispatch.report(self.layer, layer_choice.PYTORCH, "PyTorch's own is faster for so few steps and rows")
            return call.by_pytorch()
        return layer_node.run(self.layer, call)

    def _call(self, x: Any, batch_sizes: Any, hx: Any, batch_first: bool) -> LayerCall | None:
        """None unless PyTorch's checks would pass."""
        layer = self.layer
        if type(x) not in PLAIN_TYPES:  # as a fake tensor, whose sizes may be symbols
            return None
        # Looking each weight up as an attribute, as PyTorch does, takes a fifth of a tiny call.
        if not all(map(operator.is_, map(layer._parameters.get, layer._flat_weights_names), layer._flat_weights)):
            layer._update_flat_weights()
        return LayerCall.checked(
            Options._make(_options_of(layer)), x, batch_sizes, hx, layer._flat_weights, batch_first
        )

    def _padded(self, x: Any, hx: Any) -> Any:
        if type(x) in PLAIN_TYPES and x.ndim == 2:
            return self._unbatched(x, hx)
        call = self._call(x, None, hx, self.layer.batch_first)
        return call and _output_and_state(self._run(call))

    def _unbatched(self, x: torch.Tensor, hx: Any) -> Any:
        parts = hx if isinstance(hx, (tuple, list)) else [] if hx is None else [hx]
        if not all(isinstance(part, torch.Tensor) and part.ndim == 2 for part in parts):
            return None
        if hx is not None:
            hx = hx.unsqueeze(1) if isinstance(hx, torch.Tensor) else [part.unsqueeze(1) for part in hx]
        call = self._call(x.unsqueeze(1), None, hx, False)
        return call and _output_and_state([result.squeeze(1) for result in self._run(call)])

    def _packed(self, x: PackedSequence, hx: Any) -> Any:
        call = self._call(x.data, x.batch_sizes, hx, False)
        if call is None:
            return None
        if hx is not None and x.sorted_indices is not None:
            call = call._replace(states=[state.index_select(1, x.sorted_indices) for state in call.states])
        y, state = _output_and_state(self._run(call))
        return PackedSequence(y, *x[1:]), self.layer.permute_hidden(state, x.unsorted_indices)


def _input_and_state(input: Any, hx: Any = None) -> tuple[Any, Any]:
    return input, hx


def _output_and_state(results: Any) -> tuple[Any, Any]:
    return results[0], results[1] if len(results) == 2 else tuple(results[1:])


def _replica_of(layer: Any) -> Any:
    """`DataParallel` copies a layer's attributes, so its replica would run with this layer's weights."""
    replica = type(layer)._replicate_for_data_parallel(layer)
    uninstall(replica)
    install(replica)
    return replica


def _reduced(layer: Any, protocol: int) -> Any:
    """So would the result of `copy.copy`. A copy or a pickle is therefore made without rnnx, and converted anew."""
    kind: Any = type(layer)
    make, arguments, state, *rest = kind.__reduce_ex__(layer, protocol)
    forward = state.get("forward") if isinstance(state, dict) else None
    if not isinstance(forward, ConvertedForward) or forward.replaced is not None:
        return make, arguments, state, *rest
    state = {name: value for name, value in state.items() if name not in _ATTRIBUTES}
    return _new_layer, (kind, forward._is_stock), state, *rest


def _new_layer(kind: Any, is_stock: bool) -> Any:
    layer = kind.__new__(kind)
    _put_on(layer, ConvertedForward(layer, None, is_stock))
    return layer


_ATTRIBUTES = ("forward", "_replicate_for_data_parallel", "__reduce_ex__")


def _put_on(layer: Any, forward: ConvertedForward) -> None:
    values = forward, functools.partial(_replica_of, layer), functools.partial(_reduced, layer)
    vars(layer).update(zip(_ATTRIBUTES, values, strict=True))


def layers_in(model: Any) -> list[torch.nn.Module]:
    return [module for module in model.modules() if isinstance(module, _LAYERS)]


def install(layer: torch.nn.Module) -> None:
    if "__reduce_ex__" not in vars(layer):
        _put_on(layer, ConvertedForward(layer, vars(layer).get("forward"), _has_stock_forward(layer)))


def uninstall(layer: torch.nn.Module) -> None:
    own = vars(layer)
    if isinstance(forward := own.get("forward"), ConvertedForward):
        for name in _ATTRIBUTES:
            own.pop(name, None)
        if forward.replaced is not None:
            own["forward"] = forward.replaced
    elif getattr(own.get("__reduce_ex__"), "func", None) is _reduced:
        raise ValueError(
            f"This {type(layer).__name__}'s forward has been replaced since convert, and may still call rnnx's. Undo "
            "that first, as by removing the hook that wrapped it."
        )


# The names under which pickles hold these: see rnnx/_pickles.py, which cannot import them without importing PyTorch.
PICKLED: dict[str, Any] = {
    "_ConvertedForward": ConvertedForward,
    "_converted_layer": _new_layer,
    "_converted_replica": _replica_of,
    "_converted_reduce": _reduced,
}
for _name, _value in PICKLED.items():
    _value.__module__, _value.__qualname__ = "rnnx.interop", _name
