"""Updates under a boolean mask fuse, and any other use of what it picks takes the plain loop."""

import pytest

import rnnx
from tests.helpers import assert_close, gradients, library, normal

torch = library("torch")

FUSED = [
    "v[v > 0.5] -= gain",
    "v[x[:, 0] > 0] *= 0.5",
    "m = v > 0; v[m] = 2 * v[m] + 1",
    "m = x > 0; v[m] += x[m] * gain",
    "m = x > 0; v[m] = gain * 1; v[m] = v[m] / (x * m)[m] * 0.01 * gain",
    "m = x > 0; picked = v[m]; v += 1; picked /= gain; v[m] = picked",
    "n = torch.zeros(3, 4, dtype=torch.int32); n[x > 0] += 2; v = v + n",
]
PLAIN = [
    "v = v + x[x > 0].sum()",
    "v = v + torch.is_tensor(x[x > 0])",
    "v[x > 0] = v[x > 0].flip(0)",
    "v[x > 0] = x[x.flip(1) > 0]",
    "v[x[:, 0] > 0] += x[0]",
    "m = x > 0; picked = v.detach()[m]; m.copy_(m.flip(1)); v[m] = picked",
    "m = x > 0; picked = v.detach()[m]; m[:].copy_(m.flip(1)); v[m] = picked",
]


@pytest.mark.slow(keep=4)
@pytest.mark.filterwarnings("ignore:.*runs step by step")
@pytest.mark.parametrize("line", [*FUSED, *PLAIN])
def test_it_equals_the_loop(line):
    xs, gain = torch.tensor(normal(5, 3, 4), requires_grad=True), torch.tensor(0.7, requires_grad=True)
    names = {"torch": torch, "gain": gain}
    exec(f"def step(h, x):\n    v = (h + x).tanh() * 1\n    {line}\n    return v, None", names)
    want = start = torch.zeros(3, 4)
    for x in xs:
        want, _ = names["step"](want, x)
    got, _ = rnnx.interop.scan(names["step"], start, xs)
    assert_close([got, gradients(got, [xs, gain])], [want, gradients(want, [xs, gain])])
    (record,) = rnnx.explain(rnnx.interop.scan, names["step"], start, xs)
    assert record.path == ("fused" if line in FUSED else "stepwise"), record.reason


def test_the_warning_names_the_line():
    def step(h, x):
        return h + torch.cat([x[x > 0]]).sum(), None

    with pytest.warns(UserWarning, match=r"picks by a boolean mask.*test_selections.py:\d+: return h"):
        rnnx.interop.scan(step, torch.zeros(3, 4), torch.ones(5, 3, 4))
