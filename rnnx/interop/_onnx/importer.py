"""The LSTM, GRU and RNN nodes of an ONNX model."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import os
import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rnnx._core import random
from rnnx._ops.creation import tensor
from rnnx.backends.errors import DeviceError
from rnnx.interop._common import precision, reordered
from rnnx.interop._onnx.constants import STANDARD, Evaluator, Origin, Scope
from rnnx.interop._onnx.layers import FUNCTIONS, NAMED, OPERATORS, Function, Operator, onnx_module

_ATTRIBUTES: dict[str, Any] = {
    **dict.fromkeys(("activations", "activation_alpha", "activation_beta"), list),
    **dict.fromkeys(("hidden_size", "layout", "input_forget", "linear_before_reset", "output_sequence"), int),
    "clip": (float, int),
    "direction": bytes,
}
_INPUTS = ("X", "W", "R", "B", "sequence_lens", "initial_h", "initial_c", "P")
_DIRECTIONS = {"forward": 1, "reverse": 1, "bidirectional": 2}
_TRIAL_SIZES = (2, 3)  # of the free axes. A state that is the same at both does not depend on them.


@contextlib.contextmanager
def _reading(what: str) -> Iterator[None]:
    """onnx checks little of what it parses, so damage shows as an error of any type, wherever it is first met."""
    try:
        yield
    except (MemoryError, ImportError, DeviceError, Warning):
        raise
    except Exception as error:
        cause = str(error) if type(error) is ValueError else f"it is damaged ({error!r:.200}). Export or copy it again"
        raise ValueError(f"{what} cannot be read: {cause.rstrip('.')}.") from None


def _attributes(node: Any) -> dict[str, Any]:
    attributes = {a.name: onnx_module().helper.get_attribute_value(a) for a in node.attribute}
    for name, value in attributes.items():
        if name not in _ATTRIBUTES:
            raise ValueError(f"its attribute {name} is not one that rnnx knows")
        if not isinstance(value, _ATTRIBUTES[name]):
            raise ValueError(f"its attribute {name} cannot be {value!r:.60}")
    return attributes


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


def _constants(sources: dict[str, str], scope: Scope) -> dict[str, NDArray[Any]]:
    """W and R, and B and P where the node has them."""
    arrays = {}
    for role in "WRBP":
        if role not in sources and role in "BP":
            continue
        if scope.origin(sources.get(role, "")) > Origin.CONSTANT:
            raise ValueError(f"its {role} ({sources.get(role)}) is not a constant. Store it as an initialiser")
        arrays[role] = _floats(scope.value(sources[role]), role)
    return arrays


def _floats(array: NDArray[Any], role: str) -> NDArray[Any]:
    if array.dtype.name not in ("float16", "bfloat16", "float32", "float64"):
        raise ValueError(f"its {role} should hold floats, not {array.dtype}")
    return array


def _default_state(name: str, role: str, scope: Scope, batch_first: bool) -> NDArray[Any] | None:
    """(directions, 1 or batch, size), or None if only running the model can tell it."""

    def at(free: int) -> NDArray[Any]:
        start = _floats(scope.value_in_any_order(name, free, axis=0 if batch_first else 1), role).astype(np.float64)
        start = start.swapaxes(0, 1) if batch_first else start
        return start[:, :1] if (start == start[:, :1]).all() else start

    if scope.origin(name) is Origin.CONSTANT:
        return at(1)
    with contextlib.suppress(ValueError), _reading(name):  # it may need the data, or not run at these sizes
        first, second = map(at, _TRIAL_SIZES)
        return first if np.array_equal(first, second) else None
    return None


def _starts(sources: dict[str, str], scope: Scope, batch_first: bool, sides: int, hidden: int) -> dict[str, Any]:
    """The initial states that the model holds, unless they are zeros."""
    starts: dict[str, Any] = {}
    for role in ("initial_h", "initial_c"):
        if role not in sources or scope.origin(sources[role]) is Origin.INPUT:
            continue
        start = _default_state(sources[role], role, scope, batch_first)
        if start is None:
            warnings.warn(
                f"The model computes {role} ({sources[role]}) as it runs, by nodes that from_onnx does not read. "
                "Pass it in the layer's state, which is otherwise zeros.",
                stacklevel=4,
            )
        elif start.any():
            if start.ndim != 3 or start.shape[::2] != (sides, hidden):
                raise ValueError(f"its {role} should have shape ({sides}, batch, {hidden}), not {start.shape}")
            starts[role] = start
    return starts


def _layer(node: Any, scope: Scope) -> Any:
    operator, attributes = OPERATORS[node.op_type], _attributes(node)
    direction, batch_first = attributes.get("direction", b"forward").decode(), bool(attributes.get("layout"))
    if direction not in _DIRECTIONS:
        raise ValueError(f"its direction must be one of {', '.join(_DIRECTIONS)}; got {direction!r}")
    sources = {role: name for role, name in zip(_INPUTS, node.input, strict=False) if name}
    arrays = _constants(sources, scope)
    if scope.origin(sources.get("sequence_lens", "")) is Origin.CONSTANT:
        warnings.warn(
            f"This {node.op_type} has fixed sequence_lens. Pass them as `lengths` in each call.", stacklevel=3
        )

    sides, hidden = _DIRECTIONS[direction], attributes.get("hidden_size") or arrays["R"].shape[-1]
    weights, directions = _weights(operator, arrays, sides, hidden), _activations(operator, attributes, sides)
    options = {"bias": "B" in arrays, "batch_first": batch_first, "bidirectional": sides == 2}
    options |= {
        "LSTM": {"peephole": "P" in arrays},
        "GRU": {"reset_after": bool(attributes.get("linear_before_reset"))},
    }.get(node.op_type, {})
    shared = {name: value for name, value in directions[0].items() if name != "output_activation"}
    starts = _starts(sources, scope, batch_first, sides, hidden)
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
            layer.register_buffer(role, tensor(start, dtype))
    return layer


def _loaded(source: Any) -> Any:
    onnx = onnx_module()
    if not isinstance(source, (str, os.PathLike, onnx.ModelProto)):
        raise TypeError(f"from_onnx takes a path or an onnx.ModelProto; got {type(source).__name__}.")
    try:
        model = source if isinstance(source, onnx.ModelProto) else onnx.load(os.fspath(source), format="protobuf")
    except (
        onnx_module("google.protobuf.message").DecodeError,
        onnx.checker.ValidationError,
        ValueError,
        TypeError,
    ) as error:
        raise ValueError(
            f"{source} is not a whole ONNX model ({error}). Copy it again, with any external data beside it."
        ) from None
    return model


def _is_recurrent(node: Any) -> bool:
    """Or meant to be: a layer whose operator's name is damaged must not be passed over."""
    if not isinstance(node.op_type, str) or not isinstance(node.name, str):  # protobuf gives what is no UTF-8 as bytes
        raise ValueError(f"the node {node.name!r} of type {node.op_type!r} has a damaged name. Export or copy it again")
    unknown = node.domain in STANDARD and not onnx_module().defs.has(node.op_type)
    return node.op_type.endswith(tuple(OPERATORS)) or (unknown and any(a.name in _ATTRIBUTES for a in node.attribute))


