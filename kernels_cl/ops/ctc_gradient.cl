// CTC's gradient, from the lattice of ops/ctc_paths.cl, in two launches. The first writes exp(x), and a task is `span`
// classes. The second takes away the paths' shares. Its task is a whole step of a row, so that no two write one number.

// The log of the chances of the paths through a state, of which both directions have counted the step's own score.
INLINE real through(real forwards, real backwards, real score)
{
    return score == -INFINITY ? score : (forwards - score) + backwards;
}

// exp(gap). At any step, most states are too far below the likeliest to change a sum's last digit.
INLINE real weight(real gap)
{
    if (gap < -BITS) return 0;
    return first_lane(rx_exp(K(gap)));
}

#define SCORE(number) scores[(number) * x_class]
#define LABEL(cell) MAX(target[cell], 0)
#define THROUGH_BLANK(cell) through(ahead[cell], behind[length - (cell)], SCORE(blank))
#define THROUGH_LABEL(cell) through(ahead[cells + 1 + (cell)], behind[cells + length - (cell)], SCORE(LABEL(cell)))

KERNEL ctc_gradient(TASK_PARAMETERS, const int span,         // 0 in the second launch
                    const int rows, const int steps, const int cells, const int classes,
                    GLOBAL const real *x, const int offset,  // (steps, rows, classes)
                    const int x_step, const int x_row, const int x_class,
                    const int blank,
                    GLOBAL const int *targets,               // (rows, cells - 1)
                    GLOBAL const int *own_steps,             // (rows,)
                    GLOBAL const int *lengths,               // (rows,)
                    GLOBAL const real *lattice,              // (2, rows, steps + 1, 2 * cells + 1)
                    GLOBAL const real *scales,               // (rows,)
                    GLOBAL real *gradient)                   // (steps, rows, classes)
{
    const int spans = span ? CEIL_DIV(classes, span) : 1, pitch = 2 * cells + 1;
    FOR_EACH_TASK(task) {
        const int t = task / spans / rows, row = task / spans % rows;
        const int count = MAX(own_steps[row], 0), length = MAX(lengths[row], 0);
        GLOBAL const real *const scores = x + offset + t * x_step + row * x_row;
        GLOBAL real *const out = gradient + (t * rows + row) * classes;
        if (span) {
            const int begin = task % spans * span, end = MIN(begin + span, classes);
            for (int i = begin; i < end; i += LANES) {
                const int n = MIN(LANES, end - i);
                const V chance = rx_exp(load_strided(scores + i * x_class, x_class, n));
                store(t < count ? K(scales[row]) * chance : K(0), out + i, n);
            }
            continue;
        }
        if (t >= count) continue;

        GLOBAL const int *const target = targets + row * (cells - 1);
        GLOBAL const real *const ahead = lattice + (row * (steps + 1) + t + 1) * pitch;
        GLOBAL const real *const behind = lattice + ((rows + row) * (steps + 1) + count - t) * pitch;
        real peak = THROUGH_BLANK(length);
        for (int cell = 0; cell < length; ++cell) {
            const real at_blank = THROUGH_BLANK(cell), at_label = THROUGH_LABEL(cell);
            peak = MAX(peak, MAX(at_blank, at_label));
        }
        if (peak == -INFINITY) continue;

        real blanks = weight(THROUGH_BLANK(length) - peak), labels = 0;
        for (int cell = 0; cell < length; ++cell) {
            blanks += weight(THROUGH_BLANK(cell) - peak);
            labels += weight(THROUGH_LABEL(cell) - peak);
        }
        const real scale = scales[row] / (blanks + labels);
        out[blank] -= scale * blanks;
        for (int cell = 0; cell < length; ++cell) out[LABEL(cell)] -= scale * weight(THROUGH_LABEL(cell) - peak);
    }
}
