"""A cell that mixes the rows of its batch sees only the live ones, as in a loop over a packed sequence."""

import numpy as np
import pytest

import rnnx
from rnnx import nn
from rnnx._engine import mixing
from tests.helpers import assert_close, gradients, library, normal, paths, stepwise

pytestmark = [pytest.mark.filterwarnings("ignore:.*step by step"), pytest.mark.on("numpy", "cpu")]

STEPS, BATCH, SIZE = 9, 4, 4
LIVE = np.arange(STEPS)[:, None] < [9, 0, 9, 6]
LIVE[1, 0] = False
X = np.where(LIVE[..., None], normal(STEPS, BATCH, SIZE), np.nan)
CONTEXT = np.where(LIVE.any(0)[:, None], normal(BATCH, SIZE), np.nan)


def rows_of(v):
    return v.shape[0]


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
    "an index": lambda m, v: v + v[0],
    "a list of rows": lambda m, v: v + v[[-1]],
    "a flip": lambda m, v: v.flip(0),
    "running sums": lambda m, v: v.cumsum(0),
    "a sort": lambda m, v: v.sort(0)[0],
    "the largest row's number": lambda m, v: v + v.max(0)[1],
    "the largest row's value": lambda m, v: v + v.max(0)[0],
    "a gather": lambda m, v: v.gather(0, v.argsort(0)),
    "a covariance": lambda m, v: v @ (v.T @ v / len(v)),
    "a share of the batch": lambda m, v: v / v.shape[0],
    "a root of its length": lambda m, v: v.view(n := len(v), -1) * n**-0.5,
    "a length from a helper": lambda m, v: v - v.sum(0).div(rows_of(v)),
    "a weight over its length": lambda m, v: v + m.linear.bias / v.size(0),
    "its length as a tensor": lambda m, v: v + v.new_full((SIZE,), len(v)),
    "a branch on its length": lambda m, v: v.sin() if len(v) > 2 else v.cos(),
    "its length in a later branch": lambda m, v: v / len(v) if (v > 2).any() else v,
    "a sum over its size": lambda m, v: v - v.sum() / v.numel(),
    "a reshape": lambda m, v: v.reshape(SIZE, -1).T,
    "a branch on one row": lambda m, v: v if v[-1, 0] > 0 else -v,
    "a mean on the host": lambda m, v: v - float(v.detach().numpy().mean()),
    "neighbours' signs": lambda m, v: v * (v > 0).roll(1, 0),
    "a mean, and then neighbours": lambda m, v: (v - v.mean(0)).roll(1, 0),
    "batch norm, and then neighbours": lambda m, v: m.norm(v).roll(1, 0),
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


@pytest.mark.slow(keep=10)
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


@pytest.mark.parametrize("name", ["batch norm", "mean", "attention", "a share of the batch"])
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


@pytest.mark.slow(keep=1)
@pytest.mark.parametrize("name", ["batch norm", "mean", "attention", "a share of the batch"])
def test_a_captured_call_follows_its_mask(device, name):
    model = nn.Sequencer(Mixing((STATISTICS | OTHERS)[name]))

    def call(x, mask):
        return model(x, mask=mask, context=np.ones((BATCH, SIZE)))[0].detach()

    captured = rnnx.capture(call)
    for seed, rows in enumerate([[0, 1, 2, 3]] * 4 + [[1, 0, 3, 2]] * 4):
        x = normal(STEPS, BATCH, SIZE, seed=seed)
        assert_close(captured(x, LIVE[:, rows]), call(x, LIVE[:, rows]))


class Counting(Mixing):
    steps = 0

    def forward(self, x, h, context):
        self.steps += 1
        return super().forward(x, h, context)


class Branching(Mixing):
    def forward(self, x, h, context):
        return super().forward(x if (x < 99).all() else -x, h, context)


def hooked(mix):
    cell = Mixing(mix)
    cell.linear.register_forward_hook(lambda *_: None)
    return cell


@pytest.mark.slow(keep=15)
@pytest.mark.parametrize("name", OTHERS)
@pytest.mark.parametrize("make", [hooked, Counting, Branching])
def test_mixing_is_found_whatever_stopped_the_trace(device, make, name):
    cell = make(OTHERS[name])
    assert_like_a_packed_loop(cell)
    assert getattr(cell, "steps", STEPS) == STEPS


