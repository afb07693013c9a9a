"""CausalConv, Residual and LockedDropout, against PyTorch's layers on each segment of each row."""

import itertools

import numpy as np
import pytest
import torch

import rnnx
from rnnx import interop, nn, optim
from tests.helpers import Runs, assert_close, flatten, gradients, library, normal, paths, with_core

pytestmark = pytest.mark.filterwarnings("error:.*cannot be replayed")

X = normal(9, 4, 6)
MASK, RESET = normal(9, 4, seed=1) > -0.6, normal(9, 4, seed=2) > 0.9
MASK[:, 2] = False
RESET[:, 2], RESET[0, 1] = False, True
FLAGS = {"none": {}, "lengths": {"lengths": [9, 1, 0, 5]}, "both": {"mask": MASK, "reset": RESET}}
# inputs, outputs, kernel, groups, bias
SIZES = [(6, 5, 3, 1, True), (6, 6, 4, 6, False), (6, 9, 2, 3, True), (6, 7, 1, 1, True), (6, 12, 11, 6, True)]


def by_pytorch(conv, x, state, reverse=False, lengths=None, mask=None, reset=None):
    steps, batch, width = x.shape
    live = np.ones((steps, batch), bool) if mask is None else mask
    live = live if lengths is None else np.arange(steps)[:, None] < lengths
    outputs, finals = [[torch.zeros(conv.out_channels)] * batch for _ in range(steps)], []
    for row in range(batch):
        earlier = state[row].reshape(conv.kernel_size[0] - 1, width)
        for t in range(steps)[:: -1 if reverse else 1]:
            boundary = t + reverse  # the one that this direction crosses to reach step t
            if reset is not None and boundary < steps and reset[boundary, row]:
                earlier = torch.zeros_like(earlier)
            if live[t, row]:
                window = torch.cat([earlier, x[t, row][None]])
                outputs[t][row], earlier = conv(window.T)[:, 0], window[1:]
        finals.append(earlier.flatten())
    return torch.stack([torch.stack(step) for step in outputs]), torch.stack(finals)


def check_against_pytorch(sizes, x, flags):
    inputs, outputs, kernel, groups, bias = sizes
    theirs = [torch.nn.Conv1d(inputs, outputs, kernel, groups=groups, bias=bias) for _ in range(2)]
    model = nn.BiSequencer(nn.CausalConv(*sizes))
    for ours, conv in zip((model.fwd, model.bwd), theirs, strict=True):
        ours.load_state_dict(conv.state_dict())
    values = [x, *(normal(x.shape[1], (kernel - 1) * inputs, seed=side) for side in range(2))]
    given, reference = ([library.tensor(v, requires_grad=True) for v in values] for library in (rnnx, torch))

    got = model(given[0], given[1:], **flags)
    sides = [by_pytorch(theirs[side], reference[0], reference[1 + side], side, **flags) for side in range(2)]
    want = torch.cat([y for y, _ in sides], -1), [final for _, final in sides]
    leaves = [*reference, *theirs[0].parameters(), *theirs[1].parameters()]
    assert_close([got, gradients(got, [*given, *model.parameters()])], [want, gradients(want, leaves)])


@pytest.mark.parametrize("flags", FLAGS)
@pytest.mark.parametrize("sizes", with_core(SIZES, SIZES[:1]), ids=str)
def test_a_causal_conv_is_pytorchs_on_each_segment_in_both_directions(device, sizes, flags):
    check_against_pytorch(sizes, X, FLAGS[flags])


@pytest.mark.exhaustive
@pytest.mark.core
@pytest.mark.parametrize("seed", range(25))
def test_a_causal_conv_is_pytorchs_at_odd_sizes(device, seed):
    rng = np.random.default_rng(seed)
    groups, inputs, outputs, kernel, steps, batch = (int(rng.choice([1, 1, 2, 3, 5, 7, 17])) for _ in range(6))
    flags = {"mask": rng.random((steps, batch)) < 0.7, "reset": rng.random((steps, batch)) < 0.2} if seed % 3 else {}
    sizes = (groups * inputs, groups * outputs, kernel, groups, bool(seed % 2))
    check_against_pytorch(sizes, normal(steps, batch, sizes[0]), flags)


def test_a_causal_conv_starts_from_the_weights_of_a_conv1d():
    ours = nn.CausalConv(6, 9, 4, 3).state_dict()
    rnnx.manual_seed(0)
    assert_close(list(ours.values()), list(nn.Conv1d(6, 9, 4, groups=3).state_dict().values()), 0)


