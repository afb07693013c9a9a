"""In PyTorch's plain loop, padding changes no live result, whatever keeps the cell from fusing."""

import copy

import pytest

from rnnx._engine import mixing
from rnnx.interop import fuse
from tests.helpers import assert_close
from tests.interop.torch.common import HIDDEN, INPUTS, F, Written, assert_same, leaf, nn, torch

pytestmark = pytest.mark.filterwarnings("ignore:.*runs step by step")

STEPS, BATCH = 5, HIDDEN  # so that no axis can be told by its size
LIVE = torch.ones(STEPS, BATCH, dtype=torch.bool)
LIVE[:2, 0] = LIVE[:, 2] = LIVE[3:, -1] = False


def written_in_place(m, a):
    result = torch.zeros_like(a)
    result[1:] = a[:-1]
    return result


MIXERS = {
    "attention": lambda m, a: (a @ a.T).softmax(1) @ a,
    "a module's attention": lambda m, a: F.scaled_dot_product_attention(a[None], a[None], a[None])[0],
    "neighbours": lambda m, a: a.roll(1, 0),
    "neighbours' signs": lambda m, a: a * (a > 0).roll(1, 0),
    "a gate that is shut": lambda m, a: a + m.gate * a.roll(1, 0),
    "a transposed mean": lambda m, a: a - a.T.mean(1),
    "an index": lambda m, a: a + a[1],
    "running sums": lambda m, a: a.cumsum(0),
    "a sort": lambda m, a: a.sort(0).values,
    "the largest row's number": lambda m, a: a + a.argmax(0),
    "a covariance": lambda m, a: a @ (a.T @ a / len(a)),
    "a sum over its size": lambda m, a: a - a.sum(0) / len(a),
    "a share of the batch": lambda m, a: a / a.shape[0],
    "a root of its length": lambda m, a: a.view(n := len(a), -1).mul(n**-0.5),
    "a shut gate over its length": lambda m, a: a + m.gate / a.size(0),
    "its length as a tensor": lambda m, a: a + torch.tensor([len(a)]),
    "a mean loss": lambda m, a: a + F.mse_loss(a, 0 * a),
    "a branch on one row": lambda m, a: a if a[-1, 0] > 0 else -a,
    "a mean on the host": lambda m, a: a - float(a.detach().numpy().mean()),
    "a write": written_in_place,
    "batch norm, and then neighbours": lambda m, a: m.norm(a).roll(1, 0),
}
ROWS_APART = {
    "two transpositions": lambda m, a: (m.wh.weight @ a.T).T,
    "time first": lambda m, a: a[None].softmax(2)[0],
    "two batches at once": lambda m, a: sum(torch.cat([a, -a]).relu().chunk(2)),
    "einsum": lambda m, a: torch.einsum("bi,bij->bj", a, a[:, None] * a[..., None]),
    "attention in a row": lambda m, a: F.scaled_dot_product_attention(*[a[..., None]] * 3)[..., 0],
    "its own ids": lambda m, a: a * a[torch.arange(len(a)), a.argmax(1)][:, None],
    "columns": lambda m, a: a.roll(1, 1).cumsum(1).flip(1) + a.sort(1).values + a.max(1, keepdim=True).values,
    "a table": lambda m, a: F.embedding(a.argmax(1), m.wh.weight) + F.one_hot(a.argmin(1), HIDDEN),
    "a choice": lambda m, a: torch.where(a > 0, a, m.wh.bias.type_as(a)).masked_fill(a > 9, 0),
    "a checked distribution": lambda m, a: torch.distributions.Normal(a, 1).log_prob(a / 2),
    "statistics": lambda m, a: m.norm(a) - a.mean(0) + a.softmax(0) / a.abs().max() + a.amax(0),
    "a branch on all": lambda m, a: a if (a > 1).any() else -a,
}


def hooked(mix, seen):
    def function(m, a, h):
        m.steps += 1
        return mix(m, a).tanh()

    torch.manual_seed(0)
    cell = Written(function, norm=nn.BatchNorm1d(HIDDEN), gate=nn.Parameter(torch.zeros(())), steps=0)
    reference = copy.deepcopy(cell)
    cell.register_forward_hook(lambda module, args, output: seen.append((len(output), output[1].sum().item())))
    return cell, reference


