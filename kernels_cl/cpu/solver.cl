// The solvers of cpu/loop.cl. A thread takes whole matrices, and works along their rows.

#define FIRST_ROW_OF(part) (top + (int)((long)(bottom - top) * (part) / parts))
#define FOR_OWN_ROWS for (int row = FIRST_ROW_OF(part); row < FIRST_ROW_OF(part + 1); ++row)

// y -= factor * x. The end of a row is scalar: the next update would wait for a masked store.
INLINE void subtract_row(GLOBAL real *y, const real factor, GLOBAL const real *x, const int n)
{
    int j = 0;
    for (; j + LANES <= n; j += LANES) store(load(y + j, LANES) - K(factor) * load(x + j, LANES), y + j, LANES);
    for (; j < n; ++j) y[j] -= factor * x[j];
}

INLINE void divide_row(GLOBAL real *y, const real divisor, const int n)
{
    int j = 0;
    for (; j + LANES <= n; j += LANES) store(load(y + j, LANES) / K(divisor), y + j, LANES);
    for (; j < n; ++j) y[j] /= divisor;
}

INLINE void swap_up(GLOBAL real *upper, GLOBAL real *lower, const int n)
{
    for (int j = 0; j < n; ++j) {
        const real value = lower[j];
        lower[j] = upper[j];
        upper[j] = -value;
    }
}

// Makes `work` (n, n) upper triangular, and does the same to the rows of x (n, m).
INLINE void eliminate(GLOBAL real *work, GLOBAL real *x, const int n, const int m)
{
    for (int k = 0; k < n; ++k) {
        const int best = pivot_row(work, n, k);
        if (best != k) {
            swap_up(work + k * n + k, work + best * n + k, n - k);
            swap_up(x + k * m, x + best * m, m);
        }
        const real pivot = work[k * n + k];
        for (int i = k + 1; i < n && pivot != 0; ++i) {
            const real factor = work[i * n + k] / pivot;
            subtract_row(work + i * n + k + 1, factor, work + k * n + k + 1, n - k - 1);
            subtract_row(x + i * m, factor, x + k * m, m);
        }
    }
}

// Solves with a triangle of `a`, whose elements have the strides `down` and `across`.
INLINE void substitute(GLOBAL const real *a, const int down, const int across, const int is_lower,
                       GLOBAL const real *pivots, GLOBAL real *x, const int n, const int m)
{
    for (int done = 0; done < n; ++done) {
        const int k = is_lower ? done : n - 1 - done;
        divide_row(x + k * m, pivots[k], m);
        for (int i = is_lower ? k + 1 : 0; i < (is_lower ? n : k); ++i) {
            subtract_row(x + i * m, a[i * down + k * across], x + k * m, m);
        }
    }
}

INLINE void factor_cholesky(GLOBAL real *x, GLOBAL real *pivots, const int n)
{
    for (int k = 0; k < n; ++k) {
        GLOBAL real *const row = x + k * n;
        const real pivot = pivots[k] = row[k];
        for (int i = k + 1; i < n; ++i) subtract_row(x + i * n + i, row[i] / pivot, row + i, n - i);
        divide_row(row + k, first_lane(rx_sqrt(K(pivot))), n - k);
        for (int j = 0; j < k; ++j) row[j] = 0;
    }
}

INLINE void copy_matrix(GLOBAL real *to, GLOBAL const real *from, GLOBAL const int *strides, const int matrix,
                        const int n, const int m)
{
    for (int i = 0; i < n; ++i) {
        for (int j = 0; j < m; ++j) to[i * m + j] = ELEMENT(from, strides, matrix, i, j);
    }
}

// The matrices of one row of the batch. X starts as `b`, which for CHOLESKY is A.
NOINLINE void run_solver(GLOBAL const int *restrict sizes, GLOBAL const real *a, GLOBAL const real *b,
                         GLOBAL real *results)
{
    const int kind = sizes[SOLVER_KIND], n = sizes[SOLVER_SIZE], m = sizes[SOLVER_COLUMNS];
    GLOBAL const int *const of_a = sizes + SOLVER_A, *const of_b = sizes + SOLVER_B;
    for (int matrix = 0; matrix < sizes[SOLVER_MATRICES]; ++matrix) {
        GLOBAL real *const x = results + matrix * sizes[SOLVER_STRIDE], *const pivots = x + n * m + 2;
        copy_matrix(x, b, of_b, matrix, n, m);
        if (kind == CHOLESKY) {
            factor_cholesky(x, pivots, n);
        } else {
            GLOBAL const real *triangle = a + matrix * of_a[0];
            int down = of_a[1], across = of_a[2];
            if (kind == LU) {
                GLOBAL real *const work = pivots + n;
                copy_matrix(work, a, of_a, matrix, n, n);
                eliminate(work, x, n, m);
                triangle = work, down = n, across = 1;
            }
            for (int k = 0; k < n; ++k) pivots[k] = sizes[SOLVER_UNIT] ? 1 : triangle[k * (down + across)];
            substitute(triangle, down, across, kind == LOWER, pivots, x, n, m);
        }
        summarise_pivots(pivots, n, kind);
    }
}
