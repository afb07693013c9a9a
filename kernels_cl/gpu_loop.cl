// A time loop on a GPU. Its stages are numbered through all the steps, and a launch runs `turns` of them.
// Every size comes from `dims`: one build serves a cell of any width, batch and length.
//
// A work-group is ACROSS units by DOWN rows, and an item holds the gates of one unit for ITEM_ROWS rows in
// registers, from the product to the pointwise tail. There are two builds:
//
//   RESIDENT  The weights fit in local memory. A group keeps them there, and carries its rows through many steps.
//   else      A group has one tile of rows and units, and streams its share of the weights. Tiles depend on each
//             other, so a launch is one stage, or two where the second reads only its own units of the first.

#define TILE_ROWS (DOWN * ITEM_ROWS)
#define PARTIAL(fold, r) (partial + ((fold) * TILE_ROWS + (r) * DOWN + y) * ACROSS)

typedef struct {
    GLOBAL const real *data;
    int term_stride, column_stride;
} Matrix;

#if RESIDENT

INLINE void load_weights(LOCAL real *to, const Matrix weight, const int depth, const int columns)
{
    for (int i = LOCAL_ID; i < depth * columns; i += GROUP) {
        const int term = weight.term_stride == 1 ? i % depth : i / columns;
        const int column = weight.term_stride == 1 ? i / depth : i % columns;
        to[term * columns + column] = weight.data[term * weight.term_stride + column * weight.column_stride];
    }
}

#endif

// sum[gate * ITEM_ROWS + r] = left[this item's row r] @ weight[:, gate * units + this item's unit]
// `left` starts at the tile's first row. Where RESIDENT, `chip` holds the weight; otherwise it is room for slabs.
INLINE void multiply(real *sum, const int GATES, GLOBAL const real *left, const int left_row, const int rows,
                     const int depth, const Matrix weight, const int units, const int first_unit, LOCAL real *chip)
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
#ifdef __R600__
        _Pragma("unroll 1")  // its compiler would run out of registers, and cannot spill
#endif
        for (int i = 0; i < SLAB; ++i) {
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

KERNEL gpu_loop(const int first_group, const int first_turn, const int turns,
                const int unit_tiles,  // groups across; with 1, a group takes all the units
                const int last_step,   // going backward; otherwise -1
                GLOBAL const int *dims,
                GLOBAL const int *steps,  // (steps, STEP_FIELDS): live rows, and where row 0 lies
                $parameters)
{
    SHARED real chip[CHIP], partial[FOLDS * TILE_ROWS * ACROSS + 1];
    const int x = LOCAL_ID % ACROSS, y = LOCAL_ID / ACROSS, group = first_group + GROUP_ID;
    const int first_row = group / unit_tiles * TILE_ROWS;
    $weights
    for (int turn = first_turn; turn < first_turn + turns; ++turn) {
        GLOBAL const int *const step = steps + (last_step < 0 ? turn / STAGES : last_step - turn / STAGES) * STEP_FIELDS;
        const int rows = step[LIVE] - first_row;
        SYNC_ALL;
        $stages
    }
}
