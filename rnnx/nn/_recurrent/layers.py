"""LSTM, GRU and RNN: stacks of the built-in cells, with PyTorch's arguments and parameter names."""

from __future__ import annotations

import itertools
from typing import Any, ClassVar

import numpy as np
from numpy.typing import DTypeLike

from rnnx._core import Tensor
from rnnx._core.convert import on_host
from rnnx._engine import dispatch
from rnnx._engine.layout import Layout
from rnnx._ops.shapes import cat
from rnnx.backends.errors import DTypeError
from rnnx.backends.registry import DeviceSpec
from rnnx.nn._layers.activations import Activation
from rnnx.nn._layers.basic import dropout
from rnnx.nn._module.checks import as_input, check_chances, check_sizes
from rnnx.nn._module.member import Writer
from rnnx.nn._module.state import checked_state, map_state, parts_of_state
from rnnx.nn._recurrent.cells import BuiltInCell, GRUCell, LSTMCell, RNNCell, initialise
from rnnx.nn._recurrent.sequence import SequenceModule


class RecurrentLayer(SequenceModule):
    """It has a cell for each layer and direction, but holds their weights and options itself, as PyTorch names them."""

    _cell_type: ClassVar[type[Any]]
    input_size: int
    hidden_size: int
    state_size: Any
    weight_ih_l0: Tensor

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        *,
        num_layers: int,
        batch_first: bool,
        dropout: float,
        bidirectional: bool,
        mask_zero: bool,
        recompute: bool,
        **options: Any,
    ) -> None:
        check_sizes(self, input_size=input_size, hidden_size=hidden_size, num_layers=num_layers)
        check_chances(self, dropout=dropout)
        self.num_layers, self.dropout, self.bidirectional = num_layers, dropout, bidirectional
        self.batch_first, self.mask_zero, self.recompute = batch_first, mask_zero, recompute
        self._own_cells: dict[str, BuiltInCell] = {}  # by the suffix of their weights' names
        width = input_size
        for layer in range(num_layers):
            for suffix in self._suffixes(layer):
                cell = self._own_cells[suffix] = self._cell_type(width, hidden_size, **options)
                cell._is_private = True
                for name in cell._weight_names:
                    setattr(self, name + suffix, getattr(cell, name))
            width = cell._widths[0] * len(self._suffixes(layer))
        self.input_size, self.hidden_size, self.state_size = input_size, hidden_size, cell.state_size
        for name in cell._option_defaults:
            setattr(self, name, getattr(cell, name))

    def _settings(self) -> str:
        own = {"num_layers": 1, "batch_first": False, "dropout": 0, "bidirectional": False, "mask_zero": False}
        return self._shown(
            self.input_size, self.hidden_size, **own, **self._cell_type._option_defaults, recompute=False
        )

    def _initialise(self) -> None:
        initialise(self, self.hidden_size)

    def _suffixes(self, layer: int) -> list[str]:
        return [f"_l{layer}", f"_l{layer}_reverse"][: 1 + bool(self.bidirectional)]

    def _cell(self, suffix: str) -> BuiltInCell:
        """A cell, given the layer's current weights and options, since any may have been replaced."""
        cell = self._own_cells[suffix]
        vars(cell).update({name: getattr(self, name + suffix) for name in cell._weight_names})
        vars(cell).update({name: getattr(self, name) for name in ("training", *cell._option_defaults)})
        return cell

    def _keeps_rows_apart(self) -> bool:
        return self._is_unchanged() and not (self.training and self.dropout and self.num_layers > 1)

    def _looks_ahead(self) -> bool:
        return self.bidirectional

    def _export_to(self, writer: Writer, x: Any) -> Any:
        return writer.layer(self, x)

    def flatten_parameters(self) -> None:
        """Does nothing, since weights are packed whenever they need to be. Programs from PyTorch call it."""

    def _is_unbatched(self, x: Any) -> bool:
        return not isinstance(x, dict) and bool(x.ndim == 2)

    def _check_input(self, x: Any) -> None:
        name = type(self).__name__
        if isinstance(x, dict):
            raise ValueError(f"{name} takes one array; got a dict of {list(x)}. Join them in a module before it.")
        if x.dtype.kind != "f":
            raise DTypeError(
                f"{name} expects floats; got {x.dtype} of shape {x.shape}. Convert the values to float32, "
                "or send token ids through an nn.Embedding."
            )
        if x.ndim not in (2, 3) or x.shape[-1] != self.input_size:
            raise ValueError(
                f"{name} expects an input of shape ({self._axes}, input_size = {self.input_size}), or without the "
                f"batch axis; got {x.shape}. Features go on the last axis."
            )

    def _checked(self, state: Any, batch: tuple[int, ...]) -> Any:
        single, cells = not isinstance(self.state_size, tuple), self.num_layers * (1 + bool(self.bidirectional))
        shapes = [(cells, *batch, width) for width in parts_of_state(self.state_size, single)]
        axes = f"(layers * directions, {'batch, ' * len(batch)}size)"
        return checked_state(self, state, shapes, single, axes, self.weight_ih_l0)

    def _check_state(self, state: Any, batch: int) -> Any:
        return None if state is None else self._checked(state, (batch,))

    def _compute(self, x: Tensor, layout: Layout, state: Any, zeros_masked: bool) -> tuple[Tensor, Any]:
        self._check_input(x)
        layers = [list(map(self._cell, self._suffixes(layer))) for layer in range(self.num_layers)]
        for cell in itertools.chain(*layers):
            cell._dtype_for(x, self)  # which checks it
        steps, given = [[cell._step_as_called for cell in cells] for cells in layers], cell._parts(state)
        if not (self.training and self.dropout):
            x, finals = dispatch.run_stack(self, steps, x, layout, given, cell._widths)
            return x, cell._packed(finals)
        # A library would drop out between layers by masks of its own, so here it gets one layer at a time.
        lasts = []
        for layer, sides in enumerate(steps):
            starts = [part if part is None else part[layer * len(sides) : (layer + 1) * len(sides)] for part in given]
            x = dropout(x, self.dropout) if layer else x
            x, finals = dispatch.run_stack(self, [sides], x, layout, starts, cell._widths)
            lasts.append(finals)
        return x, cell._packed([cat(parts) for parts in zip(*lasts, strict=True)])

    def forward(
        self,
        x: Any,
        state: Any = None,
        *,
        lengths: Any = None,
        mask: Any = None,
        reset: Any = None,
        context: Any = None,
    ) -> tuple[Tensor, Any]:
        """Runs over a batch of sequences.

        With `batch_first`, x, the output, `mask` and `reset` have the batch before the steps. Without a batch axis in
        x, no argument has one.

        Args:
            x: (steps, batch, input_size).
            state: h, or an LSTM's `(h, c)`, each (num_layers * directions, batch, size). None is zeros.
            lengths: (batch,) integers, for right padding. They may be in any order, and 0 is allowed.
            mask: (steps, batch) booleans. At a False step the output is zero, the state passes through, and the input
                is never read.
            reset: (steps, batch) booleans. At a True step a new sequence starts, from a zero state.
            context: Must be None, since a built-in layer reads no context.

        Returns:
            The outputs, (steps, batch, directions * size), and the final state.
        """
        x = as_input(x)
        if context is not None or not self._is_unbatched(x):
            return super().forward(x, state, lengths=lengths, mask=mask, reset=reset, context=context)
        self._check_input(x)
        axis = int(not self.batch_first)
        y, state = super().forward(
            x[:, None] if axis else x[None],
            map_state(lambda part: part.unsqueeze(1), self._checked(state, ())),
            lengths=None if lengths is None else np.atleast_1d(on_host(lengths)),
            mask=None if mask is None else np.expand_dims(np.atleast_1d(on_host(mask)), axis),
            reset=None if reset is None else np.expand_dims(np.atleast_1d(on_host(reset)), axis),
        )
        return y.squeeze(axis), map_state(lambda part: part.squeeze(1), state)


