"""Builds a kernel with NVRTC, through CuPy, and launches it."""

from __future__ import annotations

import re
import time
from collections.abc import Sequence
from typing import Any

import numpy as np

from rnnx.backends import debug
from rnnx.backends.codegen.launch import Kernel
from rnnx.backends.cuda import driver
from rnnx.backends.cuda.card import Card
from rnnx.backends.errors import DeviceError
from rnnx.backends.runtime.waiting import showing_progress


def _defined(text: str, name: str) -> int:
    """A program's own definitions say what its launch needs. dialects/cuda.cl uses the same."""
    found = re.search(rf"^#define {name} (\d+)$", text, re.MULTILINE)
    return int(found[1]) if found else 0


def build(card: Card, name: str, text: str, types: Sequence[type[Any] | None], block_size: int) -> Kernel:
    cupy = card.cupy
    shared_bytes = _defined(text, "SHARED_MEMORY_QUADS") * 4 * _defined(text, "BITS") // 8
    cooperative = bool(_defined(text, "COOPERATIVE"))
    with card.active(f"build the kernel '{name}'"):
        # Only the launch is cooperative. Told of that here, CuPy before 14.2 would link a library that may be missing.
        kernel = cupy.RawKernel(text, name)
        start = time.perf_counter()
        try:
            with showing_progress(card.title):
                kernel.compile()
        except (cupy.cuda.compiler.CompileException, RuntimeError, ImportError, OSError) as error:
            raise DeviceError(
                f"{card.title} could not build the kernel '{name}'. If NVRTC is missing, {driver.install_advice()}. "
                f"A card older than Turing needs the cuda12 extra. The log:\n{error}"
            ) from error
        if "cache" in debug.topics:
            seconds = time.perf_counter() - start
            debug.report("cache", f"got {name} for {card.title} in {seconds:.2f} s from CuPy, which has its own cache")
        if shared_bytes:
            kernel.max_dynamic_shared_size_bytes = shared_bytes
        function = kernel.kernel

    def launch(groups: int, *arguments: Any) -> None:
        # CuPy checks nothing, and would pass every Python number as 64 bits.
        typed = [np.uint64(x.ptr) if kind is None else kind(x) for kind, x in zip(types, arguments, strict=True)]
        with card.active("run a kernel"):
            function(
                (groups,), (block_size,), tuple(typed), shared_mem=shared_bytes, enable_cooperative_groups=cooperative
            )

    return launch
