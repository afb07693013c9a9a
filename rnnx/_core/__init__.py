"""Tensors and autograd."""

from rnnx._core.tensor import Tensor

__all__ = ["Tensor"]
