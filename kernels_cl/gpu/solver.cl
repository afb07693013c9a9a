// The solvers in a time loop. A block takes whole matrices, and a thread a column of one, so that loads coalesce.
// Step k of an elimination only reads the pivot's column, or for CHOLESKY its row, so it needs one barrier.

// Step k for another `column`, of A or of X, whose elements are `down` apart.
INLINE void eliminate_column(GLOBAL real *column, const int down, GLOBAL const real *work, const int n, const int k,
                             const int best, const real pivot)
{
    const real top = best == k ? column[k * down] : -column[best * down];
    column[best * down] = column[k * down];
    column[k * down] = top;
    for (int i = k + 1; i < (pivot != 0 ? n : 0); ++i) {
        column[i * down] -= work[(i == best ? k : i) * n + k] / pivot * top;
    }
}

// Step k for column j, where the columns of X follow those of A.
INLINE void eliminate(const int kind, GLOBAL real *x, const int n, const int m, const int k, const int j)
{
    GLOBAL real *const pivots = x + n * m + 2, *const work = pivots + n;
    if (kind == CHOLESKY) {
        const real pivot = x[k * n + k];
        if (j == k) pivots[k] = pivot;
        for (int i = k + 1; i <= j; ++i) x[i * n + j] -= x[k * n + i] / pivot * x[k * n + j];
    } else if (j >= k) {
        const int best = pivot_row(work, n, k);
        const real pivot = best == k ? work[k * n + k] : -work[best * n + k];
        if (j == k) pivots[k] = pivot;
        else eliminate_column(j < n ? work + j : x + (j - n), j < n ? n : m, work, n, k, best, pivot);
    }
}

// Solves for a column of X with a triangle of `a`, whose elements have the strides `down` and `across`.
INLINE void substitute(GLOBAL const real *a, const int down, const int across, const int is_lower,
                       GLOBAL const real *pivots, GLOBAL real *column, const int n, const int m)
{
    for (int done = 0; done < n; ++done) {
        const int i = is_lower ? done : n - 1 - done;
        real rest = column[i * m];
        for (int k = is_lower ? 0 : i + 1; k < (is_lower ? i : n); ++k) {
            rest -= a[i * down + k * across] * column[k * m];
        }
        column[i * m] = rest / pivots[i];
    }
}

// The `part`-th `share` of the matrices of a row. X starts as `b`, which for CHOLESKY is A.
INLINE void run_solver(GLOBAL const int *sizes, GLOBAL const real *a, GLOBAL const real *b, GLOBAL real *results,
                       const int part, const int share)
{
    const int kind = sizes[SOLVER_KIND], n = sizes[SOLVER_SIZE], m = sizes[SOLVER_COLUMNS];
    const int stride = sizes[SOLVER_STRIDE];
    GLOBAL const int *const of_a = sizes + SOLVER_A, *const of_b = sizes + SOLVER_B;
    const int first = part * share, count = MAX(0, MIN(share, sizes[SOLVER_MATRICES] - first));
    const int is_triangle = kind == LOWER || kind == UPPER;
    const int work_columns = kind == LU ? n : 0, columns = work_columns + m;

    for (int task = LOCAL_ID; task < count * n * columns; task += GROUP) {
        const int matrix = first + task / (n * columns), i = task / columns % n, j = task % columns - work_columns;
        GLOBAL real *const x = results + matrix * stride, *const pivots = x + n * m + 2;
        if (j < 0) pivots[n + i * n + (j + n)] = ELEMENT(a, of_a, matrix, i, j + n);
        else x[i * m + j] = ELEMENT(b, of_b, matrix, i, j);
        if (is_triangle && !j) pivots[i] = sizes[SOLVER_UNIT] ? 1 : ELEMENT(a, of_a, matrix, i, i);
    }
    SYNC_ALL;
    for (int k = 0; k < (count && !is_triangle ? n : 0); ++k) {
        for (int task = LOCAL_ID; task < count * columns; task += GROUP) {
            eliminate(kind, results + (first + task / columns) * stride, n, m, k, task % columns);
        }
        SYNC_ALL;
    }
    for (int task = LOCAL_ID; task < count * (m + 1); task += GROUP) {
        const int matrix = first + task / (m + 1), j = task % (m + 1);
        GLOBAL real *const x = results + matrix * stride, *const pivots = x + n * m + 2;
        if (j == m) {
            summarise_pivots(pivots, n, kind);
        } else if (kind == CHOLESKY) {
            for (int i = 0; i < n; ++i) x[i * n + j] = i <= j ? x[i * n + j] / rx_sqrt(pivots[i]) : 0;
        } else {
            GLOBAL const real *const triangle = is_triangle ? a + matrix * of_a[0] : pivots + n;
            const int down = is_triangle ? of_a[1] : n, across = is_triangle ? of_a[2] : 1;
            substitute(triangle, down, across, kind == LOWER, pivots, x + j, n, m);
        }
    }
}
