"""A nest as a block runs it: in one pass for each set of axes that it reduces.

See nest_map.cl and nest_reduction.cl in kernels_cl/gpu/.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

from rnnx.backends.codegen import source
from rnnx.backends.codegen.gpu import lanes as lane_reductions
from rnnx.backends.codegen.gpu.instructions import instructions_per_element
from rnnx.backends.codegen.gpu.launch import iterations_per_element
from rnnx.backends.codegen.gpu.strategies.emitter import Emitter, enumerators
from rnnx.backends.codegen.launch import Limits, ceil_div
from rnnx.backends.codegen.loop_source import START
from rnnx.backends.ir.expr import arguments_read, nodes
from rnnx.backends.ir.loop import Ref, Stage
from rnnx.backends.thresholds import gpu as thresholds


class Block(NamedTuple):
    """What a pass is planned for."""

    size: int
    limits: Limits
    itemsize: int
    sizes_vary: bool  # so that the C must not depend on the nest's
    likely_parts: Sequence[int] = thresholds.NEST_LIKELY_PARTS  # of a row, which its lanes should suit


class _Statements(NamedTuple):
    """The C for one output."""

    begin: list[str]
    loads: list[str]  # of each of its elements...
    body: list[str]  # ...and the work on it
    finish: list[str]


class NestPass:
    """Some of a nest's `stores`. Each of its outputs reduces `depth` values, over the axes `reduced`."""

    def __init__(self, stage: Stage, reduced: Sequence[int], stores: Sequence[int], block: Block) -> None:
        self.stage, self.reduced, self.block = stage, reduced, block
        self.kept = [axis for axis in range(len(stage.axes)) if axis not in reduced]
        self.stores = [stage.stores[i] for i in stores]
        self.program = tuple(stage.program[i] for i in stores)
        self.loads = {i: stage.loads[i] for i in sorted(arguments_read(self.program))}
        self.depth = math.prod(stage.axes[axis] for axis in reduced)
        self.outputs = stage.units // self.depth
        self.reduces_innermost = len(stage.axes) - 1 in reduced
        self.instructions = instructions_per_element(self.program)

        # A thread's loop runs over the reduced axes or, if there are none, over all.
        self.loop_axes = reduced or self.kept
        added_to = [store.target for store in self.stores if store.add]
        self.loop_loads = sum(self._moves(ref) for ref in [*self.loads.values(), *added_to])
        registers = thresholds.NEST_BATCH_REGISTERS * 4 // block.itemsize
        budgets = registers // max(1, self.loop_loads), thresholds.NEST_BATCH_OPERATIONS // len(nodes(self.program))
        self.max_batch = max(1, min(thresholds.NEST_MAX_BATCH, *budgets))
        self.lanes = min(self._coalescing_lanes(), key=self._likely_cycles)
        self.batch = self._even_batch(self.lanes)

    def _moves(self, ref: Ref) -> bool:
        """Whether a thread's loop goes through several of its elements."""
        return any(ref.strides[axis] for axis in self.loop_axes)

    def _rounds_and_elements(self, parts: int, lanes: int) -> tuple[int, int]:
        """How often a thread starts its loop, and how many elements that has."""
        rounds = ceil_div(ceil_div(self.outputs, parts), self.block.size // lanes)
        return (rounds, ceil_div(self.depth, lanes)) if self.reduced else (1, rounds)

    def _even_batch(self, lanes: int) -> int:
        """The smallest that takes no more batches than the largest does."""
        if self.block.sizes_vary:
            return self.max_batch
        _, elements = self._rounds_and_elements(self.block.likely_parts[0], lanes)
        return ceil_div(elements, ceil_div(elements, self.max_batch))

    def _lane_mask(self, lanes: int) -> int:
        return (lanes - 1) * (1 if self.reduces_innermost else self.block.size // lanes)

    def _cycles(self, parts: int, lanes: int, latency: int) -> int:
        """A thread waits for memory once for each batch."""
        rounds, elements = self._rounds_and_elements(parts, lanes)
        batch = self._even_batch(lanes)
        batch_cycles = latency + thresholds.NEST_NODE_CYCLES * batch * self.instructions
        near = self._lane_mask(lanes) % self.block.limits.shuffle_lanes
        combining = thresholds.SHUFFLE_CYCLES * near.bit_count()
        if (far_lanes := lanes >> near.bit_count()) > 1:
            combining += thresholds.BLOCK_BARRIER_INSTRUCTIONS * 2 + thresholds.NEST_LANE_CYCLES * far_lanes
        return rounds * (ceil_div(elements, batch) * batch_cycles + combining * len(self.stores))

    def _likely_cycles(self, lanes: int) -> int:
        return sum(self._cycles(parts, lanes, thresholds.GLOBAL_LATENCY_CYCLES) for parts in self.block.likely_parts)

    def _coalescing_lanes(self) -> list[int]:
        """The powers of two at which neighbouring threads read neighbouring elements."""
        if not self.reduced:
            return [1]
        options = [1 << bits for bits in range(self.block.size.bit_length())]
        run = thresholds.NEST_MIN_COALESCED_THREADS
        if self.reduces_innermost:
            return [lanes for lanes in options if lanes >= min(run, self.depth // 2)]
        return [lanes for lanes in options if self.block.size // lanes >= min(run, self.outputs)]

    def cycles(self, parts: int, latency: int) -> int:
        """The cost model's estimate for one row."""
        return self._cycles(parts, self.lanes, latency)

    def iterations(self, parts: int) -> int:
        """A bound on a thread's loop iterations. llvmpipe counts one more for each loop, even if it is not entered."""
        rounds, elements = self._rounds_and_elements(parts, self.lanes)
        per_batch = self.batch * (1 + iterations_per_element(self.program, self.block.itemsize)) + 3
        combining = len(self.stores) * lane_reductions.iterations(1, self._lane_mask(self.lanes))
        return (rounds + 1) * ((ceil_div(elements, self.batch) + 1) * per_batch + combining + 1)

    def _unravel(self, axes: Sequence[int], flat: str, emitter: Emitter) -> list[str]:
        """C that declares the index along each of `axes`, from a `flat` index over them all."""
        lines = []
        for axis in reversed(axes[1:]):
            size, outer = self.stage.axes[axis], f"outer{axis}"
            lines.append(f"const int {outer} = {emitter.quotient(flat, size)};")
            lines.append(f"const int i{axis} = {flat} - {outer} * {emitter.dim(size)};")
            flat = outer
        return lines + [f"const int i{axis} = {flat};" for axis in axes[:1]]

    @staticmethod
    def _offset(ref: Ref, axes: Sequence[int], emitter: Emitter) -> str:
        strides = {axis: ref.strides[axis] for axis in axes if ref.strides[axis]}
        return "".join(f" + i{axis}" + ("" if n == 1 else f" * {emitter.dim(n)}") for axis, n in strides.items())

    def _statements(self, emitter: Emitter) -> _Statements:
        outer_axes = self.kept if self.reduced else []
        begin, loads, finish = self._unravel(outer_axes, "output", emitter), list[str](), list[str]()

        def index(ref: Ref, start: str) -> str:
            """Of the current element, given that of the ref's first."""
            begin.append(f"const int start{len(begin)} = {start}{self._offset(ref, outer_axes, emitter)};")
            return f"start{len(begin) - 1}{self._offset(ref, self.loop_axes, emitter)}"

        def read(ref: Ref) -> str:
            array, start = emitter.location(ref)
            if ref.table:  # the program fills in the index
                bounds = f"{emitter.dim(ref.table.size)}, {emitter.dim(ref.table.stride)}"
                return f"GATHER({array}, {index(ref, start)}, {{0}}, {bounds})"
            element = f"{array}[{index(ref, start)}]"
            if not self._moves(ref):
                begin.append(f"const real fixed{len(begin)} = {element};")
                return f"fixed{len(begin) - 1}"
            loads.append(f"in[b][{len(loads)}] = {element};")
            return f"in[b][{len(loads) - 1}]"

        arguments = [read(ref) if i in self.loads else "" for i, ref in enumerate(self.stage.loads)]
        body, results = source.statements(self.program, arguments, emitter.dtype)
        for number, (store, result) in enumerate(zip(self.stores, results, strict=True)):
            target = store.target
            assign = "".join(f"{array}[{index(target, start)}] = " for array, start in emitter.destinations(target))
            if store.reduce and self.reduced and not self._moves(target):
                total, combine = f"total{number}", f"rx_{store.reduce}"
                array, start = emitter.location(target)
                old = f"{array}[{index(target, start)}] + " if store.add else ""
                begin.append(f"real {total} = {START[store.reduce]};")
                body.append(f"{total} = is_inside ? {combine}({total}, {result}) : {total};")
                finish.append(f"COMBINE_LANES({combine}, &{total}, 1, lane_mask, partials)")
                finish.append(f"if (active && !lane) {assign}{old}{total};")
            else:
                old = f"{read(target)} + " if store.add else ""
                body.append(f"if (is_inside) {assign}{old}{result};")
        return _Statements(begin, loads, body, finish)

    def _has_whole_batches(self, emitter: Emitter, parts: int) -> bool:
        """Whether the kernel can count on that."""
        if self.reduced:
            return not emitter.sizes_vary and self.depth % (self.batch * self.lanes) == 0
        return emitter.has_constant_parts and self.outputs % (parts * self.batch * self.block.size) == 0

    def source(self, emitter: Emitter, parts: int) -> str:
        with emitter.dims_in_registers() as dims:
            begin, loads, body, finish = self._statements(emitter)
            indices = self._unravel(self.loop_axes, "k", emitter)
            outputs, share = emitter.dim(self.outputs), emitter.split_dim(ceil_div(self.outputs, parts))
            depth, lane_bits = emitter.dim(self.depth), emitter.dim(self.lanes.bit_length() - 1)
        sizes = {"BATCH": self.batch, "WHOLE_BATCHES": self._has_whole_batches(emitter, parts), "LOADS": len(loads)}
        batches = functools.partial(source.fill, "gpu/nest_batches", indices=indices, loads=loads, body=body)
        fill = functools.partial(source.fill, dims=dims, outputs=outputs, share=share, begin=begin)
        if not self.reduced:
            elements = batches(first="first", end="end", stride="GROUP")
            return fill("gpu/nest_map", sizes=enumerators(sizes), batches=elements)
        sizes |= {"REDUCES_INNERMOST": self.reduces_innermost, "GROUP_BITS": self.block.size.bit_length() - 1}
        return fill(
            "gpu/nest_reduction",
            sizes=enumerators(sizes),
            depth=depth,
            lane_bits=lane_bits,
            batches=batches(first="lane", end="depth", stride="lanes"),
            finish=finish,
        )


def passes_of(stage: Stage, block: Block) -> list[NestPass]:
    by_reduced_axes: dict[tuple[int, ...], list[int]] = {}
    for number, store in enumerate(stage.stores):
        reduced = tuple(axis for axis, stride in enumerate(store.target.strides) if store.reduce and not stride)
        by_reduced_axes.setdefault(reduced, []).append(number)
    if () in by_reduced_axes and len(by_reduced_axes) > 1:  # a reduction visits every element too
        plain = by_reduced_axes.pop(())
        next(iter(by_reduced_axes.values())).extend(plain)
    return [NestPass(stage, reduced, stores, block) for reduced, stores in by_reduced_axes.items()]
