"""Runs a plan's loops on a device: allocates their slots, fills them, and reads the results out."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence

import numpy as np

from rnnx._compiler.ir import ops
from rnnx._compiler.ir.graph import Graph, Source
from rnnx._compiler.ir.node import Operation
from rnnx._compiler.passes.differentiate import nodes_with_gradients
from rnnx._compiler.schedule.buffers import SCALARS, SUMS, BufferRef, Internal, SlotName
from rnnx._compiler.schedule.plan import Plan
from rnnx._compiler.schedule.stage_builder import Scheduled
from rnnx._core import compute
from rnnx._engine.checkpoints import Checkpoints, LoopCall
from rnnx._engine.gradients import captured_gradients
from rnnx._engine.layout import Index, Layout
from rnnx._ops.ids import locate
from rnnx.backends.array import INT64, Array
from rnnx.backends.device import Device, Job
from rnnx.backends.ir.expr import COPY
from rnnx.backends.ir.loop import At, Steps
from rnnx.backends.symbolic import derive, derive_array

Slots = dict[SlotName, Array]


def _last_first_row(steps: Steps, at: At) -> int:
    return int(steps.table[at][-1]) if steps.length else 0


def _last_rows(layout: Layout, steps: Steps, at: At) -> Index:
    """Where each segment's last state lies in a slot."""
    rows: Index = np.concatenate([[0], steps.first_rows(at)])[layout.lengths] + np.arange(steps.rows)
    return rows


def _final_rows(layout: Layout, steps: Steps, at: At) -> Index:
    """Where the final state of each row of the batch lies in a slot, or -1 for zeros."""
    rows: Index = np.concatenate([_last_rows(layout, steps, at), [-1]])[layout.final_segments]
    return rows


def _old_rows(steps: Steps) -> Index:
    """Where the state before each position lies in a slot."""
    rows: Index = np.arange(steps.total) + (steps.first_rows(At.OLD) - steps.starts).repeat(steps.counts)
    return rows


def _rows_ended(layout: Layout) -> Index:
    """For each segment, the row of the batch whose final state it gives, or -1."""
    rows = np.full(layout.steps.rows + 1, -1)
    rows[layout.final_segments] = np.arange(layout.batch)
    return rows[:-1]


