// What the solvers of both schedules share. backends/ir/solver.py says what they compute.

enum { LU, LOWER, UPPER, CHOLESKY };

// A solver's entries in `dims`. A and B each have three strides: of a matrix, of a row and of a column.
enum { SOLVER_KIND, SOLVER_SIZE, SOLVER_COLUMNS, SOLVER_MATRICES, SOLVER_UNIT, SOLVER_STRIDE, SOLVER_A, SOLVER_B = 9 };
#define ELEMENT(p, strides, matrix, i, j) (p)[(matrix) * (strides)[0] + (i) * (strides)[1] + (j) * (strides)[2]]

// The row, from k on, whose element in column k is the largest.
INLINE int pivot_row(GLOBAL const real *work, const int n, const int k)
{
    int best = k;
    real largest = -1;
    for (int i = k; i < n; ++i) {
        const real value = work[i * n + k], size = value < 0 ? -value : value;
        best = size > largest ? i : best;
        largest = size > largest ? size : largest;
    }
    return best;
}

// Writes the info and the determinant, which lie before the pivots.
INLINE void summarise_pivots(GLOBAL real *pivots, const int n, const int kind)
{
    int info = 0;
    real determinant = 1;
    for (int k = 0; k < n; ++k) {
        const int fails = kind == CHOLESKY ? !(pivots[k] > 0) : pivots[k] == 0;
        info = fails && !info ? k + 1 : info;
        determinant *= pivots[k];
    }
    pivots[-2] = info;
    pivots[-1] = determinant;
}
