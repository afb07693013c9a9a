// y[r] = x[r][index[r]], or zeros where the index is -1. A task is `span` columns of one row.

KERNEL take(TASK_PARAMETERS, const int span, const int width,
            GLOBAL const real *x, const index_t offset,
            const index_t matrix_stride,  // 0 where there is one matrix for all
            const index_t row_stride, const index_t column_stride,
            GLOBAL const int *index,  // (rows,)
            GLOBAL real *y)           // (rows, width)
{
    const int spans = CEIL_DIV(width, span);
    FOR_EACH_TASK(task) {
        const int row = task / spans, begin = task % spans * span, count = MIN(span, width - begin);
        // Some drivers execute a guarded load, so even the unused address is a valid one.
        GLOBAL const real *from = x + offset + row * matrix_stride + MAX(index[row], 0) * row_stride;
        from += begin * column_stride;
        GLOBAL real *to = y + row * width + begin;
        for (int i = 0; i < count; i += LANES) {
            const int n = MIN(LANES, count - i);
            store(index[row] < 0 ? K(0) : load_strided(from + i * column_stride, column_stride, n), to + i, n);
        }
    }
}
