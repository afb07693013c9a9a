"""A sequence module as an ONNX model, with the steps and the batch left free."""

from __future__ import annotations

import contextlib
import math
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import rnnx
from rnnx import nn
from rnnx._core.context import no_grad, setting
from rnnx._files import PathLike, write_atomically
from rnnx.backends.array import FLOAT32, INT64, Shape
from rnnx.interop._onnx_graph import OPSET, Graph
from rnnx.interop._onnx_layers import onnx_module
from rnnx.interop._onnx_recurrence import Flags
from rnnx.interop._onnx_writer import OnnxWriter, Refusal, Sizes, Value
from rnnx.nn._sequence import SequenceModule

_MOST_BYTES = 2**31 - 2**20  # protobuf's limit on a message


def _flags(g: Graph, x: str, lengths: bool) -> Flags:
    if not lengths:
        return Flags(g("Expand", g.constant([True], bool), g("Concat", g("Shape", x, end=2), g.ints(1), axis=0)))
    zero, one = g.constant(0, INT64), g.constant(1, INT64)
    steps = g("Range", zero, g("Gather", g("Shape", x), zero), one)
    return Flags(g("Less", g("Unsqueeze", steps, g.ints(1, 2)), g("Unsqueeze", "lengths", g.ints(1))), "lengths")


def _exported(model: SequenceModule, shape: Shape, tokens: bool, lengths: bool, state: bool) -> Any:
    if tokens and shape:
        raise Refusal(f"to_onnx takes one token for each step; got an example with {shape} to a step.")
    like, helper = model._any_parameter(), onnx_module().helper
    g = Graph(FLOAT32 if like is None else like.dtype)
    axes = ["batch", "steps"] if model.batch_first else ["steps", "batch"]

    def swapped(value: str) -> str:
        return g("Transpose", value, perm=[1, 0, 2]) if model.batch_first else value

    inputs = [g.described("x", [*axes, *shape], INT64 if tokens else g.dtype)]
    inputs += [g.described("lengths", ["batch"], INT64)] * lengths
    x = Value(swapped(g("Reshape", "x", g.ints(0, 0, math.prod(shape)))), shape, tokens)
    writer = OnnxWriter(g, rnnx.device() if like is None else like.device, _flags(g, x.name, lengths), state)
    y = writer.member(model._as_member(), writer.masked(x))

    whole = g("Reshape", swapped(y.name), g.ints(0, 0, *y.shape))
    results: dict[str, tuple[str, Sizes]] = {"y": (whole, [*axes, *y.shape])}
    results |= {f"final_{k}": final for k, final in enumerate(writer.finals)}
    g.nodes += [helper.make_node("Identity", [value], [name]) for name, (value, _) in results.items()]
    outputs = [g.described(name, sizes) for name, (_, sizes) in results.items()]
    graph = helper.make_graph(g.nodes, type(model).__name__, [*inputs, *writer.starts], outputs, g.constants)
    about = {"producer_name": "rnnx", "producer_version": rnnx.__version__}
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", OPSET)], ir_version=8, **about)


def _possible_inputs(model: nn.Module) -> Iterator[tuple[Shape, bool]]:
    """(a step's shape, whether it is a token), from the sizes of the first weights that the input meets."""
    while not isinstance(model, nn.Cell) and not model._own_parameters():
        inner = [child for _, child in model._children() if child._any_parameter() is not None]
        if not inner:
            return
        model = inner[0]
    if isinstance(model, SequenceModule) and hasattr(model, "input_size"):
        yield (model.input_size,), False
        return
    widths = model._widths if isinstance(model, nn.Cell) else ()
    sizes = {n - less for p in model.parameters() for n in p.shape for less in (0, sum(widths), *widths) if n > less}
    if any(isinstance(module, nn.Embedding) for _, module in model._named_modules()):
        yield (), True
    if not isinstance(model, nn.Embedding):
        yield from (((size,), False) for size in sorted(sizes))


@contextlib.contextmanager
def _evaluating(model: nn.Module) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for module in dict.fromkeys(module for _, module in model._named_modules()):
            stack.enter_context(setting(module, "training", False))
        stack.enter_context(no_grad())
        yield


def to_onnx(
    model: nn.Module, path: PathLike, *, lengths: bool = False, state: bool = False, example: Any = None
) -> None:
    """Write a cell or a sequence module, such as a layer or a Sequencer, as it computes in eval mode.

    The model's input is `x`, and its outputs are `y` and each tensor of the final state: `final_0`, `final_1`, ...
    `lengths=True` adds the input `lengths`, and `state=True` the inputs `state_0`, `state_1`, ...
    `example` is an input, for a model whose weights do not show what it takes.
    """
    model = nn.Sequencer(model) if isinstance(model, nn.Cell) else model
    if not isinstance(model, SequenceModule):
        raise ValueError(f"to_onnx takes a recurrent layer, a cell or a Sequencer; got {type(model).__name__}.")
    if not state and any(getattr(module, "_remember", "") in ("both", "eval") for _, module in model._named_modules()):
        warnings.warn("An ONNX model cannot remember its state. Pass state=True, and feed it back.", stacklevel=2)
    if isinstance(example, Mapping):
        raise ValueError(
            f"to_onnx takes a model whose input is one array; got an example that is a dict of {list(example)}."
        )
    inputs = [(example.shape[2:], example.dtype.kind != "f")] if example is not None else list(_possible_inputs(model))
    made, problems = [], list[Exception]()
    with _evaluating(model):
        for shape, tokens in inputs:
            try:
                made.append(_exported(model, shape, tokens, lengths, state))
            except ValueError as error:
                problems.append(error)
    refusals = [problem for problem in problems if isinstance(problem, Refusal) or len(inputs) == 1]
    if not made and refusals:
        raise ValueError(str(refusals[-1]))
    if len(made) != 1:
        raise ValueError(f"The weights of this {type(model).__name__} do not show what input it takes. Pass example=x.")
    if sum(len(constant.raw_data) for constant in made[0].graph.initializer) > _MOST_BYTES:
        raise ValueError(f"An ONNX file holds at most {_MOST_BYTES:,} bytes of weights, and this model has more.")
    write_atomically(Path(path), made[0].SerializeToString())
