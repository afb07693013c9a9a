// A nest of cpu/loop.cl. Innermost are BLOCK vectors along one axis, and outside them the lines along another.
// If anything is summed over the lines, a block goes through all of them, so that its sums stay in registers.
// Otherwise a line is taken whole. A matmul has TILE rows of sums, which share the loads of an operand.
NOINLINE void NEST(GLOBAL const int *restrict dims, GLOBAL const int *restrict step, const int top, const int bottom,
                const int part, const int parts,
                $parameters)
{
    enum { BLOCK = $block, RAGGED = $ragged, WHOLE_LINES = $whole_lines, TILE = $tile };
    int first_row = top, end_row = bottom;
    $sizes
    $share
    const int end_block = WHOLE_LINES ? MIN(end_unit, first_unit + 1) : end_unit;
    $outer_loops
    for (int unit = first_unit; unit < end_block; unit += BLOCK * LANES) {
        const int block = unit, height = $height;
        $begin_block
        for (int line = first_line; line < end_line; ++line) {
            $begin_line
            for (int unit = block; WHOLE_LINES ? unit < end_unit : unit == block; unit += BLOCK * LANES) {
                FOR_EACH_VECTOR {
                    $body
                }
            }
            $end_line
        }
        $end_block
    }
}
