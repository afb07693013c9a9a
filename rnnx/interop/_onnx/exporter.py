"""A sequence module as an ONNX model, with the steps and the batch left free."""

from __future__ import annotations

import math
import warnings
from pathlib import Path
from typing import Any

from rnnx._engine import inputs
from rnnx._files import PathLike, write_atomically
from rnnx._version import __version__
from rnnx.backends import registry
from rnnx.backends.array import INT64, DType
from rnnx.interop._exporting import Values, exportable, for_its_input, precision, specs
from rnnx.interop._onnx.graph import OPSET, Graph
from rnnx.interop._onnx.layers import onnx_module
from rnnx.interop._onnx.recurrence import Flags
from rnnx.interop._onnx.writer import OnnxWriter
from rnnx.nn._recurrent.sequence import SequenceModule

_MAX_BYTES = 2**31 - 2**20  # protobuf's limit on a message


def _flags(g: Graph, x: str, lengths: bool) -> Flags:
    if not lengths:
        return Flags(g("Expand", g.constant([True], bool), g("Concat", g("Shape", x, end=2), g.ints(1), axis=0)))
    zero, one = g.constant(0, INT64), g.constant(1, INT64)
    steps = g("Range", zero, g("Gather", g("Shape", x), zero), one)
    return Flags(g("Less", g("Unsqueeze", steps, g.ints(1, 2)), g("Unsqueeze", "lengths", g.ints(1))), "lengths")


def _named(stem: str, values: Any) -> dict[str, Any]:
    """The values by their names in the file."""
    return {stem if key is None else f"{stem}_{key}": value for key, value in inputs.named(values).items()}


def _exported(model: SequenceModule, x: Any, context: Any, dtype: DType, lengths: bool, state: bool) -> Any:
    """`x` and `context` are `specs`."""
    like, helper = model._any_parameter(), onnx_module().helper
    g = Graph(dtype)
    axes = ["batch", "steps"] if model.batch_first else ["steps", "batch"]
    described = []

    def swapped(value: str) -> str:
        return g("Transpose", value, perm=[1, 0, 2]) if model.batch_first else value

    def entered(stem: str, given: Values, leading: list[str]) -> Any:
        values = []
        for name, spec in _named(stem, given).items():
            described.append(g.described(name, [*leading, *spec.shape], spec.dtype(g.dtype)))
            flat = g("Reshape", name, g.ints(*[0] * len(leading), math.prod(spec.shape)))
            values.append(spec._replace(name=g.cast(flat) if spec.kind == "b" else flat))
        return dict(zip(given, values, strict=True)) if isinstance(given, dict) else values[0]

    x = inputs.each(lambda part: part._replace(name=swapped(part.name)), entered("x", x, axes))
    if lengths:
        described.append(g.described("lengths", ["batch"], INT64))
    context = context and entered("context", context, ["batch"])
    device = registry.device() if like is None else like.device
    flags = _flags(g, inputs.first(x).name, lengths)
    writer = OnnxWriter(g, device, flags, context, state)

    outputs = []
    for name, y in _named("y", writer.member(model._as_member(), writer.masked(x))).items():
        whole = g.cast(g("Reshape", swapped(y.name), g.ints(0, 0, *y.shape)), y.dtype(g.dtype))
        g.nodes.append(helper.make_node("Identity", [whole], [name]))
        outputs.append(g.described(name, [*axes, *y.shape], y.dtype(g.dtype)))
    for number, (final, sizes) in enumerate(writer.finals):
        g.nodes.append(helper.make_node("Identity", [final], [f"final_{number}"]))
        outputs.append(g.described(f"final_{number}", sizes))
    graph = helper.make_graph(g.nodes, type(model).__name__, [*described, *writer.starts], outputs, g.constants)
    about = {"producer_name": "rnnx", "producer_version": __version__}
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", OPSET)], ir_version=8, **about)


def to_onnx(
    model: Any,
    path: PathLike,
    *,
    lengths: bool = False,
    state: bool = False,
    example: Any = None,
    context: Any = None,
) -> None:
    """Writes a model as an ONNX file, as it computes in eval mode.

    The file's input is `x`, and its outputs are `y` and each tensor of the final state: `final_0`, `final_1` and so on.
    For a dict, each array has its own name: `x_KEY`, `context_KEY` or `y_KEY`.

    Args:
        model: A cell or a sequence module, such as a layer or a `Sequencer`.
        path: The file to write.
        lengths: Whether to add the input `lengths`.
        state: Whether to add the inputs `state_0`, `state_1` and so on.
        example: An input, for a model whose weights do not show what it takes.
        context: An example of a context. It adds the input `context`.

    Example:
        ```python
        import rnnx
        from rnnx import nn

        model = nn.Sequencer(nn.GRU(3, 8), nn.Linear(8, 2))
        rnnx.interop.to_onnx(model, "model.onnx", lengths=True, state=True)
        ```
    """
    with exportable("to_onnx", model) as ours:
        modules = [module for _, module in ours._named_modules()]
        if not state and any(getattr(module, "_remember", "") in ("both", "eval") for module in modules):
            warnings.warn("An ONNX model cannot remember its state. Pass state=True, and feed it back.", stacklevel=2)
        if context is not None and not any(module._takes_context() for module in modules):
            raise ValueError("to_onnx got a context, but no cell's forward has a parameter named context.")
        context = None if context is None else specs("to_onnx", context, 1)
        dtype = precision(ours, example)
        made = for_its_input("to_onnx", ours, example, lambda x: _exported(ours, x, context, dtype, lengths, state))
    if sum(len(constant.raw_data) for constant in made.graph.initializer) > _MAX_BYTES:
        raise ValueError(f"An ONNX file holds at most {_MAX_BYTES:,} bytes of weights, and this model has more.")
    write_atomically(Path(path), made.SerializeToString())
