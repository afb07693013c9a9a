"""Sizes and dtypes at the edges, and scans among each framework's other tools."""

import concurrent.futures
import contextlib

import numpy as np
import pytest

import rnnx
from rnnx.interop import scan
from tests.helpers import assert_close, check_finite_differences, gradients, normal, paths, stepwise
from tests.scan.common import Torch, python_loop, torch

may_warn = pytest.mark.filterwarnings("ignore:.*runs step by step")


def leaky(h, x):
    h = (0.5 * h + x).tanh()
    return h, h * x


def random_tensor(*shape, dtype=torch.float32):
    return torch.tensor(normal(*shape), dtype=dtype, requires_grad=True)


def check(step, init, xs, tolerance=1e-4, run=None):
    got, (want, _) = (run or scan)(step, init, xs), python_loop(step, init, xs)
    assert [part.dtype for part in got] == [part.dtype for part in want]
    got, want = ([torch.view_as_real(y) if y.is_complex() else y.float() for y in own] for own in (got, want))
    assert_close(got, want, tolerance)
    if xs.dtype != torch.bfloat16:
        assert_close(gradients(got, [xs]), gradients(want, [xs]), tolerance)


@pytest.mark.parametrize("path", [contextlib.nullcontext, stepwise])
@pytest.mark.parametrize("until", [None, lambda h: h[:, 0] > 9])
@pytest.mark.parametrize("steps, batch", [(0, 3), (5, 0), (0, 0)])
def test_no_steps_or_no_rows(framework, steps, batch, until, path):
    init, xs = framework.tensor(normal(batch, 4)), framework.tensor(normal(steps, batch, 4))
    with path():
        h, ys = framework.scan(lambda h, x: (h + x, {"y": h[:, :2] > 0}), init, xs, until=until)
    assert_close(h, init)
    assert ys["y"].shape == (steps, batch, 2) and ys["y"].dtype == (init > 0).dtype


def test_no_state(framework):
    state, ys = framework.scan(lambda _, x: (None, 2 * x), None, framework.tensor(normal(5, 3)))
    assert state is None
    assert_close(ys, 2 * normal(5, 3))


@may_warn
@pytest.mark.parametrize("start", [0, 2**24 - 3, 2**40])
def test_integers_are_exact_at_any_size(framework, start):
    last, counts = framework.scan(lambda n, x: (n + 1, n), framework.tensor([start, 1]), steps=9)
    assert last.tolist() == [start + 9, 10] and counts[:, 0].tolist() == list(range(start, start + 9))


@may_warn
def test_so_are_those_that_only_a_step_sees(framework):
    def generator(n, x):
        return (n * 1103515245 + 12345) % 1000, n

    want = python_loop(generator, torch.tensor([7, 8]), steps=9)[0][1]
    assert framework.scan(generator, framework.tensor([7, 8]), steps=9)[1].tolist() == want.tolist()


def test_gradients_agree_with_finite_differences():
    h, xs, gain = (rnnx.tensor(normal(*shape), "float64", requires_grad=True) for shape in [(3, 4), (6, 3, 4), (3, 1)])
    check_finite_differences(
        lambda: rnnx.scan(lambda h, x: leaky(gain * h, x), h, xs, lengths=[6, 2, 0]), [h, xs, gain]
    )


@may_warn
@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
def test_other_floats_keep_their_dtype(dtype):
    check(leaky, torch.zeros(3, 4, dtype=dtype), random_tensor(6, 3, 4, dtype=dtype))
    check(leaky, torch.zeros(3, 4), random_tensor(6, 3, 4, dtype=torch.bfloat16))
    check(leaky, torch.zeros(3, 4, dtype=torch.float64), random_tensor(6, 3, 4))


def test_a_complex_state():
    turn = torch.polar(torch.full((4,), 0.9), torch.arange(4.0))
    check(lambda h, x: (turn * h + x, h), torch.zeros(3, 4, dtype=torch.complex64), random_tensor(6, 3, 4))


def test_results_may_be_written_in_place():
    def run(*arguments):
        h, ys = scan(*arguments)
        return h.mul_(2).div_(2), ys.mul_(2).div_(2)

    check(lambda h, x: (leaky(h, x)[0],) * 2, torch.zeros(3, 4), random_tensor(6, 3, 4), run=run)


def test_a_state_that_passes_through_is_no_alias_of_the_first():
    init = torch.ones(3, 4)
    h, ys = scan(lambda h, x: (h, x), init, xs := torch.ones(6, 3, 4))
    ys.zero_()
    assert xs.all() and h.all()


