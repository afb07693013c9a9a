{
    // One stage of gpu_loop.cl. When it is not its turn, its range of units is empty.
    const int units = $units;
    const int active = rows > 0 && turn % STAGES == $number;
    const int end_unit = active ? units : 0;
    real totals[FOLDS + 1][ITEM_ROWS];  // this item's part of each reduction
    UNROLL for (int r = 0; r < ITEM_ROWS; ++r) {
        $start
    }
    for (int first_unit = group % across * ACROSS; first_unit < end_unit; first_unit += across * ACROSS) {
        $products
        UNROLL for (int r = 0; r < ITEM_ROWS; ++r) {
            const int row = first_row + MIN(r * DOWN + y, rows - 1), unit = MIN(first_unit + x, units - 1), n = 1;
            if (r * DOWN + y < rows && first_unit + x < units) {
                $locate
                $tail
            }
        }
    }
#if $folds
    // The items of a row pool their totals in local memory.
    UNROLL for (int r = 0; r < ITEM_ROWS; ++r) {
        $share
    }
    SYNC_LOCAL;
    UNROLL for (int r = 0; r < ITEM_ROWS; ++r) {
        const int row = first_row + MIN(r * DOWN + y, rows - 1);
        if (active && x == 0 && r * DOWN + y < rows) {
            for (int item = 1; item < ACROSS; ++item) {
                $pool
            }
            $finish
        }
    }
    SYNC_LOCAL;
#endif
}
