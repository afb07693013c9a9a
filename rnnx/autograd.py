"""PyTorch's place for `Function`."""

from rnnx._ops.function import Function

__all__ = ["Function"]
