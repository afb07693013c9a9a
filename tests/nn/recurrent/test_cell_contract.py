"""Separate outputs, shaped states, dicts of inputs and contexts, against loops in PyTorch."""

import warnings

import numpy as np
import pytest

import rnnx
from rnnx import interop, nn
from tests.helpers import assert_close, gradients, library, normal, paths, stepwise

torch = library("torch")

TOKENS, FEATURES = np.arange(15).reshape(5, 3) % 7, normal(5, 3, 4)
MASK, RESET = normal(5, 3) > -0.6, normal(5, 3, seed=1) > 0.8


def captioner(F, base, **sizes):  # noqa: N803 (a library)
    class Captioner(base):
        def __init__(self):
            super().__init__(**sizes)
            self.embedding, self.read = F.nn.Embedding(7, 4), F.nn.Linear(8, 6)

        def forward(self, x, state, context):
            memory, h = state
            seen = F.stack([self.embedding(x["tokens"]), x["features"] * context["gain"] + h], 1)
            memory = (0.5 * memory + seen).tanh()
            return self.read(memory.reshape(len(h), 8)), (memory, memory.sum(1))

    return Captioner()


def ours():
    return captioner(rnnx, nn.Cell, state_size=((2, 4), 4), output_size=6)


def torch_loop(cell, features, gain, reverse):
    state, outputs = (torch.zeros(3, 2, 4), torch.zeros(3, 4)), {}

    def rows(flags, like):
        return torch.tensor(flags).reshape(3, *[1] * (like.ndim - 1))

    for t in range(5)[:: -1 if reverse else 1]:
        cut = RESET[t] if not reverse else RESET[t + 1] if t < 4 else np.zeros(3, bool)
        state = [s * ~rows(cut, s) for s in state]
        y, new = cell({"tokens": torch.tensor(TOKENS[t]), "features": features[t]}, state, {"gain": gain})
        state = [torch.where(rows(MASK[t], a), a, b) for a, b in zip(new, state, strict=True)]
        outputs[t] = y * rows(MASK[t], y)
    return [torch.stack([outputs[t] for t in range(5)]), state[0].reshape(3, 8), state[1]]


@pytest.mark.parametrize("fused", [True, False])
def test_the_whole_contract_agrees_with_pytorch_in_both_directions(device, fused):
    cell, theirs = ours(), captioner(torch, torch.nn.Module)
    cell.load_state_dict(theirs.state_dict())
    given = [rnnx.tensor(value, requires_grad=True) for value in (FEATURES, normal(3, 4))]
    wanted = [torch.tensor(value, requires_grad=True) for value in (FEATURES, normal(3, 4))]
    model, x = nn.BiSequencer(cell, cell), {"tokens": np.where(MASK, TOKENS, 99), "features": given[0]}
    options = {"mask": MASK, "reset": RESET, "context": {"gain": given[1]}}
    assert paths(model, x, **options) == ["fused"]
    with warnings.catch_warnings() if fused else stepwise():
        got = model(x, **options)
    (forward, *first), (backward, *second) = (torch_loop(theirs, *wanted, reverse) for reverse in (False, True))
    want = [torch.cat([forward, backward], -1), first, second]
    assert_close(got, want)
    assert_close(gradients(got, [*given, *cell.parameters()]), gradients(want, [*wanted, *theirs.parameters()]))


@pytest.mark.parametrize("how", ["plain", "captured"])
def test_steps_equal_one_call(device, how):
    model, context = nn.Sequencer(ours(), nn.Tanh(), batch_first=True), {"gain": normal(3, 4)}
    step, state, outputs = rnnx.capture(model.step) if how == "captured" else model.step, None, []
    with rnnx.no_grad():
        for t in range(5):
            y, state = step({"tokens": TOKENS[t], "features": FEATURES[t]}, state, MASK[t], RESET[t], context=context)
            outputs.append(y)
    x = {"tokens": TOKENS.T, "features": FEATURES.swapaxes(0, 1)}
    assert_close([rnnx.stack(outputs, 1), state], model(x, mask=MASK.T, reset=RESET.T, context=context))


