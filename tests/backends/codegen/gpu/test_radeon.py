"""The GPU schedule's kernels, built for real Radeons by the compiler and the library that Mesa uses."""

import functools
import itertools
import re
import shutil
import subprocess
from pathlib import Path

import pytest

from rnnx.backends.array import FLOAT32
from tests import workload
from tests.backends.codegen.gpu import loops, matrices
from tests.helpers import need
from tests.targets import GPU_SCHEDULE, with_limits

CARDS = {
    "aruba": ("r600--", "cayman"),
    "polaris10": ("amdgcn-mesa-mesa3d", "polaris10"),
    "gfx906": ("amdgcn-mesa-mesa3d", "gfx906"),
}


@functools.cache
def kernels(device):
    radeon = with_limits(device, **loops.RADEON | {"local_bytes": 32768})
    found = workload.sources(radeon)
    for cell, units in [("peepholes", 64), ("peepholes", 130), ("layer norm", 520)]:
        found += [loops.program(loops.top_candidate(radeon, loop)) for loop in loops.of(cell, units)]
    found += [(name, text) for name, text in workload.sources(radeon, workload.remember) if name.startswith("gpu_")]
    speech = workload.sources(radeon, workload.recognise)
    found += [(name, text) for name, text in speech if name.startswith(("ctc", "sum_products"))]
    a, b = (radeon.empty((1, 2, 2), FLOAT32) for _ in range(2))
    radeon.build = lambda name, text, *_: found.append((name, text)) or (lambda *_: None)
    radeon.schedule._matmul.tiled(a, b, None, thread_rows=8)
    return list(dict.fromkeys(found))


def build(card, text):
    compiler, (target, processor) = shutil.which("clang-15"), CARDS[card]
    library = Path(f"/usr/lib/clc/{card}-{target}.bc")
    need("libclc", compiler and library.exists())
    options = f"-x cl -cl-std=CL1.1 -target {target} -mcpu={processor} -O2 -nogpulib -w -S -o - -".split()
    link = ["-Xclang", "-mlink-builtin-bitcode", "-Xclang", library]
    return subprocess.run([compiler, *link, *options], input=text, capture_output=True, text=True, timeout=120)


@pytest.mark.on(GPU_SCHEDULE)
@pytest.mark.parametrize("card", CARDS)
def test_every_kernel_builds_without_calls_or_spills(device, card):
    assert {"gpu_loop", "gpu_resident", "gpu_matmul", "map", "take", "uniform_noise", "sum_products"} <= {
        name for name, _ in kernels(device)
    }
    for name, text in kernels(device):
        result = build(card, text)
        assert result.returncode == 0 and not result.stderr, f"{name}: {result.stderr[:300]}"
        assert not re.search(r"s_swappc|@(got)?pcrel", result.stdout), name
        if card != "aruba":
            assert set(re.findall(r"ScratchSize: (\d+)", result.stdout)) == {"0"}, name


@pytest.mark.on(GPU_SCHEDULE)
@pytest.mark.parametrize("cell, units", loops.SIZES)
def test_the_top_candidate_spills_no_register(device, cell, units):
    for loop in loops.of(cell, units):
        _, text = loops.program(loops.top_candidate(with_limits(device, **loops.RADEON), loop))
        assert re.findall(r"ScratchSize: (\d+)", build("gfx906", text).stdout)[-1] == "0"


@pytest.mark.on(GPU_SCHEDULE)
@pytest.mark.parametrize("cell, sizes", matrices.REAL)
def test_a_state_in_registers_is_not_spilled_and_waits_at_one_barrier_at_most(device, cell, sizes):
    radeon = with_limits(device, **loops.RADEON, has_shuffles=True, shuffle_lanes=32)
    for loop in matrices.loops_of(cell, *sizes):
        for name, text in matrices.programs(loops.top_candidate(radeon, loop)):
            assembly = build("gfx906", text).stdout
            assert re.findall(r"ScratchSize: (\d+)", assembly)[-1] == "0" and assembly.count("s_barrier") <= 1, name


@pytest.mark.on(GPU_SCHEDULE)
@pytest.mark.parametrize("cell, sizes", matrices.WITH_NESTS)
def test_a_loop_with_nests_spills_no_register(device, cell, sizes):
    for loop, sizes_vary in itertools.product(matrices.loops_of(cell, *sizes), [False, True]):
        _, text = loops.program(loops.top_candidate(with_limits(device, **loops.RADEON), loop, sizes_vary))
        assert re.findall(r"ScratchSize: (\d+)", build("gfx906", text).stdout)[-1] == "0"


def test_an_unresolved_call_would_be_noticed():
    text = "float absent(float); __kernel void k(__global float *x) { *x = absent(*x); }"
    assert "unsupported call" in build("aruba", text).stderr and "s_swappc" in build("gfx906", text).stdout
