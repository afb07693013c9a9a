"""What ONNX's LSTM, GRU and RNN can say beyond rnnx's own layers, and the tables for both ways."""

from __future__ import annotations

import importlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from rnnx import nn
from rnnx._core import Tensor
from rnnx._engine.layout import Layout
from rnnx._ops.pointwise import where
from rnnx.nn._layers.activations import BY_NAME, elu, resolve
from rnnx.nn._recurrent.cells import BuiltInCell
from rnnx.nn._recurrent.layers import RecurrentLayer


def onnx_module(name: str = "onnx") -> Any:
    try:
        return importlib.import_module(name)
    except ImportError as error:
        raise ImportError("ONNX models need the onnx package, which is rnnx's onnx extra: pip install onnx") from error


# Name -> the function of (x, alpha, beta), and the defaults of those that it takes. ScaledTanh has none.
FUNCTIONS: dict[str, tuple[Callable[..., Tensor], tuple[float | None, ...]]] = {
    **{name: (BY_NAME[name.lower()], ()) for name in ("Tanh", "Sigmoid", "Relu", "Softsign", "Softplus")},
    "Affine": (lambda x, alpha, beta: alpha * x + beta, (1.0, 0.0)),
    "LeakyRelu": (lambda x, alpha: where(x >= 0, x, alpha * x), (0.01,)),
    "ThresholdedRelu": (lambda x, alpha: where(x >= alpha, x, 0), (1.0,)),
    "ScaledTanh": (lambda x, alpha, beta: alpha * (beta * x).tanh(), (None, None)),
    "HardSigmoid": (lambda x, alpha, beta: (alpha * x + beta).clip(0, 1), (0.2, 0.5)),
    "Elu": (elu, (1.0,)),
}


@dataclass(frozen=True)
class Function:
    """One of ONNX's activations, after the node's `clip`."""

    name: str
    alpha: float | None = None
    beta: float | None = None
    clip: float | None = None

    @property
    def __name__(self) -> str:
        return self.name

    def __call__(self, x: Tensor) -> Tensor:
        function, defaults = FUNCTIONS[self.name]
        x = x if self.clip is None else x.clip(-self.clip, self.clip)
        return function(x, *(self.alpha, self.beta)[: len(defaults)])


# Those of rnnx's activations that ONNX has.
NAMED = {
    **{name.lower(): Function(name) for name, (_, defaults) in FUNCTIONS.items() if not defaults},
    "hard_sigmoid": Function("HardSigmoid", 1 / 6, 0.5),
    "leaky_relu": Function("LeakyRelu", 0.01),
    "elu": Function("Elu", 1.0),
    **dict.fromkeys(("identity", "linear"), Function("Affine", 1.0, 0.0)),
}


class OnnxLSTMCell(nn.LSTMCell):
    """ONNX has a third activation for the cell state, and can tie the forget gate to the input gate."""

    output_activation: Any
    input_forget: bool

    def forward(self, x: Tensor, state: Any) -> tuple[Tensor, Tensor]:
        gate, (h, c) = resolve(self.gate_activation), state
        i, f, g, o = (self._project(x, self.weight_ih, "ih") + self._project(*self._recurrent(h), "hh")).chunk(4, -1)
        peep_i, peep_f, peep_o = self.weight_peephole.chunk(3) if self.peephole else (0, 0, 0)
        i = gate(i + peep_i * c)
        new_c = (1 - i if self.input_forget else gate(f + peep_f * c)) * c + i * resolve(self.activation)(g)
        return self._zoneout(gate(o + peep_o * new_c) * resolve(self.output_activation)(new_c), h), self._zoneout(
            new_c, c
        )


class OnnxLayer(RecurrentLayer):
    """A layer whose directions have their own options, that may run in reverse alone, or has an initial state."""

    directions: list[dict[str, Any]]  # each one's options
    reverse = False

    def _cell(self, suffix: str) -> BuiltInCell:
        cell = super()._cell(suffix)
        vars(cell).update(self.directions[suffix.endswith("_reverse")])
        return cell

    def _looks_ahead(self) -> bool:
        return self.reverse or super()._looks_ahead()

    def initial_states(self) -> list[Tensor | None]:
        return [getattr(self, name, None) for name in ("initial_h", "initial_c")[: 1 + isinstance(self, nn.LSTM)]]

    def _checked(self, state: Any, batch: tuple[int, ...]) -> Any:
        """The model's own initial state replaces each tensor that is not given."""
        state = super()._checked(state, batch)
        if not (batch and self._buffers):
            return state
        is_pair = isinstance(self, nn.LSTM)
        defaults = [s if s is None or s.shape[1] > 1 else s.expand(-1, *batch, -1) for s in self.initial_states()]
        given = (state or (None, None)) if is_pair else (state,)
        parts = [default if part is None else part for part, default in zip(given, defaults, strict=True)]
        return super()._checked(parts if is_pair else parts[0], batch)

    def _check_state(self, state: Any, batch: int) -> Any:
        return self._checked(state, (batch,))

    def _compute(self, x: Tensor, layout: Layout, state: Any, zeros_masked: bool) -> tuple[Tensor, Any]:
        own = layout.reversed if self.reverse else layout
        y, state = super()._compute(own.repack(x, layout), own, state, zeros_masked)
        return layout.repack(y, own), state


class OnnxLSTM(OnnxLayer, nn.LSTM):
    _cell_type = OnnxLSTMCell


class OnnxGRU(OnnxLayer, nn.GRU):
    pass


class OnnxRNN(OnnxLayer, nn.RNN):
    pass


class Operator(NamedTuple):
    plain: Any
    general: Any
    gates: str  # in ONNX's order
    own_gates: str  # in rnnx's
    activations: dict[str, str]  # rnnx's option and ONNX's default, in ONNX's order


OPERATORS = {
    "LSTM": Operator(
        nn.LSTM,
        OnnxLSTM,
        "iofg",
        "ifgo",
        {"gate_activation": "Sigmoid", "activation": "Tanh", "output_activation": "Tanh"},
    ),
    "GRU": Operator(nn.GRU, OnnxGRU, "zrn", "rzn", {"gate_activation": "Sigmoid", "activation": "Tanh"}),
    "RNN": Operator(nn.RNN, OnnxRNN, "h", "h", {"activation": "Tanh"}),
}
