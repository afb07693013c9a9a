// The block-persistent strategy: a block carries ROWS rows through the steps [low, high), and needs no other block.
//
// What a step reads has a cache in shared memory, as far as there is room. A step's inputs are prefetched into registers
// during the step before. So no stage waits for global memory. A store goes to the slot as well as to the cache, unless
// the loop has nests and the slot keeps no history: such a cache is written back only when another kernel needs it.
//
// A loop of nests alone may give each row several blocks, whose `parts` never need each other's results.

// Where element i of a cache lies in its slot, whose rows are `pitch` apart.
#define IN_SLOT(i, width, pitch) ((i) + (ROWS == 1 ? 0 : (i) / (width) * ((pitch) - (width))))
#define FILL_CACHE(cache, slot, rows, width, pitch) \
    for (int i = LOCAL_ID; i < (rows) * (width); i += GROUP) (cache)[i] = (slot)[IN_SLOT(i, width, pitch)]
#define WRITE_BACK(cache, slot, rows, width, pitch) \
    for (int i = LOCAL_ID; i < (rows) * (width); i += GROUP) (slot)[IN_SLOT(i, width, pitch)] = (cache)[i]

// A row's last step in this launch. Between checkpoints, a state is otherwise only overwritten, two steps later.
#define A_ROW_ENDS (done == end - low - 1 || LIVE_ROWS(next) < rows)
#define IS_KEPT (A_ROW_ENDS || after_next[AFTER] != step[AFTER])

// A block stops when its first row ends, since that is its longest.
#define LIVE_ROWS(step) (ROWS == 1 ? 1 : MIN(ROWS, step[LIVE] - first_row))

// Loads the block's rows of an input into registers. Rows that are not live repeat the last live element.
#define PREFETCH(prefetched, from, width, pitch, step) \
    UNROLL for (int i = 0; i < CEIL_DIV(ROWS * (width), GROUP); ++i) { \
        prefetched[i] = (from)[IN_SLOT(MIN(i * GROUP + LOCAL_ID, LIVE_ROWS(step) * (width) - 1), width, pitch)]; \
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
    const int parts = $parts, part = (first_block + GROUP_ID) % parts;
    const int block = 0, first_row = (first_block + GROUP_ID) / parts * ROWS;
    const int end = end_of_row(steps, first_row, low, high);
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
        $write_back
        COPY_STEP(step, next);
        COPY_STEP(next, after_next);
    }
}
