"""`Function`, under the name that it has in PyTorch."""

from rnnx._ops.function import Function

__all__ = ["Function"]
