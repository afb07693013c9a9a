"""Keras 3's recurrent layers. They are only read: Keras is not imported."""

from __future__ import annotations

import sys
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from rnnx import nn
from rnnx._core import Tensor, random
from rnnx._core.frames import users_level
from rnnx.interop._common import precision, reordered
from rnnx.interop._onnx.layers import Function
from rnnx.nn._layers.activations import Activation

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


# They have names, so that a layer which holds one can be pickled.
def relu6(x: Tensor) -> Tensor:
    return x.clip(0, 6)


def exponential(x: Tensor) -> Tensor:
    return x.exp()


def hard_silu(x: Tensor) -> Tensor:
    return x * (x / 6 + 0.5).clip(0, 1)


def mish(x: Tensor) -> Tensor:
    return x * x.softplus().tanh()


def log_sigmoid(x: Tensor) -> Tensor:
    return -(-x).softplus()


def softmax(x: Tensor) -> Tensor:
    return x.softmax(-1)


COMPOSED_ACTIVATIONS = (relu6, exponential, hard_silu, mish, log_sigmoid, softmax)
_OTHERS: dict[str, Callable[[Tensor], Tensor]] = {
    "leaky_relu": Function("LeakyRelu", 0.2),
    **{function.__name__: function for function in COMPOSED_ACTIVATIONS},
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
            for method in ("call", "inner_loop", "get_initial_state"):
                if getattr(type(layer), method, None) is not getattr(base, method, None):
                    raise ValueError(
                        f"{name} has its own {method}, which from_keras cannot follow. Write it as an nn.Cell."
                    )
            if not layer.built:
                raise ValueError(f"This {name} has no weights yet. Call it once, or build it.")
            return str(base.__name__)
    raise ValueError(f"from_keras takes Keras 3's {', '.join(kinds)}; got {name}. Pick the layer out of the model.")


def _activation(function: Any) -> Activation:
    name = getattr(function, "__name__", type(function).__name__)
    if not str(getattr(function, "__module__", "")).startswith("keras.") or name not in (*_SAME, *_OTHERS):
        raise ValueError(f"rnnx has no equal of the activation {name}. It reads {', '.join([*_SAME, *_OTHERS])}.")
    return _OTHERS.get(name, name)


class _Direction(NamedTuple):
    kind: Any  # rnnx's class
    arguments: dict[str, Any]
    weights: dict[str, NDArray[Any]]
    learnt: list[str]  # the names of the weights that train


def _array(variable: Any) -> NDArray[np.float64]:
    return np.asarray(variable.numpy(), np.float64)


def _warn_of_lost_settings(layer: Any) -> None:
    if lost := [name for name in _FOR_TRAINING if getattr(layer, name, None)]:
        warnings.warn(
            f"{layer.name}'s {' and '.join(lost)} is not carried over. That matters only to further training.",
            stacklevel=users_level(),
        )


def _read(layer: Any, trainable: list[Any]) -> _Direction:
    """`trainable` are the variables that Keras would update."""
    kind, source, target = _LAYERS[_kind(layer, *_LAYERS)]
    kernel, recurrent, bias = layer.cell.kernel, layer.cell.recurrent_kernel, layer.cell.bias
    _warn_of_lost_settings(layer)
    arguments = {"input_size": kernel.shape[0], "hidden_size": layer.units, "bias": bias is not None}
    arguments |= {"activation": _activation(layer.activation), "recurrent_dropout": layer.recurrent_dropout}
    arguments |= {"batch_first": True, "dtype": precision(kernel.dtype)}
    if kind is not nn.RNN:
        arguments["gate_activation"] = _activation(layer.recurrent_activation)
    if kind is nn.GRU:
        arguments["reset_after"] = layer.reset_after
    variables = {"weight_ih": kernel, "weight_hh": recurrent}
    weights = {name: _array(variable).T for name, variable in variables.items()}
    if bias is not None and bias.ndim == 2:
        variables |= {"bias_ih": bias, "bias_hh": bias}
        weights["bias_ih"], weights["bias_hh"] = _array(bias)
    elif bias is not None:  # if rnnx's second bias learnt too, their sum would move twice as far as Keras's one
        variables["bias_ih"] = bias
        weights["bias_ih"], weights["bias_hh"] = _array(bias), np.zeros(bias.shape)
    learnt = [name for name, variable in variables.items() if any(variable is other for other in trainable)]
    return _Direction(kind, arguments, {name: reordered(w, source, target) for name, w in weights.items()}, learnt)


def _made(*directions: _Direction) -> Any:
    layer = directions[0].kind(**directions[0].arguments, bidirectional=len(directions) == 2)
    for suffix, direction in zip(layer._suffixes(0), directions, strict=True):
        for name, weight in direction.weights.items():
            getattr(layer, name + suffix).copy_(weight).requires_grad_(name in direction.learnt)
    return layer


def _bidirectional(layer: Any) -> Any:
    if layer.merge_mode not in ("concat", "sum"):
        raise ValueError(f"rnnx merges directions by concat or sum; this layer's merge_mode is {layer.merge_mode!r}.")
    if layer.stateful:
        raise ValueError(
            "rnnx cannot represent a stateful Bidirectional, whose reverse direction would start from the beginning of "
            "the last call. Build it with stateful=False, and pass each call's final state to the next."
        )
    _warn_of_lost_settings(layer)
    forward = _read(layer.forward_layer, layer.trainable_weights)
    backward = _read(layer.backward_layer, layer.trainable_weights)
    if layer.merge_mode == "concat" and (forward.kind, forward.arguments) == (backward.kind, backward.arguments):
        return _made(forward, backward)
    return nn.BiSequencer(_made(forward), _made(backward), layer.merge_mode)


def _one_way(layer: Any) -> Any:
    result = _made(_read(layer, layer.trainable_weights))
    if layer.stateful:
        result.remember()
        parts = [_array(part)[None] for part in layer.states]
        if any(part.any() for part in parts):  # otherwise it may start at any batch size
            state = tuple(map(result._input, parts))
            result._memory = parts[0].shape[1], state if len(state) > 1 else state[0]
    return result


def from_keras(layer: Any) -> Any:
    """A copy of a Keras 3 LSTM, GRU, SimpleRNN or Bidirectional: batch first, and in eval mode as Keras calls it.

    It returns every step and the final state, whatever `return_sequences` and `return_state` are.

    Args:
        layer: The Keras layer, which must have been built.

    Returns:
        A sequence module, which takes (batch, steps, features).

    Example:
        ```python
        import keras
        import rnnx

        original = keras.layers.GRU(8)
        original.build((None, None, 3))
        y, state = rnnx.interop.from_keras(original)(rnnx.randn(4, 10, 3))
        assert y.shape == (4, 10, 8)
        ```
    """
    both = _kind(layer, *_LAYERS, "Bidirectional") == "Bidirectional"
    if (layer.forward_layer if both else layer).go_backwards:
        raise ValueError(
            "rnnx cannot represent go_backwards, which also reverses the outputs. Set layer.go_backwards = False to "
            "convert it, and call the result on x.flip(1)."
        )
    with random.keeping_the_state():
        return (_bidirectional(layer) if both else _one_way(layer)).eval()
