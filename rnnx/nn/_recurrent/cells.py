"""The built-in cells. They are traced and compiled like any other."""

from __future__ import annotations

from typing import Any, ClassVar

from numpy.typing import DTypeLike

from rnnx._core import Tensor, random
from rnnx._jit.trace_cache import Declared
from rnnx._ops.matmul import linear
from rnnx._ops.pointwise import where
from rnnx.backends.registry import DeviceSpec
from rnnx.nn._layers.activations import Activation, resolve
from rnnx.nn._layers.basic import blank, dropout, fill_uniform, layer_norm
from rnnx.nn._module.checks import check_chances, check_sizes
from rnnx.nn._module.module import Module
from rnnx.nn._recurrent.cell import Cell


def initialise(module: Module, hidden_size: int) -> None:
    for name, parameter in module._own_parameters():
        if name.startswith("ln_"):
            parameter.copy_("_weight" in name)
        else:
            fill_uniform(parameter, hidden_size)


class BuiltInCell(Cell):
    """The weights and options that the three cells share."""

    # The options with their defaults. Each is an attribute, of a cell and of a layer, that may be changed.
    _option_defaults: ClassVar[dict[str, Any]] = {
        "bias": True,
        "activation": "tanh",
        "layer_norm": False,
        "recurrent_dropout": 0,
        "weight_dropout": 0,
        "zoneout": 0,
    }
    _is_private: bool  # set on a layer's own cell, whose attributes only mirror the layer's
    weight_ih: Tensor
    weight_hh: Tensor
    bias_ih: Tensor | None = None
    bias_hh: Tensor | None = None

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        *,
        gates: int,
        state_size: int | tuple[int, int],
        extra_shapes: dict[str, tuple[int, ...]],
        bias: bool,
        device: DeviceSpec,
        dtype: DTypeLike | None,
        layer_norm: bool,
        recurrent_dropout: float,
        weight_dropout: float,
        zoneout: float,
    ) -> None:
        check_sizes(self, input_size=input_size, hidden_size=hidden_size)
        check_chances(self, recurrent_dropout=recurrent_dropout, weight_dropout=weight_dropout, zoneout=zoneout)
        super().__init__(state_size)
        self.input_size, self.hidden_size, self.bias, self.layer_norm = input_size, hidden_size, bias, layer_norm
        self.recurrent_dropout, self.weight_dropout, self.zoneout = recurrent_dropout, weight_dropout, zoneout
        rows = gates * hidden_size
        shapes: dict[str, tuple[int, ...]] = {"weight_ih": (rows, input_size), "weight_hh": (rows, self._widths[0])}
        if bias:
            shapes |= dict.fromkeys(("bias_ih", "bias_hh"), (rows,))
        shapes |= extra_shapes
        if layer_norm:
            shapes |= dict.fromkeys(("ln_ih_weight", "ln_ih_bias", "ln_hh_weight", "ln_hh_bias"), (rows,))
        self._weight_names = tuple(shapes)
        for name, shape in shapes.items():
            setattr(self, name, blank(*shape, device=device, dtype=dtype))
        self._initialise()

    def _initialise(self) -> None:
        initialise(self, self.hidden_size)

    def _settings(self) -> str:
        return self._shown(self.input_size, self.hidden_size, **self._option_defaults)

    def _declared(self) -> Declared | None:
        """What lets one trace serve many calls, unless a step would run any of the user's code."""
        own, options = vars(self), [getattr(self, name) for name in self._option_defaults]
        if type(self) not in (LSTMCell, GRUCell, RNNCell) or not self._is_unchanged():
            return None
        if any(map(callable, own.values())) or not {*map(type, options)} <= {bool, int, float, str}:
            return None
        weights = {name: value for name, value in own.items() if isinstance(value, Tensor)}
        settings = (type(self), self.training, self.state_size, self.hidden_size, *options, *weights)
        return Declared(settings, list(weights.values()))

    def _normalised(self, value: Tensor, name: str, rows: slice | None = None) -> Tensor:
        if not self.layer_norm:
            return value
        weight, bias = getattr(self, f"ln_{name}_weight"), getattr(self, f"ln_{name}_bias")
        return layer_norm(value, weight[rows], bias[rows]) if rows else layer_norm(value, weight, bias)

    def _project(self, value: Tensor, weight: Tensor, side: str, rows: slice | None = None) -> Tensor:
        """The matmul for the gates in `rows`, or for all: normalised, then with its bias."""
        if isinstance(value, dict):
            raise ValueError(f"{type(self).__name__} takes one tensor; got a dict of {list(value)}. Join them first.")
        projected = linear(value, weight[rows] if rows else weight, what=type(self).__name__)
        projected = self._normalised(projected, side, rows)
        bias = getattr(self, f"bias_{side}")
        return projected if bias is None else projected + (bias[rows] if rows else bias)

    def _recurrent(self, h: Tensor) -> tuple[Tensor, Tensor]:
        """The operands of the recurrent matmul, after their dropout."""
        if not self.training:
            return h, self.weight_hh
        seen = dropout(h, self.recurrent_dropout, locked_by=self)
        return seen, dropout(self.weight_hh, self.weight_dropout, locked_by=self)

    def _zoneout(self, new: Tensor, old: Tensor) -> Tensor:
        if not self.zoneout:
            return new
        if self.training:
            return where(random.dropout_mask(old, self.zoneout), new, old)
        return self.zoneout * old + (1 - self.zoneout) * new


