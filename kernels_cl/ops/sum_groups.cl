// y[g] = the sum of the rows of x in group g, in a fixed order and without atomics. A task is one vector of y.
//
// The sorted rows are cut into blocks. A first launch sums those that lie within one group, and the second adds
// each such sum as one term. So however large a group is, no loop is long, and no sum loses many digits.

KERNEL sum_groups(TASK_PARAMETERS, const int width,
                  GLOBAL const real *x, const int offset,  // (count, width)
                  GLOBAL const int *keys,                  // (count,): each row's group
                  GLOBAL const int *starts,                // (groups + 1,), into `order`
                  GLOBAL const int *order,
                  const int block,                         // rows in a block
                  const int of_blocks,                     // this is the first launch, and y is `blocks`
                  GLOBAL const real *blocks,               // (count / block, width)
                  GLOBAL real *y)                          // (groups, width)
{
    const int vectors = CEIL_DIV(width, LANES);
    FOR_EACH_TASK(task) {
        const int row = task / vectors, column = task % vectors * LANES, n = MIN(LANES, width - column);
        int i = of_blocks ? row * block : 0, end = i + block;
        if (!of_blocks) {
            i = starts[row];
            end = starts[row + 1];
        } else if (keys[order[i]] != keys[order[end - 1]]) {
            continue;
        }
        // The whole blocks run from `first` to `last`. Most groups have none.
        int first = end, last = end;
        if (!of_blocks && end - i >= block) {
            first = (i + block - 1) / block * block;
            last = end / block * block;
        }
        V total = K(0);
        for (; i < first; ++i) total += load(x + offset + order[i] * width + column, n);
        for (; i < last; i += block) total += load(blocks + i / block * width + column, n);
        for (; i < end; ++i) total += load(x + offset + order[i] * width + column, n);
        store(total, y + row * width + column, n);
    }
}
