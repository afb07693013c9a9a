import numpy as np
import pytest

import rnnx
from examples.cells import IndRNN
from rnnx import nn
from rnnx._engine import dispatch
from tests.helpers import assert_close, flatten, gradients, normal, paths

X, TOKENS = normal(6, 3, 4), np.arange(18).reshape(6, 3) % 7


def stack(**options):
    inner = nn.Sequencer(nn.GRUCell(5, 4), nn.Tanh())
    return nn.Sequencer(nn.Sequential(nn.Linear(4, 3), nn.LSTMCell(3, 5)), inner, nn.RNN(4, 2, 2), **options)


def test_the_state_is_flat_and_the_members_run_in_turn(device):
    model = stack()
    y, state = model(X)
    (linear, cell), (gru, _), layer = model
    lower, first = nn.Sequencer(cell)(linear(X))
    middle, second = nn.Sequencer(gru)(lower)
    assert_close([y, state], [layer(middle.tanh())[0], first, second, layer(middle.tanh())[1]])
    assert [len(flatten(entry)) for entry in state] == [2, 1, 1]
    assert_close(model(X, [None, None, None]), [y, state], 0)


def test_the_outermost_batch_first_governs():
    inner = nn.GRU(4, 2, batch_first=True)
    assert_close(nn.Sequencer(inner)(X)[0], inner(X.swapaxes(0, 1))[0].transpose(0, 1))


def test_steps_under_autograd_equal_one_call(device):
    model, mask, reset = stack(batch_first=True), normal(3, 6) > -0.5, normal(3, 6, seed=1) > 1
    state, outputs, leaves = None, [], list(model.parameters())
    for t in range(6):
        y, state = model.step(X[t], state, mask=mask[:, t], reset=reset[:, t])
        outputs.append(y)
    got, want = [rnnx.stack(outputs, 1), state], model(X.swapaxes(0, 1), mask=mask, reset=reset)
    assert_close([got, gradients(got, leaves)], [want, gradients(want, leaves)])


def test_a_view_that_is_not_contiguous_equals_its_copy(device):
    model = nn.BiSequencer(nn.Sequencer(nn.LSTMCell(201, 8), batch_first=True), merge="sum")
    view = normal(201, 100, 32).T[::-2]
    assert view.shape == (16, 100, 201) and not view.flags.contiguous
    want = model(view.copy())
    assert_close(model(view), want, 0)
    assert_close(model(rnnx.tensor(normal(201, 100, 32)).T[::-2]), want, 0)


@pytest.mark.parametrize("merge", ["concat", "sum"])
def test_a_bisequencer_is_a_bidirectional_layer(device, merge):
    layer, model = nn.GRU(4, 5, bidirectional=True), nn.BiSequencer(nn.GRUCell(4, 5), nn.GRUCell(4, 5), merge)
    weights = layer.state_dict().items()
    model.load_state_dict({("bwd." if "rev" in name else "fwd.") + name.split("_l0")[0]: w for name, w in weights})
    y, state = layer(X, lengths=[6, 2, 4])
    assert_close(model(X, lengths=[6, 2, 4]), [y if merge == "concat" else sum(y.chunk(2, -1)), *state])


def test_a_twin_is_freshly_initialised_even_for_a_users_cell():
    forward = nn.Sequencer(nn.Linear(4, 3), IndRNN(3, 5), nn.LSTM(5, 2))
    before = forward.state_dict()
    twin = nn.BiSequencer(forward).bwd.state_dict()
    assert_close(list(forward.state_dict().values()), list(before.values()), 0)
    assert all((twin[name] != weight).all() for name, weight in before.items())


def test_members_without_state_and_whole_layers_run_once(device, monkeypatch):
    seen, loops = [], []

    class Spy(nn.Module):
        def forward(self, x):
            seen.append(x.shape)
            return x

    run = dispatch.run_stack
    monkeypatch.setattr(dispatch, "run_stack", lambda *args: loops.append(args) or run(*args))
    nn.Sequencer(Spy(), nn.LSTM(4, 5), Spy())(X, lengths=[6, 1, 0])
    assert seen == [(7, 4), (7, 5)] and len(loops) == 1


def test_a_layer_with_its_own_forward_is_not_bypassed():
    class Doubled(nn.GRU):
        def forward(self, x, state=None, **masks):
            y, state = super().forward(x, state, **masks)
            return 2 * y, state

    doubled, plain, flags = Doubled(4, 2, batch_first=True), nn.GRU(4, 2), {"lengths": [6, 2, 4], "reset": TOKENS == 3}
    plain.load_state_dict(doubled.state_dict())
    y, state = nn.BiSequencer(plain, plain)(X, **flags)
    assert_close(nn.BiSequencer(doubled, doubled, batch_first=False)(X, **flags), [2 * y, state])


