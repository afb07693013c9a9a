{
    // A product whose left factor is in local memory. Its weights are where gpu/keep.cl put them, or else streamed.
    enum { $sizes };
    enum { LEAD = PASS_ROWS > 2 ? 0 : CHAINS };  // quads by which the left factor is read before it is needed
    GLOBAL const Quad *const packed = $packed;
    const Quad *const held = $held;
    LOCAL const Quad *const kept = (LOCAL const Quad *)$kept + LOCAL_ID;
    LOCAL real *const results = $results;
    for (int first = 0; first < rows; first += PASS_ROWS) {
        LOCAL const real *const left = $left + first * PITCH;
        DECLARE_SUMS;
        Quad ahead[LEAD + 1][PASS_ROWS];
        UNROLL for (int q = 0; q < IN_REGISTERS + LEAD; ++q) {
            if (q < IN_REGISTERS) READ_FACTORS(ahead[q % (LEAD + 1)], left, q)
            if (q >= LEAD) {
                MULTIPLY(ahead[(q + 1) % (LEAD + 1)], held + (q - LEAD) * ITEM_COLUMNS)
            }
        }
        UNROLL_BY_2 for (int q = 0; q < IN_LOCAL; ++q) {
            ACCUMULATE(left, IN_REGISTERS + q, kept + q * ITEM_COLUMNS * GROUP, GROUP)
        }
        UNROLL_BY_2 for (int q = IN_REGISTERS + IN_LOCAL; q < QUADS; ++q) {
            ACCUMULATE(left, q, packed + q * ITEM_COLUMNS * GROUP, GROUP)
        }
        HAND_IN(results, first)
    }
    MEET(results)
}
