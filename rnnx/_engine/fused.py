"""Runs a planned cell over a layout, as one node of the autograd graph."""

from __future__ import annotations

import functools
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import numpy as np

from rnnx._compiler.frontend.symbolic import Untraceable
from rnnx._compiler.frontend.trace import Trace
from rnnx._compiler.passes import checks, hoist, transpose_states
from rnnx._compiler.passes.differentiate import in_use
from rnnx._compiler.schedule.buffers import Place, SlotName
from rnnx._compiler.schedule.plan import OUTPUT_GRADIENT, SUMS, Plan, Source, plan
from rnnx._compiler.schedule.stage_builder import Compiled
from rnnx._core import Tensor, compute
from rnnx._core.autograd import record_many, wants_gradient
from rnnx._engine import gradients
from rnnx._engine.checkpoints import Checkpoints
from rnnx._engine.inputs import Inputs, named
from rnnx._engine.layout import Index, Layout
from rnnx._ops.ids import locate
from rnnx.backends.array import INT64, Array
from rnnx.backends.device import Job
from rnnx.backends.ir.expr import ADD, COPY, Expr, Program
from rnnx.backends.ir.loop import At, Steps
from rnnx.backends.runtime.ids import Bounds

Slots = dict[Hashable, Array]

_LEAST_STEPS_TO_TURN = 8  # with fewer, transposing a state costs more than it saves


