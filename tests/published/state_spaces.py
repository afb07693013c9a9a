"""State-space models and other linear recurrences."""

import math

import rnnx
from rnnx import nn
from rnnx.nn import functional as F


class MambaBlock(nn.Cell):
    """Gu and Dao, 2023: the whole block, whose short convolution has a window of past inputs for its state."""

    def __init__(self, inputs, channels, size, kernel=4, rank=2):
        super().__init__(state_size=((channels, kernel), (channels, size)), output_size=inputs)
        self.sizes = [rank, size, size]
        self.expand = nn.Linear(inputs, 2 * channels, bias=False)
        self.taps = nn.Parameter(rnnx.randn(channels, kernel) / kernel)
        self.select = nn.Linear(channels, rank + 2 * size, bias=False)
        self.duration = nn.Linear(rank, channels)
        self.log_a = nn.Parameter(rnnx.log(rnnx.arange(1, size + 1).float()).repeat(channels, 1))
        self.skip = nn.Parameter(rnnx.ones(channels))
        self.out = nn.Linear(channels, inputs, bias=False)

    def forward(self, x, state):
        window, h = state
        u, z = self.expand(x).chunk(2, dim=-1)
        window = rnnx.cat([window[:, :, 1:], u.unsqueeze(-1)], dim=-1)
        u = F.silu(rnnx.sum(window * self.taps, dim=-1))
        dt, b, c = rnnx.split(self.select(u), self.sizes, dim=-1)
        dt = F.softplus(self.duration(dt))
        decay = rnnx.exp(rnnx.einsum("bd,dn->bdn", dt, -rnnx.exp(self.log_a)))
        h = decay * h + rnnx.einsum("bd,bn,bd->bdn", dt, b, u)
        y = rnnx.bmm(h, c.unsqueeze(-1)).squeeze(-1) + self.skip * u
        return self.out(y * F.silu(z)), (window, h)


class Mamba2(nn.Cell):
    """Dao and Gu, 2024. A head has one rate of decay, and heads share B and C in groups."""

    def __init__(self, inputs, heads, width, size, groups=2):
        inner = heads * width
        super().__init__(state_size=((heads, width, size),), output_size=inputs)
        self.groups, self.sizes = groups, [inner, inner, groups * size, groups * size, heads]
        self.project = nn.Linear(inputs, sum(self.sizes))
        self.log_a = nn.Parameter(rnnx.rand(heads))
        self.skip = nn.Parameter(rnnx.ones(heads))
        self.norm = nn.RMSNorm(inner, eps=1e-5)
        self.out = nn.Linear(inner, inputs, bias=False)

    def forward(self, x, state):
        (h,) = state
        batch, heads, width, size = h.size()
        z, u, b, c, dt = self.project(x).split(self.sizes, dim=-1)
        u, dt = F.silu(u).view(batch, heads, width), F.softplus(dt)
        b, c = (v.view(batch, self.groups, size).repeat_interleave(heads // self.groups, dim=1) for v in (b, c))
        h = h * rnnx.exp(-dt * self.log_a.exp())[..., None, None] + rnnx.einsum("bh,bhp,bhn->bhpn", dt, u, b)
        y = rnnx.einsum("bhpn,bhn->bhp", h, c) + self.skip.unsqueeze(-1) * u
        return self.out(self.norm(y.reshape(batch, -1) * F.silu(z))), (h,)


class S4D(nn.Cell):
    """Gu et al., 2022. Each channel has complex modes, whose two parts are the state's last axis."""

    def __init__(self, channels, modes):
        super().__init__(state_size=((channels, modes, 2),), output_size=channels)
        self.log_dt = nn.Parameter(-1 - 2 * rnnx.rand(channels, 1))
        self.log_damping = nn.Parameter(rnnx.full((channels, modes), math.log(0.5)))
        self.frequency = nn.Parameter(math.pi * rnnx.arange(modes).repeat(channels, 1))
        self.c = nn.Parameter(rnnx.randn(channels, modes, 2))
        self.mix = nn.Linear(channels, 2 * channels)

    def forward(self, x, state):
        re, im = state[0][..., 0], state[0][..., 1]
        dt = self.log_dt.exp()
        radius, angle = rnnx.exp(-dt * self.log_damping.exp()), dt * self.frequency
        cos, sin = radius * rnnx.cos(angle), radius * rnnx.sin(angle)
        h = rnnx.stack([cos * re - sin * im + dt * x.unsqueeze(2), sin * re + cos * im], dim=-1)
        return F.glu(self.mix(F.gelu(2 * (h * self.c).sum(dim=(2, 3)) + x)), dim=-1), (h,)


class RGLRU(nn.Cell):
    """De et al., 2024: Griffin's recurrence. Its gates' weights are block-diagonal."""

    def __init__(self, width, blocks):
        super().__init__(state_size=width)
        self.gates = nn.Parameter(rnnx.randn(2, blocks, width // blocks, width // blocks) * (blocks / width) ** 0.5)
        self.rate = nn.Parameter(rnnx.randn(width) - 2)

    def forward(self, x, h):
        blocks = x.view(x.size(0), self.gates.size(1), -1)
        r, i = (rnnx.einsum("bhi,hij->bhj", blocks, w).flatten(1).sigmoid() for w in self.gates)
        log_a = -8 * r * F.softplus(self.rate)
        return log_a.exp() * h + rnnx.sqrt(-rnnx.expm1(2 * log_a)) * i * x


class LMU(nn.Cell):
    """Voelker et al., 2019. Fixed matrices, on the left, keep Legendre coefficients of several signals."""

    def __init__(self, inputs, hidden, order, signals=3):
        super().__init__(state_size=(hidden, (order, signals)))
        n = rnnx.arange(order).float()
        scale = (2 * n + 1).unsqueeze(1) / order**2
        signs = rnnx.where(n[:, None] < n, -1.0, 1 - 2 * ((n[:, None] - n + 1) % 2))
        self.register_buffer("a", rnnx.eye(order) + scale * signs)
        self.register_buffer("b", scale * (1 - 2 * (n[:, None] % 2)))
        self.encode = nn.Linear(inputs + hidden + order * signals, signals, bias=False)
        self.update = nn.Linear(inputs + hidden + order * signals, hidden)

    def forward(self, x, state):
        h, m = state
        u = self.encode(rnnx.cat([x, h, m.flatten(1)], 1))
        m = self.a @ m + self.b @ u.unsqueeze(1)
        return rnnx.tanh(self.update(rnnx.cat([x, h, m.flatten(1)], 1))), m
