"""A sequence module as an ONNX model, with the steps and the batch left free."""

from __future__ import annotations

import contextlib
import inspect
import math
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import rnnx
from rnnx import nn
from rnnx._compiler.symbolic import Untraceable
from rnnx._compiler.trace import Trace, state_leaves
from rnnx._compiler.tracing import traced
from rnnx._core import Tensor
from rnnx._core.context import no_grad, setting
from rnnx._files import PathLike, write_atomically
from rnnx.backends.array import FLOAT32, INT64, Shape
from rnnx.backends.expr import Expr, Program
from rnnx.interop import _onnx_recurrence as recurrence
from rnnx.interop._onnx_graph import OPSET, Graph
from rnnx.interop._onnx_layers import OnnxLayer, onnx_module
from rnnx.interop._onnx_recurrence import Flags
from rnnx.nn._recurrent import RecurrentLayer
from rnnx.nn._sequence import SequenceModule

_TRACED_BATCH = 3
_MOST_BYTES = 2**31 - 2**20  # protobuf's limit on a message


class _Value(NamedTuple):
    name: str  # (steps, batch, all of `shape` flattened)
    shape: Shape
    tokens: bool = False


class _Exporter:
    def __init__(self, model: SequenceModule, given_state: bool) -> None:
        like = model._any_parameter()
        self.device = rnnx.device() if like is None else like.device
        self.g, self.given_state = Graph(FLOAT32 if like is None else like.dtype), given_state
        self.inputs: list[Any] = []
        self.finals: list[tuple[str, Sequence[int | str]]] = []
        self.batch = ""

    def start(self, shape: Sequence[int | str], fixed: Tensor | None = None) -> str:
        """The next tensor of the initial state."""
        g = self.g
        if self.given_state:
            name = f"state_{sum(entry.name.startswith('state') for entry in self.inputs)}"
            self.inputs.append(g.described(name, shape))
            return name
        return self.filled(shape, fixed)

    def filled(self, shape: Sequence[int | str], fixed: Tensor | None = None) -> str:
        g = self.g
        sizes = g("Concat", *(g.ints(n) if isinstance(n, int) else self.batch for n in shape), axis=0)
        return g("Expand", g.constant(0 if fixed is None else fixed.numpy()), sizes)

    def traced(self, module: nn.Module, x: _Value, call: Callable[..., Any]) -> tuple[Program, Trace, Shape]:
        def step(trace: Trace) -> Sequence[Tensor]:
            given = trace.leaf("input", None, (trace.batch, *x.shape), INT64 if x.tokens else trace.dtype)
            results: Sequence[Tensor] = call(given, trace)
            if not all(isinstance(result, Tensor) and result.dtype == trace.dtype for result in results):
                raise Untraceable("it does not return floats")
            if trace.noises:
                raise Untraceable("it draws random numbers, even in eval mode")
            return results

        graph, trace, results = traced(module, lambda: Trace(_TRACED_BATCH, self.g.dtype, self.device), step)
        return graph, trace, results[0].shape[1:]

    def leaves(self, x: _Value) -> dict[Expr, str]:
        step = Expr("input", width=math.prod(x.shape))
        return {step: self.g.cast(x.name), Expr("ids"): x.name} if x.tokens else {step: x.name}

    def cells(
        self, cells: Sequence[Any], reverse: bool, x: _Value, starts: Sequence[Sequence[str]], flags: Flags
    ) -> tuple[_Value, list[list[str]]]:
        """One cell, or two directions side by side."""
        g, shape = self.g, (len(cells) * cells[0]._loop_widths[0],)
        traces = [
            self.traced(
                cell,
                x,
                lambda step, trace, cell=cell: cell._step_as_called(step, state_leaves(trace, cell._loop_widths)),
            )
            for cell in cells
        ]
        found = (recurrence.native_side(cell, *own[:2]) for cell, own in zip(cells, traces, strict=True))
        sides = list(filter(None, found))
        if len(sides) == len(cells) and not flags.zero and not (reverse and len(cells) == 2):
            y, finals = recurrence.native(g, sides, reverse, x.name, starts, flags)
            return _Value(y, shape), finals
        results = [
            recurrence.scan(g, graph, trace, self.leaves(x), reverse != bool(side), starts[side], flags)
            for side, (graph, trace, _) in enumerate(traces)
        ]
        return _Value(g("Concat", *(y for y, _ in results), axis=-1), shape), [finals for _, finals in results]

    def cell(self, cell: nn.Cell, x: _Value, flags: Flags, reverse: bool) -> _Value:
        if cell._takes_context() and inspect.signature(cell.forward).parameters["context"].default is not None:
            raise Untraceable("it takes a context")
        shapes = [("batch", width) for width in cell._widths]
        unread = [] if cell._output_width is None else [self.filled(("batch", cell._output_width))]
        x, (finals,) = self.cells([cell], reverse, x, [[*unread, *map(self.start, shapes)]], flags)
        self.finals += zip(finals[len(unread) :], shapes, strict=True)
        return x

    def layer(self, layer: RecurrentLayer, x: _Value, flags: Flags, reverse: bool) -> _Value:
        g, sides = self.g, 1 + bool(layer.bidirectional)
        shapes = [(layer.num_layers * sides, "batch", width) for width in layer._cell("_l0")._widths]
        fixed = layer.initial_states() if isinstance(layer, OnnxLayer) else [None] * len(shapes)
        states, finals = list(map(self.start, shapes, fixed)), list[list[str]]()
        for number in range(layer.num_layers):
            places = [g.constant(number * sides + side, np.int64) for side in range(sides)]
            starts = [[g("Gather", state, place) for state in states] for place in places]
            cells = list(map(layer._cell, layer._suffixes(number)))
            x, own = self.cells(cells, reverse != getattr(layer, "reverse", False), x, starts, flags)
            finals += own
        for shape, parts in zip(shapes, zip(*finals, strict=True), strict=True):
            self.finals.append((g("Concat", *(g("Unsqueeze", part, g.ints(0)) for part in parts), axis=0), shape))
        return x

    def sequence_module(self, module: SequenceModule, x: _Value, flags: Flags, reverse: bool) -> _Value:
        g = self.g
        if not module._is_unchanged():
            raise Untraceable("it has its own forward")
        if module.mask_zero and not flags.zero:
            nonzero = g("ReduceMax", g.cast(g.cast(x.name, bool), FLOAT32), axes=[-1])
            flags = flags._replace(zero=g("And", flags.live, g("Not", g.cast(nonzero, bool))))
        if isinstance(module, RecurrentLayer):
            return self.layer(module, x, flags, reverse)
        if isinstance(module, nn.BiSequencer):
            a, b = self.member(module.fwd, x, flags, reverse), self.member(module.bwd, x, flags, not reverse)
            if module.merge == "sum":
                return a._replace(name=g("Add", a.name, b.name))
            if len(a.shape) != 1:
                raise Untraceable("it joins outputs that are not vectors")
            return _Value(g("Concat", a.name, b.name, axis=-1), (a.shape[0] + b.shape[0],))
        assert isinstance(module, nn.Sequencer)
        for member in module._flat():
            x = self.member(member, x, flags, reverse)
        kept = g("And", flags.live, g("Not", flags.zero)) if flags.zero else flags.lengths and flags.live
        return x._replace(name=g("Where", kept, x.name, g.constant(0))) if kept else x

    def member(self, module: nn.Module, x: _Value, flags: Flags, reverse: bool) -> _Value:
        try:
            if isinstance(module, SequenceModule):
                return self.sequence_module(module, x, flags, reverse)
            if isinstance(module, nn.Cell):
                return self.cell(module, x, flags, reverse)
            graph, trace, shape = self.traced(module, x, lambda step, _: [module(step)])
            return _Value(self.g.write(graph, trace, self.leaves(x), x.name)[0], shape)
        except Untraceable as error:
            raise _Refusal(f"{type(module).__name__} cannot be written as ONNX, because {error}.") from None

    def model(self, model: SequenceModule, shape: Shape, tokens: bool, lengths: bool) -> Any:
        g, helper, kind = self.g, onnx_module().helper, INT64 if tokens else self.g.dtype
        if tokens and shape:
            raise _Refusal(f"to_onnx takes one token for each step; got an example with {shape} to a step.")
        axes, swap = ["batch", "steps"] if model.batch_first else ["steps", "batch"], {"perm": [1, 0, 2]}
        self.inputs.append(g.described("x", [*axes, *shape], kind))
        x = g("Reshape", "x", g.ints(0, 0, math.prod(shape)))
        x = g("Transpose", x, **swap) if model.batch_first else x
        self.batch = g("Shape", x, start=1, end=2)
        if lengths:
            self.inputs.append(g.described("lengths", ["batch"], INT64))
            zero, one = g.constant(0, INT64), g.constant(1, INT64)
            steps = g("Range", zero, g("Gather", g("Shape", x), zero), one)
            flags = Flags(
                g("Less", g("Unsqueeze", steps, g.ints(1, 2)), g("Unsqueeze", "lengths", g.ints(1))), "lengths"
            )
            x = g("Where", flags.live, x, g.constant(0, kind))
        else:
            flags = Flags(g("Expand", g.constant([True], bool), g("Concat", g("Shape", x, end=2), g.ints(1), axis=0)))
        y = self.member(model, _Value(x, shape, tokens), flags, reverse=False)
        whole = g("Reshape", g("Transpose", y.name, **swap) if model.batch_first else y.name, g.ints(0, 0, *y.shape))
        results: dict[str, tuple[str, Sequence[int | str]]] = {"y": (whole, [*axes, *y.shape])}
        results |= {f"final_{k}": final for k, final in enumerate(self.finals)}
        g.nodes += [helper.make_node("Identity", [value], [name]) for name, (value, _) in results.items()]
        outputs = [g.described(name, sizes) for name, (_, sizes) in results.items()]
        graph = helper.make_graph(g.nodes, type(model).__name__, self.inputs, outputs, g.constants)
        about = {"producer_name": "rnnx", "producer_version": rnnx.__version__}
        return helper.make_model(graph, opset_imports=[helper.make_opsetid("", OPSET)], ir_version=8, **about)


