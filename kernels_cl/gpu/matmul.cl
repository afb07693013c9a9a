// c = a @ b + bias on a GPU. A work-group of SIDE x SIDE items computes one tile of c, each item ITEM_ROWS x
// ITEM_COLUMNS of it in registers, from slabs of a and b that pass through local memory.
//
// A launch covers `parts` runs of `span` terms of the inner dimension, from `first_term` on. Each part has its own
// copy of c, to which later launches add. That bounds the work, and fills the device when c is small.

#define TILE_ROWS (SIDE * ITEM_ROWS)
#define TILE_COLUMNS (SIDE * ITEM_COLUMNS)

KERNEL gpu_matmul(const int first_group, const int m, const int n, const int depth,
                  const int first_term, const int span, const int parts,
                  GLOBAL const real *a, const int a_offset,  // (batch, m, depth)
                  const int a_batch, const int a_row, const int a_step,
                  GLOBAL const real *b, const int b_offset,  // (batch, depth, n)
                  const int b_batch, const int b_step, const int b_column,
                  GLOBAL const real *bias, const int bias_offset, const int bias_stride, const int has_bias,
                  GLOBAL real *c)                            // (batch, parts, m, n)
{
    SHARED real a_slab[SLAB * (TILE_ROWS + 1)], b_slab[SLAB * (TILE_COLUMNS + 1)];
    const int across = CEIL_DIV(n, TILE_COLUMNS), down = CEIL_DIV(m, TILE_ROWS), group = first_group + GROUP_ID;
    const int left = group % across * TILE_COLUMNS, top = group / across % down * TILE_ROWS;
    const int copy = group / across / down, part = copy % parts, batch = copy / parts;
    const int x = LOCAL_ID % SIDE, y = LOCAL_ID / SIDE;
    const int begin = first_term + part * span, end = MIN(begin + span, depth);
    a += a_offset + batch * a_batch + top * a_row;
    b += b_offset + batch * b_batch + left * b_column;

    real sum[ITEM_ROWS][ITEM_COLUMNS];
    UNROLL for (int r = 0; r < ITEM_ROWS; ++r) {
        UNROLL for (int j = 0; j < ITEM_COLUMNS; ++j) sum[r][j] = 0;
    }
    for (int k = begin; k < end; k += SLAB) {
        load_slab(a_slab, TILE_ROWS + 1, TILE_ROWS, a + k * a_step, a_step, a_row, end - k, m - top);
        load_slab(b_slab, TILE_COLUMNS + 1, TILE_COLUMNS, b + k * b_step, b_step, b_column, end - k, n - left);
        SYNC_LOCAL;
        for (int i = 0; i < SLAB; ++i) {
            real right[ITEM_COLUMNS];
            UNROLL for (int j = 0; j < ITEM_COLUMNS; ++j) right[j] = b_slab[i * (TILE_COLUMNS + 1) + j * SIDE + x];
            UNROLL for (int r = 0; r < ITEM_ROWS; ++r) {
                const real factor = a_slab[i * (TILE_ROWS + 1) + r * SIDE + y];
                UNROLL for (int j = 0; j < ITEM_COLUMNS; ++j) sum[r][j] += factor * right[j];
            }
        }
        SYNC_LOCAL;
    }
    UNROLL for (int r = 0; r < ITEM_ROWS; ++r) {
        UNROLL for (int j = 0; j < ITEM_COLUMNS; ++j) {
            const int row = top + r * SIDE + y, column = left + j * SIDE + x, last = MIN(column, n - 1);
            GLOBAL real *const out = c + (copy * m + MIN(row, m - 1)) * n + last;
            if (row < m && column < n) {
                const real first = has_bias && part == 0 ? bias[bias_offset + last * bias_stride] : 0;
                *out = sum[r][j] + (first_term ? *out : first);
            }
        }
    }
}
