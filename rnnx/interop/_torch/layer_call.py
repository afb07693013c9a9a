"""The arguments of `torch.lstm`, `torch.gru`, `torch.rnn_tanh` and `torch.rnn_relu`, checked."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from rnnx.backends.array import Shape

FUNCTIONS: dict[str, Any] = {
    "LSTM": torch.lstm,
    "GRU": torch.gru,
    "RNN_TANH": torch.rnn_tanh,
    "RNN_RELU": torch.rnn_relu,
}
PLAIN_TYPES = {torch.Tensor, torch.nn.Parameter}
_GATES = {"LSTM": 4, "GRU": 3, "RNN_TANH": 1, "RNN_RELU": 1}


class Options(NamedTuple):
    """Each is the layer's attribute of that name."""

    mode: str
    input_size: int
    hidden_size: int
    proj_size: int
    num_layers: int
    bias: bool
    bidirectional: bool
    dropout: float
    training: bool

    @property
    def directions(self) -> int:
        return 2 if self.bidirectional else 1

    @property
    def widths(self) -> Shape:
        """Of each tensor of the state."""
        return (self.proj_size or self.hidden_size, self.hidden_size) if self.mode == "LSTM" else (self.hidden_size,)

    @property
    def weight_names(self) -> list[str]:
        """Of one layer and direction, in PyTorch's order."""
        return ["weight_ih", "weight_hh", *["bias_ih", "bias_hh"] * self.bias, *["weight_hr"] * bool(self.proj_size)]

    def inputs_of(self, layer: int) -> int:
        return self.directions * self.widths[0] if layer else self.input_size


@functools.lru_cache(maxsize=256)
def weight_shapes(options: Options) -> list[Shape]:
    rows, shapes = _GATES[options.mode] * options.hidden_size, list[Shape]()
    for layer in range(options.num_layers):
        by_name = {
            "weight_ih": (rows, options.inputs_of(layer)),
            "weight_hh": (rows, options.widths[0]),
            "weight_hr": (options.proj_size, options.hidden_size),
        }
        shapes += [by_name.get(name, (rows,)) for name in options.weight_names] * options.directions
    return shapes


class LayerCall(NamedTuple):
    options: Options
    x: torch.Tensor  # (steps, batch, inputs); or if it is packed, (positions, inputs)
    batch_sizes: torch.Tensor | None  # if it is packed
    states: Sequence[torch.Tensor]  # each (layers * directions, batch, width); none for zeros
    weights: Sequence[torch.Tensor]
    batch_first: bool
    batch: int

    @property
    def steps(self) -> int:
        return self.x.shape[self.batch_first] if self.batch_sizes is None else self.batch_sizes.shape[0]

    @staticmethod
    def checked(
        options: Options, x: Any, batch_sizes: Any, hx: Any, weights: Sequence[Any], batch_first: bool
    ) -> LayerCall | None:
        """None unless the input and the state fit the options. PyTorch then says what is wrong."""
        shape: Shape = x.shape if isinstance(x, torch.Tensor) else ()
        if len(shape) != (3 if batch_sizes is None else 2) or shape[-1] != options.input_size or 0 in shape:
            return None
        if getattr(weights[0], "dtype", None) is not x.dtype:
            return None
        batch = shape[0 if batch_first else 1] if batch_sizes is None else int(batch_sizes[0])
        if batch < 1:  # of a packing that was made by hand
            return None
        states = () if hx is None else hx if options.mode == "LSTM" else (hx,)
        if hx is not None:
            cells = options.num_layers * options.directions
            shapes = [getattr(state, "shape", None) for state in states] if isinstance(states, (tuple, list)) else []
            if shapes != [(cells, batch, width) for width in options.widths]:
                return None
        return LayerCall(options, x, batch_sizes, states, weights, batch_first, batch)

    @staticmethod
    def of_arguments(mode: str, arguments: Sequence[Any]) -> LayerCall | None:
        """From the positional arguments of one of the `FUNCTIONS`, in either of their two forms."""
        if len(arguments) != 9:
            return None
        batch_sizes, batch_first = None, False
        if isinstance(arguments[3], bool):
            x, hx, weights, bias, layers, dropout, training, bidirectional, batch_first = arguments
        else:
            x, batch_sizes, hx, weights, bias, layers, dropout, training, bidirectional = arguments
        if len(weights) < 2 or weights[0].ndim != 2 or weights[1].ndim != 2:
            return None
        hidden, recurrent = len(weights[0]) // _GATES[mode], weights[1].shape[1]
        projection = recurrent if mode == "LSTM" and recurrent != hidden else 0
        options = Options(mode, weights[0].shape[1], hidden, projection, layers, bias, bidirectional, dropout, training)
        return LayerCall.checked(options, x, batch_sizes, hx, weights, batch_first)

    def of_layer(self, layer: int, x: torch.Tensor) -> LayerCall:
        """The call of one of its layers, on x, which has the steps first."""
        options, sides = self.options, self.options.directions
        count = len(self.weights) // options.num_layers
        return self._replace(
            options=options._replace(input_size=options.inputs_of(layer), num_layers=1, dropout=0.0),
            x=x,
            states=[state[layer * sides : (layer + 1) * sides] for state in self.states],
            weights=self.weights[layer * count : (layer + 1) * count],
            batch_first=False,
        )

    def by_pytorch(self) -> Sequence[torch.Tensor]:
        """The output, and then each tensor of the final state."""
        options, x = self.options, self.x
        cells = options.num_layers * options.directions
        states = self.states or [x.new_zeros(cells, self.batch, width) for width in options.widths]
        hx = states if options.mode == "LSTM" else states[0]
        settings = options.bias, options.num_layers, options.dropout, options.training, options.bidirectional
        function = FUNCTIONS[options.mode]
        if self.batch_sizes is None:
            results: Sequence[torch.Tensor] = function(x, hx, self.weights, *settings, self.batch_first)
        else:
            results = function(x, self.batch_sizes, hx, self.weights, *settings)
        return results
