"""Cells with a matrix state, and their loops."""

import functools
from unittest import mock

import pytest

import rnnx
from examples.cells import MLSTM, GatedDeltaNet, Mamba
from rnnx import nn
from rnnx.backends.array import FLOAT32
from rnnx.backends.codegen.gpu import loop as gpu_loop
from rnnx.backends.codegen.gpu.strategies.strategy import LoopSpec
from tests.backends.codegen.gpu.loops import INPUTS
from tests.helpers import array, flatten, gradients, normal


class Heads(nn.Cell):
    """`equation` takes a state of (batch, heads, keys, values), and vectors q, k, w along the keys and v."""

    def __init__(self, equation, heads, keys, values):
        super().__init__(state_size=((heads, keys, values),), output_size=heads * values)
        self.equation, self.wx = equation, nn.Linear(INPUTS, heads * (3 * keys + values))
        self.bonus = nn.Parameter(normal(heads, keys, 1))

    def forward(self, x, state):
        (s,) = state
        batch, heads, keys, values = s.shape
        q, k, w, v = self.wx(x).tanh().view(batch, heads, -1, 1).split([keys, keys, keys, values], 2)
        y, s = self.equation(self, s, q, k / keys**0.5, w.sigmoid(), v.mT)
        return y.flatten(1), (s,)


def rwkv6(cell, s, q, k, w, v):
    return q.mT @ (s + cell.bonus * k * v), w * s + k * v


def rwkv7(cell, s, q, k, w, v):
    s = w * s - (k * w) @ (k.mT @ s) + k * v
    return q.mT @ s, s


def mamba2(cell, s, q, k, w, v):
    s = w[:, :, :1] * s + k * v
    return (q * s).sum(2), s


def max_plus(cell, s, q, k, w, v):
    s = (w * s + k * v + s.amax(2, keepdim=True) / 4).tanh()
    return (s + q).amax(2), s


def both_axes(cell, s, q, k, w, v):
    s = w * s + k * v - s.mean(3, keepdim=True) * s.mean(2, keepdim=True)
    return q.mT @ s, s / (1 + s.square().mean((2, 3), keepdim=True))


def transposing(cell, s, q, k, w, v):
    return q.mT @ s, w * s.mT + k * v


def flipped_inputs(cell, s, q, k, w, v):
    s = w.flip(2) * s + k.roll(1, 2) * v.flip(3)
    return (q.mT @ s).flip(3), s


def softmax_readout(cell, s, q, k, w, v):
    s = w * s + k * v
    return (s.softmax(2) * q).sum(2).softmax(-1), s


def shifted(cell, s, q, k, w, v):
    s = w * s.roll(1, 2) + k * v
    return q.mT @ s, s


def mixed_heads(cell, s, q, k, w, v):
    s = w * s + k * v + s.mean(1, keepdim=True) / 4
    return (q.mT @ s) * s.sum((1, 2, 3), keepdim=True).tanh(), s


class Momentum(nn.Cell):
    """Two matrices that trade places, and an output that feeds the next step."""

    def __init__(self, channels, size):
        super().__init__(state_size=(channels, (channels, size), (channels, size)))
        self.wx, self.wk = nn.Linear(INPUTS, channels), nn.Linear(INPUTS, size)

    def forward(self, x, state):
        y, now, before = state
        new = (now - before / 2 + (self.wx(x) + y)[:, :, None] * self.wk(x)[:, None]).tanh()
        return new.mean(2), new, now


class Controlled(nn.Cell):
    """A matrix state beside recurrent weights: a GRU says what is written to it, and hears what is read."""

    def __init__(self, heads, size):
        super().__init__(state_size=(24, (heads, size, size)))
        self.gru, self.ask = nn.GRUCell(INPUTS + heads * size, 24), nn.Linear(24, 3 * heads * size)

    def forward(self, x, state):
        h, s = state
        q, k, v = self.ask(h).tanh().view(*s.shape[:2], 3, -1).unbind(2)
        s = s / 2 + k[..., None] * v[:, :, None] / k.shape[-1] ** 0.5
        return self.gru(rnnx.cat([x, (q[:, :, None] @ s).flatten(1)], 1), h), s


class Attention(nn.Cell):
    """Over a memory that all the rows share."""

    def __init__(self, source, hidden):
        super().__init__(state_size=(hidden,))
        self.memory, self.score = nn.Parameter(normal(source, hidden)), nn.Linear(hidden, 1, bias=False)
        self.query, self.gru = nn.Linear(hidden, hidden), nn.GRUCell(INPUTS + hidden, hidden)

    def forward(self, x, state):
        (h,) = state
        weights = self.score((self.memory + self.query(h)[:, None]).tanh()).softmax(1)
        return (self.gru(rnnx.cat([x, (weights * self.memory).sum(1)], 1), h),)


