"""The pieces of C that the strategies share."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence

from rnnx.backends.array import DType
from rnnx.backends.codegen import source
from rnnx.backends.codegen.gpu.strategies.phases import folds
from rnnx.backends.codegen.gpu.strategies.tiling import QUAD, Tiling
from rnnx.backends.codegen.launch import ceil_div
from rnnx.backends.codegen.loop_source import LoopSource
from rnnx.backends.ir.loop import Loop, Ref, Stage, Store

_PASS_ROWS = 2  # where the weights are in registers, so that a tile with few live rows takes few passes


def enumerators(sizes: Mapping[str, int]) -> str:
    return ", ".join(f"{name} = {int(size)}" for name, size in sizes.items())


def fold_parts(length: int) -> int:
    """How many items share a reduction of so many values."""
    return math.isqrt(length - 1) + 1


def fold(stores: Sequence[Store], longest: int, length: str, value: str, finish: Sequence[str]) -> str:
    """Reduces the `value` of each `r`, `fold` and `i < length`, and runs `finish` on each `total`."""
    maxima = [f"fold == {number}" for number, store in enumerate(stores) if store.reduce == "max"]
    sizes = enumerators({"FOLDS": len(stores), "LONGEST": longest, "PARTS": fold_parts(longest)})
    is_max = " || ".join(maxima) or "0"
    return source.fill("gpu/fold", sizes=sizes, length=length, is_max=is_max, value=value, finish=finish)


class LoopText(LoopSource):
    """Sizes are written into the C, since what stays in registers must be known to the compiler."""

    def __init__(self, loop: Loop, dtype: DType, rows: int, tilings: Sequence[Tiling]) -> None:
        super().__init__(loop, dtype)
        self.rows, self.tilings = rows, tilings

    def dim(self, value: int) -> str:
        return str(value)

    def parameters(self, *more: str) -> str:
        weights = [f"GLOBAL const real *weight{number}" for number in range(len(self.tilings))]
        return ",\n".join([*weights, *self.slot_parameters(), *more])

    @staticmethod
    def areas(sizes: Mapping[str, int]) -> list[str]:
        lines, start = [], 0
        for name, size in sizes.items():
            lines.append(f"LOCAL real *const {name} = chip + {start};")
            start += ceil_div(size, QUAD) * QUAD
        return lines

    def is_aligned(self, ref: Ref) -> bool:
        """Whether each of its rows is made of whole quads."""
        return all(size % QUAD == 0 for size in (self.loop.widths[ref.slot], ref.column, ref.width))

    def global_left(self, ref: Ref) -> dict[str, int]:
        """The sizes by which a left factor is read from its slot."""
        return {"TERMS": ref.width, "STRIDE": self.loop.widths[ref.slot], "FROM_ALIGNED": self.is_aligned(ref)}

    def products(self, stage: Stage) -> Iterator[tuple[int, Tiling, str]]:
        """The number, the tiling and the results' place of each of a stage's products."""
        earlier = self.loop.stages[: self.loop.stages.index(stage)]
        first, start = sum(len(other.matmuls) for other in earlier), 0
        for number in range(first, first + len(stage.matmuls)):
            tiling = self.tilings[number]
            yield number, tiling, f"gates + {start}"
            start += self.rows * tiling.columns

    @staticmethod
    def packed(number: int) -> str:
        return f"OWN_WEIGHTS(weight{number}, member)"

    def places(self, number: int) -> dict[str, str]:
        return {"packed": self.packed(number), "held": f"held{number}", "kept": f"kept{number}"}

    def keep(self) -> list[str]:
        lines = []
        for number, tiling in enumerate(self.tilings):
            lines.append(f"Quad held{number}[{max(1, tiling.in_registers * tiling.item_columns)}];")
            lines.append(source.fill("gpu/keep", sizes=enumerators(tiling.sizes()), **self.places(number)))
        return lines

    def multiply(self, number: int, results: str, left: str, depth: int, pitch: int, aligned: bool) -> str:
        """A product whose `left` factor is in local memory."""
        tiling = self.tilings[number]
        pass_rows = min(self.rows, _PASS_ROWS) if tiling.in_registers == tiling.quads else self.rows
        sizes = {**tiling.sizes(), "PASS_ROWS": pass_rows, "DEPTH": depth, "PITCH": pitch, "ALIGNED": aligned}
        return source.fill("gpu/multiply", sizes=enumerators(sizes), left=left, results=results, **self.places(number))

    def pointwise(
        self, stage: Stage, own: int, unit: str, inputs: Sequence[str], assign: Callable[[Ref], str]
    ) -> list[str]:
        """A stage's tail for row `r` and the `unit`-th of a group's `own` units. `inputs` has a value for each of
        `reads(stage)`, and `assign` gives what to assign a result to. A reduction's values go to `work`."""
        gates, start = [], 0
        for product in stage.matmuls:
            columns = product.gates * own
            gates += [f"gates[{start + gate * own} + r * {columns} + {unit}]" for gate in range(product.gates)]
            start += self.rows * columns
        # Every load comes first, since the compiler could not move one past a store.
        lines = [f"const V a{number} = {value};" for number, value in enumerate([*gates, *inputs])]
        names = [f"a{number}" for number in range(len(lines))]
        computing, results = source.statements(stage.program, names, self.dtype)
        lines += computing
        old_values, reduced = iter(names[len(gates) + len(stage.loads) :]), 0
        for result, store in zip(results, stage.stores, strict=True):
            if store.reduce:
                lines.append(f"work[(r * {len(folds(stage))} + {reduced}) * {own} + {unit}] = {result};")
                reduced += 1
            elif store.add:
                lines.append(f"{assign(store.target)} = {next(old_values)} + {result};")
            else:
                lines.append(f"{assign(store.target)} = {result};")
        return lines

    def element(self, ref: Ref) -> str:
        """The current `row` and `unit` of a ref, in its slot. Refs into the same row then share one address."""
        return f"({self.address(ref._replace(column=0), 'row')} + {column_of(ref)})[{ref.column}]"


def reads(stage: Stage) -> list[Ref]:
    """What a stage's tail reads: its loads, and then what it adds to."""
    return [*stage.loads, *(store.target for store in stage.stores if store.add)]


def column_of(ref: Ref) -> str:
    return "0" if ref.width == 1 else "unit"
