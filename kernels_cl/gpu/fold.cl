{
    // FOLDS reductions for each row, of `length` <= LONGEST values each. PARTS items share one, in a fixed order.
    enum { $sizes };
    const int length = $length;
    for (int task = LOCAL_ID; task < rows * FOLDS * PARTS; task += GROUP) {
        const int r = MIN(task / PARTS / FOLDS, rows - 1), fold = task / PARTS % FOLDS;
        const int is_max = $is_max;
        real total = is_max ? -INFINITY : 0;
        UNROLL_BY_16 for (int first = 0; first < LONGEST; first += PARTS) {
            const int i = MIN(first + task % PARTS, LONGEST - 1);
            const real value = $value;
            if (first + task % PARTS < length) total = is_max ? rx_max(total, value) : total + value;
        }
        parts[task] = total;
    }
    SYNC_LOCAL;
    for (int task = LOCAL_ID; task < rows * FOLDS; task += GROUP) {
        const int r = MIN(task / FOLDS, rows - 1), row = first_row + r, fold = task % FOLDS;
        const int is_max = $is_max;
        real total = parts[task * PARTS];
        UNROLL_BY_16 for (int part = 1; part < PARTS; ++part) {
            const real value = parts[task * PARTS + part];
            total = is_max ? rx_max(total, value) : total + value;
        }
        $finish
    }
    SYNC_LOCAL;
}
