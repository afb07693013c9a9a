"""Random cells whose values have axes. A seed gives one program, which reads the same in rnnx and in PyTorch."""

import math

import numpy as np

from tests.helpers import normal

INPUTS = 5
SIZES = (1, 2, 3, 3, 4, 5, 7, 16, 19)
MAX_ELEMENTS = 700  # of a value's row


def random_shape(rng):
    shape = tuple(int(size) for size in rng.choice(SIZES, rng.integers(1, 4)))
    return shape if math.prod(shape) <= MAX_ELEMENTS else random_shape(rng)


class Program:
    """One run of a seed's program. Each public method draws an operation on a value of (batch, ...)."""

    def __init__(self, m, seed, parameter, values, memory):
        self.m, self.F, self.rng = m, m.nn.functional, np.random.default_rng(seed)
        self._named, self._values, self._memory = parameter, list(values), memory

    def _one_of(self, *choices):
        return choices[self.rng.integers(len(choices))]

    def _parameter(self, *shape):
        return self._named(f"w{self.rng.integers(2)}_{shape}", shape)  # so that some are used twice

    def _value(self):
        return self._values[-min(self.rng.geometric(0.35), len(self._values))]

    def _axis(self, a):
        return int(self.rng.integers(1, a.ndim))

    def _fitted(self, a, shape):
        flat, size = a.flatten(1), math.prod(shape)
        if flat.shape[1] >= size and self.rng.random() < 0.7:
            start = int(self.rng.integers(flat.shape[1] - size + 1))
            return flat[:, start : start + size].reshape(len(a), *shape)
        return (flat @ self._parameter(flat.shape[1], size)).reshape(len(a), *shape)

    def _other(self, *shape):
        """Another value, a parameter or a part of the context."""
        kind = self.rng.random()
        if kind < 0.2:
            return self._parameter(*shape)[None]
        return self._fitted(self._memory if kind < 0.35 else self._value(), shape)

    def _like(self, a):
        return self._other(*(size if self.rng.random() < 0.6 else 1 for size in a.shape[1:]))

    def _untied(self, a):
        """Two libraries may round equal values differently, and then choose differently among them."""
        return a + self._parameter(*a.shape[1:])

    def pointwise(self, a):
        return self._one_of(self.m.tanh, self.m.sin, self.F.silu, self.F.gelu, self.F.logsigmoid)(a)

    def broadcast(self, a):
        b = self._like(a)
        return self._one_of(lambda: a * b, lambda: a - b, lambda: a / (1 + b * b), lambda: self.m.logaddexp(a, b))()

    def outer(self, a):
        axis = int(self.rng.integers(1, a.ndim + 1))
        shape = [self._one_of(size, 1) for size in a.shape[1:]]
        shape.insert(axis - 1, self._one_of(*SIZES))
        return a.unsqueeze(axis) * self._other(*shape)

    def reduce(self, a):
        axes, keep = sorted({self._axis(a), self._axis(a)}), self._one_of(True, False)
        return getattr(self._untied(a), self._one_of("sum", "mean", "amax", "amin", "logsumexp"))(axes, keep)

    def normalise(self, a):
        axis = self._axis(a)
        return self._one_of(
            lambda: a.softmax(axis),
            lambda: a.log_softmax(axis),
            lambda: self.F.normalize(self._untied(a), dim=axis),
            lambda: self.F.layer_norm(a, a.shape[axis:], eps=0.1),
        )()

    def matmul(self, a):
        a, size = a if a.ndim > 2 else a[:, None], self._one_of(*SIZES)
        heads = [self._one_of(n, 1) for n in a.shape[1:-2]]
        return self._one_of(
            lambda: a @ self._other(*heads, a.shape[-1], size),
            lambda: self._other(*heads, size, a.shape[-2]) @ a,
            lambda: a @ self._parameter(a.shape[-1], size),
            lambda: self._parameter(size, a.shape[-2]) @ a,
            lambda: a @ self._parameter(a.shape[-1]),
            lambda: a @ a.transpose(-1, -2),
        )()

    def einsum(self, a):
        sizes = dict(zip("ijklm", a.shape[1:], strict=False)) | {"z": self._one_of(*SIZES)}
        own, second = "".join(sizes)[:-1], "".join(self.rng.permutation(list(sizes))[: self.rng.integers(1, 4)])
        result = "".join(self.rng.permutation(sorted({*own, *second}))[: self.rng.integers(1, 4)])
        b = self._other(*map(sizes.get, second))
        other = (f"{second}", b[0]) if len(b) < len(a) else (f"b{second}", b)
        return self.m.einsum(f"b{own},{other[0]}->b{result}", a, other[1]) / 2

    def rearrange(self, a):
        axis = self._axis(a)
        size = a.shape[axis]
        return self._one_of(
            lambda: a.permute(0, *(1 + int(n) for n in self.rng.permutation(a.ndim - 1))),
            lambda: a.reshape(len(a), *a.shape[:0:-1]),
            lambda: a.flip(axis),
            lambda: a.roll(int(self.rng.integers(-3, 4)), axis),
            lambda: a.repeat_interleave(self._one_of(2, 3), axis),
            lambda: a.cumsum(axis) / size,
            lambda: self._one_of(*a.split(self._one_of(1, 2, 5), axis)),
            lambda: a[(slice(None),) * axis + (slice(self._one_of(0, size // 2), None, self._one_of(2, 3)),)],
            lambda: a[(slice(None),) * axis + (self.rng.integers(-size, size, self._one_of(1, 4)).tolist(),)],
            lambda: self.F.pad(a, (self._one_of(0, 2), 1)),
            lambda: a.tril() if a.ndim > 2 else a,
        )()

    def join(self, a):
        axis = self._axis(a)
        b = self._fitted(self._value(), a.shape[1:])
        return self._one_of(self.m.cat, self.m.stack)([a, b, a][: self._one_of(2, 3)], axis)

    def with_the_batch_elsewhere(self, a):
        return self._one_of(
            lambda: a.transpose(0, 1).softmax(0).transpose(0, 1),
            lambda: self.m.stack([a, a.cos()]).sum(0),
            lambda: (a.reshape(-1, a.shape[-1]) @ self._parameter(a.shape[-1], 3)).reshape(*a.shape[:-1], 3),
            lambda: (self._parameter(4, math.prod(a.shape[1:])) @ a.flatten(1).T).T,
        )()

    def choose(self, a):
        a, axis = self._untied(a), self._axis(a)
        size = a.shape[axis]
        return self._one_of(
            lambda: a.max(axis).values,
            lambda: a.topk(min(2, size), axis).values,
            lambda: a.sort(axis).values,
            lambda: a.sin().gather(axis, a.argmin(axis, keepdim=True)),
            lambda: self.F.one_hot(a.argmax(axis), size).to(a.dtype),
            lambda: self.F.embedding(a.argmax(axis), self._parameter(size, 3)),
            lambda: self._parameter(size)[a.argmax(axis)],
            lambda: a.masked_fill(a > self._like(a), 0.5),
        )()

    def spike(self, a):
        class Spike(self.m.autograd.Function):
            @staticmethod
            def forward(ctx, v, width):
                ctx.save_for_backward(v, width)
                return (v > 0).to(v.dtype)

            @staticmethod
            def backward(ctx, grad):
                v, width = ctx.saved_tensors
                return grad / (1 + (v * width) ** 2), (grad * v).mean(-1, keepdim=True)

        return Spike.apply(self._untied(a), a.sum(-1, keepdim=True))

    def draw(self, a):
        return self._one_of(
            lambda: a * self.m.rand_like(a),
            lambda: a + self.m.randn_like(a),
            lambda: a * self.m.bernoulli(a.sigmoid()),
            lambda: a.flatten(1).gather(1, self.m.multinomial(a.flatten(1).softmax(1), 1)),
        )()

    def attend(self, a):
        query = self._fitted(a, self._memory.shape[2:])
        return (self.m.einsum("bd,bsd->bs", query, self._memory).softmax(1)[:, None] @ self._memory)[:, 0]

    def _run(self, shapes):
        for _ in range(self.rng.integers(3, 10)):
            a = getattr(self, self._one_of(*OPERATIONS))(self._value())
            a = a[:, None] if a.ndim == 1 else a
            while a.ndim > 4 or math.prod(a.shape[1:]) > MAX_ELEMENTS:
                a = a.mean(self._axis(a))
            self._values.append(a[:, None] if a.ndim == 1 else a)
        sources = [self._values[-1], *(self._value() for _ in shapes[1:])]
        return [self._fitted(a, shape).tanh() for a, shape in zip(sources, shapes, strict=True)]


OPERATIONS = [name for name in vars(Program) if not name.startswith("_")]
OPERATIONS += ["broadcast", "matmul", "rearrange", "rearrange"]


def random_cell(m, base, seed, dtype):
    """A cell of the library `m`, which makes its parameters when it is first called, and takes a memory as context."""
    rng = np.random.default_rng([seed, 1])
    shapes = tuple(random_shape(rng) for _ in range(rng.integers(1, 4)))

    class RandomCell(base):
        def parameter(self, name, shape):
            if not hasattr(self, name):
                values = normal(*shape, seed=int(name[1])) * shape[0] ** -0.5
                setattr(self, name, m.nn.Parameter(m.tensor(values, dtype=dtype)))
            return getattr(self, name)

        def forward(self, x, state, context):
            new = Program(m, seed, self.parameter, [x, *state], context)._run(shapes)
            return tuple(a + 0.5 * old for a, old in zip(new, state, strict=True))

    return RandomCell(state_size=shapes)
