"""Complex numbers inside a fused cell, against PyTorch's own loop."""

import math

import pytest

from rnnx import explain
from rnnx.interop import fuse, scan
from tests.helpers import assert_close
from tests.interop.torch.common import (
    BATCH,
    HIDDEN,
    INPUTS,
    STEPS,
    F,
    Written,
    assert_same,
    check,
    flags,
    leaf,
    nn,
    torch,
)

# z and u are complex (batch, 3), and r is real. The parameters w (3,) and m (3, 3) are complex, and so is the scalar s.
EXPRESSIONS = """
z * u + w * z - u / w + z / u + r / z + z / r + r * w + (r + w) + (w - r) + s * z + z / s + w / z
1j * r + (2 - 1j) * z + z / 2j + (1 + 1j) / z + (3 - z) + (1j - r) + (r + 2j) + z * 2 + r / 1j
torch.add(z, u, alpha=2j) + z.sub(r, alpha=3) + torch.rsub(z, u) + z.addcmul(u, r, value=2) + z.addcdiv(r, u) - z
torch.lerp(z, u, 0.3) + z.square() + z.reciprocal() + z.rsqrt() + z * (r > 0) + z.prod(1, keepdim=True)
z.exp() + z.expm1() + z.log() + z.sqrt() + (-z).sqrt() + z.tanh() + z.sigmoid() + (90 * z.real + 1j * r).sigmoid()
z.sin() + z.cos() + z.sinh() + z.cosh() + (z / 2).tan() + (200 * z.real + 1j * r).tanh()
z**2 + z**-3 + z**0 + z**0.5 + z**u + 2**z + z**r + w**r + (1 + 1j) ** r + r.abs() ** 1j + (0 * z.detach()) ** 1.5
z.abs() + z.angle() + z.sgn() + (0 * z).abs() + (0 * z).sgn() + r.angle() + z.real * z.imag + r.real + r.conj()
(1e30 * z) / (1e30 * u) + (1e30 * z).abs() / 1e30 + (1e-30 * z).sgn()
z.conj() * u + w.conj() * z + z.conj().resolve_conj() + z.conj_physical() + z @ m.H + z @ m.mH + w.conj().imag * r
torch.polar(r.abs(), z.real) + torch.complex(r, z.imag) + torch.complex(r, w.real) + torch.polar(w.abs(), r)
r.to(torch.complex64) @ m + r.cfloat() + r.type_as(z) * u + z.to(torch.complex64) + (z * (r > 0)).bool()
z @ m + (m @ z[..., None])[..., 0] + F.linear(z, m, w) + torch.addmm(u, z, m, beta=2, alpha=1j) + (z @ w)[:, None]
torch.einsum("bi,ij,bj->bj", z, m, u) + torch.einsum("bi,bj->bi", [z, u]) + torch.linalg.vecdot(z, u)[:, None]
torch.bmm(z[:, :, None], u[:, None]).mH.diagonal(0, 1, 2) + torch.diag_embed(z).sum(1) + z.cumsum(1) + z.mean(1, True)
torch.cat([z, r], 1)[:, 1:4] + torch.stack([z, u], 1).flip(2).sum(1) + z.roll(1, 1) + z[:, [2, 0, 0]] + z.view_as(r)
sum(z.split(1, 1)) + torch.split(u, [1, 2], 1)[0] + z.chunk(3, 1)[1] + z.unbind(1)[2][:, None] + z.detach() * u
torch.where(r > 0, z, 0) + z.where(r < 0, u) + z.masked_fill(r > 0, 1j) + (z == u) + torch.where(z != 0, w, 1j)
z.norm(dim=1, keepdim=True) + torch.linalg.vector_norm(z, 1, 1, True) + F.pad(z, (1, 0), value=2.0)[:, :3] + z.isnan()
z.gather(1, r.argsort(1)) + torch.zeros_like(z) + z.new_ones(3) + r.view_as(z).tanh().relu()
torch.fft.fft(z) + torch.fft.ifft(z, norm="ortho") + torch.fft.fft(r)
torch.fft.fft(z, 5)[:, 2:] + torch.fft.rfft(r, 4)
torch.fft.irfft(z)[:, 1:] + torch.fft.irfft(z * w, n=3) + torch.fft.ifft(z[:, :, None] * u[:, None], dim=1).sum(2)
z.clone().mul_(u).add_(1j).div_(r) + torch.zeros(len(z), 3, dtype=torch.cfloat).add_(z) + z.clone().copy_(r)
""".strip().splitlines()


def written(function, **options):
    torch.manual_seed(0)
    shapes = {"w": (3,), "m": (3, 3), "s": ()}
    members = {name: nn.Parameter(torch.randn(shape, dtype=torch.complex64)) for name, shape in shapes.items()}
    return fuse(Written(function, **members), HIDDEN, **{"device": "numpy", **options})


