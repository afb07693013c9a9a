"""Decoders that read a `memory` of (batch, source, hidden), of which `padding` marks what is not there."""

import math

import rnnx
from rnnx import nn
from rnnx.nn import functional as F


class Luong(nn.Cell):
    """Luong et al., 2015, with the general score and input feeding. Its memory is set on the cell."""

    def __init__(self, inputs, hidden):
        super().__init__(state_size=(hidden, hidden, hidden))
        self.lstm = nn.LSTMCell(inputs + hidden, hidden)
        self.wa, self.wc = nn.Linear(hidden, hidden, bias=False), nn.Linear(2 * hidden, hidden, bias=False)

    def forward(self, x, state):
        fed, h, c = state
        h, c = self.lstm(rnnx.cat((x, fed), dim=1), (h, c))
        scores = rnnx.bmm(self.wa(h).unsqueeze(1), self.memory.transpose(1, 2))
        weights = F.softmax(scores.masked_fill(self.padding.unsqueeze(1), float("-inf")), dim=2)
        return rnnx.tanh(self.wc(rnnx.cat((weights.bmm(self.memory).squeeze(1), h), dim=1))), h, c


class CrossAttention(nn.Cell):
    """Chen et al., 2018: RNMT+ attends with several heads, by scaled dot products."""

    def __init__(self, inputs, hidden, heads):
        super().__init__(state_size=(hidden, hidden), output_size=hidden)
        self.heads, self.gru = heads, nn.GRUCell(inputs + hidden, hidden)
        self.q, self.k, self.v, self.out = (nn.Linear(hidden, hidden) for _ in range(4))

    def split(self, v):
        return v.view(v.size(0), -1, self.heads, v.size(-1) // self.heads).permute(0, 2, 1, 3)

    def forward(self, x, state, context):
        h = self.gru(rnnx.cat([x, state[1]], -1), state[0])
        q, k, v = self.split(self.q(h)), self.split(self.k(context["memory"])), self.split(self.v(context["memory"]))
        scores = (q @ k.transpose(-2, -1) / math.sqrt(q.size(-1))).masked_fill(context["padding"][:, None, None], -1e9)
        seen = self.out((scores.softmax(dim=-1) @ v).transpose(1, 2).contiguous().view(x.size(0), -1))
        return h + seen, (h, seen)


class LocationAware(nn.Cell):
    """Chorowski et al., 2015, as Tacotron 2 has it: filters run over the last weights, and over their sum so far."""

    def __init__(self, inputs, hidden, source, kernel=5):
        super().__init__(state_size=(hidden, source, source))
        self.kernel, self.gru = kernel, nn.GRUCell(inputs + hidden, hidden)
        self.filters = nn.Linear(2 * kernel, hidden, bias=False)
        self.key, self.query = nn.Linear(hidden, hidden), nn.Linear(hidden, hidden, bias=False)
        self.score = nn.Parameter(rnnx.randn(hidden) / hidden**0.5)

    def forward(self, x, state, context):
        h, weights, coverage = state
        padded = F.pad(rnnx.stack([weights, coverage], dim=1), (self.kernel // 2, self.kernel // 2))
        windows = rnnx.cat([padded[:, :, k : k + weights.size(1)] for k in range(self.kernel)], dim=1)
        energy = self.query(h).unsqueeze(1) + self.key(context["memory"]) + self.filters(windows.transpose(1, 2))
        weights = rnnx.where(context["padding"], -math.inf, energy.tanh() @ self.score).softmax(1)
        seen = (weights.unsqueeze(2) * context["memory"]).sum(1)
        return self.gru(rnnx.cat([x, seen], 1), h), weights, coverage + weights


class GravesWindow(nn.Cell):
    """Graves, 2013. A mixture of Gaussians slides along the text."""

    def __init__(self, inputs, hidden, mixtures):
        super().__init__(state_size=(hidden, hidden, hidden, mixtures))
        self.lstm, self.window = nn.LSTMCell(inputs + hidden, hidden), nn.Linear(hidden, 3 * mixtures)

    def forward(self, x, state, context):
        seen, h, c, kappa = state
        h, c = self.lstm(rnnx.cat([x, seen], dim=-1), (h, c))
        alpha, beta, advance = self.window(h).exp().chunk(3, dim=-1)
        kappa = kappa + 0.5 * advance
        places = rnnx.arange(context["memory"].shape[1], dtype=x.dtype, device=x.device)
        phi = (alpha[..., None] * rnnx.exp(-beta[..., None] * (kappa[..., None] - places).pow(2))).sum(dim=1)
        return rnnx.matmul((phi * ~context["padding"]).unsqueeze(1), context["memory"])[:, 0], h, c, kappa


class Monotonic(nn.Cell):
    """Raffel et al., 2017: where attention that only moves forward is expected to stop."""

    def __init__(self, inputs, hidden, source):
        super().__init__(state_size=(hidden, source))
        self.gru, self.query = nn.GRUCell(inputs + hidden, hidden), nn.Linear(hidden, hidden)
        self.offset = nn.Parameter(rnnx.tensor(-2.0))

    def forward(self, x, state, context):
        h, before = state
        before = before + F.pad(1 - before.sum(1, keepdim=True), (0, before.size(1) - 1))  # the rest starts again
        energy = rnnx.einsum("bd,bsd->bs", self.query(h), context["memory"]) / h.size(1) + self.offset
        stop = energy.sigmoid() * context["padding"].logical_not().type_as(energy)
        passed = rnnx.cumsum(F.pad(rnnx.log1p(-stop)[:, :-1], (1, 0)), dim=1).exp()
        weights = stop * passed * rnnx.cumsum(before / passed.clamp_min(1e-10), dim=1)
        return self.gru(rnnx.cat([x, rnnx.einsum("bs,bsd->bd", weights, context["memory"])], 1), h), weights
