// A whole time loop on a CPU, in one launch. Rows are independent, so each work-item carries its own through
// all the steps. Every size comes from `dims`: one build serves a cell of any width, batch and length.

// gates (rows, vectors) = left (rows, depth) @ packed
APART void multiply(GLOBAL const real *left, const int left_row, const int rows, const int depth,
                     GLOBAL const V *packed, const int vectors, GLOBAL real *gates, const int gates_row)
{
    const int block = CEIL_DIV(depth, CEIL_DIV(depth, BLOCK_DEPTH));
    Tile t;
    t.a_row = left_row;
    t.a_step = 1;
    t.start_row = t.c_row = gates_row;
    for (int v = 0; v < vectors; v += TILE_VECTORS) {
        for (int k = 0; k < depth; k += block) {
            t.b = packed + v * depth + k * TILE_VECTORS;
            t.depth = MIN(block, depth - k);
            for (int r = 0, height; r < rows; r += height) {
                height = tile_height(rows - r);
                t.a = left + r * left_row + k;
                t.c = gates + r * gates_row + v * LANES;
                t.start = k ? t.c : 0;
                tile(&t, height, MIN(TILE_VECTORS, vectors - v));
            }
        }
    }
}

APART void run_step(GLOBAL const int *restrict dims, GLOBAL const int *restrict step,
                    const int first_row, const int end_row, GLOBAL real *gates, const int gates_row,
                    $parameters)
{
    $stages
}

KERNEL cpu_loop(GLOBAL const int *dims,
                GLOBAL const int *steps,   // (steps, STEP_FIELDS): live rows, and where row 0 lies
                const int first_step, const int step_count, const int direction,
                GLOBAL const int *bounds,  // (work-items + 1,): the rows of each
                GLOBAL real *gates, const int gates_row,  // (rows, gates_row): a stage's products
                $parameters)
{
    for (int i = 0; i < step_count; ++i) {
        GLOBAL const int *const step = steps + (first_step + i * direction) * STEP_FIELDS;
        const int first_row = bounds[ITEM], end_row = MIN(bounds[ITEM + 1], step[LIVE]);
        if (first_row < end_row) run_step(dims, step, first_row, end_row, gates, gates_row, $arguments);
    }
}
