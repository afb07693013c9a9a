// The wide strategy, for a device whose groups can wait for each other. It runs the steps [low, high).
//
// A team of MEMBERS groups shares out the units, and each keeps its part of the weights on the chip throughout.
// The teams share out the tiles of rows, so a group waits only for its own team, and only between phases.

#define END_TILE(phase) ((step[LIVE] + ROWS - 1) / ROWS)
#define WAIT_FOR_TEAM sync_groups(arrivals + first_tile * COUNTER_INTS, ++barriers * MEMBERS)

KERNEL gpu_loop(const int low, const int high,
                GLOBAL unsigned int *arrivals,  // (teams, COUNTER_INTS), zeros
                GLOBAL const int *steps,        // (steps, STEP_FIELDS)
                $parameters)
{
    LOCAL_MEMORY(chip, CHIP_QUADS);
    $areas
    const int member = GROUP_ID % MEMBERS, first_tile = GROUP_ID / MEMBERS, teams = ITEMS / GROUP / MEMBERS;
    unsigned int barriers = 0;
    int step[STEP_FIELDS], next[STEP_FIELDS];
    READ_STEP(step, NTH_STEP(0, low, high));
    $keep
    for (int done = 0; done < high - low; ++done) {
        READ_STEP(next, NTH_STEP(done + 1, low, high));
        $phases
        COPY_STEP(step, next);
    }
}
