// Copies SLAB terms by `width` columns of a factor into local memory, with zeros past its `terms` and `columns`.
//
// Neighbouring work-items follow the factor's short stride, so the loads coalesce whichever way it is laid out.
// An odd `pitch` keeps the stores off each other's banks.

INLINE void load_slab(LOCAL real *slab, const int pitch, const int width,
                      GLOBAL const real *from, const int term_stride, const int column_stride,
                      const int terms, const int columns)
{
    UNROLL_IF_ROOMY for (int first = 0; first < SLAB * width; first += GROUP) {
        const int i = MIN(first + LOCAL_ID, SLAB * width - 1);
        const int term = term_stride == 1 ? i % SLAB : i / width, column = term_stride == 1 ? i / SLAB : i % width;
        // Some drivers execute a guarded load, so the address is clamped instead.
        const real value = from[MIN(term, terms - 1) * term_stride + MIN(column, columns - 1) * column_stride];
        const int mine = SLAB * width % GROUP == 0 || i == first + LOCAL_ID;  // mostly a constant, and so no branch
        if (mine) slab[term * pitch + column] = term < terms && column < columns ? value : 0;
    }
}
