// Copies a TILE_DEPTH x `width` tile of an operand into shared memory, with zeros past its `depth` and `columns`.
//
// Neighbouring threads follow the operand's short stride, so the loads coalesce whether or not it is transposed.
// An odd `pitch` avoids bank conflicts in the stores.

INLINE void load_tile(LOCAL real *tile, const int pitch, const int width,
                      GLOBAL const real *from, const int k_stride, const int column_stride,
                      const int depth, const int columns)
{
    UNROLL_IF_ROOMY for (int first = 0; first < TILE_DEPTH * width; first += GROUP) {
        const int i = MIN(first + LOCAL_ID, TILE_DEPTH * width - 1);
        const int k = k_stride == 1 ? i % TILE_DEPTH : i / width, column = k_stride == 1 ? i / TILE_DEPTH : i % width;
        // Some drivers execute a guarded load, so the address is clamped instead.
        const real value = from[MIN(k, depth - 1) * k_stride + MIN(column, columns - 1) * column_stride];
        const int active = TILE_DEPTH * width % GROUP == 0 || i == first + LOCAL_ID;  // usually a constant
        if (active) tile[k * pitch + column] = k < depth && column < columns ? value : 0;
    }
}
