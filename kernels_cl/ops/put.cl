// x[index[r]] = y[r], unless the index is -1, or a later row has the same one. A row is `lines` lines of `width`
// elements, and a task is `span` elements of one line.

KERNEL put(TASK_PARAMETERS, const int span, const int lines, const int width,
           GLOBAL real *x, const index_t offset,
           const index_t row_stride, const index_t line_stride, const index_t column_stride,
           GLOBAL const int *index,   // (rows,)
           GLOBAL const int *starts,  // (rows of x + 1,): where each row's group starts in `order`
           GLOBAL const int *order,   // (rows,)
           GLOBAL const real *y)      // (rows, lines, width)
{
    const int spans = CEIL_DIV(width, span);
    FOR_EACH_TASK(task) {
        const int row = task / spans / lines, line = task / spans % lines, begin = task % spans * span;
        const int target = MAX(index[row], 0), last = order[MAX(starts[target + 1] - 1, 0)];
        const int count = index[row] >= 0 && last == row ? MIN(span, width - begin) : 0;
        GLOBAL const real *from = y + (row * lines + line) * width + begin;
        GLOBAL real *to = x + offset + target * row_stride + line * line_stride + begin * column_stride;
        for (int i = 0; i < count; i++) to[i * column_stride] = from[i];
    }
}
