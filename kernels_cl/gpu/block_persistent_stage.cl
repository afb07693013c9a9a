{
    // A stage of gpu/block_persistent.cl.
    const int units = $units;
    $matmuls
    NO_UNROLL for (int first = 0; first < ROWS * units; first += GROUP) {
        const int element = MIN(first + LOCAL_ID, ROWS * units - 1);
        const int r = element / units, row = first_row + r, unit = element % units;
        if (first + LOCAL_ID < rows * units) {
            $epilogue
        }
    }
    SYNC_LOCAL;
    $reductions
}
