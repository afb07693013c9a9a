// Rounds a product's weights, and lays them out as the items of gpu/wmma_multiply.cl hold them. A group is one warp,
// which loads one fragment as the card wants it, and writes down what each item then has.

KERNEL gpu_wmma_pack(GLOBAL const real *weight, const int offset, const int term_stride, const int column_stride,
                     const int depth, const int gates, const int units,
                     const int own,        // units to a member
                     const int warps, const int across, const int slices, const int item_columns, const int quads,
                     GLOBAL Quad *packed)  // (members, quads, item_columns, warps, WARP)
{
    SHARED __align__(32) real words[FRAGMENT_LINES * FRAGMENT_WORDS];
    const int warp = GROUP_ID % warps, line = GROUP_ID / warps, slice = warp / across;
    const int quad = line / item_columns % quads, member = line / item_columns / quads;
    const int first_column = (line % item_columns * across + warp % across) * FRAGMENT_LINES;
    const int first_word = (quad * slices + slice) * FRAGMENT_WORDS;
    for (int i = LOCAL_ID; i < FRAGMENT_LINES * FRAGMENT_WORDS; i += WARP) {
        const int column = first_column + i / FRAGMENT_WORDS, gate = column / own, unit = member * own + column % own;
        real terms[WORD_TERMS];
        UNROLL for (int k = 0; k < WORD_TERMS; ++k) {
            const int term = (first_word + i % FRAGMENT_WORDS) * WORD_TERMS + k;
            const int exists = slice < slices && term < depth && gate < gates && unit < units;
            terms[k] = exists ? weight[offset + term * term_stride + (gate * units + unit) * column_stride] : 0;
        }
        words[i] = word_of(terms);
    }
    SYNC_LOCAL;
    packed[ITEM] = load_right(words, FRAGMENT_WORDS);
}
