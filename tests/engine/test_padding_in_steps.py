"""A cell that mixes the rows of its batch sees only the live ones, as in a loop over a packed sequence."""

import numpy as np
import pytest

import rnnx
from rnnx import nn
from tests.helpers import assert_close, gradients, library, normal, stepwise

pytestmark = [pytest.mark.filterwarnings("ignore:.*step by step"), pytest.mark.on("numpy", "cpu")]

STEPS, BATCH, SIZE = 9, 4, 4
LIVE = np.arange(STEPS)[:, None] < [9, 0, 9, 6]
LIVE[1, 0] = False
X = np.where(LIVE[..., None], normal(STEPS, BATCH, SIZE), np.nan)
CONTEXT = np.where(LIVE.any(0)[:, None], normal(BATCH, SIZE), np.nan)

# Each is the same text for rnnx and for PyTorch.
STATISTICS = {
    "batch norm": lambda m, v: m.norm(v),
    "batch norm along an axis": lambda m, v: m.norm(v[:, :, None] * v[:, None]).mean(2),
    "mean": lambda m, v: v - v.mean(0),
    "deviation": lambda m, v: v / (v.std(0) + 1),
    "norm of all": lambda m, v: v / v.tanh().reshape(-1, 2).norm(),
    "softmax": lambda m, v: v.softmax(0),
    "a product along the batch": lambda m, v: v @ (v.T @ v).tanh(),
    "a branch": lambda m, v: v if (v > 2).any() else -v,
    "a count of all": lambda m, v: v / (1 + (v > 0).sum()),
    "maximum": lambda m, v: v / v.abs().amax(),
    "a sum along another axis of that size": lambda m, v: v + v.T.sum(0)[:, None] + v.expand(BATCH, -1, -1).mean(0),
}
OTHERS = {
    "attention": lambda m, v: (v @ v.T).softmax(1) @ v,
    "neighbours": lambda m, v: v.roll(1, 0),
    "its length": lambda m, v: v - v.sum(0) / len(v),
    "a transposed mean": lambda m, v: v - v.T.mean(1),
}


class Mixing(nn.Cell):
    def __init__(self, mix):
        super().__init__(state_size=SIZE)
        self.mix, self.linear, self.norm = mix, nn.Linear(SIZE, SIZE), nn.BatchNorm1d(SIZE, eps=0.1)

    def forward(self, x, h, context):
        return self.mix(self, self.linear(h + context) + x).tanh()


def assert_like_a_packed_loop(cell):
    torch = library("torch")
    theirs = torch.nn.ModuleDict({"linear": torch.nn.Linear(SIZE, SIZE), "norm": torch.nn.BatchNorm1d(SIZE, eps=0.1)})
    theirs.load_state_dict({name: torch.from_numpy(value) for name, value in cell.state_dict().items()})
    x, context = (torch.tensor(value, requires_grad=True) for value in (X, CONTEXT))
    h, outputs = torch.zeros(BATCH, SIZE), []
    for t, live in enumerate(torch.from_numpy(LIVE)):
        h = h.index_put([live], cell.mix(theirs, theirs.linear(h[live] + context[live]) + x[t, live]).tanh())
        outputs.append(h * live[:, None])
    want = torch.stack(outputs), h
    want_gradients = gradients(want, [x, context, *theirs.parameters()])

    x, context = (rnnx.tensor(value, requires_grad=True) for value in (X, CONTEXT))
    got = nn.Sequencer(cell)(x, mask=LIVE, context=context)
    assert_close(got, want)
    assert_close(gradients(got, [x, context, *cell.parameters()]), want_gradients, 1e-3)
    assert_close(list(cell.buffers()), list(theirs.buffers()))


@pytest.mark.parametrize("name", STATISTICS | OTHERS)
def test_padding_changes_no_output_gradient_or_statistic(device, name):
    assert_like_a_packed_loop(Mixing((STATISTICS | OTHERS)[name]))


@pytest.mark.parametrize("name", STATISTICS)
def test_nor_where_a_hook_sees_all_the_rows(device, name):
    cell, seen = Mixing(STATISTICS[name]), []
    cell.register_forward_hook(lambda module, args, output: seen.append(len(output)))
    assert_like_a_packed_loop(cell)
    assert seen == [BATCH] * STEPS


