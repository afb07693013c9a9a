// A time loop on a GPU. Its stages are numbered through all the steps, and a launch runs `turns` of them.
// Every size comes from `dims`: one build serves a cell of any width, batch and length.
//
// A work-group is ACROSS units by DOWN rows, and an item holds the gates of one unit for ITEM_ROWS rows in
// registers, from the product to the pointwise tail. There are three builds:
//
//   RESIDENT    The weights fit in local memory. A group keeps them there, and carries its rows through many steps.
//   streamed    A group has one tile of rows and units, and streams its share of the weights. Tiles depend on each
//               other, so a launch is one stage, or two where the second reads only its own units of the first.
//   WHOLE_GRID  Streamed, on a device whose groups can wait for each other. A launch is many steps, in each stage of
//               which the groups share the tiles out.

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

$multiply

KERNEL gpu_loop(const int first_group, const int first_turn, const int turns,
                const int unit_tiles,  // groups across; with 1, a group takes all the units
                const int last_step,   // going backward; otherwise -1
                GLOBAL const int *dims,
                GLOBAL const int *steps,  // (steps, STEP_FIELDS): live rows, and where row 0 lies
                $parameters)
{
    SHARED real chip[CHIP], partial[FOLDS * TILE_ROWS * ACROSS + 1];
    const int x = LOCAL_ID % ACROSS, y = LOCAL_ID / ACROSS;
    $weights
    for (int turn = first_turn; turn < first_turn + turns; ++turn) {
        GLOBAL const int *const step = steps + (last_step < 0 ? turn / STAGES : last_step - turn / STAGES) * STEP_FIELDS;
#if WHOLE_GRID
        // `dims` starts with each stage's groups across, and then whether it waits for the stage before it.
        const int across = dims[turn % STAGES];
        if (turn > first_turn && dims[STAGES + turn % STAGES]) sync_grid();
        for (int group = GROUP_ID; group < CEIL_DIV(step[LIVE], TILE_ROWS) * across; group += ITEMS / GROUP)
#else
        const int across = unit_tiles, group = first_group + GROUP_ID;
#endif
        {
            const int first_row = group / across * TILE_ROWS, rows = step[LIVE] - first_row;
            SYNC_ALL;
            $stages
        }
    }
}