def test_a_module_that_hides_a_cell_is_refused():
    class Holder(nn.Module):
        def __init__(self):
            self.inner = nn.ModuleList([nn.GRUCell(2, 2)])

    with pytest.raises(ValueError, match=r"Holder holds a GRUCell \(as 'inner.0'\).*nn.Cell"):
        nn.Sequencer(nn.Sequential(Holder()))


@pytest.mark.parametrize("make", [stack, lambda: nn.LSTM(4, 3, 2)])
def test_remember_carries_a_detached_state_until_forget(device, make):
    model = make()
    whole, (first, state) = model(X)[0], model(X[:2])
    model.remember()(X[:2])[0].sum().backward()
    rest = model(X[2:])[0]
    rest.sum().backward()
    assert_close(rest, whole[2:])
    assert_close(model(X[2:], state)[0], whole[2:])
    with pytest.raises(ValueError, match=r"batch of 3, but got a batch of 2.*forget"):
        model(X[:, :2])
    assert_close(model.forget()(X[:2])[0], first)


def test_remember_applies_only_in_its_mode_and_to_members_too():
    layer = nn.GRU(4, 3)
    model, whole = nn.Sequencer(layer), layer(X)[0]
    layer.remember("train")
    model(X[:2])
    assert_close(model.eval()(X)[0], whole)
    assert_close(model.train()(X[2:])[0], whole[2:])
    assert_close(model.forget()(X)[0], whole)


@pytest.mark.parametrize("model", [nn.GRU(4, 3, bidirectional=True), nn.Sequencer(nn.BiSequencer(nn.GRUCell(4, 3)))])
def test_a_bidirectional_module_refuses_remember_and_step(model):
    for action in (model.remember, lambda: model.step(X[0])):
        with pytest.raises(ValueError, match="bidirectional"):
            action()


def test_any_state_can_be_selected_and_detached(device):
    model, rows = stack(), [2, 2, 0]
    state = model(X)[1]
    assert_close(nn.select_state(state, rnnx.tensor(rows)), model(X[:, rows])[1])
    assert not any(part.requires_grad for part in flatten(nn.detach_state(state)))
    assert nn.select_state((None,), rows) == (None,)


def test_a_state_of_the_wrong_form_is_named():
    with pytest.raises(ValueError, match=r"tuple of 3.*got a tuple of 2"):
        stack()(X, (None, None))
    with pytest.raises(ValueError, match=r"GRUCell expects a state of shape \(batch, size\) = \(3, 4\), got \(2, 4\)"):
        stack()(X, (None, np.zeros((2, 4)), None))


def test_a_cell_deep_in_a_sequencer_takes_a_bare_layers_path(device):
    members = nn.Embedding(7, 4), nn.Dropout(0.1), nn.LSTMCell(4, 5), nn.Linear(5, 3), nn.ReLU()
    (record,) = explanation = rnnx.explain(nn.Sequencer(nn.Sequential(*members)), TOKENS)
    assert (record.name, [record.path]) == ("0.2", paths(nn.LSTM(4, 5), X))
    assert str(explanation).splitlines()[1].split()[:2] == ["0.2", record.path]


@pytest.mark.parametrize("activation", ["tanh", rnnx.tanh])
def test_a_default_spelled_out_is_the_default(device, activation):
    assert rnnx.explain(nn.LSTM(4, 5, activation=activation), X) == rnnx.explain(nn.LSTM(4, 5), X)


def test_a_replaced_activation_is_fused_and_named(device):
    (record,) = rnnx.explain(nn.LSTM(4, 5, activation=lambda v: v / (1 + v.abs())), X)
    assert record.path == "fused" and "activation=<lambda>" in record.reason


def test_explain_changes_nothing():
    class Model(nn.Module):
        def __init__(self):
            self.layer, self.cell = nn.GRU(4, 3, zoneout=0.5).remember(), nn.RNNCell(3, 2)
            self.register_buffer("calls", rnnx.zeros(()))

        def forward(self, x):
            self.calls.copy_(self.calls + 1)
            return self.cell(self.layer(x)[0][-1]) + self.calls

    results = []
    for explained in (False, True):
        rnnx.manual_seed(0)
        model = Model()
        model(X)
        if explained:
            assert [(r.name, r.path) for r in rnnx.explain(model, X)] == [("layer", "fused"), ("cell", "stepwise")]
        results.append(model(X))
    assert_close(*results, 0)
