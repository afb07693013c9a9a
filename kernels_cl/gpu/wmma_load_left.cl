{
    // Rounds a tile's rows of a left operand into `left_tile`, with zeros to the end of their last fragment. A thread
    // issues the loads for IN_FLIGHT quads of words before it waits for any. Past the end it repeats the last quad.
    enum { $sizes };
    GLOBAL const real *const from = $left;
    const int left_stride = $left_stride;
    const unsigned int quads = rows * ROW_QUADS;
    for (unsigned int first = LOCAL_ID; first < quads; first += IN_FLIGHT * GROUP) {
        Quad loaded[IN_FLIGHT][WORD_VALUES];
        UNROLL for (int b = 0; b < IN_FLIGHT; ++b) {
            const unsigned int i = MIN(first + b * GROUP, quads - 1);
            UNROLL for (int j = 0; j < WORD_VALUES; ++j) {
                const int k = 4 * (i % ROW_QUADS * WORD_VALUES + j), inside = LEFT_WIDTH == 4 * WORD_VALUES * ROW_QUADS;
                READ_QUAD(loaded[b][j], GLOBAL, from + i / ROW_QUADS * left_stride, k, LEFT_WIDTH, LEFT_ALIGNED, inside)
            }
        }
        UNROLL for (int b = 0; b < IN_FLIGHT; ++b) {
            const unsigned int i = MIN(first + b * GROUP, quads - 1);
            const Quad low = loaded[b][0], high = loaded[b][WORD_VALUES - 1];
            const real values[8] = {low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w};
            *(LOCAL Quad *)(left_tile + LEFT_WORD(i / ROW_QUADS, i % ROW_QUADS * 4)) = {
                word_of(values), word_of(values + WORD_VALUES),
                word_of(values + 2 * WORD_VALUES), word_of(values + 3 * WORD_VALUES)
            };
        }
    }
    SYNC_LOCAL;
}