def test_a_mean_loss_counts_the_live_rows(device):
    class Penalised(nn.Cell):
        def forward(self, x, h):
            return h + nn.mse_loss(x, 0 * x)

    cell = Penalised(1)
    cell.register_forward_hook(lambda *_: None)
    y, _ = nn.Sequencer(cell)(np.array([[[np.nan], [2], [4]]]), mask=np.array([[False, True, True]]))
    assert_close(y[0, :, 0], np.array([0, 10, 10]))


def test_a_sequence_that_runs_along_the_batch_mixes_its_rows(device):
    inner = nn.GRU(SIZE, SIZE)
    cell = Mixing(lambda m, v: inner(v[:, None])[0][:, 0])
    y, _ = nn.Sequencer(cell)(X[:2], mask=LIVE[:2], context=CONTEXT)
    assert_close(y[0][LIVE[0]], cell(X[0, LIVE[0]], None, context=rnnx.tensor(CONTEXT[LIVE[0]])))


def test_a_mixing_step_that_is_taken_again_has_its_effects_once(device):
    cell, seen = Counting(OTHERS["batch norm, and then neighbours"]), []
    cell.register_forward_hook(lambda module, args, output: seen.append(len(output)))
    assert_like_a_packed_loop(cell)
    assert seen == list(LIVE.sum(1))


def test_explain_takes_back_a_step_that_was_taken_again(device):
    cell = Counting(OTHERS["batch norm, and then neighbours"])
    rnnx.explain(nn.Sequencer(cell), X, mask=LIVE, context=CONTEXT)
    assert cell.steps == cell.norm.num_batches_tracked.item() == 0


def test_mixing_that_begins_at_a_later_step(device):
    class Late(nn.Cell):
        def forward(self, x, h):
            return h + (x.roll(1, 0) if h.amax() > 2 else x)

    x = np.arange(3.0)[None, :, None].repeat(4, 0)
    y, _ = nn.Sequencer(Late(1))(x, mask=np.array([[False, True, True]] * 4))
    assert_close(y[..., 0], np.array([[0, 1, 2], [0, 2, 4], [0, 4, 5], [0, 6, 6]]))


def test_late_mixing_with_effects_is_an_error_once(device):
    cell = Counting(lambda m, v: v.roll(1, 0) if m.steps > 3 else v)
    with pytest.raises(RuntimeError, match="have happened twice"):
        nn.Sequencer(cell)(X, mask=LIVE, context=CONTEXT)
    cell.steps = 0
    nn.Sequencer(cell)(X, mask=LIVE, context=CONTEXT)
    assert cell.steps == STEPS


def test_a_mixing_cell_that_holds_rows_is_told_to_take_a_context(device):
    cell = Mixing(lambda m, v: v.roll(1, 0) + m.memory)
    cell.memory = rnnx.ones(BATCH, SIZE)
    with pytest.raises(ValueError, match="as its context"):
        nn.Sequencer(cell)(X, mask=LIVE, context=CONTEXT)


def through_numpy(function, v):
    return rnnx.tensor(function(v.detach().numpy()))


@pytest.mark.parametrize("make", [Mixing, Counting])
@pytest.mark.parametrize(
    "mix",
    [
        lambda m, v: (v + m.memory) / len(v),
        lambda m, v: (v + m.memory).sum(0) / v.shape[0] + v,
        lambda m, v: v + through_numpy(lambda a: a.mean(0), v + m.memory),
        lambda m, v: m.memory + through_numpy(lambda a: a[::-1].copy(), v),
    ],
)
def test_so_is_one_that_counts_them_or_mixes_them_in_numpy(device, make, mix):
    cell = make(mix)
    cell.memory = rnnx.ones(BATCH, SIZE)
    with pytest.raises(ValueError, match="as its context"):
        nn.Sequencer(cell)(X, mask=LIVE, context=CONTEXT)


@pytest.mark.parametrize("count", [lambda v: v / rows_of(v), lambda v: v * len(v) ** -0.5])
def test_a_count_is_found_behind_held_rows_that_do_not_broadcast(device, count):
    cell = Mixing(lambda m, v: count(rnnx.cat([v, m.memory], 1)[:, :SIZE]))
    cell.memory = rnnx.ones(3, SIZE)
    with pytest.raises(ValueError, match="as its context"):
        nn.Sequencer(cell)(X[:, :3], mask=LIVE[:, :3], context=CONTEXT[:3])


