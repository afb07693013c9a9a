// The per-step strategy, which any device can run. A block has one tile of rows and some of the units, and reads its
// weights from global memory at every step. In a nest it has one of the `parts` of one row. Phases are numbered
// consecutively through all the steps, and a launch runs [first_phase, end_phase). It ends where the next phase needs
// another block's results.

// Drivers compile a barrier in a loop better than one under a condition. So a phase that is skipped has no rows.
#define RUNS(number) (first_phase <= base + (number) && base + (number) < end_phase)
#define END_TILE(number) (RUNS(number) && first_tile * ROWS < step[LIVE] ? first_tile + 1 : 0)
#define FOR_EACH_NEST_ROW(row, number) \
    for (int row = nest_row; row < (RUNS(number) && nest_row < step[LIVE] ? nest_row + 1 : 0); ++row)

KERNEL gpu_loop(const int first_block, const int first_phase, const int end_phase, const int length,
                GLOBAL const int *steps,  // (length, STEP_FIELDS)
                $parameters)
{
    LOCAL_MEMORY(shared_memory, SHARED_MEMORY_QUADS);
    $shared_buffers
    const int block = (first_block + GROUP_ID) % BLOCKS, first_tile = (first_block + GROUP_ID) / BLOCKS, partitions = 1;
    const int parts = $parts, part = (first_block + GROUP_ID) % parts, nest_row = (first_block + GROUP_ID) / parts;
    for (int base = first_phase / PHASES * PHASES; base < end_phase; base += PHASES) {  // a step's first phase
        int step[STEP_FIELDS];
        READ_STEP(step, NTH_STEP(base / PHASES, 0, length));
        $phases
    }
}
