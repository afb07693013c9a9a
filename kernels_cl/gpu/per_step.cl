// The per-step strategy, which any device can run. A block has one tile of rows and some of the units, and reads its
// weights from global memory at every step. Phases are numbered consecutively through all the steps, and a launch runs
// `phase_count` of them. It ends where the next phase needs another block's results.

// Drivers compile a barrier in a loop better than one under a condition. So a phase that is skipped has no tiles.
#define END_TILE(number) (phase % PHASES == (number) && first_tile * ROWS < step[LIVE] ? first_tile + 1 : 0)

KERNEL gpu_loop(const int first_block, const int first_phase, const int phase_count, const int length,
                GLOBAL const int *steps,  // (length, STEP_FIELDS)
                $parameters)
{
    LOCAL_MEMORY(shared_memory, SHARED_MEMORY_QUADS);
    $shared_buffers
    const int block = (first_block + GROUP_ID) % BLOCKS, first_tile = (first_block + GROUP_ID) / BLOCKS, partitions = 1;
    for (int phase = first_phase; phase < first_phase + phase_count; ++phase) {
        int step[STEP_FIELDS];
        READ_STEP(step, NTH_STEP(phase / PHASES, 0, length));
        $phases
    }
}
