"""A step is made anew at each call, and holds what it likes."""

import gc
import types
import weakref

import numpy as np
import pytest

import rnnx
from rnnx._compiler.frontend import tracing
from rnnx._compiler.schedule import planner
from tests.helpers import assert_close, normal, paths
from tests.scan.common import Torch, python_loop, torch


def decay(scan, rate, gain, settings, xs):
    def step(h, x):
        h = rate * h + gain * x
        return h, h.tanh() if settings.squashes else h

    return scan(step, xs[0] * 0, xs)


def test_a_new_closure_sees_its_own_values_and_is_neither_followed_nor_planned_again(framework, monkeypatch):
    def check(number, squashes):
        arrays, settings = [normal(4, seed=number), normal(6, 3, 4)], types.SimpleNamespace(squashes=squashes)
        want, _ = decay(python_loop, 0.3 + number / 7, torch.tensor(arrays[0]), settings, torch.tensor(arrays[1]))
        gain, xs = map(framework.tensor, arrays)
        assert_close(decay(framework.scan, 0.3 + number / 7, gain, settings, xs), want)

    gc.disable()  # a full collection drops what is known of closures
    try:
        check(0, True), check(0, False)
        monkeypatch.setattr(tracing, "StepObserver", None)
        monkeypatch.setattr(planner, "Plan", None)
        for number in range(1, 4):
            check(number, True), check(number, False)
    finally:
        gc.enable()


def test_a_closure_that_gains_an_effect_has_it_at_every_step(framework):
    def run(log):
        def step(h, x):
            if log is not None:
                log.append(h.shape)
            return h + x, None

        return framework.scan(step, xs[0], xs)

    xs, log = framework.tensor(normal(6, 3, 4)), []
    run(None)
    with pytest.warns(UserWarning, match=r"run.step runs step by step.*log.*test_closures.py"):
        run(log)
    assert len(log) == 6 and paths(run, log) == ["stepwise"] and len(log) == 6
    assert paths(run, None) == ["fused"]


@pytest.mark.slow
def test_nothing_that_a_step_held_stays_alive(framework):
    def run():
        linear, memory = framework.linear(normal(4, 4), normal(4)), framework.tensor(normal(3, 4), True)
        h, _ = framework.scan(lambda h, x: (linear(h) + memory, None), memory * 2, steps=5)
        h.sum().backward()
        return weakref.ref(linear), weakref.ref(memory)

    held = run()
    gc.collect()
    assert [reference() for reference in held] == [None, None]


def test_a_closed_over_result_passes_its_gradient_on(framework):
    def gradient(framework, scan):
        weight = framework.tensor(normal(3, 4), True)
        shared = weight.sin()
        results = scan(lambda h, x: ((h * shared + shared.exp()).tanh(), None), shared * 2, steps=5)
        (results[0][0] if scan is python_loop else results[0]).sum().backward()
        return weight.grad

    assert_close(gradient(framework, framework.scan), gradient(Torch(), python_loop))


def test_a_step_may_change_the_containers_that_it_is_given(framework):
    def step(state, x):
        state["total"] = state["total"] + x.pop()
        return state, None

    init, xs = {"total": framework.tensor(np.zeros(3, np.float32))}, [framework.tensor(normal(6, 3))]
    assert paths(framework.scan, step, init, xs) == ["fused"]
    assert_close(framework.scan(step, init, xs)[0]["total"], normal(6, 3).sum(0))
    assert len(xs) == 1 and not init["total"].any()


def test_explain_names_a_scan_by_its_module_and_its_step():
    class Block(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.gain = torch.nn.Parameter(torch.ones(4))

        def step(self, h, x):
            return h + self.gain * x, h

        def forward(self, xs):
            return rnnx.interop.scan(self.step, xs[0], xs)[1]

    records = rnnx.explain(torch.nn.Sequential(Block(), Block()), torch.ones(6, 3, 4))
    names = [(record.name[:3], record.name[-10:], record.path) for record in records]
    assert names == [("0: ", "Block.step", "fused"), ("1: ", "Block.step", "fused")]