class LSTMCell(BuiltInCell):
    """One step of an LSTM: `h, c = cell(x, (h, c))`.

    ```math
    i, f, g, o = split(W_ih x + b_ih + W_hh h + b_hh)
    c' = gate(f) * c + gate(i) * act(g)
    h' = gate(o) * act(c')
    ```

    A call takes one step, and a state of None is zeros. In a `Sequencer` it runs fused over a whole sequence.

    Args:
        input_size: The number of features in a step of the input.
        hidden_size: The number of units.
        bias: Whether there are biases, `bias_ih` and `bias_hh`.
        device: Where the parameters are made. None is the default device.
        dtype: Their dtype. None is float32.
        proj_size: If not 0, h' is projected to this size by `weight_hr`.
        activation: `act` in the equations. A function of a tensor, or one of "tanh", "sigmoid", "relu", "softplus",
            "softsign", "hard_sigmoid", "hard_tanh", "leaky_relu", "elu", "selu", "silu", "identity" and "linear".
        gate_activation: `gate` in the equations, given likewise.
        peephole: Whether the gates also see the cell state, through the diagonal weights `weight_peephole`. The gates i
            and f see c, and o sees c'.
        layer_norm: Whether to normalise the results of the input matmul and the recurrent one, before their biases, and
            c' on its way to h'.
        recurrent_dropout: The chance of dropout on h as it enters the recurrent matmul, with one mask for each row and
            call.
        weight_dropout: The chance of dropout on `weight_hh` (DropConnect), with one mask for each call.
        zoneout: The chance that a unit of the state keeps its old value. Eval mode uses the expectation.

    Shapes:
        - x: (batch, input_size).
        - h: (batch, proj_size or hidden_size).
        - c: (batch, hidden_size).

    Example:
        ```python
        import rnnx
        from rnnx import nn

        cell = nn.LSTMCell(3, 8, peephole=True)
        h, c = cell(rnnx.randn(4, 3))
        h, c = cell(rnnx.randn(4, 3), (h, c))
        assert h.shape == c.shape == (4, 8)
        ```
    """

    _option_defaults: ClassVar = {
        **BuiltInCell._option_defaults,
        "gate_activation": "sigmoid",
        "proj_size": 0,
        "peephole": False,
    }
    weight_hr: Tensor
    weight_peephole: Tensor

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        bias: bool = True,
        device: DeviceSpec = None,
        dtype: DTypeLike | None = None,
        *,
        proj_size: int = 0,
        activation: Activation = "tanh",
        gate_activation: Activation = "sigmoid",
        peephole: bool = False,
        layer_norm: bool = False,
        recurrent_dropout: float = 0.0,
        weight_dropout: float = 0.0,
        zoneout: float = 0.0,
    ) -> None:
        check_sizes(self, hidden_size=hidden_size)
        check_sizes(self, minimum=0, proj_size=proj_size)
        resolve(activation), resolve(gate_activation)
        self.proj_size, self.peephole = proj_size, peephole
        self.activation, self.gate_activation = activation, gate_activation
        shapes: dict[str, tuple[int, ...]] = {
            **({"weight_hr": (proj_size, hidden_size)} if proj_size else {}),
            **({"weight_peephole": (3 * hidden_size,)} if peephole else {}),
            **dict.fromkeys(("ln_c_weight", "ln_c_bias") if layer_norm else (), (hidden_size,)),
        }
        super().__init__(
            input_size,
            hidden_size,
            gates=4,
            state_size=(proj_size or hidden_size, hidden_size),
            extra_shapes=shapes,
            bias=bias,
            device=device,
            dtype=dtype,
            layer_norm=layer_norm,
            recurrent_dropout=recurrent_dropout,
            weight_dropout=weight_dropout,
            zoneout=zoneout,
        )

    def forward(self, x: Tensor, state: Any) -> tuple[Tensor, Tensor]:
        """The next `(h, c)`, from x of shape (batch, input_size) and the state `(h, c)`."""
        act, gate = resolve(self.activation), resolve(self.gate_activation)
        h, c = state
        i, f, g, o = (self._project(x, self.weight_ih, "ih") + self._project(*self._recurrent(h), "hh")).chunk(4, -1)
        if self.peephole:
            peep_i, peep_f, peep_o = self.weight_peephole.chunk(3)
            i, f = i + peep_i * c, f + peep_f * c
        new_c = gate(f) * c + gate(i) * act(g)
        new_h = gate(o + peep_o * new_c if self.peephole else o) * act(self._normalised(new_c, "c"))
        if self.proj_size:
            new_h = linear(new_h, self.weight_hr)
        return self._zoneout(new_h, h), self._zoneout(new_c, c)


