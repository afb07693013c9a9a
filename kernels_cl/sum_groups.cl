// y[g] = the sum of the rows of x in group g, in a fixed order and without atomics. A task is one vector of y.

KERNEL sum_groups(TASK_PARAMETERS, const int width,
                  GLOBAL const real *x, const int offset,  // (rows, width)
                  GLOBAL const int *starts,                // (groups + 1,), into members
                  GLOBAL const int *members,
                  GLOBAL real *y)                          // (groups, width)
{
    const int vectors = CEIL_DIV(width, LANES);
    FOR_EACH_TASK(task) {
        const int group = task / vectors, column = task % vectors * LANES, n = MIN(LANES, width - column);
        V total = K(0);
        for (int i = starts[group]; i < starts[group + 1]; ++i) {
            total += load(x + offset + members[i] * width + column, n);
        }
        store(total, y + group * width + column, n);
    }
}
