if (stage == $number) {
    // One stage of cpu/loop.cl: its matmuls, then its epilogue.
    const int units = $units, vectors = CEIL_DIV(units, LANES);
    int first = 0, end = vectors, first_row = top, last_row = bottom;
    if (parts > 1 && $reduces) {  // a reduction needs all the units of a row
        first_row = top + (long)(bottom - top) * part / parts;
        last_row = top + (long)(bottom - top) * (part + 1) / parts;
    } else if (parts > 1) {
        first = (long)vectors * part / parts;
        end = (long)vectors * (part + 1) / parts;
    }
    const int end_unit = MIN(units, end * LANES);
    for (int end_row; first_row < last_row && first < end; first_row = end_row) {
        end_row = MIN(first_row + BLOCK_ROWS, last_row);
        $matmuls
        for (int row = first_row; row < end_row; ++row) {
            $locate
            int unit = first * LANES;
            for (; unit + LANES <= end_unit; unit += LANES) {
                const int n = LANES;
                $prefetches
                $epilogue
            }
            if (unit < end_unit) {
                const int n = end_unit - unit;
                $epilogue
            }
            $finish
        }
    }
}
