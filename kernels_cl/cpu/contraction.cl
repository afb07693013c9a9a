// A contraction on the register tile of cpu/tile.cl, always in full precision.
//
// The left operand is read where it lies, one number at a time. The right one is read in vectors, so a block of it is
// first packed into a panel, unless the host has packed it all. For a convolution with the channels first, that is the
// image, and the panel holds the windows of PANEL pixels.

#define CONTRACTION_PARAMETERS \
    GLOBAL const int *table, const int batch, GLOBAL const real *left, GLOBAL const real *right, \
    GLOBAL const real *packed, /* null, or (groups, panels, inner, PANEL) instead of `right` */ \
    GLOBAL real *result, const int add, const int part, const int parts, GLOBAL real *scratch
#define PACK_PARAMETERS \
    GLOBAL const real *right, GLOBAL const int *across, const int columns, GLOBAL const int *down, const int depth, \
    GLOBAL real *panel

#ifdef CONTRACTION_IS_LINKED
void (*rnnx_contract)(CONTRACTION_PARAMETERS);  // as with the tile, all kernels share one build
void (*rnnx_pack_panel)(PACK_PARAMETERS);
#define contract rnnx_contract
#define pack_panel rnnx_pack_panel
#else

// The offsets of n consecutive indices. They are written to `spare` if they go beyond the first of the batch.
NOINLINE GLOBAL const int *offsets_from(GLOBAL const int *table, const int dimension, const int array,
                                        const int first, const int n, GLOBAL int *spare)
{
    const int size = table[SIZES + dimension], stride = table[BATCH_STRIDES + array];
    GLOBAL const int *const own = OFFSETS_OF(dimension, array);
    if (first + n <= size) return own + first;
    for (int i = 0, within = first % size, base = first / size * stride; i < n; within = 0, base += stride) {
        for (const int end = MIN(n, i + size - within); i < end; ++i, ++within) spare[i] = base + own[within];
    }
    return spare;
}

// How many of these offsets, at most `limit`, follow each other in memory.
INLINE int run_length(GLOBAL const int *offsets, const int limit)
{
    int n = 1;
    while (n < limit && offsets[n] == offsets[0] + n) ++n;
    return n;
}

// panel[k, j] = right[down[k] + across[j]], with zeros in the rest of the last vector.
NOINLINE void pack_panel(PACK_PARAMETERS)
{
    if (columns > 1 && across[1] != across[0] + 1 && (columns == 2 || across[2] != across[1] + 1)) {
        for (int k = 0, height; k < depth; k += height) {
            height = run_length(down + k, MIN(LANES, depth - k));
            for (int j = 0; j < columns; j += LANES) {
                const int n = MIN(LANES, columns - j);
                GLOBAL real *const to = panel + k * PANEL + j;
#if LANES > 1
                if (4 * height >= LANES) {
                    V block[LANES];
                    UNROLL for (int i = 0; i < LANES; ++i) {
                        block[i] = i < n ? load(right + down[k] + across[j + i], height) : K(0);
                    }
                    transpose(block);
                    UNROLL for (int i = 0; i < LANES; ++i) if (i < height) store(block[i], to + i * PANEL, LANES);
                    continue;
                }
#endif
                for (int r = 0; r < height; ++r) {
                    GLOBAL const real *const from = right + down[k + r];
                    if (n < LANES) store(K(0), to + r * PANEL, LANES);
                    for (int i = 0; i < n; ++i) to[r * PANEL + i] = from[across[j + i]];
                }
            }
        }
        return;
    }
    for (int k = 0; k < depth && columns % LANES; ++k) store(K(0), panel + k * PANEL + columns / LANES * LANES, LANES);
    for (int j = 0, n; j < columns; j += n) {
        n = run_length(across + j, MIN(LANES, columns - j));
        GLOBAL const real *const from = right + across[j];
        GLOBAL real *const to = panel + j;
        if (n == LANES) {
            for (int k = 0; k < depth; ++k) store(load(from + down[k], LANES), to + k * PANEL, LANES);
        } else if (j + LANES <= PANEL) {  // a masked store can be slow, and later runs write over the zeros
            for (int k = 0; k < depth; ++k) store(load(from + down[k], n), to + k * PANEL, LANES);
        } else {
            for (int k = 0; k < depth; ++k) store(load(from + down[k], n), to + k * PANEL, n);
        }
    }
}

