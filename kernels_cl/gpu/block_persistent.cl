// The narrow strategy: a group carries ROWS rows through the steps [low, high), and never waits for another.
//
// Whatever a step reads has a mirror in local memory. A store goes to both the mirror and the slot, and a step's inputs
// are fetched into registers during the step before. So no stage waits for global memory.

// `size` elements that are in their slot when the launch starts.
#define RECALL(mirror, from, size) for (int i = LOCAL_ID; i < (size); i += GROUP) (mirror)[i] = (from)[i]

// A group stops with its first row, which is its longest.
#define LIVE_ROWS(step) (ROWS == 1 ? 1 : MIN(ROWS, step[LIVE] - first_row))

// The group's rows of an input. Those that are not live repeat the last element that is.
#define FETCH(ahead, from, width, step) \
    UNROLL for (int i = 0; i < CEIL_DIV(ROWS * (width), GROUP); ++i) { \
        ahead[i] = (from)[MIN(i * GROUP + LOCAL_ID, LIVE_ROWS(step) * (width) - 1)]; \
    }

#define DELIVER(ahead, mirror, width) \
    UNROLL for (int i = 0; i < CEIL_DIV(ROWS * (width), GROUP); ++i) { \
        if (i * GROUP + LOCAL_ID < ROWS * (width)) mirror[i * GROUP + LOCAL_ID] = ahead[i]; \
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

KERNEL gpu_loop(const int first_group, const int all_rows, const int low, const int high,
                GLOBAL const int *steps,  // (steps, STEP_FIELDS)
                $parameters)
{
    LOCAL_MEMORY(chip, CHIP_QUADS);
    $areas
    const int member = 0, first_row = (first_group + GROUP_ID) * ROWS, end = end_of_row(steps, first_row, low, high);
    int step[STEP_FIELDS], next[STEP_FIELDS], after_next[STEP_FIELDS];
    READ_STEP(step, NTH_STEP(0, low, end));
    READ_STEP(next, NTH_STEP(1, low, end));
    $keep
    $registers
    $recall
    $fetch_first
    SYNC_ALL;  // what one item has recalled, another will write
    for (int done = 0; done < end - low; ++done) {
        const int rows = LIVE_ROWS(step);
        $deliver
        SYNC_LOCAL;
        READ_STEP(after_next, NTH_STEP(done + 2, low, end));
        $fetch_next
        $stages
        COPY_STEP(step, next);
        COPY_STEP(next, after_next);
    }
}
