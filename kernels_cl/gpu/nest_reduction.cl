{
    // The stores of a nest that reduce the same axes. Each output reduces `depth` values, which `lanes` threads split
    // between them. Loads coalesce: if the innermost axis is reduced, an output's lanes are neighbouring threads, and
    // otherwise neighbouring threads have neighbouring outputs.
    enum { $sizes };
    $dims
    const int lane_bits = $lane_bits, lanes = 1 << lane_bits, round_outputs = GROUP >> lane_bits;
    const int lane_shift = REDUCES_INNERMOST ? 0 : GROUP_BITS - lane_bits, lane = LOCAL_ID >> lane_shift & (lanes - 1);
    const int thread_output = REDUCES_INNERMOST ? LOCAL_ID >> lane_bits : LOCAL_ID & (round_outputs - 1);
    const int share = $share, end = MIN($outputs, (part + 1) * share);
    NO_UNROLL for (int first = part * share; first < end; first += round_outputs) {
        const int active = first + thread_output < end, output = MIN(first + thread_output, end - 1);
        const int depth = $depth, lane_mask = (lanes - 1) << lane_shift;
        $begin
        if (active) {
            $batches
        }
        $finish
    }
}
