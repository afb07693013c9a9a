{
    // A pass of nests.cl: the stores of a stage that reduce the same axes. Each output reduces `depth` values, which
    // `lanes` threads split between them. Loads coalesce: if the innermost axis is reduced, an output's lanes are
    // neighbouring threads, and otherwise neighbouring threads have neighbouring outputs.
    const int outputs = $outputs, depth = $depth;
    const int lanes = $lanes, round_outputs = GROUP / lanes, lane_stride = $reduces_innermost ? 1 : round_outputs;
    const int lane = LOCAL_ID / lane_stride % lanes;
    const int thread_output = LOCAL_ID / ($reduces_innermost ? lanes : 1) % round_outputs;
    // Drivers compile a barrier in a loop better than one under a condition. So a pass that is skipped has no outputs.
    const int block_outputs = CEIL_DIV(outputs, blocks), runs = first_stage <= $number && $number < end_stage;
    const int end = runs ? MIN(outputs, (block + 1) * block_outputs) : 0;
    for (int first = block * block_outputs; first < end; first += round_outputs) {
        const int active = first + thread_output < end, output = MIN(first + thread_output, end - 1);
        $begin
        const int count = active ? (depth - lane + lanes - 1) / lanes : 0;
        _Pragma("unroll $unroll") for (int j = 0; j < count; ++j) {
            const int k = lane + j * lanes;
            $body
        }
        $end
    }
}
