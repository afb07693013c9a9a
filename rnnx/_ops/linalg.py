"""Linear algebra on stacks of small matrices. The names that end in `_ex` leave the check to their caller."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

from rnnx._core import batch_rows
from rnnx._core.convert import as_tensors, broadcast_shapes
from rnnx._core.tensor import Tensor
from rnnx._ops import solvers
from rnnx._ops.checks import require
from rnnx._ops.padding import unmarked
from rnnx._ops.pointwise import where
from rnnx._ops.shapes import expanded
from rnnx._ops.solvers import identity_like, run_solver
from rnnx.backends.errors import DTypeError
from rnnx.backends.ir.solver import Kind

if TYPE_CHECKING:
    from rnnx._core.convert import TensorLike

MAX_SIZE = 32

_SINGULAR = "needs matrices that are not singular; got {id} with a pivot of zero. Add a little to the diagonal."
_INDEFINITE = "needs matrices that are positive definite; got {id} that failed. Add a little to the diagonal."


class SignAndLog(NamedTuple):
    sign: Tensor
    logabsdet: Tensor


def _operands(what: str, *values: TensorLike) -> list[Tensor]:
    """The first must be square matrices."""
    tensors: list[Tensor] = as_tensors(values, what)
    a = tensors[0]
    if a.dtype.kind != "f" or any(x.dtype != a.dtype for x in tensors):
        dtypes = " and ".join(str(x.dtype) for x in tensors)
        raise DTypeError(f"{what} needs floats of one dtype; got {dtypes}. Convert with .to(dtype=...).")
    if a.ndim < 2 or a.shape[-1] != a.shape[-2]:
        raise ValueError(f"{what} needs square matrices, of shape (..., n, n); got {a.shape}.")
    if not 1 <= a.shape[-1] <= MAX_SIZE:
        raise ValueError(
            f"{what} takes matrices from 1 x 1 to {MAX_SIZE} x {MAX_SIZE}; got {a.shape[-1]} x {a.shape[-1]}. "
            "Work on a larger one in blocks, or with another library."
        )
    return tensors


def _solved(kind: Kind, a: Tensor, b: Tensor, unit_diagonal: bool = False) -> tuple[Tensor, Tensor]:
    """X with A X = B, and the solver's info."""
    if a._trace is None and b._trace is not None:  # no step changes A, so it is inverted once, before the loop
        transposed, info = _solved(solvers.TRANSPOSED[kind], a.mT, identity_like(a), unit_diagonal)
        return transposed.mT @ b, info
    batch = broadcast_shapes([a.shape[:-2], b.shape[:-2]], "A linear system")
    a, b = (expanded(x, (*batch, *x.shape[-2:])) for x in (a, b))
    found = run_solver(kind, a, b, unit_diagonal)
    # In a step with padding, B's columns may be the rows of the batch, which stay apart.
    x = solvers.Solution.apply(unmarked(found.x), a, b, found.solver)
    for operand, axis in ((a, a.ndim - 2), (a, a.ndim - 1), (b, b.ndim - 2)):
        batch_rows.after_working_along(x, operand, axis)
    return x, found.info


def _check_fit(what: str, a: Tensor, b: Tensor, left: bool) -> None:
    if b.ndim < 2 or b.shape[-2 if left else -1] != a.shape[-1]:
        raise ValueError(
            f"{what} needs A of shape (..., n, n) and B of shape {'(..., n, k)' if left else '(..., k, n)'}; got "
            f"{a.shape} and {b.shape}. To make vectors into matrices, use B.unsqueeze({-1 if left else -2})."
        )


def solve_ex(a: TensorLike, b: TensorLike, left: bool = True) -> tuple[Tensor, Tensor]:
    a, b = _operands("linalg.solve", a, b)
    are_vectors = left and b.shape in (a.shape[:-1], a.shape[-1:])
    b = b.unsqueeze(-1) if are_vectors else b
    _check_fit("linalg.solve", a, b, left)
    x, info = _solved("lu", a, b) if left else _solved("lu", a.mT, b.mT)
    return x.squeeze(-1) if are_vectors else x if left else x.mT, info


def solve(A: TensorLike, B: TensorLike, *, left: bool = True) -> Tensor:  # noqa: N803 (PyTorch's names)
    """X with `A @ X == B`, by Gaussian elimination with partial pivoting.

    A singular A raises a `ValueError`, at the next read at the latest.

    Args:
        A: Square matrices, (..., n, n), with n from 1 to 32.
        B: (..., n, k), whose leading axes broadcast with A's; or vectors, of shape (n,) or `A.shape[:-1]`.
        left: If False, it solves `X @ A == B`, and B is (..., k, n).

    Returns:
        X, with the shape of B after broadcasting.

    Example:
        ```python
        import rnnx

        assert rnnx.allclose(rnnx.linalg.solve([[4.0, 2.0], [2.0, 3.0]], [8.0, 8.0]), [1.0, 2.0])
        ```
    """
    x, info = solve_ex(A, B, left)
    require(info == 0, f"linalg.solve {_SINGULAR}")
    return x


