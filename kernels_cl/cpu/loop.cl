// A time loop on a CPU, in one launch unless that would take long. Every size comes from `dims`: one build serves a
// cell of any width, batch and length.
//
// A work-item is a thread. Rows are independent, so each team of threads carries its own through all the steps. A team
// of one needs no barrier. Where the weights outgrow a core's cache, or the rows are few, a team has several threads:
// each takes a part of the units, and so of the weights, and there is a barrier after every stage.

// An epilogue is too short to hide a miss in the core's cache. So it prefetches what it will touch two rows later,
// which after a step's last rows is in the next step. This is how far ahead that is, in a slot's rows.
#define ROWS_AHEAD(at) (row + 2 < last_row ? 2 : next[at] - step[at] + MIN(0, top + 2 - last_row))

// Other threads have just written parts of these rows. A tile would wait for each line in turn.
NOINLINE void fetch_rows(GLOBAL const real *p, const int stride, const int rows, const int width)
{
    for (int r = 0; r < rows; ++r) {
        for (int k = 0; k < width; k += LINE) PREFETCH(p + r * stride + k);
    }
}

// gates[:, first : end vectors] = left (rows, depth) @ packed. `pairs` has rows like those of `gates`.
NOINLINE void multiply(GLOBAL const real *left, int left_row, const int rows, int depth,
                    GLOBAL const V *packed, const int first, const int end, const int downward,
                    GLOBAL real *gates, const int gates_row, GLOBAL real *pairs)
{
#if PACKING == 2
    pair_rows(left, left_row, rows, depth, pairs, gates_row);
    left = pairs;
    left_row = gates_row;
    depth = CEIL_DIV(depth, 2);
#endif
    const int block = depth <= BLOCK_DEPTH ? depth : CEIL_DIV(depth, CEIL_DIV(depth, BLOCK_DEPTH));
    const int first_panel = first / TILE_VECTORS, last_panel = (end - 1) / TILE_VECTORS;
    Tile t;
    t.a_row = left_row;
    t.a_step = 1;
    t.start_row = t.c_row = gates_row;
    for (int i = 0; i <= last_panel - first_panel; ++i) {
        // Steps take the panels up and down in turn, and so start with those that are still in the cache.
        const int panel = downward ? last_panel - i : first_panel + i;
        const int v = MAX(first, panel * TILE_VECTORS), vectors = MIN(end, (panel + 1) * TILE_VECTORS) - v;
        for (int k = 0; k < depth; k += block) {
            t.b = packed + (panel * depth + k) * TILE_VECTORS + v % TILE_VECTORS;
            t.depth = MIN(block, depth - k);
            const int next = k + block < depth ? panel * depth + k + block : (downward ? panel - 1 : panel + 1) * depth;
            for (int r = 0, number = 0, height; r < rows; r += height, ++number) {
                height = tile_height(rows - r);
                t.a = left + r * left_row + k;
                t.c = gates + r * gates_row + v * LANES;
                t.start = k ? t.c : 0;
                prefetch_during(&t, packed + next * TILE_VECTORS, number);
                tile(&t, height, vectors);
            }
        }
    }
}

// Part `part` of `parts` of a stage, for the rows from `top` to `bottom` of `step`.
NOINLINE void run_stage(GLOBAL const int *restrict dims, GLOBAL const int *restrict step,
                     GLOBAL const int *restrict next, const int stage,
                     const int top, const int bottom, const int part, const int parts,
                     GLOBAL real *gates, const int gates_row, GLOBAL real *panel,
                     $parameters)
{
    $stages
}

// Each part has a cache line: the last phase for which it was claimed, and the last for which it was finished.
#define CLAIMED(part) flags[(part) * FLAG_INTS]
#define FINISHED(part) flags[(part) * FLAG_INTS + 1]

KERNEL cpu_loop(GLOBAL const int *dims,
                GLOBAL const int *steps,   // (steps, STEP_FIELDS): live rows, and where row 0 lies
                const int direction,
                GLOBAL const int *chunks,  // (launches, teams, 4): where a team's rows begin and end, and its steps
                const int launch,
                const int team_size,
                const int joins_steps,     // no barrier is needed between a step's last stage and the next one's first
                const int barrier_free,    // nor anywhere else
                GLOBAL int *all_flags,     // (threads, FLAG_INTS), zeros; unused by a team of one
                GLOBAL real *gates, const int gates_row,  // (threads, BLOCK_ROWS, gates_row): a stage's matmul results
                GLOBAL real *panel, const int panel_size,  // (threads, panel_size): the scratch of `contract`
                $parameters)
{
    const int team = ITEM / team_size, own = ITEM % team_size;
    GLOBAL const int *const chunk = chunks + (launch * (ITEMS / team_size) + team) * 4;
    const int top = chunk[0], first_step = direction > 0 ? chunk[2] : chunk[3] - 1;
    const int turns = (chunk[3] - chunk[2]) * STAGES;
    volatile GLOBAL int *const flags = all_flags + (team_size > 1 ? team * team_size * FLAG_INTS : 0);
    gates += ITEM * BLOCK_ROWS * gates_row;
    panel += ITEM * panel_size;
    // A turn is one stage of one step. A phase is the turns between two barriers.
    for (int turn = 0, phase = 1, end; turn < turns; turn = end, ++phase) {
        const int joined = joins_steps && turn % STAGES == STAGES - 1;
        end = team_size == 1 || barrier_free ? turns : MIN(turns, turn + 1 + joined);
        // OpenCL does not promise that threads run at the same time. So a thread waits only for a part that another
        // has claimed, and otherwise does that part itself.
        for (int i = 0; i < team_size; ++i) {
            const int part = own + i - (own + i < team_size ? 0 : team_size);
            if (team_size > 1 && (CLAIMED(part) >= phase || !advance(&CLAIMED(part), phase))) continue;
            for (int now = turn; now < end; ++now) {
                GLOBAL const int *const step = steps + (first_step + now / STAGES * direction) * STEP_FIELDS;
                GLOBAL const int *const next = now + STAGES < turns ? step + direction * STEP_FIELDS : step;
                const int bottom = MIN(chunk[1], step[LIVE]);
                if (top < bottom) {
                    run_stage(dims, step, next, now % STAGES, top, bottom, part, team_size, gates, gates_row, panel,
                              $arguments);
                }
            }
            if (team_size > 1) publish(&FINISHED(part), phase);
        }
        for (int part = 0; part < team_size && team_size > 1; ++part) await(&FINISHED(part), phase);
    }
}
