"""Lower precision on CUDA: our own loops on tensor cores, and the modes of cuBLAS and cuDNN."""

import re
from importlib import metadata
from unittest import mock

import numpy as np
import pytest

import rnnx
from rnnx import nn
from rnnx.backends.array import FLOAT32
from rnnx.backends.codegen import source
from rnnx.backends.codegen.contraction import over_first_axis
from rnnx.backends.codegen.gpu import loop as gpu_loop
from rnnx.backends.codegen.gpu.contraction import GpuContraction
from rnnx.backends.codegen.gpu.strategies.per_step import PerStep
from rnnx.backends.codegen.gpu.strategies.strategy import LoopSpec, Tile
from rnnx.backends.cuda import cublas
from rnnx.backends.cuda.cudnn import api
from rnnx.backends.runtime import tuner
from rnnx.backends.thresholds import gpu as thresholds
from rnnx.backends.thresholds import host as host_thresholds
from tests.backends.codegen.gpu import loops, matrices
from tests.backends.codegen.gpu.test_strategies import train
from tests.backends.cuda import shim
from tests.backends.cuda.test_kernels import card, nvrtc
from tests.engine.test_axes import Equation
from tests.engine.test_contractions import conv2d
from tests.helpers import as_bfloat16, as_tf32, assert_close, at_precision, normal, python, stepwise
from tests.targets import CUDA_ALONE, DOUBLE, with_limits

ROUNDINGS = {"medium": as_bfloat16, "high": as_tf32}
CARDS = {"sm_80": loops.A100, "sm_90": loops.H100, "sm_120": loops.RTX_5090}
CANDIDATES = [name for name in gpu_loop.CANDIDATES if name.startswith("tensor cores")]
# Under the double every operand rounds as the reference's does, but near a tie. A real cuBLAS may round less.
TOLERANCES = {"medium": 4e-4, "high": 1e-4} if DOUBLE else {"medium": 2e-2, "high": 3e-3}


def case(*values, core=False):
    return pytest.param(*values, marks=[pytest.mark.exhaustive] * (DOUBLE and not core))


@pytest.fixture
def ampere(device):
    if not device.limits.has_tensor_cores:
        pytest.skip(f"{device} is older than Ampere")
    return device


def plans(device, loop, level):
    return gpu_loop.ranked(LoopSpec(device, loop, FLOAT32, level))


def best(device, loop, level):
    return next(plan for name, plan in plans(device, loop, level).items() if name in CANDIDATES)


def assert_rounds_like_numpy(device, monkeypatch, candidate, level, cell, units):
    """The reference is a plain loop on NumPy, with the operands of each matmul rounded first."""
    host, rounded, lengths = rnnx.device("numpy"), ROUNDINGS[level], np.arange(37) % 5
    multiply = host.matmul

    def rounding(a, b, bias=None):
        return multiply(*(host.upload(rounded(host.download(x)).astype(FLOAT32)) for x in (a, b)), bias)

    monkeypatch.setattr(host, "matmul", rounding)
    with stepwise():
        want = train(host, cell, units, lengths)
    monkeypatch.setattr(gpu_loop, "CANDIDATES", {candidate: gpu_loop.CANDIDATES[candidate]})
    monkeypatch.setattr(thresholds, "BLAS_MIN_MULTIPLICATIONS", 0)
    for backward in [False, True] if DOUBLE else [False]:
        monkeypatch.setattr(shim, "backward", backward)
        with at_precision(level):
            assert_close(train(device, cell, units, lengths), want, TOLERANCES[level])
    assert any(key[0] == "gpu_wmma_pack" for key in device._kernels)


