// A contraction on a GPU, tiled as in matmul.cl: a block of SIDE x SIDE threads computes TILE x TILE of one group's
// result. The operands' elements are found through the table of ops/contraction_table.cl, so a convolution is an
// implicit GEMM, whose windows exist only in shared memory.
//
// Split-K is as in matmul.cl too. Each split has a result of its own, `result_size` after the one before.

#define TILE (SIDE * THREAD_SIDE)

$tiles

// The offsets of n indices from `first` on. Those past the dimension's end repeat its last, and so are safe to read.
INLINE void list_offsets(LOCAL int *list, const int n, GLOBAL const int *table, const int dimension, const int array,
                         const int first, const int size)
{
    for (int i = LOCAL_ID; i < n; i += GROUP) list[i] = offset_of(table, dimension, array, MIN(first + i, size - 1));
}

KERNEL gpu_contract(const int first_block, const int batch, const int first_k, const int span, const int splits,
                    const int add, const int left_along_inner, const int right_along_inner, GLOBAL const int *table,
                    GLOBAL const real *left, const int left_offset, GLOBAL const real *right, const int right_offset,
                    GLOBAL real *result, const int result_offset, const int result_size)
{
    DECLARE_TILES;
    SHARED int a_rows[TILE], b_columns[TILE], a_inner[TILE_DEPTH], b_inner[TILE_DEPTH];
    const int rows = SIZE_OF(ROWS), columns = SIZE_OF(COLUMNS), inner = SIZE_OF(INNER);
    const int column_tiles = CEIL_DIV(columns, TILE), row_tiles = CEIL_DIV(rows, TILE), block = first_block + GROUP_ID;
    const int first_column = block % column_tiles * TILE, first_row = block / column_tiles % row_tiles * TILE;
    const int copy = block / column_tiles / row_tiles, split = copy % splits, group = copy / splits;
    const int x = LOCAL_ID % SIDE, y = LOCAL_ID / SIDE;
    const int begin = first_k + split * span, end = MIN(begin + span, inner);
    GLOBAL const real *const a = left + left_offset + offset_of(table, GROUPS, LEFT, group);
    GLOBAL const real *const b = right + right_offset + offset_of(table, GROUPS, RIGHT, group);
    GLOBAL real *const c = result + result_offset + split * result_size + offset_of(table, GROUPS, RESULT, group);

    list_offsets(a_rows, TILE, table, ROWS, LEFT, first_row, rows);
    list_offsets(b_columns, TILE, table, COLUMNS, RIGHT, first_column, columns);
    list_offsets(a_inner, TILE_DEPTH, table, INNER, LEFT, begin, inner);
    list_offsets(b_inner, TILE_DEPTH, table, INNER, RIGHT, begin, inner);
    SYNC_LOCAL;

    DECLARE_SUMS;
    for (int k = begin; k < end; k += TILE_DEPTH) {
        gather_tile(a_tile, a, a_inner, a_rows, end - k, left_along_inner);
        gather_tile(b_tile, b, b_inner, b_columns, end - k, right_along_inner);
        SYNC_LOCAL;
        list_offsets(a_inner, TILE_DEPTH, table, INNER, LEFT, k + TILE_DEPTH, inner);
        list_offsets(b_inner, TILE_DEPTH, table, INNER, RIGHT, k + TILE_DEPTH, inner);
        MULTIPLY_TILES
        SYNC_LOCAL;
    }
    FINISH_SUMS;
    UNROLL for (int r = 0; r < THREAD_SIDE; ++r) {
        const int row = first_row + r * SIDE + y;
        GLOBAL real *const line = c + offset_of(table, ROWS, RESULT, MIN(row, rows - 1));
        UNROLL for (int j = 0; j < THREAD_SIDE; ++j) {
            const int column = first_column + j * SIDE + x;
            GLOBAL real *const out = line + offset_of(table, COLUMNS, RESULT, MIN(column, columns - 1));
            if (row < rows && column < columns) *out = SUM(r, j) + (add || first_k ? *out : 0);
        }
    }
}
