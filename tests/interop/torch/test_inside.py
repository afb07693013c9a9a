"""What a PyTorch cell may do and still fuse, and that whatever else it does is PyTorch's own loop."""

import math
import warnings

import pytest

import rnnx
from rnnx.interop import fuse
from tests.helpers import assert_close
from tests.interop.torch.common import (
    BATCH,
    HIDDEN,
    INPUTS,
    F,
    Written,
    check,
    flags,
    gradients,
    leaf,
    nn,
    own_loop,
    sequence,
    torch,
)

# Each is of a and h, which are (batch, 6); p in (0, 1), of that shape too;
# the vector v; the matrix w; and the indices i and j.
EXPRESSIONS = """
torch.add(a, h, alpha=2) + a.sub(v, alpha=0.5) + torch.rsub(a, h) + torch.mul(a, other=h) + torch.neg(input=a)
(2 - a) + (2 / (1 + p)) + 2**a + p**h + torch.pow(2, a) + (+a) + abs(a) + v / (1 + p) - v * a
torch.div(a, 0.3, rounding_mode="floor") + a.div(0.3, rounding_mode="trunc") + a.detach() // 0.3 + a % 0.3
torch.fmod(a, 0.3) + a.frac() + a.trunc() + a.floor() + a.ceil() + a.round() + a.sgn() + torch.true_divide(a, 1 + p)
torch.addmm(v, a, w, beta=0.5, alpha=2) + torch.mm(a, w.t()) + (a @ v)[:, None] + torch.mv(a, v).unsqueeze(1)
torch.addcmul(v, a, h, value=2) + a.addcdiv(h, 1 + p) + torch.lerp(a, h, p) + a.lerp(v, 0.3)
a.clamp(-0.2, 0.3) + a.clamp_min(0) + torch.clamp_max(a, 0.1) + torch.clip(a, max=v) + torch.max(a, h) + a.minimum(v)
torch.where(a > h, a, 0.5) + a.where(a.lt(0) | ~(h >= v), h) + a.masked_fill(torch.logical_xor(a > 0, h > 0), 2)
(a > 0).float() + torch.ge(a, h).to(a.dtype) + (a != h).type_as(a) + a.relu().bool().to(h) + a.le(0).type(a.type())
((a > 0) & (h > 0)) * a + ((a > 0) ^ (h > 0)) * h + torch.heaviside(a.detach(), v.detach()) + a.isinf() + a.data
p.tan() + a.sinh() + a.cosh() + (p - 0.5).asin() + (p - 0.5).acos() + a.asinh() + (p - 0.5).atanh() + a.arctan()
torch.atan2(a, a.flip(1)) + torch.hypot(a, p) + a.exp2() + p.log2() + p.log10() + p.logit(0.1) + a.erfc()
torch.special.expit(a) + torch.special.erf(a) + p.rsqrt() + p.reciprocal() + a.expm1() + p.log1p() + p.lgamma()
F.relu6(9 * a) + F.hardsigmoid(9 * a) + F.hardswish(9 * a) + F.mish(a) + F.softsign(a) + F.tanhshrink(a)
F.softshrink(a) + F.hardshrink(a, 0.2) + F.celu(a, 0.5) + F.prelu(a, v) + F.threshold(a, 0.1, 2) + F.logsigmoid(a)
F.elu(a) + F.selu(a) + F.gelu(a) + F.gelu(a, approximate="tanh") + F.silu(a) + F.leaky_relu(a, 0.2) + F.hardtanh(a)
F.softplus(a, 2) + F.sigmoid(a) + F.tanh(a) + F.relu(a) + F.glu(torch.cat([a, h], 1)) + F.dropout(a, 0.5, False)
F.softmax(a, dim=-1) + F.log_softmax(a, 1) + a.softmax(1, dtype=a.dtype) + F.softmin(a, 1) + torch.softmax(a, dim=1)
F.layer_norm(a, (6,), v, v) + torch.layer_norm(a, [6]) + F.rms_norm(a, [6], v) + F.group_norm(a, 2, v) + F.normalize(a)
F.batch_norm(a, v.detach(), v.detach().exp(), v, v) + F.bilinear(a, h, w[:, None] * w, v) + F.linear(a, w, bias=v)
a.sum(1, keepdim=True) + torch.mean(a, axis=1, keepdims=True) + a.amax(-1, True) + a.max(1, keepdim=True).values + h
a.std(1, keepdim=True) + sum(torch.var_mean(a, 1, keepdim=True)) + a.logsumexp(1, True) + p.prod(1, True) + h
a.norm(dim=1, keepdim=True) + torch.linalg.norm(a, dim=1)[:, None] + torch.linalg.vector_norm(a, 1, 1, True) + h
a.cumsum(1) + p.cumprod(1) + F.cosine_similarity(a, p)[:, None] + torch.linalg.vecdot(a, h)[:, None]
torch.concat(a.split(2, 1)[::-1], dim=1) + torch.hstack(torch.tensor_split(a, 4, 1)[::-1]) + a.roll(1, 1)
torch.stack(a.view(-1, 2, 3).unbind(1), 1).flatten(1) + a.unflatten(1, (3, 2)).view_as(h) + a.narrow(1, -3, 3).tile(2)
a.select(1, 2)[:, None].expand_as(h) + a[..., :3].repeat(1, 2) + F.pad(a[:, 1:], (1, 0)) + a[:, None].squeeze(1)
torch.einsum("bi,ij->bj", a, w) + torch.einsum("bi,bi->b", [a, h])[:, None] + a.contiguous().clone()
(w @ a.T).t() + torch.stack([a, h]).mean(0) + a.view(-1, 2).flip(1).view(-1, 6) + a[:, torch.tensor([5, 0, 1, 1, 2, 3])]
torch.bmm(a.unsqueeze(2), h.unsqueeze(1)).mT.sum(1) + torch.diag_embed(a).movedim(1, 2)[:, 0] + a.index_select(1, i)
F.one_hot(a.argmax(1), 6) * a + a.gather(1, a.argsort(1)) + a.topk(6)[0] + F.embedding(a.argmin(-1), w)
F.scaled_dot_product_attention(*[a.view(-1, 3, 2)] * 3, is_causal=True).flatten(1)
F.conv1d(a[:, None], v[:3].view(1, 1, 3), None, 1, 1)[:, 0]
F.conv2d(a.view(-1, 1, 2, 3), w[None, None, :1, :1]).flatten(1)
torch.zeros_like(a).scatter_(1, a.argmax(1, True), 1.0) + a.scatter(1, a.topk(2)[1], h[:, :2]) + a.take_along_dim(j, 1)
a.scatter_add(1, j, h) + (a[:, None] * w).diagonal(0, 1, 2) + (a[:, None] * w).diagonal(-2, 2, 1).sum(1, keepdim=True)
a.logcumsumexp(1) + a.index_add(1, i, h, alpha=2) + torch.zeros_like(a).index_add_(1, i[:2], a[:, 4:])
torch.cdist(a, w) + torch.linalg.cross(*a.chunk(2, 1)).repeat(1, 2) + F.pad(a[:, None, 2:], (1, 1), "circular")[:, 0]
torch.zeros(a.size(0), 6, device=a.device, dtype=a.dtype) + a.new_ones(len(a), 6) * torch.full_like(h, 2) + a
a + a.new_tensor([2.0]) + torch.tensor(0.5, dtype=torch.float64) * h + v.type_as(a).expand_as(a) + float(v[0].detach())
a.clone().add_(h).mul_(2).sigmoid_() + F.relu(a * 2, inplace=True) + (a + 1).clamp_(max=1).addcmul_(a, h, value=2)
torch.diff(a, prepend=h[:, :1]) + torch.cross(*a.chunk(2, 1), dim=1).repeat(1, 2) + a.unfold(1, 3, 2).flatten(1)
torch.tensordot(a, w, 1) + torch.tensordot(a.view(-1, 2, 3), w.view(3, 6, 2), ([1, 2], [2, 0])) + torch.xlogy(a, p)
F.mse_loss(a, h, reduction="none") + F.binary_cross_entropy_with_logits(a, p, reduction="none", pos_weight=v.detach())
D.Normal(a, p).log_prob(h) + D.kl_divergence(D.Normal(a, p), D.Normal(h, 1.0)) + D.Normal(a, p).entropy()
D.Bernoulli(logits=a).log_prob((h > 0).float()) + D.Bernoulli(p).entropy() + D.Laplace(a, p).log_prob(h)
a + (D.Categorical(logits=a).log_prob(h.argmax(1)) + D.Categorical(p).entropy())[:, None]
a + D.kl_divergence(D.Categorical(logits=a), D.Categorical(p))[:, None]
a + D.Independent(D.Normal(a, 1 + p), 1).log_prob(h)[:, None]
a + torch.atan2(h, h.flip(1)) + torch.atan2(-h, -p) / 2 + torch.atan2(h, -h.flip(1)) / 3
(1e25 * a.data).asinh() / 50 + torch.hypot(1e-25 * a, 1e-25 * h) * 1e25 + torch.erfc(7 * p - 1).log()
a.take_along_dim(i[None] - 3, 1) + w[:1].take_along_dim(a.argsort(1), 1) + a.diff(0, prepend=h)
a * torch.diff(a > 0, append=h[:, :1] > 0) + (True & (a > 0) | False) + torch.bitwise_xor(a > 0, v > 0)
a.to(a.dtype, copy=True).mul_(2) + a.to(h, False, True).zero_() + a.to(torch.result_type(a, h))
F.alpha_dropout(a, 0.5, False) + F.dropout2d(h.view(-1, 2, 3, 1), 0.5, False).flatten(1)
a[:, i].mul_(2) + a[:, [1, 0, 2, 3, 4, 5]].zero_() + w[a.argmax(1)].add_(h) + a
a.data.new(a.size()).zero_() + a
torch.zeros_like(a).add_(a) + torch.empty(a.shape).copy_(h) + (a * 1).masked_fill_(a > 0, 1) + (a * 1).zero_()
""".strip().splitlines()


