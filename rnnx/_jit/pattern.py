"""Writes the lines that take apart the arguments of a call like a recorded one, as `Call` would, but faster."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from rnnx._core import Tensor
from rnnx._jit.calls import HostInput, Rules
from rnnx._jit.trees import is_sequence
from rnnx.backends.symbolic.source import Writer

MISS = object()  # the result of a replay that does not fit its call, and so has had no effect


class Pattern:
    """Its lines read `arguments`, and return MISS unless those have the example's description.

    They set `sizes`, `hosts` and `data`.
    """

    def __init__(self, writer: Writer, example: Sequence[Any], rules: Rules) -> None:
        self._writer, self._rules = writer, rules
        self._shapes: list[str] = []
        self._hosts: list[str] = []
        self._data: list[str] = []
        self._miss_if(f"len(arguments) != {len(example)}")
        self._items("arguments", example)
        writer.add(f"sizes = {' + '.join(self._shapes) or '()'}")
        writer.add(f"hosts, data = [{', '.join(self._hosts)}], [{', '.join(self._data)}]")

    def _miss_if(self, *tests: str) -> None:
        self._writer.add(f"if {' or '.join(tests)}: return {self._writer.constant(MISS)}")

    def _items(self, source: str, examples: Sequence[Any]) -> None:
        names = [f"x{len(self._writer.lines)}_{index}" for index in range(len(examples))]
        if names:
            self._writer.add(f"{', '.join(names)}, = {source}")
        for name, example in zip(names, examples, strict=True):
            self._value(name, example)

    def _value(self, name: str, example: Any) -> None:
        constant, rules = self._writer.constant, self._rules
        other_type = f"type({name}) is not {constant(type(example))}"
        if example is None:
            self._miss_if(f"{name} is not None")
        elif type(example) is dict:
            self._miss_if(other_type, f"list({name}) != {constant(list(example))}")
            self._items(f"{name}.values()", list(example.values()))
        elif is_sequence(example):
            self._miss_if(other_type, f"len({name}) != {len(example)}")
            self._items(name, list(example))
        elif isinstance(example, np.ndarray):
            self._miss_if(other_type, self._other_dtype(name, example), f"{name}.ndim != {example.ndim}")
            self._shapes.append(f"{name}.shape")
        elif rules.is_data(example) and not rules.stays_in_place(example._array):
            self._tensor(name, example)
        else:
            self._miss_if(f"{constant(rules.form_of)}({name}) != {constant(rules.form_of(example))}")
            if isinstance(example, HostInput):
                self._shapes.append(f"{name}._described()[1]")
                self._hosts.append(name)
        if rules.is_data(example):
            self._data.append(name)

    def _other_dtype(self, name: str, example: Any) -> str:
        dtype = self._writer.constant(example.dtype)
        return f"({name}.dtype is not {dtype} and {name}.dtype != {dtype})"

    def _tensor(self, name: str, example: Tensor) -> None:
        constant, rules = self._writer.constant, self._rules
        if rules.keeps_graph:
            self._miss_if(f"not isinstance({name}, {constant(Tensor)})")
        else:
            is_leaf = [f"{name}._origin is None"] * (rules.grad_enabled and example._requires_grad)
            self._miss_if(f"type({name}) is not {constant(Tensor)}", *is_leaf)
        array = self._writer.variable(f"{name}._array")
        tests = [f"{array}.storage.device is not {constant(example.device)}", self._other_dtype(array, example)]
        tests.append(f"len({array}.shape) != {example.ndim}")
        if rules.grad_enabled:
            tests.append(f"{name}._requires_grad != {example._requires_grad}")
        if rules.keeps_graph and example.dtype.kind == "f":
            tests.append(f"{array}.storage.cache is not None")
        if rules.keeps_graph and example.ndim == 2:
            tests.append(f"({array}.strides[0] == 1 < {array}.strides[1]) is not {rules.is_transposed(example._array)}")
        self._miss_if(*tests)
        self._shapes.append(f"{array}.shape")
