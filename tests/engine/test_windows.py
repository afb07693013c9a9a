"""Windows over time give what one pass over the whole sequence gives, and hold far less."""

import tracemalloc

import numpy as np
import pytest

import rnnx
from rnnx import nn, optim
from rnnx._engine import fused, windows
from rnnx._engine.layout import Window
from tests.engine.test_masks import Draw
from tests.engine.test_replay import counted
from tests.helpers import assert_close, fast_paths, flatten, gradients, normal, paths, stepwise, weighted_sum


@pytest.fixture
def cut(monkeypatch):
    """Sets the positions to a window, and returns the list of the windows that are made."""
    made = []

    class Noted(windows.Window):
        def __init__(self, *arguments):
            super().__init__(*arguments)
            made.append(self)

    def to(positions):
        monkeypatch.setattr(windows, "_count", lambda total, *memory: -(-total // positions))
        monkeypatch.setattr(windows, "Window", Noted)
        return made

    return to


def inferred(run):
    rnnx.manual_seed(0)
    with rnnx.no_grad():
        return run()


def check_draw(seed, cut, standard=False):
    with stepwise(), rnnx.use("numpy"):
        twin = Draw(seed, standard)
        want = twin.results(twin.run)
    draw = Draw(seed, standard)
    cut(1 + seed % 7)
    draw.model.recompute = True
    assert set(paths(draw.model, draw.turned(draw.x), **draw.flags)) <= fast_paths()
    assert_close(draw.results(draw.run), want)
    assert_close(inferred(draw.run), want[0])


@pytest.mark.slow(keep=1)
@pytest.mark.parametrize("seed", [1, 2, 4])
def test_any_model_mask_and_dropout(device, cut, seed):
    check_draw(seed, cut)


@pytest.mark.slow(keep=5)
@pytest.mark.parametrize("seed", range(8, 100))
def test_many_more_draws_on_numpy(cut, seed):
    check_draw(seed, cut)


@pytest.mark.double
@pytest.mark.on("cuda")
@pytest.mark.parametrize("seed", range(12))
def test_a_library_runs_in_windows_too(device, cut, seed):
    check_draw(seed, cut, standard=True)


class Noisy(nn.Cell):
    """It has a dict for an input, a context, an output of its own, and a state that nothing else reads."""

    def __init__(self):
        super().__init__(state_size=(4, 4), output_size=6)
        self.words, self.inner, self.aside = nn.Embedding(5, 4), nn.Linear(11, 4), nn.Linear(4, 4)

    def forward(self, x, state, context):
        h = self.inner(rnnx.cat([self.words(x["word"]), x["sound"], state[0]], -1)) * context["gain"]
        h = (h + 0.1 * rnnx.randn_like(h)).tanh()
        return rnnx.cat([h, context["tag"] * h.sum(-1, keepdim=True)], -1), (h, self.aside(h))


@pytest.mark.slow(keep=1)
@pytest.mark.parametrize("flags", [{}, {"lengths": [9, 0, 4], "reset": np.arange(27).reshape(9, 3) % 7 == 0}])
def test_dicts_contexts_and_random_draws(device, cut, flags):
    model = nn.Sequencer(nn.BiSequencer(Noisy()), nn.Dropout(0.2), nn.GRU(12, 3))
    sound, gain, tag = (rnnx.tensor(normal(*shape), requires_grad=True) for shape in [(9, 3, 3), (3, 4), (3, 2)])
    x = {"word": np.arange(27).reshape(9, 3) % 5, "sound": sound}

    def run():
        rnnx.manual_seed(0)
        return model(x, context={"gain": gain, "tag": tag}, **flags)

    def results():
        outputs = run()
        return [outputs, gradients(outputs, [sound, gain, tag, *model.parameters()]), rnnx.rand(3)]

    with stepwise():
        want = results()
    model.recompute, made = True, cut(4)
    assert_close(results(), want)
    model.zero_grad()
    run()[0].sum().backward()
    assert len(made) > 12
    assert model[0].fwd.aside.weight.grad is None
    assert_close(inferred(run), want[0])


def test_hooks_and_plain_members_run_once(cut):
    model, calls = nn.Sequencer(nn.Linear(3, 3), nn.GRUCell(3, 4), nn.LSTM(4, 4), recompute=True), []
    for member in (model[0], model[2]):
        member.register_forward_hook(lambda *arguments: calls.append(None))
    made = cut(6)
    model(normal(9, 2, 3))[0].sum().backward()
    assert (len(calls), len(made)) == (2, 2 * 3) and "recompute=True" in repr(model)


@pytest.mark.parametrize("positions", [16, 2])
def test_a_loss_on_the_final_state_alone_and_a_graph_that_is_used_twice(cut, positions):
    layer, x, lengths = nn.LSTM(3, 4, 2), rnnx.tensor(normal(40, 3, 3), requires_grad=True), [2, 40, 22]
    leaves = [x, *layer.parameters()]
    want = gradients(layer(x, lengths=lengths)[1][1], leaves)
    layer.recompute, made = True, cut(positions)
    c = layer(x, lengths=lengths)[1][1]
    for leaf in leaves:
        leaf.grad = None
    weighted_sum(c).backward(retain_graph=True)
    assert_close([leaf.grad for leaf in leaves], want)
    assert_close(gradients(c, leaves), want)
    assert len(made) >= 60 // positions


@pytest.mark.core
def test_equal_windows_come_to_run_from_command_buffers(device, cut, monkeypatch):
    layer, x = nn.LSTM(3, 4, 2), rnnx.tensor(normal(12, 2, 3), requires_grad=True)
    leaves = [x, *layer.parameters()]
    want = [layer(x), gradients(layer(x), leaves)]
    layer.recompute, made = True, cut(4)
    for _ in range(3):
        planned = counted(monkeypatch, fused, "run")
        assert_close([layer(x), gradients(layer(x), leaves)], want)
    assert len(made) == 3 * 2 * 6
    assert len(planned) == 2 * 2 or not device._can_replay or device.backend == "cuda"  # the last window's


def test_windows_that_the_loss_does_not_reach_get_zeros(cut):
    class Last(nn.Cell):
        def forward(self, x, h):
            return x.tanh()

    model, x = nn.Sequencer(Last(3), recompute=True), rnnx.tensor(normal(6, 2, 3), requires_grad=True)
    cut(4)
    model(x)[1][0].sum().backward()
    assert_close(x.grad, (np.arange(6) == 5)[:, None, None] / np.cosh(x.numpy()) ** 2)


def test_a_weight_that_is_written_before_the_backward_pass_is_refused():
    layer = nn.GRU(3, 4, recompute=True)
    y = layer(normal(5, 2, 3))[0]
    layer.weight_hh_l0.copy_(0)
    with pytest.raises(RuntimeError, match="written in place"):
        y.sum().backward()


def test_a_cell_whose_backward_loop_is_declined_goes_stepwise(cut, monkeypatch):
    layer, x = nn.GRU(3, 4, 2, recompute=True), normal(9, 2, 3)
    want = gradients(layer(x), list(layer.parameters()))
    cut(4)
    monkeypatch.setattr(rnnx.device(), "declines", lambda loop, dtype: "it is backward" if loop.backward else None)
    with pytest.warns(UserWarning, match="it is backward"):
        assert_close(gradients(layer(x), list(layer.parameters())), want)


def test_tokens_are_still_multiplied_as_a_table(cut, monkeypatch):
    model, tokens = nn.Sequencer(nn.Embedding(3, 4), nn.GRU(4, 5)), np.arange(60).reshape(20, 3) % 3
    want, made, device, heights = model(tokens), cut(15), rnnx.device(), []
    matmul = device.matmul
    monkeypatch.setattr(device, "matmul", lambda a, *others: heights.append(a.shape[1]) or matmul(a, *others))
    assert_close(inferred(lambda: model(tokens)), want)
    assert heights == [3] * len(made) == [3] * 4


def test_a_captured_update(device, cut, monkeypatch):
    def losses(wrap, **options):
        rnnx.manual_seed(0)
        layer = nn.LSTM(3, 4, 2, zoneout=0.2, **options)
        sgd = optim.SGD(layer.parameters(), lr=0.1)

        @wrap
        def update(x):
            sgd.zero_grad()
            loss = layer(x)[0].square().sum()
            loss.backward()
            sgd.step()
            return loss

        return [update(normal(9, 2, 3, seed=seed)) for seed in range(5)], list(layer.parameters())

    want, made = losses(lambda plain: plain), cut(6)
    assert_close(losses(lambda plain: plain, recompute=True), want)
    assert len(made) == 5 * 3

    monkeypatch.setattr(windows, "Window", Window)  # noting a window is an effect, which no replay may skip
    captured = []
    assert_close(losses(lambda plain: captured.append(rnnx.capture(plain)) or captured[0], recompute=True), want)
    assert bool(captured[0].args[0].replays) == device._can_replay


@pytest.mark.parametrize(("learns", "most"), [(False, 1.5), (True, 4)])
def test_little_is_held_beside_the_output(monkeypatch, learns, most):
    monkeypatch.setattr(type(rnnx.device()), "window_bytes", 1 << 20)
    layer, x = nn.LSTM(32, 32, recompute=True), rnnx.tensor(normal(384, 128, 32), requires_grad=learns)
    layer.requires_grad_(learns)
    tracemalloc.start()
    try:
        outputs = layer(x)
        if learns:
            outputs[0].sum().backward()
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert 1 < peak / (4 * flatten(outputs)[0].numel()) < most
