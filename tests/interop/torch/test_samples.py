"""Samples of PyTorch's distributions inside a scan, against their own moments and PyTorch's gradients."""

import math

import pytest

import rnnx
from tests.helpers import assert_close, library
from tests.targets import EXHAUSTIVE

torch = library("torch")
D = torch.distributions


def scanned(function, *xs):
    """`function` of each step of xs, which must fuse."""

    def run():
        return rnnx.interop.scan(lambda _, x: (None, function(*x)), None, xs)[1]

    (record,) = rnnx.explain(run)
    assert record.path == "fused", record.reason
    return run()


def everywhere(*values):
    return torch.tensor(values).expand(50, 200, -1).clone().requires_grad_()


DISTRIBUTIONS = {
    "Gamma": lambda a: D.Gamma(a, 2.0),
    "Chi2": D.Chi2,
    "Beta": lambda a: D.Beta(a, 1.5 * a.flip(-1)),
    "Dirichlet": lambda a: D.Dirichlet(a.sqrt()),
    "StudentT": lambda a: D.StudentT(a + 6, a),
    "Geometric": lambda a: D.Geometric(1 / (1 + a)),
    "MultivariateNormal": lambda a: D.MultivariateNormal(a, torch.diag_embed(a) + 0.2),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", DISTRIBUTIONS if EXHAUSTIVE else ["Gamma", "Beta", "Geometric"])
def test_samples_have_their_distributions_moments_and_the_means_gradient(name):
    torch.manual_seed(0)
    make, a = DISTRIBUTIONS[name], everywhere(0.3, 1.0, 2.5, 40.0)
    exact = make(a)
    samples = scanned(lambda a: make(a).rsample() if exact.has_rsample else make(a).sample(), a)
    standard = ((samples - exact.mean) / exact.stddev).flatten(0, 1)
    assert standard.mean(0).abs().max() < 0.04 and (standard.std(0) - 1).abs().max() < 0.08
    if exact.has_rsample:
        weights = torch.tensor([3.0, -1.0, 2.0, 1.0])
        got, want = (torch.autograd.grad((y * weights).sum(), a)[0].mean((0, 1)) for y in (samples, exact.mean))
        assert_close(got, want, 0.03)


def test_gamma_draws_follow_their_distribution_function():
    torch.manual_seed(0)
    a = everywhere(0.1, 0.9, 1.0, 7.0, 1e5).detach()
    quantiles = torch.special.gammainc(a.double(), scanned(torch._standard_gamma, a).double()).flatten(0, 1).sort(0)[0]
    gap = (quantiles - torch.linspace(0, 1, len(quantiles))[:, None]).abs().max()
    assert gap < 1.8 / math.sqrt(len(quantiles))  # Kolmogorov's test


def concentrations(seed):
    torch.manual_seed(seed)
    return 10 ** (4.5 * torch.rand(8, 30, 4) - 1.5)


def test_a_gamma_draws_gradient_keeps_its_quantile():
    a = concentrations(0)
    x = torch._standard_gamma(a).clamp(min=1e-30)
    got, (a, x) = scanned(torch._standard_gamma_grad, a, x), (a.double(), x.double())
    slope = (torch.special.gammainc(a * (1 + 1e-4), x) - torch.special.gammainc(a * (1 - 1e-4), x)) / (2e-4 * a)
    assert (got * D.Gamma(a, 1).log_prob(x).exp() / -slope - 1).abs().max() < 2e-3


def test_a_beta_draws_gradient_is_pytorchs():
    a, b = concentrations(0), concentrations(1)
    x = D.Beta(a, b).sample().clamp(1e-30, 1 - 1e-6)
    operands = x, a, a + b
    errors = scanned(torch._dirichlet_grad, *operands) / torch._dirichlet_grad(*(part.double() for part in operands))
    assert (errors - 1).abs().median() < 1e-3 and (errors - 1).abs().max() < 0.1  # PyTorch's own is a fit


def test_a_learnt_concentration_that_no_step_changes_gets_its_gradient():
    torch.manual_seed(0)
    a = torch.tensor([0.5, 3.0], requires_grad=True)
    samples = scanned(lambda x: D.Gamma(a.expand(x.shape), 2.0).rsample() + x, torch.zeros(50, 200, 2))
    assert_close(torch.autograd.grad(samples.mean((0, 1)).sum(), a), torch.full((2,), 0.5), 0.03)


@pytest.mark.filterwarnings("ignore:.*runs step by step")
def test_a_learnt_dirichlet_that_no_step_changes_gets_its_gradient():
    torch.manual_seed(0)
    a = torch.tensor([1.0, 3.0], requires_grad=True)
    xs = torch.zeros(20, 200, 2)
    _, samples = rnnx.interop.scan(lambda _, x: (None, D.Dirichlet(a.expand(x.shape)).rsample() + x), None, xs)
    assert_close(torch.autograd.grad(samples[..., 0].mean(), a), torch.tensor([3, -1]) / 16, 0.03)


def test_geometric_noise_counts_tries():
    torch.manual_seed(0)
    tries = scanned(lambda x: torch.empty_like(x).geometric_(0.25) + x, torch.zeros(50, 200, 1))
    assert tries.min() == 1 and abs(tries.mean() - 4) < 0.12


@pytest.mark.slow(keep=1)
@pytest.mark.parametrize("dtype, tolerance", [(torch.float32, 1e-5), *[(torch.float64, 1e-10)] * EXHAUSTIVE])
@pytest.mark.parametrize(
    "function, values",
    [
        (torch.erfinv, [0, 1e-20, -1e-4, 0.3, -0.8999, 0.9, 0.995, -0.99997, 1 - 2**-24]),
        (torch.digamma, [1e-3, 0.5, 1, 7.5, 1e6, -0.3, -4.25]),
    ],
)
def test_special_functions_are_pytorchs(function, values, dtype, tolerance):
    x = torch.tensor(values, dtype=dtype).expand(4, 2, -1).clone().requires_grad_()
    got, want = ([y, *torch.autograd.grad(y.sum(), x)] for y in (scanned(function, x), function(x)))
    torch.testing.assert_close(got[0], want[0], rtol=tolerance, atol=0)
    torch.testing.assert_close(got[1], want[1], rtol=max(10 * tolerance, 1e-8), atol=0)
    ends = torch.tensor([1, -1, 2, 0, math.nan], dtype=dtype).expand(4, 2, -1)
    torch.testing.assert_close(scanned(function, ends), function(ends), equal_nan=True)


def test_a_particle_filter_resamples_by_searching_its_weights():
    def chosen(weights, noise):
        edges = weights.softmax(-1).cumsum(-1)
        bins = torch.bucketize(noise.round(), torch.tensor([0.0, 1.0]), right=True)
        return weights.gather(1, torch.searchsorted(edges, noise).clamp(max=6)) + bins

    torch.manual_seed(0)
    weights, noise = torch.randn(5, 3, 7), torch.rand(5, 3, 7)
    assert_close(scanned(chosen, weights, noise), torch.stack([*map(chosen, weights, noise)]))


def test_a_write_to_a_detached_view_changes_the_value_and_keeps_the_gradient():
    def clamped(x):
        y = 2 * x
        y.detach().clamp_(min=0.5)
        return y * y

    x = torch.randn(4, 3, 5, generator=torch.manual_seed(0), requires_grad=True)
    assert_close(*([y, *torch.autograd.grad(y.sum(), x)] for y in (scanned(clamped, x), clamped(x))))