def _recurrent_nodes(model: Any) -> list[tuple[Any, Scope]]:
    with _reading("This ONNX model"):
        if model.functions:
            model = onnx_module("onnx.inliner").inline_local_functions(model)
        for function in model.functions:  # those that are left have another opset than the model's
            if any(map(_is_recurrent, function.node)):
                raise ValueError(
                    f"its function {function.name} holds a recurrent node, and has an opset of its own. Export it at "
                    "the model's opset, or without functions"
                )
        return [(node, scope) for node, scope in Scope(model.graph, Evaluator(model)).nodes() if _is_recurrent(node)]


def from_onnx(path_or_model: Any) -> dict[str, Any]:
    """A layer for each LSTM, GRU and RNN node, by the node's name or else its first output's. Other nodes are not read.

    The layers have rnnx's call and shapes: pass `sequence_lens` as `lengths`, and `initial_h` and `initial_c` as the
    state. Where names repeat, later ones end in #2, #3 and so on.

    Args:
        path_or_model: The path of an ONNX file, or an `onnx.ModelProto`.

    Returns:
        A dict of the layers, by name.

    Example:
        ```python
        import rnnx
        from rnnx import nn

        rnnx.interop.to_onnx(nn.GRU(3, 8), "gru.onnx")
        (gru,) = rnnx.interop.from_onnx("gru.onnx").values()
        assert gru(rnnx.randn(10, 4, 3))[0].shape == (10, 4, 8)
        ```
    """
    layers = {}
    for node, scope in _recurrent_nodes(_loaded(path_or_model)):
        name = node.name or next(filter(None, node.output), node.op_type)
        with _reading(f"The {node.op_type} node {name!r}"), random.keeping_the_state():
            if node.domain not in STANDARD:
                raise ValueError(f"it is {node.domain}'s own operator. Use the model from before it was converted")
            if node.op_type not in OPERATORS:
                raise ValueError("ONNX has no such operator. If its name is damaged, export or copy the model again")
            layer = _layer(node, scope)
        keys = itertools.chain([name], (f"{name}#{number}" for number in itertools.count(2)))
        layers[next(key for key in keys if key not in layers)] = layer
    if not layers:
        raise ValueError(
            "This ONNX model has no LSTM, GRU or RNN node. A cell that was unrolled or scanned is not one."
        )
    return layers
