"""Steps of published cells with a matrix state, in the spellings that their users write, for rnnx and for PyTorch.

Each takes the library, a maker of parameters, the heads (or channels) and two sizes. It gives the shapes of a row's
states and of its inputs, and the step.
"""


def mamba(lib, parameter, channels, size, _):
    log_a, skip = parameter(channels, size), parameter(channels)

    def step(state, inputs):
        (h,), (u, dt, b, c, z) = state, inputs
        dt = (1 + dt.exp()).log()
        decay = lib.einsum("bd,dn->bdn", dt, -log_a.exp()).exp()
        h = decay * h + lib.einsum("bd,bn,bd->bdn", dt, b, u)
        return (h,), (lib.einsum("bdn,bn->bd", h, c) + skip * u) * z * z.sigmoid()

    return [(channels, size)], [(channels,), (channels,), (size,), (size,), (channels,)], step


def discretised_mamba(lib, parameter, channels, size, _):
    """Its inputs are as large as its state."""

    def step(state, inputs):
        (h,), (decay, added, c) = state, inputs
        h = decay * h + added
        return (h,), (h @ c.unsqueeze(-1)).squeeze(-1)

    return [(channels, size)], [(channels, size), (channels, size), (size,)], step


def mamba_with_convolution(lib, parameter, channels, size, _):
    log_a, taps = parameter(channels, size), parameter(channels, 4)

    def step(state, inputs):
        (h, window), (u, dt, b, c) = state, inputs
        window = lib.cat([window[:, :, 1:], u[:, :, None]], -1)
        u, dt = (window * taps).sum(-1).tanh(), dt.sigmoid()
        h = h * (-dt[:, :, None] * log_a.exp()).exp() + (dt * u)[:, :, None] * b[:, None]
        return (h, window), (h * c[:, None]).sum(-1)

    return [(channels, size), (channels, 4)], [(channels,), (channels,), (size,), (size,)], step


def mamba2(lib, parameter, heads, channels, size):
    log_a, skip = parameter(heads), parameter(heads, 1)

    def step(state, inputs):
        (h,), (x, dt, b, c) = state, inputs
        dt = dt.sigmoid()
        h = h * (-dt * log_a.exp()).exp()[:, :, None, None] + lib.einsum("bh,bn,bhp->bhpn", dt, b, x)
        return (h,), lib.einsum("bhpn,bn->bhp", h, c) + skip * x

    return [(heads, channels, size)], [(heads, channels), (heads,), (size,), (size,)], step


