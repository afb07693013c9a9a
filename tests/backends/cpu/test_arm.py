"""The cpu backend on 64-bit ARM: its pool and kernels run under qemu, in memory that it shares with this process."""

import mmap
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest

import rnnx
from rnnx.backends.array import FLOAT32
from rnnx.backends.codegen import source
from rnnx.backends.cpu import compiler
from rnnx.backends.cpu.device import CpuDevice
from rnnx.backends.cpu.memory import ALIGNMENT, Buffer
from tests import workload
from tests.backends.runtime.test_precision import assert_rounds_operands
from tests.helpers import assert_close, at_precision, need, normal

GCC, QEMU = "aarch64-linux-gnu-gcc", "qemu-aarch64"
MEMORY_BYTES = 256 << 20
LAUNCH_BYTES = 1 << 16  # at the start of the memory

pytestmark = pytest.mark.xdist_group("arm")


class Guest:
    """arm_server.c."""

    def __init__(self, process, memory):
        self.process, self.memory = process, memory
        self.base, self.used = int(process.stdout.readline()), LAUNCH_BYTES

    def ask(self, *words):
        print(*words, file=self.process.stdin, flush=True)
        answer = int(self.process.stdout.readline())
        assert answer, words
        return answer

    def allocate(self, size):
        start = self.used
        self.used += size + -size % ALIGNMENT
        return Buffer(self.base + start, self.memory[start : start + size])


class GuestLibrary:
    def __init__(self, guest, path):
        self.guest, self.handle = guest, guest.ask("load", path)

    def address_of(self, name):
        return self.guest.ask("find", self.handle, name)

    def set_pointer(self, name, address):
        self.guest.ask("set", self.address_of(name), address)

    def procedure(self, name):
        def call(launches, count):
            self.guest.memory[: len(launches)] = launches
            self.guest.ask("call", self.address_of(name), count)

        return call


@pytest.fixture(scope="module")
def guest(tmp_path_factory):
    need("arm", shutil.which(GCC) and shutil.which(QEMU))
    folder = tmp_path_factory.mktemp("arm")
    subprocess.run([GCC, Path(__file__).with_name("arm_server.c"), "-o", folder / "server"], check=True)
    with open(folder / "memory", "w+b") as file:
        file.truncate(MEMORY_BYTES)
        memory = memoryview(mmap.mmap(file.fileno(), 0))
    command = [QEMU, "-L", "/usr/aarch64-linux-gnu", folder / "server", folder / "memory"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
        yield Guest(process, memory)


@pytest.fixture
def arm(guest, monkeypatch):
    monkeypatch.setattr(compiler, "Library", lambda path: GuestLibrary(guest, path))
    monkeypatch.setattr("rnnx.backends.cpu.device.Pool", lambda: guest)
    monkeypatch.setattr("rnnx.backends.runtime.placement.core_count", lambda: 4)
    return CpuDevice(compiler.Compiler([GCC, "-march=armv8-a"]))


@pytest.mark.slow
@pytest.mark.parametrize("sizes", [{"hidden": 37, "rows": 23}, {"hidden": 150, "rows": 1, "steps": 9}])
def test_training_with_neon_on_several_threads_agrees_with_numpy(arm, sizes):
    assert "__ARM_NEON" in arm.compiler.macros
    assert (arm.limits.vector_bytes, arm.schedule.matmuls.tile_vectors) == (
        16,
        4,
    )
    with rnnx.use(arm):
        got = workload.train(**sizes)
    with rnnx.use("numpy"):
        assert_close(got, workload.train(**sizes))


def test_vectors_of_two_doubles(arm):
    a, b = normal(7, 9).astype(float), normal(11, 9).astype(float)
    left, right = (rnnx.tensor(values, dtype="float64", device=arm) for values in (a, b))
    assert_close((left @ right.T).tanh().sum(-1), np.tanh(a @ b.T).sum(-1), 1e-13)


def test_subnormals_are_flushed(arm):
    assert not (rnnx.tensor(np.full(1 << 16, 1e-30), device=arm, dtype="float32") * 1e-10).numpy().any()


def test_matmuls_in_bfloat16(arm):
    device = CpuDevice(compiler.Compiler([GCC, "-march=armv8.2-a+bf16"]))
    assert (device.limits.bfloat16_pairs, arm.limits.bfloat16_pairs) == ("ARM", "")
    with rnnx.use(device), at_precision("medium"):
        assert_rounds_operands(53, 95, 30)


HANDOVER = """
void hand_over(volatile GLOBAL int *flags, GLOBAL real *values)
{
    await(flags, 1);
    values[1] = values[0];
    publish(flags + 1, 1);
}
"""


def test_an_opencl_loops_flags_acquire_and_release_even_where_fences_are_empty():
    clang = shutil.which("clang-15") or shutil.which("clang")
    need("arm", clang)
    as_in_pocl = "".join(f"#define {kind}mem_fence(flags) ((void)0)\n" for kind in ("", "read_", "write_"))
    text = as_in_pocl + source.assemble("opencl", HANDOVER, FLOAT32, {"LANES": 4, "GROUP": 1}, libraries=())
    command = [clang, "-x", "cl", "-cl-std=CL1.2", "-target", "aarch64-linux-gnu", "-O2", "-S", "-o", "-", "-"]
    instructions = subprocess.run(command, input=text, capture_output=True, text=True, check=True).stdout.split()
    assert "ldar" in instructions and "stlr" in instructions
