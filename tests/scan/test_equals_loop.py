"""Random structures, closures, masks and `until`: a scan equals the Python loop, in values and in gradients."""

import contextlib
import functools
import random

import numpy as np
import pytest

import rnnx
from rnnx.backends.runtime.foreign import CUDA_MEMORY
from rnnx.interop._torch import crossing
from tests.helpers import assert_close, paths, stepwise
from tests.scan.common import Box, Ours, Pair, Torch, gradients_of, leaves, mapped, on_host, python_loop, torch
from tests.targets import DOUBLE, EXHAUSTIVE, GPU_SCHEDULE, KNOWN

WIDTH, TOKENS = 6, 5


def random_tree(rng, names):
    """Its leaves are these names."""
    if len(names) < 2 and rng.random() < 0.7:
        return names[0] if names else None
    cut = rng.randint(0, len(names))
    left, right = random_tree(rng, names[:cut]), random_tree(rng, names[cut:])
    return rng.choice([(left, right), [left, right], {"b": left, "a": right}, Pair(left, right), Box(left, right)])


def some(rng, names, chance=0.5):
    return [name for name in names if rng.random() < chance]


class Program:
    """A random scan, which can be spelled in either framework."""

    def __init__(self, seed):
        rng, numbers = random.Random(seed), np.random.default_rng(seed)
        self.steps, self.batch = steps, batch = rng.choice([1, 4, 9, 40]), rng.choice([1, 3, 4])
        self.uses = some(rng, ["module", "rows", "gain", "table"], 0.6)
        self.spelling = rng.choice(["closure", "partial", "method", "object"])
        self.state = random_tree(rng, ["h", *some(rng, ["matrix", "scalar", "count", "flag", "token"], 0.4)])
        self.x = random_tree(rng, some(rng, ["u", "grid", "id", "gate"]))
        self.y = random_tree(rng, some(rng, ["h", "read", "matrix", "token", "flag", "gain"], 0.35))
        self.until = rng.choice([None, None, "level", "count"])

        def floats(*shape):
            return numbers.standard_normal(shape).astype(np.float32)

        self.weights = {"w": floats(WIDTH, WIDTH) / 4, "b": floats(WIDTH), "gain": floats(WIDTH)}
        self.weights |= {"rows": floats(batch, 3, WIDTH), "table": floats(TOKENS, WIDTH)}
        self.limits = numbers.integers(1, 25, batch)
        self.init = {"h": floats(batch, WIDTH), "matrix": floats(batch, 2, WIDTH), "scalar": floats(batch)}
        self.init |= {"count": numbers.integers(0, 3, batch), "flag": floats(batch) > 0}
        self.init |= {"token": numbers.integers(0, TOKENS, batch)}
        self.xs = {"u": floats(steps, batch, WIDTH), "grid": floats(steps, batch, 2, WIDTH)}
        self.xs |= {"id": numbers.integers(0, TOKENS, (steps, batch)), "gate": floats(steps, batch) > 0}

        masks = {"lengths": numbers.integers(0, steps + 1, batch), "mask": floats(steps, batch) > -0.7}
        masks["reset"] = floats(steps, batch) > 1
        self.options = {name: masks[name] for name in some(rng, masks, 0.3)}
        self.options |= dict.fromkeys(some(rng, ["batch_first", "reverse"], 0.3), True)
        if self.options.get("batch_first"):
            self.options |= {name: self.options[name].T for name in ("mask", "reset") if name in self.options}
        if not leaves(self.x):
            self.options["steps"] = steps
        self.recompute = rng.random() < 0.25

    def spelled(self, framework, live=None):
        """The step, its arguments and the tensors that learn. Steps that are not `live` get invalid inputs."""
        lib, uses, state_names, x_names = framework.lib, self.uses, self.state, self.x
        y_names, linear = self.y, framework.linear(self.weights["w"], self.weights["b"])
        gain, rows, table = (framework.tensor(self.weights[name], True) for name in ("gain", "rows", "table"))
        limits = framework.tensor(self.limits)

        def named(names, tree):
            return dict(zip(leaves(names), leaves(tree), strict=True))

        def body(linear, state, x):
            s, x = named(state_names, state), named(x_names, x)
            a = (linear(s["h"]) if "module" in uses else 0.7 * s["h"]) + x.get("u", 0.1)
            if "rows" in uses:
                a = a + ((rows * s["h"][:, None]).sum(-1).softmax(-1)[..., None] * rows).sum(1)
            for ids in [x.get("id"), s.get("token")]:
                if ids is not None:
                    a = a + (table[ids] if "table" in uses else 0.1 * ids.float()[:, None])
            for flags in [x.get("gate"), s.get("flag")]:
                a = a if flags is None else lib.where(flags[:, None], a, -0.5 * a)
            new = {"h": (a * gain if "gain" in uses else a).tanh(), "flag": a[:, 0] > 0, "gain": gain.expand(a.shape)}
            new["matrix"] = 0.5 * s.get("matrix", 1) + new["h"][:, None] * x.get("grid", lib.stack([a, -a], 1).cos())
            new["read"], new["token"] = new["matrix"].sum(1)[:, :3], a[:, :TOKENS].argmax(-1)
            new["scalar"] = 0.5 * s.get("scalar", 0) + a.mean(-1)
            new["count"] = (s.get("count", 0) + 1 + new["flag"].long()) % 100
            return mapped(new.get, state_names), mapped(new.get, y_names)

        def until(state):
            s = named(state_names, state)
            return s["count"] >= limits if kind == "count" and "count" in s else s["h"][:, 1] > 0.9

        class Holder:
            def step(self, state, x):
                return body(linear, state, x)

            __call__ = step

        def x_of(name):
            values = self.xs[name].copy()
            if live is not None and name != "gate":
                values[~live] = -99 if name == "id" else np.nan
            return framework.tensor(values.swapaxes(0, int("batch_first" in self.options)), values.dtype.kind == "f")

        kind, xs = self.until, mapped(x_of, x_names)
        steps = {"closure": lambda state, x: body(linear, state, x), "partial": functools.partial(body, linear)}
        steps |= {"method": Holder().step, "object": Holder()}
        init = mapped(lambda name: framework.tensor(self.init[name], self.init[name].dtype.kind == "f"), state_names)
        sources = [*linear.parameters(), gain, rows, table, *(t for t in leaves((init, xs)) if t.requires_grad)]
        return (steps[self.spelling], init, xs), {**self.options, "until": kind and until}, sources


