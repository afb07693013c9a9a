"""cuBLAS's float32 product, through CuPy. It rounds its factors only when it is told to."""

from __future__ import annotations

import functools
import importlib
import warnings
from typing import TYPE_CHECKING, Any

import numpy as np

from rnnx.backends.array import FLOAT32, Array
from rnnx.backends.cuda.card import pointer
from rnnx.backends.errors import DeviceError
from rnnx.backends.runtime import recording
from rnnx.backends.runtime.precision import HIGH, HIGHEST, MEDIUM

if TYPE_CHECKING:
    from rnnx.backends.cuda.device import CudaDevice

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

    def __init__(self, device: CudaDevice) -> None:
        self._device = device
        self._passes_trial = functools.cache(self._trial)

    def _operand(self, matrix: Array) -> tuple[str, Array]:
        """CuPy would copy any but a dense matrix with kernels of its own, which need CUDA's headers."""
        kind, matrix = ("T", matrix.mT) if abs(matrix.strides[0]) < abs(matrix.strides[1]) else ("N", matrix)
        return kind, self._device.dense(matrix)

    def _wrapped(self, dense: Array) -> Any:
        return self._device.cupy.ndarray(dense.shape, dense.dtype, pointer(dense))

    def _exactly(self, a: Array, b: Array, out: Array, add: bool) -> recording.Command:
        (a_kind, left), (b_kind, right) = self._operand(a), self._operand(b)
        gemm = importlib.import_module("cupy.cublas").gemm
        factors, result = (self._wrapped(left), self._wrapped(right)), self._wrapped(out)
        return lambda: gemm(a_kind, b_kind, *factors, out=result, alpha=1.0, beta=float(add))

    def _rounding(self, a: Array, b: Array, out: Array, add: bool, level: str) -> recording.Command:
        """cuBLAS's matrices are column-major, so it computes out.T = b.T @ a.T."""
        cuda, floats = self._device.cupy.cuda, CONSTANTS["CUDA_R_32F"]
        (b_kind, first), (a_kind, second) = self._operand(b), self._operand(a)
        kinds = CONSTANTS[f"CUBLAS_OP_{b_kind}"], CONSTANTS[f"CUBLAS_OP_{a_kind}"]
        sizes = out.shape[1], out.shape[0], a.shape[1]
        matrices = [(pointer(dense), dense.shape[1]) for dense in (first, second, out)]
        alpha, beta = np.array(1, FLOAT32), np.array(add, FLOAT32)
        mode = CONSTANTS[_MODES[level]], CONSTANTS["CUBLAS_GEMM_DEFAULT"]

        def multiply() -> None:
            left, right, result = ((memory.ptr, floats, leading) for memory, leading in matrices)
            operands = (alpha.ctypes.data, *left, *right, beta.ctypes.data, *result)
            cuda.cublas.gemmEx(cuda.get_cublas_handle(), *kinds, *sizes, *operands, *mode)

        return multiply

    def _run(self, a: Array, b: Array, out: Array, add: bool, level: str) -> None:
        device = self._device
        with device.active("multiply with cuBLAS"):
            command = self._exactly(a, b, out, add) if level == HIGHEST else self._rounding(a, b, out, add, level)

        def multiply() -> None:
            with device.active("multiply with cuBLAS"):
                command()

        recording.run(device, multiply)

    def _trial(self, level: str) -> bool:
        """On small integers, which no rounding changes."""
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
        self._run(a, b, out, add, level if level == HIGHEST or self._passes_trial(level) else HIGHEST)
