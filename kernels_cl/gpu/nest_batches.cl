// The thread's elements of a nest are k = $first and every $stride-th after it. It loads those of a whole batch
// before it uses any, so that it waits once. Past the end it repeats the batch's first.
NO_UNROLL for (int batch = $first; batch < $end; batch += BATCH * $stride) {
    real in[BATCH][LOADS + 1];
    UNROLL for (int b = 0; b < BATCH; ++b) {
        const int k = WHOLE_BATCHES || batch + b * $stride < $end ? batch + b * $stride : batch;
        $indices
        $loads
    }
    ISSUE_LOADS;
    UNROLL for (int b = 0; b < BATCH; ++b) {
        const int is_inside = WHOLE_BATCHES || batch + b * $stride < $end, k = is_inside ? batch + b * $stride : batch;
        $indices
        $body
    }
}
