"""A whole model as one `Loop`, with what each of its slots holds."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from rnnx.backends.array import FLOAT32
from rnnx.backends.ir.expr import COPY
from rnnx.backends.ir.loop import At, Loop, Ref, Stage, Steps, Store
from rnnx.backends.numpy.interpreter import run_loop
from rnnx.interop._exporting import Value

Storage = Literal["float32", "int32", "int8", "bfloat16"]


class Slot(NamedTuple):
    """Its layout says what it is: SHARED a constant, ROW scratch space, PONG a state, STEP an input or an output."""

    at: At
    width: int
    storage: Storage = "float32"
    values: NDArray[np.float32] | None = None  # of a constant, or a state's first


class Constant(NamedTuple):
    values: NDArray[Any]  # each of which its storage holds exactly, unless that is float32
    storage: Storage = "float32"


class Program:
    """A step runs `stages`. Unless one of `faults` is then other than zero, it runs `last_stages`, and has been taken.

    inputs, outputs  by their keys in a dict, or under None. A value's name is its `Ref`
    """

    def __init__(self) -> None:
        self.slots: list[Slot] = []
        self.weights: list[Constant] = []
        self.stages: list[Stage] = []
        self.faults: list[Ref] = []
        self.last_stages: list[Stage] = []
        self.inputs: dict[Any, Value] = {}
        self.outputs: dict[Any, Value] = {}

    def add_slot(self, at: At, width: int, storage: Storage = "float32", values: NDArray[Any] | None = None) -> Ref:
        self.slots.append(Slot(at, width, storage, None if values is None else as_float32(values).reshape(width)))
        return Ref(len(self.slots) - 1, at, 0, width)

    def add_constant(self, constant: Constant) -> Ref:
        return self.add_slot(At.SHARED, constant.values.size, constant.storage, constant.values)

    def _port(self, like: Value) -> Value:
        storage: Storage = "float32" if like.kind == "f" else "int32"
        return like._replace(name=self.add_slot(At.STEP, int(np.prod(like.shape)), storage))

    def add_input(self, key: Any, spec: Value) -> Value:
        """Returns it as floats."""
        given = self.inputs[key] = self._port(spec)
        if spec.kind == "f":
            return given
        floats = self.add_slot(At.ROW, given.name.width)
        self.stages.append(_copy(given.name, floats))
        return spec._replace(name=floats)

    def add_output(self, key: Any, value: Value) -> None:
        self.outputs[key] = self._port(value)
        self.last_stages.append(_copy(value.name, self.outputs[key].name))

    def interpret(self, x: Mapping[Any, NDArray[Any]]) -> Sequence[NDArray[np.float32]]:
        """The outputs for inputs of (steps, batch, ...), by NumPy."""
        length, batch = next(iter(x.values())).shape[:2]
        steps = Steps(np.full(length, batch), batch)
        arrays = [np.zeros((steps.height(slot.at), slot.width), FLOAT32) for slot in self.slots]
        for array, slot in zip(arrays, self.slots, strict=True):
            array[:] = 0 if slot.values is None else slot.values
        for key, value in self.inputs.items():
            arrays[value.name.slot][:] = x[key].reshape(steps.total, value.name.width)
        loop = Loop((*self.stages, *self.last_stages), tuple(slot.width for slot in self.slots), backward=False)
        with np.errstate(all="ignore"):
            run_loop(loop, steps, arrays, [as_float32(weight.values) for weight in self.weights])
        return [arrays[value.name.slot] for value in self.outputs.values()]


def as_float32(values: Any) -> NDArray[np.float32]:
    with np.errstate(over="ignore"):
        return np.asarray(values, np.float32)


def _copy(source: Ref, target: Ref) -> Stage:
    return Stage(source.width, (), (source,), COPY, (Store(target),))