class _Call:
    """One call's loops. It lives until the backward pass, so it holds only what that needs."""

    def __init__(
        self, planned: Plan, trace: Trace, captured: Sequence[Tensor], layout: Layout, outputs: Program
    ) -> None:
        self.plan, self.layout, self.steps, self.outputs = planned, layout, layout.steps, outputs
        self.widths = [node.width for node in outputs]
        self.device, self.dtype = trace.device, trace.dtype
        self.captured = [tensor._array for tensor in captured]
        self.saved: Slots = {}
        self.history: Checkpoints | None = None
        if thinned := sum(width for width, at in zip(self.widths, planned.states, strict=True) if at is At.AFTER):
            self.history = Checkpoints.of(self.steps, thinned * self.dtype.itemsize, self.device.window_bytes)

    def _run(self, compiled: Compiled, slots: Slots, steps: Steps) -> None:
        """Slots that are not given are added to `slots`."""
        for (name, at), width in zip(compiled.slots, compiled.loop.widths, strict=True):
            if name not in slots:
                slots[name] = self.device.empty((steps.height(at), width), self.dtype)
        weights = [self.captured[i].mT if transposed else self.captured[i] for i, transposed in compiled.weights]
        self.device.run_loop(compiled.loop, steps, [slots[name] for name, _ in compiled.slots], weights)

    def _fill(self, targets: Sequence[Array], sources: Sequence[Array | None], index: Index) -> None:
        """With each source's rows by `index`, which is the identity in a whole layout; or with zeros."""
        jobs: list[Job] = []
        for target, source in zip(targets, sources, strict=True):
            if source is not None and not self.layout.is_dense:
                source = self.device.take(source, index)
            jobs.append(([0 if source is None else source.broadcast(target.shape)], [target]))
        self.device.map_many(COPY, jobs, self.dtype)

    def _finals(self, histories: Sequence[Array], steps: Steps) -> list[Array]:
        layout, device = self.layout, self.device
        pairs = list(zip(histories, self.plan.states, strict=True))
        if layout.is_dense:
            lasts = [slot.narrow(0, int(steps.table[at][-1]) if len(steps) else 0, steps.rows) for slot, at in pairs]
            finals = [device.empty((steps.rows, width), self.dtype) for width in self.widths]
            self._fill(finals, lasts, layout.final_segments)
            return finals
        ends = {at: np.append(self._ends(at, steps), -1)[layout.final_segments] for at in set(self.plan.states)}
        return [device.take(slot, ends[at]) for slot, at in pairs]

    def _ends(self, at: At, steps: Steps) -> Index:
        """Where each piece's last state lies in a slot."""
        ends: Index = np.concatenate([[0], steps.first_rows(at)])[self.layout.lengths] + np.arange(steps.rows)
        return ends

    def _check(self, history: Array, steps: Steps, bounds: Sequence[Bounds]) -> None:
        """Has the device look at the bad ids that the hidden state has kept, at the end of every piece."""
        bad_ids = compute.cast(self.device.take(history, self._ends(self.plan.states[-1], steps)), INT64)
        live = self.layout.step_mask.live
        for column, own in enumerate(bounds):
            ids = compute.reshape(bad_ids.narrow(1, column, 1), (steps.rows,))
            locate(ids, own, None if live is None else live._array)

    def _leaf(self, name: SlotName, width: int, hoisted: Slots, scalars: list[float]) -> Array | None:
        """What the loops only read."""
        match name:
            case "scalars", _:
                return self.device.upload(np.array([scalars], self.dtype))
            case "count", _:
                return self.device.upload(np.arange(width, dtype=self.dtype)[None])
            case "vector", number:
                return compute.reshape(compute.cast(self.captured[number], self.dtype), (1, width))
            case "bundle", _:
                places = {leaf: place for leaf, place in self.plan.bundled.items() if place.slot == name}
                parts: list[Any] = [self._leaf(leaf, place.width, hoisted, scalars) for leaf, place in places.items()]
                bundle = self.device.empty((parts[0].shape[0], width), self.dtype)
                targets = [bundle.narrow(1, place.column, place.width) for place in places.values()]
                self.device.assign_many(list(zip(parts, targets, strict=True)))
                return bundle
        return hoisted.get(name)

    def forward(
        self, hoisted: Slots, scalars: list[float], states: list[Array | None], bounds: Sequence[Bounds]
    ) -> list[Array]:
        """The output, then the final states. With `bounds`, the last state is that of the checks."""
        planned, device = self.plan, self.device
        steps = self.history.forward if self.history else self.steps
        # Of two loops, the one that was planned later knows a slot's whole width.
        widths = {name: width for c in planned.loops for (name, _), width in zip(c.slots, c.loop.widths, strict=True)}
        leaves = {name: self._leaf(name, width, hoisted, scalars) for name, width in widths.items()}
        slots: Slots = {name: device.whole(leaf) for name, leaf in leaves.items() if leaf is not None}
        histories = [
            device.empty((steps.height(at), self.widths[k]), self.dtype) for k, at in enumerate(planned.states)
        ]
        slots.update((("state", k), history) for k, history in enumerate(histories))
        self._fill([history.narrow(0, 0, steps.rows) for history in histories], states, self.layout.start_rows)

        self._run(planned.forward, slots, steps)
        if bounds:
            self._check(histories[-1], steps, bounds)

        needed = [name for later in planned.loops[1:] for name, _ in later.slots]
        needed += [left.slot for _, left, _ in planned.weight_gradients]
        self.saved = {name: slots[name] for name in needed if name in slots}
        return [histories[0].narrow(0, steps.rows, steps.total), *self._finals(histories, steps)]

    def _matrix(self, slots: Slots, place: Place) -> Array:
        """A place's columns, with a row for each live position."""
        steps, matrix = self.steps, slots[place.slot].narrow(1, place.column, place.width)
        if place.at is not At.OLD or self.layout.is_dense:
            return matrix.narrow(0, 0, steps.total)
        shifts = np.repeat(steps.first_rows(At.OLD) - steps.starts, steps.counts)
        return self.device.take(matrix, np.arange(steps.total) + shifts)

    def _run_backward(self, compiled: Compiled, slots: Slots) -> None:
        if self.history is None or self.plan.replay is None:
            self._run(compiled, slots, self.steps)
            return
        for stretch in reversed(self.history.intervals):
            if stretch is not self.history.forward:
                self._run(self.plan.replay, slots, stretch)
            self._run(compiled, slots, stretch)

    def backward(self, of_output: Array | None, of_finals: Sequence[Array | None]) -> dict[Hashable, Array]:
        """The gradients of ("state", k) and of the plan's sources."""
        planned, layout, steps, device, slots = self.plan, self.layout, self.steps, self.device, dict(self.saved)
        assert planned.backward is not None
        shape = (steps.total, self.widths[0])
        slots[OUTPUT_GRADIENT] = device.full(shape, 0, self.dtype) if of_output is None else device.whole(of_output)
        ends = np.full(steps.rows + 1, -1)
        ends[layout.final_segments] = np.arange(layout.batch)
        carries = [device.empty((2, steps.rows, width), self.dtype) for width in self.widths]
        for k, carry in enumerate(carries):
            slots["carry", k] = compute.reshape(carry, (2 * steps.rows, self.widths[k]))
        cleared = []
        for (name, at), width in zip(planned.backward.slots, planned.backward.loop.widths, strict=True):
            if name not in slots:
                slots[name] = device.empty((steps.height(at), width), self.dtype)
                cleared += [slots[name]] if name[0] == SUMS[0] else []
        # Both halves of a carry, since a piece may end at any step.
        self._fill([*carries, *cleared], [*of_finals, *[None] * len(cleared)], ends[:-1])

        self._run_backward(planned.backward, slots)

        # As in a plain loop, what only feeds states that the loss never uses has no gradient at all.
        seeded = {k for k, g in enumerate(of_finals) if g is not None} | ({0} if of_output is not None else set())
        used = in_use(self.outputs, frozenset(seeded))
        states = {node.attr for node in used if node.op == "state"} | (set() if layout.lengths.all() else seeded)
        found: dict[Hashable, Array] = {
            ("state", k): slots["carry", k].narrow(0, steps.rows, steps.rows) for k in states
        }
        for node, place in planned.sequence_gradients.items():
            if node in used:
                found["sequence", node.attr] = self._matrix(slots, place)
        for node, place in planned.summed_gradients.items():
            if node in used and node.op == "memory":
                found["memory", node.attr] = (
                    slots[place.slot].narrow(1, place.column, place.width).narrow(0, 0, _started(steps))
                )
        for i, part in gradients.parts(planned, used, slots, functools.partial(self._matrix, slots), self.captured):
            part, other = compute.reshape(part, self.captured[i].shape), found.get(("tensor", i))
            found["tensor", i] = compute.run(ADD, [other, part], part.shape, self.dtype)[0] if other else part
        return found