// A `Tile` whose rows and whose left operand's columns lie anywhere.
typedef struct {
    GLOBAL const real *a;  // a[a_rows[r] + a_columns[k]]
    GLOBAL const int *a_rows, *a_columns;
    GLOBAL const real *b;  // (depth, PANEL)
    int depth;
    GLOBAL real *c;        // row r starts at c[c_rows[r]]
    GLOBAL const int *c_rows;
    int add;
    GLOBAL const real *later;
    int later_step;
} ScatteredTile;

#define A_ROW(r) GLOBAL const real *const a##r = t.a + t.a_rows[MIN(r, last_row)];
#define IS_USED(r, v) (r < HEIGHT && v < VECTORS)
#define C_VECTOR(r, v) (t.c + t.c_rows[MIN(r, last_row)] + v * LANES)
#define LOAD_C(r, v) if (IS_USED(r, v)) sum##r##v = load(C_VECTOR(r, v), LANES);
#define ADD_PRODUCT(r, v) if (IS_USED(r, v)) sum##r##v += K(a##r[column]) * b[v];
#define STORE_C(r, v) if (IS_USED(r, v)) store(sum##r##v, C_VECTOR(r, v), LANES);

INLINE void scattered_tile_of(const int HEIGHT, const int VECTORS, const ScatteredTile t, const int last_row)
{
    EACH_SUM(DECLARE_SUM)
    if (t.add) {
        EACH_SUM(LOAD_C)
    }
    A_ROW(0) A_ROW(1) A_ROW(2) A_ROW(3) A_ROW(4) A_ROW(5)
    GLOBAL const V *b = (GLOBAL const V *)t.b;
    GLOBAL const int *k = t.a_columns, *const end = k + t.depth;
    GLOBAL const real *later = t.later;
    _Pragma("nounroll") for (; k != end; ++k, b += TILE_VECTORS, later += t.later_step) {
        const long column = *k;
        PREFETCH_FAR(later);
        EACH_SUM(ADD_PRODUCT)
    }
    EACH_SUM(STORE_C)
}

INLINE void scattered_tile_with(const int VECTORS, const ScatteredTile *t, const int rows)
{
    if (rows > 4) scattered_tile_of(6, VECTORS, *t, rows - 1);
    else if (rows > 2) scattered_tile_of(4, VECTORS, *t, rows - 1);
    else scattered_tile_of(2, VECTORS, *t, rows - 1);
}

NOINLINE void scattered_tile(const ScatteredTile *t, const int rows, const int vectors)
{
    if (vectors == TILE_VECTORS) scattered_tile_with(TILE_VECTORS, t, rows);
    else if (vectors == 1) scattered_tile_with(1, t, rows);
#if TILE_VECTORS == 4
    else if (vectors == 2) scattered_tile_with(2, t, rows);
    else scattered_tile_with(3, t, rows);
#endif
}

// Moves a tile from `edge` into the result. `runs` has the length of the run of columns that starts at each.
NOINLINE void scatter_tile(GLOBAL const real *edge, GLOBAL real *result, GLOBAL const int *down, const int rows,
                           GLOBAL const int *across, const int *runs, const int columns, const int add)
{
    for (int j = 0; j < columns; j += runs[j]) {
        const int n = runs[j];
        for (int r = 0; r < rows; ++r) {
            GLOBAL const real *const from = edge + r * PANEL + j;
            GLOBAL real *const to = result + down[r] + across[j];
            if (n == 1) *to = add ? *to + *from : *from;
            else store(add ? load(to, n) + load(from, n) : load(from, n), to, n);
        }
    }
}

