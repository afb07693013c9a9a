"""`rnnx.explain`: which path each recurrent module takes, and why."""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from rnnx._compiler.frontend.symbolic import Untraceable
from rnnx._compiler.frontend.trace import Trace
from rnnx._compiler.frontend.tracing import traced
from rnnx._compiler.match.standard import recognise
from rnnx._core import Tensor, random
from rnnx._core.context import context, setting
from rnnx._engine import dispatch
from rnnx._observe.patterns import is_module
from rnnx._observe.rehearsal import Rehearsal
from rnnx.nn._layers.activations import name_of
from rnnx.nn._module.module import Module
from rnnx.nn._recurrent.cells import BuiltInCell
from rnnx.nn._recurrent.layers import RecurrentLayer

_FASTEST_FIRST = ("cudnn", "fused", "pytorch", "stepwise")
# For each other framework, a block inside which its tensors and its random state stay as they are.
FOREIGN_REHEARSALS: list[Callable[[], contextlib.AbstractContextManager[None]]] = []


class Record(NamedTuple):
    name: str
    path: str
    reason: str  # why not a faster path


class Explanation(list[Record]):
    """A list of records that prints as a table."""

    def __repr__(self) -> str:
        if not self:
            return (
                "No recurrent module ran. PyTorch's own layers and loops do not count, until you give them to "
                "rnnx.interop.convert, fuse or scan."
            )
        rows = [("module", "path", "reason"), *self]
        first, second = (max(len(row[column]) for row in rows) for column in (0, 1))
        return "\n".join(f"{name:{first}}  {path:{second}}  {reason}" for name, path, reason in rows)


def _is_standard(cell: BuiltInCell) -> bool:
    like = cell.weight_ih

    def step(trace: Trace) -> Sequence[Tensor]:
        return cell._step(trace.input(None, (2, like.shape[1]), like.dtype), trace.states(cell._widths))

    try:
        found = traced(cell, None, lambda: Trace(2, like.dtype, like.device), step)
    except Untraceable:
        return False
    return recognise(found.graph, found.trace) is not None


def _unusual_options(module: object) -> str:
    """Names the options of a built-in cell or layer that, each on its own, make it other than a standard one."""
    cell = module._cell("_l0") if isinstance(module, RecurrentLayer) else module
    if not isinstance(cell, BuiltInCell):
        return ""
    # proj_size stays as it is, since it sizes the state.
    usual = {name: default for name, default in cell._option_defaults.items() if name != "proj_size"}

    def is_standard_with(**options: Any) -> bool:
        variant = copy.copy(cell)
        vars(variant).update(usual, **options)
        return _is_standard(variant)

    chosen = {name: getattr(cell, name) for name, default in usual.items() if getattr(cell, name) != default}
    if not (chosen and is_standard_with()):  # a subclass may compute something else, whatever its options
        return ""
    unusual = [
        f"{name}={name_of(value) if callable(value) else value}"
        for name, value in chosen.items()
        if not is_standard_with(**{name: value})
    ]
    return f"; compiled with {' and '.join(unusual)}" if unusual else ""


def _rehearse(model: Any, call: Callable[[], object]) -> None:
    """Makes a call, and takes back what it changed."""
    with random.keeping_the_state(), contextlib.ExitStack() as stack:
        for changing_nothing in () if isinstance(model, Module) else FOREIGN_REHEARSALS:
            stack.enter_context(changing_nothing())
        Rehearsal().run(call)


def _module_names(model: Any) -> dict[int, str]:
    """By their ids. A method stands for its module."""
    model = getattr(model, "__self__", model)
    if isinstance(model, Module):
        return {id(module): prefix[:-1] for prefix, module in reversed(list(model._named_modules()))}
    return {id(module): name for name, module in model.named_modules()} if is_module(model) else {}


def _name_of(owner: Any, names: dict[int, str]) -> str:
    """A scan has its step's name, after that of the module which the step closes over."""
    if is_module(owner):
        return names.get(id(owner)) or type(owner).__name__
    host = names.get(owner.host_id)
    return f"{host}: {owner.label}" if host else str(owner.label)


def explain(model: Any, *args: Any, **kwargs: Any) -> Explanation:
    """Calls a model, changing nothing, and says how each recurrent module and scan in it ran.

    Args:
        model: A module or any function, of rnnx's or of PyTorch's.
        *args: The arguments of the call.
        **kwargs: Its keyword arguments.

    Returns:
        A record for each, which together print as a table. Its `.name` is the module's name in the model, which in a
            `Sequencer` is its position. Its `.path` is "cudnn", "fused" or "stepwise"; or "pytorch", for a call that a
            converted layer leaves to PyTorch. Its `.reason` says why no faster path was taken.

    Example:
        ```python
        import rnnx
        from rnnx import nn

        model = nn.Sequencer(nn.GRUCell(3, 8), nn.Linear(8, 2))
        (record,) = rnnx.explain(model, rnnx.randn(10, 4, 3))
        print(record.name, record.path, record.reason)
        ```
    """
    if not callable(model):
        raise TypeError(f"explain needs a module or a function, then a call's arguments; got {type(model).__name__}.")
    outcomes: list[dispatch.Outcome] = []
    records: dict[int, Record] = {}
    with setting(dispatch.options, "outcomes", outcomes), setting(context, "replays", False):
        _rehearse(model, lambda: model(*args, **kwargs))
    names = _module_names(model)
    for owner, path, reason in outcomes:
        known = records.get(id(owner))
        if known is None or _FASTEST_FIRST.index(path) > _FASTEST_FIRST.index(known.path):
            reason += _unusual_options(owner) if path == "fused" else ""
            records[id(owner)] = Record(_name_of(owner, names), path, reason)
    return Explanation(records.values())