class Executor:
    """For one call. It lives until the backward pass, so it holds only what that needs."""

    def __init__(self, graph: Graph, plan: Plan, layout: Layout, device: Device, captured: Sequence[Array]) -> None:
        self._graph, self._plan, self._layout, self._steps = graph, plan, layout, layout.steps
        self._device, self._dtype, self._captured = device, graph.dtype, captured
        self._widths = [node.width for node in graph.outputs]
        self._residuals: Slots = {}
        self._checkpoints: Checkpoints | None = None
        if checkpointed := sum(width for width, at in zip(self._widths, plan.states, strict=True) if at is At.AFTER):
            self._checkpoints = Checkpoints(self._steps, checkpointed * self._dtype.itemsize, device.window_bytes)

    def _allocate(self, scheduled: Scheduled, slots: Slots, steps: Steps) -> list[SlotName]:
        """Adds to `slots` those that a loop needs and that are not there yet. Returns their names."""
        added = []
        for (name, at), width in zip(scheduled.slots, scheduled.loop.widths, strict=True):
            if name not in slots:
                slots[name] = self._device.empty((steps.height(at), width), self._dtype)
                added.append(name)
        return added

    def _operands(self, scheduled: Scheduled, slots: Slots) -> LoopCall:
        captured = self._captured
        weights = [captured[w.tensor].mT if w.transposed else captured[w.tensor] for w in scheduled.weights]
        return LoopCall(scheduled.loop, [slots[name] for name, _ in scheduled.slots], weights)

    def _run(self, scheduled: Scheduled, slots: Slots, steps: Steps) -> None:
        self._allocate(scheduled, slots, steps)
        loop, arrays, weights = self._operands(scheduled, slots)
        self._device.run_loop(loop, steps, arrays, weights)

    def _fill(self, targets: Sequence[Array], sources: Sequence[Array | None], index: Index) -> None:
        """With each source's rows by `index`, which is the identity in a dense layout; or with zeros."""
        jobs: list[Job] = []
        for target, source in zip(targets, sources, strict=True):
            if source is not None and not self._layout.is_dense:
                source = self._device.take(source, index)
            jobs.append(([0 if source is None else source.broadcast(target.shape)], [target]))
        self._device.map_many(COPY, jobs, self._dtype)

    def _final_states(self, histories: Sequence[Array], steps: Steps) -> list[Array]:
        layout, device = self._layout, self._device
        pairs = list(zip(histories, self._plan.states, strict=True))
        if layout.is_dense:
            lasts = [slot.narrow(0, derive(_last_first_row, steps, at), steps.rows) for slot, at in pairs]
            finals = [device.empty((steps.rows, width), self._dtype) for width in self._widths]
            self._fill(finals, lasts, layout.final_segments)
            return finals
        rows = {
            at: device.index(derive_array((layout.batch,), _final_rows, layout.operand, steps, at))
            for at in dict.fromkeys(self._plan.states)
        }
        return [device.take(slot, rows[at]) for slot, at in pairs]

    def _check_ids(self, history: Array, steps: Steps) -> None:
        """Has the device look at the bad ids that the last state has kept, at the end of every segment."""
        rows = derive_array((steps.rows,), _last_rows, self._layout.operand, steps, self._plan.states[-1])
        bad_ids = compute.cast(self._device.take(history, rows), INT64)
        live = self._layout.step_mask.live
        for column, bounds in enumerate(self._graph.checks):
            ids = compute.reshape(bad_ids.narrow(1, column, 1), (steps.rows,))
            locate(ids, bounds, None if live is None else live._array)

    def _input(self, name: SlotName, width: int, hoisted: Mapping[Source, Array], scalars: list[float]) -> Array | None:
        """The contents of a slot, if the loops only read it."""
        match name:
            case ops.PerStep() | ops.PerSegment():
                return hoisted[name]
            case ops.Shared(tensor):
                return compute.reshape(compute.cast(self._captured[tensor], self._dtype), (1, width))
            case ops.Iota():
                return self._device.upload(np.arange(width, dtype=self._dtype)[None])
            case Internal(SCALARS.kind):
                return self._device.upload(np.array([scalars], self._dtype))
            case Internal("bundle"):
                members = [(leaf, part) for leaf, part in self._plan.bundled.items() if part.slot == name]
                values = [x for leaf, part in members if (x := self._input(leaf, part.width, hoisted, scalars))]
                bundle = self._device.empty((values[0].shape[0], width), self._dtype)
                targets = [bundle.narrow(1, part.column, part.width) for _, part in members]
                self._device.assign_many(list(zip(values, targets, strict=True)))
                return bundle
        return None

    def forward(self, hoisted: Mapping[Source, Array], scalars: list[float], states: list[Array | None]) -> list[Array]:
        """The output, then the final states."""
        plan, device = self._plan, self._device
        steps = self._checkpoints.forward if self._checkpoints else self._steps
        widths: dict[SlotName, int] = {}
        for scheduled in plan.loops:  # of two loops, the one that was planned later knows a slot's whole width
            widths.update(zip([name for name, _ in scheduled.slots], scheduled.loop.widths, strict=True))
        slots: Slots = {}
        for name, width in widths.items():
            if (contents := self._input(name, width, hoisted, scalars)) is not None:
                slots[name] = device.whole(contents)
        histories = []
        for index, at in enumerate(plan.states):
            histories.append(device.empty((steps.height(at), self._widths[index]), self._dtype))
            slots[ops.State(index)] = histories[-1]
        self._fill([history.narrow(0, 0, steps.rows) for history in histories], states, self._layout.start_rows)

        self._run(plan.forward, slots, steps)
        if self._graph.checks:
            self._check_ids(histories[-1], steps)

        needed = [name for later in plan.loops[1:] for name, _ in later.slots]
        needed += [gradient.operand.slot for gradient in plan.weight_gradients]
        needed += [factor.slot for gradient in plan.outer_gradients for factor in gradient.factors]
        self._residuals = {name: slots[name] for name in needed if name in slots}
        histories[0].storage.version.is_saved = ops.State(0) in self._residuals
        return [histories[0].narrow(0, steps.rows, steps.total), *self._final_states(histories, steps)]

    def _by_position(self, slots: Slots, buffer: BufferRef) -> Array:
        """A buffer's columns, with a row for each live position."""
        steps, matrix = self._steps, slots[buffer.slot].narrow(1, buffer.column, buffer.width)
        if buffer.at is not At.OLD or self._layout.is_dense:
            return matrix.narrow(0, 0, steps.total)
        return self._device.take(matrix, derive_array((steps.total,), _old_rows, steps))

    def _seeded_slots(self, loop: Scheduled, of_output: Array | None, of_finals: Sequence[Array | None]) -> Slots:
        """Those of the backward loop, as it starts."""
        layout, steps, device, slots = self._layout, self._steps, self._device, dict(self._residuals)
        if of_output is None:
            of_output = device.full((steps.total, self._widths[0]), 0, self._dtype)
        slots[ops.OutputGradient()] = device.whole(of_output)
        carries = [device.empty((2, steps.rows, width), self._dtype) for width in self._widths]
        for index, carry in enumerate(carries):
            slots[ops.Carry(index)] = compute.reshape(carry, (2 * steps.rows, self._widths[index]))
        added = self._allocate(loop, slots, steps)
        sums = [slots[name] for name in added if isinstance(name, Internal) and name.kind == SUMS.kind]

        final_of_segment = derive_array((steps.rows,), _rows_ended, layout.operand)
        # Both halves of a carry, since a segment may end at any step.
        self._fill([*carries, *sums], [*of_finals, *[None] * len(sums)], final_of_segment)
        return slots

    def _run_backward(self, loop: Scheduled, slots: Slots) -> None:
        if self._checkpoints is None or self._plan.recompute is None:
            self._run(loop, slots, self._steps)
            return
        self._allocate(self._plan.recompute, slots, self._checkpoints.forward)
        loops = [self._operands(scheduled, slots) for scheduled in (self._plan.recompute, loop)]
        self._checkpoints.run_backward(self._device, *loops)

    def backward(self, of_output: Array | None, of_finals: Sequence[Array | None]) -> dict[Operation, Array]:
        """The gradients of the initial states, with a row for each segment, and of the sources."""
        plan, steps = self._plan, self._steps
        assert plan.backward is not None
        slots = self._seeded_slots(plan.backward, of_output, of_finals)
        self._run_backward(plan.backward, slots)

        # As in a plain loop, what only feeds states that the loss never uses has no gradient at all.
        seeded = {index for index, g in enumerate(of_finals) if g is not None}
        if of_output is not None:
            seeded.add(0)
        used = nodes_with_gradients(self._graph.outputs, frozenset(seeded))
        states = {node.op.index for node in used if isinstance(node.op, ops.State)}
        if not seeded <= states and steps.started < steps.rows:  # a segment without steps hands its state on
            states |= seeded

        found: dict[Operation, Array] = {}
        for index in states:
            found[ops.State(index)] = slots[ops.Carry(index)].narrow(0, steps.rows, steps.rows)
        for leaf, buffer in plan.step_gradients.items():
            if leaf in used:
                found[leaf.op] = self._by_position(slots, buffer)
        for leaf, buffer in plan.summed_gradients.items():
            if leaf in used and isinstance(leaf.op, ops.PerSegment):
                found[leaf.op] = slots[buffer.slot].narrow(1, buffer.column, buffer.width).narrow(0, 0, steps.started)
        by_position = functools.partial(self._by_position, slots)
        for tensor, gradient in captured_gradients(plan, used, slots, by_position, self._captured).items():
            found[ops.Shared(tensor)] = gradient
        return found
