"""The values of an ONNX graph that can be known without running the model."""

from __future__ import annotations

import contextlib
import copy
import enum
import graphlib
import math
from collections import ChainMap
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rnnx.interop._onnx.layers import onnx_module
from rnnx.interop._onnx.opsets import evaluate

STANDARD = ("", "ai.onnx")  # domains
_MEASURING = ("Shape", "Size")
_MOVING = ("Identity", "Cast", "Slice", "Split", "Gather", "Reshape", "Transpose", "Squeeze", "Unsqueeze", "Concat")
_RANDOM = ("Random", "Bernoulli", "Multinomial")  # how their names begin
_SPARE_ELEMENTS = 1 << 24  # that a computed constant may have, beyond a few times those that the file has supplied


class Origin(enum.IntEnum):
    """What a value depends on."""

    CONSTANT = 0  # initialisers alone
    SIZES = 1  # those, and the sizes of the model's inputs
    INPUT = 2  # it is an input of the model, or a part of one
    COMPUTED = 3  # anything else


def _subgraphs(node: Any) -> list[Any]:
    return [graph for a in node.attribute for graph in ([a.g] if a.HasField("g") else a.graphs)]


def _shapes(graph: Any) -> Iterator[tuple[str, list[int | None]]]:
    for entry in (*graph.input, *graph.value_info, *graph.output):
        if (kind := entry.type.tensor_type).HasField("shape"):
            yield entry.name, [axis.dim_value if axis.dim_value > 0 else None for axis in kind.shape.dim]
    for node in graph.node:
        for inner in _subgraphs(node):
            yield from _shapes(inner)


class Evaluator:
    """Runs single nodes of a model, within what the model's own size makes plausible."""

    def __init__(self, model: Any) -> None:
        self._model, self._supplied = model, 0
        self._opset = next((entry.version for entry in model.opset_import if entry.domain in STANDARD), 1)
        self._shapes: dict[int, dict[str, list[int | None]]] = {}  # by the size of the free axes

    def _infer_shapes(self, free: int) -> dict[str, list[int | None]]:
        model = copy.deepcopy(self._model)
        for entry in model.graph.input:
            for axis in entry.type.tensor_type.shape.dim:
                axis.dim_value = axis.dim_value if axis.dim_value > 0 else free
        return dict(_shapes(onnx_module("onnx.shape_inference").infer_shapes(model, data_prop=True).graph))

    def placeholder(self, name: str, free: int) -> NDArray[Any]:
        """Shaped like a value, with each free axis at the size `free`. Of unknown rank, it is like a sequence."""
        if free not in self._shapes:
            self._shapes[free] = self._infer_shapes(free)
        return np.broadcast_to(np.float32(0), [size or free for size in self._shapes[free].get(name, [None] * 3)])

    def stored(self, name: str, tensor: Any) -> NDArray[Any]:
        if onnx_module().external_data_helper.uses_external_data(tensor):
            raise ValueError(f"{name} is in an external file that was not loaded. Give from_onnx the model's path")
        array = np.asarray(onnx_module().numpy_helper.to_array(tensor))
        self._supplied += array.size
        return array

    def _claimed_size(self, node: Any, inputs: dict[str, NDArray[Any]]) -> int:
        onnx = onnx_module()
        types = {
            name: onnx.helper.make_tensor_type_proto(onnx.helper.np_dtype_to_tensor_dtype(array.dtype), array.shape)
            for name, array in inputs.items()
        }
        sizes = {name: onnx.numpy_helper.from_array(array) for name, array in inputs.items() if array.size <= 64}
        if node.op_type == "ConstantFill":  # which has no schema, and whose result is a view of one number
            return sum(array.size for array in evaluate(node, self._opset, inputs).values())
        with contextlib.suppress(onnx.shape_inference.InferenceError, onnx.checker.ValidationError):
            schema = onnx.defs.get_schema(node.op_type, self._opset)
            outputs = onnx.shape_inference.infer_node_outputs(schema, node, types, sizes).values()
            return sum(math.prod(axis.dim_value for axis in kind.tensor_type.shape.dim) for kind in outputs)
        return 0

    def computed(self, name: str, node: Any, inputs: dict[str, NDArray[Any]]) -> NDArray[Any]:
        for attribute in node.attribute:
            if attribute.HasField("t"):
                self.stored(name, attribute.t)
        if (size := self._claimed_size(node, inputs)) > _SPARE_ELEMENTS + 4 * self._supplied:
            raise ValueError(f"{name} would have {size:,} elements, far more than the file holds")
        with np.errstate(all="ignore"):
            return evaluate(node, self._opset, inputs)[name]


