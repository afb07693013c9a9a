"""Models from and to other frameworks. What cannot be represented is refused by name."""

from rnnx.interop._from_keras import from_keras
from rnnx.interop._from_onnx import from_onnx
from rnnx.interop._from_torch import from_torch
from rnnx.interop._fuse import fuse
from rnnx.interop._to_onnx import to_onnx

__all__ = ["from_keras", "from_onnx", "from_torch", "fuse", "to_onnx"]
