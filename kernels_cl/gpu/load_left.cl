{
    // Copies a tile's rows of a left operand to `left_tile`, in shared memory. A thread issues IN_FLIGHT loads before
    // it waits for any. Past the end it copies the last quad again, which costs less than a branch.
    enum { $sizes };
    GLOBAL const real *const from = $left;
    const int left_stride = $left_stride;
    const unsigned int quads = rows * ROW_QUADS;
    for (unsigned int first = LOCAL_ID; first < quads; first += IN_FLIGHT * GROUP) {
        Quad loaded[IN_FLIGHT];
        UNROLL for (int b = 0; b < IN_FLIGHT; ++b) {
            const unsigned int i = MIN(first + b * GROUP, quads - 1);
            const unsigned int gap = i / ROW_QUADS * (left_stride - 4 * ROW_QUADS);
            if (LEFT_ALIGNED) {
                loaded[b] = *(GLOBAL const Quad *)(from + (4 * i + gap));
            } else {
                READ_QUAD(loaded[b], GLOBAL, from + i / ROW_QUADS * left_stride, i % ROW_QUADS * 4, LEFT_WIDTH, 0, 0)
            }
        }
        UNROLL for (int b = 0; b < IN_FLIGHT; ++b) {
            ((LOCAL Quad *)left_tile)[MIN(first + b * GROUP, quads - 1)] = loaded[b];
        }
    }
    SYNC_LOCAL;
}