def grouped_mamba2(lib, parameter, heads, channels, size):
    """Half of the heads share each b and c."""

    def step(state, inputs):
        (h,), (x, dt, b, c) = state, inputs
        b, c = (each.repeat_interleave(heads // 2, 1)[:, :, None] for each in (b, c))
        h = h * dt.sigmoid()[..., None, None] + (dt[..., None] * x)[..., None] * b
        return (h,), (h * c).sum(-1)

    return [(heads, channels, size)], [(heads, channels), (heads,), (2, size), (2, size)], step


def rwkv6(lib, parameter, heads, keys, values):
    bonus = parameter(heads, keys, 1)

    def step(state, inputs):
        (s,), (r, k, w, v) = state, inputs
        kv = k.unsqueeze(-1) @ v.unsqueeze(-2)
        y = r.unsqueeze(-2) @ (bonus * kv + s)
        return (kv + (-w.exp()).exp().unsqueeze(-1) * s,), y.squeeze(-2)

    return [(heads, keys, values)], [(heads, keys)] * 3 + [(heads, values)], step


def rwkv7(lib, parameter, heads, keys, values):
    def step(state, inputs):
        (s,), (r, k, w, a, b, v) = state, inputs
        s = s * w.sigmoid()[:, :, None] + s @ a[..., None] @ b[:, :, None] / keys + v[..., None] @ k[:, :, None]
        return (s,), (s @ r[..., None])[..., 0]

    return [(heads, values, keys)], [(heads, keys)] * 5 + [(heads, values)], step


def rwkv7_with_transition(lib, parameter, heads, keys, values):
    """It forms the matrix of rank one that multiplies the state."""

    def step(state, inputs):
        (s,), (r, k, w, a, b, v) = state, inputs
        ab = (a / keys)[..., None] @ b[:, :, None]
        s = s * w.sigmoid()[:, :, None] + s @ ab + v[..., None] @ k[:, :, None]
        return (s,), (s @ r[..., None])[..., 0]

    return [(heads, values, keys)], [(heads, keys)] * 5 + [(heads, values)], step


def gla(lib, parameter, heads, keys, values):
    def step(state, inputs):
        (s,), (q, k, g, v) = state, inputs
        s = s * (g.sigmoid().log() / 16).exp()[..., None] + k[..., None] * v[..., None, :]
        return (s,), ((q * keys**-0.5)[..., None] * s).sum(-2)

    return [(heads, keys, values)], [(heads, keys)] * 3 + [(heads, values)], step


def gla_with_norm(lib, parameter, heads, keys, values):
    gain = parameter(values)

    def step(state, inputs):
        (s,), (q, k, g, v, z) = state, inputs
        s = s * g.sigmoid()[..., None] + lib.einsum("bhk,bhv->bhkv", k, v)
        y = lib.einsum("bhk,bhkv->bhv", q, s)
        return (s,), y * (y.square().mean(-1, keepdim=True) + 1e-2).rsqrt() * gain * z.sigmoid()

    return [(heads, keys, values)], [(heads, keys)] * 3 + [(heads, values)] * 2, step


def retention(lib, parameter, heads, keys, values):
    decay = parameter(heads, 1, 1)

    def step(state, inputs):
        (s,), (q, k, v) = state, inputs
        s = decay.sigmoid() * s + lib.einsum("bhk,bhv->bhkv", k, v)
        return (s,), lib.einsum("bhk,bhkv->bhv", q, s)

    return [(heads, keys, values)], [(heads, keys)] * 2 + [(heads, values)], step


def linear_attention(lib, parameter, heads, keys, values):
    def step(state, inputs):
        (s, z), (q, k, v) = state, inputs
        q, k = q.exp(), k.exp()
        s, z = s + lib.einsum("bhk,bhv->bhkv", k, v), z + k
        return (s, z), lib.einsum("bhk,bhkv->bhv", q, s) / ((q * z).sum(-1, keepdim=True).abs() + 1)

    return [(heads, keys, values), (heads, keys)], [(heads, keys)] * 2 + [(heads, values)], step


def gated_deltanet(lib, parameter, heads, keys, values):
    def step(state, inputs):
        (s,), (q, k, v, g, beta) = state, inputs
        q, k = (each * (each.square().sum(-1, keepdim=True) + 1e-6).rsqrt() for each in (q, k))
        s = s * (-g.exp()).exp()[..., None, None]
        v = (v - (s * k[..., None]).sum(-2)) * beta.sigmoid()[..., None]
        s = s + k.unsqueeze(-1) * v.unsqueeze(-2)
        return (s,), lib.einsum("bhd,bhdm->bhm", q, s)

    return [(heads, keys, values)], [(heads, keys)] * 2 + [(heads, values), (heads,), (heads,)], step


def delta_product(lib, parameter, heads, keys, values):
    def step(state, inputs):
        (s,), (q, ks, vs, betas) = state, inputs
        for k, v, beta in zip(ks.unbind(1), vs.unbind(1), betas.sigmoid().unbind(1), strict=True):
            error = v - lib.einsum("bhk,bhkv->bhv", k, s) / keys
            s = s + lib.einsum("bh,bhk,bhv->bhkv", beta, k, error)
        return (s,), lib.einsum("bhk,bhkv->bhv", q, s)

    return [(heads, keys, values)], [(heads, keys), (2, heads, keys), (2, heads, values), (2, heads)], step


def mlstm(lib, parameter, heads, keys, values):
    def step(state, inputs):
        (c, n, m), (q, k, v, i, f) = state, inputs
        q, k, v, f = q[..., None], k[..., None] / keys**0.5, v[..., None], f.sigmoid().log()
        new_m = lib.maximum(f + m, i)
        f, i = (f + m - new_m).exp(), (i - new_m).exp()
        c, n = f * c + i * (k @ v.transpose(-1, -2)), f * n + i * k
        scale = lib.maximum((q.transpose(-1, -2) @ n).abs(), (-new_m).exp()) + 1e-6
        return (c, n, new_m), (q.transpose(-1, -2) @ c / scale)[:, :, 0]

    states = [(heads, keys, values), (heads, keys, 1), (heads, 1, 1)]
    return states, [(heads, keys)] * 2 + [(heads, values)] + [(heads, 1, 1)] * 2, step


def mamba_block(lib, parameter, channels, size, _):
    """With its convolution and all its projections, as one writes it for decoding."""
    log_a, taps = parameter(channels, size), parameter(channels, 4)
    enter, select, leave = parameter(8, 2 * channels), parameter(channels, 4 + 2 * size), parameter(channels, 8)
    widen = parameter(4, channels)

    def step(state, inputs):
        (h, window), (u, z) = state, (inputs[0] @ enter).chunk(2, -1)
        window = lib.cat([window[:, :, 1:], u[:, :, None]], -1)
        u = (window * taps).sum(-1).tanh()
        dt, b, c = (u @ select).split([4, size, size], -1)
        dt = (dt @ widen).sigmoid()
        h = h * (-dt[:, :, None] * log_a.exp()).exp() + (dt * u)[:, :, None] * b[:, None]
        return (h, window), ((h * c[:, None]).sum(-1) * z.sigmoid()) @ leave

    return [(channels, size), (channels, 4)], [(8,)], step


def gla_with_projection(lib, parameter, heads, keys, values):
    leave = parameter(heads * values, 24)

    def step(state, inputs):
        (s,), (q, k, g, v) = state, inputs
        s = s * g.sigmoid()[..., None] + lib.einsum("bhk,bhv->bhkv", k, v)
        return (s,), lib.einsum("bhk,bhkv->bhv", q, s).flatten(1) @ leave

    return [(heads, keys, values)], [(heads, keys)] * 3 + [(heads, values)], step


def rwkv_block(lib, parameter, heads, keys, values):
    """With its token shift, its projections and its norm."""
    mixes, leave = parameter(4, 8), parameter(heads * values, 8)
    weights = [parameter(8, heads * size) for size in (keys, keys, keys, values)]

    def step(state, inputs):
        (s, before), (x,) = state, inputs
        mixed = [x + (before - x) * mix for mix in mixes.unbind(0)]
        r, k, w, v = ((each @ weight).unflatten(1, (heads, -1)) for each, weight in zip(mixed, weights, strict=True))
        s = w.sigmoid()[..., None] * s + k[..., None] * v[:, :, None]
        y = (r[..., None] * s).sum(2)
        y = (y - y.mean(-1, keepdim=True)) * (y.var(-1, keepdim=True) + 1e-2).rsqrt()
        return (s, x), y.flatten(1) @ leave

    return [(heads, keys, values), (8,)], [(8,)], step


CHANNELS = [mamba, discretised_mamba, mamba_with_convolution, mamba_block]
HEADS = [
    *(mamba2, grouped_mamba2, rwkv6, rwkv7, rwkv7_with_transition, gla, gla_with_norm, gla_with_projection),
    *(rwkv_block, retention, linear_attention, gated_deltanet, delta_product, mlstm),
]
