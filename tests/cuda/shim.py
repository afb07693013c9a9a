"""Builds CUDA kernels with g++, and runs them on host memory."""

import ctypes
import functools
import hashlib
import os
import subprocess
from pathlib import Path

from rnnx.backends import cache

HERE = Path(__file__).parent
backward = False  # the order of threads and blocks: a missing barrier may show in only one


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
    return ctypes.PyDLL(_library((HERE / "shim.cpp").read_text()), ctypes.RTLD_GLOBAL)


def build(text, name):
    """A function of (blocks, threads, NumPy scalars, whether the blocks run together)."""
    _scheduler()
    source = f"{(HERE / 'shim.h').read_text()}\n{text}\nEXPORT({name})\n"
    library = ctypes.PyDLL(_library(source, "-Wl,-Bsymbolic"))
    found = (ctypes.c_int * 1024)()
    sizes = found[: library.parameter_sizes(found)]

    def launch(blocks, threads, arguments, together=False):
        assert [value.itemsize for value in arguments] == sizes
        values = [ctypes.create_string_buffer(value.tobytes()) for value in arguments]
        pointers = (ctypes.c_void_p * len(values))(*map(ctypes.addressof, values))
        problem = library.launch(pointers, blocks, threads, backward, together)
        assert not problem, ["", "only some threads reached a barrier", "blocks wait for each other forever"][problem]

    return launch
