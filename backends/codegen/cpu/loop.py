"""Time loops under the CPU schedule. kernels_cl/cpu/loop.cl describes how teams of threads share the work.

Work is counted in multiply-accumulates (MACs).
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from rnnx.backends.array import FLOAT32, Array, DType, dense_strides, start_of
from rnnx.backends.codegen import source
from rnnx.backends.codegen.contraction import fills_tiles, is_shared
from rnnx.backends.codegen.cpu.chunks import Chunk, chunk_table
from rnnx.backends.codegen.cpu.contraction import CpuContractions, TiledStage
from rnnx.backends.codegen.cpu.cores import cores_for
from rnnx.backends.codegen.cpu.nest import Nests, stage_forms
from rnnx.backends.codegen.cpu.nest_splits import Forms, kept_axes, nest_macs
from rnnx.backends.codegen.cpu.partition import Partition, fewest_threads, partitioned
from rnnx.backends.codegen.cpu.stage import stage_source
from rnnx.backends.codegen.launch import Kernel, ceil_div
from rnnx.backends.codegen.loop_source import STEP_DEFINES, LoopSource, step_lines, step_table, unit_by_unit
from rnnx.backends.codegen.solver import solver_arguments, solver_functions
from rnnx.backends.ir.expr import ADD, COPY
from rnnx.backends.ir.loop import At, Loop, Stage, Steps
from rnnx.backends.runtime import placement, recording
from rnnx.backends.symbolic import derive_array, derive_count, derive_object
from rnnx.backends.thresholds import cpu as thresholds

_FLAG_INTS = 32  # two cache lines, which some processors fetch together


def _macs(stage: Stage) -> int:
    """For one row."""
    if fills_tiles(stage):
        return stage.units
    if stage.solver:
        return stage.solver.macs
    if stage.axes:
        return nest_macs(stage)
    per_unit = sum(matmul.left.width * matmul.gates for matmul in stage.matmuls)
    return stage.units * (per_unit + thresholds.EPILOGUE_MACS)


def _splits_within_a_row(stage: Stage) -> bool:
    if fills_tiles(stage):
        return True
    if stage.solver:
        return False
    return bool(kept_axes(stage)) if stage.axes else not stage.reduces(0)


def _streamed_weights(tiled: TiledStage) -> int:
    """The size of a contraction's shared operand, unless one row uses it so often that no core waits for it."""
    groups, rows, columns, inner = tiled.batched.each.sizes
    lines, outputs = (rows, columns) if is_shared(tiled.right) else (columns, rows)
    has_weight = is_shared(tiled.left) or is_shared(tiled.right)
    return groups * inner * outputs if has_weight and lines < thresholds.COMPUTE_BOUND_ROWS_L3 else 0


class _Division(NamedTuple):
    """How a call's steps are divided among launches, and its rows among the teams that have work."""

    launches: int
    teams: int
    team_size: int
    chunks: NDArray[np.int32]  # (launches, teams, the fields of a `Chunk`)


