"""Tensors and autograd.

`Tensor`'s methods are the functions of the other modules here, so those look the class up when they run.
"""

from rnnx._core.tensor import Tensor

__all__ = ["Tensor"]