class Scope:
    """The values of a graph, which include those of the graphs around it."""

    def __init__(self, graph: Any, evaluator: Evaluator, outer: Scope | None = None) -> None:
        self._graph, self._evaluator = graph, evaluator
        makers = {name: node for node in graph.node for name in node.output if name}
        stored = {tensor.name: tensor for tensor in graph.initializer}
        self._definitions: ChainMap[str, Any] = (outer._definitions if outer else ChainMap()).new_child(makers | stored)
        self._origins: ChainMap[str, Origin] = (outer._origins if outer else ChainMap()).new_child()
        self._origins.update((entry.name, Origin.INPUT) for entry in graph.input)
        self._origins.update(dict.fromkeys(stored, Origin.CONSTANT))
        sources = {name: node.input for name, node in makers.items() if name not in stored}
        self._origins.update(dict.fromkeys(sources, Origin.COMPUTED))
        for name in graphlib.TopologicalSorter(sources).static_order():
            if name in sources:
                self._origins[name] = self._origin_of_outputs(makers[name])

    def origin(self, name: str) -> Origin:
        return self._origins.get(name, Origin.COMPUTED)

    def _origin_of_outputs(self, node: Any) -> Origin:
        if node.domain not in STANDARD or node.op_type.startswith(_RANDOM) or _subgraphs(node):
            return Origin.COMPUTED
        origins = [self.origin(name) for name in node.input if name]
        latest = max(origins, default=Origin.CONSTANT)
        if node.op_type in _MEASURING:
            return min(latest, Origin.SIZES)
        if latest < Origin.INPUT:
            return latest
        moved = origins if node.op_type == "Concat" else origins[:1]
        return Origin.INPUT if node.op_type in _MOVING and set(moved) == {Origin.INPUT} else Origin.COMPUTED

    def _sources(self, name: str) -> list[str]:
        known = self.origin(name) <= Origin.SIZES
        return list(filter(None, getattr(self._definitions[name], "input", ()))) if known else []

    def value(self, name: str, free: int = 1) -> NDArray[Any]:
        """Computes a value whose origin is CONSTANT, or SIZES with every free axis of the model at the size `free`."""
        sources: dict[str, list[str]] = {}
        waiting = [name]
        while waiting:
            if (needed := waiting.pop()) not in sources:
                sources[needed] = self._sources(needed)
                waiting += sources[needed]
        values: dict[str, NDArray[Any]] = {}
        for needed in graphlib.TopologicalSorter(sources).static_order():
            if self.origin(needed) > Origin.SIZES:  # it is only measured
                values[needed] = self._evaluator.placeholder(needed, free)
            elif isinstance(definition := self._definitions[needed], onnx_module().TensorProto):
                values[needed] = self._evaluator.stored(needed, definition)
            else:
                inputs = {source: values[source] for source in sources[needed]}
                values[needed] = self._evaluator.computed(needed, definition, inputs)
        return values[name]

    def value_in_any_order(self, name: str, free: int, axis: int) -> NDArray[Any]:
        """Like `value`, but sees through a reordering of equal slices along an axis, as when a batch is sorted."""
        if self.origin(name) <= Origin.SIZES:
            return self.value(name, free)
        node = self._definitions.get(name)
        if node is None or node.domain not in STANDARD or node.op_type not in _MOVING:
            raise ValueError(f"{name} is computed from the model's inputs")
        if node.op_type == "Gather" and self.origin(node.input[1]) > Origin.SIZES:
            data = self.value_in_any_order(node.input[0], free, axis)
            along = next((a.i for a in node.attribute if a.name == "axis"), 0) % data.ndim
            if along != axis or (data != data.take([0], axis)).any():
                raise ValueError(f"{name} is chosen by the model's inputs")
            return data
        inputs = {source: self.value_in_any_order(source, free, axis) for source in node.input if source}
        return self._evaluator.computed(name, node, inputs)

    def nodes(self) -> Iterator[tuple[Any, Scope]]:
        for node in self._graph.node:
            yield node, self
            for graph in _subgraphs(node):
                yield from Scope(graph, self._evaluator, self).nodes()
