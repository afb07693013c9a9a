"""Time loops under the GPU schedule. kernels_cl/gpu_loop.cl describes its three builds."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

from rnnx.backends.array import Array, DType
from rnnx.backends.errors import DeviceError
from rnnx.backends.expr import arg
from rnnx.backends.kernels import source
from rnnx.backends.kernels.device import KernelDevice
from rnnx.backends.kernels.gpu_matmul import launches
from rnnx.backends.kernels.launch import LOOP_CAP, Kernel, ceil_div
from rnnx.backends.kernels.loop_source import START, STEP_DEFINES, LoopSource, step_table, unit_by_unit
from rnnx.backends.loop import At, Loop, Ref, Stage, Steps, Store

_MOST_LOCAL_BYTES = 48 << 10  # what every current GPU gives a kernel without being asked
_ITERATIONS_TO_A_LAUNCH = LOOP_CAP * 7 // 8  # also far below any watchdog's patience


def _folds(stage: Stage) -> list[int]:
    return [i for i, store in enumerate(stage.stores) if store.reduce]


def _separate_folds(loop: Loop) -> Loop:
    """A reduction needs a whole row in one group, and a product wants many groups. So a stage that has both hands
    its values to a second stage, through a new last slot."""
    stages, width = [], 0
    for stage in loop.stages:
        folds = _folds(stage) if stage.products else []
        handed = {i: Ref(len(loop.widths), At.ROW, place * stage.units, stage.units) for place, i in enumerate(folds)}
        stores = tuple(Store(handed[i]) if i in handed else store for i, store in enumerate(stage.stores))
        stages.append(stage._replace(stores=stores))
        if folds:
            program = tuple(map(arg, range(len(folds))))
            stages.append(
                Stage(stage.units, (), tuple(handed.values()), program, tuple(stage.stores[i] for i in folds))
            )
        width = max(width, len(folds) * stage.units)
    return Loop(tuple(stages), (*loop.widths, width), loop.backward)


class GpuLoop:
    def __init__(self, device: KernelDevice, loop: Loop, dtype: DType, group: int) -> None:
        self.device, self.dtype = device, dtype
        self.loop = _separate_folds(loop)
        stages = self.loop.stages
        self.products = [(stage, product) for stage in stages for product in stage.products]
        self.folds = max(len(_folds(stage)) for stage in stages)
        self.weight_sizes = [p.left.width * p.gates * stage.units for stage, p in self.products]

        # A few elements are left for the driver, which may keep a kernel's arguments there.
        room = (min(device.limits.local_bytes, _MOST_LOCAL_BYTES) - 1024) // dtype.itemsize - self.folds * group
        self.across, self.down, self.item_rows = min(64, group), max(1, group // 64), 1
        self.chip, self.slab = room if self.products else 1, 1
        self.resident = sum(self.weight_sizes) <= room
        self.resident = self.resident and self._iterations(stages, None) + room // group <= _ITERATIONS_TO_A_LAUNCH
        if not self.resident:
            # Two rows to an item share each weight that it reads, but a large cell has no registers to spare.
            lean = not self.folds and all(sum(p.gates for p in stage.products) <= 4 for stage in stages)
            self.item_rows = 2 if lean else 1
            self.across, self.down = 16, min(16 // self.item_rows, group // 16)
            term = self.tile_rows + max((p.gates for _, p in self.products), default=0) * self.across + 2
            self.slab = next((slab for slab in (16, 8, 4, 2) if slab * term <= room), 1)
            self.chip = self.slab * term

        if not 0 < self.chip <= room:
            raise DeviceError("the cell needs more local memory than this device has")
        if device.limits.loops_are_capped and self._iterations(stages, 1) > _ITERATIONS_TO_A_LAUNCH:
            raise DeviceError(f"one step of so wide a cell would pass this driver's cap of {LOOP_CAP:,} iterations")
        self.whole_grid = device.limits.has_grid_barrier and not self.resident
        self.tiles = [1 if _folds(stage) else ceil_div(stage.units, self.across) for stage in stages]
        # A backward step starts with a tail and ends with a product, which so joins the next step's tail.
        self.joins = len(stages) > 1 and unit_by_unit(stages[-1], stages[0])
        self.kernel, self.dims = self._build()

    @property
    def tile_rows(self) -> int:
        return self.down * self.item_rows

    def _iterations(self, stages: Sequence[Stage], tiles: int | None) -> int:
        """A bound on one work-item's loops, if it takes `tiles` tiles of units, or else all.

        Clover unrolls nothing, and llvmpipe counts one more pass through every loop, even one that is not entered.
        """
        rows, total, fixed = self.item_rows, 0, 0
        for stage in stages:
            terms = 0
            for left, _, _, gates in stage.products:
                to_a_slab = self.slab * (3 + rows * (gates + 2))
                if not self.resident:
                    to_a_slab += (gates + 1) * (self.slab * 16 // (self.across * self.down) + 3) + 8
                terms += ceil_div(left.width, self.slab) * to_a_slab + 12 + gates * rows
                fixed += 12 + gates * rows
            passes = ceil_div(stage.units, self.across) if tiles is None or _folds(stage) else tiles
            total += passes * (terms + rows + 2)
            fixed += 4 * (rows + 2) + bool(_folds(stage)) * (rows + 1) * self.across
        return total + len(stages) * fixed  # every turn passes through every stage

    def _stage_source(self, number: int, text: LoopSource, chip_starts: Iterator[tuple[int, str]]) -> str:
        stage = self.loop.stages[number]
        products, gates = [], []
        for product in stage.products:
            (i, start), left = next(chip_starts), product.left
            products += [
                f"real sum{i}[{product.gates} * ITEM_ROWS];",
                f"multiply{product.gates}(sum{i}, {text.address(left, 'first_row')}, {text.row_stride(left)}, rows, "
                f"{text.dim(left.width)}, matrix{i}, units, first_unit, {start});",
            ]
            gates += [f"sum{i}[{gate} * ITEM_ROWS + r]" for gate in range(product.gates)]
        totals = {i: f"totals[{fold}][r]" for fold, i in enumerate(_folds(stage))}
        folds = [(f"PARTIAL({fold}, r)", total, stage.stores[i]) for fold, (i, total) in enumerate(totals.items())]
        return source.fill(
            "gpu_stage",
            number=str(number),
            units=text.dim(stage.units),
            start=[f"{total} = {START[str(store.reduce)]};" for _, total, store in folds],
            products=products,
            locate=text.locate(stage),
            tail=text.tail(stage, gates, totals),
            folds=str(len(folds)),
            share=[f"{partial}[x] = {total};" for partial, total, _ in folds],
            pool=[f"{total} = rx_{store.reduce}({total}, {partial}[item]);" for partial, total, store in folds],
            finish=[f"*({text.address(store.target, 'row')}) = {total};" for _, total, store in folds],
        )

    def _build(self) -> tuple[Kernel, Any]:
        text = LoopSource(self.loop, self.dtype)
        if self.whole_grid:
            text.dims += [*self.tiles, not self.joins, *[True] * (len(self.tiles) - 1)]
        parameters, weights, starts = text.slot_parameters(), [], []
        for i, (stage, product) in enumerate(self.products):
            parameters.append(
                f"GLOBAL const real *weight{i}, const int offset{i}, const int term{i}, const int column{i}"
            )
            weights.append(f"const Matrix matrix{i} = {{weight{i} + offset{i}, term{i}, column{i}}};")
            starts.append(f"chip + {text.dim(sum(self.weight_sizes[:i]))}" if self.resident else "chip")
            if self.resident:
                sizes = f"{text.dim(product.left.width)}, {text.dim(product.gates * stage.units)}"
                weights.append(f"load_weights({starts[i]}, matrix{i}, {sizes});")
        chip_starts = enumerate(starts)
        stages = [self._stage_source(number, text, chip_starts) for number in range(len(self.loop.stages))]
        copies = [source.fill("gpu_product", gates=str(n)) for n in sorted({p.gates for _, p in self.products})]
        body = source.fill(
            "gpu_loop", multiply=copies, parameters=",\n".join(parameters), weights=weights, stages=stages
        )
        shape = {
            "GROUP": self.across * self.down,
            "ACROSS": self.across,
            "DOWN": self.down,
            "ITEM_ROWS": self.item_rows,
        }
        memory = {"RESIDENT": int(self.resident), "CHIP": self.chip, "SLAB": self.slab, "FOLDS": self.folds}
        defines = {**shape, **memory, "WHOLE_GRID": int(self.whole_grid), "STAGES": len(stages), **STEP_DEFINES}
        kernel = self.device.compile("gpu_loop", source.read("gpu_slab") + body, self.dtype, **defines)
        return kernel, self.device.ints(text.dims)

    def _runs(self, length: int) -> Iterator[tuple[int, int, int]]:
        """(first turn, turns, tiles of units) for each launch."""
        stages = self.loop.stages
        turns = length * len(stages)
        if self.resident:
            budget = _ITERATIONS_TO_A_LAUNCH - self.chip // (self.across * self.down)
            each = budget // self._iterations(stages, None) * len(stages)
            yield from ((first, min(each, turns - first), 1) for first in range(0, turns, each))
            return
        for turn in range(turns):
            number = turn % len(stages)
            if not (self.joins and turn and number == 0):
                yield turn, 1 + (self.joins and number == len(stages) - 1 and turn + 1 < turns), self.tiles[number]

    def _run_whole_grid(self, steps: Steps, arguments: list[Any]) -> None:
        # Every card holds two such groups on each core, unless they take most of its local memory or registers.
        light = self.item_rows > 1 and self.chip * self.dtype.itemsize <= _MOST_LOCAL_BYTES // 2
        groups = min(ceil_div(steps.rows, self.tile_rows) * max(self.tiles), self.device.limits.cores * (1 + light))
        stages, step_products = len(self.tiles), sum(self.weight_sizes) * max(steps.rows, self.tile_rows)
        for first, count in launches(len(steps), step_products):
            self.kernel(groups, 0, first * stages, count * stages, 0, *arguments)

    def __call__(self, steps: Steps, slots: Sequence[Array], weights: Sequence[Array]) -> None:
        device, loop = self.device, self.loop
        handed = device.empty((steps.rows, loop.widths[-1]), self.dtype)
        arguments = [len(steps) - 1 if loop.backward else -1, self.dims, step_table(device, steps)]
        arguments += [array.storage.data for array in (*slots, handed)]
        for _, product in self.products:
            weight = weights[product.weight]
            arguments += [weight.storage.data, weight.offset + product.column * weight.strides[1], *weight.strides]
        if self.whole_grid:
            self._run_whole_grid(steps, arguments)
            return
        counts = steps.counts[:: -1 if loop.backward else 1].tolist()
        step_products = sum(self.weight_sizes) * self.tile_rows
        for first, turns, tiles in self._runs(len(steps)):
            begin, end = first // len(loop.stages), (first + turns - 1) // len(loop.stages)
            groups = ceil_div(max(counts[begin], counts[end]), self.tile_rows) * tiles
            for first_group, count in launches(groups, step_products * (end - begin + 1) // tiles):
                self.kernel(count, first_group, first, turns, tiles, *arguments)
