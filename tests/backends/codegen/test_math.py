"""The emulated functions, and finding out that they are needed."""

import functools
import math

import numpy as np
import pytest

import rnnx
from rnnx._core import compute
from rnnx._ops.pointwise import apply
from rnnx.backends.codegen import source
from rnnx.backends.ir.expr import arg, call
from rnnx.backends.opencl import probe
from rnnx.backends.opencl.device import OpenCLDevice
from tests import workload
from tests.helpers import assert_close, python
from tests.targets import CLANG, GPU_SCHEDULE, SOFTWARE_GPUS, reopened

EMULATING = pytest.mark.on("cpu", CLANG, "opencl:pocl", GPU_SCHEDULE, *SOFTWARE_GPUS)
REFERENCES = {
    "tanh": np.tanh,
    "exp": np.exp,
    "expm1": np.expm1,
    "log": np.log,
    "sqrt": np.sqrt,
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "softplus": lambda x: np.logaddexp(x, 0),
}
RARER = {
    "sin": np.sin,
    "cos": np.cos,
    "atan": np.arctan,
    "log1p": np.log1p,
    "log2": np.log2,
    "erf": np.vectorize(math.erf),
    "lgamma": np.vectorize(lambda x: math.inf if x <= 0 and x == np.floor(x) else math.lgamma(x)),
    "floor": np.floor,
    "round": np.rint,
}
DIVISIONS = {"fmod": np.fmod, "remainder": np.remainder, "floor_divide": np.floor_divide}
FLOAT = np.finfo(np.float32)
SPECIAL = np.array([0, 1, -1, 2, -2, 3, -3, 0.5, -0.5, FLOAT.max, -FLOAT.max, np.inf, -np.inf, np.nan], np.float32)


@functools.cache
def emulating(device):
    if device.backend == "cpu":  # which always has its own, but for sqrt and pow
        return device
    return reopened(device, schedule=device.schedule.name, emulate=list(probe.FUNCTIONS))


def assert_accurate(device, name, reference, *arguments):
    got = apply(name, *(rnnx.tensor(values, device=emulating(device)) for values in arguments)).numpy()
    assert_near(got, name, reference, *arguments)


def assert_near(got, name, reference, *arguments, atol=0):
    with np.errstate(all="ignore"):
        want = reference(*(values.astype(np.float64) for values in arguments))
        want = np.where(np.isinf(want.astype(np.float32)), want * np.inf, want)
    normal = ~(np.abs(want) < FLOAT.tiny)
    np.testing.assert_allclose(got[normal], want[normal], rtol=2e-6, atol=atol, err_msg=name)
    assert (np.abs(got[~normal]) <= FLOAT.tiny).all(), name


@EMULATING
@pytest.mark.parametrize("name", REFERENCES)
def test_an_emulated_function_is_accurate_over_all_floats(device, name):
    sizes = np.concatenate([np.geomspace(2 * FLOAT.tiny, 3e38, 20_000), np.linspace(0, 110, 100_000)])
    assert_accurate(device, name, REFERENCES[name], np.concatenate([sizes, -sizes, SPECIAL]).astype(np.float32))


@EMULATING
def test_emulated_powers_are_accurate(device):
    rng = np.random.default_rng(0)
    bases = np.concatenate([np.exp(rng.uniform(-80, 80, 50_000)), rng.uniform(0.5, 2, 50_000)])
    pairs = [(bases, rng.uniform(-87, 88, len(bases)) / np.log(bases)), (-bases, rng.integers(-4, 5, len(bases)))]
    pairs.append(tuple(grid.ravel() for grid in np.meshgrid(SPECIAL, SPECIAL)))
    assert_accurate(device, "pow", np.power, *(np.concatenate(side).astype("f") for side in zip(*pairs, strict=True)))


def in_one_kernel(device, calls, *arguments):
    arrays = [device.upload(values) for values in arguments]
    return list(map(device.download, compute.run(tuple(calls), arrays, arrays[0].shape, arrays[0].dtype)))


def rarer_results(device, x, y):
    calls = [*(call(name, arg(0)) for name in RARER), *(call(name, arg(0), arg(1)) for name in DIVISIONS)]
    return dict(zip([*RARER, *DIVISIONS], in_one_kernel(device, calls, x, y), strict=True))


@pytest.mark.on("cpu", CLANG, "opencl:pocl", "opencl:intel", GPU_SCHEDULE, *SOFTWARE_GPUS, "cuda")
def test_the_rarer_functions_are_accurate_over_all_floats(device):
    sizes = [np.geomspace(2 * FLOAT.tiny, 3e38, 10_000), np.arange(0, 12, 1 / 512), np.arange(8000) * np.pi / 2]
    sizes = np.concatenate([*sizes, [16367173 * 2.0**72]])  # the float that is nearest to a multiple of pi / 2
    x = np.concatenate([sizes, -sizes, np.repeat(SPECIAL, len(SPECIAL))]).astype(np.float32)
    y = np.concatenate([np.resize([0.1, -3, 7e5], 2 * len(sizes)), np.tile(SPECIAL, len(SPECIAL))]).astype(np.float32)
    results = rarer_results(device, x, y)
    for name, reference in RARER.items():
        amid_zeros = (x < -1) & (x > -12) & (name == "lgamma")
        assert_near(results[name][~amid_zeros], name, reference, x[~amid_zeros])
        if amid_zeros.any():
            assert_near(results[name][amid_zeros], name, reference, x[amid_zeros], atol=3e-6)
    for name, reference in DIVISIONS.items():
        assert_near(results[name], name, reference, x, y)


