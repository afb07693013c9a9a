"""Time loops on a GPU: the candidate kernels, their ranking by the cost model, and autotuning."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import NamedTuple, Protocol

from rnnx.backends.array import Array
from rnnx.backends.codegen.gpu.resident.strategy import resident_plans
from rnnx.backends.codegen.gpu.strategies.block_persistent import BlockPersistent
from rnnx.backends.codegen.gpu.strategies.grid_persistent import GridPersistent
from rnnx.backends.codegen.gpu.strategies.per_step import PerStep
from rnnx.backends.codegen.gpu.strategies.strategy import LoopSpec, Strategy, Tile
from rnnx.backends.codegen.gpu.strategies.tensor_cores import TensorCores
from rnnx.backends.codegen.launch import Kernel
from rnnx.backends.codegen.loop_trial import LoopTrial, SizeClass
from rnnx.backends.errors import DeviceError
from rnnx.backends.ir.loop import Steps
from rnnx.backends.runtime import precision, tuner
from rnnx.backends.thresholds import gpu as thresholds


class Plan(Protocol):
    """One way to run a loop."""

    def cycles(self, rows: int) -> float:
        """The cost model's estimate for one step."""

    @property
    def key(self) -> str:
        """Equal for plans that run the same kernel."""

    def build(self) -> Kernel: ...

    def __call__(self, steps: Steps, slots: Sequence[Array], weights: Sequence[Array]) -> None: ...


class Candidate(NamedTuple):
    strategy: Callable[[LoopSpec, Tile], Strategy]
    tiles: Sequence[Tile]  # the first that fits the device is taken
    rounds_operands: bool = False  # so that it applies only at a lower precision


_GRID_TILES = [Tile(rows, thread_columns) for rows in (8, 4, 2, 1) for thread_columns in (4, 2)]
_TENSOR_TILES = [Tile(rows, 4) for rows in (8, 4, 2)]
_PER_STEP_TILES = [Tile(8, 4, 32), Tile(8, 2, 32), Tile(8, 1, 16), Tile(4, 1, 8), Tile(2, 1, 4), Tile(1, 1, 1)]
CANDIDATES = {
    "block-persistent, 1 row": Candidate(BlockPersistent, [Tile(1, 4), Tile(1, 1)]),
    "block-persistent, 4 rows": Candidate(BlockPersistent, [Tile(4, 4), Tile(4, 1)]),
    "grid-persistent, 2 partitions": Candidate(partial(GridPersistent, partitions=2), _GRID_TILES),
    "grid-persistent, 4 partitions": Candidate(partial(GridPersistent, partitions=4), _GRID_TILES),
    "grid-persistent, 1 partition": Candidate(partial(GridPersistent, partitions=1), _GRID_TILES),
    "grid-persistent, 1 row": Candidate(partial(GridPersistent, partitions=1), [Tile(1, 4)]),
    "tensor cores, 2 partitions": Candidate(partial(TensorCores, partitions=2), _TENSOR_TILES, rounds_operands=True),
    "tensor cores, 4 partitions": Candidate(partial(TensorCores, partitions=4), _TENSOR_TILES, rounds_operands=True),
    "tensor cores, 1 partition": Candidate(partial(TensorCores, partitions=1), _TENSOR_TILES, rounds_operands=True),
    "tensor cores, 16 rows": Candidate(partial(TensorCores, partitions=1), [Tile(16, 4)], rounds_operands=True),
    "per-step, 8 rows": Candidate(partial(PerStep, partitions=1), _PER_STEP_TILES),
    "per-step, 16 rows": Candidate(partial(PerStep, partitions=4), [Tile(16, 2, 16), Tile(16, 1, 16)]),
}
# The others are checked against this one, which keeps nothing on the chip between steps.
REFERENCE = "per-step, 8 rows"
# A loop of nests alone has no weights for a tile of rows to share, and so takes one of each strategy.
_FOR_NESTS_ALONE = ("block-persistent, 1 row", "grid-persistent, 1 partition", REFERENCE)
_TOLERANCES = {precision.HIGHEST: tuner.TOLERANCE, precision.HIGH: 4e-3, precision.MEDIUM: 2e-2}


