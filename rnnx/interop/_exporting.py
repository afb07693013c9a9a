"""What `to_onnx` and `to_c` share: which models they take, and how they learn what input a model has."""

from __future__ import annotations

import contextlib
import inspect
import itertools
import sys
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeVar

from rnnx import nn
from rnnx._core import Tensor
from rnnx._core.context import no_grad
from rnnx._engine import inputs
from rnnx.backends.array import BOOL, FLOAT32, INT64, DType, Shape
from rnnx.nn._module.checks import as_input
from rnnx.nn._recurrent.sequence import SequenceModule

T = TypeVar("T")


class Refusal(ValueError):  # noqa: N818 (users see a ValueError)
    """The model cannot be written, whatever its input is."""


class Value(NamedTuple):
    """What flows between the members of a model. Booleans are held as floats."""

    name: Any  # in the format that is written
    shape: Shape  # of one row at one step
    kind: str = "f"  # or "i" or "b"

    def dtype(self, floats: DType) -> DType:
        return {"i": INT64, "b": BOOL}.get(self.kind, floats)


Values = Value | dict[Any, Value]


def specs(caller: str, example: Any, leading: int) -> Values:
    """An example's arrays as nameless values, without their leading axes."""

    def spec(array: Any) -> Value:
        if array.ndim < leading:
            axes = "steps and batch" if leading == 2 else "batch"
            raise ValueError(f"{caller} needs an example with axes for the {axes}; got shape {array.shape}.")
        return Value("", tuple(array.shape[leading:]), array.dtype.kind.replace("u", "i"))

    found: Values = inputs.each(spec, as_input(example))
    return found


def precision(model: nn.Module, example: Any) -> DType:
    """That of the model's floats. One that has none computes in its input's."""
    given = [] if example is None else [x for x in inputs.named(example).values() if isinstance(x, Tensor)]
    tensors = itertools.chain(model.parameters(), model._held_buffers(), given)
    return next((tensor.dtype for tensor in tensors if tensor.dtype.kind == "f"), FLOAT32)


def needs_context(cell: nn.Cell) -> bool:
    return cell._takes_context() and inspect.signature(cell.forward).parameters["context"].default is not None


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


def for_its_input(caller: str, model: nn.Module, example: Any, write: Callable[[Values], T]) -> T:
    """What `write` makes of the example's specs, or else of the only input that the model's weights fit."""
    candidates = list(_possible_inputs(model)) if example is None else [specs(caller, example, 2)]
    made, problems = list[T](), list[Exception]()
    for x in candidates:
        try:
            made.append(write(x))
        except ValueError as error:
            problems.append(error)
    refusals = [problem for problem in problems if isinstance(problem, Refusal) or len(candidates) == 1]
    if not made and refusals:
        guessed = example is None and not isinstance(refusals[-1], Refusal)
        advice = " If its weights do not show its input, pass example=x." if guessed else ""
        raise ValueError(f"{refusals[-1]}{advice}")
    if len(made) != 1:
        raise ValueError(f"The weights of this {type(model).__name__} do not show what input it takes. Pass example=x.")
    return made[0]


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


@contextlib.contextmanager
def exportable(caller: str, model: Any) -> Iterator[SequenceModule]:
    """The model as one of rnnx's sequence modules, in eval mode."""
    with contextlib.ExitStack() as stack:
        if "torch" in sys.modules and isinstance(model, sys.modules["torch"].nn.Module):
            from rnnx.interop._torch.exported import as_ours

            model = stack.enter_context(as_ours(caller, model))
        model = nn.Sequencer(model) if isinstance(model, nn.Cell) else model
        if not isinstance(model, SequenceModule):
            raise ValueError(
                f"{caller} takes a recurrent layer, a cell or a Sequencer; got {type(model).__name__}. Stack the "
                "model's parts in the order in which they run, as in nn.Sequencer(model.rnn, model.head)."
            )
        stack.enter_context(_evaluating(model))
        yield model
