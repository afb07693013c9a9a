// Turns ids into the numbers of rows that exist, or -1. A task is one id. See backends/runtime/ids.py.

KERNEL locate(TASK_PARAMETERS,
              GLOBAL const real *ids, const int offset, const int stride,
              const int masked, GLOBAL const uchar *live, const int live_offset, const int live_stride,
              const int size, const int low,
              const int ignores, const real ignored,
              const int rule, GLOBAL long *fault,  // rule, size, low, id
              GLOBAL int *rows)
{
    FOR_EACH_TASK(task) {
        const real id = ids[offset + task * stride];
        const int counts = (!masked || live[live_offset + task * live_stride]) && !(ignores && id == ignored);
        const int exists = id >= low && id < size;
        rows[task] = counts && exists ? (int)id + (id < 0 ? size : 0) : -1;
        // Work-items that race here differ only in their id, and any of those will do.
        if (counts && !exists && !fault[0]) {
            fault[0] = rule;
            fault[1] = size;
            fault[2] = low;
            fault[3] = id;
        }
    }
}
