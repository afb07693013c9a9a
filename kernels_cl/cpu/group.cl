// A counting sort of the positions in an index, by one work-item. A key is from -1 to groups - 1.

KERNEL cpu_group(const int count, const int groups,
                 GLOBAL const int *keys,  // (count,)
                 GLOBAL int *starts,      // (groups + 1,), into `order`
                 GLOBAL int *order)       // (count,)
{
    // starts[g] is first the size of the group before g, then where that group has got to, and so at last its end.
    for (int g = 0; g <= groups; ++g) starts[g] = 0;
    for (int i = 0; i < count; ++i) ++starts[keys[i] + 1];
    for (int g = 0, before = 0; g <= groups; ++g) {
        const int size = starts[g];
        starts[g] = before;
        before += size;
    }
    for (int i = 0; i < count; ++i) order[starts[keys[i] + 1]++] = i;
}
