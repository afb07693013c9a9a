{
    // persistent_matmul.cl on tensor cores, with a warp in place of each thread. The warps form SLICES slices of
    // SLICE_WIDTH. Each has THREAD_COLUMNS tiles of 16 columns, and every SLICES-th of the FRAGMENTS along the inner
    // dimension. Rows do not mix, so whatever a fragment holds past the live rows does no harm.
    enum { $sizes };
    GLOBAL const Quad *const packed = $packed;
    const Quad *const in_registers = $in_registers;
    LOCAL const Quad *const in_shared = (LOCAL const Quad *)$in_shared + LOCAL_ID;
    LOCAL real *const results = $results;
    const int slice = LOCAL_ID / WARP / SLICE_WIDTH, slice_warp = LOCAL_ID / WARP % SLICE_WIDTH;
    if (slice < SLICES) {
        Sums sums[THREAD_COLUMNS] = {};
        UNROLL for (int q = 0; q < REGISTER_QUADS; ++q) {
            ADD_FRAGMENT(q, in_registers + q * THREAD_COLUMNS, 1)
        }
        UNROLL_BY_2 for (int q = 0; q < SHARED_QUADS; ++q) {
            ADD_FRAGMENT(REGISTER_QUADS + q, in_shared + q * THREAD_COLUMNS * GROUP, GROUP)
        }
        UNROLL_BY_2 for (int q = REGISTER_QUADS + SHARED_QUADS; q < QUADS; ++q) {
            ADD_FRAGMENT(q, packed + q * THREAD_COLUMNS * GROUP, GROUP)
        }
        UNROLL for (int c = 0; c < THREAD_COLUMNS; ++c) {
            store_sums(sums[c], scratch + (slice * SUM_PITCH + c * SLICE_WIDTH + slice_warp) * FRAGMENT_LINES,
                       SUM_PITCH);
        }
    }
    SYNC_LOCAL;
    for (int i = LOCAL_ID; i < rows * COLUMNS; i += GROUP) {
        LOCAL const real *const partial = scratch + (i / COLUMNS * SUM_PITCH + i % COLUMNS);
        real total = 0;
        UNROLL for (int j = 0; j < SLICES; ++j) total += partial[j * FRAGMENT_LINES * SUM_PITCH];
        results[i] = total;
    }
    SYNC_LOCAL;
}
