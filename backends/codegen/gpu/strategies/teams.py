"""What the wide and the streamed strategies share: a team of groups, its members, shares out each row's units."""

from __future__ import annotations

import abc
from collections.abc import Sequence
from typing import Any

from rnnx.backends.array import Array
from rnnx.backends.codegen import source
from rnnx.backends.codegen.gpu.strategies.phases import Phase, folds, phases_of
from rnnx.backends.codegen.gpu.strategies.strategy import Job, Shape, Strategy
from rnnx.backends.codegen.gpu.strategies.text import LoopText, enumerators, fold, fold_parts, reads
from rnnx.backends.codegen.gpu.strategies.tiling import QUAD
from rnnx.backends.codegen.launch import ceil_div
from rnnx.backends.ir.loop import At, Stage, Steps, Store


class Teams(Strategy):
    """`teams` is how many teams should fill the device between them."""

    granule = QUAD  # a member's units are a multiple of this

    def __init__(self, job: Job, shape: Shape, teams: int) -> None:
        self.cores_to_a_team = max(1, job.device.limits.cores // teams)
        super().__init__(job, shape)
        self.phases = phases_of(self.loop)
        self.waits = sum(phase.waits for phase in self.phases)
        self.folds = folds(*self.loop.stages)

    @abc.abstractmethod
    def products(self, text: LoopText, stage: Stage) -> list[str]:
        """C that leaves a stage's products in `gates`, for the current tile."""

    def own(self, stage: Stage) -> int:
        most = min(stage.units, self.shape.units or stage.units, max(1, self.device.schedule.group // self.rows))
        return min(most, ceil_div(stage.units, self.granule * self.cores_to_a_team) * self.granule)

    def defines(self) -> dict[str, int]:
        return {**super().defines(), "MEMBERS": self.members, "PHASES": len(self.phases)}

    def areas(self) -> dict[str, int]:
        areas, totals = super().areas(), self.rows * max(len(phase.finishes) for phase in self.phases)
        return {**areas, "totals": totals, "parts": max(areas["parts"], totals * fold_parts(self.members))}

    def _share(self, row: str, first: Store, member: str) -> str:
        """A member's share of a reduction, the `fold`-th from `first`. `shares` is (2, rows, folds, members), with a
        half for every other step: one group may begin the next step while another still reads this one's."""
        line = f"(step[PONG] + {row}) * {len(self.folds)} + {self.folds.index(first)} + fold"
        return f"shares[({line}) * MEMBERS + {member}]"

    def _totals(self, text: LoopText, stores: Sequence[Store]) -> str:
        finish = ["totals[fold * ROWS + r] = total;"]
        for number, store in enumerate(stores):
            finish.append(f"if (member == 0 && fold == {number}) {text.element(store.target)} = total;")
        return fold(stores, self.members, "MEMBERS", self._share("first_row + r", stores[0], "i"), finish)

    def _shares(self, stage: Stage) -> str:
        stores, value = folds(stage), "work[(r * FOLDS + fold) * OWN + i]"
        finish = [f"{self._share('row', stores[0], 'member')} = total;"]
        return "SYNC_LOCAL;\n" + fold(stores, self.own(stage), "MIN(OWN, UNITS - member * OWN)", value, finish)

    def _stage(self, text: LoopText, phase: Phase, stage: Stage) -> str:
        totals = {store.target: f"totals[{i} * ROWS + row - first_row]" for i, store in enumerate(phase.finishes)}
        loads = [totals.get(ref) or text.element(ref) for ref in reads(stage)]
        inputs, own = [f"in[{number}]" for number in range(len(loads))], self.own(stage)
        return source.fill(
            "gpu/team_stage",
            sizes=enumerators({"UNITS": stage.units, "OWN": own, "LOADS": len(loads)}),
            loads=[f"{name} = {load};" for name, load in zip(inputs, loads, strict=True)],
            products=self.products(text, stage),
            tail=text.pointwise(stage, own, "own_unit", inputs, text.element),
            folds=self._shares(stage) if folds(stage) else "",
        )

    def phase(self, text: LoopText, number: int) -> str:
        phase = self.phases[number]
        return source.fill(
            "gpu/team_phase",
            number=str(number),
            totals=self._totals(text, phase.finishes) if phase.finishes else "",
            stages=[self._stage(text, phase, stage) for stage in phase.stages],
        )

    def parameters(self, text: LoopText) -> str:
        return text.parameters("GLOBAL real *shares")

    def buffers(self, steps: Steps, slots: Sequence[Array], weights: Sequence[Array]) -> list[Any]:
        shares = self.device.empty((steps.height(At.PONG), len(self.folds), self.members), self.dtype)
        return super().buffers(steps, [*slots, shares], weights)