// Part `part` of `parts`. The tiles of all the panels of all the groups are shared out evenly, a run of them to each.
NOINLINE void contract(CONTRACTION_PARAMETERS)
{
    GLOBAL real *const edge = scratch + BLOCK_DEPTH * PANEL;
    GLOBAL int *const edge_rows = (GLOBAL int *)(edge + TILE_ROWS * PANEL);
    GLOBAL int *const spare_columns = edge_rows + TILE_ROWS, *const spare_inner = spare_columns + 2 * PANEL;
    GLOBAL int *const spare_rows = spare_inner + 2 * BLOCK_DEPTH;
    for (int r = 0; r < TILE_ROWS; ++r) edge_rows[r] = r * PANEL;

    const int rows = SIZE_OF(ROWS), all_columns = SIZE_OF(COLUMNS), inner = SIZE_OF(INNER);
    const int panels = CEIL_DIV(all_columns, PANEL), tiles = CEIL_DIV(rows, TILE_ROWS);
    const int block = CEIL_DIV(inner, CEIL_DIV(inner, BLOCK_DEPTH));
    const long all_tiles = (long)SIZE_OF(GROUPS) * panels * tiles;
    const long first_tile = all_tiles * part / parts, end_tile = all_tiles * (part + 1) / parts;
    for (long job = first_tile / tiles; job * tiles < end_tile && first_tile < end_tile; ++job) {
        const int group = job / panels, column = job % panels * PANEL, columns = MIN(PANEL, all_columns - column);
        const int first_row = MAX(0, first_tile - job * tiles) * TILE_ROWS;
        const int end_row = MIN(rows, (end_tile - job * tiles) * TILE_ROWS);
        GLOBAL real *const c = result + offset_of(table, GROUPS, RESULT, group);
        GLOBAL const int *const b_columns = offsets_from(table, COLUMNS, RIGHT, column, columns, spare_columns);
        GLOBAL const int *const c_columns = offsets_from(table, COLUMNS, RESULT, column, columns, spare_columns + PANEL);
        // A tile writes whole vectors that follow each other. Any other columns go through `edge`.
        const int is_direct = columns % LANES == 0 && run_length(c_columns, columns) == columns;
        int runs[PANEL];
        for (int j = 0; j < columns && !is_direct; j += runs[j]) {
            runs[j] = run_length(c_columns + j, MIN(LANES, columns - j));
        }

        ScatteredTile t;
        t.a = left + offset_of(table, GROUPS, LEFT, group);
        t.c = is_direct ? c + c_columns[0] : edge;
        for (int k = 0; k < inner; k += block) {
            t.depth = MIN(block, inner - k);
            t.a_columns = offsets_from(table, INNER, LEFT, k, t.depth, spare_inner);
            t.b = packed ? packed + (job * inner + k) * PANEL : scratch;
            t.add = is_direct && (add || k);
            if (!packed) {
                GLOBAL const int *const b_rows = offsets_from(table, INNER, RIGHT, k, t.depth, spare_inner + BLOCK_DEPTH);
                pack_panel(right + offset_of(table, GROUPS, RIGHT, group), b_columns, columns, b_rows, t.depth, scratch);
            }
            for (int top = first_row, number = 0; top < end_row; top += BLOCK_ROWS) {
                const int count = MIN(BLOCK_ROWS, end_row - top);
                GLOBAL const int *const a_rows = offsets_from(table, ROWS, LEFT, top, count, spare_rows);
                GLOBAL const int *const c_rows = offsets_from(table, ROWS, RESULT, top, count, spare_rows + BLOCK_ROWS);
                for (int r = 0, height; r < count; r += height, ++number) {
                    height = count - r == 7 || count - r == 8 ? 4 : MIN(TILE_ROWS, count - r);  // 2 rows are slow
                    t.a_rows = a_rows + r;
                    t.c_rows = is_direct ? c_rows + r : edge_rows;
                    // The first tiles prefetch the next block of packed weights, as in `prefetch_during`.
                    t.later_step = packed && number * LINE < PANEL ? LINE : 0;
                    t.later = t.later_step ? t.b + (PANEL + number * LINE) * t.depth : t.b;
                    scattered_tile(&t, height, CEIL_DIV(columns, LANES));
                    if (!is_direct) scatter_tile(edge, c, c_rows + r, height, c_columns, runs, columns, add || k);
                }
            }
        }
    }
}

#endif
