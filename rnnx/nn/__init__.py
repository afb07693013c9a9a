"""Modules, cells and losses."""

from rnnx.nn import functional
from rnnx.nn._cell import Cell
from rnnx.nn._cells import GRUCell, LSTMCell, RNNCell
from rnnx.nn._containers import ModuleList, Sequential
from rnnx.nn._convolutions import Conv1d, Conv2d
from rnnx.nn._layers import (
    GELU,
    Dropout,
    Embedding,
    GroupNorm,
    Identity,
    LayerNorm,
    Linear,
    LogSoftmax,
    ReLU,
    RMSNorm,
    Sigmoid,
    SiLU,
    Tanh,
)
from rnnx.nn._losses import binary_cross_entropy_with_logits, cross_entropy, mse_loss, nll_loss
from rnnx.nn._module import Module, Parameter
from rnnx.nn._recurrent import GRU, LSTM, RNN
from rnnx.nn._sequencer import BiSequencer, Sequencer
from rnnx.nn._state import detach_state, select_state

__all__ = [
    "GELU", "GRU", "LSTM", "RNN", "BiSequencer", "Cell", "Conv1d", "Conv2d", "Dropout", "Embedding", "GRUCell",
    "GroupNorm", "Identity", "LSTMCell", "LayerNorm", "Linear", "LogSoftmax", "Module", "ModuleList", "Parameter",
    "RMSNorm", "RNNCell", "ReLU", "Sequencer", "Sequential", "SiLU", "Sigmoid", "Tanh",
    "binary_cross_entropy_with_logits", "cross_entropy", "detach_state", "functional", "mse_loss", "nll_loss",
    "select_state",
]  # fmt: skip