@pytest.mark.on(CUDA_ALONE)
@pytest.mark.parametrize(
    "candidate, level, cell, units",
    [
        case(CANDIDATES[0], "medium", "Mixer", 19, core=True),
        case(CANDIDATES[-1], "high", "peepholes", 72, core=True),
        *(case(candidate, "medium", "peepholes", 64) for candidate in CANDIDATES),
        *(case(CANDIDATES[0], level, cell, 37) for level in ROUNDINGS for cell in ("layer norm", "projection", "GRU")),
    ],
)
def test_a_loop_on_tensor_cores_rounds_only_its_operands(ampere, monkeypatch, candidate, level, cell, units):
    assert_rounds_like_numpy(with_limits(ampere), monkeypatch, candidate, level, cell, units)


@pytest.mark.on(CUDA_ALONE)
def test_weights_that_outgrow_the_registers_go_to_shared_and_then_global_memory(ampere, monkeypatch):
    device = with_limits(ampere, cores=8, group_size=128, item_registers=136, local_bytes=16 << 10)
    for loop in loops.of("RNN", 125):
        (tiling,) = plans(device, loop, "high")["tensor cores, 1 partition"].tilings
        assert tiling.register_quads and tiling.shared_quads and tiling.global_quads
    assert_rounds_like_numpy(device, monkeypatch, "tensor cores, 1 partition", "high", "RNN", 125)


@pytest.mark.on(CUDA_ALONE)
@pytest.mark.parametrize("rows", [case(4), case(2)])
def test_tiles_of_fewer_rows(ampere, monkeypatch, rows):
    shorter = gpu_loop.CANDIDATES[CANDIDATES[0]]._replace(tiles=[Tile(rows, 4)])
    monkeypatch.setitem(gpu_loop.CANDIDATES, CANDIDATES[0], shorter)
    assert_rounds_like_numpy(with_limits(ampere), monkeypatch, CANDIDATES[0], "medium", "peepholes", 70)


@pytest.mark.double
def test_tensor_cores_are_candidates_only_where_the_card_and_the_precision_allow():
    forward, _ = loops.of("peepholes", 768)
    assert next(iter(plans(card(**loops.H100), forward, "medium"))) in CANDIDATES
    assert not set(CANDIDATES) & set(plans(card(**loops.H100), forward, "highest"))
    assert card(has_tensor_cores=False).schedule.precision("medium") == "highest"


@pytest.mark.double
def test_an_h100_holds_twice_the_weights_in_bfloat16():
    def stays(units, level):
        def keeps_all_on_chip(loop):
            """For a batch. A tile of one row needs fewer registers for itself."""
            found = [(name, plan) for name, plan in plans(card(**loops.H100), loop, level).items() if plan.rows > 1]
            return any("per-step" not in name and not any(t.global_quads for t in plan.tilings) for name, plan in found)

        return all(map(keeps_all_on_chip, loops.of("peepholes", units)))

    assert stays(1536, "medium") and not stays(1088, "highest")


@pytest.mark.double
@pytest.mark.parametrize("architecture", CARDS)
@pytest.mark.parametrize(
    "level, cell, units",
    [
        case(level, cell, units, core=(level, cell, units) == ("medium", "peepholes", 768))
        for level in ROUNDINGS
        for cell in ("peepholes", "layer norm", "GRU", "MinimalGated")
        for units in (256, 768, 1024)
    ],
)
def test_the_loop_compiles_for_tensor_cores_and_spills_no_register(architecture, level, cell, units):
    for loop in loops.of(cell, units):
        _, text = loops.program(best(card(**CARDS[architecture]), loop, level))
        ptx, log = nvrtc(text, architecture)
        assert "wmma.mma" in ptx and "ld.global.nc" not in ptx and ".f64" not in ptx
        assert " 0 bytes stack frame" in log


BY_THE_HEADER = """
#include <mma.h>
using namespace nvcuda::wmma;
__global__ void k(float *out) {
    __shared__ STORED operands[256];
    __shared__ float results[256];
    fragment<matrix_a, 16, 16, DEPTH, TYPE, row_major> a;
    fragment<matrix_b, 16, 16, DEPTH, TYPE, col_major> b;
    fragment<accumulator, 16, 16, DEPTH, float> sums;
    operands[threadIdx.x] = out[threadIdx.x];
    load_matrix_sync(a, operands, DEPTH), load_matrix_sync(b, operands, DEPTH), fill_fragment(sums, 0);
    mma_sync(sums, a, b, sums), store_matrix_sync(results, sums, 16, mem_row_major);
    *out = results[0];
}
"""