@pytest.mark.parametrize("name", ["batch norm", "mean"])
def test_a_cell_that_holds_a_row_for_each_keeps_them_all(device, name):
    holding = Mixing(lambda m, v: STATISTICS[name](m, v) + m.memory)
    holding.memory = rnnx.tensor(CONTEXT).nan_to_num()
    plain = Mixing(lambda m, v: STATISTICS[name](m, v))
    plain.load_state_dict(holding.state_dict())
    options = {"mask": LIVE[:1], "context": CONTEXT}
    got, want = (nn.Sequencer(cell)(X[:1], **options)[0].numpy() for cell in (holding, plain))
    assert_close(got, np.tanh(np.arctanh(want) + holding.memory.numpy()) * LIVE[0, :, None])


@pytest.mark.parametrize("name", ["batch norm", "mean", "attention"])
def test_a_single_step_leaves_its_masked_rows_out(device, name):
    model = nn.Sequencer(Mixing((STATISTICS | OTHERS)[name]))
    with rnnx.no_grad():
        for t in [0] * 4 + [1] * 4 + [7, 0]:
            got = model.step(X[t], mask=LIVE[t], context=CONTEXT)[0].numpy()
            assert_close(got[LIVE[t]], model.step(X[t, LIVE[t]], context=CONTEXT[LIVE[t]])[0])


def test_batch_norm_takes_its_averages_for_a_row_that_outlives_the_others(device):
    cell, x, context = Mixing(STATISTICS["batch norm"]), normal(3, 2, SIZE), normal(2, SIZE)
    y, _ = nn.Sequencer(cell)(x, lengths=[2, 3], context=context)
    y.sum().backward()
    assert cell.norm.num_batches_tracked.item() == 2
    assert_close(y[2, 1:], cell.eval()(x[2, 1:], y[1, 1:], context=context[1:]))


def test_the_context_of_a_row_of_padding_is_never_read_by_a_fused_cell(device):
    cell = Mixing(None)
    cell.forward = lambda x, h, context: (h + x + cell.linear(context)).tanh()
    got, want = (
        gradients(nn.Sequencer(cell)(X, mask=LIVE, context=context), [cell.linear.weight])
        for context in (CONTEXT, np.nan_to_num(CONTEXT))
    )
    assert_close(got, want)


def test_a_locked_mask_stays_with_its_row_as_others_end(device):
    cell = Mixing(lambda m, v: m.drop(0 * v.mean(0) + 0 * v + 1)[0])
    cell.drop = nn.LockedDropout(0.5)
    y = nn.Sequencer(cell)(X, mask=LIVE, context=CONTEXT)[0].numpy()
    assert_close(y, y[0] * LIVE[..., None], 0)


def test_a_function_makes_no_gradient_of_a_masked_row(device):
    class Normalising(rnnx.Function):
        @staticmethod
        def forward(ctx, v):
            return v

        @staticmethod
        def backward(ctx, g):
            return g / g.norm(dim=1, keepdim=True)

    cell = Mixing(lambda m, v: Normalising.apply(v))

    def found():
        return gradients(nn.Sequencer(cell)(X, mask=LIVE, context=CONTEXT), list(cell.linear.parameters()))

    fused = found()
    with stepwise():
        assert_close(found(), fused)


@pytest.mark.parametrize("name", ["batch norm", "mean", "attention"])
def test_a_captured_call_follows_its_mask(device, name):
    model = nn.Sequencer(Mixing((STATISTICS | OTHERS)[name]))

    def call(x, mask):
        return model(x, mask=mask, context=np.ones((BATCH, SIZE)))[0].detach()

    captured = rnnx.capture(call)
    for seed, rows in enumerate([[0, 1, 2, 3]] * 4 + [[1, 0, 3, 2]] * 4):
        x = normal(STEPS, BATCH, SIZE, seed=seed)
        assert_close(captured(x, LIVE[:, rows]), call(x, LIVE[:, rows]))
