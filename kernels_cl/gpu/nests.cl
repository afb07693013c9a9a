// A time loop with axes on a GPU. Every size comes from `dims`, so one build serves attention over any length.
//
// Each row of the batch has `blocks` blocks, which split the outputs of each pass between them. Stages are numbered
// consecutively through all the steps, and a launch runs those in [launch_begin, launch_end). If a row's blocks need
// each other's results, a launch has one stage, unless it is COOPERATIVE and they can wait at a grid barrier.

// On a CPU this kernel runs only in tests, and PoCL would spend long on optimising it.
#if defined(__OPENCL_VERSION__) && (defined(__x86_64__) || defined(__aarch64__))
#pragma clang optimize off
#endif

// p[index * stride], or zero if the index is out of bounds.
#define IN_BOUNDS(index, size) ((index) >= 0 && (index) < (size))
#define GATHER(p, index, size, stride) \
    (IN_BOUNDS(index, size) ? (p)[(IN_BOUNDS(index, size) ? (int)(index) : 0) * (stride)] : K(0))

#if COOPERATIVE
#define END_STAGE grid_barrier(arrivals + row * COUNTER_INTS, ++barriers * blocks)
#else
#define END_STAGE SYNC_ALL
#endif

// Combines the totals of an output's lanes in a fixed order. Lane 0 gets the result.
#define REDUCE_LANES(COMBINE, total) \
    partials[LOCAL_ID] = total; \
    SYNC_LOCAL; \
    for (int other = 1; other < (lane ? 0 : lanes); ++other) \
        total = COMBINE(total, partials[LOCAL_ID + other * lane_stride]); \
    SYNC_LOCAL

$functions
KERNEL gpu_nests(const int first_block, const int blocks,
                 const int launch_begin, const int launch_end, const int length,
                 GLOBAL unsigned int *arrivals,  // if COOPERATIVE: (rows, COUNTER_INTS), zeros
                 GLOBAL const int *dims,
                 GLOBAL const int *steps,        // (length, STEP_FIELDS)
                 $parameters)
{
    SHARED real partials[GROUP];
    const int row = (first_block + GROUP_ID) / blocks, block = (first_block + GROUP_ID) % blocks;
    unsigned int barriers = 0;
    for (int base = launch_begin / STAGES * STAGES; base < launch_end; base += STAGES) {  // a step's first stage
        GLOBAL const int *const step = steps + (BACKWARD ? length - 1 - base / STAGES : base / STAGES) * STEP_FIELDS;
        const int first_stage = launch_begin - base, end_stage = row < step[LIVE] ? launch_end - base : 0;
        $stages
    }
}
