{
    // A block's part of a stage. Each thread has one row and unit, and loads its inputs while the matmuls run.
    enum { $sizes };
    const int r = LOCAL_ID / BLOCK_UNITS, block_unit = LOCAL_ID % BLOCK_UNITS;
    const int active = r < rows && block * BLOCK_UNITS + block_unit < UNITS;
    const int row = first_row + MIN(r, rows - 1), unit = MIN(block * BLOCK_UNITS + block_unit, UNITS - 1);
    real in[LOADS + 1];
    UNROLL for (int i = 0; i < LOADS; ++i) in[i] = 0;  // left uninitialised, it would hold registers in all stages
    if (active) {
        $loads
    }
    $matmuls
    if (active) {
        $epilogue
    }
    $reductions
}
