import copy

import numpy as np
import pytest
import torch

import rnnx
from rnnx import interop, nn
from tests.helpers import assert_close, fast_paths, gradients, library, normal, paths

X, LENGTHS = normal(5, 3, 4), [5, 2, 4]


def recorded(module, seen=None):
    seen = [] if seen is None else seen
    return seen, module.register_forward_hook(lambda module, args, output: seen.append(output))


def test_hooks_run_in_pytorchs_order_and_replace_outputs_until_removed():
    def results(F):  # noqa: N803
        layer, x = F.nn.Tanh(), F.tensor(X)
        first = layer.register_forward_hook(lambda module, args, y: y + args[0])
        layer.register_forward_hook(lambda module, args, kwargs, y: y * 2 + len(kwargs), prepend=True, with_kwargs=True)
        with layer.register_forward_hook(lambda module, args, y: y * (module is layer) - 1):
            found = [layer(x)]
        found += [layer(x), layer.forward(x)]
        first.remove(), first.remove()
        return [*found, layer(x)]

    assert_close(results(rnnx), results(torch))


class Outer(nn.Cell):
    def __init__(self):
        super().__init__(state_size=6)
        self.gru, self.squash = nn.GRUCell(4, 6), nn.Tanh()

    def forward(self, x, h):
        return self.squash(self.gru(x, h) * 1).sigmoid()


@pytest.mark.parametrize("place", ["0", "0.gru", "0.squash"])
def test_a_hook_on_or_inside_a_cell_sees_every_step_and_says_so(device, place):
    model = nn.Sequencer(Outer())
    fused, leaves, target = model(X), list(model.parameters()), dict(model.named_modules())[place]
    seen, handle = recorded(target)
    (record,) = rnnx.explain(model, X)
    assert record.path == "stepwise" and f"a forward hook on {type(target).__name__}" in record.reason and not seen
    with pytest.warns(UserWarning, match="Outer runs step by step.*forward hook"):
        got = model(X)
    rest = {"0": lambda y: y, "0.gru": lambda y: y.tanh().sigmoid(), "0.squash": rnnx.sigmoid}[place]
    assert_close([rest(rnnx.stack(seen)), got, gradients(got, leaves)], [fused[0], fused, gradients(fused, leaves)])
    handle.remove()
    assert paths(model, X) == ["fused"]


@pytest.mark.filterwarnings("ignore:.*step by step")
def test_a_hook_may_replace_a_cells_state_but_not_its_form():
    cell = nn.LSTMCell(4, 2)
    with cell.register_forward_hook(lambda cell, args, state: (state[0] * 0 + args[1][0] + 1, state[1])):
        assert nn.Sequencer(cell)(X, lengths=LENGTHS)[1][0][0][:, 0].tolist() == LENGTHS
    cell.register_forward_hook(lambda cell, args, state: state[0])
    with pytest.raises(ValueError, match="must return its next state"):
        nn.Sequencer(cell)(X)


def test_a_hook_on_a_layer_sees_the_whole_sequence_and_changes_nothing(device):
    layer, flags = nn.GRU(4, 4, 2, dropout=0.5, batch_first=True), {"lengths": LENGTHS, "reset": X[..., 0] > 1}
    model = nn.BiSequencer(nn.Residual(layer), layer, batch_first=False)
    rnnx.manual_seed(1)
    want = model(X, **flags)
    seen, _ = recorded(layer)
    assert set(paths(model, X)) <= fast_paths()
    rnnx.manual_seed(1)
    assert_close(model(X, **flags), want, 0)
    assert len(seen) == 2
    assert_close(seen[1], [want[0][..., 4:].flip(0).transpose(0, 1), want[1][1]], 0)


def test_a_hook_on_a_member_replaces_its_output():
    inner, layer = nn.Sequential(nn.Linear(4, 3), nn.GRUCell(3, 4)), nn.RNN(4, 2)
    model = nn.Sequencer(inner, nn.Sequencer(layer))
    y, state = layer(2 * nn.Sequencer(inner)(X, lengths=LENGTHS)[0], lengths=LENGTHS)
    inner.register_forward_hook(lambda module, args, rows: 2 * rows)
    model[1].register_forward_hook(lambda module, args, output: (-output[0], output[1]))
    got = model(X, lengths=LENGTHS)
    assert_close([got[0], got[1][1]], [-y, state])


@pytest.mark.parametrize("how", ["hook", "forward"])
@pytest.mark.parametrize("change", [lambda y, h: (y.transpose(0, 1), h), lambda y, h: (y[::2], h), lambda y, h: y])
def test_a_member_must_keep_its_steps_its_batch_and_its_state(how, change):
    layer = nn.GRU(4, 4)
    if how == "hook":
        layer.register_forward_hook(lambda module, args, output: change(*output))
    else:
        layer.forward = lambda *args: change(*nn.GRU.forward(layer, *args))
    with pytest.raises(ValueError, match=r"GRU must return the outputs, .* \(steps, batch\) = \(5, 3\), and the state"):
        nn.Sequencer(layer)(X)


@pytest.mark.filterwarnings("ignore:.*step by step")
@pytest.mark.parametrize("place", ["", "0", "1", "1.0", "2", "3"])
@pytest.mark.parametrize("how", ["step", "call", "captured"])
@pytest.mark.on("cpu")
def test_no_replay_skips_a_hook(device, place, how, recwarn):
    model = nn.Sequencer(nn.LSTM(4, 4), nn.Sequential(nn.Linear(4, 4)), nn.GRUCell(4, 4), nn.CausalConv(4, 4, 2))
    function, x = (model, X[:1]) if how == "call" else (model.step, X[0])
    function = rnnx.capture(function) if how == "captured" else function
    options = {} if how == "call" else {"reset": np.zeros(3, bool)}
    with rnnx.no_grad():
        want = [function(x, **options) for _ in range(4)]
        seen, handle = recorded(dict(model.named_modules())[place])
        assert_close([function(x, **options) for _ in range(4)], want, 1e-6)
        handle.remove()
        assert_close([function(x, **options) for _ in range(4)], want, 1e-6)
    assert len(seen) == 4
    assert any("cannot be replayed" in str(w.message) and "hook" in str(w.message) for w in recwarn) == (
        how == "captured"
    )


@pytest.mark.on("cpu")
def test_no_replay_skips_the_hook_of_a_cell_that_is_called_directly(device):
    cell = nn.GRUCell(4, 2)
    with rnnx.no_grad():
        want = [cell(X[0]) for _ in range(4)]
        seen, _ = recorded(cell)
        assert_close([[cell(X[0]) for _ in range(4)], seen], [want, want], 0)


def test_a_copy_keeps_hooks_under_its_own_handles_and_a_twin_has_none():
    layer = nn.RNN(4, 2)
    seen, layer.handle = recorded(layer)
    other = copy.deepcopy(layer)
    other(X)
    other.handle.remove()
    other(X), nn.BiSequencer(layer)(X)
    assert len(seen) == 2


@pytest.mark.parametrize("place", ["", "0", "0.0", "1", "2", "2.gru"])
def test_onnx_refuses_a_hook(place, tmp_path):
    library("onnx")
    model = nn.Sequencer(nn.Sequential(nn.Linear(4, 4)), nn.RNN(4, 4), Outer())
    seen, _ = recorded(dict(model.named_modules())[place])
    with pytest.raises(ValueError, match=r"cannot be written as ONNX.*forward hook"):
        interop.to_onnx(model, tmp_path / "model.onnx")
    assert not seen
