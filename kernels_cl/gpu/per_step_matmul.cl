{
    // A matmul of per_step.cl, double-buffered over k-tiles of DEPTH. While one k-tile is multiplied, the next is
    // prefetched into registers. The weights stay there, and the left operand moves to the other half of `scratch`.
    enum { $sizes };
    enum { K_TILES = QUADS / K_TILE_QUADS, LEFT_QUADS = ROWS * DEPTH / 4, FETCHES = CEIL_DIV(LEFT_QUADS, GROUP) };
    GLOBAL const Quad *const packed = $packed;
    GLOBAL const real *const from = $left;
    const int left_stride = $left_stride;
    LOCAL real *const results = $results;
    Quad weights[K_TILE_QUADS * THREAD_COLUMNS], next_weights[K_TILE_QUADS * THREAD_COLUMNS], next_left[FETCHES], zero;
    zero.x = zero.y = zero.z = zero.w = 0;  // left uninitialised, the arrays would hold registers in all other stages
    UNROLL for (int i = 0; i < K_TILE_QUADS * THREAD_COLUMNS; ++i) weights[i] = next_weights[i] = zero;
    UNROLL for (int i = 0; i < FETCHES; ++i) next_left[i] = zero;
    DECLARE_SUMS;
    NO_UNROLL for (int k_tile = -1; k_tile < K_TILES; ++k_tile) {
        const int next = MIN(k_tile + 1, K_TILES - 1);
        if (k_tile + 1 < K_TILES) {
            UNROLL for (int i = 0; i < FETCHES; ++i) {
                const int index = 4 * (i * GROUP + LOCAL_ID), k = next * DEPTH + index % DEPTH;
                GLOBAL const real *const row = from + MIN(index / DEPTH, rows - 1) * left_stride;
                READ_QUAD(next_left[i], GLOBAL, row, k, LEFT_WIDTH, LEFT_ALIGNED, LEFT_WIDTH % DEPTH == 0)
            }
            UNROLL for (int i = 0; i < K_TILE_QUADS * THREAD_COLUMNS; ++i) {
                next_weights[i] = packed[(next * K_TILE_QUADS * THREAD_COLUMNS + i) * GROUP];
            }
        }
        if (k_tile >= 0) {
            UNROLL for (int q = 0; q < K_TILE_QUADS; ++q) {
                ACCUMULATE(scratch + (k_tile & 1) * ROWS * DEPTH, q, weights + q * THREAD_COLUMNS, 1)
            }
        }
        if (k_tile + 1 < K_TILES) {
            LOCAL Quad *const other_half = (LOCAL Quad *)scratch + (next & 1) * LEFT_QUADS;
            UNROLL for (int i = 0; i < FETCHES; ++i) {
                if (i * GROUP + LOCAL_ID < LEFT_QUADS) other_half[i * GROUP + LOCAL_ID] = next_left[i];
            }
            UNROLL for (int i = 0; i < K_TILE_QUADS * THREAD_COLUMNS; ++i) weights[i] = next_weights[i];
        }
        SYNC_LOCAL;
    }
    STORE_SUMS(results, 0)
    REDUCE_SLICES(results)
}
