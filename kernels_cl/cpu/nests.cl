// What the nests of a loop on a CPU share: see cpu/nest.cl.

// Vector v of row r of a tile, which has n elements.
#define ELEMENTS(v) (RAGGED ? MIN(LANES, end_unit - unit - (v) * LANES) : LANES)
#define FOR_EACH_ROW UNROLL for (int r = 0; r < TILE; ++r) if (!r || r < height)
#define FOR_EACH_VECTOR FOR_EACH_ROW UNROLL for (int v = 0; v < BLOCK; ++v) for (int n = ELEMENTS(v); n > 0; n = 0)
#define SUMS(name, start) \
    V name[TILE][BLOCK]; \
    UNROLL for (int r = 0; r < TILE; ++r) UNROLL for (int v = 0; v < BLOCK; ++v) name[r][v] = start

// This thread's part of the indices from `first` to `end`, in whole grains.
#define SHARE(first, end, grain) { \
    const long grains = CEIL_DIV(end - first, grain); \
    end = MIN(end, first + grains * (part + 1) / parts * (grain)); \
    first += grains * part / parts * (grain); \
}

// Partial results go to memory, where they are combined with those of other passes unless they are the `first`.
#define ACCUMULATE_LANES(COMBINE, total, p, stride, first) \
    store_strided((first) ? (total) : COMBINE(load_strided(p, stride, n), total), p, stride, n)
#define ACCUMULATE_ONE(COMBINE, totals, p, first) FOR_EACH_ROW { \
    V total = totals[r][0]; \
    UNROLL for (int v = 1; v < BLOCK; ++v) total = COMBINE(total, totals[r][v]); \
    FOLD_LANES(total, COMBINE); \
    *(p) = first_lane((first) ? total : COMBINE(K(*(p)), total)); \
}

// Each lane's element of a table of `size`.
NOINLINE V fetch(GLOBAL const real *p, const int stride, const int n, const V indices, const int size, const int step)
{
    union { V vector; real lanes[LANES]; } all;
    all.vector = indices;
    for (int i = 0; i < n; ++i) {
        const real index = all.lanes[i];
        all.lanes[i] = index >= 0 && index < size ? p[i * stride + (int)index * step] : 0;
    }
    return all.vector;
}
