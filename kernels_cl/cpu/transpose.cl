// Copies matrices whose columns are dense into ones whose rows are, LANES x LANES at a time, in registers.
// A task is a band of LANES rows, for `span` columns.

KERNEL cpu_transpose(TASK_PARAMETERS, const int span,
                     const int middle, const int rows, const int columns,  // both are (outer, middle, rows, columns)
                     GLOBAL const real *x, const int x_offset,
                     const int x_outer, const int x_middle, const int x_column,
                     GLOBAL real *y, const int y_offset, const int y_outer, const int y_middle, const int y_row)
{
    const int bands = CEIL_DIV(rows, LANES), spans = CEIL_DIV(columns, span);
    FOR_EACH_TASK(task) {
        const int row = task % bands * LANES, begin = task / bands % spans * span, matrix = task / bands / spans;
        const int height = MIN(LANES, rows - row), end = MIN(begin + span, columns);
        GLOBAL const real *from = x + x_offset + matrix / middle * x_outer + matrix % middle * x_middle + row;
        GLOBAL real *to = y + y_offset + matrix / middle * y_outer + matrix % middle * y_middle + row * y_row;
        for (int column = begin; column < end; column += LANES) {
            const int width = MIN(LANES, end - column);
            V block[LANES];
            UNROLL for (int i = 0; i < LANES; ++i) {
                block[i] = load(from + (column + MIN(i, width - 1)) * x_column, height);
            }
            transpose(block);
            UNROLL for (int i = 0; i < LANES; ++i) {
                if (i < height) store(block[i], to + i * y_row + column, width);
            }
        }
    }
}
