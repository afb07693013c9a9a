// A contraction that sums over its batch, from `first` to `end`. Each team of `parts` threads takes a range of that,
// `block` at a time, and has a result of its own. A launch that does not start at 0 adds to it.

KERNEL cpu_contract(const int parts, const int first, const int end, const int block,
                    GLOBAL const int *table,
                    GLOBAL const real *left, const int left_offset, GLOBAL const real *right, const int right_offset,
                    GLOBAL real *results, const int size,          // (teams, size)
                    GLOBAL real *scratch, const int scratch_size)  // (threads, scratch_size)
{
    const int team = ITEM / parts, teams = ITEMS / parts;
    const int top = first + (long)(end - first) * team / teams, bottom = first + (long)(end - first) * (team + 1) / teams;
    for (int i = top; i < bottom; i += block) {
        contract(table, MIN(block, bottom - i),
                 left + left_offset + i * table[BATCH_STRIDES + LEFT],
                 right + right_offset + i * table[BATCH_STRIDES + RIGHT], 0,
                 results + team * size, first || i > top, ITEM % parts, parts, scratch + ITEM * scratch_size);
    }
}
