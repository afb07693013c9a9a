"""The LSTM, GRU and RNN nodes of an ONNX model."""

from __future__ import annotations

import dataclasses
import itertools
import os
import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rnnx._core.creation import tensor
from rnnx.interop._common import keeping_the_random_state, precision, reordered
from rnnx.interop._onnx_layers import FUNCTIONS, NAMED, OPERATORS, Function, Operator, onnx_module

_ATTRIBUTES = {"activations", "activation_alpha", "activation_beta", "clip", "direction", "hidden_size", "layout"}
_ATTRIBUTES |= {"input_forget", "linear_before_reset", "output_sequence"}
_INPUTS = ("X", "W", "R", "B", "sequence_lens", "initial_h", "initial_c", "P")
_DIRECTIONS = {"forward": 1, "reverse": 1, "bidirectional": 2}
# Exporters leave these between a node and its weights.
_FOLDED = {"Constant", "Identity", "Cast", "Concat", "Slice", "Split", "Gather", "Reshape", "Transpose", "Squeeze"}
_FOLDED |= {"Unsqueeze", "Add", "Sub", "Mul", "Div", "Neg", "Shape", "DequantizeLinear", "QuantizeLinear"}
_FOLDED |= {"ConstantOfShape", "Expand", "Tile"}


class _Scope:
    """The values of a graph that are fixed, which includes those of the graphs around it."""

    def __init__(self, graph: Any, opsets: dict[str, int], outer: _Scope | None = None) -> None:
        self.graph, self._opsets, self._outer = graph, opsets, outer
        self._stored = {stored.name: stored for stored in graph.initializer}
        self._makers = {name: node for node in graph.node for name in node.output}
        self._known: dict[str, NDArray[Any] | None] = {}

    def value(self, name: str) -> NDArray[Any] | None:
        if name not in self._known:
            self._known[name] = None  # which also ends a cycle
            self._known[name] = self._evaluate(name)
        return self._known[name]

    def _evaluate(self, name: str) -> NDArray[Any] | None:
        onnx, node = onnx_module(), self._makers.get(name)
        stored = [self._stored[name]] if name in self._stored else [a.t for a in node.attribute] if node else []
        if any(map(onnx.external_data_helper.uses_external_data, stored)):
            raise ValueError(f"{name} is in an external file that was not loaded. Give from_onnx the model's path")
        if name in self._stored:
            return np.asarray(onnx.numpy_helper.to_array(stored[0]))
        if node is None:
            hidden = any(entry.name == name for entry in self.graph.input)
            return None if hidden or self._outer is None else self._outer.value(name)
        if node.op_type not in _FOLDED:
            return None
        inputs = {source: self.value(source) for source in node.input if source}
        if any(value is None for value in inputs.values()):
            return None
        results = onnx_module("onnx.reference").ReferenceEvaluator(node, opsets=self._opsets).run([name], inputs)
        return np.asarray(results[0])

    def nodes(self) -> Iterator[tuple[Any, _Scope]]:
        for node in self.graph.node:
            yield node, self
            for attribute in node.attribute:
                for graph in [attribute.g] if attribute.HasField("g") else attribute.graphs:
                    yield from _Scope(graph, self._opsets, self).nodes()


def _activations(operator: Operator, attributes: dict[str, Any], sides: int) -> list[dict[str, Any]]:
    """Each direction's options."""
    names = [name.decode() for name in attributes.get("activations", [])] or [*operator.activations.values()] * sides
    if len(names) not in (len(operator.activations) * sides, 2 * len(operator.activations)):
        raise ValueError(f"it needs {len(operator.activations) * sides} activations; got {names}")
    given = [iter(attributes.get(f"activation_{kind}", [])) for kind in ("alpha", "beta")]
    spelled, by_function = {name.lower(): name for name in FUNCTIONS}, {f: name for name, f in reversed(NAMED.items())}
    functions = []
    for name, option in zip(names, itertools.cycle(operator.activations)):
        if name.lower() not in spelled:
            raise ValueError(f"its activation {name} is not one of {', '.join(FUNCTIONS)}")
        name = spelled[name.lower()]
        numbers = [next(values, default) for values, default in zip(given, FUNCTIONS[name][1], strict=False)]
        if None in numbers:
            raise ValueError(f"its activation {name} needs an alpha and a beta")
        # As in onnxruntime, `clip` bounds the gates, and not the cell state on its way out.
        function = Function(name, *numbers)
        function = (
            function if option == "output_activation" else dataclasses.replace(function, clip=attributes.get("clip"))
        )
        functions.append(by_function.get(function, function))
    each = len(operator.activations)
    return [dict(zip(operator.activations, functions[side * each :], strict=False)) for side in range(sides)]


def _weights(operator: Operator, arrays: dict[str, Any], sides: int, hidden: int) -> dict[str, NDArray[Any]]:
    rows, weights = len(operator.gates) * hidden, dict[str, NDArray[Any]]()
    shapes = {"W": (rows, *arrays["W"].shape[-1:]), "R": (rows, hidden), "B": (2 * rows,), "P": (3 * hidden,)}
    for name, shape in shapes.items():
        if name in arrays and arrays[name].shape != (sides, *shape):
            raise ValueError(f"its {name} should have shape {(sides, *shape)}, not {arrays[name].shape}")
    for side, suffix in enumerate(["_l0", "_l0_reverse"][:sides]):
        parts = {"weight_ih": arrays["W"][side], "weight_hh": arrays["R"][side]}
        if "B" in arrays:
            parts["bias_ih"], parts["bias_hh"] = np.split(arrays["B"][side], 2)
        weights |= {name + suffix: reordered(part, operator.gates, operator.own_gates) for name, part in parts.items()}
        if "P" in arrays:
            weights["weight_peephole" + suffix] = reordered(arrays["P"][side], "iof", "ifo")
    return {name: weight.astype(np.float64) for name, weight in weights.items()}


