// c = a @ b + bias on a CPU. A task is `task_rows` rows by `task_panels` panels of c, whose slice of b stays in
// the second-level cache, BLOCK_DEPTH rows at a time, while strips of a pass through the first.

#define AHEAD 6  // words that a copy prefetches ahead: no hardware prefetcher follows so long a stride

// `rows` by `depth` words of a, whose rows have `inner` elements left, as strips of (depth, STRIP_ROWS).
NOINLINE void copy_strips(GLOBAL const real *a, const int a_row, const int a_step, const int rows, const int depth,
                       const int inner, GLOBAL real *strips)
{
    for (int k = 0; k < depth; ++k) {
        const int whole_rows = a_row == 1 && (k + 1) * PACKING <= inner ? rows - rows % LANES : 0;
        GLOBAL const real *const from = a + k * PACKING * a_step;
        UNROLL for (int r = 0; r < COPY_ROWS; r += LANES) {
            GLOBAL real *const to = strips + (r / STRIP_ROWS * depth + k) * STRIP_ROWS + r % STRIP_ROWS;
            if (r < whole_rows) {
                UNROLL for (int i = 0; i < PACKING; ++i) PREFETCH(from + (long)(AHEAD * PACKING + i) * a_step + r);
                WHOLE(to) = load_words(from + r, a_step, 1, 0, PACKING, LANES);
            }
        }
        for (int r = whole_rows; r < rows; r += LANES) {
            GLOBAL real *const to = strips + (r / STRIP_ROWS * depth + k) * STRIP_ROWS + r % STRIP_ROWS;
            WHOLE(to) = load_words(a + r * a_row, a_step, a_row, k, inner, MIN(LANES, rows - r));
        }
    }
}

INLINE void fetch_tile(GLOBAL const real *c, const long row)
{
    for (int r = 0; r < TILE_ROWS; ++r) {
        for (int j = 0; j < PANEL; j += LINE) PREFETCH_FAR(c + r * row + j);
    }
}

KERNEL cpu_matmul(TASK_PARAMETERS, const int first_task, const int task_rows, const int task_panels,
                  const int m, const int n, const int inner,
                  const int first_k, const int end_k,        // this launch's part of the depth, in words
                  GLOBAL const real *a, const int a_offset,  // (batch, m, inner)
                  const int a_batch, const int a_row, const int a_step,
                  GLOBAL const V *b, const int b_batch,      // from cpu/pack.cl
                  GLOBAL const real *bias, const int bias_offset, const int has_bias,
                  GLOBAL real *c,                            // (batch, m, n)
                  GLOBAL real *scratch)                      // strips and a tile for each work-item
{
    GLOBAL real *const strip = scratch + ITEM * (COPY_ROWS * BLOCK_DEPTH + TILE_ROWS * PANEL);
    GLOBAL real *const edge = strip + COPY_ROWS * BLOCK_DEPTH;
    const int panels = CEIL_DIV(n, PANEL), across = CEIL_DIV(panels, task_panels), down = CEIL_DIV(m, task_rows);
    const int depth = CEIL_DIV(inner, PACKING);
    const int block = CEIL_DIV(end_k - first_k, CEIL_DIV(end_k - first_k, BLOCK_DEPTH));
    // Where a is transposed, a tile would touch a new cache line at every step. Copy its strip close together.
    const int copy = a_step != 1 && inner > 1;

    FOR_EACH_TASK(own_task) {
        const int task = first_task + own_task, batch = task / across / down;
        const int first_row = task / across % down * task_rows, end_row = MIN(first_row + task_rows, m);
        const int first_panel = task % across * task_panels, end_panel = MIN(first_panel + task_panels, panels);
        for (int k = first_k; k < end_k; k += block) {
            // The next block of b: this task's, or the next task's first.
            const long next_block = k + block < end_k ? block : (long)task_panels * depth - k;
            for (int top = first_row; top < end_row; top += STRIP_ROWS) {
                const int height = MIN(STRIP_ROWS, end_row - top);
                GLOBAL const real *const source = a + a_offset + batch * a_batch + top * a_row + k * PACKING * a_step;
                GLOBAL const real *from = source;
                Tile t;
                t.depth = MIN(block, end_k - k);
                t.a_row = copy ? 1 : a_row;
                t.a_step = copy ? STRIP_ROWS : 1;
                if (copy) {
                    const int copied_row = (top - first_row) % COPY_ROWS, rows = MIN(COPY_ROWS, end_row - top);
                    if (!copied_row) copy_strips(from, a_row, a_step, rows, t.depth, inner - k * PACKING, strip);
                    from = strip + copied_row * t.depth;
                }
#if PACKING == 2
                if (!copy) {
                    pair_rows(from, a_row, height, MIN(2 * t.depth, inner - 2 * k), strip, BLOCK_DEPTH);
                    from = strip;
                    t.a_row = BLOCK_DEPTH;
                }
#endif
                for (int r = 0, rows; r < height; r += rows) {
                    rows = tile_height(height - r);
                    t.a = from + r * t.a_row;
                    for (int panel = first_panel; panel < end_panel; ++panel) {
                        const int column = panel * PANEL, columns = MIN(PANEL, n - column);
                        GLOBAL real *const out = c + (batch * m + top + r) * n + column;
                        t.b = b + batch * b_batch + (panel * depth + k) * TILE_VECTORS;
                        t.start = k ? out : has_bias ? bias + bias_offset + column : 0;
                        t.start_row = k ? n : 0;
                        t.c = out;
                        t.c_row = n;
                        // Hardware does not prefetch the next tile's short runs of a. Each panel does some.
                        for (int i = panel - first_panel; i < TILE_ROWS && !copy; i += end_panel - first_panel) {
                            const int later_row = r + (PACKING > 1 ? STRIP_ROWS : rows) + i;
                            GLOBAL const real *const later = source + (long)later_row * a_row;
                            for (int j = 0; j < t.depth * PACKING; j += LINE) PREFETCH(later + j);
                        }
                        const int to_next_rows = rows * n - (panel - first_panel) * PANEL;
                        fetch_tile(out + (panel + 1 < end_panel ? PANEL : to_next_rows), n);
                        prefetch_during(&t, t.b + next_block * TILE_VECTORS, (end_row - top - r - 1) / TILE_ROWS);
                        if (columns % LANES == 0) {
                            tile(&t, rows, columns / LANES);
                            continue;
                        }
                        // A tile writes whole vectors, so a ragged edge goes through scratch.
                        GLOBAL const real *const start = t.start;
                        t.start = 0;
                        t.c = edge;
                        t.c_row = PANEL;
                        tile(&t, rows, CEIL_DIV(columns, LANES));
                        for (int i = 0; i < rows; ++i) {
                            for (int j = 0; j < columns; j += LANES) {
                                const int lanes = MIN(LANES, columns - j);
                                const V before = start ? load(start + i * t.start_row + j, lanes) : K(0);
                                store(before + load(edge + i * PANEL + j, LANES), out + i * n + j, lanes);
                            }
                        }
                    }
                }
            }
        }
    }
}
