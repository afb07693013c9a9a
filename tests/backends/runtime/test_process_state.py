"""rnnx leaves the process as it was: its floating-point modes, affinity, OpenMP runtime, variables and signals."""

import os
import shutil
import signal
import subprocess
import sys

import pytest

from rnnx.backends.runtime import process_state
from tests.helpers import library, need, python
from tests.targets import SOFTWARE_GPUS

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="it reads Linux's accounts of a process")
CORES = sorted(os.sched_getaffinity(0)) if sys.platform == "linux" else []
on_several_cores = pytest.mark.skipif(len(CORES) < 2, reason="it needs two cores")

FUSED = """
import torch, rnnx
torch.set_num_threads(2)
layer, x = rnnx.interop.fuse(torch.nn.GRUCell(8, 64)), torch.ones(30, 32, 8)
def run():
    with torch.no_grad():
        return layer(x)[0]
"""
SUBNORMALS = """
import numpy as np
run()
tiny = torch.from_numpy(np.full(1 << 20, 1000, np.int32).view(np.float32))
print(np.unique((tiny * 2).numpy().view(np.int32)))
"""


@pytest.mark.slow
@pytest.mark.on("cpu")
def test_pytorchs_threads_keep_subnormals_where_a_fused_layer_started_them(device):
    library("torch")
    result = python("-c", FUSED + SUBNORMALS)
    assert result.stdout == "[2000]\n", result.stderr


FORKED = """
from tests.forks import in_a_child
torch.ones(1 << 20).exp()
in_a_child(run)
want = run().numpy()
def compare():
    assert abs(run().numpy() - want).max() < 1e-6
in_a_child(compare)
"""


@pytest.mark.slow
@pytest.mark.on("cpu")
def test_a_fused_layer_in_a_forked_child_does_not_wait_for_its_parents_openmp_threads(device):
    library("torch")
    result = python("-W", "ignore", "-c", FUSED + FORKED)
    assert result.stdout == "7 7 ", result.stderr


# An OpenMP runtime whose teams have one thread, and which counts them.
RUNTIME = """
int regions;
void GOMP_parallel(void (*work)(void *), void *data, unsigned threads, unsigned flags) { ++regions; work(data); }
int omp_get_thread_num(void) { return 0; }
int omp_get_num_threads(void) { return 1; }
"""
PRELOADED = """
import ctypes, os, torch, rnnx
from rnnx.backends.runtime.foreign import ForeignContext

device, regions = rnnx.device("cpu"), ctypes.c_int.in_dll(ctypes.CDLL(None), "regions")
before = regions.value, len(os.listdir("/proc/self/task"))
with device.beside(ForeignContext(0, 2, torch._C.__file__)):
    ones = rnnx.ones(1 << 20, device=device)
print(regions.value - before[0], len(os.listdir("/proc/self/task")) - before[1], ones.numpy().sum().item())
"""


@pytest.mark.slow
@on_several_cores
@pytest.mark.on("cpu")
def test_a_preloaded_openmp_runtime_is_the_only_one_used(device, tmp_path):
    library("torch")
    need("cpu", shutil.which("cc"))
    runtime = tmp_path / "runtime.so"
    subprocess.run(["cc", "-shared", "-fPIC", "-o", runtime, "-x", "c", "-"], input=RUNTIME, text=True, check=True)
    result = python("-c", PRELOADED, LD_PRELOAD=runtime)
    assert result.stdout == "1 0 1048576.0\n", result.stderr


PINNED = """
import os, rnnx
{first}
import torch
pinned, others = os.sched_getaffinity(0), set(os.listdir("/proc/self/task"))
(rnnx.ones(1 << 20) * 2).numpy()
born = set(os.listdir("/proc/self/task")) - others
reached = pinned.union(*(os.sched_getaffinity(int(thread)) for thread in born))
print(rnnx.device().limits.cores, len(pinned), os.sched_getaffinity(0) == pinned, sorted(reached))
"""


