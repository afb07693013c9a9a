import contextlib
import importlib.util
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import rnnx
from rnnx._core.context import setting
from rnnx._engine import dispatch

ROOT = Path(__file__).parents[1]
REQUIRED = os.environ.get("RNNX_TEST_REQUIRE", "").split(",")


def need(tool, present):
    """Skips a test whose tool is absent, unless RNNX_TEST_REQUIRE names the tool."""
    if not present:
        (pytest.fail if tool in REQUIRED else pytest.skip)(f"{tool} is not installed")


def library(name):
    """Imports a library that some tests need, or skips them."""
    if not importlib.util.find_spec(name):
        if "libraries" in REQUIRED:
            pytest.fail(f"{name} is not installed")
        pytest.skip(f"{name} is not installed", allow_module_level=True)
    return importlib.import_module(name)


def with_core(cases, core):
    """The cases of a sweep, of which those in `core` also run on the drivers that are slow to build for."""
    return [pytest.param(case, marks=[pytest.mark.core] * (case in core)) for case in cases]


def unobserved(function):
    """What it reads and does is hidden from rnnx, as a backend's own work is."""
    return eval("lambda *args: function(*args)", {"__name__": "rnnx.backends.hidden", "function": function})


class Runs:
    """Counts how often some Python runs. A count that rnnx saw would be an effect, and make it run every time."""

    def __init__(self):
        calls = self._calls = []
        self.add = unobserved(lambda: calls.append(None))

    def __len__(self):
        return len(self._calls)


def array(value):
    value = value.resolve_conj() if hasattr(value, "resolve_conj") else value
    return value.detach().numpy() if hasattr(value, "detach") else np.asarray(value)


def flatten(value):
    if isinstance(value, (tuple, list)):
        return [leaf for part in value for leaf in flatten(part)]
    return [value]


def assert_close(got, want, tolerance=1e-4):
    """The norm of the difference over the norm of the reference, for each tensor, with a small absolute floor."""
    for number, (a, b) in enumerate(zip(map(array, flatten(got)), map(array, flatten(want)), strict=True)):
        assert a.shape == b.shape, f"tensor {number}"
        a, b = (x.astype(np.result_type(x, float)) for x in (a, b))
        error, scale = np.linalg.norm(a - b), np.linalg.norm(b)
        assert np.isfinite(scale), f"tensor {number}: against a reference that is not finite, any error would pass"
        assert error <= tolerance * (scale + 0.1), f"tensor {number}: error {error:.3g} against a norm of {scale:.3g}"


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(np.float32)


def weighted_sum(outputs):
    """A loss that depends on every output in its own way, for rnnx and for PyTorch."""
    total = 0
    for number, y in enumerate(flatten(outputs)):
        weights = normal(*y.shape, seed=100 + number)
        total = total + (y * (y.new_tensor(weights) if hasattr(y, "new_tensor") else weights)).sum()
    return total


def gradients(outputs, leaves):
    for leaf in leaves:
        leaf.grad = None
    loss = weighted_sum(outputs)
    if loss.requires_grad:
        loss.backward()
    return [np.zeros(leaf.shape) if leaf.grad is None else array(leaf.grad) for leaf in leaves]


def check_finite_differences(function, leaves, step=1e-6):
    """Each float64 leaf's gradient, along one random direction, against a central difference."""

    def outputs():
        rnnx.manual_seed(1)
        return function()

    for number, (leaf, gradient) in enumerate(zip(leaves, gradients(outputs(), leaves), strict=True)):
        start, direction, losses = leaf.numpy(), normal(*leaf.shape, seed=number).astype(float), []
        for sign in (1, -1):
            leaf.copy_(start + sign * step * direction)
            losses.append(weighted_sum(outputs()).item())
        leaf.copy_(start)
        numeric, analytic = (losses[0] - losses[1]) / (2 * step), (gradient * direction).sum()
        assert abs(numeric - analytic) <= 1e-6 * (1 + abs(numeric)), f"leaf {number}: {analytic} against {numeric}"


def paths(model, *args, **kwargs):
    return [record.path for record in rnnx.explain(model, *args, **kwargs)]


def standard_path():
    """The path of a plain LSTM, GRU or RNN on the default device."""
    return "fused" if isinstance(getattr(rnnx.device(), "cudnn", ""), str) else "cudnn"


def fast_paths():
    return {"fused", standard_path()}


@contextlib.contextmanager
def stepwise():
    with setting(dispatch.options, "fuse", False):
        yield


def environment(**changes):
    """This process's, with the checkout importable. A value of None removes a variable."""
    merged = {**os.environ, "PYTHONPATH": str(ROOT), **changes}
    return {name: str(value) for name, value in merged.items() if value is not None}


def python(*args, cwd=None, input=None, **variables):
    command = [sys.executable, *map(str, args)]
    return subprocess.run(command, cwd=cwd, input=input, env=environment(**variables), capture_output=True, text=True)


@contextlib.contextmanager
def at_precision(level):
    before = rnnx.get_float32_matmul_precision()
    rnnx.set_float32_matmul_precision(level)
    try:
        yield
    finally:
        rnnx.set_float32_matmul_precision(before)


def as_bfloat16(values):
    """Rounded to 8 significant bits, with ties to even, in float64."""
    fraction, exponent = np.frexp(np.asarray(values, float))
    return np.ldexp(np.rint(fraction * 256), exponent - 8)


def as_tf32(values):
    """Rounded to 11 significant bits, with ties away from zero, in float64."""
    fraction, exponent = np.frexp(np.asarray(values, float))
    return np.ldexp(np.trunc(fraction * 2048 + np.copysign(0.5, fraction)), exponent - 11)


@contextlib.contextmanager
def on_one_torch_thread():
    """Beside other processes, PyTorch's threads wait for each other for far longer than tiny tensors take."""
    torch = library("torch")
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(before)
