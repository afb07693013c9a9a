{
    // Copies a tile's rows of a left factor to `staged`. An item issues BATCH loads before it waits for any.
    // Past the end it copies the last quad again, which costs less than a branch.
    enum { $sizes };
    GLOBAL const real *const from = $left;
    const unsigned int quads = rows * ROW_QUADS;
    for (unsigned int first = LOCAL_ID; first < quads; first += BATCH * GROUP) {
        Quad batch[BATCH];
        UNROLL for (int b = 0; b < BATCH; ++b) {
            const unsigned int i = MIN(first + b * GROUP, quads - 1), gap = i / ROW_QUADS * (STRIDE - 4 * ROW_QUADS);
            if (FROM_ALIGNED) {
                batch[b] = *(GLOBAL const Quad *)(from + (4 * i + gap));
            } else {
                READ_QUAD(batch[b], GLOBAL, from + i / ROW_QUADS * STRIDE, i % ROW_QUADS * 4, TERMS, 0, 0)
            }
        }
        UNROLL for (int b = 0; b < BATCH; ++b) ((LOCAL Quad *)staged)[MIN(first + b * GROUP, quads - 1)] = batch[b];
    }
    SYNC_LOCAL;
}