@pytest.mark.double
@pytest.mark.parametrize(
    "level, stored, kind, depth", [("medium", "__nv_bfloat16", "STORED", 16), ("high", "float", "precision::tf32", 8)]
)
def test_the_instructions_are_those_of_nvidias_header(level, stored, kind, depth):
    def instructions(*program):
        found = re.findall(r"wmma\.[\w.]+", nvrtc(*program)[0])
        return {name.replace(".shared", "") for name in found}

    plan = best(card(**loops.A100), loops.of("RNN", 40)[0], level)
    packing = source.read("gpu/wmma") + source.read("gpu/wmma_pack")
    defines = {"LANES": 1, "GROUP": 32, "WORD_VALUES": plan.word_values}
    ours = instructions(loops.program(plan)[1], "sm_80")
    ours |= instructions(source.assemble("cuda", packing, FLOAT32, defines), "sm_80")
    header = f"#define STORED {stored}\n#define TYPE {kind}\n#define DEPTH {depth}\n{BY_THE_HEADER}"
    folder = next(file.locate().parent for file in metadata.files("nvidia-cuda-runtime") if file.name == "mma.h")
    assert len(ours) == 4 and ours == instructions(header, "sm_80", f"-I{folder}")


@pytest.mark.on(CUDA_ALONE)
def test_the_tuner_tries_and_times_tensor_cores(ampere, monkeypatch):
    names = [CANDIDATES[0], "per-step, 8 rows"]
    monkeypatch.setenv("RNNX_TUNE", "1")
    monkeypatch.setattr(tuner.cache, "read", lambda *key: None)
    monkeypatch.setattr(host_thresholds, "AUTOTUNE_MAX_SECONDS", np.inf)
    monkeypatch.setattr(gpu_loop, "CANDIDATES", {name: gpu_loop.CANDIDATES[name] for name in names})
    with rnnx.use(with_limits(ampere)), rnnx.no_grad(), at_precision("medium"):
        nn.RNN(3, 40)(normal(2, 3, 3))
    assert "at medium precision" in tuner.outcomes[-1].title and set(tuner.outcomes[-1].seconds) == set(names)


@pytest.mark.on(CUDA_ALONE)
@pytest.mark.parametrize("level", ROUNDINGS)
def test_cublas_rounds_as_far_as_is_allowed_even_in_a_replay(ampere, level):
    a, b, bias = normal(160, 200), normal(200, 150), normal(150)
    want, linear = ROUNDINGS[level](a) @ ROUNDINGS[level](b) + bias, rnnx.capture(nn.functional.linear)
    for x in (rnnx.tensor(a), rnnx.tensor(a.T).T):
        for weight in (rnnx.tensor(b).T, rnnx.tensor(b.T)):
            with at_precision(level):
                for call in (nn.functional.linear, linear, linear):
                    assert_close(call(x, weight, rnnx.tensor(bias)), want, 1e-6 if DOUBLE else TOLERANCES[level])
            assert_close(linear(x, weight, rnnx.tensor(bias)), a @ b + bias, 1e-5)


@pytest.mark.double
@pytest.mark.on(CUDA_ALONE)
def test_a_mode_of_cublas_that_fails_its_trial_is_not_used(device, monkeypatch):
    monkeypatch.setattr(device.cupy.cuda.cublas, "gemmEx", lambda *arguments: None)
    a = normal(170, 170)
    with rnnx.use(with_limits(device)), at_precision("medium"), pytest.warns(UserWarning, match="keeps full precision"):
        assert_close(rnnx.tensor(a) @ rnnx.tensor(a), a @ a, 1e-5)


