"""Cells that rnnx has never heard of, a file to a family. Each is its equations, and each runs fused."""

from .attention import AttentionDecoder
from .gated import SLSTM, IndRNN, MinGRU, MinimalGated, MuFuRu
from .liquid import CfC
from .matrix import MLSTM, GatedDeltaNet
from .spiking import LIF
from .state_space import LRU, Mamba

CELLS = (MinGRU, IndRNN, SLSTM, MinimalGated, MuFuRu)  # those that return nothing but their state

__all__ = [
    "CELLS", "LIF", "LRU", "MLSTM", "SLSTM", "AttentionDecoder", "CfC", "GatedDeltaNet", "IndRNN", "Mamba", "MinGRU",
    "MinimalGated", "MuFuRu",
]  # fmt: skip