def solve_triangular(
    A: TensorLike,  # noqa: N803 (PyTorch's names)
    B: TensorLike,  # noqa: N803
    *,
    upper: bool,
    left: bool = True,
    unitriangular: bool = False,
) -> Tensor:
    """X with `A @ X == B`, where only one triangle of A is read.

    As in PyTorch, a zero on the diagonal gives infinities or NaN.

    Args:
        A: Square matrices, (..., n, n), with n from 1 to 32.
        B: (..., n, k), whose leading axes broadcast with A's.
        upper: Whether the upper triangle is read, or the lower.
        left: If False, it solves `X @ A == B`, and B is (..., k, n).
        unitriangular: Whether to take the diagonal for ones.

    Returns:
        X, with the shape of B after broadcasting.

    Example:
        ```python
        import rnnx

        x = rnnx.linalg.solve_triangular([[2.0, 0.0], [1.0, 3.0]], [[2.0], [7.0]], upper=False)
        assert rnnx.allclose(x, [[1.0], [2.0]])
        ```
    """
    a, b = _operands("linalg.solve_triangular", A, B)
    _check_fit("linalg.solve_triangular", a, b, left)
    kind: Kind = "upper" if bool(upper) == bool(left) else "lower"
    if left:
        return _solved(kind, a, b, bool(unitriangular))[0]
    return _solved(kind, a.mT, b.mT, bool(unitriangular))[0].mT


def inv_ex(a: TensorLike) -> tuple[Tensor, Tensor]:
    (a,) = _operands("linalg.inv", a)
    found = run_solver("lu", a, identity_like(a))
    return solvers.Inverse.apply(found.x, a), found.info


def inv(A: TensorLike) -> Tensor:  # noqa: N803 (PyTorch's name)
    """The inverse of each matrix. For `inv(A) @ B`, `solve` is faster and more accurate.

    A singular one raises a `ValueError`, at the next read at the latest.

    Args:
        A: Square matrices, (..., n, n), with n from 1 to 32.

    Returns:
        The inverses, (..., n, n).

    Example:
        ```python
        import rnnx

        assert rnnx.allclose(rnnx.linalg.inv([[2.0, 0.0], [0.0, 4.0]]), [[0.5, 0.0], [0.0, 0.25]])
        ```
    """
    x, info = inv_ex(A)
    require(info == 0, f"linalg.inv {_SINGULAR}")
    return x


def cholesky_ex(a: TensorLike, upper: bool = False) -> tuple[Tensor, Tensor]:
    (a,) = _operands("linalg.cholesky", a)
    found = run_solver("cholesky", a if upper else a.mT)
    factor: Tensor = solvers.CholeskyFactor.apply(found.x, a)
    return factor if upper else factor.mT, found.info


def cholesky(A: TensorLike, *, upper: bool = False) -> Tensor:  # noqa: N803 (PyTorch's name)
    """The lower triangular L with `L @ L.mT == A`, or with `upper`, its transpose.

    A is taken to be symmetric: only that triangle is read, and its gradient is symmetric. One that is not positive
    definite raises a `ValueError`, at the next read at the latest.

    Args:
        A: Square matrices, (..., n, n), with n from 1 to 32.
        upper: Whether to give the upper triangular factor.

    Returns:
        The factors, (..., n, n).

    Example:
        ```python
        import rnnx

        assert rnnx.allclose(rnnx.linalg.cholesky([[4.0, 2.0], [2.0, 10.0]]), [[2.0, 0.0], [1.0, 3.0]])
        ```
    """
    factor, info = cholesky_ex(A, upper)
    require(info == 0, f"linalg.cholesky {_INDEFINITE}")
    return factor


def slogdet(A: TensorLike) -> SignAndLog:  # noqa: N803 (PyTorch's name)
    """The sign of each matrix's determinant, and the logarithm of its absolute value, which cannot overflow.

    Args:
        A: Square matrices, (..., n, n), with n from 1 to 32.

    Returns:
        A named tuple of `sign` and `logabsdet`, both (...). A singular matrix gives 0 and -inf.

    Example:
        ```python
        import rnnx

        sign, logabsdet = rnnx.linalg.slogdet([[0.0, 2.0], [3.0, 0.0]])
        assert rnnx.allclose(sign * logabsdet.exp(), -6.0)
        ```
    """
    (a,) = _operands("linalg.slogdet", A)
    found = run_solver("lu", a)
    pivots = found.pivots
    negatives = (pivots < 0).to(dtype=a.dtype).sum(-1)
    sign = where(found.info == 0, 1 - 2 * (negatives - 2 * (negatives / 2).floor()), 0)
    return SignAndLog(sign, solvers.LogDeterminant.apply(pivots.abs().log().sum(-1), a))


def det(a: TensorLike) -> Tensor:
    (a,) = _operands("det", a)
    value: Tensor = solvers.Determinant.apply(run_solver("lu", a).determinant, a)
    return value