def test_under_autocast_the_state_keeps_its_dtype():
    linear, xs = torch.nn.Linear(4, 4), random_tensor(6, 3, 4)
    want, _ = python_loop(lambda h, x: leaky(linear(h), x), torch.zeros(3, 4), xs)
    for path in (contextlib.nullcontext, stepwise):
        with torch.autocast("cpu"), path():
            h, ys = scan(lambda h, x: leaky(linear(h), x), torch.zeros(3, 4, dtype=torch.bfloat16), xs)
        assert h.dtype == torch.bfloat16
        assert_close([h.float(), ys.float()], want, 3e-2)


@may_warn
@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore::DeprecationWarning")
@pytest.mark.parametrize("tool", ["compile", "checkpoint", "inference_mode", "vmap", "trace", "export"])
def test_pytorchs_tools(tool):
    class Model(torch.nn.Module):
        def forward(self, xs):
            return scan(leaky, torch.zeros_like(xs[0]), xs, until=lambda h: h[:, 0] > 0.8)[1]

    model, xs, example = Model(), random_tensor(6, 3, 4), torch.zeros(6, 3, 4)
    run = {
        "compile": lambda: torch.compile(model, backend="eager")(xs),
        "checkpoint": lambda: torch.utils.checkpoint.checkpoint(model, xs, use_reentrant=False),
        "inference_mode": lambda: torch.inference_mode()(model)(xs),
        "vmap": lambda: torch.vmap(model)(xs[None])[0],
        "trace": lambda: torch.jit.trace(model, example, check_trace=False)(xs),
        "export": lambda: torch.export.export(model, (example,), strict=False).module()(xs),
    }
    got, ((_, want), live) = run[tool](), python_loop(leaky, example[0], xs, until=lambda h: h[:, 0] > 0.8)
    assert not live.all()
    assert_close(got, want)
    if tool != "inference_mode":
        assert_close(gradients(got, [xs]), gradients(want, [xs]))


@may_warn
def test_a_scan_inside_a_step(framework):
    def outer(scan):
        return lambda h, x: (scan(leaky, h, x.transpose(0, 1))[0], h)

    xs, same = (own.tensor(normal(4, 3, 2, 4), True) for own in (framework, Torch()))
    got = framework.scan(outer(framework.scan), xs[0, :, 0], xs, lengths=[4, 1, 3])
    want, _ = python_loop(outer(lambda *given: python_loop(*given)[0]), same[0, :, 0], same, lengths=[4, 1, 3])
    assert_close([got, gradients(got, [xs])], [want, gradients(want, [same])])


@may_warn
def test_a_step_that_mixes_rows_sees_only_the_live_ones(framework):
    xs, lengths = normal(4, 3, 2), np.array([4, 1, 3])
    _, ys = framework.scan(lambda _, x: (None, x - x.mean(0)), None, framework.tensor(xs), lengths=lengths)
    for t in range(4):
        assert_close(ys.numpy()[t, lengths > t], xs[t, lengths > t] - xs[t, lengths > t].mean(0))


@pytest.mark.on("cpu")
def test_a_captured_update_holds_a_scan(device):
    def trained(wrap):
        rnnx.manual_seed(0)
        linear = rnnx.nn.Linear(4, 4)
        sgd = rnnx.optim.SGD(linear.parameters(), lr=0.1)

        @wrap
        def update(xs):
            sgd.zero_grad()
            loss = rnnx.scan(lambda h, x: leaky(linear(h), x), xs[0], xs)[1].square().mean()
            loss.backward()
            sgd.step()
            return loss

        return [update(rnnx.tensor(normal(6, 3, 4, seed=seed))).numpy() for seed in range(5)]

    assert_close(trained(rnnx.capture), trained(lambda update: update))


@pytest.mark.on("cpu")
def test_a_module_that_scans_follows_its_input_when_it_is_replayed(device):
    class Model(rnnx.nn.Module):
        def forward(self, xs):
            return rnnx.scan(leaky, xs[0], xs)[1]

    model = Model()
    for seed in range(6):
        xs = normal(6, 3, 4, seed=seed)
        with rnnx.no_grad():
            assert_close(model(rnnx.tensor(xs)), python_loop(leaky, torch.tensor(xs[0]), torch.tensor(xs))[0][1])
    assert paths(model, rnnx.tensor(xs)) == ["fused"]


def test_threads_share_a_step(framework):
    def total(number):
        gain = framework.tensor(np.full(4, number, np.float32))
        return framework.scan(lambda h, x: (h + gain, None), gain[None] * 0, steps=5)[0].sum().item()

    with concurrent.futures.ThreadPoolExecutor(3) as pool:
        assert list(pool.map(total, range(24))) == [20 * number for number in range(24)]