class _Refusal(ValueError):  # noqa: N818 (users see a ValueError)
    """The model cannot be written, whatever its input is."""


def _possible_inputs(model: nn.Module) -> Iterator[tuple[Shape, bool]]:
    """(a step's shape, whether it is a token), from the sizes of the first weights that the input meets."""
    while not isinstance(model, (RecurrentLayer, nn.Cell)) and not model._own_parameters():
        inner = [child for _, child in model._children() if child._any_parameter() is not None]
        if not inner:
            return
        model = inner[0]
    if isinstance(model, RecurrentLayer):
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
    """Write a layer, a cell, a Sequencer or a BiSequencer, as it computes in eval mode.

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
                made.append(_Exporter(model, state).model(model, shape, tokens, lengths))
            except ValueError as error:
                problems.append(error)
    refusals = [problem for problem in problems if isinstance(problem, _Refusal) or len(inputs) == 1]
    if not made and refusals:
        raise ValueError(str(refusals[-1]))
    if len(made) != 1:
        raise ValueError(f"The weights of this {type(model).__name__} do not show what input it takes. Pass example=x.")
    if sum(len(constant.raw_data) for constant in made[0].graph.initializer) > _MOST_BYTES:
        raise ValueError(f"An ONNX file holds at most {_MOST_BYTES:,} bytes of weights, and this model has more.")
    write_atomically(Path(path), made[0].SerializeToString())
