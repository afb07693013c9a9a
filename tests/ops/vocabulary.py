"""PyTorch's vocabulary, as calls that read the same in both libraries.

Each takes the library and a tensor of shape (3, 8). The tables say what a cell that makes the call does today.
"""

import math

import numpy as np

from tests.helpers import normal

INF = math.inf


def fn(m):
    return m.nn.functional


def fixed(m, *shape):
    return m.tensor(normal(*shape, seed=7))


def heads(x):
    return x.view(x.size(0), 2, 4)


def columns(x):
    return x.view(-1, 4, 2)


def layer(m, name, *args, **kwargs):
    """With weights that are not the initial ones and zeros."""
    module = getattr(m.nn, name)(*args, **kwargs)
    with m.no_grad():
        for parameter in module.parameters():
            parameter.add_(fixed(m, *parameter.shape))
    return module


def with_grad_modes(m, x):
    with m.no_grad():
        frozen = x.clone()
        with m.enable_grad():
            live = x.sin()
        return frozen, live, live * 2


# These are also tried on zeros, ties, huge numbers, infinities and NaN.
POINTWISE = {
    "sin": lambda m, x: (m.sin(x), x.sin()),
    "cos": lambda m, x: (m.cos(x), x.cos()),
    "atan": lambda m, x: (m.atan(x), x.atan()),
    "erf": lambda m, x: (m.erf(x), x.erf()),
    "log1p": lambda m, x: (m.log1p(x.abs()), x.sigmoid().log1p()),
    "log2": lambda m, x: (m.log2(x.abs()), x.sigmoid().log2(), (2 ** (x * 9).round()).log2().floor().detach()),
    "fmod": lambda m, x: (m.fmod(x, 0.3), x.fmod(other=-2), (x * 0 + 3).fmod(x)),
    "expm1": lambda m, x: (m.expm1(x), x.expm1()),
    "rsqrt": lambda m, x: (m.rsqrt(x.abs()), x.exp().rsqrt()),
    "square": lambda m, x: (m.square(x), x.square()),
    "reciprocal": lambda m, x: (m.reciprocal(x), x.reciprocal()),
    "sign": lambda m, x: (m.sign(x), x.sign()),
    "floor": lambda m, x: (m.floor(x), x.floor()),
    "ceil": lambda m, x: (m.ceil(x), x.ceil()),
    "round": lambda m, x: (m.round(x), x.round(decimals=1), (x * 30).round(decimals=-1)),
    "lgamma": lambda m, x: (m.lgamma(x), (x * 3).lgamma()),
    "pow": lambda m, x: (m.pow(x, 3), x.abs().pow(exponent=1.5), m.pow(2, x)),
    "clamp": lambda m, x: (m.clamp(x, -0.4, 0.7), x.clamp(min=0.2), x.clamp(max=0.2)),
    "lerp": lambda m, x: (m.lerp(x, x.tanh(), 0.3), x.lerp(end=x.tanh(), weight=0.9), x.lerp(x * 2, x.sigmoid())),
    "logaddexp": lambda m, x: (m.logaddexp(x, fixed(m, 8)), x.logaddexp(other=x)),
    "masked_fill": lambda m, x: (m.masked_fill(x, x > 0, -2), x.masked_fill(mask=fixed(m, 8) > 0, value=0.5)),
    "isnan": lambda m, x: (m.isnan(x), x.isnan()),
    "isfinite": lambda m, x: (m.isfinite(x), x.isfinite()),
    "nan_to_num": lambda m, x: (m.nan_to_num(x), x.nan_to_num(nan=1.0, posinf=2.0, neginf=-3.0)),
    "//": lambda m, x: (x.detach() // 0.1, x.detach() // -2, 3 // x.detach()),
    "%": lambda m, x: (x % 0.1, x % -2, (x * 0 + 3) % x, 3 % x.detach()),
    "relu": lambda m, x: fn(m).relu(input=x, inplace=False),
    "leaky_relu": lambda m, x: (fn(m).leaky_relu(x), fn(m).leaky_relu(x, negative_slope=0.2)),
    "elu": lambda m, x: (fn(m).elu(x), fn(m).elu(x, alpha=0.5)),
    "selu": lambda m, x: fn(m).selu(x),
    "gelu": lambda m, x: (fn(m).gelu(x.clamp(max=9)), m.nn.GELU(approximate="tanh")(x.clamp(-9, 9))),
    "silu": lambda m, x: (fn(m).silu(x), m.nn.SiLU()(x)),
    "softplus": lambda m, x: (fn(m).softplus(x), fn(m).softplus(x, beta=2, threshold=1)),
    "logsigmoid": lambda m, x: fn(m).logsigmoid(x),
    "hardtanh": lambda m, x: (fn(m).hardtanh(x), fn(m).hardtanh(x, min_val=0, max_val=0.5)),
}

FUSED = {
    **POINTWISE,
    "argsort": lambda m, x: (m.argsort(x, stable=True), x.round().argsort(dim=1, descending=True, stable=True)),
    "max": lambda m, x: (*m.max(x, 1), *heads(x).max(dim=1, keepdim=True), x.max(-x), m.max(x, other=fixed(m, 8))),
    "min": lambda m, x: (*m.min(x, -1), heads(x).min(1).values, x.min(dim=1).indices, m.min(x, -x)),
    "amin": lambda m, x: (m.amin(x, 1), heads(x).amin(dim=(1, 2), keepdim=True)),
    "any": lambda m, x: (m.any(x > 1, 1), heads(x > 1).any(dim=1, keepdim=True)),
    "all": lambda m, x: (m.all(x > -1, 1), heads(x > -1).all(dim=-1, keepdim=True)),
    "var": lambda m, x: (m.var(x, 1), x.var(1, False, True), heads(x).var(dim=(1, 2), correction=2)),
    "std": lambda m, x: (m.std(x, -1), x.std(dim=1, unbiased=False, keepdim=True), (x * 0).std(1)),
    "norm": lambda m, x: (m.norm(x, dim=1), (x * 0).norm(dim=1), *(x.norm(p, 1, True) for p in (0, 1, 3, INF, -INF))),
    "logsumexp": lambda m, x: (m.logsumexp(x * 100, 1), heads(x).logsumexp(dim=1, keepdim=True)),
    "cumsum": lambda m, x: (m.cumsum(x, 1), x[:, :7].cumsum(dim=-1), columns(x).cumsum(1)),
    "logcumsumexp": lambda m, x: (m.logcumsumexp(x * 100, 1), x[:, :7].logcumsumexp(-1), columns(x).logcumsumexp(1)),
    "diagonal": lambda m, x: (
        m.diagonal(heads(x), 1, 1, 2),
        columns(x).diagonal(dim1=-2, dim2=-1),
        heads(x).diagonal(-1, 2, 1),
        x.view(-1, 2, 2, 2).diagonal(0, 1, 3),
    ),
    "index_add": lambda m, x: (
        m.index_add(x, 1, m.tensor([5, 0, 5]), x[:, :3].sin(), alpha=2),
        m.zeros(len(x), 3, 2).index_add(1, m.tensor([2, 2, 0, 2]), columns(x)),
        heads(x).index_add(dim=-1, index=m.tensor([3]), source=m.ones(len(x), 2, 1)),
    ),
    "matmul": lambda m, x: (m.matmul(x, fixed(m, 8, 2)), heads(x).matmul(other=columns(x)), fixed(m, 3, 2) @ heads(x)),
    "bmm": lambda m, x: (m.bmm(x[:, :3, None], x[:, None]), heads(x).bmm(mat2=x[:, :4, None])),
    "einsum": lambda m, x: (
        m.einsum("bi,ij->bj", x, fixed(m, 8, 3)),
        m.einsum("ji, ...i -> ...j", fixed(m, 3, 4), heads(x)),
        m.einsum("bd,bsd->bs", x[:, :4], heads(x)),
        m.einsum("bs,bsd->bd", [x[:, :2], heads(x)]),
        m.einsum("bi,bj->bji", x, x[:, :2]),
        m.einsum("bhi,hij->bhj", heads(x), fixed(m, 2, 4, 3)),
        m.einsum("bi,ij,bj->b", x, fixed(m, 8, 8), x),
        m.einsum("bii->bi", x[:, :4].view(-1, 2, 2)),
    ),
    "view": lambda m, x: (x.view(x.size()[0], -1, x.dim()), x.view((-1, x.numel() // len(x)))),
    "flatten": lambda m, x: (m.flatten(heads(x), 1), x.view(-1, 2, 2, 2).flatten(start_dim=1, end_dim=2)),
    "split": lambda m, x: (*m.split(x, 3, 1), *x.split(split_size=[1, 7], dim=-1)),
    "unbind": lambda m, x: (*m.unbind(heads(x), 1), *columns(x).unbind(dim=-1)),
    "repeat": lambda m, x: (x.repeat(1, 2), heads(x).repeat((1, 2, 3))),
    "repeat_interleave": lambda m, x: (m.repeat_interleave(x, 2, 1), heads(x).repeat_interleave(repeats=3, dim=1)),
    "roll": lambda m, x: (m.roll(x, 3, 1), heads(x).roll(shifts=(1, -5), dims=(1, 2)), x.roll(8, 1)),
    "tril": lambda m, x: (m.tril(heads(x)), columns(x).tril(diagonal=-1)),
    "triu": lambda m, x: (m.triu(heads(x), 1), columns(x).triu()),
    "clone": lambda m, x: (m.clone(x), x.clone().contiguous()),
    "like": lambda m, x: (x + m.zeros_like(x), x * m.ones_like(x, dtype=m.long), x + m.full_like(x, fill_value=2.5)),
    "casts": lambda m, x: ((x > 0).float(), (x > 0).long(), x.relu().bool(), x.float()),
    "enable_grad": with_grad_modes,
    "linear": lambda m, x: (fn(m).linear(x, fixed(m, 2, 8), bias=fixed(m, 2)), fn(m).linear(x, fixed(m, 8))),
    "glu": lambda m, x: (fn(m).glu(x), fn(m).glu(heads(x), dim=1)),
    "softmax": lambda m, x: (fn(m).softmax(x, dim=-1), fn(m).log_softmax(heads(x), 1)),
    "normalize": lambda m, x: (fn(m).normalize(x), fn(m).normalize(heads(x), p=1, dim=-1, eps=3)),
    "layer_norm": lambda m, x: (fn(m).layer_norm(x, (8,)), fn(m).layer_norm(x, [8], fixed(m, 8), fixed(m, 8), eps=0.1)),
    "dropout": lambda m, x: (fn(m).dropout(x, training=False), fn(m).dropout(x, p=1.0)),
    "pad": lambda m, x: (fn(m).pad(x, (1, 2)), fn(m).pad(x, (-2, 3), value=1.5), fn(m).pad(heads(x), (0, -1, -1, 0))),
    "pad's modes": lambda m, x: [
        fn(m).pad(heads(x), counts, mode=mode)
        for mode in ("reflect", "replicate", "circular")
        for counts in ((2, 3), (-1, 2))
    ],
    "GroupNorm": lambda m, x: (layer(m, "GroupNorm", 2, 8)(x), layer(m, "GroupNorm", 2, 4, eps=0.1)(columns(x))),
    "RMSNorm": lambda m, x: (layer(m, "RMSNorm", 8)(x), layer(m, "RMSNorm", (2, 4), 0.1, False)(heads(x))),
    "operators by name": lambda m, x: (m.add(x, x.sin(), alpha=2), x.sub(1, alpha=3), m.mul(x, 2), x.div(3).neg()),
    "comparisons by name": lambda m, x: (x.lt(0), x.le(x), x.gt(0.5), x.ge(-x), x.eq(x.relu()), x.ne(x.relu())),
    "bounds": lambda m, x: (x.clamp_min(0.1), x.clamp_max(max=0.1), x.maximum(-x), x.minimum(x.tanh())),
    "logical_not": lambda m, x: (x.relu().logical_not(), (x > 0).logical_not().type_as(x)),
    "mm": lambda m, x: (m.mm(x, fixed(m, 8, 2)), x.mm(mat2=fixed(m, 8, 1))),
    "as another": lambda m, x: (x.view_as(heads(x)), heads(x).reshape_as(x), x[:, :1].expand_as(x)),
    "unflatten": lambda m, x: (x.unflatten(1, (2, -1)), heads(x).unflatten(dim=-2, sizes=[1, 2])),
    "new": lambda m, x: (x + x.new_zeros(8), x * x.new_ones((1, 8), dtype=m.long), x + x.new_full((8,), 2)),
    "cosine_similarity": lambda m, x: (
        fn(m).cosine_similarity(x, fixed(m, 8)),
        fn(m).cosine_similarity(heads(x), x[:, None, :4], dim=-1),
    ),
    "places": lambda m, x: (m.argmin(x, 1), heads(x).argmin(dim=1, keepdim=True), x.argmax(-1) // 3),
    "sorted rows": lambda m, x: (*m.sort(x, stable=True), *heads(x).sort(dim=1, descending=True), *x.topk(3)),
    "counting": lambda m, x: ((x > 0).cumsum(1), x.repeat(1, 9).cumsum(1), (x * 5).long()),
    "matrices": lambda m, x: (heads(x).mT, m.einsum("bij,bjk->bki", heads(x), columns(x)), fixed(m, 5, 4) @ columns(x)),
    "the batch elsewhere": lambda m, x: (x.t().softmax(0).t(), x.view(-1, 4).cumsum(1).view(-1, 8)),
    "chosen features": lambda m, x: (x.index_select(1, m.tensor([5, 0])), x.repeat_interleave(m.arange(8) % 3, 1)),
    "computed ids": lambda m, x: (
        fn(m).one_hot(x.argmax(1), num_classes=9),
        fn(m).embedding(x.argmin(1), fixed(m, 8, 2)),
        x.sin().gather(1, x.argmax(1, keepdim=True)),
        (fixed(m, 8, 9) * 2)[x.argmax(1), x.argmin(1)],
        fixed(m, 5, 8)[1:, x.argmax(1)].t(),
    ),
    "Identity": lambda m, x: m.nn.Identity(3, bias=False)(x),
}

# Each of these mixes the rows, or needs a tensor's values or exact integers of any size.
STEPWISE = {
    "extremes of all": lambda m, x: (x.max(), m.min(x), *x.max(0), (x > 9).any(), m.all(x)),
    "statistics of all": lambda m, x: (x.std(), x.var(False), x.norm(), x.logsumexp((0, 1))),
    "argmin": lambda m, x: (m.argmin(x), x.argmin(dim=1, keepdim=True)),
    "cumsum of rows": lambda m, x: (x.cumsum(0), (x > 0).cumsum(0), x[0, 0].cumsum(0)),
    "sort": lambda m, x: (*m.sort(x, stable=True), *x.sort(dim=0, descending=True, stable=True)),
    "outer": lambda m, x: (m.outer(x[0], x[1, :3]), x[0].outer(vec2=x[0])),
    "einsum of rows": lambda m, x: (
        m.einsum("ai,bi", x, x),
        m.einsum("ji", x),
        m.einsum("ii", x[:, :3]),
        m.einsum("...i,...i->...", x[:, None], x),
        m.einsum("ab,ab,c->", x, x[:, :1], x[0]),
        m.einsum("bij,bjk->kbi", heads(x), columns(x)),
        m.einsum(",i->i", x[0, 0], x[1]),
    ),
    "t": lambda m, x: (m.t(x), x[0].t(), x.t().contiguous().view(-1), x.flatten()),
    "more shapes": lambda m, x: (x.repeat(2, 1, 1), x.roll(5), x.repeat_interleave(2), *x.split(2), *x.unbind()),
    "counts": lambda m, x: x.repeat_interleave(m.tensor([2, 0, 1]), dim=0),
    "diag": lambda m, x: (m.diag(x), x.diag(6), x.diag(-1), x[0].diag(), m.diag(x[1], diagonal=-2), x[2].diag(1)),
    "along the rows": lambda m, x: (x.logcumsumexp(0), x.diagonal(6), x.index_add(0, m.tensor([2, 2]), x[:2])),
    "mT": lambda m, x: (x.mT, heads(x).mT),
    "index_select": lambda m, x: (m.index_select(x, 0, m.tensor([2, 2])), x.index_select(dim=-1, index=m.tensor(5))),
    "long": lambda m, x: ((x * 5).long() // 2, (x * 5).long() % -3),
    "embedding": lambda m, x: fn(m).embedding(m.tensor([[2, 0, 2]]), x, padding_idx=-3),
    "one_hot": lambda m, x: (fn(m).one_hot(x.argmax(1), num_classes=9), fn(m).one_hot(x.argmin(1))),
}

# These take integers and booleans too.
INTEGERS = ["sin", "erf", "square", "reciprocal", "sign", "floor", "ceil", "masked_fill", "isfinite", "nan_to_num"]
INTEGERS += ["amin", "any", "cumsum", "sort", "argmin", "roll", "tril", "diag", "outer", "repeat", "casts", "clone"]
INTEGERS += ["diagonal"]
BOOLEANS = ["isnan", "sign", "masked_fill", "amin", "cumsum", "sort", "triu", "diag", "roll", "split", "clone"]
# These are tried on ties, infinities and NaN, for their values alone.
ALONG_EDGES = ["max", "min", "amin", "argmin", "logsumexp", "cumsum", "sort", "tril", "diag", "extremes of all"]
ALONG_EDGES += ["logcumsumexp", "diagonal", "index_add"]

MADE = {
    "full": lambda m: (m.full((2, 3), 1.5), m.full([2], 7), m.full((), True), m.full((1,), 2.7, dtype=m.int32)),
    "arange": lambda m: (m.arange(4), m.arange(1, 9, 3), m.arange(3.0), m.arange(1, 0, step=-0.3), m.arange(end=0)),
    "linspace": lambda m: (m.linspace(-1, 2, 7), m.linspace(start=0, end=1, steps=1, dtype=m.float64)),
    "eye": lambda m: (m.eye(3), m.eye(2, m=4, dtype=m.int64), m.eye(1, dtype=m.bool)),
    "from_numpy": lambda m: [m.from_numpy(np.arange(3).astype(kind)) for kind in ("f8", "f4", "i4", "i8", "?")],
    "from_dlpack": lambda m: (m.from_dlpack(np.arange(6.0).reshape(2, 3).T), m.from_dlpack(m.ones(2, dtype=m.float32))),
    "writes": lambda m: (m.ones(2).zero_(), m.ones(2).fill_(3).add_(m.ones(2), alpha=2).mul_(0.5), m.arange(2).add_(1)),
    "empty": lambda m: (m.ones(0, 2).cumsum(0), m.ones(0, 2).logsumexp(0), m.ones(0).all(), *m.ones(2, 0).sort()),
    "integers": lambda m: (m.tensor([-7, 7]).fmod(3), m.arange(2).index_add(0, m.tensor([1, 1]), m.tensor([2**60, 3]))),
    "nothing chosen": lambda m: (m.ones(2, 3).diagonal(5), m.ones(2).index_add(0, m.arange(0), m.ones(0))),
    "large integers": lambda m: (m.tensor([2**60 + 1, -(2**63)]).amin(), m.tensor([2**60 + 1, -5]) % 7),
}
