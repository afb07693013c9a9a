// Steps `first` to `end` of CTC's lattice: see backends/ir/ctc.py. A work-group takes one row in one direction.
//
// A step of the lattice is `cells` blanks, then one -inf that stands for the label before the first, then the labels.
// Now and then its largest number is taken out and kept in `shifts`, so that no digits are lost in thousands of steps.

#if GROUP == 1
#define LINE ITEM
#define THREAD 0
#define SYNC_LINE
#else
#define LINE GROUP_ID
#define THREAD LOCAL_ID
#define SYNC_LINE SYNC_ALL
#endif

typedef union {
    V vector;
    real lanes[LANES];
} Gathered;

INLINE V log_add(V a, V b)
{
    const V high = rx_max(a, b), gap = rx_min(a, b) - high;  // NaN if both are -inf
    return SELECT(gap > K(-60), high + rx_softplus(SELECT(gap > K(-60), gap, K(0))), high);
}

INLINE real finite_peak(GLOBAL real *blanks, GLOBAL real *labels, int count)
{
    V peak = K(-INFINITY);
    for (int i = 0; i < count; i += LANES) {
        const int n = MIN(LANES, count - i);
        peak = rx_max(peak, keep_lanes(rx_max(load(blanks + i, n), load(labels + i, n)), n, peak));
    }
    FOLD_LANES(peak, rx_max);
    return first_lane(peak) > -INFINITY ? first_lane(peak) : 0;
}

KERNEL ctc_paths(const int first_line, const int rows, const int steps, const int cells,
                 const int first, const int end,
                 GLOBAL const real *x, const int offset,  // (steps, rows, classes)
                 const int x_step, const int x_row, const int x_class,
                 const int blank,
                 GLOBAL const int *targets,               // (rows, cells - 1)
                 GLOBAL const int *own_steps,             // (rows,)
                 GLOBAL const int *lengths,               // (rows,)
                 GLOBAL real *lattice,                    // (directions, rows, steps + 1, 2 * cells + 1)
                 GLOBAL real *shifts,                     // (directions, rows)
                 GLOBAL real *losses)                     // (directions, rows)
{
    const int line = first_line + LINE, row = line % rows, backwards = line >= rows;
    const int count = MAX(own_steps[row], 0), length = MAX(lengths[row], 0), pitch = 2 * cells + 1;
    const int direction = backwards ? -1 : 1, last = MAX(length - 1, 0);
    GLOBAL const int *const target = targets + (length ? row * (cells - 1) + backwards * last : 0);
    GLOBAL real *const own = lattice + line * (steps + 1) * pitch;

    real shifted = first ? shifts[line] : 0;
    for (int i = THREAD; i < (first ? 0 : pitch); i += GROUP) own[i] = i ? -INFINITY : 0;
    SYNC_LINE;

    for (int t = first; t < MIN(end, count); ++t) {
        GLOBAL real *const before = own + t * pitch, *const after = before + pitch;
        GLOBAL const real *const scores = x + offset + (backwards ? count - 1 - t : t) * x_step + row * x_row;
        const real shift = t % SHIFT_EVERY ? 0 : finite_peak(before, before + cells, length + 1);
        shifted += shift;
        if (THREAD == 0) after[cells] = -INFINITY;
        for (int cell = THREAD * LANES; cell <= length; cell += GROUP * LANES) {
            const int n = MIN(LANES, length + 1 - cell);
            Gathered emitted, repeats;
            emitted.vector = repeats.vector = K(0);
            for (int i = 0; i < n; ++i) {
                const int index = MIN(cell + i, last), label = length ? MAX(target[index * direction], 0) : 0;
                emitted.lanes[i] = cell + i < length ? scores[label * x_class] : -INFINITY;
                repeats.lanes[i] = label == target[MAX(index - 1, 0) * direction];
            }
            const V at_blank = load(before + cell, n), entering = log_add(at_blank, load(before + cells + cell, n));
            const V to_label = SELECT(repeats.vector != K(0), at_blank, entering);  // equal labels need a blank between
            const V at_label = log_add(load(before + cells + cell + 1, n), to_label);
            store(entering - K(shift) + K(scores[blank * x_class]), after + cell, n);
            store(at_label - K(shift) + emitted.vector, after + cells + cell + 1, n);
        }
        SYNC_LINE;
    }

    if (THREAD == 0) {
        GLOBAL real *const reached = own + MIN(end, count) * pitch + length;
        shifts[line] = shifted;
        losses[line] = 0 - (shifted + first_lane(log_add(K(reached[0]), K(reached[cells]))));
    }
}
