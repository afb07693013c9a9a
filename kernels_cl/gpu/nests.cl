// A time loop with axes on a GPU. Every size comes from `dims`, so one build serves a memory of any length.
//
// A row has `members` groups, which share out the outputs of each pass. The stages are numbered through all the steps,
// and a launch runs those from `first_turn` to `end_turn`: as many as need no group to wait for another,
// unless the groups can do that at a barrier.

// On a CPU this kernel only serves to be checked, and PoCL would spend long on optimising it.
#if defined(__OPENCL_VERSION__) && (defined(__x86_64__) || defined(__aarch64__))
#pragma clang optimize off
#endif

#define IN_TABLE(place, size) ((place) >= 0 && (place) < (size))
#define FETCH(p, place, size, step) \
    (IN_TABLE(place, size) ? (p)[(IN_TABLE(place, size) ? (int)(place) : 0) * (step)] : K(0))

#if WHOLE_GRID
#define END_STAGE sync_groups(arrivals + row * COUNTER_INTS, ++barriers * members)
#else
#define END_STAGE SYNC_ALL
#endif

// The `ways` items of an output combine their totals in a fixed order, and the first of them gets the result.
#define MEET(COMBINE, total) \
    shares[LOCAL_ID] = total; \
    SYNC_LOCAL; \
    for (int other = 1; other < (way ? 0 : ways); ++other) total = COMBINE(total, shares[LOCAL_ID + other * apart]); \
    SYNC_LOCAL

KERNEL gpu_nests(const int first_group, const int members, const int first_turn, const int end_turn, const int length,
                 GLOBAL unsigned int *arrivals,  // with WHOLE_GRID: (rows, COUNTER_INTS), zeros
                 GLOBAL const int *dims,
                 GLOBAL const int *steps,        // (length, STEP_FIELDS)
                 $parameters)
{
    SHARED real shares[GROUP];
    const int row = (first_group + GROUP_ID) / members, member = (first_group + GROUP_ID) % members;
    unsigned int barriers = 0;
    for (int turn = first_turn / STAGES * STAGES; turn < end_turn; turn += STAGES) {
        GLOBAL const int *const step = steps + (BACKWARD ? length - 1 - turn / STAGES : turn / STAGES) * STEP_FIELDS;
        const int first_stage = first_turn - turn, end_stage = row < step[LIVE] ? end_turn - turn : 0;
        $stages
    }
}
