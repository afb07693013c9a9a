"""One model gives the same numbers from every compiler, and on every kind of processor."""

import platform
import shutil
import subprocess

import numpy as np
import pytest

from rnnx import interop, nn
from tests.helpers import assert_close, need
from tests.interop.c.common import STEPS, STRICT, run, stepped, tool
from tests.interop.c.test_cells import TOKENS, Function

WASI = """
const { WASI } = require("wasi"), wasi = new WASI({ version: "preview1" });
WebAssembly.instantiate(require("fs").readFileSync(process.argv[1]), { wasi_snapshot_preview1: wasi.wasiImport })
    .then(({ instance }) => wasi.start(instance));
"""
WASM = ["clang", "--target=wasm32-wasi", "-std=c99", "-O2", *STRICT]
NODE = ["node", "--no-warnings", "--experimental-wasi-unstable-preview1", "-e", WASI]
NATIVE = ["-march=native"] * (platform.machine() == "x86_64")
CLANG = "clang" if shutil.which("clang") else "clang-15"
CORE = {
    "gcc": (["gcc", "-std=c99", "-O2", *NATIVE, *STRICT], []),
    "clang": ([CLANG, "-std=c99", "-O2", *STRICT], []),
    "g++": (["g++", "-std=c++11", "-O1", *STRICT], []),
    "tcc": (["tcc", "-Wall", "-Werror"], []),
    "fast math": (["gcc", "-Ofast", *NATIVE, *STRICT], []),
    "neon": (["aarch64-linux-gnu-gcc", "-std=c99", "-O1", "-static", *STRICT], ["qemu-aarch64"]),
}
OTHERS = {
    "clang with fast math": ([CLANG, "-Ofast", *NATIVE, *STRICT], []),
    "clang as c++": ([CLANG, "-x", "c++", "-O2", *NATIVE, *STRICT], []),
    "plain": (["gcc", "-std=c99", "-O3", "-DRNNX_PLAIN_C", *STRICT], []),
    "wasm": (WASM, NODE),
    "wasm with vectors": ([*WASM, "-msimd128"], NODE),
}


@pytest.fixture(params=["float32", pytest.param("int8", marks=pytest.mark.exhaustive)])
def want(request, tmp_path):
    """Of the model that is now in tmp_path. In int8, as the unoptimised build has them."""
    model = nn.Sequencer(
        nn.Embedding(11, 8), nn.LSTM(8, 21), nn.LayerNorm(21), Function(lambda x: x.sin()), nn.Linear(21, 3)
    )
    interop.to_c(model, tmp_path / "model.c", weights=request.param)
    return stepped(model, TOKENS) if request.param == "float32" else run(tmp_path, TOKENS)


@pytest.mark.slow(keep=2)
@pytest.mark.parametrize("name", [*CORE, *(pytest.param(name, marks=pytest.mark.exhaustive) for name in OTHERS)])
def test_a_toolchain(name, want, tmp_path):
    compiler, runner = (CORE | OTHERS)[name]
    if name == "neon":
        need("arm", shutil.which(compiler[0]) and shutil.which(runner[0]))
    if runner == NODE:
        links = subprocess.run(
            [tool("clang"), *WASM[1:], "-xc", "-", "-o", tmp_path / "a"], input=b"int main(void){}\n"
        )
        need("wasm", not links.returncode and shutil.which("node"))
    assert_close(run(tmp_path, TOKENS, compiler, runner), want, 1e-5)


@pytest.mark.skipif(platform.machine() != "x86_64", reason="the compilers are for another processor")
@pytest.mark.parametrize("compiler", ["gcc", CLANG])
def test_it_builds_for_avx512(compiler, want, tmp_path):
    subprocess.run([tool(compiler), "-O1", "-march=skylake-avx512", *STRICT, "-c", "model.c"], cwd=tmp_path, check=True)
    assert b"zmm" in subprocess.run(["objdump", "-d", "model.o"], cwd=tmp_path, check=True, capture_output=True).stdout


# No operating system: a table of vectors, the floating-point unit switched on, and the debugger's console.
FIRMWARE = """
#include "model.h"
static const int32_t ids[] = {IDS};
static model_state state;

static void debugger(int request, const void *argument)
{
    register int r0 __asm__("r0") = request;
    register const void *r1 __asm__("r1") = argument;
    __asm__ volatile("bkpt 0xab" : "+r"(r0) : "r"(r1) : "memory");
}

static __attribute__((noinline)) void print_outputs(void)
{
    model_reset(&state);
    for (unsigned t = 0; t < sizeof ids / sizeof *ids; ++t) {
        union { float y[MODEL_OUTPUTS]; uint8_t bytes[4 * MODEL_OUTPUTS]; } out;
        model_step(&state, ids + t, out.y);
        for (unsigned i = 0; i < 2 * sizeof out; ++i)
            debugger(3, &"0123456789abcdef"[out.bytes[i / 2] >> (~i & 1) * 4 & 15]);
    }
}

void start(void)
{
    *(volatile uint32_t *)0xE000ED88 |= 0xF << 20;
    __asm__ volatile("dsb; isb" ::: "memory");
    print_outputs();
    debugger(0x18, (const void *)0x20026);
}

__attribute__((section(".vectors"), used)) static void (*const vectors[])(void) = {(void (*)(void))0x20008000, start};
"""
LAYOUT = """ENTRY(start) SECTIONS {
    .text 0 : { KEEP(*(.vectors)) *(.text*) *(.rodata*) }
    .bss 0x20000000 : { *(.bss*) }
}"""
M4 = ["-mcpu=cortex-m4", "-mthumb", "-mfloat-abi=hard", "-mfpu=fpv4-sp-d16", "-std=c99", "-Os", *STRICT]


@pytest.mark.exhaustive
def test_a_cortex_m4(want, tmp_path):
    (tmp_path / "main.c").write_text(FIRMWARE.replace("IDS", ", ".join(map(str, TOKENS.flat))))
    (tmp_path / "layout.ld").write_text(LAYOUT)
    link = ["-nostartfiles", "-T", "layout.ld", "-Wstack-usage=256", "main.c", "model.c", "-o", "firmware"]
    subprocess.run([tool("arm-none-eabi-gcc"), *M4, *link], cwd=tmp_path, check=True)
    board = ["-M", "mps2-an386", "-display", "none", "-serial", "none", "-monitor", "none", "-nic", "none"]
    command = [tool("qemu-system-arm"), *board, "-semihosting", "-kernel", "firmware"]
    console = subprocess.run(command, cwd=tmp_path, check=True, capture_output=True, text=True, timeout=60).stderr
    got = np.frombuffer(bytes.fromhex(console.splitlines()[-1]), np.float32)
    assert len(got) == 3 * STEPS
    assert_close(got, want, 1e-5)
