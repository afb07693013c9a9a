"""Where an exported program keeps things: states and scratch space in the caller's struct, and constants in flash."""

from __future__ import annotations

import math
import textwrap
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rnnx.backends.ir.loop import At, Matmul, Ref
from rnnx.interop._c.program import Program, Storage, as_float32

MAX_LANES = 16
PANEL = 64  # columns of a packed matrix

C_TYPES: dict[Storage, str] = {"float32": "float", "int32": "int32_t", "int8": "int8_t", "bfloat16": "uint16_t"}
_NOT_FINITE = {"inf": "INFINITY", "-inf": "-INFINITY", "nan": "NAN"}


def _padded(count: int) -> int:
    """So that what follows starts a vector, unless that wastes most of the room."""
    return count if count < MAX_LANES // 2 else math.ceil(count / (MAX_LANES // 2)) * (MAX_LANES // 2)


def literals(values: NDArray[Any]) -> list[str]:
    """The shortest that read back as the same float32."""
    if values.dtype.kind != "f":
        return list(map(str, values.tolist()))
    return [_NOT_FINITE.get(text, f"{text}f") for text in values.astype(str).tolist()]


def _stored(values: NDArray[Any], storage: Storage) -> NDArray[Any]:
    floats = as_float32(values).reshape(-1)
    if storage == "bfloat16":
        return (floats.view(np.uint32) >> 16).astype(np.uint16)
    return np.where(np.abs(floats) < np.finfo(np.float32).tiny, 0, floats).astype(storage)


class Memory:
    """Gives each `Ref` its address in C. Only the constants that were asked for are written, and equal ones once."""

    def __init__(self, program: Program, ports: dict[int, str]) -> None:
        """`ports` has the pointer to each slot that is an input or an output."""
        self._program, self._ports = program, ports
        self._constants: dict[tuple[Storage, bytes], tuple[str, NDArray[Any]]] = {}
        self._multipliers: dict[str, str] = {}  # by the arguments that they give to `matmul`
        self._offsets: dict[int, int] = {}
        sizes = {At.PONG: 0, At.ROW: 0}
        for number, slot in sorted(enumerate(program.slots), key=lambda pair: -pair[1].width):
            if slot.at in sizes:
                self._offsets[number] = sizes[slot.at]
                sizes[slot.at] += _padded(slot.width)
        self.state_floats = max(1, _padded(sizes[At.PONG]))
        self._gates = _padded(sizes[At.ROW])  # every stage's matmuls write from here on
        self.scratch_floats = max(1, self._gates)

    def constant(self, values: NDArray[Any], storage: Storage) -> str:
        stored = _stored(values, storage)
        key = storage, stored.tobytes()
        return self._constants.setdefault(key, (f"constant{len(self._constants)}", stored))[0]

    def storage(self, ref: Ref) -> Storage:
        return self._program.slots[ref.slot].storage

    def address(self, ref: Ref) -> tuple[str, int]:
        """A pointer, and an offset from it."""
        slot = self._program.slots[ref.slot]
        if slot.at is At.STEP:
            return self._ports[ref.slot], ref.column
        if slot.at is At.SHARED:
            assert slot.values is not None
            if ref.strides:
                return self.constant(slot.values, slot.storage), ref.column
            return self.constant(slot.values[ref.column : ref.column + ref.width], slot.storage), 0
        pointer = {At.PING: "before", At.PONG: "after", At.ROW: "scratch"}[ref.at]
        return pointer, self._offsets[ref.slot] + ref.column

    def gates(self, columns: list[int]) -> list[int]:
        """Where in the scratch space the matmuls of one stage put so many results. They write whole vectors."""
        ends = (self._gates + np.cumsum([0, *(math.ceil(n / MAX_LANES) * MAX_LANES for n in columns)])).tolist()
        self.scratch_floats = max(self.scratch_floats, ends[-1])
        return list(ends[:-1])

    def multiplier(self, matmul: Matmul, units: int) -> str:
        """The function that multiplies by a matmul's columns, which are packed as templates/matmul.c reads them."""
        values, storage = self._program.weights[matmul.weight]
        matrix = values[:, matmul.column : matmul.column + matmul.gates * units]
        panels = [matrix[:, first : first + PANEL].reshape(-1) for first in range(0, matrix.shape[1], PANEL)]
        packed = self.constant(np.concatenate([*panels, np.zeros(-matrix.shape[1] % MAX_LANES)]), storage)
        arguments = f"{packed}, {storage.upper()}, {len(matrix)}, {matrix.shape[1]}"
        return self._multipliers.setdefault(arguments, f"multiply{len(self._multipliers)}")

    def first_states(self) -> Iterator[tuple[int, str, int]]:
        """The offset, the constant and the width of each state that does not start at zero."""
        for number, slot in enumerate(self._program.slots):
            if slot.at is At.PONG and slot.values is not None:
                yield self._offsets[number], self.constant(slot.values, "float32"), slot.width

    @property
    def state_bytes(self) -> int:
        return 4 * (2 * self.state_floats + self.scratch_floats + 1)

    @property
    def constant_bytes(self) -> int:
        return sum(stored.nbytes for _, stored in self._constants.values())

    def definitions(self) -> Iterator[str]:
        for (storage, _), (name, stored) in self._constants.items():
            texts, per_line = literals(stored), 8 if storage == "float32" else 16
            lines = (", ".join(texts[first : first + per_line]) for first in range(0, len(texts), per_line))
            body = textwrap.indent(",\n".join(lines), "    ")
            yield f"static const {C_TYPES[storage]} {name}[{len(stored)}] ALIGNED = {{\n{body}\n}};"
        for arguments, name in self._multipliers.items():
            yield f"NOINLINE void {name}(float *y, const float *x, int turn) {{ matmul(y, x, {arguments}, turn); }}"