def written(function, **members):
    torch.manual_seed(0)
    return fuse(Written(function, **members), HIDDEN, device="numpy")


@pytest.mark.slow(keep=8)
@pytest.mark.parametrize("expression", EXPRESSIONS)
def test_pytorchs_spellings_fuse(expression):
    def function(self, a, h):
        names = {"torch": torch, "F": F, "a": a, "h": h, "p": a.sigmoid(), "v": self.v, "w": self.w}
        names["D"] = torch.distributions
        names["i"] = torch.tensor([1, 0, 3, 3, 5, 4])
        names["j"] = names["i"].expand(a.shape)
        return (0.2 * eval(expression, names)).sin()

    check(written(function, v=nn.Parameter(leaf(HIDDEN)), w=nn.Parameter(leaf(HIDDEN, HIDDEN) / 3)))


def leaks_and_fires(self, a, h):
    h = h.clone()
    h *= 0.9
    h += a
    h[h > 0.5] = 0.0
    return h


def writes_slices(self, a, h):
    out = a.new_zeros(a.shape)
    out[:, :2] = a[:, 4:]
    out[:, 3] = 1.0
    out[..., 1:5] += h[:, :4]
    return out.tanh()


def adds_to_slices(self, a, h):
    out, other = torch.zeros_like(a), torch.ones(len(a), 2, 3)
    out[:, 1:] += a[:, :-1]
    out[:, :-1] -= h[:, 1:]
    corner = other[:, 1][:, :2]
    corner.copy_(a[:, :2])
    corner *= 2
    return (out + other.flatten(1) * corner[:, :1]).tanh()