class CpuLoop:
    partition: Partition | None = None

    def __init__(self, contractions: CpuContractions, loop: Loop, dtype: DType, packing: int) -> None:
        self.contractions, self.matmuls, self.device = contractions, contractions.matmuls, contractions.device
        self.loop, self.dtype, self.packing = loop, dtype, packing
        stages = loop.stages
        self.stage_matmuls = [(stage, matmul) for stage in stages for matmul in stage.matmuls]
        self.tiled = {n: contractions.tiled(stage, loop, dtype) for n, stage in enumerate(stages) if fills_tiles(stage)}
        self.tables = {number: self.device.ints(tiled.batched.table()) for number, tiled in self.tiled.items()}

        # Which of a team's barriers can be left out: the one between two steps, or all of them.
        self.joins_steps = len(stages) > 1 and unit_by_unit(stages[-1], stages[0])
        self.barrier_free = all(unit_by_unit(a, b) for a in stages for b in stages)

        # A row's work in one step, and what of it and of the weights the threads of a team can split.
        self.position_macs = sum(map(_macs, stages))
        self.splittable_macs = sum(map(_macs, filter(_splits_within_a_row, stages)))
        splittable_weights = sum(
            matmul.left.width * matmul.gates * stage.units
            for stage, matmul in self.stage_matmuls
            if not any(store.reduce for store in stage.stores)
        )
        contracted_weights = sum(_streamed_weights(tiled) for tiled in self.tiled.values())
        self.weight_bytes = (splittable_weights // packing + contracted_weights) * dtype.itemsize

        self.pairs_column, self.gates_row = self._scratch_layout()
        text = LoopSource(loop, dtype)
        self.kernel = self._compile(text)
        self.dims = self.device.ints(text.dims)

    def forms(self, stage: Stage, max_threads: int) -> list[Forms]:
        """For a stage that runs as nests."""
        return stage_forms(stage, self.matmuls.lanes(self.dtype), max_threads, self.partition)

    @functools.cached_property
    def max_team_size(self) -> int:
        return self.team_size(1, self.device.limits.cores)

    def _scratch_layout(self) -> tuple[int, int]:
        """A row of scratch has a stage's gates, then any left operand in bfloat16: where that starts, and its width."""
        lanes = self.matmuls.lanes(self.dtype)
        gate_vectors = max(
            sum(matmul.gates for matmul in stage.matmuls) * ceil_div(stage.units, lanes) for stage in self.loop.stages
        )
        pairs_column = width = gate_vectors * lanes
        if self.packing > 1:
            widest_left = max((matmul.left.width for _, matmul in self.stage_matmuls), default=0)
            width += ceil_div(widest_left, 2 * lanes) * lanes
        return pairs_column, width

    def _compile(self, text: LoopSource) -> Kernel:
        stages = self.loop.stages
        weights = [f"GLOBAL const V *weight{i}" for i in range(len(self.stage_matmuls))]
        parameters = [*text.slot_parameters(), *weights]
        for number, tiled in self.tiled.items():
            parameters.append(f"GLOBAL const int *table{number}")
            parameters += [f"GLOBAL const real *packed{number}"] * is_shared(tiled.right)
        names = ", ".join(parameter.rpartition("*")[2] for parameter in parameters)
        nests = Nests(text, self.matmuls.lanes(self.dtype), self.matmuls.tile_vectors, self.partition)
        cases = []
        for number, stage in enumerate(stages):
            if number in self.tiled:
                cases.append(f"if (stage == {number}) {self._contraction_call(number, text)}")
            elif stage.solver:
                cases.append(f"if (stage == {number}) FOR_OWN_ROWS run_solver({solver_arguments(stage, text)});")
            elif stage.axes:
                cases.append(f"if (stage == {number}) {nests.call(self.forms(stage, self.max_team_size))}")
            else:
                cases.append(stage_source(number, text, self.pairs_column))
        body = source.fill("cpu/loop", parameters=",\n".join(parameters), arguments=names, stages=cases)
        defines = {"STAGES": len(stages), "BLOCK_ROWS": thresholds.BLOCK_ROWS, "FLAG_INTS": _FLAG_INTS, **STEP_DEFINES}
        functions = nests.functions() + solver_functions(self.loop, "cpu")
        build = self.contractions.compile if self.tiled else self.matmuls.compile_with_tile
        return build("cpu_loop", functions + body, self.dtype, self.packing, **defines)

    def _contraction_call(self, number: int, text: LoopSource) -> str:
        (_, left, right), (store,) = self.tiled[number], self.loop.stages[number].stores
        operands = f"{text.address(left, 'top')}, {text.address(right, 'top')}"
        packed = f"packed{number}" if is_shared(right) else "0"
        result = f"{text.address(store.target, 'top')}, {int(store.add)}"
        return f"contract(table{number}, bottom - top, {operands}, {packed}, {result}, part, parts, panel);"

    def team_size(self, rows: float, cores: int) -> int:
        """The smallest team that keeps its cores busy, with `rows` live at an average step."""
        limits = self.device.limits
        if not limits.coherent:
            return 1
        max_size = self.weight_bytes // thresholds.MIN_THREAD_WEIGHT_BYTES
        if rows >= cores and not self.loop.is_flat:  # no core is idle, so the weights must pay for every barrier
            max_size //= len(self.loop.stages)
        if max_size < 2 and 2 * rows <= cores:  # cores that would have no row take units, or heads
            min_macs = thresholds.MIN_THREAD_MACS
            if not self.barrier_free:
                min_macs = thresholds.MIN_THREAD_MACS_PER_BARRIER * len(self.loop.stages)
            return max(1, min(self.splittable_macs // min_macs, int(cores / rows)))

        # A larger team has more rows and fewer weights for each thread, so it waits less for memory.
        streaming_rows = thresholds.COMPUTE_BOUND_ROWS_MEMORY
        if self.weight_bytes <= placement.fast_shared_cache_bytes():
            streaming_rows = thresholds.COMPUTE_BOUND_ROWS_L3
        chosen = 1
        for size in range(1, min(max_size, cores) + 1):
            if cores % size == 0:
                chosen = size
                fits_in_cache = self.weight_bytes / size <= thresholds.WEIGHT_CACHE_FRACTION * limits.cache_bytes
                if rows * size / cores >= (thresholds.COMPUTE_BOUND_ROWS_L2 if fits_in_cache else streaming_rows):
                    break
        return chosen

    def _division(self, steps: Steps) -> _Division:
        device, length = self.device, len(steps)
        macs = max(steps.total, length * thresholds.COMPUTE_BOUND_ROWS_L2) * self.position_macs
        cores = cores_for(device.limits, macs, device.limits.wake_macs)
        team_size = self.team_size(steps.total / length, cores)
        max_positions = max(1, thresholds.MAX_LAUNCH_MACS * team_size // self.position_macs)
        # Past this bound every table is the same, so loops on the same steps share one.
        max_positions = min(max_positions, steps.total * thresholds.MIN_LAUNCH_STEP_ROWS)
        key = (chunk_table, cores // team_size, max_positions)
        if key not in steps.built:
            steps.built[key] = np.array(chunk_table(steps, *key[1:]), np.int32)
        chunks = steps.built[key]
        return _Division(chunks.shape[0], chunks.shape[1], team_size, chunks)

    @functools.cached_property
    def partitioned(self) -> PartitionedLoop | None:
        """The same loop, split by heads or channels, for batches with too few rows for the cores."""
        limits = self.device.limits
        if self.loop.is_flat or self.stage_matmuls or self.tiled or not limits.coherent:
            return None
        max_threads = min(limits.cores, self.position_macs // (thresholds.MIN_THREAD_MACS * len(self.loop.stages)))
        partition = partitioned(self.loop, max_threads)
        if partition is None:
            return None
        if (partition.partial_sums or partition.around) and self.position_macs < thresholds.MIN_PARTIAL_SUM_MACS:
            return None
        with recording.unrecorded():
            return PartitionedLoop(self.contractions, partition, self.dtype)

    def __call__(self, steps: Steps, slots: Sequence[Array], weights: Sequence[Array]) -> None:
        loop, length, cores = self, len(steps), self.device.limits.cores
        has_idle_cores = 2 * steps.total <= length * cores
        if has_idle_cores and length >= thresholds.MIN_PARTITIONED_STEPS and self.partitioned:
            with_barriers, without = (each.team_size(steps.total / length, cores) for each in (self, self.partitioned))
            if with_barriers <= thresholds.BARRIER_TEAM_MIN_FACTOR * without:
                loop = self.partitioned
        loop.run(steps, slots, weights)

    @property
    def takes_any_steps(self) -> bool:
        """Whether `run` may be given symbolic steps."""
        return self.loop.is_flat or bool(self.stage_matmuls or self.tiled)

    def run(self, steps: Steps, slots: Sequence[Array], weights: Sequence[Array]) -> None:
        """The steps reach the kernel in two tables. So one recording of its launches serves all that divide alike."""
        device, division = self.device, derive_object(CpuLoop._division, self, steps)
        if isinstance(division, _Division):
            key = (device, id(division.chunks))
            if key not in steps.built:
                steps.built[key] = step_table(device, steps), device.ints(division.chunks)
            self._launch(*division[:3], steps.built[key], slots, weights)
            return
        launches, teams, team_size = (derive_count(operator.getitem, division, index) for index in range(3))
        lines = derive_array((steps.length, STEP_DEFINES["STEP_FIELDS"]), step_lines, steps)
        chunks = derive_array((launches, teams, len(Chunk._fields)), operator.getitem, division, 3)
        arrays = [start_of(array) for array in (device.upload(lines), device.upload(chunks), *slots)]
        self._launch_on_arrays(launches, teams, team_size, arrays[:2], arrays[2:], weights)

    @recording.operation()
    def _launch_on_arrays(
        self,
        launches: int,
        teams: int,
        size: int,
        tables: Sequence[Array],
        slots: Sequence[Array],
        weights: Sequence[Array],
    ) -> None:
        self._launch(launches, teams, size, [table.storage.data for table in tables], slots, weights)

    def _launch(
        self,
        launches: int,
        teams: int,
        team_size: int,
        tables: Sequence[Any],
        slots: Sequence[Array],
        weights: Sequence[Array],
    ) -> None:
        device, (lines, chunks) = self.device, tables
        buffers = [array.storage.data for array in slots]
        for stage, (_, weight, column, gates) in self.stage_matmuls:
            matrix = weights[weight]
            shape = (1, matrix.shape[0], gates * stage.units)
            columns = matrix.view(shape, (0, *matrix.strides), column * matrix.strides[1])
            buffers.append(self.matmuls.pack(columns, gates, self.packing).storage.data)
        for number, tiled in self.tiled.items():
            buffers.append(self.tables[number])
            if is_shared(tiled.right):
                packed = self.contractions.packed(tiled, self.tables[number], slots[tiled.right.slot])
                buffers.append(packed.storage.data)

        threads = teams * team_size
        direction = -1 if self.loop.backward else 1
        scratch = device.empty((threads, thresholds.BLOCK_ROWS, self.gates_row), self.dtype).storage.data
        panels = self.contractions.scratch(threads, self.dtype) if self.tiled else (scratch, 0)
        leading = (self.dims, lines, direction, chunks)
        team = (team_size, self.joins_steps, self.barrier_free)
        for launch in range(launches)[::direction]:
            flags = chunks  # a team of one reads none
            if team_size > 1:
                # A float's zero is an int's too, and the kernel for it has been built already.
                flags = device.full((threads * _FLAG_INTS,), 0, FLOAT32).storage.data
            self.kernel(threads, *leading, launch, *team, flags, scratch, self.gates_row, *panels, *buffers)


class PartitionedLoop(CpuLoop):
    """Runs a `Partition` on the slots of the loop that it was made from."""

    partition: Partition

    def __init__(self, contractions: CpuContractions, partition: Partition, dtype: DType) -> None:
        self.partition = partition
        super().__init__(contractions, partition.loop, dtype, packing=1)
        self.barrier_free = True
        outer = (partition.around.before, partition.around.after) if partition.around else (None, None)
        self._before, self._after = (
            CpuLoop(contractions, loop, dtype, packing=1) if loop and loop.stages else None for loop in outer
        )

    def team_size(self, rows: float, cores: int) -> int:
        return fewest_threads(self.partition.parts, min(self.partition.max_threads, int(cores / rows)))

    def run(self, steps: Steps, slots: Sequence[Array], weights: Sequence[Array]) -> None:
        if around := self.partition.around:
            slots = [*slots, self.device.empty((steps.height(At.STEP), around.core.widths[-1]), self.dtype)]
        if self._before:
            self._before.run(steps, slots, weights)
        self._run_core(steps, slots, weights)
        if self._after:
            self._after.run(steps, slots, weights)

    def _run_core(self, steps: Steps, slots: Sequence[Array], weights: Sequence[Array]) -> None:
        device, partition, own = self.device, self.partition, dict(enumerate(slots))
        live = {At.ROW: (0, steps.rows), At.STEP: (int(steps.first_rows(At.STEP)[0]), steps.total)}
        for slot in partition.private_columns:
            at = partition.partial_sums[slot][0] if slot in partition.partial_sums else At.ROW
            own[slot] = device.empty((steps.height(at), self.loop.widths[slot]), self.dtype)
        partials = {slot: own[slot].narrow(0, *live[at]) for slot, (at, _) in partition.partial_sums.items()}
        for partial in partials.values():  # a team may have fewer threads than there are partial sums
            device.map(COPY, [0], [partial], self.dtype)

        super().run(steps, [own[slot] for slot in range(len(self.loop.widths))], weights)

        for slot, (at, sums) in partition.partial_sums.items():
            shape = (live[at][1], partition.max_threads, partition.private_columns[slot])
            totals = device.reduce("sum", partials[slot].view(shape, dense_strides(shape)))
            for target, column in sums:
                total = totals.narrow(1, column, target.width)
                result = slots[target.slot].narrow(0, *live[at]).narrow(1, target.column, target.width)
                device.map(*((ADD, [result, total]) if at is At.ROW else (COPY, [total])), [result], self.dtype)
