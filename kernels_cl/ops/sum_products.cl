// One pass of y = bias + the sum of a * b over three axes. Four others are kept, of which the last is dense.
// The host adds up the parts, which bounds a work-item's loop and keeps long sums accurate.
// A task is `span` columns of ROWS neighbouring rows, whose sums do not wait for each other.

// Rows past the last repeat it, to no effect.
#define ADD_RUN(n) \
    for (int term = 0; term < run; ++term, p += a_inner, q += b_inner) { \
        UNROLL for (int r = 0; r < ROWS; ++r) { \
            sums[r] += load(a + p + MIN(r, rows - 1) * a_row, n) * load(b + q + MIN(r, rows - 1) * b_row, n); \
        } \
    }

KERNEL sum_products(TASK_PARAMETERS, const int span, const int part_terms,
                    const int outer, const int middle, const int inner,                     // the summed axes
                    const int blocks, const int planes, const int height, const int width,  // the kept ones
                    GLOBAL const real *a, const int a_offset, const int a_outer, const int a_middle, const int a_inner,
                    const int a_block, const int a_plane, const int a_row,
                    GLOBAL const real *b, const int b_offset, const int b_outer, const int b_middle, const int b_inner,
                    const int b_block, const int b_plane, const int b_row,
                    GLOBAL const real *bias, const int bias_offset, const int has_bias,     // (width,)
                    GLOBAL real *y)                                                         // (parts, the kept axes)
{
    const int spans = CEIL_DIV(width, span), bands = CEIL_DIV(height, ROWS);
    FOR_EACH_TASK(task) {
        const int begin = task % spans * span, row = task / spans % bands * ROWS, matrix = task / spans / bands;
        const int plane = matrix % planes, block = matrix / planes % blocks, part = matrix / planes / blocks;
        const int end = MIN(begin + span, width), rows = MIN(ROWS, height - row);
        const int a_first = a_offset + block * a_block + plane * a_plane + row * a_row;
        const int b_first = b_offset + block * b_block + plane * b_plane + row * b_row;
        const int before = part * part_terms, terms = MIN(part_terms, outer * middle * inner - before);
        const int first_i = before / inner / middle, first_j = before / inner % middle, first_k = before % inner;

        for (int column = begin; column < end; column += LANES) {
            const int n = MIN(LANES, end - column);
            V sums[ROWS];
            UNROLL for (int r = 0; r < ROWS; ++r) {
                sums[r] = has_bias && !part ? load(bias + bias_offset + column, n) : K(0);
            }
            for (int left = terms, i = first_i, j = first_j, k = first_k; left > 0; k = 0) {
                const int run = MIN(left, inner - k);
                int p = a_first + column + i * a_outer + j * a_middle + k * a_inner;
                int q = b_first + column + i * b_outer + j * b_middle + k * b_inner;
                if (n == LANES) ADD_RUN(LANES) else ADD_RUN(n)
                left -= run;
                if (++j == middle) j = 0, ++i;
            }
            GLOBAL real *const out = y + (matrix * height + row) * width + column;
            UNROLL for (int r = 0; r < ROWS; ++r) if (r < rows) store(sums[r], out + r * width, n);
        }
    }
}
