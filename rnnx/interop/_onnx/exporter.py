"""A sequence module as an ONNX model, with the steps and the batch left free."""

from __future__ import annotations

import contextlib
import itertools
import math
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from rnnx import nn
from rnnx._core import Tensor
from rnnx._core.context import no_grad
from rnnx._engine import inputs
from rnnx._files import PathLike, write_atomically
from rnnx._version import __version__
from rnnx.backends import registry
from rnnx.backends.array import FLOAT32, INT64, DType
from rnnx.interop._onnx.graph import OPSET, Graph
from rnnx.interop._onnx.layers import onnx_module
from rnnx.interop._onnx.recurrence import Flags
from rnnx.interop._onnx.steps import Value, Values
from rnnx.interop._onnx.writer import OnnxWriter, Refusal
from rnnx.nn._module.checks import as_input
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


def _specs(example: Any, leading: int) -> Values:
    """An example's arrays as nameless values, without their leading axes."""

    def spec(array: Any) -> Value:
        if array.ndim < leading:
            axes = "steps and batch" if leading == 2 else "batch"
            raise ValueError(f"to_onnx needs an example with axes for the {axes}; got shape {array.shape}.")
        return Value("", tuple(array.shape[leading:]), array.dtype.kind.replace("u", "i"))

    specs: Values = inputs.each(spec, as_input(example))
    return specs


def _precision(model: nn.Module, example: Any) -> DType:
    """That of the model's floats. One that has none computes in its input's."""
    given = [] if example is None else [x for x in inputs.named(example).values() if isinstance(x, Tensor)]
    tensors = itertools.chain(model.parameters(), model._held_buffers(), given)
    return next((tensor.dtype for tensor in tensors if tensor.dtype.kind == "f"), FLOAT32)


def _exported(model: SequenceModule, x: Any, context: Any, dtype: DType, lengths: bool, state: bool) -> Any:
    """`x` and `context` are `_specs`."""
    like, helper = model._any_parameter(), onnx_module().helper
    g = Graph(dtype)
    axes = ["batch", "steps"] if model.batch_first else ["steps", "batch"]
    described = []

    def swapped(value: str) -> str:
        return g("Transpose", value, perm=[1, 0, 2]) if model.batch_first else value

    def entered(stem: str, specs: Values, leading: list[str]) -> Any:
        values = []
        for name, spec in _named(stem, specs).items():
            described.append(g.described(name, [*leading, *spec.shape], spec.dtype(g.dtype)))
            flat = g("Reshape", name, g.ints(*[0] * len(leading), math.prod(spec.shape)))
            values.append(spec._replace(name=g.cast(flat) if spec.kind == "b" else flat))
        return dict(zip(specs, values, strict=True)) if isinstance(specs, dict) else values[0]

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


def _possible_inputs(model: nn.Module) -> Iterator[Value]:
    """Guesses at the input's shape, from the sizes of the first weights that are applied to the input."""
    while not isinstance(model, nn.Cell) and not model._own_parameters():
        inner = [child for _, child in model._children() if child._any_parameter() is not None]
        if not inner:
            return
        model = inner[0]
    if isinstance(model, SequenceModule) and hasattr(model, "input_size"):
        yield Value("", (model.input_size,))
        return
    widths = model._widths if isinstance(model, nn.Cell) else ()
    axis_sizes = {size for parameter in model.parameters() for size in parameter.shape}
    state_widths = (0, sum(widths), *widths)  # a weight may take the input joined to a part of the state
    sizes = {size - width for size in axis_sizes for width in state_widths if size > width}
    if any(isinstance(module, nn.Embedding) for _, module in model._named_modules()):
        yield Value("", (), "i")
    if not isinstance(model, nn.Embedding):
        yield from (Value("", (size,)) for size in sorted(sizes))


@contextlib.contextmanager
def _evaluating(model: nn.Module) -> Iterator[None]:
    """Eval mode, set and undone through the modules' own `train`, since a user's may change more than the flag."""
    modes = [(module, module.training) for _, module in model._named_modules()]  # holders before their members
    try:
        model.eval()
        with no_grad():
            yield
    finally:
        for module, training in modes:
            if module.training != training:
                module.train(training)
                module.training = training


def to_onnx(
    model: nn.Module,
    path: PathLike,
    *,
    lengths: bool = False,
    state: bool = False,
    example: Any = None,
    context: Any = None,
) -> None:
    """Write a cell or a sequence module, such as a layer or a Sequencer, as it computes in eval mode.

    The model's input is `x`, and its outputs are `y` and each tensor of the final state: `final_0`, `final_1`, ...
    `lengths=True` adds the input `lengths`, and `state=True` the inputs `state_0`, `state_1`, ...
    `example` is an input, for a model whose weights do not show what it takes. `context` is an example of one, and
    adds the input `context`. For a dict, each array has its own name: `x_KEY`, `context_KEY` or `y_KEY`.
    """
    model = nn.Sequencer(model) if isinstance(model, nn.Cell) else model
    if not isinstance(model, SequenceModule):
        raise ValueError(f"to_onnx takes a recurrent layer, a cell or a Sequencer; got {type(model).__name__}.")
    if not state and any(getattr(module, "_remember", "") in ("both", "eval") for _, module in model._named_modules()):
        warnings.warn("An ONNX model cannot remember its state. Pass state=True, and feed it back.", stacklevel=2)
    if context is not None and not any(module._takes_context() for _, module in model._named_modules()):
        raise ValueError("to_onnx got a context, but no cell's forward has a parameter named context.")
    context = None if context is None else _specs(context, 1)
    candidates = list(_possible_inputs(model)) if example is None else [_specs(example, 2)]
    made, problems = [], list[Exception]()
    with _evaluating(model):
        for x in candidates:
            try:
                made.append(_exported(model, x, context, _precision(model, example), lengths, state))
            except ValueError as error:
                problems.append(error)
    refusals = [problem for problem in problems if isinstance(problem, Refusal) or len(candidates) == 1]
    if not made and refusals:
        guessed = example is None and not isinstance(refusals[-1], Refusal)
        advice = " If its weights do not show its input, pass example=x." if guessed else ""
        raise ValueError(f"{refusals[-1]}{advice}")
    if len(made) != 1:
        raise ValueError(f"The weights of this {type(model).__name__} do not show what input it takes. Pass example=x.")
    if sum(len(constant.raw_data) for constant in made[0].graph.initializer) > _MAX_BYTES:
        raise ValueError(f"An ONNX file holds at most {_MAX_BYTES:,} bytes of weights, and this model has more.")
    write_atomically(Path(path), made[0].SerializeToString())