def check(seed, framework, is_fused=True):
    program = Program(seed)
    arguments, options, sources = program.spelled(Torch())
    want, live = python_loop(*arguments, **options)
    wanted_gradients = gradients_of(Torch(), want, sources)

    # A bad id after `until` has stopped its row is the plain loop's to ignore, which has a test of its own.
    masked = python_loop(*arguments, **{**options, "until": None})[1] if "id" in leaves(program.x) else live
    arguments, options, sources = program.spelled(framework, masked)
    scan = functools.partial(framework.scan, *arguments, **options, recompute=program.recompute)
    if is_fused:
        assert paths(scan) == ["fused"], rnnx.explain(scan)
    for learns in (True, False):
        with contextlib.nullcontext() if learns else framework.lib.no_grad():
            got = scan()
        mapped(lambda a, b: assert_close(on_host(a), b), got, want)
        assert [on_host(y).dtype for y in leaves(got)] == [on_host(y).dtype for y in leaves(want)]
        if learns:
            assert_close(gradients_of(framework, got, sources), wanted_gradients)


def seeds(first, count, more):
    return range(first, first + (more if EXHAUSTIVE else count))


@pytest.mark.slow(keep=1)
@pytest.mark.on("numpy")
@pytest.mark.parametrize("seed", seeds(0, 12, 200))
def test_the_interpreted_loops_equal_the_python_loop(device, seed):
    check(seed, Ours())


@pytest.mark.on(*(KNOWN[1:] if EXHAUSTIVE else ["cpu", GPU_SCHEDULE, "cuda"]))
@pytest.mark.parametrize("seed", seeds(1000, 1, 8))
def test_a_devices_loops_equal_the_python_loop(device, seed):
    check(seed, Ours())


@pytest.mark.slow(keep=1)
@pytest.mark.on("cpu", "cuda")
@pytest.mark.parametrize("seed", seeds(1000, 2, 20))
def test_so_do_they_on_pytorchs_tensors(device, seed, monkeypatch):
    is_on_card = device.backend == "cuda" and not DOUBLE
    if is_on_card and not torch.cuda.is_available():
        pytest.skip("this PyTorch was built without CUDA")
    if device.backend == "cuda" and DOUBLE:
        monkeypatch.setattr(crossing, "dlpack_device", lambda place: (CUDA_MEMORY, 0))
    check(seed, Torch(device._torch_name if is_on_card else "cpu"))


@pytest.mark.slow(keep=5)
@pytest.mark.parametrize("seed", seeds(2000, 12, 100))
def test_so_do_the_plain_loops(framework, seed):
    with stepwise():
        check(seed, framework, is_fused=False)
