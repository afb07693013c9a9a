// The inner kernel of every product on a CPU: up to TILE_ROWS x TILE_VECTORS accumulators, held in registers.

#define PANEL (TILE_VECTORS * LANES)

typedef struct {
    GLOBAL const real *a;      // (rows, depth)
    int a_row, a_step;         // its strides
    GLOBAL const V *b;         // (depth, TILE_VECTORS), from cpu_pack.cl
    int depth;
    GLOBAL const real *start;  // (rows, PANEL), or null for zeros
    int start_row;
    GLOBAL real *c;            // (rows, PANEL) = start + a @ b
    int c_row;
} Tile;

// ROWS and VECTORS are constants at each call. Rows past `rows` repeat the last one, to no effect.
INLINE void tile_of(const int ROWS, const int VECTORS, const Tile *t, const int rows)
{
    V sum[TILE_ROWS][TILE_VECTORS];
    GLOBAL const real *a[TILE_ROWS];
    UNROLL for (int r = 0; r < ROWS; ++r) {
        const int row = MIN(r, rows - 1);
        a[r] = t->a + row * t->a_row;
        UNROLL for (int v = 0; v < VECTORS; ++v) {
            sum[r][v] = t->start ? load(t->start + row * t->start_row + v * LANES, LANES) : K(0);
        }
    }
    GLOBAL const V *b = t->b;
    const long step = t->a_step;
    for (long left = t->depth, k = 0; left > 0; --left, k += step, b += TILE_VECTORS) {
        UNROLL for (int r = 0; r < ROWS; ++r) {
            const V factor = (V)(a[r][k]);
            UNROLL for (int v = 0; v < VECTORS; ++v) sum[r][v] += factor * b[v];
        }
    }
    GLOBAL real *const c = t->c;
    const int c_row = t->c_row;
    UNROLL for (int r = 0; r < ROWS; ++r) {
        UNROLL for (int v = 0; v < VECTORS; ++v) store(sum[r][v], c + MIN(r, rows - 1) * c_row + v * LANES, LANES);
    }
}

// Writes exactly `rows` x `vectors`.
__attribute__((noinline)) WIDE void tile(const Tile *t, const int rows, const int vectors)
{
    UNROLL for (int v = 1; v < TILE_VECTORS; ++v) {
        if (vectors == v) tile_of(TILE_ROWS, v, t, rows);
    }
    UNROLL for (int r = 1; r <= TILE_ROWS; ++r) {
        if (vectors == TILE_VECTORS && rows == r) tile_of(r, TILE_VECTORS, t, r);
    }
}

// The height of the next tile. Heights are even, since a short tile is slow: 7 rows become 4 and 3.
INLINE int tile_height(int rows_left) { return CEIL_DIV(rows_left, CEIL_DIV(rows_left, TILE_ROWS)); }
