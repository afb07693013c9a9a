"""What a copy of a module needs beyond `copy.deepcopy`: closures that follow it, and its constructor's arguments."""

from __future__ import annotations

import contextlib
import copy
import functools
import types
from collections.abc import Iterable
from typing import Any

import numpy as np

from rnnx._core import Tensor
from rnnx.backends.device import Device

_PLAIN = (type(None), bool, int, float, str, np.generic, np.dtype, Device)
_MAX_PLAIN_ITEMS = 256  # a longer list is data, not a setting, and stays out of a pickle


class Rebinding:
    """Makes values refer to the copies of modules and tensors, instead of to their originals.

    `copy.deepcopy` shares functions, so an activation that closes over its cell would go on training the original.
    """

    def __init__(self, copies: dict[int, Any]) -> None:
        self._results = dict(copies)  # by the original's id
        self._seen: list[Any] = []  # so that no id is used again

    def __call__(self, value: Any) -> Any:
        """`value` itself, unless it refers to something that was copied."""
        if id(value) not in self._results:
            self._seen.append(value)
            self._results[id(value)] = value  # what it stays within a cycle
            self._results[id(value)] = self._rebound(value)
        return self._results[id(value)]

    def _changes(self, values: Iterable[Any]) -> bool:
        return any(self(value) is not value for value in values if not isinstance(value, _PLAIN))

    def _rebound(self, value: Any) -> Any:
        if type(value) in (list, tuple) and self._changes(value):
            return type(value)(map(self, value))
        if type(value) is dict and self._changes(value.values()):
            return {key: self(item) for key, item in value.items()}
        if isinstance(value, types.MethodType) and self._changes([value.__self__]):
            return types.MethodType(value.__func__, self(value.__self__))
        if isinstance(value, functools.partial) and self._changes([value.func, value.args, value.keywords]):
            return type(value)(self(value.func), *self(value.args), **self(value.keywords))
        return self._function(value) if isinstance(value, types.FunctionType) else value

    def _function(self, old: types.FunctionType) -> types.FunctionType:
        cells = []
        for cell in old.__closure__ or ():
            with contextlib.suppress(ValueError):  # a variable that has no value yet
                cell = types.CellType(self(cell.cell_contents)) if self._changes([cell.cell_contents]) else cell
            cells.append(cell)
        named = {name: old.__globals__[name] for name in old.__code__.co_names if name in old.__globals__}
        moved = {name: self._results[id(v)] for name, v in named.items() if self._results.get(id(v), v) is not v}
        same_cells = all(a is b for a, b in zip(cells, old.__closure__ or (), strict=True))
        if same_cells and not moved and not self._changes([old.__defaults__, old.__kwdefaults__]):
            return old
        scope = {**old.__globals__, **moved} if moved else old.__globals__
        new = types.FunctionType(old.__code__, scope, old.__name__, self(old.__defaults__), tuple(cells))
        new.__kwdefaults__ = self(old.__kwdefaults__)
        vars(new).update(vars(old))
        return new


def _is_plain(value: Any) -> bool:
    if type(value) in (list, tuple, dict):
        items = [*value, *value.values()] if isinstance(value, dict) else value
        return len(items) <= _MAX_PLAIN_ITEMS and all(map(_is_plain, items))
    return isinstance(value, _PLAIN)


class Arguments:
    """The arguments of a user's module's constructor, from which a BiSequencer initialises its twin.

    They may be large, or impossible to copy. So a copy of the module shares them, and a pickle keeps only plain ones.
    """

    def __init__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.args, self.kwargs = args, kwargs

    def __deepcopy__(self, memo: object) -> Arguments:
        return self

    def rebound(self, rebinding: Rebinding) -> Arguments:
        return Arguments(rebinding(self.args), rebinding(self.kwargs))

    def can_be_pickled(self, members: Iterable[Any]) -> bool:
        """`members` are what the pickle holds in any case."""
        held = set(map(id, members))
        return all(id(value) in held or _is_plain(value) for value in (*self.args, *self.kwargs.values()))

    def copied(self, members: Iterable[Any]) -> Arguments | None:
        """A deep copy, for a constructor that may change them. None if one, such as a generator, has no copy."""
        try:
            return Arguments(*copy.deepcopy((self.args, self.kwargs), {id(member): member for member in members}))
        except TypeError:
            return None

    def __str__(self) -> str:
        simple = (bool, int, float, str)
        shown = [repr(value) for value in self.args if isinstance(value, simple)]
        shown += [f"{name}={value!r}" for name, value in self.kwargs.items() if isinstance(value, simple)]
        return ", ".join(shown)


def deep_copy(module: Any, memo: dict[Any, Any]) -> Any:
    outermost = deep_copy not in memo
    made = memo.setdefault(deep_copy, [])  # (original, copy) for each module under the outermost
    twin = memo[id(module)] = object.__new__(type(module))
    made.append((module, twin))
    twin.__setstate__(copy.deepcopy(module._state_to_copy(), memo))
    if outermost:
        del memo[deep_copy]
        copies = {key: value for key, value in memo.items() if isinstance(value, Tensor)}
        rebinding = Rebinding(copies | {id(original): own for original, own in made})
        for _, own in made:
            for name, value in vars(own).items():
                vars(own)[name] = value.rebound(rebinding) if isinstance(value, Arguments) else rebinding(value)
    return twin
