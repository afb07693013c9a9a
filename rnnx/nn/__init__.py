"""Modules, cells and losses."""

from rnnx.nn import functional, init
from rnnx.nn._layers.basic import (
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
from rnnx.nn._layers.batch_norm import BatchNorm1d
from rnnx.nn._layers.convolutions import Conv1d, Conv2d
from rnnx.nn._losses.basic import binary_cross_entropy_with_logits, cross_entropy, mse_loss, nll_loss
from rnnx.nn._losses.crf import CRF
from rnnx.nn._losses.ctc import ctc_loss
from rnnx.nn._module.containers import ModuleDict, ModuleList, ParameterList, Sequential
from rnnx.nn._module.module import Module
from rnnx.nn._module.parameter import Parameter
from rnnx.nn._module.state import detach_state, select_state
from rnnx.nn._recurrent.causal import CausalConv
from rnnx.nn._recurrent.cell import Cell
from rnnx.nn._recurrent.cells import GRUCell, LSTMCell, RNNCell
from rnnx.nn._recurrent.layers import GRU, LSTM, RNN
from rnnx.nn._recurrent.locked_dropout import LockedDropout
from rnnx.nn._recurrent.sequencer import BiSequencer, Residual, Sequencer

__all__ = [
    "CRF", "GELU", "GRU", "LSTM", "RNN", "BatchNorm1d", "BiSequencer", "CausalConv", "Cell", "Conv1d", "Conv2d",
    "Dropout", "Embedding", "GRUCell", "GroupNorm", "Identity", "LSTMCell", "LayerNorm", "Linear", "LockedDropout",
    "LogSoftmax", "Module", "ModuleDict", "ModuleList", "Parameter", "ParameterList", "RMSNorm", "RNNCell", "ReLU",
    "Residual", "Sequencer", "Sequential", "SiLU", "Sigmoid", "Tanh", "binary_cross_entropy_with_logits",
    "cross_entropy", "ctc_loss", "detach_state", "functional", "init", "mse_loss", "nll_loss", "select_state",
]  # fmt: skip
