"""Cells that write to a memory of their own."""

import rnnx
from rnnx import nn
from rnnx.nn import functional as F


class NTM(nn.Cell):
    """Graves et al., 2014, with one head. It addresses by content, interpolates, shifts and sharpens."""

    def __init__(self, inputs, hidden, slots, width):
        super().__init__(state_size=(hidden, width, slots, (slots, width)))
        self.sizes = [width, width, width, 3, 1, 1, 1]
        self.controller, self.head = nn.GRUCell(inputs + width, hidden), nn.Linear(hidden, sum(self.sizes))
        self.start = nn.Parameter(rnnx.randn(slots, width))

    def forward(self, x, state):
        h, read, before, written = state
        h, memory = self.controller(rnnx.cat([x, read], dim=1), h), self.start + written
        key, erase, add, shift, strength, gate, sharpness = rnnx.split(self.head(h), self.sizes, dim=1)
        content = F.softmax(F.softplus(strength) * F.cosine_similarity(memory, key.unsqueeze(1), dim=-1), dim=1)
        w, shift = gate.sigmoid() * content + (1 - gate.sigmoid()) * before, shift.softmax(1)
        w = sum(shift[:, [k]] * rnnx.roll(w, k - 1, dims=1) for k in range(3))
        w = w ** (1 + F.softplus(sharpness))
        w = w / w.sum(dim=1, keepdim=True)
        memory = memory * (1 - w[:, :, None] * erase.sigmoid()[:, None]) + w[:, :, None] * add.tanh()[:, None]
        return h, rnnx.matmul(w.unsqueeze(1), memory).squeeze(1), w, memory - self.start


class StackRNN(nn.Cell):
    """Joulin and Mikolov, 2015. Its stack is a mixture of a push, a pop and neither."""

    def __init__(self, inputs, hidden, depth, width):
        super().__init__(state_size=(hidden, (depth, width)))
        self.rnn = nn.Linear(inputs + hidden + 2 * width, hidden)
        self.action, self.value = nn.Linear(hidden, 3), nn.Linear(hidden, width)

    def forward(self, x, state):
        h, stack = state
        h = self.rnn(rnnx.cat([x, h, stack[:, :2].reshape(len(x), -1)], 1)).sigmoid()
        pushed = rnnx.cat([self.value(h).sigmoid().unsqueeze(1), stack[:, :-1]], 1)
        popped = rnnx.cat([stack[:, 1:], x.new_zeros(len(x), 1, stack.size(2))], 1)
        return h, rnnx.einsum("ba,badw->bdw", self.action(h).softmax(-1), rnnx.stack([pushed, popped, stack], 1))


class NeuralStack(nn.Cell):
    """Grefenstette et al., 2015, of a fixed depth. A pop uses up strengths from the top, which is the last place."""

    def __init__(self, inputs, width, depth):
        super().__init__(state_size=(width, depth, (depth, width)))
        self.value, self.actions = nn.Linear(inputs + width, width), nn.Linear(inputs + width, 2)

    @staticmethod
    def above(strengths):
        return strengths.flip(1).cumsum(1).flip(1) - strengths

    def forward(self, x, state):
        read, strengths, values = state
        both = rnnx.cat([x, read], -1)
        push, pop = (self.actions(both).sigmoid() * rnnx.tensor([1.0, 0.3], device=x.device)).split(1, dim=-1)
        strengths = rnnx.cat([F.relu(strengths - F.relu(pop - self.above(strengths)))[:, 1:], push], 1)
        values = rnnx.cat([values[:, 1:], self.value(both).tanh()[:, None]], 1)
        weights = rnnx.min(strengths, F.relu(1 - self.above(strengths)))
        return (weights.unsqueeze(-1) * values).sum(1), strengths, values


class RelationalMemory(nn.Cell):
    """Santoro et al., 2018. The slots attend to each other and to the input."""

    def __init__(self, inputs, slots, heads, size):
        width = heads * size
        super().__init__(state_size=((slots, width),))
        self.heads, self.start = heads, nn.Parameter(rnnx.eye(slots, width))
        self.embed, self.qkv, self.norm = nn.Linear(inputs, width), nn.Linear(width, 3 * width), nn.LayerNorm(width)
        self.mlp = nn.Sequential(nn.Linear(width, width), nn.GELU(), nn.Linear(width, width))
        self.input_gates, self.memory_gates = nn.Linear(width, 2 * width), nn.Linear(width, 2 * width)

    def forward(self, x, state):
        memory, x = state[0] + self.start, self.embed(x).unsqueeze(1)
        qkv = self.qkv(rnnx.cat([memory, x], dim=1))
        q, k, v = qkv.view(*qkv.shape[:2], self.heads, -1).permute(0, 2, 1, 3).chunk(3, dim=-1)
        weights = F.softmax(q[:, :, :-1] @ k.transpose(2, 3) * k.size(-1) ** -0.5, dim=-1)
        new = self.norm(memory + (weights @ v).permute(0, 2, 1, 3).reshape_as(memory))
        i, f = (self.input_gates(x) + self.memory_gates(memory.tanh())).sigmoid().chunk(2, dim=2)
        return (i * rnnx.tanh(new + self.mlp(new)) + f * memory - self.start,)
