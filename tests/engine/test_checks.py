"""A bad id or an impossible chance in a cell raises, as in a loop, unless its row is masked."""

import contextlib

import numpy as np
import pytest

import rnnx
from rnnx import nn
from rnnx._ops.checks import require
from tests.helpers import assert_close, check_finite_differences, paths, stepwise, with_core

F = nn.functional
STEPS, BATCH, SIZE = 7, 3, 4
PATHS = {"fused": contextlib.nullcontext, "stepwise": stepwise}


class Using(nn.Cell):
    """`use` gets a state of (batch, 4), and the input as numbers that are known only inside the loop."""

    def __init__(self, use):
        super().__init__(state_size=SIZE)
        self.use, self.table = use, nn.Parameter(np.arange(16).reshape(SIZE, SIZE) / 16)

    def forward(self, x, h):
        return (h / 2 + self.use(self, h + self.table[0], x + 0 * h.detach()[:, :1], x)).tanh()


def unused(m, h, ids, given):
    h.gather(1, ids.long())
    return h


def required(m, h, ids, given):
    require(ids < SIZE, "Too large.")
    return h


USES = {  # with what 9 for an id does
    "gather": (lambda m, h, ids, given: h.gather(1, ids.long()), "gather's index.*got 9"),
    "gather of several": (lambda m, h, ids, given: h.gather(1, (ids * [0, 1, 0, 0]).long()), "got 9"),
    "gather below zero": (lambda m, h, ids, given: h.gather(1, (3 - ids * [0, 1, 0, 0]).long()), "got -6"),
    "gather by the input": (lambda m, h, ids, given: h.gather(1, given.long()), "gather's index.*got 9"),
    "unused": (unused, "gather's index"),
    "one_hot": (lambda m, h, ids, given: F.one_hot(ids[:, 0].long(), SIZE) * h, "num_classes=4.*got 9"),
    "embedding": (lambda m, h, ids, given: F.embedding(ids[:, 0].long(), m.table), "Embedding of 4.*got 9"),
    "embedding of the input": (lambda m, h, ids, given: F.embedding(given[:, 0].long(), m.table), "got 9"),
    "a table's rows": (lambda m, h, ids, given: m.table[-ids[:, 0].long()], "from -4 to 3; got -9"),
    "one of each row": (lambda m, h, ids, given: h[rnnx.arange(len(h)), ids[:, 0].long()][:, None], "got 9"),
    "negative chances": (lambda m, h, ids, given: (0 * h + 5 - ids).multinomial(1) / 4, "multinomial needs"),
    "NaN chances": (lambda m, h, ids, given: (0 * h + 5 - ids).sqrt().multinomial(1) / 4, "multinomial needs"),
    "no chances": (lambda m, h, ids, given: (0 * h + 5 - ids).relu().multinomial(1) / 4, "multinomial needs"),
    "bernoulli": (lambda m, h, ids, given: (0 * h + ids / 4).bernoulli(), "got 4 outside that"),
    "require": (required, "Too large"),
}


def ids(bad=None):
    x = np.arange(STEPS * BATCH, dtype=np.float32).reshape(STEPS, BATCH, 1) % SIZE
    if bad is not None:
        x[3, 1] = bad
    return x


@pytest.mark.slow(keep=2)
@pytest.mark.on("numpy", "cpu")
@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize("name", USES)
def test_a_bad_value_raises_unless_its_step_is_masked(device, name, path):
    use, message = USES[name]
    model, live = nn.Sequencer(Using(use)), ids(9)[..., 0] != 9
    assert paths(model, ids()) == ["fused"]
    later = np.arange(STEPS)[:, None].repeat(BATCH, 1) == 5  # so that the bad step is not in a row's last segment
    with PATHS[path]():
        for masks in ({}, {"reset": later}):
            with pytest.raises(IndexError, match=message):
                model(ids(9), **masks)[0].numpy()
        assert np.isfinite(model(ids(9), mask=live)[0].numpy()).all()


@pytest.mark.parametrize("name", with_core(["gather of several", "embedding", "NaN chances"], ["embedding"]))
def test_and_on_every_device(device, name):
    test_a_bad_value_raises_unless_its_step_is_masked(device, name, "fused")


