// c = a @ b + bias on a GPU. A block of SIDE x SIDE threads computes one tile of c, from tiles of a and b that pass
// through shared memory. Each thread holds THREAD_ROWS x THREAD_COLUMNS of it in registers.
//
// Split-K: a launch covers `splits` ranges of `span` of the inner dimension, from `first_k` on. Each split has its own
// copy of c, to which later launches add. That bounds the work of a launch, and fills the device when c is small.

#define TILE_ROWS (SIDE * THREAD_ROWS)
#define TILE_COLUMNS (SIDE * THREAD_COLUMNS)

KERNEL gpu_matmul(const int first_block, const int m, const int n, const int depth,
                  const int first_k, const int span, const int splits,
                  GLOBAL const real *a, const int a_offset,  // (batch, m, depth)
                  const int a_batch, const int a_row, const int a_k,
                  GLOBAL const real *b, const int b_offset,  // (batch, depth, n)
                  const int b_batch, const int b_k, const int b_column,
                  GLOBAL const real *bias, const int bias_offset, const int bias_stride, const int has_bias,
                  GLOBAL real *c)                            // (batch, splits, m, n)
{
    SHARED real a_tile[TILE_DEPTH * (TILE_ROWS + 1)], b_tile[TILE_DEPTH * (TILE_COLUMNS + 1)];
    const int column_tiles = CEIL_DIV(n, TILE_COLUMNS), row_tiles = CEIL_DIV(m, TILE_ROWS);
    const int block = first_block + GROUP_ID;
    const int left = block % column_tiles * TILE_COLUMNS, top = block / column_tiles % row_tiles * TILE_ROWS;
    const int copy = block / column_tiles / row_tiles, split = copy % splits, batch = copy / splits;
    const int x = LOCAL_ID % SIDE, y = LOCAL_ID / SIDE;
    const int begin = first_k + split * span, end = MIN(begin + span, depth);
    a += a_offset + batch * a_batch + top * a_row;
    b += b_offset + batch * b_batch + left * b_column;

    real sum[THREAD_ROWS][THREAD_COLUMNS];
    UNROLL for (int r = 0; r < THREAD_ROWS; ++r) {
        UNROLL for (int j = 0; j < THREAD_COLUMNS; ++j) sum[r][j] = 0;
    }
    for (int k = begin; k < end; k += TILE_DEPTH) {
        load_tile(a_tile, TILE_ROWS + 1, TILE_ROWS, a + k * a_k, a_k, a_row, end - k, m - top);
        load_tile(b_tile, TILE_COLUMNS + 1, TILE_COLUMNS, b + k * b_k, b_k, b_column, end - k, n - left);
        SYNC_LOCAL;
        for (int i = 0; i < TILE_DEPTH; ++i) {
            real b_values[THREAD_COLUMNS];
            UNROLL for (int j = 0; j < THREAD_COLUMNS; ++j) {
                b_values[j] = b_tile[i * (TILE_COLUMNS + 1) + j * SIDE + x];
            }
            UNROLL for (int r = 0; r < THREAD_ROWS; ++r) {
                const real a_value = a_tile[i * (TILE_ROWS + 1) + r * SIDE + y];
                UNROLL for (int j = 0; j < THREAD_COLUMNS; ++j) sum[r][j] += a_value * b_values[j];
            }
        }
        SYNC_LOCAL;
    }
    UNROLL for (int r = 0; r < THREAD_ROWS; ++r) {
        UNROLL for (int j = 0; j < THREAD_COLUMNS; ++j) {
            const int row = top + r * SIDE + y, column = left + j * SIDE + x, last = MIN(column, n - 1);
            GLOBAL real *const out = c + (copy * m + MIN(row, m - 1)) * n + last;
            if (row < m && column < n) {
                const real first = has_bias && split == 0 ? bias[bias_offset + last * bias_stride] : 0;
                *out = sum[r][j] + (first_k ? *out : first);
            }
        }
    }
}
