"""Linear algebra on small matrices, as one stage of a loop.

Written out as nests, an elimination of 32 x 32 would be over a hundred stages. A solver is one, whose kernel is written
by hand and takes its sizes at run time.
"""

from __future__ import annotations

from typing import Literal, NamedTuple

Kind = Literal["lu", "lower", "upper", "cholesky"]


class Solver(NamedTuple):
    """Works on so many square `matrices` A in each row, and on their right-hand sides B if there are `columns`.

    lu              X with A X = B, by Gaussian elimination with partial pivoting. A row that is swapped up is also
                    negated, so the product of the pivots is the determinant.
    lower, upper    X with A X = B, by substitution. It reads only that triangle of A.
    cholesky        The upper triangular X with X.T X = A. It reads only A's upper triangle, and takes no B.

    The operands have strides for (matrices, rows, columns). For each matrix, the result has `stride` numbers: X, and
    then the fields whose offsets are below. The pivots of a triangle are its diagonal.
    """

    kind: Kind
    size: int
    columns: int  # of X
    matrices: int = 1
    unit_diagonal: bool = False  # of a triangle, whatever it holds there

    @property
    def info(self) -> int:
        """As LAPACK's: 0, or the number from 1 of the first pivot that is zero, or for cholesky not positive."""
        return self.size * self.columns

    @property
    def determinant(self) -> int:
        return self.info + 1

    @property
    def pivots(self) -> int:
        return self.info + 2

    @property
    def stride(self) -> int:
        """After the pivots, `lu` has room to work on a copy of A."""
        return self.pivots + self.size + (self.size**2 if self.kind == "lu" else 0)

    @property
    def width(self) -> int:
        return self.matrices * self.stride

    @property
    def operand_shapes(self) -> list[tuple[int, int, int]]:
        widths = [self.size, self.columns] if self.columns and self.kind != "cholesky" else [self.size]
        return [(self.matrices, self.size, width) for width in widths]

    @property
    def macs(self) -> int:
        """A bound on the multiply-accumulates of a row."""
        return self.matrices * self.size**2 * (self.size + self.columns)
