"""Runs one ONNX node as a given opset defines it.

onnx's reference implementation does the work. It lacks or misreads a few operators of older opsets, and those are
spelled here in terms of later ones.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from rnnx.interop._onnx.layers import onnx_module

Values = dict[str, NDArray[Any]]  # by name

_LATER_OPSET = 19  # from which on the reference implementation has all the operators below


def _reference(node: Any, opset: int, inputs: Values) -> Values:
    """It runs in a graph of its own, since for a bare node the evaluator ignores the opset and takes its newest."""
    helper, outputs = onnx_module().helper, list(filter(None, node.output))
    ends = [list(map(helper.make_empty_tensor_value_info, names)) for names in (inputs, outputs)]
    graph = helper.make_graph([node], node.op_type, *ends)
    graph.node[0].domain = ""  # which may be spelled ai.onnx
    results = onnx_module("onnx.reference").ReferenceEvaluator(graph, opsets={"": opset}).run(None, inputs)
    return dict(zip(outputs, map(np.asarray, results), strict=True))


def _later(op: str, *inputs: NDArray[Any] | None, **attributes: Any) -> NDArray[Any]:
    given = {f"input{number}": array for number, array in enumerate(inputs) if array is not None}
    names = ["" if array is None else f"input{number}" for number, array in enumerate(inputs)]
    return _reference(onnx_module().helper.make_node(op, names, ["y"], **attributes), _LATER_OPSET, given)["y"]


def _with_axes_as_input(op: str, x: NDArray[Any], axes: list[int] | None = None) -> NDArray[Any]:
    return _later(op, x, np.array(axes)) if axes else _later(op, x)


def _over_all_axes_from(op: str, x: NDArray[Any], axis: int = 1) -> NDArray[Any]:
    return _later(op, x.reshape(math.prod(x.shape[:axis]), -1), axis=1).reshape(x.shape)


def _resized(
    op: str, x: NDArray[Any], factors: Any = None, *, scales: Any = None, mode: str = "nearest"
) -> NDArray[Any]:
    factors = np.asarray(scales if factors is None else factors, np.float32)
    if mode == "nearest" and (factors < 1).any():
        raise ValueError(f"before opset 11, {op} does not define which neighbour is nearest. Export at a later opset")
    return _later(
        "Resize", x, None, factors, mode=mode, coordinate_transformation_mode="asymmetric", nearest_mode="floor"
    )


def _normalised(op: str, *inputs: NDArray[Any], spatial: int = 1, **attributes: Any) -> NDArray[Any]:
    x = inputs[0]
    channels = x if spatial else x.reshape(len(x), -1)
    return _later(op, channels, *(part.ravel() for part in inputs[1:]), **attributes).reshape(x.shape)


def _scattered(op: str, *inputs: NDArray[Any], **attributes: Any) -> NDArray[Any]:
    return _later("ScatterElements", *inputs, **attributes)


def _filled(op: str, *given: NDArray[Any], input_as_shape: int = 0, **attributes: Any) -> NDArray[Any]:
    """An experimental operator, with which PyTorch writes a state of zeros before opset 9."""
    shape = attributes.get("shape", ()) if not given else given[0] if input_as_shape else given[0].shape
    dtype = onnx_module().helper.tensor_dtype_to_np_dtype(attributes.get("dtype", onnx_module().TensorProto.FLOAT))
    return np.broadcast_to(np.array(attributes.get("value", 0), dtype), (*shape, *attributes.get("extra_shape", ())))


class _Older(NamedTuple):
    opsets: range
    run: Callable[..., NDArray[Any]]  # of the operator's name, its inputs and its attributes


_OLDER = {
    **dict.fromkeys(("Squeeze", "Unsqueeze"), _Older(range(13), _with_axes_as_input)),
    **dict.fromkeys(("Softmax", "LogSoftmax", "Hardmax"), _Older(range(13), _over_all_axes_from)),
    **dict.fromkeys(("Upsample", "Resize"), _Older(range(7, 11), _resized)),
    **dict.fromkeys(("QuantizeLinear", "DequantizeLinear"), _Older(range(_LATER_OPSET), _later)),
    "BatchNormalization": _Older(range(7, 14), _normalised),
    "Scatter": _Older(range(11), _scattered),
    "ConstantFill": _Older(range(9), _filled),
}


def evaluate(node: Any, opset: int, inputs: Values) -> Values:
    op = node.op_type
    attributes = {entry.name: onnx_module().helper.get_attribute_value(entry) for entry in node.attribute}
    if attributes.get("broadcast") and "axis" in attributes:
        raise ValueError(f"its {op} broadcasts by the rule of opset {opset}. Export the model at opset 7 or later")
    if op in _OLDER and opset in _OLDER[op].opsets:
        plain = {name: value.decode() if isinstance(value, bytes) else value for name, value in attributes.items()}
        return {node.output[0]: _OLDER[op].run(op, *map(inputs.get, node.input), **plain)}
    return _reference(node, opset, inputs)