@pytest.mark.parametrize(
    "mix",
    [
        lambda m, v: m.memory + through_numpy(np.sin, v),
        lambda m, v: m.memory + v.view(len(v), -1).sin() * (v.shape[1] / SIZE),
    ],
)
def test_a_cell_that_holds_rows_may_use_numpy_on_each_and_read_sizes(device, mix):
    cell, plain = Counting(mix), Mixing(lambda m, v: 1 + v.sin())
    plain.load_state_dict(cell.state_dict())
    cell.memory = rnnx.ones(BATCH, SIZE)
    assert_close(*(nn.Sequencer(each)(X, mask=LIVE, context=CONTEXT) for each in (cell, plain)))
    assert cell.steps == STEPS


def test_a_cell_that_counts_rows_is_fused_only_without_padding(device):
    counting, shaping = (
        nn.Sequencer(Mixing(mix)) for mix in (lambda m, v: v / len(v), lambda m, v: v.view(len(v), -1) / v.shape[1])
    )
    assert paths(counting, X, context=CONTEXT) == paths(counting, X, reset=LIVE, context=CONTEXT) == ["fused"]
    assert "size of its batch" in rnnx.explain(counting, X, mask=LIVE, context=CONTEXT)[0].reason
    assert paths(shaping, X, mask=LIVE, context=CONTEXT) == ["fused"]


def test_a_maximum_leaves_out_the_rows_that_a_cell_holds_for_padding(device):
    cell = Mixing(None)
    cell.memory, cell.ids = rnnx.tensor([[-1.0], [9], [-2], [-3]]), rnnx.tensor([0, 9, 0, 0])
    cell.forward = lambda x, h, context: h + (h + cell.memory).amax(0) + (h.argmax(1) + cell.ids).amax()
    assert_close(nn.Sequencer(cell)(X[:1], mask=LIVE[:1], context=CONTEXT)[0][0, 0], np.full(SIZE, -1))


ROWS_APART = {
    "two transpositions": lambda v: (rnnx.ones(SIZE, SIZE) @ v.T).T,
    "time first": lambda v: v[None].softmax(2)[0],
    "two batches at once": lambda v: sum(rnnx.cat([v, -v]).relu().chunk(2)),
    "heads": lambda v: (v.reshape(-1, 2, 1) @ v.reshape(-1, 1, 2)).sum(2).reshape(len(v), -1),
    "einsum": lambda v: rnnx.einsum("bi,bij->bj", v, v[:, None] * v[..., None]),
    "its own ids": lambda v: v * v[rnnx.arange(len(v)), v.argmax(1)][:, None],
    "columns": lambda v: v[:, [1, 0, 3, 2]].roll(1, 1).cumsum(1).flip(1),
    "sorting": lambda v: v.sort(1).values + v.topk(2).values.sum(1, keepdim=True) + v.max(1, keepdim=True).values,
    "a table": lambda v: rnnx.eye(SIZE)[v.argmax(1)] + nn.functional.one_hot(v.argmin(1), SIZE),
    "a convolution": lambda v: nn.functional.conv1d(v[:, None], rnnx.ones(2, 1, 3), padding=1).sum(1),
    "a depthwise one": lambda v: nn.functional.conv1d(v[:, None], rnnx.ones(1, 1, 3), padding=1)[:, 0],
    "a strided one": lambda v: nn.functional.conv1d(v[:, None], rnnx.ones(2, 1, 2), stride=2).flatten(1),
    "layer norm and dropout": lambda v: nn.functional.dropout(nn.functional.layer_norm(v, (SIZE,)), 0.5),
    "sampling": lambda v: v + v.softmax(1).multinomial(1).reshape(len(v), 1),
    "dropout, time first": lambda v: nn.functional.dropout(v.expand(BATCH, -1, -1), 0.5).sum(0),
    "an inner sequence's output": lambda v: nn.GRU(1, 2, bidirectional=True)(v.T[..., None])[0].mean(0),
    "an inner sequence's state": lambda v: nn.Sequencer(nn.GRUCell(1, SIZE))(v.T[..., None])[1][0],
    "a loss for each": lambda v: v + nn.cross_entropy(v, v.argmax(1), reduction="none")[:, None],
}


@pytest.mark.parametrize("name", ROWS_APART)
def test_a_cell_that_keeps_its_rows_apart_keeps_them_all(device, name):
    cell, seen = Mixing(lambda m, v: ROWS_APART[name](v)), []
    cell.register_forward_hook(lambda module, args, output: seen.append((len(output), output[3].numpy())))
    nn.Sequencer(cell)(X, mask=LIVE, context=CONTEXT)
    assert [rows for rows, _ in seen] == [BATCH] * STEPS
    assert cell not in mixing.mixers
