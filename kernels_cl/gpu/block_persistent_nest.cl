// A nest of gpu/block_persistent.cl.
NO_UNROLL for (int r = 0, row = first_row; r < rows; ++r, ++row) {
    $passes
}