def _layer(node: Any, scope: _Scope) -> Any:
    operator = OPERATORS[node.op_type]
    attributes = {a.name: onnx_module().helper.get_attribute_value(a) for a in node.attribute}
    direction = attributes.get("direction", b"forward").decode()
    if unknown := sorted(attributes.keys() - _ATTRIBUTES):
        raise ValueError(f"its attribute {unknown[0]} is not one that rnnx knows")
    if direction not in _DIRECTIONS:
        raise ValueError(f"its direction must be one of {', '.join(_DIRECTIONS)}; got {direction!r}")
    sources = {role: name for role, name in zip(_INPUTS, node.input, strict=False) if name and role != "X"}
    arrays = {role: value for role, name in sources.items() if (value := scope.value(name)) is not None}
    for role in "WRBP":
        if role not in arrays and (role in sources or role in "WR"):
            raise ValueError(f"its {role} ({sources.get(role)}) is not a constant. Store it as an initialiser")
    if "sequence_lens" in arrays:
        warnings.warn(
            f"This {node.op_type} has fixed sequence_lens. Pass them as `lengths` in each call.", stacklevel=3
        )

    sides, hidden = _DIRECTIONS[direction], attributes.get("hidden_size") or arrays["R"].shape[-1]
    weights, directions = _weights(operator, arrays, sides, hidden), _activations(operator, attributes, sides)
    options = {"bias": "B" in arrays, "batch_first": bool(attributes.get("layout")), "bidirectional": sides == 2}
    options |= {
        "LSTM": {"peephole": "P" in arrays},
        "GRU": {"reset_after": bool(attributes.get("linear_before_reset"))},
    }.get(node.op_type, {})
    shared = {name: value for name, value in directions[0].items() if name != "output_activation"}
    starts = {role: arrays[role] for role in ("initial_h", "initial_c") if role in arrays and arrays[role].any()}
    usual = directions[0] == directions[-1] and directions[0].get("output_activation") in (None, shared["activation"])
    plain = usual and not (starts or attributes.get("input_forget") or direction == "reverse")
    dtype = precision(arrays["W"].dtype)
    layer = (operator.plain if plain else operator.general)(
        arrays["W"].shape[-1], hidden, dtype=dtype, **options, **shared
    )
    layer.load_state_dict(weights)
    if not plain:
        layer.directions = [{**own, "input_forget": bool(attributes.get("input_forget"))} for own in directions]
        layer.reverse = direction == "reverse"
        for role, start in starts.items():
            start = start.swapaxes(0, 1) if layer.batch_first else start
            layer.register_buffer(role, tensor(start[:, :1] if (start == start[:, :1]).all() else start, dtype))
    return layer


def _loaded(source: Any) -> Any:
    onnx = onnx_module()
    if not isinstance(source, (str, os.PathLike, onnx.ModelProto)):
        raise TypeError(f"from_onnx takes a path or an onnx.ModelProto; got {type(source).__name__}.")
    try:
        model = source if isinstance(source, onnx.ModelProto) else onnx.load(os.fspath(source), format="protobuf")
    except (onnx_module("google.protobuf.message").DecodeError, onnx.checker.ValidationError, ValueError) as error:
        raise ValueError(
            f"{source} is not a whole ONNX model ({error}). Copy it again, with any external data beside it."
        ) from None
    return onnx_module("onnx.inliner").inline_local_functions(model) if model.functions else model


def from_onnx(path_or_model: Any) -> dict[str, Any]:
    """A layer for each LSTM, GRU and RNN node, by the node's name or else its first output's. Other nodes are not read.

    The layers have rnnx's call and shapes: pass `sequence_lens` as `lengths`, and `initial_h` and `initial_c` as the
    state. Where names repeat, later ones end in #2, #3 and so on.
    """
    model, layers = _loaded(path_or_model), {}
    opsets = {entry.domain: entry.version for entry in model.opset_import}
    for node, scope in _Scope(model.graph, opsets).nodes():
        if not node.op_type.endswith(tuple(OPERATORS)):
            continue
        name = node.name or next(filter(None, node.output), node.op_type)
        try:
            if node.op_type not in OPERATORS or node.domain not in ("", "ai.onnx"):
                raise ValueError(f"it is {node.domain}'s own operator. Use the model from before it was converted")
            with keeping_the_random_state():
                layer = _layer(node, scope)
        except ValueError as error:
            raise ValueError(f"The {node.op_type} node {name!r} cannot be read: {str(error).rstrip('.')}.") from None
        keys = itertools.chain([name], (f"{name}#{number}" for number in itertools.count(2)))
        layers[next(key for key in keys if key not in layers)] = layer
    if not layers:
        raise ValueError(
            "This ONNX model has no LSTM, GRU or RNN node. A cell that was unrolled or scanned is not one."
        )
    return layers
