// How contraction.cl keeps its tiles in shared memory and multiplies them, at full precision. A thread has every SIDE-th
// row and column of the result.

#define PITCH (TILE + 1)
#define DECLARE_TILES SHARED real a_tile[TILE_DEPTH * PITCH], b_tile[TILE_DEPTH * PITCH]

// Copies TILE_DEPTH x TILE of an operand into shared memory, with zeros past `depth`. Neighbouring threads follow
// the dimension along which the operand is dense.
INLINE void gather_tile(LOCAL real *tile, GLOBAL const real *from, LOCAL const int *down, LOCAL const int *across,
                        const int depth, const int along_inner)
{
    UNROLL_IF_ROOMY for (int first = 0; first < TILE_DEPTH * TILE; first += GROUP) {
        const int i = MIN(first + LOCAL_ID, TILE_DEPTH * TILE - 1);
        const int k = along_inner ? i % TILE_DEPTH : i / TILE, j = along_inner ? i / TILE_DEPTH : i % TILE;
        const real value = from[down[k] + across[j]];
        if (i == first + LOCAL_ID) tile[k * PITCH + j] = k < depth ? value : 0;
    }
}

#define DECLARE_SUMS \
    real sum[THREAD_SIDE][THREAD_SIDE]; \
    UNROLL for (int r = 0; r < THREAD_SIDE; ++r) UNROLL for (int j = 0; j < THREAD_SIDE; ++j) sum[r][j] = 0

#define MULTIPLY_TILES \
    for (int i = 0; i < TILE_DEPTH; ++i) { \
        real b_values[THREAD_SIDE]; \
        UNROLL for (int j = 0; j < THREAD_SIDE; ++j) b_values[j] = b_tile[i * PITCH + j * SIDE + x]; \
        UNROLL for (int r = 0; r < THREAD_SIDE; ++r) { \
            const real a_value = a_tile[i * PITCH + r * SIDE + y]; \
            UNROLL for (int j = 0; j < THREAD_SIDE; ++j) sum[r][j] += a_value * b_values[j]; \
        } \
    }

#define FINISH_SUMS
#define SUM(r, j) sum[r][j]
