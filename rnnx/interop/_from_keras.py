"""Keras 3's recurrent layers. They are only read: Keras is not imported."""

from __future__ import annotations

import sys
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rnnx import nn
from rnnx._core import Tensor
from rnnx.interop._common import keeping_the_random_state, precision, reordered
from rnnx.interop._onnx_layers import Function
from rnnx.nn._activations import Activation

# rnnx's layer, Keras's order of gates, and rnnx's.
_LAYERS = {"LSTM": (nn.LSTM, "ifgo", "ifgo"), "GRU": (nn.GRU, "zrn", "rzn"), "SimpleRNN": (nn.RNN, "h", "h")}
_SAME = (
    "tanh",
    "sigmoid",
    "relu",
    "softplus",
    "softsign",
    "hard_sigmoid",
    "hard_tanh",
    "elu",
    "selu",
    "silu",
    "linear",
)
_OTHERS: dict[str, Callable[[Tensor], Tensor]] = {
    "leaky_relu": Function("LeakyRelu", 0.2),
    "relu6": lambda x: x.clip(0, 6),
    "exponential": lambda x: x.exp(),
    "hard_silu": lambda x: x * (x / 6 + 0.5).clip(0, 1),
    "mish": lambda x: x * x.softplus().tanh(),
    "log_sigmoid": lambda x: -(-x).softplus(),
    "softmax": lambda x: x.softmax(-1),
}
_FOR_TRAINING: tuple[str, ...] = ("dropout", "activity_regularizer")
_FOR_TRAINING += tuple(
    f"{part}_{kind}" for part in ("kernel", "recurrent", "bias") for kind in ("regularizer", "constraint")
)


def _kind(layer: Any, *kinds: str) -> str:
    name = type(layer).__name__
    bases: tuple[Any, ...] = type(layer).__mro__
    for base in bases:
        if base.__module__.startswith("keras.") and base.__name__ in kinds:
            if int(sys.modules["keras"].__version__.partition(".")[0]) < 3:
                raise ValueError("from_keras reads Keras 3, whose activations differ from Keras 2's. Load it there.")
            if type(layer).call is not base.call:
                raise ValueError(f"{name} has its own call, which from_keras cannot follow. Write it as an nn.Cell.")
            if not layer.built:
                raise ValueError(f"This {name} has no weights yet. Call it once, or build it.")
            return str(base.__name__)
    raise ValueError(f"from_keras takes Keras 3's {', '.join(kinds)}; got {name}. Pick the layer out of the model.")


def _activation(function: Any) -> Activation:
    name = getattr(function, "__name__", type(function).__name__)
    if not str(getattr(function, "__module__", "")).startswith("keras.") or name not in (*_SAME, *_OTHERS):
        raise ValueError(f"rnnx has no equal of the activation {name}. It reads {', '.join([*_SAME, *_OTHERS])}.")
    return _OTHERS.get(name, name)


def _read(layer: Any) -> tuple[Any, dict[str, Any], dict[str, NDArray[Any]]]:
    """rnnx's class, its arguments, and one direction's weights."""
    kind, source, target = _LAYERS[_kind(layer, *_LAYERS)]
    kernel, recurrent, *bias = layer.get_weights()
    if lost := [name for name in _FOR_TRAINING if getattr(layer, name, None)]:
        warnings.warn(
            f"{layer.name}'s {' and '.join(lost)} is not carried over. That matters only to further training.",
            stacklevel=4,
        )
    arguments = {"input_size": len(kernel), "hidden_size": layer.units, "bias": bool(bias), "batch_first": True}
    arguments |= {"activation": _activation(layer.activation), "recurrent_dropout": layer.recurrent_dropout}
    arguments["dtype"] = precision(kernel.dtype)
    if kind is not nn.RNN:
        arguments["gate_activation"] = _activation(layer.recurrent_activation)
    if kind is nn.GRU:
        arguments["reset_after"] = layer.reset_after
    weights = {"weight_ih": kernel.T, "weight_hh": recurrent.T}
    if bias:
        weights["bias_ih"], weights["bias_hh"] = bias[0] if bias[0].ndim == 2 else (bias[0], np.zeros_like(bias[0]))
    return kind, arguments, {name: reordered(w.astype(np.float64), source, target) for name, w in weights.items()}


def _made(kind: Any, arguments: dict[str, Any], *directions: dict[str, NDArray[Any]]) -> Any:
    layer = kind(**arguments, bidirectional=len(directions) == 2)
    suffixed = zip(layer._suffixes(0), directions, strict=True)
    layer.load_state_dict({name + suffix: w for suffix, weights in suffixed for name, w in weights.items()})
    return layer


def _bidirectional(layer: Any) -> Any:
    if layer.merge_mode not in ("concat", "sum"):
        raise ValueError(f"rnnx merges directions by concat or sum; this layer's merge_mode is {layer.merge_mode!r}.")
    forward, backward = _read(layer.forward_layer), _read(layer.backward_layer)
    if layer.merge_mode == "concat" and forward[:2] == backward[:2]:
        return _made(*forward, backward[2])
    return nn.BiSequencer(_made(*forward), _made(*backward), layer.merge_mode)


def from_keras(layer: Any) -> Any:
    """A copy of a Keras 3 LSTM, GRU, SimpleRNN or Bidirectional: batch first, and in eval mode as Keras calls it.

    It returns every step and the final state, whatever `return_sequences` and `return_state` are.
    """
    both = _kind(layer, *_LAYERS, "Bidirectional") == "Bidirectional"
    if (layer.forward_layer if both else layer).go_backwards:
        raise ValueError(
            "rnnx cannot represent go_backwards, which also reverses the outputs. Set layer.go_backwards = False to "
            "convert it, and call the result on x.flip(1)."
        )
    with keeping_the_random_state():
        result = _bidirectional(layer) if both else _made(*_read(layer))
    if layer.stateful:
        result.remember()
    return result.requires_grad_(layer.trainable).eval()