class LSTM(RecurrentLayer):
    """A long short-term memory over whole sequences. Its state is `(h, c)`.

    Each layer computes, at each step:

    ```math
    i, f, g, o = split(W_ih x + b_ih + W_hh h + b_hh)
    c' = gate(f) * c + gate(i) * act(g)
    h' = gate(o) * act(c')
    ```

    Call it as `y, state = layer(x, state=None, lengths=None, mask=None, reset=None)`; `forward` describes the masks. A
    state of None is zeros. The parameters have PyTorch's names, such as `weight_ih_l0`, so its `state_dict` loads
    unchanged. The options combine, and all run fused.

    Args:
        input_size: The number of features in a step of the input.
        hidden_size: The number of units.
        num_layers: How many layers are stacked. Each reads the output of the one below.
        bias: Whether there are biases, `bias_ih` and `bias_hh`.
        batch_first: Whether the input, the output and the masks have the batch before the steps. The state never does.
        dropout: The chance of dropout, in training, on the output of each layer but the last.
        bidirectional: Whether each layer also runs from the last step to the first. The two outputs are concatenated.
        proj_size: If not 0, h' is projected to this size by `weight_hr`.
        device: Where the parameters are made. None is the default device.
        dtype: Their dtype. None is float32.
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
        mask_zero: Whether a step whose input is all zeros gives a zero output and a zero state.
        recompute: Whether to keep the states only at intervals, and compute the rest again in the backward pass. It
            trades time for memory.

    Shapes:
        - x: (steps, batch, input_size), or (steps, input_size) for a single sequence, whose y and state have no batch
          axis either.
        - y: (steps, batch, directions * size), the last layer's h at every step. The size is
          `proj_size or hidden_size`.
        - h: (num_layers * directions, batch, size).
        - c: (num_layers * directions, batch, hidden_size).

    Example:
        ```python
        import rnnx
        from rnnx import nn

        lstm = nn.LSTM(3, 8, num_layers=2)
        y, (h, c) = lstm(rnnx.randn(10, 4, 3), lengths=[10, 7, 2, 5])
        assert y.shape == (10, 4, 8) and h.shape == c.shape == (2, 4, 8)
        ```
    """

    _cell_type = LSTMCell

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
        proj_size: int = 0,
        device: DeviceSpec = None,
        dtype: DTypeLike | None = None,
        *,
        activation: Activation = "tanh",
        gate_activation: Activation = "sigmoid",
        peephole: bool = False,
        layer_norm: bool = False,
        recurrent_dropout: float = 0.0,
        weight_dropout: float = 0.0,
        zoneout: float = 0.0,
        mask_zero: bool = False,
        recompute: bool = False,
    ) -> None:
        super().__init__(
            input_size,
            hidden_size,
            num_layers=num_layers,
            bias=bias,
            batch_first=batch_first,
            dropout=dropout,
            bidirectional=bidirectional,
            device=device,
            dtype=dtype,
            activation=activation,
            gate_activation=gate_activation,
            proj_size=proj_size,
            peephole=peephole,
            layer_norm=layer_norm,
            recurrent_dropout=recurrent_dropout,
            weight_dropout=weight_dropout,
            zoneout=zoneout,
            mask_zero=mask_zero,
            recompute=recompute,
        )


