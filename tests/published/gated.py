"""Descendants of the LSTM, whose gates have a structure."""

import rnnx
from rnnx import nn
from rnnx.nn import functional as F


class SLSTMHeads(nn.Cell):
    """Beck et al., 2024. Its recurrent weights are block-diagonal: a head sees only itself."""

    def __init__(self, inputs, heads, size):
        super().__init__(state_size=((heads, size),) * 4, output_size=heads * size)
        self.wx, self.norm = nn.Linear(inputs, 4 * heads * size), nn.GroupNorm(heads, heads * size, eps=1e-2)
        self.r = nn.Parameter(rnnx.randn(heads, size, 4 * size) / size**0.5)

    def forward(self, x, state):
        h, c, n, m = state
        i, f, z, o = (self.wx(x).view(*h.shape[:2], -1) + rnnx.einsum("bhi,hio->bho", h, self.r)).chunk(4, dim=-1)
        f = m + F.logsigmoid(f)
        m = rnnx.max(f, i)
        i, f = rnnx.exp(i - m), rnnx.exp(f - m)
        c, n = f * c + i * rnnx.tanh(z), f * n + i
        h = rnnx.sigmoid(o) * c / n
        return self.norm(h.flatten(1)), (h, c, n, m)


class ONLSTM(nn.Cell):
    """Shen et al., 2019. Master gates order the neurons, in chunks."""

    def __init__(self, inputs, levels, chunk):
        hidden = levels * chunk
        super().__init__(state_size=(hidden, hidden))
        self.chunk, self.sizes = chunk, [levels, levels, hidden, hidden, hidden, hidden]
        self.gates = nn.Linear(inputs + hidden, sum(self.sizes))

    def cumax(self, logits):
        return rnnx.cumsum(F.softmax(logits, dim=-1), dim=-1).repeat_interleave(self.chunk, dim=-1)

    def forward(self, x, state):
        h, c = state
        master_f, master_i, f, i, o, g = self.gates(rnnx.cat([x, h], dim=-1)).split(self.sizes, dim=-1)
        master_f, master_i = self.cumax(master_f), 1 - self.cumax(master_i)
        both = master_f * master_i
        c = (f.sigmoid() * both + master_f - both) * c + (i.sigmoid() * both + master_i - both) * g.tanh()
        return o.sigmoid() * c.tanh(), c


class Mogrifier(nn.Cell):
    """Melis et al., 2020. The input and the state gate each other in turns."""

    def __init__(self, inputs, hidden, rounds=5):
        super().__init__(state_size=(hidden, hidden))
        sizes = [(inputs, hidden) if turn % 2 else (hidden, inputs) for turn in range(rounds)]
        self.turns, self.lstm = nn.ModuleList([nn.Linear(*size) for size in sizes]), nn.LSTMCell(inputs, hidden)

    def forward(self, x, state):
        h, c = state
        for turn, gate in enumerate(self.turns):
            if turn % 2:
                h = 2 * gate(x).sigmoid() * h
            else:
                x = 2 * gate(h).sigmoid() * x
        return self.lstm(x, (h, c))


class Highway(nn.Cell):
    """Zilly et al., 2017. At a depth of ten it has over 40 parameters."""

    def __init__(self, inputs, hidden, depth=10):
        super().__init__(state_size=hidden)
        self.wx = nn.Linear(inputs, 2 * hidden, bias=False)
        self.values = nn.ModuleList([nn.Linear(hidden, hidden) for _ in range(depth)])
        self.gates = nn.ModuleList([nn.Linear(hidden, hidden) for _ in range(depth)])

    def forward(self, x, s):
        given = self.wx(x).chunk(2, -1)
        for value, gate in zip(self.values, self.gates, strict=True):
            t = rnnx.sigmoid(gate(s) + given[1] - 2)
            s, given = t * rnnx.tanh(value(s) + given[0]) + (1 - t) * s, (0, 0)
        return s


class EUNN(nn.Cell):
    """Jing et al., 2017, in real numbers. Rotations of pairs, between fixed shuffles, make an orthogonal matrix."""

    def __init__(self, inputs, hidden, layers=3):
        super().__init__(state_size=hidden)
        self.wx, self.bias = nn.Linear(inputs, hidden), nn.Parameter(rnnx.zeros(hidden))
        self.angles = nn.Parameter(rnnx.randn(layers, hidden // 2))
        self.partners = [unit ^ 1 for unit in range(hidden)]
        self.register_buffer("shuffle", rnnx.randperm(hidden))

    def forward(self, x, h):
        for angle in self.angles:
            sines = rnnx.stack([-angle.sin(), angle.sin()], dim=1).view(-1)
            h = (h * angle.cos().repeat_interleave(2) + h[:, self.partners] * sines).index_select(1, self.shuffle)
        z = h + self.wx(x)
        return rnnx.sign(z) * F.relu(z.abs() + self.bias)


class SkipGRU(nn.Cell):
    """Campos et al., 2018. It rounds its wish to update, and passes the gradient straight through."""

    def __init__(self, inputs, hidden):
        super().__init__(state_size=(hidden, 1))
        self.gru, self.wish = nn.GRUCell(inputs, hidden), nn.Linear(hidden, 1)

    def forward(self, x, state):
        h, reluctance = state
        wish = 1 - reluctance
        update = wish + (wish.round() - wish).detach()
        h = update * self.gru(x, h) + (1 - update) * h
        more = self.wish(h).sigmoid()
        return h, 1 - (update * more + (1 - update) * (wish + rnnx.minimum(more, 1 - wish)))
