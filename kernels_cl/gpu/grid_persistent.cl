// The grid-persistent strategy, for a cooperative launch. It runs the steps [low, high).
//
// The grid is cut into partitions of BLOCKS blocks. A partition's blocks split the units, and each keeps its part of
// the weights on the chip for the whole launch. Partitions take different tiles of rows, so a barrier involves only one
// partition. Barriers come only between phases.

#define END_TILE(number) ((step[LIVE] + ROWS - 1) / ROWS)
// In a nest, each `parts` of a partition's blocks take every so-manyth of its rows. Blocks that are left over take none.
#define PARTITION_ROW(j) ((first_tile + (j) / ROWS * partitions) * ROWS + (j) % ROWS)
#define FOR_EACH_NEST_ROW(row, number) \
    for (int j = first_nest_row, row = PARTITION_ROW(j); first_nest_row < nest_rows && row < step[LIVE]; \
         j += nest_rows, row = PARTITION_ROW(j))
#define PARTITION_BARRIER grid_barrier(arrivals + first_tile * COUNTER_INTS, ++barriers * BLOCKS)

KERNEL gpu_loop(const int low, const int high,
                GLOBAL unsigned int *arrivals,  // (partitions, COUNTER_INTS), zeros
                GLOBAL const int *steps,        // (steps, STEP_FIELDS)
                $parameters)
{
    LOCAL_MEMORY(shared_memory, SHARED_MEMORY_QUADS);
    $shared_buffers
    const int block = GROUP_ID % BLOCKS, first_tile = GROUP_ID / BLOCKS, partitions = ITEMS / GROUP / BLOCKS;
    const int parts = $parts, part = block % parts, first_nest_row = block / parts, nest_rows = BLOCKS / parts;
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