class GRUCell(BuiltInCell):
    """One step of a GRU: `h = cell(x, h)`.

    ```math
    r = gate(W_ir x + b_ir + W_hr h + b_hr)
    z = gate(W_iz x + b_iz + W_hz h + b_hz)
    n = act(W_in x + b_in + r * (W_hn h + b_hn))
    h' = (1 - z) * n + z * h
    ```

    A call takes one step, and a state of None is zeros. In a `Sequencer` it runs fused over a whole sequence.

    Args:
        input_size: The number of features in a step of the input.
        hidden_size: The number of units.
        bias: Whether there are biases, `bias_ih` and `bias_hh`.
        device: Where the parameters are made. None is the default device.
        dtype: Their dtype. None is float32.
        activation: `act` in the equations. A function of a tensor, or one of "tanh", "sigmoid", "relu", "softplus",
            "softsign", "hard_sigmoid", "hard_tanh", "leaky_relu", "elu", "selu", "silu", "identity" and "linear".
        gate_activation: `gate` in the equations, given likewise.
        reset_after: If False, the reset gate comes before the recurrent matmul, as in `W_hn (r * h) + b_hn`.
        layer_norm: Whether to normalise the results of the input matmul and the recurrent one, before their biases.
        recurrent_dropout: The chance of dropout on h as it enters the recurrent matmul, with one mask for each row and
            call.
        weight_dropout: The chance of dropout on `weight_hh` (DropConnect), with one mask for each call.
        zoneout: The chance that a unit of the state keeps its old value. Eval mode uses the expectation.

    Shapes:
        - x: (batch, input_size).
        - h: (batch, hidden_size).

    Example:
        ```python
        import rnnx
        from rnnx import nn

        cell = nn.GRUCell(3, 8)
        h = cell(rnnx.randn(4, 3))
        y, (h,) = nn.Sequencer(cell)(rnnx.randn(10, 4, 3), (h,))  # ten more steps, fused
        assert y.shape == (10, 4, 8) and h.shape == (4, 8)
        ```
    """

    _option_defaults: ClassVar = {**BuiltInCell._option_defaults, "gate_activation": "sigmoid", "reset_after": True}

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        bias: bool = True,
        device: DeviceSpec = None,
        dtype: DTypeLike | None = None,
        *,
        activation: Activation = "tanh",
        gate_activation: Activation = "sigmoid",
        reset_after: bool = True,
        layer_norm: bool = False,
        recurrent_dropout: float = 0.0,
        weight_dropout: float = 0.0,
        zoneout: float = 0.0,
    ) -> None:
        resolve(activation), resolve(gate_activation)
        self.activation, self.gate_activation, self.reset_after = activation, gate_activation, reset_after
        super().__init__(
            input_size,
            hidden_size,
            gates=3,
            state_size=hidden_size,
            extra_shapes={},
            bias=bias,
            device=device,
            dtype=dtype,
            layer_norm=layer_norm,
            recurrent_dropout=recurrent_dropout,
            weight_dropout=weight_dropout,
            zoneout=zoneout,
        )

    def forward(self, x: Tensor, h: Tensor) -> Tensor:
        """The next h, of shape (batch, hidden_size), from x of shape (batch, input_size) and h."""
        act, gate = resolve(self.activation), resolve(self.gate_activation)
        x_r, x_z, x_n = self._project(x, self.weight_ih, "ih").chunk(3, -1)
        seen, weight = self._recurrent(h)
        if self.reset_after:
            h_r, h_z, h_n = self._project(seen, weight, "hh").chunk(3, -1)
            h_n = gate(x_r + h_r) * h_n
        else:
            h_r, h_z = self._project(seen, weight, "hh", slice(2 * self.hidden_size)).chunk(2, -1)
            h_n = self._project(gate(x_r + h_r) * seen, weight, "hh", slice(2 * self.hidden_size, None))
        n = act(x_n + h_n)
        return self._zoneout(n + gate(x_z + h_z) * (h - n), h)


