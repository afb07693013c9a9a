"""Time loops under the CPU schedule. kernels_cl/cpu/loop.cl describes how cores share the work."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from rnnx.backends.array import FLOAT32, Array, DType
from rnnx.backends.codegen import source
from rnnx.backends.codegen.cpu.nest import Nests, nest_cost, shared_axis
from rnnx.backends.codegen.dependences import as_nests, independent_parts
from rnnx.backends.codegen.launch import ceil_div
from rnnx.backends.codegen.loop_source import START, STEP_DEFINES, LoopSource, step_table, unit_by_unit
from rnnx.backends.ir.loop import At, Loop, Stage, Steps
from rnnx.backends.runtime import placement, recording

if TYPE_CHECKING:
    from rnnx.backends.codegen.cpu.schedule import CpuSchedule

_BLOCK_ROWS = 96  # whose products are still in the cache when their tail reads them
_FLAG_INTS = 32  # two cache lines, which some processors fetch together
_BYTES_TO_A_MEMBER = 64 << 10  # of weights; with fewer, waiting for each other costs more than it saves
_COST_APART = 6_400  # of a step, in multiplications, to a member that never waits: its units fill a few cache lines
_COST_TO_A_WAIT = 400_000  # likewise, for each time that it has to wait
_LEAST_STEPS_IN_PARTS = 8  # fewer are not worth another kernel
_TAIL_COST = 100  # of a unit's pointwise work, in multiplications
ROWS_TO_A_PASS = 3  # with fewer, a core waits for weights even from its own cache
_ROWS_TO_A_STREAM = 48  # with as many, it no longer waits for them from anywhere
_ROWS_TO_A_QUICK_STREAM = 10  # likewise, from a shared cache that is nearly as quick as its own
_SEQUENCES = (At.STEP, At.OLD, At.NEW)
_LEAST_ROWS = 16  # a step of fewer may take as long, where its weights come from main memory


def _cost(stage: Stage) -> int:
    """Of a row, in multiplications."""
    if stage.axes:
        return nest_cost(stage)
    return stage.units * (_TAIL_COST + sum(product.left.width * product.gates for product in stage.matmuls))


class CpuLoop:
    private: dict[int, int] | None = None  # see Nests

    def __init__(self, schedule: CpuSchedule, loop: Loop, dtype: DType, terms: int) -> None:
        self.schedule, self.device, self.loop, self.dtype = schedule, schedule.device, loop, dtype
        stages, lanes = loop.stages, schedule.lanes(dtype)
        self.products = [(stage, product) for stage in stages for product in stage.matmuls]
        self.gates_row = max(sum(p.gates for p in s.matmuls) * ceil_div(s.units, lanes) * lanes for s in stages)
        self.terms, self.pairs_column = terms, self.gates_row
        if self.terms > 1:  # a row's rounded left factor follows its products
            self.gates_row += max((ceil_div(p.left.width, 2 * lanes) * lanes for _, p in self.products), default=0)
        if self.gates_row * dtype.itemsize % 1024 == 0:  # a tile's rows would evict each other from the cache
            self.gates_row += lanes
        self.joins = len(stages) > 1 and unit_by_unit(stages[-1], stages[0])
        divisible = [(s, p) for s, p in self.products if not any(store.reduce for store in s.stores)]
        self.weight_bytes = sum(p.left.width * p.gates * stage.units for stage, p in divisible) * dtype.itemsize
        self.weight_bytes //= self.terms
        self.position_cost = sum(map(_cost, stages))
        # Of a row: what the members of a team can share out without a product.
        self.shared_cost = sum(_cost(s) for s in stages if (shared_axis(s) is not None if s.axes else not s.reduces(0)))
        self.apart = all(unit_by_unit(a, b) for a in stages for b in stages)

        text = LoopSource(loop, dtype)
        parameters = [*text.slot_parameters(), *(f"GLOBAL const V *weight{i}" for i in range(len(self.products)))]
        names = ", ".join(parameter.rpartition("*")[2] for parameter in parameters)
        nests = Nests(text, lanes, schedule.tile_vectors, self.private)
        parts = [
            f"if (stage == {number}) {nests.call(stage)}" if stage.axes else self._stage_source(number, text)
            for number, stage in enumerate(stages)
        ]
        body = source.fill("cpu/loop", parameters=",\n".join(parameters), arguments=names, stages=parts)
        defines = {"STAGES": len(stages), "BLOCK_ROWS": _BLOCK_ROWS, "FLAG_INTS": _FLAG_INTS, **STEP_DEFINES}
        self.kernel = schedule.with_tile("cpu_loop", nests.functions() + body, dtype, self.terms, **defines)
        self.dims = self.device.ints(text.dims)

    def _stage_source(self, number: int, text: LoopSource) -> str:
        stage = self.loop.stages[number]
        products, locate, gates, before = [], text.locate(stage), [], 0
        first_weight = sum(len(earlier.matmuls) for earlier in self.loop.stages[:number])
        for i, (left, _, _, count) in enumerate(stage.matmuls):
            results = f"gates + {before} * vectors * LANES"
            factor = f"{text.address(left, 'first_row')}, {text.row_stride(left)}, end_row - first_row"
            factor += f", {text.dim(left.width)}"
            products.append(f"if (parts > 1) fetch_rows({factor});")
            products.append(
                f"multiply({factor}, weight{first_weight + i}, {count} * first, {count} * end, step[PING], "
                f"{results}, gates_row, gates + {text.dim(self.pairs_column)});"
            )
            locate.append(f"GLOBAL const real *const product{i} = {results} + (row - first_row) * gates_row;")
            gates += [f"load(product{i} + unit * {count} + {gate} * LANES, LANES)" for gate in range(count)]
            before += count
        finish = []
        for i, store in enumerate(stage.stores):
            if store.reduce:
                locate.append(f"V total{i} = {START[store.reduce]};")
                finish += [f"FOLD_LANES(total{i}, rx_{store.reduce});", f"*out{i} = first_lane(total{i});"]
        return source.fill(
            "cpu/stage",
            number=str(number),
            units=text.dim(stage.units),
            folds=str(int(bool(finish))),
            products=products,
            locate=locate,
            prefetches=_prefetches(stage, text),
            tail=text.tail(stage, gates, {i: f"total{i}" for i in range(len(stage.stores))}),
            finish=finish,
        )

    def members(self, rows: float, cores: int) -> int:
        """The size of a team, for `rows` live at an average step: the least that keeps its cores busy."""
        limits = self.device.limits
        most = self.weight_bytes // _BYTES_TO_A_MEMBER
        if most < 2 and 2 * rows <= cores:  # cores that would have no row take units, or heads
            most = self.shared_cost // (_COST_APART if self.apart else _COST_TO_A_WAIT * len(self.loop.stages))
            return max(1, min(most, int(cores / rows))) if limits.coherent else 1
        most = most if limits.coherent else 1
        quick = self.weight_bytes <= placement.quick_shared_bytes()
        chosen, to_a_stream = 1, _ROWS_TO_A_QUICK_STREAM if quick else _ROWS_TO_A_STREAM
        for members in range(1, min(most, cores) + 1):
            if cores % members == 0:
                chosen, fits = members, self.weight_bytes / members <= 0.75 * limits.cache_bytes
                if rows * members / cores >= (ROWS_TO_A_PASS if fits else to_a_stream):
                    break
        return chosen

    def _shifts(self, steps: Steps, teams: int, members: int) -> tuple[int, int, Any]:
        """The number of launches, that of teams with work to do, and the table of what each team does in each."""
        positions = max(1, self.schedule.launch_cost * members // self.position_cost)
        key = (self.schedule, teams, min(positions, steps.total * _LEAST_ROWS))
        if key not in steps.built:
            table = _share_out(steps, *key[1:])
            steps.built[key] = len(table), len(table[0]), self.device.ints(np.array(table))
        found: tuple[int, int, Any] = steps.built[key]
        return found

    @functools.cached_property
    def parted(self) -> PartedLoop | None:
        """Another way to run it, where the rows are too few for the cores."""
        if self.loop.is_flat or self.products or not self.device.limits.coherent:
            return None
        nests = as_nests(self.loop)
        most = min(self.device.limits.cores, self.position_cost // (_COST_APART * len(nests.stages)))
        parts = _largest_divisor(independent_parts(nests), most)
        with recording.unrecorded():
            return PartedLoop(self.schedule, nests, self.dtype, parts) if parts > 1 else None

    def __call__(self, steps: Steps, slots: Sequence[Array], weights: Sequence[Array]) -> None:
        is_narrow = 2 * steps.total <= len(steps) * self.device.limits.cores and len(steps) >= _LEAST_STEPS_IN_PARTS
        (self.parted if is_narrow and self.parted else self).run(steps, slots, weights)

    def run(self, steps: Steps, slots: Sequence[Array], weights: Sequence[Array]) -> None:
        device, length = self.device, len(steps)
        buffers = [array.storage.data for array in slots]
        for stage, (_, weight, column, gates) in self.products:
            matrix = weights[weight]
            shape, strides = (1, matrix.shape[0], gates * stage.units), (0, *matrix.strides)
            packed = self.schedule.pack(matrix.view(shape, strides, column * strides[2]), gates, self.terms)
            buffers.append(packed.storage.data)
        cost = max(steps.total, length * ROWS_TO_A_PASS) * self.position_cost
        cores = self.schedule.cores_for(cost, device.limits.wake_cost)
        members = self.members(steps.total / length, cores)
        launches, teams, shifts = self._shifts(steps, cores // members, members)
        items, direction = teams * members, -1 if self.loop.backward else 1
        scratch = device.empty((items, _BLOCK_ROWS, self.gates_row), self.dtype).storage.data
        timing = (self.dims, step_table(device, steps), direction, shifts)
        for launch in range(launches)[::direction]:
            # A float's zero is an int's too, and the kernel for it has been built already.
            flags = device.full((items * _FLAG_INTS,), 0, FLOAT32).storage.data if members > 1 else shifts
            self.kernel(
                items, *timing, launch, members, self.joins, self.apart, flags, scratch, self.gates_row, *buffers
            )


class PartedLoop(CpuLoop):
    """For nests whose `parts` never meet. Each has scratch of its own, so that no two write one cache line."""

    def __init__(self, schedule: CpuSchedule, nests: Loop, dtype: DType, parts: int) -> None:
        stores = [store for stage in nests.stages for store in stage.stores]
        scratch = {store.target.slot for store in stores if store.target.at is At.ROW and not store.add}
        self.parts, self.private = parts, {slot: nests.widths[slot] + _FLAG_INTS for slot in sorted(scratch)}
        widths = [parts * self.private[slot] if slot in scratch else n for slot, n in enumerate(nests.widths[:-1])]
        super().__init__(schedule, Loop(nests.stages, tuple(widths), nests.backward), dtype, terms=1)
        self.apart = True

    def members(self, rows: float, cores: int) -> int:
        return _largest_divisor(self.parts, int(cores / rows))

    def run(self, steps: Steps, slots: Sequence[Array], weights: Sequence[Array]) -> None:
        own = {slot: self.device.empty((steps.rows, self.loop.widths[slot]), self.dtype) for slot in self.private or ()}
        super().run(steps, [own.get(slot, array) for slot, array in enumerate(slots)], weights)


def _largest_divisor(number: int, most: int) -> int:
    return max((divisor for divisor in range(1, most + 1) if number % divisor == 0), default=1)


def _prefetches(stage: Stage, text: LoopSource) -> list[str]:
    """For the pointers of `LoopSource.locate` that move through a whole sequence."""
    reads = [("PREFETCH", f"in{i}", ref) for i, ref in enumerate(stage.loads)]
    writes = [("PREFETCH_TO_WRITE", f"out{i}", store.target) for i, store in enumerate(stage.stores)]
    moving = [(how, name, ref) for how, name, ref in (*reads, *writes) if ref.at in _SEQUENCES and ref.width > 1]
    strides = {ref.slot: text.row_stride(ref) for _, _, ref in moving}
    return [f"{how}({name} + unit + ROWS_AHEAD({ref.at.name}) * {strides[ref.slot]});" for how, name, ref in moving]


class _Shift(NamedTuple):
    """What one team does in one launch."""

    top: int = 0
    bottom: int = 0
    first_step: int = 0
    end_step: int = 0


def _share_out(steps: Steps, teams: int, positions: int) -> list[tuple[_Shift, ...]]:
    """(launches, at most `teams`): runs of rows of about equal work, in shifts of about `positions` or fewer."""
    lengths = steps.lengths()
    work = np.cumsum(lengths) - lengths / 2
    bounds = sorted({*np.searchsorted(work, np.arange(teams) * steps.total / teams).tolist(), steps.rows})
    shifts = [_cut(steps, top, bottom, positions) for top, bottom in itertools.pairwise(bounds)]
    return list(itertools.zip_longest(*shifts, fillvalue=_Shift()))


def _cut(steps: Steps, top: int, bottom: int, positions: int) -> list[_Shift]:
    """One team's shifts. They are of equal work, so that teams end together however ragged the rows are."""
    if bottom - top > positions:
        middle = (top + bottom) // 2
        return _cut(steps, top, middle, positions) + _cut(steps, middle, bottom, positions)
    if max(bottom - top, _LEAST_ROWS) * len(steps) <= positions:
        return [_Shift(top, bottom, 0, len(steps))]
    live = steps.counts[steps.counts > top] - top
    work = np.cumsum(np.maximum(np.minimum(live, bottom - top), _LEAST_ROWS))
    total = int(work.max(initial=0))
    marks = np.linspace(0, total, ceil_div(total, positions) + 1)
    cuts = np.unique(np.searchsorted(work, marks, side="right")).tolist()
    return [_Shift(top, bottom, first, end) for first, end in itertools.pairwise(cuts)]
