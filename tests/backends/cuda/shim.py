"""Builds CUDA kernels with g++, and runs them on host memory."""

import ctypes
import functools
import hashlib
import os
import subprocess
from pathlib import Path

from rnnx.backends.runtime import cache

HERE = Path(__file__).parent
backward = False  # the order of threads and blocks: a missing barrier may show in only one
metered = False  # whether the kernels that are built now report their loads and stores

_PROBLEMS = {
    1: "only some threads reached a barrier, or an instruction of their warp",
    2: "blocks wait for each other forever",
    3: "a block wrote past its shared memory",
}
_CHECK_ALIGNMENT = ("-fsanitize=alignment", "-fsanitize-undefined-trap-on-error")  # a card would stop too
_CALL_AT_EACH_LOAD = ("-fsanitize=kernel-address", "--param=asan-instrumentation-with-call-threshold=0")


class Meter(ctypes.Structure):
    """Sums over all blocks: the bytes loaded from and stored to each of some buffers, and the barriers."""

    _fields_ = (
        *((name, ctypes.c_size_t * 32) for name in ("starts", "sizes", "loaded", "stored")),
        *((name, ctypes.c_size_t) for name in ("block_barriers", "grid_barriers")),
    )


class CompileError(Exception):
    pass


def _library(text, *options):
    path = cache.folder() / "shim" / f"{hashlib.sha256((text + str(options)).encode()).hexdigest()}.so"
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        draft = path.with_suffix(f".{os.getpid()}")
        command = ["g++", "-std=c++17", "-O1", "-w", "-shared", "-fPIC", "-fno-gnu-unique", *options, "-o", draft]
        result = subprocess.run([*command, "-x", "c++", "-"], input=text, capture_output=True, text=True)
        if result.returncode:
            raise CompileError(result.stderr)
        draft.replace(path)
    return str(path)


@functools.cache
def _scheduler():
    return ctypes.PyDLL(_library((HERE / "shim.cpp").read_text(), "-U_FORTIFY_SOURCE"), ctypes.RTLD_GLOBAL)


def meter():
    return Meter.in_dll(_scheduler(), "meter")


def build(text, name):
    """A function of (blocks, threads, NumPy scalars, whether the launch is cooperative, bytes of shared memory)."""
    _scheduler()
    headers = "".join((HERE / file).read_text() for file in ["shim.h", *["shim_wmma.h"] * ("WORD_VALUES" in text)])
    source = f"{headers}\n{text.replace('extern __shared__', 'extern')}\nEXPORT({name})\n"
    options = [
        *(_CHECK_ALIGNMENT if name in ("gpu_loop", "gpu_resident") else ()),
        *(_CALL_AT_EACH_LOAD if metered else ()),
    ]
    library = ctypes.PyDLL(_library(source, "-Wl,-Bsymbolic", *options))
    found = (ctypes.c_int * 1024)()
    sizes = found[: library.parameter_sizes(found)]

    def launch(blocks, threads, arguments, cooperative=False, shared_bytes=0):
        assert [value.itemsize for value in arguments] == sizes
        values = [ctypes.create_string_buffer(value.tobytes()) for value in arguments]
        pointers = (ctypes.c_void_p * len(values))(*map(ctypes.addressof, values))
        problem = library.launch(pointers, blocks, threads, shared_bytes, backward, cooperative)
        assert not problem, _PROBLEMS[problem]

    return launch