@pytest.mark.parametrize("shape, lengths", [((0, 2), None), ((3, 0), None), ((3, 2), [0, 0])])
def test_without_a_live_step_the_state_is_handed_on(device, shape, lengths):
    state = normal(shape[1], 12)
    model = nn.Residual(nn.CausalConv(6, 6, 3), nn.LockedDropout(0.5))
    assert_close(model(normal(*shape, 6), [state], lengths=lengths), [np.zeros((*shape, 6)), state], 0)


def stack(**options):
    block = nn.Residual(nn.LayerNorm(8), nn.CausalConv(8, 8, 4, groups=8), nn.SiLU(), nn.GRUCell(8, 8))
    members = nn.CausalConv(6, 8, 3), nn.LockedDropout(0.3), nn.LSTMCell(8, 8), block, nn.Residual(nn.Linear(8, 8))
    return nn.Sequencer(*members, **options).eval()


def test_a_residual_adds_its_input_and_its_state_is_flat(device):
    model, x = stack(), np.where(MASK[..., None], X, np.nan)
    y, state = model(x, **FLAGS["both"])
    assert [[part.shape for part in flatten(entry)] for entry in state] == [
        [(4, 12)],
        [(4, 8)] * 2,
        [(4, 24)],
        [(4, 8)],
    ]
    want, finals = nn.Sequencer(model[0], model[2])(x, **FLAGS["both"])
    for block in model[3:]:
        inner, own = nn.Sequencer(*block)(want, **FLAGS["both"])
        want, finals = want + inner, finals + own
    leaves = list(model.parameters())
    got = gradients([y, state], leaves)
    assert_close([y, state, got], [want, finals, gradients([want, finals], leaves)])


@pytest.mark.parametrize("how", ["autograd", "no_grad", "captured"])
def test_a_stream_of_steps_equals_one_call(device, how):
    model, runs = stack(batch_first=True), Runs()
    want = model(X.swapaxes(0, 1), mask=MASK.T, reset=RESET.T)

    def step(*arguments):
        runs.add()
        return model.step(*arguments)

    state, outputs, step = None, [], rnnx.capture(step) if how == "captured" else step
    with rnnx.enable_grad() if how == "autograd" else rnnx.no_grad():
        for frame, live, fresh in zip(np.where(MASK[..., None], X, np.nan), MASK, RESET, strict=True):
            y, state = step(frame, state, live, fresh)
            outputs.append(y)
    got, leaves = [rnnx.stack(outputs, 1), state], list(model.parameters())
    assert_close(got, want, 1e-5)
    if how == "autograd":
        assert_close(gradients(got, leaves), gradients(want, leaves))
    assert len(runs) == (2 if how == "captured" and device.backend != "numpy" else len(X))


def test_remembered_chunks_equal_one_call(device):
    model = stack(mask_zero=True)
    x = X * MASK[..., None]
    want = model(x)[0]
    assert_close(want, nn.Sequencer(*model)(x, mask=MASK, reset=~MASK)[0], 1e-5)
    model.remember()
    assert_close(rnnx.cat([model(x[a:b])[0] for a, b in itertools.pairwise([0, 1, 3, 3, 9])]), want, 1e-5)


def session(model, tmp_path, **options):
    interop.to_onnx(model, tmp_path / "model.onnx", **options)
    library("onnx").checker.check_model(tmp_path / "model.onnx", full_check=True)
    return library("onnxruntime").InferenceSession(tmp_path / "model.onnx")


def test_a_stream_in_onnxruntime_equals_one_call(tmp_path):
    model = stack().train()
    served = session(model, tmp_path, state=True)
    want = model.eval()(X)
    state, outputs = [np.zeros(part.shape, "f") for part in flatten(want[1])], []
    for a, b in itertools.pairwise([0, 1, 2, 4, 9]):
        y, *state = served.run(None, {"x": X[a:b]} | {f"state_{k}": part for k, part in enumerate(state)})
        outputs.append(y)
    assert_close([np.concatenate(outputs), state], want, 1e-5)


EXPORTED = {
    **{str(sizes): lambda sizes=sizes: nn.CausalConv(*sizes) for sizes in SIZES},
    **{f"both ways {sizes}": lambda sizes=sizes: nn.BiSequencer(nn.CausalConv(*sizes)) for sizes in SIZES},
    "mask_zero": lambda: stack(mask_zero=True),
    "nested": lambda: nn.Residual(nn.BiSequencer(nn.Residual(nn.CausalConv(6, 6, 2), nn.RNN(6, 6)), merge="sum")),
}


