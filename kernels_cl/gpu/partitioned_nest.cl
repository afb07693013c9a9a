// A phase of grid_persistent.cl or per_step.cl that is a nest.
FOR_EACH_NEST_ROW(row, $number) {
    $passes
    SYNC_ALL;
}
