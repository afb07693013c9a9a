"""The schedule for CPUs: work-groups of one, explicit vectors, packed weights, and a time loop in one launch."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from rnnx.backends.array import Array, DType
from rnnx.backends.kernels import source
from rnnx.backends.kernels.device import Kernel, KernelDevice, ceil_div
from rnnx.backends.kernels.loop_source import START, STEP_DEFINES, LoopSource, step_table
from rnnx.backends.loop import Loop, Stage, Steps

_TILE_ROWS = 6  # as in cpu_tile.cl
_STRIP_ROWS = 48  # a multiple of the tile's rows and of any vector's lanes
_BLOCK_DEPTH = 256
_PACK_DEPTH = 64
_BLOCK_BYTES = 1 << 18  # of packed panels, to stay in a core's second-level cache
_ELEMENTS_TO_A_CORE = 1 << 15  # less pointwise work is not worth waking a core for
_PRODUCTS_TO_A_CORE = 1 << 19  # likewise for multiplications


class _BuiltLoop(NamedTuple):
    kernel: Kernel
    dims: Any
    gates_row: int  # the widest stage's products, padded to whole vectors


class CpuSchedule:
    name = "cpu"
    group = 1
    span = 4096
    own_math: tuple[str, ...] = ("exp", "expm1", "log", "log1p", "tanh")

    def __init__(self, device: KernelDevice) -> None:
        self.device = device
        self.cores = device.limits.cores
        self.vector_bytes = device.limits.vector_bytes
        # Processors with 64-byte vectors have 32 registers. The others may have only 16.
        self.tile_vectors = 4 if self.vector_bytes == 64 else 2
        self.defines = {
            "TILE_VECTORS": self.tile_vectors,
            "STRIP_ROWS": _STRIP_ROWS,
            "BLOCK_DEPTH": _BLOCK_DEPTH,
            "PACK_DEPTH": _PACK_DEPTH,
        }

    def lanes(self, dtype: DType) -> int:
        return self.vector_bytes // dtype.itemsize if dtype.kind == "f" else 1

    def reduce_span(self, inner: int) -> int:
        return 8192 if inner == 1 else 64

    def spread(self, tasks: int, elements: int) -> tuple[int, int]:
        share = ceil_div(tasks, max(1, min(self.cores, elements // _ELEMENTS_TO_A_CORE)))
        return ceil_div(tasks, share), share

    def _pack(self, b: Array, gates: int = 1) -> Array:
        """(batch, depth, gates * units) as panels. A parameter keeps its panels until it is next written."""
        derived, key = b.storage.derived, (b.offset, b.shape, b.strides, gates)
        if derived is not None and key in derived:
            kept: Array = derived[key]
            return kept
        (batch, depth, columns), lanes = b.shape, self.lanes(b.dtype)
        units = columns // gates
        vectors = ceil_div(gates * ceil_div(units, lanes), self.tile_vectors) * self.tile_vectors
        packed = self.device.empty((batch, depth * vectors, lanes), b.dtype)
        self.device.run_tasks(
            self.device.file_kernel("cpu_pack", b.dtype, **self.defines),
            batch * vectors * ceil_div(depth, _PACK_DEPTH),
            b.size,
            *(b.storage.data, b.offset, *b.strides, depth, gates, units, packed.storage.data),
        )
        if derived is not None:
            derived[key] = packed
        return packed

    def matmul(self, a: Array, b: Array, bias: Array | None) -> Array:
        device, dtype = self.device, a.dtype
        (batch, m, depth), n = a.shape, b.shape[2]
        shared = b.strides[0] == 0
        packed = self._pack(b.narrow(0, 0, 1) if shared else b)
        panel = self.tile_vectors * self.lanes(dtype)
        panels = ceil_div(n, panel)

        cores = max(1, min(self.cores, batch * m * n * depth // _PRODUCTS_TO_A_CORE))
        across = ceil_div(panels, max(1, _BLOCK_BYTES // (min(depth, _BLOCK_DEPTH) * panel * dtype.itemsize)))
        down = min(ceil_div(m, 10 * _STRIP_ROWS * cores) * cores, ceil_div(m, 2 * _TILE_ROWS))
        if batch * down < cores:
            across = min(panels, ceil_div(across, cores) * cores)
        task_rows, task_panels = ceil_div(m, down), ceil_div(panels, across)
        tasks = batch * ceil_div(m, task_rows) * ceil_div(panels, task_panels)
        share = ceil_div(tasks, cores)
        items = ceil_div(tasks, share)

        scratch = device.empty((items, _STRIP_ROWS * _BLOCK_DEPTH + _TILE_ROWS * panel), dtype)
        kernel = device.kernel(
            ("cpu_matmul", dtype),
            lambda: device.compile(
                "cpu_matmul", source.read("cpu_tile") + source.read("cpu_matmul"), dtype, **self.defines
            ),
        )
        out = device.empty((batch, m, n), dtype)
        added = a if bias is None else bias
        kernel(
            *(items, tasks, share, task_rows, task_panels, m, n, depth),
            *(a.storage.data, a.offset, *a.strides, packed.storage.data, 0 if shared else packed.shape[1]),
            *(added.storage.data, added.offset, int(bias is not None), out.storage.data, scratch.storage.data),
        )
        return out

    def _stage_source(self, stage: Stage, text: LoopSource, first_weight: int) -> str:
        products, locate, gates, before = [], text.locate(stage), [], 0
        for i, product in enumerate(stage.products):
            left, results = product.left, f"gates + {before} * vectors * LANES"
            products.append(
                f"multiply({text.address(left, 'first_row')}, {text.row_stride(left)}, end_row - first_row, "
                f"{text.dim(left.width)}, weight{first_weight + i}, {product.gates} * vectors, "
                f"{results} + first_row * gates_row, gates_row);"
            )
            locate.append(f"GLOBAL const real *const product{i} = {results} + row * gates_row;")
            gates += [f"load(product{i} + unit * {product.gates} + {g} * LANES, LANES)" for g in range(product.gates)]
            before += product.gates
        finish = []
        for i, store in enumerate(stage.stores):
            if store.reduce:
                locate.append(f"V total{i} = {START[store.reduce]};")
                finish += [f"FOLD_LANES(total{i}, rx_{store.reduce});", f"*out{i} = first_lane(total{i});"]
        tail = text.tail(stage, gates, {i: f"total{i}" for i in range(len(stage.stores))})
        return source.fill(
            "cpu_stage", units=text.dim(stage.units), products=products, locate=locate, tail=tail, finish=finish
        )

    def _build_loop(self, loop: Loop, dtype: DType) -> _BuiltLoop:
        text, stages, weights = LoopSource(loop, dtype), [], 0
        for stage in loop.stages:
            stages.append(self._stage_source(stage, text, weights))
            weights += len(stage.products)
        parameters = [*text.slot_parameters(), *(f"GLOBAL const V *weight{i}" for i in range(weights))]
        names = ", ".join(parameter.rpartition("*")[2] for parameter in parameters)
        body = source.fill("cpu_loop", parameters=",\n".join(parameters), arguments=names, stages=stages)
        body = source.read("cpu_tile") + body
        kernel = self.device.compile("cpu_loop", body, dtype, **self.defines, **STEP_DEFINES)
        lanes = self.lanes(dtype)
        gates_row = max(sum(p.gates for p in s.products) * ceil_div(s.units, lanes) * lanes for s in loop.stages)
        return _BuiltLoop(kernel, self.device.ints(text.dims), gates_row)

    def _row_bounds(self, steps: Steps) -> tuple[int, Any]:
        """Cuts the rows into runs of about equal work, one for each core."""
        if self not in steps.built:
            lengths = np.searchsorted(-steps.counts, -np.arange(steps.rows))
            work = np.cumsum(lengths) - lengths / 2
            bounds = np.unique([*np.searchsorted(work, np.arange(self.cores) * steps.total / self.cores), steps.rows])
            steps.built[self] = len(bounds) - 1, self.device.ints(bounds)
        found: tuple[int, Any] = steps.built[self]
        return found

    def build_loop(self, loop: Loop, dtype: DType) -> Any:
        import functools

        return functools.partial(self._run_loop, loop, self._build_loop(loop, dtype))

    def _run_loop(
        self, loop: Loop, built: _BuiltLoop, steps: Steps, slots: Sequence[Array], weights: Sequence[Array]
    ) -> None:
        device, dtype = self.device, slots[0].dtype
        kernel, dims, gates_row = built
        packed = []
        for stage in loop.stages:
            for _, weight, column, gates in stage.products:
                block = weights[weight].narrow(1, column, gates * stage.units)
                packed.append(self._pack(block.broadcast((1, *block.shape)), gates))
        items, bounds = self._row_bounds(steps)
        scratch = device.empty((steps.rows, gates_row), dtype)
        first, direction = (len(steps) - 1, -1) if loop.backward else (0, 1)
        kernel(
            *(items, dims, step_table(device, steps), first, len(steps), direction, bounds),
            *(scratch.storage.data, gates_row, *(array.storage.data for array in (*slots, *packed))),
        )