@pytest.mark.on("cpu", "opencl:pocl", "cuda")
def test_in_float64_the_rarer_functions_have_all_their_digits(device, float64):
    x, y = np.linspace(-0.9, 40, 101), np.full(101, -0.7)
    for name, got in rarer_results(device, x, y).items():
        np.testing.assert_allclose(got, RARER[name](x) if name in RARER else DIVISIONS[name](x, y), 1e-12, err_msg=name)


@pytest.mark.core
def test_integers_divide_exactly_and_never_trap(device):
    a, b = (grid.ravel() for grid in np.meshgrid([-(2**63), -7, 0, 6, 2**62 + 1], [-3, -1, 0, 1, 2, 2**40]))
    got = in_one_kernel(device, [call(name, arg(0), arg(1)) for name in DIVISIONS], a, b)
    with np.errstate(all="ignore"):
        np.testing.assert_array_equal(got, [reference(a, b) for reference in DIVISIONS.values()])


def test_a_kernel_is_built_with_only_the_rarer_math_that_it_calls():
    def files(body):
        text = source.assemble("opencl", body, np.dtype("float32"), {})
        return [name for name in ("rounding", "angles", "special") if source.read(f"math/{name}") in text]

    assert (files("rx_tanh(x)"), files("rx_floor(x)")) == ([], ["rounding"])


@EMULATING
def test_emulated_tanh_saturates_and_keeps_tiny_values(device):
    got = rnnx.tensor([50, -1e4, 1e-6], device=emulating(device)).tanh().numpy()
    np.testing.assert_allclose(got, np.array([1, -1, 1e-6], np.float32), rtol=FLOAT.eps)


def with_preamble(device, monkeypatch, tmp_path, preamble):
    """The device as if its compiler began every source with `preamble`."""
    program = OpenCLDevice._program
    monkeypatch.setenv("RNNX_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(OpenCLDevice, "_program", lambda self, name, text: program(self, name, preamble + text))
    return reopened(device, schedule=device.schedule.name)


@pytest.mark.on("opencl:clover")
@pytest.mark.parametrize("names", [("tanh",), ("tanh", "exp")])
def test_a_function_removed_from_the_compiler_is_found_and_emulated(device, monkeypatch, tmp_path, names):
    preamble = "".join(f"#undef {name}\n#define {name}(x) no_such_builtin\n" for name in names)
    with rnnx.use(with_preamble(device, monkeypatch, tmp_path, preamble)) as lacking:
        assert lacking.emulated == names and f"emulated functions: {', '.join(names)}" in lacking.describe()
        got = workload.train(layer_norm=False)
    with rnnx.use("numpy"):
        assert_close(got, workload.train(layer_norm=False))


@pytest.mark.on(GPU_SCHEDULE)
def test_a_function_that_builds_but_is_wrong_counts_as_lacking(device, monkeypatch, tmp_path):
    preamble = "#undef tanh\n#define tanh(x) ((exp(x) - exp(-(x))) / (exp(x) + exp(-(x))))\n"
    wrong = with_preamble(device, monkeypatch, tmp_path, preamble)
    assert wrong.emulated == ("tanh",) and rnnx.tensor([100.0], device=wrong).tanh().item() == 1
    monkeypatch.setattr(probe, "_probe", None)
    assert reopened(device).emulated == ("tanh",)


@pytest.mark.slow
@pytest.mark.parametrize(
    "variables, output",
    [
        ({"RNNX_CL_EMULATE": "exp, tanh", "RNNX_CL_SCHEDULE": "GPU"}, "('tanh', 'exp') gpu"),
        ({"RNNX_CL_EMULATE": "all"}, str(tuple(probe.FUNCTIONS))),
        ({"RNNX_CL_EMULATE": "sinh"}, "RNNX_CL_EMULATE must be all, or some of tanh,exp"),
        ({"RNNX_CL_SCHEDULE": "fast"}, "RNNX_CL_SCHEDULE must be cpu or gpu"),
    ],
)
def test_variables_force_the_emulation_and_the_schedule(opencl, variables, output):
    code = "import rnnx; d = rnnx.device('opencl'); print(d.emulated, d.schedule.name)"
    result = python("-c", code, **variables)
    assert output in result.stdout + result.stderr


@pytest.mark.on("opencl:rusticl")
def test_long_divisions_count_toward_a_drivers_cap_on_loops(device):
    class Dividing(rnnx.nn.Cell):
        def forward(self, x, h):
            return sum((x + h) % divisor for divisor in (0.3, 0.7, 1.1, 1.3))

    model, x = rnnx.nn.Sequencer(Dividing(1)), np.full((600, 1, 1), 3e38, np.float32)
    got = model(x)[0]
    with rnnx.use("numpy"):
        assert_close(got, model(x)[0])
