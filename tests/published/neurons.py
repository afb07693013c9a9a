"""Models of neurons: differential equations, taken in small steps."""

import rnnx
from rnnx import nn
from rnnx.nn import functional as F


class Synapses(nn.Module):
    def __init__(self, sources, units):
        super().__init__()
        self.mu = nn.Parameter(0.3 + 0.5 * rnnx.rand(sources, units))
        self.sigma = nn.Parameter(3 + 5 * rnnx.rand(sources, units))
        self.weight = nn.Parameter(rnnx.rand(sources, units) - 2)
        self.reversal = nn.Parameter(rnnx.randn(sources, units).sign())

    def forward(self, v):
        conductance = F.softplus(self.weight) * rnnx.sigmoid((rnnx.unsqueeze(v, -1) - self.mu) * self.sigma)
        return rnnx.sum(conductance * self.reversal, dim=1), rnnx.sum(conductance, dim=1)


class LTC(nn.Cell):
    """Hasani et al., 2021. Every synapse has a sigmoid of its own, and a step is six of a semi-implicit solver."""

    def __init__(self, inputs, units, unfolds=6):
        super().__init__(state_size=units)
        self.sensory, self.inner, self.unfolds = Synapses(inputs, units), Synapses(units, units), unfolds
        self.capacitance, self.leak, self.rest = (nn.Parameter(rnnx.rand(units)) for _ in range(3))

    def forward(self, x, v):
        sensed, opened = self.sensory(x)
        inertia, leak = F.softplus(self.capacitance) * self.unfolds, F.softplus(self.leak)
        for _ in range(self.unfolds):
            drive, conductance = self.inner(v)
            v = (inertia * v + leak * self.rest + drive + sensed) / (inertia + leak + conductance + opened + 1e-8)
        return v


class Triangle(rnnx.autograd.Function):
    """A step, whose slope is taken to be a triangle around the threshold."""

    @staticmethod
    def forward(ctx, v, threshold, damping):
        scaled = (v - threshold) / threshold
        ctx.save_for_backward(scaled, threshold)
        ctx.damping = damping
        return scaled.gt(0).float()

    @staticmethod
    def backward(ctx, grad_output):
        scaled, threshold = ctx.saved_tensors
        grad = grad_output.clone() * ctx.damping * rnnx.clamp(1 - scaled.abs(), min=0) / threshold
        return grad, -grad * (1 + scaled), None


class ALIF(nn.Cell):
    """Bellec et al., 2020. A spike raises the threshold for a while, and silences the neuron for two steps."""

    def __init__(self, inputs, units):
        super().__init__(state_size=(units,) * 4)
        self.wx = nn.Linear(inputs, units)
        self.wh = nn.Parameter(rnnx.randn(units, units) / units**0.5)
        self.log_tau = nn.Parameter(2 + rnnx.rand(units))

    def forward(self, x, state):
        z, v, adaptation, silence = state
        others = self.wh * (1 - rnnx.eye(len(self.wh), device=x.device))
        adaptation = rnnx.exp(-1 / self.log_tau.exp()) * adaptation + z
        v = 0.9 * v + self.wx(x) + F.linear(z, others) - 0.4 * z
        z = rnnx.where(silence > 0.5, rnnx.zeros_like(z), Triangle.apply(v, 0.4 + 0.1 * adaptation, 0.3))
        return z, v, adaptation, (silence + 3 * z - 1).clamp(0, 2).detach()


class Current(nn.Module):
    def __init__(self, units):
        super().__init__()
        self.rate, self.scale, self.jump = (nn.Parameter(rnnx.randn(units) / 2) for _ in range(3))

    def forward(self, current, firing):
        return current * (1 - self.rate.sigmoid()) + (self.jump + self.scale.tanh() * current) * firing


class GLIFR(nn.Cell):
    """Winston et al., 2023. With thirteen after-spike currents it has over 40 small parameters."""

    def __init__(self, inputs, units, currents=13):
        super().__init__(state_size=(units, units, (currents, units)))
        self.wx, self.wh = nn.Linear(inputs, units), nn.Linear(units, units, bias=False)
        self.currents = nn.ModuleList([Current(units) for _ in range(currents)])
        self.threshold, self.leak = nn.Parameter(rnnx.zeros(units)), nn.Parameter(rnnx.zeros(units))

    def forward(self, x, state):
        firing, v, currents = state
        currents = rnnx.stack([update(currents[:, k], firing) for k, update in enumerate(self.currents)], dim=1)
        v = rnnx.lerp(v, self.wx(x) + self.wh(firing) + currents.mean(1), self.leak.sigmoid()) - firing * v
        return rnnx.sigmoid(v - self.threshold), v, currents


class Kuramoto(nn.Cell):
    """Kuramoto, 1975. Every oscillator pulls on every other, by the sine of the difference of their phases."""

    def __init__(self, inputs, units):
        super().__init__(state_size=units, output_size=2 * units)
        self.frequency, self.coupling = nn.Linear(inputs, units), nn.Parameter(rnnx.randn(units, units))

    def forward(self, x, phase):
        pull = (self.coupling * rnnx.sin(phase.unsqueeze(1) - phase.unsqueeze(2))).mean(dim=2)
        phase = phase + self.frequency(x) + pull
        return rnnx.cat([phase.cos(), phase.sin()], dim=-1), phase