def test_a_direct_call_returns_the_output_and_a_flat_state():
    y, state = ours()({"tokens": TOKENS[0], "features": FEATURES[0]}, None, context={"gain": 1})
    assert (y.shape, [part.shape for part in state]) == ((3, 6), [(3, 8), (3, 4)])


class Splitting(nn.Module):
    def forward(self, x):
        return {"tokens": (x[:, 0] > 0).to("int64"), "features": x}


def test_a_plain_member_may_return_a_dict_and_a_context_passes_through_members():
    class Wrapped(nn.Sequencer):
        def forward(self, x, state=None, **options):
            return super().forward(x, state, **options)

    cell, context = ours(), {"gain": normal(3, 4)}
    want = nn.Sequencer(cell)({"tokens": (FEATURES[..., 0] > 0) * 1, "features": FEATURES}, context=context)[0]
    for inner in (nn.Sequencer(Splitting(), cell, mask_zero=True), Wrapped(Splitting(), cell, batch_first=True)):
        assert_close(nn.Sequencer(inner)(FEATURES, context=context)[0], want)


class Readout(nn.Cell):
    def __init__(self, result=lambda y, h: (y, h)):
        super().__init__(state_size=((2, 2),), output_size=3)
        self.result, self.read = result, nn.Linear(4, 3)

    def forward(self, x, state):
        h = (state[0] + x.reshape(-1, 2, 2)).tanh()
        return self.result(self.read(h.reshape(-1, 4)), (h,))


def test_an_attribute_named_output_size_changes_nothing():
    cell = nn.GRUCell(4, 2)
    cell.output_size = 9
    assert cell(FEATURES[0]).shape == (3, 2)


def test_an_output_and_a_shaped_state_are_exported(tmp_path):
    runtime, model = library("onnxruntime"), nn.Sequencer(Readout())
    interop.to_onnx(model, tmp_path / "m.onnx", lengths=True, state=True)
    start, lengths = normal(3, 4), np.array([5, 0, 2])
    got = runtime.InferenceSession(tmp_path / "m.onnx").run(None, {"x": FEATURES, "lengths": lengths, "state_0": start})
    assert_close(got, model(FEATURES, [(start,)], lengths=lengths))
    with pytest.raises(ValueError, match="takes a context"):
        interop.to_onnx(ours(), tmp_path / "m.onnx", example=FEATURES)


BOTH = {"tokens": TOKENS, "features": FEATURES}


@pytest.mark.parametrize(
    "call, message",
    [
        (lambda: nn.Sequencer(Readout(lambda y, h: h))(FEATURES), r"an output of shape \(3, 3\), and then"),
        (lambda: nn.Sequencer(Readout(lambda y, h: (y, (y,))))(FEATURES), r"\(3, 2, 2\)\) in float32; got"),
        (lambda: nn.Sequencer(ours(), mask_zero=True)(BOTH), "mask_zero needs one array"),
        (lambda: nn.Sequencer(ours())({**BOTH, "tokens": TOKENS.T}), "share their first two axes"),
        (lambda: nn.Sequencer(ours())(BOTH, context={"gain": FEATURES}), r"batch, of 3.*for 'gain'"),
        (lambda: nn.Sequencer(ours())(BOTH, context={"gain": None}), "dict of such arrays; got None for 'gain'"),
        (lambda: nn.Sequencer(ours())(BOTH, context=(FEATURES[0],) * 3), r"dict of such arrays; got \(array"),
        (lambda: nn.Sequencer(ours())(BOTH, context={}), "dict of such arrays; got {}"),
        (lambda: nn.GRU(4, 2)(FEATURES, context=FEATURES[0]), "no cell whose forward"),
        (lambda: nn.GRU(4, 2)(BOTH), "GRU takes one array"),
        (lambda: nn.Sequencer(nn.GRUCell(4, 2))(BOTH), "GRUCell takes one tensor"),
        (lambda: nn.Sequencer(nn.Tanh())(BOTH), "Tanh takes one tensor"),
        (lambda: nn.Sequencer(ours())({}), "at least one array"),
        (lambda: nn.Cell(((2, 0), 3)), "state_size must be"),
        (lambda: nn.Cell(3, output_size=0), "output_size must be"),
    ],
)
def test_a_broken_contract_is_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()