def builds_a_constant(self, a, h):
    mask = torch.zeros(HIDDEN)
    mask[::2] = 1
    with torch.no_grad():
        gate = a.sigmoid()
    assert isinstance(a, torch.Tensor) and torch.is_tensor(h) and a.is_floating_point()
    return (a * mask * gate).tanh()


def makes_a_constant_once(self, a, h):
    if not hasattr(self, "scale"):
        self.scale = torch.linspace(0, 1, HIDDEN)
    return (a * self.scale).tanh()


@pytest.mark.parametrize(
    "function", [leaks_and_fires, writes_slices, adds_to_slices, builds_a_constant, makes_a_constant_once]
)
def test_writes_to_temporaries_fuse(function):
    check(written(function), **flags())


def test_submodules_buffers_and_hooks_fuse():
    inner = nn.Sequential(nn.LayerNorm(HIDDEN), nn.ReLU(inplace=True), nn.BatchNorm1d(HIDDEN), nn.PReLU())
    inner[0].register_forward_hook(lambda module, inputs, output: output * 2)
    check(written(lambda self, a, h: self.gru(self.inner(a), h), inner=inner, gru=nn.GRUCell(HIDDEN, HIDDEN)).eval())


def test_a_recurrent_layer_that_takes_one_step_fuses():
    def function(self, a, h):
        y, (_, c) = self.lstm(a[None], (torch.stack([h, -h]), torch.stack([a, h])))
        return self.gru(torch.stack([y[0], c[0]], 1))[1][0]

    check(written(function, lstm=nn.LSTM(HIDDEN, HIDDEN, 2), gru=nn.GRU(HIDDEN, HIDDEN, bias=False, batch_first=True)))


