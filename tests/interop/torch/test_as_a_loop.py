"""A fused cell equals the same cell in a loop in its errors, its random masks and what it makes of padding."""

import copy

import pytest

import rnnx
from rnnx.interop import fuse
from tests.helpers import assert_close
from tests.interop.torch.common import BATCH, HIDDEN, INPUTS, STEPS, F, Written, assert_same, leaf, nn, sequence, torch

D = torch.distributions


class Indexing(nn.Module):
    """`function(h, ids)`, with ids (batch, 1) that come from the input, or `in_loop` from the state too."""

    def __init__(self, function, in_loop):
        super().__init__()
        self.function, self.in_loop = function, in_loop

    def forward(self, ids, h):
        ids = (ids + 0 * h[:, :1]).clamp(-99, 99).long() if self.in_loop else ids
        return 0.5 * h + self.function(h + 1, ids)


TABLE = torch.arange(16.0).view(4, 4)
BAD_IDS = {
    "scatter": (lambda h, ids: h.scatter(1, ids, 1.0), [7, -1]),
    "scatter_": (lambda h, ids: torch.zeros_like(h).scatter_(1, ids, h), [4]),
    "scatter_add": (lambda h, ids: h.scatter_add(1, ids, h), [7]),
    "gather": (lambda h, ids: h.gather(1, ids), [4, -1]),
    "take_along_dim": (lambda h, ids: h.take_along_dim(ids, 1), [7]),
    "index": (lambda h, ids: h[torch.arange(len(h)), ids[:, 0]][:, None], [4, -5]),
    "table": (lambda h, ids: TABLE[ids[:, 0]], [4, -5]),
    "index_select": (lambda h, ids: TABLE.index_select(0, ids[:, 0]), [4, -1]),
    "one_hot": (lambda h, ids: F.one_hot(ids[:, 0], 4), [4, -1]),
    "embedding": (lambda h, ids: F.embedding(ids[:, 0], TABLE), [4, -1]),
    "log_prob": (lambda h, ids: D.Categorical(logits=h).log_prob(ids[:, 0])[:, None], [4]),
    "remainder": (lambda h, ids: 7 % ids, [0]),
    "division": (lambda h, ids: torch.div(ids + 1, ids, rounding_mode="trunc"), [0]),
}


@pytest.mark.parametrize("name", BAD_IDS)
@pytest.mark.parametrize("in_loop", [False, True])
def test_a_bad_id_raises_unless_its_step_is_masked(name, in_loop):
    function, bad_ids = BAD_IDS[name]
    layer, ids = fuse(Indexing(function, in_loop), 4, device="numpy"), torch.ones(STEPS, BATCH, 1).long()
    mask = torch.arange(STEPS * BATCH).view(STEPS, BATCH) != 4
    want = layer(ids, mask=mask)
    for bad in bad_ids:
        ids[1, 1] = bad
        with pytest.raises((IndexError, RuntimeError, ValueError)):
            layer(ids)
        assert_close(layer(ids, mask=mask), want, 0)


@pytest.mark.slow(keep=5)
@pytest.mark.parametrize(
    "function, kind",
    [
        (lambda a: D.Categorical(logits=a).sample()[:, None], ValueError),
        (lambda a: D.Categorical(logits=a, validate_args=False).sample()[:, None], RuntimeError),
        (lambda a: torch.multinomial(a.softmax(1), 1), RuntimeError),
        (lambda a: D.Normal(a, 1.0).rsample(), ValueError),
        (lambda a: D.Normal(0.0, 1.0).log_prob(a), ValueError),
        (lambda a: torch.normal(0.0, a.exp()), RuntimeError),
        (lambda a: torch.bernoulli(a.sigmoid()), RuntimeError),
        (lambda a: torch.empty_like(a).bernoulli_(a.sigmoid()), RuntimeError),
    ],
)
@pytest.mark.parametrize("where", [None, "numpy"])
def test_a_chance_of_nan_raises_what_pytorch_does(function, kind, where):
    layer, x = fuse(Written(lambda self, a, h: 0.1 * function(a) + 0 * h), HIDDEN, device=where), sequence().detach()
    assert layer(x)[0].isfinite().all()
    x[2, 1] = torch.nan
    with pytest.raises(kind):
        layer.module(x[2], torch.zeros(BATCH, HIDDEN))
    with pytest.raises(kind):
        layer(x)
    assert layer(x, lengths=[STEPS, 2, STEPS])[0].isfinite().all()