class GRU(RecurrentLayer):
    """A gated recurrent unit over whole sequences. Its state is h.

    Each layer computes, at each step:

    ```math
    r = gate(W_ir x + b_ir + W_hr h + b_hr)
    z = gate(W_iz x + b_iz + W_hz h + b_hz)
    n = act(W_in x + b_in + r * (W_hn h + b_hn))
    h' = (1 - z) * n + z * h
    ```

    Call it as `y, state = layer(x, state=None, lengths=None, mask=None, reset=None)`; `forward` describes the masks. A
    state of None is zeros. The parameters have PyTorch's names, such as `weight_ih_l0`, so its `state_dict` loads
    unchanged. The options combine, and all run fused.

    Args:
        input_size: The number of features in a step of the input.
        hidden_size: The number of units.
        num_layers: How many layers are stacked. Each reads the output of the one below.
        bias: Whether there are biases, `bias_ih` and `bias_hh`.
        batch_first: Whether the input, the output and the masks have the batch before the steps. The state never does.
        dropout: The chance of dropout, in training, on the output of each layer but the last.
        bidirectional: Whether each layer also runs from the last step to the first. The two outputs are concatenated.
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
        mask_zero: Whether a step whose input is all zeros gives a zero output and a zero state.
        recompute: Whether to keep the states only at intervals, and compute the rest again in the backward pass. It
            trades time for memory.

    Shapes:
        - x: (steps, batch, input_size), or (steps, input_size) for a single sequence, whose y and state have no batch
          axis either.
        - y: (steps, batch, directions * hidden_size), the last layer's h at every step.
        - h: (num_layers * directions, batch, hidden_size).

    Example:
        ```python
        import rnnx
        from rnnx import nn

        gru = nn.GRU(3, 8, bidirectional=True)
        y, h = gru(rnnx.randn(10, 4, 3), lengths=[10, 7, 2, 5])
        assert y.shape == (10, 4, 16) and h.shape == (2, 4, 8)
        ```
    """

    _cell_type = GRUCell

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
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
        mask_zero: bool = False,
        recompute: bool = False,
    ) -> None:
        super().__init__(
            input_size,
            hidden_size,
            num_layers=num_layers,
            bias=bias,
            batch_first=batch_first,
            dropout=dropout,
            bidirectional=bidirectional,
            device=device,
            dtype=dtype,
            activation=activation,
            gate_activation=gate_activation,
            reset_after=reset_after,
            layer_norm=layer_norm,
            recurrent_dropout=recurrent_dropout,
            weight_dropout=weight_dropout,
            zoneout=zoneout,
            mask_zero=mask_zero,
            recompute=recompute,
        )