class RNNCell(BuiltInCell):
    """One step of an Elman network: `h = cell(x, h)`.

    ```math
    h' = act(W_ih x + b_ih + W_hh h + b_hh)
    ```

    A call takes one step, and a state of None is zeros. In a `Sequencer` it runs fused over a whole sequence.

    Args:
        input_size: The number of features in a step of the input.
        hidden_size: The number of units.
        bias: Whether there are biases, `bias_ih` and `bias_hh`.
        nonlinearity: `act` in the equation, by name, such as "tanh" or "relu".
        device: Where the parameters are made. None is the default device.
        dtype: Their dtype. None is float32.
        activation: `act` as a function of a tensor, or as any name that `LSTM` takes. Give this or `nonlinearity`.
        layer_norm: Whether to normalise the results of the input matmul and the recurrent one, before their biases.
        recurrent_dropout: The chance of dropout on h as it enters the recurrent matmul, with one mask for each row and
            call.
        weight_dropout: The chance of dropout on `weight_hh` (DropConnect), with one mask for each call.
        zoneout: The chance that a unit of the state keeps its old value. Eval mode uses the expectation.

    Shapes:
        - x: (batch, input_size).
        - h: (batch, hidden_size).

    Example:
        ```python
        import rnnx
        from rnnx import nn

        h = nn.RNNCell(3, 8)(rnnx.randn(4, 3), rnnx.zeros(4, 8))
        assert h.shape == (4, 8)
        ```
    """

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        bias: bool = True,
        nonlinearity: str = "tanh",
        device: DeviceSpec = None,
        dtype: DTypeLike | None = None,
        *,
        activation: Activation | None = None,
        layer_norm: bool = False,
        recurrent_dropout: float = 0.0,
        weight_dropout: float = 0.0,
        zoneout: float = 0.0,
    ) -> None:
        if activation is not None and nonlinearity not in ("tanh", activation):
            raise ValueError(f"Give nonlinearity or activation, not both; got {nonlinearity!r} and {activation!r}.")
        self.activation = nonlinearity if activation is None else activation
        resolve(self.activation)
        super().__init__(
            input_size,
            hidden_size,
            gates=1,
            state_size=hidden_size,
            extra_shapes={},
            bias=bias,
            device=device,
            dtype=dtype,
            layer_norm=layer_norm,
            recurrent_dropout=recurrent_dropout,
            weight_dropout=weight_dropout,
            zoneout=zoneout,
        )

    def forward(self, x: Tensor, h: Tensor) -> Tensor:
        """The next h, of shape (batch, hidden_size), from x of shape (batch, input_size) and h."""
        total = self._project(x, self.weight_ih, "ih") + self._project(*self._recurrent(h), "hh")
        return self._zoneout(resolve(self.activation)(total), h)