@pytest.mark.parametrize("training", [True, False])
def test_attention_layers_fuse(training):
    def function(self, a, h):
        slots = self.block(torch.stack([a, h, a * h], 1))
        keys, padding = slots.transpose(0, 1), torch.tensor([False, True, False]).expand(len(a), 3)
        seen, chances = self.attention(a[None], keys, keys[..., :2], padding, attn_mask=torch.zeros(1, 3).bool())
        return seen[0] + chances[:, 0].repeat(1, 2)

    block = nn.TransformerEncoderLayer(HIDDEN, 2, 8, dropout=0, batch_first=True)
    check(written(function, block=block, attention=nn.MultiheadAttention(HIDDEN, 3, vdim=2)).train(training))


class Spike(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, slope):
        if x.requires_grad:
            ctx.save_for_backward(x)
        ctx.slope = slope
        out = torch.zeros_like(x)
        out[x > 0] = 1.0
        return out

    @staticmethod
    def backward(ctx, grad):
        (x,) = ctx.saved_tensors
        passed = grad.clone()
        passed[x.abs() > 1] = 0
        return passed / (ctx.slope * torch.abs(x) + 1) ** 2, None


class Halves(torch.autograd.Function):
    """In the newer form, with two results, and a gradient that is not the true one."""

    @staticmethod
    def forward(x, h, scale=3.0):
        return x * h, (x > 0).float()

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.save_for_backward(inputs[1], output[0])
        ctx.scale = inputs[2]
        ctx.mark_non_differentiable(output[1])

    @staticmethod
    def backward(ctx, grad, _):
        h, product = ctx.saved_tensors
        return ctx.scale * grad * h, grad * product if ctx.needs_input_grad[1] else None, None


class Learnt(torch.autograd.Function):
    """It sums the slope's gradient, and leaves the threshold's for PyTorch to sum."""

    @staticmethod
    def forward(ctx, x, threshold, slope):
        ctx.save_for_backward(x - threshold, slope)
        return (x > threshold).to(x)

    @staticmethod
    def backward(ctx, grad):
        excess, slope = ctx.saved_tensors
        passed = grad * torch.sigmoid(slope * excess)
        return passed, -passed, (passed * excess).sum()


spike = Spike.apply  # bound long before any trace


@pytest.mark.parametrize(
    "function",
    [
        lambda self, a, h: spike(a, 2.0) + 0.5 * h,
        lambda self, a, h: (sum(Halves.apply(a, h)) + a).tanh(),
        lambda self, a, h: (a * spike(self.wh.bias, 2.0)).tanh(),
        lambda self, a, h: Learnt.apply(a, self.wh.bias, self.wx.bias[0]) + 0.5 * h,
    ],
)
def test_an_autograd_function_keeps_its_own_gradient(function):
    check(written(function), **flags())


@pytest.mark.parametrize(
    "draw, mean, deviation",
    [
        (lambda a: torch.randn_like(a), 0, 1),
        (lambda a: torch.rand(len(a), HIDDEN, device=a.device), 0.5, 12**-0.5),
        (lambda a: torch.randn(len(a), HIDDEN), 0, 1),
        (lambda a: torch.randn(size=a.shape), 0, 1),
        (lambda a: torch.randn_like(a.T).T, 0, 1),
        (lambda a: torch.distributions.Normal(0 * a, 2.0).rsample((40,)).sum(0), 0, 2 * 40**0.5),
        (lambda a: torch.empty_like(a).random_(1, 4), 2, (2 / 3) ** 0.5),
        (lambda a: torch.empty_like(a).log_normal_(1, 0.5).log(), 1, 0.5),
        (lambda a: (torch.empty_like(a).cauchy_(1, 2) / 2 - 0.5).atan(), 0, math.pi / 12**0.5),
        (lambda a: torch.randint(1, 4, a.shape), 2, (2 / 3) ** 0.5),
        (lambda a: torch.randint_like(a, 2), 0.5, 0.5),
        (lambda a: torch.normal(torch.ones_like(a), 2.0), 1, 2),
        (lambda a: torch.empty_like(a).uniform_(1, 3), 2, 3**-0.5),
        (lambda a: a.new_empty(a.shape).normal_(std=2), 0, 2),
        (lambda a: torch.empty_like(a).exponential_(2), 0.5, 0.5),
        (lambda a: torch.empty_like(a).bernoulli_(0.2).div_(0.2), 1, 2),
        (lambda a: torch.bernoulli(torch.full_like(a, 0.2)), 0.2, 0.4),
        (lambda a: F.dropout(torch.ones_like(a), 0.2), 1, 0.5),
        (lambda a: F.gumbel_softmax(0 * a, hard=True), 1 / 6, math.sqrt(5) / 6),
        (lambda a: torch.distributions.Normal(0 * a, 2.0).rsample(), 0, 2),
        (lambda a: torch.distributions.Normal(1.0, 2.0).sample(a.shape), 1, 2),
        (lambda a: torch.distributions.Bernoulli(0 * a + 0.2).sample(), 0.2, 0.4),
        (lambda a: torch.distributions.OneHotCategoricalStraightThrough(logits=0 * a).rsample(), 1 / 6, 5**0.5 / 6),
    ],
)
def test_each_step_draws_anew(draw, mean, deviation):
    y = written(lambda self, a, h: draw(a) + 0 * h)(torch.zeros(500, 20, INPUTS))[0].detach()
    assert abs(y.mean() - mean) < 0.03 * deviation and abs(y.std(0).mean() - deviation) < 0.03 * deviation