def _tiled_plans(spec: LoopSpec) -> dict[str, Plan]:
    plans: dict[str, Plan] = {}
    has_weights = any(stage.matmuls for stage in spec.loop.stages)
    for name, candidate in CANDIDATES.items():
        if candidate.rounds_operands and (spec.precision == precision.HIGHEST or not has_weights):
            continue
        if not spec.loop.is_flat and not has_weights and name not in _FOR_NESTS_ALONE:
            continue
        for tile in candidate.tiles:
            plan = candidate.strategy(spec, tile)
            if plan.fits:
                plans[name] = plan
                break
    return plans


def ranked(spec: LoopSpec) -> dict[str, Plan]:
    """The candidates that fit the device, by their estimated cycles, fewest first. Nothing is built."""
    plans = {**resident_plans(spec), **_tiled_plans(spec)}
    return dict(sorted(plans.items(), key=lambda item: item[1].cycles(thresholds.TYPICAL_ROWS)))


class GpuLoop:
    """Runs a loop with its best candidate. If any whose name starts with `preferred` fits, the others are left out."""

    def __init__(self, spec: LoopSpec, preferred: str = "") -> None:
        plans = ranked(spec)
        if not plans:
            raise DeviceError("one step of the cell needs more local memory, or longer loops, than this device has")
        self.spec = spec
        self.plans = {name: plan for name, plan in plans.items() if name.startswith(preferred)} or plans
        self._chosen: dict[tuple[SizeClass, bool], Plan] = {}
        self._typical = self._first_that_builds(self.plans)  # so that the loop is sure to run

    def _first_that_builds(self, plans: Mapping[str, Plan]) -> Plan:
        """Those before it are dropped."""
        failures: dict[str, DeviceError] = {}
        for name, plan in plans.items():
            try:
                plan.build()
                break
            except DeviceError as error:
                failures[name] = error
        else:
            raise next(iter(failures.values()))
        for name, failure in failures.items():
            del self.plans[name]
            warnings.warn(f"{self.spec.device} will not use '{name}' for a cell's loop: {failure}", stacklevel=2)
        return plan

    def _by_cost(self, rows: int) -> dict[str, Plan]:
        return dict(sorted(self.plans.items(), key=lambda item: item[1].cycles(rows)))

    def _estimate(self, size: SizeClass) -> Plan:
        """The cost model's choice. It builds no other kernel for a small gain."""
        likeliest = self._by_cost(size.rows)
        gain = self._typical.cycles(size.rows) / next(iter(likeliest.values())).cycles(size.rows)
        return self._first_that_builds(likeliest) if gain > thresholds.UNTUNED_MIN_GAIN else self._typical

    def _autotune(self, size: SizeClass) -> Plan:
        device, loop, dtype, level, sizes_vary = self.spec
        trial = LoopTrial(device, loop, dtype)
        likeliest = self._by_cost(size.rows)
        cycles = {name: plan.cycles(size.rows) for name, plan in likeliest.items()}
        max_cycles = thresholds.AUTOTUNE_MAX_SLOWDOWN * min(cycles.values())
        reference = REFERENCE if REFERENCE in self.plans else next(reversed(self.plans))
        # At small widths several candidates generate the same kernel, and only the first of those is timed.
        by_kernel = {self.plans[reference].key: reference}
        for name, plan in likeliest.items():
            if cycles[name] <= max_cycles:
                by_kernel.setdefault(plan.key, name)
        problem = tuner.Problem(
            title=trial.title(size, sizes_vary) + ("" if level == precision.HIGHEST else f", at {level} precision"),
            key="\n".join(by_kernel),
            candidates={name: plan for name, plan in likeliest.items() if name in by_kernel.values()},
            simplest=reference,
            trial=trial.results,
            workload=partial(trial.workload, size),
            tolerance=_TOLERANCES[level],
        )
        return tuner.choose(device, problem)

    def choose(self, steps: Steps) -> Plan:
        if len(self.plans) == 1:
            return self._typical
        key = size, is_tuned = SizeClass.of(steps), tuner.is_on()
        if key not in self._chosen:
            self._chosen[key] = self._autotune(size) if is_tuned else self._estimate(size)
        return self._chosen[key]

    def __call__(self, steps: Steps, slots: Sequence[Array], weights: Sequence[Array]) -> None:
        self.choose(steps)(steps, slots, weights)
