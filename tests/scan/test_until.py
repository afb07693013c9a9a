import numpy as np
import pytest

import rnnx
from rnnx._engine import dispatch
from tests.helpers import Runs, assert_close, normal, paths, stepwise


def countdown(framework, starts, **options):
    def step(left, x):
        return left - 1, left

    return framework.scan(step, framework.tensor(starts), until=lambda left: left == 0, **options)


def test_the_step_that_stops_a_row_is_its_last_live_one(framework):
    left, ys = countdown(framework, [1, 3, 9], steps=4)
    assert left.tolist() == [0, 0, 5] and ys.T.tolist() == [[1, 0, 0, 0], [3, 2, 1, 0], [9, 8, 7, 6]]


def test_the_work_ends_soon_after_the_last_row(framework, monkeypatch):
    taken, run = [], dispatch.run_traced

    def counted(owner, traced, x, layout, states):
        taken.append(layout.length)
        return run(owner, traced, x, layout, states)

    monkeypatch.setattr(dispatch, "run_traced", counted)
    _, ys = countdown(framework, [100, 3], steps=5000)
    assert ys.shape == (5000, 2) and ys.sum(0).tolist() == [5050, 6] and 100 <= sum(taken) <= 130


def test_so_does_the_plain_loop(framework):
    runs = Runs()

    def step(left, x):
        runs.add()
        return left - 1, left

    with stepwise():
        framework.scan(step, framework.tensor([9, 9]), steps=5000, until=lambda left: left == 0)
    assert 9 <= len(runs) <= 12


def test_what_a_stopped_row_would_compute_reaches_no_gradient(framework):
    start = framework.tensor(np.array([1.5, 3.5], np.float32), True)
    _, ys = framework.scan(lambda h, x: (h - 1, h.sqrt()), start, steps=8, until=lambda h: h < 0)
    ys.sum().backward()
    assert_close(start.grad, np.array([(0.5 / np.sqrt(np.arange(0.5, top + 1))).sum() for top in (1.5, 3.5)]))


@pytest.mark.filterwarnings("ignore:.*runs step by step")
def test_a_bad_id_after_a_row_has_stopped_is_never_read(framework):
    table, ids = framework.tensor(np.arange(4, dtype=np.float32)), framework.tensor([[1, 3], [1, 99], [2, -99]])
    zeros = framework.tensor(np.zeros(2, np.float32))
    total, _ = framework.scan(lambda total, x: (total + table[x], None), zeros, ids, until=lambda total: total >= 3)
    assert total.tolist() == [4, 3]


def test_a_sampler_trains_on_the_draws_that_stopped_it(framework):
    """The search for the last steps and the run that is differentiated are two."""
    gain = framework.tensor(np.ones(1, np.float32), True)

    def step(level, x):
        level = level + gain * framework.lib.rand_like(level)
        return level, level

    def run():
        return framework.scan(step, framework.tensor(normal(8) * 0), steps=100, until=lambda level: level > 15)

    assert paths(run) == ["fused"]
    final, levels = run()
    final.sum().backward()
    levels = levels.detach().numpy()
    assert ((levels > 15).sum(0) == 1).all()
    assert_close([final, gain.grad], [levels.max(0), levels.max(0).sum(keepdims=True)])


@pytest.mark.on("cpu")
def test_it_runs_in_a_captured_function(device):
    decode = rnnx.capture(lambda left: rnnx.scan(lambda n, x: (n - 1, n), left, steps=40, until=lambda n: n == 0)[1])
    with pytest.warns(UserWarning, match="plainly"):
        for start in (2, 3, 30, 5):
            assert decode(rnnx.tensor([start, 1])).sum(0).tolist() == [start * (start + 1) // 2, 1]
