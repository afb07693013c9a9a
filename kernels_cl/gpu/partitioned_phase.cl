// A phase of grid_persistent.cl or per_step.cl. It first finishes the reductions that the phase before it began.
for (int tile = first_tile; tile < END_TILE($number); tile += partitions) {
    const int first_row = tile * ROWS, rows = MIN(ROWS, step[LIVE] - first_row);
    $totals
    $stages
}