def test_a_world_models_posterior_is_sampled_with_its_straight_through_gradient():
    def function(self, a, h):
        classes = torch.distributions.OneHotCategoricalStraightThrough(logits=a.unflatten(1, (2, 3)))
        return torch.distributions.Independent(classes, 1).rsample().flatten(1)

    layer, x = written(function), leaf(50, 40, INPUTS)
    assert rnnx.explain(layer, x)[0].path == "fused"
    drawn = layer(x)[0]
    h, chances = torch.zeros(40, HIDDEN), []
    for frame, sample in zip(x, drawn.detach(), strict=True):
        chances.append((layer.wx(frame) + layer.wh(h)).unflatten(1, (2, 3)).softmax(-1).flatten(1))
        h = sample + (chances[-1] - chances[-1].detach())
    chances = torch.stack(chances)
    assert_close(gradients(drawn, [x]), gradients(chances, [x]))
    likely = chances > 0.4
    assert abs(drawn[likely].mean() - chances[likely].mean()) < 0.03


def test_a_plain_draw_passes_no_gradient():
    def function(self, a, h):
        drawn = torch.normal(a, a.sigmoid()) + torch.bernoulli(a.sigmoid())
        return a.tanh() + (drawn - drawn.detach())

    check(written(function))


def test_channels_are_dropped_whole():
    layer = written(lambda self, a, h: F.dropout2d((0 * a + 1).view(-1, 2, 1, 3), 0.75).flatten(1))
    y = layer(torch.zeros(100, 20, INPUTS))[0].detach().unflatten(-1, (2, 3))
    assert y.unique().tolist() == [0, 4] and torch.equal(y.amax(-1), y.amin(-1)) and abs(y.mean() - 1) < 0.1
    assert y.std(0).min() > 1 and y.std(1).mean() > 1 and y.std(2).any()
    assert rnnx.explain(layer, sequence())[0].path == "fused"


def branches(self, a, h):
    return a.tanh() if a.abs().max() > 0 else h


def has_no_equal(self, a, h):
    return torch.special.i0(a).tanh()


def writes_through_a_view(self, a, h):
    a.view(-1, 2, 3).mul_(2)
    return a.tanh()


def writes_to_a_constant_that_it_used(self, a, h):
    scale = torch.ones(HIDDEN)
    a = a + scale
    scale *= 2
    return (a * scale).tanh()


def writes_without_a_gradient(self, a, h):
    with torch.no_grad():
        a.clamp_(-0.1, 0.1)
    return a


def hooks_a_constant(self, a, h):
    gain = 2 * self.wh.bias
    gain.register_hook(lambda gradient: 3 * gradient)
    return (a * gain).tanh()


def swallows_errors(self, a, h):
    try:
        return torch.special.i0(a).tanh()
    except Exception:
        return h