class Kalman(nn.Cell):
    def __init__(self, hidden, observed):
        super().__init__(state_size=(hidden, (hidden, hidden)))
        self.see, self.wx = nn.Parameter(normal(observed, hidden) / 2), nn.Linear(INPUTS, observed)

    def forward(self, x, state):
        mean, spread = state[0], state[1] + rnnx.eye(self.see.shape[1]) / 4
        seen = self.see @ spread
        gain = rnnx.linalg.solve(seen @ self.see.T + rnnx.eye(len(self.see)), seen).mT
        return mean + (gain @ (self.wx(x) - mean @ self.see.T)[..., None])[..., 0], spread - gain @ seen


_AWKWARD = flipped_inputs, softmax_readout, shifted, mixed_heads
AWKWARD = [*(equation.__name__ for equation in _AWKWARD), "Momentum"]
# Each takes a number of heads or channels, and a size.
CELLS = {
    "DeltaNet": lambda heads, size: GatedDeltaNet(INPUTS, heads * size, heads),
    "Mamba": lambda channels, size: Mamba(INPUTS, channels, size),
    "mLSTM": lambda heads, size: MLSTM(INPUTS, heads * size, heads),
    **{
        equation.__name__: lambda heads, size, equation=equation: Heads(equation, heads, size, size + 6)
        for equation in (rwkv6, rwkv7, mamba2, max_plus, both_axes, *_AWKWARD)
    },
    "Momentum": Momentum,
    "controlled": Controlled,
    "attention": Attention,
    "Kalman": Kalman,
    "transposing": lambda heads, size: Heads(transposing, heads, size, size),
}
FITTING = ["DeltaNet", "Mamba", "mLSTM", "rwkv6", "rwkv7", "mamba2", "max_plus"]
REAL = [
    pytest.param(cell, sizes, marks=[pytest.mark.exhaustive] * (sizes != (4, 64) or cell != "DeltaNet"))
    for cell in FITTING
    for sizes in ([(256, 16), (1536, 16)] if cell == "Mamba" else [(4, 64), (2, 128)])
]
WITH_NESTS = [
    ("attention", (40, 256)),
    *(
        pytest.param(cell, sizes, marks=pytest.mark.exhaustive)
        for cell, sizes in [
            ("attention", (12, 96)),
            ("attention", (300, 512)),
            ("controlled", (4, 32)),
            ("both_axes", (4, 48)),
            ("Kalman", (12, 6)),
        ]
    ),
]


def train(device, cell, sizes, lengths=(7, 0, 3, 8, 1, 6), dtype="float32", **options):
    """The output, the final states and all the gradients, those of the first states too."""
    with rnnx.use(device):
        rnnx.manual_seed(0)
        model = nn.Sequencer(CELLS[cell](*sizes)).to(dtype)
        x = rnnx.tensor(normal(max(lengths), len(lengths), INPUTS), dtype=dtype, requires_grad=True)
        with rnnx.no_grad():
            inferred = model(x, lengths=list(lengths), **options)
        state = [part.detach().requires_grad_() for part in flatten(inferred[1])]
        outputs = model(x, (tuple(state),), lengths=list(lengths), **options)
        return [*map(array, flatten([inferred, outputs])), *gradients(outputs, [x, *state, *model.parameters()])]


@functools.cache
def loops_of(cell, *sizes):
    """The forward and the backward loop of a training step."""
    with rnnx.use("numpy") as device, mock.patch.object(device, "run_loop", wraps=device.run_loop) as spy:
        x = rnnx.tensor(normal(2, 2, INPUTS), requires_grad=True)
        nn.Sequencer(CELLS[cell](*sizes))(x)[0].sum().backward()
    return [call.args[0] for call in spy.call_args_list]


def resident_plans(device, loop):
    """Best first."""
    plans = gpu_loop.ranked(LoopSpec(device, loop, FLOAT32))
    return [plan for name, plan in plans.items() if name.startswith("register-resident")]


def programs(plan):
    """The name and the whole text of each of a plan's kernels."""
    with mock.patch.object(plan.device, "build") as build, mock.patch.object(plan.device, "_kernels", {}):
        plan.build()
    return [call.args[:2] for call in build.call_args_list if call.args[0].startswith("gpu_resident")]
