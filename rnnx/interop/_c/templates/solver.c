enum { LU, LOWER, UPPER, CHOLESKY };

/* Makes the n x n matrix `u` upper triangular, and does to the rows of x what it does to those of u. */
INLINE void eliminate(float *u, float *x, int n, int columns)
{
    for (int k = 0; k < n; ++k) {
        int best = k;
        for (int i = k + 1; i < n; ++i) {
            const float value = u[i * n + k], largest = u[best * n + k];
            if ((value < 0 ? -value : value) > (largest < 0 ? -largest : largest)) best = i;
        }
        for (int j = 0; best != k && j < n + columns; ++j) { /* negating one row keeps the determinant */
            float *top = j < n ? u + k * n + j : x + k * columns + j - n;
            float *other = top + (best - k) * (j < n ? n : columns);
            const float moved_up = -*other;
            *other = *top;
            *top = moved_up;
        }
        for (int i = k + 1; i < n; ++i) {
            const float factor = u[k * n + k] == 0 ? 0 : u[i * n + k] / u[k * n + k];
            for (int j = k + 1; j < n; ++j) u[i * n + j] -= factor * u[k * n + j];
            for (int j = 0; j < columns; ++j) x[i * columns + j] -= factor * x[k * columns + j];
        }
    }
}

/* In place, from the upper triangle of x. */
INLINE void factorise(float *x, float *pivots, int n)
{
    for (int k = 0; k < n; ++k) {
        const V root = rx_sqrt(splat(pivots[k] = x[k * n + k]));
        for (int i = k + 1; i < n; ++i) {
            for (int j = i; j < n; ++j) x[i * n + j] -= x[k * n + i] / pivots[k] * x[k * n + j];
        }
        for (int j = 0; j < n; ++j) x[k * n + j] = j < k ? 0 : x[k * n + j] / first_lane(root);
    }
}

INLINE void substitute(float *x, const float *t, int row, int column, const float *pivots, int n, int columns, int lower)
{
    for (int done = 0; done < n; ++done) {
        const int k = lower ? done : n - 1 - done;
        for (int j = 0; j < columns; ++j) x[k * columns + j] /= pivots[k];
        for (int i = lower ? k + 1 : 0; i < (lower ? n : k); ++i) {
            for (int j = 0; j < columns; ++j) x[i * columns + j] -= t[i * row + k * column] * x[k * columns + j];
        }
    }
}

/* For each matrix, `stride` numbers of the result: X, the first pivot that fails, the determinant, the pivots, and room
 * to work. A and B each have the strides of a matrix, of a row and of a column. */
NOINLINE void solve(int kind, int n, int columns, int matrices, int unit_diagonal, int stride, float *result,
                    const float *a, int a_matrix, int a_row, int a_column,
                    const float *b, int b_matrix, int b_row, int b_column)
{
    for (int m = 0; m < matrices; ++m) {
        float *x = result + m * stride, *pivots = x + n * columns + 2, *work = pivots + n;
        const float *own = a + m * a_matrix, *triangle = kind == LU ? work : own;
        const int row = kind == LU ? n : a_row, column = kind == LU ? 1 : a_column;
        for (int i = 0; i < n; ++i) {
            for (int j = 0; j < columns; ++j) x[i * columns + j] = b[m * b_matrix + i * b_row + j * b_column];
            for (int j = 0; kind == LU && j < n; ++j) work[i * n + j] = own[i * a_row + j * a_column];
        }
        if (kind == CHOLESKY) {
            factorise(x, pivots, n);
        } else {
            if (kind == LU) eliminate(work, x, n, columns);
            for (int k = 0; k < n; ++k) pivots[k] = unit_diagonal ? 1 : triangle[k * (row + column)];
            substitute(x, triangle, row, column, pivots, n, columns, kind == LOWER);
        }
        pivots[-2] = 0;
        pivots[-1] = 1;
        for (int k = 0; k < n; ++k) {
            const int fails = kind == CHOLESKY ? !(pivots[k] > 0) : pivots[k] == 0;
            if (fails && pivots[-2] == 0) pivots[-2] = (float)(k + 1);
            pivots[-1] *= pivots[k];
        }
    }
}
