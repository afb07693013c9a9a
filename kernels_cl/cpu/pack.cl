// Lays out the right operand of a matmul as cpu/tile.cl reads it: panels of TILE_VECTORS vectors by `depth` words.
//
// The columns are `gates` runs of `units`. Vector v holds LANES units of gate v % gates, so the gates of a unit
// lie together. Lanes past the last unit are zero. A task is PACK_DEPTH rows of one vector.

KERNEL cpu_pack(TASK_PARAMETERS,
                GLOBAL const real *b, const int offset,  // (batch, inner, gates * units)
                const int batch_stride, const int row_stride, const int column_stride,
                const int inner, const int gates, const int units,
                GLOBAL V *packed)                        // (batch, panels, depth, TILE_VECTORS)
{
    const int depth = CEIL_DIV(inner, PACKING), panels = CEIL_DIV(gates * CEIL_DIV(units, LANES), TILE_VECTORS);
    const int vectors = panels * TILE_VECTORS, blocks = CEIL_DIV(depth, PACK_DEPTH);
    FOR_EACH_TASK(task) {
        // Neighbouring tasks follow the source's short stride.
        const int within = task % (vectors * blocks), batch = task / (vectors * blocks);
        const int v = row_stride == 1 ? within / blocks : within % vectors;
        int k = (row_stride == 1 ? within % blocks : within / vectors) * PACK_DEPTH;
        const int end = MIN(k + PACK_DEPTH, depth), unit = v / gates * LANES, n = MIN(LANES, units - unit);
        GLOBAL V *to = packed + (batch * panels + v / TILE_VECTORS) * depth * TILE_VECTORS + v % TILE_VECTORS;
        if (n <= 0) continue;  // no tile reads the rest of the last panel
        GLOBAL const real *from = b + offset + batch * batch_stride + (v % gates * units + unit) * column_stride;
#if LANES > 1
        for (; row_stride == 1 && (k + LANES) * PACKING <= MIN(end * PACKING, inner); k += LANES) {
            V block[LANES];
            GLOBAL const real *const corner = from + k * PACKING;
            UNROLL for (int i = 0; i < LANES; ++i) {
                const V run = load_run(corner + MIN(i, n - 1) * column_stride, PACKING * LANES);
                block[i] = i < n ? run : K(0);
            }
            transpose(block);
            UNROLL for (int i = 0; i < LANES; ++i) to[(k + i) * TILE_VECTORS] = block[i];
        }
#endif
        for (; k < end; ++k) to[k * TILE_VECTORS] = load_words(from, row_stride, column_stride, k, inner, n);
    }
}
