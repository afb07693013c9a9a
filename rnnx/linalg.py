"""Linear algebra on stacks of matrices of up to 32 x 32, with gradients. In a cell it fuses."""

from rnnx._ops.linalg import cholesky, inv, slogdet, solve, solve_triangular

__all__ = ["cholesky", "inv", "slogdet", "solve", "solve_triangular"]
