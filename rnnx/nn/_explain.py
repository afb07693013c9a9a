"""`rnnx.explain`: which path each recurrent module takes, and why."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple

from rnnx._core import random
from rnnx._core.context import setting
from rnnx._engine import dispatch
from rnnx.nn._activations import BY_NAME, name_of, resolve
from rnnx.nn._cells import BuiltInCell, RNNCell
from rnnx.nn._module import Module
from rnnx.nn._recurrent import RNN, RecurrentLayer

_FASTEST_FIRST = ("cudnn", "fused", "stepwise")


class Record(NamedTuple):
    name: str
    path: str
    reason: str  # why not a faster path


class Explanation(list[Record]):
    """A list of records that prints as a table."""

    def __repr__(self) -> str:
        if not self:
            return "No recurrent module ran."
        rows = [("module", "path", "reason"), *self]
        first, second = (max(len(row[column]) for row in rows) for column in (0, 1))
        return "\n".join(f"{name:{first}}  {path:{second}}  {reason}" for name, path, reason in rows)


def _unusual_options(module: object) -> str:
    """Names the options for which a library such as cuDNN has no path."""
    replaced = []
    if isinstance(module, (BuiltInCell, RecurrentLayer)):
        usual = {
            "activation": ["tanh", "relu"][: 1 + isinstance(module, (RNN, RNNCell))],
            "gate_activation": ["sigmoid"],
        }
        for option, names in usual.items():
            value = getattr(module, option, None)
            if value is not None and resolve(value) not in [BY_NAME[name] for name in names]:
                replaced.append(f"{option}={name_of(value)}")
        defaults = {"peephole": False, "layer_norm": False, "reset_after": True, "zoneout": 0}
        defaults |= {"recurrent_dropout": 0} if module.training else {}
        for option, default in defaults.items():
            if getattr(module, option, default) != default:
                replaced.append(f"{option}={getattr(module, option)}")
    return f"; compiled with {' and '.join(replaced)}" if replaced else ""


@contextlib.contextmanager
def _restored(modules: list[Module]) -> Iterator[None]:
    """Undoes what a call may change: the random state, attributes such as a remembered state, and buffers."""
    attributes = [dict(vars(module)) for module in modules]
    buffers = [getattr(module, name) for module in modules for name in module._buffers]
    copies = [(t, t._array.storage.version.writes, t.numpy()) for t in buffers if t is not None]
    try:
        with setting(random.state, "draws", random.state.draws):
            yield
    finally:
        for module, before in zip(modules, attributes, strict=True):
            vars(module).clear()
            vars(module).update(before)
        for tensor, writes, values in copies:
            if tensor._array.storage.version.writes != writes:
                tensor.copy_(values)


def explain(model: Module, *args: Any, **kwargs: Any) -> Explanation:
    """Calls `model(*args, **kwargs)`, changing nothing, and returns a record for each recurrent module that ran.

    A record has `.name`, `.path` ("cudnn", "fused" or "stepwise") and `.reason`: why no faster path was taken.
    """
    if not isinstance(model, Module):
        raise TypeError(f"explain needs an nn.Module, then the arguments of a call; got {type(model).__name__}.")
    modules = list(model._named_modules())
    outcomes: list[dispatch.Outcome] = []
    with _restored([module for _, module in modules]), setting(dispatch.options, "outcomes", outcomes):
        model(*args, **kwargs)

    names = {id(module): prefix[:-1] for prefix, module in reversed(modules)}
    records: dict[int, Record] = {}
    for owner, path, reason in outcomes:
        known = records.get(id(owner))
        if known is None or _FASTEST_FIRST.index(path) > _FASTEST_FIRST.index(known.path):
            reason += _unusual_options(owner) if path == "fused" else ""
            records[id(owner)] = Record(names.get(id(owner)) or type(owner).__name__, path, reason)
    return Explanation(records.values())
