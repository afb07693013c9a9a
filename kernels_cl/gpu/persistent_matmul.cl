{
    // A matmul whose left operand is in shared memory. Its weights are in registers and shared memory as far as
    // preload_weights.cl put them there, and the rest are read from global memory.
    enum { $sizes };
    enum { LEAD = THREAD_ROWS > 2 ? 0 : CHAINS };  // how many quads ahead the left operand is prefetched
    GLOBAL const Quad *const packed = $packed;
    const Quad *const in_registers = $in_registers;
    LOCAL const Quad *const in_shared = (LOCAL const Quad *)$in_shared + LOCAL_ID;
    LOCAL real *const results = $results;
    for (int first = 0; first < rows; first += THREAD_ROWS) {
        LOCAL const real *const left = $left + first * PITCH;
        DECLARE_SUMS;
        enum { FIRST_GLOBAL = REGISTER_QUADS + SHARED_QUADS };
        Quad fetched[THREAD_COLUMNS];  // a quad ahead
        UNROLL for (int c = 0; c < (FIRST_GLOBAL < QUADS ? THREAD_COLUMNS : 0); ++c) {
            fetched[c] = packed[(FIRST_GLOBAL * THREAD_COLUMNS + c) * GROUP];
        }
        Quad ring[LEAD + 1][THREAD_ROWS];
        UNROLL for (int q = 0; q < REGISTER_QUADS + LEAD; ++q) {
            if (q < REGISTER_QUADS) READ_LEFT(ring[q % (LEAD + 1)], left, q)
            if (q >= LEAD) {
                MULTIPLY_ADD(ring[(q + 1) % (LEAD + 1)], in_registers + (q - LEAD) * THREAD_COLUMNS)
            }
        }
        UNROLL_BY_2 for (int q = 0; q < SHARED_QUADS; ++q) {
            ACCUMULATE(left, REGISTER_QUADS + q, in_shared + q * THREAD_COLUMNS * GROUP, GROUP)
        }
        UNROLL_BY_2 for (int q = FIRST_GLOBAL; q < QUADS; ++q) {
            GLOBAL const Quad *const following = packed + MIN(q + 1, QUADS - 1) * THREAD_COLUMNS * GROUP;
            Quad current[THREAD_COLUMNS];
            UNROLL for (int c = 0; c < THREAD_COLUMNS; ++c) current[c] = fetched[c], fetched[c] = following[c * GROUP];
            ISSUE_LOADS;
            ACCUMULATE(left, q, current, 1)
        }
        STORE_SUMS(results, first)
    }
    REDUCE_SLICES(results)
}