@pytest.mark.parametrize("classes", [1000, 30_000])
def test_rounding_fails_no_check_of_many_chances(classes):
    def function(self, a, h):
        return a.tanh() + 0.01 * D.Categorical(self.out(a).softmax(1)).entropy()[:, None]

    torch.manual_seed(0)
    layer = fuse(Written(function, out=nn.Linear(HIDDEN, classes)), HIDDEN)
    assert layer(5 * leaf(40, 8, INPUTS).detach())[0].isfinite().all()


class Dropping(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function, self.weight = function, nn.Parameter(torch.ones(64, 64))

    def forward(self, x, h, context):
        return self.function(self, context) + 0 * h


@pytest.mark.parametrize(
    "function, path",
    [
        (lambda self, context: F.dropout(context), "fused"),
        (lambda self, context: F.dropout1d(context[..., None])[..., 0], "fused"),
        (lambda self, context: context * F.dropout(self.weight[0]), "stepwise"),
        (lambda self, context: F.linear(context, F.dropout(self.weight)), "stepwise"),
    ],
)
@pytest.mark.parametrize("batch", [2, 64])  # of which the second is the weight's size too
@pytest.mark.filterwarnings("ignore:.*runs step by step")
def test_dropout_of_a_context_or_a_weight_draws_at_each_step(function, path, batch):
    layer, x, context = fuse(Dropping(function), 64, device="numpy"), torch.zeros(6, batch, 1), torch.ones(batch, 64)
    y = layer(x, context=context)[0]
    assert rnnx.explain(layer, x, context=context)[0].path == path
    assert len(y[:, 0].unique(dim=0)) == 6
    assert torch.equal(y[:, 0], y[:, 1]) == (path == "stepwise")  # the rows share a weight's mask


def counts_first(self, a, h):
    self.kept.append(None)
    return self.norm(a).tanh() + (a - a.mean(0)) / (1 + h.square().sum()) + a.softmax(0)


def holds_a_memory(self, a, h):
    return (self.norm(a) + a.var(0, unbiased=False)).tanh() + self.memory[: len(a)]


MIXERS = [
    lambda self, a, h: self.norm(a).tanh(),
    lambda self, a, h: (a - a.mean(0)).tanh(),
    lambda self, a, h: ((a @ a.T).softmax(1) @ a).tanh(),
    counts_first,
    holds_a_memory,
]


def mixer(function, **options):
    torch.manual_seed(0)
    cell = Written(function, norm=nn.BatchNorm1d(HIDDEN), kept=[])
    cell.memory = torch.ones(4, HIDDEN) if function is holds_a_memory else None
    return fuse(cell, HIDDEN, **options)


@pytest.mark.parametrize("function", MIXERS)
@pytest.mark.filterwarnings("ignore:.*runs step by step")
def test_a_cell_that_mixes_rows_sees_only_the_live_ones(function):
    layer, x, lengths = mixer(function), leaf(STEPS, 4, INPUTS), torch.tensor([STEPS, 0, 2, STEPS])
    cell, h, outputs = copy.deepcopy(layer.module), torch.zeros(4, HIDDEN), []
    for t, frame in enumerate(x):
        (live,) = torch.where(lengths > t)
        h = h.index_copy(0, live, cell(frame[live], h[live]))
        outputs.append(h * (lengths > t)[:, None])
    assert_same(layer(x, lengths=lengths), (torch.stack(outputs), h), [x])
    assert_close(list(layer.buffers()), list(cell.buffers()))


@pytest.mark.parametrize("function", MIXERS[:2])
def test_so_does_a_single_step(function):
    layer, x, mask = mixer(function), leaf(4, INPUTS), torch.tensor([False, True, True, True])
    assert_same(layer.step(x, mask=mask)[0][1:], layer.step(x[1:])[0], [x])


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.filterwarnings("ignore:.*runs step by step")
def test_batch_norm_takes_its_averages_for_a_row_that_outlives_the_others(reverse):
    layer, x = mixer(lambda self, a, h: self.norm(a - self.wh(h)), reverse=reverse), sequence()
    want = copy.deepcopy(layer.module)
    if not reverse:
        want(x[0], torch.zeros(BATCH, HIDDEN))
    got = layer(x[:2], lengths=[2, 1, 1])[0][1, :1]
    assert_same(got, want.eval()(x[1, :1], torch.zeros(1, HIDDEN)), [x])


class Scaled(nn.Module):
    def __init__(self, activation):
        super().__init__()
        self.activation = activation

    def forward(self, x, h, context):
        return self.activation(D.Normal(h, context).log_prob(x) / 9)


@pytest.mark.parametrize("activation", [torch.tanh, torch.special.i0e])  # which has no fused form
@pytest.mark.filterwarnings("ignore:.*runs step by step")
def test_only_a_live_rows_context_is_checked_and_by_its_own_call(activation):
    layer, x, context = fuse(Scaled(activation), INPUTS), sequence(), torch.tensor([[1.0], [0], [2]])
    with pytest.raises(ValueError):
        layer(x, context=context)
    y = layer(x, lengths=[STEPS, 0, STEPS], context=context)[0]
    assert_same(y[:, ::2], layer(x[:, ::2], context=context[::2])[0], [x])


def test_a_bad_id_raises_in_a_call_that_has_come_before():
    layer, ids = fuse(Indexing(BAD_IDS["scatter"][0], in_loop=True), 4), torch.ones(STEPS, BATCH, 1)
    for _ in range(4):
        layer(ids)
    with pytest.raises(RuntimeError, match=r"scatter.*got 7"):
        layer(7 * ids)
    assert layer(ids)[0].isfinite().all()


def with_backward(rule):
    class Passing(torch.autograd.Function):
        @staticmethod
        def forward(ctx, weight, scale):
            ctx.save_for_backward(weight)
            return scale * weight

        @staticmethod
        def backward(ctx, gradient):
            return rule(gradient, *ctx.saved_tensors), None

    return Passing.apply


@pytest.mark.parametrize(
    "rule, total, path",
    [
        (lambda g, w: g.clamp(-1, 1), 10, "stepwise"),
        (lambda g, w: g / g.norm(), 10 / HIDDEN**0.5, "stepwise"),
        (lambda g, w: g + w, 10 * (BATCH + 0.5), "stepwise"),
        (lambda g, w: torch.from_numpy(g.numpy().clip(-1, 1)), 10, "stepwise"),
        (lambda g, w: -g * (w.abs() < 1), -10 * BATCH, "fused"),
        (lambda g, w: g.clone().masked_fill_(w > 1, 0), 10 * BATCH, "fused"),
    ],
)
@pytest.mark.parametrize("computed", [False, True])
@pytest.mark.filterwarnings("ignore:.*runs step by step")
def test_a_function_of_a_parameter_gets_each_steps_gradient(rule, total, path, computed):
    def function(self, a, h):
        return 0 * a + passing(1 * self.weight if computed else self.weight, 1.0)

    passing, x = with_backward(rule), leaf(10, BATCH, INPUTS)
    layer = fuse(Written(function, weight=nn.Parameter(torch.full((HIDDEN,), 0.5))), HIDDEN, device="numpy")
    layer(x)[0].sum().backward()
    assert_close(layer.weight.grad, torch.full((HIDDEN,), float(total)))
    assert rnnx.explain(layer, x)[0].path == path
    with torch.no_grad():
        assert rnnx.explain(layer, x)[0].path == "fused"
