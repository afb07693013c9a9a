"""The kernels as CUDA: under the real NVRTC, and under the shim with threads in both orders."""

import functools
import itertools
import re

import numpy as np
import pytest

import rnnx
from tests import workload
from tests.backends.codegen.gpu import loops, matrices
from tests.backends.cuda import shim
from tests.helpers import assert_close
from tests.targets import CUDA_ALONE, found, with_limits

pytestmark = pytest.mark.double

CARDS = {"sm_75": loops.T4, "sm_90": loops.H100, "sm_120": loops.RTX_5090}


def card(**limits):
    return with_limits(found()[CUDA_ALONE].device, **limits)


@functools.cache
def nests():
    sources = []
    for strategy in ("block-persistent", "grid-persistent", "per-step"):
        device = card()
        device.schedule.preferred = strategy
        sources += workload.sources(device, workload.remember)
    return [(name, text) for name, text in sources if name == "gpu_loop"]


@functools.cache
def kernels():
    sources = workload.sources(card())
    speech = workload.sources(card(), workload.recognise)
    sources += [(name, text) for name, text in speech if name.startswith(("ctc", "sum_products"))]
    sources += nests()
    for loop in matrices.loops_of("Mamba", 41, 7):
        sources += matrices.programs(loops.top_candidate(card(), loop))
    for strategy in ("grid-persistent", "per-step"):
        device = card()
        device.schedule.preferred = strategy
        sources += [loops.program(loops.top_candidate(device, loop)) for loop in loops.of("Mixer", 19)]
    return list(dict.fromkeys(sources))


def nvrtc(text, architecture, *more):
    """The PTX, once a cubin has been built too, and what the assembler said of that."""
    from cuda.bindings import nvrtc as library

    def fetch(what):
        data = bytes(getattr(library, f"nvrtcGet{what}Size")(program)[1])
        getattr(library, f"nvrtcGet{what}")(program, data)
        return data

    _, program = library.nvrtcCreateProgram(text.encode(), b"kernel.cu", 0, [], [])
    options = [f"-arch={architecture}".encode(), b"-ftz=true", b"--ptxas-options=-v", b"--no-cache"]
    options += map(str.encode, more)
    assert not library.nvrtcCompileProgram(program, len(options), options)[0], fetch("ProgramLog").decode()
    assert fetch("CUBIN").startswith(b"\x7fELF")
    return fetch("PTX").decode(), fetch("ProgramLog").decode()


@pytest.mark.parametrize("architecture", CARDS)
def test_every_kernel_compiles_without_a_double(architecture):
    assert any("#define COOPERATIVE 1" in text for _, text in kernels())
    for name, text in kernels():
        ptx, _ = nvrtc(text, architecture)
        assert f".entry {name}(" in ptx and ".f64" not in ptx, name
        # Loads through the read-only cache would miss what other blocks wrote earlier in the launch.
        assert "#define COOPERATIVE 1" not in text or "ld.global.nc" not in ptx


def test_a_stray_double_would_be_seen():
    assert ".f64" in nvrtc("__global__ void k(float *x) { *x = *x * 0.1 + 0.3; }", "sm_75")[0]


def spills(text, architecture):
    """Whether any of a thread's variables is in memory rather than a register."""
    return int(re.search(r"(\d+) bytes stack frame", nvrtc(text, architecture)[1])[1]) > 0


@pytest.mark.parametrize("architecture", CARDS)
@pytest.mark.parametrize("cell, units", loops.SIZES)
def test_the_top_candidate_spills_no_register(architecture, cell, units):
    for loop in loops.of(cell, units):
        _, text = loops.program(loops.top_candidate(card(**CARDS[architecture]), loop))
        assert not spills(text, architecture)


@pytest.mark.parametrize("architecture", CARDS)
@pytest.mark.parametrize("cell, sizes", matrices.REAL)
def test_a_state_in_registers_is_not_spilled(architecture, cell, sizes):
    for loop in matrices.loops_of(cell, *sizes):
        programs = matrices.programs(loops.top_candidate(card(**CARDS[architecture]), loop))
        assert programs and not any(spills(text, architecture) for _, text in programs)


def test_loops_with_axes_spill_no_register():
    assert len(nests()) >= 18 and not any(spills(text, "sm_90") for _, text in nests())


@pytest.mark.parametrize("architecture", CARDS)
@pytest.mark.parametrize("cell, sizes", matrices.WITH_NESTS)
def test_a_loop_with_nests_spills_no_register(architecture, cell, sizes):
    for loop, sizes_vary in itertools.product(matrices.loops_of(cell, *sizes), [False, True]):
        _, text = loops.program(loops.top_candidate(card(**CARDS[architecture]), loop, sizes_vary))
        assert not spills(text, architecture)


@pytest.mark.parametrize("sizes_vary", [False, True])
@pytest.mark.parametrize("strategy", ["block-persistent", "grid-persistent", "per-step"])
def test_no_step_divides_an_integer(strategy, sizes_vary):
    """A block divides once, to find its row and its part of it."""
    device = card()
    device.schedule.preferred = strategy
    _, text = loops.program(loops.top_candidate(device, matrices.loops_of("controlled", 3, 18)[0], sizes_vary))
    before, in_loop = nvrtc(text, "sm_75")[0].split("bar.sync", 1)
    assert len(re.findall(r"(div|rem)\.[su]\d", before)) <= 3 and not re.search(r"(div|rem)\.[su]\d", in_loop)


def test_a_spill_would_be_seen():
    forward, _ = loops.of("peepholes", 128)
    _, text = loops.program(loops.top_candidate(card(**loops.H100, item_registers=400), forward))
    assert spills(text, "sm_90")


@pytest.mark.on(CUDA_ALONE, f"{CUDA_ALONE}+grid-persistent", f"{CUDA_ALONE}+per-step")
@pytest.mark.parametrize("backward", [False, True])
def test_training_gives_numpys_results(device, monkeypatch, backward):
    monkeypatch.setattr(shim, "backward", backward)
    got = workload.train(rows=35)
    with rnnx.use("numpy"):
        assert_close(got, workload.train(rows=35))


@pytest.mark.on(CUDA_ALONE)
@pytest.mark.parametrize("backward", [False, True])
def test_ctc_gives_numpys_results(device, monkeypatch, backward):
    monkeypatch.setattr(shim, "backward", backward)
    got = workload.recognise()
    with rnnx.use("numpy"):
        assert_close(got, workload.recognise())


@pytest.mark.on(CUDA_ALONE)
@pytest.mark.parametrize("backward", [False, True])
def test_matrices_and_attention_give_numpys_results(device, monkeypatch, backward):
    monkeypatch.setattr(shim, "backward", backward)
    got = workload.remember()
    with rnnx.use("numpy"):
        assert_close(got, workload.remember())


def test_the_shim_shows_a_missing_barrier(monkeypatch):
    text = 'extern "C" __global__ void k(int *x) { __shared__ int s[2]; s[threadIdx.x] = *x; %s x[1] = s[0] + s[1]; }'

    def run(barrier, value):
        x = np.array([value, 0], np.int32)
        shim.build(text % f"{barrier} if (threadIdx.x == 0)", "k")(1, 2, [np.uint64(x.ctypes.data)])
        return x[1]

    assert run("__syncthreads();", 3) == 6 != run("", 3)
    monkeypatch.setattr(shim, "backward", True)
    assert run("", 4) == 8
    with pytest.raises(AssertionError, match="only some threads"):
        run("if (threadIdx.x) __syncthreads();", 1)