@pytest.mark.on("numpy", "cpu")
@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf, 1e30])
def test_an_id_that_is_no_number_raises(device, bad):
    with pytest.raises(IndexError, match="gather's index"):
        nn.Sequencer(Using(USES["gather"][0]))(ids(bad))[0].numpy()


@pytest.mark.parametrize("name", ["gather", "embedding", "one_hot"])
def test_until_the_read_a_bad_id_stands_for_zeros_and_is_reported_once(device, name):
    def results():
        model.zero_grad()
        y = model(ids(9))[0]
        with pytest.raises(IndexError):
            rnnx.synchronize()
        y.sum().backward()
        return y.numpy(), model[0].table.grad.numpy()

    def zeroed(m, h, ids, given):
        return USES[name][0](m, h, ids.clip(0, 3), given) * (ids < SIZE)

    model, want = nn.Sequencer(Using(USES[name][0])), nn.Sequencer(Using(zeroed))
    y = want(ids(9))[0]
    y.sum().backward()
    assert_close(results(), (y, want[0].table.grad))


def test_checks_leave_gradients_and_final_states_alone():
    def use(m, h, ids, given):
        return sum(USES[name][0](m, h, ids, given) for name in ("gather", "embedding", "a table's rows"))

    model = nn.Sequencer(Using(use)).to(dtype="float64")
    check_finite_differences(lambda: model(ids(), lengths=[7, 0, 3]), list(model.parameters()))


@pytest.mark.parametrize("how", ["plain", "no_grad", "capture", "recompute"])
def test_a_call_that_has_come_before_still_raises(device, how):
    model = nn.Sequencer(Using(USES["gather"][0]), recompute=how == "recompute")

    def call(x):
        y = model(x)[0]
        if y.requires_grad:
            y.sum().backward()
        return y.detach()

    call = {"capture": rnnx.capture, "no_grad": rnnx.no_grad}.get(how, lambda function: function)(call)
    for _ in range(5):
        want = call(ids()).numpy()
    with pytest.raises(IndexError, match="got 9"):
        call(ids(9)).numpy()
    assert_close(call(ids()), want)


@pytest.mark.on("numpy", "cpu")
@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize("name", ["gather", "embedding of the input", "negative chances"])
def test_a_single_step_checks_its_live_rows_alone(device, name, path):
    """Whatever stands in for a masked row's input is a bad id here."""
    use = USES[name][0]
    model = nn.Sequencer(Using(lambda m, h, ids, given: use(m, h, 12 - ids, 12 - given)))
    x = np.array([[10.0], [3.0], [11.0]])
    with rnnx.no_grad(), PATHS[path]():
        for _ in range(5):
            assert not model.step(x, mask=np.array([True, False, True]))[0].numpy()[1].any()
        with pytest.raises(IndexError):
            model.step(x, mask=np.array([True, True, False]))[0].numpy()


def test_the_indices_of_argmax_need_no_check():
    model = nn.Sequencer(Using(lambda m, h, ids, given: m.table[h.argmax(1)] + h.max(1, keepdim=True).values))
    faults = rnnx.device().faults
    before = faults._expected
    model(ids())[0].sum().backward()
    assert faults._expected == before


@pytest.mark.on("numpy", "cpu")
@pytest.mark.parametrize("lengths", [None, [40, 0, 23]])
def test_a_check_beside_a_state_that_is_kept_only_at_intervals(device, lengths):
    class Remembering(nn.Cell):
        def forward(self, x, state):
            h, memory = state
            memory = memory / 2 + (h.repeat(1, 8)[:, :, None] + x[:, :, None] * self.gain).tanh()
            return memory.mean(1).gather(1, x.long().expand(-1, SIZE)), memory

    cell, x = Remembering((SIZE, (32, 32))), np.tile(ids(), (6, 1, 1))[:40]
    cell.gain = nn.Parameter(np.linspace(0, 1, 32))
    model = nn.BiSequencer(cell, cell).to(dtype="float64")
    check_finite_differences(lambda: model(x, lengths=lengths), [cell.gain])
    x[2, 2] = 32
    with pytest.raises(IndexError, match="got 32"):
        model(x, lengths=lengths)[0].numpy()


@pytest.mark.parametrize("shape", [(0, 3, 1), (3, 0, 1)])
def test_an_empty_call_has_nothing_to_check(device, shape):
    assert nn.Sequencer(Using(USES["no chances"][0]))(np.zeros(shape))[0].numpy().shape == (*shape[:2], SIZE)
