"""Launches pointwise programs. Most launches are these, so their arguments are planned once for each shape."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from rnnx.backends.array import BOOL, FLOAT64, INT32, Array, DType, Shape, collapse
from rnnx.backends.codegen.launch import MAX_ELEMENTS, Kernel, ceil_div
from rnnx.backends.codegen.launcher import Launcher
from rnnx.backends.codegen.ops import transposing
from rnnx.backends.codegen.ops.pointwise import MIN_RANK, SETS, Kind, many_source, map_source
from rnnx.backends.device import Job, Operand
from rnnx.backends.ir.expr import COPY, Program
from rnnx.backends.thresholds import cpu as thresholds

_LARGEST_FLOAT32 = float(np.finfo(np.float32).max)


def _number(x: Any, dtype: DType) -> Any:
    """As a kernel that computes in `dtype` takes it."""
    if dtype.kind == "f" and -_LARGEST_FLOAT32 < x < _LARGEST_FLOAT32:
        return float(x)
    with np.errstate(over="ignore"):
        return dtype.type(x).item()


def _arrays_and_numbers(operands: Sequence[Any], dtype: DType) -> tuple[list[Array], list[float]]:
    arrays = [x for x in operands if type(x) is Array]
    return arrays, [_number(x, dtype) for x in operands if type(x) is not Array]


def _kind(x: Operand, dtype: DType) -> Kind | None:
    """None for an array that `many_source` does not take."""
    if not isinstance(x, Array):
        return "number"
    if x.dtype != dtype or x.storage.size > MAX_ELEMENTS:
        return None
    if not x.shape:
        return "shared"
    if x.contiguous:
        return "dense"
    return None if any(x.strides) else "broadcast"


class Maps:
    def __init__(self, device: Launcher) -> None:
        self.device = device
        self._planned = functools.lru_cache(maxsize=1024)(self._plan)

    def _kernel(
        self,
        program: Program,
        inputs: tuple[DType | None, ...],
        outputs: tuple[DType, ...],
        dtype: DType,
        rank: int,
        index: str,
    ) -> Kernel:
        kinds = {dtype, *outputs, *(kind for kind in inputs if kind is not None)}
        dtype = INT32 if dtype == BOOL else dtype
        defines: dict[str, object] = {"INDEX": index}
        if len(kinds) > 1:
            defines["LANES"] = 1
        if FLOAT64 in kinds:
            defines["NEEDS_DOUBLE"] = 1
        return self.device.compile("map", map_source(program, inputs, outputs, dtype, rank), dtype, **defines)

    def _plan(
        self, program: Program, dtype: DType, shape: Shape, index: str, inputs: int, *arrays: tuple[DType, Shape] | None
    ) -> tuple[Kernel, tuple[int, ...], list[tuple[int, ...]]]:
        """For each input's and output's dtype and strides: the kernel, its first arguments, and each array's last."""
        sizes, strides = collapse(shape, [array[1] for array in arrays if array])
        if not sizes:  # a single element
            sizes, strides = [1], [[1]] * len(strides)
        padding = max(0, MIN_RANK - len(sizes))
        kinds = tuple(array and array[0] for array in arrays[:inputs])
        output_kinds = tuple(array[0] for array in arrays[inputs:] if array)
        signature = (program, kinds, output_kinds, dtype, len(sizes) + padding, index)
        kernel = self.device.kernel(signature, lambda: self._kernel(*signature))
        total, span = math.prod(shape), self.device.schedule.span
        tasks = total // sizes[-1] * ceil_div(sizes[-1], span)
        groups, share = self.device.schedule.spread(tasks, total)
        first = (groups, tasks, share, span, *reversed(sizes), *[1] * padding)
        return kernel, first, [(*reversed(own), *[0] * padding) for own in strides]

    def run(self, program: Program, inputs: Sequence[Operand], outputs: Sequence[Array], dtype: DType) -> None:
        shape = outputs[0].shape
        if 0 in shape:
            return
        if len(shape) > 1 and math.prod(shape) >= thresholds.MIN_TRANSPOSE_ELEMENTS:
            if program == COPY and outputs[0].dtype == dtype and transposing.copy(self.device, inputs[0], outputs[0]):
                return
            if all(y.strides[-1] == 1 for y in outputs):
                inputs = [transposing.by_rows(self.device, x) for x in inputs]
        arrays, numbers, layouts, index = [], [], list[tuple[DType, Shape] | None](), "int"
        for x in (*inputs, *outputs):
            if type(x) is Array:
                arrays.append(x)
                layouts.append((x.dtype, x.strides))
                if x.storage.size > MAX_ELEMENTS:
                    index = "long"
            else:
                numbers.append(_number(x, dtype))
                layouts.append(None)
        kernel, first, strides = self._planned(program, dtype, shape, index, len(inputs), *layouts)
        arguments: list[Any] = [*first, *numbers]
        for number, array in enumerate(arrays):
            arguments += (array.storage.data, array.offset, *strides[number])
        kernel(*arguments)

    def run_many(self, program: Program, jobs: Sequence[Job], dtype: DType) -> None:
        # By their inputs' kinds, and what they have in common: the arrays without axes, and each job's others.
        together: dict[tuple[Any, ...], tuple[list[Array], list[list[Array]]]] = {}
        for inputs, outputs in jobs:
            kinds, shape = tuple([_kind(x, dtype) for x in inputs]), outputs[0].shape
            if dtype.kind != "f" or None in kinds or not shape or any(_kind(y, dtype) != "dense" for y in outputs):
                self.run(program, [x.broadcast(shape) if isinstance(x, Array) else x for x in inputs], outputs, dtype)
            elif 0 not in shape:
                arrays, numbers = _arrays_and_numbers((*inputs, *outputs), dtype)
                shared = [array for array in arrays if not array.shape]
                key = kinds, tuple(numbers), tuple([(id(x.storage.data), x.offset) for x in shared])
                together.setdefault(key, (shared, []))[1].append([x for x in arrays if x.shape])
        for (kinds, numbers, _), (shared, sets) in together.items():
            kernel = self._many_kernel(program, kinds, dtype)
            common = [*numbers, *(part for array in shared for part in (array.storage.data, array.offset))]
            for first in range(0, len(sets), SETS):
                self._run_sets(kernel, common, sets[first : first + SETS])

    def _many_kernel(self, program: Program, kinds: tuple[Kind, ...], dtype: DType) -> Kernel:
        key = (program, kinds, dtype)
        return self.device.kernel(key, lambda: self.device.compile("map_many", many_source(*key), dtype))

    def _run_sets(self, kernel: Kernel, common: list[Any], sets: list[list[Array]]) -> None:
        span, tasks, total = self.device.schedule.span, 0, 0
        arguments: list[object] = [span, *common]
        for arrays in sets:
            size = arrays[0].size
            if total + size > MAX_ELEMENTS:  # their tasks could not be numbered together
                for alone in sets:
                    self._run_sets(kernel, common, [alone])
                return
            pointers = [part for array in arrays for part in (array.storage.data, array.offset)]
            arguments += (tasks, size, *pointers)
            tasks, total = tasks + ceil_div(size, span), total + size
        empty_sets = (tasks, 0, *pointers) * (SETS - len(sets))
        self.device.run_tasks(kernel, tasks, total, *arguments, *empty_sets)
