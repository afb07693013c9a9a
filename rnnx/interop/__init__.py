"""Models from and to other frameworks. What cannot be represented is refused by name."""

from rnnx.interop._c.exporter import to_c
from rnnx.interop._convert import convert, revert
from rnnx.interop._from_torch import from_torch
from rnnx.interop._fuse import fuse
from rnnx.interop._keras import from_keras
from rnnx.interop._onnx.exporter import to_onnx
from rnnx.interop._onnx.importer import from_onnx
from rnnx.interop._scan import scan

__all__ = ["convert", "from_keras", "from_onnx", "from_torch", "fuse", "revert", "scan", "to_c", "to_onnx"]
