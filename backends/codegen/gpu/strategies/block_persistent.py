"""The narrow strategy: a group carries a row, or a few, through all the steps."""

from __future__ import annotations

from collections.abc import Sequence

from rnnx.backends.array import Array
from rnnx.backends.codegen import source
from rnnx.backends.codegen.gpu.launch import launches
from rnnx.backends.codegen.gpu.strategies.phases import folds
from rnnx.backends.codegen.gpu.strategies.strategy import Job, Shape, Strategy
from rnnx.backends.codegen.gpu.strategies.text import LoopText, column_of, fold, reads
from rnnx.backends.codegen.launch import ceil_div
from rnnx.backends.ir.loop import At, Ref, Stage, Steps

_MOST_AHEAD = 32  # registers of an item that hold the next step's inputs
# A state's mirror has two halves, which take turns as a slot of At.PING and At.PONG does.
_HALVES = {At.OLD: At.PING, At.PING: At.PING, At.NEW: At.PONG, At.PONG: At.PONG}


class Narrow(Strategy):
    def __init__(self, job: Job, shape: Shape) -> None:
        super().__init__(job, shape)
        stages = self.loop.stages
        read = [ref for stage in stages for ref in (*(p.left for p in stage.matmuls), *reads(stage))]
        self.written = {store.target.slot for stage in stages for store in stage.stores}
        self.mirrored = list(dict.fromkeys(map(self._whole, read)))
        self.inputs = [ref for ref in self.mirrored if ref.slot not in self.written and ref.at is not At.SHARED]
        self.ahead = {ref: ceil_div(self.rows * ref.width, self.group) for ref in self.inputs}
        self.keep_weights(sum(self.ahead.values()))

    def own(self, stage: Stage) -> int:
        return stage.units

    def _whole(self, ref: Ref) -> Ref:
        return Ref(ref.slot, ref.at, 0, self.loop.widths[ref.slot])

    def _is_state(self, ref: Ref) -> bool:
        return ref.slot in self.written and ref.at in _HALVES

    def _name(self, ref: Ref) -> str:
        """A slot that is only read may be read at two places, as a state's history is."""
        return f"mirror{ref.slot}" if ref.slot in self.written else f"mirror{ref.slot}_{ref.at.name.lower()}"

    def areas(self) -> dict[str, int]:
        areas = super().areas()
        for ref in self.mirrored:
            rows = 1 if ref.at is At.SHARED else self.rows
            areas[self._name(ref)] = rows * ref.width * (2 if self._is_state(ref) else 1)
        return areas

    @property
    def fits(self) -> bool:
        return super().fits and sum(self.ahead.values()) <= _MOST_AHEAD

    def iterations(self) -> int:
        return super().iterations() + 2 * sum(count + 1 for count in self.ahead.values())

    def _mirror(self, ref: Ref) -> str:
        """A pointer to a ref's first column in the group's first row."""
        if not self._is_state(ref):
            return f"({self._name(ref)} + {ref.column})"
        half = f"(step[{_HALVES[ref.at].name}] ? {self.rows * self.loop.widths[ref.slot]} : 0)"
        return f"({self._name(ref)} + {half} + {ref.column})"

    def _element(self, ref: Ref) -> str:
        stride = 0 if ref.at is At.SHARED else self.loop.widths[ref.slot]
        return f"{self._mirror(ref)}[r * {stride} + {column_of(ref)}]"

    def _recall(self, text: LoopText) -> list[str]:
        """Fills the mirrors with what earlier launches left."""
        lines = []
        for ref in self.mirrored:
            if ref in self.inputs or ref.at in (At.STEP, At.NEW):
                continue
            height = "step[LIVE]" if ref.at is At.OLD else "all_rows"
            rows = "1" if ref.at is At.SHARED else f"MIN(ROWS, {height} - first_row)"
            # Going backward, a row may join at a step that reads either half.
            for half in [ref, ref._replace(at=At.PONG)] if ref.at is At.PING else [ref]:
                lines.append(f"RECALL({self._mirror(half)}, {text.address(half, 'first_row')}, {rows} * {ref.width});")
        return lines

    def _fetch(self, text: LoopText, step: str) -> list[str]:
        return [
            f"FETCH(ahead{number}, {text.address(ref, 'first_row', step)}, {ref.width}, {step})"
            for number, ref in enumerate(self.inputs)
        ]

    def _stage(self, text: LoopText, stage: Stage) -> str:
        mirrored_slots = {ref.slot for ref in self.mirrored}

        def assign(ref: Ref) -> str:
            return f"{text.element(ref)} = {self._element(ref)}" if ref.slot in mirrored_slots else text.element(ref)

        products = []
        for number, tiling, results in text.products(stage):
            left = tiling.product.left
            pitch, aligned = self.loop.widths[left.slot], text.is_aligned(left)
            products.append(text.multiply(number, results, self._mirror(left), left.width, pitch, aligned))
        inputs, reductions = list(map(self._element, reads(stage))), folds(stage)
        finish = [f"if (fold == {number}) {assign(store.target)} = total;" for number, store in enumerate(reductions)]
        value = "work[(r * FOLDS + fold) * LONGEST + i]"
        return source.fill(
            "gpu/block_persistent_stage",
            units=str(stage.units),
            products=products,
            tail=text.pointwise(stage, stage.units, "unit", inputs, assign),
            folds=fold(reductions, stage.units, "LONGEST", value, finish) if reductions else "",
        )

    def body(self, text: LoopText) -> str:
        numbered = list(enumerate(self.inputs))
        return source.fill(
            "gpu/block_persistent",
            parameters=text.parameters(),
            areas=text.areas(self.areas()),
            keep=text.keep(),
            registers=[f"real ahead{number}[{self.ahead[ref]}];" for number, ref in numbered],
            recall=self._recall(text),
            fetch_first=self._fetch(text, "step"),
            deliver=[f"DELIVER(ahead{number}, {self._name(ref)}, {ref.width})" for number, ref in numbered],
            fetch_next=self._fetch(text, "next"),
            stages=[self._stage(text, stage) for stage in self.loop.stages],
        )

    def __call__(self, steps: Steps, slots: Sequence[Array], weights: Sequence[Array]) -> None:
        buffers = self.buffers(steps, slots, weights)
        for low, high in self.spans(len(steps), steps.rows):
            tiles = ceil_div(int(steps.counts[low]), self.rows)
            for first_group, groups in launches(tiles, (high - low) * self.rows * self.own_weights):
                self.kernel(groups, first_group, steps.rows, low, high, *buffers)
