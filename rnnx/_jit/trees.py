"""Flattens and rebuilds pytrees: tensors, arrays and constants, nested in tuples, lists and dicts."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from rnnx._core import Tensor
from rnnx._core.guarded_shape import GuardedShape
from rnnx._observe.locations import ABSENT, is_same, same_items
from rnnx.backends.runtime import recording

Rebuild = Callable[[Sequence[Any]], Any]


class Opaque:
    """Stands in a description for an object whose contents cannot be seen. It equals only that object's."""

    __slots__ = ("value",)

    def __init__(self, value: object) -> None:
        self.value = value

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Opaque) and other.value is self.value


def is_tensor(value: Any) -> bool:
    return isinstance(value, Tensor)


def is_sequence(value: Any) -> bool:
    return type(value) in (tuple, list, GuardedShape) or (isinstance(value, tuple) and hasattr(value, "_make"))


def template(value: Any, is_leaf: Callable[[Any], bool], leaves: list[Any], whole: bool = False) -> Rebuild:
    """Adds the leaves of `value` to `leaves`, depth first. The result rebuilds it from a like list.

    With `whole`, a part without leaves stays the very same object.
    """
    if is_leaf(value):
        leaves.append(value)
        return operator.itemgetter(len(leaves) - 1)
    if type(value) is GuardedShape:
        value = (*value,)
    before = len(leaves)
    rebuild = _container(value, is_leaf, leaves, whole)
    if rebuild is None or (whole and len(leaves) == before):
        return lambda made: value
    return rebuild


def mapped(value: Any, is_leaf: Callable[[Any], bool], function: Callable[[Any], Any]) -> Any:
    """A copy, with the function's result for each leaf."""
    leaves: list[Any] = []
    rebuild = template(value, is_leaf, leaves)
    return rebuild([function(leaf) for leaf in leaves])


def _container(value: Any, is_leaf: Callable[[Any], bool], leaves: list[Any], whole: bool) -> Rebuild | None:
    if type(value) is tuple and len(value) > 1 and all(map(is_leaf, value)):  # as most states are
        leaves += value
        return operator.itemgetter(*range(len(leaves) - len(value), len(leaves)))
    if type(value) is dict:
        named = {key: template(item, is_leaf, leaves, whole) for key, item in value.items()}
        return lambda made: {key: part(made) for key, part in named.items()}
    if is_sequence(value):
        parts = [template(item, is_leaf, leaves, whole) for item in value]
        make = getattr(type(value), "_make", type(value))
        if type(value) is tuple and len(parts) in (1, 2):  # a result or a state, which every replay rebuilds
            first, last = parts[0], parts[-1]
            return (lambda made: (first(made),)) if len(parts) == 1 else lambda made: (first(made), last(made))
        return lambda made: make([part(made) for part in parts])
    if type(value) is np.ndarray:
        kept = value.copy()
        return lambda made: kept.copy()
    return None


def holds_array(values: Any) -> bool:
    """Whether there is a NumPy array among them, at any depth."""
    for value in values:
        if isinstance(value, (tuple, list, dict)):
            if holds_array(value.values() if isinstance(value, dict) else value):
                return True
        elif isinstance(value, np.ndarray):
            return True
    return False


def lists_and_dicts(value: Any) -> Iterator[Any]:
    if type(value) in (list, dict):
        yield value
    if type(value) is dict or is_sequence(value):
        for item in list(value.values() if type(value) is dict else value):
            yield from lists_and_dicts(item)


def _copy_changes(original: Any, before: Any, after: Any) -> bool:
    """Repeats in `original` the changes that turned its copy from `before` into `after`. True if there were any."""
    if type(original) is dict:
        changed = [key for key in {**before, **after} if not is_same(before.get(key, ABSENT), after.get(key, ABSENT))]
        for key in changed:
            if key in after:
                original[key] = after[key]
            else:
                original.pop(key, None)
        return bool(changed)
    if same_items(before, after):
        return False
    originals = dict(zip(map(id, before), original, strict=False))  # an item that stays is the caller's, not its copy
    items = [originals.get(id(item), item) for item in after]
    if same_items(before, after[: len(before)]):
        original.extend(items[len(before) :])
    else:
        original[: len(before)] = items
    return True


def call_on_copy(function: Callable[..., Any], arguments: Sequence[Any], copy: Sequence[Any]) -> Any:
    """`copy` is the arguments rebuilt. What the function does to a list or a dict in it reaches the caller's."""
    pairs = zip(lists_and_dicts(arguments), lists_and_dicts(copy), strict=False)
    watched = [(original, own.copy(), own) for original, own in pairs if own is not original]
    try:
        return function(*copy)
    finally:
        for original, before, own in watched:
            if _copy_changes(original, before, own):
                recording.refuse("it changes a list or a dict among its arguments")
