"""Emits the C that the strategies share."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

from rnnx.backends.array import DType
from rnnx.backends.codegen import source
from rnnx.backends.codegen.gpu.strategies.phases import reductions
from rnnx.backends.codegen.gpu.strategies.tiling import QUAD, Tiling
from rnnx.backends.codegen.launch import ceil_div
from rnnx.backends.codegen.loop_source import LoopSource
from rnnx.backends.ir.loop import Loop, Ref, Stage, Store
from rnnx.backends.thresholds import gpu as thresholds


def enumerators(sizes: Mapping[str, int]) -> str:
    """The inside of a C enum, which gives constants a scope."""
    return ", ".join(f"{name} = {int(size)}" for name, size in sizes.items())


def epilogue_reads(stage: Stage) -> list[Ref]:
    """What a stage's epilogue reads from slots: its loads, and then the targets that it adds to."""
    return [*stage.loads, *(store.target for store in stage.stores if store.add)]


def column_index(ref: Ref) -> str:
    """The current unit's column in a ref. A ref of width 1 is broadcast."""
    return "0" if ref.width == 1 else "unit"


def reduction_threads(length: int) -> int:
    """How many threads share a reduction of so many values: the square root, which balances its two levels."""
    return math.isqrt(length - 1) + 1


def reduce_rows(stores: Sequence[Store], max_length: int, length: str, value: str, finish: Sequence[str]) -> str:
    """C that reduces `value` over `i < length` for each row `r` and `reduction`, and runs `finish` on each `total`."""
    maxima = [f"reduction == {number}" for number, store in enumerate(stores) if store.reduce == "max"]
    sizes = enumerators({"REDUCTIONS": len(stores), "MAX_LENGTH": max_length, "THREADS": reduction_threads(max_length)})
    is_max = " || ".join(maxima) or "0"
    return source.fill("gpu/reduce_rows", sizes=sizes, length=length, is_max=is_max, value=value, finish=finish)


class Location(NamedTuple):
    """Of a ref's first column in the current row."""

    array: str
    start: str


