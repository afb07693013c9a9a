// The grid-persistent strategy, for a cooperative launch. It runs the steps [low, high).
//
// The grid is cut into partitions of BLOCKS blocks. A partition's blocks split the units, and each keeps its part of
// the weights on the chip for the whole launch. Partitions take different tiles of rows, so a barrier involves only one
// partition. Barriers come only between phases.

#define END_TILE(number) ((step[LIVE] + ROWS - 1) / ROWS)
#define PARTITION_BARRIER grid_barrier(arrivals + first_tile * COUNTER_INTS, ++barriers * BLOCKS)

KERNEL gpu_loop(const int low, const int high,
                GLOBAL unsigned int *arrivals,  // (partitions, COUNTER_INTS), zeros
                GLOBAL const int *steps,        // (steps, STEP_FIELDS)
                $parameters)
{
    LOCAL_MEMORY(shared_memory, SHARED_MEMORY_QUADS);
    $shared_buffers
    const int block = GROUP_ID % BLOCKS, first_tile = GROUP_ID / BLOCKS, partitions = ITEMS / GROUP / BLOCKS;
    unsigned int barriers = 0;
    int step[STEP_FIELDS], next[STEP_FIELDS];
    READ_STEP(step, NTH_STEP(0, low, high));
    $preload_weights
    for (int done = 0; done < high - low; ++done) {
        READ_STEP(next, NTH_STEP(done + 1, low, high));
        $phases
        COPY_STEP(step, next);
    }
}
