// Lays a matmul's weights out in the order in which a time loop's threads read them. loop.cl describes the layout.

KERNEL gpu_pack(TASK_PARAMETERS,  // a task is one element of `packed`
                GLOBAL const real *weight, const int offset, const int k_stride, const int column_stride,
                const int depth, const int gates, const int units, const int block_units,
                const int threads, const int slice_width, const int slices, const int thread_columns, const int quads,
                GLOBAL real *packed)  // (blocks, quads, thread_columns, threads, 4)
{
    FOR_EACH_TASK(task) {
        const int thread = task / 4 % threads, line = task / 4 / threads;
        const int quad = line / thread_columns % quads, block = line / thread_columns / quads;
        const int slice = thread / slice_width, k = (quad * slices + slice) * 4 + task % 4;
        const int column = line % thread_columns * slice_width + thread % slice_width;
        const int gate = column / block_units, unit = block * block_units + column % block_units;
        const int exists = slice < slices && k < depth && gate < gates && unit < units;
        const real value = weight[offset + (exists ? k * k_stride + (gate * units + unit) * column_stride : 0)];
        packed[task] = exists ? value : 0;
    }
}
