// The block-persistent strategy: a block carries ROWS rows through the steps [low, high), and needs no other block.
//
// Whatever a step reads has a write-through cache in shared memory: a store goes to both the cache and the slot. A
// step's inputs are prefetched into registers during the step before. So no stage waits for global memory.

// Caches `size` elements that are already in their slot when the launch starts.
#define FILL_CACHE(cache, from, size) for (int i = LOCAL_ID; i < (size); i += GROUP) (cache)[i] = (from)[i]

// A block stops when its first row ends, since that is its longest.
#define LIVE_ROWS(step) (ROWS == 1 ? 1 : MIN(ROWS, step[LIVE] - first_row))

// Loads the block's rows of an input into registers. Rows that are not live repeat the last live element.
#define PREFETCH(prefetched, from, width, step) \
    UNROLL for (int i = 0; i < CEIL_DIV(ROWS * (width), GROUP); ++i) { \
        prefetched[i] = (from)[MIN(i * GROUP + LOCAL_ID, LIVE_ROWS(step) * (width) - 1)]; \
    }

// Moves them from there to the input's cache.
#define COMMIT_PREFETCH(prefetched, cache, width) \
    UNROLL for (int i = 0; i < CEIL_DIV(ROWS * (width), GROUP); ++i) { \
        if (i * GROUP + LOCAL_ID < ROWS * (width)) cache[i * GROUP + LOCAL_ID] = prefetched[i]; \
    }

// The first of the steps [low, high) at which a row is no longer live, or else `high`.
INLINE int end_of_row(GLOBAL const int *steps, const int row, int low, int high)
{
    if (steps[(high - 1) * STEP_FIELDS + LIVE] > row) return high;
    while (low < high) {
        const int middle = (low + high - 1) / 2;
        if (steps[middle * STEP_FIELDS + LIVE] > row) low = middle + 1;
        else high = middle;
    }
    return low;
}

KERNEL gpu_loop(const int first_block, const int all_rows, const int low, const int high,
                GLOBAL const int *steps,  // (steps, STEP_FIELDS)
                $parameters)
{
    LOCAL_MEMORY(shared_memory, SHARED_MEMORY_QUADS);
    $shared_buffers
    const int block = 0, first_row = (first_block + GROUP_ID) * ROWS, end = end_of_row(steps, first_row, low, high);
    int step[STEP_FIELDS], next[STEP_FIELDS], after_next[STEP_FIELDS];
    READ_STEP(step, NTH_STEP(0, low, end));
    READ_STEP(next, NTH_STEP(1, low, end));
    $preload_weights
    $registers
    $fill_caches
    $prefetch_first
    SYNC_ALL;  // one thread may overwrite a slot that another has just cached
    for (int done = 0; done < end - low; ++done) {
        const int rows = LIVE_ROWS(step);
        $commit_prefetch
        SYNC_LOCAL;
        READ_STEP(after_next, NTH_STEP(done + 2, low, end));
        $prefetch_next
        $stages
        COPY_STEP(step, next);
        COPY_STEP(next, after_next);
    }
}
