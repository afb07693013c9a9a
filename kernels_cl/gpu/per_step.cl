// The streamed strategy, which any device can run. A group has one tile of rows and one member's units, and streams
// its weights at every step. The phases are numbered through all the steps, and a launch runs `turns` of them: as many
// as follow each other with no need for one group to wait for another.

// Drivers build a barrier in a loop better than one under a condition. So outside its turn, a phase has no tiles.
#define END_TILE(phase) (turn % PHASES == (phase) && first_tile * ROWS < step[LIVE] ? first_tile + 1 : 0)

KERNEL gpu_loop(const int first_group, const int first_turn, const int turns, const int length,
                GLOBAL const int *steps,  // (length, STEP_FIELDS)
                $parameters)
{
    LOCAL_MEMORY(chip, CHIP_QUADS);
    $areas
    const int member = (first_group + GROUP_ID) % MEMBERS, first_tile = (first_group + GROUP_ID) / MEMBERS, teams = 1;
    for (int turn = first_turn; turn < first_turn + turns; ++turn) {
        int step[STEP_FIELDS];
        READ_STEP(step, NTH_STEP(turn / PHASES, 0, length));
        $phases
    }
}
