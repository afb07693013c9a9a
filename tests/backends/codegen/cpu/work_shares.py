"""Counts the work that each thread gets in a training step's time loops, on a processor with 16 cores.

`python -m tests.backends.codegen.cpu.work_shares` prints the table. Nothing is built or run: this follows the launches'
tables by the rules of kernels_cl/cpu, and weighs a stage by the schedule's count of multiply-accumulates.
"""

import collections
import contextlib
from types import SimpleNamespace
from typing import NamedTuple
from unittest import mock

import numpy as np

import rnnx
from rnnx import nn
from rnnx._bench import cases, cells
from rnnx.backends.codegen.cpu import loop as cpu_loop
from rnnx.backends.codegen.cpu.nest_splits import nest_macs
from rnnx.backends.codegen.launch import ceil_div
from rnnx.backends.ir.loop import At
from rnnx.backends.runtime import placement
from tests.targets import with_limits

CORES, TILE_ROWS = 16, 6


class ConvLSTM(nn.Cell):
    def __init__(self, channels, side):
        super().__init__(state_size=((channels, side, side),) * 2)
        self.gates = nn.Conv2d(1 + channels, 4 * channels, 3, padding=1)

    def forward(self, x, state):
        i, f, g, o = self.gates(rnnx.cat([x, state[0]], 1)).chunk(4, 1)
        c = f.sigmoid() * state[1] + i.sigmoid() * g.tanh()
        return o.sigmoid() * c.tanh(), c


def training_step(name, sizes, steps, batch):
    """A function that gives the output and the inputs' gradients."""
    if name in ("mamba", "deltanet", "attention"):
        work, _ = cells.with_rnnx(cases.problem(name, (steps, batch, *sizes)))
        return lambda: work(1e-3)
    rnnx.manual_seed(0)
    if name == "convlstm":
        model, inputs = nn.Sequencer(ConvLSTM(*sizes)), (1, sizes[1], sizes[1])
    else:
        model, inputs = {"lstm": nn.LSTM, "gru": nn.GRU}[name](8, *sizes), (8,)
    x = rnnx.tensor(np.random.default_rng(0).standard_normal((steps, batch, *inputs), np.float32), requires_grad=True)

    def work():
        y = model(x)[0]
        (y * y).sum().backward()
        return [y, x.grad, *(parameter.grad for parameter in model.parameters())]

    return work


def _shared_out(size, grain, parts):
    """The fraction of `size` that each part has."""
    bounds = np.minimum(size, ceil_div(size, grain) * np.arange(parts + 1) // parts * grain)
    return np.diff(bounds) / size


def _stage_shares(loop, number, rows, parts):
    stage, lanes = loop.loop.stages[number], loop.matmuls.lanes(loop.dtype)
    macs, by_rows = rows * cpu_loop._macs(stage), _shared_out(rows, 1, parts)
    if number in loop.tiled:
        groups, height, width, _ = loop.tiled[number].batched.sizes(rows)
        tiles = groups * ceil_div(height, TILE_ROWS) * ceil_div(width, lanes * loop.matmuls.tile_vectors)
        return macs * _shared_out(tiles, 1, parts)
    if stage.solver or (not stage.axes and stage.reduces(0)):
        return macs * by_rows
    if not stage.axes:
        return macs * _shared_out(stage.units, lanes, parts)
    splits = [forms.for_team(parts) for forms in loop.forms(stage, loop.max_team_size)]
    return sum(
        rows * nest_macs(nest) * (by_rows if axis is None else _shared_out(nest.axes[axis], grain, parts))
        for nest, axis, grain, _ in splits
    )


class Shares(NamedTuple):
    threads: int  # that have work, in the widest launch
    imbalance: float  # the busiest one's work over their mean. Between any two barriers, it is the busiest there
    step_macs: float  # of one step, for each of them


def _counted(loop, steps):
    """(threads, the work along the critical path, all the work, steps)"""
    _, teams, parts, chunks = loop._division(steps)
    longest = total = 0
    for launch in chunks:
        by_team = []
        for top, bottom, first, end in launch:
            heights = collections.Counter(np.minimum(steps.counts[first:end], bottom) - top)
            by_team.append(0)
            for rows, repeats in heights.items():
                shares = repeats * np.array([_stage_shares(loop, n, rows, parts) for n in range(len(loop.loop.stages))])
                by_team[-1] += shares.sum(0).max() if loop.barrier_free else shares.max(1).sum()
                total += shares.sum()
        longest += max(by_team)
    return teams * parts, longest, total, len(steps)


@contextlib.contextmanager
def many_cores(device, **limits):
    """A `cpu` device with a pool of 16 threads, and the same caches on any machine: those of an AMD EPYC."""
    with mock.patch.multiple(placement, core_count=lambda: CORES, fast_shared_cache_bytes=lambda: 16 << 20):
        other = with_limits(device, cache_bytes=1 << 20, **limits)
        with rnnx.use(other):
            yield other


def _unbuilt(*arguments):
    return SimpleNamespace(address_of=lambda name: 0, set_pointer=lambda name, address: None)


def shares(device, name, sizes, steps, batch):
    """By the pass: forward, backward, and recompute where states are kept only at checkpoints.

    `device` is from `many_cores`, and can run nothing afterwards.
    """
    found = collections.defaultdict(list)

    def count(loop, steps, slots, weights):
        kind = "backward" if loop.loop.backward else "forward" if is_forward(steps) else "recompute"
        found[kind].append(_counted(loop, steps))

    def is_forward(steps):
        return "backward" not in found and steps.total == steps.height(At.STEP)  # and not one interval of them

    with mock.patch.object(cpu_loop.CpuLoop, "run", count), mock.patch.multiple(device, load=_unbuilt, run=_unbuilt):
        work = training_step(name, sizes, steps, batch)
        found.clear()
        work()
    results = {}
    for kind, calls in found.items():
        threads, (_, longest, total, length) = max(call[0] for call in calls), np.sum(calls, 0)
        results[kind] = Shares(threads, longest / (total / threads), total / threads / length)
    return results


# Each with its steps. Those of a matrix state are enough for checkpoints at a batch of 1.
CELLS = [
    *((name, (hidden,), 100) for name in ("lstm", "gru") for hidden in (64, 128, 256, 300, 512, 650, 1024)),
    ("mamba", (256, 16), 1024),
    ("mamba", (1000, 16), 256),
    ("mamba", (1536, 16), 256),
    ("deltanet", (4, 64), 256),
    ("deltanet", (16, 64), 64),
    ("deltanet", (12, 128), 64),
    ("deltanet", (2, 256), 32),
    ("attention", (40, 256), 30),
    ("attention", (100, 512), 30),
    ("convlstm", (16, 32), 16),
    ("convlstm", (64, 32), 16),
]

if __name__ == "__main__":
    print("Threads, and the busiest one's work over their mean.")
    with many_cores(rnnx.device("cpu")) as machine:
        for name, sizes, steps in CELLS:
            for batch in (1, 64):
                passes = shares(machine, name, sizes, steps, batch)
                row = [f"{kind} {own.threads:2} {own.imbalance:.2f}" for kind, own in passes.items()]
                print(f"{name:9} {' x '.join(map(str, sizes)):9} batch {batch:2}:", "  ".join(row), flush=True)
