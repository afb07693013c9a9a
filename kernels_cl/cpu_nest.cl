if (stage == $number) {
    // A nest of cpu_loop.cl. Innermost are BLOCK vectors along one axis, then the lines along another, and then the
    // blocks. So a sum over the lines stays in registers, and one along a line is folded once for each block.
    enum { BLOCK = $block, RAGGED = $ragged };
    $sizes
    int first_row = top, last_row = bottom;
    $share
    for (int row = first_row; row < last_row; ++row) {
        $outer_loops
        for (int unit = first_unit; unit < end_unit; unit += BLOCK * LANES) {
            $begin_block
            for (int line = first_line; line < end_line; ++line) {
                $begin_line
                FOR_EACH_VECTOR {
                    $body
                }
                $end_line
            }
            $end_block
        }
    }
}