@pytest.mark.parametrize("name", EXPORTED)
def test_onnx_has_the_same_lengths_states_and_directions(name, tmp_path):
    model, x, lengths = EXPORTED[name](), X * ~RESET[..., None], np.array([9, 1, 0, 5])
    state = nn.detach_state(model(X)[1])
    given = {f"state_{k}": part.numpy() for k, part in enumerate(flatten(state))}
    got = session(model, tmp_path, lengths=True, state=True).run(None, {"x": x, "lengths": lengths, **given})
    assert_close(got, model(x, state, lengths=lengths), 1e-5)
    assert_close(session(model, tmp_path).run(None, {"x": x}), model(x), 1e-5)


@pytest.mark.parametrize("sizes", SIZES[:4], ids=str)
def test_a_causal_convs_step_fuses_inside_a_cell(device, sizes):
    class Convolving(nn.Cell):
        def __init__(self, conv):
            super().__init__(max(conv.state_size, 1), output_size=conv.output_size)
            self.conv = conv

        def forward(self, x, state):
            return self.conv.step(x, state) if self.conv.state_size else (self.conv.step(x)[0], state)

    conv = nn.CausalConv(*sizes)
    model, leaves = nn.Sequencer(Convolving(conv)), list(conv.parameters())
    got, want = model(X, **FLAGS["both"])[0], conv(X, **FLAGS["both"])[0]
    assert_close([got, gradients(got, leaves)], [want, gradients(want, leaves)])
    assert paths(model, X) == ["fused"]


@pytest.mark.core
def test_locked_dropout_has_one_mask_for_each_row_and_call_under_any_mask(device):
    drop, x = nn.LockedDropout(0.25), rnnx.ones(9, 4, 2, 100, requires_grad=True)
    y, state = drop(x)
    mask = y.numpy()[0]
    assert state is None and (y.numpy() == mask).all() and len({row.tobytes() for row in mask}) == 4
    assert_close(np.unique(mask), np.array([0, 4 / 3]))
    assert 0.19 < (mask == 0).mean() < 0.31
    y.sum().backward()
    assert_close(x.grad, y, 0)
    assert (drop(x)[0].numpy()[0] != mask).any()

    rnnx.manual_seed(0)
    y, state = nn.Sequencer(drop, batch_first=True)(x.transpose(0, 1), mask=MASK.T, reset=RESET.T)
    assert state == ()
    assert_close(y.transpose(0, 1), mask * MASK[..., None, None], 0)
    assert_close(drop.eval()(x)[0], x, 0)


@pytest.mark.parametrize("method", ["__call__", "step"])
def test_locked_dropout_holds_its_mask_inside_a_cell(device, method):
    class Dropping(nn.Cell):
        def __init__(self):
            super().__init__(state_size=50)
            self.drop = nn.LockedDropout(0.5)

        def forward(self, x, h):
            return getattr(self.drop, method)(x)[0]

    y = nn.Sequencer(Dropping())(np.ones((5, 3, 50)))[0].numpy()
    assert (y == y[0]).all() and set(y[0, 0]) == {0, 2} and (y[0, 0] != y[0, 1]).any()
    assert paths(nn.Sequencer(Dropping()), y) == ["fused"]


def test_a_captured_update_of_such_a_stack_equals_the_plain_one(device):
    def trained(wrap):
        rnnx.manual_seed(0)
        model = stack().train().remember()
        sgd = optim.SGD(model.parameters(), 0.1)

        @wrap
        def update(x):
            sgd.zero_grad()
            loss = model(x, **FLAGS["both"])[0].square().mean()
            loss.backward()
            sgd.step()
            return loss

        return [update(X + step) for step in range(5)], list(model.parameters())

    assert_close(trained(rnnx.capture), trained(lambda function: function), 1e-5)


@pytest.mark.parametrize(
    "action, message",
    [
        (lambda: nn.CausalConv(6, 4, 3, groups=4), "groups must divide its 6 inputs"),
        (lambda: nn.CausalConv(6, 4, 0), "kernel must be an integer of at least 1"),
        (lambda: nn.CausalConv(4, 4, 3)(X), r"inputs = 4\); got .*\(6,\)"),
        (lambda: nn.CausalConv(6, 4, 3)(X, X[0]), r"state of shape .* = \(4, 12\), got \(4, 6\)"),
        (lambda: nn.CausalConv(6, 4, 3)(X.astype(int)), "expects floats"),
        (lambda: nn.Residual(nn.Linear(6, 1))(X), r"one shape; got \(6,\) and \(1,\)"),
        (lambda: nn.LockedDropout(0.5)(X, X[0]), "has no state"),
        (lambda: nn.LockedDropout(0.5)(MASK * 1), "needs floats"),
        (lambda: nn.Sequential(nn.LockedDropout(0.5), nn.Tanh())(X), "Use nn.Sequencer"),
    ],
)
def test_a_mistake_is_named(action, message):
    with pytest.raises((ValueError, TypeError), match=message):
        action()
