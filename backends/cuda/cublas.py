"""cuBLAS's float32 matmul, through CuPy. It rounds its operands only at a lower precision."""

from __future__ import annotations

import functools
import importlib
import warnings
from typing import Any

import numpy as np

from rnnx.backends import debug
from rnnx.backends.array import FLOAT32, Array
from rnnx.backends.codegen.device import KernelDevice
from rnnx.backends.cuda.card import Card, pointer
from rnnx.backends.errors import DeviceError
from rnnx.backends.runtime import recording
from rnnx.backends.runtime.precision import HIGH, HIGHEST, MEDIUM

CONSTANTS = {
    "CUDA_R_32F": 0,
    "CUBLAS_OP_N": 0,
    "CUBLAS_OP_T": 1,
    "CUBLAS_GEMM_DEFAULT": -1,
    "CUBLAS_COMPUTE_32F_FAST_16BF": 75,
    "CUBLAS_COMPUTE_32F_FAST_TF32": 77,
}
_MODES = {HIGH: "CUBLAS_COMPUTE_32F_FAST_TF32", MEDIUM: "CUBLAS_COMPUTE_32F_FAST_16BF"}


class Cublas:
    name, tuned = "cuBLAS", True

    def __init__(self, device: KernelDevice, card: Card) -> None:
        self._device, self._card = device, card
        self._passes_trial = functools.cache(self._trial)

    @functools.cached_property
    def _gemm(self) -> Any:
        return importlib.import_module("cupy.cublas").gemm

    def _operand(self, matrix: Array) -> tuple[str, Array]:
        """cuBLAS's transpose flag, and a dense matrix. CuPy would copy with kernels that need CUDA's headers."""
        if abs(matrix.strides[0]) < abs(matrix.strides[1]):
            return "T", self._device.dense(matrix.mT)
        return "N", self._device.dense(matrix)

    def _wrapped(self, dense: Array) -> Any:
        return self._card.cupy.ndarray(dense.shape, dense.dtype, pointer(dense))

    def _exactly(self, a_op: str, b_op: str, add: bool, left: Array, right: Array, out: Array) -> None:
        with self._card.active("multiply with cuBLAS"):
            operands = self._wrapped(left), self._wrapped(right)
            self._gemm(a_op, b_op, *operands, out=self._wrapped(out), alpha=1.0, beta=float(add))

    def _rounding(self, level: str, a_op: str, b_op: str, add: bool, left: Array, right: Array, out: Array) -> None:
        """cuBLAS's matrices are column-major, so it computes out.T = b.T @ a.T."""
        cuda, floats = self._card.cupy.cuda, CONSTANTS["CUDA_R_32F"]
        transposes = CONSTANTS[f"CUBLAS_OP_{b_op}"], CONSTANTS[f"CUBLAS_OP_{a_op}"]
        sizes = out.shape[1], out.shape[0], left.shape[a_op == "N"]
        alpha, beta = np.array(1, FLOAT32), np.array(add, FLOAT32)
        mode = CONSTANTS[_MODES[level]], CONSTANTS["CUBLAS_GEMM_DEFAULT"]
        with self._card.active("multiply with cuBLAS"):
            first, second, result = ((pointer(dense).ptr, floats, dense.shape[1]) for dense in (right, left, out))
            operands = (alpha.ctypes.data, *first, *second, beta.ctypes.data, *result)
            cuda.cublas.gemmEx(cuda.get_cublas_handle(), *transposes, *sizes, *operands, *mode)

    def _run(self, a: Array, b: Array, out: Array, add: bool, level: str) -> None:
        (a_op, left), (b_op, right) = self._operand(a), self._operand(b)
        gemm = self._exactly if level == HIGHEST else functools.partial(self._rounding, level)
        multiply = functools.partial(gemm, a_op, b_op, add)
        recording.run_library(debug.timed(self.name, multiply, self._device.synchronize), left, right, out)

    def _trial(self, level: str) -> bool:
        """Whether the mode for `level` is right on small integers, which no rounding changes. It warns if not."""
        device, rng = self._device, np.random.default_rng(0)
        a, b, c = (rng.integers(-9, 10, shape).astype(FLOAT32) for shape in ((24, 40), (16, 40), (24, 16)))
        try:
            with recording.unrecorded():
                out = device.upload(c)
                self._run(device.upload(a), device.upload(b).mT, out, True, level)
                if np.array_equal(device.download(out), a @ b.T + c):
                    return True
            problem = "its result was wrong"
        except DeviceError as error:
            problem = str(error)
        warnings.warn(f"{device} will not use {_MODES[level]}, and keeps full precision: {problem}", stacklevel=2)
        return False

    def __call__(self, a: Array, b: Array, out: Array, add: bool, level: str = HIGHEST) -> None:
        if level != HIGHEST and not self._passes_trial(level):
            level = HIGHEST
        self._run(a, b, out, add, level)
