{
    // A product on tensor cores. It is gpu/multiply.cl with a warp for an item: the warps form SLICES lines of ACROSS,
    // and each has ITEM_COLUMNS runs of 16 columns, and every SLICES-th of the FRAGMENTS along the depth.
    // Rows do not mix, so whatever lies in a fragment past the live rows does no harm.
    enum { $sizes };
    GLOBAL const Quad *const packed = $packed;
    const Quad *const held = $held;
    LOCAL const Quad *const kept = (LOCAL const Quad *)$kept + LOCAL_ID;
    LOCAL real *const results = $results;
    const int slice = LOCAL_ID / WARP / ACROSS, place = LOCAL_ID / WARP % ACROSS;
    if (slice < SLICES) {
        Sums sums[ITEM_COLUMNS] = {};
        UNROLL for (int q = 0; q < IN_REGISTERS; ++q) {
            ADD_FRAGMENT(q, held + q * ITEM_COLUMNS, 1)
        }
        UNROLL_BY_2 for (int q = 0; q < IN_LOCAL; ++q) {
            ADD_FRAGMENT(IN_REGISTERS + q, kept + q * ITEM_COLUMNS * GROUP, GROUP)
        }
        UNROLL_BY_2 for (int q = IN_REGISTERS + IN_LOCAL; q < QUADS; ++q) {
            ADD_FRAGMENT(q, packed + q * ITEM_COLUMNS * GROUP, GROUP)
        }
        UNROLL for (int c = 0; c < ITEM_COLUMNS; ++c) {
            store_sums(sums[c], work + (slice * SUM_PITCH + c * ACROSS + place) * FRAGMENT_LINES, SUM_PITCH);
        }
    }
    SYNC_LOCAL;
    for (int i = LOCAL_ID; i < rows * COLUMNS; i += GROUP) {
        LOCAL const real *const partial = work + (i / COLUMNS * SUM_PITCH + i % COLUMNS);
        real total = 0;
        UNROLL for (int k = 0; k < SLICES; ++k) total += partial[k * FRAGMENT_LINES * SUM_PITCH];
        results[i] = total;
    }
    SYNC_LOCAL;
}
