// One pass of a merge sort that keeps only the columns of the k largest values, or the k smallest. NaN is the largest.
//
// A row is cut into runs of `run` columns. `sorted` holds `kept` = min(k, run) entries for each run, best first;
// the last run of a row may fill fewer. The first pass selects within short runs, and each later one merges pairs.

INLINE int precedes(GLOBAL const real *row, int largest, index_t i, index_t j)
{
    const real a = row[largest ? i : j], b = row[largest ? j : i];
    if (a != a) return b == b || i < j;
    return a > b || (a == b && i < j);
}

KERNEL top(TASK_PARAMETERS,
           GLOBAL const real *x, const index_t offset, const index_t size,  // (rows, size)
           const int k, const int largest, const index_t run,
           const int merge,
           GLOBAL const long *halves,                                       // the last pass's `sorted`, if merging
           GLOBAL long *sorted)                                             // (rows, runs, kept)
{
    const index_t runs = CEIL_DIV(size, run), kept = MIN(k, run);
    FOR_EACH_TASK(task) {
        if (!merge) {  // a task is a run
            GLOBAL const real *row = x + offset + task / runs * size;
            const index_t begin = task % runs * run, count = MIN(run, size - begin);
            index_t previous = begin;
            for (int rank = 0; rank < MIN(kept, count); ++rank) {
                index_t best = -1;
                for (index_t i = begin; i < begin + count; ++i) {
                    const int unused = rank == 0 || precedes(row, largest, previous, i);
                    if (unused && (best < 0 || precedes(row, largest, i, MAX(best, 0)))) best = i;
                }
                sorted[task * kept + rank] = previous = best;
            }
            continue;
        }
        // A task is an entry of a half. It moves back by the number of the other half's columns that precede it.
        const index_t half_run = run / 2, half_runs = CEIL_DIV(size, half_run), half_kept = MIN(k, half_run);
        const index_t rank = task % half_kept, own = task / half_kept % half_runs, r = task / half_kept / half_runs;
        if (rank >= size - own * half_run) continue;
        const index_t column = (index_t)halves[task], other = MIN(own ^ 1, half_runs - 1);
        GLOBAL const long *rivals = halves + (r * half_runs + other) * half_kept;
        index_t low = 0, high = other == own ? 0 : MIN(half_kept, size - other * half_run);
        while (low < high) {
            const index_t middle = low + (high - low) / 2;
            if (precedes(x + offset + r * size, largest, (index_t)rivals[middle], column)) low = middle + 1;
            else high = middle;
        }
        if (rank + low < kept) sorted[(r * runs + own / 2) * kept + rank + low] = column;
    }
}
