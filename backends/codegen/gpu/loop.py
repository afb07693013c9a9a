"""Time loops under the GPU schedule: the candidates, the rule that ranks them, and their contest."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable, Sequence
from typing import NamedTuple

from rnnx.backends.array import Array
from rnnx.backends.codegen.gpu.strategies.block_persistent import Narrow
from rnnx.backends.codegen.gpu.strategies.grid_persistent import Wide
from rnnx.backends.codegen.gpu.strategies.per_step import Streamed
from rnnx.backends.codegen.gpu.strategies.strategy import Job, Shape, Strategy
from rnnx.backends.codegen.gpu.strategies.tensor_cores import TensorCores
from rnnx.backends.codegen.loop_trial import LoopTrial, SizeClass
from rnnx.backends.errors import DeviceError
from rnnx.backends.ir.loop import Steps
from rnnx.backends.runtime import precision, tuner


class Candidate(NamedTuple):
    plan: Callable[[Job, Shape], Strategy]
    shapes: Sequence[Shape]  # the first that fits is taken
    rounds: bool = False  # the factors of products, which the precision must allow


_WIDE = [Shape(rows, item_columns) for rows in (8, 4, 2, 1) for item_columns in (4, 2)]
_TENSOR = [Shape(rows, 4) for rows in (8, 4, 2)]
_STREAMED = [Shape(8, 4, 32), Shape(8, 2, 32), Shape(8, 1, 16), Shape(4, 1, 8), Shape(2, 1, 4), Shape(1, 1, 1)]
CANDIDATES = {
    "narrow, 1 row": Candidate(Narrow, [Shape(1, 4), Shape(1, 1)]),
    "narrow, 4 rows": Candidate(Narrow, [Shape(4, 4), Shape(4, 1)]),
    "wide, 2 teams": Candidate(functools.partial(Wide, teams=2), _WIDE),
    "wide, 4 teams": Candidate(functools.partial(Wide, teams=4), _WIDE),
    "wide, 1 team": Candidate(functools.partial(Wide, teams=1), _WIDE),
    "tensor cores, 2 teams": Candidate(functools.partial(TensorCores, teams=2), _TENSOR, rounds=True),
    "tensor cores, 4 teams": Candidate(functools.partial(TensorCores, teams=4), _TENSOR, rounds=True),
    "tensor cores, 1 team": Candidate(functools.partial(TensorCores, teams=1), _TENSOR, rounds=True),
    "tensor cores, 16 rows": Candidate(functools.partial(TensorCores, teams=1), [Shape(16, 4)], rounds=True),
    "streamed, 8 rows": Candidate(functools.partial(Streamed, teams=1), _STREAMED),
    "streamed, 16 rows": Candidate(functools.partial(Streamed, teams=4), [Shape(16, 2, 16), Shape(16, 1, 16)]),
}
_SIMPLEST = "streamed, 8 rows"  # which leans on no barrier between groups, and on no memory that lasts
_HOPELESS = 8  # times the cycles of the rule's choice, past which a candidate is not worth building
_TOLERANCES = {precision.HIGHEST: tuner.TOLERANCE, precision.HIGH: 4e-3, precision.MEDIUM: 2e-2}


def ranked(job: Job) -> dict[str, Strategy]:
    """The candidates that fit, with the rule's choice first. Nothing is built."""
    plans: dict[str, Strategy] = {}
    may_round = job.precision != precision.HIGHEST and any(stage.matmuls for stage in job.loop.stages)
    for name, (plan, shapes, rounds) in CANDIDATES.items():
        if rounds and not may_round:
            continue
        fitting = (strategy for shape in shapes if (strategy := plan(job, shape)).fits)
        if found := next(fitting, None):
            plans[name] = found
    return dict(sorted(plans.items(), key=lambda item: item[1].cycles))


class GpuLoop:
    """`preferred` is the start of some candidates' names. If one of them fits, no other is considered."""

    def __init__(self, job: Job, preferred: str = "") -> None:
        plans = ranked(job)
        if not plans:
            raise DeviceError("one step of the cell needs more local memory, or longer loops, than this device has")
        self.job = job
        self.plans = {name: plan for name, plan in plans.items() if name.startswith(preferred)} or plans
        self._chosen: dict[SizeClass, Strategy] = {}
        self._build_one()

    def _build_one(self) -> None:
        """Drops candidates until one builds, so that the loop is sure to run."""
        failures: dict[str, DeviceError] = {}
        for name, plan in self.plans.items():
            try:
                plan.build()
                break
            except DeviceError as error:
                failures[name] = error
        else:
            raise next(iter(failures.values()))
        for name, failure in failures.items():
            del self.plans[name]
            warnings.warn(f"{self.job.device} will not use '{name}' for a cell's loop: {failure}", stacklevel=2)

    def _contest(self, size: SizeClass) -> tuner.Problem[Strategy]:
        trial = LoopTrial(self.job.device, self.job.loop, self.job.dtype)
        level = self.job.precision
        least = min(plan.cycles for plan in self.plans.values())
        simplest = _SIMPLEST if _SIMPLEST in self.plans else next(reversed(self.plans))
        by_kernel = {self.plans[simplest].key: simplest}  # at small widths, several candidates come to the same
        for name, plan in self.plans.items():
            if plan.cycles <= _HOPELESS * least:
                by_kernel.setdefault(plan.key, name)
        return tuner.Problem(
            title=trial.title(size) + f", at {level} precision" * (level != precision.HIGHEST),
            key="\n".join(by_kernel),
            candidates={name: plan for name, plan in self.plans.items() if name in by_kernel.values()},
            simplest=simplest,
            trial=trial.results,
            workload=functools.partial(trial.workload, size),
            tolerance=_TOLERANCES[level],
        )

    def choose(self, steps: Steps) -> Strategy:
        if not tuner.is_on():
            return next(iter(self.plans.values()))
        size = SizeClass.of(steps)
        if size not in self._chosen:
            self._chosen[size] = tuner.choose(self.job.device, self._contest(size))
        return self._chosen[size]

    def __call__(self, steps: Steps, slots: Sequence[Array], weights: Sequence[Array]) -> None:
        self.choose(steps)(steps, slots, weights)