@pytest.mark.slow
@on_several_cores
@pytest.mark.on("cpu", "opencl:pocl")
@pytest.mark.parametrize("binding", [{"OMP_PROC_BIND": "close"}, {"OMP_PLACES": "threads"}], ids=str)
def test_a_thread_that_openmp_has_pinned_still_has_every_core_to_help_it(device, binding):
    library("torch")
    result = python("-c", PINNED.format(first=""), RNNX_BACKEND=device._spec, **binding)
    assert result.stdout == f"{device.limits.cores} 1 True {CORES}\n", result.stderr


@pytest.mark.slow
@on_several_cores
@pytest.mark.on("cpu")
def test_workers_are_not_pinned_where_pytorch_comes_after_the_device(device):
    library("torch")
    result = python("-c", PINNED.format(first="rnnx.device()"), RNNX_BACKEND="cpu", OMP_PROC_BIND="close")
    assert result.stdout == f"{device.limits.cores} 1 True {CORES}\n", result.stderr


@pytest.mark.slow
@on_several_cores
@pytest.mark.on("cpu")
def test_openmps_binding_gives_no_core_that_taskset_took(device):
    library("torch")
    code = PINNED.format(first=f"os.sched_setaffinity(0, {CORES[-1:]})")
    result = python("-c", code, RNNX_BACKEND="cpu", OMP_PROC_BIND="close")
    assert result.stdout == f"1 1 True {CORES[-1:]}\n", result.stderr


STATE = """
import ctypes, os, subprocess
import numpy as np

def handler(number):
    action = ctypes.create_string_buffer(512)
    ctypes.CDLL(None).sigaction(number, None, action)
    return action.raw[:8]

def state():
    tiny = np.array([1000], np.int32).view(np.float32)
    return {
        *(f"signal {number} {handler(number)}" for number in range(1, 32)),
        *subprocess.check_output(["env"]).splitlines(),
        *os.environ.items(),
        f"cores {os.sched_getaffinity(0)}",
        f"subnormal {(tiny * 2).view(np.int32)}",
    }

before = state()
import rnnx
print(rnnx.tensor([0.0, np.nan]).exp().clamp(max=5).numpy(), state() ^ before)
"""


@pytest.mark.on("cpu", "opencl:pocl", "opencl:intel", *SOFTWARE_GPUS)
def test_using_a_device_changes_no_signal_handler_variable_affinity_or_float_mode(device):
    result = python("-c", STATE, RNNX_BACKEND=device._spec)
    assert result.stdout == "[ 1. nan] set()\n", result.stderr


@pytest.mark.slow(keep=1)
@pytest.mark.on("cpu")
@pytest.mark.parametrize("flag", ["-ffast-math", "-Ofast"])
def test_fast_math_in_cc_reaches_neither_the_process_nor_the_kernels(device, flag):
    result = python("-c", STATE, RNNX_BACKEND="cpu", CC=f"{device.compiler} {flag}")
    assert result.stdout == "[ 1. nan] set()\n", result.stderr


ROUNDING = """
import ctypes, platform, rnnx
libm, upward = ctypes.CDLL("libm.so.6"), 0x800 if platform.machine() == "x86_64" else 0x400000
x = rnnx.ones(1 << 20)
libm.fesetround(upward)
print((x + 2.0**-30).max().item(), libm.fegetround() == upward)
"""


@pytest.mark.on("cpu")
def test_the_callers_rounding_mode_is_kept_and_does_not_reach_kernels(device):
    result = python("-c", ROUNDING, RNNX_BACKEND="cpu")
    assert result.stdout == "1.0 True\n", result.stderr


def test_a_handler_that_the_program_sets_while_a_driver_starts_stays():
    heard, before = [], signal.signal(signal.SIGUSR1, signal.SIG_IGN)
    try:
        with process_state.signal_handlers_kept():
            signal.signal(signal.SIGUSR1, lambda *_: heard.append(1))
        signal.raise_signal(signal.SIGUSR1)
    finally:
        signal.signal(signal.SIGUSR1, before)
    assert heard == [1]
