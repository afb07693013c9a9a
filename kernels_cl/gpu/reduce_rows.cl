{
    // REDUCTIONS sums or maxima for each row, of `length` <= MAX_LENGTH values each. THREADS threads each reduce a part
    // of the values, and then one thread combines their partial results, in a fixed order.
    enum { $sizes };
    const int length = $length;
    for (int task = LOCAL_ID; task < rows * REDUCTIONS * THREADS; task += GROUP) {
        const int r = MIN(task / THREADS / REDUCTIONS, rows - 1), reduction = task / THREADS % REDUCTIONS;
        const int is_max = $is_max;
        real total = is_max ? -INFINITY : 0;
        UNROLL_BY_16 for (int first = 0; first < MAX_LENGTH; first += THREADS) {
            const int i = MIN(first + task % THREADS, MAX_LENGTH - 1);
            const real value = $value;
            if (first + task % THREADS < length) total = is_max ? rx_max(total, value) : total + value;
        }
        partials[task] = total;
    }
    SYNC_LOCAL;
    for (int task = LOCAL_ID; task < rows * REDUCTIONS; task += GROUP) {
        const int r = MIN(task / REDUCTIONS, rows - 1), row = first_row + r, reduction = task % REDUCTIONS;
        const int is_max = $is_max;
        real total = partials[task * THREADS];
        UNROLL_BY_16 for (int part = 1; part < THREADS; ++part) {
            const real value = partials[task * THREADS + part];
            total = is_max ? rx_max(total, value) : total + value;
        }
        $finish
    }
    SYNC_LOCAL;
}
