"""Cells whose state is a matrix: linear attention, and weights that change at each step."""

import math

import rnnx
from rnnx import nn
from rnnx.nn import functional as F


class LinearAttention(nn.Cell):
    """Katharopoulos et al., 2020."""

    def __init__(self, inputs, heads, size):
        super().__init__(state_size=((heads, size, size), (heads, size)), output_size=heads * size)
        self.qkv = nn.Linear(inputs, 3 * heads * size)

    def forward(self, x, state):
        s, z = state
        q, k, v = (part.reshape(z.shape) for part in self.qkv(x).chunk(3, dim=-1))
        q, k = F.elu(q) + 1, F.elu(k) + 1
        s, z = s + k.unsqueeze(-1) * v.unsqueeze(-2), z + k
        y = rnnx.einsum("...k,...kv->...v", q, s) / (rnnx.einsum("bhk,bhk->bh", q, z).unsqueeze(-1) + 1e-6)
        return y.flatten(1), (s, z)


class GLA(nn.Cell):
    """Yang et al., 2024. Keys are half as long as values, and each of a key's features has a forget gate."""

    def __init__(self, inputs, heads, size):
        keys, values = heads * (size // 2), heads * size
        super().__init__(state_size=((heads, size // 2, size),), output_size=inputs)
        self.q, self.k = nn.Linear(inputs, keys, bias=False), nn.Linear(inputs, keys, bias=False)
        self.v, self.r = nn.Linear(inputs, values, bias=False), nn.Linear(inputs, values)
        self.forget = nn.Sequential(nn.Linear(inputs, 3, bias=False), nn.Linear(3, keys))
        self.norm, self.out = nn.LayerNorm(size), nn.Linear(values, inputs, bias=False)

    def forward(self, x, state):
        (s,) = state
        q, k, v, g = (f(x).view(len(x), s.shape[1], 1, -1) for f in (self.q, self.k, self.v, self.forget))
        s = rnnx.exp(F.logsigmoid(g) / 16).mT * s + rnnx.matmul(k.mT, v)
        return self.out(F.silu(self.r(x)) * self.norm(q @ s).view(len(x), -1)), (s,)


class RetNet(nn.Cell):
    """Sun et al., 2023. Queries and keys turn, in pairs of features, by an angle that grows with the position."""

    def __init__(self, inputs, heads, size):
        super().__init__(state_size=((heads, size, size), 1), output_size=heads * size)
        self.qkvg = nn.Linear(inputs, 4 * heads * size, bias=False)
        self.norm = nn.GroupNorm(heads, heads * size, eps=1e-2)
        self.register_buffer("decay", 1 - 2 ** (-5.0 - rnnx.arange(heads)))
        self.register_buffer("theta", (10000 ** -rnnx.linspace(0, 1, size // 2)).repeat_interleave(2))

    @staticmethod
    def turned(v, angle):
        across = rnnx.stack((-v[..., 1::2], v[..., ::2]), dim=-1).flatten(-2)
        return v * angle.cos() + across * angle.sin()

    def forward(self, x, state):
        s, position = state
        q, k, v, g = self.qkvg(x).view(-1, 4, *s.shape[1:3]).unbind(dim=1)
        angle = (position * self.theta).unsqueeze(1)
        q, k = self.turned(q, angle), self.turned(k, angle)
        s = self.decay.view(1, -1, 1, 1) * s + k[..., :, None] * v[..., None, :]
        y = (q.unsqueeze(-1) * s).sum(dim=-2)
        return F.silu(g.flatten(1)) * self.norm(y.flatten(1)), (s, position + 1)


class RWKV6(nn.Cell):
    """Peng et al., 2024: Finch's time mixing. The input decides how much of the last one each projection sees."""

    def __init__(self, width, heads, rank=3):
        size = width // heads
        super().__init__(state_size=(width, (heads, size, size)), output_size=width)
        self.mix_x, self.mix = nn.Parameter(rnnx.rand(width)), nn.Parameter(rnnx.rand(5, width))
        self.down = nn.Parameter(rnnx.randn(width, 5 * rank) / width**0.5)
        self.up = nn.Parameter(rnnx.randn(5, rank, width) / 10)
        self.decay = nn.Sequential(nn.Linear(width, rank, bias=False), nn.Tanh(), nn.Linear(rank, width))
        self.bonus = nn.Parameter(rnnx.rand(heads, size, 1))
        self.r, self.k, self.v, self.g, self.out = (nn.Linear(width, width, bias=False) for _ in range(5))
        self.norm = nn.GroupNorm(heads, width, eps=1e-2)

    def forward(self, x, state):
        last, s = state
        batch, heads, size, _ = s.shape
        change = last - x
        low = rnnx.tanh((x + change * self.mix_x) @ self.down).view(batch, 5, -1)
        mixed = x[:, None] + change[:, None] * (self.mix + rnnx.einsum("bfr,frd->bfd", low, self.up))
        xw, xk, xv, xr, xg = mixed.unbind(1)
        w = rnnx.exp(-rnnx.exp(self.decay(xw))).view(batch, heads, size, 1)
        kv = self.k(xk).view(batch, heads, size, 1) @ self.v(xv).view(batch, heads, 1, size)
        y = self.r(xr).view(batch, heads, 1, size) @ (self.bonus * kv + s)
        return self.out(self.norm(y.view(batch, -1)) * F.silu(self.g(xg))), (x, kv + w * s)


class RWKV7(nn.Cell):
    """Peng et al., 2025: Goose's time mixing. The state is multiplied by a diagonal plus a matrix of rank one."""

    def __init__(self, width, heads, rank=3):
        size = width // heads
        super().__init__(state_size=(width, (heads, size, size)), output_size=width)
        self.mix = nn.Parameter(rnnx.rand(6, width))
        self.r, self.k, self.v, self.out = (nn.Linear(width, width, bias=False) for _ in range(4))
        self.w, self.a, self.g = (
            nn.Sequential(nn.Linear(width, rank, bias=False), between, nn.Linear(rank, width))
            for between in (nn.Tanh(), nn.Identity(), nn.Sigmoid())
        )
        self.removal, self.replacement = nn.Parameter(rnnx.ones(width)), nn.Parameter(rnnx.ones(width))
        self.bonus = nn.Parameter(rnnx.randn(heads, size) / 10)
        self.norm = nn.GroupNorm(heads, width, eps=1e-2)

    def forward(self, x, state):
        last, s = state
        shape = s.shape[:3]
        xr, xw, xk, xv, xa, xg = (rnnx.lerp(x, last, share) for share in self.mix)
        r, k, v, a = self.r(xr).view(shape), self.k(xk), self.v(xv).view(shape), self.a(xa).sigmoid()
        w = rnnx.exp(-math.exp(-0.5) * self.w(xw).sigmoid()).view(shape)
        removed = F.normalize((k * self.removal).view(shape), p=2.0, dim=-1)
        k = (k * (1 + (a - 1) * self.replacement)).view(shape)
        erase = removed.unsqueeze(-1) @ (removed * a.view(shape)).unsqueeze(-2)
        s = s * w.unsqueeze(-2) - s @ erase + v.unsqueeze(-1) @ k.unsqueeze(-2)
        y = self.norm((s @ r.unsqueeze(-1)).flatten(1)) + ((r * k * self.bonus).sum(-1, keepdim=True) * v).flatten(1)
        return self.out(y * self.g(xg)), (x, s)


class FastWeights(nn.Cell):
    """Ba et al., 2016. The state settles under a memory of its own recent values."""

    def __init__(self, inputs, hidden, settling=2):
        super().__init__(state_size=(hidden, (hidden, hidden)))
        self.wx, self.wh, self.norm = nn.Linear(inputs, hidden), nn.Linear(hidden, hidden), nn.LayerNorm(hidden)
        self.settling = settling

    def forward(self, x, state):
        h, a = state
        a = 0.95 * a + 0.5 * rnnx.bmm(h.unsqueeze(2), h.unsqueeze(1))
        drive = self.wx(x) + self.wh(h)
        h = rnnx.tanh(drive)
        for _ in range(self.settling):
            h = rnnx.tanh(self.norm(drive + rnnx.bmm(a, h.unsqueeze(2)).squeeze(2)))
        return h, a


class Backpropamine(nn.Cell):
    """Miconi et al., 2019. Each weight is a fixed part plus a Hebbian trace, whose rate the network sets."""

    def __init__(self, inputs, hidden):
        super().__init__(state_size=(hidden, (hidden, hidden)))
        self.wx, self.modulator = nn.Linear(inputs, hidden), nn.Linear(hidden, 1)
        self.w, self.alpha = (nn.Parameter(rnnx.randn(hidden, hidden) / hidden) for _ in range(2))

    def forward(self, x, state):
        before, trace = state
        h = rnnx.tanh(self.wx(x) + before.unsqueeze(1).bmm(self.w + rnnx.mul(self.alpha, trace)).squeeze(1))
        rate = rnnx.tanh(self.modulator(h)).unsqueeze(2)
        return h, rnnx.clamp(trace + rate * before.unsqueeze(2) * h.unsqueeze(1), min=-0.3, max=0.3)


class Titans(nn.Cell):
    """Behrouz et al., 2025, with a linear memory: a step of gradient descent, with momentum, for each token."""

    def __init__(self, inputs, size):
        super().__init__(state_size=((size, size), (size, size)), output_size=size)
        self.qkv, self.rates = nn.Linear(inputs, 3 * size), nn.Linear(inputs, 3)
        self.start = nn.Parameter(rnnx.randn(size, size) / size)

    def forward(self, x, state):
        learnt, surprise = state
        q, k, v = F.normalize(self.qkv(x).unflatten(-1, (3, -1)), dim=-1).unbind(1)
        forget, momentum, rate = self.rates(x).sigmoid()[:, :, None, None].unbind(1)
        error = rnnx.einsum("bij,bj->bi", self.start + learnt, k) - v
        surprise = momentum * surprise - rate * rnnx.einsum("bi,bj->bij", error, k)
        learnt = (1 - forget) * learnt + surprise
        return rnnx.einsum("bij,bj->bi", self.start + learnt, q), (learnt, surprise)