class Emitter(LoopSource):
    """Sizes are constants in the C, since the compiler keeps an array in registers only if it knows every index. Where
    `sizes_vary`, those of slots and of nests are read from `dims` instead.

    Matmuls are numbered through all the stages, in the order of `tilings`. A row's nests are split into `parts`.
    """

    has_constant_parts = False

    def __init__(
        self, loop: Loop, dtype: DType, rows: int, tilings: Sequence[Tiling], sizes_vary: bool, parts: int
    ) -> None:
        super().__init__(loop, dtype)
        self.rows, self.tilings, self.sizes_vary, self.parts = rows, tilings, sizes_vary, parts
        self._declarations: list[str] | None = None

    def _read_dim(self, value: int) -> str:
        entry = super().dim(value)
        if self._declarations is None:
            return entry
        self._declarations.append(f"const int dim{len(self.dims)} = {entry};")
        return f"dim{len(self.dims)}"

    @contextlib.contextmanager
    def dims_in_registers(self) -> Iterator[list[str]]:
        """Gives the declarations that must precede the C that is emitted within."""
        self._declarations = []
        yield self._declarations
        self._declarations = None

    def dim(self, value: int) -> str:
        return self._read_dim(value) if self.sizes_vary else str(value)

    def split_dim(self, value: int) -> str:
        """A size that depends on `parts`, which a call may choose for its batch."""
        return str(value) if self.has_constant_parts else self._read_dim(value)

    def quotient(self, dividend: str, size: int) -> str:
        """For a dividend that is not negative. It takes a multiplication and a shift, whether or not sizes vary."""
        if not self.sizes_vary:
            return f"(unsigned int){dividend} / {size}"
        shift = (size - 1).bit_length()
        multiplier = ceil_div(1 << (31 + shift), size)
        return f"DIVIDE({dividend}, {self.dim(multiplier - (1 << 32))}, {self.dim(shift)})"

    def parameters(self, *more: str) -> str:
        weights = [f"GLOBAL const real *weight{number}" for number in range(len(self.tilings))]
        dims = [] if self.loop.is_flat else ["GLOBAL const int *dims"]
        return ",\n".join([*weights, *self.slot_parameters(), *more, *dims])

    @staticmethod
    def shared_buffers(sizes: Mapping[str, int]) -> list[str]:
        """Declares a pointer to each buffer in shared memory, aligned to a quad."""
        lines, start = [], 0
        for name, size in sizes.items():
            lines.append(f"LOCAL real *const {name} = shared_memory + {start};")
            start += ceil_div(size, QUAD) * QUAD
        return lines

    def location(self, ref: Ref) -> Location:
        """Where a nest reads a ref."""
        return Location(f"slot{ref.slot}", self.offset(ref, "row"))

    def destinations(self, ref: Ref) -> list[Location]:
        """Everywhere that a nest writes one."""
        return [self.location(ref)]

    def element(self, ref: Ref) -> str:
        """The current `row` and `unit` of a ref, in its slot. Refs into the same row then share one address."""
        return f"({self.address(ref._replace(column=0), 'row')} + {column_index(ref)})[{self.dim(ref.column)}]"

    def left_operand(self, ref: Ref, **more_sizes: int) -> dict[str, str]:
        """What a template needs to read a left operand from its slot."""
        stride = self.loop.widths[ref.slot]
        is_aligned = not self.sizes_vary and all(size % QUAD == 0 for size in (stride, ref.column, ref.width))
        sizes = enumerators({"LEFT_WIDTH": ref.width, "LEFT_ALIGNED": is_aligned, **more_sizes})
        return {"sizes": sizes, "left": self.address(ref, "first_row"), "left_stride": self.row_stride(ref)}

    def load_left(self, file: str, left: Ref, row_quads: int, quad_bytes: int, block_size: int) -> str:
        """C that copies a left operand to `left_tile`, in rows of `row_quads`. Making a quad loads `quad_bytes`."""
        thread_quads = ceil_div(self.rows * row_quads, block_size)
        in_flight = min(thresholds.LEFT_BYTES_IN_FLIGHT // quad_bytes, thread_quads)
        return source.fill(file, **self.left_operand(left, ROW_QUADS=row_quads, IN_FLIGHT=in_flight))

    def matmuls(self, stage: Stage) -> Iterator[tuple[int, Tiling, str]]:
        """For each of a stage's matmuls: its number, its tiling, and a pointer to its results."""
        earlier = self.loop.stages[: self.loop.stages.index(stage)]
        first = sum(len(other.matmuls) for other in earlier)
        offset = 0
        for number in range(first, first + len(stage.matmuls)):
            tiling = self.tilings[number]
            yield number, tiling, f"gates + {offset}"
            offset += self.rows * tiling.columns

    @staticmethod
    def weights(number: int) -> dict[str, str]:
        """Pointers to a matmul's weights in global memory, in registers and in shared memory."""
        return {
            "packed": f"THREAD_WEIGHTS(weight{number}, block)",
            "in_registers": f"register_weights{number}",
            "in_shared": f"shared_weights{number}",
        }

    def preload_weights(self) -> list[str]:
        lines = []
        for number, tiling in enumerate(self.tilings):
            lines.append(f"Quad register_weights{number}[{max(1, tiling.register_quads * tiling.thread_columns)}];")
            lines.append(source.fill("gpu/preload_weights", sizes=enumerators(tiling.sizes()), **self.weights(number)))
        return lines

    def persistent_matmul(self, number: int, results: str, left: str, depth: int, pitch: int, aligned: bool) -> str:
        """A matmul whose `left` operand is in shared memory, in rows of `depth` that are `pitch` apart."""
        tiling, thread_rows = self.tilings[number], self.rows
        if tiling.register_quads == tiling.quads:  # there is no load of a weight for more rows to share
            thread_rows = min(self.rows, thresholds.THREAD_ROWS_WITH_REGISTER_WEIGHTS)
        sizes = {**tiling.sizes(), "THREAD_ROWS": thread_rows, "DEPTH": depth, "PITCH": pitch, "ALIGNED": aligned}
        pointers = {"left": left, "results": results, **self.weights(number)}
        return source.fill("gpu/persistent_matmul", sizes=enumerators(sizes), **pointers)

    def thread_epilogue(
        self, stage: Stage, block_units: int, unit: str, inputs: Sequence[str], lvalue: Callable[[Ref], str]
    ) -> list[str]:
        """A stage's pointwise program, for row `r` and the `unit`-th of the block's units.

        `inputs` has an expression for each of `epilogue_reads(stage)`, and `lvalue` gives what to assign a result to.
        The values of a reduction go to `scratch` instead.
        """
        gates, offset = [], 0
        for matmul in stage.matmuls:
            columns = matmul.gates * block_units
            for gate in range(matmul.gates):
                gates.append(f"gates[{offset + gate * block_units} + r * {columns} + {unit}]")
            offset += self.rows * columns
        # Every load comes first, since the compiler could not move one past a store.
        lines = [f"const V a{number} = {value};" for number, value in enumerate([*gates, *inputs])]
        names = [f"a{number}" for number in range(len(lines))]
        computing, results = source.statements(stage.program, names, self.dtype)
        lines += computing
        old_values = iter(names[len(gates) + len(stage.loads) :])
        reduction, reduction_count = 0, len(reductions(stage))
        for result, store in zip(results, stage.stores, strict=True):
            if store.reduce:
                lines.append(f"scratch[(r * {reduction_count} + {reduction}) * {block_units} + {unit}] = {result};")
                reduction += 1
            elif store.add:
                lines.append(f"{lvalue(store.target)} = {next(old_values)} + {result};")
            else:
                lines.append(f"{lvalue(store.target)} = {result};")
        return lines