@pytest.mark.double
def test_cublass_constants_are_the_real_cupys():
    code = "import sys; from cupy.cuda import cublas, runtime; known = vars(runtime) | vars(cublas)"
    result = python("-c", f"{code}; print(*map(known.get, sys.argv[1:]))", *cublas.CONSTANTS)
    assert list(map(int, result.stdout.split())) == list(cublas.CONSTANTS.values()), result.stderr


@pytest.mark.double
@pytest.mark.on("cuda")
def test_cudnn_follows_the_precision_from_call_to_call(device):
    from tests.backends.cuda.cudnn_double import calls

    layer, x = nn.LSTM(3, 4), normal(5, 2, 3)
    for level, math in [("medium", "DEFAULT_MATH"), ("highest", "FMA_MATH"), ("high", "DEFAULT_MATH")]:
        with at_precision(level):
            for _ in range(3):
                layer(x)[0].sum().backward()
                assert {call.network.math for call in list(calls)[-3:]} == {api.CONSTANTS[math]}


@pytest.mark.on(CUDA_ALONE)
@pytest.mark.parametrize("cell, level", [case("attention", "medium", core=True), case("controlled", "high")])
def test_a_cell_with_axes_multiplies_its_weights_on_tensor_cores(ampere, cell, level):
    device, sizes = with_limits(ampere), (11, 36) if cell == "attention" else (2, 18)
    device.schedule.preferred = "tensor cores"
    with at_precision(level):
        got = matrices.train(device, cell, sizes)
    assert_close(got, matrices.train("numpy", cell, sizes), {"medium": 3e-2, "high": 4e-3}[level])
    assert any(key[0] == "gpu_wmma_pack" for key in device._kernels)


@pytest.mark.on(CUDA_ALONE)
@pytest.mark.parametrize("level", ROUNDINGS)
def test_a_convolution_of_the_state_rounds_only_its_operands(ampere, monkeypatch, level):
    """One step, in the loop and in the weight's gradient after it, against float64 on rounded operands."""
    monkeypatch.setattr(PerStep, "tiled", lambda self, rows, split: list(self.contractions))
    device, rounded = with_limits(ampere), ROUNDINGS[level]
    device.schedule.preferred = "per-step"
    h, g = normal(3, 7, 9, 10), normal(3, 7, 9, 10, seed=1)

    def convolved(m, x, h):
        return conv2d(h.view(-1, 7, 9, 10), m.w, padding=1).flatten(1) + x

    with rnnx.use(device), at_precision(level):
        cell, state = Equation(convolved, 630, w=(7, 7, 3, 3)), rnnx.tensor(h.reshape(3, -1), requires_grad=True)
        y, _ = nn.Sequencer(cell)(rnnx.zeros(1, 3, 630), (state,))
        y.backward(rnnx.tensor(g.reshape(1, 3, -1)))
    exact = [
        rnnx.tensor(rounded(x), dtype="float64", device="numpy", requires_grad=True)
        for x in (h, cell.w.detach().numpy())
    ]
    want = conv2d(*exact, padding=1)
    want.backward(rnnx.tensor(rounded(g), dtype="float64", device="numpy"))
    got = [each.detach().numpy().reshape(-1) for each in (y, state.grad, cell.w.grad)]
    assert_close(got, [each.detach().numpy().reshape(-1) for each in (want, *(x.grad for x in exact))], 1e-5)


@pytest.mark.double
@pytest.mark.parametrize("architecture", CARDS)
@pytest.mark.parametrize("level", ROUNDINGS)
def test_a_contraction_on_tensor_cores_spills_no_register(architecture, level):
    batched, _ = over_first_axis((64, 64, 64), (4096, 64, 1, 0), (4096, 64, 0, 1), summed=2)
    device = card(**CARDS[architecture])
    with mock.patch.object(device, "build") as build:
        GpuContraction(device, batched, FLOAT32, level)._build()
    ptx, log = nvrtc(build.call_args.args[1], architecture)
    assert "wmma.mma" in ptx and re.search(r"\b0 bytes stack frame", log)
