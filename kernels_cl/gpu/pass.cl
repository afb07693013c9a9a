{
    // A pass of gpu/nests.cl: the stores of a stage that reduce the same axes. `ways` items share an output's terms.
    // They are neighbours if the terms are, and otherwise neighbouring items have neighbouring outputs.
    const int outputs = $outputs, terms = $terms;
    const int ways = $ways, across = GROUP / ways, apart = $adjacent ? 1 : across;
    const int way = LOCAL_ID / apart % ways, own = LOCAL_ID / ($adjacent ? ways : 1) % across;
    // Drivers build a barrier in a loop better than one under a condition. So outside its turn, a pass has no outputs.
    const int share = CEIL_DIV(outputs, members), runs = first_stage <= $number && $number < end_stage;
    const int end = runs ? MIN(outputs, (member + 1) * share) : 0;
    for (int first = member * share; first < end; first += across) {
        const int mine = first + own < end, output = MIN(first + own, end - 1);
        $begin
        const int count = mine ? (terms - way + ways - 1) / ways : 0;
        _Pragma("unroll $in_flight") for (int k = 0; k < count; ++k) {
            const int term = way + k * ways;
            $body
        }
        $end
    }
}
