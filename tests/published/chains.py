"""Inference along a chain, a step at a time."""

import rnnx
from rnnx import nn


class CRFForward(nn.Cell):
    """Lafferty et al., 2001: the forward algorithm, in logarithms."""

    def __init__(self, tags):
        super().__init__(state_size=tags)
        self.transitions = nn.Parameter(rnnx.randn(tags, tags))

    def forward(self, emissions, alpha):
        return rnnx.logsumexp(alpha.unsqueeze(2) + self.transitions + emissions.unsqueeze(1), dim=1)


class Viterbi(nn.Cell):
    """Viterbi, 1967. Its output is the best scores, and then the tags from which they came."""

    def __init__(self, tags):
        super().__init__(state_size=tags, output_size=2 * tags)
        self.transitions = nn.Parameter(rnnx.randn(tags, tags))

    def forward(self, emissions, score):
        best, pointers = rnnx.max(score[:, :, None] + self.transitions[None], dim=1)
        score = best + emissions
        return rnnx.cat([score, pointers.to(score.dtype)], dim=1), score


class InputOutputHMM(nn.Cell):
    """Bengio and Frasconi, 1995. The input chooses the matrix of transitions."""

    def __init__(self, inputs, states):
        super().__init__(state_size=states)
        self.moves, self.means = nn.Linear(inputs, states * states), nn.Parameter(rnnx.randn(states, inputs))

    def forward(self, x, log_belief):
        moves = self.moves(x).view(-1, len(self.means), len(self.means)).log_softmax(2)
        likelihood = -0.5 * (x[:, None] - self.means).square().mean(-1)
        return ((log_belief[:, :, None] + moves).logsumexp(1) + likelihood).log_softmax(1)


class Kalman(nn.Cell):
    """Kalman, 1960, taking one measurement at a time. A shared matrix stands on either side of the covariance."""

    def __init__(self, measurements, size):
        super().__init__(state_size=(size, (size, size)))
        self.f = nn.Parameter(0.9 * rnnx.eye(size) + 0.1 * rnnx.randn(size, size) / size**0.5)
        self.h = nn.Parameter(rnnx.randn(measurements, size) / size**0.5)
        self.log_q, self.log_r = nn.Parameter(rnnx.zeros(size)), nn.Parameter(rnnx.zeros(measurements))

    def forward(self, z, state):
        mean, p = state
        mean, p = mean @ self.f.t(), self.f @ p @ self.f.T + rnnx.diag(self.log_q.exp())
        for k, h in enumerate(self.h):
            ph = p @ h
            gain = ph / (ph @ h + self.log_r[k].exp()).unsqueeze(-1)
            mean = mean + gain * (z[:, k] - mean @ h).unsqueeze(-1)
            p = p - gain.unsqueeze(-1) @ ph.unsqueeze(-2)
        return mean, (p + p.transpose(-1, -2)) / 2
