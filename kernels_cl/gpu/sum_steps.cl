// Adds the sum of each row's terms at the steps [low, high) to its totals. A task is one column of a row.

KERNEL gpu_sum_steps(TASK_PARAMETERS, const int low, const int high, const int columns,
                     const int terms_width, const int terms_column, const int totals_width, const int totals_column,
                     GLOBAL const int *steps,    // (length, STEP_FIELDS)
                     GLOBAL const int *lengths,  // (rows,)
                     GLOBAL const real *terms,   // a line for each position
                     GLOBAL real *totals)        // a line for each row
{
    FOR_EACH_TASK(task) {
        const int row = task / columns, column = task % columns;
        const int end = MIN(high, lengths[row]);
        real total = 0;
        _Pragma("unroll 8") for (int step = low; step < end; ++step) {
            const int position = steps[step * STEP_FIELDS + STEP] + row;
            total += terms[position * terms_width + terms_column + column];
        }
        totals[row * totals_width + totals_column + column] += total;
    }
}
