"""A nest as a GPU runs it: in one pass for each set of axes that it reduces. See kernels_cl/gpu/nest_pass.cl."""

from __future__ import annotations

import math
from collections.abc import Sequence

from rnnx.backends.codegen import source
from rnnx.backends.codegen.gpu.launch import iterations_per_element
from rnnx.backends.codegen.launch import ceil_div
from rnnx.backends.codegen.loop_source import START, LoopSource
from rnnx.backends.ir.expr import arguments_read, nodes
from rnnx.backends.ir.loop import Ref, Stage
from rnnx.backends.thresholds import gpu as thresholds

_WARP = 32


class NestPass:
    """The `stores` of a stage that reduce the axes `reduced`. Each output reduces `depth` values on `lanes` threads."""

    def __init__(self, stage: Stage, reduced: Sequence[int], stores: Sequence[int], block_size: int) -> None:
        self.stage, self.reduced, self.block_size = stage, reduced, block_size
        self.kept = [axis for axis in range(len(stage.axes)) if axis not in reduced]
        self.stores = [stage.stores[i] for i in stores]
        self.program = tuple(stage.program[i] for i in stores)
        self.depth = math.prod(stage.axes[axis] for axis in reduced)
        self.outputs = stage.units // self.depth
        is_short = len(nodes(self.program)) <= thresholds.NEST_MAX_UNROLLED_NODES
        self.unroll = thresholds.NEST_UNROLL if reduced and is_short else 1
        self.reduces_innermost = len(stage.axes) - 1 in reduced
        self.lanes = self._count_lanes()

    def _count_lanes(self) -> int:
        """A power of two, such that a warp reads neighbouring elements."""
        if self.reduces_innermost:
            lanes = min(self.depth // thresholds.NEST_MIN_DEPTH_PER_INNER_LANE, _WARP, self.block_size)
        else:
            lanes = min(self.depth // thresholds.NEST_MIN_DEPTH_PER_OUTER_LANE, self.block_size // _WARP)
        return 1 << (max(1, lanes).bit_length() - 1)

    def _rounds(self, blocks: int) -> int:
        """How many outputs each thread works on, one after another."""
        return ceil_div(ceil_div(self.outputs, blocks), self.block_size // self.lanes)

    def cycles(self, blocks: int) -> int:
        """The cost model's estimate. A thread waits for memory once for all the iterations that are unrolled."""
        lane_depth = ceil_div(self.depth, self.lanes)
        loading = thresholds.GLOBAL_LATENCY_CYCLES * ceil_div(lane_depth, self.unroll)
        computing = thresholds.NEST_NODE_CYCLES * lane_depth * len(nodes(self.program))
        combining = thresholds.NEST_LANE_CYCLES * self.lanes
        return self._rounds(blocks) * (loading + computing + combining)

    def iterations(self, blocks: int, itemsize: int) -> int:
        """A bound on a thread's loop iterations. llvmpipe counts one more for each loop, even if it is not entered."""
        computing = (ceil_div(self.depth, self.lanes) + 1) * iterations_per_element(self.program, itemsize)
        combining = len(self.stores) * (self.lanes + 1)
        return (self._rounds(blocks) + 1) * (computing + combining + 1)

    def _unravel(self, axes: Sequence[int], flat: str, emitter: LoopSource) -> list[str]:
        """C that declares the index along each of `axes`, from a `flat` index over them all."""
        lines, inner_size = [], 1
        for axis in reversed(axes):
            index = flat
            if axis != axes[-1]:
                index += f" / {emitter.dim(inner_size)}"
            if axis != axes[0]:
                index += f" % {emitter.dim(self.stage.axes[axis])}"
            lines.append(f"const int i{axis} = {index};")
            inner_size *= self.stage.axes[axis]
        return lines

    @staticmethod
    def _offset(ref: Ref, axes: Sequence[int], emitter: LoopSource) -> str:
        return "".join(f" + i{axis} * {emitter.dim(ref.strides[axis])}" for axis in axes if ref.strides[axis])

    def _output_address(self, ref: Ref, emitter: LoopSource) -> str:
        """A pointer into `ref` at the current output, with the reduced axes at 0."""
        return emitter.address(ref, "row") + self._offset(ref, self.kept, emitter)

    def _loads(self, emitter: LoopSource) -> tuple[list[str], list[str]]:
        """C that declares a pointer for each load that the program uses, and the expression for each of the stage's."""
        pointers, values = [], [""] * len(self.stage.loads)
        for i in sorted(arguments_read(self.program)):
            ref = self.stage.loads[i]
            pointers.append(f"GLOBAL const real *const in{i} = {self._output_address(ref, emitter)};")
            address = f"in{i}{self._offset(ref, self.reduced, emitter)}"
            if ref.table:  # the program fills in the index
                values[i] = f"GATHER({address}, {{0}}, {emitter.dim(ref.table.size)}, {emitter.dim(ref.table.stride)})"
            else:
                values[i] = f"*({address})"
        return pointers, values

    def source(self, stage_number: int, emitter: LoopSource) -> str:
        begin = self._unravel(self.kept, "output", emitter)
        pointers, loads = self._loads(emitter)
        begin += pointers
        computing, results = source.statements(self.program, loads, emitter.dtype)
        body = self._unravel(self.reduced, "k", emitter) + computing
        end = []
        for i, (store, result) in enumerate(zip(self.stores, results, strict=True)):
            assign = f"*({self._output_address(store.target, emitter)}) {'+=' if store.add else '='}"
            if store.reduce:
                begin.append(f"real total{i} = {START[store.reduce]};")
                body.append(f"total{i} = rx_{store.reduce}(total{i}, {result});")
                end += [f"REDUCE_LANES(rx_{store.reduce}, total{i});", f"if (active && !lane) {assign} total{i};"]
            else:
                body.append(f"{assign} {result};")
        return source.fill(
            "gpu/nest_pass",
            depth=emitter.dim(self.depth) if self.reduced else "1",
            lanes=emitter.dim(self.lanes) if self.reduced else "1",
            outputs=emitter.dim(self.outputs),
            number=str(stage_number),
            reduces_innermost=str(int(self.reduces_innermost)),
            unroll=str(self.unroll),
            begin=begin,
            body=body,
            end=end,
        )


def passes_of(stage: Stage, block_size: int) -> list[NestPass]:
    by_reduced_axes: dict[tuple[int, ...], list[int]] = {}
    for number, store in enumerate(stage.stores):
        reduced = tuple(axis for axis, stride in enumerate(store.target.strides) if store.reduce and not stride)
        by_reduced_axes.setdefault(reduced, []).append(number)
    return [NestPass(stage, reduced, stores, block_size) for reduced, stores in by_reduced_axes.items()]
