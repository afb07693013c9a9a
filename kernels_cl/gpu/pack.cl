// Lays a product's weights out in the order in which a time loop's items read them. gpu/loop.cl describes it.

KERNEL gpu_pack(TASK_PARAMETERS,  // a task is one element of `packed`
                GLOBAL const real *weight, const int offset, const int term_stride, const int column_stride,
                const int depth, const int gates, const int units,
                const int own,  // units to a member
                const int items, const int across, const int slices, const int item_columns, const int quads,
                GLOBAL real *packed)  // (members, quads, item_columns, items, 4)
{
    FOR_EACH_TASK(task) {
        const int item = task / 4 % items, line = task / 4 / items;
        const int quad = line / item_columns % quads, member = line / item_columns / quads;
        const int slice = item / across, term = (quad * slices + slice) * 4 + task % 4;
        const int column = line % item_columns * across + item % across;
        const int gate = column / own, unit = member * own + column % own;
        const int exists = slice < slices && term < depth && gate < gates && unit < units;
        const real value = weight[offset + (exists ? term * term_stride + (gate * units + unit) * column_stride : 0)];
        packed[task] = exists ? value : 0;
    }
}