@pytest.mark.slow(keep=8)
@pytest.mark.parametrize(
    "function, line",
    [
        (branches, "if a.abs()"),
        (has_no_equal, "i0"),
        (writes_through_a_view, "a.tanh()"),
        (writes_to_a_constant_that_it_used, "scale *= 2"),
        (writes_without_a_gradient, "clamp_"),
        (hooks_a_constant, "register_hook"),
        (swallows_errors, "i0"),
    ],
)
@pytest.mark.parametrize("reverse", [False, True])
def test_what_cannot_fuse_is_pytorchs_loop_with_the_line_named(function, line, reverse):
    layer = written(function)
    layer.reverse = reverse
    reason = check(layer, state=leaf(BATCH, HIDDEN), fused=False, **flags())
    assert __file__ in reason and line in reason


@pytest.mark.parametrize(
    "function",
    [
        lambda self, a, h: a * (a.argsort(1) & 2),
        lambda self, a, h: a / ~a.argsort(1),
        lambda self, a, h: a - a.mean((), True),
        lambda self, a, h: a - a.amax(dim=[]),
        lambda self, a, h: a - torch.var_mean(a, True)[1],
        lambda self, a, h: h.new_tensor(a.detach()) + h.new(a),
        lambda self, a, h: torch.broadcast_tensors(h, a)[1].mul_(2) + a,
        lambda self, a, h: torch.einsum("bi->ib", a).mul_(2).T + a,
        lambda self, a, h: (out := torch.zeros(a.shape)).view_as(a).add_(a) + out,
        lambda self, a, h: torch.add((out := torch.zeros(a.shape)).view_as(a), out.add_(a)),
    ],
)
@pytest.mark.filterwarnings("ignore:.*runs step by step", "ignore:To copy construct")
def test_what_only_looks_like_an_operation_of_rnnxs_is_not_taken_for_it(function):
    layer, x = written(function), leaf(1, BATCH, INPUTS)
    assert_close(layer(x)[1], layer.step(x[0])[1])


def test_torchscript_is_pytorchs_loop():
    check(fuse(torch.jit.script(nn.GRUCell(INPUTS, HIDDEN)), HIDDEN), fused=False)


def test_it_warns_once():
    layer = written(has_no_equal)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        layer(sequence()), layer(sequence())
    assert len(caught) == 1 and "runs step by step in PyTorch" in str(caught[0].message)
    assert caught[0].filename == __file__


def counts(self, a, h):
    self.count += 1
    return (a / self.count).tanh()


def replaces_a_buffer(self, a, h):
    self.total = self.total + 1
    return (a / self.total).tanh()


def writes_to_a_buffer(self, a, h):
    self.total.data[0] += 1
    return (a / self.total).tanh()


def keeps_its_steps(self, a, h):
    self.kept.append(a.detach())
    return (a + self.kept[0]).tanh()


def keeps_a_mask(self, a, h):
    if self.mask is None:
        self.mask = torch.rand_like(a)
    return (a * self.mask).tanh()


@pytest.mark.parametrize(
    "function",
    [
        counts,
        replaces_a_buffer,
        writes_to_a_buffer,
        keeps_its_steps,
        keeps_a_mask,
        lambda self, a, h: self.norm(a).tanh(),
        lambda self, a, h: (a - a.mean(0)).tanh(),
        lambda self, a, h: (a + torch.randn(HIDDEN)).tanh(),
        lambda self, a, h: F.linear(a, F.dropout(self.wh.weight)).tanh(),
        lambda self, a, h: (a + torch.rand(a.shape, generator=self.generator)).tanh(),
    ],
)
@pytest.mark.filterwarnings("ignore:.*runs step by step")
def test_what_must_happen_at_every_step_does(function):
    def made():
        generator = torch.Generator().manual_seed(0)
        layer = written(function, count=0, kept=[], mask=None, norm=nn.BatchNorm1d(HIDDEN), generator=generator)
        layer.module.register_buffer("total", torch.ones(1))
        return layer

    layer, x = made(), sequence()
    got, reference = layer(x)[0], made().module
    h, outputs = torch.zeros(BATCH, HIDDEN), []
    for frame in x:
        outputs.append(h := reference(frame, h))
    assert_close([got, list(layer.buffers())], [torch.stack(outputs), list(reference.buffers())])
    assert (layer.count, len(layer.kept)) == (reference.count, len(reference.kept))


def test_lazy_parameters_are_made_by_the_first_call():
    layer = written(lambda self, a, h: self.lazy(a).tanh(), lazy=nn.LazyLinear(HIDDEN))
    assert_close(layer(sequence()), own_loop(layer, sequence()))
    assert rnnx.explain(layer, sequence())[0].path == "fused"
