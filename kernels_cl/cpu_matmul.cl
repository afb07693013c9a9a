// c = a @ b + bias on a CPU. A task is `task_rows` rows by `task_panels` panels of c, whose slice of b stays in
// the second-level cache, BLOCK_DEPTH rows at a time, while strips of a pass through the first.

KERNEL cpu_matmul(TASK_PARAMETERS, const int first_task, const int task_rows, const int task_panels,
                  const int m, const int n, const int terms,
                  const int first_k, const int end_k,        // this launch's part of the depth, in words
                  GLOBAL const real *a, const int a_offset,  // (batch, m, terms)
                  const int a_batch, const int a_row, const int a_step,
                  GLOBAL const V *b, const int b_batch,      // from cpu_pack.cl
                  GLOBAL const real *bias, const int bias_offset, const int has_bias,
                  GLOBAL real *c,                            // (batch, m, n)
                  GLOBAL real *scratch)                      // a strip and a tile for each work-item
{
    GLOBAL real *const strip = scratch + ITEM * (STRIP_ROWS * BLOCK_DEPTH + TILE_ROWS * PANEL);
    GLOBAL real *const edge = strip + STRIP_ROWS * BLOCK_DEPTH;
    const int panels = CEIL_DIV(n, PANEL), across = CEIL_DIV(panels, task_panels), down = CEIL_DIV(m, task_rows);
    const int depth = CEIL_DIV(terms, TERMS), block = CEIL_DIV(end_k - first_k, CEIL_DIV(end_k - first_k, BLOCK_DEPTH));
    // Where a is transposed, a tile would touch a new cache line at every step. Copy its strip close together.
    const int copy = a_step != 1 && terms > 1;

    FOR_EACH_TASK(own_task) {
        const int task = first_task + own_task, batch = task / across / down;
        const int first_row = task / across % down * task_rows, end_row = MIN(first_row + task_rows, m);
        const int first_panel = task % across * task_panels, end_panel = MIN(first_panel + task_panels, panels);
        for (int k = first_k; k < end_k; k += block) {
            for (int top = first_row; top < end_row; top += STRIP_ROWS) {
                const int height = MIN(STRIP_ROWS, end_row - top);
                GLOBAL const real *from = a + a_offset + batch * a_batch + top * a_row + k * TERMS * a_step;
                Tile t;
                t.depth = MIN(block, end_k - k);
                t.a_row = copy ? 1 : a_row;
                t.a_step = copy ? STRIP_ROWS : 1;
                if (copy) {
                    for (int i = 0; i < t.depth; ++i) {
                        for (int r = 0; r < height; r += LANES) {
                            const int n = MIN(LANES, height - r);
                            const V v = load_words(from + r * a_row, a_step, a_row, i, terms - k * TERMS, n);
                            store(v, strip + i * STRIP_ROWS + r, LANES);
                        }
                    }
                    from = strip;
                }
#if TERMS == 2
                else {
                    pair_rows(from, a_row, height, MIN(2 * t.depth, terms - 2 * k), strip, t.a_row = BLOCK_DEPTH);
                    from = strip;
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
                        if (columns % LANES == 0) {
                            tile(&t, rows, columns / LANES);
                            continue;
                        }
                        // A tile writes whole vectors, so the ragged edge takes a detour.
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