def as_state(z):
    return torch.view_as_real(z).flatten(1).tanh()


def from_reals(a):
    return torch.view_as_complex(a.unflatten(1, (-1, 2)))


@pytest.mark.slow(keep=2)
@pytest.mark.parametrize("expression", EXPRESSIONS)
def test_pytorchs_spellings_fuse(expression):
    def function(self, a, h):
        z, r = from_reals(a), a[:, 1:4].sin()
        names = {"torch": torch, "F": F, "z": z, "u": z.flip(1) + 1, "r": r, **dict(self.named_parameters())}
        return as_state(eval(expression, names) / 16)

    check(written(function))


def test_writes_in_place_fuse():
    def function(self, a, h):
        z = from_reals(a) * self.w
        z[:, 0] = a[:, 0]
        z[:, 1:] *= 1j
        z[z.real > 0.5] = 0.5j
        z += from_reals(h)
        return as_state(z)

    check(written(function))


def test_a_parameter_that_is_first_used_under_no_grad_gets_its_gradient():
    def function(self, a, h):
        with torch.no_grad():
            fixed = from_reals(a) * self.w
        return as_state(fixed + from_reals(a) * self.w)

    check(written(function))


def test_the_two_sides_of_a_cut_are_told_apart():
    def function(self, a, h):
        z = torch.complex(-a[:, :3].abs(), 0 * a[:, 3:]).detach()
        return as_state(z.sqrt() + z.log() / 9) + a / 9

    check(written(function))


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, z):
        return z.clone()

    @staticmethod
    def backward(ctx, g):
        return 2 * g


def writes_through_a_part(z):
    z = z.clone()
    z.real.mul_(2)
    return z


@pytest.mark.parametrize(
    "function, reason",
    [
        (torch.asin, "asin on complex numbers"),
        (Doubled.apply, "autograd.Function takes or returns a complex tensor"),
        (writes_through_a_part, "another view"),
        (lambda z: torch.fft.fft(z, 2000)[:, :3], "FFT of over 1024"),
    ],
)
def test_what_cannot_fuse_takes_pytorchs_loop_and_says_why(function, reason):
    assert reason in check(written(lambda self, a, h: as_state(function(from_reals(a) / 3))), fused=False)


def test_complex_noise_has_pytorchs_variance():
    layer = written(lambda self, a, h: torch.view_as_real(torch.randn_like(from_reals(a))).flatten(1))
    pairs = layer(torch.zeros(40, 50, INPUTS))[0].reshape(-1, 2)
    assert (pairs.T.cov() - torch.eye(2) / 2).abs().max() < 0.04


class Unitary(nn.Module):
    """A rotation and a reflection of the state, and then modReLU."""

    def __init__(self, dtype):
        super().__init__()
        self.angle = nn.Parameter(math.pi * torch.rand(19, dtype=dtype.to_real()))
        self.mirror, self.enter = nn.Parameter(torch.randn(19, dtype=dtype)), nn.Linear(INPUTS, 19, dtype=dtype)

    def forward(self, x, h):
        z, mirror = from_reals(h) * torch.exp(1j * self.angle), self.mirror / self.mirror.norm()
        z = z - 2 * (z @ mirror.conj())[:, None] * mirror + self.enter(x.to(z.dtype))
        return torch.view_as_real((z.abs() - 0.3).relu() * z.sgn()).flatten(1)


@pytest.mark.on("numpy", "cpu", "opencl:pocl+gpu", "cuda")
def test_a_unitary_cell_fuses_under_masks(device):
    torch.manual_seed(0)
    check(fuse(Unitary(torch.complex64), 38, device=device), **flags())


def test_complex128_keeps_its_digits():
    torch.manual_seed(0)
    layer, x = fuse(Unitary(torch.complex128), 38, device="numpy"), leaf(STEPS, BATCH, INPUTS).double()
    check(layer, x)
    h = x.new_zeros(BATCH, 38)
    for step in x:
        h = layer.module(step, h)
    assert_close(layer(x)[1], h, 1e-12)


def test_a_scan_takes_and_returns_complex_tensors_under_a_mask():
    torch.manual_seed(0)
    leaves = [torch.randn(shape, dtype=torch.complex64, requires_grad=True) for shape in [4, (3, 4), (5, 3, 4)]]
    (turn, start, xs), lengths = leaves, torch.tensor([5, 2, 4])

    def step(h, x):
        h = turn.sgn() * h + x
        return h, h.conj() * x

    def run():
        return scan(step, start.conj(), xs, lengths=lengths)

    state, ys = start.conj(), []
    for t, x in enumerate(xs):
        (new, y), is_live = step(state, x), (t < lengths)[:, None]
        state = torch.where(is_live, new, state)
        ys.append(y * is_live)
    assert [record.path for record in explain(run)] == ["fused"]
    assert_same(*([*map(torch.view_as_real, results)] for results in (run(), (state, torch.stack(ys)))), leaves)
