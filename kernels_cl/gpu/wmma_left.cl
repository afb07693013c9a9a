{
    // Rounds a tile's rows of a left factor into `staged`, with zeros to the end of their last fragment. An item issues
    // the loads for BATCH quads of words before it waits for any. Past the end it makes the last quad again.
    enum { $sizes };
    GLOBAL const real *const from = $left;
    const unsigned int quads = rows * ROW_QUADS;
    for (unsigned int first = LOCAL_ID; first < quads; first += BATCH * GROUP) {
        Quad batch[BATCH][WORD_TERMS];
        UNROLL for (int b = 0; b < BATCH; ++b) {
            const unsigned int i = MIN(first + b * GROUP, quads - 1);
            UNROLL for (int k = 0; k < WORD_TERMS; ++k) {
                const int term = 4 * (i % ROW_QUADS * WORD_TERMS + k), inside = TERMS == 4 * WORD_TERMS * ROW_QUADS;
                READ_QUAD(batch[b][k], GLOBAL, from + i / ROW_QUADS * STRIDE, term, TERMS, FROM_ALIGNED, inside)
            }
        }
        UNROLL for (int b = 0; b < BATCH; ++b) {
            const unsigned int i = MIN(first + b * GROUP, quads - 1);
            const Quad low = batch[b][0], high = batch[b][WORD_TERMS - 1];
            const real terms[8] = {low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w};
            *(LOCAL Quad *)(staged + STAGED_WORD(i / ROW_QUADS, i % ROW_QUADS * 4)) = {
                word_of(terms), word_of(terms + WORD_TERMS),
                word_of(terms + 2 * WORD_TERMS), word_of(terms + 3 * WORD_TERMS)
            };
        }
    }
    SYNC_LOCAL;
}
