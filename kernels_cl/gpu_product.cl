// A product in gpu_loop.cl. There is a copy for each number of gates: were that an argument, a compiler could decide
// how to unroll before it inlines, and then keep `sum` out of registers.
#define GATES $gates

// sum[gate * ITEM_ROWS + r] = left[this item's row r] @ weight[:, gate * units + this item's unit]
// `left` starts at the tile's first row. Where RESIDENT, `chip` holds the weight; otherwise it is room for slabs.
INLINE void multiply$gates(
    real *sum, GLOBAL const real *left, const int left_row, const int rows, const int depth,
    const Matrix weight, const int units, const int first_unit, LOCAL real *chip)
{
    const int x = LOCAL_ID % ACROSS, y = LOCAL_ID / ACROSS;
    UNROLL for (int i = 0; i < GATES * ITEM_ROWS; ++i) sum[i] = 0;
#if RESIDENT
    chip += MIN(first_unit + x, units - 1);
    for (int k = 0; k < depth; ++k) {
        UNROLL for (int r = 0; r < ITEM_ROWS; ++r) {
            const real factor = left[MIN(r * DOWN + y, rows - 1) * left_row + k];
            UNROLL for (int g = 0; g < GATES; ++g) sum[g * ITEM_ROWS + r] += factor * chip[(k * GATES + g) * units];
        }
    }
#else
    LOCAL real *const weights = chip + SLAB * (TILE_ROWS + 1);
    const int pitch = GATES * ACROSS + 1;
    for (int k = 0; k < depth; k += SLAB) {
        load_slab(chip, TILE_ROWS + 1, TILE_ROWS, left + k, 1, left_row, depth - k, rows);
        UNROLL for (int g = 0; g < GATES; ++g) {
            load_slab(weights + g * ACROSS, pitch, ACROSS,
                      weight.data + k * weight.term_stride + (g * units + first_unit) * weight.column_stride,
                      weight.term_stride, weight.column_stride, depth - k, units - first_unit);
        }
        SYNC_LOCAL;
        UNROLL_IF_ROOMY for (int i = 0; i < SLAB; ++i) {
            UNROLL for (int r = 0; r < ITEM_ROWS; ++r) {
                const real factor = chip[i * (TILE_ROWS + 1) + r * DOWN + y];
                UNROLL for (int g = 0; g < GATES; ++g) {
                    sum[g * ITEM_ROWS + r] += factor * weights[i * pitch + g * ACROSS + x];
                }
            }
        }
        SYNC_LOCAL;
    }
#endif
}

#undef GATES