def assert_like_a_packed_loop(cell, reference):
    x, h, outputs = leaf(STEPS, BATCH, INPUTS), torch.zeros(BATCH, HIDDEN), []
    for frame, live in zip(x, LIVE, strict=True):
        h = h.index_put([live], reference(frame[live], h[live]))
        outputs.append(h * live[:, None])
    got, want = fuse(cell, HIDDEN)(x, mask=LIVE), (torch.stack(outputs), h)
    gates = [
        torch.autograd.grad(y.sum(), m.gate, retain_graph=True, materialize_grads=True)
        for y, m in ((got[0], cell), (want[0], reference))
    ]
    assert_close(*gates)
    assert_same(got, want, [x])
    assert_close(list(cell.buffers()), list(reference.buffers()))
    assert cell.steps == STEPS


@pytest.mark.parametrize("name", MIXERS)
def test_a_cell_that_mixes_rows_gets_the_live_ones_and_has_its_effects_once(name):
    seen = []
    assert_like_a_packed_loop(*hooked(MIXERS[name], seen))
    assert [rows for rows, _ in seen] == LIVE.sum(1).tolist()


@pytest.mark.parametrize("name", ROWS_APART)
def test_a_cell_that_keeps_its_rows_apart_keeps_them_all(name):
    seen = []
    cell, reference = hooked(ROWS_APART[name], seen)
    assert_like_a_packed_loop(cell, reference)
    assert [rows for rows, _ in seen] == [BATCH] * STEPS
    assert cell not in mixing.mixers


@pytest.mark.parametrize("name", ["attention", "neighbours", "a share of the batch"])
def test_a_first_single_step(name):
    layer, x = fuse(Written(lambda m, a, h: MIXERS[name](m, a)), HIDDEN), leaf(BATCH, INPUTS)
    assert_same(layer.step(x, mask=LIVE[0])[0][LIVE[0]], layer.step(x[LIVE[0]])[0], [x])


def test_late_mixing_with_effects_is_an_error_once():
    cell, _ = hooked(lambda m, a: a.roll(1, 0) if m.steps > 2 else a, [])
    layer, x = fuse(cell, HIDDEN), leaf(STEPS, BATCH, INPUTS)
    with pytest.raises(RuntimeError, match="have happened twice"):
        layer(x, mask=LIVE)
    cell.steps = 0
    layer(x, mask=LIVE)
    assert cell.steps == STEPS


@pytest.mark.parametrize("name", ["a share of the batch", "a root of its length", "its length as a tensor"])
def test_a_cell_that_would_fuse_does_not_count_the_padding(name):
    cell, x = Written(lambda m, a, h: MIXERS[name](m, a).tanh()), leaf(STEPS, BATCH, INPUTS)
    live = torch.arange(BATCH) != 2
    y, _ = fuse(cell, HIDDEN)(x, lengths=STEPS * live)
    assert_same(y[:, live], fuse(cell, HIDDEN)(x[:, live])[0], [x, *cell.parameters()])


def test_a_trial_leaves_the_random_state_and_the_cells_tensors():
    total = torch.zeros(())

    def function(m, a, h):
        total.add_(1)
        return m.memory + torch.rand(len(a), 1) + torch.from_numpy(a.detach().numpy() * 0)

    layer, x = fuse(Written(function, memory=torch.ones(BATCH, HIDDEN)), HIDDEN), leaf(STEPS, BATCH, INPUTS)
    torch.manual_seed(1)
    y, _ = layer(x, mask=LIVE)
    torch.manual_seed(1)
    assert_close(y[..., 0], (1 + torch.stack([torch.rand(BATCH) for _ in x])) * LIVE)
    assert total == STEPS


@pytest.mark.parametrize("name", ["neighbours", "a share of the batch", "a sum over its size", "a mean on the host"])
def test_a_mixing_cell_that_holds_rows_is_told_to_take_a_context(name):
    cell = Written(lambda m, a, h: MIXERS[name](m, a + m.memory), memory=torch.ones(BATCH, HIDDEN))
    with pytest.raises(ValueError, match="as its context"):
        fuse(cell, HIDDEN)(leaf(STEPS, BATCH, INPUTS), mask=LIVE)


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::torch.jit.TracerWarning")
@pytest.mark.parametrize("make_graph", [torch.export.export, torch.jit.trace])
def test_no_graph_is_made_of_a_mixing_cell_with_a_mask(make_graph):
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = fuse(Written(lambda m, a, h: a.roll(1, 0)), HIDDEN)

        def forward(self, x, mask):
            return self.layer(x, mask=mask)[0]

    with pytest.raises(RuntimeError, match="mixes the rows of its batch"):
        make_graph(Model(), (torch.ones(STEPS, BATCH, INPUTS), LIVE))
