{
    // A product of gpu/per_step.cl, in slabs of DEPTH terms. While one slab is multiplied, the next is on its way to
    // registers. The weights stay there, and the left factor moves on to the other half of `work`.
    enum { $sizes };
    enum { SLABS = QUADS / SLAB_QUADS, LEFT_QUADS = ROWS * DEPTH / 4, FETCHES = CEIL_DIV(LEFT_QUADS, GROUP) };
    GLOBAL const Quad *const packed = $packed;
    GLOBAL const real *const from = $left;
    LOCAL real *const results = $results;
    Quad weights[SLAB_QUADS * ITEM_COLUMNS], next_weights[SLAB_QUADS * ITEM_COLUMNS], next_left[FETCHES], zero;
    zero.x = zero.y = zero.z = zero.w = 0;  // left unset, these would hold registers through all the other stages
    UNROLL for (int i = 0; i < SLAB_QUADS * ITEM_COLUMNS; ++i) weights[i] = next_weights[i] = zero;
    UNROLL for (int i = 0; i < FETCHES; ++i) next_left[i] = zero;
    DECLARE_SUMS;
    ROLLED for (int slab = -1; slab < SLABS; ++slab) {
        const int next = MIN(slab + 1, SLABS - 1);
        if (slab + 1 < SLABS) {
            UNROLL for (int i = 0; i < FETCHES; ++i) {
                const int place = 4 * (i * GROUP + LOCAL_ID), term = next * DEPTH + place % DEPTH;
                GLOBAL const real *const row = from + MIN(place / DEPTH, rows - 1) * STRIDE;
                READ_QUAD(next_left[i], GLOBAL, row, term, TERMS, FROM_ALIGNED, TERMS % DEPTH == 0)
            }
            UNROLL for (int i = 0; i < SLAB_QUADS * ITEM_COLUMNS; ++i) {
                next_weights[i] = packed[(next * SLAB_QUADS * ITEM_COLUMNS + i) * GROUP];
            }
        }
        if (slab >= 0) {
            UNROLL for (int q = 0; q < SLAB_QUADS; ++q) {
                ACCUMULATE(work + (slab & 1) * ROWS * DEPTH, q, weights + q * ITEM_COLUMNS, 1)
            }
        }
        if (slab + 1 < SLABS) {
            LOCAL Quad *const other_half = (LOCAL Quad *)work + (next & 1) * LEFT_QUADS;
            UNROLL for (int i = 0; i < FETCHES; ++i) {
                if (i * GROUP + LOCAL_ID < LEFT_QUADS) other_half[i * GROUP + LOCAL_ID] = next_left[i];
            }
            UNROLL for (int i = 0; i < SLAB_QUADS * ITEM_COLUMNS; ++i) weights[i] = next_weights[i];
        }
        SYNC_LOCAL;
    }
    HAND_IN(results, 0)
    MEET(results)
}