def _started(steps: Steps) -> int:
    """The number of pieces that have any step."""
    return int(steps.counts[0]) if len(steps) else 0


def _hoisted(nodes: Mapping[Expr, Expr], trace: Trace, x: Inputs, layout: Layout) -> dict[Source, Tensor]:
    """A sequence has a row for each position, and a memory one for each piece."""
    tensors: dict[Source, Tensor] = {}
    for op, positions in (("sequence", layout.positions), ("memory", layout.positions[: _started(layout.steps)])):
        if own := {(op, leaf.attr): node for leaf, node in nodes.items() if leaf.op == op}:
            values = hoist.compute(tuple(own.values()), trace, named(x), positions, layout.step_mask.live)
            tensors.update(zip(own, values, strict=True))
    return tensors


def run(
    outputs: Program, trace: Trace, x: Inputs, layout: Layout, states: Sequence[Tensor | None]
) -> tuple[Tensor, list[Tensor]]:
    """`outputs` are the nodes of the new states."""
    outputs, bounds = checks.as_state(outputs)
    visible, states = len(states), [*states, None] if bounds else states
    nodes, inside = hoist.split(outputs)
    hoisted = _hoisted(nodes, trace, x, layout)
    lanes = trace.device.vector_bytes // trace.dtype.itemsize if len(layout.steps) >= _LEAST_STEPS_TO_TURN else 0
    turned = transpose_states.turned(inside, lanes, len(trace.tensors))
    inside, captured, states = turned.outputs, turned.captured(trace.tensors), turned.states(states)
    inputs = hoisted | {("tensor", i): tensor for i, tensor in enumerate(captured)}
    wanted = frozenset(name for name, tensor in inputs.items() if wants_gradient(tensor))
    inputs.update((("state", k), state) for k, state in enumerate(states) if state is not None)
    planned = plan(inside, wanted if any(map(wants_gradient, inputs.values())) else None)
    if isinstance(planned, str):
        raise Untraceable(planned)
    for compiled in planned.loops:
        if reason := trace.device.declines(compiled.loop, trace.dtype):
            raise Untraceable(reason)

    call = _Call(planned, trace, captured, layout, inside)
    given = [state if state is None else state._array for state in states]
    arrays = call.forward({name: tensor._array for name, tensor in hoisted.items()}, trace.scalars, given, bounds)
    names = [name if wants_gradient(tensor) else None for name, tensor in inputs.items()]

    def backward(of_output: Array | None, *of_finals: Array | None) -> list[Array | None]:
        found = call.backward(of_output, of_finals)
        for name in names:
            if name in found and name and name[0] == "state" and not layout.is_dense:
                found[name] = compute.scatter_add(found[name], layout.start_rows, layout.batch)
        return [found.get(name) for name in names]

    output, *finals = record_many(arrays, list(inputs.values()), backward)
    return output, turned.finals(finals[:visible])