class RNN(RecurrentLayer):
    """An Elman network over whole sequences. Its state is h.

    Each layer computes, at each step:

    ```math
    h' = act(W_ih x + b_ih + W_hh h + b_hh)
    ```

    Call it as `y, state = layer(x, state=None, lengths=None, mask=None, reset=None)`; `forward` describes the masks. A
    state of None is zeros. The parameters have PyTorch's names, such as `weight_ih_l0`, so its `state_dict` loads
    unchanged. The options combine, and all run fused.

    Args:
        input_size: The number of features in a step of the input.
        hidden_size: The number of units.
        num_layers: How many layers are stacked. Each reads the output of the one below.
        nonlinearity: `act` in the equation, by name, such as "tanh" or "relu".
        bias: Whether there are biases, `bias_ih` and `bias_hh`.
        batch_first: Whether the input, the output and the masks have the batch before the steps. The state never does.
        dropout: The chance of dropout, in training, on the output of each layer but the last.
        bidirectional: Whether each layer also runs from the last step to the first. The two outputs are concatenated.
        device: Where the parameters are made. None is the default device.
        dtype: Their dtype. None is float32.
        activation: `act` as a function of a tensor, or as any name that `LSTM` takes. Give this or `nonlinearity`.
        layer_norm: Whether to normalise the results of the input matmul and the recurrent one, before their biases.
        recurrent_dropout: The chance of dropout on h as it enters the recurrent matmul, with one mask for each row and
            call.
        weight_dropout: The chance of dropout on `weight_hh` (DropConnect), with one mask for each call.
        zoneout: The chance that a unit of the state keeps its old value. Eval mode uses the expectation.
        mask_zero: Whether a step whose input is all zeros gives a zero output and a zero state.
        recompute: Whether to keep the states only at intervals, and compute the rest again in the backward pass. It
            trades time for memory.

    Shapes:
        - x: (steps, batch, input_size), or (steps, input_size) for a single sequence, whose y and state have no batch
          axis either.
        - y: (steps, batch, directions * hidden_size), the last layer's h at every step.
        - h: (num_layers * directions, batch, hidden_size).

    Example:
        ```python
        import rnnx
        from rnnx import nn

        rnn = nn.RNN(3, 8, nonlinearity="relu", batch_first=True)
        y, h = rnn(rnnx.randn(4, 10, 3))
        assert y.shape == (4, 10, 8) and h.shape == (1, 4, 8)
        ```
    """

    _cell_type = RNNCell

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        nonlinearity: str = "tanh",
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
        device: DeviceSpec = None,
        dtype: DTypeLike | None = None,
        *,
        activation: Activation | None = None,
        layer_norm: bool = False,
        recurrent_dropout: float = 0.0,
        weight_dropout: float = 0.0,
        zoneout: float = 0.0,
        mask_zero: bool = False,
        recompute: bool = False,
    ) -> None:
        super().__init__(
            input_size,
            hidden_size,
            num_layers=num_layers,
            bias=bias,
            batch_first=batch_first,
            dropout=dropout,
            bidirectional=bidirectional,
            device=device,
            dtype=dtype,
            activation=activation,
            nonlinearity=nonlinearity,
            layer_norm=layer_norm,
            recurrent_dropout=recurrent_dropout,
            weight_dropout=weight_dropout,
            zoneout=zoneout,
            mask_zero=mask_zero,
            recompute=recompute,
        )
