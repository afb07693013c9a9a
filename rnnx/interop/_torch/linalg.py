"""PyTorch's linear algebra, spelled in rnnx's."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

from rnnx._compiler.frontend.symbolic import Untraceable
from rnnx._core import Tensor
from rnnx._ops import linalg
from rnnx._ops.checks import require
from rnnx._ops.pointwise import where
from rnnx._ops.solvers import identity_like
from rnnx.backends.array import INT32


class _Solved(NamedTuple):
    result: Tensor
    info: Tensor


class _Inverted(NamedTuple):
    inverse: Tensor
    info: Tensor


class _Factored(NamedTuple):
    L: Tensor
    info: Tensor


class _Substituted(NamedTuple):
    solution: Tensor
    cloned_coefficient: Tensor


def _with_info(found: tuple[Tensor, Tensor], check_errors: bool, what: str) -> tuple[Tensor, Tensor]:
    value, info = found
    if check_errors:
        require(info == 0, f"{what} failed for {{id}} of the matrices of a step, which were singular or indefinite.")
    return value, info.clamp(0, linalg.MAX_SIZE).to(dtype=INT32)


def _solve_ex(A: Tensor, B: Tensor, *, left: bool = True, check_errors: bool = False) -> _Solved:  # noqa: N803
    return _Solved(*_with_info(linalg.solve_ex(A, B, left), check_errors, "linalg.solve_ex"))


def _inv_ex(A: Tensor, *, check_errors: bool = False) -> _Inverted:  # noqa: N803
    return _Inverted(*_with_info(linalg.inv_ex(A), check_errors, "linalg.inv_ex"))


def _cholesky_ex(a: Tensor, *, upper: bool = False, check_errors: bool = False) -> _Factored:
    return _Factored(*_with_info(linalg.cholesky_ex(a, upper), check_errors, "linalg.cholesky_ex"))


def _cholesky_solve(b: Tensor, input2: Tensor, upper: bool = False) -> Tensor:
    lower = input2.mT if upper else input2
    return linalg.solve_triangular(lower.mT, linalg.solve_triangular(lower, b, upper=False), upper=True)


def _triangular_solve(
    b: Tensor,
    A: Tensor,  # noqa: N803
    upper: bool = True,
    transpose: bool = False,
    unitriangular: bool = False,
) -> _Substituted:
    x = linalg.solve_triangular(A.mT if transpose else A, b, upper=upper != transpose, unitriangular=unitriangular)
    return _Substituted(x, A.expand(*x.shape[:-2], -1, -1))


def _logdet(a: Tensor) -> Any:
    sign, size = linalg.slogdet(a)
    return where(sign < 0, math.nan, size)


def _matrix_power(a: Tensor, n: int) -> Tensor:
    if n < 0:
        return _matrix_power(linalg.inv(a), -n)
    if n < 2:
        return a.clone() if n else identity_like(a).expand(a.shape)
    half = _matrix_power(a, n // 2)
    return half @ half @ a if n % 2 else half @ half


def _matrix_norm(a: Tensor, ord: Any = "fro", dim: Any = (-2, -1), keepdim: bool = False) -> Tensor:
    if ord != "fro":
        raise Untraceable("it takes a matrix's norm other than Frobenius's")
    return a.norm(2, dim, keepdim)


_UNDER_BOTH_NAMES: dict[str, Callable[..., Any]] = {
    "det": lambda A: linalg.det(A),  # noqa: N803
    "slogdet": linalg.slogdet,
    "cholesky": lambda a, upper=False: linalg.cholesky(a, upper=upper),
    "matrix_power": _matrix_power,
}
BY_NAME: dict[str, Callable[..., Any]] = {
    **_UNDER_BOTH_NAMES,
    **{f"linalg_{name}": function for name, function in _UNDER_BOTH_NAMES.items()},
    "linalg_solve": linalg.solve,
    "linalg_solve_ex": _solve_ex,
    "linalg_solve_triangular": linalg.solve_triangular,
    "linalg_inv": linalg.inv,
    "linalg_inv_ex": _inv_ex,
    "linalg_cholesky_ex": _cholesky_ex,
    "linalg_diagonal": lambda a, *, offset=0, dim1=-2, dim2=-1: a.diagonal(offset, dim1, dim2),
    "linalg_multi_dot": lambda tensors: functools.reduce(operator.matmul, tensors),
    "linalg_matrix_norm": _matrix_norm,
    "inverse": linalg.inv,
    "logdet": _logdet,
    "cholesky_solve": _cholesky_solve,
    "cholesky_inverse": lambda factor, upper=False: _cholesky_solve(identity_like(factor), factor, upper),
    "triangular_solve": _triangular_solve,
}
