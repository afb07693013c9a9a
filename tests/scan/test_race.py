"""Where the fused form is the slower one, the step's own loop runs. The clock here is a pretended one."""

import itertools

import pytest

import rnnx
from rnnx._scan import race
from tests.helpers import assert_close, normal, paths
from tests.scan.common import Torch, torch

CALLS = 10  # after which any race has been run


@pytest.fixture
def clock(monkeypatch):
    """Sets the seconds that the fused form and the loop take, and returns a list that counts the timings."""
    timings, stored = [], {}
    monkeypatch.setenv("RNNX_TUNE", "1")
    monkeypatch.setattr(race.cache, "read", _kept_apart(race.cache.read, stored.get))
    monkeypatch.setattr(race.cache, "write", _kept_apart(race.cache.write, stored.__setitem__))

    def set_to(fused, loop):
        turns = itertools.cycle([fused, loop])
        monkeypatch.setattr(race, "_seconds", lambda work: timings.append(work()) or next(turns))
        return timings

    return set_to


def _kept_apart(real, pretended):
    return lambda kind, *rest, **options: pretended(*rest) if kind == "races" else real(kind, *rest, **options)


def trainer(framework, draws=False):
    linear, xs = framework.linear(normal(4, 4) / 2, normal(4)), framework.tensor(normal(40, 3, 4), True)

    def run(**options):
        gain = linear.bias.sin()

        def step(h, x):
            h = (linear(h) * gain + x).tanh()
            return h, h + 0 * framework.lib.rand_like(h) if draws else h

        return framework.scan(step, xs[0], xs, **options)[1]

    def train(**options):
        xs.grad = linear.weight.grad = linear.bias.grad = None
        y = run(**options)
        y.square().sum().backward()
        return y, xs.grad, linear.weight.grad, linear.bias.grad

    return run, train


@pytest.mark.slow(keep=1)
@pytest.mark.parametrize("options", [{}, {"lengths": [40, 9, 0], "reverse": True}])
def test_the_slower_form_gives_way_and_explain_says_why(framework, clock, options):
    timings, (run, train) = clock(2, 1), trainer(framework)
    first = train(**options)
    assert paths(run, **options) == ["fused"]
    for _ in range(CALLS):
        assert_close(train(**options), first)  # the race leaves nothing in the gradients
    (record,), count = rnnx.explain(run, **options), len(timings)
    assert record.path == "stepwise" and "its own loop is the faster" in record.reason and "2.00" in record.reason
    assert_close(train(**options), first)
    assert len(timings) == count and paths(run, **options, recompute=True) == ["fused"]


def test_the_faster_form_stays(framework, clock):
    timings, (run, train) = clock(1, 2), trainer(framework)
    for _ in range(CALLS):
        train()
    assert timings and paths(run) == ["fused"]


@pytest.mark.slow(keep=1)
def test_a_close_race_keeps_the_verdict_of_the_last_one(framework, clock):
    for fused, path in [(1.06, "stepwise"), (0.96, "stepwise"), (0.8, "fused"), (1.06, "fused")]:
        clock(fused, 1)
        run, train = trainer(framework)  # of a new module, as in a new process
        for _ in range(CALLS):
            train()
        assert paths(run) == [path]


def test_no_clock_decides_what_a_seed_gives(clock):
    timings, (run, train) = clock(2, 1), trainer(Torch(), draws=True)
    for _ in range(CALLS):
        train()
    assert not timings and paths(run) == ["fused"]


def test_a_fused_layer_races_too_and_no_hook_notices(clock):
    clock(2, 1)
    layer, hooked = rnnx.interop.fuse(torch.nn.GRUCell(4, 4)), []
    layer.weight_hh.register_hook(hooked.append)
    layer.weight_ih.register_post_accumulate_grad_hook(hooked.append)
    for _ in range(CALLS):
        layer(torch.ones(6, 3, 4))[0].sum().backward()
    assert paths(layer, torch.ones(6, 3, 4)) == ["stepwise"] and len(hooked) == 2 * CALLS
