// Rounds a matmul's weights, and lays them out as the threads of wmma_matmul.cl hold them. A block is one warp. It
// loads one fragment with wmma, whose layout is opaque, and each thread writes out the registers that it received.

KERNEL gpu_wmma_pack(GLOBAL const real *weight, const int offset, const int k_stride, const int column_stride,
                     const int depth, const int gates, const int units, const int block_units,
                     const int warps, const int slice_width, const int slices, const int thread_columns,
                     const int quads,
                     GLOBAL Quad *packed)  // (blocks, quads, thread_columns, warps, WARP)
{
    SHARED __align__(32) real words[FRAGMENT_LINES * FRAGMENT_WORDS];
    const int warp = GROUP_ID % warps, line = GROUP_ID / warps, slice = warp / slice_width;
    const int quad = line / thread_columns % quads, block = line / thread_columns / quads;
    const int first_column = (line % thread_columns * slice_width + warp % slice_width) * FRAGMENT_LINES;
    const int first_word = (quad * slices + slice) * FRAGMENT_WORDS;
    for (int i = LOCAL_ID; i < FRAGMENT_LINES * FRAGMENT_WORDS; i += WARP) {
        const int column = first_column + i / FRAGMENT_WORDS;
        const int gate = column / block_units, unit = block * block_units + column % block_units;
        real values[WORD_VALUES];
        UNROLL for (int j = 0; j < WORD_VALUES; ++j) {
            const int k = (first_word + i % FRAGMENT_WORDS) * WORD_VALUES + j;
            const int exists = slice < slices && k < depth && gate < gates && unit < units;
            values[j] = exists ? weight[offset + k * k_stride + (gate * units + unit) * column_stride] : 0;
        }
        words[i] = word_of(values);
    }
    SYNC_LOCAL;
    packed[ITEM] = load_right(words, FRAGMENT_WORDS);
}
